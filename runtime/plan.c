#include "runtime/plan.h"

#include "runtime/backlog.h"
#include "runtime/device/alarm.h"
#include "runtime/launch/inspect.h"
#include "runtime/launch/loader.h"

#include <stdlib.h>

/* A reference reports no bad data as a kernel does, so its device validates every call. */
static bool runs_references(const kiln_context *context) {
    return context->choice.kind == DEVICE_CPU;
}

static kiln_status fill_plan(kiln_plan *plan, const struct device_scope *scope, const char *problem,
                             const kiln_arg *args, size_t count, bool for_run) {
    const kiln_context *context = scope->context;
    const struct binding *binding = &plan->binding;
    KILN_TRY(kiln_bind(context, problem, args, count, 0, &plan->arena, &plan->binding));
    plan->problem = kiln_arena_text(&plan->arena, problem);
    if (!plan->problem) return KILN_NO_MEMORY();

    struct frame frame;
    bool given = for_run || kiln_has_inputs(binding, args, count);
    if (given)
        KILN_TRY(kiln_frame_match(binding, args, count, for_run ? 0 : MATCH_NO_OUTPUTS, &frame));
    if (context->options.validate || runs_references(context))
        KILN_TRY(
            kiln_prepare(scope, binding, PROGRAM_VALIDATE, NULL, &plan->arena, &plan->validator));
    if (given) KILN_TRY(kiln_validate(scope, binding, &plan->validator, &frame));
    KILN_TRY(kiln_solve(scope, binding, given ? &frame : NULL, &plan->solution));
    if (for_run) return KILN_OK;

    /* The program's own plan never changes its config, so it gets the best now. */
    struct call call = {plan->solution, binding, given ? &frame : NULL};
    return kiln_backlog_settle(scope, &call, &plan->solution);
}

kiln_status kiln_plan_make(const struct device_scope *scope, const char *problem,
                           const kiln_arg *args, size_t count, bool for_run, kiln_plan **plan) {
    kiln_plan *made = calloc(1, sizeof *made);
    if (!made) return KILN_NO_MEMORY();
    made->references = 1;
    made->context = scope->context;
    made->device = scope->device;
    kiln_status status = fill_plan(made, scope, problem, args, count, for_run);
    if (status)
        kiln_plan_destroy(made);
    else
        *plan = made;
    return status;
}

kiln_status kiln_plan_create(kiln_context *context, const char *problem, const kiln_arg *args,
                             size_t count, kiln_stream stream, kiln_plan **plan) {
    if (!plan) return KILN_BAD_INPUT("kiln_plan_create: `plan` is NULL");
    struct device_scope scope;
    *plan = NULL;
    KILN_TRY(kiln_enter(context, stream, &scope));
    kiln_status status = kiln_alarm_check(scope.device, stream);
    if (!status) status = kiln_plan_make(&scope, problem, args, count, false, plan);
    return kiln_leave(&scope, status);
}

void kiln_plan_destroy(kiln_plan *plan) {
    if (!plan || --plan->references > 0) return;
    kiln_arena_free(&plan->arena);
    free(plan);
}

kiln_status kiln_plan_workspace(const kiln_plan *plan, const kiln_arg *args, size_t count,
                                size_t *bytes) {
    if (!plan || !bytes) return KILN_BAD_INPUT("kiln_plan_workspace: a pointer is NULL");
    struct frame frame;
    if (count)
        KILN_TRY(kiln_frame_match(&plan->binding, args, count, MATCH_NO_POINTERS | MATCH_NO_OUTPUTS,
                                  &frame));
    else
        kiln_frame_init(&plan->binding, &frame);
    return kiln_workspace_bytes(&plan->solution->program, &frame, bytes);
}

kiln_status kiln_launch(const kiln_plan *plan, const kiln_arg *args, size_t count, void *workspace,
                        size_t bytes, kiln_stream stream) {
    if (!plan) return KILN_BAD_INPUT("kiln_launch: the plan is NULL");
    const struct program *program = &plan->solution->program;
    struct device *device = plan->device;
    struct frame frame;
    size_t needed = 0;
    KILN_TRY(kiln_frame_match(&plan->binding, args, count, 0, &frame));
    KILN_TRY(kiln_workspace_bytes(program, &frame, &needed));
    if (needed && (!workspace || bytes < needed))
        return KILN_BAD_INPUT("%s: the workspace has %zu bytes, but these tensors need %zu",
                              plan->binding.op, workspace ? bytes : 0, needed);
    if (needed && (uintptr_t)workspace % KILN_WORKSPACE_ALIGN)
        return KILN_BAD_INPUT("%s: the workspace is not aligned to %d bytes", plan->binding.op,
                              KILN_WORKSPACE_ALIGN);
    if (runs_references(plan->context))
        KILN_TRY(kiln_validate(
            &(struct device_scope){.context = plan->context, .device = device, .stream = stream},
            &plan->binding, &plan->validator, &frame));
    bool switched = false;
    frame.alarm = device->alarm;
    KILN_TRY(device->ops->enter(device, &switched));
    kiln_status status = kiln_alarm_check(device, stream);
    if (!status) status = kiln_execute(device, program, &frame, workspace, stream);
    if (switched) device->ops->leave();
    return status;
}

kiln_origin kiln_plan_origin(const kiln_plan *plan) {
    return plan ? plan->solution->origin : KILN_ORIGIN_DEFAULT;
}

const char *kiln_plan_config(const kiln_plan *plan) { return plan ? plan->solution->config : ""; }

const char *kiln_plan_key(const kiln_plan *plan) { return plan ? plan->binding.key : ""; }

const char *kiln_plan_problem(const kiln_plan *plan) { return plan ? plan->binding.problem : ""; }

const char *kiln_plan_device(const kiln_plan *plan) { return plan ? plan->device->model : ""; }
