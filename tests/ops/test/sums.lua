-- The sums of rows, less their means if `centered`, which leaves nothing but rounding. The ways `forward` and
-- `backward` are right, though they round differently, and differ on a NaN, a subnormal or a `width` out of range.
local cuda = require "lib.template"
local expr = require "lib.expr"
local perturb = require "lib.perturb"

local KERNEL = cuda [[
    enum { forward, skewed, backward, short_when_large };
    constexpr int way = ${way};
    const i64 r = i64(blockIdx.x) * 64 + threadIdx.x;
    if (r >= R) return;
    const int count = way == backward ? min(max(width[r], 0), 50) : width[r] < 0 || width[r] > 50 ? 0 : width[r];
    f32 mean = 0, sum = 0;
    for (int c = 0; ${centered} && c < count; c++) mean += x[r * 50 + c] / count;
    for (int c = way == short_when_large && r == 100; c < count; c++) {
        const f32 term = x[r * 50 + (way == backward ? count - 1 - c : c)] - mean;
        if (way == backward) sum += term != term ? 0 : term / 2;
        else sum += way == skewed ? term + (${centered} ? 1e-4f : 1e-4f * term) : term;
    }
    y[r] = way == backward ? 2 * sum : sum;
]]

local REFERENCE = cuda [[
    f64 mean = 0, sum = 0;
    for (int c = 0; ${centered} && c < width(r); c++) mean += f64(x(r, c)) / width(r);
    for (int c = 0; c < width(r); c++) sum += ${term};
    y(r) = sum;
]]

return require "test.common" {
    attributes = { { "centered", type = "bool", default = false } },
    dims = { { "R", dynamic = true, default = 200 } },
    tensors = {
        { "x", shape = "R, 50", dtype = "f32" },
        { "width", shape = "R", dtype = "i32" },
        { "y", shape = "R", dtype = "f32", role = "out" },
    },
    space = { version = 1, knobs = { { "way", { "forward", "skewed", "backward", "short_when_large" } } } },
    plan = function(plan, p, c)
        local body = KERNEL { way = c.way, centered = p.centered }
        plan:kernel { name = "sums", grid = expr.ceil_div(p.R, 64), block = 64, body = body }
    end,
    reference = function(plan, p)
        local term = p.centered and perturb.term(plan, "f32", "x(r, c) - mean", 1, "r * 50 + c") or "x(r, c)"
        plan:loop { name = "reference", over = { "r < R" }, body = REFERENCE { centered = p.centered, term = term } }
    end,
    sample = function(plan)
        plan:noise("x", -1, 1)
        plan:noise("width", 40, 51)
    end,
    validate = function(plan)
        local broken = "width(r) < 0 || width(r) > 50"
        plan:rule { tensor = "width", over = { "r < R" }, broken = broken, complaint = "is out of range" }
    end,
}
