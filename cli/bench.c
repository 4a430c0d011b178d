/* kiln bench. */
#include "base/summary.h"
#include "cli/job.h"
#include "runtime/inspect.h"
#include "runtime/solver.h"
#include "runtime/workbench.h"

enum { BENCH_SAMPLES = 30 };

static kiln_status measure(struct job *job, struct workbench *bench, json_t **report) {
    const struct frame *frame = kiln_workbench_frame(bench);
    const struct solution *solution = NULL;
    int count = job->call->repeat ? job->call->repeat : BENCH_SAMPLES;
    double *samples = kiln_arena_alloc(&job->call->arena, (size_t)count, sizeof *samples);
    if (!samples) return KILN_NO_MEMORY();
    struct cost cost;
    size_t workspace = 0;
    KILN_TRY(kiln_solve(&job->visit, &job->binding, job->given, &solution));
    KILN_TRY(kiln_measure_cost(&job->visit, &job->binding, frame, &cost));
    KILN_TRY(kiln_workspace_bytes(&solution->program, frame, &workspace));
    KILN_TRY(kiln_workbench_time(bench, &solution->program, samples, 1)); /* to warm up */
    KILN_TRY(kiln_workbench_time(bench, &solution->program, samples, count));
    struct summary summary = kiln_summarize(samples, count);

    *report =
        cli_job_report(job, "{s:s, s:s, s:f, s:f, s:I, s:f, s:f}", "config", solution->config,
                       "origin", kiln_origin_name(solution->origin), "microseconds", summary.median,
                       "spread", summary.spread, "workspace_bytes", (json_int_t)workspace,
                       "useful_flops", cost.flops, "least_bytes", cost.bytes);
    if (job->visit.device->target.simulated || summary.median <= 0)
        return KILN_OK; /* no roofline */
    json_object_set_new(*report, "l2", json_string(job->binding.cold ? "cold" : "warm"));
    json_object_set_new(*report, "floor_microseconds", json_real(1e6 * cost.seconds));
    json_object_set_new(*report, "roofline_share", json_real(1e6 * cost.seconds / summary.median));
    return KILN_OK;
}

static kiln_status bench(struct job *job, json_t **report) {
    struct workbench *bench = NULL;
    kiln_status status = kiln_workbench_open(&job->visit, &job->binding, job->given, false, &bench);
    if (!status) status = measure(job, bench, report);
    kiln_workbench_close(bench);
    return status;
}

kiln_status cli_bench(struct invocation *call, json_t **report) {
    return cli_with_job(call, report, bench);
}
