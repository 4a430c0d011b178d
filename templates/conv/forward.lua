-- conv.forward: output[m,o] = bias[o] + sum over v, i of weight[o,v,i] * input[neighbor[m,v], i]
local attributes = require "lib.fuse.attributes"
local cuda = require "lib.template"
local errors = require "lib.errors"
local format = require "conv.schedule_format"
local gather = require "conv.gather"
local groups = require "conv.groups"
local layer = require "conv.layer"
local lists = require "lib.lists"
local merge = require "conv.merge"
local saved = require "lib.fuse.saved"
local traffic = require "lib.traffic"

local op = { api = 1, doc = "Sparse convolution through a neighbour map" }

op.attributes = lists.join(layer.attributes, { attributes.epilogue, attributes.inputs, attributes.graph })
op.dims, op.tolerance = layer.dims, layer.tolerance

function op.tensors(p)
    return layer.tensors(p, {
        merge.gathered("input", layer.inputs(p) .. ", Ci"),
        layer.weights(p, { "weight", vector = not p.master_weights }),
        { "neighbor", shape = "M, V", dtype = "i32", doc = "the input row under each tap, or -1" },
        { "bias", shape = "Co", optional = true },
        format.tensor("M", "in"),
        merge.tensor(layer.inputs(p), "in"),
        layer.out_coords,
        { "output", shape = "M, Co", role = "out", vector = true, strided = true },
    })
end

-- For the input's gradient. `submanifold`: the map is its own transpose. `transposed` and `transposed_schedule`: else
-- one that is at hand. `out_repeats`: the repeated voxels among the outputs.
op.hints = { "submanifold", "transposed", "transposed_schedule", "out_repeats" }
op.autocast, op.saved = true, { saved.SUMS }

---@param at HostNames? if there is an epilogue, which then has the bias
function op.gradient(p, hints, at)
    local own = at and { grad_output = at.grad, grad_bias = false } or {}
    local function inputs(names)
        names.grad_output = own.grad_output
        return { "conv.backward_input", names = names, settings = { Ci = p.groups > 1 and "Ci" or nil } }
    end
    if p.pointwise then return { inputs {}, { "conv.backward_weight", names = own, settings = { V = 1 } } } end
    local padded = p.has.out_coords and "grad_bias" or nil
    local weights = { "conv.backward_weight", names = own, settings = { with = padded } }
    if hints.submanifold then return { inputs { repeats = "out_repeats" }, weights } end
    local through_transpose = inputs { neighbor = false, schedule = "transposed_schedule", repeats = "out_repeats" }
    if hints.transposed then return { through_transpose, weights } end
    local schedule = { "conv.schedule", names = { neighbor = "transposed", schedule = "transposed_schedule" } }
    return { layer.TRANSPOSE, schedule, through_transpose, weights }
end

function op.linear(p) return p.epilogue == "" and not p.has.bias and { "input", "weight" } or nil end

---@type HostSpec
local HOST = {
    rows = { "M" }, columns = "Co", bias = "bias",
    tensors = { "input", "weight", "neighbor", "schedule", "repeats", "out_coords" },
}

function op.specialize(asked, bind)
    attributes.check_hooks(asked, { "epilogue" })
    return attributes.text(asked, "epilogue") and require("lib.fuse.hosting").specialize(op, HOST, asked, bind)
end

---With an epilogue, any bias is a part of that.
---@return Fusion?
local function fusion_of(p) return rawget(p, "fusion") end

function op.check(p)
    layer.check("conv.forward", p)
    if p.has.out_coords and not p.pointwise and (p.epilogue ~= "" or not p.has.bias) then
        errors.refuse("conv.forward: out_coords keeps bias off the padding, so it takes a bias and no epilogue")
    elseif p.epilogue ~= "" and not groups.are_tiled(p) then
        errors.refuse("conv.forward: with an epilogue, a group's channels must be multiples of 16")
    end
end

local function add_bias(p)
    if fusion_of(p) or not p.has.bias then return nil end
    return ("value += %sf32(bias[column]);"):format(p.has.out_coords and layer.is_padding "row" .. " ? 0 : " or "")
end

op.space, op.plan = gather(function(p)
    return {
        name = "conv_forward", source = "input", map = "neighbor", output = "output",
        sources = layer.inputs(p), rows = "M", depth = p.Ci // p.groups, columns = "Co",
        apply = add_bias(p), hook = fusion_of(p) and p.fusion.epilogue,
    }
end)

local REFERENCE = cuda [[
    f64 sum = ${first};
    for (int v = 0; v < V; v++) {
        const i64 n = ${entry}, depth = Ci / ${groups}, group = o / (Co / ${groups});
        if (n < 0 || n >= ${sources}) continue;
        for (int i = group * depth; i < (group + 1) * depth; i++)
            sum += f64(dtype(weight(o, v, i % depth))) * f64(${feature});
    }
    ${result};
]]

local BIAS = "has_bias && !(has_out_coords && out_coords(m, 0) < 0) ? f64(bias(o)) : 0"

function op.reference(plan, p)
    local holes = fusion_of(p) and { first = 0, result = "whole_sums[position] = sum" }
        or { first = BIAS, result = "output(m, o) = dtype(sum)" }
    holes.feature, holes.groups = merge.reference(plan, "input", "n", "i"), p.groups
    holes.entry, holes.sources = layer.reference_entry(p, "neighbor(m, v)", "m"), layer.inputs(p)
    plan:loop { name = "conv_forward_reference", over = { "m < M", "o < Co" }, body = REFERENCE(holes) }
end

function op.sample(plan, p)
    local scale = (p.V * p.Ci / p.groups) ^ -0.5
    plan:noise("input", -2, 2)
    plan:noise("weight", -3 * scale, 3 * scale)
    if not fusion_of(p) then plan:noise("bias", -1, 1) end
    layer.sample_map(plan, "neighbor", layer.inputs(p))
end

function op.validate(plan) layer.validate_map(plan, "neighbor", "input") end

op.cost = {
    cold = true,
    tally = function(p) return layer.links(p, "neighbor", "M") end,
    work = function(p, links)
        local work = layer.work(p, links, p.M, 1.0 * math.min(p[layer.inputs(p)], links) * p.Ci + 1.0 * p.M * p.Co)
        for _, declared in ipairs(fusion_of(p) and p.fusion.declared or {}) do
            if declared.shape then work.bytes = work.bytes + traffic.of_tensor(p.tensors[declared.name]) end
        end
        return work
    end,
}

return op
