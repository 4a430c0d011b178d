-- Copies `weight` into the workspace, in the form that a gather's main loop reads. It is small beside the
-- features, and so the main loops need know nothing of gradients.
local cuda = require "lib.template"
local expr = require "lib.expr"

local THREADS = 256

local KERNEL = cuda [[
    // A thread moves one vector along K. Adjacent threads read adjacent memory.
    constexpr bool turned = ${turned}, mirrored = ${mirrored};
    constexpr i64 depth = ${g.depth}, columns = ${g.columns}, width = ${width};
    constexpr i64 runs = ${padded_depth} / width, padded_columns = ${padded_columns};
    const i64 item = i64(blockIdx.x) * blockDim.x + threadIdx.x, tap = item / (runs * padded_columns);
    const u32 column = turned ? item % padded_columns : item / runs % padded_columns;
    const u32 k = (turned ? item / padded_columns % runs : item % runs) * width;
    if (tap >= V) return;

    const i64 v = mirrored ? V - 1 - tap : tap;
    Vector<dtype, width> values;
    #pragma unroll
    for (i64 i = 0; i < width; i++) {
        const i64 at = turned ? ((k + i) * V + v) * columns + column : (column * i64(V) + v) * depth + k + i;
        values[i] = column < columns && k + i < depth ? weight[at] : dtype(0.0f);
    }
    ${put}
]]

---@class WeightLayout
---@field columns integer with any padding, which is zeros
---@field depth integer likewise
---@field width integer the elements of a vector
---@field put Text stores `values`, which are those of `column` and `tap` from `k` on, in `staged_weight`

---@param plan Plan
---@param g Gather
---@param layout WeightLayout
return function(plan, g, layout)
    local p = plan.p
    local elements = layout.columns * p.V * layout.depth
    plan:buffer("staged_weight", p.dtype, elements)
    plan:kernel {
        name = g.name .. "_weights",
        grid = expr.ceil_div(elements // layout.width, THREADS) * expr.min(p[g.rows], 1),
        block = THREADS,
        body = KERNEL {
            g = g, turned = g.turned or false, mirrored = g.mirrored or false, width = layout.width,
            padded_columns = layout.columns, padded_depth = layout.depth, put = layout.put,
        },
    }
end
