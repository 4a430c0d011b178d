-- One small kernel for the tokens that the others leave out. It writes zeros for them, and checks cu_seqlens.
--
-- Tokens outside every packed sequence are padding. So, to the backward op, are those at the end of a sequence that
-- no gradient reaches: theirs are zero, and their NaNs, times zero, would spoil those of all earlier tokens.
local cuda = require "lib.template"
local expr = require "lib.expr"
local gate_gradients = require "gdn2.gate_gradients"
local gradients = require "gdn2.gradients"
local lists = require "lib.lists"
local signature = require "gdn2.signature"
local states = require "gdn2.states"
local tokens = require "gdn2.tokens"

local padding = {}

local WARPS, ROWS_PER_WARP = 8, 8

local ZEROS = cuda [[
    // By a warp.
    template <int count, class Element> __device__ __forceinline__ void clear_row(Element* row) {
        #pragma unroll
        for (int first = 0; first < count; first += 32)
            if (first + threadIdx.x % 32 < count) row[first + threadIdx.x % 32] = Element(0.0f);
    }

    // How many of `count` rows are all zeros, from the last one back. By a block.
    template <int width, class Row> __device__ __forceinline__ int trailing_zero_rows(int count, Row row) {
        constexpr int each = ${each};
        if (!count || row(count - 1)[0] != 0) return 0;
        int& shortest = *(int*)shared_memory();
        int zeros = count;
        if (threadIdx.x == 0) shortest = count;
        sync_block();
        for (int done = 0; done < zeros; done += ${warps} * each) {
            int own = count;
            #pragma unroll
            for (int i = 0; i < each; i++) {
                const int n = min(done + int(threadIdx.x) / 32 * each + i, count - 1);
                #pragma unroll
                for (int first = 0; first < width; first += 32)
                    if (row(count - 1 - n)[min(first + int(threadIdx.x) % 32, width - 1)] != 0) own = min(own, n);
            }
            if (own < count) atomic_min(&shortest, own);
            sync_block();
            zeros = shortest;
            sync_block();
        }
        return zeros;
    }
]]

local KERNEL = cuda [[
    constexpr int warps = ${warps};
    const Sequences sequences = ${sequences};
    auto clear = [&](const Sequence& sequence, int head, int t) {
        ${clear}
    };
    ${parts}
]]

local OUTSIDE = cuda [[
    const i64 thread = i64(blockIdx.x) * (32 * warps) + threadIdx.x, threads = i64(gridDim.x) * (32 * warps);
    bool bad = false;
    for (i64 s = thread; s <= S; s += threads) bad |= cu_seqlens[s] < (s ? cu_seqlens[s - 1] : 0) || cu_seqlens[s] > T;
    if (bad) report(bad_cu_seqlens);

    // A warp takes a token and a head.
    const int begin = sequences.cut(0), inside = max(sequences.cut(S) - begin, 0);
    for (i64 task = thread / 32; task < (T - inside) * H; task += threads / 32) {
        const int t = task / H;
        clear({0, 0, 0, int(T)}, task % H, t < begin ? t : t + inside);
    }
]]

local TRIM = cuda [[
    // A block takes a sequence and a head.
    if (blockIdx.x >= sequences.count * H) return;
    const int head = blockIdx.x % H;
    const Sequence sequence = sequences.whole(blockIdx.x / H);
    const auto grad_outputs = ${grad_outputs};
    const auto* const grad_last = ${grad_last}.data;
    int length = sequence.length;
    if (!${has_grad_last} || trailing_zero_rows<W>(K, [&](int c) { return grad_last + c * W; }) == K)
        length -= trailing_zero_rows<V>(length, [&](int t) { return grad_outputs[t]; });
    if (threadIdx.x == 0) lengths[blockIdx.x] = length;
    for (int t = length + threadIdx.x / 32; t < sequence.length; t += warps) clear(sequence, head, t);
]]

---@param plan Plan
---@param results [string, integer][] CUDA for the Rows to clear, each with its width
---@param blocks Int that `last` needs
---@param last Text
local function launch(plan, results, blocks, last)
    local p = plan.p
    local clear = lists.map(results, function(rows) return ("clear_row<%d>(%s[t]);"):format(rows[2], rows[1]) end)
    if p.has.cu_seqlens then
        plan:fault("bad_cu_seqlens", {
            tensor = "cu_seqlens", complaint = "has an entry that is outside 0 to T, or less than the one before it",
        })
        blocks = expr.max(blocks, expr.min(p.T * p.H // (WARPS * ROWS_PER_WARP) + 1, 2 * p.target.multiprocessors))
    end
    plan:include(ZEROS { warps = WARPS, each = ROWS_PER_WARP })
    plan:kernel {
        name = "gdn2_padding",
        grid = blocks,
        block = 32 * WARPS,
        shared = 4,
        body = KERNEL {
            warps = WARPS, sequences = tokens.sequences(p), clear = clear,
            parts = { p.has.cu_seqlens and OUTSIDE or {}, last },
        },
    }
end

---The last step of gdn2.forward. It runs beside the kernel before it (PDL), since they write different rows.
---@param plan Plan
---@param p Problem
function padding.forward(plan, p)
    if not p.has.cu_seqlens then return end
    launch(plan, { { tokens.rows "output", p.V } }, 0, "if (thread == 0) await_previous();")
end

---CUDA for the top of that kernel.
---@param p Problem
---@return Text
function padding.may_start(p) return p.has.cu_seqlens and p.has.output and "let_next_start();" or {} end

---The first step of gdn2.backward. It leaves `lengths`, the tokens of each sequence and head that a gradient reaches.
---@param plan Plan
---@param p Problem
---@param c Config
function padding.backward(plan, p, c)
    local heads, by_channel = signature.sequences(p) * p.H, gradients.rows(p, c)
    local function of_gate(name) return { gate_gradients.rows(p, c, name), gate_gradients.width(p, c, name) } end
    plan:buffer("lengths", "i32", heads)
    launch(plan, {
        { by_channel.queries, p.K }, { by_channel.keys, p.K }, of_gate "erase", of_gate "log_decay",
        { tokens.rows "grad_value", p.V }, of_gate "write",
    }, heads, TRIM {
        grad_outputs = tokens.rows "grad_output", grad_last = states.last(p),
        has_grad_last = p.has.grad_final_state or p.has.grad_summary,
    })
end

return padding
