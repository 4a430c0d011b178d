-- The operations that move elements and change none, down to a ref's get and swap, and those
-- that make an array from nothing.
local arithmetic = require "lib.fuse.arithmetic"
local checks = require "lib.fuse.checks"
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local graph = require "lib.fuse.graph"
local lists = require "lib.lists"
local operands = require "lib.fuse.operands"
local promotion = require "lib.fuse.promotion"

local F = {}

local array, integer, list, text, fixed = operands.array, operands.integer, operands.list, graph.text, graph.fixed
local cast, copy = arithmetic.functions.cast, lists.copy

---A node of the dtype of its first operand.
local function moved(node, ...)
    node.dtype, node.weak = promotion.of { node.args[1] }
    return graph.add(node, ...)
end

function F.iota(shape, axis)
    shape = operands.shape(shape)
    axis = operands.axis(axis or #shape == 1 and 0 or nil, #shape)
    return graph.add({ op = "iota", args = {}, shape = shape, axis = axis, dtype = "i64" }, axis)
end

function F.noise(key, shape)
    return graph.add { op = "noise", args = { operands.start(key) }, shape = operands.shape(shape), dtype = "f32" }
end

function F.full(value, shape)
    if array(value).shape[1] then graph.fail("the value has shape %s; expected a single one", text(value.shape)) end
    return moved { op = "full", args = { array(value) }, shape = operands.shape(shape) }
end

---Without `dims`, the last dimensions line up.
function F.broadcast(x, shape, dims)
    x, shape = array(x), operands.shape(shape)
    local map = dims and operands.axes(dims, "dims", #shape, #x.shape) or {}
    for d, extent in ipairs(x.shape) do
        local axis = map[d] or #shape - #x.shape + d
        if axis < 1 or extent ~= 1 and extent ~= shape[axis] then
            graph.fail("%s does not broadcast to %s", text(x.shape), text(shape))
        end
        map[d] = extent == shape[axis] and axis or 0
    end
    return moved({ op = "rearrange", args = { x }, shape = shape, maps = { map } }, map)
end

---Without `perm`, the last two dimensions trade places.
function F.transpose(x, perm)
    x = array(x)
    local rank, shape, map = #x.shape, {}, {}
    if not perm and rank < 2 then graph.fail("%s has no two dimensions to trade", text(x.shape)) end
    local order = perm and operands.axes(perm, "perm", rank, rank) or {}
    for d = 1, rank do
        local from = order[d] or d < rank - 1 and d or 2 * rank - 1 - d
        shape[d], map[from] = x.shape[from], d
    end
    if rank > 0 and map[rank] ~= rank then -- a tile is transposed in shared memory, which takes exact rows
        fixed(shape[rank])
        fixed(x.shape[rank])
    end
    return moved({ op = "rearrange", args = { x }, shape = shape, maps = { map } }, map)
end

---The product of the extents that are numbers, and the list of those that are not.
local function factors(shape)
    local count, dynamic = 1.0, {}
    for _, extent in ipairs(shape) do
        if expr.is_symbolic(extent) then
            dynamic[#dynamic + 1] = extent
            dynamic[#dynamic + 1] = count
        elseif extent ~= -1 then
            count = count * extent
        end
    end
    return count, dynamic
end

---One extent may be -1, for what is left.
function F.reshape(x, wanted)
    x = array(x)
    local shape, open = operands.shape(wanted, -1), nil
    for d, extent in ipairs(shape) do
        if extent == -1 then open = not open and d or graph.fail "only one extent may be -1" end
    end
    local count, dynamic = factors(x.shape)
    if open then
        shape[open] = dynamic[1] and not select(2, factors(shape))[1] and dynamic[1]
            or math.tointeger(count / factors(shape)) or -1
    end
    local new_count, new_dynamic = factors(shape)
    if new_count ~= count or shape[open] == -1 or text(dynamic) ~= text(new_dynamic) then
        graph.fail("%s cannot become %s", text(x.shape), text(operands.shape(wanted, -1)))
    end
    return text(shape) == text(x.shape) and x or moved { op = "reshape", args = { x }, shape = shape }
end

function F.squeeze(x, axes)
    x = array(x)
    local _, dropped = operands.axes(axes, "axes", #x.shape)
    local shape = {}
    for d, extent in ipairs(x.shape) do
        if dropped[d] and extent ~= 1 then graph.fail("axis %d of %s is not of size 1", d - 1, text(x.shape)) end
        shape[#shape + 1] = not dropped[d] and extent or nil
    end
    return F.reshape(x, shape)
end

function F.unsqueeze(x, axis)
    local shape = copy(array(x).shape)
    table.insert(shape, operands.axis(axis, #shape + 1), 1)
    return F.reshape(x, shape)
end

---One side of an equation, as a string of letters for each dimension.
local function read_side(side)
    local groups = {}
    local rest = side:gsub("%s", ""):gsub("%(?%a+%)?", function(part)
        local bracketed = part:match "^%((%a+)%)$"
        if not bracketed and part:find "[()]" then return nil end
        for group in (bracketed or part):gmatch(bracketed and ".+" or ".") do
            groups[#groups + 1] = group
        end
        return ""
    end)
    return rest == "" and groups or graph.fail("cannot read '%s'", side)
end

function F.einshape(x, equation, sizes)
    x = array(x)
    local left, right = tostring(equation):match "^(.-)%->(.*)$"
    if not left then graph.fail("expected an equation like 'a(bc)->c(ba)', not '%s'", tostring(equation)) end
    local from, to, extents, opened = read_side(left), read_side(right), {}, {}
    if #from ~= #x.shape then graph.fail("'%s' does not have the rank of %s", left, text(x.shape)) end
    if sizes ~= nil and type(sizes) ~= "table" then graph.fail("sizes is %s; expected the like of {b = 2}", sizes) end
    for letter in pairs(sizes or {}) do
        if not (tostring(letter):find "^%a$" and left:find(letter)) then graph.fail("'%s' has no %s", left, letter) end
    end
    for d, group in ipairs(from) do
        local rest, open = x.shape[d], nil
        for letter in group:gmatch "." do
            local given = sizes and sizes[letter] and integer(sizes[letter], letter, 1)
            if extents[letter] or open == letter then graph.fail("'%s' has %s twice", left, letter) end
            if given and fixed(rest) % given ~= 0 then graph.fail("%s=%d does not divide %d", letter, given, rest) end
            if not given and open then graph.fail("sizes must give %s or %s", open, letter) end
            extents[letter], rest, open = given or nil, rest // (given or 1), not given and letter or open
        end
        if open then extents[open] = rest end
    end
    local letters, order, closed = table.concat(from), {}, {}
    for letter in letters:gmatch "." do
        opened[#opened + 1] = extents[letter]
    end
    for d, group in ipairs(to) do
        closed[d] = 1
        for letter in group:gmatch "." do
            order[#order + 1] = (letters:find(letter) or graph.fail("'%s' has no %s", left, letter)) - 1
            closed[d] = #group == 1 and extents[letter] or closed[d] * fixed(extents[letter])
        end
    end
    if #order ~= #letters then graph.fail("the sides of '%s' have different letters", equation) end
    return F.reshape(F.transpose(F.reshape(x, opened), order), closed)
end

---A negative start or stop counts from the end, and a stop of `false` is the end.
function F.slice(x, start, stop, step)
    x = array(x)
    local function bound(what)
        return function(value, d)
            if value == 0 then return 0 end
            if value == false or value == x.shape[d] then return x.shape[d] end
            local at = integer(value, ("%s on axis %d"):format(what, d - 1), -fixed(x.shape[d]), fixed(x.shape[d]))
            return at < 0 and at + x.shape[d] or at
        end
    end
    local rank, shape = #x.shape, {}
    start, stop = list(start, "start", bound "start", rank), list(stop, "stop", bound "stop", rank)
    step = step and list(step, "step", function(value) return integer(value, "a step", 1) end, rank) or {}
    for d = 1, rank do
        step[d] = step[d] or 1
        local all = start[d] == 0 and stop[d] == x.shape[d] and step[d] == 1
        if not all and fixed(stop[d]) < fixed(start[d]) then graph.fail("axis %d stops before it starts", d - 1) end
        shape[d] = all and stop[d] or expr.ceil_div(stop[d] - start[d], step[d])
        if not all then fixed(x.shape[d]) end
    end
    return moved({ op = "slice", args = { x }, shape = shape, start = start, step = step }, start, step)
end

---An extent of `false` is all of that dimension.
local function window(x, size, what)
    return list(size, what, function(extent, d)
        if extent == false or extent == x.shape[d] then return x.shape[d] end
        return integer(extent, "an extent of " .. what, 0, fixed(x.shape[d]))
    end, #x.shape)
end

local function start_of(value)
    local start = operands.start(value)
    return start.dtype == "u64" and cast(arithmetic.functions.min(start, math.maxinteger), "i64") or start
end

local function with_starts(args, starts) return lists.join(args, list(starts, "starts", start_of, #args[1].shape)) end

function F.dynamic_slice(x, starts, size)
    x = array(x)
    return moved { op = "dynamic_slice", args = with_starts({ x }, starts), shape = window(x, size, "size") }
end

function F.dynamic_update_slice(base, update, starts)
    base, update = array(base), array(update)
    window(base, update.shape, "the update's shape")
    local result, weak = promotion.of { base, update }
    local args = with_starts(arithmetic.conform({ base, update }, result), starts)
    return graph.add { op = "update", args = args, shape = base.shape, dtype = result, weak = weak }
end

local function pieces_of(value)
    local pieces = list(value, "the list of pieces", array)
    return pieces[1] and pieces or graph.fail "there are no pieces"
end

function F.concatenate(pieces, axis)
    pieces = pieces_of(pieces)
    local shape, offsets = copy(pieces[1].shape), {}
    axis = operands.axis(axis or 0, #shape)
    shape[axis] = 0
    for k, piece in ipairs(pieces) do
        local others = copy(piece.shape)
        others[axis] = shape[axis]
        if #piece.shape ~= #shape or text(others) ~= text(shape) then
            graph.fail("the shapes %s and %s do not match", text(pieces[1].shape), text(piece.shape))
        end
        offsets[k], shape[axis] = shape[axis], shape[axis] + fixed(piece.shape[axis])
    end
    local result, weak = promotion.of(pieces)
    pieces = arithmetic.conform(pieces, result)
    return graph.add({
        op = "concatenate", args = pieces, shape = shape, dtype = result, weak = weak, axis = axis, offsets = offsets,
    }, axis)
end

function F.stack(pieces, axis)
    return F.concatenate(list(pieces_of(pieces), "", function(piece) return F.unsqueeze(piece, axis or 0) end), axis)
end

---`low` and `high` have the number of elements to add before and after, for each axis.
function F.pad(x, low, high, value)
    x = array(x)
    local function widths(given, what)
        return list(given, what, function(width) return integer(width, "an entry of " .. what, 0) end, #x.shape)
    end
    low, high = widths(low, "low"), widths(high, "high")
    local filler = cast(value or 0, x.dtype)
    for d in ipairs(x.shape) do
        local function margin(width)
            local shape = copy(x.shape)
            shape[d] = width
            return { width > 0 and F.full(filler, shape) or nil }
        end
        local pieces = lists.join(lists.join(margin(low[d]), { x }), margin(high[d]))
        x = pieces[2] and F.concatenate(pieces, d - 1) or x
    end
    return x
end

function F.split(x, axis, sizes)
    x = array(x)
    axis = operands.axis(axis, #x.shape)
    ---@type Int[], Int[]
    local start, stop = list(x.shape, "", function() return 0 end), copy(x.shape)
    sizes, stop[axis] = list(sizes, "sizes", function(size) return integer(size, "a size", 0) end), 0
    local total = 0
    for _, size in ipairs(sizes) do
        total = total + size
    end
    if total ~= x.shape[axis] then graph.fail("%s does not add up to %s", text(sizes), tostring(x.shape[axis])) end
    return table.unpack(list(sizes, "", function(size)
        start[axis], stop[axis] = stop[axis], stop[axis] + size
        local piece = F.slice(x, start, stop)
        local node = { op = "split", args = { x }, shape = piece.shape, axis = axis, expansion = piece }
        return moved(node, axis, piece.id)
    end))
end

function F.tile(x, reps)
    x = array(x)
    reps = list(reps, "reps", function(count) return integer(count, "a count", 0, 1 << 31) end, #x.shape)
    local shape = list(x.shape, "", function(extent, d)
        return reps[d] == 1 and extent or integer(1.0 * fixed(extent) * reps[d], "an extent", 0)
    end)
    return moved { op = "tile", args = { x }, shape = shape }
end

---What a window of a ref now holds, its size with a 1 for each `false`, its place in the ref, and its starts.
local function view(ref, starts, size, stores)
    if array(ref).op ~= "input" then graph.fail "the first operand must be one of the call's tensors" end
    local kept = {}
    size = window(ref, list(size or {}, "size", function(extent)
        kept[#kept + 1] = extent or nil
        return extent or 1
    end), "size")
    starts = list(starts or {}, "starts", function(value, d)
        local start, last = start_of(value), size[d] == ref.shape[d] and 0 or ref.shape[d] - size[d]
        return (stores or last > 0) and checks.start(start, last) or start -- a whole load needs no start
    end, #size)
    local contents = graph.current().contents[ref] or ref
    return F.reshape(F.dynamic_slice(contents, starts, size), kept), size, F.dynamic_slice(ref, starts, size), starts
end

function F.get(ref, starts, size)
    local now, _, place = view(ref, starts, size)
    place = F.reshape(place, now.shape)
    if now == place then return now end
    return moved({ op = "access", args = { place }, shape = now.shape, expansion = now }, now.id)
end

function F.swap(ref, value, starts, size)
    local g, old, full_size, place, at = graph.current(), view(ref, starts, size, true)
    value = array(value)
    if text(value.shape) ~= text(old.shape) then
        graph.fail("the value has shape %s; expected %s", text(value.shape), text(old.shape))
    end
    if dtype.is_float(value.dtype) and not dtype.is_float(ref.dtype) then
        graph.fail("the value is %s, but %s is %s", value.dtype, ref.name, ref.dtype)
    end
    local stored = F.reshape(cast(value, ref.dtype), full_size)
    local passed, lasts = checks.passed(at), {}
    local new = passed and arithmetic.functions.select(passed, stored, F.reshape(old, full_size)) or stored
    g.contents[ref] = F.dynamic_update_slice(g.contents[ref] or ref, new, at)

    -- A start that is worked out gets a node that no index expression looks past, so that it can be kept.
    starts = lists.map(at, function(start, d)
        lasts[d] = start.last
        return start.op == "literal" and start or cast(start, "i64")
    end)
    table.insert(g.stores, { ref = ref, value = stored, starts = starts, lasts = lasts })
    local args = { F.reshape(place, old.shape), value }
    return moved({ op = "access", args = args, shape = old.shape, expansion = old }, old.id)
end

return F
