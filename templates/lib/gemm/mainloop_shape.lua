-- What the warp-specialized main loop takes for a tile: threads, registers, stages and shared memory.
local block = require "lib.block"
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local roles = require "lib.gemm.roles"
local tma = require "lib.gemm.tma"
local wgmma = require "lib.gemm.wgmma"

local BARRIER_BYTES, SPARE_REGISTERS, PRODUCER_REGISTERS, TRANSPOSER_REGISTERS = 8, 40, 40, 56

---@class MainloopSpec: Tiles
---@field unit Unit
---@field tile_k integer? 128 bytes of it, unless given
---@field a_major "k"|"mn"|nil
---@field b_major "k"|"mn"|nil
---@field warpgroups integer? that multiply: one for each 64 rows, unless given
---@field ping_pong boolean? two of them take tiles in turn
---@field copy_warps integer? the producers, if they load by cp.async and not by TMA
---@field stages integer? as many as fit, unless given
---@field most_resident integer?
---@field hand_over boolean? as in RoleNeeds
---@field spare_registers integer? that a consumer needs beside its accumulators
---@field vector integer? of the Accumulator
---@field store_size integer? bytes in an element of an output that TMA may store
---@field extra_bytes integer? of shared memory for the caller, at `extra`

---@alias TileShape {major: "k"|"mn", rows: integer, width: integer, panels: integer, bytes: integer}

---@class Mainloop: MainloopSpec, Roles All that follows from a spec.
---@field size integer bytes in an element of an operand
---@field tile_k integer
---@field a TileShape
---@field b TileShape
---@field slabs integer
---@field cluster integer
---@field store_buffers integer of a warp's TmaStore, or 0
---@field [string] any

local function tile_shape(major, mn, s)
    local rows, width = mn, s.tile_k * s.size
    if major == "mn" then rows, width = s.tile_k, expr.round_up(mn * s.size, 128) end
    return { major = major, rows = rows, width = width, panels = expr.ceil_div(width, 128), bytes = rows * width }
end

local function objection(target, s)
    local why = wgmma.objection(target, s.unit)
    if why then return why end
    if s.tile_n % 16 ~= 0 or s.tile_n > 256 then return "tile_n must be a multiple of 16, up to 256" end
    if s.cluster > 4 then return "a cluster has at most four blocks" end
    if s.ping_pong and s.warpgroups ~= 2 then return "ping-pong takes two warpgroups" end
    local small = s.tile_m < wgmma.ROWS and s.tile_m % 16 == 0 and s.a_major == "k" and not s.copy_warps
    local rows = small and wgmma.ROWS or s.tile_m
    if s.slabs * wgmma.ROWS * (s.ping_pong and 1 or s.warpgroups) ~= rows or s.tile_m > 256
        or s.slabs > (wgmma.from_registers(s) and 1 or 2) then
        return "a warpgroup takes 64 or 128 rows"
    end
    if s.warpgroups == 3 and s.tile_n > 192 then -- ptxas holds it to the block's count, whatever setmaxnreg gives
        return "one wgmma needs too many registers"
    end
    if wgmma.transposes(s) and s.tile_k ~= 32 then return "an MN-major B of tf32 takes a tile_k of 32" end
end

---What the producers keep after setmaxnreg, which only a whole warpgroup can call.
local function producer_registers(s)
    if s.copy_warps then return s.copy_warps == 4 and 64 or nil end
    return wgmma.transposes(s) and TRANSPOSER_REGISTERS or s.warpgroups > 2 and 32 or PRODUCER_REGISTERS
end

---A TMA store needs two buffers for each warp, and takes one for each box if there is room.
local function fit(target, s, buffers)
    local transposes, warps = wgmma.transposes(s), 4 * s.warpgroups

    -- wgmma reads 64 rows whatever the tile has. Their results are dropped, but the last stage must have them.
    local overhang = math.max((wgmma.ROWS - s.tile_m) * 128 - s.b.bytes, 0)
    s.extra_bytes = math.ceil(math.max(s.extra_bytes or 0, overhang) / BARRIER_BYTES) * BARRIER_BYTES
    return roles.fit(target, {
        warpgroups = s.warpgroups, registers = s.slabs * s.tile_n // 2 + (s.spare_registers or SPARE_REGISTERS),
        producer_warps = s.copy_warps or transposes and 4 or 1, hand_over = s.hand_over,
        producer_registers = producer_registers(s),
        most_resident = s.most_resident, stages = s.stages,
        stage_bytes = s.a.bytes + s.b.bytes + (transposes and 3 or 2) * BARRIER_BYTES,
        other_bytes = warps * buffers * tma.BOX_BYTES + s.extra_bytes + (s.ping_pong and 2 * BARRIER_BYTES or 0),
    })
end

---@param target Target
---@param spec MainloopSpec which becomes the result
---@return Mainloop?
---@return string? why not
return function(target, spec)
    local s = spec --[[@as Mainloop]]
    s.size = dtype.size[s.unit] or 4
    s.tile_k, s.vector = s.tile_k or (128 // s.size), s.vector or 2
    s.a_major, s.b_major = s.a_major or "k", s.b_major or "k"
    s.cluster_m, s.cluster_n = s.cluster_m or 1, s.cluster_n or 1
    s.cluster = s.cluster_m * s.cluster_n
    s.warpgroups = s.warpgroups or s.ping_pong and 2 or math.ceil(s.tile_m / wgmma.ROWS)
    s.slabs = math.ceil(s.tile_m / (wgmma.ROWS * (s.ping_pong and 1 or s.warpgroups)))
    local why = objection(target, s)
    if why then return nil, why end
    s.a, s.b = tile_shape(s.a_major, s.tile_m, s), tile_shape(s.b_major, s.tile_n, s)

    local boxes = s.slabs * (s.tile_n * (s.store_size or 0) // 128)
    s.store_buffers = math.min(boxes, 2)
    local fitted = boxes > 0 and fit(target, s, s.store_buffers)
    if not fitted then
        s.store_buffers = 0
        fitted, why = fit(target, s, 0)
    end
    if not fitted then return nil, why end
    for name, value in pairs(fitted) do
        s[name] = value
    end
    local each = s.consumer_warps * tma.BOX_BYTES
    if s.store_buffers > 0 then
        local more = math.min(boxes - s.store_buffers, block.spare_bytes(target, s, s.resident) // each)
        s.store_buffers, s.shared = s.store_buffers + more, s.shared + more * each
    end
    return s
end
