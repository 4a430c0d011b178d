-- The gates of a delta rule. Each has an element for every channel, as in GDN-2, or one for the whole head. KDA has
-- one `beta` in place of erase and write, and Gated DeltaNet also has one decay. A raw gate is activated as it is read.
local cuda = require "lib.template"
local refuse = require("lib.errors").refuse

local gate = {}

local FLOATS = { "bf16", "f16", "f32" }
local WIDTHS = { log_decay = "K", erase = "K", write = "V" }
local GRAINS = { log_decay = "decay_per", erase = "erase_per", write = "write_per" }

---The attribute that holds each gate's dtype.
gate.DTYPES = { log_decay = "decay_dtype", erase = "erase_dtype", beta = "erase_dtype", write = "write_dtype" }

local function separate(p) return not p.tied end

local function grain(name, when)
    return {
        GRAINS[name], type = "choice", values = { "channel", "head" }, default = "channel", when = when,
        shown = function(given) return given[name] and #given[name].shape == 3 and "head" end,
        doc = "which the rank of " .. name .. " shows",
    }
end

---@type AttributeSpec[]
gate.attributes = {
    { "erase_dtype", type = "dtype", values = FLOATS, like = "dtype", doc = "dtype or f32; of beta too" },
    { "write_dtype", type = "dtype", values = FLOATS, like = "dtype", doc = "dtype or f32", when = separate },
    { "decay_dtype", type = "dtype", values = FLOATS, default = "f32", doc = "dtype or f32" },
    {
        "tied", type = "bool", default = false, shown = function(given) return given.beta ~= nil end,
        doc = "the tensor beta stands for erase and write",
    },
    grain "log_decay",
    grain("erase", separate),
    grain("write", separate),
    { "decay_gate", type = "choice", values = { "none", "softplus", "sigmoid" }, default = "none" },
    { "beta_gate", type = "choice", values = { "none", "sigmoid", "twice_sigmoid" }, default = "none" },
}

---@type AttributeSpec
gate.LOWER_BOUND = { "lower_bound", type = "real", max = 0, default = -5, doc = "of the log decay" }

---The tensor that holds a gate.
---@param p Problem
---@param name "log_decay"|"erase"|"write"
---@return string
function gate.tensor(p, name) return p.tied and name ~= "log_decay" and "beta" or name end

---Whether it has an element for each channel.
---@param p Problem
---@param name string
---@return boolean
function gate.is_wide(p, name) return gate.tensor(p, name) ~= "beta" and p[GRAINS[name]] == "channel" end

---The shape of a token's part of it.
---@param p Problem
---@param name string
---@return string
function gate.row(p, name) return gate.is_wide(p, name) and "H, " .. WIDTHS[name] or "H" end

---The declarations of the decay gate's parameters, or of their gradients.
---@param p Problem
---@param role "in"|"out"
---@return TensorSpec[]
function gate.parameters(p, role)
    local prefix = role == "out" and "grad_" or ""
    return {
        { prefix .. "a_log", shape = "H", dtype = "f32", role = role, optional = true },
        { prefix .. "dt_bias", shape = gate.row(p, "log_decay"), dtype = "f32", role = role, optional = true },
    }
end

---@param op string
---@param p Problem
function gate.check(op, p)
    for _, name in ipairs { "log_decay", "erase", "write" } do
        local found, tensor = p[gate.DTYPES[name]], gate.tensor(p, name)
        if found ~= p.dtype and found ~= "f32" then
            refuse("%s: %s is %s but value is %s; a gate has the values' dtype, or f32", op, tensor, found, p.dtype)
        end
    end
    for _, name in ipairs { "a_log", "dt_bias" } do
        if p.has[name] and p.decay_gate == "none" then refuse("%s: %s has no effect without decay_gate", op, name) end
        if p.has["grad_" .. name] and not p.has[name] then refuse("%s: grad_%s takes %s", op, name, name) end
    end
    if p.beta_gate ~= "none" and not p.tied then refuse("%s: beta_gate has no effect without beta", op) end
end

---For f32 and f64: a gate of x, and its slope there.
local BETA_GATES = {
    none = { "x", "1" },
    sigmoid = { "logistic(x)", "logistic(x) * logistic(-x)" },
    twice_sigmoid = { "2 * logistic(x)", "2 * logistic(x) * logistic(-x)" },
}

---These also have the slope along a_log. The rate is exp(a_log), which stops growing at `most` so that it stays finite.
---
---Under a rate beyond e^32, a decay is 0 unless softplus(x) is exp(x), so the excess can be added to x. A sigmoid with
---a rate of e^64 is a step for any x beyond 1e-26.
local DECAY_GATES = {
    none = { "x", "1", "0", most = 0 },
    softplus = {
        "-rate * softplus(x + excess)", "-rate * logistic(x + excess)", "-rate * softplus(x + excess)", most = 32,
    },
    sigmoid = {
        "bound * logistic(rate * x)", "bound * logistic(rate * x) * logistic(-rate * x) * rate",
        "slope(x) == 0 ? 0 : x * slope(x)", most = 64,
    },
}

local SOFTPLUS = cuda [[
    // log(1 + e) is 2 atanh(e / (2 + e)), whose series keeps the digits of a small e.
    __device__ __forceinline__ f32 softplus(f32 x) {
        const f32 e = quick_exp(-fabsf(x)), s = e * quick_inverse(2 + e), t = s * s;
        const f32 series = 2 + t * (2.f / 3 + t * (2.f / 5 + t * (2.f / 7 + t * (2.f / 9 + t * (2.f / 11)))));
        return fmaxf(x, 0) + s * series;
    }
    __device__ __forceinline__ f64 softplus(f64 x) { return (x > 0 ? x : 0) + log1p(exp(-fabs(x))); }
]]

local FORMULAS = cuda [[
    template <class T> __device__ __forceinline__ T beta_of(T x) { return ${beta.1}; }
    template <class T> __device__ __forceinline__ T beta_slope(T x) { return ${beta.2}; }

    // A log decay, from the sum of a raw gate and dt_bias. The rate is neither 0 nor infinite, so no product is NaN.
    template <class T> struct DecayGate {
        T rate = 1, excess = 0, bound = 0;

        static __device__ __forceinline__ DecayGate of(T a_log, f64 lower_bound) {
            auto clamp = [](T x, T least, T most) { return x < least ? least : x > most ? most : x; };
            return {T(exp(clamp(a_log, -103, ${decay.most}))), clamp(a_log - ${decay.most}, 0, FLT_MAX),
                    clamp(lower_bound, -FLT_MAX, 0)};
        }

        __device__ __forceinline__ T operator()(T x) const { return ${decay.1}; }
        __device__ __forceinline__ T slope(T x) const { return ${decay.2}; }
        __device__ __forceinline__ T slope_along_a_log(T x) const { return ${decay.3}; }

        // Returns the gradient of x, and adds to that of a_log. Padding has gradients of zero, and may hold anything.
        __device__ __forceinline__ T backward(T x, T grad, T& of_a_log) const {
            const T along_x = slope(x), along_a_log = slope_along_a_log(x);
            of_a_log += grad == 0 ? 0 : grad * along_a_log;
            return grad == 0 ? 0 : grad * along_x;
        }
    };
]]

---Defines `beta_of`, `beta_slope` and DecayGate.
---@param plan Plan
function gate.include(plan)
    if plan.p.decay_gate == "softplus" then plan:include(SOFTPLUS) end
    plan:include(FORMULAS { beta = BETA_GATES[plan.p.beta_gate], decay = DECAY_GATES[plan.p.decay_gate] })
end

---CUDA for a head's DecayGate.
---@param p Problem
---@param real "f32"|"f64"
---@param a_log string its element of that
---@return string
function gate.of_head(p, real, a_log)
    if p.decay_gate == "none" then return ("DecayGate<%s>{}"):format(real) end
    local bound = p.decay_gate == "sigmoid" and "lower_bound" or "0"
    return ("DecayGate<%s>::of(%s, %s)"):format(real, p.has.a_log and a_log or "0", bound)
end

return gate
