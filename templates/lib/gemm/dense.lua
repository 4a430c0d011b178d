-- A plain matrix product whose operands may be MN-major, and then have a dynamic depth, as in a weight's gradient. It
-- runs on wgmma or on mma.sync.
--
-- The number of splits of K is worked out at launch, so that no sum is too long at any depth. With one split the
-- kernel stores the result. With more it stores parts, which a second kernel adds in a fixed order.
local block = require "lib.block"
local cuda = require "lib.template"
local epilogue_of = require "lib.gemm.epilogue"
local expr = require "lib.expr"
local gemm = require "lib.gemm"
local mainloop = require "lib.gemm.mainloop"
local matrix = require "lib.gemm.matrix"
local mma_sync = require "lib.gemm.mma_sync"
local precision = require "lib.gemm.precision"
local scheduler = require "lib.gemm.scheduler"
local split_k = require "lib.gemm.split_k"
local tma = require "lib.gemm.tma"
local wgmma = require "lib.gemm.wgmma"

---@class Dense
---@field name string
---@field unit Unit
---@field a Matrix [planes, M, K], or if it is MN-major [planes, K, M]
---@field b Matrix the same, with N
---@field a_major "k"|"mn"
---@field b_major "k"|"mn" which is "mn" if a_major is
---@field output Matrix packed

---@alias DenseConfig {engine: "wgmma"|"mma", tile_m: integer, tile_n: integer, cluster: integer?, split_k: integer}

local SHARE = cuda [[
    const u32 first_k_tile = min(work.split * u32(k_share), u32(all_k_tiles));
    const u32 k_tiles = min(u32(k_share), u32(all_k_tiles) - first_k_tile);
]]

local STORE = cuda [[
    if (splits == 1) store_result(${acc}, work, row_of, ${column});
    else store_part(${acc}, {u32(work.split * ${planes} + work.plane), 0, work.row, work.column}, row_of, ${column});
]]

local MULTISTAGE = cuda [[
    using Operand = ${operand};
    constexpr u32 tile_m = ${s.tile_m}, tile_n = ${s.tile_n}, tile_k = ${s.tile_k}, stages = ${s.stages};
    constexpr u32 threads = ${s.threads}, warp_m = ${s.warp_m}, warp_n = ${s.warp_n};
    constexpr u32 row_bytes = tile_k * sizeof(Operand);
    char *const a_tile = shared_memory(), *const b_tile = a_tile + tile_m * row_bytes;

    // Find this block's tile, and its share of K.
    ${scheduler}
    const WorkTile work = scheduler[blockIdx.x];
    ${share}
    const i64 end_k = lesser(i64(first_k_tile + k_tiles) * tile_k, ${depth});
    const Corner warp = warp_corner<warp_m, warp_n, tile_n>();

    // Loads.
    ${loaders}

    // Main loop.
    ${mma};
    let_next_start();
    multistage<stages, (tile_m + tile_n) * row_bytes>(acc, ${starts}, k_tiles, [&](u32 stage, u32 tile) {
        const i64 first_k = i64(first_k_tile + tile) * tile_k;
        fill_a(a_tile + stage, first_k);
        fill_b(b_tile + stage, first_k);
    });

    // Epilogue.
    ${epilogues}
    auto row_of = [&](u32 row) { return work.row + warp.row + row; };
    ${store}
]]

local LOADERS = {
    k = cuda [[
        auto fill_${side} = [&](char* tile, i64 first_k) {
            using Loader = TileLoader<${tile}, row_bytes, threads, ${piece}>;
            const i64 k = first_k + Loader::column_byte() / sizeof(Operand);
            Loader::fill(tile, [&](int own) {
                const i64 row = ${first} + own;
                return Piece{${row} + k, k < end_k && row < ${extent}};
            });
        };
    ]],
    mn = cuda [[
        using ${panels} = Panels<tile_k, ${tile} * sizeof(Operand)>;
        auto fill_${side} = [&](char* tile, i64 first_k) {
            using Loader = TileLoader<tile_k, ${panels}::row_bytes, threads, ${piece}>;
            const u32 column = ${first} + Loader::column_byte() / sizeof(Operand);
            Loader::fill<${panels}::count>(tile, [&](int k) {
                const i64 row = first_k + k;
                return Piece{${row} + column, row < end_k};
            }, min(${extent} - ${first}, ${tile}) * sizeof(Operand));
        };
    ]],
}

-- By the majors: the warp's accumulator, and where it reads the tiles.
local MMAS = {
    k = { "<warp_m, warp_n, row_bytes, 2> acc", "a_tile + warp.row * row_bytes, b_tile + warp.column * row_bytes" },
    mixed = { "<warp_m, warp_n, row_bytes, TileB> acc(warp.column)", "a_tile + warp.row * row_bytes, b_tile" },
    mn = { "<warp_m, warp_n, TileA, TileB> acc(warp.row, warp.column)", "a_tile, b_tile" },
}

local WRITE = cuda [[
    #pragma unroll
    for (u32 i = 0; i < width; i++) ${into}[element + i] = ${dtype}(sums[i]);
]]

local STAGE_ROW_BYTES, MMA_STAGES, LOADER_REGISTERS = 64, 4, 48
local LEAST_K_TILES = 8 -- that are worth a split

local dense = {}

local function depth_of(spec) return spec.a_major == "k" and spec.a.columns or spec.a.rows end

local function mma_shape(target, spec, c)
    local warps = c.tile_m * c.tile_n >= 128 * 128 and 8 or 4
    local warp_m, warp_n = mma_sync.divide(c.tile_m, c.tile_n, warps)
    if not (warp_m and warp_n) then return nil, "the tile is too small for its warps" end
    local s = {
        threads = 32 * warps, warp_m = warp_m, warp_n = warp_n, band_rows = scheduler.BAND_ROWS, stages = MMA_STAGES,
        tile_m = c.tile_m, tile_n = c.tile_n, tile_k = STAGE_ROW_BYTES // spec.a.size,
        shared = MMA_STAGES * (c.tile_m + c.tile_n) * STAGE_ROW_BYTES,
        registers = mma_sync.registers(spec.unit, warp_m, warp_n) + LOADER_REGISTERS,
    }
    return block.fit(target, s)
end

---@param target Target
---@param spec Dense
---@param c DenseConfig
---@return table? shape # Tiles, with tile_k, threads, shared and resident
---@return string? why not
function dense.shape(target, spec, c)
    if c.engine == "mma" then return mma_shape(target, spec, c) end
    local why = wgmma.objection(target, spec.unit, math.min(spec.a.align, spec.b.align))
    if why or math.min(c.tile_m, c.tile_n) < 64 then return nil, why or "wgmma takes 64 rows or columns at a time" end
    return mainloop.shape(target, {
        unit = spec.unit, tile_m = c.tile_m, tile_n = c.tile_n, a_major = spec.a_major, b_major = spec.b_major,
        warpgroups = math.min(c.tile_m // 64, 2), cluster_m = c.cluster, most_resident = 1,
        band_rows = scheduler.BAND_ROWS,
    })
end

---A config for a product that is not tuned. An exact output with few tiles has its sums split over the card.
---@param target Target
---@param spec Dense
---@return DenseConfig
function dense.likeliest(target, spec)
    local output = spec.output
    local function side(extent) return math.type(extent) and extent <= 64 and 64 or 128 end
    local c = { engine = "wgmma", tile_m = side(output.rows), tile_n = side(output.columns), cluster = 1, split_k = 1 }
    if not dense.shape(target, spec, c) then c.engine = "mma" end
    local tiles = math.tointeger(scheduler.count(c, output.rows, output.columns) * output.planes)
    c.split_k = tiles and math.max(target.multiprocessors // tiles, 1) or 1
    return c
end

---@param spec Dense
---@param s table its shape
---@param c DenseConfig
---@return Int splits of which there are none if K is 0
---@return Int k_tiles in all
function dense.splits(spec, s, c)
    local depth = depth_of(spec)
    local k_tiles = expr.ceil_div(depth, s.tile_k)
    local wanted = expr.min(c.split_k, expr.ceil_div(k_tiles, LEAST_K_TILES))
    return expr.max(wanted, expr.ceil_div(depth, precision.LONGEST_SUM)), k_tiles
end

local function multistage(scope, spec, s, holes)
    local major = spec.a_major == spec.b_major and spec.a_major or "mixed"
    mma_sync.include(scope, spec.unit, major, spec.name .. "_mma")
    scope:include(require "lib.gemm.multistage")
    local function loader(side, tile, first, extent)
        local m = spec[side]
        return LOADERS[spec[side .. "_major"]] {
            side = side, panels = "Tile" .. side:upper(), tile = tile, piece = m.align, first = first,
            row = matrix.row(m, "work.plane", "row"), extent = expr.cuda(extent),
        }
    end
    holes.loaders = {
        loader("a", "tile_m", "work.row", spec.output.rows), loader("b", "tile_n", "work.column", spec.output.columns),
    }
    holes.s, holes.operand, holes.depth, holes.share = s, spec.a.dtype, expr.cuda(depth_of(spec)), SHARE {}
    holes.mma, holes.starts = spec.name .. "_mma" .. MMAS[major][1], MMAS[major][2]
    holes.store = STORE { acc = "acc", column = "work.column + warp.column", planes = holes.planes }
    return MULTISTAGE(holes)
end

local function specialized(scope, spec, s, holes)
    return mainloop.body(scope, s, {
        setup = holes.scheduler,
        each_tile = scheduler.each_tile(SHARE {}),
        load = {
            "const u32 k = (first_k_tile + k_tile) * tile_k;",
            tma.load(scope, s, "a", { matrix = spec.a }),
            tma.load(scope, s, "b", { matrix = spec.b }),
        },
        start = holes.epilogues,
        epilogue = STORE { acc = "acc[slab]", column = "work.column", planes = holes.planes },
    })
end

---@param plan Plan
---@param spec Dense
---@param c DenseConfig
function dense.add(plan, spec, c)
    local scope, output, s = plan:scope(), spec.output, assert(dense.shape(plan.p.target, spec, c))
    local splits, k_tiles = dense.splits(spec, s, c)
    local tiles = scheduler.count(s, output.rows, output.columns) * output.planes * splits
    local elements = output.planes * output.rows * output.columns
    local shape = { splits * output.planes, output.rows, output.columns }
    local parts = matrix.in_buffer(spec.name .. "_parts", "f32", shape)
    plan:buffer(parts.of, "f32", expr.min(splits // 2, 1) * splits * elements)
    scope:argument("splits", splits)
    scope:argument("all_k_tiles", k_tiles)
    scope:argument("k_share", expr.ceil_div(k_tiles, expr.max(splits, 1)))
    scope:argument("work_tiles", tiles)
    local holes = {
        planes = matrix.spell(output, "planes"),
        scheduler = scheduler.declare(scope, s, matrix.spell(output, "rows"), output.columns, "splits"),
        epilogues = {
            epilogue_of(scope, { name = "store_result", output = output }).code,
            epilogue_of(scope, { name = "store_part", output = parts }).code,
        },
    }
    local persistent = c.engine == "wgmma"
    scope:kernel {
        name = spec.name, grid = persistent and gemm.grid(plan.p.target, s, tiles) or tiles, block = s.threads,
        cluster = s.cluster, shared = s.shared, resident = s.resident,
        body = (persistent and specialized or multistage)(scope, spec, s, holes),
    }
    if splits == 1 then return end
    split_k.reduce(scope, {
        name = spec.name .. "_finish", parts = parts.of, elements = elements, most_threads = 4,
        width = expr.pow2_factor(output.columns, 4), matrices = expr.min((splits - 1) * (splits - 1), 1),
        add = "add_parts(0, splits);", write = WRITE { into = output.of, dtype = output.dtype },
    })
end

return dense
