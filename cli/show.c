/* kiln db list and show. */
#include "cli/db.h"

#include <string.h>
#include <unistd.h>

enum { RUNNERS_UP_SHOWN = 8 };

static json_t *list_winners(const struct winners *winners) {
    json_t *rows = json_array();
    for (int i = 0; i < winners->count; i++) {
        const struct winner *winner = &winners->items[i];
        json_array_append_new(
            rows,
            json_pack("{s:o, s:o, s:o, s:o, s:s, s:o}", "key", cli_text(winner->shape.key),
                      "device", cli_text(winner->shape.device), "config", cli_text(winner->config),
                      "microseconds", cli_measure(winner->microseconds), "effort",
                      cli_effort_names[winner->effort], "tuned_at", cli_text(winner->tuned_at)));
    }
    return rows;
}

/* Those of one key, or all if it is NULL. */
static json_t *list_misses(const struct misses *misses, const char *key) {
    json_t *rows = json_array();
    for (int i = 0; i < misses->count; i++) {
        const struct miss *miss = &misses->items[i];
        if (!key || strcmp(miss->key, key) == 0)
            json_array_append_new(rows,
                                  json_pack("{s:o, s:o, s:i}", "key", cli_text(miss->key), "device",
                                            cli_text(miss->device), "count", miss->count));
    }
    return rows;
}

static kiln_status list(struct invocation *call, struct tunedb *db, json_t **report) {
    struct winners winners = {0};
    struct misses misses = {0};
    struct binaries binaries = {0};
    size_t bytes = 0;
    if (db) {
        KILN_TRY(kiln_tunedb_winners(db, NULL, &call->arena, &winners));
        KILN_TRY(kiln_tunedb_misses(db, &call->arena, &misses));
        KILN_TRY(kiln_tunedb_binaries(db, &call->arena, &binaries));
    }
    for (int i = 0; i < binaries.count; i++) bytes += binaries.items[i].size;
    *report = json_pack("{s:i, s:I, s:o, s:o}", "binaries", binaries.count, "binary_bytes",
                        (json_int_t)bytes, "winners", list_winners(&winners), "misses",
                        list_misses(&misses, NULL));
    return KILN_OK;
}

kiln_status cli_db_list(struct invocation *call, json_t **report) {
    /* The usual file appears on first use. One that was asked for by name must be there. */
    const char *path = call->context->options.database;
    if (*path && (call->options.database || access(path, F_OK) == 0))
        return cli_with_db(call, report, TUNEDB_READ, list);
    KILN_TRY(list(call, NULL, report));
    cli_name_database(path, report);
    return KILN_OK;
}

static void explain_search(const struct invocation *call, const struct winner *winner,
                           const struct trials *trials, json_t *row) {
    json_t *runners_up = json_array(), *rejected = json_array();
    for (int i = 0; i < trials->count; i++) {
        const struct trial *trial = &trials->items[i];
        json_t *cells = cli_report_trial(trial);
        if (trial->rejection) {
            json_array_append_new(rejected,
                                  json_pack("{s:o, s:o}", "config", cli_text(trial->config),
                                            "rejection", cli_text(trial->rejection)));
        } else if (strcmp(trial->config, winner->config) == 0) {
            json_object_set(row, "spread", json_object_get(cells, "spread"));
            json_object_set(row, "error", json_object_get(cells, "error"));
        } else if (call->json || call->verbose || json_array_size(runners_up) < RUNNERS_UP_SHOWN) {
            json_object_del(cells, "rejection");
            json_array_append(runners_up, cells);
        }
        json_decref(cells);
    }
    json_object_set_new(row, "tried", json_integer(trials->count));
    json_object_set_new(row, "runners_up", runners_up);
    json_object_set_new(row, "rejected", rejected);
}

static kiln_status explain(struct invocation *call, struct tunedb *db, const struct winner *winner,
                           json_t *rows) {
    struct assessment assessment;
    struct trials trials;
    KILN_TRY(cli_assess(call, winner, NULL, &call->arena, &assessment));
    KILN_TRY(kiln_tunedb_trials(db, &winner->shape, false, &call->arena, &trials));
    json_t *row =
        json_pack("{s:o, s:o, s:o, s:s}", "device", cli_text(winner->shape.device), "problem",
                  cli_text(winner->problem), "tuned_at", cli_text(winner->tuned_at), "standing",
                  cli_standing_names[assessment.standing]);
    if (assessment.why) json_object_set_new(row, "because", cli_text(assessment.why));
    cli_report_winner(row, winner);
    explain_search(call, winner, &trials, row);
    json_array_append_new(rows, row);
    return KILN_OK;
}

/* A key as `list` prints it is looked up as it stands, so it needs no op. */
static kiln_status show(struct invocation *call, struct tunedb *db, json_t **report) {
    struct shape_key shape = {.key = call->problem, .device = ""};
    struct winners winners, relatives;
    struct misses misses;
    KILN_TRY(kiln_tunedb_winners(db, shape.key, &call->arena, &winners));
    if (!winners.count || call->options.deterministic) {
        struct binding binding;
        KILN_TRY(kiln_bind(call->context, call->problem, NULL, 0, 0, &call->arena, &binding));
        shape = (struct shape_key){binding.key,    "",           binding.space_version, binding.op,
                                   binding.family, binding.scale};
        KILN_TRY(kiln_tunedb_winners(db, shape.key, &call->arena, &winners));
    }
    KILN_TRY(kiln_tunedb_misses(db, &call->arena, &misses));
    json_t *rows = json_array();
    *report = json_pack("{s:o, s:o, s:o}", "key", cli_text(shape.key), "misses",
                        list_misses(&misses, shape.key), "winners", rows);
    for (int i = 0; i < winners.count; i++) KILN_TRY(explain(call, db, &winners.items[i], rows));
    if (winners.count) return KILN_OK;
    KILN_TRY(kiln_tunedb_relatives(db, &shape, &call->arena, &relatives));
    json_object_set_new(*report, "nearest", list_winners(&relatives));
    return KILN_FAIL(KILN_ERROR_NOT_TUNED, "there is no winner for '%s'", shape.key);
}

kiln_status cli_db_show(struct invocation *call, json_t **report) {
    return cli_with_db(call, report, TUNEDB_READ, show);
}
