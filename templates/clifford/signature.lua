-- The declarations that the Clifford ops are put together from.
local algebra_of = require "clifford.algebra"
local errors = require "lib.errors"
local expr = require "lib.expr"
local layout = require "clifford.layout"
local lists = require "lib.lists"
local numbers = require "clifford.numbers"

local signature = {}

local MAX_ROWS, MAX_FEATURES = (1 << 31) - 1024, 1 << 24 -- rows are counted in 32 bits, up to the end of a tile
local MAX_STRIDE = (1 << 38) - 1 -- of TMA
local MAX_ROUNDED_ROWS = 1 << 30 -- of several axes, each of which a launch may raise to the end of its bucket

local function vectors(name, default, square)
    return { name, type = "int", default = default, min = 0, max = 5, doc = "basis vectors that square to " .. square }
end

---@type table<string, AttributeSpec>
local ATTRIBUTES = {
    gate = { "gate", type = "bool", default = true, doc = "scale each factor by the normal CDF of its scalar blade" },
    normalize = { "normalize", type = "bool", default = true, doc = "divide each grade of each row by its RMS" },
    bias_blades = { "bias_blades", type = "choice", values = { "scalar", "all" }, default = "scalar" },
    tf32 = {
        "tf32", type = "bool", default = false, when = function(p) return p.dtype == "f32" end,
        doc = "round the operands of matrix products to tf32, for the tensor cores",
    },
    kind = {
        "kind", type = "choice", values = { "geometric", "outer", "join" }, default = "geometric", doc = "of product",
    },
    maps = {
        "maps", type = "choice", values = { "grades", "all" }, default = "grades",
        doc = "the projections on the grades, or also their products with the null vector or the pseudoscalar",
    },
    activation = {
        "activation", type = "choice", values = { "cdf", "gelu", "sigmoid" }, default = "cdf",
        doc = "of the scalar blade, which scales all blades",
    },
    joint = { "joint", type = "bool", default = false, doc = "one scale for all grades, with eps as a floor" },
    fc = {
        "fc", type = "bool", doc = "whether weight is that of fc_product",
        default = function(_, given) return given.weight ~= nil and #given.weight.shape == 3 end,
    },
}

local function never() return false end

---Every op takes all of these, so that one string can describe a whole network. Those that it does not `use` are
---left out of its keys.
---@param used string[]
---@return AttributeSpec[]
function signature.attributes(used)
    local list = {
        { "dtype", type = "dtype", values = { "f32", "bf16", "f16", "f64" } },
        vectors("p", 3, "1"), vectors("q", 0, "-1"), vectors("r", 0, "0"),
        { "blades", type = "choice", values = { "first", "last" }, default = "first", doc = "[D,B,F] or [...,F,D]" },
        {
            "axes", type = "int", default = 1, min = 1, max = 6, doc = "before the features, where blades are last",
            shown = function(given) return given.x and math.min(math.max(#given.x.shape - 2, 1), 6) end,
            when = function(p) return p.blades == "last" end,
        },
    }
    local uses = {}
    for _, name in ipairs(used) do
        uses[name] = true
    end
    for name, spec in pairs(ATTRIBUTES) do
        local idle = setmetatable({ when = never, doc = "has no effect here" }, { __index = spec })
        list[#list + 1] = uses[name] and spec or name ~= "fc" and idle or nil
    end
    return list
end

-- Where a grade has few numbers in a row, a small eps makes the norm a step function, which no check could pass.
---@type AttributeSpec[]
signature.scalars = {
    { "eps", type = "real", default = 1e-6, min = 0, ragged = 0.5, doc = "added to each mean square" },
}

---For an op that has no Fo.
---@param p Problem
---@return DimSpec[]
function signature.pointwise_dims(p)
    local dims = {
        { "B", dynamic = true, max = MAX_ROWS, default = 4096, ragged = 139, batch = true, doc = "rows of the batch" },
    }
    for axis, name in ipairs(layout.axes(p)) do
        dims[axis] = dims[axis] or { name, dynamic = true, max = MAX_ROWS, default = 2, ragged = axis == 2 and 3 or 2 }
    end
    table.insert(dims, { "F", min = 1, max = MAX_FEATURES, like = "Fo", default = 512, doc = "features" })
    return dims
end

---@param p Problem
---@return DimSpec[]
function signature.dims(p)
    local outputs = { "Fo", min = 1, max = MAX_FEATURES, like = "F", default = 512, doc = "output features" }
    return lists.join(signature.pointwise_dims(p), { outputs })
end

---Whether the op multiplies multivectors, as the products and the layer do.
---@param p Problem
---@return boolean
function signature.has_product(p) return p.has.y or p.has.linear_weight or false end

---Declares the tensors of an op, and of its backward twin.
---@class Declarations
---@field p Problem
---@field algebra Algebra
---@field [integer] TensorSpec
local Declarations = {}
Declarations.__index = Declarations

---@param spec TensorSpec
---@param options table? further fields of it
function Declarations:add(spec, options)
    for field, value in pairs(options or {}) do
        spec[field] = value
    end
    table.insert(self, spec)
end

---@param name string
---@param features string a dimension
---@param options table?
function Declarations:multivectors(name, features, options)
    local blades = #self.algebra.blades
    self:add({
        name, shape = layout.order(self.p, blades, layout.axes(self.p), features), vector = true, strided = true,
        max_stride = MAX_STRIDE, shape_note = ("for the %d blades of %s"):format(blades, self.algebra.name),
        broadcast = self.p.blades == "last",
    }, options)
end

---@param connected boolean a matrix for each path, and not a number for each feature and path
function Declarations:product_weight(connected)
    local paths = #self.algebra.paths
    self:add {
        "weight", shape = (connected and "%d, F, Fo" or "F, %d"):format(paths), optional = not connected,
        vector = not connected, shape_note = ("for the %d paths of %s"):format(paths, self.algebra.name),
    }
end

---@param prefix string
---@param features string the dimension of its output
function Declarations:linear_parameters(prefix, features)
    local p, count = self.p, self.algebra.maps[self.p.maps].count
    if p.maps == "all" and p.r > 1 then errors.refuse("maps=all has r=%d; expected one null vector or none", p.r) end
    self:add {
        prefix .. "weight", shape = ("%d, F, %s"):format(count, features),
        shape_note = ("for the %d %s of %s"):format(count, p.maps == "all" and "maps" or "grades", self.algebra.name),
    }
    self:add { prefix .. "bias", shape = features, optional = true }
end

---@param role "in"|"out"
function Declarations:scale(role)
    self:add {
        "scale", shape = table.concat(layout.axes(self.p), ", ") .. ", " .. #self.algebra.grades, role = role,
        dtype = "f32", optional = true,
        doc = "what the norm multiplied each grade by: saved for the backward op",
    }
end

---Adds output and scale as inputs of a backward op.
function Declarations:saved_output()
    self:multivectors("output", "Fo", { optional = true, doc = "saved by the forward op, with scale" })
    self:scale "in"
end

---@param role "in"|"out"
function Declarations:hidden(role)
    self:multivectors("hidden", "F", { role = role, optional = true, doc = "linear(x): saved for the backward op" })
end

local function shaped_like(input, prefix)
    return {
        prefix .. input[1], shape = input.shape, shape_note = input.shape_note, optional = true,
        strided = input.strided, max_stride = input.max_stride, vector = input.strided, broadcast = input.broadcast,
    }
end

---Adds grad_output, and a gradient for each tensor so far.
---@param features string
function Declarations:gradients(features)
    local inputs = table.move(self, 1, #self, 1, {})
    self:multivectors("grad_output", features)
    for _, input in ipairs(inputs) do
        self:add(shaped_like(input, "grad_"), { role = "out" })
    end
end

---Saved work, which a backward op may take besides the tensors that it follows from.
signature.SAVED = { "output", "scale", "hidden" }

---Besides those that an op declares, it takes a tangent of each input.
---@param declare fun(t: Declarations, p: Problem)
---@return fun(p: Problem): TensorSpec[]
function signature.tensors(declare)
    return function(p)
        local declarations = setmetatable({ p = p, algebra = algebra_of(p) }, Declarations)
        declare(declarations, p)
        for _, spec in ipairs(lists.copy(declarations)) do
            if spec.role ~= "out" and not lists.has(signature.SAVED, spec[1]) then
                declarations:add(shaped_like(spec, "tangent_"), { doc = "with any tangent, outputs are tangents" })
            end
        end
        return declarations
    end
end

local function check_rows(op, p)
    local axes, rounded = layout.axes(p), 1.0
    for _, name in ipairs(axes) do
        rounded = rounded * expr.ceil_pow2(p[name]) --[[@as integer]]
    end
    if #axes > 1 and rounded > MAX_ROUNDED_ROWS then
        errors.refuse("%s: the leading axes, rounded up to powers of two, have %.0f rows; expected at most %d", op,
            rounded, MAX_ROUNDED_ROWS)
    end
end

local function check_tangents(op, p)
    for name, present in pairs(p.has) do
        local input = present and name:match "^tangent_(.*)"
        if input and not p.has[input] then errors.refuse("%s: %s needs a %s", op, name, input) end
        if present and p.has.grad_output and lists.has(signature.SAVED, name) and numbers.are_dual(p) then
            errors.refuse("%s: a call with tangents takes no saved work, but %s is given", op, name)
        end
    end
end

---Refuses tensors that do not go together.
---@param op string
---@return fun(p: Problem)
function signature.check(op)
    return function(p)
        check_rows(op, p)
        check_tangents(op, p)
        if p.has.grad_weight and not p.has.weight then errors.refuse("%s: grad_weight needs a weight", op) end
        if (p.has.scale or p.has.grad_output and p.has.output) and not p.normalize then
            errors.refuse("%s: with normalize=false there is no scale, and no use in saving the output", op)
        end
        if p.has.scale and p.dtype == "f64" then errors.refuse("%s: scale is f32, so f64 saves none", op) end
        if p.has.grad_output and not p.has.scale ~= not p.has.output then
            errors.refuse("%s: output and scale are saved together, but only one is given", op)
        end
    end
end

---The start of a backward op: all that it shares with the forward one.
---@param forward table
---@param name string the forward op's
---@return table
function signature.twin(forward, name)
    return {
        api = forward.api, doc = "The gradients of " .. name, check = signature.check(name .. "_backward"),
        attributes = forward.attributes, scalars = forward.scalars, dims = forward.dims,
        sample = forward.sample, tolerance = forward.tolerance, cost = forward.cost,
    }
end

---Refuses a backward op that has nothing to compute. Its signature can be listed all the same.
---@param p Problem
function signature.need_an_output(p)
    local names = {}
    for name, tensor in pairs(p.tensors) do
        if tensor.role == "out" and tensor.present then return end
        names[#names + 1] = tensor.role == "out" and name or nil
    end
    errors.refuse("a backward op is asked for no gradient; expected some of %s", table.concat(names, ", "))
end

return signature
