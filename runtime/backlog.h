/* The background mode: keys that are served without a winner, and tuned while the program runs. */
#ifndef KILN_RUNTIME_BACKLOG_H
#define KILN_RUNTIME_BACKLOG_H

#include "runtime/solver.h"

/* A call of the program's. Its own key is tuned on its inputs, if it has a frame. */
struct call {
    const struct solution *solution;
    const struct binding *binding;
    const struct frame *frame;
};

/* Lends the scope's stream to one slice of tuning, if that is due. It fails only if a candidate has
 * spoiled the device. */
kiln_status kiln_backlog_attend(const struct device_scope *scope, const struct call *call);

/* Tunes a call's key now, if it is pending and there is no capture, and gives its best solution. It
 * fails as kiln_backlog_attend does, or if even that one is condemned. */
kiln_status kiln_backlog_settle(const struct device_scope *scope, const struct call *call,
                                const struct solution **best);

/* Tunes all the device's keys now. The options' `seconds` and `progress` can stop it. */
kiln_status kiln_backlog_finish(const struct device_scope *scope, const kiln_tune_options *options);

/* How many of the device's keys are still being tuned, as of the last of those calls. */
int kiln_backlog_count(const struct device_scope *scope);

/* The context's prebuilder must be gone. */
void kiln_backlog_free(const kiln_context *context, struct device *device);

#endif
