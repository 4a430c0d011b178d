-- The scatter strategy `mail`, for many targets and few spikes: propagation blocking. Senders read the rows that
-- fired, once, and bin their hits by slice into packets. Then each slice's one owner collects its run of every packet.
--
-- The host cannot know how many packets there will be, so a sender has room for several times what `rate` foretells.
-- Whatever a burst leaves unsent, the owners spill through atomics in global memory.
local cuda = require "lib.template"
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local machine = require "event.machine"
local runs = require "event.runs"
local slice = require "event.slice"
local sums = require "event.sums"
local walk = require "event.walk"

local mail = { MODEST_WORKSPACE = 1 << 28 } -- mail that needs more than this, and than the table, is ranked last

local HEADROOM = 4
local MOST_HITS = { [0] = 16, [4] = 12, [8] = 4 } -- in 64 registers, by the bytes of an amount

local PACKET = cuda [[
    constexpr u32 senders = ${senders}, slices = ${slices}, room = ${room};

    // One turn of a sender's walk. A slice's letters lie from its start to the next one's.
    struct alignas(16) Packet {
        static constexpr u32 letters = ${letters};
        u16 starts[${starts}], targets[letters];
        ${amounts}
    };
    static_assert(sizeof(Packet) == ${packet});
]]

local SEND = cuda [[
    const u32 b = blockIdx.x % u32(B), sender = blockIdx.x / u32(B);
    Packet* const outbox = (Packet*)packets + (i64(b) * senders + sender) * room;
    Packet& packet = *(Packet*)shared_memory();
    SpikeList& list = *(SpikeList*)(&packet + 1);
    u32* const counts = (u32*)(&list + 1);
    counts[threadIdx.x] = 0;
    await_stream();

    // Each turn of the walk fills one packet.
    const Spike* const own_spikes = (const Spike*)spikes + i64(b) * n_pre;
    u32 turns = 0;
    const RangeCheck checked = walk(own_spikes, ${wiring}, weight, sender, list, [&](const Hits& hits) {
        if (turns++ >= room) return;

        // Sort by counting. Asking about the amount also keeps its load from being put off until after the barriers.
        auto is_letter = [](const Hit& hit) { return hit.target < n_post && hit.amount != 0; };
        u32 ranks[depth * width];
        #pragma unroll
        for (u32 h = 0; h < depth * width; h++)
            if (is_letter(hits[h])) ranks[h] = atomic_add(&counts[hits[h].target / Slice::range], 1u);
        sync_block();
        const Scan scan = block_scan(counts[threadIdx.x], list.scratch);
        counts[threadIdx.x] = 0;
        if (threadIdx.x <= slices) packet.starts[threadIdx.x] = scan.before;
        sync_block();
        #pragma unroll
        for (u32 h = 0; h < depth * width; h++) {
            if (!is_letter(hits[h])) continue;
            const u32 place = packet.starts[hits[h].target / Slice::range] + ranks[h];
            packet.targets[place] = hits[h].target;
            ${pack}
        }
        sync_block();

        // Post what is filled.
        auto copy = [](void* to, const void* from, const void* end) {
            for (u32 at = 16 * threadIdx.x; (const char*)from + at < end; at += 16 * threads)
                store_global((char*)to + at, load<Vector<u32, 4>>((const char*)from + at));
        };
        copy(outbox[turns - 1].starts, packet.starts, packet.targets + scan.total);
        ${post}
    });

    // Tell the owners how many packets there are.
    if (turns == 0 && threadIdx.x <= slices) outbox->starts[threadIdx.x] = 0;  // owners read the first one unasked
    if (sender == 0 && threadIdx.x < 2) ledgers[2 * i64(b) + threadIdx.x] = 0;
    if (threadIdx.x == 0) turns_taken[i64(b) * senders + sender] = turns;
    checked.finish(bad_indices);
]]

local SPILL = cuda [[
    // The tasks are to clear the spill, in pieces, and then to finish each sender's walk. Blocks claim them in order,
    // and so wait only for blocks that are running.
    u32 *const claimed = ledgers + 2 * i64(b), *const done = claimed + 1;
    Sum* const spill = spills + i64(b) * n_post;
    auto claim = [&] { return block_scan(threadIdx.x == 0 ? atomic_add(claimed, 1u) : 0, list.scratch).total; };
    auto await_tasks = [&](u32 count) {
        while (threadIdx.x == 0 && atomic_add(done, 0u) < count) {}
        fence_global();
        sync_block();
    };
    auto finish_walk = [&](u32 sender) {
        u32 turn = 0;
        walk(spikes + i64(b) * n_pre, ${wiring}, weight, sender, list, [&](const Hits& hits) {
            if (turn++ < room) return;
            #pragma unroll
            for (const Hit& hit : hits)
                if (hit.target < n_post) atomic_add(&spill[hit.target], hit.amount);
        });
    };
    for (u32 task = claim(); task < slices + senders; task = claim()) {
        if (task < slices) {
            for (u32 target = task * threads + threadIdx.x; target < n_post; target += slices * threads)
                spill[target] = 0;
        } else {
            await_tasks(slices);
            if (turns[task - slices] > room) finish_walk(task - slices);
        }
        sync_block();
        if (threadIdx.x == 0) fence_global(), atomic_add(done, 1u);
    }
    await_tasks(slices + senders);
    for (u32 place = threadIdx.x; place < slice.size; place += threads) slice.sums[place] += spill[slice.first + place];
    sync_block();
]]

local COLLECT = cuda [[
    const u32 number = blockIdx.x % slices, b = blockIdx.x / slices;
    const Packet* const outboxes = (const Packet*)packets + i64(b) * senders * room;
    const u32* const turns = turns_taken + i64(b) * senders;
    ${output}
    const Slice slice(shared_memory(), number);
    SpikeList& list = *(SpikeList*)(shared_memory() + Slice::bytes);
    sync_block();
    await_previous();
    let_next_start();

    // Accumulate this slice's run of every packet, turn by turn.
    const u32 own_turns = threadIdx.x < senders ? turns[threadIdx.x] : 0;
    bool more = true;
    for (u32 turn = 0; more && turn < room; turn++) {
        add_runs(slice, senders, [&](u32 sender) {
            if (turn > 0 && turn >= turns[sender]) return Run{};
            const Packet& packet = outboxes[sender * room + turn];
            return Run{packet.targets, packet.starts[number], packet.starts[number + 1], ${unpack}};
        });
        more = block_scan(own_turns > turn + 1, list.scratch).total;
    }

    // What found no room in the packets goes through global atomics.
    if (more) {
        ${spill}
    }

    // Epilogue: store the slice.
    slice.drain(i64(b) * n_post, output);
]]

---@class Mail
---@field slices integer
---@field range integer targets in each
---@field senders integer
---@field room integer packets of a sender
---@field letters integer in a packet
---@field starts integer the room for them in a packet
---@field packet integer bytes
---@field walk Walk
---@field sending integer bytes of shared memory
---@field shared integer the same, to collect

---@param p Problem
---@param c Config
---@param slices integer
---@param senders integer
---@return Mail
function mail.shape(p, c, slices, senders)
    local amount = sums.are_counts(p) and 0 or dtype.size[sums.type(p)]
    local w = walk.shape(p, {
        threads = c.block, parts = senders, teams = rawget(c, "teams"), width = c.width, most = MOST_HITS[amount],
    })
    local letters, starts = w.threads * w.depth * w.width, expr.round_up(slices + 1, 8) --[[@as integer]]
    local range = expr.ceil_div(p.n_post, slices) --[[@as integer]]
    local packet = 2 * starts + (2 + amount) * letters
    local most = math.min(HEADROOM * w.synapses, w.skew * p.n_pre * w.row / senders)
    return {
        slices = slices, range = range, senders = senders, letters = letters, starts = starts, packet = packet,
        room = math.ceil(most / letters + most * w.members / w.row / w.capacity) + w.rounds - 1,
        walk = w, sending = packet + w.shared + 4 * w.threads, shared = slice.bytes(p, range) + w.shared,
    }
end

local AMOUNTS = {
    amounts = "Sum amounts[letters];",
    pack = "packet.amounts[place] = hits[h].amount;",
    post = "copy(outbox[turns - 1].amounts, packet.amounts, packet.amounts + scan.total);",
    unpack = "packet.amounts",
}

---@param plan Plan
---@param p Problem
---@param c Config
---@param m Mail
function mail.plan(plan, p, c, m)
    local counts, threads = sums.are_counts(p), m.walk.threads
    local holes = { output = sums.output(plan), wiring = walk.wiring(p), spill = SPILL { wiring = walk.wiring(p) } }
    for name, value in pairs(m) do
        holes[name] = value
    end
    for name, text in pairs(AMOUNTS) do
        holes[name] = counts and "" or text
    end
    walk.include(plan, m.walk)
    slice.include(plan, c, m.range)
    runs.include(plan, {
        carries = counts and "nothing" or "amounts", width = counts and 8 or 16 // dtype.size[sums.type(p)],
        length = math.min(m.walk.synapses, m.letters) / m.slices, count = m.senders, threads = threads,
    })
    plan:include(PACKET(holes))
    plan:buffer("packets", "u8", p.B * m.senders * m.room * m.packet)
    plan:buffer("turns_taken", "u32", p.B * m.senders)
    plan:buffer("ledgers", "u32", p.B * 2)
    plan:buffer("spills", sums.type(p), p.B * p.n_post)
    local function kernel(name, blocks, shared, body)
        plan:kernel {
            name = name, grid = p.B * blocks, block = threads, resident = machine.resident(threads), shared = shared,
            body = body(holes),
        }
    end
    kernel("scatter_send", m.senders, m.sending, SEND)
    kernel("scatter_collect", m.slices, m.shared, COLLECT)
end

return mail
