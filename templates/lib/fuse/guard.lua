-- Loads an expression's Lua so that it cannot branch on an array.
--
-- An expression runs once, when it is traced, and an array has no value then. Lua would take it for true, and for
-- unequal to any number, and has no metamethod for either. So the source is rewritten, line for line, to check each
-- value that it tests:
--
--     if a and b == c then        becomes        if test(test(a, "and") and (equal("==", b, c)), "if") then
local array = require "lib.fuse.array"
local graph = require "lib.fuse.graph"
local host = require "host"
local rewrite = require "lib.fuse.rewrite"

local guard = {}

---- The checks -----------------------------------------------------------------------------------------------------

local SELECT = "select(condition, a, b) to choose by its value, or x ~= nil to ask whether it is there"
local ADVICE = {
    ["and"] = "logical_and(a, b), or select(condition, a, b)",
    ["or"] = "logical_or(a, b), or select(condition, a, b)",
    ["not"] = "logical_not(a)",
    ["if"] = SELECT,
    ["elseif"] = SELECT,
    ["while"] = "a loop of a fixed length, with select(condition, a, b) in it",
    ["until"] = "a loop of a fixed length, with select(condition, a, b) in it",
    ["[]"] = "select(eq(key, 0), a, b)",
    ["=="] = "eq(a, b)",
    ["~="] = "ne(a, b)",
}

local function test(value, word)
    if not array.is(value) then return value end
    return graph.fail("Lua's '%s' cannot see the value of an array or a scalar; write %s", word, ADVICE[word])
end

---In `plain and x or y`, x is what is chosen, and no condition unless it is a mask.
local function chosen(value, word) return array.is(value) and value.dtype ~= "bool" and value or test(value, word) end

local function equal(word, a, b)
    local function is_operand(value) return array.is(value) or type(value) == "number" or type(value) == "boolean" end
    if is_operand(a) and is_operand(b) then a, b = test(a, word), test(b, word) end
    return (a == b) == (word == "==")
end

local function for_plain_values(name, f)
    return function(...)
        if array.is((...)) then
            graph.fail("Lua's %s cannot see the value of an array or a scalar; use the fuser's own functions", name)
        end
        local results = table.pack(pcall(f, ...))
        if not results[1] then error(results[2], 2) end -- at the expression's line
        return table.unpack(results, 2, results.n)
    end
end

---What stands in for those of Lua's globals that would judge an array without an error, and for `require`.
---@type table<string, any>
guard.library = {
    assert = for_plain_values("assert", assert), tonumber = for_plain_values("tonumber", tonumber), math = {},
}
for name, item in pairs(math) do
    guard.library.math[name] = type(item) == "function" and for_plain_values("math." .. name, item) or item
end

---- Loading --------------------------------------------------------------------------------------------------------

---Runs a chunk, and returns its results.
---@param source string
---@param name string as for `load`
---@param globals table
---@return any ...
function guard.run(source, name, globals)
    local function compiled(text)
        local chunk, fault = load(text, name, "t", globals)
        return chunk or error(fault, 0)
    end
    compiled(source) -- so that a syntax error is about what was written
    return compiled(rewrite(source))(test, chosen, equal)
end

local WORLD, LOADING, modules = _ENV, {}, {}

local MODULES_GLOBALS = setmetatable({}, {
    __index = function(_, name) return guard.library[name] or WORLD[name] end,
    __newindex = function(_, name) error(("'%s' is a global; make it local"):format(tostring(name)), 2) end,
})

---As `require`, but the module is guarded, and so is whatever that requires.
---@param name string
---@return any
function guard.library.require(name)
    local path = name:gsub("%.", "/") .. ".lua"
    local source = not (name == "lib.fuse" or name:find "^lib%.fuse%.") and host.source(path)
    if not source then return (require(name)) end
    if modules[name] == LOADING then error(("'%s' requires itself"):format(name), 2) end
    if modules[name] == nil then
        modules[name] = LOADING
        local loaded, module = pcall(guard.run, source, "@" .. path, MODULES_GLOBALS)
        modules[name] = nil
        if not loaded then error(module, 0) end
        modules[name] = module or false
    end
    return modules[name]
end

return guard
