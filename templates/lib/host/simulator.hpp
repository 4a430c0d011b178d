// Runs CUDA kernels on the host: a cluster at a time, with a fiber for each thread. The plain
// bodies in lib/device/ are built on this.
//
// It is as unkind as the hardware is allowed to be. Blocks, warps and lanes run in a seeded random
// order, and a warp keeps running until it must wait for another. Shared memory starts as NaNs. An
// asynchronous copy spoils its destination at once and lands only at its wait, or when its
// barrier's phase ends. A wgmma reads its operands only at its wait, and so does a TMA store. A TMA
// load may overtake an earlier load_matrices, unless fence_async comes between.
#include "fiber.hpp"

// Keeps out libstdc++'s special functions, which NVRTC lacks and which are slow to parse.
#define _GLIBCXX_BITS_SPECFUN_H 1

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
#define __constant__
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

// These two mirror the structs of the same names in runtime/device/host.c.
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
    uint32_t box[5], rank, element_size, swizzle, tf32;
};

constexpr int warp_size = 32, poison = 0xff, max_cluster = 8;
constexpr int max_copies = 1024, max_products = 64, max_stores = 16; // in flight, for a thread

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
    float *acc;
    uint64_t a, b;       // descriptors
    uint32_t rows[2][8]; // this thread's rows of A, if that is in registers
    int group;
};

// A TMA store that has started.
struct Store {
    const TensorMap *map;
    const char *from;
    uint32_t z, y, x;
    int group;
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
    Store stores[max_stores];
    int products_started, product_groups, stores_started, store_groups;
    uint64_t settled_at; // when it last waited for its reads of shared memory
    Fiber fiber;
};

// The last load_matrices from 16 bytes of shared memory.
struct Read {
    const Thread *by;
    uint64_t at;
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
    Block *cluster; // its first block, which the others follow
    char *shared;
    Read *reads;
    uint64_t clock;
    Thread *threads; // null in a loop, which has no fibers
    Warp *warps;
    int count, live, arrived;
    int arrived_at[16]; // each of the numbered barriers, and at 0 that of the cluster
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

// A copy that carries its own source, which is returned as zeros.
inline char *start_own_copy(void *to, int bytes, const void *barrier) {
    void *const source = calloc(1, bytes);
    if (!source) fault("no memory for a copy");
    Copy &copy = start_copy(to, source, bytes);
    copy.group = INT32_MAX, copy.barrier = barrier, copy.owned = source;
    return (char *)source;
}

inline void note_read(const void *at) {
    Block &block = *self->block;
    if (block.reads) block.reads[((const char *)at - block.shared) / 16] = {self, ++block.clock};
}

inline void settle_reads() { self->settled_at = self->block->clock; }

// An arrival at a Barrier overtakes the reads before it, and so does the bulk copy that it lets go.
// Either the reader or the thread that copies must have waited for them since.
inline void check_no_reads(const Block &block, const void *at, size_t bytes) {
    const size_t first = size_t((const char *)at - block.shared);
    for (size_t byte = first; block.reads && byte < first + bytes; byte += 16) {
        const Read &read = block.reads[byte / 16];
        if (!read.by || read.at <= read.by->settled_at) continue;
        if (&block != self->block || read.at > self->settled_at)
            return fault("a bulk copy to byte %zu may overtake the load_matrices of thread %d: "
                         "a fence_async is missing",
                         byte, read.by->number);
    }
}

inline int cluster_size() { return int(self->block->launch->cluster.volume()); }

// The same place in the shared memory of another block of the cluster.
template <class T> T *in_peer(T *own, unsigned rank) {
    if (rank >= unsigned(cluster_size())) fault("there is no block %u in the cluster", rank);
    const Block &peer = self->block->cluster[rank];
    if (!peer.live) fault("block %u of the cluster is used after it has exited", rank);
    return (T *)(peer.shared + ((char *)own - shared_memory()));
}

template <class Visit> void each_thread_of_cluster(Visit visit) {
    for (int rank = 0; rank < cluster_size(); rank++)
        for (int i = 0; i < self->block->count; i++) visit(self->block->cluster[rank].threads[i]);
}

// Finishes those of `count` operations whose groups are older than the last `pending`.
template <class Operation, class Finish>
void finish_groups(Operation *operations, int &count, int groups, int pending, Finish finish) {
    int left = 0;
    for (int i = 0; i < count; i++) {
        if (operations[i].group < groups - pending)
            finish(operations[i]);
        else
            operations[left++] = operations[i];
    }
    count = left;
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
    each_thread_of_cluster([=](Thread &thread) {
        if (thread.state == Thread::at_barrier && thread.operands == barrier)
            thread.block->wake(thread);
    });
}

inline void end_phase(const void *barrier) {
    each_thread_of_cluster([=](Thread &thread) {
        land_copies(thread, [=](const Copy &copy) { return copy.barrier == barrier; });
    });
    release(barrier);
}

inline void sync_cluster() {
    int &arrived = self->block->cluster->arrived_at[0];
    if (++arrived < cluster_size() * self->block->count) return wait_at("sync_cluster", &arrived);
    arrived = 0;
    release(&arrived);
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
    if (self->stores_started) fault("it exits before a tma_store has read shared memory");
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

inline void start_block(Block &block) {
    memset(block.shared, poison, block.launch->shared_bytes);
    memset(block.reads, 0, block.launch->shared_bytes / 16 * sizeof(Read));
    block.live = block.count;
    for (int i = 0; i < block.count; i++) {
        Thread &thread = block.threads[i];
        thread.copies_started = thread.copies_landed = thread.groups = 0;
        thread.products_started = thread.stores_started = 0;
        thread.fiber.prepare(thread_main);
        block.wake(thread);
    }
}

inline void run_cluster(Block *blocks, int size) {
    const int per_block = (blocks->count + warp_size - 1) / warp_size, warps = size * per_block;
    auto warp_at = [=](int n) -> Warp & { return blocks[n / per_block].warps[n % per_block]; };
    auto first_live = [=]() -> Block * {
        for (int rank = 0; rank < size; rank++)
            if (blocks[rank].live) return &blocks[rank];
        return nullptr;
    };
    for (int rank = 0; rank < size; rank++) start_block(blocks[rank]);
    for (int turn = blocks->draw(warps); first_live() && !blocks->launch->fault[0];) {
        if (!warp_at(turn).queued) turn = blocks->draw(warps);
        for (int idle = 0; !warp_at(turn).queued; turn = (turn + 1) % warps)
            if (++idle == warps) return report_deadlock(*first_live());
        Block &block = blocks[turn / per_block];
        Warp &warp = warp_at(turn);
        int &drawn = warp.queue[blocks->draw(warp.queued)];
        self = &block.threads[drawn];
        drawn = warp.queue[--warp.queued];
        const int others = warp.queued;
        block.scheduler.switch_to(self->fiber);
        if (self->state == Thread::ready && warp.queued == others + 1) turn = blocks->draw(warps);
    }
}

inline void guard_shared([[maybe_unused]] const Block &block, [[maybe_unused]] bool on) {
#ifdef KILN_ASAN
    char *const arena = block.shared - shared_reach;
    (on ? __asan_poison_memory_region : __asan_unpoison_memory_region)(arena, 2 * shared_reach);
    __asan_unpoison_memory_region(block.shared, block.launch->shared_bytes);
#endif
}

inline bool allocate(Block &block) {
    block.count = int(block.launch->block.volume());
    block.threads = (Thread *)calloc(block.count, sizeof(Thread));
    block.warps = (Warp *)calloc(block.count / warp_size + 1, sizeof(Warp));
    block.reads = (Read *)calloc(block.launch->shared_bytes / 16 + 1, sizeof(Read));
    char *const arena = (char *)aligned_alloc(1024, 2 * shared_reach);
    if (arena) block.shared = arena + shared_reach, guard_shared(block, true);
    if (!block.threads || !block.warps || !block.reads || !arena) return false;
    Copy *const copies = block.threads->copies =
        (Copy *)malloc(sizeof(Copy) * max_copies * block.count);
    for (int i = 0; copies && i < block.count; i++) {
        Thread &thread = block.threads[i];
        thread.block = &block;
        thread.index = block.launch->block.point(i);
        thread.number = i;
        thread.copies = copies + ptrdiff_t(i) * max_copies;
        if (!thread.fiber.allocate()) return false;
    }
    return copies;
}

inline void deallocate(Block &block) {
    for (int i = 0; block.threads && i < block.count; i++) {
        Thread &thread = block.threads[i];
        for (int n = thread.copies_landed; n < thread.copies_started; n++) // left by a fault
            if (thread.copies[n % max_copies].bytes) free(thread.copies[n % max_copies].owned);
        thread.fiber.release();
    }
    if (block.shared) guard_shared(block, false), free(block.shared - shared_reach);
    if (block.threads) free(block.threads->copies);
    free(block.reads);
    free(block.warps);
    free(block.threads);
}

inline void run_kernel(Launch *launch, void (*kernel)(void **)) {
    const Dim3 shape = launch->cluster;
    const Dim3 grid = {launch->grid.x / shape.x, launch->grid.y / shape.y,
                       launch->grid.z / shape.z};
    const int size = int(shape.volume());
    if (size > max_cluster) {
        snprintf(launch->fault, sizeof launch->fault, "a cluster has at most %d blocks",
                 max_cluster);
        return;
    }
    Block blocks[max_cluster] = {};
    for (int rank = 0; rank < size && !launch->fault[0]; rank++) {
        Block &block = blocks[rank];
        block.launch = launch, block.kernel = kernel, block.cluster = blocks,
        block.random = launch->seed;
        if (!allocate(block))
            snprintf(launch->fault, sizeof launch->fault, "no memory for %d fibers", block.count);
    }
    const uint64_t clusters = grid.volume(), start = blocks->draw(clusters & 0xffffffff);
    const bool backwards = blocks->draw(2);
    for (uint64_t i = 0; i < clusters && !launch->fault[0]; i++) {
        const Dim3 at = grid.point((start + (backwards ? clusters - i : i)) % clusters);
        for (int rank = 0; rank < size; rank++) {
            const Dim3 own = shape.point(rank);
            blocks[rank].index = {at.x * shape.x + own.x, at.y * shape.y + own.y,
                                  at.z * shape.z + own.z};
        }
        run_cluster(blocks, size);
    }
    for (int rank = 0; rank < size; rank++) deallocate(blocks[rank]);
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
