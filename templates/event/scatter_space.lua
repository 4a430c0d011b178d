-- The configs of the scatters, and which are legal.
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local layout = require "event.layout"
local machine = require "event.machine"
local mail = require "event.scatter_mail"
local microseconds = require "event.scatter_estimate"
local signature = require "event.signature"
local slice = require "event.slice"
local slices = require "event.scatter_slices"
local spike_list = require "event.spike_list"
local sums = require "event.sums"
local walk = require "event.walk"
local walk_space = require "event.walk_space"
local wiring = require "event.wiring"

local space = {}

local MOST_SLICES, NARROWEST_SLICE, SMALLEST_PART = 128, 32, 256 -- a knob's value, targets, and synapses
local SHORT_ROW = 8 -- synapses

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
    if by_mail and wiring.is_drawn(p) and 1.0 * found.senders * found.room * found.packet > mail.MODEST_WORKSPACE then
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
    return space.shape(p, c)
end

local function repeatable(p, c) return sums.are_counts(p) or c.strategy == "ordered" end

local function estimate(p, c)
    if signature.is_unconnected(p) then return 0 end
    return microseconds(p, c, is_sliced(c) and space.shape(p, c) or nil)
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
