-- The step that mixes features: each plane of one view, times its matrix of weights, is a plane of another.
local arithmetic = require "clifford.arithmetic"
local block = require "lib.gemm.block"
local cuda = require "lib.template"
local engines = require "clifford.engines"
local expr = require "lib.expr"
local mix_mma = require "clifford.mix_mma"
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
    constexpr u32 tiles_n = ceil_div(columns, tile_n), tiles_k = ceil_div(depth, tile_k);
    const u32 tiles_m = ceil_div(rows, tile_m);
    struct Place {
        u32 job, row, column;
    };
    auto place_of = [&](u32 work) { return Place{work / tiles_n / tiles_m, work / tiles_n % tiles_m * tile_m, work % tiles_n * tile_n}; };
    auto images_of = [&](Place place) {
        return (const char*)${images} + (u64(matrices[place.job]) * tiles_n + place.column / tile_n) * tiles_k * b_bytes;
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
    const dtype* const first_source = source + source_planes[place.job] * source_stride0 + place.row * source_stride1;
    auto image_of = [&](u32 tile) { return images_of(place) + u64(tile) * b_bytes; };
    auto fill_a = [&](char* to, u32 tile, bool wanted) {
        const u32 k = tile * tile_k + Loader::column_byte() / sizeof(dtype);
        Loader::fill(to, [&](int row) {
            return Piece{first_source + row * source_stride1 + k, wanted && k < depth && row < rows - place.row};
        });
    };
]]

local WGMMA = cuda [[
    // Blocks stay resident. One thread has the copy engine fill a ring, from one tile of the output into the
    // next, and a warpgroup for each 64 rows multiplies.
    constexpr u32 tile_m = ${s.tile_m}, tile_n = ${s.tile_n}, tile_k = 128 / sizeof(dtype), stages = ${s.stages};
    constexpr u32 depth = ${depth}, columns = ${columns}, consumers = ${s.consumers};
    constexpr u32 a_bytes = tile_m * 128, b_bytes = tile_n * 128, stage_bytes = a_bytes + b_bytes;
    char* const a_tile = shared_memory();
    char* const b_tile = a_tile + a_bytes;
    let_next_start();
    Ring<stages, stage_bytes> ring(a_tile + stages * stage_bytes, 1, consumers);
    await_previous();

    ${jobs}
    const u32 all_work = sizeof matrices * tiles_m * tiles_n;
    const u32 warp = warp_shuffle(threadIdx.x / 32, 0);  // which tells the compiler that it is uniform
    if (warp >= consumers / 32) {
        ${s.give}
        if (threadIdx.x != consumers) return;
        for (u32 work = blockIdx.x; work < all_work; work += gridDim.x) {
            const Place place = place_of(work);
            const char* const images = images_of(place);
            const u32 plane = source_planes[place.job];
            #pragma unroll 1
            for (u32 tile = 0; tile < tiles_k; tile++) ring.produce([&](u32 stage, Barrier& full) {
                copy_box(full, a_tile + stage, source_map, plane, place.row, tile * tile_k, a_bytes);
                full.copy_bulk(b_tile + stage, images + u64(tile) * b_bytes, b_bytes);
            });
        }
        return ring.finish();
    }

    ${s.take}
    for (u32 work = blockIdx.x; work < all_work; work += gridDim.x) {
        const Place place = place_of(work);
        const u32 sums_row = place.row + 16 * warp, sums_column = place.column;
        ${corner}
        ${sums}<128, ${run}> sums;
        ${seed}
        #pragma unroll 1
        for (u32 tile = 0; tile < tiles_k; tile++)
            ring.consume([&](u32 stage) { sums.multiply(a_tile + stage + warp / 4 * 64 * 128, b_tile + stage); });
        ${write}
    }
]]

local mix = {}

---@type Knob
mix.knob = {
    "tile", { "32x32", "64x32", "64x64", "64x128", "128x32", "128x64", "128x128", "128x256", "256x128" },
    doc = "rows x features of a block that multiplies by weights",
}

local function derive(r, spec, c)
    local tile_m, tile_n = engines.shape(c.tile, spec.to.columns, 32)
    if not tile_m then return nil, "the tile is far wider than the output" end
    if c.engine == "mma" then return mix_mma.derive(r, tile_m, tile_n, spec.from.columns) end
    local against = engines.against_wgmma(r, { spec.from })
    if against then return nil, against end
    if tile_m < warpgroup.ROWS then return nil, "wgmma takes 64 rows at a time" end
    if spec.from.columns > block.LONGEST_SUM then return nil, "so long a sum is for mma" end
    local s, why = engines.wgmma(r, {
        groups = tile_m // warpgroup.ROWS, registers = engines.group_registers(tile_n), loader_registers = 32,
        stage_bytes = (tile_m + tile_n) * 128,
    })
    if s then s.tile_m, s.tile_n, s.warp_n = tile_m, tile_n, tile_n end
    return s, why
end

local function count_tiles(spec, s)
    return #spec.links * expr.ceil_div(spec.to.rows, s.tile_m) * expr.ceil_div(spec.to.columns, s.tile_n)
end

local function launch(plan, r, spec, s, opens, turned)
    local from, to, scope = spec.from, spec.to, plan:scope()
    local holes = mix_mma.holes(spec.name, s, from, to)
    if opens then mix_mma.stage_weights(plan, r.unit, spec.weight, holes, turned) end
    holes.jobs = JOBS {
        images = holes.images,
        sources = arithmetic.listed(spec.links, function(link) return turned and link.output or link.input end),
        matrices = arithmetic.listed(spec.links, function(link) return link.matrix end),
    }
    local fetch = spec.accumulates and FETCH_TARGET:format(to.align // to.size)
        or spec.bias and FETCH_BIAS:format(spec.bias.planes, spec.bias.of)
    if fetch then
        plan:include(require "lib.gemm.seed")
        holes.seed = SEED { fetch = fetch }
    end
    recipe.pass_view(scope, "target", to)
    scope:argument("rows", to.rows)

    local grid, body = count_tiles(spec, s), nil
    if s.engine == "mma" then
        recipe.pass_view(scope, "source", from)
        holes.locate = LOCATE_MMA(holes)
        body = mix_mma.body(plan, r.unit, holes, opens)
    else
        if opens then warpgroup.include(plan, r.unit, "along", s.tile_n, holes.sums) end
        plan:include(require "lib.gemm.ring")
        recipe.pass_map(scope, "source", from, { planes = 1, rows = s.tile_m, row_bytes = s.row_bytes })
        grid, body = expr.min(grid, plan.p.target.multiprocessors * s.resident), WGMMA(holes)
    end
    scope:kernel { name = spec.name, grid = grid, block = s.threads, shared = s.shared, resident = s.resident, body = body }
end

local function add(r, spec, turned)
    local opens = r.pass.opens
    r:add {
        knobs = { "engine", "tile" },
        derive = function(c) return derive(r, spec, c) end,
        cycles = function(s)
            return engines.cycles(r, s, {
                tiles = count_tiles(spec, s), products = s.tile_m * s.tile_n * spec.from.columns,
                bytes = (s.tile_m + s.tile_n) * spec.from.columns * spec.from.size,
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
