-- conv.batch_norm: output = activation((input - mean) / sqrt(variance + eps) * weight + bias + skip)
-- The mean and the biased variance are over the rows that are not padding, unless they are given. Padding becomes 0.
local cuda = require "lib.template"
local lists = require "lib.lists"
local norm = require "conv.norm"

local op = { api = 1, doc = "Batch normalization of voxels' features, with a skip and an activation" }

op.attributes, op.scalars, op.dims = norm.attributes, norm.scalars, norm.dims
op.space, op.tolerance, op.sample, op.cost = norm.space, norm.tolerance, norm.sample, norm.cost
op.tensors = lists.join(norm.inputs, { norm.rows("output", "out"), norm.statistics("out", true) })

function op.gradient(p)
    local steps = { "conv.batch_norm_backward", saves = { not p.has.mean and "statistics" or nil } }
    if p.has.mean or p.has.statistics then return steps end
    table.insert(steps, 1, { "conv.batch_norm", names = { statistics = "statistics" } })
    return steps
end

function op.check(p) norm.check("conv.batch_norm", p) end

local ADD = cuda [[
    // A thread sums the differences from its first row, so that a large mean costs f32 no digits.
    f32 origins[width] = {}, linear[width] = {}, square[width] = {};
    each_row([&](i64, const Row& row) {
        #pragma unroll
        for (u32 i = 0; i < width; i++) {
            if (row.real && rows == 0) origins[i] = row.input[i];
            const f32 difference = row.real ? row.input[i] - origins[i] : 0;
            linear[i] += difference, square[i] += difference * difference;
        }
        rows += row.real;
    });
    #pragma unroll
    for (u32 i = 0; i < width; i++) {
        sums[i] = linear[i] + f64(origins[i]) * rows;
        sums[width + i] = square[i] + origins[i] * (linear[i] + sums[i]);
    }
]]

local FINISH = cuda [[
    const f64 centre = first * share, spread = second * share - centre * centre;
    ${into}[c] = centre, ${into}[C + c] = spread < 0 ? 0 : spread, ${into}[2 * C + c] = rows;
]]

local NORMALIZE = cuda [[
    ${channels}
    each_row([&](i64 n, const Row& row) {
        f32 y[width];
        #pragma unroll
        for (u32 i = 0; i < width; i++) y[i] = row.real ? activate(before_activation(row, i), f32(slope)) : 0;
        store_global(output + n * output_stride0 + column, round_vector<dtype, width>(y));
    });
]]

function op.plan(plan, p)
    local statistics = p.has.statistics and "statistics" or "moments"
    norm.include_activation(plan)
    if not p.has.mean and not p.has.statistics then plan:buffer("moments", "f32", 3 * p.C) end
    if not p.has.mean then norm.sum(plan, "conv_batch_norm", { "input" }, ADD, FINISH { into = statistics }) end
    norm.map(plan, "conv_batch_norm", { "input", "skip" }, NORMALIZE { channels = norm.read_channels(p, statistics) })
end

local MOMENTS = cuda [[
    f64 rows = 0, sum = 0, squares = 0;
    for (i64 n = 0; n < N; n++)
        if (!has_coords || coords(n, 0) >= 0) rows++, sum += input(n, c);
    const f64 centre = sum / max(rows, 1.0);
    for (i64 n = 0; n < N; n++)
        if (!has_coords || coords(n, 0) >= 0) squares += (input(n, c) - centre) * (input(n, c) - centre);
    means[c] = has_mean ? mean(c) : centre, variances[c] = has_mean ? variance(c) : squares / max(rows, 1.0);
    if (has_statistics) statistics(0, c) = means[c], statistics(1, c) = variances[c], statistics(2, c) = rows;
]]

local REFERENCE = cuda [[
    f64 z = (input(n, c) - means[c]) / sqrt(variances[c] + eps) * (has_weight ? f64(weight(c)) : 1);
    z += (has_bias ? f64(bias(c)) : 0) + (has_skip ? f64(skip(n, c)) : 0);
    output(n, c) = dtype(has_coords && coords(n, 0) < 0 ? 0 : activate(z, slope));
]]

function op.reference(plan, p)
    norm.include_activation(plan)
    plan:buffer("means", "f64", p.C)
    plan:buffer("variances", "f64", p.C)
    plan:loop { name = "reference_moments", over = { "c < C" }, body = MOMENTS }
    plan:loop { name = "reference", over = { "n < N", "c < C" }, body = REFERENCE }
end

return op
