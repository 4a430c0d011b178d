/* What the subcommands share: the parsed command line, files, and the way results are shown. */
#ifndef KILN_CLI_CLI_H
#define KILN_CLI_CLI_H

#include "runtime/context.h"
#include "tunedb/tunedb.h"

#include <jansson.h>

struct invocation {
    const char **words;            /* the positional ones. Each of these three ends with NULL */
    const char **inputs, **wanted; /* of --in and --want */
    const char *problem;           /* the words as one string, with --config; NULL if none */
    const char *output, *arch, *workload;
    const char *devices; /* all of --device, joined by commas */
    double budget, timeout;
    int sample, repeat;
    int shard, shards;  /* from 0; there are 0 shards without --shard */
    enum effort effort; /* EFFORT_BRIEF without --effort */
    bool json, verbose, help, lines, all_configs, misses, stale, force, binaries, text, dry_run;
    kiln_options options;

    kiln_context *context;
    struct arena arena;
};

/* A subcommand may leave a report for standard output, whether or not it succeeds. */
typedef kiln_status subcommand(struct invocation *call, json_t **report);
subcommand cli_ops, cli_emit, cli_compile, cli_run, cli_check, cli_tune, cli_worker, cli_bench,
    cli_doctor, cli_db_list, cli_db_show, cli_db_merge, cli_db_import, cli_db_export, cli_db_verify,
    cli_db_prune;

/* ---- flags.c --------------------------------------------------------------------------------- */

/* Reads a command line whose first word is passed over. `codes` are the letters of the flags that
 * `command` takes. */
kiln_status cli_parse(const char *command, const char *codes, int argc, char **argv,
                      struct invocation *call);

/* The position of the first word that is neither a flag nor its value, or `argc`. */
int cli_first_word(int argc, char **argv);

void cli_print_flags(const char *codes);

extern const char *const cli_effort_names[EFFORT_EXHAUSTIVE + 1];

/* ---- files.c --------------------------------------------------------------------------------- */

/* Reads a file, a pipe or, for "-", standard input. The text ends with a NUL. */
kiln_status cli_read_text(const char *path, size_t limit, struct arena *arena, char **text,
                          size_t *size);

/* Refuses, before any work is done, an output that could not be written. */
kiln_status cli_check_destination(const char *path);

bool cli_same_file(const char *path, const char *other);

/* By the first bytes of a regular file. An absent one, or a pipe, is FILE_OTHER. */
enum file_kind { FILE_EMPTY, FILE_DATABASE, FILE_WINNERS, FILE_OTHER };
enum file_kind cli_file_kind(const char *path);

/* An output file appears whole, or whatever was at its path stays as it was. */
struct draft {
    const char *path;
    char *name; /* to write to meanwhile */
    int descriptor;
};

kiln_status cli_draft_open(const char *path, struct draft *draft);

/* Puts an open draft in place with this mode if `status` is KILN_OK, and otherwise removes it. */
kiln_status cli_draft_close(struct draft *draft, unsigned mode, kiln_status status);

/* ---- console.c ------------------------------------------------------------------------------- */

/* The context's log callback. `user` is the invocation. */
void cli_log(void *user, kiln_log_level level, const char *message);
void cli_clear_progress(void);

/* A JSON string, with any byte that is not UTF-8 replaced. NULL gives null. */
json_t *cli_text(const char *text);

/* Null, unless it is finite and above 0. */
json_t *cli_measure(double value);

/* For people, an object's fields are lines and its arrays of objects are tables. Objects that hold
 * arrays themselves follow as paragraphs. */
void cli_print(json_t *report, bool as_json);

#endif
