/* The file format, and opening a file.
 *
 * A Kiln database is an SQLite file whose application_id is "Kiln" and whose user_version counts
 * the entries of `migrations` that have been applied. Those entries are history: never edit one,
 * add the next. The journal is a rollback journal, not WAL, so that the one file is always whole,
 * can be copied, and works on network file systems.
 *
 * winners   The config for a shape key on a device model, under a version of the op's space.
 *           `family` and `scale` find the winners of other buckets, and `searched_scale` is the
 *           bucket for which its candidates were compiled. `fingerprint` is the hash of the source
 *           that won, and tells whether the template has changed since.
 * trials    Every config of the search behind a winner. They come and go with that winner.
 * binaries  Compiled code, under the hash of its source, options and target.
 * misses    Keys that the `nearest` mode served without a winner.
 *
 * Nothing in a file names a path or a host. Times are UTC. */
#include "tunedb/connection.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { APPLICATION_ID = 0x4b696c6e, BUSY_MILLISECONDS = 5000 };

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
};

enum { FORMAT = KILN_COUNT(migrations) };

kiln_status kiln_tunedb_failure(struct tunedb *db) {
    if (sqlite3_errcode(db->sql) == SQLITE_NOMEM) return KILN_NO_MEMORY();
    bool busy = sqlite3_errcode(db->sql) == SQLITE_BUSY;
    return KILN_FAIL(busy ? KILN_ERROR_UNAVAILABLE : KILN_ERROR_IO, "%s: %s", db->path,
                     sqlite3_errmsg(db->sql));
}

kiln_status kiln_tunedb_execute(struct tunedb *db, const char *statements) {
    return sqlite3_exec(db->sql, statements, NULL, NULL, NULL) == SQLITE_OK
               ? KILN_OK
               : kiln_tunedb_failure(db);
}

kiln_status kiln_tunedb_conclude(struct tunedb *db, kiln_status status) {
    if (!status) status = kiln_tunedb_execute(db, "COMMIT");
    if (status) sqlite3_exec(db->sql, "ROLLBACK", NULL, NULL, NULL);
    return status;
}

/* The file's format, which is 0 for an empty one. Refuses any that this code cannot use. */
static kiln_status read_format(struct tunedb *db, int *format) {
    sqlite3_stmt *query = NULL;
    kiln_status status = KILN_OK;
    if (sqlite3_prepare_v2(db->sql,
                           "SELECT application_id, user_version, (SELECT count(*) FROM "
                           "sqlite_master) FROM pragma_application_id, pragma_user_version",
                           -1, &query, NULL) != SQLITE_OK ||
        sqlite3_step(query) != SQLITE_ROW) {
        status = kiln_tunedb_failure(db);
    } else {
        int id = sqlite3_column_int(query, 0);
        *format = sqlite3_column_int(query, 1);
        bool empty = !id && !*format && !sqlite3_column_int(query, 2);
        if (!empty && (id != APPLICATION_ID || *format < 1))
            status = KILN_FAIL(KILN_ERROR_IO, "%s is not a Kiln database", db->path);
        else if (*format > FORMAT)
            status = KILN_FAIL(KILN_ERROR_IO, "%s has format %d, but this Kiln reads up to %d",
                               db->path, *format, FORMAT);
    }
    sqlite3_finalize(query);
    return status;
}

static kiln_status migrate(struct tunedb *db) {
    KILN_TRY(kiln_tunedb_execute(db, "BEGIN IMMEDIATE"));
    int format = 0;
    kiln_status status = read_format(db, &format); /* another process may have got here first */
    for (; !status && format < FORMAT; format++)
        status = kiln_tunedb_execute(db, migrations[format]);
    char stamp[96];
    snprintf(stamp, sizeof stamp, "PRAGMA application_id = %d; PRAGMA user_version = %d",
             APPLICATION_ID, FORMAT);
    if (!status) status = kiln_tunedb_execute(db, stamp);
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
    sqlite3_close(db->sql);
    db->sql = copy;
    return copied ? KILN_OK : kiln_tunedb_failure(db);
}

static void make_folders(char *path) {
    for (char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700); /* if it fails, opening the file will say so */
        *slash = '/';
    }
}

/* With all that could mean something to SQLite escaped, so that a path is only ever a path. */
static char *file_uri(struct arena *arena, const char *path, const char *query) {
    char *escaped = kiln_arena_alloc(arena, strlen(path) + 1, 3);
    if (!escaped) return NULL;
    for (size_t i = 0; path[i]; i++) snprintf(escaped + 3 * i, 4, "%%%02x", (unsigned char)path[i]);
    return kiln_arena_format(arena, "file:%s%s%s", path[0] == '/' ? "" : "./", escaped, query);
}

static kiln_status open_file(struct tunedb *db, const char *path, enum tunedb_access access) {
    char *own_path = kiln_arena_format(&db->arena, "%s", path);
    const char *uri = file_uri(&db->arena, path, access == TUNEDB_SHIPPED ? "?immutable=1" : "");
    if (!own_path || !uri) return KILN_NO_MEMORY();
    db->path = own_path;
    if (access == TUNEDB_WRITE) make_folders(own_path);

    int mode =
        access == TUNEDB_WRITE ? SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE : SQLITE_OPEN_READONLY;
    if (sqlite3_open_v2(uri, &db->sql, mode | SQLITE_OPEN_URI, NULL) != SQLITE_OK)
        return sqlite3_system_errno(db->sql) ? KILN_FAIL(KILN_ERROR_IO, "cannot open %s: %s", path,
                                                         strerror(sqlite3_system_errno(db->sql)))
                                             : kiln_tunedb_failure(db);
    sqlite3_busy_timeout(db->sql, BUSY_MILLISECONDS);

    int format = 0;
    KILN_TRY(read_format(db, &format));
    if (format == FORMAT) return KILN_OK;
    if (access != TUNEDB_WRITE) KILN_TRY(move_to_memory(db));
    return migrate(db);
}

kiln_status kiln_tunedb_open(const char *path, enum tunedb_access access, struct tunedb **db) {
    struct tunedb *made = calloc(1, sizeof *made);
    if (!made) return KILN_NO_MEMORY();
    pthread_mutex_init(&made->lock, NULL);
    kiln_status status = open_file(made, path, access);
    if (status)
        kiln_tunedb_close(made);
    else
        *db = made;
    return status;
}

void kiln_tunedb_close(struct tunedb *db) {
    if (!db) return;
    sqlite3_close(db->sql);
    pthread_mutex_destroy(&db->lock);
    kiln_arena_free(&db->arena);
    free(db);
}
