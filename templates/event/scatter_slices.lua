-- The scatter strategies `slices` and `ordered` privatize the output: a block keeps a slice of `post` in shared memory,
-- and adds to it what a part of the synapses carry. With one part, or one cluster of them, that is the whole op: one
-- launch, no memset and no global atomic.
--
-- Without a layout, every slice reads all of the part's synapses and keeps its own. With one it reads only its own:
-- from the layout, or with a weight for each from a table whose rows ascend.
local ascending = require "event.ascending"
local cuda = require "lib.template"
local expr = require "lib.expr"
local layout = require "event.layout"
local machine = require "event.machine"
local runs = require "event.runs"
local slice = require "event.slice"
local spike_list = require "event.spike_list"
local sums = require "event.sums"
local walk = require "event.walk"

local slices = {}

local MANY_SLICES = 16 -- beside which one more reader costs little, even in a batch that fills the card

local KERNEL = cuda [[
    // Blocks that read the same synapses run side by side, and meet in L2.
    constexpr u32 slices = ${s.slices}, parts = ${s.parts}, cluster = ${s.cluster}, readers = ${readers};
    const u32 group = blockIdx.x / cluster, number = group % readers, b = group / readers % u32(B);
    const u32 part = group / readers / u32(B) * cluster + blockIdx.x % cluster;
    const Slice slice(shared_memory(), number);
    await_stream();
    ${check}
    ${output}

    // Accumulate the part's synapses in shared memory.
    SpikeList& list = *(SpikeList*)(shared_memory() + Slice::bytes);
    const Spike* const own_spikes = (const Spike*)spikes + i64(b) * n_pre;
    ${add}

    // Epilogue: store the slice, or its partial sums.
    ${close}
    ${report}
]]

local FROM_TABLE = cuda [[
    ${checked}walk(own_spikes, ${wiring}, weight, part, list, [&](const Hits& hits) {
        Term terms[depth * width];
        #pragma unroll
        for (u32 h = 0; h < depth * width; h++) terms[h] = {hits[h].target - slice.first, hits[h].amount};
        slice.add(terms);
    });
]]

-- Where the card has room to spare, the time is one block's latency, of which the range check would be a tenth.
local CHECK_IN_SPARE_READER = cuda [[
    if (number == slices)  // it has no slice, and only checks the targets
        return walk(own_spikes, ${wiring}, weight, part, list, [](const Hits&) {}).finish(bad_indices);
]]

local FROM_LAYOUT = cuda [[
    const Layout sorted(layout);
    list_spikes(own_spikes, part, list, [&](u32 rows) {
        add_runs(slice, rows, [&](u32 n) {
            constexpr u32 bins = Layout::bins / slices;
            const u32 row = list.neurons[n];
            const u16* const starts = sorted.starts(row) + number * bins;
            return Run{sorted.targets(row), starts[0], min(u32(starts[bins]), u32(n_conn)), ${drive}};
        });
    });
]]

-- The check is a chain of three loads, so it runs beside the work: here, or else in the kernel that adds up the parts.
local CHECK_IN_SPARE_CLUSTER = cuda [[
    if (part >= parts) return check_layout(layout, indices, bad_layout);
]]

local TO_PARTIAL = cuda [[
    slice.drain((i64(b) * parts + part) / cluster * n_post, [&](i64 at, Sum sum) { partial[at] = sum; });
]]

---@class Slicing
---@field slices integer
---@field range integer targets in each
---@field parts integer
---@field cluster integer parts that add up their sums among themselves
---@field walk Walk
---@field shared integer bytes

---@param p Problem
---@param c Config
---@param count integer of slices
---@param parts integer
---@return Slicing
function slices.shape(p, c, count, parts)
    local sorted = rawget(c, "sorted")
    local bins = sorted and layout.bins(p)
    local range = bins and bins.count // count * bins.width
        or expr.ceil_div(p.n_post, count) --[[@as integer]]
    local w = walk.shape(p, {
        threads = rawget(c, "block") or 32, parts = parts, width = rawget(c, "width") or 1,
        teams = sorted and parts or rawget(c, "teams"),
        most = (p.shared and 16 or 12) // (sums.type(p) == "f64" and 2 or 1),
    })
    return {
        slices = count, range = range, parts = parts, cluster = rawget(c, "cluster") or 1, walk = w,
        shared = slice.bytes(p, range) + w.shared,
    }
end

local function include_layout(plan, p, c, s)
    spike_list.include(plan, s.walk)
    slice.include(plan, c, s.range)
    layout.include_check(plan)
    local spec = {
        carries = p.binary and "nothing" or "drive", width = 8, length = p.n_conn / s.slices,
        count = 1.25 * s.walk.synapses / p.n_conn, threads = s.walk.threads,
    }
    if not p.shared then return ascending.include(plan, spec) end
    runs.include(plan, spec)
    return FROM_LAYOUT { drive = p.binary and "" or "drive_of<Sum>(own_spikes, row)" }
end

local function include_table(plan, c, s, spare_reader)
    walk.include(plan, s.walk)
    slice.include(plan, c, s.range)
    local holes = { wiring = walk.wiring(plan.p), checked = spare_reader and "" or "const RangeCheck checked = " }
    return { spare_reader and CHECK_IN_SPARE_READER(holes) or {}, FROM_TABLE(holes) }
end

---@param plan Plan
---@param p Problem
---@param c Config
---@param s Slicing
function slices.plan(plan, p, c, s)
    local sorted, partials = rawget(c, "sorted"), s.parts // s.cluster
    local whole = partials == 1
    local spare_reader = not sorted and s.slices >= MANY_SLICES and 2 * s.slices * s.parts <= p.target.multiprocessors
    local readers = s.slices + (spare_reader and 1 or 0)
    local add = sorted and include_layout(plan, p, c, s) or include_table(plan, c, s, spare_reader)
    local checks = sorted and whole
    if not whole then plan:buffer("partial", sums.type(p), p.B * partials * p.n_post) end
    plan:kernel {
        name = "scatter_slices",
        grid = p.B * readers * s.parts + (checks and expr.min(p.B, 1) * s.cluster or 0),
        block = s.walk.threads,
        cluster = s.cluster,
        resident = machine.resident(s.walk.threads),
        shared = s.shared,
        body = KERNEL {
            s = s, readers = readers, add = add, output = whole and sums.output(plan, sorted) or {},
            report = (sorted or spare_reader) and {} or "checked.finish(bad_indices);",
            check = checks and CHECK_IN_SPARE_CLUSTER or {},
            close = whole and "slice.drain(i64(b) * n_post, output);" or TO_PARTIAL,
        },
    }
    if not whole then sums.finish(plan, partials, sorted) end
end

return slices
