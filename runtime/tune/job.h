/* One key's search made a short step at a time. */
#ifndef KILN_RUNTIME_JOB_H
#define KILN_RUNTIME_JOB_H

#include "runtime/launch/frame.h"
#include "runtime/tune/prebuild.h"

struct job_lease {
    bool held;
    int descriptor;
    double refused_since; /* on kiln_now's clock, or 0 */
};

/* Zero it, and set the first five fields. It must stay in place. */
struct job {
    const char *problem;
    const char *awaited;  /* a stored winner to compile first, or NULL */
    kiln_origin origin;   /* of that, and later of `best` */
    bool searches;        /* after that */
    const char *outdated; /* the fingerprint of a stored winner that is stale or illegal, or NULL */

    bool begun; /* its ranking has been asked for */
    bool open;  /* so have its first candidates' binaries */
    bool done;
    bool paused;        /* it is done, but only with its first pass */
    struct winner best; /* with no config until there is one */

    struct binding binding, ragged;
    struct configs ranked;
    struct configs configs; /* that have been given to the prebuilder */
    struct trials verdicts;
    struct prebuild prebuild;

    struct job_lease leases[LEASE_KINDS];
    double not_before; /* on kiln_now's clock */
    int setbacks;      /* slices that lacked memory, or whose timings were disturbed */
    struct arena arena;
};

/* Whether a step would not have to wait. */
bool kiln_job_ready(const struct job *job);

/* Has it wait, the longer the more often this has happened in a row. */
void kiln_job_set_back(struct job *job);

/* Whether it will still try again after a setback. */
bool kiln_job_patient(const struct job *job);

/* A first pass either is all that is wanted, which counts as the quick effort, or is followed by
 * the rest of a normal search once the other keys have had theirs. */
enum goal { GOAL_QUICK, GOAL_FIRST_PASS, GOAL_NORMAL };

/* What a caller lends to a step. */
struct loan {
    enum goal goal;
    bool hurried;                  /* the program is waiting for the job */
    const struct binding *binding; /* of the job's key */
    const struct frame *frame;     /* or NULL */
};

/* Takes one step. Once the job is open, that is a slice of its search: on a call's inputs, or with
 * no frame on the op's sample. The caller holds the context's tuning lock, and its scope has the
 * job's programs. After KILN_ERROR_MEMORY it can go on later. */
kiln_status kiln_job_advance(const struct device_scope *scope, struct job *job,
                             const struct loan *loan);

/* After a hurried step, a job keeps other processes from searching its key until this is called. */
void kiln_job_rest(struct job *job);

/* None of its programs may still be compiling. */
void kiln_job_close(struct job *job);

#endif
