#include "runtime/foresight.h"

#include "runtime/launch/store.h"
#include "runtime/tune/prebuild.h"

#include <stdlib.h>
#include <string.h>

struct foreseen {
    struct binding binding;
    struct shape_key shape;
    struct prebuild prebuild;
    struct solution solution; /* with no config unless a thread has chosen one */
    bool claimed;             /* under the context's foresight lock */
    struct foreseen *next;
};

/* On a thread of the prebuilder's, it chooses as the nearest mode would. */
static kiln_status choose(void *user, struct generator *generator, struct store *store,
                          struct program *program) {
    struct foreseen *entry = user;
    struct solution *solution = &entry->solution;
    const struct target *target = entry->prebuild.target;
    struct relative relatives[STORE_RELATIVES];
    struct configs ranked;
    int count = kiln_store_relatives(store, &entry->shape, &solution->arena, relatives);
    kiln_status status = KILN_ERROR_INPUT;
    for (int i = 0; i <= count && status == KILN_ERROR_INPUT; i++) {
        if (i == count)
            KILN_TRY(kiln_generate_configs(generator, &entry->binding, target, &solution->arena,
                                           &ranked));
        const char *config = i < count ? relatives[i].winner.config : ranked.items[0];
        status = kiln_generate_program(generator, &entry->binding, PROGRAM_PLAN, config, target,
                                       &solution->arena, &solution->program);
        solution->config = status ? NULL : config;
        solution->origin = i < count ? KILN_ORIGIN_NEAREST : KILN_ORIGIN_DEFAULT;
    }
    *program = solution->program;
    return status;
}

static struct foreseen *find(const struct device *device, const char *family) {
    struct foreseen *entry = device->foreseen;
    while (entry && strcmp(entry->binding.family, family) != 0) entry = entry->next;
    return entry;
}

static void discard(struct foreseen *entry) {
    kiln_prebuild_free(&entry->prebuild);
    kiln_arena_free(&entry->solution.arena);
    free(entry);
}

/* One program serves all of a family's buckets, so a family is foreseen only once. */
static kiln_status add(const struct device_scope *scope, struct foreseen *entry) {
    struct device *device = scope->device;
    if (entry->binding.config || find(device, entry->binding.family)) {
        discard(entry);
        return KILN_OK;
    }
    entry->shape = kiln_shape_key(device, &entry->binding);
    entry->solution.chosen_scale = entry->binding.scale;
    entry->prebuild.target = &device->target;
    entry->next = device->foreseen;
    device->foreseen = entry;
    return kiln_prebuild_chosen(scope->context->forerunner, &entry->prebuild, choose, entry);
}

static kiln_status foresee(const struct device_scope *scope, const char *problem,
                           const kiln_arg *args, size_t count) {
    kiln_context *context = scope->context;
    struct foreseen *entry = calloc(1, sizeof *entry);
    if (!entry) return KILN_NO_MEMORY();
    kiln_status status =
        kiln_bind(context, problem, args, count, 0, &entry->solution.arena, &entry->binding);
    if (status) {
        discard(entry);
        return status;
    }
    pthread_mutex_lock(&context->foresight);
    status = add(scope, entry);
    pthread_mutex_unlock(&context->foresight);
    return status;
}

kiln_status kiln_foresee(kiln_context *context, const char *problem, const kiln_arg *args,
                         size_t count, kiln_stream stream) {
    struct device_scope scope;
    if (context && !context->forerunner) return KILN_OK;
    KILN_TRY(kiln_enter(context, stream, &scope));
    return kiln_leave(&scope, foresee(&scope, problem, args, count));
}

/* A failure is left for the caller's own compile to meet, and to explain. */
static void claim(const struct device_scope *scope, struct foreseen *entry) {
    struct solution *solution = &entry->solution;
    struct device_scope supplied = *scope;
    if (!kiln_prebuild_claim(scope->context->forerunner, &entry->prebuild)) solution->config = NULL;
    supplied.prebuilt = entry->prebuild.programs;
    if (solution->config && kiln_load(&supplied, &solution->program, /*may_compile=*/false))
        solution->config = NULL;
    kiln_prebuild_free(&entry->prebuild);
    entry->claimed = true;
}

const struct solution *kiln_foreseen(const struct device_scope *scope,
                                     const struct binding *binding) {
    pthread_mutex_lock(&scope->context->foresight);
    struct foreseen *entry = find(scope->device, binding->family);
    if (entry && !entry->claimed) claim(scope, entry);
    pthread_mutex_unlock(&scope->context->foresight);
    return entry && entry->solution.config ? &entry->solution : NULL;
}

void kiln_foresight_free(struct device *device) {
    for (struct foreseen *next = NULL; device->foreseen; device->foreseen = next) {
        next = device->foreseen->next;
        discard(device->foreseen);
    }
}
