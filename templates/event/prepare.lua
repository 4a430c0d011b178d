-- event.prepare: sorts each row of a fixed table by target, so that a block can read just its own. See layout.lua.
local cuda = require "lib.template"
local expr = require "lib.expr"
local layout = require "event.layout"
local scan = require "lib.scan"
local signature = require "event.signature"
local targets = require "event.targets"
local traffic = require "lib.traffic"
local sample = require "event.sample"

local op = { api = 1, doc = "The layout of a fixed table, which makes its scatter faster" }

local WARPS, MOST = 8, signature.MOST

op.attributes = signature.attributes { "index_dtype" }

op.dims = {
    { "n_pre", dynamic = true, max = MOST, default = 4000, doc = "neurons that send" },
    { "n_conn", max = MOST, default = 80, doc = "synapses of each" },
    { "n_post", always = true, max = MOST, like = "n_pre", default = 4000, doc = "neurons that receive" },
}

op.tensors = { signature.indices "in", layout.tensor "out" }

op.space = { version = 1, knobs = {} }

local KERNEL = cuda [[
    // A warp sorts a row by counting. Padding goes to one more bin, as zeros.
    constexpr u32 bins = Layout::bins, starts = ${starts}, length = Layout::pitch - starts;
    const Layout out(layout);
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const i64 row = i64(blockIdx.x) * ${warps} + warp;
    if (blockIdx.x == 0 && threadIdx.x == 0) out.sign(n_pre);
    if (row >= n_pre) return;
    u32* const next = (u32*)shared_memory() + warp * starts;
    auto target_at = [&](u32 j) { return j < n_conn ? target_of(indices[row * n_conn + j]) : ~0u; };
    auto bin_of = [](u32 target) { return target < n_post ? target / Layout::bin_width : bins; };

    // Histogram.
    for (u32 bin = lane; bin < starts; bin += 32) next[bin] = 0;
    sync_warp();
    RangeCheck checked;
    for (u32 j = lane; j < n_conn; j += 32) atomic_add(&next[bin_of(checked(target_at(j)))], 1u);
    checked.finish(bad_indices);
    sync_warp();

    // Exclusive scan, for where each bin starts.
    for (u32 bin = lane, total = 0; bin - lane < starts; bin += 32) {
        const u32 count = bin < bins ? next[bin] : 0, start = total + warp_scan(count);
        if (bin < starts) next[bin] = start, out.starts(row)[bin] = bin <= bins ? start : 0;
        total += warp_sum(count);
    }

    // Stable scatter.
    for (u32 j = lane; j - lane < length; j += 32) {
        sync_warp();
        const u32 target = target_at(j), bin = bin_of(target), peers = warp_match(bin);
        const u32 place = next[bin] + lanes_before(peers);
        if (j < length) out.targets(row)[place] = bin < bins ? target : 0;
        sync_warp();
        if (lanes_before(peers) == 0) next[bin] += count_bits(peers);
    }
]]

function op.plan(plan, p)
    local bins = layout.bins(p)
    if bins.count == 0 then
        targets.check(plan)
        return layout.reference(plan)
    end
    targets.declare_fault(plan)
    layout.include(plan)
    plan:include(scan.code)
    plan:kernel {
        name = "prepare",
        grid = expr.max(expr.ceil_div(p.n_pre, WARPS), 1),
        block = 32 * WARPS,
        shared = 4 * WARPS * bins.starts,
        body = KERNEL { starts = bins.starts, warps = WARPS },
    }
end

op.reference, op.validate = layout.reference, targets.validate

function op.sample(plan) sample.inputs(plan) end

op.cost = { cold = true, work = traffic.work }

return op
