-- Traces a standalone expression, and chooses which of its tensors' sizes are dynamic.
--
-- They are named after the axes of the call's tensor of highest rank: B, B2, B3 and so on.
local attribute = require "lib.core.attribute"
local attributes = require "lib.fuse.attributes"
local dtype = require "lib.dtype"
local errors = require "lib.errors"
local graph = require "lib.fuse.graph"
local infer = require "lib.fuse.infer"
local inputs = require "lib.fuse.inputs"
local lists = require "lib.lists"
local signature = require "lib.fuse.signature"

local dimensions = { NAMES = { "B", "B2", "B3", "B4", "B5", "B6", "B7", "B8" } }

local USUAL_ROWS, USUAL_COLUMNS, USUAL_EXTENT = 4096, 1024, 64
local SHORTEST_ROW, LONGEST_ROW = 33, 1 << 18 -- that may be dynamic
local RAGGED_ROW, RAGGED = 80, { 3, 23, 5 } -- the latter, of several leading dimensions

---The tensor whose axes are likeliest to be the call's: of the highest rank, and not stretched.
local function leader(tensors)
    local found = {}
    for _, arg in ipairs(tensors) do
        local shape = arg.shape or {}
        if #shape > #found or #shape == #found and found[1] == 1 then found = shape end
    end
    return found
end

---The widths of models have at most four significant bits, as 768 and 14,336 do. Such a row gains from being exact,
---and a length that keeps changing meets only eight of them each time that it doubles. Others, such as 2880, are told
---by a vector of weights.
local function may_vary(shape, axis, tensors, has_rows)
    local extent = shape[axis]
    if axis < #shape or axis == 1 or not has_rows then return axis == 1 or extent ~= 1 end
    for _, arg in ipairs(extent % 64 == 0 and tensors or {}) do
        if graph.same(arg.shape, { extent }) and dtype.is_float(arg.dtype) then return false end
    end
    return extent >= SHORTEST_ROW and extent <= LONGEST_ROW and extent // (extent & -extent) > 15
end

---Takes the dimensions out of the problem.
local function take_sizes(asked)
    local set = {}
    asked.settings = lists.filter(asked.settings, function(given)
        if not lists.has(dimensions.NAMES, given.name) or set[given.name] then return true end
        set[given.name] = attribute.read(asked.name, { given.name, type = "int", min = 0 }, given.text)
    end)
    return set
end

---Each dimension's size: as it is set, as a tensor shows it where `inputs` names it, or as the leader has it.
---@return table<string, integer> sizes
---@return table<string, boolean> short those that a tensor shows to be so
local function sizes_of(asked, set, tensors, first)
    local sizes, short = {}, {}
    for axis, dim in ipairs(dimensions.NAMES) do
        sizes[dim] = first[axis] or axis == 1 and USUAL_ROWS or USUAL_EXTENT
        short[dim] = not attributes.text(asked, "inputs") and sizes[dim] < SHORTEST_ROW
    end
    local stated = inputs.read(asked.name, attributes.text(asked, "inputs") or "", sizes, "f32")
    for _, arg in ipairs(tensors) do
        for axis, extent in ipairs(stated[arg.name] and stated[arg.name].shape or {}) do
            local size = sizes[extent] and arg.shape[axis]
            if size then sizes[extent], short[extent] = size, size < SHORTEST_ROW end
        end
    end
    for dim, size in pairs(set) do
        sizes[dim], short[dim] = size, false
    end
    return sizes, short
end

---A tensor's axes may line up with the leader's last ones, as in broadcasting, or with its first. Unless it
---`has_rows` it holds indices, and real tensors have an axis more.
local function guesses_for(first, sizes, tensors, has_rows)
    local function dim(declared, axis, own)
        local extent, name = declared.shape[axis], dimensions.NAMES[own]
        local lines_up = first[own] == extent and sizes[name] == extent
        return lines_up and may_vary(first, own, tensors, has_rows) and name or nil
    end
    local function trailing(declared, axis)
        local rank = #first + ((has_rows or dtype.is_integer(declared.dtype)) and 0 or 1)
        return dim(declared, axis, rank - #declared.shape + axis)
    end
    local name = (lists.find(tensors, function(arg) return arg.shape == first end) or {}).name
    return {
        trailing,
        function(declared, axis) return dim(declared, axis, axis) or trailing(declared, axis) end,
        function(declared, axis) return declared.name == name and dim(declared, axis, axis) or nil end,
    }
end

---Refuses a size or a dtype that no tensor has.
local function check_effect(asked, fusion, set, float)
    local function some(test) return lists.find(fusion.declared, test) end
    for dim, size in pairs(set) do
        if not fusion.dynamic[dim] and not some(function(tensor) return lists.has(tensor.shape or {}, size) end) then
            errors.refuse("%s: %s is %d, but no tensor has that dimension; name it in inputs, as in x:f32[%s,64]",
                asked.name, dim, size, dim)
        end
    end
    if float and not some(function(tensor) return tensor.dtype == float end) then
        errors.refuse("%s: dtype is %s, but every tensor has another of its own", asked.name, float)
    end
end

---The dynamic dimensions.
local function dims_of(fusion)
    local rows, dims, leading = {}, {}, 0
    for _, declared in ipairs(fusion.declared) do
        rows[declared.shape and declared.shape[2] and tostring(declared.shape[#declared.shape]) or 0] = true
    end
    for axis, name in ipairs(dimensions.NAMES) do
        if fusion.dynamic[name] then
            leading = leading + (rows[name] and 0 or 1)
            dims[#dims + 1] = {
                name, dynamic = true, default = axis == 1 and USUAL_ROWS or USUAL_EXTENT, always = true,
                ragged = rows[name] and RAGGED_ROW or RAGGED[leading] or 2,
            }
        end
    end
    if leading == 1 and not rows[dims[1][1]] then dims[1].ragged = nil end
    return dims
end

---The shape of the indices, if they choose rows of a table that led in vain, or that make the result, as in an
---embedding. They are then the better leader.
local function lookup(fusion, tensors)
    local result = fusion.main.graph.outputs[1]
    for _, node in ipairs(fusion.main.graph.nodes) do
        local source = node.op == "take" and node.axis == 1 and not node.along and node.args[2].source
        if source and source.shape[1] and (not fusion.dynamic.B or result and graph.same(node.shape, result.shape)) then
            return (lists.find(tensors, function(arg) return arg.name == source.name end) or {}).shape
        end
    end
end

---@class Standalone
---@field expression Expression
---@field is_input fun(name: string): boolean of the call's tensors
---@field taken string[]
---@field complete fun(traced: Traced)?

---Traces an op's expression.
---@param asked Asked
---@param spec Standalone
---@return Fusion
---@return DimSpec[]
function dimensions.infer(asked, spec)
    local tensors = lists.filter(asked.request.args, function(arg)
        return not (arg.scalar or arg.fault or arg.blank or signature.is_output(arg.name)) and spec.is_input(arg.name)
    end)
    local text = not spec.expression.first and attributes.text(asked, "dtype")
    local float = text and attribute.read(asked.name, attributes.dtype, text)
    for _, arg in ipairs(float and tensors or {}) do
        if dtype.is_float(arg.dtype) and arg.dtype ~= float then
            errors.refuse("%s: %s is %s but dtype is %s", asked.name, arg.name, arg.dtype, float)
        end
    end
    local set = take_sizes(asked)
    local function led_by(first, has_rows)
        local sizes, short = sizes_of(asked, set, tensors, first)
        local fusion = infer(asked, {
            expressions = { spec.expression }, dims = dimensions.NAMES, sizes = sizes, short = short,
            float = float or "f32", usual = function() return { "B", USUAL_COLUMNS } end,
            guesses = guesses_for(first, sizes, tensors, has_rows), taken = spec.taken, complete = spec.complete,
        })
        fusion.main = fusion.traced[spec.expression.attribute]
        return fusion
    end
    local fusion = led_by(leader(tensors), true)
    local indices = lookup(fusion, tensors)
    if indices then fusion = led_by(indices, false) end
    check_effect(asked, fusion, set, float)
    for dim, size in pairs(set) do
        if fusion.dynamic[dim] then table.insert(asked.settings, { name = dim, text = tostring(size) }) end
    end
    return fusion, dims_of(fusion)
end

return dimensions
