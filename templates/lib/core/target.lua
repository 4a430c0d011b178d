-- What Kiln knows of a GPU. A real device reports most of it; the table stands in for the
-- simulator and for compiling ahead of time.

---@class Target
---@field arch integer 90 for sm_90a
---@field multiprocessors integer
---@field threads_per_multiprocessor integer
---@field shared_per_block integer bytes
---@field shared_per_multiprocessor integer bytes
---@field hertz number
---@field bytes_per_second number
---@field flops_per_cycle table<string, integer> of a multiprocessor, by dtype and for "tf32"
---@field simulated boolean the source is for the host compiler

-- A typical card of each architecture: A100, A10, L40S, H100, B200, RTX PRO 6000.
local CARDS = {
    [80] = { multiprocessors = 108, shared_kib = 164, ghz = 1.41, tb_per_s = 2.0, f16 = 2048, f32 = 128, f64 = 64 },
    [86] = { multiprocessors = 72, shared_kib = 100, ghz = 1.70, tb_per_s = 0.6, f16 = 1024, f32 = 256, f64 = 4 },
    [89] = { multiprocessors = 142, shared_kib = 100, ghz = 2.52, tb_per_s = 0.86, f16 = 1024, f32 = 256, f64 = 4 },
    [90] = { multiprocessors = 132, shared_kib = 228, ghz = 1.98, tb_per_s = 3.35, f16 = 4096, f32 = 256, f64 = 128 },
    [100] = { multiprocessors = 148, shared_kib = 228, ghz = 1.97, tb_per_s = 8.0, f16 = 8192, f32 = 256, f64 = 128 },
    [120] = { multiprocessors = 188, shared_kib = 100, ghz = 2.62, tb_per_s = 1.8, f16 = 1024, f32 = 256, f64 = 4 },
}

---@param known table C's `struct target`, with 0 for what it does not know
---@return Target
return function(known)
    local card = CARDS[known.arch] or CARDS[86] -- which has the least shared memory
    local function either(name, typical) return known[name] > 0 and known[name] or typical end
    return {
        arch = known.arch,
        simulated = known.simulated,
        multiprocessors = either("multiprocessors", card.multiprocessors),
        threads_per_multiprocessor = card.shared_kib > 100 and 2048 or 1536,
        shared_per_block = either("shared_per_block", (card.shared_kib - 1) * 1024),
        shared_per_multiprocessor = either("shared_per_multiprocessor", card.shared_kib * 1024),
        hertz = either("hertz", card.ghz * 1e9),
        bytes_per_second = either("bytes_per_second", card.tb_per_s * 1e12),
        flops_per_cycle = { f16 = card.f16, bf16 = card.f16, tf32 = card.f16 // 2, f32 = card.f32, f64 = card.f64 },
    }
end
