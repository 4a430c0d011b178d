-- The dtypes of a matrix product, what multiplies each, and how close it comes.
local tolerances = require "lib.tolerances"

local precision = {}

-- Tensor cores truncate as they add, so a sum shrinks by 1 or 2 parts in 10^9 for each term (measured on
-- an H100). Split-K keeps every sum within this many terms, which cost about as much as rounding to f16.
precision.LONGEST_SUM = 1 << 17

---@param default string the first of f16, bf16 and f32
---@param ... AttributeSpec the op's others
---@return AttributeSpec[]
function precision.attributes(default, ...)
    return {
        { "dtype", type = "dtype", values = { default, default == "f16" and "bf16" or "f16", "f32" } },
        {
            "tf32", type = "bool", default = false, when = function(p) return p.dtype == "f32" end,
            doc = "round f32 operands to tf32, for the tensor cores",
        },
        ...,
    }
end

---@param p Problem
---@return Unit
function precision.unit(p) return p.tf32 and "tf32" or p.dtype end

---@param p Problem
---@return number
function precision.tolerance(p) return tolerances.SUMMED[precision.unit(p)] end

return precision
