/* The search for a shape key's fastest config. */
#ifndef KILN_RUNTIME_TUNER_H
#define KILN_RUNTIME_TUNER_H

#include "runtime/frame.h"
#include "runtime/store.h"

enum activity {
    ACTIVITY_OWN,       /* the search's own work: the sample, the reference, the database */
    ACTIVITY_COMPILING, /* waiting for a config's binary */
    ACTIVITY_RUNNING    /* running a config's kernels */
};

/* Is told enough to go on from another process, should a config hang or kill this one. */
struct watcher {
    void (*begin)(enum activity activity, const char *config);
    void (*verdict)(const struct trial *trial); /* a later one on a config overrides the earlier */
};

struct mandate {
    enum effort effort; /* a brief search may make do with a neighbouring bucket's binaries */
    double seconds;     /* after which no further compile is begun; may be INFINITY */
    bool replace;       /* a stored winner */

    /* A watched search stops once a config has written out of bounds, since nothing in the process
     * can be trusted then. Its successor is given the verdicts so far, in their order. */
    const struct watcher *watcher;
    struct trials verdicts;
    bool careful; /* compile nothing ahead, so that whatever goes wrong is the present config's
                     doing */
};

struct tuning {
    struct trials trials; /* in the order tried */
    struct winner winner;
    bool stored;
    bool spoiled; /* it failed through a config that it has rejected, and a new process can go on */
};

/* Tunes on the inputs in `given`, or on the op's sample if that is NULL, and stores the winner,
 * whose kernels stay loaded. The caller holds the context's tuning lock if it shares the context.
 */
kiln_status kiln_tune(const struct visit *visit, const struct binding *binding,
                      const struct frame *given, const struct mandate *mandate, struct arena *arena,
                      struct tuning *tuning);

#endif
