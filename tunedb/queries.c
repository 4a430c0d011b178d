/* Reading and writing rows. Text from outside only ever reaches SQL as a bound value. */
#include "base/digest.h"
#include "tunedb/connection.h"

#include <stdarg.h>
#include <string.h>

/* A row being read, column by column. Running out of memory is noticed once, at the end. */
struct row {
    sqlite3_stmt *statement;
    struct arena *arena;
    int column;
    bool starved;
};

static const void *next_bytes(struct row *row, size_t *size) {
    int column = row->column++;
    if (sqlite3_column_type(row->statement, column) == SQLITE_NULL) return NULL;
    const void *bytes = sqlite3_column_blob(row->statement, column);
    *size = (size_t)sqlite3_column_bytes(row->statement, column);
    const void *copy = bytes || !*size ? kiln_arena_copy(row->arena, bytes, *size) : NULL;
    row->starved |= !copy;
    return copy;
}

static const char *next_text(struct row *row) {
    size_t size = 0;
    const char *text = next_bytes(row, &size);
    return text ? text : "";
}

static int next_int(struct row *row) { return sqlite3_column_int(row->statement, row->column++); }

static double next_real(struct row *row) {
    return sqlite3_column_double(row->statement, row->column++);
}

/* The rows of a query, as an array of structs of `size` bytes that `read` fills. */
struct results {
    void (*read)(struct row *row, void *item);
    size_t size;
    struct arena *arena;
    void *items;
    int count;
};

static bool collect(struct results *results, sqlite3_stmt *statement) {
    size_t count = (size_t)results->count;
    if ((count & (count - 1)) == 0) { /* full, at 0 and at each power of two */
        void *larger = kiln_arena_alloc(results->arena, count ? 2 * count : 1, results->size);
        if (!larger) return false;
        if (count) memcpy(larger, results->items, count * results->size);
        results->items = larger;
    }
    struct row row = {.statement = statement, .arena = results->arena};
    results->read(&row, (char *)results->items + count * results->size);
    results->count++;
    return !row.starved;
}

/* `types` has a letter for each value: t(ext, or NULL), i(nt), r(eal), or b(lob, then its size). */
static int bind_values(sqlite3_stmt *statement, const char *types, va_list values) {
    int result = SQLITE_OK;
    for (int i = 1; result == SQLITE_OK && types[i - 1]; i++) {
        if (types[i - 1] == 't') {
            result = sqlite3_bind_text(statement, i, va_arg(values, const char *), -1, NULL);
        } else if (types[i - 1] == 'i') {
            result = sqlite3_bind_int(statement, i, va_arg(values, int));
        } else if (types[i - 1] == 'r') {
            result = sqlite3_bind_double(statement, i, va_arg(values, double));
        } else {
            const void *bytes = va_arg(values, const void *);
            result = sqlite3_bind_blob64(statement, i, bytes, va_arg(values, size_t), NULL);
        }
    }
    return result;
}

/* Runs one statement, with the lock held. `results` is NULL if it returns no rows. */
static kiln_status run(struct tunedb *db, struct results *results, const char *sql,
                       const char *types, ...) {
    sqlite3_stmt *statement = NULL;
    int result = sqlite3_prepare_v2(db->sql, sql, -1, &statement, NULL);
    va_list values;
    va_start(values, types);
    if (result == SQLITE_OK) result = bind_values(statement, types, values);
    va_end(values);
    if (result == SQLITE_OK) result = sqlite3_step(statement);
    while (result == SQLITE_ROW && results && collect(results, statement))
        result = sqlite3_step(statement);
    kiln_status status = result == SQLITE_DONE  ? KILN_OK
                         : result == SQLITE_ROW ? KILN_NO_MEMORY()
                                                : kiln_tunedb_failure(db);
    sqlite3_finalize(statement);
    return status;
}

static struct tunedb *lock(struct tunedb *db) {
    pthread_mutex_lock(&db->lock);
    return db;
}

static kiln_status unlock(struct tunedb *db, kiln_status status) {
    pthread_mutex_unlock(&db->lock);
    return status;
}

#define RUN_ALONE(db, ...) unlock(db, run(lock(db), __VA_ARGS__))

/* ---- Winners and trials ---------------------------------------------------------------------- */

#define WINNER_COLUMNS                                                                             \
    "key, device, space, op, family, scale, config, fingerprint, microseconds, searched_scale"
#define SELECT_WINNERS "SELECT " WINNER_COLUMNS ", tuned_at FROM winners "
#define WHERE_SHAPE "WHERE key = ? AND device = ? AND space = ? "
#define SHAPE(shape) (shape)->key, (shape)->device, (shape)->space

static void read_winner(struct row *row, void *item) {
    struct winner *winner = item;
    winner->shape.key = next_text(row);
    winner->shape.device = next_text(row);
    winner->shape.space = next_int(row);
    winner->shape.op = next_text(row);
    winner->shape.family = next_text(row);
    winner->shape.scale = next_real(row);
    winner->config = next_text(row);
    winner->fingerprint = next_text(row);
    winner->microseconds = next_real(row);
    winner->searched_scale = next_real(row);
    winner->tuned_at = next_text(row);
}

kiln_status kiln_tunedb_winner(struct tunedb *db, const struct shape_key *shape,
                               struct arena *arena, struct winner *winner) {
    struct results found = {.read = read_winner, .size = sizeof *winner, .arena = arena};
    KILN_TRY(RUN_ALONE(db, &found, SELECT_WINNERS WHERE_SHAPE, "tti", SHAPE(shape)));
    *winner = found.count ? *(struct winner *)found.items : (struct winner){0};
    return KILN_OK;
}

kiln_status kiln_tunedb_relatives(struct tunedb *db, const struct shape_key *shape,
                                  struct arena *arena, struct winners *winners) {
    struct results found = {.read = read_winner, .size = sizeof(struct winner), .arena = arena};
    KILN_TRY(RUN_ALONE(db, &found,
                       SELECT_WINNERS "WHERE family = ? AND space = ? "
                                      "ORDER BY device != ?, abs(scale - ?), key, device LIMIT 4",
                       "titr", shape->family, shape->space, shape->device, shape->scale));
    *winners = (struct winners){found.items, found.count};
    return KILN_OK;
}

kiln_status kiln_tunedb_all_winners(struct tunedb *db, struct arena *arena,
                                    struct winners *winners) {
    struct results found = {.read = read_winner, .size = sizeof(struct winner), .arena = arena};
    KILN_TRY(
        RUN_ALONE(db, &found, SELECT_WINNERS "ORDER BY device, family, scale, key, space", ""));
    *winners = (struct winners){found.items, found.count};
    return KILN_OK;
}

static void read_finalist(struct row *row, void *item) {
    struct trial *trial = item;
    trial->finalist = true;
    trial->config = next_text(row);
    trial->microseconds = next_real(row);
    trial->spread = next_real(row);
    trial->error = next_real(row);
}

kiln_status kiln_tunedb_finalists(struct tunedb *db, const struct shape_key *shape,
                                  struct arena *arena, struct trials *trials) {
    struct results found = {.read = read_finalist, .size = sizeof(struct trial), .arena = arena};
    KILN_TRY(RUN_ALONE(db, &found,
                       "SELECT config, microseconds, spread, error FROM trials " WHERE_SHAPE
                       "AND finalist ORDER BY microseconds, config",
                       "tti", SHAPE(shape)));
    *trials = (struct trials){found.items, found.count};
    return KILN_OK;
}

static kiln_status write_winner(struct tunedb *db, const struct winner *winner,
                                const struct trials *trials, bool replace) {
    const struct shape_key *shape = &winner->shape;
    if (replace) KILN_TRY(run(db, NULL, "DELETE FROM winners " WHERE_SHAPE, "tti", SHAPE(shape)));
    KILN_TRY(run(db, NULL,
                 "INSERT OR IGNORE INTO winners (" WINNER_COLUMNS ") VALUES (?,?,?,?,?,?,?,?,?,?)",
                 "ttittrttrr", SHAPE(shape), shape->op, shape->family, shape->scale, winner->config,
                 winner->fingerprint, winner->microseconds, winner->searched_scale));
    if (!sqlite3_changes(db->sql)) return KILN_OK;
    KILN_TRY(run(db, NULL, "DELETE FROM trials " WHERE_SHAPE, "tti", SHAPE(shape)));
    for (int i = 0; i < trials->count; i++) {
        const struct trial *trial = &trials->items[i];
        KILN_TRY(run(db, NULL, "INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?, nullif(?, 0), ?, ?)",
                     "ttittirrr", SHAPE(shape), trial->config, trial->rejection, trial->finalist,
                     trial->microseconds, trial->spread, trial->error));
    }
    return run(db, NULL, "DELETE FROM misses WHERE key = ? AND device = ?", "tt", shape->key,
               shape->device);
}

kiln_status kiln_tunedb_put_winner(struct tunedb *db, const struct winner *winner,
                                   const struct trials *trials, bool replace) {
    kiln_status status = kiln_tunedb_execute(lock(db), "BEGIN IMMEDIATE");
    if (!status) status = kiln_tunedb_conclude(db, write_winner(db, winner, trials, replace));
    return unlock(db, status);
}

/* ---- Binaries -------------------------------------------------------------------------------- */

struct stored_binary {
    struct binary binary;
    const char *checksum;
};

static void read_binary(struct row *row, void *item) {
    struct stored_binary *stored = item;
    stored->binary.key = next_text(row);
    stored->binary.target = next_text(row);
    stored->binary.compiler = next_text(row);
    stored->checksum = next_text(row);
    stored->binary.bytes = next_bytes(row, &stored->binary.size);
}

kiln_status kiln_tunedb_binary(struct tunedb *db, const char *key, struct arena *arena,
                               struct binary *binary) {
    struct results found = {
        .read = read_binary, .size = sizeof(struct stored_binary), .arena = arena};
    *binary = (struct binary){0};
    KILN_TRY(RUN_ALONE(db, &found,
                       "SELECT key, target, compiler, checksum, bytes FROM binaries WHERE key = ?",
                       "t", key));
    if (!found.count) return KILN_OK;
    const struct stored_binary *stored = found.items;
    if (strcmp(kiln_digest(stored->binary.bytes, stored->binary.size).hex, stored->checksum) != 0)
        return KILN_FAIL(KILN_ERROR_MISMATCH, "%s: the binary %s does not match its checksum",
                         db->path, key);
    *binary = stored->binary;
    return KILN_OK;
}

kiln_status kiln_tunedb_put_binary(struct tunedb *db, const struct binary *binary) {
    return RUN_ALONE(db, NULL,
                     "INSERT OR REPLACE INTO binaries (key, target, compiler, checksum, bytes) "
                     "VALUES (?, ?, ?, ?, ?)",
                     "ttttb", binary->key, binary->target, binary->compiler,
                     kiln_digest(binary->bytes, binary->size).hex, binary->bytes, binary->size);
}

/* ---- Misses ---------------------------------------------------------------------------------- */

kiln_status kiln_tunedb_put_miss(struct tunedb *db, const struct miss *miss) {
    return RUN_ALONE(db, NULL,
                     "INSERT INTO misses VALUES (?1, ?2, ?3, ?4) ON CONFLICT (key, device) "
                     "DO UPDATE SET problem = ?3, count = count + ?4",
                     "ttti", miss->key, miss->device, miss->problem, miss->count);
}

static void read_miss(struct row *row, void *item) {
    struct miss *miss = item;
    miss->key = next_text(row);
    miss->device = next_text(row);
    miss->problem = next_text(row);
    miss->count = next_int(row);
}

kiln_status kiln_tunedb_all_misses(struct tunedb *db, struct arena *arena, struct misses *misses) {
    struct results found = {.read = read_miss, .size = sizeof(struct miss), .arena = arena};
    KILN_TRY(RUN_ALONE(db, &found,
                       "SELECT key, device, problem, count FROM misses ORDER BY device, key", ""));
    *misses = (struct misses){found.items, found.count};
    return KILN_OK;
}
