-- conv.forward: output[m,o] = bias[o] + sum over v, i of weight[o,v,i] * input[neighbor[m,v], i]
local cuda = require "lib.template"
local implicit_gemm = require "conv.implicit_gemm"
local limits = require "conv.limits"
local terrain = require "conv.terrain"

local op = { api = 1, doc = "Sparse convolution through a neighbour map" }

op.attributes = {
    { "dtype", type = "dtype", values = { "f16", "bf16", "f32" } },
    {
        "tf32", type = "bool", default = false, when = function(p) return p.dtype == "f32" end,
        doc = "round f32 operands to tf32, for the tensor cores",
    },
}

op.dims = {
    { "N", dynamic = true, max = limits.rows, like = "M", default = 100000, ragged = 331, doc = "input voxels" },
    { "M", dynamic = true, max = limits.rows, like = "N", default = 100000, ragged = 277, doc = "output voxels" },
    { "Ci", min = 1, max = limits.channels, like = "Co", default = 64, doc = "input channels" },
    { "Co", min = 1, max = limits.channels, like = "Ci", default = 64, doc = "output channels" },
    { "V", min = 1, max = limits.taps, default = 27, doc = "kernel taps" },
}

op.tensors = {
    { "input", shape = "N, Ci", vector = true, strided = true, max_stride = limits.row_stride },
    { "weight", shape = "Co, V, Ci", vector = true },
    { "neighbor", shape = "M, V", dtype = "i32", doc = "the input row under each tap, or -1" },
    { "bias", shape = "Co", optional = true },
    { "output", shape = "M, Co", role = "out", vector = true, strided = true },
}

op.space = implicit_gemm.space
op.plan = implicit_gemm.plan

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

function op.tolerance(p) return ({ f16 = 6e-4, bf16 = 4e-3, f32 = p.tf32 and 1e-3 or 2e-5 })[p.dtype] end

function op.sample(plan, p)
    local scale = (p.V * p.Ci) ^ -0.5
    plan:noise("input", -2, 2)
    plan:noise("weight", -3 * scale, 3 * scale)
    plan:noise("bias", -1, 1)
    terrain.neighbors(plan, p)
end

function op.validate(plan)
    plan:rule {
        tensor = "neighbor",
        over = { "m < M", "v < V" },
        broken = "neighbor(m, v) < -1 || neighbor(m, v) >= N",
        complaint = "is out of range: expected -1 or a row of input",
    }
end

op.cost = {
    cold = true,
    tally = { over = { "m < M", "v < V" }, count = "neighbor(m, v) >= 0" },
    work = function(p, links)
        local elements = 1.0 * math.min(p.N, links) * p.Ci + 1.0 * p.M * p.Co + p.Co * p.V * p.Ci
        return {
            flops = 2.0 * links * p.Ci * p.Co,
            bytes = elements * p.tensors.input.size + 4.0 * p.M * p.V,
            unit = implicit_gemm.unit(p),
        }
    end,
}

return op
