/* kiln_run, and its cache of plans. A hit compares the problem string and matches the arguments,
 * and so enters neither Lua nor SQLite. */
#include "runtime/run.h"

#include "runtime/backlog.h"
#include "runtime/device/alarm.h"
#include "runtime/launch/inspect.h"
#include "runtime/plan.h"

#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

/* A chain drops its least recently used plan beyond this. The plan's kernels stay loaded. */
enum { MAX_CHAIN = 64 };

/* The layers of a network share a problem string, so the hash takes in their rough shapes too. */
static kiln_plan **chain_for(kiln_context *context, const char *problem, const kiln_arg *args,
                             size_t count) {
    uint64_t shapes = 0;
    for (size_t i = 0; args && i < count; i++) {
        const kiln_tensor *tensor = &args[i].tensor;
        shapes = 67 * shapes + tensor->dtype;
        for (int d = 0; d < tensor->rank && d < KILN_MAX_RANK; d++)
            shapes = 67 * shapes + (tensor->shape[d] > 1
                                        ? (uint64_t)__builtin_clzll((uint64_t)tensor->shape[d] - 1)
                                        : 0);
    }
    return &context
                ->plans[XXH3_64bits_withSeed(problem, strlen(problem), shapes) % KILN_PLAN_CHAINS];
}

static bool serves(const kiln_plan *plan, const struct device_scope *scope, const char *problem,
                   const kiln_arg *args, size_t count, struct frame *frame) {
    return plan->device == scope->device && strcmp(plan->problem, problem) == 0 &&
           kiln_frame_fits(&plan->binding, args, count, frame);
}

static kiln_plan *look_up(const struct device_scope *scope, kiln_plan **chain, const char *problem,
                          const kiln_arg *args, size_t count, struct frame *frame) {
    kiln_context *context = scope->context;
    kiln_plan **link = chain;
    pthread_mutex_lock(&context->lock);
    while (*link && !serves(*link, scope, problem, args, count, frame)) link = &(*link)->next;
    kiln_plan *plan = *link;
    if (plan) {
        *link = plan->next;
        plan->next = *chain;
        *chain = plan;
        plan->references++;
    }
    pthread_mutex_unlock(&context->lock);
    return plan;
}

static void release_chain(kiln_plan *plan) {
    while (plan) {
        kiln_plan *next = plan->next;
        kiln_plan_destroy(plan);
        plan = next;
    }
}

static void remember(kiln_context *context, kiln_plan **link, kiln_plan *plan) {
    plan->references++;
    pthread_mutex_lock(&context->lock);
    plan->next = *link;
    *link = plan;
    for (int i = 0; i < MAX_CHAIN && *link; i++) link = &(*link)->next;
    kiln_plan *dropped = *link;
    *link = NULL;
    pthread_mutex_unlock(&context->lock);
    release_chain(dropped);
}

void kiln_cached_plans_free(kiln_context *context) {
    for (int i = 0; i < KILN_PLAN_CHAINS; i++) release_chain(context->plans[i]);
}

static kiln_status plan_and_run(const struct device_scope *scope, const char *problem,
                                const kiln_arg *args, size_t count, kiln_plan **plan) {
    struct frame frame;
    KILN_TRY(kiln_alarm_check(scope->device, scope->stream));
    kiln_plan **chain = chain_for(scope->context, problem, args, count);
    *plan = look_up(scope, chain, problem, args, count, &frame);
    if (*plan) {
        KILN_TRY(kiln_validate(scope, &(*plan)->binding, &(*plan)->validator, &frame));
    } else {
        KILN_TRY(kiln_plan_make(scope, problem, args, count, /*for_run=*/true, plan));
        KILN_TRY(kiln_frame_match(&(*plan)->binding, args, count, 0, &frame));
        /* A later call, which is not empty or captured, may find a better solution. */
        if (!(*plan)->solution->provisional) remember(scope->context, chain, *plan);
    }
    struct call call = {(*plan)->solution, &(*plan)->binding, &frame};
    if (scope->device->tuning_due > 0) KILN_TRY(kiln_backlog_attend(scope, &call));
    const struct solution *best = kiln_solution_latest(call.solution);
    if (best->objection)
        KILN_TRY(kiln_backlog_settle(scope, &call, &best));
    else
        best = kiln_solution_serve(scope->context, call.binding, call.solution);
    frame.alarm = scope->device->alarm;
    return kiln_run_program(scope, &best->program, &frame, NULL, 0);
}

static kiln_status match_and_run(const struct device_scope *scope, const kiln_plan *plan,
                                 const kiln_arg *args, size_t count) {
    struct frame frame;
    if (scope->device != plan->device)
        return KILN_BAD_INPUT("%s: the plan was made in another CUDA context", plan->binding.op);
    KILN_TRY(kiln_alarm_check(scope->device, scope->stream));
    KILN_TRY(kiln_frame_match(&plan->binding, args, count, 0, &frame));
    KILN_TRY(kiln_validate(scope, &plan->binding, &plan->validator, &frame));
    frame.alarm = scope->device->alarm;
    return kiln_run_program(scope, &plan->solution->program, &frame, NULL, 0);
}

kiln_status kiln_plan_run(const kiln_plan *plan, const kiln_arg *args, size_t count,
                          kiln_stream stream) {
    if (!plan) return KILN_BAD_INPUT("kiln_plan_run: the plan is NULL");
    struct device_scope scope;
    KILN_TRY(kiln_enter(plan->context, stream, &scope));
    return kiln_leave(&scope, match_and_run(&scope, plan, args, count));
}

kiln_status kiln_run(kiln_context *context, const char *problem, const kiln_arg *args, size_t count,
                     kiln_stream stream) {
    if (!problem) return KILN_BAD_INPUT("the problem is NULL");
    struct device_scope scope;
    kiln_plan *plan = NULL;
    KILN_TRY(kiln_enter(context, stream, &scope));
    kiln_status status = plan_and_run(&scope, problem, args, count, &plan);
    kiln_plan_destroy(plan); /* this call's reference; the cache has its own */
    return kiln_leave(&scope, status);
}
