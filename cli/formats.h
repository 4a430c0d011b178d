/* The files that the command reads. Readers take a file's bytes and trust none of them. Results
 * point into those bytes or into the arena. What is wrong with a file is bad input. */
#ifndef KILN_CLI_FORMATS_H
#define KILN_CLI_FORMATS_H

#include "tunedb/tunedb.h"

#include <stdio.h>

/* ---- npy.c and safetensors.c: packed little-endian tensors ----------------------------------- */

struct tensors {
    kiln_arg *items;
    size_t count;
};

bool cli_is_npy(const char *bytes, size_t size);
kiln_status cli_read_npy(char *bytes, size_t size, struct arena *arena, kiln_tensor *tensor);

/* With `pick`, it reads that tensor alone, or else the file's only one under that name. */
kiln_status cli_read_safetensors(char *bytes, size_t size, const char *pick, struct arena *arena,
                                 struct tensors *tensors);

/* The file appears whole, or whatever was at `path` stays as it was. */
kiln_status cli_write_safetensors(const char *path, const struct tensors *tensors);

/* ---- workload.c: problems, with lists and ranges --------------------------------------------- */

struct invocation;

struct demand {
    const char *problem; /* as it was typed, but for one value of each list */
    const char *key;     /* no other demand of its workload has the same */
    int space;
    const char *pins; /* its `config=`, or "" */
    int line;         /* in its file, or 0 */
};

/* Fills in the rest from `problem`. */
kiln_status cli_bind_demand(struct invocation *call, struct demand *demand);

struct workload {
    struct demand *items;
    int count;
};

/* `text` ends with a NUL beyond its `size`, and is overwritten. `name` is for messages. */
kiln_status cli_read_workload(struct invocation *call, const char *name, char *text, size_t size,
                              struct workload *workload);

/* The workload of --workload, or else of the problem on the command line, or else an empty one. */
kiln_status cli_given_workload(struct invocation *call, struct workload *workload);

/* ---- text.c: winners as text ----------------------------------------------------------------- */

enum { CLI_MAX_TEXT = 128 << 20 };

kiln_status cli_read_winners(const char *text, size_t size, struct arena *arena,
                             struct winners *winners);

/* They are written in the order given, which must keep those of one device together. */
kiln_status cli_write_winners(FILE *file, const struct winners *winners);

#endif
