/* The tuning database: one SQLite file of winners, trials, binaries and misses. schema.c describes
 * the format. A handle may be shared by threads, and a file by processes. A handle stays good
 * in both processes after a fork.
 *
 * Trouble with the file is KILN_ERROR_IO, but a lock that outlasts the wait for it is
 * KILN_ERROR_UNAVAILABLE. Finding nothing is no failure. Results are allocated in `arena`. */
#ifndef KILN_TUNEDB_TUNEDB_H
#define KILN_TUNEDB_TUNEDB_H

#include "base/arena.h"

#include <stdbool.h>

/* ---- Files and transactions ------------------------------------------------------------------ */

struct tunedb;

enum tunedb_access {
    TUNEDB_WRITE,  /* creates the file and its folders, and upgrades an older format */
    TUNEDB_READ,   /* changes nothing, but for rolling back what a dead writer left half done */
    TUNEDB_SHIPPED /* changes nothing at all, and needs no locks where there are none */
};

/* A file that is newer than this code, cut off or not Kiln's is refused and left untouched. One
 * whose mode is read-only is opened read-only, even by root. */
kiln_status kiln_tunedb_open(const char *path, enum tunedb_access access, struct tunedb **db);
void kiln_tunedb_close(struct tunedb *db);

/* The same, but it and all later calls wait so long for another's lock, in place of the usual. */
enum { TUNEDB_LOCK_SECONDS = 5 };
kiln_status kiln_tunedb_open_within(const char *path, enum tunedb_access access, int seconds,
                                    struct tunedb **db);

/* Reads every page, and fails if the file's structure is damaged. */
kiln_status kiln_tunedb_check(struct tunedb *db);

/* Opens a file, counts its winners and closes it. `damaged` says whether a failure lies in the
 * file's bytes, and not in its place, its mode, its lock or its later format. */
kiln_status kiln_tunedb_examine(const char *path, enum tunedb_access access, int *winners,
                                bool *damaged);

/* Fails if the file was opened read-only, for want of the right to write. */
kiln_status kiln_tunedb_check_writable(struct tunedb *db);

/* Gives the space of deleted rows back to the file system. */
kiln_status kiln_tunedb_compact(struct tunedb *db);

/* Marks a file as an export until it is next written. Its first bytes tell whether it is one. */
enum { TUNEDB_HEADER_SIZE = 100 };
kiln_status kiln_tunedb_seal(struct tunedb *db);
bool kiln_tunedb_is_sealed(const unsigned char header[TUNEDB_HEADER_SIZE]);

/* For a process that is about to end: rolls back every write under way, so that no journal is left,
 * and stops any thread that uses a handle afterwards. It waits until `deadline` at most. */
void kiln_tunedb_abandon(double deadline);

/* Each write is all or nothing. Between these two, all of them together are: `conclude` commits if
 * `status` is KILN_OK, and otherwise rolls back. In pairs that nest, the outermost decides. */
kiln_status kiln_tunedb_begin(struct tunedb *db);
kiln_status kiln_tunedb_conclude(struct tunedb *db, kiln_status status);

/* ---- winners.c ------------------------------------------------------------------------------- */

/* What a winner is stored under, and what relates it to others. */
struct shape_key {
    const char *key, *device;
    int space;
    const char *op, *family;
    double scale;
};

/* How far a search went. Files hold these numbers. */
enum effort {
    EFFORT_BRIEF = 0, /* the tune mode's, or cut short */
    EFFORT_QUICK = 1,
    EFFORT_NORMAL = 2,
    EFFORT_EXHAUSTIVE = 3
};

/* A text that is not known is "", and such a time is 0. */
struct winner {
    struct shape_key shape;
    const char *config;      /* NULL where there is none */
    const char *fingerprint; /* of its source */
    const char *binary;      /* the key of that source's binary */
    const char *problem;     /* the one of the key's problems that it was timed on */
    const char *target;      /* what the generator must know of the device, as it spells that */
    enum effort effort;
    double microseconds, untuned_microseconds, floor_microseconds;
    double searched_scale; /* of the search that compiled it, which may be a neighbour's */
    const char *tuned_at;  /* NULL, to be stored, is now */
};

struct winners {
    struct winner *items;
    int count;
};

struct trial {
    const char *config;
    const char *rejection; /* why it could not win, or NULL */
    bool wrong;            /* that was for its results, and in this process: it is not stored */
    bool finalist;
    double microseconds, spread, error;
};

struct trials {
    struct trial *items;
    int count;
};

kiln_status kiln_tunedb_winner(struct tunedb *db, const struct shape_key *shape,
                               struct arena *arena, struct winner *winner);

/* A few winners of the same family: this device's first, and of those the key's own and then the
 * nearest in scale. */
kiln_status kiln_tunedb_relatives(struct tunedb *db, const struct shape_key *shape,
                                  struct arena *arena, struct winners *winners);

/* The winners of one key on any device and of any space, or if `key` is NULL all of them. They come
 * in order of device, family and scale. */
kiln_status kiln_tunedb_winners(struct tunedb *db, const char *key, struct arena *arena,
                                struct winners *winners);

/* The search that chose a winner: its finalists, then unless `finalists_only` the other configs
 * that it timed, each fastest first, and then those that it rejected. */
kiln_status kiln_tunedb_trials(struct tunedb *db, const struct shape_key *shape,
                               bool finalists_only, struct arena *arena, struct trials *trials);

/* Stores a winner with its trials and after a whole search forgets its miss. An earlier one stands,
 * unless `replace`. */
kiln_status kiln_tunedb_put_winner(struct tunedb *db, const struct winner *winner,
                                   const struct trials *trials, bool replace);

kiln_status kiln_tunedb_drop_winner(struct tunedb *db, const struct shape_key *shape);

/* ---- binaries.c ------------------------------------------------------------------------------ */

struct binary {
    const char *key, *target, *compiler;
    const void *bytes; /* NULL where there is none */
    size_t size;
};

struct binaries {
    struct binary *items;
    int count;
};

/* Fails with KILN_ERROR_MISMATCH if the stored bytes do not match their checksum. */
kiln_status kiln_tunedb_binary(struct tunedb *db, const char *key, struct arena *arena,
                               struct binary *binary);

/* Their keys and sizes alone, the oldest first. */
kiln_status kiln_tunedb_binaries(struct tunedb *db, struct arena *arena, struct binaries *binaries);

/* Stores a binary, and drops others until all take `limit` bytes at most: first those that are no
 * winner's, and the oldest first. The limit may be INFINITY. */
kiln_status kiln_tunedb_put_binary(struct tunedb *db, const struct binary *binary, double limit);

kiln_status kiln_tunedb_drop_binary(struct tunedb *db, const char *key);

/* ---- misses.c -------------------------------------------------------------------------------- */

struct miss {
    const char *key, *device;
    const char *problem; /* the latest that missed */
    int count;
};

struct misses {
    struct miss *items;
    int count;
};

/* Adds to the key's count, or with `merging` keeps the greater, so that merging twice is harmless.
 */
kiln_status kiln_tunedb_put_miss(struct tunedb *db, const struct miss *miss, bool merging);

/* The commonest first. */
kiln_status kiln_tunedb_misses(struct tunedb *db, struct arena *arena, struct misses *misses);

kiln_status kiln_tunedb_drop_miss(struct tunedb *db, const char *key, const char *device);

/* ---- lease.c --------------------------------------------------------------------------------- */

/* A key has two leases. The first is held by a process that is searching it now. The second is held
 * by one that has begun it in the background, and that may since have stopped making calls. */
enum lease_kind { LEASE_SEARCH, LEASE_BACKGROUND, LEASE_KINDS };

/* Waits up to `seconds` until nobody else has this lease for this file. Returns what to give to
 * kiln_tunedb_release, which is negative if no lease was had. A lease only saves work, so that is
 * no failure. */
enum { TUNEDB_LEASE_HELD = -2 }; /* by another, all that time */
int kiln_tunedb_lease(struct tunedb *db, const struct shape_key *shape, enum lease_kind kind,
                      double seconds);
void kiln_tunedb_release(int lease);

#endif
