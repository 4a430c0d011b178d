-- conv.backward_weight as a matrix product for each tap, grad_output' * input, whose K runs over the
-- tap's pairs of rows. Both operands are gathered. K is split as pair_lists.lua describes, and a second
-- kernel adds the parts in a fixed order.
local block = require "lib.gemm.block"
local cuda = require "lib.template"
local expr = require "lib.expr"
local include_pair_lists = require "conv.pair_lists"
local layer = require "conv.layer"
local warp = require "lib.gemm.warp"
local warpgroup = require "lib.gemm.warpgroup"

local KERNEL = cuda [[
    constexpr u32 tile_m = ${c.tile_m}, tile_n = ${c.tile_n}, tile_k = ${c.tile_k}, stages = ${c.stages};
    constexpr u32 threads = ${s.threads}, loaders = ${s.loaders};
    using A = Panels<tile_k, tile_m * sizeof(dtype)>;
    using B = Panels<tile_k, tile_n * sizeof(dtype)>;
    using GradLoader = TileLoader<tile_k, A::row_bytes, loaders, ${s.grad_piece}>;
    using InputLoader = TileLoader<tile_k, B::row_bytes, loaders, ${s.input_piece}>;
    constexpr u32 stage_bytes = A::bytes + B::bytes;

    // Shared memory holds the ring of tiles, and a ring of pairs that runs a lap ahead of it.
    char* const a_tile = shared_memory();
    char* const b_tile = a_tile + A::bytes;
    Pair (*const pairs)[tile_k] = (Pair (*)[tile_k])(a_tile + stages * stage_bytes);

    // Blocks that gather the same rows are adjacent, so that they meet in L2.
    constexpr u32 tiles_n = ceil_div(Ci, tile_n), tiles_mn = ceil_div(Co, tile_m) * tiles_n;
    const u32 block_row = blockIdx.x % tiles_mn / tiles_n * tile_m, block_column = blockIdx.x % tiles_n * tile_n;
    const u32 part = blockIdx.x / tiles_mn, phase = part / u32(workers), worker = part % u32(workers);
    const bool keeps_record = worker == 0 && blockIdx.x % tiles_mn == 0 && threadIdx.x < 32;
    Crew* const record = keeps_record ? (Crew*)crews + u64(phase) * V : nullptr;
    let_next_start();
    const PairLists lists{${lists}, u32(M)};
    const Share share = share_out<tile_k>(lists, phase, phases, worker, workers, record);
    if (share.tiles == 0) return;

    auto copy_pairs = [&](u32 tile, u32 first_row, u32 step) {
        for (u32 row = first_row; row < tile_k; row += step) {
            const u32 place = share.first + tile * share.stride + row;
            lists.copy(&pairs[tile % (2 * stages)][row], share.v, place, place < share.end);
        }
    };
    for (u32 tile = 0; tile < stages; tile++) copy_pairs(tile, threadIdx.x, threads);
    copy_commit();
    copy_wait<0>();
    sync_block();

    // As unsigned numbers, -1 and every other bad index are past the last row.
    const char* const grads = (const char*)(grad_output + block_row) + GradLoader::column_byte();
    const char* const inputs = (const char*)(input + block_column) + InputLoader::column_byte();
    const u32 grad_pitch = grad_output_stride0 * sizeof(dtype), input_pitch = input_stride0 * sizeof(dtype);
    const u32 grad_bytes = (Co % tile_m ? Co - block_row : tile_m) * sizeof(dtype);
    const u32 input_bytes = (Ci % tile_n ? Ci - block_column : tile_n) * sizeof(dtype);
    auto fill = [&](u32 stage, u32 tile) {
        const u32 first = share.first + tile * share.stride;
        const Pair* const listed = pairs[tile % (2 * stages)];
        const int left = share.end - first;
        auto locate = [&](int row, bool of_input) {
            const Pair pair = PairLists::read(&listed[row], first + row);
            const bool real = (row < left) & (pair.input < u32(N)) & (pair.output < u32(M));
            return of_input ? Piece{row_address(inputs, pair.input, input_pitch), real}
                            : Piece{row_address(grads, pair.output, grad_pitch), real};
        };
        GradLoader::fill<A::count>(a_tile + stage, [&](int row) { return locate(row, false); }, grad_bytes);
        InputLoader::fill<B::count>(b_tile + stage, [&](int row) { return locate(row, true); }, input_bytes);
        copy_pairs(tile + stages, threadIdx.x % loaders, loaders);
    };

    ${main_loop}

    // A tap with one worker needs no second sum.
    auto place_row = [&](u32 row) { return block_row + warp.row + row; };
    const u32 sums_column = block_column + warp.column;
    if (phases == 1 && share.crew_size == 1) {
        widen_runs<sizeof(dtype) == 2>(sums).each_run(place_row, sums_column, [&](i64 o, u32 i, auto& values) {
            if (o < Co) store_run<${width}>(grad_weight + (o * V + share.v) * Ci, i, Ci, values);
        });
    } else {
        sums.each_run(place_row, sums_column, [&](i64 o, u32 i, auto& values) {
            if (o < Co) store_run<${partial_width}>(partial + (i64(part) * Co + o) * Ci, i, Ci, values);
        });
    }
]]

local MAIN_LOOP = {
    mma = cuda [[
        constexpr u32 warp_m = ${s.warp_m}, warp_n = ${s.warp_n};
        const Corner warp = warp_corner<warp_m, warp_n, tile_n>();
        WarpTile<warp_m, warp_n, A, B> sums(warp.row, warp.column);
        pipeline<stages, stage_bytes>(sums, a_tile, b_tile, share.tiles, fill);
    ]],
    wgmma = cuda [[
        Ring<stages, stage_bytes> ring(pairs + 2 * stages, loaders, threads - loaders);
        const u32 number = uniform_warp();
        if (number >= (threads - loaders) / 32) {
            #pragma unroll 1
            for (u32 tile = 0; tile < share.tiles; tile++)
                ring.produce([&](u32 stage, Barrier&) { fill(stage, tile); });
            return ring.finish();
        }
        const Corner warp{16 * number, 0};
        const u32 panel = number / 4 * A::panel_bytes;
        GroupTile<A, B> sums;
        #pragma unroll 1
        for (u32 tile = 0; tile < share.tiles; tile++)
            ring.consume([&](u32 stage) { sums.multiply(a_tile + stage + panel, b_tile + stage); });
    ]],
}

local FINISH = cuda [[
    // Where there are few weights and so many parts, `slices` lanes share each sum.
    constexpr u32 width = ${partial_width}, runs = Ci / width, slices = ${slices}, per_warp = 32 / slices;
    const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, items = i64(V) * Co * runs;
    const i64 wanted = thread / 32 * per_warp + thread % per_warp, item = min(wanted, items - 1);
    const u32 slice = threadIdx.x % 32 / per_warp, i = item % runs * width, o = item / runs % Co, v = item / runs / Co;

    await_previous();
    f32 values[width] = {};
    bool done = false;
    for (i64 phase = 0; phase < phases; phase++) {
        const Crew crew = ((const Crew*)crews)[phase * V + v];
        done = phases == 1 && crew.size == 1;
        const f32* const first = partial + ((phase * workers + crew.first) * Co + o) * Ci + i;
        #pragma unroll 4
        for (u32 member = slice; member < (done ? 0 : crew.size); member += slices) {
            const auto part = load<Vector<f32, width>>(first + i64(member) * Co * Ci);
            #pragma unroll
            for (u32 j = 0; j < width; j++) values[j] += part[j];
        }
    }
    sum_each_over_lanes<slices, per_warp>(values);
    if (wanted < items && slice == 0 && !done) store_run<${width}>(grad_weight + (i64(o) * V + v) * Ci, i, Ci, values);
]]

local LOADER_REGISTERS = 48 -- a thread's needs beyond its WarpTile
local FINISH_THREADS, FINISH_ENOUGH = 256, 1 << 16 -- threads in a block, and to keep a card busy
local LEAST_ROWS = 256 -- of a tap, that are worth a worker

local ENGINES = {}

function ENGINES.mma(p, c)
    local warp_m, warp_n = warp.divide(c.tile_m, c.tile_n, c.warps)
    if not (warp_m and warp_n) then return nil, "the tile is too small for its warps" end
    if c.warps == 1 and c.tile_m * c.tile_n > 32 * 32 then return nil, "one warp is for the smallest tiles" end
    if c.stages > 4 then return nil, "more than 4 stages are for wgmma" end
    return {
        threads = 32 * c.warps, loaders = 32 * c.warps, warp_m = warp_m, warp_n = warp_n, shared = 0,
        registers = warp.registers(layer.unit(p), warp_m, warp_n) + LOADER_REGISTERS,
    }
end

function ENGINES.wgmma(p, c)
    if p.target.arch ~= 90 then return nil, "wgmma needs sm_90" end
    if p.dtype == "f32" then return nil, "wgmma transposes only f16 and bf16" end
    if c.tile_m < 64 or c.tile_n < 64 then return nil, "wgmma takes 64 channels at a time" end
    if math.min(p.tensors.grad_output.align, p.tensors.input.align) < 16 then
        return nil, "wgmma needs rows that are aligned to 16 bytes"
    end
    return {
        threads = c.tile_m // warpgroup.ROWS * warpgroup.THREADS + 32 * c.producers, loaders = 32 * c.producers,
        shared = 16 * c.stages, registers = warpgroup.registers(p.dtype, c.tile_n),
    }
end

---All that follows from a config, or nil and why it is no good.
local function derive(p, c)
    local size = p.tensors.input.size
    if c.tile_k * size < 64 or c.tile_k * size > 256 then return nil, "tile_k must span 64 to 256 bytes" end
    if c.tile_m > 16 and c.tile_m >= 2 * p.Co then return nil, "tile_m is far wider than Co" end
    if c.tile_n > 16 and c.tile_n >= 2 * p.Ci then return nil, "tile_n is far wider than Ci" end
    local s, why = ENGINES[c.engine](p, c)
    if not s then return nil, why end
    s.grad_piece, s.input_piece = p.tensors.grad_output.align, p.tensors.input.align
    local function pieces(channels, piece) return math.min(channels * size, 128) // piece end
    if math.max(pieces(c.tile_m, s.grad_piece), pieces(c.tile_n, s.input_piece)) > s.loaders then
        return nil, "a row has more pieces than there are threads"
    end
    s.shared = s.shared + c.stages * c.tile_k * ((c.tile_m + c.tile_n) * size + 2 * 8)
    s.resident = block.resident(p.target, s)
    s.tiles_mn = expr.ceil_div(p.Co, c.tile_m) * expr.ceil_div(p.Ci, c.tile_n)
    return s
end

---The workers of a phase, and the phases.
local function divide(p, c, s)
    -- Workers fill the card a whole number of times, unless there are too few rows to go round.
    local room = p.target.multiprocessors * s.resident
    local waves = expr.ceil_div(p.V * s.tiles_mn, room) + c.extra_waves
    local most = waves * room // s.tiles_mn
    local workers = expr.min(most, p.V * expr.max(expr.ceil_div(p.M, LEAST_ROWS * c.split_k), 1))

    -- Even if every row has every tap, no worker's sum is too long.
    return workers, expr.max(expr.ceil_div(p.M, block.LONGEST_SUM * (most // p.V)), c.split_k)
end

local function legal(p, c)
    local s, why = derive(p, c)
    if not s then return false, why end
    if c.extra_waves > 0 and p.target.multiprocessors * s.resident >= 4 * p.V * s.tiles_mn then
        return false, "one wave has workers enough"
    end
    return block.fits(p.target, s)
end

---Cycles, which decide the default config and the order of the search, and nothing else. The constants
---come from a fit to timings on an H100.
local function estimate(p, c)
    local s, target, unit = assert(derive(p, c)), p.target, layer.unit(p)
    local size, by_warp, exact = p.tensors.input.size, c.engine == "mma", unit == "f32"
    local workers, phases = divide(p, c, s)

    -- One tile of one block keeps the arithmetic, shared memory and L2 busy for so long. The more rows a
    -- phase has, the further its workers drift apart, and the more they miss in L2.
    local rate = target.flops_per_cycle[unit] * (target.arch == 90 and by_warp and not exact and 0.5 or 1)
    local reads = by_warp and c.warps * (s.warp_m + s.warp_n) * (exact and 2 or 1) or c.tile_m * (1 + c.tile_n / 64)
    local copies = 16 * (c.tile_m / s.grad_piece + c.tile_n / s.input_piece)
    local bytes_per_cycle = 48 / (1 + math.min(p.M / phases * (p.Ci + p.Co) * size / 4.2e9, 1))
    local busy = c.tile_k * block.overlapped(
        2 * c.tile_m * c.tile_n / rate,
        (reads + copies) * size / 128,
        (c.tile_m + c.tile_n) * size / bytes_per_cycle * (p.has.schedule and 1 or 0.38)
    ) + 16
    local alone = 290 + c.tile_k * copies * size / (0.7 * s.loaders)

    local tiles = p.M * p.V * (p.has.schedule and 0.35 or 1) / phases / c.tile_k / (workers - 0.1 * p.V)
    local function wave(blocks)
        local tile = block.overlapped(blocks * busy, alone, 860 / (c.stages - 1))
        return tiles * tile + 5200 + 0.68 * blocks * c.tile_m * c.tile_n
    end
    local grid = phases * workers * s.tiles_mn --[[@as integer]]
    local finish = 0.43 * phases * workers * p.Co * p.Ci / target.multiprocessors
    return block.makespan(target, grid, s.resident, wave) + finish
end

local strategy = {}

---@type Space
strategy.space = {
    version = 1,
    knobs = {
        { "engine", { "mma", "wgmma" }, doc = "mma.sync (FMAs for exact f32), or on sm_90 wgmma" },
        { "tile_m", { 16, 32, 64, 128, 256 }, doc = "output channels of a block" },
        { "tile_n", { 16, 32, 64, 128, 256 }, doc = "input channels of a block" },
        { "tile_k", { 16, 32, 64, 128 }, doc = "pairs in a stage" },
        { "warps", { 1, 2, 4, 8 }, when = function(c) return c.engine == "mma" end },
        {
            "producers", { 2, 4 }, when = function(c) return c.engine == "wgmma" end,
            doc = "warps that load, beside a warpgroup for each 64 output channels",
        },
        { "stages", { 2, 3, 4, 6 }, doc = "tiles in flight" },
        { "extra_waves", { 0, 1 }, doc = "of blocks, beyond the least that gives each tap a worker" },
        { "split_k", { 1, 2, 4 }, doc = "the least phases, each a range of rows" },
    },
    legal = legal,
    estimate = estimate,
}

---@param plan Plan
---@param p Problem
---@param c Config
function strategy.plan(plan, p, c)
    local s = assert(derive(p, c))
    local workers, phases = divide(p, c, s)
    if c.engine == "mma" then
        warp.include(plan, layer.unit(p), "across")
        plan:include(require "lib.gemm.pipeline")
    else
        warpgroup.include(plan, p.dtype, "across", c.tile_n)
        plan:include(require "lib.gemm.ring")
    end
    include_pair_lists(plan, p.has.schedule)
    plan:argument("workers", workers)
    plan:argument("phases", phases)
    plan:buffer("crews", "u32", 2 * p.V * phases)
    plan:buffer("partial", "f32", phases * workers * p.Co * p.Ci)

    local partial_width = math.min(4, p.Ci & -p.Ci)
    local sums = p.V * p.Co * p.Ci // partial_width
    local holes = {
        c = c, s = s, lists = p.has.schedule and "schedule" or "neighbor", partial_width = partial_width,
        width = p.tensors.grad_weight.align // p.tensors.grad_weight.size,
        slices = expr.min(expr.ceil_pow2(expr.ceil_div(FINISH_ENOUGH, sums)), 16),
    }
    holes.main_loop = MAIN_LOOP[c.engine](holes)
    plan:kernel {
        name = "conv_backward_weight",
        grid = phases * workers * s.tiles_mn,
        block = s.threads,
        shared = s.shared,
        resident = s.resident,
        body = KERNEL(holes),
    }
    plan:kernel {
        name = "conv_backward_weight_finish",
        grid = expr.ceil_div(sums * holes.slices, FINISH_THREADS),
        block = FINISH_THREADS,
        body = FINISH(holes),
    }
end

return strategy
