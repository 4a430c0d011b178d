-- The knob that chooses what multiplies, and the conditions of the knobs that only one choice has.
local engine = {}

---@type Knob
engine.KNOB = { "engine", { "mma", "wgmma" }, doc = "mma.sync (FMAs for exact f32), or on sm_90 wgmma" }

---@param c Config
---@return boolean
function engine.is_mma(c) return c.engine == "mma" end

---@param c Config
---@return boolean
function engine.is_wgmma(c) return c.engine == "wgmma" end

return engine
