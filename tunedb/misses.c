/* Keys that were served without a winner. */
#include "tunedb/sql.h"

kiln_status kiln_tunedb_put_miss(struct tunedb *db, const struct miss *miss, bool merging) {
    return kiln_sql_run(db, NULL,
                        "INSERT INTO misses VALUES (?1, ?2, ?3, ?4) ON CONFLICT (key, device) "
                        "DO UPDATE SET problem = ?3, "
                        "count = CASE WHEN ?5 THEN max(count, ?4) ELSE count + ?4 END",
                        "tttii", miss->key, miss->device, miss->problem, miss->count, merging);
}

static void read_miss(struct row *row, void *item) {
    struct miss *miss = item;
    miss->key = kiln_row_text(row);
    miss->device = kiln_row_text(row);
    miss->problem = kiln_row_text(row);
    miss->count = kiln_row_int(row);
}

kiln_status kiln_tunedb_misses(struct tunedb *db, struct arena *arena, struct misses *misses) {
    struct results found = {.read = read_miss, .size = sizeof(struct miss), .arena = arena};
    KILN_TRY(kiln_sql_run(
        db, &found,
        "SELECT key, device, problem, count FROM misses ORDER BY count DESC, device, key", ""));
    *misses = (struct misses){found.items, found.count};
    return KILN_OK;
}

kiln_status kiln_tunedb_drop_miss(struct tunedb *db, const char *key, const char *device) {
    return kiln_sql_run(db, NULL, "DELETE FROM misses WHERE key = ? AND device = ?", "tt", key,
                        device);
}
