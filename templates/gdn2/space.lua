-- The configs of the Gated DeltaNet-2 ops: which are legal, and a rough time for each.
local block = require "lib.block"
local chunk = require "gdn2.chunk"
local chunk_gradients = require "gdn2.chunk_gradients"
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local fitted = require "lib.fitted"
local gate = require "gdn2.gate"
local gradients = require "gdn2.gradients"
local lists = require "lib.lists"
local pieces = require "gdn2.pieces"
local record = require "gdn2.record"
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

---The two greatest that fill the card at most twice. Packed sequences may also gain from their order alone.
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
    local _, too_large = block.fits(p.target, sweep.footprint(p, c))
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

-- The estimates are in cycles. Their constants are fitted to an H100 at K = V = 128, where they are off by about 10%.

---For blocks that each take `alone` with a multiprocessor to themselves, and `busy` of its time otherwise.
local function in_waves(p, blocks, footprint, alone, busy)
    local resident = math.max(1, block.resident(p.target, footprint))
    local each = math.ceil(blocks / p.target.multiprocessors)
    return block.overlapped(math.ceil(each / resident) * alone, each * busy)
end

local function memory_cycles(p, bytes) return bytes / (0.85 * p.target.bytes_per_second) * p.target.hertz end

local function scan_cycles(p, c, heads, length)
    local shape, directions = scan.shape(p, c), pieces.directions(p)
    local shuffles = math.log(c.lanes, 2)
    local issue = shape.held * (8 * c.run + 2) + 4 * c.run * shuffles + 2 * p.K / c.warps
    local alone = 1500 + length * (750 + issue + 35 * shuffles + 400 / math.min(c.warps, shape.staged))
    local footprint = { threads = 32 * c.warps, registers = shape.held * c.run + 56, shared = shape.shared }
    local cycles = in_waves(p, heads * shape.slices * directions, footprint, alone, 640 + length * issue * c.warps / 4)
    local state_size = dtype.size[p.state_dtype]
    local segment = state_size * (p.v_first and 4 * c.lanes or c.run * 32 // c.lanes) -- bytes that a warp reads at once
    cycles = block.overlapped(cycles, memory_cycles(p, 2.0 * state_size * heads * p.K * p.V) * (0.9 + 15 / segment))
    if directions == 1 then return cycles end
    local again = scan.from_boundaries(p, c) and 0.5 or 1
    return cycles + heads * length * p.K * p.V * (0.36 + 4 * again / c.span) / p.target.multiprocessors
end

---The bytes of a token's gates for each channel of its key.
local function gate_bytes(p)
    local function of(name) return gate.is_wide(p, name) and dtype.size[p[gate.DTYPES[name]]] or 0 end
    return of "erase" + of "log_decay"
end

---Of one sweep that has so many `slices` for each of `heads`.
local function sweep_cycles(p, c, heads, slices, length)
    local chunks, steps, tall = math.ceil(length / chunk.TOKENS), p.K / 16, c.columns / 16
    local carry = fitted(240) + fitted(71) * steps * tall
    local effort = record.by_head(p) and 0.35 or 1 -- of preparing a chunk, by its instructions
    local prepare = effort * (fitted(1000) + fitted(700) * steps) * (1 + (c.warps * tall + c.feeders) / fitted(40))
    local feed = c.fused and prepare / math.min(c.feeders, c.stages - 0.5) or 1000 / (c.stages - 1)
    local alone = 4000 + (c.fused and prepare or 0) + chunks * block.overlapped(carry, feed)
    return in_waves(p, heads * slices * pieces.directions(p), sweep.footprint(p, c), alone,
        chunks * steps * (fitted(26) * c.warps + (c.fused and effort * fitted(190) or 0))), prepare
end

---What a split does before its sweep, if each sequence has `count` pieces. These constants are counted, and not fitted.
local function split_cycles(p, c, heads, count, length)
    local launches = 3000 * ((p.has.cu_seqlens and 1 or 0) + (c.pieces > 1 and 2 or 0))
    if count == 1 then return launches end
    local cuts, slices = heads * (count - 1), expr.ceil_div(p.V + p.K, c.warps * c.columns)
    local bytes = pieces.directions(p) * cuts * length * ((5 + (c.fused and gate_bytes(p) or 0)) * p.K + 4 * p.V)
    local summaries = block.overlapped(sweep_cycles(p, c, cuts, slices, length), memory_cycles(p, bytes))
    return launches + summaries + count * (1000 + 12 * p.K)
end

local function chunked_cycles(p, c, heads, length)
    local shape, directions = sweep.shape(p, c), pieces.directions(p)
    local count = pieces.splits(c) and math.max(1, math.ceil(length / pieces.size(p, c))) or 1
    local sweeps, prepare = sweep_cycles(p, c, heads * count, shape.slices, length / count)
    local rows = 1.0 * heads * length
    local read = directions * (c.fused and 5 + gate_bytes(p) or 7.5) * p.K * (1 + fitted(0.07) * shape.slices)
        + (directions * 11 - 4) * p.V
    local cycles = block.overlapped(sweeps, memory_cycles(p, rows * read))
    if pieces.splits(c) then cycles = cycles + split_cycles(p, c, heads, count, length / count) end
    if not c.fused then
        cycles = cycles + 3000 + block.overlapped(prepare, memory_cycles(p, rows * (11 + gate_bytes(p)) * p.K))
    end
    if directions == 1 then return cycles end
    local bytes = 20 * p.K + 6 * p.V + 8 * p.K * p.V / c.span
    local slowness = fitted(0.3) + fitted(0.6) / c.crew + fitted(4) / (c.crew * chunk_gradients.resident(p, c))
    return cycles + memory_cycles(p, rows * (bytes * slowness + (gradients.wait(p, c) and 20 * p.K or 0)))
end

local function estimate(p, c)
    local sequences = math.max(signature.sequences(p) --[[@as integer]], 1)
    local length = p.has.cu_seqlens and p.T / sequences or p.T
    return (scans(c) and scan_cycles or chunked_cycles)(p, c, sequences * p.H, length)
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
