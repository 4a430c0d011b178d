-- A stable radix sort of u64 items by a key in their upper half: whole, or within segments of a fixed length.
-- Each pass counts the digits of each tile, and then moves every item past all that come before it.
local cuda = require "lib.template"
local expr = require "lib.expr"
local scan = require "lib.scan"

local DIGIT_BITS = 9
local THREADS = 1 << DIGIT_BITS -- one for each digit

local COUNT = cuda [[
    constexpr u32 digits = ${digits}, tile = ${tile};
    await_previous();
    ${leave}

    // The histogram of one tile's digits.
    u32* const counts = (u32*)shared_memory();
    counts[threadIdx.x] = 0;
    sync_block();
    #pragma unroll
    for (u32 i = 0; i < tile; i += digits) {
        const i64 at = i64(blockIdx.x) * tile + i + threadIdx.x;
        if (at < ${name}_count) atomic_add(&counts[(${from}[at] >> ${shift}) % digits], 1u);
    }
    sync_block();
    ${name}_counts[${own_count}] = counts[threadIdx.x];
]]

-- A segment has few tiles, so each block adds up their counts for itself. A whole array's are scanned by a kernel.
local IN_SEGMENTS = {
    own_count = "i64(blockIdx.x) * digits + threadIdx.x",
    totals = cuda [[
        constexpr u32 tiles_per_segment = ${segment} / tile;
        const u32 first_tile = blockIdx.x / tiles_per_segment * tiles_per_segment;
        u32 all = 0, place = 0;
        for (u32 from = first_tile, end = min(from + tiles_per_segment, gridDim.x); from < end; from += 32) {
            const u32* const counts = ${name}_counts + i64(from) * digits + threadIdx.x;
            #pragma unroll
            for (u32 t = 0; t < 32; t++) {  // all 32 loads are in flight at once
                const u32 count = t < end - from ? counts[t * digits] : 0;
                all += count;
                if (from + t < blockIdx.x) place += count;
            }
        }
    ]],
}

local WHOLE = {
    own_count = "threadIdx.x * (gridDim.x + i64(1)) + blockIdx.x",
    totals = cuda [[
        const u32* const before = ${name}_counts + threadIdx.x * (gridDim.x + i64(1));
        u32 first_tile = 0, all = before[gridDim.x], place = before[blockIdx.x];
    ]],
}

local MOVE = cuda [[
    constexpr u32 digits = ${digits}, tile = ${tile}, warps = digits / 32, rounds = tile / digits;
    await_previous();
    ${leave}
    const u32 warp = threadIdx.x / 32;
    u32 (*const places)[digits] = (u32 (*)[digits])shared_memory();  // by warp
    for (u32 w = 0; w < warps; w++) places[w][threadIdx.x] = 0;

    // A warp takes a stretch of the tile.
    const i64 first = i64(blockIdx.x) * tile + warp * 32 * rounds + threadIdx.x % 32;
    u64 items[rounds];
    #pragma unroll
    for (u32 r = 0; r < rounds; r++) items[r] = first + 32 * r < ${name}_count ? ${from}[first + 32 * r] : ~0ull;

    // Where in the segment this tile's items go that have this thread's digit.
    ${totals}
    place += block_scan(all, places[warps]).before;

    // Rank each item among its warp's with the same digit, and then the warps among themselves.
    u32 ranks[rounds];
    #pragma unroll
    for (u32 r = 0; r < rounds; r++) {
        const u32 digit = (items[r] >> ${shift}) % digits;
        u32 peers = ~0u;  // by ballots, as warp_match takes a turn for each distinct value
        #pragma unroll
        for (u32 bit = 1; bit < digits; bit *= 2) peers &= warp_ballot(digit & bit) ^ (digit & bit ? 0 : ~0u);
        ranks[r] = places[warp][digit] + lanes_before(peers);
        sync_warp();
        if (lanes_before(peers) == 0) places[warp][digit] += count_bits(peers);
        sync_warp();
    }
    sync_block();
    for (u32 w = 0; w < warps; w++) {
        const u32 count = places[w][threadIdx.x];
        places[w][threadIdx.x] = place;
        place += count;
    }
    sync_block();

    // Scatter.
    u64* const segment = ${to} + i64(first_tile) * tile;
    #pragma unroll
    for (u32 r = 0; r < rounds; r++) {
        const u32 within = places[warp][(items[r] >> ${shift}) % digits] + ranks[r];
        if (first + 32 * r < ${name}_count) segment[within] = items[r];
    }
]]

---@class SortSpec
---@field name string? that its buffers and kernels start with, in a plan with several sorts
---@field items string a buffer of u64, which the sort spoils
---@field count Int
---@field bits integer in a key
---@field segment integer? a multiple of `tile`
---@field unless string? a CUDA condition under which nothing is sorted, and the result is garbage
---@field tile integer the items of a block: a multiple of 512

---@param plan Plan
---@param spec SortSpec
---@return string buffer that holds the result
return function(plan, spec)
    local name = spec.name or "sort"
    local tiles, from, to = expr.ceil_div(spec.count, spec.tile), spec.items, name .. "_spare"
    plan:include(scan.code)
    plan:argument(name .. "_count", spec.count)
    plan:buffer(to, "u64", spec.count)
    plan:buffer(name .. "_counts", "u32", (tiles + 1) * THREADS)
    for bit = 0, spec.bits - 1, DIGIT_BITS do
        local holes = { name = name, digits = THREADS, tile = spec.tile, segment = spec.segment, shift = 32 + bit }
        local layout = spec.segment and IN_SEGMENTS or WHOLE
        holes.from, holes.to, holes.own_count, holes.totals = from, to, layout.own_count, layout.totals(holes)
        holes.leave = spec.unless and ("if (%s) return;"):format(spec.unless) or {}
        local function by_tile(step, body, words)
            local own = ("%s_%s_%d"):format(name, step, bit)
            plan:kernel {
                name = own, grid = tiles, block = THREADS, resident = 2, shared = 4 * words, body = body(holes),
            }
        end
        by_tile("count", COUNT, THREADS)
        if not spec.segment then
            local length = ("ceil_div(%s_count, i64(%d))"):format(name, spec.tile)
            scan.rows(plan, { name = name .. "_scan", array = name .. "_counts", rows = THREADS, length = length })
        end
        by_tile("move", MOVE, THREADS // 32 * THREADS + 32)
        from, to = to, from
    end
    return from
end
