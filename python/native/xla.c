/* A custom call has three attributes. `names` has a word for each operand, each result and each
 * scalar. That of an operand which is also a result is "-", and "x:4:5:8" broadcasts x to that
 * shape. `problem` is Kiln's. `scalars` has a kiln_dtype and 64 bits for each scalar, and then a
 * spare number.
 *
 * Handlers run on XLA's threads, and take the interpreter's lock only to find a context. */
#include "xla.h"

#include "context.h"
#include "xla_ffi.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { NAMES, PROBLEM, SCALARS, ATTRIBUTES };
enum { HOST = -1, MOST_GPUS = 256, ALIGN = 256 };

/* ---- Memory ---------------------------------------------------------------------------------- */

struct allocation {
    void *memory;
    struct ffi_release block;
    struct allocation *next;
};

static _Thread_local struct {
    const struct ffi_frame *frame;
    kiln_context *stand_in;
    struct allocation *allocations;
} current;

static bool went_well(const struct ffi_api *api, struct ffi_error *error) {
    if (error)
        api->destroy_error(&(struct ffi_old_error){{sizeof(struct ffi_old_error), NULL}, error});
    return !error;
}

void xla_stand_in(kiln_context *context) { current.stand_in = context; }

void *xla_allocate(void *user, size_t bytes, kiln_stream stream) {
    const struct ffi_frame *frame = current.frame;
    void *memory = NULL;
    if (!frame) return kiln_malloc(current.stand_in, bytes, &memory) ? NULL : memory;
    struct ffi_allocation asked = {
        {sizeof asked, NULL}, frame->run, bytes + ALIGN, FFI_MOST_ALIGN, NULL};
    struct allocation *allocation = bytes <= INT64_MAX - ALIGN ? malloc(sizeof *allocation) : NULL;
    if (!allocation || !went_well(frame->api, frame->api->allocate(&asked))) {
        free(allocation);
        return NULL;
    }
    *allocation = (struct allocation){
        (char *)asked.memory + -(uintptr_t)asked.memory % ALIGN,
        {{sizeof allocation->block, NULL}, frame->run, asked.bytes, asked.memory},
        current.allocations};
    current.allocations = allocation;
    return allocation->memory;
}

void xla_release(void *user, void *memory, kiln_stream stream) {
    if (!current.frame) {
        (void)kiln_free(current.stand_in, memory);
        return;
    }
    struct allocation **link = &current.allocations;
    while ((*link)->memory != memory) link = &(*link)->next;
    struct allocation *allocation = *link;
    *link = allocation->next;
    went_well(current.frame->api, current.frame->api->release(&allocation->block));
    free(allocation);
}

/* ---- Contexts -------------------------------------------------------------------------------- */

/* A handler holds the lock for reading while it runs. Nothing waits for it with the interpreter's.
 */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static PyObject *contexts;
static struct served {
    PyObject *capsule;
    _Atomic(kiln_context *) context;
} served[1 + MOST_GPUS];

/* With the lock held. A failure of the library's leaves its message for kiln_last_error. */
static kiln_context *context_for(int gpu) {
    struct served *entry = &served[1 + gpu];
    if (entry->context) return entry->context;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *key = Py_BuildValue("ii", gpu, gpu == HOST ? LENDER_NONE : LENDER_XLA);
    PyObject *capsule = key ? PyObject_GetItem(contexts, key) : NULL;
    if (capsule && !entry->capsule)
        entry->capsule = Py_NewRef(capsule), entry->context = context_of(capsule);
    Py_XDECREF(capsule);
    Py_XDECREF(key);
    PyErr_Clear();
    PyGILState_Release(state);
    return entry->context;
}

PyObject *xla_forget(PyObject *module, PyObject *nothing) {
    PyObject *capsules[1 + MOST_GPUS];
    PyThreadState *thread = PyEval_SaveThread();
    pthread_rwlock_wrlock(&lock);
    for (int i = 0; i <= MOST_GPUS; i++)
        capsules[i] = served[i].capsule, served[i].capsule = NULL, served[i].context = NULL;
    pthread_rwlock_unlock(&lock);
    PyEval_RestoreThread(thread);
    for (int i = 0; i <= MOST_GPUS; i++) Py_XDECREF(capsules[i]);
    Py_RETURN_NONE;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static kiln_tensor tensor_of(const struct ffi_buffer *buffer) {
    static const kiln_dtype dtypes[] = {
        [1] = KILN_BOOL, KILN_I8,  KILN_I16, KILN_I32, KILN_I64, KILN_U8,         KILN_U16,
        KILN_U32,        KILN_U64, KILN_F16, KILN_F32, KILN_F64, [16] = KILN_BF16};
    kiln_tensor tensor = {.data = buffer->data, .rank = (int32_t)buffer->rank};
    if ((size_t)buffer->dtype < sizeof dtypes / sizeof *dtypes)
        tensor.dtype = dtypes[buffer->dtype];
    for (int d = 0; d < buffer->rank && d < KILN_MAX_RANK; d++) tensor.shape[d] = buffer->shape[d];
    return tensor;
}

/* Takes a shape such as "4:5:8", and gives each axis that grows to it a stride of 0. */
static void expand(kiln_tensor *tensor, char *shape) {
    for (int d = 0; d < tensor->rank && d < KILN_MAX_RANK && shape; d++) {
        int64_t extent = strtoll(strsep(&shape, ":"), NULL, 10);
        tensor->strides[d] = extent == tensor->shape[d];
        for (int inner = d + 1; inner < tensor->rank && inner < KILN_MAX_RANK; inner++)
            tensor->strides[d] *= tensor->shape[inner];
        tensor->shape[d] = extent;
    }
}

/* Cuts `names` into words. Returns the number of arguments. */
static size_t gather(const struct ffi_frame *frame, char *names, kiln_arg *args) {
    const struct ffi_array *scalars = frame->attributes.items[SCALARS];
    int64_t *numbers = scalars->items, operands = frame->operands.count,
            tensors = operands + frame->results.count;
    size_t count = 0;
    for (int64_t i = 0; i < tensors + (int64_t)scalars->count / 2 && names && count < MAX_ARGUMENTS;
         i++) {
        char *word = strsep(&names, " ");
        args[count].name = strsep(&word, ":");
        if (i < tensors)
            args[count].tensor = tensor_of(i < operands ? frame->operands.items[i]
                                                        : frame->results.items[i - operands]);
        else
            args[count].tensor = (kiln_tensor){.data = &numbers[2 * (i - tensors) + 1],
                                               .dtype = (kiln_dtype)numbers[2 * (i - tensors)],
                                               .rank = KILN_SCALAR};
        expand(&args[count].tensor, word);
        count += strcmp(args[count].name, "-") != 0;
    }
    return count;
}

static struct ffi_error *failure(const struct ffi_frame *frame, int code, const char *message) {
    struct ffi_new_error error = {{sizeof error, NULL}, message, code};
    return frame->api->create_error(&error);
}

static kiln_status run(const struct ffi_frame *frame, int gpu, kiln_stream stream, char *names,
                       const char *problem) {
    kiln_arg args[MAX_ARGUMENTS];
    pthread_rwlock_rdlock(&lock);
    kiln_context *context = context_for(gpu);
    current.frame = frame;
    kiln_status status = context
                             ? kiln_run(context, problem, args, gather(frame, names, args), stream)
                             : KILN_ERROR_UNAVAILABLE;
    current.frame = NULL;
    pthread_rwlock_unlock(&lock);
    return status;
}

static char *text_in(const struct ffi_frame *frame, int attribute) {
    const struct ffi_text *text = frame->attributes.items[attribute];
    return strndup(text->bytes, text->size);
}

static struct ffi_error *execute(const struct ffi_frame *frame, int gpu, kiln_stream stream) {
    if (frame->attributes.count != ATTRIBUTES || gpu >= MOST_GPUS)
        return failure(frame, FFI_INVALID_ARGUMENT, "this call was not made by this kiln.jax");
    char *names = text_in(frame, NAMES), *problem = text_in(frame, PROBLEM);
    bool copied = names && problem;
    kiln_status status = copied ? run(frame, gpu, stream, names, problem) : KILN_ERROR_MEMORY;
    free(problem);
    free(names);
    if (!status) return NULL;
    int code = status == KILN_ERROR_INPUT    ? FFI_INVALID_ARGUMENT
               : status == KILN_ERROR_MEMORY ? FFI_RESOURCE_EXHAUSTED
                                             : FFI_FAILED_PRECONDITION;
    return failure(frame, code, copied ? kiln_last_error() : "out of memory");
}

/* A handler is not offered to XLA's command buffers, since its workspace lasts only for one call.
 */
static bool answer_inquiry(const struct ffi_frame *frame) {
    struct ffi_inquiry *inquiry = (struct ffi_inquiry *)frame->head.extensions;
    if (!inquiry || inquiry->extension.type != FFI_METADATA) return false;
    inquiry->answer->version =
        (struct ffi_version){{sizeof(struct ffi_version), NULL}, FFI_MAJOR, FFI_MINOR};
    inquiry->answer->traits = 0;
    return true;
}

static struct ffi_error *on_cpu(struct ffi_frame *frame) {
    return answer_inquiry(frame) ? NULL : execute(frame, HOST, NULL);
}

static struct ffi_error *on_cuda(struct ffi_frame *frame) {
    if (answer_inquiry(frame)) return NULL;
    struct ffi_ordinal gpu = {{sizeof gpu, NULL}, frame->run, 0};
    struct ffi_stream stream = {{sizeof stream, NULL}, frame->run, NULL};
    struct ffi_error *error = frame->api->get_ordinal(&gpu);
    if (!error) error = frame->api->get_stream(&stream);
    return error ? error : execute(frame, gpu.ordinal, stream.stream);
}

PyObject *xla_handlers(PyObject *module, PyObject *given) {
    if (!contexts) contexts = Py_NewRef(given);
    return Py_BuildValue("NN", PyCapsule_New((void *)on_cpu, NULL, NULL),
                         PyCapsule_New((void *)on_cuda, NULL, NULL));
}
