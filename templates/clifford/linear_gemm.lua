-- The step that mixes features, as a batched GEMM: each plane of one view, times its matrix of weights, is a plane of
-- another. On sm_90 it is the persistent kernel of lib/gemm.lua, with the weights packed beforehand.
local cuda = require "lib.template"
local engines = require "clifford.engines"
local gemm = require "lib.gemm"
local linear_mma = require "clifford.linear_mma"
local lists = require "lib.lists"
local matrix = require "lib.gemm.matrix"
local precision = require "lib.gemm.precision"
local recipe = require "clifford.recipe"
local scheduler = require "lib.gemm.scheduler"
local tma = require "lib.gemm.tma"

---@class Link output[plane `output`] gets input[plane `input`] @ weight[matrix]
---@field input integer
---@field output integer
---@field matrix integer

---@class LinearGemm
---@field name string of the kernel
---@field links Link[] in the order of the planes of `to`, one for each
---@field weight string a tensor
---@field from View
---@field to View
---@field bias {of: string, planes: integer}? a tensor to add to the first so many planes
---@field accumulates boolean? it adds to what `to` holds

local LINKS = cuda [[
    // What each plane of the target is made from.
    static constexpr u8 source_planes[] = {${sources}}, matrices[] = {${matrices}};
    auto weight_tile = [&](WorkTile work, u32 k_tile) {
        const u64 column_tile = u64(matrices[work.plane]) * ceil_div(${columns}, tile_n) + work.column / tile_n;
        return (const char*)${packed} + (column_tile * ceil_div(${depth}, tile_k) + k_tile) * (tile_n * ${s.row_bytes});
    };
]]

local SEED = cuda [[
    ${acc}.seed(row_of, ${column}, [&](i64 row, u32 column, auto& values) {
        ${read}
    });
]]

local LOCATE_MMA = cuda [[
    ${links}
    ${scheduler}
    const WorkTile work = scheduler[blockIdx.x];
    constexpr u32 k_tiles = ceil_div(depth, tile_k);
    const Operand* const first_source = source + source_planes[work.plane] * source_stride0 + work.row * source_stride1;
    auto fill_a = [&](char* to, u32 tile, bool wanted) {
        const u32 k = tile * tile_k + Loader::column_byte() / sizeof(Operand);
        Loader::fill(to, [&](int row) {
            return Piece{first_source + row * source_stride1 + k, wanted && k < depth && row < rows - work.row};
        });
    };
]]

local PREFETCH = cuda [[
    // Each thread asks for its part of what the sums are added to, at its own stage.
    const i64 row = work.row + warp_row + threadIdx.x % 32 / 2;
    if (k_tile == threadIdx.x * u64(k_tiles) / (32 * consumer_warps) && row < rows) {
        #pragma unroll
        for (u32 n = 0; n < tile_n; n += 64) {
            const u32 column = work.column + n + threadIdx.x % 2 * 32;
            if (column < ${columns}) prefetch(${address} + column);
        }
    }
]]

local linear_gemm = {}

---@type Knob[]
linear_gemm.knobs = {
    {
        "tile", { "32x32", "64x32", "64x64", "64x128", "128x32", "128x64", "128x128", "128x256", "256x128" },
        doc = "rows x features of a block that multiplies by weights",
    },
}

---To seed the accumulators would hold up every block at once, so with f32 the adding is left to L2.
local function adds_in_l2(spec, engine)
    return spec.accumulates and engine == "wgmma" and spec.to.dtype == "f32" and spec.to.align == 16
end

local function derive(r, spec, c)
    local tile_m, tile_n = engines.shape(c.tile, spec.to.columns, 32)
    if not tile_m then return nil, "the tile is far wider than the output" end
    if c.engine == "mma" then return linear_mma.derive(r, tile_m, tile_n, spec.from.columns) end
    local against = engines.against_wgmma(r, { spec.from })
    if against then return nil, against end
    if tile_m < 64 then return nil, "wgmma takes 64 rows at a time" end
    if spec.from.columns > precision.LONGEST_SUM then return nil, "so long a sum is for mma" end
    return engines.wgmma(r, {
        tile_m = tile_m, tile_n = tile_n, cluster_m = c.cluster, vector = math.min(16 // spec.to.size, tile_n // 4),
        store_size = spec.to.align == 16 and not adds_in_l2(spec, c.engine) and spec.to.size or nil,
    })
end

local function count_tiles(spec, s) return #spec.links * scheduler.count(s, spec.to.rows, spec.to.columns) end

---Starts an accumulator from the target, or from the bias.
local function seed(spec, target, acc, column)
    local read = spec.bias
        and ("if (work.plane < %d) load_vector<1>(%s, column, %d, values);"):format(spec.bias.planes, spec.bias.of,
            target.columns)
    if spec.accumulates then
        read = ("load_vector<%d>(%s, column, %d, values);"):format(target.width,
            matrix.row(target, "work.plane", "min(row, rows - 1)"), target.columns)
    end
    return read and SEED { acc = acc, column = column, read = read }
end

local function launch(plan, r, spec, s, opens, transposed)
    local scope, holes = plan:scope(), linear_mma.holes(spec.name, s, spec.from, spec.to)
    if opens then linear_mma.pack_weights(plan, r.unit, spec.weight, holes, transposed) end
    holes.sources = lists.spelled(spec.links, function(link) return transposed and link.output or link.input end)
    holes.matrices = lists.spelled(spec.links, function(link) return link.matrix end)
    holes.links = LINKS(holes)
    local target = recipe.pass_view(scope, "target", recipe.first_planes(spec.to, #spec.links))
    scope:argument("rows", target.rows)
    if s.engine == "mma" then
        recipe.pass_view(scope, "source", spec.from)
        holes.scheduler = scheduler.declare(plan, s, "rows", target.columns)
        holes.locate, holes.seed = LOCATE_MMA(holes), seed(spec, target, "acc", "work.column + warp.column")
        local kernel = engines.kernel(spec.name, s, count_tiles(spec, s))
        kernel.body = linear_mma.body(scope, r.unit, holes, target)
        return scope:kernel(kernel)
    end
    local adds = adds_in_l2(spec, s.engine)
    gemm.add(scope, s, {
        name = spec.name, setup = holes.links, awaits = true, output = target, adds = adds,
        a = spec.from, a_plane = "source_planes[work.plane]",
        load = tma.load_bytes(plan, s.cluster, "full, b_stage, weight_tile(work, k_tile), TileB::bytes"),
        before = not adds and seed(spec, target, "acc[slab]", "work.column") or nil,
        on_stage = adds and PREFETCH { columns = target.columns, address = matrix.row(target, "work.plane", "row") }
            or nil,
    })
end

local function add(r, spec, transposed)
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
        launch = function(plan, s) launch(plan, r, spec, s, opens, transposed) end,
    }
end

---From the links' inputs to their outputs.
---@param r Recipe
---@param spec LinearGemm
function linear_gemm.forward(r, spec) add(r, spec, false) end

---From the gradients of the links' outputs to those of their inputs.
---@param r Recipe
---@param spec LinearGemm
function linear_gemm.backward(r, spec) add(r, spec, true) end

return linear_gemm
