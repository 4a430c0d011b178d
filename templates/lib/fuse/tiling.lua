-- How a stage is laid over blocks and threads, and which of the ways is likely to be fastest.
--
-- A block takes one tile of the frame. Its threads are one team, unless the stage has reductions; then each team of
-- `lanes` takes one of their rows. A team sweeps its elements in row-major order, a vector to a lane.
local Index = require "lib.fuse.index"
local Schedule = require "lib.fuse.stages"
local errors = require "lib.errors"
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local fitted = require "lib.fitted"
local graph = require "lib.fuse.graph"
local lists = require "lib.lists"
local propagate = require "lib.fuse.propagate"
local tile = require "lib.fuse.tile"

---@class Sweep
---@field extents Int[]
---@field elements Int
---@field width integer of a vector
---@field pieces integer vectors that a thread holds at once
---@field chunks Int times that it does so

---@class FuseTiling
---@field threads integer
---@field lanes integer
---@field width integer the most that a sweep may take
---@field resident integer? blocks for each multiprocessor, if they walk along a folded axis
---@field counts Int[] the tile of the frame
---@field blocks Int[] along each axis
---@field sweep Sweep over a team's part of it
---@field staged Placed[] tiles of inputs that go through shared memory
---@field shared integer bytes

---@class Knob
---@field untuned any[]? its values for a stage that the config does not decide

local tiling = {}

local MOST_PIECES, STREAMED_PIECES, DYNAMIC_PIECES, MOST_SERIAL_TERMS = 8, 4, 2, 1 << 14

---@param stage_of fun(p: Problem): Stage
---@return Knob[]
function tiling.knobs(stage_of)
    local function teamed(_, p) return stage_of(p).outer ~= nil end
    local function ragged(c, p)
        local shape = stage_of(p).shape
        return not teamed(c, p) and #shape > 1 and expr.is_symbolic(shape[#shape])
    end
    return {
        { "threads", { 256, 128, 512, 1024 } },
        { "width", { 8, 4, 2, 1, 16 }, doc = "adjacent elements that a thread takes together" },
        { "pieces", { 2, 4, 1, 8 }, when = function(c, p) return not teamed(c, p) end, doc = "vectors to a thread" },
        { "lanes", { 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024 }, when = teamed, doc = "threads to a reduction" },
        {
            "staged_rows", { 64, 32, 16, 128, 0 }, when = function(_, p) return stage_of(p).across ~= nil end,
            doc = "of a tile that is transposed in shared memory; 0 reads it in place",
        },
        {
            "columns", { 1024, 256, 64, 16, 4096 }, when = ragged, untuned = { 64 }, -- which suits any length
            doc = "of a tile, where the rows' length is dynamic",
        },
        {
            "resident", { 4, 2, 8, 1 }, when = function(_, p) return stage_of(p).frame.folded ~= nil end,
            doc = "blocks for each multiprocessor, in a reduction over many blocks",
        },
    }
end

---A tile of at most so many elements, as whole as it can be from the innermost axis on.
local function fill(shape, elements)
    local counts = {}
    for d = #shape, 1, -1 do
        local whole = not expr.is_symbolic(shape[d]) and shape[d] <= elements and #shape > 1
        counts[d] = whole and math.max(shape[d], 1) or shape[d] == 1 and 1 or elements
        elements = elements // counts[d]
    end
    return counts
end

---@param extents Int[]
---@param lanes integer
---@param widest integer
---@return Sweep
function tiling.sweep(extents, lanes, widest)
    local elements, row = expr.product(extents), extents[#extents] or 1
    local width = expr.pow2_factor(math.tointeger(row) or extents[2] and 1 or 0, widest)
    local vectors = expr.ceil_div(elements, lanes * width)
    local pieces = expr.is_symbolic(vectors) and DYNAMIC_PIECES or vectors > MOST_PIECES and STREAMED_PIECES
    local sweep = { extents = extents, elements = elements, width = width, pieces = pieces or vectors }
    sweep.chunks = pieces and expr.ceil_div(vectors, pieces) or 1
    return sweep
end

---A block's tile of the frame, over the grid g0, g1, ...
---@param ix Index
---@param t {counts: Int[], blocks: Int[]}
---@return Tile
function tiling.tile(ix, t)
    local spans = {}
    for d, count in ipairs(t.counts) do
        local block = ix:counter("g" .. d - 1, expr.min(t.blocks[d], (1 << 31) - 1))
        spans[d] = { first = ix(block * count), count = count }
    end
    return spans
end

---The tiles that a block needs.
---@param ix Index
---@param stage Stage
---@param spans Tile
---@param exact boolean? as for propagate.pull
---@return Placed[]?
---@return TileRefusal?
function tiling.needs(ix, stage, spans, exact)
    local roots = lists.map(stage.targets, function(target) return { node = target.node, tile = spans } end)
    return propagate.pull(ix, roots, { relaxed = true, exact = exact, leaves = stage.memory })
end

---Pads a staged tile's rows to an odd length, so that a column spreads over the banks.
---@param spans Tile
---@return integer[] extents of the tile in shared memory
function tiling.padded(spans)
    return lists.map(spans, function(span, d) return d == #spans and span.count | 1 or span.count end)
end

---The shared memory for a staged tile, which holds values as they are computed with.
---@param stage Stage
---@param need Placed
---@return integer
function tiling.staged_bytes(stage, need)
    local size = dtype.is_float(need.node.dtype) and stage.real == "f32" and 4 or 8
    return expr.round_up(expr.product(tiling.padded(need.tile)), 4) * size --[[@as integer]]
end

---Those of a block's tiles whose rows follow the axis `across`.
---@param ix Index
---@param stage Stage
---@param spans Tile
---@return Placed[]?
---@return TileRefusal?
function tiling.transposed(ix, stage, spans)
    local needs, refusal = tiling.needs(ix, stage, spans, true)
    local rows, columns = spans[stage.across].count, spans[#spans].count
    return needs and lists.filter(needs, function(need)
        local row = need.tile[#need.tile]
        if row.count ~= rows or expr.product(tile.counts(need.tile)) ~= rows * columns then return false end

        -- The counts of a square tile do not tell. Its place does, or its extent if one block spans that.
        if row.first == 0 then return need.node.shape[#need.tile] == stage.shape[stage.across] end
        return not ix:form(row.first).uses["g" .. #spans - 1]
    end), refusal
end

---The size of the widest running result of a stage's partial reductions.
---@param stage Stage
---@return integer
local function total_bytes(stage)
    local widest = 1
    for _, target in ipairs(stage.targets) do
        widest = math.max(widest, target.partial and dtype.size[target.memory.dtype] or 1)
    end
    return widest
end

local function lay_out(stage, c)
    local t = { threads = c.threads, lanes = rawget(c, "lanes") or c.threads, width = c.width, shared = 0 }
    local shape, rows = stage.shape, rawget(c, "staged_rows") or 0
    if stage.outer then
        if t.lanes > t.threads then return nil, "lanes exceeds threads" end
        t.counts = fill(lists.copy(shape, 1, stage.outer), t.threads // t.lanes)
        table.move(shape, stage.outer + 1, #shape, stage.outer + 1, t.counts)
        t.shared = t.threads * 8
    elseif rows > 0 then
        local columns = t.threads * c.pieces * c.width // rows
        if columns < math.max(16, c.width) or columns > 256 then return nil, "a transpose takes 16 to 256 columns" end
        t.counts = fill(shape, 1)
        t.counts[stage.across], t.counts[#shape] = rows, columns
    else
        local elements, columns = t.threads * c.pieces * c.width, rawget(c, "columns")
        if columns and columns > elements then return nil, "columns exceeds the tile" end
        t.counts = fill(columns and lists.join(lists.copy(shape, 1, #shape - 1), { columns }) or shape, elements)
    end
    t.blocks, t.resident = {}, rawget(c, "resident")
    for d, count in ipairs(t.counts) do
        t.blocks[d] = expr.is_symbolic(count) and 1 or expr.ceil_div(shape[d], math.max(count --[[@as integer]], 1))
    end
    t.sweep = tiling.sweep(lists.copy(t.counts, (stage.outer or 0) + 1), t.lanes, t.width)
    if stage.frame.folded then
        if t.sweep.chunks ~= 1 then return nil, "the running results must fit in registers" end
        t.shared = math.max(t.shared, expr.product(t.counts) * total_bytes(stage) --[[@as integer]])
    end
    return t
end

---The sweeps of a tiling: over the frame, and over the terms of each reduction.
local function sweeps(stage, t)
    local all = { t.sweep }
    for _, extents in ipairs(stage.terms) do
        all[#all + 1] = tiling.sweep(extents, t.lanes, stage.interleaved and 1 or t.width)
    end
    return all
end

---What pull says of a tiling, which depends on its tile alone.
local function consult(stage, t, staging)
    local key = graph.text(t.counts) .. tostring(staging)
    if not stage.verdicts[key] then
        local ix, verdict = Index.new(), {}
        local spans = tiling.tile(ix, t)
        if stage.custom then verdict.refusal = select(2, tiling.needs(ix, stage, spans)) end
        if staging and not verdict.refusal then
            verdict.staged, verdict.refusal = tiling.transposed(ix, stage, spans)
        end
        stage.verdicts[key] = verdict
    end
    return stage.verdicts[key].staged or {}, stage.verdicts[key].refusal
end

---@param stage Stage
---@param target Target
---@param c Config
---@return FuseTiling?
---@return string? why not
function tiling.derive(stage, target, c)
    local t, why = lay_out(stage, c)
    if not t then return nil, why end
    local widest, bytes, narrowest = 1, Schedule.bytes(stage)
    for i, sweep in ipairs(sweeps(stage, t)) do
        widest = math.max(widest, sweep.width)
        if i > 1 and graph.volume(sweep.extents) > MOST_SERIAL_TERMS * t.lanes and t.lanes < 1024 then
            return nil, "so long a sum needs more lanes"
        end
        if sweep.width * sweep.pieces * bytes > (1 << 18) // t.threads and sweep.width > 1 then
            return nil, "it needs too many registers"
        end
    end
    if widest < c.width then return nil, "width does not divide the rows" end
    if c.width * narrowest > 32 then return nil, "width is more than two accesses" end

    local staging = (rawget(c, "staged_rows") or 0) > 0
    local staged, refusal = consult(stage, t, staging)
    if refusal then return nil, refusal.text end
    if staging and not staged[1] then return nil, "no input has a tile to transpose" end
    t.staged = staged
    for _, need in ipairs(staged) do
        t.shared = t.shared + tiling.staged_bytes(stage, need)
    end
    if t.shared > target.shared_per_block then return nil, "it needs too much shared memory" end
    return t
end

---A time in no unit: the work of the busiest multiprocessor, raised for whatever keeps memory from being kept busy.
---@param stage Stage
---@param p Problem with numbers for its dimensions, where it has them
---@param t FuseTiling
---@return number
function tiling.estimate(stage, p, t)
    local blocks, bytes, narrowest = graph.volume(t.blocks, p), Schedule.bytes(stage)
    local work = 0
    for _, sweep in ipairs(sweeps(stage, t)) do
        local held = sweep.pieces * sweep.width * bytes
        local access = sweep.width * narrowest
        local together = (stage.interleaved and t.threads // t.lanes or t.lanes) * access
        local for_width = (1 + fitted(0.68) / math.min(access, 16)) * (access > 16 and 1.2 or 1)
        local chunks = graph.volume({ sweep.chunks }, p)
        local for_depth = (1 + fitted(3.7) / held + held * t.threads / fitted(910000)) * (chunks > 1 and 1.2 or 1)
        local penalty = for_width * for_depth * math.max(1, 128 / together) ^ 0.5
        work = work + chunks * sweep.pieces * sweep.width * penalty + (stage.outer and t.lanes > 32 and 2 or 0.5)
    end
    local rows, columns = stage.across and t.counts[stage.across], t.counts[#t.counts]
    if t.staged[1] then work = work * (1 + 8 / (rows * narrowest) + 8 / (columns * narrowest)) end
    if stage.across and not t.staged[1] then work = work * 3 end
    if t.resident then -- blocks that walk stay for good, so about 1024 threads of few registers must fill the card
        local held = t.sweep.pieces * t.sweep.width * bytes
        work = work * (1 + 0.1 * math.abs(math.log(t.resident * t.threads / 1024))) * math.max(1, held / fitted(170))
        local teams = math.min(t.resident * t.threads, 1024) // t.lanes -- while one reduces, the others load
        if stage.outer then work = work * (1 + fitted(1) / teams ^ 2) end
    end
    local rounds = math.ceil(blocks / p.target.multiprocessors)
    return work * math.max(rounds * t.threads, fitted(640)) + t.threads * 1e-3
end

---For a stage that the config does not decide.
---@param stage Stage
---@param p Problem
---@return FuseTiling
function tiling.likeliest(stage, p)
    local best, least, reason = nil, math.huge, nil
    local knobs, c = tiling.knobs(function() return stage end), {}
    local function descend(depth)
        local knob = knobs[depth]
        if knob then
            local choices = knob.untuned or knob[2]
            for _, choice in ipairs((not knob.when or knob.when(c, p)) and choices or { false }) do
                c[knob[1]] = choice or nil
                descend(depth + 1)
            end
            return
        end
        local t, why = tiling.derive(stage, p.target, c)
        local time = t and tiling.estimate(stage, p, t)
        if time and time < least then best, least = t, time end
        reason = why and why:find ":" and why or reason
    end
    descend(1)
    return best or errors.refuse("no tiling is legal: %s", reason) --[[@as FuseTiling]]
end

return tiling
