-- The formulas in float64, as loops. They take the blades and paths from algebra.lua, and work out every sign anew.
local algebra_of = require "clifford.algebra"
local cuda = require "lib.template"
local lists = require "lib.lists"
local signature = require "clifford.signature"

local ALGEBRA = cuda [=[
    constexpr int D = ${blades}, G = ${grades};
    __device__ const u8 masks[D] = {${masks}};
    __device__ const i8 squares[G] = {${squares}};
    __device__ const u8 numbers[D] = {${numbers}};  // of the blades, by mask
    __device__ const u8 paths[G * G * G] = {${paths}};

    __device__ int grade(int k) { return count_bits(masks[k]); }

    __device__ int metric(u32 mask) {
        int product = 1;
        for (int v = 0; v < G - 1; v++) product *= mask >> v & 1 ? squares[v] : 1;
        return product;
    }

    // x[i] * y[j] adds to blade k, with a sign that may be 0.
    struct Term {
        int k, path, sign;

        __device__ Term(int i, int j) : k(numbers[masks[i] ^ masks[j]]) {
            int swaps = 0;
            for (u32 greater = masks[i] >> 1; greater; greater >>= 1) swaps += count_bits(greater & masks[j]);
            path = paths[(grade(i) * G + grade(k)) * G + grade(j)];
            sign = (swaps % 2 ? -1 : 1) * metric(masks[i] & masks[j]);
        }
    };

    __device__ f64 cdf(f64 v) { return 0.5 * erfc(-v / sqrt(2.0)); }
    __device__ f64 density(f64 v) { return exp(-v * v / 2) / sqrt(2 * 3.14159265358979323846); }

    template <class Blades> __device__ f64 square_of_grade(const Blades& z, int g, i64 b, i64 o) {
        f64 sum = 0;
        for (int k = 0; k < D; k++)
            if (grade(k) == g && metric(masks[k])) sum += metric(masks[k]) * f64(z(k, b, o)) * f64(z(k, b, o));
        return sum;
    }
]=]

local LINEAR = cuda [[
    f64 sum = has_${bias} && (k == 0 || ${all_biased}) ? f64(${bias}(o)) : 0;
    for (int f = 0; f < F; f++) sum += f64(x(k, b, f)) * f64(${weight}(grade(k), f, o));
    ${output}(k, b, o) = ${type}(sum);
]]

local LINEAR_GRAD_X = cuda [[
    f64 sum = ${start};
    for (int o = 0; o < ${columns}; o++) sum += f64(${grad}(k, b, o)) * f64(${weight}(grade(k), f, o));
    grad_x(k, b, f) = dtype(sum);
]]

local LINEAR_GRAD_WEIGHT = cuda [[
    f64 sum = 0;
    for (int k = 0; k < D; k++)
        for (i64 b = 0; b < B && grade(k) == g; b++) sum += f64(x(k, b, f)) * f64(${grad}(k, b, o));
    grad_${weight}(g, f, o) = dtype(sum);
]]

local LINEAR_GRAD_BIAS = cuda [[
    f64 sum = 0;
    for (int k = 0; k < (${all_biased} ? D : 1); k++)
        for (i64 b = 0; b < B; b++) sum += f64(${grad}(k, b, o));
    grad_${bias}(o) = dtype(sum);
]]

local GATES = cuda [[ gates(0, b, f) = ${gate} ? cdf(f64(x(0, b, f))) * cdf(f64(${y}(0, b, f))) : 1; ]]

local KEEP_GRADIENTS = cuda [[
    if (has_grad_x) grad_x(k, b, f) = dtype(of_x[k]);
    if (has_grad_y) grad_y(k, b, f) = dtype(of_y[k]);
]]

local PRODUCT = cuda [=[
    f64 sum = 0;
    for (int i = 0; i < D; i++) {
        const int j = numbers[masks[i] ^ masks[k]];
        const Term term(i, j);
        for (int f = ${first_f}; f < ${end_f} && term.sign; f++)
            sum += term.sign * gates(0, b, f) * f64(x(i, b, f)) * f64(${y}(j, b, f)) * ${weight_of_term};
    }
    exact(k, b, o) = sum;
]=]

local NORMALIZE = cuda [[
    bool null = true;
    for (int k = 0; k < D; k++) null &= grade(k) != g || !metric(masks[k]);
    f64 sum = 0;
    for (int o = 0; o < ${columns}; o++) sum += fabs(square_of_grade(exact, g, b, o));
    scales(0, b, g) = null ? 1 : 1 / sqrt(sum / ${columns} + eps);
    for (int k = 0; k < D; k++)
        for (int o = 0; o < ${columns} && grade(k) == g; o++) exact(k, b, o) *= scales(0, b, g);
]]

local THROUGH_NORM = cuda [[
    f64 dot = 0;
    for (int k = 0; k < D; k++)
        for (int o = 0; o < ${columns} && grade(k) == g; o++) dot += f64(grad_output(k, b, o)) * exact(k, b, o);
    for (int o = 0; o < ${columns}; o++) {
        const f64 square = square_of_grade(exact, g, b, o), side = (square > 0) - (square < 0);
        for (int k = 0; k < D; k++)
            if (grade(k) == g)
                exact(k, b, o) = scales(0, b, g) * (f64(grad_output(k, b, o)) -
                                                    side * metric(masks[k]) * exact(k, b, o) * dot / ${columns});
    }
]]

local GRAD_FACTORS = cuda [[
    f64 of_x[D] = {}, of_y[D] = {}, of_gate = 0;
    for (int i = 0; i < D; i++)
        for (int j = 0; j < D; j++) {
            const Term term(i, j);
            const f64 left = f64(x(i, b, f)), right = f64(${y}(j, b, f));
            f64 back = 0;
            for (int o = ${first_o}; o < ${end_o} && term.sign; o++)
                back += term.sign * exact(term.k, b, o) * ${weight_of_term};
            of_x[i] += back * gates(0, b, f) * right;
            of_y[j] += back * gates(0, b, f) * left;
            of_gate += back * left * right;
        }
    if (${gate}) {
        of_x[0] += of_gate * density(f64(x(0, b, f))) * cdf(f64(${y}(0, b, f)));
        of_y[0] += of_gate * cdf(f64(x(0, b, f))) * density(f64(${y}(0, b, f)));
    }
    for (int k = 0; k < D; k++) {
        ${keep}
    }
]]

local GRAD_WEIGHT = cuda [[
    f64 sum = 0;
    for (int i = 0; i < D; i++)
        for (int j = 0; j < D; j++) {
            const Term term(i, j);
            for (i64 b = 0; b < B && term.sign && term.path == path; b++)
                sum += term.sign * gates(0, b, f) * f64(x(i, b, f)) * f64(${y}(j, b, f)) *
                       exact(term.k, b, ${first_o} + o);
        }
    grad_weight(${place}) = dtype(sum);
]]

---Writes the loops of a reference. They index its f64 buffers as they do tensors.
---@class Reference
---@field plan Plan
---@field p Problem
---@field blades integer
---@field grades integer
---@field paths integer
---@field views Text[]
local Reference = {}
Reference.__index = Reference

---@param name string
---@param planes integer
---@param columns integer
function Reference:buffer(name, planes, columns)
    self.plan:buffer(name .. "_buffer", "f64", planes * self.p.B * columns)
    local view = ("const View<f64, 3> %s{%s_buffer, {B * %d, %d, 1}};"):format(name, name, columns, columns)
    table.insert(self.views, { name, view })
end

---@param name string
---@param over table<integer, string|integer> each index, and then its bound
---@param body Text
function Reference:loop(name, over, body)
    local bounds, text, names = {}, {}, cuda.identifiers(body)
    for i = 1, #over, 2 do
        bounds[#bounds + 1] = over[i] .. " < " .. over[i + 1]
    end
    for _, view in ipairs(self.views) do
        text[#text + 1] = names[view[1]] and view[2] or nil
    end
    self.plan:loop { name = "reference_" .. name, over = bounds, body = { text, body } }
end

local function linear_holes(p, prefix, columns)
    return {
        weight = prefix .. "weight", bias = prefix .. "bias", all_biased = p.bias_blades == "all", columns = columns,
    }
end

---@param prefix string of the names of the tensors weight and bias
---@param output string
---@param type string its dtype
---@param columns integer
function Reference:linear(prefix, output, type, columns)
    local holes = linear_holes(self.p, prefix, columns)
    holes.output, holes.type = output, type
    self:loop("linear", { "k", self.blades, "b", "B", "o", columns }, LINEAR(holes))
end

---Leaves a layer's `linear_x`. The tensor `hidden` receives it, or gives it to a backward op.
function Reference:linear_x()
    local p, every_element = self.p, { "k", self.blades, "b", "B", "f", "F" }
    self:buffer("linear_x", self.blades, p.F)
    if p.has.hidden and p.has.grad_output then
        return self:loop("saved_hidden", every_element, "linear_x(k, b, f) = f64(hidden(k, b, f));")
    end
    self:linear("linear_", "linear_x", "f64", p.F)
    if p.has.hidden then self:loop("hidden", every_element, "hidden(k, b, f) = dtype(linear_x(k, b, f));") end
end

---@param prefix string
---@param grad string the gradient of its output
---@param start string what grad_x gets besides
---@param columns integer
function Reference:linear_backward(prefix, grad, start, columns)
    local has, holes = self.p.has, linear_holes(self.p, prefix, columns)
    holes.grad, holes.start = grad, start
    if has.grad_x then self:loop("linear_grad_x", { "k", self.blades, "b", "B", "f", "F" }, LINEAR_GRAD_X(holes)) end
    if has["grad_" .. holes.weight] then
        self:loop("linear_grad_weight", { "g", self.grades, "f", "F", "o", columns }, LINEAR_GRAD_WEIGHT(holes))
    end
    if has["grad_" .. holes.bias] then self:loop("linear_grad_bias", { "o", columns }, LINEAR_GRAD_BIAS(holes)) end
end

local function product_holes(p, y, connected)
    return {
        y = y, gate = p.gate, columns = connected and p.Fo or p.F,
        first_f = connected and 0 or "o", end_f = connected and "F" or "o + 1",
        first_o = connected and 0 or "f", end_o = connected and "Fo" or "f + 1",
        weight_of_term = connected and "f64(weight(term.path, f, o))"
            or p.has.weight and "f64(weight(f, term.path))" or 1,
        place = connected and "path, f, o" or "f, path",
    }
end

---Leaves `gates`, the output as `exact`, and its `scales`. Those two come from the tensors if they are `saved`.
function Reference:evaluate(holes, saved)
    local every_element = { "k", self.blades, "b", "B", "o", holes.columns }
    local every_grade = { "b", "B", "g", self.grades }
    self:buffer("gates", 1, self.p.F)
    self:buffer("exact", self.blades, holes.columns)
    self:buffer("scales", 1, self.grades)
    self:loop("gates", { "b", "B", "f", "F" }, GATES(holes))
    if saved then
        self:loop("saved_output", every_element, "exact(k, b, o) = f64(output(k, b, o));")
        self:loop("saved_scale", every_grade, "scales(0, b, g) = scale(b, g);")
    else
        self:loop("product", every_element, PRODUCT(holes))
        if self.p.normalize then self:loop("normalize", every_grade, NORMALIZE(holes)) end
    end
    return every_element, every_grade
end

---@param y string the right factor
---@param connected boolean
function Reference:product(y, connected)
    local every_element, every_grade = self:evaluate(product_holes(self.p, y, connected), false)
    self:loop("output", every_element, "output(k, b, o) = dtype(exact(k, b, o));")
    if self.p.has.scale then self:loop("scale", every_grade, "scale(b, g) = f32(scales(0, b, g));") end
end

---@param y string
---@param connected boolean
---@param keep Text? stores `of_x[k]` and `of_y[k]`, the factors' gradients at (k, b, f), if not as grad_x and grad_y
function Reference:product_backward(y, connected, keep)
    local holes = product_holes(self.p, y, connected)
    local every_element, every_grade = self:evaluate(holes, self.p.has.scale)
    if self.p.normalize then
        self:loop("through_norm", every_grade, THROUGH_NORM(holes))
    else
        self:loop("grad_product", every_element, "exact(k, b, o) = f64(grad_output(k, b, o));")
    end
    holes.keep = keep or KEEP_GRADIENTS
    self:loop("grad_factors", { "b", "B", "f", "F" }, GRAD_FACTORS(holes))
    if self.p.has.grad_weight then
        local over = { "path", self.paths, "f", "F", "o", connected and "Fo" or 1 }
        self:loop("grad_weight", over, GRAD_WEIGHT(holes))
    end
end

---@param plan Plan
---@return Reference
return function(plan)
    signature.need_an_output(plan.p)
    local algebra, numbers, paths = algebra_of(plan.p), {}, {}
    local grades = #algebra.grades
    for k, blade in ipairs(algebra.blades) do
        numbers[blade.mask + 1] = k - 1
    end
    for n = 1, grades * grades * grades do
        paths[n] = 0
    end
    for n, path in ipairs(algebra.paths) do
        paths[(path.left * grades + path.result) * grades + path.right + 1] = n - 1
    end
    plan:include(ALGEBRA {
        blades = #algebra.blades, grades = grades, squares = table.concat(algebra.squares, ", "),
        masks = lists.spelled(algebra.blades, function(blade) return blade.mask end),
        numbers = table.concat(numbers, ", "), paths = table.concat(paths, ", "),
    })
    return setmetatable({
        plan = plan, p = plan.p, blades = #algebra.blades, grades = grades, paths = #algebra.paths, views = {},
    }, Reference)
end
