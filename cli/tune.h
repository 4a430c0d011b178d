/* kiln tune. agenda.c decides what to search, crew.c shares that among the devices, errand.c sees
 * one search through with processes of worker.c, and tune.c reports. The parent never runs a
 * kernel, so none can harm it. */
#ifndef KILN_CLI_TUNE_H
#define KILN_CLI_TUNE_H

#include "cli/db.h"

/* One key on one model of device. */
struct chore {
    const char *problem, *key;
    const char *model; /* NULL for any */
    enum effort effort;
    struct winner stored; /* with no config if there is none that serves */
    enum {
        CHORE_LEFT,
        CHORE_RUNNING,
        CHORE_KEPT,
        CHORE_TUNED,
        CHORE_CUT_SHORT,
        CHORE_FAILED
    } state;
    uint64_t failed_seats; /* a bit for each on which it could not begin */

    json_t *report; /* the worker's */
    kiln_status status;
    const char *failure;
};

struct seat {
    const char *name; /* for --device */
    struct device device;
};

struct agenda {
    struct seat *seats;
    struct chore *chores;
    int seat_count, count;
    bool lone; /* one problem on one device, which is searched whatever the database holds */
};

kiln_status cli_make_agenda(struct invocation *call, struct agenda *agenda);

/* Works until the agenda or the budget is spent, or the machine proves unfit for any chore. */
kiln_status cli_work(struct invocation *call, struct agenda *agenda);

/* A worker reads {"careful": ..., "verdicts": {config: a row of cli_report_trial's, ...}}. Its
 * events are of these kinds:
 *
 *   {"log": level, "text": ...}
 *   {"activity": an enum activity, "config": ...}
 *   {"verdict": a row}
 *   {"status": a kiln_status, "text": ..., "spoiled": ..., "report": ...}, which is the last */

#endif
