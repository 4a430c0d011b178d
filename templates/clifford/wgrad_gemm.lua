-- The gradient of matrices of weights, as a stream-K GEMM with MN-major operands: each gets input' @ grad_output,
-- summed over its links.
--
-- K is the rows of all links end to end, in the order of their matrices. *Workers* take equal shares of it, and a
-- worker is a block for each tile of a matrix, so that blocks that read the same rows meet in L2. Where a share
-- spans several matrices, the worker leaves a part of each. A second kernel adds the parts in a fixed order.
local cuda = require "lib.template"
local engines = require "clifford.engines"
local epilogue_of = require "lib.gemm.epilogue"
local expr = require "lib.expr"
local lists = require "lib.lists"
local mainloop = require "lib.gemm.mainloop"
local matrix = require "lib.gemm.matrix"
local mma_sync = require "lib.gemm.mma_sync"
local precision = require "lib.gemm.precision"
local recipe = require "clifford.recipe"
local scheduler = require "lib.gemm.scheduler"
local split_k = require "lib.gemm.split_k"
local tma = require "lib.gemm.tma"

---@class WgradGemm
---@field into string the tensor of the gradient
---@field links Link[]
---@field input View
---@field grad_output View

local SETUP = cuda [[
    // Find this block's tile, and its worker's share of K. 32 bits serve for hundreds of gigabytes of planes.
    static constexpr u16 first_link[] = {${first_links}};
    static constexpr u16 inputs[] = {${inputs}};
    static constexpr u8 outputs[] = {${outputs}};
    ${scheduler}
    const WorkTile own = scheduler[blockIdx.x];
    const u32 link_tiles = tiles_per_link, begin = min(own.plane * share, sizeof outputs * tiles_per_link);
    const u32 end = min(begin + share, sizeof outputs * tiles_per_link);
]]

local EACH_MATRIX = cuda [[
    #pragma unroll 1
    for (u32 matrix = 0; matrix < ${matrices}; matrix++) {
        const u32 first = max(begin, first_link[matrix] * link_tiles);
        const u32 last = min(end, first_link[matrix + 1] * link_tiles), k_tiles = last - first;
        if (first >= last) continue;
        const WorkTile work = {own.plane + matrix, 0, own.row, own.column};
        ${body}
    }
]]

local MULTISTAGE = cuda [[
    using Operand = ${operand};
    constexpr u32 tile_m = ${s.tile_m}, tile_n = ${s.tile_n}, tile_k = ${s.tile_k}, stages = ${s.stages};
    constexpr u32 height = ${height}, width = ${width}, warp_m = ${s.warp_m}, warp_n = ${s.warp_n};
    using TileA = Panels<tile_k, tile_m * sizeof(Operand)>;
    using TileB = Panels<tile_k, tile_n * sizeof(Operand)>;
    using InputLoader = TileLoader<tile_k, TileA::row_bytes, ${s.threads}, ${input_piece}>;
    using GradLoader = TileLoader<tile_k, TileB::row_bytes, ${s.threads}, ${grad_piece}>;
    char *const a_tile = shared_memory(), *const b_tile = a_tile + TileA::bytes;
    let_next_start();
    ${setup}
    const Corner warp = warp_corner<warp_m, warp_n, tile_n>();
    ${epilogue}
    await_previous();
    ${each_matrix}
]]

local MULTISTAGE_TILE = cuda [[
    // A later pass starts from the parts of the one before.
    auto row_of = [&](u32 row) { return work.row + warp.row + row; };
    ${mma}<warp_m, warp_n, TileA, TileB> acc(warp.row, warp.column);
    if (resumes) acc.seed(row_of, work.column + warp.column, [&](i64 row, u32 column, auto& values) {
        load_vector<${parts.width}>(${seed_row}, column, width, values);
    });

    // Main loop.
    multistage<stages, TileA::bytes + TileB::bytes>(acc, a_tile, b_tile, k_tiles, [&](u32 stage, u32 tile) {
        const u32 at = first + min(tile, k_tiles - 1), link = at / link_tiles, first_row = at % link_tiles * tile_k;
        const int left = tile < k_tiles ? rows - first_row : 0;
        const Operand* const a = input + inputs[link] * input_stride0 + first_row * input_stride1 + work.row;
        const Operand* const b = grad + outputs[link] * grad_stride0 + first_row * grad_stride1 + work.column;
        InputLoader::fill<TileA::count>(a_tile + stage, [&](int row) {
            return Piece{(const char*)(a + row * input_stride1) + InputLoader::column_byte(), row < left};
        }, (height % tile_m ? height - work.row : tile_m) * sizeof(Operand));
        GradLoader::fill<TileB::count>(b_tile + stage, [&](int row) {
            return Piece{(const char*)(b + row * grad_stride1) + GradLoader::column_byte(), row < left};
        }, (width % tile_n ? width - work.column : tile_n) * sizeof(Operand));
    });

    // Epilogue.
    epilogue(acc, work, row_of, work.column + warp.column);
]]

local LOCATE_K = "const u32 link = (first + k_tile) / link_tiles, k = (first + k_tile) % link_tiles * tile_k;"

local RANGE = cuda [[
    static constexpr u16 first_link[] = {${first_links}};
    const i64 from = first_link[matrix] * tiles_per_link, to = first_link[matrix + 1] * tiles_per_link;
    const i64 first = from / share + matrix, count = from < to ? (to - 1) / share - from / share + 1 : 0;
]]

local LEAST_TILES = 8 -- that are worth a worker
local MOST_WAVES, FULL_ENOUGH = 4, 0.85

local wgrad_gemm = {}

---@type Knob[]
wgrad_gemm.knobs = {
    {
        "grad_tile", { "32x32", "64x64", "64x128", "128x64", "128x128", "128x256", "256x128" },
        doc = "input x output features of a block that sums a gradient of weights",
    },
}

local function derive_wgmma(r, spec, c, tile_m, tile_n)
    local against = engines.against_wgmma(r, { spec.input, spec.grad_output })
    if against then return nil, against end
    if tile_m < 64 or tile_n < 64 then return nil, "wgmma takes 64 features at a time" end

    -- A pair of blocks shares its larger operand, where the tiles come in such pairs.
    local pairs_down = expr.ceil_div(spec.input.columns, tile_m) % 2 == 0
    local across = expr.ceil_div(spec.grad_output.columns, tile_n) % 2 == 0 and (tile_m >= tile_n or not pairs_down)
    return engines.wgmma(r, {
        tile_m = tile_m, tile_n = tile_n, a_major = "mn", b_major = "mn",
        cluster_m = pairs_down and not across and c.cluster or 1, cluster_n = across and c.cluster or 1,
    })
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
    if s then s.tile_k, s.tiles_mn = s.row_bytes // spec.input.size, scheduler.count(s, height, width) end
    return s, why
end

---The tiles of a link in one pass, and the workers.
local function divide(r, spec, s, pass)
    local room, team = r.p.target.multiprocessors * s.resident, 1
    for waves = MOST_WAVES, 1, -1 do
        local workers = waves * room // s.tiles_mn
        if workers * s.tiles_mn >= FULL_ENOUGH * waves * room then team = workers end
    end

    -- However many rows there are, no worker's sum is too long.
    local tiles = expr.ceil_div(pass.capacity, s.tile_k)
    local teams = expr.ceil_div(#spec.links * r.rows, team * precision.LONGEST_SUM)
    return tiles, expr.min(teams * team, expr.ceil_div(#spec.links * tiles, LEAST_TILES))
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

local function multistage(scope, r, spec, holes)
    mma_sync.include(scope, r.unit, "mn", holes.mma)
    scope:include(require "lib.gemm.multistage")
    for name, view in pairs { input = spec.input, grad = spec.grad_output } do
        recipe.pass_view(scope, name, view)
        holes[name .. "_piece"] = view.align
    end
    holes.epilogue = epilogue_of(scope, { output = holes.parts }).code
    holes.seed_row = matrix.row(holes.parts, "work.plane", "min(row, i64(height) - 1)")
    holes.each_matrix = EACH_MATRIX { matrices = holes.matrices, body = MULTISTAGE_TILE(holes) }
    return MULTISTAGE(holes)
end

---A later pass adds to the parts of the one before, without waiting for them.
local function specialized(scope, spec, holes)
    local s = holes.s
    return mainloop.body(scope, s, {
        setup = holes.setup,
        awaits = true,
        each_tile = function(body) return EACH_MATRIX { matrices = holes.matrices, body = body } end,
        load = {
            LOCATE_K,
            tma.load(scope, s, "a", { matrix = spec.input, plane = "inputs[link]" }),
            tma.load(scope, s, "b", { matrix = spec.grad_output, plane = "outputs[link]" }),
        },
        start = epilogue_of(scope, { output = holes.parts, adds = "resumes" }).code,
        epilogue = "epilogue(acc[slab], work, row_of, work.column);",
    })
end

local function launch(plan, r, spec, s, pass)
    local scope, matrices = plan:scope(), plan.p.tensors[spec.into].shape[1] --[[@as integer]]
    local tiles, workers = divide(r, spec, s, pass)
    local holes, height, width = tables(spec.links, matrices), spec.input.columns, spec.grad_output.columns
    local parts = matrix.in_buffer(spec.into .. "_parts", "f32", { workers + matrices - 1, height, width })
    holes.s, holes.height, holes.width, holes.parts = s, height, width, parts
    holes.mma, holes.operand = spec.into .. "_mma", spec.input.dtype
    holes.scheduler = scheduler.declare(plan, s, height, width)
    holes.setup = SETUP(holes)
    if pass.opens then plan:buffer(parts.of, "f32", parts.planes * height * width) end
    scope:argument("rows", pass.rows)
    scope:argument("resumes", pass.opens and 0 or 1)
    scope:argument("tiles_per_link", tiles)
    scope:argument("share", expr.max(expr.ceil_div(#spec.links * tiles, expr.max(workers, 1)), 1))
    local kernel = engines.kernel("clifford_" .. spec.into, s, workers * s.tiles_mn * expr.min(pass.rows, 1))
    kernel.body = s.engine == "mma" and multistage(scope, r, spec, holes) or specialized(scope, spec, holes)
    scope:kernel(kernel)
    if not pass.closes then return end
    split_k.reduce(scope, {
        parts = parts.of, elements = height * width, into = spec.into, matrices = matrices, setup = RANGE(holes),
    })
end

---@param r Recipe
---@param spec WgradGemm
function wgrad_gemm.add(r, spec)
    local pass = r.pass
    r:add {
        knobs = { "engine", "cluster", "grad_tile" },
        derive = function(c) return derive(r, spec, c) end,
        cycles = function(s)
            local tiles, workers = divide(r, spec, s, pass)
            local depth = #spec.links * tiles * s.tile_k / math.max(workers --[[@as integer]], 1)
            local transposed = s.engine == "wgmma" and r.unit == "tf32" and s.tile_n / 4 or 0
            return engines.cycles(r, s, {
                tiles = workers * s.tiles_mn, products = s.tile_m * s.tile_n * depth,
                bytes = (s.tile_m / (s.cluster_n or 1) + s.tile_n / (s.cluster_m or 1) + transposed) * depth
                    * spec.input.size,
                stored = 16 * s.tile_m * s.tile_n,
            })
        end,
        launch = function(plan, s) launch(plan, r, spec, s, pass) end,
    }
end

return wgrad_gemm
