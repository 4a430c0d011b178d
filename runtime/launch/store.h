/* A context's databases: the user's, then the shipped ones, opened on first need. The user's
 * is created only when there is something to write.
 *
 * Nothing here fails. Each kind of trouble is logged once, the file is given up on (for a while, if
 * it was only locked), and lookups find nothing. */
#ifndef KILN_RUNTIME_STORE_H
#define KILN_RUNTIME_STORE_H

#include "runtime/launch/context.h"
#include "tunedb/tunedb.h"

enum { STORE_USER = 0 }; /* the number of the user's database */

kiln_status kiln_store_create(kiln_context *context, struct store **store);
void kiln_store_destroy(struct store *store);

/* How many databases there are, usable or not, and where each is. */
int kiln_store_count(struct store *store);
const char *kiln_store_path(struct store *store, int which);

/* The first database that was given up on, or NULL. */
const char *kiln_store_unreadable(struct store *store);

struct shape_key kiln_shape_key(const struct device *device, const struct binding *binding);

/* It has no config if there is none. */
struct winner kiln_store_winner(struct store *store, int which, const struct shape_key *shape,
                                struct arena *arena);

struct winners kiln_store_winners(struct store *store, int which, struct arena *arena);

/* The trials of the search that found the user's winner. */
struct trials kiln_store_trials(struct store *store, const struct shape_key *shape,
                                struct arena *arena);

/* Winners of the same family, with the finalists that each beat: the likeliest to suit first. */
struct relative {
    struct winner winner;
    struct trials finalists;
    double distance; /* in buckets, or more than any such for another device's */
};
enum { STORE_RELATIVES = 4 };
int kiln_store_relatives(struct store *store, const struct shape_key *shape, struct arena *arena,
                         struct relative relatives[STORE_RELATIVES]);

bool kiln_store_binary(struct store *store, const char *key, struct arena *arena,
                       struct binary *binary);

/* These write to the user's database. The first says whether it did. */
bool kiln_store_put_winner(struct store *store, const struct winner *winner,
                           const struct trials *trials, bool replace);
void kiln_store_put_binaries(struct store *store, const struct binary *binaries, int count);
void kiln_store_put_misses(struct store *store, const struct miss *misses, int count);

/* How long to wait for another process's search, in units of this one's own `tune_seconds`. */
enum { KILN_LEASE_PATIENCE = 30 };

/* kiln_tunedb_lease, on the user's database. */
int kiln_store_lease(struct store *store, const struct shape_key *shape, enum lease_kind kind,
                     double seconds);

#endif
