-- The attributes of an op that takes expressions. They stand apart so that a call with none need not load the fuser.
local errors = require "lib.errors"
local settings = require "lib.core.settings"

local attributes = {}

---@type AttributeSpec, AttributeSpec, AttributeSpec
attributes.epilogue, attributes.inputs, attributes.graph =
    { "epilogue", type = "text", default = "", doc = "a Lua function of the sums, or its name" },
    { "inputs", type = "text", default = "", doc = "the expressions' parameters, such as x:bf16[B,4096],eps:real" },
    { "graph", type = "text", default = "", doc = "a hash of what they compute, which Kiln sets" }

---@type AttributeSpec
attributes.dtype = {
    "dtype", type = "dtype", values = { "f32", "f16", "bf16", "f64" }, default = "f32",
    doc = "of the inputs that nothing else describes",
}

---The text of a setting, whatever the case of its name, unless it is absent or empty.
---@param asked Asked
---@param name string
---@return string?
function attributes.text(asked, name)
    for _, setting in ipairs(asked.settings) do
        if settings.resolve(setting.name, { name }) then return setting.text ~= "" and setting.text or nil end
    end
end

---Refuses the settings that describe an expression, if a host has none.
---@param asked Asked
---@param hooks string[] the attributes that may hold one
function attributes.check_hooks(asked, hooks)
    for _, hook in ipairs(hooks) do
        if attributes.text(asked, hook) then return end
    end
    for _, name in ipairs { "inputs", "graph" } do
        if attributes.text(asked, name) then
            errors.refuse("%s: %s is set, but there is no %s for it to describe", asked.name, name,
                table.concat(hooks, " or "))
        end
    end
end

return attributes
