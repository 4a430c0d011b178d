-- A warpgroup's share of a matrix product on wgmma: 64 rows of C += A * B', where both operands are
-- tiles of lib/gemm/tile.lua. Each warp holds 16 of the rows.
local cuda = require "lib.template"

local ALONG_K = cuda [[
    // For tiles whose rows run along K.
    template <u32 row_bytes, u32 run> struct GroupTile : Fragments<16, ${columns}, run> {
        static constexpr u32 steps = row_bytes / 32;

        ${methods}
    };
]]

local FROM_TILES = cuda [[
    // `a` points to this warpgroup's first row.
    __device__ __forceinline__ void multiply(const char* a, const char* b) {
        auto& sums = this->sums[0];
        fence_async();
        wgmma_begin(sums);
        #pragma unroll
        for (u32 step = 0; step < steps; step++)
            ${wgmma}<false>(sums, describe_tile<row_bytes>(a) + 2 * step, describe_tile<row_bytes>(b) + 2 * step);
        wgmma_end(sums);
    }
]]

local FROM_WORDS = cuda [[
    // With A in registers, as for mma. B must have come by bulk copy, and if it is tf32, be rounded already.
    __device__ __forceinline__ void multiply(u32 (&a)[steps][4], const char* b) {
        auto& sums = this->sums[0];
        ${rounding}
        pin(a);
        wgmma_begin(sums);
        #pragma unroll
        for (u32 step = 0; step < steps; step++) ${wgmma}_words(sums, a[step], describe_tile<row_bytes>(b) + 2 * step);
        wgmma_end(sums);
    }
]]

local ROUND_TO_TF32 = cuda [[
    #pragma unroll
    for (u32 w = 0; w < 4 * steps; w++) a[w / 4][w % 4] = round_tf32(a[w / 4][w % 4]);
]]

local BY_WAY_OF_WORDS = cuda [[
    // `a` points to this warpgroup's first row. Straight from there, wgmma would truncate it.
    __device__ __forceinline__ void multiply(const char* a, const char* b) {
        const u32 lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane % 16;
        u32 words[steps][4];
        #pragma unroll
        for (u32 step = 0; step < steps; step++)
            load_matrices(words[step], a + swizzle<row_bytes>(row, 32 * step + lane / 16 * 16));
        multiply(words, b);
    }
]]

local ACROSS_K = cuda [[
    // For Panels of halves. `a` points to this warpgroup's panel.
    template <class A, class B> struct GroupTile : Fragments<16, ${columns}, 2> {
        static_assert(A::row_bytes == 128 && B::row_bytes == 128);
        __device__ __forceinline__ void multiply(const char* a, const char* b) {
            auto& sums = this->sums[0];
            fence_async();
            wgmma_begin(sums);
            #pragma unroll
            for (u32 k = 0; k < A::depth; k += 16)
                ${wgmma}<true>(sums, describe_tile<128, A::panel_bytes>(a) + 128 * k / 16,
                               describe_tile<128, B::panel_bytes>(b) + 128 * k / 16);
            wgmma_end(sums);
        }
    };
]]

local warpgroup = { ROWS = 64, THREADS = 128 }

---Defines GroupTile, and what it needs.
---@param plan Plan
---@param unit Unit not "f32"
---@param operands "along"|"across"|"words" how the rows of both tiles lie to K (across it only for halves);
---or along it, with A in registers
---@param columns integer
function warpgroup.include(plan, unit, operands, columns)
    local tf32 = unit == "tf32"
    local holes = {
        columns = columns, wgmma = ("wgmma_%s_n%d"):format(unit, columns), rounding = tf32 and ROUND_TO_TF32 or {},
    }
    holes.methods = operands == "words" and FROM_WORDS(holes)
        or tf32 and { FROM_WORDS(holes), "", BY_WAY_OF_WORDS }
        or FROM_TILES(holes)
    plan:include(require "lib.gemm.tile")
    plan:include(require "lib.gemm.sums")
    plan:include((operands == "across" and ACROSS_K or ALONG_K)(holes))
end

---The registers that a thread needs, whether it multiplies or loads.
---@param unit Unit
---@param columns integer
---@return integer
function warpgroup.registers(unit, columns) return math.max(48, columns // 2 + (unit == "tf32" and 48 or 32)) end

return warpgroup
