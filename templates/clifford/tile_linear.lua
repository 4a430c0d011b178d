-- The linear map in a program, and its gradients.
local cuda = require "lib.template"
local tile_copy = require "clifford.tile_copy"
local tile_gemm = require "clifford.tile_gemm"

local BIASED = cuda [[
    ${read}
    for (u32 k = 0; k < ${blades}; k++) ${name}[k] += ${bias}.read(0, 0, f);
]]

local ADD_TO_BIAS = cuda [[
    for (u32 k = 0; k < ${blades}; k++) ${totals}.at(group, 0, f) += result_of(${grad}.read(k, r, f));
]]

local tile_linear = {}

local function biased_blades(program) return program.p.bias_blades == "all" and program.blades or 1 end

---@return TileMap
---@return Layout bias
local function parameters(program, prefix, columns)
    local terms = program.algebra.maps[program.p.maps]
    local weight = tile_gemm.matrices(prefix .. "weight", terms.count, program.p.F, columns)
    return { title = "the linear map", terms = terms, weight = weight },
        { tensor = prefix .. "bias", rows = 1, columns = columns, index = "c" }
end

---@param program Program
---@param name string a tensor
---@return Array that holds the tile's rows of it
function tile_linear.load(program, name)
    local tensor = assert(program:tensor(name))
    return tile_copy(program, ("Load %s."):format(name), tensor, program:tile(name, tensor.columns)) --[[@as Array]]
end

---@param program Program
---@param prefix string of the names of the tensors weight and bias
---@param x Array
---@param into Array which gets all but the bias
---@return Operand
function tile_linear.forward(program, prefix, x, into)
    local map, bias_layout = parameters(program, prefix, into.columns)
    tile_gemm.forward(program, map, x, into)
    local bias = program:weights(bias_layout)
    return bias and {
        columns = into.columns, instructions = into.instructions + 2,
        read = function(name)
            return BIASED { read = into.read(name), name = name, bias = bias.name, blades = biased_blades(program) }
        end,
    } or into
end

---Writes the tensor grad_x, and sums the gradients of the weight and the bias: those that the call has.
---@param program Program
---@param prefix string
---@param v {x: Array?, grad_output: Array, grad_x: Array?} x for the gradient of the weight; grad_x may be x
---@param accumulates boolean? grad_x holds a part already
function tile_linear.backward(program, prefix, v, accumulates)
    local grad = v.grad_output
    local map, bias_layout = parameters(program, prefix, grad.columns)
    local bias = program:totals(bias_layout)
    if bias then
        program:each {
            title = "Add to the gradient of the bias.", columns = grad.columns, reads = {}, sums = true,
            body = ADD_TO_BIAS { totals = bias.name, grad = grad.name, blades = biased_blades(program) },
        }
    end
    if program.p.has["grad_" .. map.weight.tensor] then tile_gemm.weight_gradient(program, map, assert(v.x), grad) end
    if v.grad_x then
        tile_gemm.backward(program, map, grad, v.grad_x, accumulates)
        tile_copy(program, "Write grad_x.", v.grad_x, assert(program:tensor "grad_x"))
    end
end

return tile_linear
