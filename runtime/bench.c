/* kiln_bench: the time of the config that a call would get. */
#include "base/summary.h"
#include "runtime/backlog.h"
#include "runtime/launch/inspect.h"
#include "runtime/tune/harness.h"
#include "runtime/tune/subject.h"

enum { USUAL_SAMPLES = 30 };

static kiln_status measure(struct subject *subject, struct harness *harness, int count) {
    const struct frame *frame = kiln_harness_frame(harness);
    const struct solution *solution = NULL;
    double *samples = kiln_arena_alloc(&subject->arena, (size_t)count, sizeof *samples);
    if (!samples) return KILN_NO_MEMORY();
    struct cost cost;
    size_t workspace = 0;
    KILN_TRY(kiln_solve(&subject->scope, &subject->binding, subject->given, &solution));
    KILN_TRY(kiln_backlog_settle(
        &subject->scope, &(struct call){solution, &subject->binding, subject->given}, &solution));
    KILN_TRY(kiln_measure_cost(&subject->scope, &subject->binding, frame, &cost));
    KILN_TRY(kiln_workspace_bytes(&solution->program, frame, &workspace));
    KILN_TRY(kiln_harness_time(harness, &solution->program, samples, 1)); /* to warm up */
    KILN_TRY(kiln_harness_time(harness, &solution->program, samples, count));
    struct summary summary = kiln_summarize(samples, count);

    subject->report =
        json_pack("{s:s, s:s, s:f, s:f, s:I, s:f, s:f}", "config", solution->config, "origin",
                  kiln_origin_name(solution->origin), "microseconds", summary.median, "spread",
                  summary.spread, "workspace_bytes", (json_int_t)workspace, "useful_flops",
                  cost.flops, "least_bytes", cost.bytes);
    if (subject->scope.device->target.simulated || summary.median <= 0)
        return KILN_OK; /* no roofline */
    json_object_set_new(subject->report, "l2",
                        json_string(subject->binding.cold ? "cold" : "warm"));
    json_object_set_new(subject->report, "floor_microseconds", json_real(1e6 * cost.seconds));
    json_object_set_new(subject->report, "roofline_share",
                        json_real(1e6 * cost.seconds / summary.median));
    return KILN_OK;
}

kiln_status kiln_bench(kiln_context *context, const char *problem, const kiln_arg *args,
                       size_t count, int samples, kiln_stream stream, kiln_report **report) {
    struct subject subject;
    struct harness *harness = NULL;
    kiln_status status = kiln_subject_open(context, problem, args, count, stream, &subject);
    if (!status && samples < 0) status = KILN_BAD_INPUT("kiln_bench: `samples` is %d", samples);
    if (!status)
        status =
            kiln_harness_open(&subject.scope, &subject.binding, subject.given, false, &harness);
    if (!status) status = measure(&subject, harness, samples ? samples : USUAL_SAMPLES);
    kiln_harness_close(harness);
    return kiln_subject_close(&subject, status, report);
}
