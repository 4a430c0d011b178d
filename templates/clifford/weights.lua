-- Packs matrices of weights into the workspace, as the B tiles of a main loop will lie in shared memory and in the
-- order of their use. So no main loop knows of transposes, edges, alignment or rounding to tf32.
local cuda = require "lib.template"
local expr = require "lib.expr"

local THREADS = 256

local KERNEL = cuda [[
    using Operand = ${operand};
    // A thread moves one slice of one column of a tile: 32 bytes, or a step of K.
    constexpr u32 tile_n = ${spec.tile_n}, row_bytes = ${spec.row_bytes};
    constexpr u32 slices = row_bytes / 32, step = 32 / sizeof(Operand);
    constexpr i64 depth = ${spec.depth}, columns = ${spec.columns};
    const i64 item = i64(blockIdx.x) * blockDim.x + threadIdx.x, tile = item / (tile_n * slices);
    const u32 slice = item % slices, own_column = item / slices % tile_n;

    // PDL: it overlaps the kernel before. Its last block awaits that one, so to await this kernel is to await both.
    let_next_start();
    if (blockIdx.x == gridDim.x - 1) await_previous();
    if (tile >= ${spec.tiles}) return;
    ${spec.locate}

    const i64 column = column_tile * tile_n + own_column;
    const dtype* const from = ${spec.of} + matrix * depth * columns + column * ${column_stride};
    char* const to = (char*)${spec.name} + tile * tile_n * row_bytes;
    #pragma unroll
    for (u32 byte = 0; byte < 32; byte += 16) {
        Vector<Operand, step / 2> values;
        #pragma unroll
        for (u32 i = 0; i < step / 2; i++) {
            const i64 k = first_k + byte / sizeof(Operand) + i;
            values[i] = Operand(column < columns && k < depth ? from[k * ${k_stride}] : dtype(0.0f));
            ${rounding}
        }
        const u32 row = Accumulator<16, ${spec.warp_n}, ${spec.vector}>::tile_row(own_column);
        store_global(to + swizzle<row_bytes>(row, 32 * slice + byte), values);
    }
]]

local ROUND = "values[i] = bit_cast<f32>(round_tf32(bit_cast<u32>(values[i])));"

---@class PackedWeights
---@field name string of the buffer
---@field of string a tensor of matrices
---@field transposed boolean? they are [columns, depth], and not [depth, columns]
---@field depth integer
---@field columns integer
---@field tiles integer
---@field tile_n integer
---@field row_bytes integer
---@field warp_n integer the columns of the Accumulator that they are multiplied into
---@field vector integer and its widest vector
---@field locate Text defines the `matrix`, `column_tile` and `first_k` of a `slice` of a `tile`

---@param plan Plan
---@param unit Unit
---@param spec PackedWeights
return function(plan, unit, spec)
    local slices = spec.tiles * spec.tile_n * spec.row_bytes // 32
    plan:include(require "lib.gemm.tile")
    plan:include(require "lib.gemm.accumulator")
    plan:buffer(spec.name, "u8", 32 * slices)
    plan:kernel {
        name = "pack_" .. spec.name,
        grid = expr.ceil_div(slices, THREADS) * expr.min(plan.p.B, 1),
        block = THREADS,
        body = KERNEL {
            spec = spec, column_stride = spec.transposed and "depth" or 1,
            k_stride = spec.transposed and 1 or "columns",
            operand = unit == "tf32" and "f32" or unit, rounding = unit == "tf32" and ROUND or {},
        },
    }
end
