-- Monte Carlo arithmetic: a reference in which every rounding errs by far more than a kernel's may, and at random.
-- Where its results scatter widely the problem is ill-conditioned, and no kernel can be held to the usual tolerance.
-- runtime/tune/harness.c runs it several times, with the number of the draw in the workspace's first byte.
local cuda = require "lib.template"
local expr = require "lib.expr"
local tolerances = require "lib.tolerances"

---@class Plan
---@field perturbation {used: boolean}? in a reference that is to be perturbed

local perturb = {}

local SHAKE = cuda [[
    // From 0.5 to 1.5 in size. Draws come in pairs of opposite signs, so that a threshold is tried from both sides.
    __device__ f64 deviation(const u8* draw, u64 site, u64 position) {
        const f64 r = 2 * uniform(site << 8 | *draw / 2, position) - 1;
        return (r < 0 ? r - 0.5 : r + 0.5) * (*draw % 2 ? -1 : 1);
    }
    // Small whole numbers are summed exactly.
    __device__ f64 shaken_term(f64 x, f64 by) { return x == floor(x) && fabs(x) < 1e6 ? x : x + x * by; }
    // A result that an f32 holds has not been rounded.
    __device__ f64 shaken(f64 x, f64 by) { return x == f32(x) ? x : x + x * by; }
]]

local function deviation(plan, amount, site, position)
    plan.perturbation.used = true
    plan:include(SHAKE {})
    return ("%.3e * deviation(perturbation_draw, %d, %s)"):format(amount, site, position)
end

local function rounding(real) return tolerances.SUMMED[real] / 4 end

---Makes `plan` one whose reference is perturbed.
---@param plan Plan
function perturb.begin(plan)
    plan:buffer("perturbation_draw", "u8", 1)
    plan.perturbation = { used = false }
end

---CUDA for the result of one operation. Here and below, that is `value` itself unless the plan is perturbed.
---@param plan Plan
---@param real "f32"|"f64" what kernels compute it in
---@param value string
---@param site integer tells operations apart
---@param position string tells elements apart
---@return string
function perturb.result(plan, real, value, site, position)
    if not plan.perturbation then return value end
    return ("shaken(%s, %s)"):format(value, deviation(plan, rounding(real), site, position))
end

---The same for a term of a sum, or with `steps` for one of so many partial sums.
---@param plan Plan
---@param real "f32"|"f64"
---@param value string
---@param site integer
---@param position string
---@param steps number?
---@return string
function perturb.term(plan, real, value, site, position, steps)
    if not plan.perturbation then return value end
    return ("shaken_term(%s, %s)"):format(value, deviation(plan, rounding(real) / (steps or 1) ^ 0.5, site, position))
end

local TYPICAL = cuda [[
    f64 squares = 0;
    for (int n = 0; n < 256; n++) {
        const f64 sum = ${sums}[i64(uniform(0, n) * perturbation_count)];
        squares += sum - sum == 0 ? sum * sum : 0;
    }
    perturbation_typical[0] = sqrt(squares / 256);
]]

local SUMS = cuda "if (${sums}[i] != 0) ${sums}[i] += max(fabs(f64(${sums}[i])), perturbation_typical[0]) * ${by};"

-- Operands that are rounded to tf32 put a few results of a million this far out.
local TF32_PRODUCT = 3 * tolerances.SUMMED.tf32

---Perturbs a buffer of a matrix product's sums. Each errs by a part of a typical sum, however small it is itself.
---@param plan Plan
---@param sums string
---@param count Int
---@param tf32 boolean?
function perturb.products(plan, sums, count, tf32)
    if not plan.perturbation then return end
    local by = deviation(plan, tf32 and TF32_PRODUCT or tolerances.SUMMED.f32, 0, "i")
    plan:buffer("perturbation_typical", "f64", 1)
    plan:argument("perturbation_count", count)
    plan:argument("perturbation_any", expr.min(count, 1))
    plan:loop { name = "typical_sum", over = { "i < perturbation_any" }, body = TYPICAL { sums = sums } }
    plan:loop { name = "perturb_sums", over = { "i < perturbation_count" }, body = SUMS { sums = sums, by = by } }
end

return perturb
