-- The last step of gdn2.backward, for gates that are narrow or raw. Their gradients wait in f32, those of a narrow
-- gate as one sum from each warp. Here they are added up and taken back through the activation, in a fixed order.
-- A raw decay for each channel does not wait if chunk_gradients.lua finds its gradient, which leaves only the sums of
-- its parameters' gradients to add.
local cuda = require "lib.template"
local expr = require "lib.expr"
local gate = require "gdn2.gate"
local signature = require "gdn2.signature"
local tokens = require "gdn2.tokens"

local gate_gradients = {}

local WARPS, TOKENS_PER_WARP = 4, 16

---Whether a gate's gradient is finished here.
---@param p Problem
---@param c Config
---@param name "log_decay"|"erase"|"write"
---@return boolean
function gate_gradients.waits(p, c, name)
    return not gate.is_wide(p, name) or name == "log_decay" and p.decay_gate ~= "none" and c.strategy == "scan"
end

---How many of a narrow gate's channels or columns a warp of the earlier kernels sums.
---@param c Config
---@param name "log_decay"|"erase"|"write"
---@return integer
function gate_gradients.share(c, name)
    if c.strategy ~= "scan" then return name == "write" and c.columns or 16 end
    return name == "write" and 32 // c.lanes * c.run or 256 // c.span
end

---CUDA for the Rows in which the earlier kernels leave a gate's gradient.
---@param p Problem
---@param c Config
---@param name "log_decay"|"erase"|"write"
---@return string
function gate_gradients.rows(p, c, name)
    if not gate_gradients.waits(p, c, name) then return tokens.rows("grad_" .. name) end
    return tokens.buffer_rows(name .. "_parts", gate_gradients.width(p, c, name))
end

---The elements in each of those rows.
---@param p Problem
---@param c Config
---@param name "log_decay"|"erase"|"write"
---@return integer
function gate_gradients.width(p, c, name)
    local share = gate.is_wide(p, name) and 1 or gate_gradients.share(c, name)
    return expr.ceil_div(name == "write" and p.V or p.K, share) --[[@as integer]]
end

local KERNEL = cuda [[
    // A warp takes some tokens of one head.
    const i64 task = i64(blockIdx.x) * ${warps} + threadIdx.x / 32, piece = task / H, pieces = ceil_div(T, ${tokens});
    if (piece >= ${rows} * pieces) return;
    const int lane = threadIdx.x % 32, head = task % H, begin = piece % pieces * ${tokens};
    const Sequence sequence{0, piece / pieces, begin, min(int(T) - begin, ${tokens})};
    ${gates}
    auto sum = [](const auto* parts, int count) {
        f32 total = 0;
        #pragma unroll 8
        for (int i = 0; i < count; i++) total += f32(parts[i]);
        return total;
    };
    ${parts}
]]

local STRENGTHS = cuda [[
    if (const int t = lane; t < sequence.length) {
        const f32 of_erase = wide_erase ? 0 : sum(${erase.parts}[t], ${erase.width});
        const f32 of_write = wide_write ? 0 : sum(${write.parts}[t], ${write.width});
        const auto grad_erases = ${erase.results};
        const auto grad_writes = ${write.results};
        const f32 of_beta = of_erase + of_write;  // 0 for padding, which may hold anything
        if (${beta}) put(grad_erases[t], {of_beta == 0 ? 0 : of_beta * beta_slope<f32>(gates.erases[t][0])});
        if (!${beta} && !wide_erase) put(grad_erases[t], {of_erase});
        if (!${beta} && !wide_write) put(grad_writes[t], {of_write});
    }
]]

local DECAYS = cuda [[
    constexpr int channels = wide_decay ? K : 1, passes = ceil_div(channels, 32);
    const auto decay_parts = ${parts};
    const auto grad_decays = ${results};
    f32 of_bias[passes] = {}, of_a_log = 0;
    auto finish = [&](int t, int c, f32 grad, f32& of_its_bias) {
        const f32 of_x = gates.decay_gate.backward(gates.biased(gates.log_decays[t][c], c), grad, of_a_log);
        of_its_bias += of_x;
        put(grad_decays[t] + c, {of_x});
    };
    ${each}
]]

local BY_CHANNEL = cuda [[
    #pragma unroll 2
    for (int t = 0; t < sequence.length; t++) {
        #pragma unroll
        for (int pass = 0; pass < passes; pass++)
            if (const int c = 32 * pass + lane; c < K) finish(t, c, decay_parts[t][c], of_bias[pass]);
    }
]]

local BY_TOKEN = cuda [[
    if (lane < sequence.length) finish(lane, 0, sum(decay_parts[lane], ${width}), of_bias[0]);
    of_bias[0] = sum_over_lanes<32>(of_bias[0]);
]]

local KEEP_PARAMETERS = cuda [[
    f32* const own = parameter_parts + task * (channels + 1);
    #pragma unroll
    for (int pass = 0; pass < passes; pass++)
        if (32 * pass + lane < channels) own[32 * pass + lane] = of_bias[pass];
    of_a_log = sum_over_lanes<32>(of_a_log);
    if (lane == 0) own[channels] = of_a_log;
]]

local PARAMETERS = cuda [[
    // A warp adds the parts of one element. A piece of a head has one for each channel's bias, and `shares` for a_log.
    constexpr int channels = wide_decay ? K : 1, shares = ${shares};
    const int head = blockIdx.x / (channels + 1), c = blockIdx.x % (channels + 1);
    f64 sum = 0;
    #pragma unroll 4
    for (i64 piece = threadIdx.x; piece < pieces; piece += 32) {
        const f32* const parts = parameter_parts + (piece * H + head) * (channels + shares) + c;
        #pragma unroll
        for (int i = 0; i < shares; i++) sum += i == 0 || c == channels ? parts[i] : 0;
    }
    sum = sum_over_lanes<32>(sum);
    if (threadIdx.x == 0 && has_grad_dt_bias && c < channels) grad_dt_bias[head * channels + c] = sum;
    if (threadIdx.x == 0 && has_grad_a_log && c == channels) grad_a_log[head] = sum;
]]

---Whether the decay gate's parameters have gradients.
---@param p Problem
---@return boolean
function gate_gradients.learns(p) return p.has.grad_a_log or p.has.grad_dt_bias or false end

---Adds up the `parameter_parts` that the kernel before has left, if those gradients are wanted.
---@param plan Plan
---@param pieces Int of each head
---@param shares integer of a_log's gradient in each
function gate_gradients.add_parameters(plan, pieces, shares)
    local p, scope = plan.p, plan:scope()
    if not gate_gradients.learns(p) then return end
    local channels = gate.is_wide(p, "log_decay") and p.K or 1
    plan:buffer("parameter_parts", "f32", pieces * p.H * (channels + shares))
    scope:argument("pieces", pieces)
    scope:kernel {
        name = "gdn2_gate_parameters", grid = p.H * (channels + 1), block = 32, body = PARAMETERS { shares = shares },
    }
end

---@param plan Plan
---@param p Problem
---@param c Config
function gate_gradients.plan(plan, p, c)
    local function waits(name) return gate_gradients.waits(p, c, name) end
    local rows, parts = signature.rows(p), {}
    local holes = {
        warps = WARPS, tokens = TOKENS_PER_WARP, rows = tostring(rows), gates = tokens.gates(p), parts = parts,
    }
    local pieces = rows * expr.ceil_div(p.T, TOKENS_PER_WARP)
    local of = { beta = p.tied }
    for _, name in ipairs { "erase", "write", "log_decay" } do
        local width = gate_gradients.width(p, c, name)
        if waits(name) then tokens.buffer(plan, name .. "_parts", "f32", width) end
        of[name] = {
            parts = gate_gradients.rows(p, c, name), width = width, results = tokens.gate_rows(p, name, "grad_"),
        }
    end
    if waits "erase" or waits "write" then table.insert(parts, STRENGTHS(of)) end
    if waits "log_decay" then
        of.log_decay.each = gate.is_wide(p, "log_decay") and BY_CHANNEL or BY_TOKEN(of.log_decay)
        table.insert(parts, DECAYS(of.log_decay))
        table.insert(parts, gate_gradients.learns(p) and KEEP_PARAMETERS or {})
    end
    if not parts[1] then return end
    plan:kernel {
        name = "gdn2_gate_gradients", grid = expr.ceil_div(pieces * p.H, WARPS), block = 32 * WARPS,
        body = KERNEL(holes),
    }
    if waits "log_decay" then gate_gradients.add_parameters(plan, pieces, 1) end
end

return gate_gradients
