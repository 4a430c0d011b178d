-- A warp's share of a matrix product, C += A * B', where both operands are tiles of lib/gemm/tile.lua.
local cuda = require "lib.template"

local WARP_TILE = cuda [[
    // rows x columns sums, as fragments of 16 x 8. With g = lane / 4 and t = lane % 4, a lane owns rows g
    // and g + 8 of each fragment, in columns 2t and 2t + 1.
    template <u32 rows, u32 columns, u32 row_bytes> struct WarpTile {
        static_assert(rows % 16 == 0 && columns % 16 == 0);
        static constexpr u32 down = rows / 16, across = columns / 8;
        f32 sums[down][across][4] = {};

        ${arithmetic}

        // Column c of the product belongs in this row of the B tile. That deals out the columns so that
        // each lane ends up with runs of adjacent ones, which it can store as vectors.
        static constexpr u32 run = across == 2 ? 4 : ${widest_run};
        static __device__ constexpr u32 tile_row(u32 c) {
            return c / (4 * run) * (4 * run) + c % run / 2 * 8 + c / run % 4 * 2 + c % 2;
        }

        // Calls visit(row, column, values) for each of this lane's runs, counting from the given corner.
        template <class Visit> __device__ __forceinline__ void each_run(i64 row, u32 column, Visit visit) const {
            const u32 lane = threadIdx.x % 32;
            #pragma unroll
            for (u32 r = 0; r < 2 * down; r++) {
                #pragma unroll
                for (u32 j = 0; j < across; j += run / 2) {
                    f32 values[run];
                    #pragma unroll
                    for (u32 i = 0; i < run; i++) values[i] = sums[r / 2][j + i / 2][r % 2 * 2 + i % 2];
                    visit(row + lane / 4 + 8 * r, column + lane % 4 * run + 8 * j, values);
                }
            }
        }
    };
]]

local TENSOR_CORES = cuda [[
    static constexpr u32 steps = row_bytes / 32;
    struct Operands {
        u32 a[down][4], b[across / 2][4];
    };

    // `a` and `b` point to this warp's first row in each tile.
    static __device__ __forceinline__ void read(Operands& into, const char* a, const char* b, u32 step) {
        const u32 lane = threadIdx.x % 32;
        a += swizzle<row_bytes>(lane % 16, 32 * step + lane / 16 * 16);
        b += swizzle<row_bytes>(lane / 16 * 8 + lane % 8, 32 * step + lane / 8 % 2 * 16);
        #pragma unroll
        for (u32 i = 0; i < down; i++) load_matrices(into.a[i], a + 16 * i * row_bytes);
        #pragma unroll
        for (u32 j = 0; j < across / 2; j++) load_matrices(into.b[j], b + 16 * j * row_bytes);
    }

    __device__ __forceinline__ void multiply(Operands& x) {
        ${rounding}
        #pragma unroll
        for (u32 i = 0; i < down; i++) {
            #pragma unroll
            for (u32 j = 0; j < across; j++) mma_${unit}(sums[i][j], x.a[i], &x.b[j / 2][j % 2 * 2]);
        }
    }
]]

local ROUND_TO_TF32 = cuda [[
    #pragma unroll
    for (u32 w = 0; w < 4 * down; w++) x.a[w / 4][w % 4] = round_tf32(x.a[w / 4][w % 4]);
    #pragma unroll
    for (u32 w = 0; w < 2 * across; w++) x.b[w / 4][w % 4] = round_tf32(x.b[w / 4][w % 4]);
]]

local EXACT_F32 = cuda [[
    static constexpr u32 steps = row_bytes / 16;
    using Four = Vector<f32, 4>;
    struct Operands {
        Four a[2 * down], b[2 * across];
    };

    // `a` and `b` point to this warp's first row in each tile.
    static __device__ __forceinline__ void read(Operands& into, const char* a, const char* b, u32 step) {
        const u32 lane = threadIdx.x % 32;
        #pragma unroll
        for (u32 r = 0; r < 2 * down; r++)
            into.a[r] = load<Four>(a + 8 * r * row_bytes + swizzle<row_bytes>(lane / 4, 16 * step));
        #pragma unroll
        for (u32 c = 0; c < 2 * across; c++)
            into.b[c] = load<Four>(b + c / 2 * 8 * row_bytes + swizzle<row_bytes>(lane % 4 * 2 + c % 2, 16 * step));
    }

    __device__ __forceinline__ void multiply(Operands& x) {
        #pragma unroll
        for (u32 k = 0; k < 4; k++) {
            #pragma unroll
            for (u32 n = 0; n < 4 * down * across; n++) {
                const u32 r = n / (2 * across), c = n % (2 * across);
                f32& sum = sums[r / 2][c / 2][r % 2 * 2 + c % 2];
                sum = fmaf(x.a[r][k], x.b[c][k], sum);
            }
        }
    }
]]

local warp = {}

---@alias Unit "f16"|"bf16"|"tf32"|"f32" what multiplies: tensor cores, or for "f32" plain FMAs

---The definition of WarpTile. It needs lib/gemm/tile.lua above it.
---@param unit Unit
---@param output_size integer bytes in an element of the result
---@return Code
function warp.tile(unit, output_size)
    local arithmetic = unit == "f32" and EXACT_F32
        or TENSOR_CORES { unit = unit, rounding = unit == "tf32" and ROUND_TO_TF32 or {} }
    return WARP_TILE { arithmetic = arithmetic, widest_run = math.min(8, 16 // output_size) }
end

---The registers in which a thread holds a WarpTile and two sets of its operands.
---@param unit Unit
---@param rows integer
---@param columns integer
---@return integer
function warp.registers(unit, rows, columns)
    local operands = unit == "f32" and rows // 2 + columns or (rows + columns) // 4
    return rows * columns // 32 + 2 * operands
end

---Cuts a block's tile among its warps, as squarely as it goes: that reads shared memory least.
---@param rows integer
---@param columns integer
---@param warps integer a power of two
---@return integer? rows of a warp, or nil if the tile is too small
---@return integer? columns
function warp.divide(rows, columns, warps)
    while warps > 1 do
        warps = warps // 2
        if columns > rows then columns = columns // 2 else rows = rows // 2 end
    end
    if rows >= 16 and columns >= 16 then return rows, columns end
end

return warp
