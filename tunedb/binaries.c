/* Compiled code, under a checksum and a limit on its total size. */
#include "base/digest.h"
#include "tunedb/sql.h"

#include <math.h>
#include <string.h>

struct stored_binary {
    struct binary binary;
    const char *checksum;
};

static void read_binary(struct row *row, void *item) {
    struct stored_binary *stored = item;
    stored->binary.key = kiln_row_text(row);
    stored->binary.target = kiln_row_text(row);
    stored->binary.compiler = kiln_row_text(row);
    stored->checksum = kiln_row_text(row);
    stored->binary.bytes = kiln_row_bytes(row, &stored->binary.size);
}

kiln_status kiln_tunedb_binary(struct tunedb *db, const char *key, struct arena *arena,
                               struct binary *binary) {
    struct results found = {
        .read = read_binary, .size = sizeof(struct stored_binary), .arena = arena};
    *binary = (struct binary){0};
    KILN_TRY(kiln_sql_run(
        db, &found, "SELECT key, target, compiler, checksum, bytes FROM binaries WHERE key = ?",
        "t", key));
    if (!found.count) return KILN_OK;
    const struct stored_binary *stored = found.items;
    if (strcmp(kiln_digest(stored->binary.bytes, stored->binary.size).hex, stored->checksum) != 0)
        return KILN_FAIL(KILN_ERROR_MISMATCH, "%s: the binary %s does not match its checksum",
                         db->path, key);
    *binary = stored->binary;
    return KILN_OK;
}

static void read_key_and_size(struct row *row, void *item) {
    struct binary *binary = item;
    binary->key = kiln_row_text(row);
    binary->size = (size_t)kiln_row_int(row);
}

kiln_status kiln_tunedb_binaries(struct tunedb *db, struct arena *arena,
                                 struct binaries *binaries) {
    struct results found = {
        .read = read_key_and_size, .size = sizeof(struct binary), .arena = arena};
    KILN_TRY(
        kiln_sql_run(db, &found, "SELECT key, length(bytes) FROM binaries ORDER BY rowid", ""));
    *binaries = (struct binaries){found.items, found.count};
    return KILN_OK;
}

/* The newest comes first whatever else holds, since its winner is stored only after it. */
static const char TRIM[] =
    "DELETE FROM binaries WHERE (SELECT total(length(bytes)) FROM binaries) > ?2 AND key IN ("
    "  SELECT key FROM ("
    "    SELECT key, sum(size) OVER ("
    "      ORDER BY key = ?1 DESC, key IN (SELECT binary FROM winners) DESC, place DESC) AS kept"
    "    FROM (SELECT key, length(bytes) AS size, rowid AS place FROM binaries LIMIT -1))"
    "  WHERE kept > ?2)";

kiln_status kiln_tunedb_put_binary(struct tunedb *db, const struct binary *binary, double limit) {
    if ((double)binary->size > limit) return KILN_OK;
    KILN_TRY(kiln_tunedb_begin(db));
    kiln_status status =
        kiln_sql_run(db, NULL,
                     "INSERT OR REPLACE INTO binaries (key, target, compiler, checksum, bytes) "
                     "VALUES (?, ?, ?, ?, ?)",
                     "ttttb", binary->key, binary->target, binary->compiler,
                     kiln_digest(binary->bytes, binary->size).hex, binary->bytes, binary->size);
    if (!status && isfinite(limit)) status = kiln_sql_run(db, NULL, TRIM, "tr", binary->key, limit);
    return kiln_tunedb_conclude(db, status);
}

kiln_status kiln_tunedb_drop_binary(struct tunedb *db, const char *key) {
    return kiln_sql_run(db, NULL, "DELETE FROM binaries WHERE key = ?", "t", key);
}
