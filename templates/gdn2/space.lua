-- The configs of the Gated DeltaNet-2 ops, and which are legal.
local block = require "lib.block"
local chunk = require "gdn2.chunk"
local chunk_gradients = require "gdn2.chunk_gradients"
local estimate = require "gdn2.estimate"
local expr = require "lib.expr"
local lists = require "lib.lists"
local pieces = require "gdn2.pieces"
local scan = require "gdn2.scan"
local signature = require "gdn2.signature"
local sweep = require "gdn2.sweep"

local function scans(c) return (rawget(c, "strategy") or "scan") == "scan" end
local function chunked(c) return not scans(c) end

local COUNTS, SHORTEST_PIECE = { 8, 16, 32, 64, 128, 4, 2, 1 }, 256

---A split is worth a search where few long sequences leave the card idle, or where their lengths may differ.
local function tried_strategies(_, p)
    local few = p.has.cu_seqlens or 4 * p.B * p.H <= p.target.multiprocessors
    return { "chunked", "scan", few and p.T >= 4 * SHORTEST_PIECE and "split" or nil }
end

---The two largest counts that need at most two blocks on each SM. Packed sequences may gain from order alone.
local function tried_counts(c, p)
    local blocks = p.H * expr.ceil_div(signature.columns(p), c.warps * c.columns) * pieces.directions(p)
    local most = math.min(2 * p.target.multiprocessors // blocks, signature.rows(p) * p.T // SHORTEST_PIECE)
    most = math.max(2, math.min(most, math.max(table.unpack(COUNTS))))
    return lists.filter(COUNTS, function(n) return n == 1 and p.has.cu_seqlens or n <= most and 4 * n > most end)
end

---The pieces of a split fill the card, so its blocks need no deep pipeline.
local function fewer_if_split(values, fewer) return function(c) return pieces.splits(c) and fewer or values end end

local FEEDERS, STAGES = { 2, 3, 4, 6, 8 }, { 2, 3, 4, 5, 6, 8, 10 }

local STRATEGY = {
    "strategy", { "chunked", "scan", "split" }, tried = tried_strategies,
    doc = "16 tokens at a time on tensor cores, one in f32, or chunked with pieces of a sequence side by side",
}
local WARPS = { "warps", { 4, 8, 2, 1 }, doc = "of a block, which share out its columns of the state" }
local SCAN_KNOBS = {
    { "lanes", { 8, 16, 4, 32 }, when = scans, doc = "that share the channels of a column" },
    { "run", { 4, 2, 1 }, when = scans, doc = "columns in a thread: the width of its vector" },
}
local CHUNKED_KNOBS = {
    { "columns", { 16, 32 }, when = chunked, doc = "in a warp" },
    { "fused", { true, false }, when = chunked, doc = "each block prepares its own chunks" },
    {
        "feeders", FEEDERS, when = chunked, tried = fewer_if_split(FEEDERS, { 2, 4 }),
        doc = "warps that prepare or copy chunks",
    },
    { "stages", STAGES, when = chunked, tried = fewer_if_split(STAGES, { 3, 4, 6 }), doc = "chunks in shared memory" },
    { "pieces", COUNTS, when = pieces.splits, tried = tried_counts, doc = "none is over this share of all tokens" },
}
local AHEAD = { "ahead", { 0, 8, 4, 16 }, doc = "MiB of states between a block's own and the one that it prefetches" }
local BACKWARD_KNOBS = {
    { "span", { 64, 32 }, doc = "tokens between the states that are kept" },
    { "crew", { 4, 8, 2 }, when = chunked, doc = "warps of 16 channels in a block of the gradients" },
}

local function least_alignment(p, measure)
    local least = math.maxinteger
    for _, tensor in pairs(p.tensors) do
        if tensor.present and tensor.spec.vector then least = math.min(least, measure(tensor)) end
    end
    return least
end

local function scan_objection(p, c)
    local shape = scan.shape(p, c)
    local widest = least_alignment(p, function(tensor)
        return (tensor.spec.shape:find "V$" or tensor.name:find "summary$") and tensor.width or math.maxinteger
    end)
    if c.run > widest then return "the columns are not aligned to so wide a vector" end
    if shape.held * c.run > 128 then return "the state does not fit in registers" end
    if c.lanes > 4 and 2 * c.lanes >= p.K then return "half of the lanes would have no channels" end
    if c.warps > 1 and shape.width >= 2 * signature.columns(p) then return "half of the warps would have no columns" end
end

local function chunked_objection(p, c)
    if p.dtype == "f32" then return "f32 is exact, so it stays off the tensor cores" end
    if p.K < 32 then return "keys of so few channels are much alike, which magnifies the rounding to halves" end
    if least_alignment(p, function(tensor) return tensor.align end) < 16 then
        return "the chunked form takes rows that are aligned to 16 bytes"
    end
    if p.has.boundary_states and not p.has.grad_output and p.chunk % chunk.TOKENS ~= 0 then
        return "the chunked form has a state only at every 16th token"
    end
    local width = c.warps * c.columns
    if width > 16 and width >= 2 * signature.columns(p) then return "half of the columns would be unused" end
    if pieces.splits(c) and c.pieces == 1 and not p.has.cu_seqlens then return "it would neither cut nor reorder" end
    if c.feeders > c.stages then return "a feeder needs a stage of its own" end
    if c.fused and c.stages > c.feeders + 4 then return "more stages would stay empty" end
    if c.feeders > 2 and not c.fused then return "two warps are enough to copy" end
    local _, too_large = block.fit(p.target, sweep.footprint(p, c))
    if too_large then return too_large end
    if not p.has.grad_output then return end
    if c.crew > 2 and 16 * c.crew >= 2 * p.K then return "half of the crew would have no channels" end
    local function fits(span) return chunk_gradients.shared(p, span, c.crew) <= p.target.shared_per_block end
    if not fits(c.span) then return "a span does not fit in shared memory" end
    if c.span < 64 and fits(64) and not c.fused then return "records and so many states take too much scratch" end
end

local function legal(p, c)
    local why = (scans(c) and scan_objection or chunked_objection)(p, c)
    return not why, why
end

local function space(...)
    local knobs = {}
    for _, list in ipairs { ... } do
        table.move(list, 1, #list, #knobs + 1, knobs)
    end
    return { version = 1, knobs = knobs, legal = legal, estimate = estimate }
end

---@type table<string, Space>
return {
    step = space({ WARPS }, SCAN_KNOBS, { AHEAD }),
    forward = space({ STRATEGY, WARPS }, SCAN_KNOBS, CHUNKED_KNOBS),
    backward = space({ STRATEGY, WARPS }, SCAN_KNOBS, CHUNKED_KNOBS, BACKWARD_KNOBS),
}
