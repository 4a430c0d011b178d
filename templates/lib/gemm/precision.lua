-- The dtypes of a matrix product, what multiplies each, and how close it comes.
local precision = {}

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
function precision.tolerance(p) return ({ f16 = 6e-4, bf16 = 4e-3, tf32 = 1e-3, f32 = 2e-5 })[precision.unit(p)] end

return precision
