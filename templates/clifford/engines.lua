-- What the matrix products of this family share: the two engines' footprints, and a model of their time.
local block = require "lib.block"
local engine = require "lib.gemm.engine"
local warp = require "lib.gemm.warp"
local warpgroup = require "lib.gemm.warpgroup"

---@class Tiling: Footprint
---@field engine "mma"|"wgmma"
---@field tile_m integer
---@field tile_n integer
---@field row_bytes integer of K in a stage
---@field stages integer
---@field resident integer
---@field warp_m integer
---@field warp_n integer
---@field consumers integer? of wgmma: threads that multiply. One more warpgroup loads
---@field cluster integer blocks
---@field give Text? with which that one hands registers over
---@field take Text? with which the others accept them
---@field [string] any

local engines = {}

---@type Knob[]
engines.knobs = {
    engine.KNOB,
    { "cluster", { 1, 2 }, when = engine.is_wgmma, doc = "blocks that share an operand" },
}

local LOADER_REGISTERS, MAX_STAGES, BARRIER_BYTES = 40, 12, 512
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
    local warp_n, warp_m = warp.divide(tile_n, tile_m, warps) -- tall, which for FMAs takes fewer registers
    assert(warp_m and warp_n)
    local s = {
        engine = "mma", tile_m = tile_m, tile_n = tile_n, row_bytes = 64, stages = 4, threads = 32 * warps, cluster = 1,
        warp_m = warp_m, warp_n = warp_n, registers = warp.registers(r.unit, warp_m, warp_n) + LOADER_REGISTERS,
    }
    s.shared = s.stages * (tile_m + tile_n) * s.row_bytes
    local fits, why = block.fits(r.p.target, s)
    s.resident = block.resident(r.p.target, s)
    return fits and s or nil, why
end

---@param r Recipe
---@param views View[] that the copy engine must read
---@return string? why wgmma cannot serve
function engines.against_wgmma(r, views)
    local align = 16
    for _, view in ipairs(views) do
        align = math.min(align, view.align)
    end
    return warpgroup.objection(r.p.target, r.unit, align)
end

---The registers of a thread that holds a GroupTile, and seeds and stores it.
---@param tile_n integer
---@return integer
function engines.group_registers(tile_n) return math.max(tile_n // 2 + tile_n // 8 + 24, 80) end

---@class GroupNeeds
---@field groups integer warpgroups that multiply
---@field registers integer of each of their threads
---@field loader_registers integer of each of the loading warpgroup's
---@field stage_bytes integer
---@field other_bytes integer? of shared memory

---@param r Recipe
---@param needs GroupNeeds
---@return Tiling?
---@return string? why not
function engines.wgmma(r, needs)
    local target, groups = r.p.target, needs.groups
    local s = {
        engine = "wgmma", row_bytes = 128, consumers = groups * warpgroup.THREADS, give = {}, take = {},
        threads = (groups + 1) * warpgroup.THREADS, registers = needs.registers, shared = 0,
    }
    s.resident = math.min(block.resident(target, s), 2)
    if s.resident == 0 then
        local give, take, taken = warpgroup.hand_over(groups, needs.loader_registers)
        if taken < needs.registers then return nil, "it needs too many registers" end
        s.resident, s.give, s.take = 1, give, take
    end
    s.shared = (needs.other_bytes or 0) + BARRIER_BYTES
    local function stages() return block.spare_bytes(target, s, s.resident) // needs.stage_bytes end
    if stages() < 4 then s.resident = 1 end
    s.stages = math.min(stages(), MAX_STAGES)
    if s.stages < 3 then return nil, "it needs too much shared memory" end
    s.shared = s.shared + s.stages * needs.stage_bytes
    return s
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
    local slow = s.engine == "mma" and r.unit ~= "f32" and target.arch == 90
    local shared_reads = s.engine == "mma" and 1 + 12 / s.warp_m + 12 / s.warp_n or 1
    local arithmetic = 2 * work.products / target.flops_per_cycle[r.unit] * (slow and 1.5 or 1) * shared_reads
    local busy = block.overlapped(arithmetic, work.bytes / L2_BYTES_PER_CYCLE)
    local ends = 1500 * s.cluster ^ 0.5 + work.stored / L2_BYTES_PER_CYCLE
    return LAUNCH_CYCLES + block.makespan(target, work.tiles --[[@as integer]], s.resident, function(blocks)
        return math.max(blocks * (busy + ends / 2), busy * (s.threads * blocks < 384 and 1.2 or 1) + ends)
    end)
end

return engines
