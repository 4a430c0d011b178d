/* The file format.
 *
 * A Kiln database is an SQLite file whose application_id is "Kiln" and whose user_version counts
 * the entries of `migrations` that have been applied. Those entries are history: never edit one,
 * add the next. The journal is a rollback journal, not WAL, so that the one file is always whole,
 * can be copied, and works on network file systems.
 *
 * winners   The config for a shape key on a device model, under a version of the op's space.
 *           `family` and `scale` find the winners of other buckets, and `searched_scale` is the
 *           bucket for which its candidates were compiled. `fingerprint` is the hash of the source
 *           that won, and tells whether the template has changed since. `binary` is the key of
 *           that source's binary, `problem` what it was timed on, and `effort` an enum effort.
 * devices   Each model's limits, with which its winners' sources can be made again on any machine.
 * trials    Every config of the search behind a winner. They come and go with that winner.
 * binaries  Compiled code, under the hash of its source, options and target. An export has its
 *           winners' launch records here too (runtime/launch/record.h).
 * misses    Keys that were served without a winner, or whose offline search was cut short.
 *
 * An export is sealed: its schema cookie, which SQLite only ever compares with itself, is SEAL plus
 * its change counter. Both are in the file's header, and any later write breaks the relation. So an
 * export, which can be made again, is told from a backup, which cannot.
 *
 * Nothing in a file names a host, or any path but that of the simulator's compiler. Times are UTC.
 */
#include "tunedb/sql.h"

#include <endian.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

enum { APPLICATION_ID = 0x4b696c6e, SEAL = 0x4b690000 };
enum { CHANGE_COUNTER_AT = 24, SCHEMA_COOKIE_AT = 40, APPLICATION_ID_AT = 68 }; /* in the header */

static const char *const migrations[] = {
    "CREATE TABLE winners ("
    "  key TEXT NOT NULL, device TEXT NOT NULL, space INTEGER NOT NULL,"
    "  op TEXT NOT NULL, family TEXT NOT NULL, scale REAL NOT NULL,"
    "  config TEXT NOT NULL, fingerprint TEXT NOT NULL, microseconds REAL NOT NULL,"
    "  searched_scale REAL NOT NULL,"
    "  tuned_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ', 'now')),"
    "  PRIMARY KEY (key, device, space)) WITHOUT ROWID;"
    "CREATE INDEX winners_by_family ON winners (family, space);"
    "CREATE TABLE trials ("
    "  key TEXT NOT NULL, device TEXT NOT NULL, space INTEGER NOT NULL, config TEXT NOT NULL,"
    "  rejection TEXT, finalist INTEGER NOT NULL, microseconds REAL, spread REAL, error REAL,"
    "  PRIMARY KEY (key, device, space, config)) WITHOUT ROWID;"
    "CREATE TABLE binaries ("
    "  key TEXT PRIMARY KEY NOT NULL, target TEXT NOT NULL, compiler TEXT NOT NULL,"
    "  checksum TEXT NOT NULL,"
    "  stored_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ', 'now')),"
    "  bytes BLOB NOT NULL);"
    "CREATE TABLE misses ("
    "  key TEXT NOT NULL, device TEXT NOT NULL, problem TEXT NOT NULL, count INTEGER NOT NULL,"
    "  PRIMARY KEY (key, device)) WITHOUT ROWID;",

    "ALTER TABLE winners ADD COLUMN binary TEXT NOT NULL DEFAULT '';"
    "ALTER TABLE winners ADD COLUMN problem TEXT NOT NULL DEFAULT '';"
    "ALTER TABLE winners ADD COLUMN effort INTEGER NOT NULL DEFAULT 0;"
    "ALTER TABLE winners ADD COLUMN untuned_microseconds REAL NOT NULL DEFAULT 0;"
    "ALTER TABLE winners ADD COLUMN floor_microseconds REAL NOT NULL DEFAULT 0;"
    "UPDATE winners SET problem = key;"
    "CREATE TABLE devices (device TEXT PRIMARY KEY NOT NULL, target TEXT NOT NULL) WITHOUT ROWID;",
};

enum { FORMAT = KILN_COUNT(migrations) };

struct header {
    int id, format, tables;
    double claimed_bytes, file_bytes;
};

/* The file is measured while the query holds its lock, so no writer is at work. */
static void read_header(struct row *row, void *item) {
    struct header *header = item;
    sqlite3_file *file = kiln_sql_file(sqlite3_db_handle(row->statement));
    sqlite3_int64 size = INT64_MAX; /* for a copy in memory */
    if (file) file->pMethods->xFileSize(file, &size);
    header->id = kiln_row_int(row);
    header->format = kiln_row_int(row);
    header->tables = kiln_row_int(row);
    header->claimed_bytes = kiln_row_real(row);
    header->file_bytes = (double)size;
}

/* The file's format, which is 0 for an empty one. Refuses any that this code cannot use. SQLite
 * itself overlooks a cut within the last page, and takes a file of one byte for an empty one. */
static kiln_status read_format(struct tunedb *db, int *format) {
    struct results found = {
        .read = read_header, .size = sizeof(struct header), .arena = &db->arena};
    KILN_TRY(kiln_sql_run(db, &found,
                          "SELECT application_id, user_version, (SELECT count(*) FROM "
                          "sqlite_master), page_count * page_size FROM pragma_application_id, "
                          "pragma_user_version, pragma_page_count, pragma_page_size",
                          ""));
    const struct header *header = found.items;
    *format = header->format;
    struct stat about;
    bool empty = !header->id && !header->format && !header->tables &&
                 (stat(db->absolute, &about) != 0 || about.st_size != 1);
    bool foreign = !empty && (header->id != APPLICATION_ID || header->format < 1);
    bool cut_off = !empty && header->file_bytes < header->claimed_bytes;
    db->damaged |= foreign || cut_off;
    if (foreign) return KILN_FAIL(KILN_ERROR_IO, "%s is not a Kiln database", db->path);
    if (header->format > FORMAT)
        return KILN_FAIL(KILN_ERROR_IO, "%s has format %d, but this Kiln reads up to %d", db->path,
                         header->format, FORMAT);
    if (cut_off)
        return KILN_FAIL(KILN_ERROR_IO, "%s is cut off: it has %.0f of its %.0f bytes", db->path,
                         header->file_bytes, header->claimed_bytes);
    return KILN_OK;
}

static kiln_status migrate(struct tunedb *db) {
    KILN_TRY(kiln_tunedb_begin(db));
    int format = 0;
    kiln_status status = read_format(db, &format); /* another process may have got here first */
    for (; !status && format < FORMAT; format++) status = kiln_sql_script(db, migrations[format]);
    char stamp[96];
    snprintf(stamp, sizeof stamp, "PRAGMA application_id = %d; PRAGMA user_version = %d",
             APPLICATION_ID, FORMAT);
    if (!status) status = kiln_sql_script(db, stamp);
    return kiln_tunedb_conclude(db, status);
}

/* Swaps the connection for one to a copy in memory, which may be migrated. */
static kiln_status move_to_memory(struct tunedb *db) {
    sqlite3 *copy = NULL;
    sqlite3_backup *backup = sqlite3_open(":memory:", &copy) == SQLITE_OK
                                 ? sqlite3_backup_init(copy, "main", db->sql, "main")
                                 : NULL;
    bool copied = backup && sqlite3_backup_step(backup, -1) == SQLITE_DONE;
    sqlite3_backup_finish(backup);
    kiln_sql_replace(db, copy);
    return copied ? KILN_OK : kiln_sql_failure(db);
}

kiln_status kiln_sql_conform(struct tunedb *db) {
    int format = 0;
    KILN_TRY(read_format(db, &format));
    if (db->writable) return format == FORMAT ? KILN_OK : migrate(db);
    if (format < FORMAT) {
        KILN_TRY(move_to_memory(db));
        KILN_TRY(migrate(db));
    }
    return kiln_sql_script(db, "PRAGMA query_only = true");
}

static uint32_t word_at(const unsigned char *header, int offset) {
    uint32_t word = 0;
    memcpy(&word, header + offset, sizeof word);
    return be32toh(word);
}

kiln_status kiln_tunedb_seal(struct tunedb *db) {
    unsigned char header[TUNEDB_HEADER_SIZE] = {0};
    char stamp[64];
    KILN_TRY(kiln_tunedb_begin(db));
    sqlite3_file *file = kiln_sql_file(db->sql);
    if (file) file->pMethods->xRead(file, header, sizeof header, 0);
    snprintf(stamp, sizeof stamp, "PRAGMA schema_version = %u", /* this commit counts too */
             SEAL + word_at(header, CHANGE_COUNTER_AT) + 1);
    return kiln_tunedb_conclude(db, kiln_sql_script(db, stamp));
}

bool kiln_tunedb_is_sealed(const unsigned char header[TUNEDB_HEADER_SIZE]) {
    return word_at(header, APPLICATION_ID_AT) == APPLICATION_ID &&
           word_at(header, SCHEMA_COOKIE_AT) == SEAL + word_at(header, CHANGE_COUNTER_AT);
}
