-- The three products for depthwise layers and other narrow groups: direct convolution, with FMAs in f32. A thread has
-- a vector of output channels, which lies within one group or covers several whole ones.
local check_map = require "conv.map_check"
local cuda = require "lib.template"
local expr = require "lib.expr"
local layer = require "conv.layer"
local merge = require "conv.merge"
local split_k = require "lib.gemm.split_k"

local direct = {}

local THREADS, MOST_OPERANDS = 256, 16
local LEAST_ROWS, BLOCKS_PER_MULTIPROCESSOR = 16, 16

local OPERANDS = cuda [[
    // A thread takes `step` input channels of each of its groups at a time. Those are adjacent.
    constexpr u32 width = ${s.width}, depth = ${s.depth}, group_columns = ${s.group_columns}, step = ${s.step};
    constexpr u32 operands = ceil_div(width, group_columns) * step, piece = ${s.piece};
    ${features}
    auto read_operands = [&](f32 (&x)[operands], u32 source, u32 column, u32 k) {
        const char* const first = row_address(features + column / group_columns * depth + k, source, feature_pitch);
        #pragma unroll
        for (u32 i = 0; i < operands; i += piece) {
            const auto values = load<Vector<dtype, piece>>((const dtype*)first + i);
            #pragma unroll
            for (u32 j = 0; j < piece; j++) x[i + j] = values[j];
        }
    };
]]

---How a thread reads `source` for its share of the columns of `columns`.
local function shape(p, source, columns)
    local s = { depth = source.shape[2] // p.groups, group_columns = columns.shape[2] // p.groups }
    s.width = columns.width
    local function covers_groups() return s.width > s.group_columns end
    local function fits()
        if not covers_groups() then return s.group_columns % s.width == 0 end
        return s.width % s.group_columns == 0 and s.width // s.group_columns * s.depth <= MOST_OPERANDS
    end
    while not fits() do
        s.width = s.width // 2
    end
    s.step = covers_groups() and s.depth or expr.pow2_factor(s.depth, source.width)
    s.piece = expr.pow2_factor(expr.ceil_div(s.width, s.group_columns) --[[@as integer]] * s.step, source.width)
    s.vectors = columns.shape[2] // s.width
    return s
end

local PACK = cuda [[
    // Weights as [V][depth][columns], so that a thread's lie side by side.
    constexpr i64 depth = ${s.depth}, columns = ${g.columns}, group_columns = ${s.group_columns};
    const i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x, column = at % columns, k = at / columns % depth;
    const i64 tap = at / (columns * depth), v = ${mirrored} ? V - 1 - tap : tap;
    if (tap >= V) return;
    packed_weight[at] = dtype(${transposed}
        ? weight[((column / group_columns * depth + k) * V + v) * group_columns + column % group_columns]
        : weight[(column * V + v) * depth + k]);
]]

local GATHER = cuda [[
    await_previous();
    ${check_map}
    ${operands}
    const i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x, row = at / ${s.vectors};
    const u32 first_column = at % ${s.vectors} * width;
    if (row >= ${g.rows}) return;

    // Walk the row's taps. As unsigned numbers, -1 and every other bad index are past the last row.
    f32 sums[width] = {};
    for (u32 v = 0; v < V; v++) {
        const u32 source = ${entry};
        if (source + 1 > ${g.sources}) report(bad_index);
        for (u32 k = 0; k < (source < ${g.sources} ? depth : 0); k += step) {
            f32 x[operands];
            read_operands(x, source, first_column, k);
            #pragma unroll
            for (u32 j = 0; j < step; j++) {
                const dtype* const weights = packed_weight + (u64(v) * depth + k + j) * ${g.columns} + first_column;
                const auto w = load<Vector<dtype, width>>(weights);
                #pragma unroll
                for (u32 i = 0; i < width; i++) sums[i] += w[i] * x[i / group_columns * step + j];
            }
        }
    }

    // Epilogue.
    #pragma unroll
    for (u32 column = first_column, i = 0; i < width; i++, column++) {
        f32& value = sums[i];
        ${apply}
    }
    store(${g.output} + row * ${g.output}_stride0 + first_column, round_vector<dtype, width>(sums));
]]

---conv.forward or conv.backward_input.
---@param plan Plan
---@param g Gather
function direct.gather(plan, g)
    local p = plan.p
    local s = shape(p, p.tensors[g.source], p.tensors[g.output])
    local features, weights = merge.plan(plan, g.source), p.V * s.depth * p[g.columns]
    plan:buffer("packed_weight", p.dtype, weights)
    plan:kernel {
        name = g.name .. "_weights",
        grid = expr.ceil_div(weights, THREADS) * expr.min(p[g.rows], 1),
        block = THREADS,
        body = PACK { s = s, g = g, mirrored = g.mirrored or false, transposed = g.transposed or false },
    }
    plan:kernel {
        name = g.name,
        grid = expr.ceil_div(p[g.rows] * s.vectors, THREADS),
        block = THREADS,
        body = GATHER {
            s = s, g = g, operands = OPERANDS { s = s, features = features }, apply = g.apply or {},
            entry = layer.entry(p, g.map, "row", "v"), check_map = check_map(plan, g.map, g.source, g.mirrored),
        },
    }
end

local WEIGHT_PARTS = cuda [[
    ${operands}

    // A block has one tap, and a part of the rows. It is `across` threads wide, and `down` of them share each sum.
    constexpr u32 across = ${across}, down = ${down}, tiles = ${tiles};
    const u32 v = blockIdx.x / tiles % V, part = blockIdx.x / (tiles * u64(V));
    const u32 own = blockIdx.x % tiles * across + threadIdx.x % across;
    const u32 column = own % ${s.vectors} * width, k = own / ${s.vectors} * step;
    f32 sums[step][width] = {};
    #pragma unroll 2
    for (i64 row = part * down + threadIdx.x / across; row < (k < depth ? M : 0); row += parts * down) {
        const u32 source = ${entry};
        if (source + 1 > ${sources}) report(bad_index);
        if (source >= ${sources}) continue;
        f32 x[operands];
        read_operands(x, source, column, k);
        const auto g = load<Vector<dtype, width>>(grad_output + row * grad_output_stride0 + column);
        #pragma unroll
        for (u32 j = 0; j < step; j++) {
            #pragma unroll
            for (u32 i = 0; i < width; i++) sums[j][i] += g[i] * x[i / group_columns * step + j];
        }
    }

    // The threads of a column add their sums, a row of them at a time.
    f32* const all = (f32*)shared_memory();
    #pragma unroll
    for (u32 j = 0; j < step; j++) {
        sync_block();
        #pragma unroll
        for (u32 i = 0; i < width; i++) all[i * across * down + threadIdx.x] = sums[j][i];
        sync_block();
        for (u32 i = threadIdx.x / across; i < width && k < depth; i += down) {
            f32 sum = 0;
            for (u32 other = 0; other < down; other++) sum += all[(i * down + other) * across + threadIdx.x % across];
            partial[((u64(part) * Co + column + i) * V + v) * depth + k + j] = sum;
        }
    }
]]

---conv.backward_weight's `grad_weight`.
---@param plan Plan
---@param p Problem
function direct.weight_gradient(plan, p)
    local s = shape(p, p.tensors.input, p.tensors.grad_output)
    local lanes, elements = s.vectors * (s.depth // s.step), p.Co * p.V * s.depth
    local tiles = expr.ceil_div(lanes, 32)
    local across = expr.ceil_div(lanes, tiles)
    local down, room = THREADS // across, BLOCKS_PER_MULTIPROCESSOR * p.target.multiprocessors
    local parts = expr.min(expr.ceil_div(p.M, down * LEAST_ROWS), expr.ceil_div(room, p.V * tiles))
    local features, check = merge.plan(plan, "input"), check_map(plan, "neighbor", "input")
    plan:argument("parts", parts)
    plan:buffer("partial", "f32", parts * elements)
    plan:kernel {
        name = "conv_backward_weight",
        grid = parts * p.V * tiles,
        block = across * down,
        shared = 4 * s.width * across * down,
        body = WEIGHT_PARTS {
            s = s, operands = OPERANDS { s = s, features = features }, across = across, down = down, tiles = tiles,
            entry = layer.entry(p, "neighbor", "row", "v"), sources = tostring(p.tensors.input.shape[1]),
        },
    }
    split_k.reduce(plan, {
        parts = "partial", elements = elements, into = "grad_weight", most_threads = 32, setup = check,
        add = "add_parts(0, parts);",
    })
end

return direct
