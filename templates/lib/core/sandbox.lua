-- The first file that C runs. It builds the world that every other file lives in, where the same
-- question always gets the same answer, and returns main.lua's verbs.

---@class Host
---@field read fun(path: string): string? a template, or a file in a folder of ops
---@field chunk fun(path: string, globals: table): function? a template, compiled with the library
---@field list fun(): string[] the paths that could be ops
---@field caller fun(level: integer): string? the file of a function on the stack
---@field parameters fun(f: function): ...: string the names of a function's parameters
local host = ...

local raw = { next = next, sort = table.sort, load = load, setmetatable = setmetatable }

-- Lua's own traversal order and sort pivots change from run to run. These do not.

local KEY_ORDER = { number = 1, string = 2, boolean = 3 }

local function precedes(a, b)
    if type(a) ~= type(b) then return KEY_ORDER[type(a)] < KEY_ORDER[type(b)] end
    if type(a) == "boolean" then return b and not a end
    return a < b
end

local function ordered_pairs(t)
    local keys, at = {}, 0
    for key in raw.next, t do
        if not KEY_ORDER[type(key)] then error("pairs: " .. type(key) .. " keys have no order", 2) end
        keys[#keys + 1] = key
    end
    raw.sort(keys, precedes)
    return function()
        repeat
            at = at + 1
        until keys[at] == nil or rawget(t, keys[at]) ~= nil
        if keys[at] ~= nil then return keys[at], rawget(t, keys[at]) end
    end
end

local function ordered_next(t, after)
    for key, value in ordered_pairs(t) do
        if after == nil or precedes(after, key) then return key, value end
    end
end

local function stable_sort(list, less)
    less = less or function(a, b) return a < b end
    local items, order = table.move(list, 1, #list, 1, {}), {}
    for i = 1, #items do
        order[i] = i
    end
    raw.sort(order, function(i, j)
        return less(items[i], items[j]) or (i < j and not less(items[j], items[i]))
    end)
    for i, from in ipairs(order) do
        list[i] = items[from]
    end
end

rawset(table, "sort", stable_sort)
rawset(math, "random", nil)
rawset(math, "randomseed", nil)
rawset(string, "dump", nil)

local globals = { pairs = ordered_pairs, next = ordered_next }
for name in
    ([[assert error getmetatable ipairs pcall rawequal rawget rawlen select tonumber tostring type
       math string table utf8]]):gmatch "%a+"
do
    globals[name] = _G[name]
end

local world = raw.setmetatable({}, {
    __metatable = false,
    __newindex = function(_, name) error(("'%s' is a global; make it local"):format(name), 2) end,
    __index = function(_, name)
        return globals[name] or error(("unknown name '%s'"):format(name), 2)
    end,
})

-- Finalizers, like the handlers of xpcall, would run beyond the reach of the instruction cap.
function globals.setmetatable(t, meta)
    if meta and rawget(meta, "__gc") then error("finalizers are not available", 2) end
    return raw.setmetatable(t, meta)
end

function globals.load(text, name, _, env) return raw.load(text, name, "t", env or world) end

local sources, modules, loading = {}, {}, {}

---A file's text, with the line ends that Lua gives its long strings.
---@param path string
---@return string?
local function source(path)
    local text = sources[path] or host.read(path)
    if text and not sources[path] then
        if text:find("\r", 1, true) then text = text:gsub("\r\n?", "\n") end
        sources[path] = text:gsub("^\u{FEFF}", "")
    end
    return sources[path]
end

function globals.require(name)
    if modules[name] ~= nil then return modules[name] end
    local path = name:gsub("%.", "/") .. ".lua"
    if loading[name] then error(("'%s' requires itself"):format(name), 2) end
    local chunk, fault = host.chunk(path, world), nil
    if not chunk then
        local text = source(path) or error(("there is no module '%s'"):format(name), 2)
        chunk, fault = raw.load(text, "@" .. path, "t", world)
    end
    if not chunk then error(fault, 0) end
    loading[name] = true
    local _ <close> = raw.setmetatable({}, { __close = function() loading[name] = nil end })
    modules[name] = chunk() or false
    return modules[name]
end

modules.host = { source = source, list = host.list, caller = host.caller, parameters = host.parameters }

return globals.require "lib.core.main"
