-- coba.neurons: a step of 0.1 ms for conductance-based integrate-and-fire neurons. Potentials are in mV.
local cuda = require "lib.template"
local expr = require "lib.expr"

-- The kernel takes it in f32, and the reference in f64.
local STEP = cuda [[
    using Real = ${real};
    constexpr Real dt = 0.1, leak = -60, threshold = -50, reset = -60, drive = 20, excitatory = 0, inhibitory = -80;
    constexpr int refractory_steps = 50;
    const Real old = ${v}[i], e = ${ge}[i], h = ${gi}[i];
    const int wait = ${resting}[i];
    const Real pull = leak - old + e * (excitatory - old) + h * (inhibitory - old) + drive;
    const Real fresh = wait ? old : old + dt / 20 * pull;
    const bool fires = fresh >= threshold;
    ${v}[i] = fires ? reset : fresh;
    ${ge}[i] = e * (1 - dt / 5);
    ${gi}[i] = h * (1 - dt / 10);
    ${resting}[i] = fires ? refractory_steps : max(wait - 1, 0);
    ${spikes}[i] = fires;
    if (fires) ${counts}[i]++;
    if (i % ${apart} == 0 && i / ${apart} < W) ${watched}[i / ${apart}] = fires;
]]

local KERNEL = cuda [[
    const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= N) return;
    ${step}
]]

local TENSORS = {
    { "v", shape = "N", role = "inout", dtype = "f32", sampled = true, doc = "membrane potential" },
    { "ge", shape = "N", role = "inout", dtype = "f32", doc = "excitatory conductance" },
    { "gi", shape = "N", role = "inout", dtype = "f32", doc = "inhibitory conductance" },
    { "resting", shape = "N", role = "inout", dtype = "i32", doc = "steps left of the refractory period" },
    { "counts", shape = "N", role = "inout", dtype = "i32", doc = "spikes so far" },
    { "spikes", shape = "N", role = "out", dtype = "bool" },
    { "watched", shape = "W", role = "out", dtype = "bool", doc = "the spikes of some evenly spaced neurons" },
}

---@param p Problem
---@param real string
---@param pointer string what follows a tensor's name to give its memory
---@return Text
local function step(p, real, pointer)
    local holes = { real = real, apart = p.N // p.W }
    for _, tensor in ipairs(TENSORS) do
        holes[tensor[1]] = tensor[1] .. pointer
    end
    return STEP(holes)
end

return {
    api = 1,
    doc = "A step of the COBA network's neurons",
    dims = { { "N", min = 1, max = 1 << 30, default = 4000 }, { "W", min = 1, default = 400 } },
    tensors = TENSORS,
    check = function(p)
        if p.W > p.N then require("lib.errors").refuse("coba.neurons: W=%d is more than N=%d", p.W, p.N) end
    end,
    space = { version = 1, knobs = { { "block", { 256, 128, 512, 1024 } } } },
    plan = function(plan, p, c)
        local body = KERNEL { step = step(p, "f32", "") }
        plan:kernel { name = "neurons", grid = expr.ceil_div(p.N, c.block), block = c.block, body = body }
    end,
    reference = function(plan, p)
        plan:loop { name = "reference", over = { "i < N" }, body = step(p, "f64", ".data") }
    end,
    sample = function(plan)
        -- None lies so near the threshold that f32 and f64 could differ on whether it fires.
        plan:loop { name = "sample_v", over = { "i < N" }, body = "v(i) = i % 50 ? -60 + 5 * uniform(0, i) : -45;" }
        plan:noise("ge", 0, 5)
        plan:noise("gi", 0, 20)
        plan:noise("resting", 0, 2)
        plan:noise("counts", 0, 9)
    end,
    cost = { work = function(p) return { flops = 12 * p.N, bytes = 33 * p.N } end },
}
