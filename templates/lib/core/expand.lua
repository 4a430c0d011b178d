-- Lists and ranges in a problem: `Ci=32,64`, `dtype=f16,bf16`, `N=1000..200000`. It stands for every
-- combination, the last setting changing fastest.
local bind = require "lib.core.bind"
local errors = require "lib.errors"
local expr = require "lib.expr"
local registry = require "lib.core.registry"
local settings = require "lib.core.settings"

local MAX_BYTES = 1 << 24 -- of all the problems together

---The settings in whose values a comma means something else.
---@param op Op
---@return string[]
local function literal_names(op)
    local names = { "with", "config" }
    for _, spec in ipairs(op.attributes or {}) do
        if spec.type == "ints" or spec.type == "text" then names[#names + 1] = spec[1] end
    end
    return names
end

---Adds the largest size that the range has in each bucket.
local function add_range(name, setting, text, values)
    local low, high = text:match "^(%d+)%.%.(%d+)$"
    low, high = math.tointeger(tonumber(low or "")), math.tointeger(tonumber(high or ""))
    if not (low and high and low <= high and high >= 1 and high <= 1 << 62) then
        errors.refuse("%s: %s has the range %s; expected one like 1000..200000", name, setting.name, errors.quote(text))
    end
    repeat
        low = math.min(expr.ceil_pow2(low) --[[@as integer]], high)
        values[#values + 1], low = tostring(low), low + 1
    until low > high
end

local function read_values(name, setting)
    local values = {}
    for text in (setting.text .. ","):gmatch "(.-)," do
        if text:find "^0%d%d$" and values[1] then
            errors.refuse("%s: %s is %s; a comma parts a list, so write numbers without one", name, setting.name,
                errors.quote(setting.text))
        elseif text:find("..", 1, true) then
            setting.ranged = true
            add_range(name, setting, text, values)
        else
            values[#values + 1] = text
        end
    end
    return values
end

---Only a dynamic dimension has buckets. Any other would be a key for every value in the range.
local function check_ranges(name, list, example)
    local dynamic
    for _, setting in ipairs(list) do
        if setting.ranged and not dynamic then
            dynamic = {}
            for _, dim in ipairs(bind({ problem = example }).dims) do
                dynamic[#dynamic + 1] = dim.dynamic and dim[1] or nil
            end
        end
        if setting.ranged and not settings.resolve(setting.name, dynamic) then
            errors.refuse("%s: %s is not a dynamic dimension, so it takes a list and no range", name, setting.name)
        end
    end
end

---@param pattern string
---@param most integer
---@return string[]
return function(pattern, most)
    local name, list = settings.parse(pattern)
    local literal, choices, count = literal_names(registry.find(name)), {}, 1.0
    for i, setting in ipairs(list) do
        choices[i] = settings.resolve(setting.name, literal) and { setting.text } or read_values(name, setting)
        count = count * #choices[i]
    end
    if count > most or count * #pattern > MAX_BYTES then
        errors.refuse("%s: %.4g more problems would take the workload past its limit", name, count)
    end

    local problems = {}
    for index = 0, math.tointeger(count) - 1 do
        local words, rest = { name }, index
        for i = #list, 1, -1 do
            local values = choices[i]
            words[i + 1], rest = settings.format(list[i].name, values[rest % #values + 1]), rest // #values
        end
        problems[index + 1] = table.concat(words, " ")
    end
    check_ranges(name, list, problems[1])
    return problems
end
