-- Uses what later ops will need of the interface: an in-out tensor with free strides, an optional
-- output, an opaque one, a dimension that shows only as S + 1, a second dtype, scalars, and two kernels
-- with workspace between them.
--
--     state[s, f] += scale * (sum of x[t, f] over offsets[s] <= t < offsets[s + 1]) + shift
local cuda = require "lib.template"
local expr = require "lib.expr"

local SUM = cuda [[
    const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x, s = i / F;
    if (s >= S) return;
    f32 sum = 0;
    for (i64 t = max(i64(offsets[s]), i64(0)); t < min(i64(offsets[s + 1]), T); t++) sum += x[t * F + i % F];
    sums[i] = sum;
]]

local UPDATE = cuda [[
    const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x, s = i / F;
    if (s >= S) return;
    state[s * state_stride0 + i % F] += f32(scale) * sums[i] + shift;
    if (has_lengths && i % F == 0) lengths[s] = offsets[s + 1] - offsets[s];
    if (has_saved) ((f32*)saved)[i] = sums[i];
]]

return require "test.common" {
    attributes = {
        { "dtype", type = "dtype", values = { "f32", "f16" } },
        { "index", type = "dtype", values = { "i32", "u16" } },
    },
    scalars = {
        { "scale", type = "real", default = function(p) return 1 / p.F end },
        { "shift", type = "int", default = 0, min = -100, max = 100 },
    },
    dims = {
        { "T", dynamic = true, default = 50, ragged = 37 },
        { "S", dynamic = true, default = 5, ragged = 3 },
        { "F", min = 1, default = 4 },
    },
    tensors = {
        { "x", shape = "T, F" },
        { "offsets", shape = "S + 1", dtype = "index" },
        { "state", shape = "S, F", dtype = "f32", role = "inout", strided = true },
        { "lengths", shape = "S", dtype = "i32", role = "out", optional = true },
        { "saved", shape = "4 * S * F", role = "out", opaque = true, optional = true, compare_as = "f32" },
    },
    space = {
        version = 1,
        knobs = {
            { "order", { "fixed", "any" } },
            { "block", { 32, 64 }, when = function(c) return c.order == "fixed" end },
        },
        repeatable = function(_, c) return c.order == "fixed" end,
    },
    plan = function(plan, p, c)
        local block = c.order == "fixed" and c.block or 128
        plan:buffer("sums", "f32", p.S * p.F)
        plan:kernel { name = "sum", grid = expr.ceil_div(p.S * p.F, block), block = block, body = SUM }
        plan:kernel { name = "update", grid = expr.ceil_div(p.S * p.F, block), block = block, body = UPDATE }
    end,
    reference = function(plan)
        plan:loop {
            name = "reference",
            over = { "s < S", "f < F" },
            body = cuda [[
                f64 sum = 0;
                for (i64 t = offsets(s); t < offsets(s + 1); t++) sum += x(t, f);
                state(s, f) += scale * sum + shift;
                if (has_lengths) lengths(s) = offsets(s + 1) - offsets(s);
                if (has_saved) ((f32*)saved.data)[position] = sum;
            ]],
        }
    end,
    sample = function(plan)
        plan:noise("x", 0, 1)
        plan:noise("state", 0, 1)
        plan:loop { name = "sample_offsets", over = { "s < S + 1" }, body = "offsets(s) = S ? s * T / S : 0;" }
    end,
}
