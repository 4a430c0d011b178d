-- What conv.batch_norm and its gradient have in common. Where sums are needed there are three launches: blocks add up
-- two for every channel over their rows, a warp for each channel adds those parts, and a last pass maps the rows.
local cuda = require "lib.template"
local errors = require "lib.errors"
local expr = require "lib.expr"
local limits = require "conv.limits"
local lists = require "lib.lists"
local sample_voxels = require "conv.sample_voxels"
local tolerances = require "lib.tolerances"
local traffic = require "lib.traffic"

local norm = {}

local THREADS, RESIDENT = 256, 2
local LOADS = 8 -- that a thread has in flight, which with so few threads keeps memory busy
local FLOATS = { "f16", "bf16", "f32" }

---For f32 and f64: the value at z, and what a gradient g becomes there.
local ACTIVATIONS = {
    none = { "z", "g" },
    relu = { "z < 0 ? 0 : z", "z <= 0 ? 0 : g" },
    leaky_relu = { "z > 0 ? z : z * slope", "z > 0 ? g : g * slope" },
    gelu = { "z * normal_cdf(z)", "g * (normal_cdf(z) + z * T(0.3989422804014327) * exp(-z * z / 2))" },
    silu = { "z * logistic(z)", "g * logistic(z) * (1 + z * (1 - logistic(z)))" },
}

---@type AttributeSpec[]
norm.attributes = {
    { "dtype", type = "dtype", values = FLOATS },
    { "channel_dtype", type = "dtype", values = FLOATS, default = "f32", doc = "of weight, bias, mean and variance" },
    { "activation", type = "choice", values = { "none", "relu", "leaky_relu", "gelu", "silu" }, default = "none" },
}

---@type AttributeSpec[]
norm.scalars = {
    { "eps", type = "real", min = 0, default = 1e-5 },
    { "slope", type = "real", default = 0.01, doc = "of leaky_relu below 0" },
}

---@type DimSpec[]
norm.dims = {
    { "N", dynamic = true, max = limits.rows, default = 100000, ragged = 1331, doc = "rows" },
    { "C", min = 1, max = limits.channels, default = 64, doc = "channels" },
}

---@param name string
---@param role "in"|"out"
---@param optional boolean?
---@return TensorSpec
function norm.rows(name, role, optional)
    return { name, shape = "N, C", role = role, optional = optional, vector = true, strided = true }
end

---An optional vector.
---@param name string
---@param role "in"|"out"
---@param doc string?
---@return TensorSpec
function norm.channels(name, role, doc)
    return { name, shape = "C", dtype = "channel_dtype", role = role, optional = true, doc = doc }
end

---@type TensorSpec[]
norm.inputs = {
    norm.rows("input", "in"),
    norm.channels("weight", "in"),
    norm.channels("bias", "in"),
    norm.rows("skip", "in", true),
    { "coords", shape = "N, 4", dtype = "i32", optional = true, doc = "a row with a negative batch is padding" },
    norm.channels("mean", "in", "with variance, in place of the rows' own"),
    norm.channels("variance", "in"),
}

---@param role "in"|"out"
---@param optional boolean
---@return TensorSpec
function norm.statistics(role, optional)
    return {
        "statistics", shape = "3, C", dtype = "f32", role = role, optional = optional,
        doc = "the rows' mean, their biased variance and their number",
    }
end

---@param op string
---@param p Problem
function norm.check(op, p)
    if p.has.mean ~= p.has.variance then errors.refuse("%s: give both mean and variance, or neither", op) end
    if p.has.mean and p.has.statistics then errors.refuse("%s: with mean and variance there are no statistics", op) end
end

local ACTIVATION = cuda [[
    template <class T> __device__ __forceinline__ T activate(T z, T slope) { return ${value}; }
    template <class T> __device__ __forceinline__ T pull_back(T g, T z, T slope) { return ${gradient}; }
]]

---Defines `activate` and `pull_back`.
---@param plan Plan
function norm.include_activation(plan)
    local formulas = ACTIVATIONS[plan.p.activation]
    plan:include(ACTIVATION { value = formulas[1], gradient = formulas[2] })
end

local LAYOUT = cuda [[
    // A block is `across` vectors wide and `down` rows high, and strides down the matrix.
    constexpr u32 width = ${s.width}, across = ${s.across}, down = ${s.down}, batch = ${s.batch};
    using Values = Vector<dtype, width>;
    const u32 column = (blockIdx.y * across + threadIdx.x % across) * width;

    // A thread's vectors of a row. It reads a batch of rows before it visits any.
    struct Row {
        Values input, skip, grad_output;
        bool real;
    };
    auto each_row = [&](auto visit) {
        const i64 stride = gridDim.x * down, end = column < C ? N : 0;
        for (i64 first = blockIdx.x * down + threadIdx.x / across; first < end; first += batch * stride) {
            auto index = [&](u32 i) { return ${upwards} ? N - 1 - (first + i * stride) : first + i * stride; };
            Row batched[batch];
            #pragma unroll
            for (u32 i = 0; i < batch; i++) {
                const i64 n = index(first + i * stride < N ? i : 0);  // so that no branch comes between the loads
                ${reads}
                batched[i].real = !has_coords || coords[4 * n] >= 0;
            }
            #pragma unroll
            for (u32 i = 0; i < batch; i++)
                if (first + i * stride < N) visit(index(i), batched[i]);
        }
    };
]]

local READ = cuda "batched[i].${name} = load<Values>(${name} + n * ${name}_stride0 + column);"

local CHANNELS = cuda [[
    // This thread's channels.
    f32 centres[width], scales[width], gains[width], offsets[width];
    #pragma unroll
    for (u32 i = 0; i < width; i++) {
        const u32 c = min(column + i, C - 1u);
        centres[i] = ${mean}, scales[i] = 1 / sqrtf(${variance} + f32(eps));
        gains[i] = has_weight ? scales[i] * weight[c] : scales[i], offsets[i] = has_bias ? f32(bias[c]) : 0;
    }
    auto before_activation = [&](const Row& row, u32 i) {
        return fmaf(row.input[i] - centres[i], gains[i], offsets[i]) + (has_skip ? f32(row.skip[i]) : 0);
    };
]]

---Defines `centres`, `scales`, `gains` and `before_activation` in a pass.
---@param p Problem
---@param statistics string what holds them, unless the call has `mean`
---@return Code
function norm.read_channels(p, statistics)
    if p.has.mean then return CHANNELS { mean = "mean[c]", variance = "variance[c]" } end
    return CHANNELS { mean = statistics .. "[c]", variance = statistics .. "[C + c]" }
end

local PARTS = cuda [[
    await_stream();
    ${layout}
    f64 sums[2 * width];
    u32 rows = 0;
    ${add}

    // The threads of each column add their sums, and last their counts of rows.
    constexpr u32 pitch = across * (down + 1);
    f64* const all = (f64*)shared_memory();
    #pragma unroll
    for (u32 i = 0; i <= 2 * width; i++) all[i * pitch + threadIdx.x] = i < 2 * width ? sums[i] : rows;
    sync_block();
    for (u32 own = threadIdx.x; own <= 2 * width * across; own += across * down) {
        const u32 i = own / across, c = (blockIdx.y * across + own % across) * width + i % width;
        f64 sum = 0;
        for (u32 row = 0; row < down; row++) sum += all[i * pitch + row * across + own % across];
        if (i < 2 * width ? c < C : c == 0) parts[(i64(i / width) * C + c) * gridDim.x + blockIdx.x] = sum;
    }
]]

local FINISH = cuda [[
    let_next_start();
    await_previous();

    // A warp adds the parts of one channel.
    const u32 c = blockIdx.x;
    f64 totals[3] = {};
    #pragma unroll 8
    for (i64 part = threadIdx.x; part < row_blocks; part += 32)
        for (int i = 0; i < 3; i++) totals[i] += parts[(i < 2 ? i * C + c : 2 * C) * row_blocks + part];
    sum_each_over_lanes<32>(totals);
    if (threadIdx.x > 0) return;
    const f64 rows = totals[2], first = totals[0], second = totals[1], share = rows > 0 ? 1 / rows : 0;
    ${finish}
]]

---For a pass that takes those of the `matrices` that the call has. The last pass goes `upwards`, and so begins with
---the rows that are still in L2.
local function layout(p, matrices, upwards)
    local width, present = 16, lists.filter(matrices, function(name) return p.has[name] end)
    for _, tensor in pairs(p.tensors) do
        if tensor.present and tensor.spec.vector then width = math.min(width, tensor.width) end
    end
    local tiles = expr.ceil_div(p.C // width, 32)
    local across = expr.ceil_div(p.C // width, tiles)
    local s = { width = width, across = across, down = THREADS // across, batch = LOADS // #present }
    local room = math.max(RESIDENT * p.target.multiprocessors // tiles, 1)
    s.grid, s.threads = { expr.min(expr.ceil_div(p.N, s.down * s.batch), room), tiles }, across * s.down
    local reads = lists.map(present, function(name) return READ { name = name } end)
    return s, LAYOUT { s = s, reads = reads, upwards = upwards }
end

---Adds the two launches that sum.
---@param plan Plan
---@param name string
---@param matrices string[] that a Row is to hold, where the call has them
---@param add Text sets `sums`: first one kind for each channel and then the other. It counts its `rows`
---@param finish Text takes the totals of the channel `c`: `first`, `second`, `rows` and a row's `share`
function norm.sum(plan, name, matrices, add, finish)
    local p = plan.p
    local s, code = layout(p, matrices, false)
    plan:argument("row_blocks", s.grid[1])
    plan:buffer("parts", "f64", (2 * p.C + 1) * s.grid[1])
    plan:kernel {
        name = name .. "_sums", grid = s.grid, block = s.threads, resident = RESIDENT,
        shared = 8 * (2 * s.width + 1) * s.across * (s.down + 1), body = PARTS { layout = code, add = add },
    }
    plan:kernel { name = name .. "_finish", grid = p.C, block = 32, body = FINISH { finish = finish } }
end

---Adds the pass that maps the rows.
---@param plan Plan
---@param name string
---@param matrices string[] as for norm.sum
---@param body Text
function norm.map(plan, name, matrices, body)
    local s, code = layout(plan.p, matrices, true)
    local whole = { "await_stream();", code, body }
    plan:kernel { name = name, grid = s.grid, block = s.threads, resident = RESIDENT, body = whole }
end

---@param plan Plan
function norm.sample(plan)
    plan:noise("input", -1, 3)
    plan:noise("skip", -1, 1)
    plan:noise("weight", 0.5, 1.5)
    plan:noise("bias", -1, 1)
    plan:noise("mean", 0.5, 1.5)
    plan:noise("variance", 1, 2)
    if plan.p.has.coords then sample_voxels.coords(plan, "coords", "N", "4") end
end

norm.space = { version = 1, knobs = {} }
norm.tolerance = tolerances.SUMMED

---@type CostSpec
norm.cost = { cold = true, work = traffic.work }

return norm
