-- A warpgroup's share of a matrix product on wgmma: 64 rows of C += A * B', where both operands are
-- tiles of lib/gemm/tile.lua. Each warp holds 16 of the rows.
local cuda = require "lib.template"

local ALONG_K = cuda [[
    // For tiles whose rows run along K. `a` points to this warpgroup's first row.
    template <u32 row_bytes, u32 run> struct ${name} : Fragments<16, ${columns}, run> {
        __device__ __forceinline__ void multiply(const char* a, const char* b) {
            constexpr u32 steps = row_bytes / 32;
            auto& sums = this->sums[0];
            ${multiply}
            wgmma_end(sums);
        }
    };
]]

local HALVES = cuda [[
    fence_async();
    wgmma_begin(sums);
    #pragma unroll
    for (u32 step = 0; step < steps; step++)
        ${wgmma}<false>(sums, describe_tile<row_bytes>(a) + 2 * step, describe_tile<row_bytes>(b) + 2 * step);
]]

local TF32 = cuda [[
    // wgmma would truncate, so A goes by way of registers. B must be rounded already, and come by bulk copy.
    const u32 lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane % 16;
    u32 words[steps][4];
    #pragma unroll
    for (u32 step = 0; step < steps; step++)
        load_matrices(words[step], a + swizzle<row_bytes>(row, 32 * step + lane / 16 * 16));
    #pragma unroll
    for (u32 w = 0; w < 4 * steps; w++) words[w / 4][w % 4] = round_tf32(words[w / 4][w % 4]);
    pin(words);
    wgmma_begin(sums);
    #pragma unroll
    for (u32 step = 0; step < steps; step++) ${wgmma}(sums, words[step], describe_tile<row_bytes>(b) + 2 * step);
]]

local ACROSS_K = cuda [[
    // For Panels of halves. `a` points to this warpgroup's panel.
    template <class A, class B> struct ${name} : Fragments<16, ${columns}, 2> {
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

local ACROSS_K_TF32 = cuda [[
    // For Panels of f32, which wgmma cannot transpose. So A goes by way of registers, and some warp must
    // first `turn` each panel of B. Both take the even rows of a step for its first four k, and the odd
    // rows for its last four, which changes no sum and spreads a warp over all banks.
    template <class A, class B> struct ${name} : Fragments<16, ${columns}, 2> {
        static_assert(A::row_bytes == 128 && B::row_bytes == 128 && A::depth == 32);

        // Rounds a panel and transposes it in place, a column to a lane.
        static __device__ __forceinline__ void turn(char* panel) {
            const u32 lane = threadIdx.x % 32;
            Vector<u32, 4> chunks[8];
            #pragma unroll
            for (u32 k = 0; k < 32; k++)
                chunks[k / 8 * 2 + k % 2][k % 8 / 2] = round_tf32(load<u32>(panel + swizzle<128>(k, 4 * lane)));
            sync_warp();
            #pragma unroll
            for (u32 c = 0; c < 8; c++) store(panel + swizzle<128>(lane, 16 * c), chunks[c]);
        }

        // `a` points to the first of this warpgroup's two panels.
        __device__ __forceinline__ void multiply(const char* a, const char* b) {
            const u32 lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane / 4;
            const u32 first = A::at(lane % 4 * 2, 4 * row);
            auto& sums = this->sums[0];
            constexpr u32 steps = ${columns} > 128 ? 4 : 2;  // at once: narrow tiles come in blocks of few registers
            #pragma unroll
            for (u32 done = 0; done < 4; done += steps) {
                u32 words[steps][4];
                #pragma unroll
                for (u32 w = 0; w < 4 * steps; w++) {
                    const u32 k = (done + w / 4) * 8 + w / 2 % 2;
                    words[w / 4][w % 4] = round_tf32(load<u32>(a + A::move(first, k, w % 2 * 32)));
                }
                pin(words);
                wgmma_begin(sums);
                #pragma unroll
                for (u32 i = 0; i < steps; i++) ${wgmma}(sums, words[i], describe_tile<128>(b) + 2 * (done + i));
                wgmma_end(sums);
            }
        }
    };
]]

local warpgroup = { ROWS = 64, THREADS = 128 }

---@param target Target
---@param unit Unit
---@param align integer bytes, of the rows of the operands
---@return string? why wgmma cannot serve
function warpgroup.objection(target, unit, align)
    if target.arch ~= 90 then return "wgmma needs sm_90" end
    if unit == "f32" then return "wgmma has no exact f32" end
    if align < 16 then return "wgmma needs rows that are aligned to 16 bytes" end
end

---Defines GroupTile, and what it needs.
---@param plan Plan
---@param unit Unit not "f32"
---@param rows_run "along"|"across" how the rows of both tiles lie to K
---@param columns integer
---@param name string? another, for a plan that has several
function warpgroup.include(plan, unit, rows_run, columns, name)
    local holes = { name = name or "GroupTile", columns = columns, wgmma = ("wgmma_%s_n%d"):format(unit, columns) }
    holes.multiply = (unit == "tf32" and TF32 or HALVES)(holes)
    plan:include(require "lib.gemm.tile")
    plan:include(require "lib.gemm.sums")
    plan:include((rows_run == "along" and ALONG_K or unit == "tf32" and ACROSS_K_TF32 or ACROSS_K)(holes))
end

---The registers that a thread needs, whether it multiplies or loads.
---@param unit Unit
---@param columns integer
---@return integer
function warpgroup.registers(unit, columns) return math.max(48, columns // 2 + (unit == "tf32" and 48 or 32)) end

---For a block with a multiprocessor to itself: a whole warpgroup loads, and hands its spare registers to the others.
---@param groups integer that multiply
---@param kept integer registers, by a thread that loads
---@return string give its first statement
---@return string take that of the others
---@return integer registers which each of them then has
function warpgroup.hand_over(groups, kept)
    local at_launch = 512 // (groups + 1) & ~7
    local taken = math.min(((groups + 1) * at_launch - kept) // groups & ~7, 240)
    return ("give_registers<%d>();"):format(kept), ("take_registers<%d>();"):format(taken), taken
end

return warpgroup
