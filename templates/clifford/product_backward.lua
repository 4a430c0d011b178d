-- clifford.product_backward: the gradients of clifford.product.
local forward = require "clifford.product"
local pointwise = require "clifford.pointwise"
local recipe = require "clifford.recipe"
local reference = require "clifford.reference"
local rows = require "clifford.rows"
local signature = require "clifford.signature"

local op = signature.twin(forward, "clifford.product")

op.tensors = signature.tensors(function(t)
    t:multivectors("x", "F")
    t:multivectors("y", "F")
    t:product_weight(false)
    t:gradients "F"
end)

op.space, op.plan = recipe.op({ rows.knobs }, function(r)
    pointwise.backward(r, r:tensors { "x", "y", "grad_output", "grad_x", "grad_y" })
end)

function op.reference(plan) reference(plan):product_backward("y", false) end

return op
