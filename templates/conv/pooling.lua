-- What conv.pool and its gradient have in common. In both, a thread takes a vector of one row's channels, and walks
-- that row's taps.
local cuda = require "lib.template"
local expr = require "lib.expr"
local layer = require "conv.layer"
local limits = require "conv.limits"
local merge = require "conv.merge"
local traffic = require "lib.traffic"

local pooling = {}

local THREADS = 256

---@type AttributeSpec[]
pooling.attributes = {
    { "dtype", type = "dtype", values = { "f16", "bf16", "f32" } },
    { "mode", type = "choice", values = { "max", "average" }, default = "max" },
}

---@type DimSpec[]
pooling.dims = {
    layer.dims[1],
    layer.dims[2],
    { "C", min = 1, max = limits.channels, default = 64, doc = "channels" },
    { "V", min = 1, max = limits.taps, default = 8, doc = "kernel taps" },
}

---What the gradient takes of the forward op.
pooling.RECORD = { max = "argmax", average = "counts" }

---The declarations of those.
---@param role "in"|"out"
---@return TensorSpec
---@return TensorSpec
function pooling.records(role)
    return {
        "argmax", shape = "M, C", dtype = "i16", role = role, optional = true, vector = true,
        doc = "for max: the tap that won, or -1",
    }, { "counts", shape = "M", dtype = "i16", role = role, optional = true, doc = "for average: the taps in use" }
end

local KERNEL = cuda [[
    constexpr u32 width = ${width};
    const i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x, row = at / (C / width);
    const u32 column = at % (C / width) * width;
    if (row >= ${rows}) return;
    ${features}
    f32 results[width] = {};
    ${start}
    #pragma unroll 4
    for (int v = 0; v < V; v++) {
        const u32 source = ${map}[row * V + v];
        if (source + 1 > ${sources}) report(bad_index);
        if (source >= ${sources}) continue;
        const auto values = load<Vector<dtype, width>>(row_address(features + column, source, feature_pitch));
        ${step}
    }
    ${finish}
    store(${output} + row * ${output}_stride0 + column, round_vector<dtype, width>(results));
]]

---@class Pooling
---@field name string of the kernel
---@field source string a tensor, as are the next two
---@field map string
---@field output string
---@field start Text?
---@field step Text takes the `values` of the row `source`, under the tap `v`, into `results`
---@field finish Text?

---@param plan Plan
---@param spec Pooling
function pooling.plan(plan, spec)
    local p = plan.p
    local source, output = p.tensors[spec.source], p.tensors[spec.output]
    local width = math.min(source.width, output.width, p.has.argmax and p.tensors.argmax.width or source.width)
    local features = merge.plan(plan, spec.source)
    layer.declare_bad_index(plan, spec.map, spec.source)
    plan:kernel {
        name = spec.name,
        grid = expr.ceil_div(output.shape[1] * (p.C // width), THREADS),
        block = THREADS,
        body = KERNEL {
            width = width, rows = tostring(output.shape[1]), sources = tostring(source.shape[1]), features = features,
            map = spec.map, output = spec.output,
            start = spec.start or {}, step = spec.step, finish = spec.finish or {},
        },
    }
end

---@type CostSpec
pooling.cost = { cold = true, work = traffic.work }

return pooling
