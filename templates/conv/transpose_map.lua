-- conv.transpose_map: transposed[n,v] is the m with neighbor[m,v] = n, or -1. With `repeats`, every row of a
-- voxel gets the entries of its lowest.
local cuda = require "lib.template"
local expr = require "lib.expr"
local limits = require "conv.limits"
local merge = require "conv.merge"
local sample_voxels = require "conv.sample_voxels"

local op = { api = 1, doc = "The map from inputs to outputs, for gradients and transposed convolutions" }

op.dims = {
    { "N", dynamic = true, max = limits.rows, like = "M", default = 100000, ragged = 331, doc = "input voxels" },
    { "M", dynamic = true, max = limits.rows, like = "N", default = 100000, ragged = 277, doc = "output voxels" },
    { "V", min = 1, max = limits.taps, default = 27, doc = "kernel taps" },
}

op.tensors = {
    { "neighbor", shape = "M, V", dtype = "i32" },
    merge.tensor("N", "in"),
    { "transposed", shape = "N, V", dtype = "i32", role = "out" },
}

op.space = { version = 1, knobs = { { "block", { 256, 512 }, doc = "threads" } } }

-- Unsigned, -1 is the greatest number. So where two rows claim an entry, the lower wins in any order.
local SCATTER = cuda [[
    const i64 entry = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    const u32 n = entry < M * V ? neighbor[entry] : ~0u;
    if (n + 1 > N) report(bad_index);
    if (n < N && atomic_min((u32*)transposed + u64(n) * V + entry % V, u32(entry / V)) != ~0u) report(shared_input);
]]

local SPREAD = cuda [[
    if (!repeats[2 * N]) return;
    for (i64 entry = blockIdx.x * blockDim.x + threadIdx.x; entry < N * V; entry += gridDim.x * blockDim.x) {
        const u32 first = repeats[entry / V * 2];
        if (first < entry / V) transposed[entry] = transposed[u64(first) * V + entry % V];
    }
]]

function op.plan(plan, p, c)
    plan:fill("transposed", 0xff)
    plan:fault("bad_index", { tensor = "neighbor", complaint = "has an entry that is neither -1 nor less than N" })
    plan:fault("shared_input", { tensor = "neighbor", complaint = "has one input twice under a tap, so no transpose" })
    local blocks = expr.ceil_div(p.M * p.V, c.block)
    plan:kernel { name = "conv_transpose_map", grid = blocks, block = c.block, body = SCATTER }
    if not p.has.repeats then return end
    local grid, block = merge.launch_shape(p, p.N * p.V)
    plan:kernel { name = "conv_spread_repeats", grid = grid, block = block, body = SPREAD }
end

function op.reference(plan)
    plan:fill("transposed", 0xff)
    plan:loop {
        name = "conv_transpose_map_reference",
        over = { "v < V" },
        body = cuda [[
            for (i64 m = M - 1; m >= 0; m--)
                if (neighbor(m, v) >= 0 && neighbor(m, v) < N) transposed(neighbor(m, v), v) = m;
            for (i64 n = 0; has_repeats && n < N; n++)
                if (repeats(n, 0) >= 0 && repeats(n, 0) < n) transposed(n, v) = transposed(repeats(n, 0), v);
        ]],
    }
end

function op.sample(plan)
    sample_voxels.map(plan, "neighbor", "N")
    merge.sample(plan, "N")
end

function op.validate(plan, p)
    merge.validate(plan, "N")
    plan:rule {
        tensor = "neighbor",
        over = { "m < M", "v < V" },
        broken = "neighbor(m, v) < -1 || neighbor(m, v) >= N",
        complaint = "is out of range: expected -1 or less than N",
    }
    plan:buffer("lowest", "u32", p.N * p.V)
    plan:fill("lowest", 0xff)
    plan:loop {
        name = "claim_entries",
        over = { "m < M", "v < V" },
        body = "if (u32(neighbor(m, v)) < N) atomic_min(&lowest[i64(neighbor(m, v)) * V + v], u32(m));",
    }
    plan:rule {
        tensor = "neighbor",
        over = { "m < M", "v < V" },
        broken = "u32(neighbor(m, v)) < N && lowest[i64(neighbor(m, v)) * V + v] != m",
        complaint = "is also under this tap of an earlier row, so the map has no transpose",
    }
end

op.cost = { cold = true, work = function(p) return { flops = 0, bytes = 4.0 * (p.M + p.N) * p.V } end }

return op
