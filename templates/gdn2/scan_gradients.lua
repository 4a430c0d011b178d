-- The second half of gdn2.backward in f32: the gradients that are sums over the columns of the state.
--
-- Given the updates and their gradients, each element of the state follows a linear recurrence of its own. So a thread
-- takes one channel and a few tokens, replays them for one column after another, and keeps the sums to itself.
local cuda = require "lib.template"
local expr = require "lib.expr"
local gradients = require "gdn2.gradients"
local scan = require "gdn2.scan"
local tokens = require "gdn2.tokens"

local THREADS, HELD, SLAB = 128, 8, 16

local KERNEL = cuda [[
    constexpr int span = ${span}, threads = ${threads}, own = ${held}, slab = ${slab};
    constexpr int relay = span / own, band = threads / relay, bands = ceil_div(K, band);  // lanes, channels, blocks
    const i64 piece = blockIdx.x / bands / H;
    const int head = blockIdx.x / bands % H, first_channel = blockIdx.x % bands * band;
    const Sequence sequence = ${sequences}.from_piece(piece, span, head);
    if (!sequence.length) return;
    ${gates}
    const auto update_rows = ${updates};
    const auto grad_update_rows = ${grad_updates};
    const auto grad_outputs = ${grad_outputs};
    const f32* const before = ${before};
    const f32* const after = grad_states + (piece * H + head) * (K * W);

    // Some columns at a time. The lanes of a relay read 16 bytes each, side by side.
    using Column = Vector<f32, 4>[own / 4 * relay + 1];
    struct Shared {
        Column updates[slab], grad_updates[slab], grad_outputs[slab];
        f32 before[band][slab + 1], after[band][slab + 1], of_query[span], of_key[span];
    };
    static_assert(sizeof(Shared) <= ${shared});
    Shared& shared = *(Shared*)shared_memory();
    auto at = [](Column& column, int t) -> f32& { return column[t % own / 4 * relay + t / own][t % 4]; };
    for (int t = threadIdx.x / 32; t < span; t += threads / 32) {
        const f32 of_query = inverse_norm<32, 1>(gates.queries[min(t, sequence.length - 1)]);
        const f32 of_key = inverse_norm<32, 1>(gates.keys[min(t, sequence.length - 1)]);
        if (threadIdx.x % 32 == 0) shared.of_query[t] = f32(scale) * of_query, shared.of_key[t] = of_key;
    }
    sync_block();

    // This thread's tokens. Those past the end change nothing.
    const int leg = threadIdx.x % relay, row = threadIdx.x / relay, c = first_channel + row;
    struct Seen {  // by the recurrence, or the gradient of that. The query is scaled, and a probe is -erase * key
        f32 query, key, probe, log_decay;
    };
    Seen seen[own] = {}, grad[own] = {};
    f32 decay[own], whole = 1;
    #pragma unroll
    for (int i = 0; i < own; i++) {
        const int t = own * leg + i;
        if (t < sequence.length && c < K) {
            const f32 unit = shared.of_key[t] * gates.keys[t][c];
            seen[i] = {shared.of_query[t] * gates.queries[t][c], unit, -unit * gates.erase(t, c),
                       gates.log_decay(t, c)};
        }
        whole *= decay[i] = expf(seen[i].log_decay);
    }

    // An affine prefix scan over a `relay` of lanes, each a `leg`.
    // What reaches each leg, if `start` enters at one end and a leg takes x to whole * x + added.
    auto hand_over = [&](f32 start, f32 added, int direction) {
        const int passed = direction > 0 ? leg : relay - 1 - leg;
        f32 factor = whole, x = passed ? added : whole * start + added;
        #pragma unroll
        for (int reach = 1; reach < relay; reach *= 2) {
            const f32 earlier = warp_shuffle(x, threadIdx.x - direction * reach);
            const f32 earlier_factor = warp_shuffle(factor, threadIdx.x - direction * reach);
            if (passed >= reach) x += factor * earlier, factor *= earlier_factor;
        }
        x = warp_shuffle(x, threadIdx.x - direction);
        return passed ? x : start;
    };

    // Main loop: stage a slab of columns in shared memory, and replay each.
    for (int first = 0; first < W; first += slab) {
        if (first) sync_block();
        for (int n = threadIdx.x; n < span * slab; n += threads) {
            const int t = n / slab, j = n % slab;
            const bool real = t < sequence.length && first + j < W;
            at(shared.updates[j], t) = real ? update_rows[t][first + j] : 0;
            at(shared.grad_updates[j], t) = real ? grad_update_rows[t][first + j] : 0;
            at(shared.grad_outputs[j], t) = real && (W == V || first + j < V) ? f32(grad_outputs[t][first + j]) : 0;
        }
        for (int n = threadIdx.x; n < band * slab; n += threads) {
            const int i = n / slab, j = n % slab, element = (first_channel + i) * W + first + j;
            const bool real = first_channel + i < K && first + j < W;
            shared.before[i][j] = real ? before[element] : 0;
            shared.after[i][j] = real ? after[element] : 0;
        }
        sync_block();
        for (int j = 0; j < min(slab, W - first); j++) {
            f32 update[own], grad_update[own], grad_answer[own], faded[own], element = 0, grad_element = 0;
            #pragma unroll
            for (int i = 0; i < own; i++) {
                const int n = i / 4 * relay + leg;
                update[i] = shared.updates[j][n][i % 4], grad_update[i] = shared.grad_updates[j][n][i % 4];
                grad_answer[i] = shared.grad_outputs[j][n][i % 4];
            }

            // First from zero, for the other legs.
            #pragma unroll
            for (int i = 0, back = own - 1; i < own; i++, back--) {
                element = decay[i] * element + seen[i].key * update[i];
                grad_element += seen[back].query * grad_answer[back];
                grad_element = decay[back] * (grad_element + seen[back].probe * grad_update[back]);
            }
            element = hand_over(shared.before[row][j], element, 1);
            grad_element = hand_over(shared.after[row][j], grad_element, -1);
            #pragma unroll
            for (int i = 0; i < own; i++) {
                faded[i] = decay[i] * element;
                element = faded[i] + seen[i].key * update[i];
                grad[i].query += element * grad_answer[i];
                grad[i].probe += faded[i] * grad_update[i];
            }
            #pragma unroll
            for (int i = own - 1; i >= 0; i--) {
                grad_element += seen[i].query * grad_answer[i];
                grad[i].key += grad_element * update[i];
                grad_element += seen[i].probe * grad_update[i];
                grad[i].log_decay += grad_element * faded[i];
                grad_element *= decay[i];
            }
        }
    }

    // Epilogue: the gradients of the caller's rows.
    ${results}
    #pragma unroll
    for (int i = 0; i < own; i++) {
        const int t = own * leg + i;
        const bool real = t < sequence.length && c < K;
        const f32 of_key = grad[i].key - (real ? gates.erase(t, c) : 0) * grad[i].probe;
        const Found found{f32(scale) * grad[i].query, of_key, -seen[i].key * grad[i].probe, grad[i].log_decay};
        results.write<relay, 1>(t, real, {found});
    }
]]

---@param plan Plan
---@param p Problem
---@param c Config
return function(plan, p, c)
    local band = THREADS * HELD // c.span
    local shared = expr.round_up(4 * (3 * SLAB * (c.span + 4) + 2 * band * (SLAB + 1) + 2 * c.span), 16)
    plan:kernel {
        name = "gdn2_scan_gradients",
        grid = tokens.pieces(p, c.span) * p.H * expr.ceil_div(p.K, band),
        block = THREADS,
        shared = shared,
        body = KERNEL {
            span = c.span, threads = THREADS, held = HELD, slab = SLAB, shared = shared,
            sequences = tokens.sequences(p), gates = tokens.gates(p), results = gradients.begin(plan, c),
            updates = tokens.buffer_rows("updates", "W"), grad_updates = tokens.buffer_rows("grad_updates", "W"),
            grad_outputs = tokens.rows "grad_output",
            before = scan.from_boundaries(p, c) and scan.boundary(p) or "states + (piece * H + head) * (K * W)",
        },
    }
    gradients.finish(plan, c)
end
