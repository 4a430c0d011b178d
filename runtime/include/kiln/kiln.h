/* Kiln: autotuned GPU kernels. docs/api.md is the manual for this header.
 *
 * Every function may be called from any thread. None prints, exits or aborts: a failure is a
 * status, and kiln_last_error() says what went wrong. */
#ifndef KILN_KILN_H
#define KILN_KILN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KILN_VERSION "0.2.0"
#define KILN_API __attribute__((visibility("default")))

/* The version of the library that was loaded, which may be later than KILN_VERSION. */
KILN_API const char *kiln_version(void);

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef enum kiln_status {
    KILN_OK = 0,
    KILN_ERROR_INPUT = 1,       /* a bad problem, argument, option or value in a tensor */
    KILN_ERROR_UNAVAILABLE = 2, /* no driver, GPU, NVRTC or host compiler */
    KILN_ERROR_MEMORY = 3,      /* out of host or device memory */
    KILN_ERROR_TEMPLATE = 4,    /* an op's Lua failed */
    KILN_ERROR_COMPILE = 5,     /* an op's source did not compile */
    KILN_ERROR_DEVICE = 6,      /* the driver or the simulator reported a fault */
    KILN_ERROR_NOT_TUNED = 7,   /* no stored winner, and the mode is frozen */
    KILN_ERROR_MISMATCH = 8,    /* a kernel disagreed with the op's reference */
    KILN_ERROR_IO = 9           /* a file could not be read or written */
} kiln_status;

/* Describes this thread's latest failure. Valid until the thread's next call into Kiln. */
KILN_API const char *kiln_last_error(void);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef enum kiln_dtype {
    KILN_NO_DTYPE = 0,
    KILN_BOOL = 1,
    KILN_U8 = 2,
    KILN_I8 = 3,
    KILN_U16 = 4,
    KILN_I16 = 5,
    KILN_U32 = 6,
    KILN_I32 = 7,
    KILN_U64 = 8,
    KILN_I64 = 9,
    KILN_F16 = 10,
    KILN_BF16 = 11,
    KILN_F32 = 12,
    KILN_F64 = 13
} kiln_dtype;

#define KILN_MAX_RANK 8

/* The rank of a scalar argument, whose `data` points to one value in host memory. It is read at
 * the launch, and overrides the problem's setting of the same name for that launch alone. */
#define KILN_SCALAR (-1)

typedef struct kiln_tensor {
    void *data; /* device memory; may be NULL where there are no elements */
    kiln_dtype dtype;
    int32_t rank;
    int64_t shape[KILN_MAX_RANK];
    int64_t strides[KILN_MAX_RANK]; /* in elements, the innermost being 1; all 0 means packed */
} kiln_tensor;

typedef struct kiln_arg {
    const char *name;
    kiln_tensor tensor;
} kiln_arg;

/* The bytes from a tensor's first element to the end of its last: what to allocate for it. */
KILN_API size_t kiln_tensor_bytes(const kiln_tensor *tensor);

/* ---- Contexts -------------------------------------------------------------------------------- */

typedef struct kiln_context kiln_context;

/* A CUstream or cudaStream_t. NULL is the default stream. The cpu and sim devices ignore it. */
typedef void *kiln_stream;

/* What to do for a shape key that no database knows. */
typedef enum kiln_mode {
    KILN_MODE_DEFAULT = 0,   /* $KILN_MODE; else `background` on a GPU, the default config on sim */
    KILN_MODE_TUNE = 1,      /* tune now and store the winner */
    KILN_MODE_NEAREST = 2,   /* take the nearest winner or the default, and record the miss */
    KILN_MODE_FROZEN = 3,    /* fail with KILN_ERROR_NOT_TUNED */
    KILN_MODE_BACKGROUND = 4 /* answer at once, and tune during later calls of kiln_run */
} kiln_mode;

typedef enum kiln_log_level {
    KILN_LOG_WARNING = 0,
    KILN_LOG_INFO = 1,
    KILN_LOG_PROGRESS = 2 /* each such message supersedes the last */
} kiln_log_level;

/* Zero it, set `size`, and then whatever should differ from the default. */
typedef struct kiln_options {
    size_t size;          /* sizeof(kiln_options) */
    const char *device;   /* "cuda" (the default), "cuda:N", "cpu", "sim" or "sim:sm_80" */
    const char *database; /* the user's file, in place of $KILN_DB; "" keeps nothing on disk */
    const char *shipped;  /* read-only databases, colon-separated, before $KILN_DB_PATH */
    const char *op_path;  /* folders of ops, colon-separated, before $KILN_OP_PATH */
    double tune_seconds;  /* limits a search: each miss's in the tune mode, where 0 is 2 s, and
                           * kiln_plan_create's in the background mode, where 0 is no limit */
    kiln_mode mode;
    int32_t validate;      /* check the data in tensors first; synchronises the stream */
    int32_t deterministic; /* rule out configs whose bits may vary from run to run */
    int32_t reserved;      /* must be 0 */

    void (*log)(void *user, kiln_log_level level, const char *message);
    void *log_user;

    /* Stream-ordered device memory for workspaces and tuning. Set both or neither. `allocate`
     * returns memory aligned to 256 bytes, or NULL if there is none. */
    void *(*allocate)(void *user, size_t bytes, kiln_stream stream);
    void (*release)(void *user, void *memory, kiln_stream stream);
    void *allocator_user;
} kiln_options;

/* Reads "tune", "nearest", "frozen" or "background". */
KILN_API kiln_status kiln_parse_mode(const char *text, kiln_mode *mode);

/* How many GPUs the driver sees. */
KILN_API kiln_status kiln_gpu_count(int *count);

/* Touches neither the GPU nor the database. `options` may be NULL. */
KILN_API kiln_status kiln_context_create(const kiln_options *options, kiln_context **context);

/* The same, for a program that changes its options as it goes. Siblings share their memory pools
 * and their reports of bad data, and a GPU's kernels stay loaded until the last is destroyed. So
 * what one has launched or captured may outlive it, and reports to the others. */
KILN_API kiln_status kiln_context_create_sibling(kiln_context *sibling, const kiln_options *options,
                                                 kiln_context **context);

/* Its plans must be gone. Unless a sibling is left it unloads every kernel, so any graph that holds
 * them must be gone too. Takes NULL. */
KILN_API void kiln_context_destroy(kiln_context *context);

/* Its options, with the environment and the defaults folded in. They last as long as it does. */
KILN_API const kiln_options *kiln_context_options(const kiln_context *context);

typedef struct kiln_stats {
    size_t size;       /* sizeof(kiln_stats), set by the caller */
    uint64_t compiled; /* sources given to a compiler */
    uint64_t timed;    /* configs timed */
} kiln_stats;

KILN_API kiln_status kiln_context_stats(kiln_context *context, kiln_stats *stats);

/* Describes the memory of a DLPack `DLTensor`, without copying or owning it. Refuses memory that
 * the context's device cannot reach. */
KILN_API kiln_status kiln_tensor_from_dlpack(kiln_context *context, const void *dl_tensor,
                                             kiln_tensor *tensor);

/* ---- Running ops ----------------------------------------------------------------------------- */

/* A `problem` is an op's name and its settings: "conv.forward tf32=true".
 *
 * A kernel that meets bad data, such as an index out of range, reports it with no wait. The next
 * call that uses its device then fails, once, with KILN_ERROR_INPUT. */

/* Fills in the dtype, shape and strides of each output named in `args`. Needs no GPU. */
KILN_API kiln_status kiln_infer(kiln_context *context, const char *problem, kiln_arg *args,
                                size_t count);

typedef enum kiln_role { KILN_ROLE_IN = 0, KILN_ROLE_OUT = 1, KILN_ROLE_INOUT = 2 } kiln_role;

/* A tensor that a call takes. Later releases may add fields at the end. */
typedef struct kiln_operand {
    const char *name;
    kiln_role role;
    kiln_tensor tensor;                 /* with no data */
    const char *dynamic[KILN_MAX_RANK]; /* "M" or "S + 1" where a plan serves any extent, or NULL */
} kiln_operand;

/* Calls `visit` for each tensor of the call: the required ones, and those that `args` or `with=`
 * name. What it is given lasts until it returns. Needs no GPU. */
KILN_API kiln_status kiln_describe(kiln_context *context, const char *problem, const kiln_arg *args,
                                   size_t count,
                                   void (*visit)(void *user, const kiln_operand *operand),
                                   void *user);

/* Gives the role of each of `args`, which are all of a call's, outputs included. A scalar's is
 * KILN_ROLE_IN. Needs no GPU. */
KILN_API kiln_status kiln_roles(kiln_context *context, const char *problem, const kiln_arg *args,
                                size_t count, kiln_role *roles);

/* Gives the dtype that each of `args` must have. Integer tensors may come in any type, for the
 * caller to convert. Needs no GPU. */
KILN_API kiln_status kiln_dtypes(kiln_context *context, const char *problem, const kiln_arg *args,
                                 size_t count, kiln_dtype *dtypes);

/* Plans (cached), takes workspace in stream order, and launches. */
KILN_API kiln_status kiln_run(kiln_context *context, const char *problem, const kiln_arg *args,
                              size_t count, kiln_stream stream);

/* Says that such a call will come soon, though its dynamic dimensions may be smaller. Other cores
 * compile its first answer meanwhile. Outside the background mode it does nothing. */
KILN_API kiln_status kiln_foresee(kiln_context *context, const char *problem, const kiln_arg *args,
                                  size_t count, kiln_stream stream);

typedef struct kiln_plan kiln_plan;

/* Chooses a config and loads its kernels. May compile and tune, on the inputs in `args` if they
 * have data and on made-up ones if not. Never writes to a tensor in `args`. */
KILN_API kiln_status kiln_plan_create(kiln_context *context, const char *problem,
                                      const kiln_arg *args, size_t count, kiln_stream stream,
                                      kiln_plan **plan);

/* Launches in flight and captured graphs are unaffected. Takes NULL. */
KILN_API void kiln_plan_destroy(kiln_plan *plan);

/* The workspace that serves these shapes and all smaller ones. Ignores data pointers. With no
 * arguments, it answers for the sizes that the plan was created with. */
KILN_API kiln_status kiln_plan_workspace(const kiln_plan *plan, const kiln_arg *args, size_t count,
                                         size_t *bytes);

/* Checks the arguments and launches. On a GPU it never allocates or locks, and waits only to report
 * bad data, so it is safe in graph capture. The workspace is aligned to 256 bytes and may hold
 * anything. */
KILN_API kiln_status kiln_launch(const kiln_plan *plan, const kiln_arg *args, size_t count,
                                 void *workspace, size_t bytes, kiln_stream stream);

/* kiln_run, with this plan: it takes the workspace in stream order, and launches. */
KILN_API kiln_status kiln_plan_run(const kiln_plan *plan, const kiln_arg *args, size_t count,
                                   kiln_stream stream);

typedef enum kiln_origin {
    KILN_ORIGIN_DEFAULT = 0,  /* the first of the op's own ranking */
    KILN_ORIGIN_TUNED = 1,    /* tuned by this context */
    KILN_ORIGIN_DATABASE = 2, /* the user's database */
    KILN_ORIGIN_SHIPPED = 3,  /* a shipped database */
    KILN_ORIGIN_NEAREST = 4,  /* the winner of another bucket or device */
    KILN_ORIGIN_FORCED = 5,   /* `config=` in the problem */
    KILN_ORIGIN_REFERENCE = 6 /* the cpu device, which has no configs */
} kiln_origin;

/* Where a plan's config came from, the config itself, and the shape key that it serves. */
KILN_API kiln_origin kiln_plan_origin(const kiln_plan *plan);
KILN_API const char *kiln_plan_config(const kiln_plan *plan);
KILN_API const char *kiln_plan_key(const kiln_plan *plan);

/* Its problem in full, and the model of its device. */
KILN_API const char *kiln_plan_problem(const kiln_plan *plan);
KILN_API const char *kiln_plan_device(const kiln_plan *plan);

/* "default", "tuned", "database" and so on. */
KILN_API const char *kiln_origin_name(kiln_origin origin);

/* ---- Memory, for programs with no CUDA code of their own ------------------------------------- */

KILN_API kiln_status kiln_malloc(kiln_context *context, size_t bytes, void **memory);
KILN_API kiln_status kiln_free(kiln_context *context, void *memory);

/* Copies within or between host and device memory, after the work in `stream`, and waits. */
KILN_API kiln_status kiln_copy(kiln_context *context, void *to, const void *from, size_t bytes,
                               kiln_stream stream);

/* Waits for the work in `stream`, and fails if that has met bad data. */
KILN_API kiln_status kiln_synchronize(kiln_context *context, kiln_stream stream);

/* The same for every stream of every device that the context or a sibling has used. */
KILN_API kiln_status kiln_synchronize_all(kiln_context *context);

/* ---- Graphs, likewise ------------------------------------------------------------------------ */

typedef struct kiln_graph kiln_graph;

/* Calls kiln_launch or kiln_run in `stream`, in the same way every time. */
typedef kiln_status (*kiln_work)(void *user, kiln_stream stream);

/* Records `work` without running it. On a GPU it is called once, now, and captured in the CUDA
 * context that `stream` belongs to. The cpu and sim devices call it at each launch, so `user` must
 * outlive the graph. */
KILN_API kiln_status kiln_graph_create(kiln_context *context, kiln_work work, void *user,
                                       kiln_stream stream, kiln_graph **graph);

KILN_API kiln_status kiln_graph_launch(const kiln_graph *graph, kiln_stream stream);

/* Launches in flight are unaffected. Takes NULL. */
KILN_API void kiln_graph_destroy(kiln_graph *graph);

/* ---- Reports --------------------------------------------------------------------------------- */

/* The calls below do the work of the `kiln` command, and each gives what that prints under --json.
 * `report` may be NULL. Some failures leave one too, and the others leave NULL. */
typedef struct kiln_report kiln_report;

/* All of it. What these return lasts as long as the report. */
KILN_API const char *kiln_report_json(const kiln_report *report);

/* One value, by a path such as "winners/0/config". A list reads as its length, and a bool as 0
 * or 1. Where there is no such text or number, they give NULL and NaN. */
KILN_API const char *kiln_report_text(const kiln_report *report, const char *path);
KILN_API double kiln_report_number(const kiln_report *report, const char *path);

/* Takes NULL. */
KILN_API void kiln_report_destroy(kiln_report *report);

/* Each call says which it takes, and refuses the others. */
typedef enum kiln_flag {
    KILN_FORCE = 1,
    KILN_DRY_RUN = 2,
    KILN_MISSES = 4,
    KILN_STALE = 8,
    KILN_BINARIES = 16,
    KILN_TEXT = 32,
    KILN_THIS_DEVICE = 64,
    KILN_LINE_MARKS = 128
} kiln_flag;

/* ---- Looking at ops -------------------------------------------------------------------------- */

/* Lists the ops, or with a `problem` its op's tensors, dimensions, attributes and knobs. */
KILN_API kiln_status kiln_ops(kiln_context *context, const char *problem, kiln_report **report);

/* What a framework's binding needs beyond kiln_describe. The first reports what holds for all calls
 * of a problem: which names are tensors, settings and hints. The second reports one call's shapes
 * as formulas, its batch and its derivatives; an output may be a name alone. Neither needs a GPU.
 */
KILN_API kiln_status kiln_describe_op(kiln_context *context, const char *problem,
                                      kiln_report **report);
KILN_API kiln_status kiln_describe_call(kiln_context *context, const char *problem,
                                        const kiln_arg *args, size_t count, kiln_report **report);

/* The "source" of the default config, or of the problem's `config=`, for an `arch` such as "sm_80".
 * NULL is "sm_90a". KILN_LINE_MARKS keeps those that point into the templates. Needs no GPU. */
KILN_API kiln_status kiln_emit(kiln_context *context, const char *problem, const char *arch,
                               unsigned flags, kiln_report **report);

/* Compiles the same, and reports each kernel's registers, shared memory and spills. */
KILN_API kiln_status kiln_compile(kiln_context *context, const char *problem, const char *arch,
                                  kiln_report **report);

/* Compares up to so many `configs` with the reference: the default first, and then a sample from
 * across the space. Takes `args` as kiln_plan_create does. Any failure is KILN_ERROR_MISMATCH. */
KILN_API kiln_status kiln_check(kiln_context *context, const char *problem, const kiln_arg *args,
                                size_t count, int configs, kiln_stream stream,
                                kiln_report **report);

/* Times the config that such a plan would get, by so many `samples`; 0 means 30. */
KILN_API kiln_status kiln_bench(kiln_context *context, const char *problem, const kiln_arg *args,
                                size_t count, int samples, kiln_stream stream,
                                kiln_report **report);

/* Says which driver, GPUs, compilers and databases there are, and how to mend what is missing. */
KILN_API kiln_status kiln_doctor(kiln_context *context, kiln_report **report);

/* ---- Tuning offline -------------------------------------------------------------------------- */

/* Problems, of which each may have lists and ranges: "gemm M=1..4096 N=1024,4096". It serves any
 * context with the same ops and the same `deterministic`. */
typedef struct kiln_workload kiln_workload;

KILN_API kiln_status kiln_workload_create(kiln_context *context, const char *const *problems,
                                          size_t count, kiln_workload **workload);

/* From a file with a problem on each line. "-" is standard input. */
KILN_API kiln_status kiln_workload_read(kiln_context *context, const char *path,
                                        kiln_workload **workload);

/* One problem for each of its keys, and NULL past the last. */
KILN_API const char *kiln_workload_problem(const kiln_workload *workload, size_t index);

/* Takes NULL. */
KILN_API void kiln_workload_destroy(kiln_workload *workload);

typedef enum kiln_effort {
    KILN_EFFORT_DEFAULT = 0, /* normal; or for a stale winner, what it had */
    KILN_EFFORT_QUICK = 1,
    KILN_EFFORT_NORMAL = 2,
    KILN_EFFORT_EXHAUSTIVE = 3
} kiln_effort;

/* Later releases may add fields at the end. */
typedef struct kiln_progress {
    const char *problem; /* that is being searched */
    int32_t keys_done, keys;
    int32_t configs_tried, configs; /* of this search, which may yet queue more */
} kiln_progress;

/* Zero it, set `size`, and then whatever should differ from the default. */
typedef struct kiln_tune_options {
    size_t size; /* sizeof(kiln_tune_options) */
    kiln_effort effort;
    uint32_t flags;
    double seconds;        /* for the whole call; 0 means no limit */
    int32_t shard, shards; /* take every so many keys, from that one on; 0 shards means 1 */

    /* Called before each config. If it returns other than 0, the search stores its best so far, and
     * no other begins. It must not call Kiln on this context. */
    int (*progress)(void *user, const kiln_progress *progress);
    void *progress_user;
} kiln_tune_options;

/* Searches each key that is not done, on the op's sample, and stores the winners. The keys are the
 * workload's, which may be NULL; with KILN_MISSES also those that were served without a winner; and
 * with KILN_STALE the winners whose code has changed. KILN_FORCE takes none for done. KILN_DRY_RUN
 * only lists them. A context keeps the configs that it has already chosen. */
KILN_API kiln_status kiln_tune(kiln_context *context, const kiln_workload *workload,
                               const kiln_tune_options *options, kiln_stream stream,
                               kiln_report **report);

/* Finishes the tuning that the background mode has pending on the stream's device, as a program
 * should before it captures a graph or takes a time. In any mode, it reports the "problems" of all
 * keys that the context has served there, and so a workload. Of the options it takes `seconds`,
 * `progress` and `effort`: KILN_EFFORT_QUICK ends each key's search after its first pass. */
KILN_API kiln_status kiln_wait(kiln_context *context, const kiln_tune_options *options,
                               kiln_stream stream, kiln_report **report);

/* Searches one problem whatever the database holds, stores the winner, and reports every trial.
 * Takes `args` as kiln_plan_create does, and no flags. */
KILN_API kiln_status kiln_search(kiln_context *context, const char *problem, const kiln_arg *args,
                                 size_t count, const kiln_tune_options *options, kiln_stream stream,
                                 kiln_report **report);

/* ---- The context's own database. None of these needs a GPU ------------------------------------
 */

KILN_API kiln_status kiln_db_list(kiln_context *context, kiln_report **report);

/* Explains a key, or a problem's. With no winner it is KILN_ERROR_NOT_TUNED. */
KILN_API kiln_status kiln_db_show(kiln_context *context, const char *problem, kiln_report **report);

/* Takes in databases or text, all or nothing. Of two winners the better stays, or with KILN_FORCE
 * the one that comes in. */
KILN_API kiln_status kiln_db_merge(kiln_context *context, const char *const *paths, size_t count,
                                   unsigned flags, kiln_report **report);

/* Writes all the winners, or a workload's, to a read-only database, with KILN_BINARIES all that
 * they need to run. With KILN_TEXT or a name in .json or .txt it writes text, and with no `path`
 * that is the report's "text". Only KILN_FORCE replaces a file that is no earlier export. */
KILN_API kiln_status kiln_db_export(kiln_context *context, const char *path,
                                    const kiln_workload *workload, unsigned flags,
                                    kiln_report **report);

/* Checks the file, and that it would serve a workload, which may be NULL: on each of its devices,
 * or on KILN_THIS_DEVICE. KILN_BINARIES requires those. Any fault is KILN_ERROR_NOT_TUNED. */
KILN_API kiln_status kiln_db_verify(kiln_context *context, const kiln_workload *workload,
                                    unsigned flags, kiln_report **report);

/* Drops retired winners, answered misses and unneeded binaries. Takes KILN_DRY_RUN. */
KILN_API kiln_status kiln_db_prune(kiln_context *context, unsigned flags, kiln_report **report);

/* ---- For programs that write files, or catch signals ----------------------------------------- */

/* Fails if writing to `path` would fail, or would destroy an op, a database or a read-only file. */
KILN_API kiln_status kiln_may_overwrite(kiln_context *context, const char *path);

/* For a process that is about to end: rolls back every write to a database, removes temporary
 * files, and stops any thread that would go on with either. It takes at most 2 s, and is not for a
 * handler. */
KILN_API void kiln_abandon(void);

#ifdef __cplusplus
}
#endif

#endif
