-- The configs of pair_gemm.lua: which are legal, what follows from each, and how they rank.
local block = require "lib.block"
local engine = require "lib.gemm.engine"
local expr = require "lib.expr"
local fitted = require "lib.fitted"
local layer = require "conv.layer"
local mainloop = require "lib.gemm.mainloop"
local mma_sync = require "lib.gemm.mma_sync"
local precision = require "lib.gemm.precision"
local scheduler = require "lib.gemm.scheduler"
local wgmma = require "lib.gemm.wgmma"

local LOADER_REGISTERS = 48 -- a thread's needs beyond its WarpMma
local PAIR_BYTES = 8
local LEAST_ROWS = 256 -- of a tap, that are worth a worker

local pair_space = {}

---The input channels of a group.
---@param p Problem
---@return integer
local function depth(p) return p.Ci // p.groups end

local ENGINES = {}

function ENGINES.mma(p, c, pair_bytes)
    local warp_m, warp_n = mma_sync.divide(c.tile_m, c.tile_n, c.warps)
    if not (warp_m and warp_n) then return nil, "the tile is too small for its warps" end
    if c.warps == 1 and c.tile_m * c.tile_n > 32 * 32 then return nil, "one warp is for the smallest tiles" end
    if c.stages > 4 then return nil, "more than 4 stages are for wgmma" end
    local s = {
        tile_m = c.tile_m, tile_n = c.tile_n, threads = 32 * c.warps, warp_m = warp_m, warp_n = warp_n,
        shared = c.stages * c.tile_k * (c.tile_m + c.tile_n) * p.tensors.input.size + pair_bytes,
        registers = mma_sync.registers(layer.unit(p), warp_m, warp_n) + LOADER_REGISTERS,
    }
    return block.fit(p.target, s)
end

function ENGINES.wgmma(p, c, pair_bytes)
    local align = math.min(p.tensors.grad_output.align, p.tensors.input.align)
    local objection = wgmma.objection(p.target, layer.unit(p), align)
    if objection then return nil, objection end
    if p.dtype == "f32" then return nil, "wgmma transposes only f16 and bf16" end
    if c.tile_m < 64 or c.tile_n < 64 then return nil, "wgmma takes 64 channels at a time" end
    return mainloop.shape(p.target, {
        unit = p.dtype, tile_m = c.tile_m, tile_n = c.tile_n, tile_k = c.tile_k, a_major = "mn", b_major = "mn",
        copy_warps = c.producers, stages = c.stages, spare_registers = 32, extra_bytes = pair_bytes,
    })
end

---All that follows from a config, or nil and why it is no good.
---@param p Problem
---@param c Config
---@return table?
---@return string?
function pair_space.derive(p, c)
    local size = p.tensors.input.size
    if c.tile_k * size < 64 or c.tile_k * size > 256 then return nil, "tile_k must span 64 to 256 bytes" end
    if c.tile_m > 16 and c.tile_m >= 2 * p.Co then return nil, "tile_m is far wider than Co" end
    if c.tile_n > 16 and c.tile_n >= 2 * depth(p) then return nil, "tile_n is far wider than Ci" end
    if p.groups > 1 and p.Co // p.groups % c.tile_m > 0 then return nil, "tile_m must divide a group" end
    local s, why = ENGINES[c.engine](p, c, 2 * c.stages * c.tile_k * PAIR_BYTES)
    if not s then return nil, why end
    s.loaders = 32 * (c.engine == "mma" and c.warps or c.producers)
    s.grad_piece, s.input_piece = p.tensors.grad_output.align, p.tensors.input.align
    local function pieces(channels, piece) return math.min(channels * size, 128) // piece end
    if math.max(pieces(c.tile_m, s.grad_piece), pieces(c.tile_n, s.input_piece)) > s.loaders then
        return nil, "a row has more pieces than there are threads"
    end
    s.tiles_mn = scheduler.count(s, p.Co, depth(p))
    return s
end

---@param p Problem
---@param c Config
---@param s table from `derive`
---@return Int workers of a phase
---@return Int phases
function pair_space.divide(p, c, s)
    -- Workers fill the card a whole number of times, unless there are too few rows to go round.
    local room = p.target.multiprocessors * s.resident
    local waves = expr.ceil_div(p.V * s.tiles_mn, room) + c.extra_waves
    local most = waves * room // s.tiles_mn
    local workers = expr.min(most, p.V * expr.max(expr.ceil_div(p.M, LEAST_ROWS * c.split_k), 1))

    -- Even if every row has every tap, no worker's sum is too long.
    return workers, expr.max(expr.ceil_div(p.M, precision.LONGEST_SUM * (most // p.V)), c.split_k)
end

local function legal(p, c)
    local s, why = pair_space.derive(p, c)
    if not s then return false, why end
    if c.extra_waves > 0 and p.target.multiprocessors * s.resident >= 4 * p.V * s.tiles_mn then
        return false, "one wave has workers enough"
    end
    return true
end

---Cycles, which decide the default config and the order of the search, and nothing else.
local function estimate(p, c)
    local s, target, unit = assert(pair_space.derive(p, c)), p.target, layer.unit(p)
    local size, by_warp, exact = p.tensors.input.size, c.engine == "mma", unit == "f32"
    local workers, phases = pair_space.divide(p, c, s)

    -- One tile of one block keeps the arithmetic, shared memory and L2 busy for so long. The more rows a
    -- phase has, the further its workers drift apart, and the more they miss in L2.
    local rate = target.flops_per_cycle[unit] * (by_warp and not exact and target.mma_sync_share or 1)
    local reads = by_warp and c.warps * (s.warp_m + s.warp_n) * (exact and 2 or 1) or c.tile_m * (1 + c.tile_n / 64)
    local copies = 16 * (c.tile_m / s.grad_piece + c.tile_n / s.input_piece)
    local bytes_per_cycle = fitted(48) / (1 + math.min(p.M / phases * (p.Ci + p.Co) * size / 4.2e9, 1))
    local busy = c.tile_k * block.overlapped(
        2 * c.tile_m * c.tile_n / rate,
        (reads + copies) * size / 128,
        (c.tile_m + c.tile_n) * size / bytes_per_cycle * (layer.is_scheduled(p) and 1 or 0.38)
    ) + fitted(16)
    local alone = fitted(290) + c.tile_k * copies * size / (fitted(0.7) * s.loaders)

    local tiles = p.M * p.V * (layer.is_scheduled(p) and 0.35 or 1) / phases / c.tile_k / (workers - 0.1 * p.V)
    local function wave(blocks)
        local tile = block.overlapped(blocks * busy, alone, fitted(860) / (c.stages - 1))
        return tiles * tile + fitted(5200) + fitted(0.68) * blocks * c.tile_m * c.tile_n
    end
    local grid = phases * workers * s.tiles_mn --[[@as integer]]
    local finish = fitted(0.43) * phases * workers * p.Co * depth(p) / target.multiprocessors
    return block.makespan(target, grid, s.resident, wave) + finish
end

---@type Space
pair_space.space = {
    version = 1,
    knobs = {
        engine.KNOB,
        { "tile_m", { 16, 32, 64, 128, 256 }, doc = "output channels of a block" },
        { "tile_n", { 16, 32, 64, 128, 256 }, doc = "input channels of a block" },
        { "tile_k", { 16, 32, 64, 128 }, doc = "pairs in a stage" },
        { "warps", { 1, 2, 4, 8 }, when = engine.is_mma },
        {
            "producers", { 2, 4 }, when = engine.is_wgmma,
            doc = "warps that load, beside a warpgroup for each 64 output channels",
        },
        { "stages", { 2, 3, 4, 6 }, doc = "of the pipeline" },
        { "extra_waves", { 0, 1 }, doc = "of blocks, beyond the least that gives each tap a worker" },
        { "split_k", { 1, 2, 4 }, doc = "the least phases, each a range of rows" },
    },
    legal = legal,
    estimate = estimate,
}

return pair_space
