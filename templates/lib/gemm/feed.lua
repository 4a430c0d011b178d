-- The main loop of a matrix product whose operands all come by the copy engine, for sm_90. The blocks of a cluster
-- read what they have in common from L2 once, which is what bounds a block on its own.
local cuda = require "lib.template"

local FEED = cuda [[
    // Blocks of a cluster that need the same operand: `count` of them, whose ranks are `step` apart. They take
    // turns to copy it to all.
    template <u32 count, u32 step> struct Sharers {
        u32 index = count > 1 ? cluster_rank() / step % count : 0;
        u16 blocks = count > 1 ? ((1u << count * step) - 1) / ((1u << step) - 1) << (cluster_rank() - index * step) : 0;

        __device__ __forceinline__ void box(u32 turn, Barrier& full, void* to, const TensorMap& map, u32 z, u32 y,
                                            u32 x) const {
            if (turn % count == index) copy_box<(count > 1)>(full, to, map, z, y, x, blocks);
        }
        __device__ __forceinline__ void bytes(Barrier& full, char* to, const char* from, u32 size) const {
            copy_bytes<(count > 1)>(full, to + index * (size / count), from + index * (size / count), size / count, blocks);
        }
    };
    using Alone = Sharers<1, 1>;

    // Stages in shared memory, which one thread has filled and `consumers` threads drain. A stage is free once
    // all `blocks` of the cluster have drained it. Every thread makes the Feed, and then calls `open`.
    template <u32 stages, u32 stage_bytes, u32 consumers, u32 blocks> struct Feed {
        static constexpr u32 barrier_bytes = 2 * stages * sizeof(Barrier);
        Barrier *full, *empty;
        u32 stage = 0, lap = 0;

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

        // `use(offset)` must be done with the stage when it returns.
        template <class Use> __device__ __forceinline__ void consume(Use use) {
            full[stage].wait(lap);
            use(stage * stage_bytes);
            empty[stage].arrive();
            if constexpr (blocks > 1) {
                const u32 lane = threadIdx.x % 32;
                sync_warp();
                if (lane < blocks && lane != cluster_rank()) arrive_in(empty[stage], lane);
            }
            advance();
        }

        __device__ __forceinline__ void advance() {
            if (++stage == stages) stage = 0, lap ^= 1;
        }
    };
]]

return FEED
