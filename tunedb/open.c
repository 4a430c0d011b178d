/* Opening, checking and closing a file. */
#include "tunedb/sql.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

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

static kiln_status open_file(struct tunedb *db, const char *path, enum tunedb_access access,
                             int seconds) {
    char *own_path = kiln_arena_text(&db->arena, path);
    const char *uri = file_uri(&db->arena, path, access == TUNEDB_SHIPPED ? "?immutable=1" : "");
    if (!own_path || !uri) return KILN_NO_MEMORY();
    db->path = own_path;
    if (access == TUNEDB_WRITE) make_folders(own_path);

    /* Even a reader may have to roll a journal back. SQLite settles for less where it must. */
    static const int modes[] = {[TUNEDB_WRITE] = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE,
                                [TUNEDB_READ] = SQLITE_OPEN_READWRITE,
                                [TUNEDB_SHIPPED] = SQLITE_OPEN_READONLY};
    if (sqlite3_open_v2(uri, &db->sql, modes[access] | SQLITE_OPEN_URI, NULL) != SQLITE_OK)
        return sqlite3_system_errno(db->sql) ? KILN_FAIL(KILN_ERROR_IO, "cannot open %s: %s", path,
                                                         strerror(sqlite3_system_errno(db->sql)))
                                             : kiln_sql_failure(db);
    sqlite3_busy_timeout(db->sql, 1000 * seconds);
    db->writable = access == TUNEDB_WRITE && !sqlite3_db_readonly(db->sql, "main");
    return kiln_sql_conform(db);
}

kiln_status kiln_tunedb_open(const char *path, enum tunedb_access access, struct tunedb **db) {
    return kiln_tunedb_open_within(path, access, TUNEDB_LOCK_SECONDS, db);
}

kiln_status kiln_tunedb_open_within(const char *path, enum tunedb_access access, int seconds,
                                    struct tunedb **db) {
    struct tunedb *made = calloc(1, sizeof *made);
    if (!made) return KILN_NO_MEMORY();
    pthread_mutexattr_t recursive;
    pthread_mutexattr_init(&recursive);
    pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutex_init(&made->lock, &recursive);
    pthread_mutexattr_destroy(&recursive);
    kiln_status status = open_file(made, path, access, seconds);
    if (status)
        kiln_tunedb_close(made);
    else
        *db = made;
    return status;
}

void kiln_tunedb_close(struct tunedb *db) {
    if (!db) return;
    kiln_sql_disconnect(db);
    pthread_mutex_destroy(&db->lock);
    kiln_arena_free(&db->arena);
    free(db);
}

static void read_text(struct row *row, void *item) { *(const char **)item = kiln_row_text(row); }

kiln_status kiln_tunedb_check(struct tunedb *db) {
    struct results found = {.read = read_text, .size = sizeof(char *), .arena = &db->arena};
    KILN_TRY(kiln_sql_run(db, &found, "PRAGMA integrity_check(1)", ""));
    const char *verdict = *(const char **)found.items;
    if (strcmp(verdict, "ok") == 0) return KILN_OK;
    return KILN_FAIL(KILN_ERROR_IO, "%s is damaged: %s", db->path, verdict);
}

kiln_status kiln_tunedb_check_writable(struct tunedb *db) {
    return db->writable ? KILN_OK : KILN_FAIL(KILN_ERROR_IO, "%s is read-only", db->path);
}

kiln_status kiln_tunedb_compact(struct tunedb *db) { return kiln_sql_script(db, "VACUUM"); }
