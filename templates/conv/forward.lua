-- conv.forward: output[m,o] = bias[o] + sum over v, i of weight[o,v,i] * input[neighbor[m,v], i]
local cuda = require "lib.template"
local format = require "conv.schedule_format"
local gather = require "conv.gather"
local layer = require "conv.layer"

local op = { api = 1, doc = "Sparse convolution through a neighbour map" }

op.attributes, op.dims, op.tolerance = layer.attributes, layer.dims, layer.tolerance

op.tensors = {
    layer.gathered("input", "N, Ci"),
    { "weight", shape = "Co, V, Ci", vector = true },
    { "neighbor", shape = "M, V", dtype = "i32", doc = "the input row under each tap, or -1" },
    { "bias", shape = "Co", optional = true },
    format.tensor("M", "in"),
    { "output", shape = "M, Co", role = "out", vector = true, strided = true },
}

op.space, op.plan = gather(function(p)
    return {
        name = "conv_forward", source = "input", map = "neighbor", output = "output",
        sources = "N", rows = "M", depth = "Ci", columns = "Co",
        epilogue = p.has.bias and "value += f32(bias[column]);" or {},
    }
end)

function op.reference(plan)
    plan:loop {
        name = "conv_forward_reference",
        over = { "m < M", "o < Co" },
        body = cuda [[
            f64 sum = has_bias ? f64(bias(o)) : 0;
            for (int v = 0; v < V; v++) {
                const i64 n = neighbor(m, v);
                if (n < 0 || n >= N) continue;
                for (int i = 0; i < Ci; i++) sum += f64(weight(o, v, i)) * f64(input(n, i));
            }
            output(m, o) = dtype(sum);
        ]],
    }
end

function op.sample(plan, p)
    local scale = (p.V * p.Ci) ^ -0.5
    plan:noise("input", -2, 2)
    plan:noise("weight", -3 * scale, 3 * scale)
    plan:noise("bias", -1, 1)
    layer.sample_map(plan, "neighbor", "N")
end

function op.validate(plan) layer.validate_map(plan, "neighbor", "input") end

op.cost = {
    cold = true,
    tally = { over = { "m < M", "v < V" }, count = "neighbor(m, v) >= 0" },
    work = function(p, links)
        return layer.work(p, links, p.M, 1.0 * math.min(p.N, links) * p.Ci + 1.0 * p.M * p.Co)
    end,
}

return op
