-- The configs of the scatters, and their ranking.
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local fitted = require "lib.fitted"
local generator = require "event.generator"
local layout = require "event.layout"
local machine = require "event.machine"
local mail = require "event.scatter_mail"
local signature = require "event.signature"
local slices = require "event.scatter_slices"
local slice = require "event.slice"
local spike_list = require "event.spike_list"
local sums = require "event.sums"
local sample = require "event.sample"
local walk = require "event.walk"
local walk_space = require "event.walk_space"
local wiring = require "event.wiring"

local space = {}

local MOST_SLICES, NARROWEST_SLICE, SMALLEST_PART = 128, 32, 256 -- a knob's value, targets, and synapses
local SHORT_ROW = 8 -- synapses
local MODEST_WORKSPACE = 1 << 28 -- mail that needs more than this, and than the table, is ranked last

local function is_sliced(c) return c.strategy ~= "rows" and c.strategy ~= "atomic" end

local SORTED = {
    "sorted", { true, false }, doc = "read the layout",
    when = function(c, p) return c.strategy == "slices" and p.has.layout and (p.shared or p.ascending) end,
}
local SLICES = {
    "slices", { 1, 2, 4, 8, 16, 32, 64, MOST_SLICES }, when = is_sliced,
    doc = "ranges of targets; more if these would not fit in shared memory",
}
local PARTS = {
    "parts", { 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024 }, when = function(c) return c.strategy ~= "rows" end,
    doc = "shares of the synapses; fewer if more would have to wait",
}
local CLUSTER = {
    "cluster", { 1, 2 }, doc = "parts that add up their sums on chip, from sm_90",
    when = function(c) return c.strategy == "slices" end,
}
local LANES = { "lanes", { 32, 1 }, when = function(c) return c.strategy == "rows" end, doc = "threads for a row" }
local BLOCK = { "block", { 1024, 512, 256 }, when = function(c) return c.strategy ~= "ordered" end }
local WIDTHS = { 4, 2, 1 }
local WIDTH = {
    "width", WIDTHS, when = function(c) return not rawget(c, "sorted") end, doc = "synapses in an access",
    -- Each piece costs a search or a row's seed, so the widest are best, unless short rows leave them half empty.
    tried = function(_, p)
        return (wiring.is_table(p) or wiring.row(p) < SHORT_ROW) and WIDTHS or { signature.widest(p, "weight") }
    end,
}
local ADDER = {
    "adder", { "exchange", "atomic" }, doc = "how floats are added in shared memory",
    when = function(c, p) return (c.strategy == "slices" or c.strategy == "mail") and not sums.are_counts(p) end,
}

local function count_slices(p, c, threads)
    local room = (p.target.shared_per_block - spike_list.bytes(p, threads) & ~15) // dtype.size[sums.type(p)]
    local fewest = expr.ceil_div(p.n_post, room - slice.SPARE) --[[@as integer]]
    if rawget(c, "sorted") then
        if c.slices > layout.bins(p).count then return nil, "the layout has too few bins" end
        return c.slices
    end
    if fewest >= 2 * c.slices and c.slices < MOST_SLICES then return nil, "a slice does not fit in shared memory" end
    if c.slices > 1 and c.slices * NARROWEST_SLICE > p.n_post then return nil, "its slices are too narrow" end
    return math.max(math.min(c.slices, p.target.multiprocessors), fewest)
end

---The sizes that a config of a sliced strategy comes to, or nil and why there are none.
---@param p Problem
---@param c Config
---@return (Slicing|Mail)?
---@return string?
function space.shape(p, c)
    local threads, by_mail = rawget(c, "block") or 32, c.strategy == "mail"
    local cluster = rawget(c, "cluster") or 1
    if cluster > 1 and not p.target.has.cluster then return nil, "clusters need sm_90" end
    local count, why = count_slices(p, c, threads)
    if not count then return nil, why end
    local shape = by_mail and mail.shape or slices.shape
    local rough = shape(p, c, count, c.parts)
    if rough.shared > p.target.shared_per_block then return nil, "a slice does not fit in shared memory" end
    if by_mail and (rough.sending > p.target.shared_per_block or count >= threads) then
        return nil, "a packet is too large"
    end
    local slots = machine.slots(p.target, threads, by_mail and rough.sending or rough.shared)
    local most = by_mail and math.min(slots, threads) or math.max(slots // count // cluster * cluster, 1)
    if cluster > math.min(c.parts, most) then return nil, "a cluster has more blocks than there are parts" end
    if c.parts >= 2 * most then return nil, "its parts would not all run at once" end
    if c.parts > 1 and c.parts * SMALLEST_PART > wiring.synapses(p) then return nil, "its parts are too small" end
    local found = c.parts <= most and rough or shape(p, c, count, most)
    if by_mail and found.sending > p.target.shared_per_block then return nil, "a packet is too large" end
    if by_mail and wiring.is_drawn(p) and 1.0 * found.senders * found.room * found.packet > MODEST_WORKSPACE then
        return nil, "its mail would take the memory that drawing the targets saves"
    end
    return found
end

local function legal(p, c)
    local possible, reason = walk_space.legal(p, c)
    if not possible then return false, reason end
    if (rawget(c, "width") or 1) > signature.widest(p, "weight") then return false, "the rows are not so aligned" end
    if c.strategy == "ordered" and sums.are_counts(p) then return false, "counts need no order" end
    if not is_sliced(c) or signature.is_unconnected(p) then return true end
    local shape, why = space.shape(p, c)
    return shape ~= nil, why
end

local function repeatable(p, c) return sums.are_counts(p) or c.strategy == "ordered" end

---The loads that a block waits for in turn, and the time that it is busy, to walk its part of the table.
local function walking(p, w)
    local bytes = signature.synapse_bytes(p)
    local spikes = p.n_pre * p.tensors.spikes.size / w.teams
    local synapses = w.synapses * w.skew
    local turns = math.max(math.ceil(synapses / (w.threads * w.depth * w.width)), w.rounds)
    local looking = synapses * (1 + 1 / w.width) / machine.SYNAPSES
    if wiring.is_ragged(p) then
        local rows = w.synapses * w.members / w.row
        turns = turns + math.max(math.ceil(rows / w.capacity), w.rounds)
        looking = looking + synapses / w.width / machine.SEARCHES + rows / machine.SCATTERED_READS
    elseif wiring.is_drawn(p) then
        turns, looking = 0, looking + synapses * generator.time(p)
    end
    return w.rounds + turns, (2 * spikes + synapses * bytes) / machine.BYTES + looking
end

local function estimate_slices(p, c, s, size, adding)
    local w, waits, busy = s.walk, walking(p, s.walk)
    if rawget(c, "sorted") then
        local each = p.shared and 2 or signature.synapse_bytes(p)
        local bytes = w.synapses * (each / s.slices + 96 / p.n_conn) + 2 * p.n_pre * p.tensors.spikes.size / w.teams
        local pieces = w.synapses * (1 / s.slices / 6 + 1 / p.n_conn)
        waits = w.rounds + 2 * math.max(math.ceil(pieces / (4 * w.threads)), w.rounds)
        busy = bytes / machine.BYTES + w.synapses / s.slices / machine.SYNAPSES
    elseif c.strategy == "ordered" then
        waits = waits + w.synapses / 32 * 0.1
    end
    local time = machine.kernel(p.target, {
        blocks = p.B * s.slices * s.parts, threads = w.threads, shared = s.shared, waits = waits,
        busy = busy + w.synapses * w.skew / s.slices / adding
            + (0.5 + 1 / s.cluster) * s.range * size / machine.BYTES,
    })
    local partials = s.parts // s.cluster
    if s.cluster > 1 then time = time + fitted(1.8) * machine.LATENCY + s.range * size / machine.BYTES end
    return time + (partials > 1 and machine.pass(p.target, 1.0 * p.B * partials * p.n_post * size) or 0)
end

local function estimate_mail(p, m, size, adding)
    local w, waits, busy = m.walk, walking(p, m.walk)
    local letter, turns = m.packet / m.letters, math.ceil(w.synapses / m.letters)
    local received = w.synapses * m.senders / m.slices
    local table_bytes = 1.0 * wiring.synapses(p) * wiring.index_bytes(p)
    if 1.0 * p.B * m.senders * m.room * m.packet > math.max(table_bytes, MODEST_WORKSPACE) then return math.huge end
    return machine.kernel(p.target, {
        blocks = p.B * m.senders, threads = w.threads, shared = m.sending, waits = waits + turns,
        busy = busy + w.synapses * w.skew * (3 / machine.SHARED_ATOMICS.u32 + letter / machine.BYTES),
    }) + machine.kernel(p.target, {
        blocks = p.B * m.slices, threads = w.threads, shared = m.shared,
        -- A warp takes a few senders at a time.
        waits = turns * (1 + m.letters / m.slices / 4096 + fitted(9.7) * m.senders / w.threads),
        busy = received * (1 / adding + letter / machine.BYTES) + 1.5 * m.range * size / machine.BYTES,
    })
end

---The time of the atomics in global memory, and of the passes over their sums.
local function adding_globally(p, size)
    local hits, passes = p.B * sample.rate(p) * p.n_pre * wiring.row(p), sums.in_place(p) and 1 or 2
    return hits / machine.GLOBAL_ATOMICS + passes * machine.pass(p.target, 1.0 * p.B * p.n_post * size)
end

local function estimate_atomic(p, c, size)
    local w = walk_space.shape(p, c)
    local waits, busy = walking(p, w)
    busy = busy + w.synapses * w.skew / machine.SCATTERED_READS
    return adding_globally(p, size) + machine.kernel(p.target, {
        blocks = p.B * w.parts, threads = w.threads, shared = w.shared, waits = waits, busy = busy,
    })
end

local function estimate_rows(p, c, size)
    local in_turn = c.lanes == 1 and 1 or 1 + fitted(47) * sample.rate(p)
    return adding_globally(p, size)
        + machine.kernel(p.target, {
            blocks = math.ceil(p.B * p.n_pre / c.block), threads = c.block, shared = 0, busy = 0,
            waits = 1 + in_turn * math.ceil(p.n_conn / (4 * c.lanes * c.width)),
        })
end

local function estimate(p, c)
    if signature.is_unconnected(p) then return 0 end
    local size, adding = dtype.size[sums.type(p)], machine.SHARED_ATOMICS[sums.type(p)]
    if rawget(c, "adder") == "exchange" then adding = 2 * adding end
    if c.strategy == "rows" then return estimate_rows(p, c, size) end
    if c.strategy == "atomic" then return estimate_atomic(p, c, size) end
    local shape = space.shape(p, c)
    return c.strategy == "mail" and estimate_mail(p, shape, size, adding) or estimate_slices(p, c, shape, size, adding)
end

---@return Space
local function of(version, knobs)
    return { version = version, knobs = knobs, legal = legal, repeatable = repeatable, estimate = estimate }
end

space.of_table = of(2, {
    { "strategy", { "slices", "mail", "rows", "ordered" } }, SORTED, SLICES, PARTS, CLUSTER, LANES, BLOCK, WIDTH, ADDER,
})

space.without_table = of(1, {
    { "strategy", { "slices", "mail", "atomic", "ordered" } }, SLICES, PARTS, walk.TEAMS, CLUSTER, BLOCK, WIDTH, ADDER,
})

return space
