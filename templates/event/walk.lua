-- How the blocks of a kernel share out the synapses of the neurons that fired.
--
-- The `parts` form teams, which take the neurons in turns of 8 vectors. Every member of a team lists the same spikes,
-- and then takes its share of their synapses, so that few long rows still spread evenly. The order is fixed.
local cuda = require "lib.template"
local expr = require "lib.expr"
local generator = require "event.generator"
local pieces = require "event.pieces"
local sample = require "event.sample"
local spike_list = require "event.spike_list"
local wiring = require "event.wiring"

local walk = {}

local TURN, MOST_LOOKS = spike_list.TURN, 8 -- vectors of spikes
local SYNAPSES_PER_LISTING = 16 -- the least that a member should get of a row, for its trouble
local DEVIATIONS = 3 -- a team with n rows of a power law may get this many times sqrt(n) mean rows too much

local ceil_div = expr.ceil_div --[[@as fun(a: integer, b: integer): integer]]

---@class Walk
---@field threads integer
---@field parts integer
---@field teams integer
---@field members integer
---@field spike_width integer spikes in a vector
---@field looks integer vectors that a thread reads in a round
---@field rounds integer
---@field capacity integer of the list
---@field width integer synapses in a vector
---@field depth integer vectors that a thread has in flight
---@field row integer synapses that a row takes up, on average
---@field synapses number that a part expects
---@field skew number the busiest part's synapses, as a multiple of those
---@field shared integer bytes

---@class WalkSpec
---@field threads integer
---@field parts integer
---@field width integer
---@field most integer synapses that a thread has registers for, if an index takes one
---@field teams integer? or as few more as divide the parts

---@type Knob
walk.TEAMS = {
    "teams", { 1, 4, 16, 64 },
    when = function(c, p) return wiring.walked(p).offsets ~= nil and rawget(c, "parts") ~= nil end,
    doc = "groups of parts that list the same spikes; fewer balance ragged rows better, and read more spikes",
}

---@param p Problem
---@param spec WalkSpec
---@return Walk
function walk.shape(p, spec)
    local spikes, threads, parts = p.tensors.spikes, spec.threads, spec.parts
    local spike_width, rows = spikes.width, wiring.walked(p)
    local vectors, ragged = ceil_div(rows.count, spike_width), rows.offsets ~= nil
    local row = rows.length + (ragged and spec.width - 1 or 0)
    -- A team is as large as lets each thread get by with one look.
    local teams = spec.teams or math.max(ceil_div(vectors, threads), ceil_div(parts * SYNAPSES_PER_LISTING, row))
    teams = math.min(teams, parts)
    while parts % teams ~= 0 do
        teams = teams + 1
    end
    local looks = ceil_div(ceil_div(vectors, TURN * teams) * TURN, threads)
    local rounds, fired = ceil_div(looks, MOST_LOOKS), sample.rate(p) * rows.count
    local synapses, capacity = fired * row / parts, spike_list.capacity(p, threads)
    if not ragged then capacity = math.min(capacity, (1 << 31) // row) end -- so that its synapses count in u32
    local most = spec.most // (wiring.index_bytes(p) > 4 and 2 or 1)
    return {
        threads = threads, parts = parts, teams = teams, members = parts // teams, spike_width = spike_width,
        looks = ceil_div(looks, rounds), rounds = rounds, capacity = capacity, width = spec.width, synapses = synapses,
        depth = math.min(math.ceil(1.25 * synapses / (threads * spec.width)), most // spec.width),
        row = row, skew = ragged and math.min(1 + DEVIATIONS * math.sqrt((teams - 1) / fired), teams) or 1,
        shared = spike_list.bytes(p, threads),
    }
end

local HITS = cuda [[
    using Weights = Vector<dtype, ${weighted} ? width : 1>;

    // What a synapse carries. A target of n_post or more stands for none.
    struct Hit {
        u32 target;
        Sum amount;
    };
    using Hits = Hit[depth * width];
]]

local OF_TABLE = cuda [[
    constexpr u32 width = ${w.width}, depth = ${w.depth};
    ${hits}

    // Has the block call visit(Hits) until it has seen all of a part's synapses that carry a spike. Returns
    // the check of their targets, for the caller to finish.
    template <class Visit>
    __device__ __forceinline__ RangeCheck walk(const void* spikes, const index_dtype* indices, const dtype* weight,
                                               u32 part, SpikeList& list, Visit visit) {
        constexpr u32 per_row = n_conn / width, stride = members * threads;
        const u32 own = (threadIdx.x / 32 * members + part / teams) * 32 + threadIdx.x % 32;
        RangeCheck checked;
        list_spikes((const Spike*)spikes, part % teams, list, [&](u32 rows) {
            const u32 vectors = rows * per_row;
            for (u32 first = 0; first < vectors; first += depth * stride) {
                // All the loads go out before any is used. A choice made after each would have the next wait for it.
                auto vector_at = [&](u32 d) { return first + d * stride + own; };
                Vector<index_dtype, width> targets[depth];
                Weights weights[depth] = {};
                Sum drives[depth];
                #pragma unroll
                for (u32 d = 0; d < depth; d++) {
                    const u32 row = list.neurons[min(vector_at(d), vectors - 1) / per_row];
                    const i64 at = i64(row) * n_conn + vector_at(d) % per_row * width;
                    #pragma unroll
                    for (index_dtype& target : targets[d].items) target = -1;
                    if (vector_at(d) < vectors) {
                        targets[d] = load<Vector<index_dtype, width>>(indices + at);
                        ${load_weights}
                    }
                    drives[d] = ${drive};
                }
                Hits hits;
                #pragma unroll
                for (u32 h = 0; h < depth * width; h++) {
                    const u32 d = h / width;
                    const bool as_loaded = sizeof(index_dtype) > 2 || vector_at(d) < vectors;  // u16 has no -1
                    hits[h] = {as_loaded ? target_of(targets[d][h % width]) : ~0u, drives[d]};
                    ${weigh}
                }
                visit(hits);
                #pragma unroll
                for (const Hit& hit : hits) checked(hit.target);
            }
        });
        return checked;
    }
]]

local RAGGED_TARGETS = cuda [[
    struct Wiring {
        Rows rows;
        const index_dtype* indices;

        __device__ __forceinline__ auto targets(const Piece& piece) const { return fetch(indices, piece); }
    };
]]

local DRAWN_TARGETS = cuda [[
    struct Wiring {
        Rows rows;
        i64 seed;

        __device__ __forceinline__ auto targets(const Piece& piece) const {
            const u32 column = piece.at - i64(piece.row) * n_conn;
            Vector<index_dtype, width> drawn = {};
            #pragma unroll
            for (u32 i = 0; i < width; i++)
                if (piece.mask >> i & 1) drawn[i] = drawn_target(seed, piece.row, column + i);
            return drawn;
        }
    };
]]

local OF_PIECES = cuda [[
    ${hits}

    // Has the block call visit(Hits) until it has seen all of a part's synapses that carry a spike. Returns
    // the check of their targets, for the caller to finish.
    template <class Visit>
    __device__ __forceinline__ RangeCheck walk(const void* spikes, Wiring wiring, const dtype* weight, u32 part,
                                               SpikeList& list, Visit visit) {
        RangeCheck checked;
        deal(spikes, wiring.rows, part, list, [&](const Pieces& pieces) {
            Vector<index_dtype, width> targets[depth];
            Weights weights[depth] = {};
            Sum drives[depth];
            #pragma unroll
            for (u32 d = 0; d < depth; d++) {
                targets[d] = wiring.targets(pieces[d]);
                ${fetch_weights}
                drives[d] = ${piece_drive};
            }
            Hits hits;
            #pragma unroll
            for (u32 h = 0; h < depth * width; h++) {
                const u32 d = h / width;
                const bool own = pieces[d].mask >> h % width & 1;
                hits[h] = {own ? checked(target_of(targets[d][h % width])) : ~0u, drives[d]};
                ${weigh}
            }
            visit(hits);
        });
        return checked;
    }
]]

---Defines `SpikeList`, `Hits` and `walk`. `Sum` and `RangeCheck` must be defined. A shared weight is the caller's task.
---@param plan Plan
---@param w Walk
function walk.include(plan, w)
    local p = plan.p
    local holes = {
        w = w, hits = HITS { weighted = not p.shared }, drive = p.binary and "1" or "drive_of<Sum>(spikes, row)",
        load_weights = p.shared and {} or "weights[d] = load<Weights>(weight + at);",
        piece_drive = p.binary and "1" or "drive_of<Sum>(spikes, pieces[d].row)",
        fetch_weights = p.shared and {} or "weights[d] = fetch(weight, pieces[d]);",
        weigh = p.shared and {} or "hits[h].amount *= Sum(weights[d][h % width]);",
    }
    if wiring.is_table(p) then
        spike_list.include(plan, w)
        return plan:include(OF_TABLE(holes))
    end
    pieces.include(plan, w)
    generator.include_drawn(plan)
    plan:include(wiring.is_drawn(p) and DRAWN_TARGETS or RAGGED_TARGETS)
    plan:include(OF_PIECES(holes))
end

---What a kernel gives `walk` for the synapses' targets.
---@param p Problem
---@return string
function walk.wiring(p)
    if wiring.is_table(p) then return "indices" end
    return ("Wiring{%s, %s}"):format(pieces.rows(p), wiring.is_drawn(p) and "seed" or "indices")
end

return walk
