-- The faces of a bound call: its strings, its variables, and the views that an op's functions get.
local attribute = require "lib.core.attribute"
local errors = require "lib.errors"
local expr = require "lib.expr"
local settings = require "lib.core.settings"

---@class Problem Attributes and dimensions by name. Reading any other name is an error.
---@field has table<string, boolean> which tensors are present
---@field tensors table<string, Tensor>
---@field target Target
---@field [string] any

---@class Variable C's `struct variable`.
---@field name string
---@field kind "internal"|"dimension"|"bool"|"int"|"real"
---@field value number
---@field symbol Expr
---@field alias string?
---@field required boolean?
---@field nonfinite boolean?
---@field inferred boolean?
---@field min number
---@field max number
---@field low integer?
---@field high integer?

local faces = {}

local DEFAULT_RAGGED = 67

---@alias Sizing fun(dim: DimSpec, value: integer, call: Call): Int? what stands for a dynamic dimension

---@type Sizing
function faces.actual(_, value) return value end

---@type Sizing
function faces.bucket(dim, value) return expr.min(expr.ceil_pow2(value), dim.max or math.maxinteger) end

---The call's own kernels run at this size, so rows whose length it sets must stay as aligned as they are.
---@type Sizing
function faces.ragged(dim, value, call)
    local size = dim.ragged or math.max(dim.min or 0, math.min(DEFAULT_RAGGED, dim.max or DEFAULT_RAGGED))
    for _, tensor in ipairs(call.tensors) do
        local row = tensor.present and tensor.spec.dynamic_rows and tensor.shape[2] and tensor.shape[#tensor.shape]
        if expr.uses(row or 0, dim[1]) then size = size + (value - size) % tensor.best_align end
    end
    return size
end

---The call as a problem string. An attribute at a constant default, or equal to the one that it
---is `like`, is left out, so that keys outlive the addition of new attributes.
---@param call Call
---@param sizing Sizing
---@param with_scalars boolean?
---@return string
function faces.spell(call, sizing, with_scalars)
    local words, optional = { call.name }, {}
    for _, dim in ipairs(call.dims) do
        local value = not dim.absent and call.values[dim[1]] or nil
        if dim.dynamic then value = sizing(dim, value, call) end
        words[#words + 1] = value and ("%s=%d"):format(dim[1], value)
    end
    for _, specs in ipairs { call.attributes, with_scalars and call.scalars or nil } do
        for _, spec in ipairs(specs) do
            local text = attribute.write(spec, sizing == faces.ragged and spec.ragged or call.values[spec[1]])
            local constant = spec.like or spec.default ~= nil and type(spec.default) ~= "function"
            local usual = constant and attribute.write(spec, attribute.default(call.name, spec, call.values, {}))
            if text ~= usual and not call.unset[spec[1]] then
                words[#words + 1] = settings.format(spec[1], text)
            end
        end
    end
    for _, tensor in ipairs(call.tensors) do
        if tensor.present and tensor.spec.optional then optional[#optional + 1] = tensor.name end
    end
    words[#words + 1] = optional[1] and "with=" .. table.concat(optional, ",")
    return table.concat(words, " ")
end

---A tensor's strides if it is packed.
---@param shape Int[]
---@return Int[]
function faces.packed_strides(shape)
    local strides = {}
    for axis = #shape, 1, -1 do
        strides[axis] = axis == #shape and 1 or strides[axis + 1] * expr.max(shape[axis + 1], 1)
    end
    return strides
end

local function stride_variables(call, tensor, add)
    local shape = {}
    for axis, extent in ipairs(tensor.shape) do
        shape[axis] = expr.substitute(extent, call.values)
    end
    local strides, limits = faces.packed_strides(shape), tensor.spec.max_stride
    for axis = 1, #shape - 1 do
        local limit = limits
        if type(limits) == "table" then limit = limits[axis] end
        add(("%s_stride%d"):format(tensor.name, axis - 1), "internal", strides[axis], 0, limit)
    end
end

---Everything that may change between launches of one plan, in an order that the key alone decides.
---@param call Call
---@return Variable[] list
---@return table<string, Expr> symbols by name
function faces.variables(call)
    local list, symbols = {}, {}
    local function add(name, kind, value, min, max)
        min = min or (kind == "real" and -math.huge or math.mininteger)
        max = max or (kind == "real" and math.huge or math.maxinteger)
        symbols[name] = expr.variable(name, #list)
        list[#list + 1] = {
            name = name, kind = kind, value = value, symbol = symbols[name], required = call.unset[name],
            min = min, max = max, low = min, high = max,
        }
        return list[#list]
    end

    local align = add("align", "internal", call.values.align, call.values.align)
    if not call.texts.align then align.high = call.values.align end
    for _, dim in ipairs(call.dims) do
        local value = call.values[dim[1]]
        local variable = dim.dynamic and add(dim[1], "dimension", value, dim.min or 0, dim.max)
        if variable and call.texts[dim[1]] then
            variable.low, variable.high = value, value
        elseif variable then
            variable.high = faces.bucket(dim, value, call)
            variable.low = value <= 1 and 0 or expr.ceil_pow2(value) // 2 + 1
        end
    end
    for _, spec in ipairs(call.scalars) do
        local value = call.values[spec[1]]
        local variable = add(spec[1], spec.type, value == true and 1 or value or 0, spec.min, spec.max)
        variable.alias, variable.nonfinite, variable.inferred = spec.alias, spec.nonfinite, spec.inferred
    end
    for _, tensor in ipairs(call.tensors) do
        if tensor.present and tensor.spec.strided then stride_variables(call, tensor, add) end
    end
    return list, symbols
end

---The `p` that an op's functions receive. With no `sizing`, whatever may change between launches
---is an expression, so that nothing can come to depend on its value.
---@param call Call
---@param target Target?
---@param sizing Sizing?
---@return Problem
function faces.view(call, target, sizing)
    local p = {}
    p.target, p.tensors = target, {}
    for name, value in pairs(call.values) do
        p[name] = value
    end
    for _, variable in ipairs((faces.variables(call))) do
        if not sizing and variable.name ~= "align" then p[variable.name] = variable.symbol end
    end
    for _, dim in ipairs(call.dims) do
        if sizing and dim.dynamic then p[dim[1]] = sizing(dim, p[dim[1]], call) end
    end
    for _, tensor in ipairs(call.tensors) do
        local seen = {}
        for field, value in pairs(tensor) do
            seen[field] = value
        end
        seen.shape = {}
        for axis, extent in ipairs(tensor.shape) do
            seen.shape[axis] = expr.substitute(extent, p)
        end
        p.tensors[tensor.name] = seen
    end
    errors.strict(p.tensors, "tensor")
    return errors.strict(p, "attribute or dimension")
end

return faces
