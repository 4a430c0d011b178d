-- What a block takes of a multiprocessor, and for how long.
local block = {}

---@class Footprint
---@field threads integer
---@field registers integer of a thread
---@field shared integer bytes
---@field resident integer?

local REGISTERS_PER_SCHEDULER, SCHEDULERS, MAX_RESIDENT, RESERVED_BYTES = 16384, 4, 16, 1024

---How many such blocks fit on a multiprocessor.
---@param target Target
---@param needs Footprint
---@return integer
function block.resident(target, needs)
    local warps_by_registers = SCHEDULERS * (REGISTERS_PER_SCHEDULER // (32 * ((needs.registers + 7) & ~7)))
    local warps = math.min(warps_by_registers, target.threads_per_multiprocessor // 32)
    local by_shared = target.shared_per_multiprocessor // (needs.shared + RESERVED_BYTES)
    return math.min(warps // (needs.threads // 32), by_shared, MAX_RESIDENT)
end

---The shared memory that each of so many resident blocks leaves unused.
---@param target Target
---@param needs Footprint
---@param resident integer
---@return integer
function block.spare_bytes(target, needs, resident)
    local share = target.shared_per_multiprocessor // math.max(resident, 1) - RESERVED_BYTES
    return math.min(share, target.shared_per_block) - needs.shared
end

---Gives a shape its number of `resident` blocks, if one fits.
---@generic Shape: Footprint
---@param target Target
---@param s Shape
---@return Shape?
---@return string? why not
function block.fit(target, s)
    local needs = s --[[@as Footprint]]
    if needs.shared > target.shared_per_block then return nil, "it needs too much shared memory" end
    needs.resident = block.resident(target, needs)
    if needs.registers > 255 or needs.resident == 0 then return nil, "it needs too many registers" end
    return s
end

---The longest of some overlapping times, and somewhat more where they are close.
---@param ... number
---@return number
function block.overlapped(...)
    local sum = 0
    for _, time in ipairs { ... } do
        sum = sum + time ^ 3
    end
    return sum ^ (1 / 3)
end

---Cycles on the busiest multiprocessor.
---@param target Target
---@param grid integer
---@param resident integer
---@param wave fun(blocks: integer): number the cycles for that many blocks side by side
---@return number
function block.makespan(target, grid, resident, wave)
    local blocks = (grid + target.multiprocessors - 1) // target.multiprocessors
    return blocks // resident * wave(resident) + (blocks % resident > 0 and wave(blocks % resident) or 0)
end

return block
