#include "runtime/device/driver.h"
#include "tests/mock/mock.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct mock mock;

struct CUctx_st {
    int ordinal;
};
struct CUmod_st {
    double microseconds;
    atomic_long good_launches;
    bool hangs;
};
struct CUgraph_st {
    double microseconds;
    long launches;
};
struct CUstream_st {
    CUcontext context;
    bool capturing, invalidated;
    struct CUgraph_st captured;
};
struct CUevent_st {
    double at;
};

static struct CUctx_st contexts[] = {{0}, {1}, {2}, {3}};
static atomic_bool spoiled;
static _Atomic(CUstream) global_capture;
static _Thread_local CUcontext stack[8];
static _Thread_local int depth;
static _Thread_local CUstreamCaptureMode capture_mode;
static _Thread_local double now;
static _Thread_local bool spoils_copy;

/* Every call that can fail starts with this. One that releases something does so all the same. */
static CUresult attempt(void) {
    if (spoiled) return CUDA_ERROR_ILLEGAL_ADDRESS;
    return mock.failure ? (CUresult)mock.failure() : CUDA_SUCCESS;
}

#define GIVE(effect)                                                                               \
    CUresult result = attempt();                                                                   \
    if (result == CUDA_SUCCESS) (void)(effect);                                                    \
    return result

static void *hold(void *resource) {
    mock.live++;
    return resource;
}

static void *acquire(size_t bytes) {
    bytes = (bytes + 255) / 256 * 256;
    return hold(memset(aligned_alloc(256, bytes), 0, bytes));
}

static CUresult release(void *resource) {
    mock.live--;
    free(resource);
    return attempt();
}

static void *pointer(CUdeviceptr address) {
    void *memory = NULL;
    memcpy((void *)&memory, &address, sizeof address);
    return memory;
}

static bool is_created(CUstream stream) {
    return (uintptr_t)stream > (uintptr_t)CU_STREAM_PER_THREAD;
}
static bool is_capturing(CUstream stream) { return is_created(stream) && stream->capturing; }

/* A call that waits or allocates breaks its own stream's capture, and unless this thread has said
 * that it does not care, any that is under way in the global mode. */
static CUresult unsafe_call(CUstream stream) {
    if (!is_capturing(stream))
        stream = capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL ? global_capture : NULL;
    if (!stream) return attempt();
    stream->invalidated = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

/* ---- Devices and contexts -------------------------------------------------------------------- */

static const char *setting(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value ? value : otherwise;
}

static const char *models(void) { return setting("MOCK_GPUS", "Mock GPU"); }

static CUresult Init(unsigned flags) { GIVE(mock.inits++); }
enum { VERSION = 12080 };

static CUresult DriverGetVersion(int *version) { GIVE(*version = VERSION); }

static CUresult GetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access" : "a mock failure";
    return CUDA_SUCCESS;
}

static CUresult DeviceGetCount(int *count) {
    *count = 1;
    for (const char *c = models(); *c; c++) *count += *c == ',';
    return attempt();
}

static CUresult DeviceGetName(char *name, int size, CUdevice device) {
    const char *model = models();
    for (; device > 0; device--) model = strchr(model, ',') + 1;
    GIVE(snprintf(name, (size_t)size, "%.*s", (int)strcspn(model, ","), model));
}

static CUresult DeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    static const int values[CU_DEVICE_ATTRIBUTE_MAX] = {
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = 9,
        [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 100,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = 227 << 10,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = 228 << 10,
        [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = 4096,
        [CU_DEVICE_ATTRIBUTE_CLOCK_RATE] = 1000000,
        [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE] = 1000, /* which makes 1,000 bytes a microsecond */
        [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = 4000,
    };
    enum { MPS_ENABLED = 133 };
    int share = (int)strtol(setting("MOCK_MPS", "0"), NULL, 10);
    if ((int)attribute == MPS_ENABLED) {
        GIVE(*value = share > 0);
    }
    GIVE(*value = share && attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
                      ? share
                      : values[attribute]);
}

static CUresult DevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    if (*setting("MOCK_FULL", "") == '0' + device) return CUDA_ERROR_OUT_OF_MEMORY;
    FILE *log = fopen(setting("MOCK_LOG", "/dev/null"), "ae");
    if (log) fprintf(log, "%d\n", device), fclose(log);
    GIVE(*context = hold(&contexts[device]));
}

static CUresult DevicePrimaryCtxRelease(CUdevice device) { return release(NULL); }
static CUresult CtxGetCurrent(CUcontext *context) { GIVE(*context = stack[depth]); }
static CUresult CtxGetDevice(CUdevice *device) { GIVE(*device = stack[depth]->ordinal); }
static CUresult CtxPushCurrent(CUcontext context) { GIVE(stack[++depth] = hold(context)); }

static CUresult CtxPopCurrent(CUcontext *context) {
    *context = stack[depth--];
    return release(NULL);
}

static CUresult CtxSynchronize(void) {
    mock.drains++;
    return unsafe_call(NULL);
}

static CUresult CtxGetDevResource(CUcontext context, struct sm_resource *resource, int type) {
    resource->count = (unsigned)strtol(setting("MOCK_GREEN", "100"), NULL, 10);
    return CUDA_SUCCESS;
}

static CUresult CtxGetId(CUcontext context, unsigned long long *id) {
    GIVE(*id = 1 + (unsigned)context->ordinal);
}

/* ---- Kernels --------------------------------------------------------------------------------- */

static double directive(const char *source, const char *name, double otherwise) {
    const char *found = strstr(source, name);
    return found ? strtod(found + strlen(name), NULL) : otherwise;
}

static CUmodule read_module(const char *source) {
    CUmodule module = acquire(sizeof *module);
    unsigned long hash = (unsigned long)getpid();
    for (const char *c = source; *c; c++) hash = (hash ^ (unsigned char)*c) * 0x100000001b3;
    double jitter = strtod(setting("MOCK_JITTER", "0"), NULL);
    module->microseconds =
        directive(source, "mock_microseconds=", 1) * (1 + jitter * (double)(hash >> 54) / 1024);
    module->good_launches = (long)directive(source, "mock_fault_after=", 1e18);
    module->hangs = strstr(source, "mock_hang");
    return module;
}

static CUresult ModuleLoadData(CUmodule *module, const void *image) {
    GIVE(*module = read_module(image));
}
static CUresult ModuleUnload(CUmodule module) { return release(module); }

static CUresult ModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    GIVE(*function = (CUfunction)module);
}

static CUresult FuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    GIVE(*value = 0);
}

static CUresult FuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    return attempt();
}

static void perform(CUstream stream, struct CUgraph_st work) {
    if (is_capturing(stream)) {
        stream->captured.microseconds += work.microseconds;
        stream->captured.launches += work.launches;
    } else {
        now += work.microseconds;
        mock.launches += work.launches;
    }
}

static CUresult LaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                               void **extra) {
    CUmodule module = (CUmodule)function;
    CUresult result = attempt();
    if (result) return result;
    if (module->hangs) pause();
    if (module->good_launches-- <= 0) spoiled = true;
    spoils_copy = module->microseconds == mock.wrong;
    perform(config->hStream, (struct CUgraph_st){module->microseconds, 1});
    return CUDA_SUCCESS;
}

static CUresult TensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType dtype, cuuint32_t rank,
                                     void *base, const cuuint64_t *shape, const cuuint64_t *strides,
                                     const cuuint32_t *box, const cuuint32_t *steps,
                                     CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                     CUtensorMapL2promotion promotion,
                                     CUtensorMapFloatOOBfill fill) {
    return attempt();
}

/* ---- Memory ---------------------------------------------------------------------------------- */

static CUresult MemAlloc(CUdeviceptr *address, size_t bytes) {
    CUresult result = unsafe_call(NULL);
    if (!result) *address = (CUdeviceptr)acquire(bytes);
    return result;
}

static CUresult MemFree(CUdeviceptr address) { return release(pointer(address)); }

static CUresult MemHostAlloc(void **memory, size_t bytes, unsigned flags) {
    CUresult result = unsafe_call(NULL);
    if (!result) *memory = acquire(bytes);
    return result;
}

static CUresult MemFreeHost(void *memory) { return release(memory); }
static CUresult MemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *props) {
    GIVE(*pool = acquire(1));
}
static CUresult MemPoolDestroy(CUmemoryPool pool) { return release(pool); }

static CUresult MemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    return attempt();
}

static CUresult MemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool pool,
                                      CUstream stream) {
    GIVE(*address = (CUdeviceptr)acquire(bytes));
}

static CUresult MemFreeAsync(CUdeviceptr address, CUstream stream) { return MemFree(address); }

static CUresult MemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    CUresult result = attempt();
    if (result) return result;
    memmove(pointer(to), pointer(from), bytes);
    if (spoils_copy) *(char *)pointer(to) ^= 1;
    spoils_copy = false;
    return CUDA_SUCCESS;
}

static CUresult MemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
    GIVE(memset(pointer(to), byte, bytes));
}

/* ---- Streams, graphs and events -------------------------------------------------------------- */

static CUresult StreamCreate(CUstream *stream, unsigned flags) {
    GIVE((*stream = acquire(sizeof **stream), (*stream)->context = stack[depth]));
}

static CUresult StreamDestroy(CUstream stream) { return release(stream); }
static CUresult StreamGetCtx(CUstream stream, CUcontext *context) {
    GIVE(*context = stream->context);
}
static CUresult StreamSynchronize(CUstream stream) { return unsafe_call(stream); }

static CUresult StreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    GIVE(*status = is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                        : CU_STREAM_CAPTURE_STATUS_NONE);
}

static CUresult StreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    if (mode == CU_STREAM_CAPTURE_MODE_GLOBAL) global_capture = stream;
    GIVE(stream->capturing = true);
}

static CUresult StreamEndCapture(CUstream stream, CUgraph *graph) {
    stream->capturing = false;
    if (global_capture == stream) global_capture = NULL;
    if (stream->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    GIVE((*graph = acquire(sizeof **graph), **graph = stream->captured));
}

static CUresult ThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode earlier = capture_mode;
    capture_mode = *mode;
    *mode = earlier;
    return CUDA_SUCCESS;
}

static CUresult GraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                          unsigned long long flags) {
    GIVE(*executable = memcpy(acquire(sizeof *graph), graph, sizeof *graph));
}

static CUresult GraphLaunch(CUgraphExec executable, CUstream stream) {
    GIVE(perform(stream, *(CUgraph)executable));
}
static CUresult GraphDestroy(CUgraph graph) { return release(graph); }
static CUresult GraphExecDestroy(CUgraphExec executable) { return release(executable); }

static CUresult EventCreate(CUevent *event, unsigned flags) {
    GIVE(*event = acquire(sizeof **event));
}
static CUresult EventDestroy(CUevent event) { return release(event); }
static CUresult EventRecord(CUevent event, CUstream stream) { GIVE(event->at = now); }
static CUresult EventSynchronize(CUevent event) { return unsafe_call(NULL); }

static CUresult EventElapsedTime(float *milliseconds, CUevent start, CUevent stop) {
    static atomic_int turn;
    int stretch = mock.disturbed ? 1 + turn++ % 3 : 1;
    GIVE(*milliseconds = (float)(stretch * (stop->at - start->at) / 1e3));
}

CUresult cuDriverGetVersion(int *driverVersion) {
    *driverVersion = VERSION;
    return CUDA_SUCCESS;
}

/* cuda.h renames this to cuGetProcAddress_v2. */
CUresult cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *symbolStatus) {
    *pfn = NULL;
#define X(name, version)                                                                           \
    if (strcmp(symbol, "cu" #name) == 0 && cudaVersion == (version))                               \
        memcpy((void *)pfn, &(PFN_cu##name##_v##version){name}, sizeof *pfn);
    KILN_DRIVER_FUNCTIONS(X)
#undef X
    if (strcmp(symbol, "cuCtxGetDevResource") == 0)
        memcpy((void *)pfn, &(__typeof__(&CtxGetDevResource)){CtxGetDevResource}, sizeof *pfn);
    return *pfn ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
