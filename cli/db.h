/* What `kiln tune` and the actions of `kiln db` share. */
#ifndef KILN_CLI_DB_H
#define KILN_CLI_DB_H

#include "base/digest.h"
#include "cli/cli.h"

/* ---- db.c ------------------------------------------------------------------------------------ */

/* Opens a file that must be there. That it will not do is bad input. */
kiln_status cli_open(const char *path, enum tunedb_access access, struct tunedb **db);

/* Puts the path at the head of a report. */
void cli_name_database(const char *path, json_t **report);

/* Opens the user's database for `work`, and names it in any report. */
kiln_status cli_with_db(struct invocation *call, json_t **report, enum tunedb_access how,
                        kiln_status (*work)(struct invocation *call, struct tunedb *db,
                                            json_t **report));

/* Adds a winner's config, times and effort to a report. */
void cli_report_winner(json_t *report, const struct winner *winner);

json_t *cli_report_trial(const struct trial *trial);

/* ---- standing.c: what a stored winner is worth under today's templates. Needs no GPU --------- */

enum standing {
    STANDING_CURRENT,
    STANDING_STALE,   /* it serves, but its source has changed since it was timed */
    STANDING_UNKNOWN, /* its op is not at hand, or it is a later release's */
    STANDING_RETIRED  /* it will never serve again */
};

extern const char *const cli_standing_names[STANDING_RETIRED + 1];

struct need {
    const char *source;
    struct digest key;
};

struct assessment {
    enum standing standing;
    const char *why;  /* it is unknown or retired; and otherwise: */
    const char *pins; /* the `config=` of its search, or "" */
    struct target target;
    struct need needs[2]; /* the sources that a host runs: the plan's, and the validation's */
    int need_count;
};

/* `target` is NULL to take the one that is stored with the winner. */
kiln_status cli_assess(struct invocation *call, const struct winner *winner,
                       const struct target *target, struct arena *arena,
                       struct assessment *assessment);

kiln_status cli_standing(struct invocation *call, const struct winner *winner,
                         const struct target *target, enum standing *standing);

/* The model and target of one name of --device, without a CUDA context. */
kiln_status cli_describe_device(const char *name, struct device *device);

#endif
