-- Loads the sums of lib/gemm/sums.lua from global memory. Sums that add to an output start from it: after the
-- main loop, each load would have to wait for the store before it.
local cuda = require "lib.template"

local RUNS = cuda [[
    // Calls fetch(row, column, values) for the runs of Fragments::each_run, and keeps what it leaves in `values`.
    template <u32 rows, u32 columns, u32 widest_run, class Fetch>
    __device__ __forceinline__ void seed_runs(Fragments<rows, columns, widest_run>& fragments, u32 corner,
                                              Fetch fetch) {
        constexpr u32 run = Fragments<rows, columns, widest_run>::run;
        const u32 lane = threadIdx.x % 32;
        #pragma unroll
        for (u32 j = 0; j < columns / 8; j += run / 2) {
            #pragma unroll
            for (u32 r = 0; r < rows / 8; r++) {
                f32 values[run] = {};
                fetch(lane / 4 + 8 * r, corner + lane % 4 * run + 8 * j, values);
                #pragma unroll
                for (u32 i = 0; i < run; i++) fragments.sums[r / 2][j + i / 2][r % 2 * 2 + i % 2] = values[i];
            }
        }
    }

    template <u32 width, class Element, u32 count>
    __device__ __forceinline__ void load_run(const Element* row, u32 column, u32 columns, f32 (&values)[count]) {
        constexpr u32 step = width < count ? width : count;
        #pragma unroll
        for (u32 i = 0; i < count; i += step) {
            if (column + i >= columns) continue;
            const auto loaded = load<Vector<Element, step>>(row + column + i);
            #pragma unroll
            for (u32 j = 0; j < step; j++) values[i + j] = f32(loaded[j]);
        }
    }
]]

return RUNS
