-- conv.schedule: what lets the convolutions over a map skip its empty taps. See schedule_format.lua.
-- Its kernels do not start early (PDL), which on an H100 would cost up to 13%.
local cuda = require "lib.template"
local expr = require "lib.expr"
local format = require "conv.schedule_format"
local limits = require "conv.limits"
local mask_sort = require "conv.mask_sort"
local sample_voxels = require "conv.sample_voxels"

local op = { api = 1, doc = "Sorted rows and pair lists of a map, which make its convolutions faster" }

op.dims = {
    { "M", dynamic = true, max = limits.rows, default = 100000, ragged = 4451, doc = "rows of the map" },
    { "V", min = 1, max = limits.taps, default = 27, doc = "kernel taps" },
}

op.tensors = {
    { "neighbor", shape = "M, V", dtype = "i32", doc = "from conv.neighbors or conv.transpose_map" },
    format.tensor("M", "out"),
}

op.space = mask_sort.space

function op.plan(plan, _, c) mask_sort.build(plan, "neighbor", c.sort_tile) end

local PAIRS = cuda [[
    const Schedule out(schedule.data, M);
    u32 sources = 0;
    for (i64 entry = 0; v == 0 && entry < M * V; entry++) sources = max(sources, max(neighbor.data[entry], -1) + 1u);
    for (int word = 0; v == 0 && word < Schedule::header_words; word++)
        out.header[word] = word == 0 ? Schedule::tag : word == 1 ? M : word == 2 ? V : word == 3 ? sources : 0;
    u32 count = 0;
    for (i64 m = 0; m <= out.padded_rows; m++) {
        if (m % Schedule::granule == 0) out.offset(v, m / Schedule::granule) = count;
        if (m < M && neighbor(m, v) >= 0) out.pairs[v * out.padded_rows + count++] = {u32(m), u32(neighbor(m, v))};
    }
    total[v] = count;
]]

local RANK = cuda [[
    int rarer = 0;
    for (int other = 0; other < V; other++) rarer += total[other] < total[v] || (total[other] == total[v] && other < v);
    tap_by_rarity[rarer] = v;
]]

local KEY = cuda [[
    u64 key = 0, parity = 0;
    for (int rank = 0; rank < ${bits}; rank++) {
        parity ^= m < M && neighbor(m, tap_by_rarity[rank]) >= 0;
        key = 2 * key + !parity;
    }
    runs_of_1[m] = key << 32 | m;
]]

-- The items all differ, so each one's place in a merger is the number of lesser ones.
local MERGE = cuda [[
    const u64* const items = runs_of_${short};
    const i64 start = m / ${long} * ${long}, end = min(start + ${long}, padded);
    i64 place = start;
    for (i64 run = start; run < end; run += ${short}) {
        i64 low = run, high = min(run + ${short}, end);
        while (low < high) {
            const i64 middle = (low + high) / 2;
            if (items[middle] < items[m]) low = middle + 1;
            else high = middle;
        }
        place += low - run;
    }
    runs_of_${long}[place] = items[m];
]]

local ARRANGE = cuda [[
    const Schedule out(schedule.data, M);
    u32 mask = 0;
    for (i64 place = 64 * group; place < 64 * (group + 1); place++) {
        const u32 m = u32(runs_of_${long}[place]);
        if (window == 0) out.order[place] = m;
        for (int v = 32 * window; v < V && v < 32 * (window + 1); v++) {
            if (m >= M || neighbor(m, v) < 0) continue;
            out.entry(place, v) = neighbor(m, v);
            mask |= 1u << v % 32;
        }
    }
    out.mask(64 * group, window) = mask;
]]

function op.reference(plan, p)
    local padded, runs = expr.round_up(p.M, format.GRANULE), { 1, 64, 4096, format.SEGMENT }
    plan:include(format.code)
    plan:argument("padded", padded)
    plan:buffer("total", "u32", p.V)
    plan:buffer("tap_by_rarity", "u32", p.V)
    for _, length in ipairs(runs) do
        plan:buffer("runs_of_" .. length, "u64", padded)
    end
    plan:fill("schedule", 0xff)
    plan:loop { name = "reference_pairs", over = { "v < V" }, body = PAIRS }
    plan:loop { name = "reference_rank", over = { "v < V" }, body = RANK }
    plan:loop { name = "reference_key", over = { "m < padded" }, body = KEY { bits = math.min(p.V, format.KEY_BITS) } }
    for i = 2, #runs do
        local body = MERGE { short = runs[i - 1], long = runs[i] }
        plan:loop { name = "reference_merge_" .. runs[i], over = { "m < padded" }, body = body }
    end
    plan:loop {
        name = "reference_arrange",
        over = { "group < padded // 64", "window < ceil_div(V, 32)" },
        body = ARRANGE { long = format.SEGMENT },
    }
end

function op.sample(plan) sample_voxels.map(plan, "neighbor", "M") end

function op.validate(plan)
    plan:rule {
        tensor = "neighbor",
        over = { "m < M", "v < V" },
        broken = "neighbor(m, v) < -1",
        complaint = "is out of range: expected -1 or a row",
    }
end

op.cost = {
    cold = true,
    work = function(p) return { flops = 0, bytes = 4.0 * p.M * p.V + p.tensors.schedule.shape[1] } end,
}

return op
