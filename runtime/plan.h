/* A plan: a binding, to check each launch against, and the solution that serves its key. */
#ifndef KILN_RUNTIME_PLAN_H
#define KILN_RUNTIME_PLAN_H

#include "runtime/solver.h"

struct kiln_plan {
    atomic_int references;
    struct binding binding;
    kiln_context *context;
    struct device *device;
    const struct solution *solution;
    struct program validator; /* it has no rules unless the context validates */
    struct arena arena;

    /* In kiln_run's cache. */
    const char *problem;
    kiln_plan *next;
};

/* kiln_plan_create, within a scope. One `for_run` takes arguments that are fit to launch, and
 * leaves its key to be tuned later. */
kiln_status kiln_plan_make(const struct device_scope *scope, const char *problem,
                           const kiln_arg *args, size_t count, bool for_run, kiln_plan **plan);

#endif
