-- A network's synapses by target (CSC), as event.transpose writes them and event.stdp_post reads them.
--
--     starts    [n_post + 1]   where each target's entries begin, and the last one's end
--     sources   [synapses]     each entry's neuron
--     places    [synapses]     where it is in `indices` and `weight`
--
-- After the last target's entries come the places that hold no synapse, with the source -1. So every place is listed
-- once, and any edit of the wiring makes some entry untrue.
local cuda = require "lib.template"
local offsets = require "event.offsets"
local refuse = require("lib.errors").refuse
local signature = require "event.signature"
local targets = require "event.targets"
local wiring = require "event.wiring"

local transposed = {}

---@param p Problem
---@param role "in"|"out"
---@return TensorSpec[]
function transposed.tensors(p, role)
    local count = wiring.is_ragged(p) and "nnz" or "n_pre * n_conn"
    return {
        { "sources", shape = count, dtype = "i32", role = role, doc = "each synapse's neuron, sorted by target" },
        { "starts", shape = "n_post + 1", dtype = "i32", role = role, doc = "the offsets of each target's sources" },
        {
            "places", shape = count, dtype = "i32", role = role, doc = "where each of those synapses is in indices",
            alias = "origins", -- as the sort has `places` of its own
        },
    }
end

---@param op string
---@param p Problem
function transposed.check(op, p)
    if wiring.synapses(p) <= signature.MOST then return end
    refuse("%s: indices has %d entries; expected fewer than 2^31", op, wiring.synapses(p))
end

local TRANSPOSED = cuda [[
    constexpr u32 synapses = ${synapses};

    // A range of positions in `indices`.
    struct Row {
        ${offset} begin, end;

        __device__ __forceinline__ bool holds(u32 place) const { return begin <= i64(place) && i64(place) < end; }
    };

    struct Transposed {
        const i32 *sources, *starts, *places;
        const index_dtype* indices;
        const offset_dtype* offsets;

        __device__ __forceinline__ ${offset} begin_of(u32 row) const { return ${begin}; }
        __device__ __forceinline__ Row row_of(u32 source) const { return {begin_of(source), begin_of(source + 1)}; }

        // Whether the wiring has at an entry's place what the entry says.
        __device__ __forceinline__ bool is_current(i32 entry) const {
            const u32 source = sources[entry], place = places[entry];
            if (place >= synapses) return false;
            const u32 target = Row{begin_of(0), begin_of(n_pre)}.holds(place) ? target_of(indices[place]) : ~0u;
            if (target >= n_post) return entry >= starts[n_post];
            if (entry < starts[target] || entry >= starts[target + 1]) return false;
            return source < n_pre && row_of(source).holds(place);
        }
    };
]]

local function include(plan)
    local ragged = wiring.is_ragged(plan.p)
    targets.include(plan)
    plan:include(TRANSPOSED {
        synapses = wiring.synapses(plan.p), offset = ragged and "offset_dtype" or "u32",
        begin = ragged and "offsets[row]" or "row * n_conn",
    })
end

local STALE = "was not made from this wiring: run event.transpose again after an edit of indices or offsets"

---Defines `synapses`, `Row` and `Transposed`, and declares the fault `bad_places`.
---@param plan Plan
function transposed.declare_fault(plan)
    include(plan)
    plan:fault("bad_places", { tensor = "places", complaint = STALE })
end

---For `validate`.
---@param plan Plan
function transposed.validate(plan)
    include(plan)
    offsets.validate(plan, wiring.walked(plan.p))
    plan:rule {
        tensor = "origins", over = { "entry < " .. wiring.synapses(plan.p) }, complaint = STALE,
        broken = "!Transposed{sources.data, starts.data, origins.data, indices.data, offsets.data}.is_current(entry)",
    }
end

local SAMPLE = cuda [[
    const u32 place = entry * 2147483659 % ${synapses};  // a prime above 2^31, so this is a permutation
    origins(entry) = place, sources(entry) = ${source};
    ${target}
]]

---For `sample`. It deals the places out evenly among the targets, and rewrites `indices` to agree, which takes no sort.
---@param plan Plan
function transposed.sample(plan)
    local p, count = plan.p, wiring.synapses(plan.p)
    local reach = p.index_dtype == "u16" and math.min(p.n_post, 1 << 16) or p.n_post -- targets that get any
    if reach == 0 then
        plan:fill("starts", 0)
    else
        local body = ("starts(t) = ceil_div(min(t, i64(%d)) * %d, i64(%d));"):format(reach, count, reach)
        plan:loop { name = "sample_starts", over = { "t < n_post + 1" }, body = body }
    end
    if count == 0 then return end
    local target = reach > 0 and ("indices.data[place] = entry * %d / %d;"):format(reach, count) or {}
    local body = SAMPLE { synapses = count, source = offsets.source_of(plan, "place"), target = target }
    plan:loop { name = "sample_places", over = { "entry < " .. count }, body = body }
end

return transposed
