-- How the Clifford ops are checked and timed: their samples, tolerances and least work.
local algebra_of = require "clifford.algebra"
local cuda = require "lib.template"
local layout = require "clifford.layout"
local lists = require "lib.lists"
local numbers = require "clifford.numbers"
local precision = require "lib.gemm.precision"
local signature = require "clifford.signature"
local tolerances = require "lib.tolerances"
local traffic = require "lib.traffic"

local ONE_PARITY = cuda [[
    constexpr bool odd[] = {${odd}};
    if (odd[k] != b / ${period} % 2) ${name}(${index}) = dtype(0.0f);
]]

local sample = {}

---The gradient of the norm jumps at the null cone, so no rounded result near it can be checked. If each row of each
---factor has only odd blades or only even ones, so has the product, and then no grade has squares of both signs.
local function avoid_null_cone(plan, p, algebra)
    local odd = lists.spelled(algebra.blades, function(blade) return blade.odd and 1 or 0 end)
    local rows, index = table.concat(layout.axes(p), " * "), layout.order(p, "k", layout.indices(p, "b"), "f")
    for name, period in pairs { x = 1, y = 2, hidden = 2, output = 1 } do
        if p.has[name] and p.tensors[name].role == "in" then
            plan:loop {
                name = "one_parity_of_" .. name,
                over = { "k < " .. #algebra.blades, "b < " .. rows, "f < " .. layout.features(p, name) },
                body = ONE_PARITY { name = name, odd = odd, period = period, index = index },
            }
        end
    end
    if p.has.linear_bias then plan:fill("linear_bias", 0) end
    if p.has.linear_weight and p.maps == "all" and p.r == 0 and p.q % 2 == 1 then -- the pseudoscalar is odd
        plan:loop {
            name = "one_parity_of_weights", over = { "m < " .. #algebra.grades, "f < F", "o < F" },
            body = ("linear_weight(%d + m, f, o) = dtype(0.0f);"):format(#algebra.grades),
        }
    end
end

---@param plan Plan
---@param p Problem
function sample.inputs(plan, p)
    local algebra = algebra_of(p)
    for name, tensor in pairs(p.tensors) do
        local size = name:find "weight" and #tensor.shape == 3 and 1.5 / math.sqrt(p.F) or 1.5
        if tensor.role == "in" then plan:noise(name, name == "scale" and 0.5 or -size, size) end
    end
    local normalizes = p.normalize and signature.has_product(p) or plan.op:find "norm"
    local differentiates = p.has.grad_output or numbers.are_dual(p)
    if algebra.indefinite and normalizes and differentiates then avoid_null_cone(plan, p, algebra) end
end

local ROUNDED_ON_THE_WAY = { f64 = 1e-12, f32 = 2e-5, tf32 = 1.5e-3, f16 = 1.5e-3, bf16 = 1e-2 }
local FEW = 64

local function tolerance(by_unit)
    return function(p, tensor)
        -- The norm of a few numbers may be small by chance, while their errors are not.
        local count = 1
        for _, extent in ipairs(tensor.shape) do
            count = count * (type(extent) == "number" and extent or FEW)
        end
        return by_unit[precision.unit(p)] * math.max(FEW / count, 1) ^ 0.5
    end
end

---For ops that round only their results, and tf32 operands.
sample.tolerance = tolerance(tolerances.SUMMED)

---For those that also round what passes between their steps.
sample.chained_tolerance = tolerance(ROUNDED_ON_THE_WAY)

---@param multiply_adds fun(p: Problem, algebra: Algebra): number on the way forward, for one row
---@return CostSpec
function sample.cost(multiply_adds)
    return {
        cold = true,
        work = function(p)
            local passes = (p.has.grad_output and 2 or 1) * (numbers.are_dual(p) and 2 or 1)
            local matrices = p.has.linear_weight or p.has.weight and #p.tensors.weight.shape == 3
            return {
                flops = 2.0 * passes * layout.rows(p) * multiply_adds(p, algebra_of(p)),
                bytes = traffic.of_tensors(p),
                unit = matrices and precision.unit(p) or numbers.real(p),
            }
        end,
    }
end

return sample
