-- Decides whether a matrix product's prologue and epilogue run inside its kernel, or as kernels of their own.
local Hook = require "lib.fuse.hook"
local Schedule = require "lib.fuse.stages"
local attributes = require "lib.fuse.attributes"
local errors = require "lib.errors"
local graph = require "lib.fuse.graph"
local lists = require "lib.lists"
local propagate = require "lib.fuse.propagate"
local saved = require "lib.fuse.saved"
local signature = require "lib.fuse.signature"
local tile = require "lib.fuse.tile"

---@class Fusion
---@field epilogue Hook?
---@field sums string? the dtype in which they are saved for a gradient
---@field prologue Hook? if it can work on the operand's tiles
---@field prologue_pass Stage[]? that write all of the operand to the workspace instead

local placement = { OPERAND = "new_operand" }

local function reads_in_place(stage, host)
    local own = tile.key(stage.ix, stage.point, host.shape)
    for _, read in ipairs(stage.reads) do
        if read.node == host and tile.key(stage.ix, read.point, host.shape) ~= own then return false end
    end
    return not stage.indexed[host]
end

---Whether pushing takes the elements of the frame to as many different places, all within the array.
local function is_one_to_one(ix, frame, point, placed)
    local own = {}
    for d, span in ipairs(point) do
        own[span.first] = frame[d]
    end
    for d, span in ipairs(placed.tile) do
        local extent = placed.node.shape[d]
        local within = own[span.first] == extent or ix:at_most(0, span.first) and ix:at_most(span.first + 1, extent)
        if span.count ~= 1 or not within then return false end
    end
    return graph.volume(placed.node.shape) == graph.volume(frame)
end

local function node_of(output) return output.node end

---The stages that a hook needs first, unless one of them needs the host's value.
local function independent(schedule, host)
    local before = schedule:earlier()
    return not lists.find(before, function(earlier) return earlier.memory[host] end) and before or nil
end

---An epilogue runs on the sums in registers if each of them completes one element of every output, and needs no other.
local function inline_epilogue(traced, outputs)
    local schedule, host, places = Schedule.new("epilogue", traced.real), traced.host, nil
    local function place(ix, point)
        places = propagate.push(ix, { { node = host, tile = point } }, lists.map(outputs, node_of))
        for _, placed in ipairs(places or {}) do
            if not is_one_to_one(ix, host.shape, point, placed) then places = nil end
        end
        return places or {}
    end
    local stage = schedule:stage { shape = host.shape, targets = outputs, hosted = true, place = place }
    local before = independent(schedule, host)
    if not (before and places and reads_in_place(stage, host)) then return nil end
    return Hook.new { stage = stage, host = host, places = places, before = before, after = {} }
end

---So does one whose every element takes a sum from each half of a row, at its own place in both, as SwiGLU does.
local function paired_epilogue(traced, outputs)
    local schedule, host, shape = Schedule.new("epilogue", traced.real), traced.host, lists.copy(traced.host.shape)
    local half, targets, places, keys = shape[#shape] // 2, {}, {}, {}
    if half == 0 or shape[#shape] % 2 == 1 then return nil end
    shape[#shape] = half
    for _, output in ipairs(outputs) do
        if not output.optional and not graph.same(output.node.shape, shape) then return nil end
        targets = lists.join(targets, { output, output.optional and output or nil }) -- both halves are saved
    end
    local function place(ix, point)
        local other = lists.join(lists.copy(point, 1, #point - 1), { tile.shift(ix, point[#point], half) })
        keys = { tile.key(ix, point, host.shape), tile.key(ix, other, host.shape) }
        places = lists.map(targets, function(target, i)
            return { node = target.node, tile = targets[i - 1] == target and other or point }
        end)
        return places
    end
    local stage = schedule:stage { shape = shape, targets = targets, hosted = true, place = place }
    local before = independent(schedule, host)
    for _, read in ipairs(stage.reads) do
        if read.node == host and not lists.has(keys, tile.key(stage.ix, read.point, host.shape)) then return nil end
    end
    if not before or stage.custom or stage.indexed[host] then return nil end
    return Hook.new { stage = stage, host = host, places = places, pairs = true, before = before, after = {} }
end

---Any other has the sums stored in f32, and follows as kernels of its own.
local function separate_epilogue(traced, outputs)
    local schedule, host = Schedule.new("epilogue", traced.real), traced.host
    local targets = { { node = host, memory = host.memory } }
    local stage = schedule:stage { shape = host.shape, targets = targets, hosted = true }
    local places, after = { { node = host, tile = stage.point } }, schedule:all(traced.graph, outputs)
    return Hook.new { stage = stage, host = host, places = places, before = {}, after = after }
end

local function settle_prologue(name, fusion, float)
    local traced = fusion.traced.prologue
    local host, results = traced.host, traced.graph.outputs
    if results[2] or graph.text(results[1].shape) ~= graph.text(host.shape) then
        errors.refuse("%s: prologue must return one array of the shape of %s, %s", name, host.name,
            graph.text(host.shape))
    end
    local memory = { symbol = placement.OPERAND, dtype = float, shape = host.shape }
    local targets = { { node = results[1], memory = memory } }
    local schedule = Schedule.new("prologue", traced.real)
    local stage = schedule:stage { shape = host.shape, targets = targets, hosted = true }
    if reads_in_place(stage, host) then
        fusion.prologue = Hook.new { stage = stage, host = host, pads = true, before = schedule:earlier(), after = {} }
    end
    fusion.prologue_pass, traced.outputs = Schedule.new("prologue", traced.real):all(traced.graph, targets), targets
end

---@param asked Asked
---@param fusion Fusion
---@param float string the host's dtype
---@param strided boolean whether its results may be
---@param pairs_ boolean? whether it can pair columns
---@return Output[] the optional one, for the sums that a gradient may need
function placement.settle(asked, fusion, float, strided, pairs_)
    local traced = fusion.traced.epilogue
    fusion.sums = saved.dtype_of_sums(traced, float)
    local memory = { symbol = saved.SUMS, tensor = saved.SUMS, dtype = fusion.sums, shape = traced.host.shape }
    local offers = { attributes.text(asked, "epilogue") and { node = traced.host, memory = memory, optional = true } }
    local taken = signature.has(asked, saved.SUMS) and offers or {}
    fusion.outputs = lists.join(signature.outputs(traced, float, strided), taken)
    for attribute, each in pairs(fusion.traced) do
        if each.graph.stores[1] then errors.refuse("%s: %s cannot swap; only fuse can", asked.name, attribute) end
    end
    fusion.epilogue = signature.insist(asked, "epilogue", function()
        return inline_epilogue(traced, fusion.outputs) or pairs_ and paired_epilogue(traced, fusion.outputs)
            or separate_epilogue(traced, fusion.outputs)
    end)
    if fusion.traced.prologue then
        signature.insist(asked, "prologue", function() return settle_prologue(asked.name, fusion, float) or true end)
    end
    return offers
end

return placement
