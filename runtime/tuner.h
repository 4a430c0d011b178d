/* The search for a shape key's fastest config. */
#ifndef KILN_RUNTIME_TUNER_H
#define KILN_RUNTIME_TUNER_H

#include "runtime/frame.h"
#include "runtime/store.h"

struct effort {
    double seconds; /* after which no further compile is begun */
    int candidates; /* from the top of the op's ranking */
    bool offline; /* compile even beside a neighbouring bucket's winner, and replace a stored one */
};

struct tuning {
    struct trials trials; /* in the order tried */
    const struct trial *winner;
    const struct trial *untuned; /* the default config, if it was timed */
    bool stored;
};

/* Tunes on the inputs in `given`, or on the op's sample if that is NULL, and stores the winner,
 * whose kernels stay loaded. The caller holds the context's tuning lock if it shares the context.
 */
kiln_status kiln_tune(const struct visit *visit, const struct binding *binding,
                      const struct frame *given, const struct effort *effort, struct arena *arena,
                      struct tuning *tuning);

#endif
