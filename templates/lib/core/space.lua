-- An op's search space: reading, writing, enumerating and ranking its configs.
-- A config is spelt "tile_m=128,stages=3", with its knobs in the order of their declaration.
local errors = require "lib.errors"
local faces = require "lib.core.call"
local settings = require "lib.core.settings"

---@class Knob
---@field [1] string its name
---@field [2] (integer|string|boolean)[] its values
---@field when (fun(c: Config, p: Problem): boolean)? of the knobs before it; where false, a config lacks this one
---@field tried (fun(c: Config, p: Problem): any[])? those of its values that are worth a search, in this bucket
---@field doc string?

---@class Space
---@field version integer raised whenever a knob changes its meaning, which retires stored winners
---@field knobs Knob[]
---@field legal (fun(p: Problem, c: Config): any, string?)? false or nil, and the reason, rules a config out
---@field estimate (fun(p: Problem, c: Config): number)? lower is better
---@field needs_timing (fun(p: Problem, c: Config): boolean)? a search may choose it, but it is not the default
---@field repeatable (fun(p: Problem, c: Config): boolean)? the same input gives the same bits

---@alias Config table<string, any>

local space = {}

local function applies(knob, config, p) return (not knob.when or knob.when(config, p)) and true or false end

local function spell(knobs, config)
    local parts = {}
    for _, knob in ipairs(knobs) do
        local value = rawget(config, knob[1])
        if value ~= nil then parts[#parts + 1] = knob[1] .. "=" .. tostring(value) end
    end
    return table.concat(parts, ",")
end

---@param knob Knob
---@return string[]
function space.value_names(knob)
    local names = {}
    for i, value in ipairs(knob[2]) do
        names[i] = tostring(value)
    end
    return names
end

---The knobs that `text` sets, which may be only some.
---@param call Call
---@param text string
---@return Config
function space.parse(call, text)
    local knobs, config = call.op.space.knobs, {}
    local names = settings.names(knobs)
    for part in text:gmatch "[^,%s]+" do
        local typed, value = part:match "^(.-)=(.*)$"
        if not typed then errors.refuse("%s: expected knob=value, not %s", call.name, errors.quote(part)) end
        local name = settings.resolve(typed, names) or typed
        if not settings.resolve(name, names) then errors.unknown(call.name, "knob", typed, names) end
        if config[name] ~= nil then errors.refuse("%s: %s is set twice", call.name, name) end
        for _, knob in ipairs(knobs) do
            for _, candidate in ipairs(knob[1] == name and knob[2] or {}) do
                if tostring(candidate):lower() == value:lower() then config[name] = candidate end
            end
            if knob[1] == name and config[name] == nil then
                errors.refuse("%s: %s is %s; expected one of %s", call.name, name, errors.quote(value),
                    table.concat(space.value_names(knob), ", "))
            end
        end
    end
    return config
end

---Why a config cannot serve, or nil if it can. `p` is symbolic: the answer holds at every size.
local function objection(call, p, config)
    local declared = call.op.space
    if declared.legal then
        local legal, why = declared.legal(p, config)
        if not legal then return why or "the op rules it out" end
    end
    if p.deterministic and declared.repeatable and not declared.repeatable(p, config) then
        return "it is not deterministic"
    end
end

---Reads a whole config, and refuses it unless it is legal.
---@param call Call
---@param p Problem
---@param text string
---@return Config
function space.read(call, p, text)
    local config = errors.strict(space.parse(call, text), "knob")
    for _, knob in ipairs(call.op.space.knobs) do
        if applies(knob, config, p) ~= (rawget(config, knob[1]) ~= nil) then
            errors.refuse("%s: config %s should %s %s", call.name, errors.quote(text),
                applies(knob, config, p) and "set" or "not set", knob[1])
        end
    end
    local why = objection(call, p, config)
    if why then errors.refuse("%s: config %s is not legal here: %s", call.name, text, why) end
    return config
end

local function enumerate(knobs, p, bucketed, pinned, visit)
    local config = errors.strict({}, "knob")
    local function descend(depth)
        local knob = knobs[depth]
        if not knob then return visit(config) end
        local pin = pinned[knob[1]]
        if not applies(knob, config, p) then return pin == nil and descend(depth + 1) end
        for _, value in ipairs(pin ~= nil and { pin } or knob.tried and knob.tried(config, bucketed) or knob[2]) do
            config[knob[1]] = value
            descend(depth + 1)
        end
        config[knob[1]] = nil
    end
    descend(1)
end

---The legal configs that agree with `pins`, by their estimates for the call's bucket, but with the default first.
---@param call Call
---@param target Target
---@param pins string?
---@return string[]
function space.rank(call, target, pins)
    local declared, found, reasons = call.op.space, {}, {}
    local symbolic, bucketed = faces.view(call, target), faces.view(call, target, faces.bucket)
    enumerate(declared.knobs, symbolic, bucketed, space.parse(call, pins or ""), function(config)
        local against = objection(call, symbolic, config)
        if against and not reasons[against] then reasons[against], reasons[#reasons + 1] = true, against end
        if against then return end
        local estimate = declared.estimate and declared.estimate(bucketed, config) or 0
        local needs_timing = declared.needs_timing and declared.needs_timing(bucketed, config)
        found[#found + 1] = { text = spell(declared.knobs, config), estimate = estimate, needs_timing = needs_timing }
    end)
    if not found[1] then
        errors.refuse("%s: no config%s is legal here: %s", call.name, pins and " with " .. pins or "",
            reasons[1] and table.concat(reasons, "; or ") or "those knobs do not go together")
    end
    table.sort(found, function(a, b) return a.estimate < b.estimate end)
    for i, entry in ipairs(found) do
        if not entry.needs_timing then
            table.insert(found, 1, table.remove(found, i))
            break
        end
    end
    for i, entry in ipairs(found) do
        found[i] = entry.text
    end
    return found
end

return space
