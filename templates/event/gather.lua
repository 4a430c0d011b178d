-- event.gather: the transpose of event.scatter, and so its gradient for the spikes. It is a sparse matrix-vector
-- product in ELL format, with a group of lanes for each row.
local cuda = require "lib.template"
local expr = require "lib.expr"
local gather_layout = require "event.gather_layout"
local generator = require "event.generator"
local layout = require "event.layout"
local machine = require "event.machine"
local signature = require "event.signature"
local split_k = require "lib.gemm.split_k"
local staging = require "event.staging"
local targets = require "event.targets"
local sample = require "event.sample"
local wiring = require "event.wiring"

local op = { api = 1, doc = "Each neuron's weighted sum over its targets: the transpose of event.scatter" }

op.attributes = signature.attributes { "dtype", "index_dtype", "shared" }

op.dims = signature.dims { "B", "n_pre", "n_conn", "n_post" }

function op.tensors(p)
    return {
        { "post", shape = "B, n_post" },
        signature.weight(p, "weight", "in"),
        signature.indices "in",
        layout.tensor "in",
        { "pre", shape = "B, n_pre", role = "out" },
    }
end

op.gradient = signature.gradient_of_gather("event.scatter", "event.weight_grad")
op.linear = { "post", "weight" }

local LONGEST_F32_SUM = 128 -- terms of one thread, whose roundings stay within the tolerance even if all go one way

local ceil_div = expr.ceil_div --[[@as fun(a: integer, b: integer): integer]]

local function depth(p, c) return math.min(ceil_div(p.n_conn, c.lanes * c.width), p.dtype == "f64" and 2 or 4) end

local SORTED = {
    "sorted", { true, false }, doc = "read the layout",
    when = function(c, p) return c.strategy == "staged" and p.has.layout and p.shared end,
}
local WIDTH = {
    "width", { 4, 2, 1 }, doc = "synapses in an access", when = function(c) return not rawget(c, "sorted") end,
}

op.space = { version = 1, knobs = staging.knobs { SORTED, WIDTH } }

function op.space.legal(p, c)
    if rawget(c, "sorted") then return staging.legal(p, c) end
    local aligned = c.width <= signature.widest(p, "weight") and p.n_conn % c.width == 0
    if not aligned then return false, "the rows are not so aligned" end
    return staging.legal(p, c)
end

---The loads that a block waits for in turn, and the time that it is busy, for one turn of rows.
local function turn(p, c, s)
    local span, entry = c.lanes * c.width, wiring.is_drawn(p) and p.tensors.weight.size or wiring.index_bytes(p)
    local synapses, bytes = c.block // c.lanes * ceil_div(p.n_conn, span) * span, signature.synapse_bytes(p)
    local reading = bytes * math.max(1, (256 / (span * entry)) ^ 0.5) / machine.BYTES + generator.time(p)
    return ceil_div(p.n_conn, span * depth(p, c)),
        synapses * (reading + (1 / s.slices + 0.25 / c.width) / staging.fetching(p, c))
end

function op.space.estimate(p, c)
    if signature.is_unconnected(p) then return 0 end
    local s = staging.shape(p, c, p.n_pre)
    local turns, waits, busy = ceil_div(s.turns, s.parts), (rawget(c, "sorted") and gather_layout.turn or turn)(p, c, s)
    local time = machine.kernel(p.target, {
        blocks = p.B * s.slices * s.parts, threads = c.block, shared = s.shared, waits = 1 + turns * waits,
        busy = turns * busy + s.shared / machine.BYTES,
    })
    return time + (s.slices > 1 and machine.pass(p.target, 4.0 * p.B * s.slices * p.n_pre) or 0)
end

local KERNEL = cuda [[
    // A block has a slice of post, and takes a part of the rows. Those that read the same rows run side by side.
    using Real = ${real};
    using Sum = ${sum};
    constexpr u32 slices = ${s.slices}, parts = ${s.parts}, range = ${s.range}, threads = ${c.block};
    constexpr u32 lanes = ${c.lanes}, width = ${c.width}, depth = ${depth}, height = threads / lanes;
    using Weights = Vector<dtype, ${weighted} ? width : 1>;
    const u32 slice = blockIdx.x % slices, b = blockIdx.x / slices % u32(B), part = blockIdx.x / slices / u32(B);
    const u32 first = slice * range, size = min(n_post - first, range);
    await_stream();
    const Real scale = ${weighted} ? 1 : Real(weight[0]);
    const dtype* values = post + i64(b) * n_post + first;
    ${stage}

    RangeCheck checked;

    // Main loop: `lanes` threads sum each row's vectors of synapses.
    for (i64 top = part * height; top < n_pre; top += parts * height) {
        const i64 row = top + threadIdx.x / lanes, start = min(row, i64(n_pre - 1)) * n_conn;
        Sum sum = 0;
        #pragma unroll 1
        for (u32 column = threadIdx.x % lanes * width; column < n_conn; column += depth * lanes * width) {
            // All the loads go out before any is used. One past the end repeats the last.
            Vector<index_dtype, width> targets[depth];
            Weights weights[depth];
            #pragma unroll
            for (u32 d = 0; d < depth; d++) {
                const i64 at = start + min(column + d * lanes * width, n_conn - width);
                targets[d] = ${targets};
                ${load_weights}
            }
            #pragma unroll
            for (u32 n = 0; n < depth * width; n++) {
                const u32 d = n / width, place = checked(target_of(targets[d][n % width])) - first;
                const bool own = place < size && column + d * lanes * width < n_conn;
                // Shared memory is read regardless, which takes fewer instructions than a predicated load.
                const Real held = own || ${staged} ? Real(values[own ? place : 0]) : 0, value = own ? held : 0;
                sum += ${weighted} ? (own ? Real(weights[d][n % width]) : 0) * value : value;
            }
        }

        // Reduce over the lanes, and store.
        sum = sum_over_lanes<lanes>(sum);
        if (threadIdx.x % lanes == 0 && row < n_pre)
            ${into}[(i64(b) * slices + slice) * n_pre + row] = ${type}(sum == 0 ? 0 : sum * scale);
    }
    checked.finish(bad_indices);
]]

local function from_table(plan, c, s, holes)
    local p = plan.p
    targets.declare_fault(plan)
    holes.depth, holes.weighted, holes.staged = depth(p, c), not p.shared, c.strategy == "staged"
    holes.load_weights = p.shared and {} or "weights[d] = load<Weights>(weight + at);"
    holes.targets = targets.vector(plan, "min(row, i64(n_pre - 1))")
    staging.kernel(plan, c, s, "gather", KERNEL(holes))
end

function op.plan(plan, p, c)
    if signature.is_unconnected(p) then
        targets.check(plan)
        return plan:fill("pre", 0)
    end
    local s, real = staging.shape(p, c, p.n_pre), signature.real(p)
    if s.slices > 1 then plan:buffer("partial", real, p.B * s.slices * p.n_pre) end
    local add = rawget(c, "sorted") and gather_layout.plan or from_table
    add(plan, c, s, {
        s = s, c = c, real = real, stage = s.stage, sum = p.n_conn > LONGEST_F32_SUM * c.lanes and "f64" or real,
        into = s.slices > 1 and "partial" or "pre", type = s.slices > 1 and "Real" or "dtype",
    })
    if s.slices == 1 then return end
    split_k.reduce(plan, {
        parts = "partial", type = real, elements = p.n_pre, into = "pre", matrices = p.B, each = s.slices,
    })
end

local REFERENCE = cuda [[
    f64 sum = 0;
    ${add}
    pre.data[position] = dtype(sum == 0 ? 0 : sum * ${scale});
]]

function op.reference(plan, p)
    local factors = signature.factors(p)
    local add = wiring.each_synapse(p, ("sum += %s * f64(post.data[b * n_post + t]);"):format(factors.weight))
    generator.include_drawn(plan)
    local body = REFERENCE { add = add, scale = factors.scale }
    plan:loop { name = "reference", over = { "b < B", "i < n_pre" }, body = body }
end

function op.sample(plan, p)
    sample.inputs(plan, "post", "weight")
    if p.has.layout then layout.reference(plan) end
end

function op.validate(plan, p)
    targets.validate(plan)
    if p.has.layout then layout.validate(plan) end
end

op.cost = { work = function(p) return sample.work(p, 1.0 * p.B * wiring.synapses(p), "post", "pre") end }

return op
