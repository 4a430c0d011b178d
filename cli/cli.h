/* What the subcommands share: the parsed command line, and the way results are shown. */
#ifndef KILN_CLI_CLI_H
#define KILN_CLI_CLI_H

#include "runtime/context.h"

#include <jansson.h>

struct invocation {
    const char *problem; /* the positional words as one string, with --config; NULL if none */
    const char **inputs, **wanted; /* each ends with NULL */
    const char *output, *arch;
    double budget;
    int sample, repeat;
    bool json, verbose, lines, all_configs;
    kiln_options options;

    kiln_context *context;
    struct arena arena;
};

/* A subcommand may leave a report for standard output, whether or not it succeeds. */
typedef kiln_status subcommand(struct invocation *call, json_t **report);
subcommand cli_ops, cli_emit, cli_compile, cli_run, cli_check, cli_tune, cli_bench, cli_db,
    cli_doctor;

/* ---- console.c ------------------------------------------------------------------------------- */

/* The context's log callback. `user` is the invocation. */
void cli_log(void *user, kiln_log_level level, const char *message);
void cli_clear_progress(void);

/* A JSON string, with any byte that is not UTF-8 replaced. NULL gives null. */
json_t *cli_text(const char *text);

/* For people, an object's fields are lines, and its arrays of objects are tables. */
void cli_print(json_t *report, bool as_json);

#endif
