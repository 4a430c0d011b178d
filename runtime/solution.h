/* The configs that serve a device's keys, and how the background mode replaces them. */
#ifndef KILN_RUNTIME_SOLUTION_H
#define KILN_RUNTIME_SOLUTION_H

#include "runtime/launch/context.h"
#include "tunedb/tunedb.h"

/* A loaded program. It lives as long as the context, and only its last five fields change. */
struct solution {
    const char *key, *pins; /* what it answers: `pins` is the problem's `config=`, or "" */
    const char *config;
    kiln_origin origin;
    double chosen_scale; /* of the key that the config was chosen for */
    bool provisional;    /* it stands in where the mode could not be followed */
    struct program program;
    double microseconds, untuned_microseconds; /* if the background mode has tuned it */
    struct arena arena;

    /* In a key's first solution. */
    const char *problem; /* of the first call, unless the config was not Kiln's to choose */
    const char *family;
    double scale;
    double bytes;        /* of that call's tensors */
    const char *awaited; /* a stored winner that has yet to be compiled */
    kiln_origin awaited_origin;
    const char *outdated; /* the fingerprint of the user's winner, if that is stale or illegal */
    bool missed;          /* no database knows the key */
    bool searches;        /* the background mode is to search the key */

    struct solution *next; /* of a key's first, the device's next; of a successor, the one before */
    _Atomic(struct solution *) successor; /* of a key's first: the best so far */
    _Atomic(const char *) objection;      /* how its config has proved wrong */
    atomic_bool held;                     /* a key's first takes no further successor */
    atomic_bool invited;                  /* its next call is to lend a slice */
    _Atomic uint64_t calls;               /* while tuning was pending */
};

static inline bool kiln_solution_pending(const struct solution *solution) {
    return solution->awaited || solution->searches;
}

static inline const struct solution *kiln_solution_latest(const struct solution *solution) {
    const struct solution *successor = solution->successor;
    return successor ? successor : solution;
}

/* The latest, for a call to use. A deterministic call's key keeps that one from then on. */
const struct solution *kiln_solution_serve(kiln_context *context, const struct binding *binding,
                                           const struct solution *solution);

/* ---- Other buckets --------------------------------------------------------------------------- */

/* A program depends on its family alone, so any that is loaded can stand in for another bucket.
 * Gives the fittest of the device's and of `foreseen`, or NULL. */
const struct solution *kiln_solution_nearest(const struct device_scope *scope,
                                             const struct binding *binding,
                                             const struct solution *foreseen);

void kiln_solution_borrow(struct solution *draft, const struct solution *lender);

/* ---- Successors, with the tuning lock held --------------------------------------------------- */

/* Has a winner serve from now on, in place of a key's first solution and its successors. */
kiln_status kiln_solution_improve(const struct device_scope *scope, const struct binding *binding,
                                  const struct solution *solution, const struct winner *winner,
                                  kiln_origin origin);

/* The same for another bucket's winner, unless that has proved wrong somewhere. Says if it did. */
bool kiln_solution_follow(const struct device_scope *scope, const struct solution *solution,
                          const struct solution *leader);

/* A config has proved wrong for a key. It serves that no more, nor any other of the family for
 * which it is unchecked. */
kiln_status kiln_solution_condemn(const struct device_scope *scope, const struct solution *solution,
                                  const struct trial *trial);

/* With the context's lock held: what speaks against a new solution, or NULL. */
const char *kiln_solution_objection(const struct device *device, const struct solution *solution);

void kiln_solutions_free(struct device *device);

#endif
