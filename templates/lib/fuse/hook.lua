-- A prologue or an epilogue as code inside its host's kernel, which hands it vectors of values along a row.
local Index = require "lib.fuse.index"
local access = require "lib.fuse.access"
local arithmetic = require "lib.fuse.arithmetic"
local cuda = require "lib.template"
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local graph = require "lib.fuse.graph"
local kernel = require "lib.fuse.kernel"
local lists = require "lib.lists"
local propagate = require "lib.fuse.propagate"
local tile = require "lib.fuse.tile"
local tiling = require "lib.fuse.tiling"
local value = require "lib.fuse.value"

---@class Hook
---@field stage Stage whose frame is the host's value
---@field host Node
---@field places Placed[]? where each of the host's elements ends up; without them it is changed in place
---@field pairs boolean? the frame is half as wide as the host's value. Its column c takes the host's c and c + N / 2,
---which the host must make side by side
---@field pads boolean? it is a prologue, whose result is 0 past the last column
---@field before Stage[] which its host's kernel needs
---@field after Stage[] which need its host's kernel
local Hook = {}
Hook.__index = Hook

---@param fields table
---@return Hook
function Hook.new(fields) return setmetatable(fields, Hook) end

local CODE = cuda [[
    ${top}
    struct Loaded {
        ${members}
    };
    auto fetch = [&](i64 row, u32 column) {
        const int nth = column / ${width};
        Loaded loaded;
        ${loads}
        return loaded;
    };
    auto finish = [&](i64 row, u32 column, const Loaded& loaded, f32 (&values)[${width}]) {
        const int nth = column / ${width};
        ${body}
    };
]]

local OVERHANG = 4 * 256 -- columns by which a host may pass the edge: a cluster of its widest tiles
local MOST_AHEAD = 8

---Whether a load is of a matrix, which comes from far away, and not of a vector that all rows or columns share.
local function is_far(ix, point, row, column)
    local by_row, by_column = false, false
    for _, span in ipairs(point) do
        for name in pairs(ix:form(span.first).uses) do
            by_row, by_column = by_row or name:find(row) ~= nil, by_column or name:find(column) ~= nil
        end
    end
    return by_row and by_column
end

---The bytes of registers in which `fetch` leaves a vector.
---@param width integer
---@return integer
function Hook:fetched(width)
    local stage, bytes = self.stage, 0
    width = self.pairs and width // 2 or width
    for _, read in ipairs(stage.reads) do
        local far = read.node ~= self.host
            and is_far(stage.ix, read.point, "c" .. #stage.shape - 1, "c" .. #stage.shape)
        bytes = bytes + (far and math.max(4, width * dtype.size[stage.memory[read.node].dtype]) or 0)
    end
    return bytes
end

---How many vectors to fetch ahead, with so many registers to spare.
---@param width integer
---@param registers integer
---@return integer
function Hook:ahead(width, registers)
    return math.max(1, math.min(registers // math.max(self:fetched(width) // 4, 1), MOST_AHEAD))
end

local function results(h) return lists.map(h.stage.targets, function(target) return target.node end) end

---Adds the kernels that must precede the host's, and the workspace for those that follow.
---@param plan Plan
---@param name string
function Hook:begin(plan, name)
    if self.after[1] then kernel.hold(plan, self.host.memory) end
    kernel.add_all(plan, name, self.before)
end

---Adds the kernels that follow the host's.
---@param plan Plan
---@param name string
function Hook:finish(plan, name) kernel.add_all(plan, name, self.after) end

---If an epilogue's only result is a float tensor that lies as the host's value does, the host may store it.
---@return string? that tensor
---@return Hook? the epilogue that leaves the result in `values`, unless it would leave them as they are
function Hook:elementwise()
    local stage, target = self.stage, self.stage.targets[1]
    local shape, memory = target.node.shape, target.memory
    if self.pairs or stage.targets[2] or not memory.tensor or not dtype.is_float(memory.dtype) or stage.real ~= "f32"
        or memory.dtype == "f64" or graph.text(shape) ~= graph.text(stage.shape)
        or tile.key(stage.ix, self.places[1].tile, shape) ~= tile.key(stage.ix, stage.point, shape) then
        return nil
    end
    if target.node == self.host then return memory.tensor end
    return memory.tensor, Hook.new { stage = stage, host = self.host, before = self.before, after = self.after }
end

---@param plan Plan
---@param width integer
---@return Scope top what all vectors share
---@return Vectors vectors the code for one, at `row` and the `nth` place in it
function Hook:lower(plan, width)
    local shape, j, column = self.stage.shape, nil, nil
    local top = value.begin(plan, self.stage, function(scope, node, point)
        if node ~= self.host then return nil end
        if not self.pairs then return ("values[%s]"):format(j) end
        local first, second = ("values[%s]"):format(scope:index(2 * j)), ("values[%s]"):format(scope:index(2 * j + 1))
        local own, half = point[#point].first, shape[#shape]
        local shift = scope.site.ix(own - column)
        return shift == 0 and first or shift == half and second
            or ("%s ? %s : %s"):format(scope:within { { index = own, limit = half } }, first, second)
    end)
    width = self.pairs and width // 2 or width
    local ix, columns = top.site.ix, shape[#shape]
    local row, nth = ix:variable("row", 0, 2.0 ^ 48), ix:counter("nth", (columns + OVERHANG) // width)
    top.site.pinned, j = graph.descendants(self.host, results(self)), ix:counter("j", width)
    local vectors = access.vectors(top, { row, nth }, j, width, "loaded.%s")
    vectors.early = function(point) return is_far(ix, point, "^row$", "^nth$") end

    local rows = lists.copy(shape, 1, #shape - 1)
    local frame, coordinates = tile.unravel(ix, row, rows), {}
    column = ix(nth * width + j)
    frame[#shape] = column
    for d, coordinate in ipairs(frame) do
        coordinates["c" .. d] = coordinate
    end
    local bounds = { { index = frame[#shape], limit = columns }, { index = row, limit = expr.product(rows) } }
    for i, target in ipairs(self.stage.targets) do
        local point = {}
        for d, span in ipairs(self.places and self.places[i].tile or self.stage.point) do
            point[d] = { first = ix(expr.substitute(span.first, coordinates)), count = 1 }
        end
        if self.places then
            value.store(vectors, target, point, bounds)
        else
            local result = arithmetic.convert(value.at(vectors.element, target.node, point), target.node, "real")
            if self.pads then result = ("%s ? %s : 0"):format(vectors.element:within { bounds[1] }, result) end
            vectors.element:add(("values[%s] = %s;"):format(j, result))
        end
    end
    return top, vectors
end

---Defines two functions of a vector's place, where the rows of a batch are counted through. `fetch` starts its loads,
---and `finish` stores its results, or else leaves them in `values`.
---@param plan Plan
---@param width integer
---@return Code
function Hook:code(plan, width)
    local top, vectors = self:lower(plan, width)
    return CODE {
        top = top.lines, loads = vectors.loads.lines, body = access.body(vectors), width = width,
        members = lists.map(vectors.declared, function(loaded) return ("%s %s;"):format(loaded.type, loaded.name) end),
    }
end

---What a tile of the host's value becomes, and the tiles that it needs for that.
---@param ix Index
---@param h Hook
---@param rows integer of the tile
---@param columns integer
---@return {spans: Tile, made: Placed[], needs: Placed[]}?
---@return TileRefusal?
local function tiles(ix, h, rows, columns)
    local shape, t = h.stage.shape, { counts = {}, blocks = {} }
    for d, extent in ipairs(shape) do
        t.counts[d] = d == #shape and columns or d == #shape - 1 and rows or 1
        t.blocks[d] = expr.ceil_div(extent, t.counts[d])
    end
    local spans, nodes = tiling.tile(ix, t), results(h)
    ---@type Placed[]?, Placed[]?, TileRefusal?
    local made, needs, refusal = { { node = nodes[1], tile = spans } }, nil, nil
    if h.places then made, refusal = propagate.push(ix, { { node = h.host, tile = spans } }, nodes) end
    if made then needs, refusal = propagate.pull(ix, made, { relaxed = true, leaves = h.stage.memory }) end
    return needs and { spans = spans, made = made, needs = needs }, refusal
end

---Why a user's rule refuses a host's tile, if one does. Kiln's own rules need not, as the code goes by elements.
---@param rows integer
---@param columns integer
---@return string?
function Hook:objection(rows, columns)
    if not self.stage.custom then return nil end
    local _, refusal = tiles(Index.new(), self, rows, columns)
    return refusal and refusal.text
end

---Comments that give the tile that each input needs.
---@param name string
---@param rows integer
---@param columns integer
---@return Text
function Hook:describe(name, rows, columns)
    if self.pairs then return ("// The %s takes columns in pairs, one from each half."):format(name) end
    local ix = Index.new()
    local found, refusal = tiles(ix, self, rows, columns)
    local lines = { found and ("// The %s takes the tile %s."):format(name, tile.text(ix, found.spans)) or {} }
    for i, made in ipairs(found and self.places and found.made or {}) do
        lines[#lines + 1] = ("//   %s gets %s"):format(self.stage.targets[i].memory.symbol, tile.text(ix, made.tile))
    end
    return { lines, kernel.describe(ix, self.stage, found and found.needs, refusal) }
end

return Hook
