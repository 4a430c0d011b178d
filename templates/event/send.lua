-- event.send: a scatter with a delay on each synapse. A hit goes to the slot of the ring in which it is due, by an
-- atomic in global memory: a ring is far larger than shared memory, and a step touches little of it.
local cuda = require "lib.template"
local only = require "lib.only"
local pieces = require "event.pieces"
local ring = require "event.ring"
local sample = require "event.sample"
local signature = require "event.signature"
local spread = require "event.spread"
local targets = require "event.targets"
local tolerances = require "lib.tolerances"
local walk = require "event.walk"
local walk_space = require "event.walk_space"
local wiring = require "event.wiring"

local op = { api = 1, doc = "Spikes along synapses with delays, into a ring of future inputs" }

op.attributes = signature.attributes {
    ring.DTYPE, "spike_dtype", "index_dtype", "offset_dtype",
    { "delay_dtype", type = "dtype", values = { "u8", "u16", "i32", "i64" } },
    "shared", "binary", "rate",
}

op.dims = signature.dims { "B", "n_pre", "n_conn", "nnz", "n_post", ring.SLOTS }

function op.tensors(p)
    return {
        signature.spikes(),
        signature.weight(p, "weight", "in", wiring.shape(p)),
        signature.indices("in", wiring.shape(p)),
        { "delays", shape = wiring.shape(p), dtype = "delay_dtype", doc = "in steps, from 0 to slots - 1" },
        ring.TENSOR,
        ring.position "in",
        signature.offsets(true),
    }
end

local function is_atomic(c) return c.strategy == "atomic" end

local function only_atomic(knob) return only(knob, is_atomic) end

op.space = {
    version = 1,
    knobs = {
        { "strategy", { "atomic", "ordered" }, doc = "the second adds in a fixed order" },
        only_atomic(walk_space.PARTS), walk.TEAMS, only_atomic(walk_space.BLOCK),
    },
    legal = walk_space.legal,
    estimate = function(p, c) return is_atomic(c) and walk_space.estimate(p, c) or math.huge end,
    repeatable = function(_, c) return not is_atomic(c) end,
}

local KERNEL = cuda [[
    const u32 b = blockIdx.x % u32(B), number = blockIdx.x / u32(B);
    await_stream();
    const u32 now = slot_due(due, bad_position);
    dtype* const own_ring = ring + i64(b) * slots * n_post;
    RangeCheck checked;
    deal(spikes + i64(b) * n_pre, ${rows}, ${part}, *(SpikeList*)shared_memory(), [&](const Pieces& pieces) {
        // All the loads go out before any is used.
        index_dtype targets[depth];
        delay_dtype waits[depth];
        dtype amounts[depth];
        #pragma unroll
        for (u32 d = 0; d < depth; d++) {
            const i64 at = pieces[d].mask ? pieces[d].at : 0;
            targets[d] = indices[at], waits[d] = delays[at], amounts[d] = ${amount};
        }
        #pragma unroll
        for (u32 d = 0; d < depth; d++) {
            const u32 target = pieces[d].mask ? checked(target_of(targets[d])) : ~0u, ahead = now + u32(waits[d]);
            const bool in_ring = u64(waits[d]) < slots, arrives = target < n_post && in_ring;
            if (target < n_post && !in_ring) report(bad_delays);
            const i64 at = i64(ahead < slots ? ahead : ahead - slots) * n_post + target;
            ${add}
        }
    });
    checked.finish(bad_indices);
]]

local ADD = "if (arrives) atomic_add(&own_ring[at], amounts[d]);"

local ADD_IN_ORDER = cuda [[
    // The block is one warp, which sees every synapse and owns a share of the targets. Lanes that meet take turns.
    const bool own = arrives && target % ${owners} == number;
    const u32 rank = lanes_before(warp_match(own ? at : -1));
    for (u32 turn = 0; warp_ballot(own && rank >= turn); turn++) {
        if (own && rank == turn) own_ring[at] += amounts[d];
        sync_warp();
    }
]]

local OWNERS = 16 -- warps of `ordered`

function op.plan(plan, p, c)
    if signature.is_unconnected(p) then return targets.check(plan) end
    local w = walk_space.shape(p, is_atomic(c) and c or { block = 32, parts = 1 })
    local weight = p.shared and "weight[0]" or "weight[at]"
    targets.declare_fault(plan)
    ring.include(plan)
    ring.declare_fault(plan, "delays")
    pieces.include(plan, w)
    walk_space.kernel(plan, w, "send", KERNEL {
        rows = pieces.rows(p), part = is_atomic(c) and "number" or "0",
        amount = p.binary and weight or weight .. " * drive_of<dtype>(spikes, i64(b) * n_pre + pieces[d].row)",
        add = is_atomic(c) and ADD or ADD_IN_ORDER { owners = OWNERS },
    }, p.B * (is_atomic(c) and w.parts or OWNERS))
end

local ARRIVE = cuda [[
    if (u64(delays.data[k]) >= slots || u64(due(0)) >= slots) continue;
    dtype& total = ring.data[(b * slots + (i64(due(0)) + delays.data[k]) % slots) * n_post + t];
    const dtype amount = drive * ${weight} * ${scale};
]]

function op.reference(plan, p) spread(plan, ARRIVE(signature.factors(p))) end

---Each hit is rounded as it is added, as in a large scatter, and that bounds the error.
function op.tolerance(p)
    local cells = math.max(p.n_post * p.slots, 1)
    local hits = sample.rate(p) * wiring.synapses(p) / cells
    return math.max(tolerances.ROUNDED[p.dtype], (hits + 2) * (p.dtype == "f32" and 2 ^ -24 or 2 ^ -53))
end

function op.sample(plan, p)
    sample.inputs(plan, "weight", "ring")
    plan:noise("delays", 0, math.min(p.slots, 1 << 8 * math.min(p.tensors.delays.size, 4)))
    plan:noise("position", 0, p.slots)
end

function op.validate(plan, p)
    targets.validate(plan)
    ring.validate(plan)
    ring.validate_slots(plan, "delays", wiring.over(p), "i64(indices.data[position]) >= 0 && " .. wiring.in_a_row(p))
end

op.cost = {
    tally = sample.hits,
    work = function(p, hits)
        local work = sample.work(p, hits, "spikes")
        work.bytes = work.bytes + hits * (p.tensors.delays.size + p.tensors.ring.size)
        return work
    end,
}

return op
