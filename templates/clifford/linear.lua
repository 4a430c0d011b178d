-- clifford.linear: output[k] = x[k] @ weight[grade of k], with maps=all a second such term, and a bias.
local derivatives = require "clifford.derivatives"
local engines = require "clifford.engines"
local graded = require "clifford.graded"
local linear_gemm = require "clifford.linear_gemm"
local numbers = require "clifford.numbers"
local recipe = require "clifford.recipe"
local reference = require "clifford.reference"
local sample = require "clifford.sample"
local signature = require "clifford.signature"
local strategy = require "clifford.strategy"
local tile_copy = require "clifford.tile_copy"
local tile_linear = require "clifford.tile_linear"

local op = { api = 1, doc = "A linear map of multivectors' features, with a matrix for each grade" }

op.attributes = signature.attributes { "bias_blades", "tf32", "maps" }
op.scalars, op.dims, op.check = signature.scalars, signature.dims, signature.check "clifford.linear"

op.tensors = signature.tensors(function(t)
    t:multivectors("x", "F")
    t:linear_parameters("", "Fo")
    t:multivectors("output", "Fo", { role = "out" })
end)

op.autocast = true
derivatives.of_forward(op, "clifford.linear")

function op.linear(p) return not p.has.bias and not numbers.are_dual(p) and { "x", "weight" } or nil end

local staged = recipe.new({ engines.knobs, linear_gemm.knobs }, function(r)
    graded.forward(r, "", r:tensors { "x", "output" })
end)

op.space, op.plan = strategy(function(program)
    local x = tile_linear.load(program, "x")
    local y = tile_linear.forward(program, "", x, program:tile("output", program.p.Fo))
    tile_copy(program, "Write the output.", y, assert(program:tensor "output"))
end, staged)

function op.reference(plan, p) reference(plan):linear("", "write_output(k, b, o, sum);", p.Fo) end

op.sample, op.tolerance = sample.inputs, sample.tolerance
op.cost = sample.cost(function(p, algebra) return #algebra.maps[p.maps] * p.F * p.Fo end)

return op
