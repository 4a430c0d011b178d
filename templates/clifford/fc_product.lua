-- clifford.fc_product: as clifford.product, but each path mixes the features through a matrix.
local connected = require "clifford.connected"
local engines = require "clifford.engines"
local form = require "clifford.form"
local recipe = require "clifford.recipe"
local reference = require "clifford.reference"
local signature = require "clifford.signature"
local trial = require "clifford.trial"

local op = { api = 1, doc = "The geometric product of multivectors, with a matrix for each path" }

op.attributes = signature.attributes { "gate", "normalize", "tf32" }
op.scalars, op.dims, op.check = signature.scalars, signature.dims, signature.check "clifford.fc_product"

op.tensors = signature.tensors(function(t)
    t:multivectors("x", "F")
    t:multivectors("y", "F")
    t:product_weight(true)
    t:multivectors("output", "Fo", { role = "out" })
    t:scale "out"
end)

op.space, op.plan = recipe.op({ engines.knobs, form.knobs }, function(r)
    connected.forward(r, r:tensors { "x", "y", "output", "scale" })
end)

function op.reference(plan) reference(plan):product("y", true) end

op.sample, op.tolerance = trial.sample, trial.chained_tolerance
op.cost = trial.cost(function(p, algebra) return #algebra.planes * p.F * p.Fo end)

return op
