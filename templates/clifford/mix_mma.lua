-- A tile of rows times staged weights on mma.sync, or on FMAs for exact f32: the engine for every card, size and
-- alignment. Where the rows come from is the caller's affair.
local cuda = require "lib.template"
local dtype = require "lib.dtype"
local engines = require "clifford.engines"
local expr = require "lib.expr"
local precision = require "lib.gemm.precision"
local stage_weights = require "clifford.weights"
local warp = require "lib.gemm.warp"

local KERNEL = cuda [[
    using Operand = ${operand};
    constexpr u32 tile_m = ${s.tile_m}, tile_n = ${s.tile_n}, row_bytes = ${s.row_bytes};
    constexpr u32 threads = ${s.threads}, stages = ${s.stages}, warp_m = ${s.warp_m}, warp_n = ${s.warp_n};
    constexpr u32 depth = ${depth}, columns = ${columns}, tile_k = row_bytes / sizeof(Operand);
    constexpr u32 a_bytes = tile_m * row_bytes, b_bytes = tile_n * row_bytes;
    using Loader = TileLoader<tile_m, row_bytes, threads, ${piece}>;
    using Sums = ${sums}<warp_m, warp_n, row_bytes, ${run}>;
    char* const a_tile = shared_memory();
    char* const b_tile = a_tile + a_bytes;
    let_next_start();
    await_previous();

    ${locate}

    const Corner warp = warp_corner<warp_m, warp_n, tile_n>();
    auto multiply = [&](Sums& into, u32 first, u32 count) {
        const char *const a = a_tile + warp.row * row_bytes, *const b = b_tile + warp.column * row_bytes;
        pipeline<stages, a_bytes + b_bytes>(into, a, b, count, [&](u32 stage, u32 tile) {
            const char* const image = image_of(first + min(tile, count - 1));
            #pragma unroll
            for (u32 byte = 0; byte < b_bytes; byte += 16 * threads)
                copy_async<16>(b_tile + stage + byte + 16 * threadIdx.x, image + byte + 16 * threadIdx.x, tile < count);
            fill_a(a_tile + stage, first + tile, tile < count);
        });
    };

    const u32 sums_row = place.row + warp.row, sums_column = place.column + warp.column;
    ${corner}
    Sums sums;
    ${seed}
    ${sum}
    ${write}
]]

local SUM_IN_PARTS = cuda [[
    // Tensor cores truncate as they add, so a long sum is made in parts.
    constexpr u32 longest = ${longest} / tile_k;
    for (u32 first = 0; first < tiles; first += longest) {
        Sums part;
        multiply(part, first, min(tiles - first, longest));
        #pragma unroll
        for (u32 i = 0; i < warp_m * warp_n / 32; i++) (&sums.sums[0][0][0])[i] += (&part.sums[0][0][0])[i];
    }
]]

local CORNER = cuda [[
    auto* const corner = target + place.job * target_stride0 + sums_row * target_stride1;
    const int rows_left = rows - sums_row;
]]

local WRITE = cuda [[
    sums.each_run([](u32 row) { return row; }, sums_column, [&](int row, u32 column, auto& values) {
        if (row < rows_left) store_run<${width}, true>(corner + row * target_stride1, column, columns, values);
    });
]]

local LOCATE_IMAGE = cuda [[
    constexpr i64 tiles_n = ceil_div(columns, tile_n), tiles_k = ceil_div(depth, slices * step);
    const i64 matrix = image / tiles_k / tiles_n, column_tile = image / tiles_k % tiles_n;
    const i64 first_k = (image % tiles_k * slices + slice) * step;
]]

local mix_mma = {}

---@param r Recipe
---@param tile_m integer
---@param tile_n integer
---@param terms integer of the longest sum
---@return Tiling?
---@return string? why not
function mix_mma.derive(r, tile_m, tile_n, terms)
    local s, why = engines.mma(r, tile_m, tile_n)
    if not s then return nil, why end
    s.in_parts = terms > precision.LONGEST_SUM
    if s.in_parts and s.warp_m * s.warp_n > 32 * 32 then return nil, "so long a sum needs a smaller tile" end
    return s
end

---What either engine needs to multiply rows of `from` into `to`.
---@param name string the kernel's
---@param s Tiling
---@param from View
---@param to View
---@return table
function mix_mma.holes(name, s, from, to)
    return {
        s = s, depth = from.columns, columns = to.columns, piece = from.align, run = 16 // to.size,
        operand = from.dtype, sums = name .. "_sums", images = name .. "_weights",
        corner = CORNER, seed = {}, write = WRITE { width = to.width },
    }
end

---Stages a tensor's matrices as images, by matrix, then by column and then along K.
---@param plan Plan
---@param unit Unit
---@param of string
---@param holes table
---@param turned boolean? whether to transpose them
function mix_mma.stage_weights(plan, unit, of, holes, turned)
    local s, tensor = holes.s, plan.p.tensors[of]
    local tile_k = s.row_bytes // dtype.size[holes.operand]
    local tiles = expr.ceil_div(holes.columns, s.tile_n) * expr.ceil_div(holes.depth, tile_k)
    stage_weights(plan, unit, {
        name = holes.images, of = of, turned = turned, depth = holes.depth, columns = holes.columns,
        images = tensor.shape[1] * tiles --[[@as integer]], tile_n = s.tile_n, row_bytes = s.row_bytes,
        warp_n = s.warp_n, run = holes.run, locate = LOCATE_IMAGE,
    })
end

---`holes.locate` defines the block's `place`, its `tiles` of K, and the functions `image_of` and `fill_a`.
---@param plan Plan
---@param unit Unit
---@param holes table
---@return Code
function mix_mma.body(plan, unit, holes)
    warp.include(plan, unit, "along", holes.sums)
    plan:include(require "lib.gemm.pipeline")
    holes.sum = holes.s.in_parts and SUM_IN_PARTS { longest = precision.LONGEST_SUM } or "multiply(sums, 0, tiles);"
    return KERNEL(holes)
end

return mix_mma
