-- The implicit GEMM for every card and every channel count: a multistage kernel on cp.async and mma.sync.
-- The taps lie end to end along K, so that few channels waste no tile.
local block = require "lib.block"
local block_map = require "conv.block_map"
local cuda = require "lib.template"
local expr = require "lib.expr"
local fitted = require "lib.fitted"
local layer = require "conv.layer"
local mma_sync = require "lib.gemm.mma_sync"
local weights = require "conv.weights"

local KERNEL = cuda [[
    constexpr u32 tile_m = ${c.tile_m}, tile_n = ${c.tile_n}, tile_k = ${c.tile_k}, stages = ${c.stages};
    constexpr u32 threads = ${s.threads}, warp_m = ${s.warp_m}, warp_n = ${s.warp_n};
    constexpr u32 depth = ${g.depth}, columns = ${g.columns};
    constexpr bool scheduled = ${scheduled};
    constexpr u32 row_bytes = tile_k * sizeof(dtype), stage_bytes = (tile_m + tile_n) * row_bytes;
    using Mma = WarpMma<warp_m, warp_n, row_bytes, 16 / sizeof(dtype)>;
    using SourceLoader = TileLoader<tile_m, row_bytes, threads, ${s.source_piece}>;
    using WeightLoader = TileLoader<tile_n, row_bytes, threads, ${s.weight_piece}, Mma>;
    static_assert(depth * sizeof(dtype) % ${s.source_piece} == 0, "a piece lies within one tap");

    ${find_tile}
    const u32 splits = scheduler.splits, split = work.split;
    const Corner warp = warp_corner<warp_m, warp_n, tile_n>();

    // Shared memory holds the stages, a window of the map, and a list of the taps in use.
    char* const a_tile = shared_memory();
    char* const b_tile = a_tile + tile_m * row_bytes;
    u32* const entries = (u32*)(a_tile + stages * stage_bytes);
    u8* const tap_list = (u8*)(entries + window_taps * Map::pitch);
    static_assert(stages * stage_bytes + window_taps * Map::pitch * sizeof(u32) + 32 == ${s.shared});

    const u32 sources = ${g.sources};
    ${features}

    ${check_map}
    Mma acc;
    for (u32 window = 0; window < windows; window++) {
        // Load a window of the map.
        const u32 taps = map.taps(window);
        map.copy<threads>(entries, window, taps);
        copy_commit();
        if (scheduled && threadIdx.x < 32) {  // the used taps in order, and then zeros
            const bool used = taps >> threadIdx.x & 1;
            tap_list[used ? lanes_before(taps) : 31 - lanes_before(~taps)] = used ? threadIdx.x : 0;
        }
        ${await_weights}
        copy_wait<0>();
        sync_block();
        ${check_window}
        auto tap_at = [&](u32 k) -> u32 {
            const u32 place = min(k / depth, window_taps - 1);
            return scheduled ? tap_list[place] : place;
        };

        // Main loop, over this split's share of the window's K.
        const u32 tiles = ceil_div(count_bits(taps) * depth, tile_k);
        const u32 first_tile = tiles * split / splits, end_tile = tiles * (split + 1) / splits;
        const u32 end_k = min(end_tile * tile_k, count_bits(taps) * depth);
        const dtype* const block_weight = ${weight} + (i64(work.column) * V + 32 * window) * depth;
        auto fill = [&](u32 stage, u32 tile) {
            const u32 a_k = (first_tile + tile) * tile_k + SourceLoader::column_byte() / sizeof(dtype);
            const u32 b_k = (first_tile + tile) * tile_k + WeightLoader::column_byte() / sizeof(dtype);
            const u32* const tap_entries = entries + tap_at(a_k) * Map::pitch;
            const dtype* const tap_weight = block_weight + (scheduled ? tap_at(b_k) * depth + b_k % depth : b_k);

            // As unsigned numbers, -1 and every other bad index are past the last row.
            const dtype* const channel = features + a_k % depth;
            const u32 readable = a_k < end_k ? sources : 0;
            SourceLoader::fill(a_tile + stage, [&](int row) {
                const u32 source = tap_entries[row];
                return Piece{row_address(channel, source, feature_pitch), source < readable};
            });
            WeightLoader::fill(b_tile + stage, [&](int column) {
                const bool real = b_k < end_k && (columns % tile_n == 0 || work.column + column < columns);
                return Piece{tap_weight + i64(column) * (V * depth), real};
            });
        };
        multistage<stages, stage_bytes>(acc, a_tile + warp.row * row_bytes, b_tile + warp.column * row_bytes,
                                        end_tile - first_tile, fill);
    }

    // Epilogue.
    let_next_start();
    ${epilogue}
    epilogue(acc, work, [&](u32 row) { return map(warp.row + row); }, work.column + warp.column);
]]

local LOADER_REGISTERS = 40 -- a thread's needs beyond its WarpMma

---Whether the weights must be copied before the main loop can read them.
local function packs(p, g) return g.transposed or p.master_weights end

---@type GatherEngine
return {
    derive = function(p, c, g)
        local warp_m, warp_n = mma_sync.divide(c.tile_m, c.tile_n, c.warps)
        if not (warp_m and warp_n) then return nil, "the tile is too small for its warps" end
        if c.stages > 4 then return nil, "more than 4 stages are for wgmma" end
        if c.split_k > 2 and c.split_k > expr.ceil_div(math.min(p.V, 32) * g.depth, c.tile_k) then
            return nil, "split_k exceeds the tiles of K"
        end
        local source = p.tensors[g.source]
        local row_bytes = c.tile_k * source.size
        local s = {
            tile_m = c.tile_m, tile_n = c.tile_n, threads = 32 * c.warps, warp_m = warp_m, warp_n = warp_n,
            vector = math.min(16 // source.size, warp_n // 4),
            source_piece = source.align, weight_piece = packs(p, g) and source.best_align or p.tensors.weight.align,
            shared = c.stages * (c.tile_m + c.tile_n) * row_bytes + block_map.bytes(p, c.tile_m) + 32,
            registers = mma_sync.registers(layer.unit(p), warp_m, warp_n) + LOADER_REGISTERS,
        }
        return block.fit(p.target, s)
    end,

    wave = function(p, c, g, s, taps, blocks)
        local tile = mma_sync.cycles(p, c, {
            unit = layer.unit(p), row_bytes = s.row_bytes, reads = s.warp_m + s.warp_n,
            pieces = c.tile_m / s.source_piece + c.tile_n / s.weight_piece, rows_from_l2 = 0.45 * c.tile_m + c.tile_n,
        }, blocks)
        local tiles = math.ceil(taps * g.depth / c.tile_k)
        local splits_sectors = g.depth * p.tensors[g.source].size % 32 > 0 -- which two stages then both fetch
        tile = tile * (splits_sectors and fitted(1.5) or fitted(1))
        return tiles * tile + fitted(5300) + fitted(0.28) * blocks * c.tile_m * c.tile_n
    end,

    body = function(plan, _, holes)
        local p, g = plan.p, holes.g
        mma_sync.include(plan, layer.unit(p), "k")
        plan:include(require "lib.gemm.multistage")
        holes.weight = packs(p, g) and "packed_weight" or "weight"
        holes.await_weights = packs(p, g) and "await_previous();  // which packs the weights" or {}
        holes.check_window = block_map.check(layer.is_scheduled(p), "threads")
        if packs(p, g) then weights.as_rows(plan, g) end
        return KERNEL(holes)
    end,
}
