-- gemm for every card, dtype and alignment: a multistage kernel on cp.async and mma.sync, with a block for each tile.
local block = require "lib.block"
local cuda = require "lib.template"
local epilogue_of = require "lib.gemm.epilogue"
local matrix = require "lib.gemm.matrix"
local mma_sync = require "lib.gemm.mma_sync"
local precision = require "lib.gemm.precision"
local prologue = require "gemm.prologue"
local scheduler = require "lib.gemm.scheduler"

local KERNEL = cuda [[
    ${notes}
    constexpr u32 tile_m = ${c.tile_m}, tile_n = ${c.tile_n}, tile_k = ${c.tile_k}, stages = ${c.stages};
    constexpr u32 threads = ${s.threads}, warp_m = ${s.warp_m}, warp_n = ${s.warp_n};
    constexpr u32 row_bytes = tile_k * sizeof(dtype), stage_bytes = (tile_m + tile_n) * row_bytes;
    char* const a_tile = shared_memory();
    char* const b_tile = a_tile + tile_m * row_bytes;

    // Find this block's tile, and its share of K.
    ${scheduler}
    const WorkTile work = scheduler[blockIdx.x];
    const u32 first_tile = scheduler.first_k_tile(ceil_div(K, tile_k), work.split);
    const u32 end_tile = scheduler.first_k_tile(ceil_div(K, tile_k), work.split + 1);
    const u32 rows_left = ${rows} - work.row, end_k = min(end_tile * tile_k, u32(K));
    const Corner warp = warp_corner<warp_m, warp_n, tile_n>();

    // Loads.
    using RowLoader = TileLoader<tile_m, row_bytes, threads, ${s.a_piece}>;
    ${b_side}
    auto fill = [&](u32 stage, u32 tile) {
        const u32 first_k = (first_tile + tile) * tile_k, k = first_k + RowLoader::column_byte() / sizeof(dtype);
        const dtype* const corner = ${a_row};
        RowLoader::fill(a_tile + stage, [&](int row) {
            return Piece{corner + i64(row) * ${a_pitch} + k, k < end_k && row < rows_left};
        });
        fill_b(b_tile + stage, first_k);
    };
    ${landed}

    // Main loop.
    let_next_start();
    multistage<stages, stage_bytes>(acc, a_tile + warp.row * row_bytes, b_start, end_tile - first_tile, ${hooks});

    // Epilogue.
    ${epilogue}
    epilogue(acc, work, [&](u32 row) { return work.row + warp.row + row; }, work.column + warp.column);
]]

local LANDED = cuda [[
    auto landed = [&](u32 stage, u32 tile) {
        if (first_tile + tile >= end_tile) return;
        char* const a_stage = a_tile + stage;
        const u32 k = (first_tile + tile) * tile_k;
        ${prologue}
        sync_block();
    };
]]

local B_SIDE = {
    nk = cuda [[
        using Mma = WarpMma<warp_m, warp_n, row_bytes, ${s.vector}>;
        using ColumnLoader = TileLoader<tile_n, row_bytes, threads, ${s.b_piece}, Mma>;
        Mma acc;
        const char* const b_start = b_tile + warp.column * row_bytes;
        auto fill_b = [&](char* tile, u32 first_k) {
            const u32 k = first_k + ColumnLoader::column_byte() / sizeof(dtype);
            ColumnLoader::fill(tile, [&](int column) {
                const i64 row = work.column + column;
                return Piece{${b_row} + k, k < end_k && (N % tile_n == 0 || row < N)};
            });
        };
    ]],
    kn = cuda [[
        using Columns = Panels<tile_k, tile_n * sizeof(dtype)>;
        using ColumnLoader = TileLoader<tile_k, Columns::row_bytes, threads, ${s.b_piece}>;
        WarpMma<warp_m, warp_n, row_bytes, Columns> acc(warp.column);
        const char* const b_start = b_tile;
        auto fill_b = [&](char* tile, u32 first_k) {
            const u32 column = work.column + ColumnLoader::column_byte() / sizeof(dtype);
            ColumnLoader::fill<Columns::count>(tile, [&](int k) {
                const i64 row = first_k + k;
                return Piece{${b_row} + column, row < end_k};
            }, min(N - work.column, tile_n) * sizeof(dtype));
        };
    ]],
}

local LOADER_REGISTERS, REWRITER_REGISTERS = 48, 24 -- a thread's needs beyond its WarpMma

---@type GemmEngine
return {
    derive = function(p, c, out)
        local size, unit = p.tensors.a.size, precision.unit(p)
        local row_bytes, warp_m, warp_n = c.tile_k * size, mma_sync.divide(c.tile_m, c.tile_n, c.warps)
        if row_bytes ~= 64 and row_bytes ~= 128 then return nil, "tile_k must span 64 or 128 bytes" end
        local area = c.tile_m * c.tile_n
        if area & area - 1 ~= 0 then return nil, "a tile's sides must be powers of two" end
        if not (warp_m and warp_n) then return nil, "the tile is too small for its warps" end
        if c.stages == "most" or c.stages > 4 then return nil, "more than 4 stages are for wgmma" end
        local rewrite, a = rawget(c, "rewrite"), p.tensors.a
        local s = {
            threads = 32 * c.warps, warp_m = warp_m, warp_n = warp_n, band_rows = scheduler.BAND_ROWS,
            tile_m = c.tile_m, tile_n = c.tile_n, tile_k = c.tile_k,
            a_piece = rewrite == "pass" and a.best_align or a.align, b_piece = p.tensors.b.align,
            shared = c.stages * (c.tile_m + c.tile_n) * row_bytes,
            registers = mma_sync.registers(unit, warp_m, warp_n) + LOADER_REGISTERS
                + (rewrite == "tile" and REWRITER_REGISTERS or 0),
            widens = p.b_layout == "kn" and size == 2 and warp_n >= 32,
        }
        s.vector = p.b_layout == "nk" and math.min(16 // size, warp_n // 4) or s.widens and 8 or 2
        s.ahead = out.hook and out.hook:ahead(s.vector, s.registers - warp_m * warp_n // 32 - 32)
        return block.fit(p.target, s)
    end,

    cycles = function(p, c, s, k_tiles, blocks)
        local row_bytes = c.tile_k * p.tensors.a.size
        local busy = mma_sync.cycles(p, c, {
            unit = precision.unit(p), row_bytes = row_bytes, reads = s.warp_m + s.warp_n,
            pieces = c.tile_m / s.a_piece + c.tile_n / s.b_piece, rows_from_l2 = c.tile_m + c.tile_n,
        }, blocks)
        local rewrite = rawget(c, "rewrite") == "tile" and 150 + blocks * c.tile_m * c.tile_k / 12 or 0
        return k_tiles * (busy + rewrite) + 3000 + 0.2 * blocks * c.tile_m * c.tile_n, 0
    end,

    add = function(plan, c, s, product)
        local p, rewrites = plan.p, rawget(c, "rewrite") == "tile"
        mma_sync.include(plan, precision.unit(p), p.b_layout == "nk" and "k" or "mixed")
        plan:include(require "lib.gemm.multistage")
        local epilogue = epilogue_of(plan, {
            output = product.matrix, hook = product.hook, vector = s.vector, widens = s.widens, ahead = s.ahead,
            split_k = c.split_k,
        })
        local output = product.matrix
        local rows, paired = matrix.spell(output, "rows"), product.hook and product.hook.pairs
        local team = { threads = s.threads, rows = c.tile_m }
        local holes = {
            c = c, s = s, notes = product.notes, epilogue = epilogue.code,
            scheduler = scheduler.declare(plan, s, rows, p.N, epilogue.splits), rows = rows,
            a_row = matrix.row(product.a, "work.plane", "i64(work.row)"),
            a_pitch = matrix.spell(product.a, "row_stride"),
            b_row = matrix.row(product.b, "work.plane", paired and "(row / 2 + row % 2 * (N / 2))" or "row"),
            landed = rewrites and LANDED { prologue = prologue(plan, output, team) } or {},
            hooks = rewrites and "fill, landed" or "fill",
        }
        holes.b_side = B_SIDE[p.b_layout](holes)
        plan:kernel {
            name = "gemm", grid = scheduler.count(s, output.rows, p.N) * output.planes * c.split_k, block = s.threads,
            shared = s.shared, resident = s.resident, body = KERNEL(holes),
        }
        epilogue.finish "gemm"
    end,
}
