/* kiln tune: its reports. */
#include "cli/tune.h"

#include "base/system.h"

static const char *const state_names[] = {"left",  "running",   "kept",
                                          "tuned", "cut short", "failed"};

static json_t *make_row(const struct chore *chore) {
    json_t *row = json_pack("{s:o, s:o, s:s}", "key", cli_text(chore->key), "device",
                            cli_text(chore->model), "outcome", state_names[chore->state]);
    cli_report_winner(row, &chore->stored);
    json_object_update_existing(row, chore->report);
    return row;
}

static kiln_status summarize(struct invocation *call, const struct agenda *agenda, double seconds,
                             json_t **report) {
    const struct chore *failed = NULL;
    int counts[KILN_COUNT(state_names)] = {0};
    json_t *rows = json_array(), *failures = json_array();
    for (const struct chore *chore = agenda->chores; chore < agenda->chores + agenda->count;
         chore++) {
        counts[chore->state]++;
        json_array_append_new(rows, make_row(chore));
        if (chore->state != CHORE_FAILED) continue;
        if (!failed) failed = chore;
        json_array_append_new(failures, json_pack("{s:o, s:o}", "key", cli_text(chore->key),
                                                  "reason", cli_text(chore->failure)));
    }
    int left = counts[CHORE_LEFT] + counts[CHORE_CUT_SHORT];
    *report = json_pack("{s:o, s:i, s:i, s:i, s:i, s:f, s:o, s:o}", "database",
                        cli_text(call->context->options.database), "tuned", counts[CHORE_TUNED],
                        "kept", counts[CHORE_KEPT], "left", left, "failed", counts[CHORE_FAILED],
                        "seconds", seconds, "problems", rows, "failures", failures);
    if (!failed && left)
        kiln_log(call->context, KILN_LOG_WARNING,
                 "the budget is spent with %d left; the same command goes on from here", left);
    if (!failed) return KILN_OK;
    return KILN_FAIL(failed->status, "%d of %d searches failed. The first: %s",
                     counts[CHORE_FAILED], agenda->count, failed->failure ? failed->failure : "");
}

kiln_status cli_tune(struct invocation *call, json_t **report) {
    struct agenda agenda = {0};
    double began = kiln_now();
    KILN_TRY(cli_make_agenda(call, &agenda));
    KILN_TRY(cli_work(call, &agenda));
    if (agenda.lone) {
        const struct chore *chore = agenda.chores;
        *report = chore->report;
        return chore->status ? KILN_FAIL(chore->status, "%s", chore->failure ? chore->failure : "")
                             : KILN_OK;
    }
    kiln_status status = summarize(call, &agenda, kiln_now() - began, report);
    for (int i = 0; i < agenda.count; i++) json_decref(agenda.chores[i].report);
    return status;
}
