-- conv.transpose_map: transposed[n,v] is the m with neighbor[m,v] = n, or -1.
local cuda = require "lib.template"
local expr = require "lib.expr"
local limits = require "conv.limits"
local terrain = require "conv.terrain"

local op = { api = 1, doc = "The map from inputs to outputs, for gradients and transposed convolutions" }

op.dims = {
    { "N", dynamic = true, max = limits.rows, like = "M", default = 100000, ragged = 331, doc = "input voxels" },
    { "M", dynamic = true, max = limits.rows, like = "N", default = 100000, ragged = 277, doc = "output voxels" },
    { "V", min = 1, max = limits.taps, default = 27, doc = "kernel taps" },
}

op.tensors = {
    { "neighbor", shape = "M, V", dtype = "i32" },
    { "transposed", shape = "N, V", dtype = "i32", role = "out" },
}

op.space = { version = 1, knobs = { { "block", { 256, 512 }, doc = "threads" } } }

-- Unsigned, -1 is the greatest number. So where two rows claim an entry, the lower wins in any order.
local SCATTER = cuda [[
    const i64 entry = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    const u32 n = entry < M * V ? neighbor[entry] : ~0u;
    if (n < N) atomic_min((u32*)transposed + u64(n) * V + entry % V, u32(entry / V));
]]

function op.plan(plan, p, c)
    plan:fill("transposed", 0xff)
    local blocks = expr.ceil_div(p.M * p.V, c.block)
    plan:kernel { name = "conv_transpose_map", grid = blocks, block = c.block, body = SCATTER }
end

function op.reference(plan)
    plan:fill("transposed", 0xff)
    plan:loop {
        name = "conv_transpose_map_reference",
        over = { "v < V" },
        body = cuda [[
            for (i64 m = M - 1; m >= 0; m--)
                if (neighbor(m, v) >= 0 && neighbor(m, v) < N) transposed(neighbor(m, v), v) = m;
        ]],
    }
end

function op.sample(plan) terrain.map(plan, "neighbor", "N") end

function op.validate(plan, p)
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
