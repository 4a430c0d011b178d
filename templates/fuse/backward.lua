-- fuse.backward: the gradients of an expression's tensors, from those of its results. lib/fuse/gradient.lua derives
-- them, and they are then fused as any expression is.
local attribute = require "lib.core.attribute"
local attributes = require "lib.fuse.attributes"
local dimensions = require "lib.fuse.dimensions"
local dtype = require "lib.dtype"
local errors = require "lib.errors"
local gradient = require "lib.fuse.gradient"
local graph = require "lib.fuse.graph"
local lists = require "lib.lists"
local sample = require "lib.fuse.sample"
local saved = require "lib.fuse.saved"
local scatter = require "lib.fuse.scatter"
local signature = require "lib.fuse.signature"
local standalone = require "lib.fuse.standalone"

local op = standalone.op "The gradients of an array expression"

local ADDS_BIAS = { "adds_bias", type = "bool", default = false, doc = "the tensor bias is added to the sums first" }

op.attributes = {
    standalone.fn,
    { "prologue", type = "text", default = "", doc = "in place of fn: a host's, which is applied to the tensor a" },
    { "epilogue", type = "text", default = "", doc = "or a host's that is applied to the tensor output_sums" },
    ADDS_BIAS, attributes.dtype, attributes.inputs, attributes.graph,
}
op.outlined = true

---@class Fusion
---@field given Output[]? the gradients and the saved values that a call of fuse.backward has

local FIRST = { prologue = "a", epilogue = saved.SUMS }

local function expression_of(asked)
    local set = lists.filter({ "fn", "prologue", "epilogue" }, function(name)
        return attributes.text(asked, name)
    end)
    if set[2] then errors.refuse("%s: give %s or %s, not both", asked.name, set[1], set[2]) end
    local expression = assert(signature.expression(asked, set[1] or "fn", "copy"))
    local adds_bias = attribute.read(asked.name, ADDS_BIAS, attributes.text(asked, "adds_bias") or "false")
    expression.first, expression.addend = FIRST[set[1]], adds_bias and "bias" or nil
    if adds_bias and set[1] ~= "epilogue" then errors.refuse("%s: adds_bias takes an epilogue", asked.name) end
    return expression
end

local function optional(name, element, node)
    local memory = { symbol = name, tensor = name, dtype = element, shape = node.shape }
    return { node = node, memory = memory, optional = true }
end

---@class Sides The tensors beyond the expression's own.
---@field seeds table<integer, Output> the gradient of each real result
---@field saved Output[]
---@field grads Output[] whose nodes are the inputs at first
---@field result Output? a prologue's, which its host's gradient needs

---@param traced Traced
---@param float string? the dtype of the host, if there is one
---@return Sides
local function sides_of(traced, float)
    local sides, prologue = { seeds = {}, grads = {} }, traced.graph.name == "prologue"
    for i, result in ipairs(signature.outputs(traced, float)) do
        local name, element = "grad_" .. result.memory.symbol, prologue and float or result.memory.dtype
        sides.seeds[i] = dtype.is_float(element) and optional(name, element, result.node) or nil
    end
    for _, node in ipairs(traced.graph.nodes) do
        if node.op == "input" and dtype.is_float(node.dtype) then
            table.insert(sides.grads, optional("grad_" .. node.name, node == traced.host and float or node.dtype, node))
        end
    end
    sides.saved = float and {} or saved.offers(traced)
    sides.result = prologue and optional("output", float, traced.graph.outputs[1]) or nil
    return sides
end

local function values_of(sparse)
    local list = {}
    for _, item in pairs(sparse) do
        list[#list + 1] = item
    end
    return list
end

---Those of some tensors that the call names, or else all if `all`.
local function chosen(asked, candidates, all)
    local named = lists.filter(candidates, function(it) return signature.has(asked, it.memory.symbol) end)
    return (named[1] or not all) and named or candidates
end

---Makes the gradients that the call asks for into the graph's results.
local function differentiate(asked, traced, sides)
    local g, seeds = traced.graph, {}
    local outputs = chosen(asked, lists.join(sides.grads, { sides.result }), true)
    local grads = lists.filter(outputs, function(output) return output ~= sides.result end)
    local given = lists.join(chosen(asked, values_of(sides.seeds), grads[1]), chosen(asked, sides.saved))
    if not outputs[1] then errors.refuse "the expression has no real tensor, and so no gradient" end
    for i, seed in pairs(sides.seeds) do
        if lists.has(given, seed) then
            seed.node = graph.input(seed.memory.symbol, seed.memory.dtype, seed.memory.shape)
            seeds[i] = seed.node
        end
    end
    for _, each in ipairs(given) do
        each.node.memory = each.memory
    end
    for i, node in ipairs(gradient.of(seeds, lists.map(grads, function(grad) return grad.node end))) do
        grads[i].node = node
    end
    g.outputs = lists.map(outputs, function(output) return output.node end)
    return outputs, given
end

---Whether a tensor is one of the expression's own.
local function is_input(asked, name)
    local of = name:match "^grad_(.+)$"
    return not lists.has(saved.NAMES, name) and not (of and (signature.is_output(of) or signature.has(asked, of)))
end

function op.specialize(asked)
    local expression, describing, outputs, given = expression_of(asked), asked.request.describing, nil, {}
    local sides ---@type Sides
    local float = expression.first
        and attribute.read(asked.name, attributes.dtype, attributes.text(asked, "dtype") or "f32")
    local fusion, dims = dimensions.infer(asked, {
        expression = expression, taken = saved.NAMES, is_input = function(name) return is_input(asked, name) end,
        complete = function(traced)
            sides = sides_of(traced, float)
            if describing then traced.graph.outputs = {} else outputs, given = differentiate(asked, traced, sides) end
        end,
    })
    fusion.outputs, fusion.given = outputs or {}, given
    if outputs then standalone.schedule(asked, fusion) end
    signature.include(asked, lists.map(lists.join(given, fusion.outputs), function(it) return it.memory.symbol end))
    local tensors = lists.map(lists.join(values_of(sides.seeds), sides.saved), function(input)
        return signature.tensor(input.memory, "in", true)
    end)
    return signature.extend(asked, op, fusion, {
        dims = dims, tensors = tensors, offers = lists.join(sides.grads, { sides.result }), spares = true,
        values = { dtype = float or "f32" },
    })
end

function op.check(p) scatter.check("fuse.backward", p.fusion.main.graph, p) end

function op.sample(plan, p)
    sample.inputs(plan, p.fusion)
    for _, input in ipairs(p.fusion.given) do
        plan:noise(input.memory.symbol, input.saved and 2 or -1, input.saved and 4 or 1)
    end
end

return op
