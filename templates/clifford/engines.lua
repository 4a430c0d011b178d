-- What the matrix products of this family share: the two engines' footprints, and a model of their time.
local block = require "lib.block"
local engine = require "lib.gemm.engine"
local mainloop = require "lib.gemm.mainloop"
local mma_sync = require "lib.gemm.mma_sync"
local wgmma = require "lib.gemm.wgmma"

---@class Tiling: Footprint, Tiles
---@field engine "mma"|"wgmma"
---@field tile_m integer
---@field tile_n integer
---@field row_bytes integer of K in a stage
---@field stages integer
---@field resident integer
---@field warp_m integer
---@field warp_n integer
---@field cluster integer blocks
---@field [string] any

local engines = {}

---@type Knob[]
engines.knobs = {
    engine.KNOB,
    { "cluster", { 1, 2 }, when = engine.is_wgmma, doc = "blocks that share an operand by multicast" },
}

local LOADER_REGISTERS = 40
local L2_BYTES_PER_CYCLE, LAUNCH_CYCLES = 34, 3000

---Reads a knob such as "128x256", and refuses a tile that is far wider than its matrix.
---@param tile string
---@param columns integer
---@param narrowest integer the tile that serves all narrower matrices
---@return integer? rows
---@return integer columns
function engines.shape(tile, columns, narrowest)
    local m, n = tile:match "(%d+)x(%d+)"
    m, n = math.tointeger(m), math.tointeger(n) --[[@as integer]]
    return (n <= narrowest or n < 2 * columns) and m or nil, n
end

---@param r Recipe
---@param tile_m integer
---@param tile_n integer
---@return Tiling?
---@return string? why not
function engines.mma(r, tile_m, tile_n)
    local area = tile_m * tile_n * (r.unit == "f32" and 2 or 1)
    local warps = area > 128 * 128 and 8 or 4
    local warp_n, warp_m = mma_sync.divide(tile_n, tile_m, warps) -- tall, which for FMAs takes fewer registers
    assert(warp_m and warp_n)
    local s = {
        engine = "mma", tile_m = tile_m, tile_n = tile_n, row_bytes = 64, stages = 4, threads = 32 * warps, cluster = 1,
        warp_m = warp_m, warp_n = warp_n, registers = mma_sync.registers(r.unit, warp_m, warp_n) + LOADER_REGISTERS,
    }
    s.shared = s.stages * (tile_m + tile_n) * s.row_bytes
    return block.fit(r.p.target, s)
end

---@param r Recipe
---@param views View[] that TMA must read
---@return string? why wgmma cannot serve
function engines.against_wgmma(r, views)
    local align = 16
    for _, view in ipairs(views) do
        align = math.min(align, view.align)
    end
    return wgmma.objection(r.p.target, r.unit, align)
end

---The shape of a main loop on wgmma, whose consumers also seed their accumulators.
---@param r Recipe
---@param spec table a MainloopSpec that lacks what all of this family's share
---@return Tiling?
---@return string? why not
function engines.wgmma(r, spec)
    spec.unit, spec.most_resident = r.unit, 2
    spec.spare_registers = math.max(spec.tile_n // 8 + 24, 80 - spec.tile_n // 2)
    local s, why = mainloop.shape(r.p.target, spec)
    if s then s.engine, s.row_bytes, s.warp_n = "wgmma", 128, s.tile_n end
    return s --[[@as Tiling?]], why
end

---@param name string
---@param s Tiling
---@param grid Int
---@return Kernel that lacks its body
function engines.kernel(name, s, grid)
    return {
        name = name, grid = grid, block = s.threads, cluster = s.cluster, shared = s.shared,
        resident = s.resident, body = {},
    }
end

---@class TileWork
---@field tiles Int of the output, which an estimate sees as a number
---@field products number multiply-adds of one
---@field bytes number that it loads
---@field stored number bytes

---Cycles, which decide the default config and the order of the search, and nothing else.
---@param r Recipe
---@param s Tiling
---@param work TileWork
---@return number
function engines.cycles(r, s, work)
    local target = r.p.target
    local slow = s.engine == "mma" and r.unit ~= "f32" and target.mma_sync_share < 1
    local shared_reads = s.engine == "mma" and 1 + 12 / s.warp_m + 12 / s.warp_n or 1
    local arithmetic = 2 * work.products / target.flops_per_cycle[r.unit] * (slow and 1.5 or 1) * shared_reads
    local busy = block.overlapped(arithmetic, work.bytes / L2_BYTES_PER_CYCLE)
    local ends = 1500 * s.cluster ^ 0.5 + work.stored / L2_BYTES_PER_CYCLE
    return LAUNCH_CYCLES + block.makespan(target, work.tiles --[[@as integer]], s.resident, function(blocks)
        return math.max(blocks * (busy + ends / 2), busy * (s.threads * blocks < 384 and 1.2 or 1) + ends)
    end)
end

return engines
