-- The second half of gdn2.backward on tensor cores: the gradients that are sums over the columns of the state.
--
-- Given the updates and their gradients, no channel needs another. So a warp takes 16 channels over a span of chunks.
-- It replays the state and rewinds its gradient, 16 columns at a time, and neither reaches memory.
local chunk = require "gdn2.chunk"
local cuda = require "lib.template"
local expr = require "lib.expr"
local gate_gradients = require "gdn2.gate_gradients"
local gradients = require "gdn2.gradients"
local signature = require "gdn2.signature"
local tokens = require "gdn2.tokens"

local chunk_gradients = {}

local GRADIENTS_BYTES = 104

local CHANNELS = cuda [[
    // Two channels of four tokens, as they are in memory. Nothing is computed here and no read has a branch, so
    // none waits for another. The last token stands in for those after it.
    struct Raw {
        u32 query[4], key[4];
        Packed<erase_dtype, 2> erase[4] = {};
        Packed<decay_dtype, 2> log_decay[4] = {};
        erase_dtype narrow_erase[4] = {};
        decay_dtype narrow_log_decay[4] = {};
        f32 bias[2] = {};
        int count;  // of the tokens from the lane's first to the end of the sequence

        __device__ __forceinline__ Raw(const Gates& gates, int first, int length, bool real) {
            count = real ? length - first - threadIdx.x % 4 * 4 : 0;
            if (has_dt_bias) bias[0] = gates.bias[0], bias[1] = gates.bias[wide_decay];
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                const int t = min(first + int(threadIdx.x % 4 * 4) + i, length - 1);
                query[i] = load<u32>(gates.queries[t]), key[i] = load<u32>(gates.keys[t]);
                if (wide_erase) erase[i].read(gates.erases[t]);
                else narrow_erase[i] = *gates.erases[t];
                if (wide_decay) log_decay[i].read(gates.log_decays[t]);
                else narrow_log_decay[i] = *gates.log_decays[t];
            }
        }
    };

    // A warp's channels by a chunk's tokens.
    struct Channels {
        Block query, key, erase, probe;
        Decays<4, 1> decays[2];

        __device__ __forceinline__ Channels(const Raw& raw, const f32* of_query, const f32* of_key,
                                            const DecayGate<f32>& decay_gate) {
            auto element = [&](const u32* words, int r, int i) { return unpack(i < raw.count ? words[i] : 0, r); };
            query = make_block([&](int r, int i) { return of_query[i] * element(raw.query, r, i); });
            key = make_block([&](int r, int i) { return of_key[i] * element(raw.key, r, i); });
            erase = make_block([&](int r, int i) {
                return wide_erase ? raw.erase[i][r] : beta_of<f32>(raw.narrow_erase[i]);
            });
            probe = make_block([&](int r, int i) { return -erase.at(r, i) * key.at(r, i); });
            #pragma unroll
            for (int r = 0; r < 2; r++) {
                f32 log_decay[4];
                #pragma unroll
                for (int i = 0; i < 4; i++) {
                    const f32 x = wide_decay ? raw.log_decay[i][r] : f32(raw.narrow_log_decay[i]);
                    log_decay[i] = decay_gate(has_dt_bias ? x + raw.bias[r] : x);
                    if (i >= raw.count) log_decay[i] = 0;
                }
                decays[r] = wide_decay || !r ? Decays<4, 1>(log_decay) : decays[0];
            }
        }

        __device__ __forceinline__ Operand since(int level, Block& x) {
            return make_block([&](int r, int i) { return x.at(r, i) * decays[r].since[level][i]; }).left();
        }
        __device__ __forceinline__ Operand until(int level, Block& x) {
            return make_block([&](int r, int i) { return x.at(r, i) * decays[r].until[level][i]; }).left();
        }
    };

    // The gradients of a chunk's links and scores, each with only the pairs that meet at a level.
    struct Pairs {
        Square links[levels], scores[levels];
        f32 own_scores[chunk_tokens];
    };

    // The gradients of a chunk's factors, at first those of its Record.
    struct Gradients {
        Block query, key, probe;
        f32 whole[2];  // this lane's share

        template <class Visit> __device__ __forceinline__ void each_pair(Visit visit) {
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                visit(3 * i, query.at(0, i), query.at(1, i)), visit(3 * i + 1, key.at(0, i), key.at(1, i));
                visit(3 * i + 2, probe.at(0, i), probe.at(1, i));
            }
            visit(12, whole[0], whole[1]);
        }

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
        const int t = first + threadIdx.x / 4;
        const f32 of_query = inverse_norm<4, 8>(gates.queries[min(t, length - 1)]);
        const f32 of_key = inverse_norm<4, 8>(gates.keys[min(t, length - 1)]);
        if (t < span && lane % 4 == 0) shared.of_query[t] = of_query, shared.of_key[t] = of_key;
    }
    sync_block();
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
    auto& shares = shared.along[n];
    #pragma unroll
    for (int i = 0; i < 8; i++)
        if (lane < 4) shares[warp][lane][i] = along[i];
    sync_threads<2, 32 * steps>();
    #pragma unroll
    for (int i = 0; i < 8; i++) along[i] = lane / 4 < steps ? shares[lane / 4][lane % 4][i] : 0;
    sum_each_over_lanes<8, 4>(along);
    const f32 per_scale = fabs(scale) >= FLT_MIN ? 1 / scale : 0;
    #pragma unroll
    for (int e = 0; e < 8; e++) {
        const int r = e / 4, i = e % 4, t = n * chunk_tokens + lane % 4 * 4 + i;
        of_query.at(r, i) = shared.of_query[t] * (of_query.at(r, i) - along[i] * (per_scale * x.query.at(r, i)));
        of_key.at(r, i) = shared.of_key[t] * (of_key.at(r, i) - along[4 + i] * x.key.at(r, i));
    }
]]

local THROUGH_GATE = cuda [[
    // Take that of a raw decay back through its activation.
    #pragma unroll
    for (int e = 0; e < 8; e++) {
        const int r = e / 4, i = e % 4;
        const f32 grad = i < given.count ? log_decay.at(r, i) : 0;
        log_decay.at(r, i) = gates.decay_gate.backward(given.log_decay[i][r] + given.bias[r], grad, of_a_log);
        of_bias[r] += log_decay.at(r, i);
    }
]]

local KEEP_PARAMETERS = cuda [[
    f32* const parts = parameter_parts + i64(blockIdx.x / bands) * (K + steps);
    sum_each_over_lanes<4>(of_bias);
    of_a_log = sum_over_lanes<32>(of_a_log);
    if (lane % 4 == 0 && c < K) parts[c] = of_bias[0], parts[c + 1] = of_bias[1];
    if (lane == 0 && step < steps) parts[K + step] = of_a_log;
]]

local KERNEL = cuda [[
    constexpr int span = ${span}, chunks = span / chunk_tokens, crew = ${crew};
    constexpr int steps = ceil_div(K, 16), bands = ceil_div(steps, crew), tiles = ceil_div(W, 16);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, step = blockIdx.x % bands * crew + warp;
    const int head = blockIdx.x / bands % H, c = 16 * step + lane / 4 * 2;
    const Sequence sequence = ${sequences}.from_piece(blockIdx.x / bands / H, span, head);
    const int length = sequence.length;
    auto keep_parameters = [&](f32 (&of_bias)[2], f32 of_a_log) {
        ${keep_parameters}
    };
    f32 of_bias[2] = {}, of_a_log = 0;
    if (!length) return keep_parameters(of_bias, of_a_log);
    const bool idle = steps % crew && step >= steps;
    ${gates}

    using Tile = char[span][32 * tiles + 16];
    struct Shared {
        Pairs pairs[chunks];
        alignas(16) f32 of_query[span], of_key[span], along[chunks][crew][4][8];
        Tile updates, grad_updates, grad_outputs;
    };
    static_assert(sizeof(Shared) <= ${shared});
    static_assert(sizeof(Shared) - 3 * sizeof(Tile) + 32 * crew * sizeof(Gradients) <= ${shared});
    Shared& shared = *(Shared*)shared_memory();
    auto along = [&](Tile& from, int n, int tile) {
        return fetch<false>([&](u32 row, u32 byte) { return from[16 * n + row] + 32 * tile + byte; });
    };
    auto down = [&](Tile& from, int n, int tile) {
        return fetch<true>([&](u32 row, u32 byte) { return from[16 * n + row] + 32 * tile + byte; });
    };

    // Start every read.
    auto copy = [&](Tile& to, const auto& rows, int count) {
        constexpr u32 across = ceil_pow2(2 * tiles), at_once = 32 * crew / across;
        const u32 v = threadIdx.x % across * 8;
        const auto pieces = rows.from(v);
        #pragma unroll
        for (u32 pass = 0; pass < ceil_div(span, at_once); pass++) {
            const u32 t = pass * at_once | threadIdx.x / across;
            if ((at_once <= span || t < span) && v < 16 * tiles)
                copy_async<16>(to[t / 16 * 16 + row_of_token(t % 16)] + 2 * v, pieces[t], t < length && v < count);
        }
    };
    copy(shared.updates, ${updates}, W);
    copy(shared.grad_updates, ${grad_updates}, W);
    copy(shared.grad_outputs, ${grad_outputs}, V);
    copy_commit();
    const i64 checkpoint = (i64(blockIdx.x / bands) * steps + step) * (256 * tiles);
    for (int n = warp; n < chunks; n += crew) prefetch_chunk(gates, n * chunk_tokens, length);
    for (int at = 64 * lane; at < 256 * tiles && !idle; at += 64 * 32)
        prefetch(states + checkpoint + at), prefetch(grad_states + checkpoint + at);
    const bool real = K % (16 * crew) == 0 || c < K;
    Gates own_gates = gates.from(real ? c : 0);
    auto read = [&](int n) { return Raw(own_gates, n * chunk_tokens, length, real); };
    const Raw raws[] = {${reads}};
    ${find_norms}
    auto channels_of = [&](const Raw& raw, int n) {
        f32 of_query[4], of_key[4];
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            const int t = n * chunk_tokens + lane % 4 * 4 + i;
            of_query[i] = f32(scale) * (l2norm ? shared.of_query[t] : 1);
            of_key[i] = l2norm ? shared.of_key[t] : 1;
        }
        return Channels(raw, of_query, of_key, gates.decay_gate);
    };

    // Each chunk's factors, as in its Record.
    Operand queries[chunks], keys[chunks], probes[chunks];
    f32 whole[chunks][2];
    #pragma unroll
    for (int n = 0; n < chunks; n++) {
        Channels x = channels_of(raws[n], n);
        queries[n] = x.since(levels, x.query), keys[n] = x.until(levels, x.key), probes[n] = x.since(levels, x.probe);
        whole[n][0] = x.decays[0].whole, whole[n][1] = x.decays[1].whole;
    }
    copy_wait<0>();
    sync_block();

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
    sync_block();
    auto leave_tiles = [] { sync_threads<1, 32 * crew>(); };
    if (idle) return leave_tiles();

    // The gradients of the factors.
    Gradients grads[chunks] = {};
    Checkpoint first(states + checkpoint, 0), last(grad_states + checkpoint, 0);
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

    own_gates = gates.from(real ? c : 0);  // again, which frees their registers until here
    Raw raw = read(0);

    // Those of the last chunk move to shared memory, in place of the tiles. Otherwise the loop below would spill.
    auto* const parked = (Vector<f32, 2>*)shared.updates + threadIdx.x;
    leave_tiles();
    grads[chunks - 1].each_pair([&](int i, f32& x, f32& y) { parked[32 * crew * i] = {x, y}; });

    // Epilogue: the gradients of the caller's rows, which are read again. `grads` shifts, so the loop can stay rolled.
    ${results}
    #pragma unroll 1
    for (int n = 0; n * chunk_tokens < min(length, span); n++) {
        const Raw given = raw;
        Channels x = channels_of(given, n);
        if (n + 1 < chunks) raw = read(n + 1);
        Gradients& own = grads[0];
        Block log_decay = own.descend(x, shared.pairs[n]);
        Block of_query = make_block([&](int r, int i) { return f32(scale) * own.query.at(r, i); });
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
        for (int later = 1; later < chunks - 1; later++) grads[later - 1] = grads[later];
        grads[chunks - 2].each_pair([&](int i, f32& x, f32& y) {
            const Vector<f32, 2> both = parked[32 * crew * i];
            x = both[0], y = both[1];
        });
    }
    keep_parameters(of_bias, of_a_log);
]]

---@param p Problem
---@param span integer
---@param crew integer
---@return integer bytes
function chunk_gradients.shared(p, span, crew)
    local pairs_bytes = 8 * 512 + 4 * chunk.TOKENS
    local row_bytes = 2 * expr.round_up(signature.columns(p), 16) + 16 --[[@as integer]]
    return math.max(3 * span * row_bytes, 32 * crew * GRADIENTS_BYTES) + 8 * span
        + span // chunk.TOKENS * (pairs_bytes + 128 * crew)
end

---@param plan Plan
---@param p Problem
---@param c Config
function chunk_gradients.plan(plan, p, c)
    local shared, reads, results = chunk_gradients.shared(p, c.span, c.crew), {}, gradients.begin(plan, c)
    for n = 1, c.span // chunk.TOKENS do
        reads[n] = ("read(%d)"):format(n - 1)
    end
    local activates = p.decay_gate ~= "none" and not gate_gradients.waits(p, c, "log_decay")
    plan:include(CHANNELS)
    plan:kernel {
        name = "gdn2_chunk_gradients",
        grid = tokens.pieces(p, c.span) * p.H * expr.ceil_div(p.K, 16 * c.crew),
        block = 32 * c.crew,
        resident = math.max((c.span > 32 and 8 or 12) // c.crew, 1),
        shared = shared,
        body = KERNEL {
            span = c.span, crew = c.crew, shared = shared, sequences = tokens.sequences(p), gates = tokens.gates(p),
            updates = tokens.buffer_rows("updates", "W"), grad_updates = tokens.buffer_rows("grad_updates", "W"),
            grad_outputs = tokens.rows "grad_output", find_norms = p.l2norm and FIND_NORMS or {},
            reads = table.concat(reads, ", "), results = results,
            through_norms = p.l2norm and not gradients.wait(p, c) and THROUGH_NORMS or {},
            through_gate = activates and THROUGH_GATE or {},
            keep_parameters = activates and gate_gradients.learns(p) and KEEP_PARAMETERS or {},
        },
    }
    if activates then gate_gradients.add_parameters(plan, tokens.pieces(p, c.span), (p.K + 15) // 16) end
    gradients.finish(plan, c)
end

return chunk_gradients
