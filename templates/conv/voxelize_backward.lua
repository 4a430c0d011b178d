-- conv.voxelize_backward: a point gets its share of its voxel's gradient, or that of its own place in the voxel.
local cuda = require "lib.template"
local expr = require "lib.expr"
local points = require "conv.points"
local traffic = require "lib.traffic"

local op = { api = 1, doc = "The gradient of conv.voxelize's features" }

local THREADS = 256
local COMPLAINT = "is neither -1 nor a row of grad_features"

op.attributes, op.dims = { points.dtype, points.keep }, points.dims

function op.tensors(p)
    return {
        { "grad_features", shape = points.features(p) },
        { "point_voxel", shape = "N", dtype = "i32" },
        { "sizes", shape = "M", dtype = "i32" },
        { "point_rank", shape = "N", dtype = "i32" },
        { "grad_points", shape = "N, F", role = "out" },
    }
end

op.space = { version = 1, knobs = {} }

local KERNEL = cuda [[
    constexpr u32 keep = ${p.keep};
    const i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x, n = at / F;
    if (n >= N) return;
    const i64 voxel = u32(point_voxel[n]);
    if (u32(voxel + 1) > M) report(bad_voxel);
    if (voxel >= M || (keep && u32(point_rank[n]) >= keep)) grad_points[at] = 0;
    else if (keep) grad_points[at] = grad_features[(voxel * keep + point_rank[n]) * F + at % F];
    else grad_points[at] = grad_features[voxel * F + at % F] / sizes[voxel];
]]

function op.plan(plan, p)
    plan:fault("bad_voxel", { tensor = "point_voxel", complaint = "has an entry that " .. COMPLAINT })
    local grid = expr.ceil_div(p.N * p.F, THREADS)
    plan:kernel { name = "conv_voxelize_backward", grid = grid, block = THREADS, body = KERNEL { p = p } }
end

local REFERENCE = cuda [[
    const i64 voxel = point_voxel(n), rank = point_rank(n);
    grad_points(n, f) = voxel < 0 || voxel >= M ? 0 : ${gradient};
]]

function op.reference(plan, p)
    local gradient = p.keep == 0 and "f64(grad_features(voxel, f)) / sizes(voxel)"
        or ("rank >= 0 && rank < %d ? grad_features(voxel, rank, f) : 0"):format(p.keep)
    plan:loop { name = "reference", over = { "n < N", "f < F" }, body = REFERENCE { gradient = gradient } }
end

function op.sample(plan, p)
    plan:noise("grad_features", -1, 1)
    plan:noise("sizes", 1, 9)
    plan:noise("point_rank", 0, p.keep + 2)
    plan:loop { name = "sample_voxels", over = { "n < N" }, body = "point_voxel(n) = i64(mix(n) % (M + 1)) - 1;" }
end

function op.validate(plan)
    local broken = "point_voxel(n) < -1 || point_voxel(n) >= M"
    plan:rule { tensor = "point_voxel", over = { "n < N" }, broken = broken, complaint = COMPLAINT }
end

op.cost = { work = traffic.work }

return op
