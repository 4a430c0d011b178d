-- The chunkwise recurrence, as a warp-specialized kernel that carries a state, or its gradient, through a sequence.
-- The state stays in the accumulators, in f32 and transposed: each warp has some columns, and needs no other's.
--
-- Producer warps (`feeders`) take the chunks in turn. They copy a chunk's Record into a stage, or prepare it there.
-- A block takes a whole sequence, or under the strategy `split` one of its pieces: see pieces.lua.
local chunk = require "gdn2.chunk"
local cuda = require "lib.template"
local expr = require "lib.expr"
local gate = require "gdn2.gate"
local gate_gradients = require "gdn2.gate_gradients"
local padding = require "gdn2.padding"
local pieces = require "gdn2.pieces"
local record = require "gdn2.record"
local signature = require "gdn2.signature"
local slots = require "gdn2.slots"
local staging = require "gdn2.staging"
local states = require "gdn2.states"
local tokens = require "gdn2.tokens"

local sweep = {}

local PREPARING = 128 -- registers

local KERNEL = cuda [[
    ${start}
    constexpr int slices = ${slices};
    constexpr bool answers = ${answers};  // it writes the outputs
    const bool rewind = ${directions} == 2 && blockIdx.x % 2;
    const u32 block = blockIdx.x / ${directions};
    const int slice = block % slices, head = block / slices % H;
    const Sequences sequences = ${sequences};
    ${find_piece}
    const Sequence sequence = piece.tokens;
    const int length = sequence.length, chunks = ceil_div(length, chunk_tokens);
    auto nth = [&](int n) { return rewind ? chunks - 1 - n : n; };
    ${find_slot}
    Chunks pipeline;

    // Producer warps fill the stages, and go over the sequence again if the consumers ask for that.
    if (uniform_warp() >= warps) {
        auto copy_slabs = [&](int first, Stage& stage, Barrier& full) {
            ${copy_slabs}
            full.arrive_after_copies();
        };
        #pragma unroll 1
        for (u32 passed = 0;; passed = chunks) {
            ${feed}
            if (!answers || passed || !pipeline.again(false) || !chunks) return;
        }
    }

    // Consumer warps carry the state through them.
    ${drain}
]]

local FIND_SLOT = cuda [[
    ${state_of}
    const auto own = state_of(sequence.number, head);
    if (!own.data) {  // it is padding
        for (i64 n = threadIdx.x; n < i64(length) * width; n += blockDim.x)
            if (const int v = slice * width + n % width; v < V) ${outputs}[n / width][v] = dtype(0.0f);
        return;
    }
]]

local PREPARE_HERE = cuda [[
    ${gates}
    const auto writes = ${writes};
    const int feeder = uniform_warp() - warps;
    Staging& staging = pipeline.shared.stagings[feeder];
    NarrowReads narrow;
    auto fetch = [&](int n) {
        if (n < chunks) narrow = staging.fetch(gates, writes, nth(n) * chunk_tokens, length);
    };
    fetch(feeder);
    staging.keep_bias(gates);
    pipeline.produce(passed, chunks, [&](int n, Stage& stage, Barrier& full) {
        const int first = nth(n) * chunk_tokens;
        copy_slabs(first, stage, full);
        if (n + feeders < chunks) prefetch_chunk(gates, nth(n + feeders) * chunk_tokens, length);
        copy_commit();
        copy_wait<1>();
        sync_warp();
        const NarrowGates own(narrow, gates, length - first, !piece.index && !first);
        Block pairs = prepare(stage.record, staging, own, gates.decay_gate, length - first, scale);
        fetch(n + feeders);
        finish(stage.record, pairs, own, staging);
    });
]]

local COPY_RECORDS = cuda [[
    const i64 first_chunk = sequences.first_piece(sequence.number, chunk_tokens) + piece.skipped / chunk_tokens;
    const auto* const first = (const Record*)records + first_chunk * H + head;
    const u32 bytes = !answers && !rewind ? replay_bytes : sizeof(Record);
    pipeline.produce(passed, chunks, [&](int n, Stage& stage, Barrier& full) {
        const Record* const from = first + i64(nth(n)) * H;
        ${copy}
        copy_slabs(nth(n) * chunk_tokens, stage, full);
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
    State carried = ${first};
    const auto output_rows = ${outputs}.from(carried.column);
    f32* const boundaries = ${boundaries};
    const int before = piece.skipped / chunk_tokens;
    pipeline.consume(0, chunks, [&](int n, const Stage& stage) {
        if (has_boundary_states && n % ${every} == 0)
            carried.store_whole(kept(boundaries + i64((before + n) / ${every}) * (K * V)));
        Block updates[tall] = {}, outputs[tall] = {};
        carried.advance<true>(stage, updates, outputs);
        carried.write(output_rows, n * chunk_tokens, length, outputs);
    });
    if (has_boundary_states && piece.is_last())
        carried.store_whole(kept(boundaries + i64(ceil_div(before + chunks, ${every})) * (K * V)));
    if (!has_state && piece.is_last()) carried.store_whole(${last});

    // A token that is not finite has also spoiled the outputs before it in its chunk. A guard against that would
    // slow every chunk, so only such a block takes its sequence again, guarded. Finite outputs keep their bits.
    if (pipeline.again(carried.spoiled())) {
        carried = ${first};
        pipeline.consume(chunks, chunks, [&](int n, const Stage& stage) {
            Block updates[tall] = {}, outputs[tall] = {};
            carried.advance<true, true>(stage, updates, outputs);
            const auto rows = ${outputs}.from(carried.column);  // each time, which spares registers
            carried.write(rows, n * chunk_tokens, length, outputs);
        });
    }
    if (has_state && piece.is_last()) carried.store_whole(${last});  // only now, since it replaces the first
]]

local BOTH_WAYS = cuda [[
    // Neither direction needs the other. They leave the state before each span, and the gradient of that after it.
    constexpr int every = ${span} / chunk_tokens;
    const i64 first_span = sequences.first_piece(sequence.number, ${span}) + piece.skipped / ${span};
    auto number = [&](int n) { return (first_span + n / every) * H + head; };
    ${gates}

    // Replay: the state, from the first chunk on.
    if (!rewind) {
        State state = ${first};
        const auto update_rows = ${updates}.from(state.column);
        pipeline.consume(0, chunks, [&](int n, const Stage& stage) {
            if (n % every == 0) state.store_rounded((Vector<u32, 4>*)states, number(n));
            if (first_decay_apart && !piece.index && !n) state.fade(gates);
            Block found[tall] = {};
            state.advance<false>(stage, found, found);
            state.write<W>(update_rows, n * chunk_tokens, length, found);
        });
        return;
    }

    // Rewind: its gradient, from the last chunk back.
    State grad = ${grad_last};
    const auto grad_update_rows = ${grad_updates}.from(grad.column);
    const auto grad_values = ${grad_values}.from(grad.column);
    const auto grad_writes = ${grad_writes}.from(wide_write ? grad.column : grad.column / columns);
    pipeline.consume(0, chunks, [&](int done, const Stage& stage) {
        const int n = nth(done), first = n * chunk_tokens;
        if (!done || n % every == every - 1) grad.store_rounded((Vector<u32, 4>*)grad_states, number(n));
        Block found[tall] = {}, factors[tall];
        grad.retreat(stage.record, stage.grad_outputs, found);
        grad.write<W>(grad_update_rows, first, length, found);
        stage.read_writes(factors);
        State::multiply(factors, found);
        grad.write(grad_values, first, length, factors);
        stage.values.read(factors);
        State::multiply(factors, found);
        if (wide_write) grad.write(grad_writes, first, length, factors);
        else grad.write_sums(grad_writes, first, length, factors);
    });
    if (piece.index) return;
    if (first_decay_apart && length) grad.fade(gates);
    grad.store_whole(${grad_first});
]]

local SUMMARIZE = cuda [[
    ${gates}
    State carried(slice, Identity{});
    if (first_decay_apart && !piece.index) carried.fade(gates);
    pipeline.consume(0, chunks, [&](int, const Stage& stage) {
        Block found[tall] = {};
        ${retreat}
        carried.advance<false>(stage, found, found);
    });
    carried.store_whole(piece.summary(summaries, head, rewind));
]]

local RETREAT = "if (rewind) return carried.retreat(stage.record, stage.grad_outputs, found);"

---@class SweepShape
---@field warps integer that carry the state
---@field columns integer in each
---@field feeders integer
---@field stages integer
---@field slices integer blocks for a head
---@field widest string the columns of any kernel's state
---@field slabs string the names of a stage's that are in the dtype
---@field write_slab Text declares that of its write gates, if they are wide
---@field writes string where in a stage those are
---@field stagings Text declares one for each feeder that prepares
---@field shared integer bytes

---@param p Problem
---@param c Config
---@return SweepShape
function sweep.shape(p, c)
    local width, slabs = c.warps * c.columns, { "values", p.has.grad_output and "grad_outputs" or nil }
    local halves = 2 * (width + c.columns)
    local wide = gate.is_wide(p, "write")
    local writes = not wide and 0 or p.write_dtype == "f32" and 4 * (width + 8) or halves
    local stage_bytes = record.bytes(p) + chunk.TOKENS * (#slabs * halves + writes)
    return {
        warps = c.warps, columns = c.columns, feeders = c.feeders, stages = c.stages,
        stagings = c.fused and "Staging stagings[feeders];" or {},
        slices = expr.ceil_div(signature.columns(p), width), widest = pieces.splits(c) and "V + K" or "W",
        shared = c.stages * (stage_bytes + 16) + (c.fused and c.feeders * staging.bytes(p) or 0) + 16,
        slabs = table.concat(slabs, ", "), write_slab = wide and "Slab<write_dtype> writes;" or {},
        writes = wide and "writes" or "record.writes",
    }
end

---@param p Problem
---@param c Config
---@return Footprint
function sweep.footprint(p, c)
    local carrying = expr.round_up(p.K, 16) * c.columns // 32 + 40 + c.columns --[[@as integer]]
    return {
        threads = 32 * (c.warps + c.feeders), shared = sweep.shape(p, c).shared,
        registers = math.max(carrying, c.fused and PREPARING or 0),
    }
end

---@class SweepPass What one launch of the kernel does.
---@field name string
---@field pieces Int how many it takes
---@field find_piece Text declares the block's `piece`
---@field columns integer of its state
---@field drain Text the consumers' part
---@field answers boolean? it writes the outputs, and any pool

---@param plan Plan
---@param c Config
---@param pass SweepPass
local function launch(plan, c, pass)
    local p = plan.p
    local directions, slices = pieces.directions(p), expr.ceil_div(pass.columns, c.warps * c.columns)
    local blocks, threads = pass.pieces * p.H * slices * directions, 32 * (c.warps + c.feeders)
    local check, find_slot = {}, {} ---@type Text, Text
    if pass.answers and p.has.state then
        check, blocks = slots.check(plan, blocks, threads)
        find_slot = FIND_SLOT { state_of = slots.state_of(p), outputs = tokens.rows "output" }
    end
    local function copy(slab, tensor)
        return ("stage.%s.fill(%s, first, length, slice);"):format(slab, tokens.rows(tensor))
    end
    plan:kernel {
        name = pass.name,
        grid = blocks,
        block = threads,
        resident = 1,
        shared = sweep.shape(p, c).shared,
        body = KERNEL {
            start = { pass.answers and padding.may_start(p) or {}, check }, answers = pass.answers or false,
            slices = slices, directions = directions, sequences = tokens.sequences(p), find_piece = pass.find_piece,
            find_slot = find_slot, drain = pass.drain,
            copy_slabs = {
                copy("values", "value"), gate.is_wide(p, "write") and copy("writes", "write") or {},
                p.has.grad_output and "if (rewind) " .. copy("grad_outputs", "grad_output") or {},
            },
            feed = c.fused and PREPARE_HERE { gates = tokens.gates(p), writes = tokens.writes(p) }
                or COPY_RECORDS { copy = p.target.has.tma and IN_BULK or BY_LANES },
        },
    }
end

---The sweep over all tokens, after whatever finds their records and each piece's start.
local function run(plan, c, name, drain)
    local p = plan.p
    chunk.include(plan)
    record.include(plan)
    pieces.include(plan, c)
    plan:include(require "lib.gemm.pipeline")
    plan:include(require "gdn2.sweep_stages" (sweep.shape(p, c)))
    plan:include(require "gdn2.sweep_state")
    if not c.fused then record.prepare_all(plan, p) end
    if pieces.splits(c) then
        local cuts, find_piece = pieces.to_summarize(p, c)
        launch(plan, c, {
            name = "gdn2_summarize", pieces = cuts, find_piece = find_piece, columns = p.V + p.K,
            drain = SUMMARIZE { gates = tokens.gates(p), retreat = p.has.grad_output and RETREAT or {} },
        })
        pieces.chain(plan, c)
    end
    local count, find_piece = pieces.all(p, c)
    launch(plan, c, {
        name = name, pieces = count, find_piece = find_piece, columns = signature.columns(p), drain = drain,
        answers = p.has.output,
    })
end

---@param plan Plan
---@param p Problem
---@param c Config
function sweep.forward(plan, p, c)
    run(plan, c, "gdn2_sweep", FORWARD {
        outputs = tokens.rows "output", boundaries = states.boundaries(p), every = p.chunk // chunk.TOKENS,
        first = pieces.start(c, p.has.state and "own" or states.first(p)),
        last = p.has.state and "own" or states.last(p),
    })
end

---The first half of gdn2.backward. It leaves `updates`, `states` and their gradients for chunk_gradients.lua.
---@param plan Plan
---@param p Problem
---@param c Config
function sweep.both_ways(plan, p, c)
    for _, prefix in ipairs { "", "grad_" } do
        tokens.buffer(plan, prefix .. "updates", p.dtype, "W")
        plan:buffer(prefix .. "states", p.dtype,
            tokens.pieces(p, c.span) * p.H * expr.round_up(p.K, 16) * expr.round_up(signature.columns(p), 16))
    end
    run(plan, c, "gdn2_sweeps", BOTH_WAYS {
        span = c.span, first = pieces.start(c, states.first(p)), updates = tokens.buffer_rows("updates", "W"),
        grad_updates = tokens.buffer_rows("grad_updates", "W"), grad_values = tokens.rows "grad_value",
        grad_writes = gate_gradients.rows(p, c, "write"), grad_last = pieces.start(c, states.last(p)),
        grad_first = states.view(p, "grad_initial_state"), gates = tokens.gates(p),
    })
end

return sweep
