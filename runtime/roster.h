/* Which configs a search tries, and in what order. */
#ifndef KILN_RUNTIME_ROSTER_H
#define KILN_RUNTIME_ROSTER_H

#include "runtime/tuner.h"

struct roster {
    enum effort effort;
    struct configs ranked; /* every legal config; the first is the default */
    bool *called;          /* by rank */

    struct configs queue;    /* it only grows */
    int essential;           /* so many at its head are tried however late it is */
    struct winner incumbent; /* the key's own, with no config if there is none */

    bool borrows; /* the binaries that were compiled for `borrowed_scale` will do */
    double borrowed_scale;
};

/* Queues the default, the winners of related keys and the top of the op's ranking, but none that
 * the mandate has a verdict on. */
kiln_status kiln_roster_open(const struct device *device, const struct binding *binding,
                             const struct mandate *mandate, struct arena *arena,
                             struct roster *roster);

/* Whether the key has a winner that this search may not try. */
bool kiln_roster_bars_incumbent(const struct roster *roster);

/* Queues what looks promising in the light of `trials`. False if there is no more to try. */
bool kiln_roster_extend(struct roster *roster, const struct trials *trials);

#endif
