-- conv.backward_input: grad_input[n,i] = sum over v, o of weight[o,v,i] * grad_output[transposed[n,v], o]
-- A submanifold map may stand in for its transpose, which is neighbor[n, V - 1 - v].
local cuda = require "lib.template"
local errors = require "lib.errors"
local format = require "conv.schedule_format"
local gather = require "conv.gather"
local layer = require "conv.layer"
local merge = require "conv.merge"

local op = { api = 1, doc = "The gradient of conv.forward with respect to its input" }

op.attributes, op.dims, op.tolerance = layer.attributes, layer.dims, layer.tolerance

---The call's map, and the dimension that counts its rows.
local function map_of(p)
    if rawget(p.has, "transposed") then return "transposed", "N" end
    return "neighbor", "M"
end

function op.tensors(p)
    local _, rows = map_of(p)
    local tensors = layer.tensors(p, {
        merge.gathered("grad_output", "M, Co"),
        layer.weights(p, { "weight" }),
        {
            "neighbor", shape = "M, V", dtype = "i32", optional = p.has.transposed or false,
            doc = "a submanifold map; for any other, give transposed in its place",
        },
        { "transposed", shape = "N, V", dtype = "i32", optional = true, doc = "from conv.transpose_map" },
        format.tensor(rows, "in"),
        merge.tensor("M", "in"),
        { "grad_input", shape = rows .. ", Ci", role = "out", vector = true, strided = true },
    })
    if p.pointwise then table.insert(tensors, #tensors, layer.out_coords) end
    return tensors
end

function op.check(p)
    layer.check("conv.backward_input", p)
    if p.pointwise then return end
    if p.has.neighbor and p.has.transposed then
        errors.refuse("conv.backward_input: give neighbor or transposed, not both")
    elseif p.has.neighbor and p.V % 2 == 0 then
        errors.refuse("conv.backward_input: neighbor has V=%d, but a submanifold map has an odd number of taps; "
            .. "give transposed, from conv.transpose_map", p.V)
    end
end

op.space, op.plan = gather(function(p)
    local map, rows = map_of(p)
    return {
        name = "conv_backward_input", source = "grad_output", map = map, output = "grad_input",
        sources = "M", rows = rows, depth = p.Co // p.groups, columns = "Ci",
        transposed = true, mirrored = map == "neighbor",
    }
end)

local REFERENCE = cuda [[
    f64 sum = 0;
    for (int v = 0; v < V; v++) {
        const i64 m = ${entry}, depth = Co / ${groups}, columns = Ci / ${groups}, group = i / columns;
        if (m < 0 || m >= M) continue;
        for (int o = group * depth; o < (group + 1) * depth; o++)
            sum += f64(dtype(weight(o, v, i % columns))) * f64(${grad});
    }
    grad_input(n, i) = dtype(sum);
]]

function op.reference(plan, p)
    local _, rows = map_of(p)
    local body = REFERENCE {
        grad = merge.reference(plan, "grad_output", "m", "o"), groups = p.groups,
        entry = layer.reference_entry(p, rows == "N" and "transposed(n, v)" or "neighbor(n, V - 1 - v)", "n"),
    }
    plan:loop { name = "conv_backward_input_reference", over = { "n < " .. rows, "i < Ci" }, body = body }
end

function op.sample(plan, p)
    local scale = (p.V * p.Co / p.groups) ^ -0.5
    plan:noise("grad_output", -2, 2)
    plan:noise("weight", -3 * scale, 3 * scale)
    layer.sample_map(plan, map_of(p), "M")
end

function op.validate(plan, p)
    layer.validate_map(plan, map_of(p), "grad_output")
    if p.pointwise or p.has.transposed then return end
    plan:rule {
        tensor = "neighbor",
        over = { "m < M", "v < V" },
        broken = "u32(neighbor(m, v)) < M && neighbor(neighbor(m, v), V - 1 - v) != (has_repeats ? repeats(m, 0) : m)",
        complaint = "has no link back, so this is no submanifold map: give transposed, from conv.transpose_map",
    }
end

op.cost = {
    cold = true,
    tally = function(p) return layer.links(p, map_of(p)) end,
    work = function(p, links)
        local rows = p.tensors.grad_input.shape[1]
        return layer.work(p, links, rows, 1.0 * math.min(p.M, links) * p.Co + 1.0 * rows * p.Ci)
    end,
}

return op
