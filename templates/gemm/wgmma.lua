-- gemm on sm_90: the persistent, warp-specialized kernel of lib/gemm.lua.
local batch = require "gemm.batch"
local block = require "lib.block"
local fitted = require "lib.fitted"
local gemm = require "lib.gemm"
local matrix = require "lib.gemm.matrix"
local pack = require "gemm.pack"
local precision = require "lib.gemm.precision"
local prefetch = require "lib.fuse.prefetch"
local prologue = require "gemm.prologue"
local scheduler = require "lib.gemm.scheduler"
local traffic = require "lib.traffic"

local PLAIN_REGISTERS, HOOK_REGISTERS = 40, 64 -- that a consumer needs beside its accumulators
local BUSY_REGISTERS = 56 -- of those, how many cannot hold what the epilogue loads ahead
local CLUSTERS = { { 1, 1 }, { 2, 1 }, [4] = { 4, 1 }, ["1x2"] = { 1, 2 }, ["1x4"] = { 1, 4 }, ["2x2"] = { 2, 2 } }
local L2_TO_DRAM = 2.4 -- the ratio of their rates
local THROTTLING = 1.2 -- how much busy tensor cores slow the clock
local DEEP_STAGE_BYTES, LEAST_K_TILES = 32768, 8

---Small tiles go deeper into K, which gives DRAM longer bursts and the barriers less to do.
local function tile_k(p, c)
    local size = p.tensors.a.size
    local depth = 128 // size
    if c.stages ~= "most" or rawget(c, "rewrite") == "tile" or p.tf32 and p.b_layout == "kn" then return depth end
    while depth < 256 and 2 * depth * size * (c.tile_m + c.tile_n) <= DEEP_STAGE_BYTES
        and 2 * depth * LEAST_K_TILES * c.split_k <= p.K do
        depth = 2 * depth
    end
    return depth
end

local function derive(p, c, out)
    if p.K == 0 or c.stages == 2 then return nil, "wgmma needs a term and three stages" end
    if p.b_layout == "kn" and c.tile_n * p.tensors.b.size < 128 then return nil, "a panel of a [K,N] has 128 bytes" end
    if c.tile_m < 64 and c.groups ~= "one" then return nil, "so few rows are for one warpgroup" end

    -- Only global loads and stores gain from vectors of 8, which cost shuffles.
    local hook, output = c.split_k == 1 and out.hook or nil, out.matrix
    local fetches = hook and hook:fetched(8) > 0
    local by_tma = c.split_k == 1 and not (hook and hook.places) and output.align == 16
    local cluster = CLUSTERS[c.cluster]
    if cluster[1] > 1 and out.hook and out.hook.pairs then return nil, "paired columns cannot be multicast" end
    local warpgroups = c.groups == "one" and 1 or c.groups == "together" and c.tile_m == 192 and 3 or 2
    local function shape(store_size, stages, extra_bytes)
        return gemm.shape(p.target, {
            unit = precision.unit(p), tile_m = c.tile_m, tile_n = c.tile_n, tile_k = tile_k(p, c),
            b_major = p.b_layout == "kn" and "mn" or "k", band_rows = scheduler.BAND_ROWS,
            warpgroups = warpgroups, ping_pong = c.groups == "in_turn",
            cluster_m = cluster[1], cluster_n = cluster[2],
            stages = stages, most_resident = c.stages == "most" and 1 or 2, store_size = store_size,
            spare_registers = (hook or rawget(c, "rewrite") == "tile") and HOOK_REGISTERS or PLAIN_REGISTERS,
            extra_bytes = extra_bytes,
        })
    end

    -- The plain shape first. An epilogue that reads matrices leaves the TMA store's buffers out for now.
    local store_size, stages = by_tma and output.size or nil, c.stages ~= "most" and c.stages or nil
    local s, why = shape(not fetches and store_size or nil, stages)
    if not s then return nil, why end
    local wide = c.tile_n % 32 == 0 and (fetches or s.store_buffers == 0 and output.width >= 4)
    local vector = wide and 8 or 2
    if hook and fetches then
        -- Its prefetch buffers take the shared memory that is left. The store's come back unless they cost a block.
        local buffers = s.consumer_warps * s.slabs
        local room = block.spare_bytes(p.target, s, s.resident) // buffers
        local buffer, resident = prefetch.fit(hook, vector, c.tile_n // 2 // vector, room), s.resident
        s = assert(shape(store_size, s.stages, buffers * buffer.bytes))
        if s.resident < resident then s = assert(shape(nil, s.stages, buffers * buffer.bytes)) end
        s.buffer, s.ahead = buffer, hook:ahead(vector, s.registers - s.slabs * c.tile_n // 2 - BUSY_REGISTERS)
    end
    s.hook_vector, s.widens, s.room = vector, wide, gemm.room(p.target, s)
    return s
end

local function cycles(p, c, s, k_tiles, blocks, tiles)
    local target, size = p.target, p.tensors.a.size
    local per_cycle = target.bytes_per_second / target.hertz

    -- One stage of one block keeps the tensor cores, shared memory and L2 busy for so long.
    local rows, row_bytes = math.max(c.tile_m, 64), s.tile_k * size
    local arithmetic = THROTTLING * 2 * rows * c.tile_n * s.tile_k / target.flops_per_cycle[precision.unit(p)]
    local transposed = p.tf32 and p.b_layout == "kn" and 2 * c.tile_n or 0
    local shared = (rows // 64 * (64 + c.tile_n) + c.tile_m + c.tile_n + transposed) * row_bytes / 128
    local l2_share = math.min(L2_TO_DRAM * per_cycle / math.min(tiles, target.multiprocessors), fitted(48))
    local _, all_rows = batch.sizes(p, p.tensors.a.shape)
    local real_rows = math.min(c.tile_m, all_rows --[[@as integer]])
    local loads = (real_rows / s.cluster_n + c.tile_n / s.cluster_m) * row_bytes / l2_share
    local rewrite = rawget(c, "rewrite") == "tile" and 4 * c.tile_m or 0
    local busy = block.overlapped(arithmetic, fitted(0.7) * shared, loads) + rewrite
    local multiplying = k_tiles * block.overlapped(blocks * busy, fitted(1800) / (s.stages - 1))

    local per_sum = (s.store_buffers > 0 and 0.04 or 0.07) + 0.02 * #p.fusion.traced.epilogue.graph.nodes
        + 0.15 * (s.buffer and s.buffer.lacking or 0)
    local finishing = 500 + c.tile_m * c.tile_n * per_sum
    local alternates = s.ping_pong and tiles > target.multiprocessors * s.resident
    local hidden = (alternates or blocks > 1) and 0.7 * math.min(finishing, multiplying) or 0
    local packing = 0
    for _, tensor in ipairs { p.tensors.a, p.tensors.b } do
        packing = packing + (tensor.align < 16 and 4000 + 2.5 * traffic.of_tensor(tensor) / per_cycle or 0)
    end
    return multiplying + blocks * (finishing - hidden), packing + 500 * (s.cluster - 1) ^ 1.5
end

---Each warpgroup has a named barrier of its own.
local function sync_warpgroup(warpgroups)
    local choices = ""
    for group = 1, warpgroups - 1 do
        choices = choices .. ("warp < %d ? sync_threads<%d, 128>() : "):format(4 * group, group)
    end
    return choices .. ("sync_threads<%d, 128>();"):format(warpgroups)
end

local function add(plan, c, s, product)
    local a, b, rewrites = product.a, product.b, rawget(c, "rewrite") == "tile"
    local packs = a.align < 16 or b.align < 16
    if a.align < 16 then a = pack(plan, "packed_a", a) end
    if b.align < 16 then b = pack(plan, "packed_b", b) end
    if product.hook and product.hook.pairs then b = matrix.with(b, { interleaved = true }) end
    gemm.add(plan, s, {
        name = "gemm", a = a, b = b, streams = true, awaits = packs, setup = product.notes, split_k = c.split_k,
        output = product.matrix, hook = product.hook, vector = s.hook_vector, widens = s.widens, ahead = s.ahead,
        buffer = s.buffer, a_exact = rewrites,
        on_stage = rewrites and {
            prologue(plan, product.matrix, {
                threads = 128, rows = math.min(64 * s.slabs, c.tile_m), first_row = "group_row",
            }),
            "fence_async();",
            sync_warpgroup(s.warpgroups),
        } or nil,
    })
end

---@type GemmEngine
return { derive = derive, cycles = cycles, add = add }
