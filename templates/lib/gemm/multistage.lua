-- The multistage main loop on cp.async and mma.sync, in which every warp both loads and multiplies.
local cuda = require "lib.template"

local MULTISTAGE = cuda [[
    struct Unchanged {
        __device__ __forceinline__ void operator()(u32, u32) const {}
    };

    // Adds `tiles` tiles of K to `mma`. Copies run `stages` tiles ahead of the products, through a ring
    // in shared memory, and operands reach registers one step ahead.
    //
    // `fill(offset, tile)` starts the copies of a tile into the stage at that offset. It is also called
    // for tiles past the end, so that the loop has no branch, and must not read global memory for them.
    // By each call, all that any thread copied `stages` tiles earlier has landed.
    // `a` and `b` are what the WarpMma reads from in the first stage. On return the ring is free.
    // Every thread calls `landed(offset, tile)` before a tile is read, which may change it and synchronise.
    // It is also called for the tile past the last.
    template <u32 stages, u32 stage_bytes, class Mma, class Fill, class Landed = Unchanged>
    __device__ __forceinline__ void multistage(Mma& mma, const char* a, const char* b, u32 tiles, Fill fill,
                                               Landed landed = {}) {
        static_assert(stages >= 2 && Mma::steps % 2 == 0);
        #pragma unroll 1
        for (u32 tile = 0; tile < stages; tile++) {
            fill(tile * stage_bytes, tile);
            copy_commit();
        }
        copy_wait<stages - 1>();
        sync_block();
        landed(0, 0);

        typename Mma::Operands operands[2];
        mma.read(operands[0], a, b, 0);
        u32 stage = 0;
        #pragma unroll 1
        for (u32 tile = 0; tile < tiles; tile++) {
            #pragma unroll
            for (u32 step = 1; step < Mma::steps; step++) {
                mma.read(operands[step % 2], a + stage, b + stage, step);
                mma.multiply(operands[1 - step % 2]);
            }
            // Past this barrier the next tile has landed, and nobody will read this one again.
            copy_wait<stages - 2>();
            sync_block();
            const u32 spent = stage;
            stage = stage == (stages - 1) * stage_bytes ? 0 : stage + stage_bytes;
            landed(stage, tile + 1);
            mma.read(operands[0], a + stage, b + stage, 0);
            fill(spent, tile + stages);
            copy_commit();
            mma.multiply(operands[1]);
        }
        copy_wait<0>();
        sync_block();
    }
]]

return MULTISTAGE
