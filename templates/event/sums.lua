-- What a scatter's hits add up to, and how the sums become `post`.
--
-- A shared weight multiplies each sum once, at the end. With binary drive too, the sums are counts, and so exact.
local cuda = require "lib.template"
local signature = require "event.signature"
local sum_parts = require "lib.sum_parts"

local sums = {}

---@param p Problem
---@return boolean
function sums.are_counts(p) return p.shared and p.binary end

---@param p Problem
---@return string dtype
function sums.type(p) return sums.are_counts(p) and "u32" or signature.real(p) end

local OUTPUT = cuda [[
    using Real = ${real};
    using Sum = ${sum};

    struct Output {
        dtype* post;
        Real weight;

        __device__ __forceinline__ void operator()(i64 at, Sum sum) const {
            const Real old = ${accumulate} ? Real(post[at]) : 0;
            Real total = sum == 0 ? old : old + Real(sum) * weight;  // no hit is no product, even of infinity
            if (${counts} && sum > 1 << 24) total = old + f64(sum) * weight;  // f32 would round the count
            post[at] = dtype(total);
        }
    };
]]

---Defines `Real`, `Sum` and `Output`.
---@param plan Plan
function sums.include(plan)
    local p = plan.p
    plan:include(OUTPUT {
        real = signature.real(p), sum = sums.type(p), accumulate = p.accumulate, counts = sums.are_counts(p),
    })
end

---The statement that makes `output`, early in a kernel so that the weight is there when it is wanted.
---@param plan Plan
---@param by_layout boolean? the sums come from the layout. If that is another shape's, they are spoilt on purpose
---@return string
function sums.output(plan, by_layout)
    local weight = plan.p.shared and "Real(weight[0])" or "1"
    if by_layout then weight = ("Layout(layout).suits(n_pre) ? %s : bit_cast<f32>(~0u)"):format(weight) end
    return ("const Output output{post, %s};"):format(weight)
end

---Makes `post` from the buffer `partial`, which is [B, parts, n_post].
---@param plan Plan
---@param parts integer
---@param by_layout boolean?
function sums.finish(plan, parts, by_layout)
    local p = plan.p
    sum_parts(plan, {
        parts = "partial", type = sums.type(p), elements = p.n_post, into = "post", matrices = p.B, each = parts,
        range = sums.output(plan, by_layout), writer = "output",
    })
end

return sums
