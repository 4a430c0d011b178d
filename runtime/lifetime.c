/* Making and destroying contexts, with all that the layers below keep in them. */
#include "runtime/backlog.h"
#include "runtime/device/module.h"
#include "runtime/device/shared.h"
#include "runtime/foresight.h"
#include "runtime/launch/options.h"
#include "runtime/launch/store.h"
#include "runtime/plan.h"
#include "runtime/run.h"
#include "runtime/tune/prebuild.h"

#include "base/scratch.h"
#include "base/system.h"

#include <stdlib.h>
#include <string.h>

enum { ROLLBACK_SECONDS = 2 };

const char *kiln_version(void) { return KILN_VERSION; }

static kiln_status create(const kiln_context *sibling, const kiln_options *options,
                          kiln_context **context) {
    if (!context) return KILN_BAD_INPUT("kiln_context_create: `context` is NULL");
    *context = NULL;
    kiln_context *made = calloc(1, sizeof *made);
    if (!made) return KILN_NO_MEMORY();
    made->lock_seconds = TUNEDB_LOCK_SECONDS;
    pthread_mutex_init(&made->lock, NULL);
    pthread_mutex_init(&made->tuning, NULL);
    pthread_mutex_init(&made->foresight, NULL);
    kiln_status status = kiln_options_settle(options, &made->arena, &made->options, &made->choice);
    made->database_named = !status && options && options->database;
    made->plan_seconds = !status && options ? options->tune_seconds : 0;
    if (!status) status = kiln_options_binary_limit(&made->binary_limit);
    if (!status) status = kiln_generator_open(made->options.op_path, &made->generator);
    if (!status) status = kiln_store_create(made, &made->store);
    bool background = made->options.mode == KILN_MODE_BACKGROUND && made->choice.kind != DEVICE_CPU;
    if (!status && background)
        status = kiln_prebuilder_create(made, PRIORITY_IDLE, &made->prebuilder);
    if (!status && background)
        status = kiln_prebuilder_create(made, PRIORITY_NORMAL, &made->forerunner);
    if (!status) status = kiln_shared_join(sibling ? sibling->shared : NULL, &made->shared);
    if (status)
        kiln_context_destroy(made);
    else
        *context = made;
    return status;
}

kiln_status kiln_context_create(const kiln_options *options, kiln_context **context) {
    return create(NULL, options, context);
}

kiln_status kiln_context_create_sibling(kiln_context *sibling, const kiln_options *options,
                                        kiln_context **context) {
    if (sibling) return create(sibling, options, context);
    if (context) *context = NULL;
    return KILN_BAD_INPUT("kiln_context_create_sibling: `sibling` is NULL");
}

void kiln_context_destroy(kiln_context *context) {
    if (!context) return;
    kiln_prebuilder_stop(context->forerunner); /* so that both wind down at once */
    kiln_prebuilder_destroy(context->prebuilder);
    kiln_prebuilder_destroy(context->forerunner);
    kiln_cached_plans_free(context);
    while (context->devices) {
        struct device *device = context->devices;
        context->devices = device->next;
        kiln_backlog_free(context, device);
        kiln_solutions_free(device);
        kiln_foresight_free(device);
        kiln_modules_retire(device, &context->shared->lock);
        free(device);
    }
    kiln_shared_leave(context->shared, &context->options);
    kiln_store_destroy(context->store);
    kiln_generator_close(context->generator);
    pthread_mutex_destroy(&context->foresight);
    pthread_mutex_destroy(&context->tuning);
    pthread_mutex_destroy(&context->lock);
    kiln_arena_free(&context->arena);
    free(context);
}

kiln_status kiln_context_stats(kiln_context *context, kiln_stats *stats) {
    if (!context || !stats || stats->size < sizeof *stats)
        return KILN_BAD_INPUT("kiln_context_stats needs a context, and stats with their size set");
    stats->compiled = context->compiled;
    stats->timed = context->timed;
    return KILN_OK;
}

const kiln_options *kiln_context_options(const kiln_context *context) {
    return context ? &context->options : NULL;
}

void kiln_abandon(void) {
    kiln_tunedb_abandon(kiln_now() + ROLLBACK_SECONDS);
    kiln_scratch_abandon();
}
