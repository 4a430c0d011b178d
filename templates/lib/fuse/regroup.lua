-- Carries a tile across a row-major reshape, in either direction.
local expr = require "lib.expr"
local graph = require "lib.fuse.graph"
local tile = require "lib.fuse.tile"

---The axes of a shape that are not of size 1.
local function proper_axes(shape)
    local axes = {}
    for d, extent in ipairs(shape) do
        axes[#axes + 1] = extent ~= 1 and d or nil
    end
    return axes
end

---Cuts two shapes into the smallest groups of consecutive axes that have as many elements.
local function groups(from, to)
    local known, other, found = proper_axes(from), proper_axes(to), {}
    while known[1] do
        local group = { known = { table.remove(known, 1) }, other = { table.remove(other, 1) } }
        local a, b = from[group.known[1]], to[group.other[1]]
        while a ~= b do
            local side, axes, shape = group.other, other, to
            if a < b then side, axes, shape = group.known, known, from end
            side[#side + 1] = table.remove(axes, 1)
            if a < b then a = a * shape[side[#side]] else b = b * shape[side[#side]] end
        end
        found[#found + 1] = group
    end
    return found
end

---The group's part of a tile as one run in row-major order, or nil and an extent that it should have spanned.
local function as_run(ix, spans, shape, axes)
    local run, stride, broken = { first = 0, count = 1, grain = 1 }, 1, nil
    for i = #axes, 1, -1 do
        local span, extent = spans[axes[i]], shape[axes[i]]
        if broken and span.count ~= 1 then return nil, broken end
        if not broken and tile.is_whole(ix, span, extent) then
            run.count = stride * extent
        else
            if not broken then run.count, run.bound, run.grain = stride * span.count, span.bound, stride end
            run.first, broken = ix(run.first + span.first * stride), broken or extent
        end
        stride = stride * extent
    end
    return run
end

---Lays a run over the group's other side. Returns the extent that is in the way, if any is.
local function lay_out(ix, run, shape, axes, into)
    local first, count, bound, grain = run.first, run.count, run.bound, run.grain
    for i = #axes, 2, -1 do
        local extent, multiple = shape[axes[i]], ix:multiple(first)
        if (bound and grain or count) % extent == 0 and multiple % extent == 0 then
            into[axes[i]], count, grain = tile.whole(extent), count // extent, grain // extent
        elseif extent % count == 0 and multiple % count == 0 then
            into[axes[i]] = { first = ix(first % extent), count = count, bound = bound and ix(bound * grain) }
            count, bound = 1, nil
        else
            return extent
        end
        first = ix(first // extent)
    end
    into[axes[1]] = { first = first, count = count, bound = bound and ix(bound * grain) }
end

---@param ix Index
---@param spans Tile of an array of shape `from`
---@param from Int[]
---@param to Int[]
---@return Tile? spans of the same elements in shape `to`
---@return integer? extent if they are no box there: what the block should be a multiple of
return function(ix, spans, from, to)
    local result = {}
    for d, extent in ipairs(to) do
        result[d] = tile.whole(expr.max(extent, 1))
    end
    for _, group in ipairs(graph.volume(from) > 0 and groups(from, to) or {}) do
        if #group.known == 1 and #group.other == 1 then
            result[group.other[1]] = spans[group.known[1]]
        else
            local run, obstacle = as_run(ix, spans, from, group.known)
            obstacle = obstacle or lay_out(ix, run, to, group.other, result)
            if obstacle then return nil, obstacle end
        end
    end
    return result
end
