/* Choosing the config that serves a shape key: from memory, from a database, or as the mode says.
 */
#ifndef KILN_RUNTIME_SOLVER_H
#define KILN_RUNTIME_SOLVER_H

#include "runtime/launch/context.h"
#include "runtime/launch/frame.h"
#include "tunedb/tunedb.h"

/* A loaded program. It lives as long as the context, and only its last four fields change. */
struct solution {
    const char *key, *pins; /* what it answers: `pins` is the problem's `config=`, or "" */
    const char *family;
    double scale;
    const char *config;
    kiln_origin origin;
    bool provisional; /* it stands in where the mode could not be followed */
    struct program program;
    struct arena arena;

    /* What is left to the background mode, in a key's first solution. */
    const char *problem; /* of the first call, unless the config was not Kiln's to choose */
    const char *awaited; /* a stored winner that has yet to be compiled */
    kiln_origin awaited_origin;
    bool missed;   /* no database knows the key */
    bool searches; /* so, or its search was cut short */

    double microseconds, untuned_microseconds; /* if it has been tuned there */

    struct solution *next; /* of a key's first, the device's next; of a successor, the one before */
    _Atomic(struct solution *) successor; /* of a key's first: the best so far */
    _Atomic(const char *) objection;      /* how it has proved wrong, since it began to serve */
    bool taken_in;                        /* by the backlog */
};

static inline bool kiln_solution_pending(const struct solution *solution) {
    return solution->awaited || solution->searches;
}

static inline const struct solution *kiln_solution_latest(const struct solution *solution) {
    const struct solution *successor = solution->successor;
    return successor ? successor : solution;
}

/* Gives a key's first solution. `given` has the inputs to tune on, or is NULL. */
kiln_status kiln_solve(const struct device_scope *scope, const struct binding *binding,
                       const struct frame *given, const struct solution **solution);

/* Has a winner serve from now on, in place of a solution and its successors. With the tuning lock.
 */
kiln_status kiln_solution_improve(const struct device_scope *scope, const struct binding *binding,
                                  const struct solution *solution, const struct winner *winner,
                                  kiln_origin origin);

/* The same for the solution of another bucket. */
kiln_status kiln_solution_follow(const struct solution *solution, const struct solution *leader);

/* A solution whose results have proved wrong serves no further call. With the tuning lock. */
void kiln_solution_condemn(const struct solution *solution, const char *objection);

void kiln_solutions_free(struct device *device);

#endif
