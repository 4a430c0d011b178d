/* kiln tune and kiln bench. */
#include "cli/job.h"
#include "runtime/inspect.h"
#include "runtime/loader.h"
#include "runtime/solver.h"
#include "runtime/tuner.h"
#include "runtime/workbench.h"

#include <math.h>
#include <stdlib.h>

enum { TUNE_SECONDS = 30, TUNE_CANDIDATES = 500, TRIALS_SHOWN = 8, BENCH_SAMPLES = 30 };

static int quickest_first(const void *a, const void *b) {
    const struct trial *x = a, *y = b;
    if (x->finalist != y->finalist) return x->finalist ? -1 : 1;
    if (!x->rejection != !y->rejection) return x->rejection ? 1 : -1;
    return (x->microseconds > y->microseconds) - (x->microseconds < y->microseconds);
}

static json_t *list_trials(struct trials *trials, bool all) {
    json_t *rows = json_array();
    qsort(trials->items, (size_t)trials->count, sizeof *trials->items, quickest_first);
    for (int i = 0; i < trials->count; i++) {
        const struct trial *trial = &trials->items[i];
        if (!all && i >= TRIALS_SHOWN && !trial->rejection) continue;
        json_array_append_new(
            rows, json_pack("{s:s, s:o, s:o, s:o}", "config", trial->config, "microseconds",
                            trial->rejection ? json_null() : json_real(trial->microseconds),
                            "error", isfinite(trial->error) ? json_real(trial->error) : json_null(),
                            "rejection", cli_text(trial->rejection)));
    }
    return rows;
}

static kiln_status tune(struct job *job, json_t **report) {
    struct invocation *call = job->call;
    if (call->context->choice.kind == DEVICE_CPU)
        return KILN_BAD_INPUT("the cpu device has nothing to tune");
    if (job->binding.empty)
        return KILN_BAD_INPUT("%s has a dimension of 0, so there is nothing to time",
                              job->binding.problem);
    struct effort effort = {call->budget > 0 ? call->budget : TUNE_SECONDS, TUNE_CANDIDATES, true};
    struct tuning tuning;
    KILN_TRY(kiln_tune(&job->visit, &job->binding, job->given, &effort, &call->arena, &tuning));
    struct program validator; /* so that the database serves `kiln run` where nothing can compile */
    KILN_TRY(
        kiln_prepare(&job->visit, &job->binding, PROGRAM_VALIDATE, NULL, &call->arena, &validator));
    const char *database = call->context->options.database;
    *report = cli_job_report(
        job, "{s:o, s:s, s:f, s:o, s:i, s:o}", "key", cli_text(job->binding.key), "config",
        tuning.winner->config, "microseconds", tuning.winner->microseconds, "default_microseconds",
        tuning.untuned ? json_real(tuning.untuned->microseconds) : json_null(), "tried",
        tuning.trials.count, "stored_in", cli_text(tuning.stored ? database : NULL));
    json_object_set_new(*report, "trials",
                        list_trials(&tuning.trials, call->json || call->verbose));
    /* Storing is all that this command is for, so here, unlike in an op, the store may fail it. */
    if (tuning.stored || !*database) return KILN_OK;
    return KILN_FAIL(KILN_ERROR_IO, "the winner could not be stored in %s", database);
}

kiln_status cli_tune(struct invocation *call, json_t **report) {
    return cli_with_job(call, report, tune);
}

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
