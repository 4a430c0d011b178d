-- The main loop of a matrix product with producer and consumer warps, for sm_90.
local cuda = require "lib.template"

local RING = cuda [[
    // Stages in shared memory, which producers fill and consumers drain in the same order, each side as
    // far ahead as the other allows. Every thread of the block makes the Ring, and then keeps to one side.
    template <u32 stages, u32 stage_bytes> struct Ring {
        static constexpr u32 barrier_bytes = 2 * stages * sizeof(Barrier);
        Barrier *full, *empty;
        u32 stage = 0, lap = 0;

        __device__ __forceinline__ Ring(void* barriers, u32 producers, u32 consumers)
            : full((Barrier*)barriers), empty(full + stages) {
            if (threadIdx.x < stages) full[threadIdx.x].init(producers), empty[threadIdx.x].init(consumers);
            sync_block();
        }

        // `fill(offset, barrier)` starts this thread's copies into the stage at that offset: copy_async, or
        // bulk copies on the barrier. By then all that any producer copied a lap ago has landed.
        template <class Fill> __device__ __forceinline__ void produce(Fill fill) {
            empty[stage].wait(lap ^ 1);
            fill(stage * stage_bytes, full[stage]);
            full[stage].arrive_after_copies();
            advance();
        }

        // A producer calls this before it exits.
        __device__ __forceinline__ void finish() {
            copy_commit();
            copy_wait<0>();
        }

        // `use(offset)` must be done with the stage when it returns. Of bulk copies, see fence_async.
        template <class Use> __device__ __forceinline__ void consume(Use use) {
            full[stage].wait(lap);
            use(stage * stage_bytes);
            empty[stage].arrive();
            advance();
        }

        // In place of consuming the last stages, at most a lap of them: waits for one, keeps it, and gives its offset.
        __device__ __forceinline__ u32 keep(u32 passed_over) const {
            const u32 kept = (stage + passed_over) % stages;
            full[kept].wait(lap ^ (kept < stage));
            return kept * stage_bytes;
        }

        __device__ __forceinline__ void advance() {
            if (++stage == stages) stage = 0, lap ^= 1;
        }
    };
]]

return RING
