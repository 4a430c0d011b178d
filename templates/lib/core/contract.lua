-- A bound call as generator/binding.c reads it: all that C needs to check a launch without Lua.
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local faces = require "lib.core.call"
local tolerances = require "lib.tolerances"

local function tolerance(op, p, tensor, compare_as)
    if not dtype.is_float(compare_as) then return 0 end
    if type(op.tolerance) == "function" then return op.tolerance(p, tensor) end
    return (op.tolerance or {})[compare_as] or tolerances.ROUNDED[compare_as]
end

local function slot(call, p, declared)
    local tensor, axes = p.tensors[declared.name], {}
    for axis, extent in ipairs(tensor.shape) do
        local variable, offset = expr.as_offset(extent)
        axes[axis] = {
            label = tostring(declared.shape[axis]),
            extent = extent,
            defines = variable and variable.index or -1,
            offset = offset or 0,
        }
    end
    local first_stride = rawget(p, tensor.name .. "_stride0")
    local compare_as = tensor.spec.compare_as or tensor.dtype
    return {
        name = tensor.name,
        role = tensor.role,
        dtype = tensor.dtype,
        axes = axes,
        strides = first_stride and first_stride.index or -1,
        least_align = tensor.least_align,
        best_align = tensor.best_align,
        sampled = tensor.spec.sampled,
        changing = tensor.spec.changing,
        may_alias = tensor.spec.may_alias,
        single = tensor.spec.single,
        compare_as = compare_as,
        tolerance = tolerance(call.op, p, tensor, compare_as),
    }
end

local function mean_log_bucket(call)
    local sum, count = 0, 0
    for _, dim in ipairs(call.dims) do
        if dim.dynamic then
            local bucket = faces.bucket(dim, call.values[dim[1]], call) --[[@as integer]]
            sum, count = sum + math.log(bucket, 2), count + 1
        end
    end
    return sum / math.max(count, 1)
end

local function is_empty(call)
    for _, dim in ipairs(call.dims) do
        if dim.dynamic and call.values[dim[1]] == 0 then return true end
    end
    return false
end

---@param call Call
---@return table
return function(call)
    local p, slots = faces.view(call), {}
    for _, tensor in ipairs(call.tensors) do
        if tensor.present then slots[#slots + 1] = slot(call, p, tensor) end
    end
    return {
        op = call.name,
        problem = faces.spell(call, faces.actual, true),
        key = faces.spell(call, faces.bucket),
        family = faces.spell(call, function() return nil end),
        ragged = faces.spell(call, faces.ragged, true),
        config = call.texts.config,
        scale = mean_log_bucket(call),
        sized = call.sized,
        empty = is_empty(call),
        deterministic = call.values.deterministic,
        cold = call.op.cost.cold,
        space_version = call.op.space.version,
        variables = (faces.variables(call)),
        tensors = slots,
    }
end
