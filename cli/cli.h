/* What the subcommands share: the parsed command line, and the way results are shown. The command
 * is a client of the public header. Beyond that it uses only base/, and runtime/tune/worker.h. */
#ifndef KILN_CLI_CLI_H
#define KILN_CLI_CLI_H

#include "base/arena.h"
#include "base/report.h"

#include <stdbool.h>
#include <stdio.h>

struct invocation {
    const char **words;            /* the positional ones. Each of these three ends with NULL */
    const char **inputs, **wanted; /* of --in and --want */
    const char *problem;           /* the words as one string, with --config; NULL if none */
    const char *output, *arch, *workload;
    const char *devices; /* all of --device, joined by commas */
    double budget, timeout;
    int sample, repeat;
    int shard, shards; /* from 0; there are 0 shards without --shard */
    kiln_effort effort;
    unsigned flags; /* the library's, for those options that stand for one */
    bool json, verbose, help, all_configs;
    bool forced; /* the problem has a config */
    kiln_options options;

    kiln_context *context;
    struct arena arena;
};

/* A subcommand may leave a report for standard output, whether or not it succeeds. */
typedef kiln_status subcommand(struct invocation *call, json_t **report);
subcommand cli_ops, cli_emit, cli_compile, cli_run, cli_check, cli_tune, cli_worker, cli_bench,
    cli_doctor, cli_db_list, cli_db_show, cli_db_merge, cli_db_import, cli_db_export, cli_db_verify,
    cli_db_prune;

/* The log callback of a worker, which passes messages on to its parent. */
void cli_worker_log(void *user, kiln_log_level level, const char *message);

/* ---- calls.c --------------------------------------------------------------------------------- */

/* Turns what a call of the library has left in `*from` into JSON. Returns that call's `status`. */
kiln_status cli_take_report(kiln_status status, kiln_report **from, json_t **report);

/* The workload of --workload, or else of the problem on the command line, or else NULL. */
kiln_status cli_workload(const struct invocation *call, kiln_workload **workload);

/* Unless all is to be shown, cuts a list of trials down to the fastest few and the rejected. */
void cli_shorten_trials(const struct invocation *call, json_t *trials);

/* ---- flags.c --------------------------------------------------------------------------------- */

enum flag {
    FLAG_IN,
    FLAG_OUT,
    FLAG_WORKLOAD,
    FLAG_MISSES,
    FLAG_STALE,
    FLAG_RETUNE,
    FLAG_REPLACE,
    FLAG_EFFORT,
    FLAG_SHARD,
    FLAG_TIMEOUT,
    FLAG_BINARIES,
    FLAG_TEXT,
    FLAG_DRY_RUN,
    FLAG_DEVICES,
    FLAG_THIS_DEVICE,
    FLAG_WANT,
    FLAG_DEVICE,
    FLAG_ARCH,
    FLAG_CONFIG,
    FLAG_LINES,
    FLAG_SAMPLE,
    FLAG_ALL_CONFIGS,
    FLAG_BUDGET,
    FLAG_REPEAT,
    FLAG_MODE,
    FLAG_DB,
    FLAG_DETERMINISTIC,
    FLAG_OPS,
    FLAG_JSON,
    FLAG_VERBOSE,
    FLAG_HELP
};

typedef uint64_t flag_set;
#define WITH(name) ((flag_set)1 << FLAG_##name)

/* Reads a command line whose first word is passed over. */
kiln_status cli_parse(const char *command, flag_set taken, int argc, char **argv,
                      struct invocation *call);

/* The position of the first word that is neither a flag nor its value, or `argc`. */
int cli_first_word(int argc, char **argv);

void cli_print_flags(flag_set taken);

/* By kiln_effort. The first is that of a search that was cut short. */
extern const char *const cli_effort_names[KILN_EFFORT_EXHAUSTIVE + 1];

/* ---- signals.c ------------------------------------------------------------------------------- */

void cli_catch_signals(void);

/* Does not return if a signal is ending the process, which may be the cause of any failure. */
void cli_heed_signals(void);

/* ---- console.c ------------------------------------------------------------------------------- */

/* The context's log callback. `user` is the invocation. */
void cli_log(void *user, kiln_log_level level, const char *message);
void cli_logf(const struct invocation *call, kiln_log_level level, const char *format, ...)
    KILN_PRINTF(3);
void cli_clear_progress(void);

/* Prints a message on standard error, as "kiln: " and `label` and the text. */
void cli_say(const char *label, const char *message);

/* Writes text with a space for each control character that is not in `spared`. What comes from
 * files and arguments may hold what a terminal would take for commands. */
void cli_put_plainly(FILE *file, const char *text, const char *spared);

/* For people, an object's fields are lines and its arrays of objects are tables. Objects that hold
 * arrays themselves follow as paragraphs. */
void cli_print(json_t *report, bool as_json);

static inline const char *cli_field(const json_t *object, const char *name) {
    return json_string_value(json_object_get(object, name));
}

#endif
