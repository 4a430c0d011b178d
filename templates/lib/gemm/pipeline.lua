-- The mbarrier pipeline between producer and consumer warps.
local cuda = require "lib.template"

local PIPELINE = cuda [[
    // How a stage's `full` barrier learns that the data has landed. With TMA, one thread announces the bytes.
    struct TmaArrival {
        static constexpr u32 count = 1;
        static __device__ __forceinline__ void acquire(Barrier& full, u32 bytes) { arrive_expect_tx(full, bytes); }
        static __device__ __forceinline__ void commit(Barrier&) {}
        static __device__ __forceinline__ void drain() {}
    };

    // With cp.async, each of the `threads` arrives when its own copies have landed. One may add a Barrier::copy_bulk.
    template <u32 threads> struct CopyArrival {
        static constexpr u32 count = threads;
        static __device__ __forceinline__ void acquire(Barrier&, u32) {}
        static __device__ __forceinline__ void commit(Barrier& full) { full.arrive_after_copies(); }
        static __device__ __forceinline__ void drain() { copy_commit(), copy_wait<0>(); }
    };

    // A ring of stages in shared memory, which producers fill and consumers drain in the same order. A stage is free
    // once `releasing_warps` in each block of the cluster have released it. Every thread makes the Pipeline and
    // synchronises with the cluster, and then keeps to one side.
    template <u32 stages, u32 stage_bytes, class Arrival, u32 cluster = 1> struct Pipeline {
        Barrier *full, *empty;
        u32 stage = 0, phase = 0, oldest = 0;

        // It takes 2 * stages barriers. A warp initialises only one at a time, so the warps divide them.
        __device__ __forceinline__ Pipeline(Barrier* barriers, u32 releasing_warps)
            : full(barriers), empty(barriers + stages) {
            const u32 n = threadIdx.x % 32 * (blockDim.x / 32) + threadIdx.x / 32;
            if (n < 2 * stages) barriers[n].init(n < stages ? Arrival::count : cluster * releasing_warps);
        }

        // Acquires the next stage, has load(offset, full) start this thread's copies into it, and commits them.
        template <class Load> __device__ __forceinline__ void produce(Load load) {
            empty[stage].wait(phase ^ 1);  // which passes at once, the first time around the ring
            Arrival::acquire(full[stage], stage_bytes);
            load(stage * stage_bytes, full[stage]);
            Arrival::commit(full[stage]);
            advance();
        }

        // A producer calls this last. A block must outlive its copies, and its peer's arrivals on its barriers.
        __device__ __forceinline__ void producer_tail() {
            Arrival::drain();
            for (u32 i = 0; i < stages && cluster > 1; i++, advance()) empty[stage].wait(phase ^ 1);
        }

        // Waits for the next stage, and gives its offset. A consumer may hold several.
        __device__ __forceinline__ u32 consumer_wait() {
            const u32 offset = stage * stage_bytes;
            full[stage].wait(phase);
            advance();
            return offset;
        }

        // A whole warp frees its oldest stage. TMA can overtake a read that has gone into no wgmma: see fence_async.
        __device__ __forceinline__ void consumer_release() {
            const u32 lane = threadIdx.x % 32;
            sync_warp();
            if constexpr (cluster == 1) {
                if (lane == 0) empty[oldest].arrive();
            } else if (lane < cluster) {
                arrive_in(empty[oldest], lane);
            }
            if (++oldest == stages) oldest = 0;
        }

        // Goes to the n-th stage since the start, or passes over some. An mbarrier wait checks only the phase's
        // parity, so a thread must not get two phases ahead of the barrier.
        __device__ __forceinline__ void seek(u32 n) { oldest = stage = n % stages, phase = n / stages % 2; }
        __device__ __forceinline__ void skip(u32 count) { seek(phase * stages + stage + count); }

        __device__ __forceinline__ void advance() {
            if (++stage == stages) stage = 0, phase ^= 1;
        }
    };
]]

return PIPELINE
