/* The keys that have served with no winner of the user's. A host with no compiler needs their
 * binaries all the same. */
#ifndef KILN_RUNTIME_SERVED_H
#define KILN_RUNTIME_SERVED_H

#include "runtime/database/database.h"

/* Adds to the user's `winners` the shipped ones whose binaries the user's database holds, and an
 * empty config for each miss of an op that has no knobs. `keys` is a set that limits them, or NULL.
 */
kiln_status kiln_add_served(struct db_call *call, const json_t *keys, struct winners *winners);

#endif
