-- The microseconds that a config of the scatters takes, which rank it.
local dtype = require "lib.dtype"
local fitted = require "lib.fitted"
local generator = require "event.generator"
local machine = require "event.machine"
local mail = require "event.scatter_mail"
local sample = require "event.sample"
local signature = require "event.signature"
local sums = require "event.sums"
local walk_space = require "event.walk_space"
local wiring = require "event.wiring"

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
    local workspace = 1.0 * p.B * m.senders * m.room * m.packet
    if workspace > math.max(table_bytes, mail.MODEST_WORKSPACE) then return math.huge end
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

---@param p Problem
---@param c Config
---@param shape (Slicing|Mail)? of a sliced strategy
---@return number
return function(p, c, shape)
    local size, adding = dtype.size[sums.type(p)], machine.SHARED_ATOMICS[sums.type(p)]
    if rawget(c, "adder") == "exchange" then adding = 2 * adding end
    if c.strategy == "rows" then return estimate_rows(p, c, size) end
    if c.strategy == "atomic" then return estimate_atomic(p, c, size) end
    return c.strategy == "mail" and estimate_mail(p, shape, size, adding) or estimate_slices(p, c, shape, size, adding)
end
