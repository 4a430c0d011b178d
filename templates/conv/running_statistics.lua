-- conv.running_statistics: moves a running mean and variance towards those of a batch. The variance is the unbiased
-- one, so a batch of one row moves only the mean, and an empty batch nothing.
local cuda = require "lib.template"
local errors = require "lib.errors"
local norm = require "conv.norm"

local op = { api = 1, doc = "Keeps the running mean and variance of conv.batch_norm" }

op.attributes = {
    norm.attributes[2],
    { "cumulative", type = "bool", default = false, doc = "the momentum is one over the number of batches" },
}
op.scalars = { { "momentum", type = "real", default = 0.1, doc = "the batch's weight" } }
op.dims = { norm.dims[2] }

op.tensors = {
    norm.statistics("in", false),
    { "mean", shape = "C", dtype = "channel_dtype", role = "inout" },
    { "variance", shape = "C", dtype = "channel_dtype", role = "inout" },
    { "batches", shape = "1", dtype = "i64", role = "inout", optional = true, single = true, doc = "so far" },
}

function op.check(p)
    if p.cumulative and not p.has.batches then errors.refuse("conv.running_statistics: cumulative takes batches") end
end

op.space, op.tolerance, op.cost = norm.space, norm.tolerance, norm.cost

local KERNEL = cuda [[
    await_stream();
    const f32 rows = statistics[2 * C], step = ${p.cumulative} ? 1 / f32(*batches + 1) : momentum;
    sync_block();
    if (has_batches && threadIdx.x == 0) ++*batches;
    for (u32 c = threadIdx.x; c < C; c += blockDim.x) {
        if (rows > 0) mean[c] = channel_dtype((1 - step) * mean[c] + step * statistics[c]);
        const f32 unbiased = statistics[C + c] * rows / (rows - 1);
        if (rows > 1) variance[c] = channel_dtype((1 - step) * variance[c] + step * unbiased);
    }
]]

function op.plan(plan, p)
    plan:kernel { name = "conv_running_statistics", grid = 1, block = 256, body = KERNEL { p = p } }
end

local REFERENCE = cuda [[
    if (has_batches) batches(0)++;
    const f64 step = ${p.cumulative} ? 1.0 / batches(0) : momentum, rows = statistics(2, 0);
    for (int c = 0; c < C && rows > 0; c++) mean(c) = channel_dtype((1 - step) * mean(c) + step * statistics(0, c));
    for (int c = 0; c < C && rows > 1; c++)
        variance(c) = channel_dtype((1 - step) * variance(c) + step * statistics(1, c) * rows / (rows - 1));
]]

function op.reference(plan, p) plan:loop { name = "reference", over = { "once < 1" }, body = REFERENCE { p = p } } end

function op.sample(plan)
    plan:noise("statistics", 2, 5)
    plan:noise("mean", -1, 1)
    plan:noise("variance", 1, 2)
    plan:noise("batches", 1, 9)
end

return op
