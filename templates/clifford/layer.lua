-- clifford.layer: the product of x and linear(x), with weights of either form.
local connected = require "clifford.connected"
local derivatives = require "clifford.derivatives"
local engines = require "clifford.engines"
local graded = require "clifford.graded"
local linear_gemm = require "clifford.linear_gemm"
local pointwise = require "clifford.pointwise"
local product_gemm = require "clifford.product_gemm"
local recipe = require "clifford.recipe"
local reference = require "clifford.reference"
local rows = require "clifford.rows"
local sample = require "clifford.sample"
local signature = require "clifford.signature"
local strategy = require "clifford.strategy"
local tile_copy = require "clifford.tile_copy"
local tile_linear = require "clifford.tile_linear"
local tile_product = require "clifford.tile_product"

local op = { api = 1, doc = "The product of multivectors and a linear map of them" }

op.attributes = signature.attributes { "gate", "normalize", "bias_blades", "tf32", "fc", "kind", "maps" }
op.scalars, op.check = signature.scalars, signature.check "clifford.layer"

function op.dims(p) return (p.fc and signature.dims or signature.pointwise_dims)(p) end

op.tensors = signature.tensors(function(t, p)
    t:multivectors("x", "F")
    t:linear_parameters("linear_", "F")
    t:product_weight(p.fc)
    t:multivectors("output", p.fc and "Fo" or "F", { role = "out" })
    t:hidden "out"
    if p.fc then t:scale "out" end
end)

op.autocast = true
derivatives.of_forward(op, "clifford.layer", function(p) return p.fc end)

local staged = recipe.new({ engines.knobs, linear_gemm.knobs, product_gemm.knobs, rows.knobs }, function(r)
    local p, v = r.p, r:tensors { "x", "output", "scale" }

    -- The pointwise product can work in place, so the output itself holds linear(x) until then.
    v.y = r:tensor "hidden" or p.fc and r:scratch("linear_x", p.dtype, v.x.planes, p.F) or v.output
    graded.forward(r, "linear_", { x = v.x, output = v.y })
    local product = p.fc and connected or pointwise
    product.forward(r, v)
end)

op.space, op.plan = strategy(function(program)
    local x, spare = tile_linear.load(program, "x"), program:tile("y", program.p.F)
    local y, hidden = tile_linear.forward(program, "linear_", x, spare), program:tensor "hidden"
    if hidden then tile_copy(program, "Save linear(x).", y, hidden) end
    tile_product.forward(program, { x = x, y = y, connected = program.p.fc }, spare)
end, staged)

function op.reference(plan, p)
    local formula = reference(plan)
    formula:linear_x()
    formula:product("linear_x", p.fc)
end

op.sample, op.tolerance = sample.inputs, sample.chained_tolerance
op.cost = sample.cost(function(p, algebra)
    return #algebra.maps[p.maps] * p.F * p.F + (p.fc and #algebra.planes * p.F * p.Fo or 0)
end)

return op
