-- The recurrent form of the gated delta rule: token by token in f32, with the state in registers. A block has some
-- columns of one head, and `lanes` lanes share a vector of them.
local cuda = require "lib.template"
local expr = require "lib.expr"
local gate_gradients = require "gdn2.gate_gradients"
local padding = require "gdn2.padding"
local signature = require "gdn2.signature"
local slots = require "gdn2.slots"
local states = require "gdn2.states"
local tokens = require "gdn2.tokens"

local scan = {}

local SCAN = cuda [[
    constexpr int lanes = ${lanes}, vec = ${run}, warps = ${warps}, staged = ${staged};
    constexpr int across = 32 / lanes, width = warps * across * vec, slices = ceil_div(W, width);
    constexpr int held = 4 * ceil_div(K, 4 * lanes), channels = held * lanes;

    // In shared memory. A probe is -erase * key, and `given` is write * value or the gradient of the output.
    struct alignas(16) Token {
        f32 decay[channels], probe[channels], key[channels], query[channels], given[width];
    };

    // A thread's share of the state, or of its gradient.
    struct Scan {
        f32 state[held][vec];
        int place, column, down;  // of its vector in the block and in the head, and of itself among the `lanes`

        __device__ __forceinline__ Scan(int slice)
            : place((threadIdx.x / 32 * across + threadIdx.x % across) * vec), column(slice * width + place),
              down(threadIdx.x % 32 / across) {}

        __device__ __forceinline__ int channel(int i) const { return (i / 4 * lanes + down) * 4 + i % 4; }
        __device__ __forceinline__ bool writes() const { return down == 0 && column < V; }
        __device__ __forceinline__ bool writes_updates() const { return down == 0 && column < W; }

        // Calls visit(address, element) for the thread's vectors of a state, which lie along its rows in memory.
        template <bool v_first> static constexpr int vector_of = v_first ? ${channel_vector} : vec;
        template <class Element, bool v_first, class Visit>
        __device__ __forceinline__ void each_vector(StateView<Element, v_first> view, Visit visit) {
            #pragma unroll
            for (int n = 0; n < held * vec; n += vector_of<v_first>) {
                const int i = v_first ? n % held : n / vec, j = v_first ? n / held : 0;
                auto element = [&](int m) -> f32& { return v_first ? state[i + m][j] : state[i][m]; };
                if (view.data && channel(i) < K && column < W) visit(view.at(channel(i), column + j), element);
            }
        }
        template <class Element, bool v_first>
        __device__ __forceinline__ void load_state(StateView<Element, v_first> from) {
            #pragma unroll
            for (int n = 0; n < held * vec; n++) state[n / vec][n % vec] = 0;
            each_vector(from, [](Element* address, auto element) {
                const auto x = load_vector<vector_of<v_first>>(address);
                #pragma unroll
                for (int m = 0; m < vector_of<v_first>; m++) element(m) = x[m];
            });
        }
        __device__ __forceinline__ void load_state(Identity from) {
            #pragma unroll
            for (int n = 0; n < held * vec; n++)
                state[n / vec][n % vec] = column < W ? from.element(channel(n / vec), column + n % vec) : 0;
        }
        template <class Element, bool v_first>
        __device__ __forceinline__ void store_state(StateView<Element, v_first> to) {
            each_vector(to, [](Element* address, auto element) {
                f32 x[vector_of<v_first>];
                #pragma unroll
                for (int m = 0; m < vector_of<v_first>; m++) x[m] = element(m);
                put(address, x);
            });
        }

        // The whole block asks L2 for its columns of a state.
        template <class Element, bool v_first>
        __device__ __forceinline__ void prefetch_state(StateView<Element, v_first> from) const {
            constexpr u32 line = 128 / sizeof(Element), lines = ceil_div(v_first ? K : width, line);
            for (u32 n = threadIdx.x; n < (v_first ? width : K) * lines; n += 32 * warps) {
                const int along = n % lines * line, v = column - place + (v_first ? n / lines : along);
                if (v < V) prefetch(from.at(v_first ? along : n / lines, v));
            }
        }

        template <class Visit> __device__ __forceinline__ void each(const f32* by_channel, Visit visit) {
            #pragma unroll
            for (int i = 0; i < held; i += 4) {
                const auto x = load<Vector<f32, 4>>(by_channel + channel(i));
                #pragma unroll
                for (int n = 0; n < 4 * vec; n++) visit(state[i + n / vec][n % vec], x[n / vec], n % vec);
            }
        }
        __device__ __forceinline__ void fade(const f32* decay) {
            each(decay, [](f32& element, f32 x, int) { element *= x; });
        }
        // state += row * values'
        __device__ __forceinline__ void add(const f32* row, const f32* values) {
            each(row, [&](f32& element, f32 x, int j) { element += x * values[j]; });
        }
        // sums = state' * row
        __device__ __forceinline__ void read(const f32* row, f32 (&sums)[vec]) {
            f32 own[vec] = {};
            each(row, [&](f32& element, f32 x, int j) { own[j] += x * element; });
            #pragma unroll
            for (int j = 0; j < vec; j++) sums[j] = sum_over_lanes<lanes, across>(own[j]);
        }

        // A warp brings a token into shared memory. `given(t, column)` reads one of its elements.
        template <class Given>
        __device__ __forceinline__ void stage(Token& token, int t, const Gates& gates, f32 scale, Given given) const {
            const f32 of_query = scale * inverse_norm<32, 1>(gates.queries[t]);
            const f32 of_key = inverse_norm<32, 1>(gates.keys[t]);
            constexpr int passes = ceil_div(channels, 32);
            f32 query[passes] = {}, key[passes] = {}, erase[passes] = {}, log_decay[passes] = {};
            #pragma unroll
            for (int i = 0; i < passes; i++) {
                const int c = 32 * i + threadIdx.x % 32;
                if (c >= K) continue;
                query[i] = gates.queries[t][c], key[i] = gates.keys[t][c];
                erase[i] = gates.erase(t, c), log_decay[i] = gates.log_decay(t, c);
            }
            #pragma unroll
            for (int first = 0; first < width; first += 32) {
                const int i = first + threadIdx.x % 32, v = column - place + i;
                if (i < width) token.given[i] = v < V ? given(t, v) : 0;
            }
            #pragma unroll
            for (int i = 0; i < passes; i++) {
                const int c = 32 * i + threadIdx.x % 32;
                if (c >= channels) continue;
                token.query[c] = query[i] * of_query, token.key[c] = key[i] * of_key;
                token.probe[c] = -erase[i] * (key[i] * of_key), token.decay[c] = expf(log_decay[i]);
            }
        }

        // Calls visit(t, token) for so many tokens, from the first or from the last.
        template <bool backwards, class Given, class Visit>
        __device__ __forceinline__ void walk(int length, const Gates& gates, f32 scale, Given given, Visit visit) {
            Token* const tokens = (Token*)shared_memory();
            auto nth = [&](int n) { return backwards ? length - 1 - n : n; };
            for (int done = 0; done < length; done += staged) {
                const int count = min(length - done, staged);
                if (done) sync_block();
                for (int i = threadIdx.x / 32; i < count; i += warps)
                    stage(tokens[i], nth(done + i), gates, scale, given);
                sync_block();
                for (int i = 0; i < count; i++) visit(nth(done + i), tokens[i]);
            }
        }

        // Calls before(t) and after(t, token, update) around each token.
        template <class Before, class After>
        __device__ __forceinline__ void advance(int length, const Gates& gates, f32 scale, Rows<const dtype> values,
                                                Writes writes, Before before, After after) {
            auto news = [&](int t, int v) { return writes(t, v) * f32(values[t][v]); };
            walk<false>(length, gates, scale, news, [&](int t, const Token& token) {
                f32 update[vec];
                before(t);
                fade(token.decay);
                read(token.probe, update);
                #pragma unroll
                for (int j = 0; j < vec; j++) update[j] += token.given[place + j];
                add(token.key, update);
                after(t, token, update);
            });
        }
    };
]]

local OPENING = cuda [[
    const int head = block / slices % H;
    const i64 number = block / slices / H;
    const Sequence sequence = ${sequence};
    ${gates}
    const auto values = ${values};
    const auto writes = ${writes};
    Scan scan(block % slices);
]]

local FORWARD = cuda [[
    ${start}
    const u32 block = blockIdx.x;
    const Sequences sequences = ${sequences};
    ${opening}
    const auto outputs = ${outputs};
    ${load}
    f32* const boundaries = ${boundaries};
    scan.advance(sequence.length, gates, scale, values, writes,
        [&](int t) {
            if (boundaries && t % ${chunk} == 0) scan.store_state(kept(boundaries + i64(t / ${chunk}) * (K * V)));
        },
        [&](int t, const Token& token, const f32*) {
            f32 answer[vec];
            scan.read(token.query, answer);
            if (scan.writes()) put(outputs[t] + scan.column, answer);
            ${store_draft}
        });
    if (boundaries) scan.store_state(kept(boundaries + ceil_div(T, ${chunk}) * (K * V)));
    ${store}
]]

local LOAD_SLOT = cuda [[
    ${state_of}
    // Blocks that start together also stop reading together. Memory then stays busy with the state of a later one.
    constexpr u32 ahead = ${ahead};  // heads
    const u32 later = block / slices + ahead;
    const auto own = state_of(sequence.number, head), next = state_of(ahead ? later / H : ~0u, later % H);
    if (!own.data) {
        for (int t = 0; t < sequence.length && scan.writes(); t++) put<dtype, vec>(outputs[t] + scan.column, {});
        return;
    }
    scan.load_state(own);
    if (ahead && next.data) scan.prefetch_state(next);
]]

local STORE_DRAFT = "if (t < D) scan.store_state(in_slot(slots[sequence.number * D + t], head));"

-- It finds the updates, and the state before each span.
local REPLAY = cuda [[
    const u32 block = blockIdx.x - rewinders;
    ${opening}
    const auto results = ${updates};
    const i64 piece = sequences.first_piece(sequence.number, span);
    scan.load_state(${first});
    scan.advance(${from_boundaries} ? min(sequence.length, span) : sequence.length, gates, scale, values, writes,
        [&](int t) {
            if (!${from_boundaries} && t % span == 0)
                scan.store_state(kept(states + ((piece + t / span) * H + head) * (K * W)));
        },
        [&](int t, const Token&, const f32 (&update)[vec]) {
            if (scan.writes_updates()) put(results[t] + scan.column, update);
        });
]]

-- It finds the gradients of the updates, and that of the state after each span.
local REWIND = cuda [[
    const u32 block = blockIdx.x;
    ${opening}
    const auto grad_outputs = ${grad_outputs};
    const auto grad_values = ${grad_values};
    const auto grad_writes = ${grad_writes};
    const auto results = ${grad_updates};
    const i64 piece = sequences.first_piece(sequence.number, span);
    scan.load_state(${last});
    auto given = [&](int t, int v) { return f32(grad_outputs[t][v]); };
    scan.walk<true>(sequence.length, gates, scale, given, [&](int t, const Token& token) {
        if (t % span == span - 1 || t == sequence.length - 1)
            scan.store_state(kept(grad_states + ((piece + t / span) * H + head) * (K * W)));
        Vector<dtype, vec> value = {};
        decltype(load_vector<vec>(writes.rows[t])) write = {};
        const f32 common = wide_write ? 0 : writes(t, 0);
        if (scan.writes()) value = load<decltype(value)>(values[t] + scan.column);
        if (wide_write && scan.writes()) write = load<decltype(write)>(writes.rows[t] + scan.column);
        f32 grad[vec], of_value[vec], of_write[vec];
        scan.add(token.query, token.given + scan.place);
        scan.read(token.key, grad);
        scan.add(token.probe, grad);
        scan.fade(token.decay);
        if (!wide_write) {
            f32 own = 0;
            #pragma unroll
            for (int j = 0; j < vec; j++) own += grad[j] * value[j];
            own = sum_over_lanes<across>(own);
            if (threadIdx.x % 32 == 0 && scan.writes()) put(grad_writes[t] + scan.column / (across * vec), {own});
        }
        if (W > V && scan.writes_updates() && !scan.writes()) put(results[t] + scan.column, grad);
        if (!scan.writes()) return;
        #pragma unroll
        for (int j = 0; j < vec; j++)
            of_value[j] = grad[j] * (wide_write ? f32(write[j]) : common), of_write[j] = grad[j] * value[j];
        put(results[t] + scan.column, grad);
        put(grad_values[t] + scan.column, of_value);
        if (wide_write) put(grad_writes[t] + scan.column, of_write);
    });
    scan.store_state(${first});
]]

local BOTH_WAYS = cuda [[
    // Neither direction needs the other.
    constexpr int span = ${span};
    const Sequences sequences = ${sequences};
    if (blockIdx.x < rewinders) {
        ${rewind}
    } else {
        ${replay}
    }
]]

local function is_step(c) return not rawget(c, "strategy") end

---@class ScanShape
---@field lanes integer
---@field run integer
---@field warps integer
---@field channel_vector integer of a state that is V-first
---@field held integer channels in a thread
---@field width integer columns in a block
---@field slices integer blocks for a head
---@field staged integer tokens in shared memory
---@field shared integer bytes

---@param p Problem
---@param c Config
---@return ScanShape
function scan.shape(p, c)
    local held, width = 4 * expr.ceil_div(p.K, 4 * c.lanes), c.warps * 32 // c.lanes * c.run
    local staged, channel_vector = is_step(c) and 4 or 8, 4
    for _, tensor in pairs(p.tensors) do
        if tensor.present and (tensor.spec.dtype == "state_dtype" or tensor.name:find "summary$") then
            channel_vector = math.min(channel_vector, tensor.width)
        end
    end
    return {
        lanes = c.lanes, run = c.run, warps = c.warps, held = held, width = width,
        slices = expr.ceil_div(signature.columns(p), width), channel_vector = channel_vector,
        staged = staged, shared = staged * expr.round_up(4 * (4 * held * c.lanes + width), 16),
    }
end

---@param p Problem
---@param by_span boolean? a block has one span, and not a whole sequence
local function opening(p, by_span)
    return OPENING {
        sequence = by_span and "sequences.from_piece(number, span, head)" or "sequences.of_head(number, head)",
        gates = tokens.gates(p), values = tokens.rows "value", writes = tokens.writes(p),
    }
end

local function launch(plan, shape, name, blocks, body)
    plan:include(SCAN(shape))
    plan:kernel { name = name, grid = blocks, block = 32 * shape.warps, shared = shape.shared, body = body }
end

---gdn2.forward or gdn2.step.
---@param plan Plan
---@param p Problem
---@param c Config
function scan.forward(plan, p, c)
    local shape = scan.shape(p, c)
    local check = {} ---@type Text
    local blocks = signature.sequences(p) * p.H * shape.slices
    local load, last = ("scan.load_state(%s);"):format(states.first(p)), states.last(p)
    if p.has.state then
        local ahead = is_step(c) and (c.ahead << 20) // (p.tensors.state.size * p.K * p.V) or 0
        check, blocks = slots.check(plan, blocks, 32 * c.warps)
        load, last = LOAD_SLOT { state_of = slots.state_of(p), ahead = ahead }, "own"
    end
    launch(plan, shape, is_step(c) and "gdn2_step" or "gdn2_scan", blocks, FORWARD {
        start = { padding.may_start(p), check }, sequences = tokens.sequences(p), opening = opening(p),
        outputs = tokens.rows "output", boundaries = states.boundaries(p), chunk = is_step(c) and 1 or p.chunk,
        load = load, store_draft = p.has.accepted and STORE_DRAFT or {},
        store = p.has.accepted and {} or ("scan.store_state(%s);"):format(last),
    })
end

---Whether the caller has the very states that a replay would keep. Then all spans are replayed at once.
---@param p Problem
---@param c Config
---@return boolean
function scan.from_boundaries(p, c) return p.has.boundary_states and p.chunk == c.span end

---CUDA for the one of those that `sequence`, a span, starts from.
---@param p Problem
---@return string
function scan.boundary(p) return states.boundaries(p) .. " + i64(sequence.begin / span) * (K * V)" end

---The first half of gdn2.backward. It leaves `updates`, `states` and their gradients for scan_gradients.lua.
---@param plan Plan
---@param p Problem
---@param c Config
function scan.both_ways(plan, p, c)
    local shape, spans, from_boundaries = scan.shape(p, c), tokens.pieces(p, c.span), scan.from_boundaries(p, c)
    local sequences, elements = signature.sequences(p), spans * p.H * p.K * signature.columns(p)
    tokens.buffer(plan, "updates", "f32", "W")
    tokens.buffer(plan, "grad_updates", "f32", "W")
    plan:buffer("states", "f32", from_boundaries and 0 or elements)
    plan:buffer("grad_states", "f32", elements)
    plan:argument("rewinders", sequences * p.H * shape.slices)
    local blocks = (sequences + (from_boundaries and spans or sequences)) * p.H * shape.slices
    launch(plan, shape, "gdn2_scans", blocks, BOTH_WAYS {
        span = c.span, sequences = tokens.sequences(p),
        replay = REPLAY {
            opening = opening(p, from_boundaries), from_boundaries = from_boundaries,
            first = from_boundaries and ("kept(%s)"):format(scan.boundary(p)) or states.first(p),
            updates = tokens.buffer_rows("updates", "W"),
        },
        rewind = REWIND {
            opening = opening(p), grad_outputs = tokens.rows "grad_output", grad_values = tokens.rows "grad_value",
            grad_writes = gate_gradients.rows(p, c, "write"),
            grad_updates = tokens.buffer_rows("grad_updates", "W"),
            last = states.last(p), first = states.view(p, "grad_initial_state"),
        },
    })
end

return scan
