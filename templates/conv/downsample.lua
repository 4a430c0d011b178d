-- conv.downsample: the distinct floor(xyz / stride) of each batch, in order of first appearance, and then
-- rows of -1.
local chain_voxels = require "conv.chains"
local compact = require "conv.compact"
local cuda = require "lib.template"
local hash_table = require "conv.hash_table"
local limits = require "conv.limits"
local sample_voxels = require "conv.sample_voxels"
local voxel = require "conv.voxel"
local window = require "conv.window"

local op = { api = 1, doc = "The voxels of a coarser grid, for a strided convolution's outputs" }

op.attributes = {
    window.triple("stride", 2, "input cells to an output cell"),
    { "capped", type = "bool", default = false, doc = "out_coords has M rows, and not N" },
}

op.dims = {
    { "N", dynamic = true, max = limits.rows, default = 100000, ragged = 1331, doc = "input voxels" },
    compact.capacity(function(p) return p.N end, 1237),
    { "D", min = 3, max = 4, default = 4, doc = "columns of coords: batch, x, y, z or x, y, z" },
}

function op.tensors(p)
    return {
        { "coords", shape = "N, D", dtype = "i32", vector = true, doc = "a negative batch marks padding" },
        compact.tensors(p.capped and "M" or "N"),
    }
end

op.space = hash_table.space

local CELL = cuda [[
    const Voxel v = ${read}(coords, item);
    auto cell = [](i32 at, i32 size) { return at < 0 ? ~(~at / size) : at / size; };
    return {v.batch, cell(v.x, ${p.stride.1}), cell(v.y, ${p.stride.2}), cell(v.z, ${p.stride.3})};
]]

function op.plan(plan, p, c)
    hash_table.insert(plan, c, { key = CELL { p = p, read = voxel.reader(p.tensors.coords) } })
    compact.plan(plan, {
        items = p.N, chosen = hash_table.lowest "item" .. " == item", voxel = "key_of(coords, item)", block = c.block,
    })
end

local function firsts(plan, p)
    local cell, lowest = chain_voxels(plan, { cell = p.stride })
    return { items = p.N, source = "coords", chosen = lowest "item" .. " == item", voxel = cell "item" }
end

function op.reference(plan, p) compact.reference(plan, firsts(plan, p)) end

function op.sample(plan) sample_voxels.coords(plan, "coords", "N", "D") end

function op.validate(plan, p)
    if p.capped then compact.validate(plan, firsts(plan, p)) end
end

op.cost = {
    cold = true,
    work = function(p) return { flops = 0, bytes = 4.0 * (p.N * p.D + p.tensors.out_coords.shape[1] * 4) } end,
}

return op
