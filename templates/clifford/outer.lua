-- The step for the gradient of matrices of weights: each gets input' @ grad_output, summed over its links.
--
-- K is the rows of all links end to end, in the order of their matrices. *Workers* take equal shares of it, and a
-- worker is a block for each tile of a matrix, so that blocks that read the same rows meet in L2. Where a share
-- spans several matrices, the worker leaves a part of each. A second kernel adds the parts in a fixed order.
local cuda = require "lib.template"
local engines = require "clifford.engines"
local expr = require "lib.expr"
local lists = require "lib.lists"
local precision = require "lib.gemm.precision"
local recipe = require "clifford.recipe"
local sum_parts = require "lib.sum_parts"
local warp = require "lib.gemm.warp"
local warpgroup = require "lib.gemm.warpgroup"

---@class Outer
---@field into string the tensor of the gradient
---@field links Link[]
---@field input View
---@field grad_output View

local KERNEL = cuda [[
    using Operand = ${operand};
    constexpr u32 tile_m = ${s.tile_m}, tile_n = ${s.tile_n}, tile_k = ${s.tile_k}, stages = ${s.stages};
    constexpr u32 height = ${height}, width = ${width}, tiles_mn = ${s.tiles_mn};
    using Left = Panels<tile_k, tile_m * sizeof(Operand)>;
    using Right = Panels<tile_k, tile_n * sizeof(Operand)>;
    constexpr u32 stage_bytes = Left::bytes + Right::bytes;
    char* const a_tile = shared_memory();
    char* const b_tile = a_tile + Left::bytes;

    static constexpr u16 first_link[] = {${first_links}};
    static constexpr u16 inputs[] = {${inputs}};
    static constexpr u8 outputs[] = {${outputs}};
    const u32 worker = blockIdx.x / tiles_mn, link_tiles = tiles_per_link;
    const u32 block_row = blockIdx.x % tiles_mn / ${s.row_step} % ${s.tiles_m} * tile_m;
    const u32 block_column = blockIdx.x % tiles_mn / ${s.column_step} % ${s.tiles_n} * tile_n;
    // To count past 32 bits, the planes would have to fill hundreds of gigabytes.
    const u32 begin = min(worker * share, sizeof outputs * tiles_per_link);
    const u32 end = min(begin + share, sizeof outputs * tiles_per_link);

    // Calls multiply(sums, first, count) for this worker's tiles of each matrix, and leaves the parts.
    auto each_matrix = [&](auto fresh, u32 sums_row, u32 sums_column, auto multiply) {
        #pragma unroll 1
        for (u32 matrix = 0; matrix < ${matrices}; matrix++) {
            const u32 from = max(begin, first_link[matrix] * link_tiles);
            const u32 to = min(end, first_link[matrix + 1] * link_tiles);
            if (from >= to) continue;
            f32* const part = ${parts} + (u64(worker + matrix) * height + sums_row) * width;
            auto sums = fresh();
            ${seed}
            multiply(sums, from, to - from);
            sums.each_run([](u32 row) { return row; }, sums_column, [&](u32 row, u32 column, auto& values) {
                if (sums_row + row >= height) return;
                ${add}
                store_run<${part_width}, true>(part + row * width, column, width, values);
            });
        }
    };
    let_next_start();

    ${main_loop}
]]

-- A later pass adds to the parts of the one before: by starting from them, or from sm_90 without waiting for them.
local SEED = cuda [[
    if (resumes) seed_runs(sums, sums_column, [&](u32 row, u32 column, auto& values) {
        if (sums_row + row < height) load_run<${part_width}>(part + row * width, column, width, values);
    });
]]

local ADD = cuda [[
    if (resumes && column < width) return add_global(part + row * width + column, bit_cast<Vector<f32, 2>>(values));
]]

local MMA = cuda [[
    constexpr u32 warp_m = ${s.warp_m}, warp_n = ${s.warp_n};
    using InputLoader = TileLoader<tile_k, Left::row_bytes, ${s.threads}, ${input_piece}>;
    using GradLoader = TileLoader<tile_k, Right::row_bytes, ${s.threads}, ${grad_piece}>;
    const Corner warp = warp_corner<warp_m, warp_n, tile_n>();
    await_previous();

    auto fresh = [&] { return ${sums}<warp_m, warp_n, Left, Right>(warp.row, warp.column); };
    each_matrix(fresh, block_row + warp.row, block_column + warp.column, [&](auto& sums, u32 first, u32 count) {
        pipeline<stages, stage_bytes>(sums, a_tile, b_tile, count, [&](u32 stage, u32 tile) {
            const u32 at = first + min(tile, count - 1), link = at / link_tiles, first_row = at % link_tiles * tile_k;
            const int left = tile < count ? rows - first_row : 0;
            const Operand* const a = input + inputs[link] * input_stride0 + first_row * input_stride1 + block_row;
            const Operand* const b = grad + outputs[link] * grad_stride0 + first_row * grad_stride1 + block_column;
            InputLoader::fill<Left::count>(a_tile + stage, [&](int row) {
                return Piece{(const char*)(a + row * input_stride1) + InputLoader::column_byte(), row < left};
            }, (height % tile_m ? height - block_row : tile_m) * sizeof(Operand));
            GradLoader::fill<Right::count>(b_tile + stage, [&](int row) {
                return Piece{(const char*)(b + row * grad_stride1) + GradLoader::column_byte(), row < left};
            }, (width % tile_n ? width - block_column : tile_n) * sizeof(Operand));
        });
    });
]]

local WGMMA = cuda [[
    constexpr u32 consumers = ${s.consumers}, panel_columns = 128 / sizeof(Operand), turners = ${turners};
    using Sums = ${sums}<Left, Right>;
    using Stages = Feed<stages, stage_bytes, consumers, ${s.cluster}>;
    Barrier* const turned = (Barrier*)(a_tile + stages * stage_bytes + Stages::barrier_bytes);
    if (turners && threadIdx.x < stages) turned[threadIdx.x].init(32 * turners);
    Stages feed(a_tile + stages * stage_bytes);
    feed.open();
    await_previous();

    const u32 warp = uniform_warp();
    if (warp >= consumers / 32) {
        ${s.give}
        ${turn}
        if (threadIdx.x != consumers) return;
        const Sharers<${s.same_rows}> same_rows;
        const Sharers<${s.same_columns}> same_columns;
        #pragma unroll 1
        for (u32 tile = begin; tile < end; tile++) {
            const u32 link = tile / link_tiles, row = tile % link_tiles * tile_k, a = inputs[link], b = outputs[link];
            feed.produce([&](u32 stage, Barrier& full) {
                char *const left = a_tile + stage, *const right = b_tile + stage;
                for (u32 n = 0; n < Left::count; n++)
                    same_rows.box(n, full, left + n * Left::panel_bytes, input_map, a, row,
                                  block_row + n * panel_columns);
                for (u32 n = 0; n < Right::count; n++)
                    same_columns.box(n, full, right + n * Right::panel_bytes, grad_map, b, row,
                                     block_column + n * panel_columns);
            });
        }
        return feed.finish();
    }

    ${s.take}
    each_matrix([] { return Sums(); }, block_row + 16 * warp, block_column, [&](Sums& sums, u32, u32 count) {
        #pragma unroll 1
        for (u32 tile = 0; tile < count; tile++) {
            if (turners) turned[feed.stage].wait(feed.lap);
            const u32 stage = feed.acquire();
            sums.multiply(a_tile + stage + warp / 4 * 64 / panel_columns * Left::panel_bytes, b_tile + stage);
            feed.release();
        }
    });
]]

local TURN = cuda [[
    // The loader's other warps turn the panels of B, each as it lands.
    for (u32 tile = begin; tile < end && warp > consumers / 32; tile++, feed.advance()) {
        feed.full[feed.stage].wait(feed.lap);
        #pragma unroll 1
        for (u32 n = (warp + tile) % turners; n < Right::count; n += turners)
            Sums::turn(b_tile + feed.stage * stage_bytes + n * Right::panel_bytes);
        fence_async();
        turned[feed.stage].arrive();
    }
]]

local RANGE = cuda [[
    static constexpr u16 first_link[] = {${first_links}};
    const i64 from = first_link[matrix] * tiles_per_link, to = first_link[matrix + 1] * tiles_per_link;
    const i64 first = from / share + matrix, count = from < to ? (to - 1) / share - from / share + 1 : 0;
]]

local LEAST_TILES = 8 -- that are worth a worker
local MOST_WAVES, FULL_ENOUGH = 4, 0.85

local outer = {}

---@type Knob[]
outer.knobs = {
    {
        "grad_tile", { "32x32", "64x64", "64x128", "128x64", "128x128", "128x256", "256x128" },
        doc = "input x output features of a block that sums a gradient of weights",
    },
}

local function derive_wgmma(r, spec, c, tile_m, tile_n)
    local against = engines.against_wgmma(r, { spec.input, spec.grad_output })
    if against then return nil, against end
    if tile_m < 64 or tile_n < 64 then return nil, "wgmma takes 64 features at a time" end
    local s, why = engines.wgmma(r, {
        groups = tile_m // warpgroup.ROWS, registers = engines.group_registers(tile_n),
        loader_registers = 64, stage_bytes = (tile_m + tile_n) * 128,
    })
    if s then s.tile_m, s.tile_n, s.cluster = tile_m, tile_n, c.cluster end
    return s, why
end

local function derive(r, spec, c)
    local height, width, narrowest = spec.input.columns, spec.grad_output.columns, c.engine == "mma" and 32 or 64
    local tile_m, tile_n = engines.shape(c.grad_tile, width, narrowest)
    if not tile_m or tile_m > narrowest and tile_m >= 2 * height then
        return nil, "grad_tile is far larger than a matrix"
    end
    local s, why
    if c.engine == "mma" then
        s, why = engines.mma(r, tile_m, tile_n)
    else
        s, why = derive_wgmma(r, spec, c, tile_m, tile_n)
    end
    if not s then return nil, why end
    s.tile_k = s.row_bytes // spec.input.size
    s.tiles_m, s.tiles_n = expr.ceil_div(height, tile_m), expr.ceil_div(width, tile_n)

    -- A pair of blocks shares its larger operand, where the tiles come in such pairs.
    local by_rows = s.tiles_n % 2 == 0 and (tile_m >= tile_n or s.tiles_m % 2 == 1)
    if not by_rows and s.tiles_m % 2 == 1 then s.cluster = 1 end
    s.same_rows, s.same_columns = by_rows and s.cluster or 1, by_rows and 1 or s.cluster
    s.row_step, s.column_step = by_rows and s.tiles_n or 1, by_rows and 1 or s.tiles_m
    s.tiles_mn = s.tiles_m * s.tiles_n
    return s
end

---The tiles of a link in one pass, and the workers.
local function divide(r, spec, s, pass)
    local room, crew = r.p.target.multiprocessors * s.resident, 1
    for waves = MOST_WAVES, 1, -1 do
        local workers = waves * room // s.tiles_mn
        if workers * s.tiles_mn >= FULL_ENOUGH * waves * room then crew = workers end
    end

    -- However many rows there are, no worker's sum is too long.
    local tiles = expr.ceil_div(pass.capacity, s.tile_k)
    local crews = expr.ceil_div(#spec.links * r.p.B, crew * precision.LONGEST_SUM)
    return tiles, expr.min(crews * crew, expr.ceil_div(#spec.links * tiles, LEAST_TILES))
end

---The tables of the links, in the order of their matrices.
local function tables(links, matrices)
    local sorted, first_links = table.move(links, 1, #links, 1, {}), { 0 }
    table.sort(sorted, function(a, b) return a.matrix < b.matrix end)
    for n, link in ipairs(sorted) do
        first_links[link.matrix + 2] = n
    end
    return {
        matrices = matrices, first_links = table.concat(first_links, ", "),
        inputs = lists.spelled(sorted, function(link) return link.input end),
        outputs = lists.spelled(sorted, function(link) return link.output end),
    }
end

local function main_loop(scope, r, spec, holes)
    local s, views = holes.s, { input = spec.input, grad = spec.grad_output }
    if s.engine == "mma" then
        warp.include(scope, r.unit, "across", holes.sums)
        scope:include(require "lib.gemm.pipeline")
        for name, view in pairs(views) do
            recipe.pass_view(scope, name, view)
            holes[name .. "_piece"] = view.align
        end
        holes.seed, holes.add = SEED(holes), {}
        return MMA(holes)
    end
    warpgroup.include(scope, r.unit, "across", s.tile_n, holes.sums)
    scope:include(require "lib.gemm.feed")
    for name, view in pairs(views) do
        recipe.pass_map(scope, name, view, { planes = 1, rows = s.tile_k, row_bytes = 128 })
    end
    holes.turners, holes.turn = r.unit == "tf32" and 3 or 0, r.unit == "tf32" and TURN or {}
    holes.seed, holes.add = {}, ADD
    return WGMMA(holes)
end

local function launch(plan, r, spec, s, pass)
    local scope, matrices = plan:scope(), plan.p.tensors[spec.into].shape[1]
    local tiles, workers = divide(r, spec, s, pass)
    local holes, height, width = tables(spec.links, matrices), spec.input.columns, spec.grad_output.columns
    holes.s, holes.height, holes.width, holes.part_width = s, height, width, expr.pow2_factor(width, 2)
    holes.parts, holes.sums, holes.operand = spec.into .. "_parts", spec.into .. "_sums", spec.input.dtype
    if pass.opens then plan:buffer(holes.parts, "f32", (workers + matrices - 1) * height * width) end
    scope:argument("rows", pass.rows)
    scope:argument("resumes", pass.opens and 0 or 1)
    scope:argument("tiles_per_link", tiles)
    scope:argument("share", expr.max(expr.ceil_div(#spec.links * tiles, expr.max(workers, 1)), 1))
    holes.main_loop = main_loop(scope, r, spec, holes)
    plan:include(require "lib.gemm.runs")
    local kernel = engines.kernel("clifford_" .. spec.into, s, workers * s.tiles_mn * expr.min(pass.rows, 1))
    kernel.body = KERNEL(holes)
    scope:kernel(kernel)
    if not pass.closes then return end
    sum_parts(scope, {
        parts = holes.parts, elements = height * width, into = spec.into, matrices = matrices, range = RANGE(holes),
    })
end

---@param r Recipe
---@param spec Outer
function outer.add(r, spec)
    local pass = r.pass
    r:add {
        knobs = { "engine", "cluster", "grad_tile" },
        derive = function(c) return derive(r, spec, c) end,
        cycles = function(s)
            local tiles, workers = divide(r, spec, s, pass)
            local depth = #spec.links * tiles * s.tile_k / math.max(workers --[[@as integer]], 1)
            local turned = s.engine == "wgmma" and r.unit == "tf32" and s.tile_n / 4 or 0
            return engines.cycles(r, s, {
                tiles = workers * s.tiles_mn, products = s.tile_m * s.tile_n * depth,
                bytes = (s.tile_m / s.same_rows + s.tile_n / s.same_columns + turned) * depth * spec.input.size,
                stored = 16 * s.tile_m * s.tile_n,
            })
        end,
        launch = function(plan, s) launch(plan, r, spec, s, pass) end,
    }
end

return outer
