-- Reads what an expression passes to an operation. Axes count from 0, or back from -1, and come out as Lua's indices.
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local graph = require "lib.fuse.graph"

local operands = {}

local function is_node(value) return type(value) == "table" and rawget(value, "args") ~= nil end

local function kind(value)
    if is_node(value) then return ("an array %s%s"):format(value.dtype, graph.text(value.shape)) end
    return type(value) == "table" and "a table" or type(value) == "function" and "a function" or tostring(value)
end

---@param value any an array or a number
---@return Node
function operands.array(value)
    if is_node(value) then return value end
    if type(value) ~= "number" then graph.fail("expected an array or a number, not %s", kind(value)) end
    local type = math.type(value) == "float" and "f32" or value >= -(1 << 31) and value < 1 << 31 and "i32" or "i64"
    return graph.add({ op = "literal", args = {}, shape = {}, value = value, dtype = type, weak = type ~= "i64" },
        ("%q"):format(value))
end

---@param value any a whole number, or an integer array of rank 0
---@return Node
function operands.start(value)
    local node = operands.array(type(value) == "number" and math.tointeger(value) or value)
    if node.shape[1] or dtype.is_float(node.dtype) then
        graph.current().wants_integer = node
        graph.fail("expected a single integer, not %s", kind(value))
    end
    return node
end

---@param value any
---@param what string
---@param low integer
---@param high integer?
---@return integer
function operands.integer(value, what, low, high)
    local integer = type(value) == "number" and math.tointeger(value)
    if integer and integer >= low and integer <= (high or (1 << 48)) then return integer end
    local range = high and ("%d to %d"):format(low, high) or low
    return graph.fail("%s is %s; expected a whole number from %s", what, kind(value), range)
end

---@generic T
---@param value any a list; anything else stands for a list of itself
---@param what string
---@param read fun(item: any, i: integer): T
---@param length integer? that it must have
---@return T[]
function operands.list(value, what, read, length)
    if value == nil then graph.fail("%s is missing", what) end
    if type(value) ~= "table" or is_node(value) then value = { value } end
    if length and #value ~= length then graph.fail("%s has %d entries; expected %d", what, #value, length) end
    local list = {}
    for i = 1, #value do
        list[i] = read(value[i], i)
    end
    return list
end

---@param value any
---@param rank integer
---@return integer
function operands.axis(value, rank)
    if rank == 0 then graph.fail "an array of rank 0 has no axes" end
    return operands.integer(value, "an axis", -rank, rank - 1) % rank + 1
end

---@param value any
---@param what string
---@param rank integer
---@param length integer?
---@return integer[] axes
---@return table<integer, integer> place of each axis among them
function operands.axes(value, what, rank, length)
    local place = {}
    return operands.list(value, what, function(item, i)
        local axis = operands.axis(item, rank)
        place[axis] = not place[axis] and i or graph.fail("%s has axis %d twice", what, axis - 1)
        return axis
    end, length), place
end

---@param value any
---@param least integer? 0 unless given
---@return Int[]
function operands.shape(value, least)
    return operands.list(value, "the shape", function(extent)
        return expr.is_symbolic(extent) and extent or operands.integer(extent, "an extent", least or 0)
    end)
end

---The dtype of a result, much as in PyTorch.
---@param nodes Node[]
---@return string dtype
---@return boolean weak
function operands.promote(nodes)
    local function rank(node)
        return (dtype.is_float(node.dtype) and 4 or node.dtype == "bool" and 0 or 2) + (node.weak and 0 or 1)
    end
    local first, result = nodes[1], nodes[1].dtype
    for _, node in ipairs(nodes) do
        if rank(node) > rank(first) then
            first, result = node, node.dtype
        elseif rank(node) == rank(first) and node.dtype ~= result and dtype.is_float(result) then
            result = (result == "f64" or node.dtype == "f64") and "f64" or "f32"
        elseif rank(node) == rank(first) and node.dtype ~= result then
            local function small(name) return name == "i32" or dtype.size[name] < 4 end
            result = small(result) and small(node.dtype) and "i32" or "i64"
        end
    end
    local weak = true
    for _, node in ipairs(nodes) do
        weak = weak and node.weak == true
    end
    return result, weak or (first.weak == true and dtype.is_float(result))
end

return operands
