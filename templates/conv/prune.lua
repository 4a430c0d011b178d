-- conv.prune: the rows of coords that are to be kept, in order, and the map of one tap that gathers their features.
local compact = require "conv.compact"
local limits = require "conv.limits"
local sample_voxels = require "conv.sample_voxels"
local voxel = require "conv.voxel"

local op = { api = 1, doc = "The voxels that a mask keeps" }

op.dims = {
    { "N", dynamic = true, max = limits.rows, default = 100000, ragged = 1331, doc = "input voxels" },
    compact.capacity(function(p) return p.N end, 1237),
    { "D", min = 3, max = 4, default = 4, doc = "columns of coords: batch, x, y, z or x, y, z" },
}

op.tensors = {
    { "coords", shape = "N, D", dtype = "i32", vector = true, doc = "a negative batch marks padding" },
    { "keep", shape = "N", dtype = "bool" },
    { "neighbor", shape = "M, 1", dtype = "i32", role = "out", doc = "the row that each came from, or -1" },
    compact.tensors "M",
}

op.space = { version = 1, knobs = {} }

function op.plan(plan, p)
    local read = voxel.reader(p.tensors.coords) .. "(coords, item)"
    compact.plan(plan, {
        items = p.N, chosen = ("keep[item] && %s.batch >= 0"):format(read), voxel = read,
        note = "neighbor[place] = item;", pad = "neighbor[place] = -1;",
    })
end

local function kept(p)
    return {
        items = p.N, source = "keep", chosen = "keep(item) && (D == 3 || coords(item, 0) >= 0)",
        voxel = "Point::read<D>(coords, item)", note = "neighbor(place, 0) = item;", pad = "neighbor(place, 0) = -1;",
    }
end

function op.reference(plan, p) compact.reference(plan, kept(p)) end

function op.sample(plan)
    sample_voxels.coords(plan, "coords", "N", "D")
    plan:noise("keep", 0, 2)
end

function op.validate(plan, p) compact.validate(plan, kept(p)) end

op.cost = { work = function(p) return { flops = 0, bytes = p.N * (4.0 * p.D + 1) + 20.0 * p.M } end }

return op
