/* Where plans are checked and timed. A harness has one call's inputs, which it only reads, and
 * outputs of its own: poisoned before each check, and lying between guard bands. */
#ifndef KILN_RUNTIME_HARNESS_H
#define KILN_RUNTIME_HARNESS_H

#include "runtime/launch/context.h"
#include "runtime/launch/frame.h"

struct harness;

/* Works on the inputs in `given`, or on the op's sample if that is NULL. `for_tuning` takes the
 * slots marked `sampled` from the sample either way. The scope and the binding must outlast it.
 * Close it even if this fails. */
kiln_status kiln_harness_open(const struct device_scope *scope, const struct binding *binding,
                              const struct frame *given, bool for_tuning, struct harness **harness);
void kiln_harness_close(struct harness *harness);

const struct frame *kiln_harness_frame(const struct harness *harness);

/* Runs a program, or the op's reference if it is NULL, and takes its outputs as the right ones. */
kiln_status kiln_harness_expect(struct harness *harness, const struct program *program);

/* What the outputs' elements are like, after kiln_harness_expect. */
struct census {
    double unwritten;  /* which still hold their poison */
    double not_finite; /* of the others */
    bool underflows;   /* an output's values are all subnormal, so rounding outweighs them */
};
kiln_status kiln_harness_census(struct harness *harness, struct census *census);

/* Whether the inputs are all finite and valid. On others, right kernels need not agree. */
kiln_status kiln_harness_sound(struct harness *harness, bool *sound);

/* Runs a program. It is KILN_ERROR_MISMATCH to stray from the expected outputs by more than their
 * tolerance, or to write beside them or into the sample. If those are the reference's, an element
 * that is ill-conditioned may stray further (templates/lib/compare.lua).
 *
 * `error` is the worst output's relative error. After a failure it may be infinite, for an element
 * that is unwritten or plain wrong, or NaN if nothing was measured. */
kiln_status kiln_harness_check(struct harness *harness, const struct program *program,
                               double *error);

/* Whether any program has written beside its outputs or workspace, and so perhaps anywhere. */
bool kiln_harness_breached(const struct harness *harness);

/* Times `count` runs, with the L2 as the op asks. Samples that are `changing` differ from run to
 * run, in the same order for every program. */
kiln_status kiln_harness_time(struct harness *harness, const struct program *program,
                              double *microseconds, int count);

#endif
