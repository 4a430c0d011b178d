#include "runtime/referee.h"

kiln_status kiln_referee_open(const struct visit *visit, const struct binding *binding,
                              const struct frame *given, const struct watcher *watcher,
                              struct arena *arena, struct referee *referee) {
    referee->watcher = watcher;
    KILN_TRY(kiln_bind(visit->device->context, binding->ragged, NULL, 0, 0, arena,
                       &referee->ragged_binding));
    KILN_TRY(kiln_workbench_open(visit, &referee->ragged_binding, NULL, true, &referee->ragged));
    KILN_TRY(kiln_workbench_expect(referee->ragged, NULL));
    return kiln_workbench_open(visit, binding, given, true, &referee->full);
}

void kiln_referee_close(struct referee *referee) {
    kiln_workbench_close(referee->full);
    kiln_workbench_close(referee->ragged);
}

bool kiln_referee_breached(const struct referee *referee) {
    return kiln_workbench_breached(referee->ragged) || kiln_workbench_breached(referee->full);
}

/* The time that the reference takes is not held against `config`. */
static kiln_status expect_reference(struct referee *referee, const char *config) {
    if (referee->watcher) referee->watcher->begin(ACTIVITY_OWN, NULL);
    kiln_status status = kiln_workbench_expect(referee->full, NULL);
    if (referee->watcher) referee->watcher->begin(ACTIVITY_RUNNING, config);
    return status;
}

/* The others could share a hole in the anchor's outputs, so only the reference can excuse one. */
static kiln_status set_anchor(struct referee *referee, const char *config,
                              const struct program *program) {
    double holes = 0, excused = 0;
    KILN_TRY(kiln_workbench_expect(referee->full, program));
    KILN_TRY(kiln_workbench_unwritten(referee->full, &holes));
    if (holes > 0) {
        KILN_TRY(expect_reference(referee, config));
        KILN_TRY(kiln_workbench_unwritten(referee->full, &excused));
        if (holes > excused)
            return KILN_FAIL(KILN_ERROR_MISMATCH, "it left %.0f elements unwritten",
                             holes - excused);
        KILN_TRY(kiln_workbench_expect(referee->full, program));
    }
    referee->anchor = program;
    return KILN_OK;
}

/* A candidate disagrees with the anchor. If the reference sides with the candidate, it takes the
 * anchor's place. If it does not, the anchor stays: on some inputs no kernel is within tolerance,
 * and they still deserve an answer. */
static kiln_status arbitrate(struct referee *referee, const char *config,
                             const struct program *program) {
    double error = 0;
    KILN_TRY(expect_reference(referee, config));
    kiln_status verdict = kiln_workbench_check(referee->full, program, &error);
    if (verdict) KILN_TRY(kiln_workbench_expect(referee->full, referee->anchor));
    referee->overruled = verdict == KILN_OK;
    return verdict;
}

kiln_status kiln_referee_judge(struct referee *referee, const char *config,
                               const struct program *program, double *error) {
    double full_error = 0;
    KILN_TRY(kiln_workbench_check(referee->ragged, program, error));
    if (!referee->anchor) return set_anchor(referee, config, program);
    kiln_status status = kiln_workbench_check(referee->full, program, &full_error);
    return status == KILN_ERROR_MISMATCH && !referee->overruled
               ? arbitrate(referee, config, program)
               : status;
}

kiln_status kiln_referee_confirm(struct referee *referee, const char *config,
                                 const struct program *program) {
    double error = 0;
    KILN_TRY(expect_reference(referee, config));
    return kiln_workbench_check(referee->full, program, &error);
}
