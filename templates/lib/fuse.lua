-- The vocabulary of array expressions, as docs/fuse.md lists it. An expression that is given as text has it for its
-- globals; a module gets the same with `local _ENV = require "lib.fuse"`.
local arithmetic = require "lib.fuse.arithmetic"
local array = require "lib.fuse.array"
local contraction = require "lib.fuse.contraction"
local graph = require "lib.fuse.graph"
local movement = require "lib.fuse.movement"
local operands = require "lib.fuse.operands"

local F = array.functions

for _, group in ipairs { arithmetic.functions, movement, contraction } do
    for name, of_nodes in pairs(group) do
        F[name] = array.lift(name, of_nodes)
    end
end

function F.softmax(x)
    local e = F.exp(x - F.reduce_max(x, -1, true))
    return e * (1 / F.reduce_sum(e, -1, true))
end

function F.rms_norm(x, weight, eps) return x * F.rsqrt(F.mean(x * x, -1, true) + eps) * weight end

---`follows[k][d]` is the axis of the result that axis d of operand k copies, or false for a whole one.
local function maps_of(follows, args, rank)
    return operands.list(follows, "follows", function(axes, k)
        return operands.list(axes, "an entry of follows", function(axis)
            return axis and operands.axis(axis, rank) or -1
        end, #args[k].shape)
    end, #args)
end

---@class Custom
---@field name string?
---@field body function of the operands, which gives the same whether they are tiles or whole arrays
---@field follows (integer|false)[][]? in place of the two rules
---@field pull (fun(tile: Tile, result: integer): Tile[]?, RefusalClass?)?
---@field push (fun(tiles: table<integer, Tile>, result: integer): Tile?, RefusalClass?)?

---Defines an operation with rules of its own.
---@param custom Custom
---@return function
local function define(custom)
    if type(custom) ~= "table" or type(custom.body) ~= "function" then error("custom takes a table with a body", 2) end
    local name = tostring(custom.name or "custom")
    local enclose = array.lift(name, function(args, results)
        local g = graph.current()
        args, g.customs[custom] = operands.list(args, "", operands.array), g.customs[custom] or #g.nodes
        return table.unpack(operands.list(results, "", function(result, i)
            local body = operands.array(result)
            return graph.add({
                op = "custom", args = args, shape = body.shape, dtype = body.dtype, weak = body.weak, expansion = body,
                custom = custom, result = i, maps = custom.follows and maps_of(custom.follows, args, #body.shape),
            }, g.customs[custom], body.id, i)
        end))
    end)
    return function(...) return enclose({ ... }, { custom.body(...) }) end
end

local vocabulary = {
    custom = define, require = require, math = math, string = string, table = table, ipairs = ipairs, pairs = pairs,
    type = type, tostring = tostring, tonumber = tonumber, assert = assert, error = error,
}
for name, f in pairs(F) do
    vocabulary[name] = f
end

return setmetatable(vocabulary, {
    __index = function(_, name) error(("unknown name '%s'"):format(tostring(name)), 2) end,
    __newindex = function(_, name) error(("'%s' is a global; make it local"):format(tostring(name)), 2) end,
})
