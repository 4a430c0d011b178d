/* The tuning database: one SQLite file of winners, trials, binaries and misses. schema.c describes
 * the format. A handle may be shared by threads, and a file by processes.
 *
 * Trouble with the file is KILN_ERROR_IO, but a lock that outlasts the wait for it is
 * KILN_ERROR_UNAVAILABLE. Finding nothing is no failure. */
#ifndef KILN_TUNEDB_TUNEDB_H
#define KILN_TUNEDB_TUNEDB_H

#include "base/arena.h"

#include <stdbool.h>

struct tunedb;

enum tunedb_access {
    TUNEDB_WRITE,  /* creates the file and its folders, and upgrades an older format */
    TUNEDB_READ,   /* changes nothing */
    TUNEDB_SHIPPED /* and takes no locks, since such a file is only ever replaced by rename */
};

/* A file that is newer than this code, or is not Kiln's, is refused and left untouched. */
kiln_status kiln_tunedb_open(const char *path, enum tunedb_access access, struct tunedb **db);
void kiln_tunedb_close(struct tunedb *db);

/* What a winner is stored under, and what relates it to others. */
struct shape_key {
    const char *key, *device;
    int space;
    const char *op, *family;
    double scale;
};

struct winner {
    struct shape_key shape;
    const char *config; /* NULL where there is none */
    const char *fingerprint;
    double microseconds;
    double searched_scale; /* of the search that compiled it, which may be a neighbour's */
    const char *tuned_at;
};

struct trial {
    const char *config;
    const char *rejection; /* why it could not win, or NULL */
    bool finalist;
    double microseconds, spread, error;
};

kiln_status kiln_tunedb_winner(struct tunedb *db, const struct shape_key *shape,
                               struct arena *arena, struct winner *winner);

/* Each array of results is allocated in `arena`. */
struct winners {
    struct winner *items;
    int count;
};

struct trials {
    struct trial *items;
    int count;
};

/* A few winners of the same family: this device's first, and the nearest in scale first. */
kiln_status kiln_tunedb_relatives(struct tunedb *db, const struct shape_key *shape,
                                  struct arena *arena, struct winners *winners);

kiln_status kiln_tunedb_all_winners(struct tunedb *db, struct arena *arena,
                                    struct winners *winners);

/* The finalists of the search that chose a winner, fastest first. */
kiln_status kiln_tunedb_finalists(struct tunedb *db, const struct shape_key *shape,
                                  struct arena *arena, struct trials *trials);

/* Stores a winner with its trials and forgets its miss, all or nothing. An earlier winner stands,
 * unless `replace`. */
kiln_status kiln_tunedb_put_winner(struct tunedb *db, const struct winner *winner,
                                   const struct trials *trials, bool replace);

struct binary {
    const char *key, *target, *compiler;
    const void *bytes; /* NULL where there is none */
    size_t size;
};

/* Fails with KILN_ERROR_MISMATCH if the stored bytes do not match their checksum. */
kiln_status kiln_tunedb_binary(struct tunedb *db, const char *key, struct arena *arena,
                               struct binary *binary);
kiln_status kiln_tunedb_put_binary(struct tunedb *db, const struct binary *binary);

struct miss {
    const char *key, *device;
    const char *problem; /* the latest that missed */
    int count;
};

struct misses {
    struct miss *items;
    int count;
};

kiln_status kiln_tunedb_put_miss(struct tunedb *db, const struct miss *miss);
kiln_status kiln_tunedb_all_misses(struct tunedb *db, struct arena *arena, struct misses *misses);

#endif
