-- The tables that `kiln ops` prints. A record is its section, then columns and their texts in turn.
local attribute = require "lib.core.attribute"
local registry = require "lib.core.registry"
local space = require "lib.core.space"

local describe = {}

local function recorder()
    local records = {}
    return { records = records }, function(...) records[#records + 1] = { texts = { ... } } end
end

---@return table
function describe.all()
    local reply, add = recorder()
    for name, found in pairs(registry.all()) do
        add("ops", "name", name, "about", found.op and (found.op.doc or "") or "broken: " .. found.broken)
    end
    return reply
end

local function describe_tensor(spec, add)
    local notes = {}
    for _, flag in ipairs { "optional", "opaque", "strided" } do
        notes[#notes + 1] = spec[flag] and flag or nil
    end
    add("tensors", "name", spec[1], "role", spec.role or "in", "dtype", spec.opaque and "u8" or spec.dtype or "dtype",
        "shape", "[" .. (spec.shape or "bytes") .. "]", "notes", table.concat(notes, ", "), "about", spec.doc or "")
end

local function describe_attribute(call, section, spec, add)
    local default = spec.default == nil and spec.type ~= "dtype" and ""
        or attribute.write(spec, attribute.default(call.name, spec, call.values, {}))
    add(section, "name", spec[1], "takes", attribute.expected(spec), "default", default, "about", spec.doc or "")
end

---@param call Call
---@return table
function describe.op(call)
    local reply, add = recorder()
    add("ops", "name", call.name, "about", call.op.doc or "")
    for _, tensor in ipairs(call.tensors) do
        describe_tensor(tensor.spec, add)
    end
    local dims = call.op.dims
    for _, dim in ipairs(type(dims) == "table" and dims or dims(call.values)) do
        local kind = (dim.dynamic and "dynamic" or "exact") .. (dim.optional and ", optional" or "")
        add("dimensions", "name", dim[1], "kind", kind,
            "range", ("%d..%s"):format(dim.min or 0, dim.max or ""), "about", dim.doc or "")
    end
    for _, spec in ipairs(call.op.attributes or {}) do
        describe_attribute(call, "attributes", spec, add)
    end
    for _, spec in ipairs(call.scalars) do
        describe_attribute(call, "scalars", spec, add)
    end
    for _, knob in ipairs(call.op.space.knobs) do
        add("knobs", "name", knob[1], "values", table.concat(space.value_names(knob), ", "), "about", knob.doc or "")
    end
    return reply
end

return describe
