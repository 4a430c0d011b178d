/* kiln db. */
#include "cli/cli.h"
#include "tunedb/tunedb.h"

#include <strings.h>
#include <unistd.h>

static kiln_status read_all(const char *path, struct arena *arena, struct winners *winners,
                            struct misses *misses) {
    struct tunedb *db = NULL;
    KILN_TRY(kiln_tunedb_open(path, TUNEDB_READ, &db));
    kiln_status status = kiln_tunedb_all_winners(db, arena, winners);
    if (!status) status = kiln_tunedb_all_misses(db, arena, misses);
    kiln_tunedb_close(db);
    return status;
}

kiln_status cli_db(struct invocation *call, json_t **report) {
    if (!call->problem) return KILN_BAD_INPUT("db needs an action: list");
    if (strcasecmp(call->problem, "list") != 0)
        return KILN_BAD_INPUT("unknown action '%s'; expected list", call->problem);

    /* The usual file appears on first use. One that was asked for by name must be there. */
    const char *path = call->context->options.database;
    struct winners winners = {0};
    struct misses misses = {0};
    if (*path && (call->options.database || access(path, F_OK) == 0)) {
        kiln_status status = read_all(path, &call->arena, &winners, &misses);
        if (status) return status == KILN_ERROR_IO ? KILN_ERROR_INPUT : status;
    }
    json_t *winner_rows = json_array(), *miss_rows = json_array();
    for (int i = 0; i < winners.count; i++) {
        const struct winner *winner = &winners.items[i];
        json_array_append_new(
            winner_rows, json_pack("{s:o, s:o, s:o, s:f, s:o}", "key", cli_text(winner->shape.key),
                                   "device", cli_text(winner->shape.device), "config",
                                   cli_text(winner->config), "microseconds", winner->microseconds,
                                   "tuned_at", cli_text(winner->tuned_at)));
    }
    for (int i = 0; i < misses.count; i++) {
        const struct miss *miss = &misses.items[i];
        json_array_append_new(miss_rows,
                              json_pack("{s:o, s:o, s:i}", "key", cli_text(miss->key), "device",
                                        cli_text(miss->device), "count", miss->count));
    }
    *report = json_pack("{s:o, s:o, s:o}", "database", cli_text(path), "winners", winner_rows,
                        "misses", miss_rows);
    return KILN_OK;
}
