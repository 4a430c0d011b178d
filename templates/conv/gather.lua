-- conv.forward and conv.backward_input as one matrix product, output = A * weight', with K = V * depth.
-- A is never built: row m of it is the source rows map[m, :] end to end, and the tile loader gathers
-- them. With a schedule, a block takes rows that have like taps, and leaves out the taps that none has.
local block = require "lib.gemm.block"
local block_map = require "conv.block_map"
local expr = require "lib.expr"
local gemm_output = require "lib.gemm.output"
local layer = require "conv.layer"

---@class Gather What plays each part in the product.
---@field name string of the kernel
---@field source string a tensor of [sources, depth]
---@field map string a tensor of [rows, V]
---@field output string a tensor of [rows, columns]
---@field sources string a dimension, as are the next three
---@field rows string
---@field depth string
---@field columns string
---@field epilogue Text for lib/gemm/output.lua
---@field turned boolean? `weight` is [depth, V, columns], and not [columns, V, depth]
---@field mirrored boolean? its taps are in reverse order

---@class GatherEngine
---@field derive fun(p: Problem, c: Config, g: Gather): table?, string? a Footprint and more, or why not
---@field cycles fun(p: Problem, c: Config, g: Gather, s: table, taps: number): number for tiles with so many taps
---@field body fun(plan: Plan, c: Config, holes: table): Code

---@type table<string, GatherEngine>
local ENGINES = {
    mma = require "conv.gather_mma",
    wgmma = require "conv.gather_wgmma",
    resident = require "conv.gather_resident",
}

local function only(engine) return function(c) return c.engine == engine end end
local function tiled(c) return c.engine ~= "resident" end

---@type Knob[]
local KNOBS = {
    { "engine", { "mma", "wgmma", "resident" }, doc = "mma.sync or FMAs; on sm_90, wgmma with weights streamed or resident" },
    { "tile_m", { 32, 64, 128, 256 }, when = tiled, doc = "output rows of a block" },
    { "tile_n", { 16, 32, 64, 128, 256 }, doc = "output channels of a block" },
    { "tile_k", { 16, 32, 64 }, doc = "elements of K in a tile" },
    { "warps", { 2, 4, 8 }, when = only "mma" },
    { "producers", { 2, 4 }, when = only "wgmma", doc = "warps that load, beside a warpgroup for each 64 rows" },
    { "warpgroups", { 2, 3, 4, 5, 6, 8 }, when = only "resident" },
    { "batch", { 1, 2, 3, 4, 6, 8 }, when = only "resident", doc = "taps in flight" },
    { "stages", { 2, 3, 4, 6 }, when = tiled, doc = "tiles in flight" },
    { "split_k", { 1, 2, 3, 4, 8, 16, 256 }, when = tiled, doc = "blocks that share one sum" },
}

local function derive(p, c, g)
    local source, terms = p.tensors[g.source], p.V * p[g.depth]
    local row_bytes, splits = c.tile_k * source.size, tiled(c) and c.split_k or 1
    if row_bytes ~= 64 and row_bytes ~= 128 then return nil, "tile_k must span 64 or 128 bytes" end
    if c.tile_n > 16 and c.tile_n >= 2 * p[g.columns] then return nil, "tile_n is far wider than the output" end
    if terms > splits * block.LONGEST_SUM then return nil, "so long a sum needs a greater split_k" end
    if splits > 16 and terms <= 16 * block.LONGEST_SUM then return nil, "so short a sum needs no such split_k" end
    if c.engine ~= "mma" then
        if p.target.arch ~= 90 then return nil, "wgmma needs sm_90" end
        if layer.unit(p) == "f32" then return nil, "wgmma has no exact f32" end
        if source.align < 16 then return nil, "wgmma needs rows that are aligned to 16 bytes" end
        if row_bytes > 64 and c.tile_k >= 2 * p[g.depth] then return nil, "tile_k is far longer than a tap" end
    end
    local s, why = ENGINES[c.engine].derive(p, c, g)
    if not s then return nil, why end
    s.row_bytes, s.splits, s.resident = row_bytes, splits, s.resident or block.resident(p.target, s)
    s.grid = s.grid or expr.ceil_div(p[g.rows], c.tile_m) * expr.ceil_div(p[g.columns], c.tile_n) * splits
    return s
end

---Cycles, which decide the default config and the order of the search, and nothing else.
local function estimate(p, c, g)
    local s = assert(derive(p, c, g))
    local rows = tiled(c) and math.max(c.tile_m, 64) or 64
    local share = p.has.schedule and 0.5 + 0.04 * math.log(rows / 64, 2) or 1 -- as in real scans
    local finish = s.splits > 1 and 6000 + 0.9 * s.splits * p[g.rows] * p[g.columns] / p.target.multiprocessors or 0
    return ENGINES[c.engine].cycles(p, c, g, s, share * p.V / s.splits) + finish
end

---@param cast fun(p: Problem): Gather
---@return Space
---@return fun(plan: Plan, p: Problem, c: Config) plan
return function(cast)
    local space = { version = 2, knobs = KNOBS }

    function space.legal(p, c)
        local s, why = derive(p, c, cast(p))
        if not s then return false, why end
        return block.fits(p.target, s)
    end

    function space.estimate(p, c) return estimate(p, c, cast(p)) end

    return space, function(plan, p, c)
        local g = cast(p)
        local s = assert(derive(p, c, g))
        block_map.include(plan, p.has.schedule)
        local write, finish = gemm_output(plan, {
            name = g.name .. "_finish", output = g.output, rows = g.rows, columns = g.columns,
            split_k = tiled(c) and c.split_k or nil, epilogue = g.epilogue,
        })
        local holes = { c = c, s = s, g = g, write = write, map = p.has.schedule and "schedule" or g.map }
        local body = ENGINES[c.engine].body(plan, c, holes)
        plan:kernel { name = g.name, grid = s.grid, block = s.threads, shared = s.shared, resident = s.resident, body = body }
        finish()
    end
end
