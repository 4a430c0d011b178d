-- The numbers that the formulas are written in. A Number is a Real, or in a call with tangents a dual number: a value
-- and its tangent. So the text of an op is also its forward mode, and that of a backward op its second derivative.
local cuda = require "lib.template"
local lists = require "lib.lists"

local REAL = cuda [[
    using Real = ${real};

    __device__ __forceinline__ Real inverse_root(Real v) { return inverse_sqrt(v); }
    __device__ __forceinline__ Real magnitude(Real v) { return fabs${suffix}(v); }
    __device__ __forceinline__ Real exponential(Real v) { return ${exp}(v); }
    __device__ __forceinline__ Real cdf_of(Real v) { return precise_normal_cdf(v); }
    __device__ __forceinline__ Real sigmoid(Real v) { return 1 / (1 + exponential(-v)); }
    template <class T> __device__ __forceinline__ T normal_density(T v) {
        return Real(0.39894228040143268) * exponential(Real(-0.5) * v * v);
    }
]]

local PLAIN = cuda [[
    using Number = Real;

    __device__ __forceinline__ Real& value_of(Number& n) { return n; }
    __device__ __forceinline__ Real result_of(Number n) { return n; }
]]

local DUAL = cuda [[
    struct Number {
        Real value, tangent;

        __device__ __forceinline__ Number(Real value = 0, Real tangent = 0) : value(value), tangent(tangent) {}
    };

    __device__ __forceinline__ Real& value_of(Number& n) { return n.value; }
    __device__ __forceinline__ Real& tangent_of(Number& n) { return n.tangent; }
    __device__ __forceinline__ Real result_of(Number n) { return n.tangent; }

    __device__ __forceinline__ Number operator-(Number a) { return {-a.value, -a.tangent}; }
    __device__ __forceinline__ Number operator+(Number a, Number b) {
        return {a.value + b.value, a.tangent + b.tangent};
    }
    __device__ __forceinline__ Number operator-(Number a, Number b) { return a + -b; }
    __device__ __forceinline__ Number operator*(Real a, Number b) { return {a * b.value, a * b.tangent}; }
    __device__ __forceinline__ Number operator*(Number a, Real b) { return b * a; }
    __device__ __forceinline__ Number operator*(Number a, Number b) {
        return {a.value * b.value, a.tangent * b.value + a.value * b.tangent};
    }
    __device__ __forceinline__ Number operator/(Number a, Number b) {
        const Real quotient = a.value / b.value;
        return {quotient, (a.tangent - quotient * b.tangent) / b.value};
    }
    __device__ __forceinline__ void operator+=(Number& a, Number b) { a = a + b; }
    __device__ __forceinline__ void operator-=(Number& a, Number b) { a = a - b; }
    __device__ __forceinline__ void operator*=(Number& a, Number b) { a = a * b; }
    __device__ __forceinline__ bool operator<(Number a, Number b) { return a.value < b.value; }
    __device__ __forceinline__ bool operator>(Number a, Number b) { return a.value > b.value; }

    __device__ __forceinline__ Number inverse_root(Number v) {
        return inverse_root(v.value) * Number(1, v.tangent / (-2 * v.value));
    }
    __device__ __forceinline__ Number magnitude(Number v) { return v < 0 ? -v : v > 0 ? v : Real(0) * v; }
    __device__ __forceinline__ Number exponential(Number v) { return exponential(v.value) * Number(1, v.tangent); }
    __device__ __forceinline__ Number cdf_of(Number v) {
        return {cdf_of(v.value), normal_density(v.value) * v.tangent};
    }
    __device__ __forceinline__ Number sigmoid(Number v) {
        return {sigmoid(v.value), sigmoid(v.value) * sigmoid(-v.value) * v.tangent};
    }
]]

local numbers = {}

---Whether the call has any tangent, and so writes the tangents of its outputs.
---@param p Problem
---@return boolean
function numbers.are_dual(p)
    for name, present in pairs(p.has) do
        if present and name:find "^tangent_" then return true end
    end
    return false
end

---What kernels compute in.
---@param p Problem
---@return "f32"|"f64"
function numbers.real(p) return p.dtype == "f64" and "f64" or "f32" end

---The tensors that hold the parts of an input's Numbers.
---@param p Problem
---@param name string
---@return {tensor: string, part: string}[] `part` is the function that picks one from a Number
function numbers.parts(p, name)
    local parts = { { tensor = name, part = "value_of" }, { tensor = "tangent_" .. name, part = "tangent_of" } }
    return lists.filter(parts, function(it) return p.has[it.tensor] end)
end

---@param plan Plan
---@param real "f32"|"f64"
function numbers.include(plan, real)
    local single = real == "f32"
    plan:include(REAL { real = real, suffix = single and "f" or "", exp = single and "quick_exp" or "exp" })
    plan:include(numbers.are_dual(plan.p) and DUAL or PLAIN)
end

return numbers
