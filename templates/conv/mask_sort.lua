-- Builds a schedule: counts each tap's pairs, lists them, sorts the rows by their taps, and lays the map
-- out in that order. A block works on a granule, with a warp for a tap or a thread for a row.
local cuda = require "lib.template"
local expr = require "lib.expr"
local format = require "conv.schedule_format"
local scan = require "lib.scan"
local sort = require "lib.sort"
local tap_window = require "conv.tap_window"

local GRANULE = cuda [[
    struct Granule {
        static constexpr u32 rows = Schedule::granule, warps = rows / 32, words = window_taps * (rows + 1);
        u32 map_rows, *entries = (u32*)shared_memory();

        // Calls visit(window, taps) with each window of the rows source(0), source(1), ... in shared memory.
        template <class Source, class Visit>
        __device__ __forceinline__ void each(const i32* map, Source source, Visit visit) {
            for (u32 window = 0; window < windows; window++) {
                sync_block();
                copy_window<rows, rows>(entries, map, map_rows, window, source);
                copy_commit();
                copy_wait<0>();
                sync_block();
                visit(window, min(V - 32 * window, 32u));
            }
        }
        __device__ __forceinline__ u32 raw_entry(u32 row, u32 tap, bool real) const {
            return real ? entries[tap * (rows + 1) + row] : ~0u;
        }
        __device__ __forceinline__ i32 entry(u32 row, u32 tap, bool real) const {
            return max(i32(raw_entry(row, tap, real)), -1);
        }
    };
]]

local OPENING = cuda [[
    await_previous();
    const Schedule out(schedule, ${rows});
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = blockIdx.x * Granule::rows;
    Granule granule{u32(${rows})};
]]

local COUNT = cuda [[
    ${opening}

    // Count each tap's pairs in this granule.
    u32 sources = 0;  // the greatest entry plus one, which is past 2^31 for any below -1
    granule.each(${map}, [&](u32 row) { return first + row; }, [&](u32 window, u32 taps) {
        for (u32 tap = warp; tap < taps; tap += Granule::warps) {
            u32 count = 0;
            for (u32 row = lane; row < Granule::rows; row += 32) {
                const u32 entry = granule.raw_entry(row, tap, first + row < ${rows});
                count += i32(entry) >= 0;
                sources = max(sources, entry + 1);
            }
            count = warp_sum(count);
            if (lane == 0) out.offset(32 * window + tap, blockIdx.x) = count;
        }
    });
    if (sources > 1u << 31) report(below_minus_one);
    sources = warp_max(sources);
    if (lane == 0) sources_by_warp[i64(blockIdx.x) * Granule::warps + warp] = sources;
]]

local LIST = cuda [[
    ${opening}

    // A spare block writes the header.
    if (blockIdx.x == out.granules) {
        u32 sources = 0;
        #pragma unroll 8
        for (u32 at = threadIdx.x; at < blockIdx.x * Granule::warps; at += Granule::rows)
            sources = max(sources, sources_by_warp[at]);
        sources = block_max(sources);
        const u32 at = threadIdx.x;
        if (at < Schedule::header_words)
            out.header[at] = at == 0 ? Schedule::tag : at == 1 ? ${rows} : at == 2 ? V : at == 3 ? sources : 0;
        return;
    }

    // Each tap's bit of the sort key.
    constexpr u32 bits = ${bits};
    u32 *const totals = granule.entries + Granule::words, *const bit_of = totals + V;
    for (u32 v = threadIdx.x; v < V; v += Granule::rows) totals[v] = out.offset(v, out.granules);
    sync_block();
    for (u32 v = threadIdx.x; v < V; v += Granule::rows) {
        u32 rarer = 0;
        for (u32 other = 0; other < V; other++) rarer += totals[other] < totals[v] + (other < v);
        bit_of[v] = rarer < bits ? 1u << (bits - 1 - rarer) : 0;
    }

    // Each row's key, and each tap's list of pairs.
    u32 key = 0;
    granule.each(${map}, [&](u32 row) { return first + row; }, [&](u32 window, u32 taps) {
        for (u32 tap = 0; tap < taps; tap++)
            if (granule.entry(threadIdx.x, tap, first + threadIdx.x < ${rows}) >= 0) key |= bit_of[32 * window + tap];

        // A row with the tap goes to the list, and a row without it to the filling that follows.
        for (u32 tap = warp; tap < taps; tap += Granule::warps) {
            const u32 v = 32 * window + tap;
            u32 listed = out.offset(v, blockIdx.x);
            for (u32 row = lane; row < Granule::rows; row += 32) {
                const i32 entry = granule.entry(row, tap, first + row < ${rows});
                const u32 have = warp_ballot(entry >= 0), before = listed + lanes_before(have);
                out.pairs[v * out.padded_rows + (entry >= 0 ? before : totals[v] + first + row - before)] =
                    {entry >= 0 ? first + row : ~0u, u32(entry)};
                listed += count_bits(have);
            }
        }
    });
    for (u32 shift = 1; shift < bits; shift *= 2) key ^= key >> shift;  // its place in the Gray code
    keyed_rows[first + threadIdx.x] = u64((1u << bits) - 1 - key) << 32 | (first + threadIdx.x);
]]

local ARRANGE = cuda [[
    ${opening}
    u32* const order = granule.entries + Granule::words;
    out.order[first + threadIdx.x] = order[threadIdx.x] = u32(${sorted}[first + threadIdx.x]);

    // Two warps share each group, one for the even taps and one for the odd.
    static_assert(Schedule::group == 64);
    u32* const halves = order + Granule::rows;
    const u32 row = warp / 2 * 64 + lane;
    granule.each(${map}, [&](u32 place) { return order[place]; }, [&](u32 window, u32 taps) {
        u32 mask = 0;
        for (u32 tap = warp % 2; tap < taps; tap += 2) {
            for (u32 place = row; place < row + 64; place += 32) {
                const i32 entry = granule.entry(place, tap, order[place] < ${rows});
                out.entry(first + place, 32 * window + tap) = entry;
                mask |= u32(warp_ballot(entry >= 0) != 0) << tap;
            }
        }
        if (lane == 0) halves[warp] = mask;
        sync_block();
        if (threadIdx.x % 64 == 0) out.mask(first + row, window) = halves[warp] | halves[warp + 1];
    });
]]

local strategy = {}

---@type Space
strategy.space = { version = 1, knobs = { { "sort_tile", { 2048, 4096, 1024 }, doc = "rows that a block sorts" } } }

---Writes the tensor `schedule`.
---@param plan Plan
---@param map string a tensor
---@param sort_tile integer?
function strategy.build(plan, map, sort_tile)
    local rows, taps = plan.p.tensors[map].shape[1], plan.p.V
    local granules = expr.ceil_div(rows, format.GRANULE)
    local holes = { map = map, rows = expr.cuda(rows), bits = math.min(taps, format.KEY_BITS) }
    holes.opening = OPENING(holes)
    local function by_granule(name, body, more_words, more_blocks)
        plan:kernel {
            name = name,
            grid = granules + (more_blocks or 0),
            block = format.GRANULE,
            shared = tap_window.bytes(format.GRANULE, taps, false) + 4 * more_words,
            body = body(holes),
        }
    end
    plan:include(format.code)
    plan:include(tap_window.code)
    plan:include(GRANULE)
    plan:fault("below_minus_one", { tensor = map, complaint = "has an entry below -1" })
    plan:buffer("keyed_rows", "u64", granules * format.GRANULE)
    plan:buffer("sources_by_warp", "u32", granules * (format.GRANULE // 32))

    by_granule("schedule_count", COUNT, 0)
    scan.rows(plan, {
        name = "schedule_offsets", rows = taps,
        array = ("Schedule(schedule, %s).offsets"):format(holes.rows), length = expr.cuda(granules),
    })
    by_granule("schedule_list", LIST, 2 * taps, 1)
    holes.sorted = sort(plan, {
        items = "keyed_rows", count = granules * format.GRANULE, bits = holes.bits,
        segment = format.SEGMENT, tile = sort_tile or 2048,
    })
    by_granule("schedule_arrange", ARRANGE, format.GRANULE + format.GRANULE // 32)
end

return strategy
