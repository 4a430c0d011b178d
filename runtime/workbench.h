/* Where plans are checked and timed. A workbench has one call's inputs, which it only reads, and
 * outputs of its own: poisoned before each check, and fenced by guard bands. */
#ifndef KILN_RUNTIME_WORKBENCH_H
#define KILN_RUNTIME_WORKBENCH_H

#include "runtime/context.h"
#include "runtime/frame.h"

struct workbench;

/* Works on the inputs in `given`, or on the op's sample if that is NULL. `for_tuning` takes the
 * slots marked `sampled` from the sample either way. The visit and the binding must outlast it.
 * Close it even if this fails. */
kiln_status kiln_workbench_open(const struct visit *visit, const struct binding *binding,
                                const struct frame *given, bool for_tuning,
                                struct workbench **bench);
void kiln_workbench_close(struct workbench *bench);

const struct frame *kiln_workbench_frame(const struct workbench *bench);

/* Runs a program, or the op's reference if it is NULL, and takes its outputs as the right ones. */
kiln_status kiln_workbench_expect(struct workbench *bench, const struct program *program);

/* How many elements of the outputs still hold their poison, after kiln_workbench_expect. */
kiln_status kiln_workbench_unwritten(struct workbench *bench, double *elements);

/* Runs a program. It is KILN_ERROR_MISMATCH to stray from the expected outputs by more than their
 * tolerance, or to write beside them or into the sample. `error` is the worst output's relative
 * error. */
kiln_status kiln_workbench_check(struct workbench *bench, const struct program *program,
                                 double *error);

/* Whether any program has written beside its outputs or workspace, and so perhaps anywhere. */
bool kiln_workbench_breached(const struct workbench *bench);

/* Times `count` runs, with the L2 as the op asks. */
kiln_status kiln_workbench_time(struct workbench *bench, const struct program *program,
                                double *microseconds, int count);

#endif
