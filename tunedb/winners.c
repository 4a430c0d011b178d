/* Winners, and the trials that come and go with them. */
#include "tunedb/sql.h"

#define COLUMNS                                                                                    \
    "key, device, space, op, family, scale, config, fingerprint, binary, problem, effort, "        \
    "microseconds, untuned_microseconds, floor_microseconds, searched_scale, tuned_at"
#define SELECT_WINNERS "SELECT " COLUMNS ", target FROM winners LEFT JOIN devices USING (device) "
#define IN_ORDER "ORDER BY device, family, scale, key, space"
#define WHERE_SHAPE "WHERE key = ? AND device = ? AND space = ? "
#define SHAPE(shape) (shape)->key, (shape)->device, (shape)->space

static void read_winner(struct row *row, void *item) {
    struct winner *winner = item;
    winner->shape.key = kiln_row_text(row);
    winner->shape.device = kiln_row_text(row);
    winner->shape.space = kiln_row_int(row);
    winner->shape.op = kiln_row_text(row);
    winner->shape.family = kiln_row_text(row);
    winner->shape.scale = kiln_row_real(row);
    winner->config = kiln_row_text(row);
    winner->fingerprint = kiln_row_text(row);
    winner->binary = kiln_row_text(row);
    winner->problem = kiln_row_text(row);
    unsigned effort = (unsigned)kiln_row_int(row);
    winner->effort = effort <= EFFORT_EXHAUSTIVE ? effort : EFFORT_BRIEF;
    winner->microseconds = kiln_row_real(row);
    winner->untuned_microseconds = kiln_row_real(row);
    winner->floor_microseconds = kiln_row_real(row);
    winner->searched_scale = kiln_row_real(row);
    winner->tuned_at = kiln_row_text(row);
    winner->target = kiln_row_text(row);
}

kiln_status kiln_tunedb_winner(struct tunedb *db, const struct shape_key *shape,
                               struct arena *arena, struct winner *winner) {
    struct results found = {.read = read_winner, .size = sizeof *winner, .arena = arena};
    KILN_TRY(kiln_sql_run(db, &found, SELECT_WINNERS WHERE_SHAPE, "tti", SHAPE(shape)));
    *winner = found.count ? *(struct winner *)found.items : (struct winner){0};
    return KILN_OK;
}

kiln_status kiln_tunedb_relatives(struct tunedb *db, const struct shape_key *shape,
                                  struct arena *arena, struct winners *winners) {
    struct results found = {.read = read_winner, .size = sizeof(struct winner), .arena = arena};
    KILN_TRY(kiln_sql_run(
        db, &found,
        SELECT_WINNERS "WHERE family = ? AND space = ? "
                       "ORDER BY device != ?, key != ?, abs(scale - ?), key, device LIMIT 4",
        "tittr", shape->family, shape->space, shape->device, shape->key, shape->scale));
    *winners = (struct winners){found.items, found.count};
    return KILN_OK;
}

kiln_status kiln_tunedb_winners(struct tunedb *db, const char *key, struct arena *arena,
                                struct winners *winners) {
    struct results found = {.read = read_winner, .size = sizeof(struct winner), .arena = arena};
    KILN_TRY(key ? kiln_sql_run(db, &found, SELECT_WINNERS "WHERE key = ? " IN_ORDER, "t", key)
                 : kiln_sql_run(db, &found, SELECT_WINNERS IN_ORDER, ""));
    *winners = (struct winners){found.items, found.count};
    return KILN_OK;
}

static void read_trial(struct row *row, void *item) {
    struct trial *trial = item;
    size_t length = 0;
    trial->config = kiln_row_text(row);
    trial->rejection = kiln_row_bytes(row, &length);
    trial->finalist = kiln_row_int(row);
    trial->microseconds = kiln_row_real(row);
    trial->spread = kiln_row_real(row);
    trial->error = kiln_row_real(row);
}

kiln_status kiln_tunedb_trials(struct tunedb *db, const struct shape_key *shape,
                               bool finalists_only, struct arena *arena, struct trials *trials) {
    struct results found = {.read = read_trial, .size = sizeof(struct trial), .arena = arena};
    KILN_TRY(kiln_sql_run(
        db, &found,
        "SELECT config, rejection, finalist, microseconds, spread, error FROM trials " WHERE_SHAPE
        "AND finalist >= ? ORDER BY finalist DESC, rejection IS NOT NULL, microseconds, config",
        "ttii", SHAPE(shape), finalists_only));
    *trials = (struct trials){found.items, found.count};
    return KILN_OK;
}

static kiln_status write_winner(struct tunedb *db, const struct winner *winner,
                                const struct trials *trials, bool replace) {
    const struct shape_key *shape = &winner->shape;
    if (replace)
        KILN_TRY(kiln_sql_run(db, NULL, "DELETE FROM winners " WHERE_SHAPE, "tti", SHAPE(shape)));
    KILN_TRY(kiln_sql_run(
        db, NULL,
        "INSERT INTO winners (" COLUMNS ") VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, "
        "coalesce(?, strftime('%Y-%m-%dT%H:%M:%SZ', 'now'))) ON CONFLICT DO NOTHING",
        "ttittrttttirrrrt", SHAPE(shape), shape->op, shape->family, shape->scale, winner->config,
        winner->fingerprint, winner->binary, winner->problem, winner->effort, winner->microseconds,
        winner->untuned_microseconds, winner->floor_microseconds, winner->searched_scale,
        winner->tuned_at));
    if (!sqlite3_changes(db->sql)) return KILN_OK;
    KILN_TRY(kiln_sql_run(db, NULL, "DELETE FROM trials " WHERE_SHAPE, "tti", SHAPE(shape)));
    for (int i = 0; i < trials->count; i++) {
        const struct trial *trial = &trials->items[i];
        KILN_TRY(kiln_sql_run(db, NULL,
                              "INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?, nullif(?, 0), ?, ?)",
                              "ttittirrr", SHAPE(shape), trial->config, trial->rejection,
                              trial->finalist, trial->microseconds, trial->spread, trial->error));
    }
    if (*winner->target)
        KILN_TRY(kiln_sql_run(db, NULL, "INSERT OR REPLACE INTO devices VALUES (?, ?)", "tt",
                              shape->device, winner->target));
    return winner->effort == EFFORT_BRIEF ? KILN_OK
                                          : kiln_tunedb_drop_miss(db, shape->key, shape->device);
}

kiln_status kiln_tunedb_put_winner(struct tunedb *db, const struct winner *winner,
                                   const struct trials *trials, bool replace) {
    KILN_TRY(kiln_tunedb_begin(db));
    return kiln_tunedb_conclude(db, write_winner(db, winner, trials, replace));
}

kiln_status kiln_tunedb_drop_winner(struct tunedb *db, const struct shape_key *shape) {
    KILN_TRY(kiln_tunedb_begin(db));
    kiln_status status =
        kiln_sql_run(db, NULL, "DELETE FROM winners " WHERE_SHAPE, "tti", SHAPE(shape));
    if (!status)
        status = kiln_sql_run(db, NULL, "DELETE FROM trials " WHERE_SHAPE, "tti", SHAPE(shape));
    return kiln_tunedb_conclude(db, status);
}
