-- A C++ block under construction, which names each index and each value once. Whatever does not depend on a block's own
-- variables is declared in the one around it.
local cuda = require "lib.template"
local expr = require "lib.expr"

---@class Site What the scopes of one piece of fused code share.
---@field ix Index
---@field plan Plan
---@field p Problem
---@field stage Stage
---@field names integer
---@field pinned table<Node, boolean>? values that stay in the scope that asks for them
---@field define fun(scope: Scope, node: Node): string CUDA for an integer of rank 0
---@field supply (fun(scope: Scope, node: Node, point: Tile): string?)? for a value that its host has a way to

---@class Scope
---@field site Site
---@field parent Scope?
---@field variables table<string, true>
---@field lines Text[]
---@field known table<any, string>
---@field vectors Vectors? that it is a part of
local Scope = {}
Scope.__index = Scope

---@class Bound An index that must lie from 0 up to, not including, a limit.
---@field index Int
---@field limit Int

local NARROW = 2.0 ^ 31

---@param site Site
---@return Scope
function Scope.top(site) return setmetatable({ site = site, variables = {}, lines = {}, known = {} }, Scope) end

---@param variables Int[] that the block defines; a number among them counts for nothing
---@return Scope
function Scope:open(variables)
    local scope = Scope.top(self.site)
    scope.parent = self
    for _, variable in ipairs(variables) do
        if type(variable) == "table" then scope.variables[variable.name] = true end
    end
    return scope
end

---@param text Text
function Scope:add(text) table.insert(self.lines, text) end

---@param stem string not `i`, `u` or `f`, which a number would turn into a type such as i32
---@return string
function Scope:fresh(stem)
    self.site.names = self.site.names + 1
    return stem .. self.site.names
end

---The outermost scope that has all the variables of some indices.
---@param indices Int[]
---@return Scope
function Scope:home(indices)
    for name in pairs(self.variables) do
        for _, index in ipairs(indices) do
            if self.site.ix:form(index).uses[name] then return self end
        end
    end
    return self.parent and self.parent:home(indices) or self
end

local function magnitude(form) return math.max(-form.low, form.high) end

local function atom_text(scope, atom)
    local ix = scope.site.ix
    if atom.op == "variable" and not ix.scalars[atom.name] then return atom.name end
    scope = scope:home { atom }
    if scope.known[atom] then return scope.known[atom] end
    if atom.op == "variable" then return scope.site.define(scope, ix.scalars[atom.name]) end

    local a, b, x, y = scope:index(atom[1]), scope:index(atom[2]), ix:form(atom[1]), ix:form(atom[2])
    local text
    if atom.op == "min" or atom.op == "max" then
        text = ("%s(%s, %s)"):format(atom.op == "min" and "lesser" or "greater", a, b)
    elseif atom.op == "*" then
        text = ("u64(%s) * u64(%s)"):format(a, b)
    elseif x.low >= 0 and y.low >= 0 then
        local type = math.max(x.high, y.high) < NARROW and "u32" or "u64"
        text = ("%s(%s) %s %s(%s)"):format(type, a, atom.op == "//" and "/" or "%", type, b)
    else
        text = ("%s(%s, %s)"):format(atom.op == "//" and "floor_div" or "wrapped_mod", a, b)
    end
    scope.known[atom] = scope:fresh "at"
    local type = magnitude(ix:form(atom)) < NARROW and "int" or "i64"
    scope:add(("const %s %s = %s;"):format(type, scope.known[atom], text))
    return scope.known[atom]
end

---Works out the values of the graph that a point depends on.
---@param point Tile
function Scope:define_starts(point)
    local ix = self.site.ix
    for _, span in ipairs(point) do
        for name in pairs(ix:form(ix(span.first)).uses) do
            if ix.scalars[name] then self.site.define(self, ix.scalars[name]) end
        end
    end
end

---CUDA for an index, in 32 bits where its range allows. Its variables must be signed.
---@param e Int
---@return string
function Scope:index(e)
    local ix = self.site.ix
    local form = ix:form(ix(e))
    local reach, parts = math.abs(form.constant + 0.0), {}
    for _, term in ipairs(form.terms) do
        reach = reach + math.abs(term.factor + 0.0) * magnitude(ix:form(term.atom))
    end
    local alone = #form.terms == 1 and form.terms[1].factor == 1 and form.constant == 0
    local widen = (alone or reach < NARROW) and "%s" or reach < 2.0 ^ 63 and "i64(%s)" or "u64(%s)"
    for i, term in ipairs(form.terms) do
        local text = widen:format(atom_text(self, term.atom))
        parts[i] = term.factor == 1 and text or term.factor == -1 and "-" .. text or term.factor .. " * " .. text
    end
    parts[#parts + 1] = (form.constant ~= 0 or not parts[1]) and tostring(form.constant) or nil
    local text = table.concat(parts, " + "):gsub("%+ %-", "- ")
    return widen == "u64(%s)" and ("i64(%s)"):format(text) or text
end

---Rewrites a // b < n as a < n * b, which spares a division. Gives nil for a % n < n, which always holds.
local function undivided(ix, index, limit)
    local divided = expr.is_symbolic(index) and expr.is_symbolic(limit) and (index.op == "//" or index.op == "%")
    if not divided or ix:form(index[1]).low < 0 or ix:form(index[2]).low < 0 then return index, limit end
    if index.op == "//" then return undivided(ix, index[1], ix(limit * index[2])) end
    return index[2] ~= limit and index or nil, limit
end

---Those of the bounds that may fail.
---@param bounds Bound[]
---@return Bound[]
function Scope:doubtful(bounds)
    local ix, left = self.site.ix, {}
    for _, bound in ipairs(bounds) do
        local index, limit = undivided(ix, ix(bound.index), ix(bound.limit))
        local certain = not index or ix:at_most(0, index) and ix:at_most(index + 1, limit)
        left[#left + 1] = not certain and { index = index, limit = limit } or nil
    end
    return left
end

---CUDA for whether all the bounds hold.
---@param bounds Bound[]
---@return string
function Scope:within(bounds)
    local ix, tests = self.site.ix, {}
    for i, bound in ipairs(self:doubtful(bounds)) do
        local form = ix:form(bound.index)
        local narrow = magnitude(form) < NARROW and not expr.is_symbolic(bound.limit) and bound.limit < NARROW
        local test = form.low >= 0 and "%s < %s" or narrow and "u32(%s) < %s" or "u64(%s) < %s"
        tests[i] = test:format(self:index(bound.index), self:index(bound.limit))
    end
    return tests[1] and table.concat(tests, " && ") or "true"
end

---Adds a statement that runs if all the bounds hold.
---@param bounds Bound[]
---@param statement string
function Scope:add_if(bounds, statement)
    local test = self:within(bounds)
    self:add(test == "true" and statement or ("if (%s) %s"):format(test, statement))
end

local LOOP = cuda [[
    ${pragma}
    for (${type} ${name} = 0; ${name} < ${count}; ${name}++) {
        ${body}
    }
]]

---@param counter Int a variable, or 0 if the body runs once
---@param count Int
---@param body Text
---@param unroll integer? how many times, if not in full
---@return Text
function Scope.loop(counter, count, body, unroll)
    if type(counter) ~= "table" then return count > 0 and body or {} end
    return LOOP {
        name = counter.name, count = expr.cuda(count), body = body,
        type = math.type(count) and count < NARROW and "int" or "i64",
        pragma = "#pragma unroll" .. (unroll and " " .. unroll or ""),
    }
end

return Scope
