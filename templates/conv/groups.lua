-- Grouped and depthwise convolutions. Groups that are whole tiles wide go through the implicit GEMM, where each tile
-- reads its own group's channels. Narrower ones would waste the tensor cores, so they take direct.lua and no knobs.
local errors = require "lib.errors"
local limits = require "conv.limits"
local lists = require "lib.lists"
local only = require "lib.only"

local groups = {}

local LEAST_TILE = 16

---@type AttributeSpec
groups.attribute = {
    "groups", type = "int", min = 1, max = limits.channels, default = 1,
    doc = "of channels, each of which is a convolution of its own",
}

---The shape of the weights.
---@param p Problem
---@return string
function groups.weight_shape(p) return p.groups == 1 and "Co, V, Ci" or "Co, V, Ci // groups" end

---@param op string
---@param p Problem
function groups.check(op, p)
    if p.Ci % p.groups == 0 and p.Co % p.groups == 0 then return end
    errors.refuse("%s: groups is %d; expected a divisor of Ci=%d and Co=%d", op, p.groups, p.Ci, p.Co)
end

---@param p Problem
---@return boolean
function groups.are_tiled(p)
    return p.groups == 1 or p.Ci % (p.groups * LEAST_TILE) == 0 and p.Co % (p.groups * LEAST_TILE) == 0
end

---The space and the plan for groups of any width.
---@param space Space for tiles, as is the next
---@param tiled fun(plan: Plan, p: Problem, c: Config)
---@param direct fun(plan: Plan, p: Problem)
---@return Space
---@return fun(plan: Plan, p: Problem, c: Config)
function groups.either(space, tiled, direct)
    local function for_tiles(knob) return only(knob, function(_, p) return groups.are_tiled(p) end) end
    return {
        version = space.version,
        knobs = lists.map(space.knobs, for_tiles),
        legal = function(p, c)
            if groups.are_tiled(p) then return space.legal(p, c) end
            return true
        end,
        estimate = function(p, c) return groups.are_tiled(p) and space.estimate(p, c) or 0 end,
    }, function(plan, p, c) (groups.are_tiled(p) and tiled or direct)(plan, p, c) end
end

return groups
