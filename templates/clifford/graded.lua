-- The linear map: a matrix for each grade, and a bias.
local mix = require "clifford.mix"
local outer = require "clifford.outer"
local rows = require "clifford.rows"

local SUM_BIAS = "for (u32 k = 0; k < %d; k++) totals[n][0] += grad[k];"

local graded = {}

local function links_of(algebra)
    local links = {}
    for k, blade in ipairs(algebra.blades) do
        links[k] = { input = k - 1, output = k - 1, matrix = blade.grade }
    end
    return links
end

local function biased_blades(r) return r.p.bias_blades == "all" and #r.algebra.blades or 1 end

---@param r Recipe
---@param prefix string of the names of the tensors weight and bias
---@param v {x: View, output: View}
function graded.forward(r, prefix, v)
    mix.forward(r, {
        name = "clifford_linear", links = links_of(r.algebra), weight = prefix .. "weight", from = v.x, to = v.output,
        bias = r.p.has[prefix .. "bias"] and { of = prefix .. "bias", planes = biased_blades(r) } or nil,
    })
end

---Also writes the gradients of weight and bias, if the call has them.
---@param r Recipe
---@param prefix string
---@param v {x: View, grad_output: View, grad_x: View?, accumulates: boolean?} whether grad_x holds a part already
function graded.backward(r, prefix, v)
    local links, grad_weight, grad_bias = links_of(r.algebra), "grad_" .. prefix .. "weight", "grad_" .. prefix .. "bias"
    if r.p.has[grad_bias] then
        local biased = setmetatable({ planes = biased_blades(r) }, { __index = v.grad_output })
        rows.add(r, {
            name = "clifford_" .. grad_bias,
            tiles = { { name = "grad", from = biased } },
            registers = { each = 2, fixed = 32 },
            instructions = 2 * biased.planes,
            apply = SUM_BIAS:format(biased.planes),
            totals = { count = 1, into = grad_bias },
        })
    end
    if v.grad_x then
        mix.backward(r, {
            name = "clifford_linear_backward", links = links, weight = prefix .. "weight", from = v.grad_output,
            to = v.grad_x, accumulates = v.accumulates,
        })
    end
    if r.p.has[grad_weight] then
        outer.add(r, { into = grad_weight, links = links, input = v.x, grad_output = v.grad_output })
    end
end

return graded
