-- The step that mixes features: each plane of one view, times its matrix of weights, is a plane of another.
local cuda = require "lib.template"
local engines = require "clifford.engines"
local expr = require "lib.expr"
local lists = require "lib.lists"
local mix_mma = require "clifford.mix_mma"
local precision = require "lib.gemm.precision"
local recipe = require "clifford.recipe"
local warpgroup = require "lib.gemm.warpgroup"

---@class Link output[plane `output`] gets input[plane `input`] @ weight[matrix]
---@field input integer
---@field output integer
---@field matrix integer

---@class Mix
---@field name string of the kernel
---@field links Link[] in the order of the planes of `to`, one for each
---@field weight string a tensor
---@field from View
---@field to View
---@field bias {of: string, planes: integer}? a tensor to add to the first so many planes
---@field accumulates boolean? it adds to what `to` holds

local JOBS = cuda [[
    // A job is a plane of the target. Tiles that read the same rows are adjacent, so that they meet in L2.
    static constexpr u8 source_planes[] = {${sources}}, matrices[] = {${matrices}};
    constexpr u32 tiles_n = ceil_div(columns, tile_n), tiles_k = ceil_div(depth, tile_k), cluster = ${cluster};
    const u32 tiles_m = ceil_div(rows, cluster * tile_m);
    struct Place {
        u32 job, row, column;
    };
    auto place_of = [&](u32 work) {
        const u32 tile = work / cluster, row_tile = tile / tiles_n % tiles_m * cluster + work % cluster;
        return Place{tile / tiles_n / tiles_m, row_tile * tile_m, tile % tiles_n * tile_n};
    };
    auto images_of = [&](Place place) {
        const u64 column_tile = u64(matrices[place.job]) * tiles_n + place.column / tile_n;
        return (const char*)${images} + column_tile * tiles_k * b_bytes;
    };
]]

local SEED = cuda [[
    seed_runs(sums, sums_column, [&](int row, u32 column, auto& values) {
        ${fetch}
    });
]]

local FETCH_TARGET = "if (row < rows_left) load_run<%d>(corner + row * target_stride1, column, columns, values);"
local FETCH_BIAS = "if (place.job < %d) load_run<1>(%s, column, columns, values);"

local LOCATE_MMA = cuda [[
    ${jobs}
    const Place place = place_of(blockIdx.x);
    const u32 tiles = tiles_k;
    const Operand* const first_source = source + source_planes[place.job] * source_stride0 + place.row * source_stride1;
    auto image_of = [&](u32 tile) { return images_of(place) + u64(tile) * b_bytes; };
    auto fill_a = [&](char* to, u32 tile, bool wanted) {
        const u32 k = tile * tile_k + Loader::column_byte() / sizeof(Operand);
        Loader::fill(to, [&](int row) {
            return Piece{first_source + row * source_stride1 + k, wanted && k < depth && row < rows - place.row};
        });
    };
]]

local WGMMA = cuda [[
    // Blocks stay resident. One thread has the copy engine feed them, from one tile of the output into the
    // next, and a warpgroup for each 64 rows multiplies. The blocks of a cluster share their weights.
    using Operand = ${operand};
    constexpr u32 tile_m = ${s.tile_m}, tile_n = ${s.tile_n}, tile_k = 128 / sizeof(Operand), stages = ${s.stages};
    constexpr u32 depth = ${depth}, columns = ${columns}, consumers = ${s.consumers};
    constexpr u32 a_bytes = tile_m * 128, b_bytes = tile_n * 128, stage_bytes = a_bytes + b_bytes;
    char* const a_tile = shared_memory();
    char* const b_tile = a_tile + a_bytes;
    let_next_start();
    Feed<stages, stage_bytes, consumers, ${s.cluster}> feed(a_tile + stages * stage_bytes);
    feed.open();
    await_previous();

    ${jobs}
    const u32 all_work = sizeof matrices * tiles_m * tiles_n * cluster;
    const u32 warp = uniform_warp();
    if (warp >= consumers / 32) {
        ${s.give}
        if (threadIdx.x != consumers) return;
        for (u32 work = blockIdx.x; work < all_work; work += gridDim.x) {
            const Place place = place_of(work);
            const char* const images = images_of(place);
            const u32 plane = source_planes[place.job];
            #pragma unroll 1
            for (u32 tile = 0; tile < tiles_k; tile++) feed.produce([&](u32 stage, Barrier& full) {
                Sharers<1>().box(0, full, a_tile + stage, source_map, plane, place.row, tile * tile_k);
                Sharers<cluster>().bytes(full, b_tile + stage, images + u64(tile) * b_bytes, b_bytes);
            });
        }
        return feed.finish();
    }

    ${s.take}
    for (u32 work = blockIdx.x; work < all_work; work += gridDim.x) {
        const Place place = place_of(work);
        const u32 sums_row = place.row + 16 * warp, sums_column = place.column;
        ${corner}
        ${sums}<128, ${run}> sums;
        ${seed}
        #pragma unroll 1
        for (u32 tile = 0; tile < tiles_k; tile++) {
            ${prefetch}
            const u32 stage = feed.acquire();
            sums.multiply(a_tile + stage + warp / 4 * 64 * 128, b_tile + stage);
            feed.release();
        }
        ${write}
    }
]]

-- To seed the sums would hold up every block at once, so with f32 the adding is left to L2.
local ADD = cuda [[
    sums.each_run([](u32 row) { return row; }, sums_column, [&](int row, u32 column, auto& values) {
        if (row < rows_left && column < columns)
            add_global(corner + row * target_stride1 + column, bit_cast<Vector<f32, 4>>(values));
    });
]]

local PREFETCH = cuda [[
    // Each thread asks for its part of what the sums are added to, in its own turn.
    if (tile == threadIdx.x * u64(tiles_k) / consumers && int(threadIdx.x % 32 / 2) < rows_left) {
        #pragma unroll
        for (u32 n = 0; n < tile_n; n += 64) {
            const u32 column = sums_column + n + threadIdx.x % 2 * 32;
            if (column < columns) prefetch(corner + threadIdx.x % 32 / 2 * target_stride1 + column);
        }
    }
]]

local mix = {}

---@type Knob[]
mix.knobs = {
    {
        "tile", { "32x32", "64x32", "64x64", "64x128", "128x32", "128x64", "128x128", "128x256", "256x128" },
        doc = "rows x features of a block that multiplies by weights",
    },
}

local function derive(r, spec, c)
    local tile_m, tile_n = engines.shape(c.tile, spec.to.columns, 32)
    if not tile_m then return nil, "the tile is far wider than the output" end
    if c.engine == "mma" then return mix_mma.derive(r, tile_m, tile_n, spec.from.columns) end
    local against = engines.against_wgmma(r, { spec.from })
    if against then return nil, against end
    if tile_m < warpgroup.ROWS then return nil, "wgmma takes 64 rows at a time" end
    if spec.from.columns > precision.LONGEST_SUM then return nil, "so long a sum is for mma" end
    local s, why = engines.wgmma(r, {
        groups = tile_m // warpgroup.ROWS, registers = engines.group_registers(tile_n), loader_registers = 32,
        stage_bytes = (tile_m + tile_n) * 128,
    })
    if s then s.tile_m, s.tile_n, s.warp_n, s.cluster = tile_m, tile_n, tile_n, c.cluster end
    return s, why
end

local function count_tiles(spec, s)
    local down = expr.round_up(expr.ceil_div(spec.to.rows, s.tile_m), s.cluster)
    return #spec.links * down * expr.ceil_div(spec.to.columns, s.tile_n)
end

local function launch(plan, r, spec, s, opens, turned)
    local from, to, scope = spec.from, spec.to, plan:scope()
    local holes = mix_mma.holes(spec.name, s, from, to)
    if opens then mix_mma.stage_weights(plan, r.unit, spec.weight, holes, turned) end
    holes.jobs = JOBS {
        images = holes.images, cluster = s.cluster,
        sources = lists.spelled(spec.links, function(link) return turned and link.output or link.input end),
        matrices = lists.spelled(spec.links, function(link) return link.matrix end),
    }
    local adds = spec.accumulates and s.engine == "wgmma" and to.dtype == "f32" and to.align == 16
    local fetch = spec.accumulates and not adds and FETCH_TARGET:format(to.width)
        or spec.bias and FETCH_BIAS:format(spec.bias.planes, spec.bias.of)
    holes.seed = fetch and SEED { fetch = fetch } or {}
    recipe.pass_view(scope, "target", to)
    scope:argument("rows", to.rows)

    local kernel = engines.kernel(spec.name, s, count_tiles(spec, s))
    if s.engine == "mma" then
        recipe.pass_view(scope, "source", from)
        holes.locate = LOCATE_MMA(holes)
        kernel.body = mix_mma.body(plan, r.unit, holes)
    else
        warpgroup.include(plan, r.unit, "along", s.tile_n, holes.sums)
        plan:include(require "lib.gemm.feed")
        recipe.pass_map(scope, "source", from, { planes = 1, rows = s.tile_m, row_bytes = s.row_bytes })
        holes.prefetch, holes.write = adds and PREFETCH or {}, adds and ADD or holes.write
        kernel.grid = expr.min(kernel.grid, plan.p.target.multiprocessors * s.resident // s.cluster * s.cluster)
        kernel.body = WGMMA(holes)
    end
    plan:include(require "lib.gemm.runs")
    scope:kernel(kernel)
end

local function add(r, spec, turned)
    local opens = r.pass.opens
    r:add {
        knobs = { "engine", "cluster", "tile" },
        derive = function(c) return derive(r, spec, c) end,
        cycles = function(s)
            return engines.cycles(r, s, {
                tiles = count_tiles(spec, s), products = s.tile_m * s.tile_n * spec.from.columns,
                bytes = (s.tile_m + s.tile_n / s.cluster) * spec.from.columns * spec.from.size,
                stored = s.tile_m * s.tile_n * spec.to.size,
            })
        end,
        launch = function(plan, s) launch(plan, r, spec, s, opens, turned) end,
    }
end

---From the links' inputs to their outputs.
---@param r Recipe
---@param spec Mix
function mix.forward(r, spec) add(r, spec, false) end

---From the gradients of the links' outputs to those of their inputs.
---@param r Recipe
---@param spec Mix
function mix.backward(r, spec) add(r, spec, true) end

return mix
