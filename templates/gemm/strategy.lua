-- What the two engines of gemm share: the knobs, the ranking, the operands and the output.
local batch = require "gemm.batch"
local block = require "lib.block"
local engine = require "lib.gemm.engine"
local expr = require "lib.expr"
local fitted = require "lib.fitted"
local kernel = require "lib.fuse.kernel"
local lists = require "lib.lists"
local matrix = require "lib.gemm.matrix"
local placement = require "lib.fuse.placement"
local precision = require "lib.gemm.precision"
local scheduler = require "lib.gemm.scheduler"
local traffic = require "lib.traffic"

---@class GemmOutput
---@field matrix Matrix of which only the shape counts, if the hook does the storing
---@field hook Hook?

---@class GemmProduct: GemmOutput
---@field a Matrix
---@field b Matrix
---@field notes Text comments on the tiles that the expressions need

---@class GemmEngine
---@field derive fun(p: Problem, c: Config, out: GemmOutput): table?, string? Tiles, tile_k and resident, or why not
---The cycles of a wave of so many blocks on a multiprocessor, and those that are spent once.
---@field cycles fun(p: Problem, c: Config, s: table, k_tiles: number, blocks: integer, tiles: integer): number, number
---@field add fun(plan: Plan, c: Config, s: table, product: GemmProduct)

---@type table<string, GemmEngine>
local ENGINES = { mma = require "gemm.mma", wgmma = require "gemm.wgmma" }

local HEIGHTS, POWERS = { 128, 256, 64, 32, 16, 192 }, { 256, 128, 64, 32, 16 }
local WIDTHS = { 256, 128, 64, 32, 16, 240, 224, 208, 192, 176, 160, 144, 112, 96, 80, 48 }
local CLUSTERS, PAIRS = { 2, 1, "1x2", "2x2", 4, "1x4" }, { 2, 1, "1x2" }
local SPLITS = { 1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256 }

local outputs = setmetatable({}, { __mode = "k" })

---@return GemmOutput
local function output_of(p)
    if outputs[p] then return outputs[p] end
    local tensor, hook = p.fusion.epilogue:elementwise()
    local planes, rows = batch.sizes(p, p.tensors.a.shape)
    outputs[p] = tensor and { matrix = batch.matrix(p, tensor), hook = hook }
        or { matrix = { planes = planes, rows = rows, columns = p.N, width = 8 }, hook = p.fusion.epilogue }
    return outputs[p]
end

---A split is worth a try if the card has room for its blocks, or if the sum is otherwise too long.
local function tried_splits(c, p)
    local output = output_of(p).matrix
    local tiles = output.planes * scheduler.count(c, output.rows, p.N)
    local room = p.target.multiprocessors * (engine.is_mma(c) and 4 or 2)
    return lists.filter(SPLITS, function(splits)
        return splits == 1 or tiles * splits <= room or splits <= 4 * p.K // precision.LONGEST_SUM
    end)
end

---Paired columns are slow unless a tile has a multiple of 16 pairs.
local function tried_widths(c, p)
    if not (engine.is_wgmma(c) and p.target.has.wgmma) then return POWERS end
    local hook = output_of(p).hook
    return lists.filter(WIDTHS, function(width) return not (hook and hook.pairs) or width % 32 == 0 end)
end

---Clusters of four leave multiprocessors idle. That pays only for tiles that L2 cannot feed.
local function tried_clusters(c)
    local area = c.tile_m * c.tile_n
    return c.tile_m >= 64 and area >= 64 * 128 and area <= 128 * 192 and CLUSTERS or PAIRS
end

local function tried_stages(c, p)
    if engine.is_mma(c) then return { 4, 3, 2 } end
    local hook = output_of(p).hook
    if hook and hook:fetched(8) > 0 then return { 4, 3, 6, "most" } end -- fewer leave room to prefetch
    return c.tile_m + c.tile_n <= 192 and p.K <= 1024 and { "most", 4 } or { "most" } -- or for a second block
end

---@type Knob[]
local KNOBS = {
    { "engine", { "wgmma", "mma" }, doc = "TMA and wgmma on sm_90, or cp.async and mma.sync (FMAs for exact f32)" },
    {
        "tile_m", HEIGHTS, doc = "output rows of a tile",
        tried = function(_, p)
            return lists.filter(HEIGHTS, function(rows) return rows <= 64 or rows < 2 * output_of(p).matrix.rows end)
        end,
    },
    { "tile_n", WIDTHS, tried = tried_widths, doc = "output columns of a tile" },
    { "tile_k", { 64, 32, 16 }, when = engine.is_mma, doc = "elements of K in a stage" },
    { "warps", { 8, 4, 2 }, when = engine.is_mma },
    {
        "groups", { "together", "in_turn", "one" }, when = engine.is_wgmma,
        doc = "consumer warpgroups divide a tile's rows (cooperative), or two take tiles in turn (ping-pong); or one",
    },
    {
        "cluster", CLUSTERS, when = engine.is_wgmma, tried = tried_clusters,
        doc = "blocks down and across: those in a column share each tile of b by multicast, and in a row each of a",
    },
    { "stages", { "most", 4, 3, 6, 8, 12, 2 }, tried = tried_stages, doc = "of the pipeline; most is all that fit" },
    { "split_k", SPLITS, tried = tried_splits, doc = "tiles that share one sum" },
    {
        "rewrite", { "tile", "pass" }, when = function(_, p) return p.prologue ~= "" end,
        doc = "the prologue changes each tile of a as it lands, or all of a beforehand",
    },
}

local function derive(p, c)
    local fusion, rewrite = p.fusion, rawget(c, "rewrite")
    if c.tile_n > 16 and c.tile_n >= 2 * math.max(p.N, 32) then return nil, "tile_n is far wider than the output" end
    if p.K > c.split_k * precision.LONGEST_SUM then return nil, "so long a sum needs a greater split_k" end
    if rewrite == "tile" and not fusion.prologue then return nil, "the prologue needs more of a than one tile" end
    local s, why = ENGINES[c.engine].derive(p, c, output_of(p))
    if not s then return nil, why end
    if c.split_k > 1 and 2 * c.split_k > expr.ceil_div(p.K, s.tile_k) then
        return nil, "split_k exceeds half the tiles of K"
    end
    why = fusion.epilogue:objection(c.tile_m, c.tile_n)
    if rewrite == "tile" then why = why or fusion.prologue:objection(c.tile_m, s.tile_k) end
    return not why and s or nil, why
end

local strategy = {}

---@type Space
strategy.space = {
    version = 1,
    knobs = KNOBS,
    legal = derive,

    -- Cycles, by the card's nominal rates.
    estimate = function(p, c)
        local s, target, once = assert(derive(p, c)), p.target, 0
        local per_cycle = target.bytes_per_second / target.hertz
        local k_tiles = math.ceil(p.K / s.tile_k / c.split_k)
        local output = output_of(p).matrix
        local tiles = scheduler.count(s, output.rows, p.N) * output.planes * c.split_k --[[@as integer]]
        local function wave(blocks)
            local cycles
            cycles, once = ENGINES[c.engine].cycles(p, c, s, k_tiles, blocks, tiles)
            return cycles
        end
        local slots = target.multiprocessors * s.resident
        local work = block.makespan(target, math.ceil(tiles * slots / (s.room or slots)), s.resident, wave)
        local sums = 1.0 * output.planes * output.rows * p.N
        local parts = c.split_k > 1 and fitted(6000) + fitted(6.5) * c.split_k * sums / per_cycle or 0
        local pass = rawget(c, "rewrite") == "pass" and 5000 + 2 * traffic.of_tensor(p.tensors.a) / per_cycle or 0
        return block.overlapped(work, traffic.of_tensors(p) / per_cycle) + parts + pass + once
    end,
}

---@param plan Plan
---@param p Problem
---@param c Config
function strategy.plan(plan, p, c)
    local fusion, s, rewrite, out = p.fusion, assert(derive(p, c)), rawget(c, "rewrite"), output_of(p)
    if p.N == 0 then return fusion.epilogue:finish(plan, "gemm_epilogue") end -- which can read no sum
    local a, b = batch.matrix(p, "a"), batch.matrix(p, "b")
    local product = { a = a, b = b, matrix = out.matrix, hook = out.hook, notes = {} }
    if rewrite == "pass" then
        kernel.hold(plan, fusion.traced.prologue.outputs[1].memory)
        kernel.add_all(plan, "gemm_prologue", fusion.prologue_pass)
        product.a = matrix.in_buffer(placement.OPERAND, p.dtype, { a.planes, a.rows, p.K })
    elseif rewrite then
        fusion.prologue:begin(plan, "gemm_prologue")
        product.notes = fusion.prologue:describe("prologue", c.tile_m, s.tile_k)
    end
    product.notes = { product.notes, out.hook and fusion.epilogue:describe("epilogue", c.tile_m, c.tile_n) or {} }
    ENGINES[c.engine].add(plan, c, s, product)
end

return strategy
