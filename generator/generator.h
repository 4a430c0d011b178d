/* What C can ask of an op. Everything about ops is decided in Lua (templates/lib/core/main.lua
 * answers these calls) and arrives here as plain data, so that a launch never enters Lua.
 *
 * Calls may come from any thread. Each result lives in the arena that the caller passes. */
#ifndef KILN_GENERATOR_GENERATOR_H
#define KILN_GENERATOR_GENERATOR_H

#include "base/arena.h"
#include "generator/expr.h"

enum {
    KILN_MAX_TENSORS = 48,
    KILN_MAX_VARIABLES = 128,
    KILN_MAX_PARAMETERS = 128,
    KILN_MAX_TENSOR_MAPS = 16, /* for one kernel */
    KILN_MAX_MAP_RANK = 5
};

struct generator;

kiln_status kiln_generator_open(const char *op_path, struct generator **generator);
void kiln_generator_close(struct generator *generator);

/* The GPU that configs are chosen for. Lua fills in what is 0 from what it knows of `arch`. */
struct target {
    int arch; /* 90 for sm_90a */
    int multiprocessors, shared_per_block, shared_per_multiprocessor;
    double hertz, bytes_per_second;
    bool simulated; /* emit for the host compiler */
};

/* ---- Bindings: a problem, with every dimension, dtype and attribute settled ------------------ */

/* The last three are scalars, each of which also takes arguments of the kinds before it. */
enum variable_kind {
    VARIABLE_INTERNAL,
    VARIABLE_DIMENSION,
    VARIABLE_BOOL,
    VARIABLE_INTEGER,
    VARIABLE_REAL
};

enum variable_kind kiln_scalar_kind(kiln_dtype dtype);

/* Whatever may change between launches of one plan: a dynamic dimension, a stride, an attribute
 * that is only a value, or (always first) the alignment class. */
struct variable {
    const char *name;
    enum variable_kind kind;
    bool required;        /* a scalar that has no value yet, so that each launch must pass it */
    bool inferred;        /* a scalar whose kind is its argument's; another kind has another key */
    bool nonfinite;       /* a real that may be infinite or NaN */
    union value value;    /* in the call that was bound */
    union value min, max; /* for which a plan is correct */
    int64_t low, high;    /* for which this problem has this key */
};

struct axis {
    const char *label;
    const struct expr *extent;
    int defines; /* a variable that is this extent less `offset`, or -1 */
    int64_t offset;
};

/* A tensor that the call takes. */
struct slot {
    const char *name;
    kiln_role role;
    kiln_dtype dtype;
    int rank;
    struct axis axes[KILN_MAX_RANK];
    int strides; /* the first variable of its outer strides, or -1 if it must be packed */
    int least_align;
    int best_align; /* the alignment, in bytes, beyond which the op gains nothing */
    bool may_alias; /* it may be the very same memory as another tensor */
    bool single;    /* its shape is [1], for which rank 0 may stand */
    bool sampled;   /* tuning takes it from the op's sample, and never from the caller */
    bool changing;  /* each timed run gets another rotation of that sample */
    kiln_dtype compare_as;
    double tolerance;
};

struct binding {
    const char *op;
    const char *problem; /* in full: it binds to the same again with no tensors */
    const char *key;     /* the problem with its dynamic dimensions bucketed, and no values */
    const char *family;  /* the key without its dynamic dimensions */
    const char *ragged;  /* the problem at small, awkward sizes */
    const char *config;  /* what `config=` asked for, or NULL */
    double scale;        /* the mean log2 of the buckets: how far apart two keys of a family are */
    bool sized;          /* a dynamic dimension was given, and not left to its default */
    bool empty;          /* a dynamic dimension is 0 */
    bool deterministic;  /* by the flag or by the problem */
    bool cold;           /* timed with a cold L2 */
    int space_version;
    struct slot *slots;
    struct variable *variables;
    int slot_count, variable_count;
};

enum bind_flags {
    BIND_DETERMINISTIC = 1,
    BIND_IGNORE_OUTPUTS = 2, /* outputs are only named; what they hold means nothing */
    BIND_ANY_INTEGER = 4     /* the caller will convert integer tensors to the slots' dtypes */
};

kiln_status kiln_generate_binding(struct generator *generator, const char *problem,
                                  const kiln_arg *args, size_t count, unsigned flags,
                                  struct arena *arena, struct binding *binding);

enum signature_of { SIGNATURE_OF_OP, SIGNATURE_OF_CALL };

/* What kiln_describe_op and kiln_describe_call report. */
kiln_status kiln_generate_signature(struct generator *generator, enum signature_of subject,
                                    const char *problem, const kiln_arg *args, size_t count,
                                    struct arena *arena, const char **json);

struct problems {
    const char **items;
    int count;
};

/* The problems that one with lists (Ci=32,64) and ranges of buckets (N=1000..9000) stands for. More
 * than `most` are refused. They are not bound, so any of them may yet be wrong. */
kiln_status kiln_generate_problems(struct generator *generator, const char *pattern, int most,
                                   struct arena *arena, struct problems *problems);

/* ---- Configs --------------------------------------------------------------------------------- */

struct configs {
    const char **items;
    int count;
};

/* Refuses a `binding->config` that names a knob or a value that the op lacks. */
kiln_status kiln_check_pins(struct generator *generator, const struct binding *binding);

/* The legal configs that agree with `binding->config`, most promising first. Never none. */
kiln_status kiln_generate_configs(struct generator *generator, const struct binding *binding,
                                  const struct target *target, struct arena *arena,
                                  struct configs *configs);

/* ---- Programs: source, and the steps that run it --------------------------------------------- */

/* A byte offset into a tensor or the workspace. */
struct address {
    int slot; /* -1 for the workspace */
    const struct expr *offset;
};

/* The arguments of cuTensorMapEncodeTiled, innermost dimension first. */
struct tensor_map {
    kiln_dtype dtype;
    bool tf32; /* loads round f32 to it */
    int rank, swizzle;
    const struct expr *shape[KILN_MAX_MAP_RANK], *byte_strides[KILN_MAX_MAP_RANK];
    uint32_t box[KILN_MAX_MAP_RANK];
};

struct parameter {
    enum {
        PARAMETER_POINTER,
        PARAMETER_INTEGER,
        PARAMETER_REAL,
        PARAMETER_TENSOR_MAP,
        PARAMETER_FAULT
    } kind;
    struct address address;   /* of a pointer or a tensor map */
    const struct expr *value; /* of an integer; of a real, its bare variable */
    const struct tensor_map *map;
    const char *message; /* of a fault */
};

struct step {
    enum { STEP_LAUNCH, STEP_FILL } kind;

    const char *name;
    const struct expr *grid[3], *block[3], *cluster[3], *shared; /* an empty grid skips the step */
    int most_shared;    /* of the target, which only Lua knows for a simulated card */
    bool pdl_after_own; /* it may start before the kernel of the step before has ended */
    bool pdl_after_any; /* or before any kernel has, also one from outside the program */
    struct parameter *parameters;
    int parameter_count;
    void *kernel; /* the device's handle, once the runtime has loaded the program */

    struct address address;
    const struct expr *bytes;
    int byte;
};

/* A validation program leaves one 64-bit word for each rule at the start of its workspace: the
 * row-major number of the first position that breaks it, or all ones. */
struct rule {
    int slot, rank; /* positions count over the tensor's first `rank` dimensions */
    const char *complaint;
};

struct program {
    const char *source;
    const struct expr *workspace;
    struct step *steps;
    struct rule *rules;
    int step_count, rule_count;
};

/* Whether it launches any kernel. If not, it needs no binary. */
bool kiln_program_launches(const struct program *program);

enum program_kind {
    PROGRAM_PLAN,      /* the kernels of `config`; KILN_ERROR_INPUT if that is not legal */
    PROGRAM_REFERENCE, /* the same outputs, by the formula */
    PROGRAM_SAMPLE,    /* writes the inputs */
    PROGRAM_VALIDATE,  /* see struct rule */
    PROGRAM_TALLY,     /* counts the useful work in the inputs, into the workspace's first word */
    PROGRAM_PERTURBED /* the reference with random errors (lib/perturb.lua); it may have no steps */
};

/* The source and steps depend on the binding's key alone, and not on its buckets. */
kiln_status kiln_generate_program(struct generator *generator, const struct binding *binding,
                                  enum program_kind kind, const char *config,
                                  const struct target *target, struct arena *arena,
                                  struct program *program);

/* A plan's steps as text. It holds only under the same `kiln_templates_digest`. */
kiln_status kiln_generate_record(struct generator *generator, const struct binding *binding,
                                 const char *config, const struct target *target,
                                 struct arena *arena, const char **record);

/* Reads that back. The program's source is empty. */
kiln_status kiln_replay_record(struct generator *generator, const struct binding *binding,
                               const char *record, struct arena *arena, struct program *program);

/* A hash of the embedded templates, which cmake/embed.c writes. */
extern const char kiln_templates_digest[];

/* ---- Reports --------------------------------------------------------------------------------- */

struct cost {
    double flops, bytes;
    double seconds; /* the floor that they set at the target's nominal rates */
};

kiln_status kiln_generate_cost(struct generator *generator, const struct binding *binding,
                               const struct target *target, int64_t tally, struct cost *cost);

/* A row of a table: its section's name, then its columns' names and texts in turn. */
struct record {
    const char **texts;
    int count;
};

struct records {
    struct record *items;
    int count;
};

/* Describes the op of a problem, or lists all ops if `problem` is NULL. */
kiln_status kiln_generate_description(struct generator *generator, const char *problem,
                                      struct arena *arena, struct records *records);

#endif
