-- The main loop of a matrix product whose operands all come by the copy engine, for sm_90. A pair of blocks can
-- read what they have in common from L2 once. Fours were slower on an H100: they leave multiprocessors out.
--
-- Ring would not do here. Its arrival is asynchronous, and with no cp.async to wait for, it can overtake the count of
-- the bytes and open a stage early.
local cuda = require "lib.template"

local FEED = cuda [[
    // Copies an operand that all `count` blocks of the cluster need, or with a count of 1 this block's own.
    template <u32 count> struct Sharers {
        static constexpr bool multicast = count > 1;
        static constexpr u16 all = (1 << count) - 1;
        u32 rank = multicast ? cluster_rank() : 0;

        // They take boxes in turn, and each a share of plain bytes.
        __device__ __forceinline__ void box(u32 turn, Barrier& full, void* to, const TensorMap& map, u32 z, u32 y,
                                            u32 x) const {
            if (turn % count == rank) copy_box<multicast>(full, to, map, z, y, x, all);
        }
        __device__ __forceinline__ void bytes(Barrier& full, char* to, const char* from, u32 size) const {
            const u32 share = size / count;
            copy_bytes<multicast>(full, to + rank * share, from + rank * share, share, all);
        }
    };

    // Stages in shared memory, which one thread has filled and `consumers` threads drain. A stage is free once
    // all `blocks` of the cluster have drained it. Every thread makes the Feed, and then calls `open`.
    template <u32 stages, u32 stage_bytes, u32 consumers, u32 blocks> struct Feed {
        static_assert(blocks <= 2);
        static constexpr u32 barrier_bytes = 2 * stages * sizeof(Barrier);
        Barrier *full, *empty;
        u32 stage = 0, lap = 0, oldest = 0;

        __device__ __forceinline__ Feed(void* barriers) : full((Barrier*)barriers), empty(full + stages) {
            if (threadIdx.x >= stages) return;
            full[threadIdx.x].init(1);
            empty[threadIdx.x].init(consumers + (blocks - 1) * consumers / 32);
        }

        static __device__ __forceinline__ void open() { blocks > 1 ? sync_cluster() : sync_block(); }

        // `fill(offset, barrier)` starts this block's part of the copies that together fill the stage at that offset.
        template <class Fill> __device__ __forceinline__ void produce(Fill fill) {
            empty[stage].wait(lap ^ 1);
            expect_bytes(full[stage], stage_bytes);
            fill(stage * stage_bytes, full[stage]);
            advance();
        }

        // The producer calls this last. It keeps the block alive until its peers have no more to tell it.
        __device__ __forceinline__ void finish() {
            for (u32 i = 0; i < stages && blocks > 1; i++, advance()) empty[stage].wait(lap ^ 1);
        }

        // A consumer waits for the next stage and gets its offset. It may hold several, and frees the oldest.
        __device__ __forceinline__ u32 acquire() {
            const u32 offset = stage * stage_bytes;
            full[stage].wait(lap);
            advance();
            return offset;
        }
        // All that it has read from there must have gone into a wgmma by then, or a fence_async must come first.
        __device__ __forceinline__ void release() {
            empty[oldest].arrive();
            if constexpr (blocks > 1) {
                sync_warp();
                if (threadIdx.x % 32 == 0) arrive_in(empty[oldest], cluster_rank() ^ 1);
            }
            if (++oldest == stages) oldest = 0;
        }

        // Passes over stages that other consumers drain. This one must hold none.
        __device__ __forceinline__ void skip(u32 count) {
            lap ^= (stage + count) / stages % 2;
            oldest = stage = (stage + count) % stages;
        }

        __device__ __forceinline__ void advance() {
            if (++stage == stages) stage = 0, lap ^= 1;
        }
    };
]]

return FEED
