/* Choosing the config that serves a shape key: from memory, from a database, or as the mode says.
 */
#ifndef KILN_RUNTIME_SOLVER_H
#define KILN_RUNTIME_SOLVER_H

#include "runtime/launch/frame.h"
#include "runtime/solution.h"

/* Gives a key's first solution. `given` has the inputs to tune on, or is NULL. */
kiln_status kiln_solve(const struct device_scope *scope, const struct binding *binding,
                       const struct frame *given, const struct solution **solution);

#endif
