-- event.transpose: a network's synapses by target (CSC), for what happens on a postsynaptic spike. It is a stable
-- radix sort of their places, so each target's sources ascend.
local cuda = require "lib.template"
local lists = require "lib.lists"
local offsets = require "event.offsets"
local sample = require "event.sample"
local signature = require "event.signature"
local sort = require "lib.sort"
local targets = require "event.targets"
local traffic = require "lib.traffic"
local transposed = require "event.transposed"
local wiring = require "event.wiring"

local op = { api = 1, doc = "The synapses of each target, as ragged rows that lead back to the weights" }

local TILE = 4096

op.attributes = signature.attributes { "index_dtype", "offset_dtype" }

op.dims = signature.dims { "n_pre", "n_conn", "nnz", "n_post" }

function op.tensors(p)
    local inputs = { signature.indices("in", wiring.shape(p)), signature.offsets(true) }
    return lists.join(inputs, transposed.tensors(p, "out"))
end

function op.check(p) transposed.check("event.transpose", p) end

op.space = { version = 1, knobs = {} }

local KEY = cuda [[
    // Whatever is no synapse gets the key n_post, and so comes last.
    RangeCheck checked;
    const u32 target = ${in_a_row} ? checked(target_of(indices.data[position])) : ~0u;
    checked.finish(bad_indices);
    keyed[position] = u64(min(target, u32(n_post))) << 32 | position;
]]

local UNPACK = cuda [[
    const u32 place = ${sorted}[k];
    sources(k) = ${sorted}[k] >> 32 < n_post ? ${source} : -1;
    origins(k) = place;
]]

local BISECT = cuda [[
    u32 low = 0, high = ${count};
    while (low < high) {
        const u32 middle = (low + high) / 2;
        if (${sorted}[middle] >> 32 < t) low = middle + 1;
        else high = middle;
    }
    starts(t) = low;
]]

function op.plan(plan, p)
    if signature.is_unconnected(p) then
        targets.check(plan)
        plan:fill("starts", 0)
        local body = "sources(k) = -1, origins(k) = k;"
        return plan:loop { name = "no_synapses", over = { "k < " .. wiring.synapses(p) }, body = body }
    end
    local bits = 1
    while p.n_post >> bits > 0 do
        bits = bits + 1
    end
    local holes = {
        count = wiring.synapses(p), in_a_row = wiring.in_a_row(p), source = offsets.source_of(plan, "place"),
    }
    if wiring.is_ragged(p) then offsets.check(plan) end
    targets.declare_fault(plan)
    plan:buffer("keyed", "u64", holes.count)
    plan:loop { name = "key", over = wiring.over(p), body = KEY(holes) }
    holes.sorted = sort(plan, { items = "keyed", count = holes.count, bits = bits, tile = TILE })
    plan:loop { name = "unpack", over = { "k < " .. holes.count }, body = UNPACK(holes) }
    plan:loop { name = "bisect", over = { "t < n_post + 1" }, body = BISECT(holes) }
end

local PLACE = cuda [[
    const i32 at = starts(t) + atomic_add(&placed[t], 1);
    sources(at) = i, origins(at) = k;
]]

local PLACE_THE_REST = cuda [[
    if (${in_a_row} && u64(indices.data[position]) < n_post) continue;
    const i32 at = starts(n_post) + atomic_add(&placed[n_post], 1);
    sources(at) = -1, origins(at) = position;
]]

local SHELL_SORT = cuda [[
    const i64 end = t < n_post ? starts(t + 1) : ${count};
    for (i64 gap = end - starts(t); gap > 1;) {
        gap = gap < 5 ? 1 : gap * 5 / 11;
        for (i64 next = starts(t) + gap; next < end; next++) {
            const i32 source = sources(next), place = origins(next);
            i64 at = next;
            for (; at - gap >= starts(t) && origins(at - gap) > place; at -= gap)
                sources(at) = sources(at - gap), origins(at) = origins(at - gap);
            sources(at) = source, origins(at) = place;
        }
    }
]]

---Counts each target's synapses, places them in any order, and sorts each target's.
function op.reference(plan, p)
    local function each_synapse(name, body)
        plan:loop { name = name, over = { "i < n_pre" }, body = wiring.each_synapse(p, body) }
    end
    local holes = { count = wiring.synapses(p), in_a_row = wiring.in_a_row(p) }
    plan:fill("starts", 0)
    plan:buffer("placed", "i32", p.n_post + 1)
    plan:fill("placed", 0)
    each_synapse("reference_count", "atomic_add(&starts(t + 1), 1);")
    local sum = "for (i64 t = 0; t < n_post; t++) starts(t + 1) += starts(t);"
    plan:loop { name = "reference_sum", over = { "once < 1" }, body = sum }
    each_synapse("reference_place", PLACE)
    plan:loop { name = "reference_rest", over = wiring.over(p), body = PLACE_THE_REST(holes) }
    plan:loop { name = "reference_sort", over = { "t < n_post + 1" }, body = SHELL_SORT(holes) }
end

function op.sample(plan) sample.inputs(plan) end

op.validate = targets.validate

op.cost = { cold = true, work = traffic.work }

return op
