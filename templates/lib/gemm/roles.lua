-- Warp specialization. A block's first warpgroups are consumers, which multiply, and the warps after them are
-- producers, which load. If the block would not fit otherwise, the producers hand registers over by setmaxnreg.
local block = require "lib.block"
local cuda = require "lib.template"

local SPLIT = cuda [[
    const u32 warp = uniform_warp();
    if (warp >= consumer_warps) {
        // ---- Producer ----
        ${give}
        ${producer}
        return;
    }

    // ---- Consumer ----
    ${take}
    ${consumer}
]]

local MOST_STAGES, FEW_STAGES, LEAST_STAGES = 12, 4, 3
local REGISTER_FILE = 65536 // 128 -- registers per thread, summed over a block's warpgroups
local MOST_REGISTERS = 240 -- that a consumer's thread gets

---@class RoleNeeds
---@field warpgroups integer of consumers
---@field registers integer of each of their threads
---@field producer_warps integer
---@field producer_registers integer? what setmaxnreg_dec leaves them; nil if they cannot call it
---@field hand_over boolean? use setmaxnreg whenever only one block is resident, even if it would fit without
---@field most_resident integer? blocks on a multiprocessor
---@field stage_bytes integer with its barriers
---@field stages integer? as many as fit, unless given
---@field other_bytes integer of shared memory

---@class Roles: Footprint
---@field consumer_warps integer
---@field resident integer
---@field stages integer
---@field producer_registers integer? if they hand over; `registers` is then what the consumers get

local roles = {}

---@param target Target
---@param needs RoleNeeds
---@return Roles?
---@return string? why there is no room
function roles.fit(target, needs)
    local groups, kept = needs.warpgroups, needs.producer_registers
    local s = {
        consumer_warps = 4 * groups, threads = 128 * groups + 32 * needs.producer_warps, registers = needs.registers,
        shared = needs.other_bytes + (needs.stages or 0) * needs.stage_bytes, stages = needs.stages,
    }
    if s.shared > target.shared_per_block then return nil, "it needs too much shared memory" end
    s.resident = s.registers > 255 and 0 or math.min(block.resident(target, s), needs.most_resident or math.maxinteger)
    if kept and groups > 1 and s.resident <= (needs.hand_over and 1 or 0) then
        local at_launch = REGISTER_FILE // (groups + 1) & ~7
        s.registers = math.min(((groups + 1) * at_launch - kept) // groups & ~7, MOST_REGISTERS)
        s.threads, s.producer_registers = 128 * (groups + 1), kept
        s.resident = s.registers >= needs.registers and 1 or 0
    end
    if s.resident == 0 then return nil, "it needs too many registers" end
    if s.stages then return s end

    local function stages() return block.spare_bytes(target, s, s.resident) // needs.stage_bytes end
    if stages() < FEW_STAGES then s.resident = 1 end
    s.stages = math.min(stages(), MOST_STAGES)
    s.shared = s.shared + s.stages * needs.stage_bytes
    if s.stages < LEAST_STAGES then return nil, "it needs too much shared memory" end
    return s
end

---The rest of a kernel that has defined `consumer_warps`. Both roles have their number in `warp`.
---@param s Roles
---@param producer Text
---@param consumer Text
---@return Code
function roles.split(s, producer, consumer)
    local kept = s.producer_registers
    return SPLIT {
        producer = producer, give = kept and ("setmaxnreg_dec<%d>();"):format(kept) or {},
        consumer = consumer, take = kept and ("setmaxnreg_inc<%d>();"):format(s.registers) or {},
    }
end

return roles
