-- The gather on wgmma, for sm_90. Producer warps gather the rows with cp.async, and have the copy engine
-- bring each tile of weights whole. A warpgroup for each 64 rows multiplies, and passes over the taps
-- that only the others have.
local block = require "lib.gemm.block"
local block_map = require "conv.block_map"
local cuda = require "lib.template"
local expr = require "lib.expr"
local layer = require "conv.layer"
local stage_weights = require "conv.weights"
local warpgroup = require "lib.gemm.warpgroup"

local SHAPE = cuda [[
    constexpr u32 tile_m = ${c.tile_m}, tile_n = ${c.tile_n}, tile_k = ${c.tile_k}, row_bytes = tile_k * sizeof(dtype);
    constexpr u32 tiles_per_tap = ceil_div(${g.depth}, tile_k), weight_bytes = tile_n * row_bytes;
    using Sums = GroupTile<row_bytes, ${run}>;

    // Weights are staged as images of the tiles in shared memory, in the order of their use.
    __device__ constexpr u64 weight_tile(u32 column, u32 v, u32 tile) {
        return ((u64(column / tile_n) * V + v) * tiles_per_tap + tile) * weight_bytes;
    }
]]

local PUT_WEIGHTS = cuda [[
    ${rounding}
    const u32 within = swizzle<row_bytes>(Sums::tile_row(column % tile_n), k % tile_k * sizeof(dtype));
    store((char*)staged_weight + weight_tile(column, tap, k / tile_k) + within, values);
]]

local ROUND_WEIGHTS = "for (int i = 0; i < width; i++) values[i] = bit_cast<f32>(round_tf32(bit_cast<u32>(values[i])));"

local KERNEL = cuda [[
    constexpr u32 stages = ${c.stages}, producers = 32 * ${c.producers}, consumers = tile_m / 64 * 128;
    constexpr u32 depth = ${g.depth}, a_bytes = tile_m * row_bytes, stage_bytes = a_bytes + weight_bytes;
    using Map = BlockMap<tile_m>;
    using Stages = Ring<stages, stage_bytes>;
    using SourceLoader = TileLoader<tile_m, row_bytes, producers, 16>;

    // Shared memory holds the ring of tiles, its barriers, and a window of the map.
    char* const a_tile = shared_memory();
    char* const b_tile = a_tile + a_bytes;
    u32* const entries = (u32*)(a_tile + stages * stage_bytes + Stages::barrier_bytes);
    static_assert(stages * stage_bytes + Stages::barrier_bytes + window_taps * Map::pitch * sizeof(u32) == ${s.shared});
    Stages ring(a_tile + stages * stage_bytes, producers, consumers);

    // Blocks that gather the same rows are adjacent, so that they meet in L2. Splits take taps in turn.
    constexpr u32 tiles_n = ceil_div(${g.columns}, tile_n);
    const u32 splits = split_k, split = blockIdx.x / tiles_n % splits, block_column = blockIdx.x % tiles_n * tile_n;
    const Map map{${map}, u32(${g.rows}), blockIdx.x / tiles_n / splits * tile_m};
    auto block_taps = [&](u32 window) {
        const u32 taps = map.taps(window);
        return taps & warp_ballot(lanes_before(taps) % splits == split);
    };
    const u32 warp = warp_shuffle(threadIdx.x / 32, 0);  // which tells the compiler that it is uniform

    if (warp >= consumers / 32) {
        const u32 sources = ${g.sources}, source_pitch = ${g.source}_stride0 * sizeof(dtype);
        for (u32 window = 0; window < windows; window++) {
            const u32 taps = block_taps(window);
            if (window > 0) sync_threads<1, producers>();
            map.copy<producers>(entries, window, taps);
            copy_commit();
            copy_wait<0>();
            sync_threads<1, producers>();
            for (u32 left = taps; left; left &= left - 1) {
                const u32 tap = lowest_bit(left), *const tap_entries = entries + tap * Map::pitch;
                #pragma unroll 1
                for (u32 tile = 0; tile < tiles_per_tap; tile++) ring.produce([&](u32 stage, Barrier& full) {
                    const char* const weights = (char*)staged_weight + weight_tile(block_column, 32 * window + tap, tile);
                    if (threadIdx.x == consumers) full.copy_bulk(b_tile + stage, weights, weight_bytes);

                    // As unsigned numbers, -1 and every other bad index are past the last row.
                    const u32 k = tile * tile_k + SourceLoader::column_byte() / sizeof(dtype);
                    const u32 readable = depth % tile_k == 0 || k < depth ? sources : 0;
                    SourceLoader::fill(a_tile + stage, [&](int row) {
                        const u32 source = tap_entries[row];
                        return Piece{row_address(${g.source} + k, source, source_pitch), source < readable};
                    });
                });
            }
        }
        return ring.finish();
    }

    const u32 group_row = warp / 4 * 64, lane_row = map(16 * warp + threadIdx.x % 16);
    Sums sums;
    for (u32 window = 0; window < windows; window++) {
        const u32 own = warp_shuffle(map.taps<64>(window, group_row), 0);
        for (u32 left = block_taps(window); left; left &= left - 1) {
            #pragma unroll 1
            for (u32 tile = 0; tile < tiles_per_tap; tile++) ring.consume([&](u32 stage) {
                if (own & left & -left) sums.multiply(a_tile + stage + group_row * row_bytes, b_tile + stage);
            });
        }
    }

    auto place_row = [&](u32 row) { return warp_shuffle(lane_row, row); };
    const u32 sums_column = block_column;
    ${write}
]]

---@type GatherEngine
return {
    derive = function(p, c, g)
        local source, unit = p.tensors[g.source], layer.unit(p)
        if p.target.arch ~= 90 then return nil, "wgmma needs sm_90" end
        if unit == "f32" then return nil, "wgmma has no exact f32" end
        if source.align < 16 then return nil, "wgmma needs rows that are aligned to 16 bytes" end
        if c.tile_m < warpgroup.ROWS then return nil, "wgmma takes 64 rows at a time" end
        if c.split_k > math.min(p.V, 8) then return nil, "split_k exceeds 8 or the taps" end
        local row_bytes = c.tile_k * source.size
        if row_bytes > 64 and c.tile_k >= 2 * p[g.depth] then return nil, "tile_k is far longer than a tap" end
        return {
            threads = c.tile_m // warpgroup.ROWS * warpgroup.THREADS + 32 * c.producers, row_bytes = row_bytes,
            shared = c.stages * ((c.tile_m + c.tile_n) * row_bytes + 16) + block_map.bytes(c.tile_m, p.V, p.has.schedule),
            registers = warpgroup.registers(unit, c.tile_n),
        }
    end,

    wave = function(p, c, g, s, taps)
        local arithmetic = 2 * c.tile_m * c.tile_n * c.tile_k / p.target.flops_per_cycle[layer.unit(p)]
        local shared = (c.tile_m * (2 + c.tile_n / 64) + c.tile_n) * s.row_bytes / 128
        local busy = block.overlapped(arithmetic, shared, (0.6 * c.tile_m + c.tile_n) * s.row_bytes / 40)
        local issue = 100 + c.tile_m * s.row_bytes / (24 * c.producers)
        local tiles = math.ceil(taps) * expr.ceil_div(p[g.depth], c.tile_k)
        return function(blocks)
            return tiles * block.overlapped(blocks * busy, issue, 1200 / (c.stages - 1)) + 5000 + 0.1 * c.tile_m * c.tile_n
        end
    end,

    body = function(plan, c, holes)
        local p, g = plan.p, holes.g
        warpgroup.include(plan, layer.unit(p) --[[@as "f16"]], "along", c.tile_n)
        plan:include(require "lib.gemm.ring")
        plan:include(SHAPE(holes))
        stage_weights(plan, g, {
            columns = expr.round_up(p[g.columns], c.tile_n) --[[@as integer]],
            depth = expr.round_up(p[g.depth], c.tile_k) --[[@as integer]],
            width = 16 // p.tensors.weight.size,
            put = PUT_WEIGHTS { rounding = p.tf32 and ROUND_WEIGHTS or {} },
        })
        return KERNEL(holes)
    end,
}
