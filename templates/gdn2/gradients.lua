-- The end of gdn2.backward under either strategy: it writes the gradients that have a key's channels. Where heads
-- share a query and key, or l2norm ties the channels of several blocks together, theirs wait in f32 for a last kernel.
local cuda = require "lib.template"
local expr = require "lib.expr"
local gate_gradients = require "gdn2.gate_gradients"
local signature = require "gdn2.signature"
local tokens = require "gdn2.tokens"

local gradients = {}

local WARPS = 8

local RESULTS = cuda [[
    // The gradients of one token and channel.
    struct Found {
        f32 query, key, erase, log_decay;
    };

    struct Results {
        static constexpr int share = ${share};  // channels in a warp
        Rows<${element}> queries, keys;
        Rows<${erase_element}> erases;
        Rows<${decay_element}> log_decays;

        // By a whole warp, where a lane has a vector of channels. Lanes that lie `apart` have the same token, and
        // add their channels for a narrow gate.
        template <int apart, int vec>
        __device__ __forceinline__ void write(int t, bool real, const Found (&found)[vec]) const {
            static_assert(32 / apart * vec == share);
            f32 query[vec], key[vec], erase[vec], log_decay[vec], of_erase = 0, of_log_decay = 0;
            #pragma unroll
            for (int i = 0; i < vec; i++) {
                query[i] = found[i].query, key[i] = found[i].key;
                erase[i] = found[i].erase, log_decay[i] = found[i].log_decay;
                if (real) of_erase += erase[i], of_log_decay += log_decay[i];
            }
            if (!wide_erase) of_erase = sum_over_lanes<32 / apart, apart>(of_erase);
            if (!wide_decay) of_log_decay = sum_over_lanes<32 / apart, apart>(of_log_decay);
            if (!real) return;
            put(queries[t], query), put(keys[t], key);
            if (wide_erase) put(erases[t], erase);
            else if (threadIdx.x % 32 < apart) put(erases[t], {of_erase});
            if (wide_decay) put(log_decays[t], log_decay);
            else if (threadIdx.x % 32 < apart) put(log_decays[t], {of_log_decay});
        }
    };
]]

local DECLARATION = cuda [[
    const Results results{
        ${queries}.from(c),
        ${keys}.from(c),
        ${erases}.from(wide_erase ? c : c / Results::share),
        ${log_decays}.from(wide_decay ? c : c / Results::share)};
]]

local FINISH = cuda [[
    // A warp takes a token and a group of heads.
    constexpr int vec = ${run}, passes = ceil_div(K, 32 * vec);
    const i64 task = i64(blockIdx.x) * ${warps} + threadIdx.x / 32;
    if (task >= ${rows} * T * Hq) return;
    const Sequence sequence{0, task / Hq / T, int(task / Hq % T), 1};
    const int head = task % Hq * (H / Hq);
    auto finish = [&](const dtype* row, const f32* parts, dtype* result) {
        const f32 factor = inverse_norm<32, vec>(row);
        f32 unit[passes][vec] = {}, grad[passes][vec] = {}, along = 0;
        bool reached = !l2norm;  // or else the row is padding, and may hold anything
        #pragma unroll
        for (int pass = 0; pass < passes; pass++) {
            const int c = (32 * pass + threadIdx.x % 32) * vec;
            if (c >= K) continue;
            for (int member = 0; member < H / Hq; member++) {
                const auto part = load<Vector<f32, vec>>(parts + member * T * K + c);
                #pragma unroll
                for (int i = 0; i < vec; i++) grad[pass][i] += part[i];
            }
            if (!l2norm) continue;
            const auto x = load<Vector<dtype, vec>>(row + c);
            #pragma unroll
            for (int i = 0; i < vec; i++) {
                unit[pass][i] = factor * x[i], along += unit[pass][i] * grad[pass][i];
                reached |= grad[pass][i] != 0;
            }
        }
        if (l2norm) along = sum_over_lanes<32>(along), reached = warp_ballot(reached);
        #pragma unroll
        for (int pass = 0; pass < passes; pass++) {
            const int c = (32 * pass + threadIdx.x % 32) * vec;
            #pragma unroll
            for (int i = 0; i < vec; i++)
                grad[pass][i] = reached ? factor * (grad[pass][i] - along * unit[pass][i]) : 0;
            if (c < K) put(result + c, grad[pass]);
        }
    };
    ${both}
]]

local FINISH_ONE = cuda [[
    finish(${row}[0],
           ${parts}[0],
           ${result}[0]);
]]

---Whether those of query and key wait for the last kernel. A block that has whole rows applies the norm itself.
---@param p Problem
---@param c Config
---@return boolean
function gradients.wait(p, c) return p.H > p.Hq or p.l2norm and (c.strategy == "scan" or 16 * c.crew < p.K) end

---CUDA for the Rows of Results, by their names there.
---@param p Problem
---@param c Config
---@return table<string, string>
function gradients.rows(p, c)
    local rows = { erases = gate_gradients.rows(p, c, "erase"), log_decays = gate_gradients.rows(p, c, "log_decay") }
    for field, name in pairs { queries = "query", keys = "key" } do
        local waits = gradients.wait(p, c)
        rows[field] = waits and tokens.buffer_rows(name .. "_parts", "K") or tokens.rows("grad_" .. name)
    end
    return rows
end

---Defines Results, and returns CUDA that declares `results` for `sequence` and `head`, from channel `c` on.
---@param plan Plan
---@param c Config
---@return Code
function gradients.begin(plan, c)
    local waits = gradients.wait(plan.p, c)
    if waits then
        tokens.buffer(plan, "key_parts", "f32", "K")
        tokens.buffer(plan, "query_parts", "f32", "K")
    end
    plan:include(RESULTS {
        element = waits and "f32" or "dtype", share = gate_gradients.share(c, "erase"),
        erase_element = gate_gradients.waits(plan.p, c, "erase") and "f32" or "erase_dtype",
        decay_element = gate_gradients.waits(plan.p, c, "log_decay") and "f32" or "decay_dtype",
    })
    return DECLARATION(gradients.rows(plan.p, c))
end

---@param plan Plan
---@param c Config
function gradients.finish(plan, c)
    local p, both = plan.p, {}
    if not gradients.wait(p, c) then return end
    for i, name in ipairs { "query", "key" } do
        both[i] = FINISH_ONE {
            row = tokens.rows(name), parts = tokens.buffer_rows(name .. "_parts", "K"),
            result = tokens.rows("grad_" .. name),
        }
    end
    local rows = signature.rows(p)
    plan:kernel {
        name = "gdn2_finish",
        grid = expr.ceil_div(rows * p.T * p.Hq, WARPS),
        block = 32 * WARPS,
        body = FINISH {
            run = math.min(4, p.tensors.key.width), warps = WARPS, rows = tostring(rows), both = both,
        },
    }
end

return gradients
