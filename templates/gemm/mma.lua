-- gemm on mma.sync, for every card, dtype and alignment. All warps both load and multiply.
local block = require "lib.block"
local cuda = require "lib.template"
local precision = require "lib.gemm.precision"
local warp = require "lib.gemm.warp"

local KERNEL = cuda [[
    ${notes}
    constexpr u32 tile_m = ${c.tile_m}, tile_n = ${c.tile_n}, tile_k = ${c.tile_k}, stages = ${c.stages};
    constexpr u32 threads = ${s.threads}, warp_m = ${s.warp_m}, warp_n = ${s.warp_n};
    constexpr u32 row_bytes = tile_k * sizeof(dtype), stage_bytes = (tile_m + tile_n) * row_bytes;
    using RowLoader = TileLoader<tile_m, row_bytes, threads, ${s.a_piece}>;
    char* const a_tile = shared_memory();
    char* const b_tile = a_tile + tile_m * row_bytes;

    const Job<tile_m, tile_n, tile_k> job(blockIdx.x, M, split_k);
    const Corner warp = warp_corner<warp_m, warp_n, tile_n>();
    const u32 rows_left = M - job.row, end_k = min((job.first + job.tiles) * tile_k, u32(K));
    const dtype* const a_corner = ${a.name} + i64(job.batch) * ${a.plane} + i64(job.row) * ${a.pitch};
    const dtype* const b_plane = b + i64(job.batch) * ${b.plane};
    ${b_side}

    auto fill = [&](u32 stage, u32 tile) {
        const u32 first_k = (job.first + tile) * tile_k, k = first_k + RowLoader::column_byte() / sizeof(dtype);
        RowLoader::fill(a_tile + stage, [&](int row) {
            return Piece{a_corner + i64(row) * ${a.pitch} + k, k < end_k && row < rows_left};
        });
        fill_b(b_tile + stage, first_k);
    };
    auto landed = [&](u32 stage, u32 tile) {
        if (!${rewrites} || tile >= job.tiles) return;
        char* const rows = a_tile + stage;
        const i64 first_row = i64(job.batch) * M + job.row;
        const u32 first_k = (job.first + tile) * tile_k;
        ${rewrite}
        sync_block();
    };
    let_next_start();
    pipeline<stages, stage_bytes>(product, a_tile + warp.row * row_bytes, b_start, job.tiles, fill, landed);

    auto place_row = [&](u32 row) -> i64 {
        return warp.row + row < rows_left ? i64(job.batch) * M + job.row + warp.row + row : i64(B) * M;
    };
    const u32 split = job.split, sums_column = job.column + warp.column;
    ${write}
]]

local B_SIDE = {
    nk = cuda [[
        using Sums = WarpTile<warp_m, warp_n, row_bytes, ${s.run}>;
        using ColumnLoader = TileLoader<tile_n, row_bytes, threads, ${s.b_piece}, Sums>;
        Sums product;
        const char* const b_start = b_tile + warp.column * row_bytes;
        auto fill_b = [&](char* tile, u32 first_k) {
            const u32 k = first_k + ColumnLoader::column_byte() / sizeof(dtype);
            ColumnLoader::fill(tile, [&](int column) {
                const bool real = k < end_k && (N % tile_n == 0 || job.column + column < N);
                return Piece{b_plane + i64(job.column + column) * ${b.pitch} + k, real};
            });
        };
    ]],
    kn = cuda [[
        using Columns = Panels<tile_k, tile_n * sizeof(dtype)>;
        using ColumnLoader = TileLoader<tile_k, Columns::row_bytes, threads, ${s.b_piece}>;
        WarpTile<warp_m, warp_n, row_bytes, Columns> product(warp.column);
        const char* const b_start = b_tile;
        const char* const b_corner = (const char*)(b_plane + job.column) + ColumnLoader::column_byte();
        auto fill_b = [&](char* tile, u32 first_k) {
            ColumnLoader::fill<Columns::count>(tile, [&](int k) {
                return Piece{b_corner + i64(first_k + k) * ${b.pitch} * i64(sizeof(dtype)), first_k + k < end_k};
            }, min(N - job.column, tile_n) * sizeof(dtype));
        };
    ]],
}

local LOADER_REGISTERS, REWRITER_REGISTERS = 48, 24 -- a thread's needs beyond its WarpTile

---@type GemmEngine
return {
    derive = function(p, c, a_align)
        local size, unit = p.tensors.a.size, precision.unit(p)
        local row_bytes, warp_m, warp_n = c.tile_k * size, warp.divide(c.tile_m, c.tile_n, c.warps)
        if row_bytes ~= 64 and row_bytes ~= 128 then return nil, "tile_k must span 64 or 128 bytes" end
        if not (warp_m and warp_n) then return nil, "the tile is too small for its warps" end
        if c.stages > 4 then return nil, "more than 4 stages are for wgmma" end
        local s = {
            threads = 32 * c.warps, warp_m = warp_m, warp_n = warp_n, tile_k = c.tile_k, cluster = 1,
            a_piece = a_align, b_piece = p.tensors.b.align, rewritten = c.tile_m, rewriters = 32 * c.warps,
            shared = c.stages * (c.tile_m + c.tile_n) * row_bytes,
            registers = warp.registers(unit, warp_m, warp_n) + LOADER_REGISTERS
                + (rawget(c, "rewrite") == "tile" and REWRITER_REGISTERS or 0),
            run = p.b_layout == "nk" and math.min(16 // size, warp_n // 4) or size == 2 and warp_n >= 32 and 8 or 2,
        }
        s.ahead = p.fusion.epilogue:ahead(s.run, s.registers - warp_m * warp_n // 32 - 32)
        local fits, why = block.fits(p.target, s)
        s.resident = fits and block.resident(p.target, s)
        return fits and s or nil, why
    end,

    wave = function(p, c, s, tiles, blocks)
        local row_bytes = c.tile_k * p.tensors.a.size
        local busy = warp.cycles(p, c, {
            unit = precision.unit(p), row_bytes = row_bytes, reads = s.warp_m + s.warp_n,
            pieces = c.tile_m / s.a_piece + c.tile_n / s.b_piece, rows_from_l2 = c.tile_m + c.tile_n,
        }, blocks)
        local rewrite = rawget(c, "rewrite") == "tile" and 150 + blocks * c.tile_m * c.tile_k / 12 or 0
        return tiles * (busy + rewrite) + 3000 + 0.2 * blocks * c.tile_m * c.tile_n
    end,

    body = function(plan, _, holes)
        local p = plan.p
        warp.include(plan, precision.unit(p), p.b_layout == "nk" and "along" or "mixed")
        plan:include(require "lib.gemm.pipeline")
        holes.b_side = B_SIDE[p.b_layout](holes)
        holes.write = {
            p.b_layout == "nk" and "const auto& sums = product;"
                or ("const auto sums = widen_runs<%s>(product);"):format(holes.s.run == 8),
            holes.write,
        }
        return KERNEL(holes)
    end,
}
