-- conv.backward_weight: grad_weight[o,v,i] = sum over m of grad_output[m,o] * input[neighbor[m,v], i]
--                       grad_bias[o] = sum over m of grad_output[m,o]
local column_sums = require "lib.column_sums"
local cuda = require "lib.template"
local format = require "conv.schedule_format"
local layer = require "conv.layer"
local pair_gemm = require "conv.pair_gemm"

local op = { api = 1, doc = "The gradients of conv.forward with respect to its weight and bias" }

op.attributes, op.dims, op.tolerance = layer.attributes, layer.dims, layer.tolerance

op.tensors = {
    layer.gathered("grad_output", "M, Co"),
    layer.gathered("input", "N, Ci"),
    { "neighbor", shape = "M, V", dtype = "i32", doc = "the input row under each tap, or -1" },
    format.tensor("M", "in"),
    { "grad_weight", shape = "Co, V, Ci", role = "out", vector = true },
    { "grad_bias", shape = "Co", role = "out", optional = true },
}

op.space = pair_gemm.space

function op.plan(plan, p, c)
    if p.has.grad_bias then column_sums(plan, { of = "grad_output", into = "grad_bias" }) end
    pair_gemm.plan(plan, p, c)
end

function op.reference(plan, p)
    plan:loop {
        name = "conv_backward_weight_reference",
        over = { "o < Co", "v < V", "i < Ci" },
        body = cuda [[
            f64 sum = 0;
            for (i64 m = 0; m < M; m++) {
                const i64 n = neighbor(m, v);
                if (n >= 0 && n < N) sum += f64(grad_output(m, o)) * f64(input(n, i));
            }
            grad_weight(o, v, i) = dtype(sum);
        ]],
    }
    if not p.has.grad_bias then return end
    plan:loop {
        name = "conv_backward_bias_reference",
        over = { "o < Co" },
        body = cuda [[
            f64 sum = 0;
            for (i64 m = 0; m < M; m++) sum += f64(grad_output(m, o));
            grad_bias(o) = dtype(sum);
        ]],
    }
end

function op.sample(plan)
    plan:noise("grad_output", -0.25, 0.25)
    plan:noise("input", -2, 2)
    layer.sample_map(plan, "neighbor", "N")
end

function op.validate(plan) layer.validate_map(plan, "neighbor", "input") end

op.cost = {
    cold = true,
    tally = { over = { "m < M", "v < V" }, count = "neighbor(m, v) >= 0" },
    work = function(p, links)
        return layer.work(p, links, p.M, 1.0 * math.min(p.N, links) * p.Ci + 1.0 * math.min(p.M, links) * p.Co)
    end,
}

return op
