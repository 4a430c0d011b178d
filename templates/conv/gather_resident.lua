-- The gather for few channels, on sm_90. All the weights stay in shared memory, and the rows go straight
-- from L2 to the registers that wgmma reads: so a missing neighbour costs no traffic at all, and nothing
-- is shared that would need a barrier. Each warpgroup works through groups of 64 rows by itself.
local block = require "lib.gemm.block"
local cuda = require "lib.template"
local expr = require "lib.expr"
local layer = require "conv.layer"
local warpgroup = require "lib.gemm.warpgroup"
local weights = require "conv.weights"

local KERNEL = cuda [[
    constexpr u32 warpgroups = ${c.warpgroups}, batch = ${c.batch}, all_weights = V * tiles_per_tap * weight_bytes;
    constexpr u32 depth_bytes = ${g.depth} * sizeof(dtype), spans = tiles_per_tap * row_bytes / 64;
    const u32 sums_column = blockIdx.y % ceil_div(${g.columns}, tile_n) * tile_n;

    Barrier& weights_landed = *(Barrier*)(shared_memory() + all_weights);
    if (threadIdx.x == 0) weights_landed.init(1);
    sync_block();

    // A lane loads 16 of every 64 bytes of two adjacent rows. The weights are dealt out to match.
    const u32 lane = threadIdx.x % 32, warp_row = threadIdx.x % 128 / 32 * 16, lane_byte = lane % 4 * 16;
    const u32 rows = ${g.rows}, sources = ${g.sources}, source_pitch = ${g.source}_stride0 * sizeof(dtype);
    const char* const lane_source = (const char*)${g.source} + lane_byte;
    auto group_at = [&](u32 first) { return BlockMap<64>{${map}, rows, first}; };

    // The map is read ahead of its use: the taps of two groups, by even and odd lanes, and a batch of entries.
    const u32 stride = gridDim.x * warpgroups * 64;
    u32 taps_ahead;
    auto read_taps = [&](u32 first) {
        first += lane % 2 * stride;
        taps_ahead = first < rows ? group_at(first).taps(0) : 0;
    };
    Vector<u32, 2> entries[batch];
    auto read_entries = [&](u32 first, u32 taps) {  // where the taps run out, the last is read again
        const auto two = group_at(first < rows ? first : 0).two_rows(warp_row + lane / 4 * 2);
        #pragma unroll
        for (u32 b = 0, tap = 0; b < batch; b++, taps &= taps - 1) entries[b] = two.at(tap = taps ? lowest_bit(taps) : tap);
    };

    u32 first = (warp_shuffle(threadIdx.x / 128, 0) * gridDim.x + blockIdx.x) * 64;
    read_taps(first);
    read_entries(first, warp_shuffle(taps_ahead, 0));
    if (threadIdx.x == 0) {
        await_previous();  // which stages the weights
        weights_landed.copy_bulk(shared_memory(), (char*)staged_weight + weight_tile(sums_column, 0, 0), all_weights);
        weights_landed.arrive();
    }
    weights_landed.wait(0);

    for (; first < rows; first += stride) {
        u32 taps = warp_shuffle(taps_ahead, 0);
        const u32 next_taps = warp_shuffle(taps_ahead, 1), output_row = group_at(first)(warp_row + lane % 8 * 2 + lane / 8 % 2);
        Sums sums;
        do {
            // As unsigned numbers, -1 and every other bad index are past the last row.
            Vector<u32, 4> loaded[batch][2][spans];
            bool present[batch][2];
            auto real = [&](u32 b, u32 r, u32 span) { return present[b][r] && 64 * span + lane_byte < depth_bytes; };
            u32 later = taps;
            #pragma unroll
            for (u32 b = 0; b < batch; b++, later &= later - 1) {
                #pragma unroll
                for (u32 r = 0; r < 2; r++) {
                    const char* const row = row_address(lane_source, entries[b][r], source_pitch);
                    present[b][r] = entries[b][r] < (later ? sources : 0);
                    #pragma unroll
                    for (u32 span = 0; span < spans; span++) loaded[b][r][span] = load_input(row + 64 * span, real(b, r, span));
                }
            }
            read_entries(later ? first : first + stride, later ? later : next_taps);
            if (!later) read_taps(first + stride);

            #pragma unroll
            for (u32 b = 0; b < batch; b++, taps &= taps - 1) {
                if (!taps) break;
                #pragma unroll
                for (u32 tile = 0; tile < tiles_per_tap; tile++) {
                    u32 words[Sums::steps][4];
                    #pragma unroll
                    for (u32 w = 0; w < 4 * Sums::steps; w++) {
                        const u32 span = tile * row_bytes / 64 + w / 8;
                        words[w / 4][w % 4] = real(b, w % 2, span) ? loaded[b][w % 2][span][w / 2 % 4] : 0;
                    }
                    sums.multiply(words, shared_memory() + u32(weight_tile(0, lowest_bit(taps), tile)));
                }
            }
        } while (taps);

        auto place_row = [&](u32 row) { return warp_shuffle(output_row, row); };
        ${write}
    }
]]

local OTHER_REGISTERS = 22 -- a thread's needs beyond its sums and rows

---@type GatherEngine
return {
    derive = function(p, c, g)
        if p.V > 32 then return nil, "resident weights are for up to 32 taps" end
        if p[g.columns] > 2 * c.tile_n then return nil, "the rows would be gathered too many times" end
        local size, groups = p.tensors[g.source].size, expr.ceil_div(p[g.rows], warpgroup.ROWS)
        local tap_bytes, tiles_n = expr.round_up(p[g.depth], c.tile_k) * size, expr.ceil_div(p[g.columns], c.tile_n)
        return {
            threads = c.warpgroups * warpgroup.THREADS, resident = 1, tap_bytes = tap_bytes,
            grid = { expr.min(groups, math.max(p.target.multiprocessors // tiles_n, 1)), tiles_n },
            shared = p.V * c.tile_n * tap_bytes + 8,
            registers = c.tile_n // 2 + c.batch * (tap_bytes // 8 + 2) + c.tile_k * size // 8 + OTHER_REGISTERS,
        }
    end,

    cycles = function(p, c, g, s, taps)
        -- One tap of one group keeps the arithmetic and L2 busy for so long.
        local arithmetic = 2 * 64 * c.tile_n * s.tap_bytes / p.tensors[g.source].size / p.target.flops_per_cycle[layer.unit(p)]
        local busy = block.overlapped(arithmetic, 0.6 * 64 * s.tap_bytes / 30)
        local groups = expr.ceil_div(p[g.rows], 64 * s.grid[1])
        local alone = (taps / c.batch + 1) * 1000 + taps * (arithmetic + 80)
        return block.overlapped(groups * taps * busy, expr.ceil_div(groups, c.warpgroups) * alone) + 6000 + s.shared / 30
    end,

    body = function(plan, c, holes)
        warpgroup.include(plan, layer.unit(plan.p), "words", c.tile_n)
        weights.as_tiles(plan, holes.g, c, true)
        return KERNEL(holes)
    end,
}
