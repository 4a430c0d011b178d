-- Carries a state, or its gradient, through the chunks of a sequence. It stays in the accumulators of the tensor
-- cores, in f32 and transposed: each warp has some columns, and needs nothing from the others.
--
-- Feeder warps take the chunks in turn, and fill a ring of stages. They copy a chunk's Record, or prepare it there.
local chunk = require "gdn2.chunk"
local cuda = require "lib.template"
local expr = require "lib.expr"
local record = require "gdn2.record"
local signature = require "gdn2.signature"
local tokens = require "gdn2.tokens"

local sweep = {}

local STAGES = cuda [[
    constexpr int warps = ${warps}, columns = ${columns}, feeders = ${feeders}, stages = ${stages};
    constexpr int width = warps * columns, slices = ceil_div(V, width);
    constexpr int tall = columns / 16, run = 2 * tall;  // a warp's Blocks, and a lane's neighbouring columns

    // A chunk's rows of a tensor, for the block's columns. The lanes of a quad read rows that lie side by side.
    struct Slab {
        char rows[4][4][2 * (width + columns)];

        __device__ __forceinline__ void fill(const Rows<const dtype>& tensor, int first, int length, int slice) {
            constexpr u32 across = width / 8;
            const u32 place = threadIdx.x % across * 8, v = slice * width + place;
            const auto pieces = tensor.from(v);
            #pragma unroll
            for (u32 pass = 0; pass < across / 2; pass++) {
                const u32 t = pass * (32 / across) | threadIdx.x % 32 / across;
                const bool real = first + t < length && (V % width == 0 || v < V);
                copy_async<16>(rows[t % 4][t / 4] + 2 * place, pieces[first + t], real);
            }
        }
        // Columns by tokens. Row r of Block m is column 2 * m + r of the lane's run.
        __device__ __forceinline__ void read(Block (&blocks)[tall]) const {
            const int byte = 2 * (threadIdx.x / 32 * columns + threadIdx.x % 32 / 4 * run);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                const auto words = load<Vector<u32, tall>>(rows[i][threadIdx.x % 4] + byte);
                #pragma unroll
                for (int j = 0; j < run; j++) blocks[j / 2].at(j % 2, i) = unpack(words[j / 2], j % 2);
            }
        }
    };

    struct Stage {
        Record record;
        Slab ${slabs};
    };

    struct Relay {
        Stage ring[stages];
        char work[${work_bytes}];
        Barrier full[stages], empty[stages];
        static_assert(feeders <= stages, "or one of them could be two laps ahead");

        __device__ __forceinline__ void open() {
            if (threadIdx.x < stages) full[threadIdx.x].init(64), empty[threadIdx.x].init(32 * warps);
            sync_block();
        }

        // Calls before(n), and fill(n, stage, barrier) once the stage is free, for this feeder's share of the chunks.
        template <class Before, class Fill> __device__ __forceinline__ void feed(int chunks, Before before, Fill fill) {
            for (u32 n = threadIdx.x / 32 - warps; n < chunks; n += feeders) {
                before(n);
                empty[n % stages].wait(n / stages % 2 ^ 1);
                fill(n, ring[n % stages], full[n % stages]);
                full[n % stages].arrive_after_copies();
                full[n % stages].arrive();
            }
            copy_commit();
            copy_wait<0>();
        }

        template <class Use> __device__ __forceinline__ void drain(int chunks, Use use) {
            for (int n = 0, stage = 0, lap = 0; n < chunks; n++) {
                full[stage].wait(lap);
                use(n, ring[stage]);
                empty[stage].arrive();
                if (++stage == stages) stage = 0, lap ^= 1;
            }
        }
    };
    static_assert(sizeof(Relay) == ${shared});
]]

local STATE = cuda [[
    // A warp's columns of a state, by channels.
    struct State {
        static constexpr int steps = ceil_div(K, 16);
        Block blocks[tall][steps];
        int column;  // the first of this lane's run

        // Calls visit(offset, element) for each channel that the lane has, where element(j) is in column j of its run.
        template <class Visit> __device__ __forceinline__ void each_channel(Visit visit) {
            #pragma unroll
            for (int n = 0; n < 4 * steps; n++) {
                const int first = n / 2 * 8, c = first + threadIdx.x % 4 * 2 + n % 2;
                auto element = [&](int j) -> f32& { return blocks[j / 2][n / 4].sums[n / 2 % 2][j % 2 * 2 + n % 2]; };
                if (first < K && column < V) visit(c * V + column, element);
            }
        }

        // Null stands for zeros.
        __device__ __forceinline__ State(int slice, const f32* from)
            : blocks{}, column(slice * width + threadIdx.x / 32 * columns + threadIdx.x % 32 / 4 * run) {
            if (from) each_channel([&](int offset, auto element) {
                const auto x = load<Vector<f32, run>>(from + offset);
                #pragma unroll
                for (int j = 0; j < run; j++) element(j) = x[j];
            });
        }
        __device__ __forceinline__ void store_whole(f32* to) {
            if (to) each_channel([&](int offset, auto element) {
                Vector<f32, run> x;
                #pragma unroll
                for (int j = 0; j < run; j++) x[j] = element(j);
                store(to + offset, x);
            });
        }

        // A copy in halves, as [steps][pairs of columns][lane % 4] Operands.
        __device__ __forceinline__ void store_rounded(Vector<u32, 4>* copies, i64 number) {
            constexpr int pairs = ceil_div(V, 16) * 8;
            auto* const to = copies + number * (steps * pairs * 4) + column / 2 * 4 + threadIdx.x % 4;
            #pragma unroll
            for (int n = 0; n < tall * steps; n++)
                if (column / 2 < pairs)
                    store_global(to + (n / tall * pairs + n % tall) * 4,
                                 bit_cast<Vector<u32, 4>>(blocks[n % tall][n / tall].left()));
        }

        // sums += state' * factors', and with `both` the same for others.
        template <bool both>
        __device__ __forceinline__ void read(const Factors& factors, Block (&sums)[tall], const Factors& others,
                                             Block (&other_sums)[tall]) const {
            Block odd[tall] = {};  // which halves the chain that the next chunk waits for
            #pragma unroll
            for (int step = 0; step < steps; step++) {
                const Operand right = factors.right<false>(step), other = both ? others.right<false>(step) : right;
                #pragma unroll
                for (int m = 0; m < tall; m++) {
                    const Operand left = blocks[m][step].left();
                    (step % 2 && tall == 1 ? odd : sums)[m].add(left, right);
                    if (both) other_sums[m].add(left, other);
                }
            }
            if (tall == 1) sums[0] = make_block([&](int r, int i) { return sums[0].at(r, i) + odd[0].at(r, i); });
        }

        __device__ __forceinline__ void fade(const Record& record) {
            #pragma unroll
            for (int step = 0; step < steps; step++) {
                const auto decay = load<Vector<f32, 4>>(record.decay[step / 2][threadIdx.x % 4] + step % 2 * 4);
                #pragma unroll
                for (int n = 0; n < 8 * tall; n++)
                    blocks[n / 8][step].sums[n / 4 % 2][n % 4] *= decay[n / 4 % 2 * 2 + n % 2];
            }
        }

        __device__ __forceinline__ void fade(const f32* log_decay) {
            each_channel([&](int offset, auto element) {
                const f32 decay = quick_exp(log_decay[offset / V]);
                #pragma unroll
                for (int j = 0; j < run; j++) element(j) *= decay;
            });
        }

        // state' += rows' * factors
        __device__ __forceinline__ void add(const Block (&rows)[tall], const Factors& factors) {
            #pragma unroll
            for (int step = 0; step < steps; step++) {
                const Operand right = factors.right<true>(step);
                #pragma unroll
                for (int m = 0; m < tall; m++) blocks[m][step].add(rows[m].left(), right);
            }
        }

        // Writes what Slab::read would give, to rows that start at the lane's run.
        __device__ __forceinline__ void write(const Rows<dtype>& to, int first, int length, Block (&rows)[tall]) const {
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                const int t = first + threadIdx.x % 4 * 4 + i;
                Vector<u32, tall> words;
                #pragma unroll
                for (int m = 0; m < tall; m++) words[m] = pack(rows[m].at(0, i), rows[m].at(1, i));
                if (t < length && (V % width == 0 || column < V)) store(to[t], words);
            }
        }

        // Takes a chunk forward, and with `answer` finds its output.
        template <bool answer>
        __device__ __forceinline__ void advance(const Stage& stage, Block (&updates)[tall], Block (&outputs)[tall]) {
            Block news[tall], gates[tall];
            stage.values.read(news);
            stage.writes.read(gates);
            multiply(news, gates);
            read<answer>(stage.record.probes, news, stage.record.queries, outputs);
            mix<true>(updates, news, stage.record.solve);
            fade(stage.record);
            add(updates, stage.record.keys);
            if (answer) mix<true>(outputs, updates, stage.record.scores);
        }

        static __device__ __forceinline__ void multiply(Block (&x)[tall], Block (&y)[tall]) {
            #pragma unroll
            for (int m = 0; m < tall; m++)
                x[m] = make_block([&](int r, int i) { return x[m].at(r, i) * y[m].at(r, i); });
        }
        template <bool down>
        static __device__ __forceinline__ void mix(Block (&sums)[tall], const Block (&rows)[tall], const Square& by) {
            const Operand right = by.right<down>();
            #pragma unroll
            for (int m = 0; m < tall; m++) sums[m].add(rows[m].left(), right);
        }
    };
]]

local KERNEL = cuda [[
    const bool rewind = ${directions} == 2 && blockIdx.x % 2;
    const u32 block = blockIdx.x / ${directions};
    const int slice = block % slices, head = block / slices % H;
    const Sequences sequences = ${sequences};
    const Sequence sequence = sequences[block / slices / H];
    const int length = sequence.length, chunks = ceil_div(length, chunk_tokens);
    auto nth = [&](int n) { return rewind ? chunks - 1 - n : n; };
    Relay& relay = *(Relay*)shared_memory();
    relay.open();

    if (threadIdx.x >= 32 * warps) {
        auto copy_slabs = [&](int first, Stage& stage) {
            stage.values.fill(${values}, first, length, slice);
            stage.writes.fill(${writes}, first, length, slice);
            ${copy_grad_outputs}
        };
        ${feed}
        return;
    }
    ${drain}
]]

local PREPARE_HERE = cuda [[
    ${gates}
    relay.feed(chunks, [&](int n) { prefetch_chunk(gates, nth(n) * chunk_tokens, length); },
        [&](int n, Stage& stage, Barrier&) {
            copy_slabs(nth(n) * chunk_tokens, stage);
            prepare(stage.record, gates, nth(n) * chunk_tokens, length, !nth(n), scale,
                    relay.work + (threadIdx.x / 32 - warps) * ${work});
        });
]]

local COPY_RECORDS = cuda [[
    const auto* const first = (const Record*)records + sequences.first_piece(sequence.number, chunk_tokens) * H + head;
    const u32 bytes = ${directions} == 2 && !rewind ? replay_bytes : sizeof(Record);
    relay.feed(chunks, [](int) {}, [&](int n, Stage& stage, Barrier& full) {
        const Record* const from = first + i64(nth(n)) * H;
        ${copy}
        copy_slabs(nth(n) * chunk_tokens, stage);
    });
]]

local IN_BULK = cuda [[
    // A warp can free a stage while its last reads still queue behind its stores. The fence waits for them.
    if (threadIdx.x % 32 == 0) fence_async(), full.copy_bulk(&stage.record, from, bytes);
]]
local BY_LANES = cuda [[
    for (u32 at = threadIdx.x % 32 * 16; at < bytes; at += 512)
        copy_async<16>((char*)&stage.record + at, (const char*)from + at, true);
]]

local FORWARD = cuda [[
    State state(slice, ${first});
    const auto output_rows = ${outputs}.from(state.column);
    f32* const boundaries = ${boundaries};
    relay.drain(chunks, [&](int n, const Stage& stage) {
        if (has_boundary_states && n % ${every} == 0) state.store_whole(boundaries + i64(n / ${every}) * (K * V));
        Block updates[tall] = {}, outputs[tall] = {};
        state.advance<true>(stage, updates, outputs);
        state.write(output_rows, n * chunk_tokens, length, outputs);
    });
    if (has_boundary_states) state.store_whole(boundaries + i64(ceil_div(chunks, ${every})) * (K * V));
    state.store_whole(${last});
]]

local BOTH_WAYS = cuda [[
    // Neither direction needs the other. They leave the state before each span, and the gradient of that after it.
    constexpr int every = ${span} / chunk_tokens;
    const i64 first_span = sequences.first_piece(sequence.number, ${span});
    auto number = [&](int n) { return (first_span + n / every) * H + head; };
    const auto log_decays = ${log_decays};
    if (!rewind) {
        State state(slice, ${first});
        const auto update_rows = ${updates}.from(state.column);
        relay.drain(chunks, [&](int n, const Stage& stage) {
            if (n % every == 0) state.store_rounded((Vector<u32, 4>*)states, number(n));
            if (first_decay_apart && !n) state.fade(log_decays[0]);
            Block found[tall] = {};
            state.advance<false>(stage, found, found);
            state.write(update_rows, n * chunk_tokens, length, found);
        });
        return;
    }
    State grad(slice, ${grad_last});
    const auto grad_update_rows = ${grad_updates}.from(grad.column);
    const auto grad_values = ${grad_values}.from(grad.column);
    const auto grad_writes = ${grad_writes}.from(grad.column);
    relay.drain(chunks, [&](int done, const Stage& stage) {
        const int n = nth(done), first = n * chunk_tokens;
        if (!done || n % every == every - 1) grad.store_rounded((Vector<u32, 4>*)grad_states, number(n));
        Block given[tall], mixed[tall] = {}, found[tall] = {}, gates[tall];
        stage.grad_outputs.read(given);
        State::mix<false>(mixed, given, stage.record.scores);
        grad.read<false>(stage.record.keys, mixed, stage.record.keys, mixed);
        State::mix<false>(found, mixed, stage.record.solve);
        grad.fade(stage.record);
        grad.add(given, stage.record.queries);
        grad.add(found, stage.record.probes);
        grad.write(grad_update_rows, first, length, found);
        stage.writes.read(gates);
        State::multiply(gates, found);
        grad.write(grad_values, first, length, gates);
        stage.values.read(gates);
        State::multiply(gates, found);
        grad.write(grad_writes, first, length, gates);
    });
    if (first_decay_apart && length) grad.fade(log_decays[0]);
    grad.store_whole(${grad_first});
]]

---@class SweepShape
---@field warps integer that carry the state
---@field columns integer in each
---@field feeders integer
---@field stages integer
---@field slices integer blocks for a head
---@field slabs string the names of a stage's
---@field work_bytes integer
---@field shared integer bytes

---@param p Problem
---@param c Config
---@return SweepShape
function sweep.shape(p, c)
    local width, slabs = c.warps * c.columns, { "values", "writes", p.has.grad_output and "grad_outputs" or nil }
    local stage_bytes = record.bytes(p) + #slabs * chunk.TOKENS * 2 * (width + c.columns)
    local work_bytes = c.fused and c.feeders * record.WORK_BYTES or 16
    return {
        warps = c.warps, columns = c.columns, feeders = c.feeders, stages = c.stages, work_bytes = work_bytes,
        slices = expr.ceil_div(p.V, width), shared = c.stages * (stage_bytes + 16) + work_bytes,
        slabs = table.concat(slabs, ", "),
    }
end

local function launch(plan, p, c, name, drain)
    local shape, backward = sweep.shape(p, c), p.has.grad_output
    local directions = backward and 2 or 1
    local feed
    chunk.include(plan)
    record.include(plan)
    if c.fused then
        feed = PREPARE_HERE { gates = tokens.gates, work = record.WORK_BYTES }
    else
        record.prepare_all(plan, p)
        feed = COPY_RECORDS { directions = directions, copy = p.target.arch >= 90 and IN_BULK or BY_LANES }
    end
    plan:include(STAGES(shape))
    plan:include(STATE)
    local copy = ("if (rewind) stage.grad_outputs.fill(%s, first, length, slice);"):format(tokens.rows "grad_output")
    plan:kernel {
        name = name,
        grid = signature.sequences(p) * p.H * shape.slices * directions,
        block = 32 * (c.warps + c.feeders),
        resident = 1,
        shared = shape.shared,
        body = KERNEL {
            directions = directions, sequences = tokens.sequences(p), values = tokens.rows "value",
            writes = tokens.rows "write", copy_grad_outputs = backward and copy or {}, feed = feed, drain = drain,
        },
    }
end

---@param plan Plan
---@param p Problem
---@param c Config
function sweep.forward(plan, p, c)
    launch(plan, p, c, "gdn2_sweep", FORWARD {
        outputs = tokens.rows "output", boundaries = tokens.state(p, "boundary_states"),
        every = p.chunk // chunk.TOKENS, first = tokens.state(p, "initial_state"),
        last = tokens.state(p, "final_state"),
    })
end

---The first half of gdn2.backward. It leaves `updates`, `states` and their gradients for chunk_gradients.lua.
---@param plan Plan
---@param p Problem
---@param c Config
function sweep.both_ways(plan, p, c)
    for _, prefix in ipairs { "", "grad_" } do
        tokens.buffer(plan, prefix .. "updates", p.dtype, "V")
        plan:buffer(prefix .. "states", p.dtype,
            tokens.pieces(p, c.span) * p.H * expr.round_up(p.K, 16) * expr.round_up(p.V, 16))
    end
    launch(plan, p, c, "gdn2_sweeps", BOTH_WAYS {
        span = c.span, first = tokens.first_state(p), updates = tokens.buffer_rows("updates", "V"),
        grad_updates = tokens.buffer_rows("grad_updates", "V"), grad_values = tokens.rows "grad_value",
        grad_writes = tokens.rows "grad_write", grad_last = tokens.state(p, "grad_final_state"),
        grad_first = tokens.state(p, "grad_initial_state"), log_decays = tokens.rows "log_decay",
    })
end

return sweep
