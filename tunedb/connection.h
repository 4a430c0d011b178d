/* An open database, as schema.c and queries.c share it. */
#ifndef KILN_TUNEDB_CONNECTION_H
#define KILN_TUNEDB_CONNECTION_H

#include "tunedb/tunedb.h"

#include <pthread.h>
#include <sqlite3.h>

struct tunedb {
    pthread_mutex_t lock; /* held for a whole query or transaction */
    sqlite3 *sql;
    const char *path;
    struct arena arena;
};

/* Reports the connection's latest error. */
kiln_status kiln_tunedb_failure(struct tunedb *db);

kiln_status kiln_tunedb_execute(struct tunedb *db, const char *statements);

/* Commits the open transaction if `status` is KILN_OK, and otherwise rolls it back. */
kiln_status kiln_tunedb_conclude(struct tunedb *db, kiln_status status);

#endif
