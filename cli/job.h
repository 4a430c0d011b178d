/* A problem made ready on a device, with the tensors of --in, for `run`, `check`, `tune` and
 * `bench`. */
#ifndef KILN_CLI_JOB_H
#define KILN_CLI_JOB_H

#include "cli/cli.h"
#include "runtime/frame.h"

struct job {
    struct invocation *call;
    struct binding binding;
    kiln_arg args[2 * KILN_MAX_TENSORS]; /* the inputs, then the names in --want */
    size_t count, input_count;

    struct visit visit;
    void *memory[KILN_MAX_TENSORS]; /* on the device, by slot */
    struct frame frame;
    const struct frame *given; /* `frame`, validated; NULL with no --in, which means the sample */
};

/* Reads and binds, and only then turns to the device: bad input is bad input with no GPU too. */
kiln_status cli_with_job(struct invocation *call, json_t **report,
                         kiln_status (*work)(struct job *job, json_t **report));

/* A report that begins with the job's problem and device, and goes on as json_pack would. */
json_t *cli_job_report(const struct job *job, const char *format, ...);

#endif
