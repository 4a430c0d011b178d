/* First answers that are compiled ahead, side by side, for the calls that a program says will come.
 */
#ifndef KILN_RUNTIME_FORESIGHT_H
#define KILN_RUNTIME_FORESIGHT_H

#include "runtime/solution.h"

/* The loaded solution that was foreseen for a binding's family, or NULL. It waits for a compile
 * under way. One that has not begun is called off, since the caller is about to do the same. */
const struct solution *kiln_foreseen(const struct device_scope *scope,
                                     const struct binding *binding);

/* None may still be compiling. */
void kiln_foresight_free(struct device *device);

#endif
