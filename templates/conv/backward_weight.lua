-- conv.backward_weight: grad_weight[o,v,i] = sum over m of grad_output[m,o] * input[neighbor[m,v], i]
--                       grad_bias[o] = sum over m of grad_output[m,o]
local column_sums = require "lib.column_sums"
local cuda = require "lib.template"
local direct = require "conv.direct"
local errors = require "lib.errors"
local format = require "conv.schedule_format"
local groups = require "conv.groups"
local layer = require "conv.layer"
local merge = require "conv.merge"
local pair_gemm = require "conv.pair_gemm"

local op = { api = 1, doc = "The gradients of conv.forward with respect to its weight and bias" }

op.attributes, op.dims, op.tolerance = layer.attributes, layer.dims, layer.tolerance

function op.tensors(p)
    return layer.tensors(p, {
        merge.gathered("grad_output", "M, Co"),
        merge.gathered("input", layer.inputs(p) .. ", Ci"),
        { "neighbor", shape = "M, V", dtype = "i32", doc = "the input row under each tap, or -1" },
        format.tensor("M", "in"),
        merge.tensor(layer.inputs(p), "in"),
        layer.out_coords,
        layer.weights(p, { "grad_weight", role = "out", vector = true }),
        { "grad_bias", shape = "Co", role = "out", optional = true },
    })
end

function op.check(p)
    layer.check("conv.backward_weight", p)
    if p.has.out_coords and not p.has.grad_bias and not p.pointwise then
        errors.refuse("conv.backward_weight: out_coords keeps the padding out of grad_bias, which is not asked for")
    end
end

local space, weight_gradient = groups.either(pair_gemm.space, pair_gemm.plan, direct.weight_gradient)

op.space = space

function op.plan(plan, p, c)
    local padding = p.has.out_coords and layer.is_padding "row" or nil
    if p.has.grad_bias then column_sums(plan, { of = "grad_output", into = "grad_bias", unless = padding }) end
    weight_gradient(plan, p, c)
end

local REFERENCE = cuda [[
    f64 sum = 0;
    for (i64 m = 0; m < M; m++) {
        const i64 n = ${entry}, channel = o / (Co / ${groups}) * (Ci / ${groups}) + i;
        if (n >= 0 && n < ${sources}) sum += f64(grad_output(m, o)) * f64(${feature});
    }
    grad_weight(o, v, i) = ${result}(sum);
]]

function op.reference(plan, p)
    local feature = merge.reference(plan, "input", "n", "channel")
    plan:loop {
        name = "conv_backward_weight_reference",
        over = { "o < Co", "v < V", "i < Ci // groups" },
        body = REFERENCE {
            feature = feature, groups = p.groups, sources = layer.inputs(p), result = p.tensors.grad_weight.dtype,
            entry = layer.reference_entry(p, "neighbor(m, v)", "m"),
        },
    }
    if not p.has.grad_bias then return end
    plan:loop {
        name = "conv_backward_bias_reference",
        over = { "o < Co" },
        body = cuda [[
            f64 sum = 0;
            for (i64 m = 0; m < M; m++)
                if (!has_out_coords || out_coords(m, 0) >= 0) sum += f64(grad_output(m, o));
            grad_bias(o) = dtype(sum);
        ]],
    }
end

function op.sample(plan, p)
    plan:noise("grad_output", -0.25, 0.25)
    plan:noise("input", -2, 2)
    layer.sample_map(plan, "neighbor", layer.inputs(p))
end

function op.validate(plan) layer.validate_map(plan, "neighbor", "input") end

op.cost = {
    cold = true,
    tally = function(p) return layer.links(p, "neighbor", "M") end,
    work = function(p, links)
        local inputs = math.min(p[layer.inputs(p)], links)
        return layer.work(p, links, p.M, 1.0 * inputs * p.Ci + 1.0 * math.min(p.M, links) * p.Co)
    end,
}

return op
