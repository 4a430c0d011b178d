-- An op whose signature comes from one of its attributes, as a fuser's must: `fn` is a Lua function of
-- sums and products. Its parameters are tensors, or scalars if they start with "k". The tensors' shape
-- is whatever the caller's is, with the first dimension dynamic.
local cuda = require "lib.template"
local errors = require "lib.errors"

local Term = {}

local function operator(symbol)
    return function(a, b) return setmetatable({ ("(%s %s %s)"):format(a, symbol, b) }, Term) end
end
Term.__add, Term.__mul = operator "+", operator "*"
function Term.__tostring(term) return term[1] end

local function parameters(p, scalars)
    local names = {}
    for name in (p.fn:match "%((.-)%)" or ""):gmatch "[%w_]+" do
        if (name:sub(1, 1) == "k") == scalars or scalars == nil then names[#names + 1] = name end
    end
    return names
end

local function trace(p)
    local chunk, fault = load("return " .. p.fn, "=fn")
    if not chunk then return errors.refuse("test.fused: %s", fault) end
    local terms = {}
    for i, name in ipairs(parameters(p)) do
        terms[i] = setmetatable({ name:sub(1, 1) == "k" and name or name .. ".data[position]" }, Term)
    end
    return tostring(chunk()(table.unpack(terms)))
end

local function inner_shape(p, given)
    local first = given[parameters(p, false)[1]]
    return first and { table.unpack(first.shape, 2) } or { 1 }
end

return require "test.common" {
    attributes = {
        { "fn", type = "text", default = "function(a) return a + a end" },
        { "inner", type = "ints", default = inner_shape },
    },
    dims = { { "B", dynamic = true, default = 10 } },
    scalars = function(p)
        local scalars = {}
        for i, name in ipairs(parameters(p, true)) do
            scalars[i] = { name, type = "real", min = 0 }
        end
        return scalars
    end,
    tensors = function(p)
        local shape = "B, " .. table.concat(p.inner, ", ")
        local tensors = { { "output", role = "out", dtype = "f32", shape = shape, may_alias = true } }
        for _, name in ipairs(parameters(p, false)) do
            tensors[#tensors + 1] = { name, dtype = "f32", shape = shape }
        end
        return tensors
    end,
    check = trace,
    reference = function(plan, p)
        plan:loop {
            name = "fused",
            over = { "i < B * " .. table.concat(p.inner, " * ") },
            body = cuda "output.data[position] = ${value};" { value = trace(p) },
        }
    end,
}
