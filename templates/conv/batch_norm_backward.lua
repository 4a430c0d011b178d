-- conv.batch_norm_backward. With g the gradient before the activation, and h the normalized input:
--     grad_bias = sum of g,   grad_weight = sum of g * h,   grad_skip = g
--     grad_input = (g - mean of g - h * mean of g * h) * weight / sqrt(variance + eps)
-- The two means are left out where the mean and the variance were given. The activation's input is computed again.
local cuda = require "lib.template"
local errors = require "lib.errors"
local lists = require "lib.lists"
local norm = require "conv.norm"

local op = { api = 1, doc = "The gradients of conv.batch_norm" }

op.attributes, op.scalars, op.dims = norm.attributes, norm.scalars, norm.dims
op.space, op.tolerance, op.cost = norm.space, norm.tolerance, norm.cost

op.tensors = lists.join(lists.join({ norm.rows("grad_output", "in") }, norm.inputs), {
    norm.statistics("in", true),
    norm.rows("grad_input", "out"),
    norm.channels("grad_weight", "out"),
    norm.channels("grad_bias", "out"),
    norm.rows("grad_skip", "out", true),
})

function op.check(p)
    norm.check("conv.batch_norm_backward", p)
    if p.has.mean or p.has.statistics then return end
    errors.refuse("conv.batch_norm_backward: give conv.batch_norm's statistics, or the mean and variance that it had")
end

local EACH_GRADIENT = cuda [[
    ${channels}
    auto each_gradient = [&](auto visit) {
        each_row([&](i64 n, const Row& row) {
            f32 g[width], h[width];
            #pragma unroll
            for (u32 i = 0; i < width; i++) {
                g[i] = row.real ? pull_back(f32(row.grad_output[i]), before_activation(row, i), f32(slope)) : 0;
                h[i] = row.real ? (row.input[i] - centres[i]) * scales[i] : 0;
            }
            visit(n, row.real, g, h);
        });
    };
]]

local ADD = cuda [[
    f32 plain[width] = {}, along[width] = {};
    each_gradient([&](i64, bool real, const f32* g, const f32* h) {
        #pragma unroll
        for (u32 i = 0; i < width; i++) plain[i] += g[i], along[i] += g[i] * h[i];
        rows += real;
    });
    #pragma unroll
    for (u32 i = 0; i < width; i++) sums[i] = plain[i], sums[width + i] = along[i];
]]

local FINISH = cuda [[
    means[c] = first * share, means[C + c] = second * share;
    if (has_grad_bias) grad_bias[c] = channel_dtype(first);
    if (has_grad_weight) grad_weight[c] = channel_dtype(second);
]]

local MAP = cuda [[
    f32 plain[width] = {}, along[width] = {};
    #pragma unroll
    for (u32 i = 0; i < width && !has_mean && column < C; i++)
        plain[i] = means[column + i], along[i] = means[C + column + i];
    each_gradient([&](i64 row, bool real, const f32* g, const f32* h) {
        f32 results[width];
        #pragma unroll
        for (u32 i = 0; i < width; i++)
            results[i] = !real ? 0 : gains[i] * (has_mean ? g[i] : g[i] - plain[i] - h[i] * along[i]);
        store_global(grad_input + row * grad_input_stride0 + column, round_vector<dtype, width>(results));
        ${store_skip}
    });
]]

local STORE_SKIP = "store_global(grad_skip + row * grad_skip_stride0 + column, round_vector<dtype, width>(g));"

function op.plan(plan, p)
    local name, matrices = "conv_batch_norm_backward", { "input", "skip", "grad_output" }
    local opening = EACH_GRADIENT { channels = norm.read_channels(p, "statistics") }
    norm.include_activation(plan)
    plan:buffer("means", "f32", 2 * p.C)
    if not p.has.mean or p.has.grad_weight or p.has.grad_bias then
        norm.sum(plan, name, matrices, { opening, ADD }, FINISH)
    end
    norm.map(plan, name, matrices, { opening, MAP { store_skip = p.has.grad_skip and STORE_SKIP or {} } })
end

local REFERENCE = cuda [[
    const f32 centre = has_mean ? mean(c) : statistics(0, c), spread = has_mean ? variance(c) : statistics(1, c);
    const f32 given_weight = has_weight ? f32(weight(c)) : 1, offset = has_bias ? f32(bias(c)) : 0;
    const f64 scale = 1 / sqrt(spread + eps);
    auto real = [&](i64 n) { return !has_coords || coords(n, 0) >= 0; };
    auto h = [&](i64 n) { return (input(n, c) - f64(centre)) * scale; };
    auto g = [&](i64 n) {  // z is in f32, as in the forward op, since that decides its side of a kink
        const f32 z = fmaf(input(n, c) - centre, 1 / sqrtf(spread + f32(eps)) * given_weight, offset);
        return pull_back<f64>(grad_output(n, c), z + (has_skip ? f32(skip(n, c)) : 0), slope);
    };
    f64 rows = 0, plain = 0, along = 0;
    for (i64 n = 0; n < N; n++)
        if (real(n)) rows++, plain += g(n), along += g(n) * h(n);
    if (has_grad_bias) grad_bias(c) = channel_dtype(plain);
    if (has_grad_weight) grad_weight(c) = channel_dtype(along);
    for (i64 n = 0; n < N; n++) {
        const f64 centred = has_mean ? g(n) : g(n) - (plain + h(n) * along) / rows;
        grad_input(n, c) = dtype(real(n) ? centred * given_weight * scale : 0);
        if (has_grad_skip) grad_skip(n, c) = dtype(real(n) ? g(n) : 0);
    }
]]

function op.reference(plan)
    norm.include_activation(plan)
    plan:loop { name = "reference", over = { "c < C" }, body = REFERENCE }
end

function op.sample(plan)
    norm.sample(plan)
    plan:noise("grad_output", -0.25, 0.5)
    plan:noise("statistics", 1, 1.5)
end

return op
