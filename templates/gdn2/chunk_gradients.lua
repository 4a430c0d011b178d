-- The second half of gdn2.backward on tensor cores: the gradients that are sums over the columns of the state.
--
-- Given the updates and their gradients, no channel needs another. So a warp takes 16 channels over a span of chunks.
-- It replays the state and rewinds its gradient, 16 columns at a time, and neither reaches memory. The kernel is
-- persistent: its registers leave room for no second block, so each span's epilogue starts the copies for the next.
local block = require "lib.block"
local chunk = require "gdn2.chunk"
local cuda = require "lib.template"
local expr = require "lib.expr"
local gate_gradients = require "gdn2.gate_gradients"
local gradients = require "gdn2.gradients"
local signature = require "gdn2.signature"
local span_inputs = require "gdn2.span_inputs"
local tokens = require "gdn2.tokens"

local chunk_gradients = {}

local REGISTERS = { [32] = 168, [64] = 255 } -- by the span
local WORK_BYTES = 128 -- of the next work and its Gates

local GRADIENTS = cuda [[
    // The gradients of a chunk's links and scores, each with only the pairs that meet at a level.
    struct Pairs {
        Square links[levels], scores[levels];
        f32 own_scores[chunk_tokens];
    };

    // The gradients of a chunk's factors, at first those of its Record.
    struct Gradients {
        Block query, key, probe;
        f32 whole[2];  // this lane's share

        // Undoes the merging of groups. The gradient of a log decay is the sum of all terms that the decay is a factor
        // of, so nothing cancels. Returns it, and leaves the gradients of the undecayed rows.
        __device__ __forceinline__ Block descend(Channels& x, const Pairs& pairs) {
            f32 common[2];
            #pragma unroll
            for (int r = 0; r < 2; r++) common[r] = x.decays[r].whole * sum_over_lanes<4>(whole[r]);
            Block log_decay = make_block([&](int r, int) { return common[r]; });
            auto on_rows = [&](int r, int i) {
                return x.query.at(r, i) * query.at(r, i) + x.probe.at(r, i) * probe.at(r, i);
            };
            #pragma unroll
            for (int level = levels - 1; level >= 0; level--) {
                #pragma unroll
                for (int r = 0; r < 2; r++) {
                    const Decays<4, 1>& decays = x.decays[r];
                    const int size = min(1 << level, 4);
                    f32 terms[4] = {};  // that span the other group, at the first token of this one
                    #pragma unroll
                    for (int i = 0; i < 4; i++) {
                        terms[i / size * size] += decays.in_odd_group(level, i)
                                                      ? decays.since[level + 1][i] * on_rows(r, i)
                                                      : decays.until[level + 1][i] * x.key.at(r, i) * key.at(r, i);
                        query.at(r, i) *= decays.before(level, i), probe.at(r, i) *= decays.before(level, i);
                        key.at(r, i) *= decays.after(level, i);
                    }
                    if (level == 3) terms[0] = sum_over_lanes<2>(terms[0]);
                    #pragma unroll
                    for (int first = 0; first < 4; first += size) {
                        const f32 theirs = decays.of_other_group(level, terms, first);
                        #pragma unroll
                        for (int i = first; i < first + size; i++) log_decay.at(r, i) += theirs;
                    }
                }
                const Operand keys = x.until(level, x.key);
                query.add(keys, pairs.scores[level].right<false>());
                probe.add(keys, pairs.links[level].right<false>());
                key.add(x.since(level, x.query), pairs.scores[level].right<true>());
                key.add(x.since(level, x.probe), pairs.links[level].right<true>());
            }
            const auto own = load<Vector<f32, 4>>(pairs.own_scores + threadIdx.x % 4 * 4);
            #pragma unroll
            for (int n = 0; n < 8; n++) {
                const int r = n / 4, i = n % 4;
                query.at(r, i) *= x.decays[r].since[0][i], probe.at(r, i) *= x.decays[r].since[0][i];
                log_decay.at(r, i) += on_rows(r, i);
                query.at(r, i) += own[i] * x.key.at(r, i), key.at(r, i) += own[i] * x.query.at(r, i);
            }
            return log_decay;
        }
    };

    // 16 channels by 16 columns of what State::store_rounded wrote.
    struct Checkpoint {
        Vector<u32, 2> words[2];

        __device__ __forceinline__ Checkpoint(const dtype* step, int tile) {
            const u32 lane = threadIdx.x % 32, unit = lane % 4 * 8 + lane / 4 % 4 * 2 + lane / 16;
            #pragma unroll
            for (int h = 0; h < 2; h++) words[h] = load<Vector<u32, 2>>(step + 256 * tile + 128 * h + 4 * unit);
        }
        __device__ __forceinline__ Block block() const {
            return make_block([&](int r, int i) { return unpack(words[i % 2][i / 2], r); });
        }
    };
]]

local FIND_NORMS = cuda [[
    #pragma unroll
    for (int first = 0; first < span; first += 8 * crew) {
        const int t = min(first + int(threadIdx.x / 4), span - 1);
        auto of = [&](const Band<dtype>& band, const Rows<const dtype>& whole) {
            return bands > 1 ? inverse_norm<4, 8>(whole[min(t, length - 1)]) : inverse_norm<4, 8, 16 * crew>(band[t]);
        };
        const f32 of_query = of(inputs.queries, gates.queries), of_key = of(inputs.keys, gates.keys);
        if (first + threadIdx.x / 4 < span && lane % 4 == 0) inputs.of_query[t] = of_query, inputs.of_key[t] = of_key;
    }
]]

local THROUGH_NORMS = cuda [[
    // Take those of query and key back through their norms. The warps add their shares of each token's two sums.
    f32 along[8];
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        along[i] = x.query.at(0, i) * own.query.at(0, i) + x.query.at(1, i) * own.query.at(1, i);
        along[4 + i] = x.key.at(0, i) * of_key.at(0, i) + x.key.at(1, i) * of_key.at(1, i);
    }
    sum_each_over_lanes<8, 4>(along);
    auto& shares = shared.along;
    #pragma unroll
    for (int i = 0; i < 8; i++)
        if (lane < 4) shares[warp][lane][i] = along[i];
    sync_block();
    #pragma unroll
    for (int i = 0; i < 8; i++) along[i] = lane / 4 < steps ? shares[lane / 4][lane % 4][i] : 0;
    sum_each_over_lanes<8, 4>(along);
    #pragma unroll
    for (int e = 0; e < 8; e++) {
        const int r = e / 4, i = e % 4, t = n * chunk_tokens + lane % 4 * 4 + i;
        of_query.at(r, i) = inputs.of_query[t] * (of_query.at(r, i) - along[i] * (per_scale * x.query.at(r, i)));
        of_key.at(r, i) = inputs.of_key[t] * (of_key.at(r, i) - along[4 + i] * x.key.at(r, i));
    }
]]

local THROUGH_GATE = cuda [[
    // Take that of a raw decay back through its activation.
    #pragma unroll
    for (int e = 0; e < 8; e++) {
        const int r = e / 4, i = e % 4;
        const f32 grad = real && i < count(n) ? log_decay.at(r, i) : 0;
        log_decay.at(r, i) = gates.decay_gate.backward(given.log_decay[r][i] + bias[r], grad, of_a_log);
        of_bias[r] += log_decay.at(r, i);
    }
]]

local KEEP_PARAMETERS = cuda [[
    const int step = number % bands * crew + warp, c = 16 * step + lane / 4 * 2;
    f32* const parts = parameter_parts + i64(number / bands) * (K + steps);
    sum_each_over_lanes<4>(of_bias);
    of_a_log = sum_over_lanes<32>(of_a_log);
    if (lane % 4 == 0 && c < K) parts[c] = of_bias[0], parts[c + 1] = of_bias[1];
    if (lane == 0 && step < steps) parts[K + step] = of_a_log;
]]

local KERNEL = cuda [[
    constexpr int steps = ceil_div(K, 16), bands = ceil_div(steps, crew), tiles = ceil_div(W, 16);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const f32 query_scale = scale, per_scale = fabs(scale) >= FLT_MIN ? 1 / scale : 0;

    // A block takes one band of channels of one span of one head at a time.
    struct Work {
        Sequence sequence;
        u32 number;
    };
    using Tile = char[span][32 * tiles + 16];
    struct Shared {
        SpanInputs inputs;
        Pairs pairs[chunks];
        Tile updates, grad_updates, grad_outputs;
        f32 along[crew][4][8];
        Work next;
        Gates next_gates;
    };
    static_assert(sizeof(Shared) == ${shared});
    Shared& shared = *(Shared*)shared_memory();
    SpanInputs& inputs = shared.inputs;
    auto along = [&](Tile& from, int n, int tile) {
        return fetch<false>([&](u32 row, u32 byte) { return from[16 * n + row] + 32 * tile + byte; });
    };
    auto down = [&](Tile& from, int n, int tile) {
        return fetch<true>([&](u32 row, u32 byte) { return from[16 * n + row] + 32 * tile + byte; });
    };
    auto checkpoint_of = [&](u32 number) {
        return (i64(number / bands) * steps + min(int(number % bands * crew) + warp, steps - 1)) * (256 * tiles);
    };
    auto keep_parameters = [&](u32 number, f32 (&of_bias)[2], f32 of_a_log) {
        ${keep_parameters}
    };

    // The block's first work from a number on that has any tokens.
    auto find_work = [&](u32 number) {
        for (; number < work_count; number += gridDim.x) {
            const Sequence found = ${sequences}.from_piece(number / bands / H, span, number / bands % H);
            if (found.length) return Work{found, number};
            f32 none[2] = {};
            keep_parameters(number, none, 0);
        }
        return Work{};
    };

    auto announce = [&](Work work) {
        const Sequence sequence = work.sequence;
        const int head = work.number / bands % H;
        ${gates}
        shared.next = work, shared.next_gates = gates;
    };

    // The copies for the next work, in two steps.
    auto fetch_tiles = [&] {
        const Sequence sequence = shared.next.sequence;
        const int head = shared.next.number / bands % H;
        if (!sequence.length) return;
        auto copy = [&](Tile& to, const auto& rows, int count) {
            constexpr u32 across = ceil_pow2(2 * tiles), at_once = 32 * crew / across;
            const u32 v = threadIdx.x % across * 8;
            const auto pieces = rows.from(v);
            #pragma unroll
            for (u32 pass = 0; pass < ceil_div(span, at_once); pass++) {
                const u32 t = pass * at_once | threadIdx.x / across;
                if ((at_once <= span || t < span) && v < 16 * tiles)
                    copy_async<16>(to[t / 16 * 16 + row_of_token(t % 16)] + 2 * v, pieces[t],
                                   t < sequence.length && v < count);
            }
        };
        copy(shared.updates, ${updates}, W);
        copy(shared.grad_updates, ${grad_updates}, W);
        copy(shared.grad_outputs, ${grad_outputs}, V);
    };
    auto fetch_chunk = [&](int n) {
        const int length = shared.next.sequence.length;
        const Gates& gates = shared.next_gates;
        if (length) inputs.fill(gates, shared.next.number % bands, n, length);
        if (const int t = n * chunk_tokens + threadIdx.x; threadIdx.x < chunk_tokens && t < length) {
            if (!wide_erase) prefetch(gates.erases[t]);
            if (!wide_decay) prefetch(gates.log_decays[t]);
        }
    };

    // Prologue.
    if (const Work first = find_work(blockIdx.x); threadIdx.x == 0) announce(first);
    sync_block();
    fetch_tiles();
    #pragma unroll 1
    for (int n = 0; n < chunks; n++) fetch_chunk(n);

    #pragma unroll 1
    while (shared.next.sequence.length) {
        const Sequence sequence = shared.next.sequence;
        const u32 number = shared.next.number;
        const int length = sequence.length, head = number / bands % H;
        const int c = 16 * (number % bands * crew + warp) + lane / 4 * 2;
        const bool real = K % (16 * crew) == 0 || c < K;
        auto count = [&](int n) { return length - n * chunk_tokens - lane % 4 * 4; };
        const Gates gates = shared.next_gates;

        // Start the reads that are not copies.
        const i64 checkpoint = checkpoint_of(number);
        for (int at = 64 * lane; at < 256 * tiles; at += 64 * 32)
            prefetch(states + checkpoint + at), prefetch(grad_states + checkpoint + at);
        const int own_token = min(int(threadIdx.x), min(length, span) - 1);
        const erase_dtype narrow_erase = wide_erase ? erase_dtype() : *gates.erases[own_token];
        const decay_dtype narrow_log_decay = wide_decay ? decay_dtype() : *gates.log_decays[own_token];
        f32 bias[2] = {};
        if (has_dt_bias && wide_decay && real) bias[0] = gates.bias[c], bias[1] = gates.bias[c + 1];
        const Work next = find_work(number + gridDim.x);
        copy_commit();
        copy_wait<0>();
        sync_block();
        if (threadIdx.x == 0) announce(next);
        ${find_norms}

        // The gradients of the pairs, which all channels share.
        for (int task = warp; task < 2 * chunks; task += crew) {
            const int n = task / 2;
            Block all = {};
            #pragma unroll
            for (int tile = 0; tile < tiles; tile++)
                all.add(along(task % 2 ? shared.grad_outputs : shared.grad_updates, n, tile).other_side(),
                        along(shared.updates, n, tile));
            Square* const squares = task % 2 ? shared.pairs[n].scores : shared.pairs[n].links;
            #pragma unroll
            for (int level = 0; level < levels; level++)
                squares[level].fill(make_block([&](int r, int i) {
                    const Pair pair(r, i);
                    return pair.meets(level) && pair.row > pair.column ? all.at(r, i) : 0;
                }));
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                const Pair pair(i % 2, i);
                if (task % 2 && pair.row == pair.column) shared.pairs[n].own_scores[pair.row] = all.at(i % 2, i);
            }
        }

        // The narrow gates.
        if (const int t = threadIdx.x; t < span) {
            if (!wide_erase) inputs.narrow_erase[t] = t < length ? beta_of<f32>(narrow_erase) : 0;
            if (!wide_decay) inputs.narrow_log_decay[t] = t < length ? gates.activated(narrow_log_decay, 0) : 0;
        }
        sync_block();

        // Each chunk's factors, as in its Record.
        Checkpoint first(states + checkpoint, 0), last(grad_states + checkpoint, 0);
        Operand queries[chunks], keys[chunks], probes[chunks];
        f32 whole[chunks][2];
        #pragma unroll
        for (int n = 0; n < chunks; n++) {
            Channels x(inputs.read(n, query_scale), count(n), bias, gates.decay_gate);
            queries[n] = x.since(levels, x.query), probes[n] = x.since(levels, x.probe);
            keys[n] = x.until(levels, x.key), whole[n][0] = x.decays[0].whole, whole[n][1] = x.decays[1].whole;
        }

        // The gradients of the factors.
        Gradients grads[chunks] = {};
        #pragma unroll 1
        for (int tile = 0; tile < tiles; tile++) {
            Block state[chunks] = {first.block()}, grad = last.block();
            if (tile + 1 < tiles) first = {states + checkpoint, tile + 1}, last = {grad_states + checkpoint, tile + 1};
            auto faded = [&](Block& x, int n) {
                return make_block([&](int r, int i) { return whole[n][r] * x.at(r, i); });
            };
            #pragma unroll
            for (int n = 1; n < chunks; n++) {
                state[n] = faded(state[n - 1], n - 1);
                state[n].add(keys[n - 1], down(shared.updates, n - 1, tile));
            }
            #pragma unroll
            for (int n = chunks - 1; n >= 0; n--) {
                grads[n].query.add(state[n].left(), along(shared.grad_outputs, n, tile));
                grads[n].probe.add(state[n].left(), along(shared.grad_updates, n, tile));
                grads[n].key.add(grad.left(), along(shared.updates, n, tile));
                #pragma unroll
                for (int i = 0; i < 8; i++) grads[n].whole[i / 4] += state[n].at(i / 4, i % 4) * grad.at(i / 4, i % 4);
                if (!n) break;
                grad = faded(grad, n);
                grad.add(queries[n], down(shared.grad_outputs, n, tile));
                grad.add(probes[n], down(shared.grad_updates, n, tile));
            }
        }

        // Epilogue: the gradients of the caller's rows. `grads` shifts, so the loop can stay rolled.
        ${results}
        f32 of_bias[2] = {}, of_a_log = 0;
        #pragma unroll 1
        for (int n = 0; n < chunks; n++) {
            const Raw given = inputs.read(n, query_scale);
            sync_block();
            if (!n) fetch_tiles();
            fetch_chunk(n);
            if (n * chunk_tokens >= length) continue;
            Channels x(given, count(n), bias, gates.decay_gate);
            Gradients& own = grads[0];
            Block log_decay = own.descend(x, shared.pairs[n]);
            Block of_query = make_block([&](int r, int i) { return query_scale * own.query.at(r, i); });
            Block of_key =
                make_block([&](int r, int i) { return own.key.at(r, i) - x.erase.at(r, i) * own.probe.at(r, i); });
            ${through_norms}
            ${through_gate}
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                auto found = [&](int r) {
                    return Found{of_query.at(r, i), of_key.at(r, i), -x.key.at(r, i) * own.probe.at(r, i),
                                 log_decay.at(r, i)};
                };
                const int t = n * chunk_tokens + lane % 4 * 4 + i;
                results.write<4, 2>(t, real && t < length, {found(0), found(1)});
            }
            #pragma unroll
            for (int later = 1; later < chunks; later++) grads[later - 1] = grads[later];
        }
        keep_parameters(number, of_bias, of_a_log);
    }
]]

---@param p Problem
---@param span integer
---@param crew integer
---@return integer bytes
function chunk_gradients.shared(p, span, crew)
    local pairs_bytes = 8 * 512 + 4 * chunk.TOKENS
    local row_bytes = 2 * expr.round_up(signature.columns(p), 16) + 16 --[[@as integer]]
    local of_span = span // chunk.TOKENS * pairs_bytes + 3 * span * row_bytes
    return span_inputs.bytes(p, span, crew) + of_span + 128 * crew + WORK_BYTES
end

---The blocks that a multiprocessor runs at once.
---@param p Problem
---@param c Config
---@return integer
function chunk_gradients.resident(p, c)
    local shared = chunk_gradients.shared(p, c.span, c.crew)
    return block.resident(p.target, { threads = 32 * c.crew, shared = shared, registers = REGISTERS[c.span] })
end

---@param plan Plan
---@param p Problem
---@param c Config
function chunk_gradients.plan(plan, p, c)
    local shared, results = chunk_gradients.shared(p, c.span, c.crew), gradients.begin(plan, c)
    local activates = p.decay_gate ~= "none" and not gate_gradients.waits(p, c, "log_decay")
    local count = tokens.pieces(p, c.span) * p.H * expr.ceil_div(p.K, 16 * c.crew)
    local resident = chunk_gradients.resident(p, c)
    span_inputs.include(plan, c)
    plan:include(GRADIENTS)
    plan:argument("work_count", count)
    plan:kernel {
        name = "gdn2_chunk_gradients",
        grid = expr.min(count, resident * p.target.multiprocessors),
        block = 32 * c.crew,
        resident = resident,
        shared = shared,
        body = KERNEL {
            shared = shared, sequences = tokens.sequences(p), gates = tokens.gates(p),
            updates = tokens.buffer_rows("updates", "W"), grad_updates = tokens.buffer_rows("grad_updates", "W"),
            grad_outputs = tokens.rows "grad_output", find_norms = p.l2norm and FIND_NORMS or {},
            results = results,
            through_norms = p.l2norm and not gradients.wait(p, c) and THROUGH_NORMS or {},
            through_gate = activates and THROUGH_GATE or {},
            keep_parameters = activates and gate_gradients.learns(p) and KEEP_PARAMETERS or {},
        },
    }
    if activates then gate_gradients.add_parameters(plan, tokens.pieces(p, c.span), (p.K + 15) // 16) end
    gradients.finish(plan, c)
end

return chunk_gradients
