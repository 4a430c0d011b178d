-- An algebra as CUDA: its tables, its product and that product's gradient, the gate and the norm, all for
-- one feature of one row.
local algebra_of = require "clifford.algebra"
local cuda = require "lib.template"
local lists = require "lib.lists"

local ALGEBRA = cuda [[
    // ${name} has D blades in G grades, and P paths. A plane is the terms of one blade on one path.
    constexpr u32 D = ${blades}, G = ${grades}, P = ${paths};
    ${tables}

    using Blades = ${number}[D];

    ${walks}

    // The product is bilinear, so the gates of both factors come down to one number.
    struct Gate {
        static constexpr bool on = ${gate};
        ${number} of_x = 1, of_y = 1;

        static __device__ __forceinline__ ${number} cdf(${number} v) { return ${cdf}; }
        static __device__ __forceinline__ ${number} density(${number} v) { return ${density}; }

        __device__ __forceinline__ void open(${number} x0, ${number} y0) {
            if (on) of_x = cdf(x0), of_y = cdf(y0);
        }
        __device__ __forceinline__ ${number} value() const { return of_x * of_y; }
        __device__ __forceinline__ void backward(${number} grad, ${number} x0, ${number} y0, ${number}& grad_x0,
                                                 ${number}& grad_y0) const {
            if (on) grad_x0 += grad * of_y * density(x0), grad_y0 += grad * of_x * density(y0);
        }
    };

    // What one feature adds to the norm of each grade.
    struct Squares {
        ${number} of[G];

        __device__ __forceinline__ void measure(const Blades& z) {
            #pragma unroll
            for (u32 g = 0; g < G; g++) of[g] = 0;
            #pragma unroll
            for (u32 k = 0; k < D; k++)
                if (metric(k)) of[grade_of(k)] += metric(k) * z[k] * z[k];
        }
        __device__ __forceinline__ void add_to(${number}* sums) const {
            #pragma unroll
            for (u32 g = 0; g < G; g++) sums[g] += ${abs}(of[g]);
        }
        // Half the derivative of what it adds by blade k, which is z, times `factor`.
        __device__ __forceinline__ ${number} slope(u32 k, ${number} z, ${number} factor) const {
            const ${number} square = metric(k) * of[grade_of(k)];
            if (!metric(k)) return 0;
            return factor * (signs_of(grade_of(k)) < 2 || square > 0 ? z : square < 0 ? -z : 0);
        }
    };

    __device__ __forceinline__ ${number} scale_of(u32 grade, ${number} mean_square, ${number} eps) {
        return signs_of(grade) ? ${inverse_root}(mean_square + eps) : 1;
    }
]]

local WALKS = cuda [[
    // Calls visit(blade, first, planes) with the planes of ${which} of x * y, which are numbered from `first`.
    template <class Visit> __device__ __forceinline__ void ${name}(const Blades& x, const Blades& y, Visit visit) {
        ${forward}
    }

    // The same, where `visit` replaces each plane by its gradient. Adds those of x and y.
    template <class Visit> __device__ __forceinline__ void ${name}(const Blades& x, const Blades& y, Visit visit,
                                                                      Blades& grad_x, Blades& grad_y) {
        ${backward}
    }
]]

local TABLE = cuda [[
    __device__ constexpr int ${name}(u32 n) {
        constexpr i8 table[] = {${values}};
        return table[n];
    }
]]

local BLADE = cuda [[
    {  // ${name}
        ${number} planes[] = {
            ${planes}
        };
        visit(${blade}, ${first}, planes);
        ${gradients}
    }
]]

local SPELLINGS = {
    f32 = {
        abs = "fabsf", inverse_root = "inverse_sqrt", cdf = "precise_normal_cdf(v)",
        density = "0.398942280f * quick_exp2(-0.721347520f * v * v)",
    },
    Number = { abs = "magnitude", inverse_root = "inverse_root", cdf = "cdf_of(v)", density = "normal_density(v)" },
}

local arithmetic = {}

---A plane as a CUDA expression.
---@param plane Plane
---@param product string a format, for the numbers of a term's two blades
---@return string
function arithmetic.sum(plane, product)
    local text = ""
    for _, term in ipairs(plane.terms) do
        text = text .. (term.sign < 0 and " - " or " + ") .. product:format(term.left, term.right)
    end
    return (text:gsub("^ %+ ", ""):gsub("^ %- ", "-"))
end

local function blade_code(blade, k, number, with_gradients)
    local planes, gradients = {}, {}
    for n, plane in ipairs(blade.planes) do
        planes[n] = arithmetic.sum(plane, "x[%d] * y[%d]") .. ","
        for _, term in ipairs(with_gradients and plane.terms or {}) do
            local add = ("%s= planes[%d]"):format(term.sign < 0 and "-" or "+", n - 1)
            gradients[#gradients + 1] = ("grad_x[%d] %s * y[%d], grad_y[%d] %s * x[%d];"):format(
                term.left, add, term.right, term.right, add, term.left)
        end
    end
    return BLADE {
        name = blade.name, blade = k, first = blade.planes[1].number, planes = planes, gradients = gradients,
        number = number,
    }
end

---Functions like each_blade, for the blades from `first` to `last`.
---@param algebra Algebra
---@param number "f32"|"Number"
---@param range {name: string, first: integer, last: integer}
---@return Text
function arithmetic.walks(algebra, number, range)
    local forward, backward = {}, {}
    for k = range.first, range.last do
        table.insert(forward, blade_code(algebra.blades[k + 1], k, number, false))
        table.insert(backward, blade_code(algebra.blades[k + 1], k, number, true))
    end
    local which = ("blades %d to %d"):format(range.first, range.last)
    return WALKS { name = range.name, which = which, forward = forward, backward = backward }
end

---@param plan Plan
---@param number "f32"|"Number" what it computes in; numbers.lua has the second
function arithmetic.include(plan, number)
    local algebra, spelt = algebra_of(plan.p), SPELLINGS[number]
    local function tabulate(name, list, value) return TABLE { name = name, values = lists.spelled(list, value) } end
    plan:include(ALGEBRA {
        name = algebra.name, blades = #algebra.blades, grades = #algebra.grades, paths = #algebra.paths,
        gate = plan.p.gate, number = number, abs = spelt.abs, inverse_root = spelt.inverse_root, cdf = spelt.cdf,
        density = spelt.density,
        walks = arithmetic.walks(algebra, number, { name = "each_blade", first = 0, last = #algebra.blades - 1 }),
        tables = {
            tabulate("grade_of", algebra.blades, function(blade) return blade.grade end),
            tabulate("metric", algebra.blades, function(blade) return blade.metric end),
            tabulate("signs_of", algebra.grades, function(g)
                return (g.positive and 1 or 0) + (g.negative and 1 or 0)
            end),
            tabulate("path_of", algebra.planes, function(plane) return plane.path end),
        },
    })
end

return arithmetic
