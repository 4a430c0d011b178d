/* One chore on one device, seen through however many workers it takes. */
#ifndef KILN_CLI_ERRAND_H
#define KILN_CLI_ERRAND_H

#include "cli/child.h"
#include "cli/tune.h"

/* The caller sets the first five fields and zeroes the rest. */
struct errand {
    struct invocation *call;
    const struct seat *seat;
    const struct chore *chore;
    bool lone;
    double deadline; /* on kiln_now's clock */

    json_t *verdicts; /* by config, in the order tried */
    bool careful;     /* the worker compiles nothing ahead */
    char progress[80];

    struct attempt {
        struct child child;
        json_t *activity, *outcome; /* the latest such events */
        double silence;             /* seconds since that activity began */
        bool rejected, timed_out;
    } attempt;

    bool over; /* and then: */
    kiln_status status;
    char message[KILN_MESSAGE_SIZE];
    json_t *report;
};

void cli_errand_start(struct errand *errand);

/* To be called after each poll of `attempt.child.events`, with the seconds that it took. */
void cli_errand_attend(struct errand *errand, bool readable, double waited);

/* Of one that is over. */
void cli_errand_free(struct errand *errand);

#endif
