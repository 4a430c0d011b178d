-- How a tile crosses each operation. `pull` goes from a tile of the result to one for each operand, and `push` from
-- those of some operands, the rest being nil, to the tile that they complete. An operand of rank 0 needs none.
local dtype = require "lib.dtype"
local errors = require "lib.errors"
local expr = require "lib.expr"
local graph = require "lib.fuse.graph"
local lists = require "lib.lists"
local regroup = require "lib.fuse.regroup"
local tile = require "lib.fuse.tile"

---@class Rule
---@field pull fun(ix: Index, node: Node, spans: Tile, exact: boolean?): table<integer, Tile>
---@field push fun(ix: Index, node: Node, given: table<integer, Tile>): Tile?

local with = lists.with

local rules = {}

---@type table<string, Rule>
rules.of = {}
local R = rules.of

---@param class RefusalClass
---@param ix Index
---@param node Node
---@param spans Tile
---@param why string
local function refuse(class, ix, node, spans, why, ...)
    local shapes = {}
    for _, arg in ipairs(node.args) do
        shapes[#shapes + 1] = arg.shape[1] and graph.text(arg.shape) or nil
    end
    tile.refuse(class, "%s from %s to %s, with the block %s: %s", node.label, table.concat(shapes, ", "),
        graph.text(node.shape), tile.text(ix, spans), why:format(...))
end
local each = lists.map

---Takes a span for an axis of the result, which must agree with any that it has.
local function merge(ix, node, result, axis, spans, d)
    local extent = node.shape[axis]
    if result[axis] and tile.span_key(ix, result[axis], extent) ~= tile.span_key(ix, spans[d], extent) then
        refuse("paths_disagree", ix, node, spans, "another operand has %s on axis %d", tile.text(ix, { result[axis] }),
            axis - 1)
    end
    result[axis] = result[axis] or spans[d]
end

---- Operations whose axes map to one another -----------------------------------------------------------------------

-- `maps[k][d]` is the axis of the result that axis d of operand k follows: 0 if it is stretched, and -n if it is the
-- n-th that is folded away.

---@param node Node
---@param spans Tile
---@param folded Tile? for the axes that are folded away, which are otherwise whole
---@return Tile[]
function rules.follow(node, spans, folded)
    return each(node.maps, function(map, k)
        return each(map, function(axis, d)
            return spans[axis] or folded and folded[-axis] or tile.whole(node.args[k].shape[d])
        end)
    end)
end

local MAPPED = { pull = function(_, node, spans) return rules.follow(node, spans) end }

function MAPPED.push(ix, node, given)
    local result = {}
    for k, spans in pairs(given) do
        for d, axis in ipairs(node.maps[k]) do
            if axis < 0 and not tile.is_whole(ix, spans[d], node.args[k].shape[d]) then
                refuse("partial_sum", ix, node, spans, "it has only a part of axis %d", d - 1)
            end
        end
    end
    for k, spans in pairs(given) do
        for d, axis in ipairs(node.maps[k]) do
            if axis > 0 then merge(ix, node, result, axis, spans, d) end
        end
    end
    return each(node.shape, function(extent, axis) return result[axis] or tile.whole(extent) end)
end

R.elementwise, R.rearrange, R.contraction, R.take = MAPPED, MAPPED, MAPPED, MAPPED

local SOURCE = { pull = function() return {} end, push = function() return nil end }
for _, op in ipairs { "input", "scalar", "literal", "count", "full", "iota", "noise" } do
    R[op] = SOURCE
end

---- Windows --------------------------------------------------------------------------------------------------------

local INDEX_OPERATIONS = {
    add = function(a, b) return a + b end,
    sub = function(a, b) return a - b end,
    neg = function(a) return -a end,
    check = function(a) return a end,
    min = expr.min,
    max = expr.max,
    relu = function(a) return expr.max(a, 0) end,
    mul = function(a, b, ix) return 1.0 * ix:multiple(a) * ix:multiple(b) < 2.0 ^ 40 and a * b end,
    floor_div = function(a, b) return math.type(b) == "integer" and b > 0 and a // b end,
    mod = function(a, b) return math.type(b) == "integer" and b > 0 and a % b end,
}

---An integer node of rank 0 as an index expression. What that cannot express becomes a variable, in `ix.scalars`.
---@param ix Index
---@param node Node
---@return Int
function rules.integer(ix, node)
    if node.op == "literal" and math.abs(node.value + 0.0) < 2.0 ^ 40 then return node.value end
    if ix.integers[node] then return ix.integers[node] end
    local operation = dtype.is_integer(node.dtype) and node.dtype ~= "u64" and INDEX_OPERATIONS[node.operation]
    ---@type Int|false|nil
    local e = operation
        and operation(rules.integer(ix, node.args[1]), node.args[2] and rules.integer(ix, node.args[2]), ix)
    -- A check must be carried out, and a narrow integer may wrap. Of those, only the factors of 2 are kept.
    if not e or node.operation == "check" or node.dtype ~= "i64" then
        local name = node.op == "scalar" and "arg_" .. node.name or "start" .. node.id
        local factor = e and expr.pow2_factor(ix:multiple(e), 128) or 1
        ix.scalars[name], e = node, ix:variable(name, math.mininteger, math.maxinteger) // factor * factor
    end
    ix.integers[node] = ix(e)
    return ix.integers[node]
end

---A start, clamped so that the window lies within the array.
---@param ix Index
---@param start Node
---@param extent Int
---@param size Int
---@return Int
function rules.start(ix, start, extent, size)
    return extent == size and 0 or ix(expr.min(expr.max(rules.integer(ix, start), 0), extent - size))
end

---Shifts a tile between an array and a window of it. The starts are the node's last operands.
local function shift_by_starts(ix, node, spans, window, sign)
    return each(spans, function(span, d)
        local start = rules.start(ix, node.args[#node.args - #spans + d], node.args[1].shape[d], window[d])
        return tile.shift(ix, span, sign * start)
    end)
end

R.slice = {
    pull = function(ix, node, spans)
        return { each(spans, function(span, d)
            if node.step[d] == 1 then return tile.shift(ix, span, node.start[d]) end
            if span.count ~= 1 and node.shape[d] > 1 then
                refuse("not_rectangular", ix, node, spans, "a step leaves gaps on axis %d", d - 1)
            end
            return { first = ix(node.start[d] + span.first * node.step[d]), count = 1 }
        end) }
    end,
    push = function(ix, node, given)
        return each(given[1], function(span, d)
            if node.step[d] == 1 then return tile.shift(ix, span, -node.start[d]) end
            if tile.is_whole(ix, span, node.args[1].shape[d]) then return tile.whole(node.shape[d]) end
            return refuse("not_rectangular", ix, node, given[1], "axis %d has a step, so it must be whole", d - 1)
        end)
    end,
}

R.dynamic_slice = {
    pull = function(ix, node, spans) return { shift_by_starts(ix, node, spans, node.shape, 1) } end,
    push = function(ix, node, given) return given[1] and shift_by_starts(ix, node, given[1], node.shape, -1) end,
}

R.update = {
    pull = function(ix, node, spans) return { spans, shift_by_starts(ix, node, spans, node.args[2].shape, -1) } end,
    push = function(ix, node, given)
        local result = given[2] and shift_by_starts(ix, node, given[2], node.args[2].shape, 1)
        for d in ipairs(result and given[1] or {}) do
            merge(ix, node, result, d, given[1], d)
        end
        return result or given[1]
    end,
}

R.concatenate = {
    -- Where the pieces start on block boundaries, an idle one's tile stays inside it. An exact tile lies outside.
    pull = function(ix, node, spans, exact)
        local axis, span = node.axis, spans[node.axis]
        local aligned = not exact and ix:multiple(span.first) % span.count == 0
        for _, offset in ipairs(node.offsets) do
            aligned = aligned and offset % span.count == 0
        end
        return each(node.args, function(piece, k)
            local extent, own = piece.shape[axis], tile.shift(ix, span, -node.offsets[k])
            if not exact and tile.is_whole(ix, span, node.shape[axis]) then
                own = tile.whole(extent)
            elseif aligned then
                own.first = ix(expr.min(expr.max(own.first, 0), expr.max(extent - 1, 0) // span.count * span.count))
            end
            return with(spans, axis, own)
        end)
    end,
    push = function(ix, node, given)
        local axis, result, first = node.axis, {}, next(given)
        if not next(given, first) then
            return with(given[first], axis, tile.shift(ix, given[first][axis], node.offsets[first]))
        end
        for k, spans in pairs(given) do
            if not tile.is_whole(ix, spans[axis], node.args[k].shape[axis]) then
                refuse("not_rectangular", ix, node, spans, "of several pieces, each must be whole on axis %d", axis - 1)
            end
        end
        for _, spans in pairs(given) do
            for d in ipairs(spans) do
                if d ~= axis then merge(ix, node, result, d, spans, d) end
            end
        end
        result[axis] = tile.whole(node.shape[axis])
        return result
    end,
}

R.split = {
    pull = function(_, node, spans) return { with(spans, node.axis, tile.whole(node.args[1].shape[node.axis])) } end,
    push = function(ix, node, given)
        local whole = tile.is_whole(ix, given[1][node.axis], node.args[1].shape[node.axis])
        return whole and with(given[1], node.axis, tile.whole(node.shape[node.axis]))
            or R.slice.push(ix, node.expansion, given)
    end,
}

---Of a get or a swap: its operands are the window as it was at the start, and any value.
R.access = {
    pull = function(_, _, spans) return { spans, spans } end,
    push = function(_, node, given) return given[#node.args] end,
}

---- Others ---------------------------------------------------------------------------------------------------------

local function reshaped(ix, node, spans, from, to)
    local result, extent = regroup(ix, spans, from, to)
    return result or refuse("not_rectangular", ix, node, spans, "it should run in multiples of %d", extent)
end

R.reshape = {
    pull = function(ix, node, spans) return { reshaped(ix, node, spans, node.shape, node.args[1].shape) } end,
    push = function(ix, node, given) return reshaped(ix, node, given[1], node.args[1].shape, node.shape) end,
}

R.tile = {
    pull = function(ix, node, spans)
        return { each(spans, function(span, d)
            local period = node.args[1].shape[d]
            if period == node.shape[d] then return span end
            if span.count >= period then return tile.whole(period) end
            if period % span.count ~= 0 or ix:multiple(span.first) % span.count ~= 0 then
                refuse("not_rectangular", ix, node, spans, "it wraps around on axis %d", d - 1)
            end
            return { first = ix(span.first % period), count = span.count, bound = span.bound }
        end) }
    end,
    push = function(ix, node, given)
        return each(given[1], function(span, d)
            local period = node.args[1].shape[d]
            if period == node.shape[d] then return span end
            if tile.is_whole(ix, span, period) then return tile.whole(node.shape[d]) end
            return refuse("not_rectangular", ix, node, given[1], "its copies lie apart on axis %d", d - 1)
        end)
    end,
}

local CLASSES = { not_rectangular = true, partial_sum = true, paths_disagree = true }

local function is_index(value) return math.type(value) == "integer" or expr.is_symbolic(value) end

---Asks a user's rule, and checks its tiles of `arrays`.
local function users_tiles(ix, node, spans, arrays, rule)
    local succeeded, answer, class = pcall(rule)
    if not succeeded then errors.refuse("the rule of %s: %s", node.label, tostring(answer)) end
    if type(answer) ~= "table" then
        refuse(CLASSES[class] and class or "not_rectangular", ix, node, spans, "its own rule refuses that")
    end
    return each(arrays, function(array, k)
        local own = each(type(answer[k]) == "table" and answer[k] or {}, function(span, d)
            if span and not (type(span) == "table" and is_index(span.first) and is_index(span.bound or 0)) then
                errors.refuse("the rule of %s: expected a span such as {first = 0, count = 8}", node.label)
            end
            for field in pairs(span or {}) do
                if field ~= "first" and field ~= "count" and field ~= "bound" then
                    errors.refuse("the rule of %s: a span has '%s'; expected first, count or bound", node.label, field)
                end
            end
            return span or tile.whole(array.shape[d] or 1)
        end)
        return (own[1] or array.shape[1]) and tile.admit(ix, own, array) or own
    end)
end

R.custom = {
    pull = function(ix, node, spans)
        if node.maps then return MAPPED.pull(ix, node, spans) end
        if not node.custom.pull then refuse("not_rectangular", ix, node, spans, "it has no pull rule") end
        return users_tiles(ix, node, spans, node.args, function() return node.custom.pull(spans, node.result) end)
    end,
    push = function(ix, node, given)
        if node.maps then return MAPPED.push(ix, node, given) end
        local spans = given[next(given)]
        if not node.custom.push then refuse("no_spec", ix, node, spans, "it has no push rule") end
        return users_tiles(ix, node, spans, { node }, function()
            local answer, class = node.custom.push(given, node.result)
            return answer and { answer }, class
        end)[1]
    end,
}

return rules
