/* Decides whether a candidate is right. It must match the reference on a small ragged sample. At
 * full size, where the reference is slow, it must match the anchor: the first that passed. */
#ifndef KILN_RUNTIME_REFEREE_H
#define KILN_RUNTIME_REFEREE_H

#include "runtime/tuner.h"
#include "runtime/workbench.h"

struct referee {
    const struct watcher *watcher;
    struct binding ragged_binding;
    struct workbench *ragged, *full;
    const struct program *anchor; /* whose outputs `full` expects, until it is overruled */
    bool overruled; /* the reference has found against the anchor, and so against all that passed */
};

/* `referee` starts zeroed, and must be closed even if this fails. */
kiln_status kiln_referee_open(const struct visit *visit, const struct binding *binding,
                              const struct frame *given, const struct watcher *watcher,
                              struct arena *arena, struct referee *referee);
void kiln_referee_close(struct referee *referee);

/* The program must outlast the referee's use. `error` is its relative error on the ragged sample.
 */
kiln_status kiln_referee_judge(struct referee *referee, const char *config,
                               const struct program *program, double *error);

/* Holds a program that has passed to the reference at full size, for want of a second opinion. */
kiln_status kiln_referee_confirm(struct referee *referee, const char *config,
                                 const struct program *program);

/* Whether any candidate has written beside its tensors. */
bool kiln_referee_breached(const struct referee *referee);

#endif
