-- The operations that work element by element: their types, and their CUDA.
local dtype = require "lib.dtype"
local graph = require "lib.fuse.graph"
local operands = require "lib.fuse.operands"

---@class Formula In which $1, $2 and $3 are the operands.
---@field real string where any is real
---@field int string? where none is; without it they become real
---@field gives string? the result's dtype, if that is not the operands'

-- Products are never fused into sums, or the bits would depend on what else the compiler sees of a tile. Integers wrap.
---@type table<string, Formula>
local FORMULAS = {
    neg = { real = "-$1", int = "i64(-u64($1))" },
    abs = { real = "fabs($1)", int = "$1 < 0 ? i64(-u64($1)) : $1" },
    relu = { real = "max_or_nan($1, real(0))", int = "greater($1, 0)" },
    floor = { real = "floor($1)", int = "$1" },
    exp = { real = "exp($1)" },
    log = { real = "log($1)" },
    sqrt = { real = "sqrt($1)" },
    rsqrt = { real = "inverse_sqrt($1)" },
    sin = { real = "sin($1)" },
    cos = { real = "cos($1)" },
    tanh = { real = "tanh($1)" },
    erf = { real = "erf($1)" },
    sigmoid = { real = "logistic($1)" },
    silu = { real = "rounded_product($1, logistic($1))" },
    gelu = { real = "rounded_product($1, normal_cdf($1))" },
    add = { real = "$1 + $2", int = "i64(u64($1) + u64($2))" },
    sub = { real = "$1 - $2", int = "i64(u64($1) - u64($2))" },
    mul = { real = "rounded_product($1, $2)", int = "i64(u64($1) * u64($2))" },
    div = { real = "$1 / $2" },
    pow = { real = "pow($1, $2)" },
    floor_div = { real = "real_floor_div($1, $2)", int = "$2 == -1 ? i64(-u64($1)) : $2 ? floor_div($1, $2) : 0" },
    mod = { real = "real_mod($1, $2)", int = "$2 == -1 || !$2 ? 0 : wrapped_mod($1, $2)" },
    max = { real = "max_or_nan($1, $2)", int = "greater($1, $2)" },
    min = { real = "min_or_nan($1, $2)", int = "lesser($1, $2)" },
    lt = { real = "$1 < $2", int = "$1 < $2", gives = "bool" },
    le = { real = "$1 <= $2", int = "$1 <= $2", gives = "bool" },
    gt = { real = "$1 > $2", int = "$1 > $2", gives = "bool" },
    ge = { real = "$1 >= $2", int = "$1 >= $2", gives = "bool" },
    eq = { real = "$1 == $2", int = "$1 == $2", gives = "bool" },
    ne = { real = "$1 != $2", int = "$1 != $2", gives = "bool" },
}

local arithmetic = {}

---The functions of the vocabulary.
---@type table<string, function>
arithmetic.functions = {}
local F = arithmetic.functions

---NumPy's broadcasting, as a shape and the maps of lib/fuse/rules.lua.
local function broadcast(args)
    local rank, shape, maps, shapes = 0, {}, {}, {}
    for k, arg in ipairs(args) do
        rank, shapes[k] = math.max(rank, #arg.shape), graph.text(arg.shape)
    end
    for _, arg in ipairs(args) do
        for d, extent in ipairs(arg.shape) do
            local axis = rank - #arg.shape + d
            if (shape[axis] or 1) == 1 then shape[axis] = extent end
            if extent ~= 1 and extent ~= shape[axis] then
                graph.fail("the shapes %s do not broadcast", table.concat(shapes, " and "))
            end
        end
    end
    for k, arg in ipairs(args) do
        maps[k] = {}
        for d, extent in ipairs(arg.shape) do
            local axis = rank - #arg.shape + d
            maps[k][d] = extent == shape[axis] and axis or 0
        end
    end
    return shape, maps
end

---@param node {name: string, args: Node[], dtype: string, formula: string, takes: string[], weak: boolean?}
local function elementwise(node)
    local shape, maps = broadcast(node.args)
    return graph.add({
        op = "elementwise", args = node.args, shape = shape, maps = maps, dtype = node.dtype, weak = node.weak,
        operation = node.name, formula = node.formula, takes = node.takes,
    }, node.name, node.formula)
end

---What a node is computed in.
---@param node {dtype: string}
---@return "real"|"i64"|"bool"
function arithmetic.type(node)
    return dtype.is_float(node.dtype) and "real" or node.dtype == "bool" and "bool" or "i64"
end

for name, formula in pairs(FORMULAS) do
    local arity = formula.real:find "%$2" and 2 or 1
    F[name] = function(...)
        if select("#", ...) ~= arity then graph.fail("it takes %d operands, not %d", arity, select("#", ...)) end
        local args = { operands.array((...)), arity == 2 and operands.array((select(2, ...))) or nil }
        local result, weak = operands.promote(args)
        local integer = not dtype.is_float(result) and formula.int
        if not integer and not dtype.is_float(result) then result = "f32" end
        local takes = integer and "i64" or "real"
        return elementwise {
            name = name, args = args, formula = integer or formula.real, takes = { takes, takes },
            dtype = formula.gives or result == "bool" and "i32" or result, weak = weak and not formula.gives,
        }
    end
end

local general_pow = F.pow

function F.pow(x, exponent)
    if exponent == 2 then return F.mul(x, x) end
    return exponent == 3 and F.mul(F.mul(x, x), x) or general_pow(x, exponent)
end

function F.copy(x) return operands.array(x) end

function F.clamp(low, x, high) return F.min(F.max(x, low), high) end

function F.select(condition, if_true, if_false)
    local args = { operands.array(condition), operands.array(if_true), operands.array(if_false) }
    local result, weak = operands.promote { args[2], args[3] }
    local takes = arithmetic.type { dtype = result }
    return elementwise {
        name = "select", args = args, dtype = result, weak = weak, formula = "$1 ? $2 : $3",
        takes = { "bool", takes, takes },
    }
end

function F.cast(x, to)
    x = operands.array(x)
    local name = type(to) == "string" and dtype.parse(to) or graph.fail("%s is not a dtype", tostring(to))
    local from, into = arithmetic.type(x), arithmetic.type { dtype = name }
    local formula = into == "real" and "real(%s($1))" or from == "real" and into == "i64" and "saturated<%s>($1)"
    formula = (formula or "%s($1)"):format(name)
    return elementwise { name = "cast", args = { x }, dtype = name, formula = formula, takes = { from } }
end

---An integer that breaks the promise is rounded down, so that it cannot misalign an access.
function F.multiple_of(x, of)
    x, of = operands.array(x), operands.integer(of, "the divisor", 1)
    return dtype.is_float(x.dtype) and x or F.mul(F.floor_div(x, of), of)
end

function F.fold_in(key, integer)
    return elementwise {
        name = "fold_in", args = { operands.start(key), operands.start(integer) }, dtype = "u64",
        formula = "i64(mix(mix($1) ^ mix(u64($2) + 0x9e3779b97f4a7c15)))", takes = { "i64", "i64" },
    }
end

---@param text string CUDA for the value of `node`
---@param node Node
---@param wanted string a type
---@return string
function arithmetic.convert(text, node, wanted)
    return arithmetic.type(node) == wanted and text or ("%s(%s)"):format(wanted, text)
end

---@param node Node a literal
---@return string
function arithmetic.literal(node)
    local value = node.value
    if value == math.mininteger and math.type(value) == "integer" then return "i64(1ull << 63)" end
    if math.type(value) == "integer" then return ("i64(%d)"):format(value) end
    if value ~= value or math.abs(value) == math.huge then
        return ("real(bit_cast<f32>(0x%xu))"):format((("I4"):unpack(("f"):pack(value))))
    end
    local digits = tonumber(("%.15g"):format(value)) == value and "%.15g" or "%.17g"
    return ("real(%s)"):format((digits:format(value):gsub("^%-?%d+$", "%0.0")))
end

---@param node Node an elementwise one
---@param value_of fun(k: integer, wanted: string): string CUDA for an operand, in that type
---@return string
function arithmetic.apply(node, value_of)
    local texts = {}
    for k in ipairs(node.args) do
        texts[tostring(k)] = value_of(k, node.takes[k])
    end
    return (node.formula:gsub("%$(%d)", texts))
end

return arithmetic
