-- An algebra as CUDA: its tables, its product and that product's gradient, the gate and the norm, all for
-- one feature of one row.
local algebra_of = require "clifford.algebra"
local cuda = require "lib.template"
local lists = require "lib.lists"

local ALGEBRA = cuda [[
    // ${name} has D blades in G grades, and P paths. A plane is the terms of one blade on one path.
    constexpr u32 D = ${blades}, G = ${grades}, P = ${paths};
    ${tables}

    using Blades = f32[D];

    // Calls visit(blade, first, planes) with the planes of each blade of x * y, which are numbered from `first`.
    template <class Visit> __device__ __forceinline__ void each_blade(const Blades& x, const Blades& y, Visit visit) {
        ${forward}
    }

    // The same, where `visit` replaces each plane by its gradient. Adds those of x and y.
    template <class Visit> __device__ __forceinline__ void each_blade(const Blades& x, const Blades& y, Visit visit,
                                                                      Blades& grad_x, Blades& grad_y) {
        ${backward}
    }

    // The product is bilinear, so the gates of both factors come down to one number.
    struct Gate {
        static constexpr bool on = ${gate};
        f32 of_x = 1, of_y = 1;

        static __device__ __forceinline__ f32 cdf(f32 v) { return 0.5f * erfcf(-0.707106781f * v); }
        static __device__ __forceinline__ f32 density(f32 v) { return 0.398942280f * exp2f(-0.721347520f * v * v); }

        __device__ __forceinline__ void open(f32 x0, f32 y0) {
            if (on) of_x = cdf(x0), of_y = cdf(y0);
        }
        __device__ __forceinline__ f32 value() const { return of_x * of_y; }
        __device__ __forceinline__ void backward(f32 grad, f32 x0, f32 y0, f32& grad_x0, f32& grad_y0) const {
            if (on) grad_x0 += grad * of_y * density(x0), grad_y0 += grad * of_x * density(y0);
        }
    };

    // What one feature adds to the norm of each grade.
    struct Squares {
        f32 of[G];

        __device__ __forceinline__ void measure(const Blades& z) {
            #pragma unroll
            for (u32 g = 0; g < G; g++) of[g] = 0;
            #pragma unroll
            for (u32 k = 0; k < D; k++)
                if (metric(k)) of[grade_of(k)] += metric(k) * z[k] * z[k];
        }
        __device__ __forceinline__ void add_to(f32* sums) const {
            #pragma unroll
            for (u32 g = 0; g < G; g++) sums[g] += fabsf(of[g]);
        }
        // Half the derivative of what it adds by blade k, which is z, times `factor`.
        __device__ __forceinline__ f32 slope(u32 k, f32 z, f32 factor) const {
            const f32 square = metric(k) * of[grade_of(k)];
            if (!metric(k)) return 0;
            return factor * (signs_of(grade_of(k)) < 2 || square > 0 ? z : square < 0 ? -z : 0);
        }
    };

    __device__ __forceinline__ f32 scale_of(u32 grade, f32 mean_square, f32 eps) {
        return signs_of(grade) ? 1 / sqrtf(mean_square + eps) : 1;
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
        f32 planes[] = {
            ${planes}
        };
        visit(${blade}, ${first}, planes);
        ${gradients}
    }
]]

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

local function blade_code(blade, k, with_gradients)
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
    }
end

---@param plan Plan
function arithmetic.include(plan)
    local algebra, forward, backward = algebra_of(plan.p), {}, {}
    for k, blade in ipairs(algebra.blades) do
        forward[k], backward[k] = blade_code(blade, k - 1, false), blade_code(blade, k - 1, true)
    end
    local function tabulate(name, list, value) return TABLE { name = name, values = lists.spelled(list, value) } end
    plan:include(ALGEBRA {
        name = algebra.name, blades = #algebra.blades, grades = #algebra.grades, paths = #algebra.paths,
        gate = plan.p.gate, forward = forward, backward = backward,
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
