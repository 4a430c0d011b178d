-- Loads and stores of fused code. No coordinate is trusted to lie within its array unless its range says so.
--
-- Threads work on vectors: `width` elements that differ only in the variable `j`. Where the rules have pulled a vector
-- back to adjacent elements of an array, it is loaded ahead of the arithmetic, in accesses as wide as its alignment
-- allows.
local Scope = require "lib.fuse.scope"
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local tile = require "lib.fuse.tile"

---@class Memory
---@field symbol string its name in kernels
---@field tensor string? the call's tensor, if it is no buffer
---@field dtype string
---@field shape Int[]
---@field strided boolean?

---@class VectorLoad
---@field name string
---@field type string
---@field bytes integer
---@field part_bytes integer of an access
---@field ragged boolean an access may cross the edge

---@class Vectors
---@field width integer
---@field j Int
---@field loads Scope where a vector's loads go
---@field once Scope what it does once
---@field element Scope what it does for each j
---@field after Text[] its stores, which follow that
---@field spelling string how a vector's loaded values are named, from their own name
---@field loaded table<string, string> by what they hold
---@field declared VectorLoad[] those that it adds
---@field walk Walk? if the block walks over tiles, and then a load asks L2 for its like in the next
---@field early (fun(point: Tile): boolean)? which loads go ahead, if not all

---@class Walk
---@field tile Expr the variable that numbers the tiles
---@field stride string by which it grows

local access = {}

---@param top Scope
---@param variables Int[] that tell one vector from another
---@param j Int
---@param width integer
---@param spelling string
---@param loaded table<string, string>? to share with other vectors
---@return Vectors
function access.vectors(top, variables, j, width, spelling, loaded)
    local vectors = { width = width, j = j, spelling = spelling, loaded = loaded or {}, declared = {}, after = {} }
    vectors.loads, vectors.once = top:open(variables), top:open(variables)
    vectors.element = vectors.once:open { j }
    vectors.once.vectors, vectors.element.vectors = vectors, vectors
    return vectors
end

---The arithmetic and the stores of a vector.
---@param vectors Vectors
---@return Text
function access.body(vectors)
    return { vectors.once.lines, Scope.loop(vectors.j, vectors.width, vectors.element.lines), vectors.after }
end

local function offset_of(ix, memory, point)
    if not memory.strided then return tile.ravel(ix, point, memory.shape) end
    local offset = point[#point].first
    for d = 1, #point - 1 do
        offset = offset + point[d].first * ix:variable(("%s_stride%d"):format(memory.tensor, d - 1), 0, math.maxinteger)
    end
    return ix(offset)
end

---@param point Tile
---@param shape Int[]
---@return Bound[]
function access.bounds(point, shape)
    local bounds = {}
    for d, span in ipairs(point) do
        bounds[d] = { index = span.first, limit = shape[d] }
    end
    return bounds
end

---The elements to which the start of each row is aligned.
local function row_alignment(site, memory)
    if memory.tensor then return site.p.tensors[memory.tensor].width end
    local row = memory.shape[2] and memory.shape[#memory.shape] or 0
    return expr.pow2_factor(site.ix:multiple(row), 16 // dtype.size[memory.dtype])
end

---How a vector lies in memory, unless its elements are scattered.
---@return {start: Int, count: integer, step: integer, ragged: boolean, test: string}?
local function layout(vectors, scope, memory, point, bounds)
    local ix, j = scope.site.ix, vectors.j
    local function varies(e) return type(j) == "table" and ix:form(ix(e)).uses[j.name] end
    local offset, last = offset_of(ix, memory, point), point[1] and point[#point].first or 0
    local vector = { start = offset, count = 1, step = 1, ragged = false }
    if varies(offset) then
        if varies(offset - j) then return nil end
        local aligned = row_alignment(scope.site, memory) | (varies(last - j) and 1 or ix:multiple(last - j))
        vector.start, vector.count, vector.step = offset - j, vectors.width, expr.pow2_factor(vectors.width, aligned)
    end
    for _, bound in ipairs(scope:doubtful(bounds)) do
        if varies(bound.index) then
            if vector.count == 1 or varies(bound.index - j) then return nil end
            vector.ragged = vector.ragged
                or (ix:multiple(bound.index - j) | ix:multiple(bound.limit)) % vector.step ~= 0
        end
    end
    vector.test = ("[&](int%s) { return %s; }"):format(vector.count > 1 and " " .. j.name or "", scope:within(bounds))
    return vector
end

---Asks L2 for what a load at `start` will want at the walk's next step, if that is a fixed way further on.
local function read_ahead(scope, walk, memory, start)
    local ix, factor = scope.site.ix, 0
    for _, term in ipairs(ix:form(ix(start)).terms) do
        for name in pairs(term.atom ~= walk.tile and ix:form(term.atom).uses or {}) do
            if name == walk.tile.name or ix.scalars[name] then return end
        end
        if term.atom == walk.tile then factor = term.factor end
    end
    if factor == 0 or memory.strided then return end
    scope:add(("prefetch_element(%s, %s + %d * %s, %s);"):format(memory.symbol, scope:index(start), factor, walk.stride,
        expr.cuda(expr.product(memory.shape))))
end

---Loads the vector that an element belongs to, if it is one, and returns the element.
local function load_vector(vectors, memory, point, bounds)
    local early = not vectors.early or vectors.early(point)
    local scope = early and vectors.loads or vectors.once
    local vector = layout(vectors, scope, memory, point, bounds)
    if not vector then return nil end
    local name = scope:fresh((memory.tensor or memory.symbol) .. "_vector")
    local type, held = ("LoadedVector<%s, %d, %d>"):format(memory.dtype, vector.count, vector.step), name
    if early then
        local size = dtype.size[memory.dtype]
        held, vectors.declared[#vectors.declared + 1] = vectors.spelling:format(name), {
            name = name, type = type, bytes = vector.count * size, part_bytes = vector.step * size,
            ragged = vector.ragged,
        }
    else
        scope:add(("%s %s;"):format(type, name))
    end
    scope:add(("%s.template read<%s>(%s, %s, %s);"):format(held, vector.ragged, memory.symbol,
        scope:index(vector.start), vector.test))
    if vectors.walk then read_ahead(scope, vectors.walk, memory, vector.start) end
    return ("%s[%s]"):format(held, vector.count > 1 and vectors.j.name or 0)
end

---CUDA that loads an element by itself, in the array's own dtype. Outside the array it is 0.
---@param scope Scope
---@param memory Memory
---@param point Tile
---@return string
function access.read_alone(scope, memory, point)
    local element = ("%s[%s]"):format(memory.symbol, scope:index(offset_of(scope.site.ix, memory, point)))
    local test = scope:within(access.bounds(point, memory.shape))
    return test == "true" and element or ("%s ? %s : %s()"):format(test, element, memory.dtype)
end

---The same, but as a part of a vector where it can be.
---@param scope Scope
---@param memory Memory
---@param point Tile
---@return string
function access.read(scope, memory, point)
    local ix, vectors, bounds = scope.site.ix, scope.vectors, access.bounds(point, memory.shape)
    local key = memory.symbol .. tile.key(ix, point, memory.shape)
    scope:define_starts(point) -- first, as one may be a team's sum, which ends the loads that are being gathered
    if vectors and not vectors.loaded[key] then vectors.loaded[key] = load_vector(vectors, memory, point, bounds) end
    return vectors and vectors.loaded[key] or access.read_alone(scope, memory, point)
end

---Stores each element of a vector for which the bounds hold.
---@param vectors Vectors
---@param memory Memory
---@param point Tile
---@param bounds Bound[]
---@param value string
---@param type string of the value
function access.write(vectors, memory, point, bounds, value, type)
    local element = vectors.element
    local vector = layout(vectors, vectors.once, memory, point, bounds)
    if not vector or vector.count == 1 then
        local offset = element:index(offset_of(element.site.ix, memory, point))
        return element:add_if(bounds, ("%s[%s] = %s(%s);"):format(memory.symbol, offset, memory.dtype, value))
    end
    local name = element:fresh "results"
    vectors.once:add(("%s %s[%d];"):format(type, name, vector.count))
    element:add(("%s[%s] = %s;"):format(name, vectors.j.name, value))
    table.insert(vectors.after, ("put_vector<%d, %s>(%s, %s, %s, %s);"):format(vector.step, vector.ragged,
        memory.symbol, vectors.once:index(vector.start), name, vector.test))
end

return access
