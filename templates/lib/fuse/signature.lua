-- Gives an op the tensors, scalars and dimensions of the expressions in its problem.
--
-- Nothing tells which extents of a caller's tensors could vary. So the expressions are traced with a few guesses at
-- that, from the boldest on, and the first that they only carry along stands. The last guess is that none can.
local arithmetic = require "lib.fuse.arithmetic"
local attributes = require "lib.fuse.attributes"
local dtype = require "lib.dtype"
local errors = require "lib.errors"
local expr = require "lib.expr"
local graph = require "lib.fuse.graph"
local inputs = require "lib.fuse.inputs"
local lists = require "lib.lists"
local settings = require "lib.core.settings"
local tile = require "lib.fuse.tile"
local trace = require "lib.fuse.trace"

---@class Expression
---@field attribute string
---@field text string
---@field parameters string[]
---@field addend string? a tensor that is added to the first beforehand
---@field host {symbol: string, tensor: string?, dtype: string, shape: (integer|string)[], strided: boolean?}? the first

---@class Setting What the op knows that bears on its expressions.
---@field expressions Expression[]
---@field sizes table<string, integer> of the dimensions that may stay dynamic
---@field float string the dtype of a tensor that nothing describes
---@field usual fun(name: string, expression: Expression): table and its shape
---@field guesses (fun(declared: Declared, axis: integer): string?)[] the dimension that a tensor's extent may be
---@field taken string[] names that the op has its own use for

---@class Traced
---@field graph Graph
---@field host Node?
---@field outputs Output[]? of a prologue
---@field real "f32"|"f64"

---@class Fusion
---@field traced table<string, Traced> by attribute
---@field declared Declared[]
---@field dynamic boolean
---@field outputs Output[]?

local signature = {}

local MOST_ARGUMENTS = 40

---@return any never
local function blame(op, fault) return errors.refuse("%s: %s", op, tostring(fault)) end

---@param name string of a tensor
---@return boolean
function signature.is_output(name) return name:find "^output%d*$" ~= nil end

---Calls `work`, and turns a refusal of its tiles into one of the call.
---@generic T
---@param asked Asked
---@param attribute string
---@param work fun(): T
---@return T
function signature.insist(asked, attribute, work)
    local result, refusal = tile.attempt(work)
    return result or blame(asked.name, attribute .. ": " .. assert(refusal).text)
end

---@param asked Asked
---@param attribute string
---@param default string?
---@return Expression?
function signature.expression(asked, attribute, default)
    local text = attributes.text(asked, attribute) or default
    if not text then return nil end
    local parameters, fault = trace.parameters(attribute, text)
    return { attribute = attribute, text = text, parameters = parameters or blame(asked.name, fault) }
end

local function stated(asked, setting)
    return inputs.read(asked.name, attributes.text(asked, "inputs") or "", setting.sizes, setting.float)
end

---What the call says of each name that an expression could use.
local function offers(asked, setting, wanted)
    local offered, described = stated(asked, setting), false
    for _, arg in ipairs(asked.request.args) do
        local open = not offered[arg.name] and not lists.has(setting.taken, arg.name)
            and arg.name:find "^[%a_][%w_]*$"
        if open and arg.scalar then
            offered[arg.name] = { name = arg.name, scalar = "real", guessed = true }
        elseif open and not (signature.is_output(arg.name) or arg.blank) then
            if arg.fault then blame(asked.name, arg.fault) end
            offered[arg.name] = {
                name = arg.name, dtype = arg.dtype, shape = arg.shape, strided = not arg.packed, guessed = true,
            }
        end
        described = described or not (arg.scalar or arg.blank or signature.is_output(arg.name))
    end
    for _, set in ipairs(asked.settings) do
        if wanted[set.name] and not offered[set.name] then
            offered[set.name] = { name = set.name, scalar = "real", guessed = true }
        end
    end
    return offered, described
end

---Traces every expression under one guess. With none, every dimension is a number.
local function attempt(setting, offered, guess)
    local fusion, used, symbols, names = { traced = {}, declared = {}, dynamic = guess ~= nil }, {}, {}, {}
    for name, size in pairs(setting.sizes) do
        symbols[name] = guess and expr.variable(name) or size
    end
    for name in pairs(offered) do
        names[#names + 1] = name
    end
    local function settle(declared)
        return {
            name = declared.name, scalar = declared.scalar, dtype = declared.dtype, strided = declared.strided,
            shape = declared.shape and lists.map(declared.shape, function(extent, axis)
                return symbols[declared.guessed and guess and guess(declared, axis) or extent] or extent
            end),
        }
    end
    local function input(name, of, symbol, tensor)
        local node = graph.input(name, of.dtype, of.shape)
        node.memory = { symbol = symbol, tensor = tensor, dtype = of.dtype, shape = of.shape, strided = of.strided }
        return node
    end

    for _, expression in ipairs(setting.expressions) do
        local traced, host = { real = "f32" }, expression.host
        local function supply(name, position)
            if host and position == 1 then
                traced.host = input(host.tensor or "the sum", settle(host), host.symbol, host.tensor)
                local addend = expression.addend and supply(expression.addend, 0)
                return addend and arithmetic.functions.add(traced.host, addend) or traced.host
            end
            if name == expression.addend and not position then return nil end
            if offered[name] and not used[name] then
                used[name] = settle(offered[name])
                table.insert(fusion.declared, used[name])
            end
            local of = used[name]
            if of and of.scalar then return graph.scalar(name, of.scalar == "int") end
            return of and input(name, of, "arg_" .. name, name)
        end
        local g, fault = trace.run(expression.attribute, expression.text, supply, names)
        if fault then return nil, fault, g.wants_integer end
        for _, node in ipairs(g.nodes) do
            if node.dtype == "f64" then traced.real = "f64" end
        end
        traced.graph, fusion.traced[expression.attribute] = g, traced
    end
    return fusion
end

---As `attempt`, but a scalar that must be an integer becomes one.
local function persist(setting, offered, guess)
    local fusion, fault, wants_integer = attempt(setting, offered, guess)
    local changed = false
    for _, node in pairs(wants_integer and graph.ancestors { wants_integer } or {}) do
        local declared = node.op == "scalar" and offered[node.name]
        if declared and declared.guessed and declared.scalar == "real" then declared.scalar, changed = "int", true end
    end
    if changed then return persist(setting, offered, guess) end
    return fusion, fault
end

---@param asked Asked
---@param setting Setting
---@return Fusion
function signature.trace(asked, setting)
    local wanted = {}
    for _, expression in ipairs(setting.expressions) do
        if expression.host and not expression.parameters[1] then
            blame(asked.name, expression.attribute .. " must have a parameter, for the value that it is applied to")
        end
        for i = expression.host and 2 or 1, #expression.parameters do
            local name = expression.parameters[i]
            if lists.has(setting.taken, name) or signature.is_output(name) then
                errors.refuse("%s: %s has a parameter %s, but that name is the op's own", asked.name,
                    expression.attribute, name)
            end
            wanted[name] = wanted[name] or expression
        end
        if expression.addend then wanted[expression.addend] = expression end
    end
    local offered, described = offers(asked, setting, wanted)
    for name, expression in pairs(wanted) do
        if not offered[name] and described then
            errors.refuse("%s: %s has a parameter %s, but the call has no tensor or scalar of that name", asked.name,
                expression.attribute, name)
        end
        offered[name] = offered[name] or { name = name, dtype = setting.float, shape = setting.usual(name, expression) }
    end

    local fusion, fault
    for i = 1, #setting.guesses + 1 do
        fusion, fault = persist(setting, offered, setting.guesses[i])
        if fusion then break end
    end
    fusion = fusion or blame(asked.name, fault)
    local names = lists.map(fusion.declared, function(declared) return declared.name end)
    for name in pairs(stated(asked, setting)) do
        if not settings.resolve(name, names) then
            errors.refuse("%s: inputs has %s, which no expression names", asked.name, name)
        end
    end
    return fusion
end

---Where the results of a graph go: the tensor `output`, or `output0`, `output1` and so on.
---@param traced Traced
---@param float string? the dtype of a real result that does not end in a cast
---@param strided boolean?
---@return Output[]
function signature.outputs(traced, float, strided)
    local outputs = {}
    for i, node in ipairs(traced.graph.outputs) do
        local name = traced.graph.outputs[2] and "output" .. i - 1 or "output"
        local own = node.operation == "cast" or not dtype.is_float(node.dtype)
        local memory = {
            symbol = name, tensor = name, shape = node.shape, dtype = not own and float or node.dtype,
            strided = strided and #node.shape > 1,
        }
        outputs[i] = { node = node, memory = memory }
    end
    return outputs
end

local function tensor_spec(memory, role)
    return {
        memory.tensor or memory.name, shape = graph.text(memory.shape):sub(2, -2), dtype = memory.dtype, role = role,
        vector = true, strided = memory.strided,
    }
end

local RESERVED = { "has", "target", "tensors", "fusion", "with", "config", "align", "deterministic" }

---The op, with what a fusion adds to it.
---@param asked Asked
---@param op Op
---@param fusion Fusion with its outputs
---@param own {dims: DimSpec[], tensors: TensorSpec[], values: table?} what it keeps of its own
---@return Op
function signature.extend(asked, op, fusion, own)
    local used, swapped, digest = {}, {}, 0
    for attribute, traced in pairs(fusion.traced) do
        local g = traced.graph
        local roots = lists.copy(g.outputs)
        for _, store in ipairs(g.stores) do
            swapped[store.ref.name], roots[#roots + 1] = true, g.contents[store.ref]
        end
        for _, node in pairs(graph.ancestors(roots, true)) do
            used[node.name or 0] = true
        end
        graph.absorb(g, attribute)
        digest = digest ~ g.digest
    end

    local tensors, scalars = lists.copy(own.tensors), {}
    local reserved, dims = settings.names(op.attributes, lists.copy(RESERVED)), settings.names(own.dims)
    for _, declared in ipairs(fusion.declared) do
        local name = declared.name
        if declared.scalar and (settings.resolve(name, reserved) or lists.has(dims, name)) then
            errors.refuse("%s: a scalar cannot be named %s, which is the op's own", asked.name, name)
        end
        local spec = declared.scalar and { name, type = declared.scalar, default = not used[name] and 0 or nil }
            or tensor_spec(declared, swapped[name] and "inout" or "in")
        spec.alias = "arg_" .. name
        table.insert(declared.scalar and scalars or tensors, spec)
    end
    for _, output in ipairs(fusion.outputs) do
        tensors[#tensors + 1] = tensor_spec(output.memory, "out")
        tensors[#tensors].may_alias = output.in_place
    end
    if #fusion.declared + #fusion.outputs > MOST_ARGUMENTS then
        errors.refuse("%s: expressions may have %d parameters and results in all", asked.name, MOST_ARGUMENTS)
    end

    local values = own.values or {}
    values.fusion, values.inputs, values.graph = fusion, inputs.write(fusion.declared), ("%016x"):format(digest)
    local extended = { tensors = tensors, scalars = scalars, dims = function() return own.dims end, settled = values }
    return setmetatable(extended, { __index = op })
end

return signature
