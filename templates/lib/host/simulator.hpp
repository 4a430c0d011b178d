// Runs CUDA kernels on the host: a block at a time, with a fiber for each thread. The plain bodies
// in lib/device/ are built on this.
//
// It is as unkind as the hardware is allowed to be. Blocks, warps and lanes run in a seeded random
// order, and a warp keeps running until it must wait for another. Shared memory starts as NaNs. An
// asynchronous copy spoils its destination at once and lands only at its wait, or when its
// barrier's phase ends. A wgmma reads its operands only at its wait.
#include "fiber.hpp"

#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KILN_EXPORT __attribute__((visibility("default")))
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ _Pragma("GCC error \"use shared_memory() and the kernel's `shared` size\"")
#define threadIdx (sim::self->index)
#define blockIdx (sim::self->block->index)
#define blockDim (sim::self->block->launch->block)
#define gridDim (sim::self->block->launch->grid)

namespace sim {

struct Dim3 {
    unsigned x, y, z;
    uint64_t volume() const { return uint64_t(x) * y * z; }
    Dim3 point(uint64_t n) const {
        return {unsigned(n % x), unsigned(n / x % y), unsigned(n / x / y)};
    }
};

// These two mirror the structs of the same names in runtime/host.c.
struct Launch {
    Dim3 grid, block, cluster;
    unsigned shared_bytes, cores;
    uint64_t seed;
    void **arguments;
    char fault[256];
};

struct alignas(64) TensorMap {
    char *base;
    uint64_t shape[5], byte_strides[5]; // innermost first
    uint32_t box[5], rank, element_size, swizzle;
};

constexpr int warp_size = 32, poison = 0xff, max_copies = 1024, max_products = 16;

struct Copy {
    void *to;
    const void *from; // null for zeros
    int bytes, group;
    const void *barrier; // whose phase lands it, if any
    void *owned;         // `from`, if that is the copy's own
};

// A wgmma that has started.
struct Product {
    void (*finish)(const Product &);
    float *sums;
    uint64_t a, b;       // descriptors
    uint32_t rows[2][8]; // this thread's rows of A, if that is in registers
};

struct Thread {
    struct Block *block;
    Dim3 index;
    int number;
    enum { ready, at_warp, at_block, at_barrier, done } state;
    const char *waiting_in;
    void *operands; // of its collective, or the barrier that it waits at
    Copy *copies;   // a ring of those in flight
    int copies_started, copies_landed, groups;
    Product products[max_products];
    int products_started;
    Fiber fiber;
};

struct Warp {
    int queue[warp_size], queued; // its ready threads
    int arrived;                  // at the current collective
    const char *collective;
};

struct Block {
    Launch *launch;
    void (*kernel)(void **);
    Dim3 index;
    char *shared;
    Thread *threads; // null in a loop, which has no fibers
    Warp *warps;
    int count, live, arrived;
    int arrived_at[16]; // each of the numbered barriers
    uint64_t random;
    Fiber scheduler;

    unsigned draw(uint64_t below) {
        random = random * 6364136223846793005u + 1442695040888963407u;
        return unsigned((random >> 32) * below >> 32);
    }

    void wake(Thread &thread) {
        Warp &warp = warps[thread.number / warp_size];
        thread.state = Thread::ready;
        warp.queue[warp.queued++] = thread.number;
    }
};

static thread_local Thread *self;

inline void suspend(bool last = false) { self->fiber.switch_to(self->block->scheduler, last); }

// Ends the launch. In a loop, which cannot be abandoned, it returns.
__attribute__((format(printf, 1, 2))) inline void fault(const char *format, ...) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    auto &text = self->block->launch->fault;
    pthread_mutex_lock(&lock);
    if (!text[0]) {
        int used = snprintf(text, sizeof text, "block (%u,%u,%u), thread %d: ", blockIdx.x,
                            blockIdx.y, blockIdx.z, self->number);
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(text + used, sizeof text - used, format, arguments);
        va_end(arguments);
    }
    pthread_mutex_unlock(&lock);
    if (self->block->threads) suspend(true);
}

// ---- Memory ------------------------------------------------------------------------------------

// Shared memory sits amid unused addresses, so that a near miss is recognised as one.
constexpr ptrdiff_t shared_reach = 1 << 20;

inline char *shared_memory() { return self->block->shared; }

inline bool check_access(const char *what, const void *at, size_t bytes) {
    const ptrdiff_t offset = ptrdiff_t(uintptr_t(at) - uintptr_t(shared_memory()));
    const ptrdiff_t size = self->block->launch->shared_bytes;
    const bool near = shared_memory() && offset > -shared_reach && offset < shared_reach;
    if (uintptr_t(at) % bytes)
        fault("misaligned %s of %zu bytes", what, bytes);
    else if (near && (offset < 0 || offset + ptrdiff_t(bytes) > size))
        fault("%s at byte %td, outside the %td bytes of shared memory", what, offset, size);
    else
        return true;
    return false;
}

inline void check_shared(const char *what, const void *at, size_t bytes) {
    check_access(what, at, bytes);
    if (uintptr_t(at) - uintptr_t(shared_memory()) >= uintptr_t(shared_reach))
        fault("%s needs an address in shared memory", what);
}

inline Copy &start_copy(void *to, const void *from, int bytes) {
    if (self->copies_started - self->copies_landed == max_copies)
        fault("more than %d asynchronous copies in flight", max_copies);
    memset(to, poison, bytes);
    return self->copies[self->copies_started++ % max_copies] = {to, from, bytes, self->groups};
}

// Gives this thread's last copy a source of its own, which starts as zeros.
inline char *own_last_copy() {
    Copy &copy = self->copies[(self->copies_started - 1) % max_copies];
    copy.from = copy.owned = calloc(1, copy.bytes);
    if (!copy.owned) fault("no memory for a copy");
    return (char *)copy.owned;
}

inline void commit_copies() { self->groups++; }

template <class Due> void land_copies(Thread &thread, Due due) {
    for (int i = thread.copies_landed; i < thread.copies_started; i++) {
        Copy &copy = thread.copies[i % max_copies];
        if (copy.bytes && due(copy)) {
            copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
            copy.bytes = 0;
            free(copy.owned);
        }
        if (!copy.bytes && i == thread.copies_landed) thread.copies_landed++;
    }
}

inline void wait_for_copies(int pending_groups) {
    land_copies(*self,
                [=](const Copy &copy) { return copy.group < self->groups - pending_groups; });
}

// Lets others run first, so that both outcomes of a race come up and a spin makes progress.
template <class T, class Update> T atomic(T *at, Update update) {
    if (self->block->threads) {
        self->block->wake(*self);
        suspend();
    }
    T old{}, fresh;
    if (!check_access("atomic", at, sizeof(T))) return old;
    __atomic_load(at, &old, __ATOMIC_RELAXED);
    do fresh = update(old);
    while (!__atomic_compare_exchange(at, &old, &fresh, true, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED));
    return old;
}

// ---- Waiting -----------------------------------------------------------------------------------

inline void wait_in(const char *what, decltype(Thread::state) state) {
    if (!self->block->threads) return fault("%s has no meaning in a loop", what);
    self->waiting_in = what;
    self->state = state;
}

// As on the hardware, threads that have exited count as having arrived.
inline void open_barrier_if_full(Block &block) {
    if (block.arrived < block.live) return;
    block.arrived = 0;
    for (int i = 0; i < block.count; i++)
        if (block.threads[i].state == Thread::at_block) block.wake(block.threads[i]);
}

inline void sync_block() {
    wait_in("sync_block", Thread::at_block);
    if (!self->block->threads) return;
    self->block->arrived++;
    open_barrier_if_full(*self->block);
    suspend();
}

inline void wait_at(const char *what, void *barrier) {
    wait_in(what, Thread::at_barrier);
    self->operands = barrier;
    if (self->block->threads) suspend();
}

inline void release(const void *barrier) {
    Block &block = *self->block;
    for (Thread *thread = block.threads; thread < block.threads + block.count; thread++)
        if (thread->state == Thread::at_barrier && thread->operands == barrier) block.wake(*thread);
}

inline void sync_threads(int number, int count) {
    int &arrived = self->block->arrived_at[number];
    if (++arrived < count) return wait_at("sync_threads", &arrived);
    arrived = 0;
    release(&arrived);
}

// Waits for all 32 lanes. The last to arrive calls `combine` on everyone's `operands`.
template <class T, class Combine> T collective(const char *name, T operands, Combine combine) {
    wait_in(name, Thread::at_warp);
    Block &block = *self->block;
    if (!block.threads) return operands;
    Warp &warp = block.warps[self->number / warp_size];
    if (warp.arrived && warp.collective != name && strcmp(warp.collective, name) != 0)
        fault("its warp is split between %s and %s", warp.collective, name);
    warp.collective = name;
    self->operands = &operands;
    if (++warp.arrived == warp_size) {
        Thread *threads = &block.threads[self->number / warp_size * warp_size];
        T *lanes[warp_size];
        for (int l = 0; l < warp_size; l++) lanes[l] = (T *)threads[l].operands;
        combine(lanes);
        warp.arrived = 0;
        for (int l = 0; l < warp_size; l++) block.wake(threads[l]);
    }
    suspend();
    return operands;
}

// ---- Kernels -----------------------------------------------------------------------------------

inline void thread_main() {
    Block &block = *self->block;
    Fiber::begin(block.scheduler);
    block.kernel(block.launch->arguments);
    self->state = Thread::done;
    block.live--;
    open_barrier_if_full(block);
    suspend(true);
}

inline void report_deadlock(Block &block) {
    const Thread *stuck = nullptr;
    for (int i = block.count - 1; i >= 0; i--) {
        const Thread &thread = block.threads[i];
        if (thread.state == Thread::at_warp || (thread.state != Thread::done && !stuck))
            stuck = &thread;
    }
    snprintf(block.launch->fault, sizeof block.launch->fault,
             "block (%u,%u,%u), thread %d: deadlock in %s", block.index.x, block.index.y,
             block.index.z, stuck->number, stuck->waiting_in);
}

inline void run_block(Block &block) {
    const int warps = (block.count + warp_size - 1) / warp_size;
    memset(block.shared, poison, block.launch->shared_bytes);
    block.live = block.count;
    for (int i = 0; i < block.count; i++) {
        Thread &thread = block.threads[i];
        thread.copies_started = thread.copies_landed = thread.groups = thread.products_started = 0;
        thread.fiber.prepare(thread_main);
        block.wake(thread);
    }
    for (int turn = block.draw(warps); block.live && !block.launch->fault[0];) {
        if (!block.warps[turn].queued) turn = block.draw(warps);
        for (int idle = 0; !block.warps[turn].queued; turn = (turn + 1) % warps)
            if (++idle == warps) return report_deadlock(block);
        Warp &warp = block.warps[turn];
        int &drawn = warp.queue[block.draw(warp.queued)];
        self = &block.threads[drawn];
        drawn = warp.queue[--warp.queued];
        const int others = warp.queued;
        block.scheduler.switch_to(self->fiber);
        if (self->state == Thread::ready && warp.queued == others + 1) turn = block.draw(warps);
    }
}

inline void fence_shared([[maybe_unused]] char *arena, [[maybe_unused]] const Block &block,
                         [[maybe_unused]] bool on) {
#ifdef KILN_ASAN
    (on ? __asan_poison_memory_region : __asan_unpoison_memory_region)(arena, 2 * shared_reach);
    __asan_unpoison_memory_region(block.shared, block.launch->shared_bytes);
#endif
}

inline void run_kernel(Launch *launch, void (*kernel)(void **)) {
    Block block{};
    block.launch = launch;
    block.kernel = kernel;
    block.random = launch->seed;
    block.count = int(launch->block.volume());
    block.threads = (Thread *)calloc(block.count, sizeof(Thread));
    block.warps = (Warp *)calloc(block.count / warp_size + 1, sizeof(Warp));
    Copy *copies = (Copy *)malloc(sizeof(Copy) * max_copies * block.count);
    char *arena = (char *)aligned_alloc(1024, 2 * shared_reach);
    bool ready = block.threads && block.warps && copies && arena;
    for (int i = 0; ready && i < block.count; i++) {
        Thread &thread = block.threads[i];
        thread.block = &block;
        thread.index = launch->block.point(i);
        thread.number = i;
        thread.copies = copies + ptrdiff_t(i) * max_copies;
        ready = thread.fiber.allocate();
    }
    if (ready) {
        block.shared = arena + shared_reach;
        fence_shared(arena, block, true);
        const uint64_t blocks = launch->grid.volume(), start = block.draw(blocks & 0xffffffff);
        const bool backwards = block.draw(2);
        for (uint64_t i = 0; i < blocks && !launch->fault[0]; i++) {
            block.index = launch->grid.point((start + (backwards ? blocks - i : i)) % blocks);
            run_block(block);
        }
        fence_shared(arena, block, false);
    } else {
        snprintf(launch->fault, sizeof launch->fault, "no memory for %d fibers", block.count);
    }
    for (int i = 0; block.threads && i < block.count; i++) block.threads[i].fiber.release();
    free(arena);
    free(copies);
    free(block.warps);
    free(block.threads);
}

// ---- Loops -------------------------------------------------------------------------------------

// A loop strides over its grid, so any grid will do. It gets a block of one thread for each core.
inline void run_loop(Launch *launch, void (*kernel)(void **)) {
    constexpr unsigned max_cores = 64;
    struct Worker {
        Block block;
        Thread thread;
        pthread_t id;
        bool started;
    } workers[max_cores] = {};
    auto work = [](void *worker) -> void * {
        self = &((Worker *)worker)->thread;
        self->block->kernel(self->block->launch->arguments);
        return nullptr;
    };
    const unsigned cores = launch->cores < max_cores ? launch->cores : max_cores;
    const unsigned count = launch->grid.x < cores ? launch->grid.x : cores;
    launch->grid = {count, 1, 1};
    launch->block = {1, 1, 1};
    for (unsigned i = 0; i < count; i++) {
        Worker &worker = workers[i];
        worker.block.launch = launch;
        worker.block.kernel = kernel;
        worker.block.index = {i, 0, 0};
        worker.thread.block = &worker.block;
        worker.started = i > 0 && pthread_create(&worker.id, nullptr, work, &worker) == 0;
    }
    for (unsigned i = 0; i < count; i++) {
        if (workers[i].started)
            pthread_join(workers[i].id, nullptr);
        else
            work(&workers[i]);
    }
}

} // namespace sim
