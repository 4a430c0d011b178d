-- Integer expressions of values that are known only at launch. They mix freely with Lua integers
-- under + - * // %, and whatever can be worked out at once is a plain integer.
-- generator/expr.c evaluates the same trees.
local expr = {}

---@class Expr
---@field op string
---@field name string? of a variable
---@field index integer? of a variable, among its call's
---@field [integer] Int the operands
---@operator add(Int): Int
---@operator sub(Int): Int
---@operator mul(Int): Int
---@operator idiv(Int): Int
---@operator mod(Int): Int
---@operator unm: Int
local Expr = {}

---@alias Int integer|Expr

local FOLD = {
    ["+"] = function(a, b) return a + b end,
    ["-"] = function(a, b) return a - b end,
    ["*"] = function(a, b) return a * b end,
    ["//"] = function(a, b) return a // b end,
    ["%"] = function(a, b) return a % b end,
    min = math.min,
    max = math.max,
    ceil_pow2 = function(a)
        local power = 1
        while power < a and power < 1 << 62 do
            power = power * 2
        end
        return power
    end,
}

---@param value any
---@return boolean
function expr.is_symbolic(value) return getmetatable(value) == Expr end

local function check(value)
    if math.type(value) == "integer" or expr.is_symbolic(value) then return end
    error(("expected an integer or an expression, not %s"):format(tostring(value)), 4)
end

local function apply(op, a, b)
    check(a)
    if op ~= "ceil_pow2" then check(b) end
    if not expr.is_symbolic(a) and not expr.is_symbolic(b) then
        if op == "*" and math.abs(1.0 * a * b) >= 2.0 ^ 63 then error("a product overflows 64 bits", 3) end
        return FOLD[op](a, b)
    end
    if op == "-" and not expr.is_symbolic(b) then
        op, b = "+", -b
    elseif (op == "+" or op == "*") and not expr.is_symbolic(a) then
        a, b = b, a
    end
    if (op == "+" and b == 0) or ((op == "*" or op == "//") and b == 1) then return a end
    if (op == "*" and b == 0) or (op == "%" and b == 1) then return 0 end
    if op == "//" and not expr.is_symbolic(b) and b > 0 and a.op == "*" and not expr.is_symbolic(a[2]) then
        if a[2] % b == 0 then return apply("*", a[1], a[2] // b) end
        if a[2] > 0 and b % a[2] == 0 then return apply("//", a[1], b // a[2]) end
    end
    local gathers = (op == "+" or op == "*") and a.op == op
    if gathers and not expr.is_symbolic(a[2]) and not expr.is_symbolic(b) then
        return apply(op, a[1], apply(op, a[2], b))
    end
    return setmetatable({ op = op, a, b }, Expr)
end

function Expr.__add(a, b) return (apply("+", a, b)) end
function Expr.__sub(a, b) return (apply("-", a, b)) end
function Expr.__mul(a, b) return (apply("*", a, b)) end
function Expr.__idiv(a, b) return (apply("//", a, b)) end
function Expr.__mod(a, b) return (apply("%", a, b)) end
function Expr.__unm(a) return (apply("-", 0, a)) end

function Expr.__lt(a, b)
    error(("cannot compare %s with %s before the launch"):format(tostring(a), tostring(b)), 2)
end
Expr.__le = Expr.__lt

local PRECEDENCE = { ["+"] = 1, ["-"] = 1, ["*"] = 2, ["//"] = 2, ["%"] = 2 }

local function spell(e, within, calls)
    if not expr.is_symbolic(e) then return tostring(e) end
    if e.op == "variable" then return e.name end
    local precedence = not calls[e.op] and PRECEDENCE[e.op]
    if not precedence then
        local second = e[2] and ", " .. spell(e[2], 0, calls) or ""
        return ("%s(%s%s)"):format(calls[e.op] or e.op, spell(e[1], 0, calls), second)
    end
    local text = ("%s %s %s"):format(spell(e[1], precedence, calls), e.op, spell(e[2], precedence + 1, calls))
    return precedence < within and "(" .. text .. ")" or text
end

function Expr.__tostring(e) return spell(e, 0, {}) end

local CUDA_CALLS = { ["//"] = "floor_div", ["%"] = "floor_mod", min = "lesser", max = "greater" }

---The same as a CUDA expression that can be an operand of any other.
---@param e Int
---@return string
function expr.cuda(e) return spell(e, math.maxinteger, CUDA_CALLS) end

---@param name string
---@param index integer?
---@return Expr
function expr.variable(name, index)
    return setmetatable({ op = "variable", name = name, index = index }, Expr)
end

---An operation just as it is given, with nothing worked out.
---@param op string
---@param a Int
---@param b Int
---@return Expr
function expr.operation(op, a, b) return setmetatable({ op = op, a, b }, Expr) end

---@param a Int
---@param b Int
---@return Int
function expr.min(a, b) return (apply("min", a, b)) end

---@param a Int
---@param b Int
---@return Int
function expr.max(a, b) return (apply("max", a, b)) end

---The least power of two that is at least `a`.
---@param a Int
---@return Int
function expr.ceil_pow2(a) return (apply("ceil_pow2", a)) end

---@param a Int
---@param b Int
---@return Int
function expr.ceil_div(a, b) return (a + (b - 1)) // b end

---@param a Int
---@param multiple Int
---@return Int
function expr.round_up(a, multiple) return expr.ceil_div(a, multiple) * multiple end

---@param factors Int[]
---@return Int
function expr.product(factors)
    ---@type Int
    local product = 1
    for _, factor in ipairs(factors) do
        product = apply("*", product, factor)
    end
    return product
end

---Replaces variables by name. With all of them given as integers, the result is an integer.
---@param e Int
---@param values table<string, Int>
---@return Int
function expr.substitute(e, values)
    if type(e) ~= "table" then return e end
    if e.op == "variable" then return values[e.name] or e end
    return (apply(e.op, expr.substitute(e[1], values), e[2] and expr.substitute(e[2], values)))
end

---@param e Int
---@param name string of a variable
---@return boolean
function expr.uses(e, name)
    if type(e) ~= "table" then return false end
    return e.name == name or expr.uses(e[1], name) or expr.uses(e[2], name)
end

---If `e` is a variable plus a constant, returns those two.
---@param e Int
---@return Expr? variable
---@return integer? offset
function expr.as_offset(e)
    if type(e) ~= "table" then return nil end
    if e.op == "variable" then return e, 0 end
    local variable, offset = e[1], e[2]
    if e.op == "+" and type(offset) == "number" and variable.op == "variable" then
        return variable --[[@as Expr]], offset
    end
end

---The greatest power of two that divides both, such as the widest vector that tiles a row.
---@param a integer
---@param b integer
---@return integer
function expr.pow2_factor(a, b) return (a | b) & -(a | b) end

---Reads a comma-separated list such as "B, ceil_div(T, 64) + 1".
---@param text string
---@param lookup fun(name: string): any the value of any name but this module's functions
---@return Int[]
function expr.parse(text, lookup)
    local names = setmetatable({}, {
        __index = function(_, name)
            local value = lookup(name) or expr[name]
            return value or error(("unknown name '%s' in \"%s\""):format(name, text), 0)
        end,
    })
    local list = assert(load("return {" .. text .. "}", '="' .. text .. '"', "t", names))()
    for _, value in ipairs(list) do
        check(value)
    end
    return list
end

return expr
