#include "runtime/device/alarm.h"
#include "runtime/launch/context.h"
#include "runtime/launch/frame.h"

#include <inttypes.h>

/* Evaluates expressions for the steps, and remembers whether any of them failed. */
struct evaluator {
    const struct frame *frame;
    char *workspace;
    bool fault;
    bool after_kernel; /* the last work in the stream is a kernel of this program */
};

static int64_t evaluate(struct evaluator *e, const struct expr *expr) {
    return kiln_expr_evaluate(expr, e->frame->values, &e->fault);
}

static uint64_t evaluate_size(struct evaluator *e, const struct expr *expr) {
    int64_t size = evaluate(e, expr);
    e->fault |= size < 0;
    return (uint64_t)size;
}

static void *locate(struct evaluator *e, const struct address *address) {
    char *base = address->slot < 0 ? e->workspace : e->frame->data[address->slot];
    return base ? base + evaluate_size(e, address->offset) : NULL;
}

static kiln_status overflowed(const char *what) {
    return KILN_BAD_INPUT("a size of %s is negative or beyond 64 bits for these tensors", what);
}

kiln_status kiln_workspace_bytes(const struct program *program, const struct frame *frame,
                                 size_t *bytes) {
    struct evaluator e = {.frame = frame};
    *bytes = evaluate_size(&e, program->workspace);
    return e.fault ? overflowed("the workspace") : KILN_OK;
}

/* The simulator is held to the limits of a GPU too. */
static kiln_status shape_launch(const struct step *step, uint64_t grid_x, struct evaluator *e,
                                struct launch *launch) {
    static const uint64_t max_grid[] = {INT32_MAX, UINT16_MAX, UINT16_MAX};
    uint64_t threads = 1;
    for (int d = 0; d < 3; d++) {
        uint64_t grid = d ? evaluate_size(e, step->grid[d]) : grid_x,
                 block = evaluate_size(e, step->block[d]);
        uint64_t cluster = evaluate_size(e, step->cluster[d]);
        if (e->fault) return overflowed(step->name);
        if (grid > max_grid[d])
            return KILN_BAD_INPUT("%s would need %" PRIu64 " blocks along %c; the most is %" PRIu64,
                                  step->name, grid, "xyz"[d], max_grid[d]);
        threads *= block <= 1024 ? block : 0;
        if (!threads || threads > 1024 || !cluster || (cluster > 1 && grid % cluster))
            return KILN_FAIL(KILN_ERROR_TEMPLATE,
                             "%s: a block has 1 to 1024 threads, and a grid whole clusters",
                             step->name);
        launch->grid[d] = (unsigned)grid;
        launch->block[d] = (unsigned)block;
        launch->cluster[d] = (unsigned)cluster;
    }
    uint64_t shared = evaluate_size(e, step->shared);
    if (shared > (uint64_t)step->most_shared)
        return KILN_FAIL(KILN_ERROR_TEMPLATE,
                         "%s asks for %" PRIu64 " bytes of shared memory; the "
                         "most is %d",
                         step->name, shared, step->most_shared);
    launch->shared = (unsigned)shared;
    return KILN_OK;
}

static kiln_status encode(const struct device *device, const struct parameter *parameter,
                          struct evaluator *e, struct descriptor *descriptor) {
    struct tiling tiling = {.map = parameter->map, .base = locate(e, &parameter->address)};
    bool empty = false;
    for (int d = 0; d < tiling.map->rank; d++) {
        tiling.shape[d] = evaluate_size(e, tiling.map->shape[d]);
        tiling.byte_strides[d] = evaluate_size(e, tiling.map->byte_strides[d]);
        empty |= !tiling.shape[d];
    }
    *descriptor = (struct descriptor){0};
    return empty || e->fault ? KILN_OK : device->ops->encode(&tiling, descriptor);
}

static kiln_status run_kernel(const struct device *device, const struct step *step,
                              struct evaluator *e, kiln_stream stream) {
    union {
        void *pointer;
        int64_t bits; /* an integer, or a real */
        struct fault fault;
    } values[KILN_MAX_PARAMETERS];
    void *arguments[KILN_MAX_PARAMETERS];
    struct descriptor descriptors[KILN_MAX_TENSOR_MAPS], *descriptor = descriptors;
    struct launch launch = {.name = step->name,
                            .kernel = step->kernel,
                            .pdl = step->pdl_after_any || (step->pdl_after_own && e->after_kernel),
                            .arguments = arguments};

    uint64_t grid_x = evaluate_size(e, step->grid[0]);
    if (!grid_x && !e->fault) return KILN_OK;
    KILN_TRY(shape_launch(step, grid_x, e, &launch));
    if (!launch.grid[1] || !launch.grid[2]) return KILN_OK;
    for (int i = 0; i < step->parameter_count; i++) {
        const struct parameter *parameter = &step->parameters[i];
        arguments[i] = &values[i];
        if (parameter->kind == PARAMETER_POINTER) {
            values[i].pointer = locate(e, &parameter->address);
        } else if (parameter->kind == PARAMETER_TENSOR_MAP) {
            KILN_TRY(encode(device, parameter, e, descriptor));
            arguments[i] = descriptor++;
        } else if (parameter->kind == PARAMETER_FAULT) {
            values[i].fault = (struct fault){e->frame->alarm, parameter->message};
        } else {
            values[i].bits = evaluate(e, parameter->value);
        }
    }
    e->after_kernel = true;
    return e->fault ? overflowed(step->name) : device->ops->launch(&launch, stream);
}

static kiln_status run_fill(const struct device *device, const struct step *step,
                            struct evaluator *e, kiln_stream stream) {
    void *memory = locate(e, &step->address);
    size_t bytes = evaluate_size(e, step->bytes);
    e->after_kernel = false;
    if (e->fault) return overflowed("a fill");
    return bytes ? device->ops->fill(memory, step->byte, bytes, stream) : KILN_OK;
}

kiln_status kiln_execute(const struct device *device, const struct program *program,
                         const struct frame *frame, void *workspace, kiln_stream stream) {
    struct evaluator e = {.frame = frame, .workspace = workspace};
    for (int i = 0; i < program->step_count; i++) {
        const struct step *step = &program->steps[i];
        KILN_TRY((step->kind == STEP_LAUNCH ? run_kernel : run_fill)(device, step, &e, stream));
    }
    return KILN_OK;
}

kiln_status kiln_run_program(const struct device_scope *scope, const struct program *program,
                             const struct frame *frame, uint64_t *words, int word_count) {
    size_t bytes = 0;
    void *workspace = NULL;
    KILN_TRY(kiln_workspace_bytes(program, frame, &bytes));
    KILN_TRY(kiln_acquire(scope, bytes, &workspace));
    kiln_status status = kiln_execute(scope->device, program, frame, workspace, scope->stream);
    if (!status && words)
        status = kiln_transfer(scope, words, workspace, (size_t)word_count * sizeof *words);
    kiln_release(scope, workspace);
    return status;
}
