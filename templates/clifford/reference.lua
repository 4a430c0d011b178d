-- The formulas in float64, as loops. They take the blades and paths from algebra.lua, and work out every sign anew.
--
-- A loop reads an input NAME by `read_NAME(indices)`, which gives a Number, and writes one to an output by
-- `write_NAME(indices, number)`. The indices of multivectors are blade, row and feature, however they lie.
local algebra_of = require "clifford.algebra"
local cuda = require "lib.template"
local layout = require "clifford.layout"
local lists = require "lib.lists"
local numbers = require "clifford.numbers"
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

    // Of putting the vectors of one blade after those of another in order.
    __device__ int sign_of_sorting(u32 left, u32 right) {
        int swaps = 0;
        for (u32 greater = left >> 1; greater; greater >>= 1) swaps += count_bits(greater & right);
        return swaps % 2 ? -1 : 1;
    }
    __device__ int geometric_sign(u32 left, u32 right) { return sign_of_sorting(left, right) * metric(left & right); }
    __device__ int outer_sign(u32 left, u32 right) { return left & right ? 0 : sign_of_sorting(left, right); }
    __device__ int complement_sign(u32 mask) { return sign_of_sorting(mask, D - 1 - mask); }
    __device__ int join_sign(u32 left, u32 right) {
        const int complements = complement_sign(left) * complement_sign(right) * complement_sign(left ^ right);
        return complements * outer_sign(D - 1 - left, D - 1 - right);
    }

    // The blade that makes a term of blade j with blade i.
    __device__ int partner(int i, int j) { return numbers[masks[i] ^ masks[j] ^ ${complement}]; }

    // x[i] * y[j] adds to blade k, with a sign that may be 0.
    struct Term {
        int k, path, sign;

        __device__ Term(int i, int j) : k(partner(i, j)), sign(${kind}_sign(masks[i], masks[j])) {
            path = paths[(grade(i) * G + grade(k)) * G + grade(j)];
        }
    };

    // The linear map takes x[i] to blade k through a matrix: as it is, and then times the null vector or pseudoscalar.
    struct Map {
        int k, matrix, sign;

        __device__ Map(int i, int second) : k(i), matrix(second * G + grade(i)), sign(1) {
            const u32 left = ${degenerate} ? 1 : masks[i], right = ${degenerate} ? masks[i] : D - 1;
            if (second) k = numbers[left ^ right], sign = geometric_sign(left, right);
        }
    };

    template <class Blades> __device__ Number square_of_grade(const Blades& z, int g, i64 b, i64 o) {
        Number sum = 0;
        for (int k = 0; k < D; k++)
            if (grade(k) == g && metric(masks[k])) sum += metric(masks[k]) * z(k, b, o) * z(k, b, o);
        return sum;
    }

    // The slope of |square| for a grade. It has a kink only if the grade's blades differ in their metric.
    __device__ int side_of(int g, Number square) {
        bool positive = false, negative = false;
        for (int k = 0; k < D; k++)
            if (grade(k) == g) positive |= metric(masks[k]) > 0, negative |= metric(masks[k]) < 0;
        return positive && negative ? (square > 0) - (square < 0) : positive - negative;
    }
]=]

local LINEAR = cuda [[
    Number sum = k == 0 || ${all_biased} ? ${read_bias} : 0;
    for (int i = 0; i < D; i++)
        for (int second = 0; second < ${terms}; second++) {
            const Map map(i, second);
            for (int f = 0; f < F && map.sign && map.k == k; f++)
                sum += map.sign * read_x(i, b, f) * read_${weight}(map.matrix, f, o);
        }
    ${keep}
]]

local LINEAR_GRAD_X = cuda [[
    Number sum = ${start};
    for (int second = 0; second < ${terms}; second++) {
        const Map map(k, second);
        for (int o = 0; o < ${columns} && map.sign; o++)
            sum += map.sign * ${grad}(map.k, b, o) * read_${weight}(map.matrix, f, o);
    }
    write_grad_x(k, b, f, sum);
]]

local LINEAR_GRAD_WEIGHT = cuda [[
    Number sum = 0;
    for (int i = 0; i < D; i++) {
        const Map map(i, m / G);
        for (i64 b = 0; b < ${rows} && map.matrix == m && map.sign; b++)
            sum += map.sign * read_x(i, b, f) * ${grad}(map.k, b, o);
    }
    write_grad_${weight}(m, f, o, sum);
]]

local LINEAR_GRAD_BIAS = cuda [[
    Number sum = 0;
    for (int k = 0; k < (${all_biased} ? D : 1); k++)
        for (i64 b = 0; b < ${rows}; b++) sum += ${grad}(k, b, o);
    write_grad_${bias}(o, sum);
]]

local ACTIVATIONS = {
    cdf = "const Number factor = cdf_of(v), slope = normal_density(v);",
    sigmoid = "const Number factor = sigmoid(v), slope = factor * (1 - factor);",
    gelu = cuda [[
        const f64 c = sqrt(2 / 3.14159265358979323846);
        const Number hyperbolic = 2 * sigmoid(2 * c * (v + 0.044715 * v * v * v)) - 1;
        const Number factor = 0.5 * v * (1 + hyperbolic);
        const Number slope = 0.5 * (1 + hyperbolic + v * (1 - hyperbolic * hyperbolic) * c * (1 + 0.134145 * v * v));
    ]],
}

local GATE = "write_output(k, b, f, factor * read_x(k, b, f));"

local GATE_BACKWARD = cuda [[
    Number sum = factor * read_grad_output(k, b, f);
    for (int j = 0; j < D && k == 0; j++) sum += slope * read_grad_output(j, b, f) * read_x(j, b, f);
    write_grad_x(k, b, f, sum);
]]

local GATES = cuda [[ gates(0, b, f) = ${gate} ? cdf_of(read_x(0, b, f)) * cdf_of(${y}(0, b, f)) : 1; ]]

local PRODUCT = cuda [=[
    Number sum = 0;
    for (int i = 0; i < D; i++) {
        const int j = partner(i, k);
        const Term term(i, j);
        for (int f = ${first_f}; f < ${end_f} && term.sign; f++)
            sum += term.sign * gates(0, b, f) * read_x(i, b, f) * ${y}(j, b, f) * ${weight_of_term};
    }
    exact(k, b, o) = sum;
]=]

local SCALES = cuda [[
    bool null = true;
    for (int k = 0; k < D; k++) null &= grade(k) != g || !metric(masks[k]);
    Number sum = 0;
    for (int other = 0; other < G; other++)
        for (int o = 0; o < ${columns} && (other == g || ${joint}); o++)
            sum += magnitude(square_of_grade(exact, other, b, o));
    const Number mean = sum / ${columns};
    scales(0, b, g) = ${joint} ? inverse_root(mean < eps ? eps : mean) : null ? 1 : inverse_root(mean + eps);
]]

local PULLS = cuda [[
    Number dot = 0;
    for (int k = 0; k < D; k++)
        for (int o = 0; o < ${columns} && (grade(k) == g || ${joint}); o++)
            dot += read_grad_output(k, b, o) * exact(k, b, o);
    pulls(0, b, g) = ${joint} && !(scales(0, b, g) < 1 / sqrt(eps)) ? 0 : dot / ${columns};
]]

local THROUGH_NORM = cuda [[
    const Number pull = side_of(g, square_of_grade(exact, g, b, o)) * pulls(0, b, g);
    for (int k = 0; k < D; k++)
        if (grade(k) == g)
            exact(k, b, o) = scales(0, b, g) * (read_grad_output(k, b, o) - metric(masks[k]) * exact(k, b, o) * pull);
]]

local GRAD_FACTORS = cuda [[
    Number of_x[D] = {}, of_y[D] = {}, of_gate = 0;
    for (int i = 0; i < D; i++)
        for (int j = 0; j < D; j++) {
            const Term term(i, j);
            const Number left = read_x(i, b, f), right = ${y}(j, b, f);
            Number back = 0;
            for (int o = ${first_o}; o < ${end_o} && term.sign; o++)
                back += term.sign * exact(term.k, b, o) * ${weight_of_term};
            of_x[i] += back * gates(0, b, f) * right;
            of_y[j] += back * gates(0, b, f) * left;
            of_gate += back * left * right;
        }
    if (${gate}) {
        of_x[0] += of_gate * normal_density(read_x(0, b, f)) * cdf_of(${y}(0, b, f));
        of_y[0] += of_gate * cdf_of(read_x(0, b, f)) * normal_density(${y}(0, b, f));
    }
    for (int k = 0; k < D; k++) {
        ${keep}
    }
]]

local GRAD_WEIGHT = cuda [[
    Number sum = 0;
    for (int i = 0; i < D; i++)
        for (int j = 0; j < D; j++) {
            const Term term(i, j);
            for (i64 b = 0; b < ${rows} && term.sign && term.path == path; b++)
                sum += term.sign * gates(0, b, f) * read_x(i, b, f) * ${y}(j, b, f) *
                       exact(term.k, b, ${first_o} + o);
        }
    write_grad_weight(${place}, sum);
]]

local READER = cuda [[
    auto read_${name} = [&](${parameters}) {
        Number number = 0;
        ${loads}
        return number;
    };
]]

local WRITER = cuda [[
    auto write_${name} = [&](${parameters}, Number number) { ${name}(${index}) = ${dtype}(result_of(number)); };
]]

---Writes the loops of a reference. They index its buffers of Numbers as they do tensors.
---@class Reference
---@field plan Plan
---@field p Problem
---@field blades integer
---@field grades integer
---@field paths integer
---@field rows string
---@field views table<string, Text> the declarations of its buffers
local Reference = {}
Reference.__index = Reference

---@param name string
---@param planes integer
---@param columns integer
function Reference:buffer(name, planes, columns)
    local parts = numbers.are_dual(self.p) and 2 or 1
    self.plan:buffer(name .. "_buffer", "f64", parts * planes * layout.rows(self.p) * columns)
    self.views[name] = ("const View<Number, 3> %s{(Number*)%s_buffer, {%s * %d, %d, 1}};"):format(
        name, name, self.rows, columns, columns)
end

---Declares the reader or the writer of a tensor.
local function accessor(p, tensor)
    local indices, leading = lists.copy({ "i", "j", "k" }, 1, #tensor.shape), layout.indices(p, "b")
    local index = table.concat(indices, ", ")
    if tensor.spec.strided then indices, index = { "k", "b", "f" }, layout.order(p, "k", leading, "f") end
    if tensor.name == "scale" then indices, index = { "b", "g" }, table.concat(leading, ", ") .. ", g" end
    return (tensor.role == "in" and READER or WRITER) {
        name = tensor.name, dtype = tensor.dtype, index = index, parameters = "i64 " .. table.concat(indices, ", i64 "),
        loads = lists.map(numbers.parts(p, tensor.name), function(it)
            return ("%s(number) = %s(%s);"):format(it.part, it.tensor, index)
        end),
    }
end

---@param name string
---@param over table<integer, string|integer> each index, and then its bound
---@param body Text
function Reference:loop(name, over, body)
    local bounds, text = {}, {}
    for i = 1, #over, 2 do
        bounds[#bounds + 1] = over[i] .. " < " .. over[i + 1]
    end
    for used in pairs(cuda.identifiers(body)) do
        local tensor = used:match "^read_(.*)" or used:match "^write_(.*)"
        text[#text + 1] = tensor and accessor(self.p, self.p.tensors[tensor]) or self.views[used]
    end
    self.plan:loop { name = "reference_" .. name, over = bounds, body = { text, body } }
end

---The indices of all multivectors with so many features.
---@param feature string
---@param columns integer
---@return table
function Reference:every(feature, columns) return { "k", self.blades, "b", self.rows, feature, columns } end

local function linear_holes(self, prefix, columns)
    local p, bias = self.p, prefix .. "bias"
    return {
        weight = prefix .. "weight", bias = bias, read_bias = p.has[bias] and ("read_%s(o)"):format(bias) or 0,
        all_biased = p.bias_blades == "all", columns = columns, rows = self.rows, terms = p.maps == "all" and 2 or 1,
    }
end

---@param prefix string of the names of the tensors weight and bias
---@param keep string stores the `sum` at (k, b, o)
---@param columns integer
function Reference:linear(prefix, keep, columns)
    local holes = linear_holes(self, prefix, columns)
    holes.keep = keep
    self:loop("linear", self:every("o", columns), LINEAR(holes))
end

---Leaves a layer's `linear_x`. The tensor `hidden` receives it, or gives it to a backward op.
function Reference:linear_x()
    local p, every_element = self.p, self:every("f", self.p.F)
    self:buffer("linear_x", self.blades, p.F)
    if p.has.hidden and p.has.grad_output then
        return self:loop("saved_hidden", every_element, "linear_x(k, b, f) = read_hidden(k, b, f);")
    end
    self:linear("linear_", "linear_x(k, b, o) = sum;", p.F)
    if p.has.hidden then self:loop("hidden", every_element, "write_hidden(k, b, f, linear_x(k, b, f));") end
end

---@param prefix string
---@param grad string the gradient of its output
---@param start string what grad_x gets besides
---@param columns integer
function Reference:linear_backward(prefix, grad, start, columns)
    local has, holes = self.p.has, linear_holes(self, prefix, columns)
    holes.grad, holes.start = grad, start
    if has.grad_x then self:loop("linear_grad_x", self:every("f", self.p.F), LINEAR_GRAD_X(holes)) end
    if has["grad_" .. holes.weight] then
        local over = { "m", self.p.tensors[holes.weight].shape[1], "f", "F", "o", columns }
        self:loop("linear_grad_weight", over, LINEAR_GRAD_WEIGHT(holes))
    end
    if has["grad_" .. holes.bias] then self:loop("linear_grad_bias", { "o", columns }, LINEAR_GRAD_BIAS(holes)) end
end

local function gate(self, body)
    local activation = ACTIVATIONS[self.p.activation]
    self:loop("gate", self:every("f", self.p.F), { "const Number v = read_x(0, b, f);", activation, body })
end

function Reference:gate() gate(self, GATE) end

function Reference:gate_backward() gate(self, GATE_BACKWARD) end

---Normalizes `exact`, and leaves its `scales`.
local function normalize(self, columns)
    self:buffer("scales", 1, self.grades)
    self:loop("scales", { "b", self.rows, "g", self.grades }, SCALES { columns = columns, joint = self.p.joint })
    self:loop("normalize", self:every("o", columns), "exact(k, b, o) *= scales(0, b, grade(k));")
end

---Replaces a normalized `exact` by the gradient of what it was before.
local function normalize_backward(self, columns)
    self:buffer("pulls", 1, self.grades)
    self:loop("pulls", { "b", self.rows, "g", self.grades }, PULLS { columns = columns, joint = self.p.joint })
    self:loop("through_norm", { "b", self.rows, "g", self.grades, "o", columns }, THROUGH_NORM)
end

local function norm_of_x(self)
    self:buffer("exact", self.blades, self.p.F)
    self:loop("x", self:every("f", self.p.F), "exact(k, b, f) = read_x(k, b, f);")
    normalize(self, self.p.F)
end

function Reference:norm()
    norm_of_x(self)
    self:loop("output", self:every("f", self.p.F), "write_output(k, b, f, exact(k, b, f));")
end

function Reference:norm_backward()
    norm_of_x(self)
    normalize_backward(self, self.p.F)
    self:loop("grad_x", self:every("f", self.p.F), "write_grad_x(k, b, f, exact(k, b, f));")
end

local function product_holes(self, y, connected)
    local p = self.p
    return {
        y = y, gate = p.gate, columns = connected and p.Fo or p.F, rows = self.rows,
        first_f = connected and 0 or "o", end_f = connected and "F" or "o + 1",
        first_o = connected and 0 or "f", end_o = connected and "Fo" or "f + 1",
        weight_of_term = connected and "read_weight(term.path, f, o)"
            or p.has.weight and "read_weight(f, term.path)" or 1,
        place = connected and "path, f, o" or "f, path",
    }
end

---Leaves `gates`, the output as `exact`, and its `scales`. Those two come from the tensors if they are `saved`.
local function evaluate(self, holes, saved)
    local every_element = self:every("o", holes.columns)
    self:buffer("gates", 1, self.p.F)
    self:buffer("exact", self.blades, holes.columns)
    self:loop("gates", { "b", self.rows, "f", "F" }, GATES(holes))
    if saved then
        self:buffer("scales", 1, self.grades)
        self:loop("saved_output", every_element, "exact(k, b, o) = read_output(k, b, o);")
        self:loop("saved_scale", { "b", self.rows, "g", self.grades }, "scales(0, b, g) = read_scale(b, g);")
    else
        self:loop("product", every_element, PRODUCT(holes))
        if self.p.normalize then normalize(self, holes.columns) end
    end
    return every_element
end

---@param y string what gives the right factor
---@param connected boolean
function Reference:product(y, connected)
    local every_element = evaluate(self, product_holes(self, y, connected), false)
    self:loop("output", every_element, "write_output(k, b, o, exact(k, b, o));")
    if self.p.has.scale then
        self:loop("scale", { "b", self.rows, "g", self.grades }, "write_scale(b, g, scales(0, b, g));")
    end
end

---@param y string
---@param connected boolean
---@param keep Text? stores `of_x[k]` and `of_y[k]`, the factors' gradients at (k, b, f), if not as grad_x and grad_y
function Reference:product_backward(y, connected, keep)
    local has, holes = self.p.has, product_holes(self, y, connected)
    local every_element = evaluate(self, holes, has.scale)
    if self.p.normalize then
        normalize_backward(self, holes.columns)
    else
        self:loop("grad_product", every_element, "exact(k, b, o) = read_grad_output(k, b, o);")
    end
    holes.keep = keep or {
        has.grad_x and "write_grad_x(k, b, f, of_x[k]);" or {}, has.grad_y and "write_grad_y(k, b, f, of_y[k]);" or {},
    }
    self:loop("grad_factors", { "b", self.rows, "f", "F" }, GRAD_FACTORS(holes))
    if has.grad_weight then
        local over = { "path", self.paths, "f", "F", "o", connected and "Fo" or 1 }
        self:loop("grad_weight", over, GRAD_WEIGHT(holes))
    end
end

---@param plan Plan
---@return Reference
return function(plan)
    signature.need_an_output(plan.p)
    local p, algebra, by_mask, paths = plan.p, algebra_of(plan.p), {}, {}
    local grades = #algebra.grades
    for k, blade in ipairs(algebra.blades) do
        by_mask[blade.mask + 1] = k - 1
    end
    for n = 1, grades * grades * grades do
        paths[n] = 0
    end
    for n, path in ipairs(algebra.paths) do
        paths[(path.left * grades + path.result) * grades + path.right + 1] = n - 1
    end
    numbers.include(plan, "f64")
    plan:include(ALGEBRA {
        blades = #algebra.blades, grades = grades, squares = table.concat(algebra.squares, ", "),
        masks = lists.spelled(algebra.blades, function(blade) return blade.mask end),
        numbers = table.concat(by_mask, ", "), paths = table.concat(paths, ", "), kind = p.kind,
        complement = p.kind == "join" and #algebra.blades - 1 or 0, degenerate = p.r > 0,
    })
    return setmetatable({
        plan = plan, p = p, blades = #algebra.blades, grades = grades, paths = #algebra.paths, views = {},
        rows = table.concat(layout.axes(p), " * "),
    }, Reference)
end
