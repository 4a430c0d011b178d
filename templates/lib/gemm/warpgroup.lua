-- A warpgroup's share of a matrix product on wgmma: 64 rows of C += A * B', where both operands are
-- tiles of lib/gemm/tile.lua. Each warp holds 16 of the rows.
local cuda = require "lib.template"

local ALONG_K = cuda [[
    // For tiles whose rows run along K. `a` points to this warpgroup's first row.
    template <u32 row_bytes, u32 run> struct GroupTile : Fragments<16, ${columns}, run> {
        __device__ __forceinline__ void multiply(const char* a, const char* b) {
            constexpr u32 steps = row_bytes / 32;
            auto& sums = this->sums[0];
            ${prepare}
            wgmma_begin(sums);
            #pragma unroll
            for (u32 step = 0; step < steps; step++)
                ${wgmma}(sums, ${a}, describe_tile<row_bytes>(b) + 32 * step / 16);
            wgmma_end(sums);
        }
    };
]]

local ROUND_A = cuda [[
    // wgmma would truncate, so A goes by way of registers. B must be rounded already, and come by bulk copy.
    u32 words[steps][4];
    #pragma unroll
    for (u32 step = 0; step < steps; step++) {
        const u32 lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane % 16;
        load_matrices(words[step], a + swizzle<row_bytes>(row, 32 * step + lane / 16 * 16));
    }
    #pragma unroll
    for (u32 w = 0; w < 4 * steps; w++) words[w / 4][w % 4] = round_tf32(words[w / 4][w % 4]);
    pin(words);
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
---@param unit "f16"|"bf16"|"tf32" tf32 only along K
---@param rows_run "along"|"across" how the rows of both tiles lie to K
---@param columns integer
function warpgroup.include(plan, unit, rows_run, columns)
    local wgmma = ("wgmma_%s_n%d"):format(unit, columns)
    plan:include(require "lib.gemm.tile")
    plan:include(require "lib.gemm.sums")
    if rows_run == "across" then return plan:include(ACROSS_K { columns = columns, wgmma = wgmma }) end
    plan:include(ALONG_K(unit == "tf32" and { columns = columns, wgmma = wgmma, prepare = ROUND_A, a = "words[step]" } or {
        columns = columns, wgmma = wgmma .. "<false>", prepare = "fence_async();",
        a = "describe_tile<row_bytes>(a) + 32 * step / 16",
    }))
end

---The registers that a thread needs, whether it multiplies or loads.
---@param unit Unit
---@param columns integer
---@return integer
function warpgroup.registers(unit, columns) return math.max(48, columns // 2 + (unit == "tf32" and 48 or 32)) end

return warpgroup
