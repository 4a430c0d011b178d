-- The relative errors, in the 2-norm, that a check allows a result.
local tolerances = {}

---A little above one rounding. They hold for an op that states none.
---@type table<string, number>
tolerances.ROUNDED = { f16 = 6e-4, bf16 = 4e-3, f32 = 1e-5, f64 = 1e-12 }

---For a result that is summed in f32 and then rounded once. tf32 rounds the operands instead.
---@type table<string, number>
tolerances.SUMMED = setmetatable({ f32 = 2e-5, tf32 = 1e-3 }, { __index = tolerances.ROUNDED })

return tolerances
