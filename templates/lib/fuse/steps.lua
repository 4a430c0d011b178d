-- The steps of a gradient, as lib/core/derivatives.lua takes them, for an op with expressions. Each expression has a
-- call of fuse.backward, which is given only the tensors that it reads, so that a framework saves no others.
local dimensions = require "lib.fuse.dimensions"
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local gradient = require "lib.fuse.gradient"
local graph = require "lib.fuse.graph"
local inputs = require "lib.fuse.inputs"
local lists = require "lib.lists"
local saved = require "lib.fuse.saved"

local steps = {}

-- What steps hand on to others, under names that no parameter can have.
local OPERAND, GRAD_OPERAND, GRAD_SUMS = "the operand", "the operand's gradient", "the sums' gradient"

local KEEP = "function(sums) return cast(sums, '%s') end"

local function tensors_of(traced)
    return lists.filter(traced.graph.nodes, function(node) return node.op == "input" end)
end

local function is_real(node) return dtype.is_float(node.dtype) end

---Whether a parameter has the name of a tensor's gradient.
local function clashes(p)
    return lists.find(p.fusion.declared, function(declared)
        local of = declared.name:match "^grad_(.+)$"
        return of and (p.has[of] or of == saved.SUMS)
    end) ~= nil
end

---Derives all the gradients, to see what they read.
---@param traced Traced
---@return Node[] unread tensors, but for those that alone show a dynamic dimension
---@return boolean passes the host's gradient is that of the only result
local function survey(traced)
    local g, tensors, seeds, grads = traced.graph, tensors_of(traced), {}, nil
    local reals = lists.filter(tensors, is_real)
    graph.trace(g, function()
        for i, result in ipairs(g.outputs) do
            seeds[i] = is_real(result) and graph.input("the gradient " .. i, result.dtype, result.shape) or nil
            if seeds[i] then seeds[i].memory = { symbol = "gradient", dtype = result.dtype, shape = result.shape } end
        end
        grads = gradient.of(seeds, reals)
    end)
    if not grads then return {}, false end -- its refusal comes if the gradient at fault is wanted
    local read = graph.ancestors(grads, true)
    local unread = lists.filter(tensors, function(node)
        for _, extent in ipairs(lists.filter(node.shape, expr.is_symbolic)) do
            if lists.find(g.outputs, function(result) return not lists.has(result.shape, extent) end) then
                return false
            end
        end
        return not read[node.id]
    end)
    return unread, #g.outputs == 1 and reals[1] == traced.host and grads[1] == seeds[1]
end

---@param p Problem of `fuse`
---@return GradientSpec?
function steps.of_function(p)
    if clashes(p) then return nil end
    local saves, names = saved.worthwhile(p.fusion.main), {}
    for _, node in ipairs((survey(p.fusion.main))) do
        names[node.name] = false
    end
    return { { "fuse.backward", names = names }, saves = saves }
end

---The `inputs` of a hook alone, under the names that fuse.backward has for the host's value and dimensions.
local function inputs_of(fusion, traced, first)
    local dims, used = {}, {}
    for axis, extent in ipairs(traced.host.shape) do
        dims[extent] = expr.is_symbolic(extent) and dimensions.NAMES[axis] or nil
    end
    for _, node in ipairs(traced.graph.nodes) do
        used[node ~= traced.host and node.name or 0] = true
    end
    local own = lists.filter(fusion.declared, function(declared) return used[declared.name] end)
    local element = first == saved.SUMS and fusion.sums or traced.host.dtype
    table.insert(own, 1, { name = first, dtype = element, shape = traced.host.shape })
    return inputs.write(lists.map(own, function(declared)
        local shape = declared.shape and lists.map(declared.shape, function(extent) return dims[extent] or extent end)
        return { name = declared.name, scalar = declared.scalar, dtype = declared.dtype, shape = shape }
    end))
end

local function hook_step(p, attribute, first, names)
    local traced = p.fusion.traced[attribute]
    local settings = { dtype = p.dtype, prologue = "", epilogue = "", inputs = inputs_of(p.fusion, traced, first) }
    settings[attribute], settings.adds_bias = p[attribute], traced.addend ~= nil
    return { "fuse.backward", names = names, settings = settings }
end

---@class HostNames What the steps of a host's own gradient call its tensors.
---@field grad string the gradient of the sums
---@field operand string? after any prologue
---@field grad_operand string?

---The epilogue's part. Its sums are those that the forward call saved, or else are worked out again.
local function add_epilogue(list, p, host, spec, at)
    local traced = p.fusion.traced.epilogue
    local unread, passes = survey(traced)
    local names = {}
    for _, node in ipairs(unread) do
        names[node == traced.host and saved.SUMS or node.name] = false
    end
    names["grad_" .. saved.SUMS] = GRAD_SUMS --[[@as any]]
    if names[saved.SUMS] == nil then
        list.saves = { saved.SUMS }
        local settings = { epilogue = KEEP:format(p.fusion.sums), inputs = "" }
        local again = { host, names = { output = saved.SUMS }, settings = settings }
        if spec.operand then again.names[spec.operand], again.settings.prologue = at.operand, "" end
        list[#list + 1] = not p.has[saved.SUMS] and again or nil
    end
    at.grad = passes and p.fusion.outputs[1].memory.dtype == p.dtype and "grad_output" or GRAD_SUMS
    list[#list + 1] = p.epilogue ~= "" and hook_step(p, "epilogue", saved.SUMS, names) or nil
end

---The prologue's part. A tensor that the epilogue has too gets the sum of both gradients.
local function add_prologue(list, p)
    local traced, names, sums = p.fusion.traced.prologue, { grad_output = GRAD_OPERAND }, {}
    local others = lists.map(tensors_of(p.fusion.traced.epilogue), function(node) return node.name end)
    for _, node in ipairs(lists.filter(tensors_of(traced), is_real)) do
        local grad, part = "grad_" .. node.name, "the prologue's gradient of " .. node.name
        if lists.has(others, node.name) then
            names[grad], sums[#sums + 1] = part, {
                "fuse", names = { x = grad, y = part, output = grad },
                settings = { fn = "function(x, y) return x + y end", inputs = "" },
            }
        end
    end
    table.insert(list, hook_step(p, "prologue", "a", names))
    table.move(sums, 1, #sums, #list + 1, list)
end

---@param p Problem
---@param host string the op's name
---@param spec HostSpec
---@param own fun(at: HostNames): GradientStep[] the gradient of the op with no expressions
---@return GradientSpec?
function steps.of_host(p, host, spec, own)
    if clashes(p) then return nil end
    local list, at = {}, { operand = spec.operand, grad_operand = spec.operand and "grad_" .. spec.operand }
    if p.fusion.traced.prologue then
        local names = { output = OPERAND, grad_output = false }
        for _, node in ipairs(lists.filter(tensors_of(p.fusion.traced.prologue), is_real)) do
            names["grad_" .. node.name] = false
        end
        list[1], at.operand, at.grad_operand = hook_step(p, "prologue", "a", names), OPERAND, GRAD_OPERAND
    end
    add_epilogue(list, p, host, spec, at)
    local products = own(at)
    table.move(products, 1, #products, #list + 1, list)
    if p.fusion.traced.prologue then add_prologue(list, p) end
    return list
end

return steps
