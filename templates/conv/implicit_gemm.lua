-- conv.forward as one matrix product, output = A * weight', with K = V * Ci. A is never built: row m
-- of it is the input rows neighbor[m, :] end to end, and the tile loader gathers them.
local cuda = require "lib.template"
local expr = require "lib.expr"
local gemm_output = require "lib.gemm.output"
local warp = require "lib.gemm.warp"

local KERNEL = cuda [[
    constexpr u32 tile_m = ${c.tile_m}, tile_n = ${c.tile_n}, tile_k = ${c.tile_k}, stages = ${c.stages};
    constexpr u32 threads = ${s.threads}, warp_m = ${s.warp_m}, warp_n = ${s.warp_n};
    constexpr u32 row_bytes = tile_k * sizeof(dtype), stage_bytes = (tile_m + tile_n) * row_bytes;
    using Sums = WarpTile<warp_m, warp_n, row_bytes>;
    using InputLoader = TileLoader<tile_m, row_bytes, threads, ${s.input_piece}>;
    using WeightLoader = TileLoader<tile_n, row_bytes, threads, ${s.weight_piece}, Sums>;
    static_assert(Ci * sizeof(dtype) % ${s.input_piece} == 0, "a piece lies within one tap");

    // Shared memory holds the ring of tiles, and then a window of this block's rows of the map.
    constexpr u32 window = ${s.window};
    constexpr int map_pitch = window | 1;
    char* const a_tile = shared_memory();
    char* const b_tile = a_tile + tile_m * row_bytes;
    u32* const map = (u32*)(a_tile + stages * stage_bytes);
    static_assert(stages * stage_bytes + tile_m * map_pitch * sizeof(u32) == ${s.shared});

    // Blocks that gather the same rows are adjacent, so that they meet in L2.
    constexpr u32 tiles_n = ceil_div(Co, tile_n);
    const u32 splits = split_k, split = blockIdx.x / tiles_n % splits;
    const i64 block_row = i64(blockIdx.x / tiles_n / splits) * tile_m;
    const u32 block_column = blockIdx.x % tiles_n * tile_n, rows = min(M - block_row, i64(tile_m));
    const u32 warp_row = threadIdx.x / 32 / (tile_n / warp_n) * warp_m;
    const u32 warp_column = threadIdx.x / 32 % (tile_n / warp_n) * warp_n;
    const u32 input_rows = N, input_pitch = input_stride0 * sizeof(dtype);

    Sums sums;
    for (u32 first_tap = 0; first_tap < V; first_tap += window) {
        const u32 taps = min(V - first_tap, window);

        // Load the window. As unsigned numbers, -1 and every other bad index are past the last row.
        const i32* const block_map = neighbor + block_row * V + first_tap;
        #pragma unroll 4
        for (u32 entry = threadIdx.x; entry < tile_m * window; entry += threads) {
            const u32 row = entry / window, tap = entry % window;
            copy_async<4>(&map[row * map_pitch + tap], &block_map[row * V + tap], row < rows && tap < taps);
        }
        copy_commit();
        copy_wait<0>();
        sync_block();

        // Multiply this split's share of the window's K.
        const u32 tiles = ceil_div(taps * Ci, tile_k);
        const u32 first_tile = tiles * split / splits, end_tile = tiles * (split + 1) / splits;
        const u32 end_k = min(end_tile * tile_k, taps * Ci);
        const dtype* const block_weight = weight + (i64(block_column) * V + first_tap) * Ci;
        auto fill = [&](u32 stage, u32 tile) {
            const u32 a_k = (first_tile + tile) * tile_k + InputLoader::column_byte() / sizeof(dtype);
            const u32* const tap_map = map + min(a_k / Ci, window - 1);
            const char* const channel = (const char*)(input + a_k % Ci);
            const u32 readable = a_k < end_k ? input_rows : 0;
            InputLoader::fill(a_tile + stage, [&](int row) {
                const u32 source = tap_map[row * map_pitch];
                return Piece{channel + u64(source) * input_pitch, source < readable};
            });

            const u32 b_k = (first_tile + tile) * tile_k + WeightLoader::column_byte() / sizeof(dtype);
            WeightLoader::fill(b_tile + stage, [&](int column) {
                const bool real = b_k < end_k && (Co % tile_n == 0 || block_column + column < Co);
                return Piece{block_weight + b_k + i64(column) * (V * Ci), real};
            });
        };
        pipeline<stages, stage_bytes>(sums, a_tile + warp_row * row_bytes, b_tile + warp_column * row_bytes,
                                      end_tile - first_tile, fill);
    }

    const i64 sums_row = block_row + warp_row;
    const u32 sums_column = block_column + warp_column;
    ${write}
]]

local strategy = {}

local MAX_WINDOW = 32 -- taps
local LOADER_REGISTERS = 40 -- a thread's needs beyond its WarpTile

---@param p Problem
---@return Unit
function strategy.unit(p) return p.tf32 and "tf32" or p.dtype end

---All that follows from a config, or nil if its warps cannot share its tile.
local function derive(p, c)
    local warp_m, warp_n = warp.divide(c.tile_m, c.tile_n, c.warps)
    if not (warp_m and warp_n) then return nil end
    local window = expr.ceil_div(p.V, expr.ceil_div(p.V, MAX_WINDOW))
    local row_bytes = c.tile_k * p.tensors.input.size
    local s = {
        threads = 32 * c.warps, warp_m = warp_m, warp_n = warp_n, window = window, row_bytes = row_bytes,
        input_piece = p.tensors.input.align, weight_piece = p.tensors.weight.align,
        shared = c.stages * (c.tile_m + c.tile_n) * row_bytes + c.tile_m * (window | 1) * 4,
        registers = warp.registers(strategy.unit(p), warp_m, warp_n) + LOADER_REGISTERS,
    }
    s.resident = math.min(
        p.target.shared_per_multiprocessor // (s.shared + 1024),
        65536 // (s.threads * expr.round_up(s.registers, 8)),
        16
    )
    return s
end

local function legal(p, c)
    local s = derive(p, c)
    if not s then return false, "the tile is too small for its warps" end
    if s.row_bytes ~= 64 and s.row_bytes ~= 128 then return false, "tile_k must span 64 or 128 bytes" end
    if c.tile_n > 16 and c.tile_n >= 2 * p.Co then return false, "tile_n is far wider than Co" end
    if s.registers > 255 or s.threads * s.registers > 65536 then return false, "it needs too many registers" end
    if s.shared > p.target.shared_per_block then return false, "it needs too much shared memory" end
    if c.split_k > expr.ceil_div(s.window * p.Ci, c.tile_k) then return false, "split_k exceeds the tiles of K" end
    return true
end

---The longer of two overlapping times, and somewhat more where they are close.
local function overlapped(a, b) return (a ^ 3 + b ^ 3) ^ (1 / 3) end

---Cycles on the busiest multiprocessor. The constants come from a fit to timings on an H100. They
---decide the default config and the order of the search, and nothing else.
local function estimate(p, c)
    local s, target, unit = assert(derive(p, c)), p.target, strategy.unit(p)
    local exact = unit == "f32"

    -- One tile of one block keeps the arithmetic and shared memory busy for so long.
    local rate = target.flops_per_cycle[unit] * (target.arch == 90 and not exact and 0.83 or 1)
    local reads = c.warps * (s.warp_m + s.warp_n) * (exact and 2 or 1)
    local copies = 13 * (c.tile_m / s.input_piece + c.tile_n / s.weight_piece)
    local busy = overlapped(2 * c.tile_m * c.tile_n * c.tile_k / rate, (reads + copies) * s.row_bytes / 128)

    local tiles = expr.ceil_div(p.V * p.Ci, c.tile_k * c.split_k)
    local function wave(blocks)
        if blocks == 0 then return 0 end
        local warps = blocks * c.warps -- too few leave schedulers idle and latency bare
        local tile = overlapped(blocks * busy * math.max(1, 4 / warps) * (1 + 1 / warps), 970 / (c.stages - 1))
        return tiles * tile + 7000 + 0.14 * blocks * c.tile_m * c.tile_n
    end
    local grid = expr.ceil_div(p.M, c.tile_m) * expr.ceil_div(p.Co, c.tile_n) * c.split_k
    local blocks = expr.ceil_div(grid, target.multiprocessors)
    local finish = c.split_k > 1 and 8000 + 0.9 * c.split_k * p.M * p.Co / target.multiprocessors or 0
    return blocks // s.resident * wave(s.resident) + wave(blocks % s.resident) + finish
end

---@type Space
strategy.space = {
    version = 1,
    knobs = {
        { "tile_m", { 32, 64, 128, 256 }, doc = "output rows of a block" },
        { "tile_n", { 16, 32, 64, 128, 256 }, doc = "output channels of a block" },
        { "tile_k", { 16, 32, 64 }, doc = "elements of V * Ci in a stage" },
        { "warps", { 2, 4, 8 } },
        { "stages", { 2, 3, 4 }, doc = "tiles in flight" },
        { "split_k", { 1, 2, 3, 4, 8, 16 }, doc = "blocks that share one sum" },
    },
    legal = legal,
    estimate = estimate,
}

---@param plan Plan
---@param p Problem
---@param c Config
function strategy.plan(plan, p, c)
    local s = assert(derive(p, c))
    plan:include(require "lib.gemm.tile")
    plan:include(warp.tile(strategy.unit(p), p.tensors.output.size))
    plan:include(require "lib.gemm.pipeline")
    local write, finish = gemm_output(plan, {
        name = "conv_forward_finish", output = "output", rows = "M", columns = "Co", split_k = c.split_k,
        epilogue = p.has.bias and "value += f32(bias[column]);" or {},
    })
    plan:kernel {
        name = "conv_forward",
        grid = expr.ceil_div(p.M, c.tile_m) * expr.ceil_div(p.Co, c.tile_n) * c.split_k,
        block = s.threads,
        shared = s.shared,
        resident = s.resident,
        body = KERNEL { c = c, s = s, write = write },
    }
    finish()
end

return strategy
