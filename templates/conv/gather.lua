-- conv.forward and conv.backward_input as one implicit GEMM, output = A * weight', with K = V * depth.
-- A is never built: row m of it is the source rows map[m, :] end to end, and the tile loader gathers
-- them. With a schedule, a block takes rows that have like taps, and leaves out the taps that none has.
-- L2's rate then bounds it, so caching the gather in L1, wider prefetch and streaming stores gain nothing.
local block = require "lib.block"
local block_map = require "conv.block_map"
local check_map = require "conv.map_check"
local cuda = require "lib.template"
local direct = require "conv.direct"
local engine = require "lib.gemm.engine"
local epilogue_of = require "lib.gemm.epilogue"
local fitted = require "lib.fitted"
local groups = require "conv.groups"
local layer = require "conv.layer"
local matrix = require "lib.gemm.matrix"
local merge = require "conv.merge"
local precision = require "lib.gemm.precision"
local scheduler = require "lib.gemm.scheduler"

---@class Gather What plays each part in the product.
---@field name string of the kernel
---@field source string a tensor of [sources, groups * depth]
---@field map string a tensor of [rows, V]
---@field output string a tensor of [rows, columns]
---@field sources string a dimension, as are the next two
---@field rows string
---@field columns string
---@field depth integer the channels of the source that a column reads
---@field apply Text? as in an EpilogueSpec
---@field hook Hook? in its place
---@field transposed boolean? `weight` is [depth, V, columns], and not [columns, V, depth]
---@field mirrored boolean? its taps are in reverse order

---@class GatherEngine
---@field derive fun(p: Problem, c: Config, g: Gather): table?, string? a Footprint, Tiles and more, or why not
---@field wave fun(p: Problem, c: Config, g: Gather, s: table, taps: number, blocks: integer): number cycles
---@field body fun(plan: Plan, c: Config, holes: table): Code

---@type table<string, GatherEngine>
local ENGINES = { mma = require "conv.gather_mma", wgmma = require "conv.gather_wgmma" }

local FIND_TILE = cuda [[
    // Find this block's tile, and its rows of the map.
    ${scheduler}
    const WorkTile work = scheduler[blockIdx.x];
    using Map = BlockMap<tile_m>;
    const Map map{${map}, u32(${rows}), work.row};
]]

local HOOK_REGISTERS = 8 -- of those that the main loop no longer needs; to ask for more would cost a resident block

---@type Knob[]
local KNOBS = {
    engine.KNOB,
    { "tile_m", { 32, 64, 128, 256 }, doc = "output rows of a block" },
    { "tile_n", { 16, 32, 64, 128, 256 }, doc = "output channels of a block" },
    { "tile_k", { 16, 32, 64 }, doc = "elements of K in a stage" },
    { "warps", { 2, 4, 8 }, when = engine.is_mma },
    { "producers", { 2, 4 }, when = engine.is_wgmma, doc = "warps that load, beside a warpgroup for each 64 rows" },
    { "stages", { 2, 3, 4, 6 }, doc = "of the pipeline" },
    { "split_k", { 1, 2, 3, 4, 8, 16, 256 }, doc = "blocks that share one sum" },
}

---All that follows from a config, or nil and why it is no good.
local function derive(p, c, g)
    local row_bytes, terms = c.tile_k * p.tensors[g.source].size, p.V * g.depth
    if row_bytes ~= 64 and row_bytes ~= 128 then return nil, "tile_k must span 64 or 128 bytes" end
    if c.tile_n > 16 and c.tile_n >= 2 * p[g.columns] then return nil, "tile_n is far wider than the output" end
    if p.groups > 1 and p[g.columns] // p.groups % c.tile_n > 0 then return nil, "tile_n must divide a group" end
    if terms > c.split_k * precision.LONGEST_SUM then return nil, "so long a sum needs a greater split_k" end
    if c.split_k > 16 and terms <= 16 * precision.LONGEST_SUM then
        return nil, "so short a sum needs no such split_k"
    end
    local s, why = ENGINES[c.engine].derive(p, c, g)
    if not s then return nil, why end
    if g.hook then
        why = g.hook:objection(c.tile_m, c.tile_n)
        if why then return nil, why end
        s.ahead = g.hook:ahead(s.vector, HOOK_REGISTERS)
    end
    s.row_bytes, s.grid = row_bytes, scheduler.count(s, p[g.rows], p[g.columns]) * c.split_k
    return s
end

---Cycles, which decide the default config and the order of the search, and nothing else.
local function estimate(p, c, g)
    local s = assert(derive(p, c, g))
    -- The share of the taps that a tile has, as in real scans.
    local share = layer.is_scheduled(p) and 0.5 + fitted(0.04) * math.log(math.max(c.tile_m / 64, 1), 2) or 1
    local function wave(blocks) return ENGINES[c.engine].wave(p, c, g, s, share * p.V / c.split_k, blocks) end
    local parts = c.split_k * p[g.rows] * p[g.columns] / p.target.multiprocessors
    local function cycles(grid) return block.makespan(p.target, grid, s.resident, wave) end

    -- A bucket's sizes fill the last wave differently, so take one near each end.
    return (cycles(s.grid) + cycles(s.grid * 5 // 8)) / 2 + (c.split_k > 1 and fitted(2900) + fitted(0.49) * parts or 0)
end

---@param cast fun(p: Problem): Gather
---@return Space
---@return fun(plan: Plan, p: Problem, c: Config) plan
return function(cast)
    local space = { version = 2, knobs = KNOBS }

    function space.legal(p, c) return derive(p, c, cast(p)) end

    function space.estimate(p, c) return estimate(p, c, cast(p)) end

    local function tiled(plan, p, c)
        local g = cast(p)
        local s = assert(derive(p, c, g))
        local map = block_map.include(plan, g.map)
        local group = p.groups > 1 and ("work.column / %d * %d"):format(p[g.columns] // p.groups, g.depth) or nil
        local features = merge.plan(plan, g.source, group)
        local epilogue = epilogue_of(plan, {
            output = matrix.of(p, g.output), apply = g.apply, split_k = c.split_k,
            hook = g.hook, vector = s.vector, ahead = s.ahead, buffer = s.buffer,
        }, c.engine == "wgmma" and s or nil)
        local holes = {
            c = c, s = s, g = g, map = map, scheduled = layer.is_scheduled(p), features = features,
            check_map = check_map(plan, g.map, g.source, g.mirrored), prefetch = epilogue.prefetch,
            epilogue = { g.hook and g.hook:describe("epilogue", c.tile_m, c.tile_n) or {}, epilogue.code },
        }
        holes.find_tile = FIND_TILE {
            scheduler = scheduler.declare(plan, s, g.rows, p[g.columns], epilogue.splits),
            map = holes.map, rows = g.rows,
        }
        plan:kernel {
            name = g.name,
            grid = s.grid,
            block = s.threads,
            shared = s.shared,
            resident = s.resident,
            body = ENGINES[c.engine].body(plan, c, holes),
        }
        epilogue.finish(g.name)
    end

    return groups.either(space, tiled, function(plan, p) direct.gather(plan, cast(p)) end)
end
