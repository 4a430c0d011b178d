-- Stream compaction, for the ops that list voxels: the chosen items go to `out_coords` in order, rows of -1 follow
-- them, and `count` says how many there are. More than fit are bad data.
local cuda = require "lib.template"
local expr = require "lib.expr"
local limits = require "conv.limits"
local scan = require "lib.scan"
local voxel = require "conv.voxel"

---@class Compaction Items are numbered by `plane` and `item`, and go in that order.
---@field items Int in a plane
---@field planes integer? 1 unless given
---@field source string? the tensor whose rows the items come from
---@field chosen Text an expression
---@field voxel Text an expression: of a Voxel in a kernel, and of a Point in a reference
---@field note Text? a statement, for an item that has a `place`
---@field pad Text? and for a `place` that has no item
---@field truncates boolean? those that do not fit are dropped
---@field block integer? threads

local compact = {}

local COMPLAINT = "more voxels than the capacity holds: raise that"

---@param default integer|fun(p: Problem): integer
---@param ragged integer
---@return DimSpec
function compact.capacity(default, ragged)
    return { "M", dynamic = true, max = limits.rows, default = default, ragged = ragged, doc = "the capacity, in rows" }
end

---The declarations of `out_coords` and `count`.
---@param rows string a dimension
---@return TensorSpec
---@return TensorSpec
function compact.tensors(rows)
    return { "out_coords", shape = rows .. ", 4", dtype = "i32", role = "out", doc = "padded with rows of -1" },
        { "count", shape = "1", dtype = "i32", role = "out", doc = "the rows that are not padding" }
end

local COUNT = cuda [[
    await_previous();

    // Flag and count this block's items.
    const i64 item = i64(blockIdx.x) * blockDim.x + threadIdx.x, plane = blockIdx.y;
    const bool chosen = item < ${items} && (${chosen});
    if (item < ${items}) is_chosen[plane * ${items} + item] = chosen;
    const u32 total = block_scan(chosen, (u32*)shared_memory()).total;
    if (threadIdx.x == 0) chosen_before[plane * (blocks + 1) + blockIdx.x] = total;
]]

local LIST = cuda [[
    await_previous();

    // Find each flagged item's place.
    const i64 item = i64(blockIdx.x) * blockDim.x + threadIdx.x, plane = blockIdx.y, capacity = ${capacity};
    u32 earlier = 0, total = 0;
    for (u32 other = threadIdx.x % 32; other < gridDim.y; other += 32) {
        const u32 of_plane = chosen_before[other * (blocks + 1) + blocks];
        earlier += other < plane ? of_plane : 0, total += of_plane;
    }
    earlier = warp_sum(earlier) + chosen_before[plane * (blocks + 1) + blockIdx.x], total = warp_sum(total);
    const bool chosen = item < ${items} && is_chosen[plane * ${items} + item];
    i64 place = earlier + block_scan(chosen, (u32*)shared_memory()).before;

    // Write it there, and pad the rest.
    if (chosen && place < capacity) {
        ((Voxel*)out_coords)[place] = ${voxel};
        ${note}
    }
    const i64 threads = blocks * blockDim.x;
    for (place = total + plane * threads + item; place < capacity; place += gridDim.y * threads) {
        ((Voxel*)out_coords)[place] = {-1, -1, -1, -1};
        ${pad}
    }
    if (plane > 0 || item > 0) return;
    *count = min(i64(total), capacity);
    ${check}
]]

local function holes_of(plan, spec)
    return {
        items = expr.cuda(spec.items), capacity = expr.cuda(plan.p.tensors.out_coords.shape[1]), chosen = spec.chosen,
        voxel = spec.voxel, note = spec.note or {}, pad = spec.pad or {}, planes = spec.planes or 1,
        check = spec.truncates and {} or "if (total > capacity) report(overflow);",
    }
end

local function declare_overflow(plan)
    plan:fault("overflow", { tensor = "out_coords", complaint = "is too short. There are " .. COMPLAINT })
end

---@param plan Plan
---@param spec Compaction
function compact.plan(plan, spec)
    local holes, threads = holes_of(plan, spec), spec.block or 256
    local blocks = expr.max(expr.ceil_div(spec.items, threads), 1) -- with no items, one still writes the count
    local function by_item(name, body)
        plan:kernel { name = name, grid = { blocks, holes.planes }, block = threads, shared = 32 * 4, body = body }
    end
    declare_overflow(plan)
    plan:include(voxel.VOXEL)
    plan:include(scan.code)
    plan:argument("blocks", blocks)
    plan:buffer("is_chosen", "u8", holes.planes * spec.items)
    plan:buffer("chosen_before", "u32", holes.planes * (blocks + 1))
    by_item("conv_count_voxels", COUNT(holes))
    scan.rows(plan, { name = "conv_scan_voxels", array = "chosen_before", rows = holes.planes, length = "blocks" })
    by_item("conv_list_voxels", LIST(holes))
end

local REFERENCE = cuda [[
    i64 place = 0, total = 0, capacity = ${capacity};
    for (i64 plane = 0; plane < ${planes}; plane++) {
        for (i64 item = 0; item < items; item++) {
            if (!is_chosen[plane * items + item] || total++ >= capacity) continue;
            for (int d = 0; d < 4; d++) out_coords(place, d) = ${voxel}.at[d];
            ${note}
            place++;
        }
    }
    count(0) = place;
    for (; place < capacity; place++) {
        for (int d = 0; d < 4; d++) out_coords(place, d) = -1;
        ${pad}
    }
    ${check}
]]

local function flag(plan, spec, holes)
    plan:include(voxel.POINT)
    plan:argument("items", spec.items)
    plan:buffer("is_chosen", "u8", holes.planes * spec.items)
    plan:loop {
        name = "reference_choose",
        over = { "plane < " .. holes.planes, "item < items" },
        body = cuda "is_chosen[position] = ${chosen};"(holes),
    }
end

---@param plan Plan
---@param spec Compaction
function compact.reference(plan, spec)
    local holes = holes_of(plan, spec)
    declare_overflow(plan)
    flag(plan, spec, holes)
    plan:loop { name = "reference_list", over = { "once < 1" }, body = REFERENCE(holes) }
end

local FIRST_UNLISTED = cuda [[
    i64 at = 0;
    for (i64 total = 0; at < ${planes} * items; at++)
        if ((total += is_chosen[at]) > ${capacity}) break;
    *unlisted = at < ${planes} * items ? at % items : -1;
]]

---For `validate`: that all fit.
---@param plan Plan
---@param spec Compaction as for the reference
---@param row string? the row of the source that `item` comes from, if that is not `item` itself
function compact.validate(plan, spec, row)
    local holes, source = holes_of(plan, spec), plan.p.tensors[spec.source]
    flag(plan, spec, holes)
    plan:buffer("unlisted", "i64", 1)
    plan:loop { name = "find_unlisted", over = { "once < 1" }, body = FIRST_UNLISTED(holes) }
    plan:rule {
        tensor = source.name,
        over = { "n < " .. tostring(source.shape[1]) },
        broken = cuda "const i64 item = *unlisted; item >= 0 && n == ${row}" { row = row or "item" },
        complaint = "makes " .. COMPLAINT,
    }
end

return compact
