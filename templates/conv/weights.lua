-- Packs `weight` into the workspace, in the form that a gather's main loop reads. It is small beside the
-- features, and so the main loops need know nothing of gradients or of master weights.
local cuda = require "lib.template"
local expr = require "lib.expr"

local THREADS = 256

local KERNEL = cuda [[
    let_next_start();

    // A thread moves one vector along K. Adjacent threads read adjacent memory.
    constexpr bool k_outermost = ${transposed}, mirrored = ${mirrored};
    constexpr i64 depth = ${g.depth}, columns = ${g.columns}, group_columns = columns / ${groups}, width = ${width};
    constexpr i64 vectors = ${padded_depth} / width, padded_columns = ${padded_columns};
    const i64 item = i64(blockIdx.x) * blockDim.x + threadIdx.x, tap = item / (vectors * padded_columns);
    const u32 column = k_outermost ? item % padded_columns : item / vectors % padded_columns;
    const u32 k = (k_outermost ? item / padded_columns % vectors : item % vectors) * width;
    if (tap >= V) return;

    const i64 v = mirrored ? V - 1 - tap : tap;
    Vector<dtype, width> values;
    #pragma unroll
    for (i64 i = 0; i < width; i++) {
        const i64 row = column / group_columns * depth + k + i;
        const i64 at = k_outermost ? (row * V + v) * group_columns + column % group_columns
                                   : (column * i64(V) + v) * depth + k + i;
        values[i] = column < columns && k + i < depth ? dtype(weight[at]) : dtype(0.0f);
    }
    ${put}
]]

local PUT_ROW = "store(packed_weight + (column * i64(V) + tap) * depth + k, values);"

local TILES = cuda [[
    constexpr u32 tile_n = ${c.tile_n}, tile_k = ${c.tile_k}, row_bytes = tile_k * sizeof(dtype);
    constexpr u32 tiles_per_tap = ceil_div(${g.depth}, tile_k), weight_bytes = tile_n * row_bytes;
    using Slab = Accumulator<16, tile_n, 16 / sizeof(dtype)>;

    // Weights are packed as the tiles will lie in shared memory, in the order of their use.
    __device__ constexpr u64 weight_tile(u32 column, u32 v, u32 tile) {
        return ((u64(column / tile_n) * V + v) * tiles_per_tap + tile) * weight_bytes;
    }
]]

local PUT_TILE = cuda [[
    ${rounding}
    const u32 within = swizzle<row_bytes>(Slab::tile_row(column % tile_n), k % tile_k * sizeof(dtype));
    store((char*)packed_weight + weight_tile(column, tap, k / tile_k) + within, values);
]]

local ROUND = "for (int i = 0; i < width; i++) values[i] = bit_cast<f32>(round_tf32(bit_cast<u32>(values[i])));"

---`put` stores `values`, which are `width` weights of `column` and `tap` from `k` on. Padding is zeros.
local function pack(plan, g, columns, depth, width, put)
    local p = plan.p
    local elements = columns * p.V * depth
    plan:buffer("packed_weight", p.dtype, elements)
    plan:kernel {
        name = g.name .. "_weights",
        grid = expr.ceil_div(elements // width, THREADS) * expr.min(p[g.rows], 1),
        block = THREADS,
        body = KERNEL {
            g = g, transposed = g.transposed or false, mirrored = g.mirrored or false, width = width,
            groups = p.groups, padded_columns = columns, padded_depth = depth, put = put,
        },
    }
end

local weights = {}

---Makes `packed_weight` [columns, V, depth], with rows as well aligned as the source's can be.
---@param plan Plan
---@param g Gather
function weights.as_rows(plan, g)
    local source = plan.p.tensors[g.source]
    pack(plan, g, plan.p[g.columns], g.depth, source.best_align // source.size, PUT_ROW)
end

---Makes `packed_weight` the B tiles of wgmma, and defines weight_tile.
---@param plan Plan
---@param g Gather
---@param c Config with tile_n and tile_k
function weights.as_tiles(plan, g, c)
    local p = plan.p
    plan:include(require "lib.gemm.tile")
    plan:include(require "lib.gemm.accumulator")
    plan:include(TILES { c = c, g = g })
    pack(plan, g, expr.round_up(p[g.columns], c.tile_n), expr.round_up(g.depth, c.tile_k),
        16 // p.tensors[g.source].size, PUT_TILE { rounding = p.tf32 and ROUND or {} })
end

return weights
