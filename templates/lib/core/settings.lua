-- The syntax of a problem string: an op's name, then `name=value` settings, separated by white
-- space. A value that holds white space stands in double quotes, where \ escapes the next character.
local errors = require "lib.errors"

local settings = {}

local MAX_LENGTH = 1 << 16

local function read_quoted(text, at, name)
    local parts = {}
    while true do
        local plain, mark, after = text:match('^([^"\\]*)(.?)()', at)
        parts[#parts + 1] = plain
        if mark == '"' and not text:find("^%S", after) then return table.concat(parts), after end
        if mark ~= "\\" then errors.refuse("the quoted value of %s does not end properly", name) end
        parts[#parts + 1], at = text:sub(after, after), after + 1
    end
end

---@param text string
---@return string op
---@return {name: string, text: string}[]
function settings.parse(text)
    if #text > MAX_LENGTH then errors.refuse("a problem may have %d bytes, not %d", MAX_LENGTH, #text) end
    local op, at = text:match "^%s*(%S*)%s*()"
    if op == "" or op:find "=" then errors.refuse "a problem must start with the name of an op" end
    local list = {}
    while at <= #text do
        local name, start = text:match("^([%a_][%w_]*)=()", at)
        if not name then
            errors.refuse("%s: expected name=value, not %s", op, errors.quote(text:match("^%S+", at)))
        end
        local value
        if text:sub(start, start) == '"' then
            value, at = read_quoted(text, start + 1, name)
        else
            value, at = text:match("^(%S*)()", start)
        end
        list[#list + 1] = { name = name, text = value }
        at = text:match("^%s*()", at)
    end
    return op:lower(), list
end

---@param name string
---@param text string
---@return string
function settings.format(name, text)
    if text:find '[%s"]' then text = '"' .. text:gsub('["\\]', "\\%0") .. '"' end
    return name .. "=" .. text
end

---The one of `known` that `name` means: itself, or the only one that differs in letter case alone.
---@param name string
---@param known string[]
---@return string?
function settings.resolve(name, known)
    local alike = {}
    for _, candidate in ipairs(known) do
        if candidate == name then return name end
        if candidate:lower() == name:lower() then alike[#alike + 1] = candidate end
    end
    return #alike == 1 and alike[1] or nil
end

---The names in a list of declarations, each of which starts with its own.
---@param specs {[1]: string}[]
---@param names string[]? a list to add to
---@return string[]
function settings.names(specs, names)
    names = names or {}
    for _, spec in ipairs(specs) do
        names[#names + 1] = spec[1]
    end
    return names
end

return settings
