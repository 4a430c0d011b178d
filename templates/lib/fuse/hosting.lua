-- Gives a matrix product its `prologue` and `epilogue`: the op's signature, reference and gradient with them.
local attributes = require "lib.fuse.attributes"
local expr = require "lib.expr"
local infer = require "lib.fuse.infer"
local kernel = require "lib.fuse.kernel"
local lists = require "lib.lists"
local perturb = require "lib.perturb"
local placement = require "lib.fuse.placement"
local reference = require "lib.fuse.reference"
local sample = require "lib.fuse.sample"
local saved = require "lib.fuse.saved"
local settings = require "lib.core.settings"
local signature = require "lib.fuse.signature"
local validate = require "lib.fuse.validation"

---@class HostSpec
---@field rows string[] the dynamic dimensions of its result, of which all but the last are optional
---@field columns string
---@field tensors string[] its own inputs, but for the bias
---@field operand string? the tensor that a prologue applies to
---@field depth string? its columns
---@field pairs (fun(p: Problem, rank: integer): boolean)? whether it can make its two halves' columns side by side
---@field bias string? an optional tensor that is added before the epilogue, unless that names it

local hosting = {}

local function inputs_of(op, p)
    local all = type(op.tensors) == "function" and op.tensors(p) or op.tensors
    return lists.filter(all, function(tensor) return tensor[1] ~= "output" end)
end

---The names that the problem gives to the expressions.
local function foreign_names(asked, expressions, taken)
    local names = {}
    for name in (attributes.text(asked, "inputs") or ""):gmatch "([%w_]+)%s*[:%[]" do
        names[#names + 1] = name
    end
    for _, expression in ipairs(expressions) do
        names = lists.join(names, lists.copy(expression.parameters, 2))
    end
    return lists.filter(names, function(name) return not lists.has(taken, name) end)
end

---Binds the op as if it had no expressions, for its sizes and its dtype.
local function bind_alone(asked, bind, op, spec, foreign)
    local request = {}
    for field, item in pairs(asked.request) do
        request[field] = item
    end
    request.args = lists.filter(request.args, function(arg) return lists.has(spec.tensors, arg.name) end)
    local own = lists.filter(asked.settings, function(setting) return not lists.has(foreign, setting.name) end)
    own = lists.map(own, function(setting)
        local is_with = setting.name:lower() == "with"
        return is_with and { name = "with", text = setting.text:gsub(saved.SUMS, "") } or setting
    end)
    local alone = setmetatable({ tensors = function(p) return inputs_of(op, p) end }, { __index = op })
    return bind({ name = asked.name, settings = own, request = request }, alone)
end

---Another tensor's extent may be a dimension of the host's if it lines up with that, or else if it leads.
local function guesses_for(rows, sizes)
    local function lined_up(declared, axis)
        local dim = rows[#rows + 1 - (#declared.shape - axis)]
        return axis < #declared.shape and sizes[dim] == declared.shape[axis] and dim or nil
    end
    local function leading(declared, axis)
        local dim = rows[#rows]
        return lined_up(declared, axis) or axis == 1 and declared.shape[1] == sizes[dim] and dim or nil
    end
    return { lined_up, leading, function() return nil end }
end

local function usual_shape(name, expression)
    local shape = expression.host.shape
    return name == "bias" and { shape[#shape] } or shape
end

---Adds the expressions' share to the op's reference, sample, validation and tolerance.
local function surround(extended, op, fusion)
    local prologue, epilogue = fusion.traced.prologue, fusion.traced.epilogue
    function extended.reference(plan, p)
        if prologue then
            kernel.hold(plan, prologue.outputs[1].memory)
            reference.add(plan, "prologue", prologue.graph, prologue.outputs, prologue.real)
        end
        kernel.hold(plan, epilogue.host.memory)
        op.reference(plan, p)
        local sums = epilogue.host.memory
        perturb.products(plan, sums.symbol, expr.substitute(expr.product(sums.shape), p), rawget(p, "tf32"))
        reference.add(plan, "epilogue", epilogue.graph, fusion.outputs, epilogue.real)
    end
    function extended.sample(plan, p)
        op.sample(plan, p)
        sample.inputs(plan, fusion)
    end
    function extended.validate(plan, p)
        if op.validate then op.validate(plan, p) end
        validate(plan, fusion)
    end
    function extended.tolerance(p, tensor)
        local before = prologue and sample.tolerance(prologue, tensor) or 0
        return math.max(op.tolerance(p), before, sample.tolerance(epilogue, tensor))
    end
end

---The op for one call's expressions. Its `p` has a `fusion`, and then its own reference must read `new_operand` if
---there is a prologue, and write `whole_sums`. Its own gradient gets HostNames as a third argument.
---@param op Op whose `dims` are a list, and whose `tolerance` is a function
---@param spec HostSpec
---@param asked Asked
---@param bind fun(asked: Asked, op: Op): Call
---@return Op
function hosting.specialize(op, spec, asked, bind)
    local prologue = spec.operand and signature.expression(asked, "prologue")
    local epilogue = assert(signature.expression(asked, "epilogue", "copy"))
    local expressions, dims = prologue and { prologue, epilogue } or { epilogue }, op.dims --[[@as DimSpec[] ]]
    local taken = settings.names(op.attributes, settings.names(dims, { saved.SUMS }))
    local foreign = foreign_names(asked, expressions, taken)

    local call = bind_alone(asked, bind, op, spec, foreign)
    local p, rows, sizes = call.values, {}, {}
    local tensors = lists.filter(inputs_of(op, p), function(tensor) return tensor[1] ~= spec.bias end)
    for _, dim in ipairs(call.dims) do
        if lists.has(spec.rows, dim[1]) and not dim.absent then
            rows[#rows + 1], sizes[dim[1]] = dim[1], p[dim[1]]
        end
    end
    epilogue.host = { symbol = "whole_sums", dtype = "f32", shape = lists.join(rows, { p[spec.columns] }) }
    local operand = lists.find(tensors, function(tensor) return tensor[1] == spec.operand end)
    local strided = not operand or operand.strided -- and the results are as it is
    if prologue then
        local name, shape = assert(operand)[1], lists.join(rows, { p[spec.depth] })
        prologue.host = { symbol = name, tensor = name, dtype = p.dtype, shape = shape, strided = strided }
    end
    if spec.bias and not lists.has(lists.copy(epilogue.parameters, 2), spec.bias) then
        local passed = lists.find(asked.request.args, function(arg) return arg.name == spec.bias end)
        epilogue.addend = (passed or p.has[spec.bias] or lists.has(foreign, spec.bias)) and spec.bias or nil
    end

    local fusion = infer(asked, {
        expressions = expressions, dims = rows, sizes = sizes, float = p.dtype, taken = settings.names(tensors, taken),
        usual = usual_shape, guesses = guesses_for(rows, sizes),
    })
    local offers = placement.settle(asked, fusion, p.dtype, strided, spec.pairs and spec.pairs(p, #rows + 1))
    local extended = signature.extend(asked, op, fusion, {
        tensors = tensors, offers = offers,
        dims = lists.map(dims, function(dim)
            local pinned = sizes[dim[1]] and not fusion.dynamic[dim[1]]
            return pinned and setmetatable({ dim[1], dynamic = false }, { __index = dim }) or dim
        end),
    })
    if #expressions == 1 and epilogue.text == "copy" then extended.settled.graph = "" end
    surround(extended, op, fusion)
    function extended.gradient(values, hints)
        local function own(at) return op.gradient(values, hints, at) end
        return require("lib.fuse.steps").of_host(values, asked.name, spec, own)
    end
    return extended
end

return hosting
