/* The tensors of --in and --want, for `run`, `check`, `tune` and `bench`. */
#ifndef KILN_CLI_INPUTS_H
#define KILN_CLI_INPUTS_H

#include "cli/cli.h"

enum { MAX_TENSORS = 96 }; /* twice what any op takes */

struct inputs {
    struct invocation *call;
    kiln_arg args[MAX_TENSORS]; /* those from files, and then outputs */
    size_t count, from_files;
    void *memory[MAX_TENSORS], *workspace; /* on the device */

    kiln_operand operands[MAX_TENSORS]; /* all that the call takes */
    size_t operand_count;
};

/* Reads the files and holds them against the problem, which needs no GPU. The result must be freed
 * even if this fails. */
kiln_status cli_inputs_read(struct invocation *call, struct inputs *in);

/* Gives each argument that has a dtype its device memory, with the file's data if it has any. */
kiln_status cli_inputs_upload(struct inputs *in);
void cli_inputs_free(struct inputs *in);

/* NULL if there is none of that name. */
kiln_arg *cli_find_arg(struct inputs *in, const char *name);

/* The FILE of an --in, which is FILE or NAME=FILE. */
const char *cli_input_path(const char *input);

/* `run` and `bench` search only on a miss in a mode that tunes, and else refuse a --budget. */
kiln_status cli_check_budget(const struct invocation *call);

#endif
