-- y = 2 * x, by way of shared memory, with a knob for each way of getting it wrong. The only right
-- config is ranked last and is the slowest. With `simulated=true`, the faults are those that a GPU
-- would hang on, die of or get away with. With `fatal=true`, some take their process with them.
local cuda = require "lib.template"
local expr = require "lib.expr"

local KERNEL = cuda [[
    enum { wrong, one_wrong, unwritten, overrun, underrun, workspace_overrun, only_when_large, hole_when_large,
           stale_workspace, no_barrier, no_wait, early_refill, unset_shared, misaligned, beyond_shared,
           deadlock, split_warp, no_phase_wait, lost_arrival, unfenced_read, input_written, hang, wild_write,
           none };
    constexpr int fault = ${fault};
    const i64 i = i64(blockIdx.x) * 64 + threadIdx.x, mirrored = i ^ 63;
    f32* const staged = (f32*)shared_memory();
    if (fault != unset_shared) copy_async<4>(staged + threadIdx.x, x + mirrored, mirrored < N);
    copy_commit();
    if (fault != no_wait) copy_wait<0>();
    if (fault != no_barrier) sync_block();
    f32 value = 2 * staged[63 - threadIdx.x];
    if (fault == early_refill) copy_async<4>(staged + threadIdx.x, x, true);

    if (fault == misaligned) load<Vector<f32, 4>>(x + 1);
    if (fault == beyond_shared) store(staged + 64, value);
    if (fault == deadlock) threadIdx.x == 5 ? sync_block() : void(warp_shuffle(0, 0));
    if (fault == split_warp && threadIdx.x % 2) warp_shuffle(0, 0);
    if (fault == split_warp && threadIdx.x % 2 == 0) { u32 words[4]; load_matrices(words, staged); }
    if (fault == unfenced_read) { u32 words[4]; load_matrices(words, staged); }
    if (fault == no_phase_wait || fault == lost_arrival || fault == unfenced_read) {
        Barrier& barrier = *(Barrier*)(staged + 62);
        sync_block();
        if (threadIdx.x == 0) barrier.init(fault == lost_arrival ? 65 : 64);
        sync_block();
        if (threadIdx.x == 0) barrier.copy_bulk(staged, x, 16);
        barrier.arrive();
        if (fault != no_phase_wait) barrier.wait(0);
        value += staged[0] - x[0];
    }
    if (i >= N) return;

    while (fault == hang && *(const volatile f32*)x > 0) {}
    if (fault == wild_write) *(volatile f32*)(8 * i + 8) = value;
    if (fault == wrong) value *= 1.001f;
    if (fault == one_wrong && i == 7) value += 0.01f;
    if (fault == only_when_large && i == 500) value = 0;  // which the ragged sample is too small to show
    if (fault == hole_when_large && i == 500) return;
    if (fault == stale_workspace) value += scratch[0];
    if (fault == workspace_overrun) scratch[64] = 0;
    if (fault == input_written && i == 70) *(f32*)&x[i] = 0;
    if (fault == overrun) y[N] = 0;
    if (fault == underrun) y[-1] = 0;
    if (fault != unwritten || i != N - 1) y[i] = value;
]]

local ANYWHERE = {
    "wrong", "one_wrong", "unwritten", "overrun", "underrun", "workspace_overrun", "stale_workspace", "undefined",
    "input_written",
}
local SIMULATED = {
    "no_barrier", "no_wait", "early_refill", "unset_shared", "misaligned", "beyond_shared", "deadlock", "split_warp",
    "no_phase_wait", "lost_arrival", "unfenced_read",
}

local FATAL = {
    wrong = true, unwritten = true, overrun = true, only_when_large = true, hang = true, wild_write = true,
}

local faults, simulated = {}, {}
table.move(ANYWHERE, 1, #ANYWHERE, 1, faults)
for _, fault in ipairs(SIMULATED) do
    faults[#faults + 1], simulated[fault] = fault, true
end
table.move({ "hole_when_large", "only_when_large", "hang", "wild_write", "none" }, 1, 5, #faults + 1, faults)

return require "test.common" {
    attributes = { { "simulated", type = "bool", default = false }, { "fatal", type = "bool", default = false } },
    dims = { { "N", dynamic = true, default = 1000, ragged = 131 } },
    tensors = {
        { "x", shape = "N", dtype = "f32", sampled = true },
        { "y", shape = "N", dtype = "f32", role = "out" },
    },
    space = {
        version = 1,
        knobs = { { "fault", faults } },
        legal = function(p, c)
            if c.fault == "none" then return true end
            if p.fatal or c.fault == "hang" or c.fault == "wild_write" then return p.fatal and FATAL[c.fault] end
            return (simulated[c.fault] or false) == p.simulated
        end,
    },
    plan = function(plan, p, c)
        plan:buffer("scratch", "f32", 64)
        for _ = 1, c.fault == "none" and 4 or 1 do
            plan:kernel { name = "twice", grid = expr.ceil_div(p.N, 64), block = 64, shared = 256, body = KERNEL(c) }
        end
    end,
    reference = function(plan) plan:loop { name = "reference", over = { "i < N" }, body = "y(i) = 2 * x(i);" } end,
    sample = function(plan) plan:noise("x", 1, 2) end,
}
