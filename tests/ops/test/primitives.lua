-- Runs each primitive on seeded bits, in one warp. tests/data/primitives.safetensors has what a real
-- GPU made of them, and the simulator must agree to the bit.
local cuda = require "lib.template"

local PROBES = {
    -- Products of small whole numbers, whose sums are exact in any order.
    { "mma_f16", 4, "mma_probe(out, mma_f16, [](int n) { return pair<f16>(n); });" },
    { "mma_bf16", 4, "mma_probe(out, mma_bf16, [](int n) { return pair<bf16>(n); });" },
    -- The low 13 bits are noise that the tensor cores must ignore.
    { "mma_tf32", 4, "mma_probe(out, mma_tf32, [](int n) { return bit_cast<u32>(whole(n)) | noise(n) % 8192; });" },
    {
        "load_matrices", 4, cuda [[
            for (int i = 0; i < 8; i++) ((u32*)shared_memory())[8 * lane + i] = noise(i);
            sync_block();
            u32 words[4];
            load_matrices(words, shared_memory() + noise(9) % 64 * 16);
            for (int i = 0; i < 4; i++) out[i] = words[i];
        ]],
    },
    {
        "load_matrices_transposed", 4, cuda [[
            for (int i = 0; i < 8; i++) ((u32*)shared_memory())[8 * lane + i] = noise(i);
            sync_block();
            u32 words[4];
            load_matrices_transposed(words, shared_memory() + noise(9) % 64 * 16);
            for (int i = 0; i < 4; i++) out[i] = words[i];
        ]],
    },
    {
        "votes", 6, cuda [[
            out[0] = warp_ballot(noise(0) % 3), out[1] = warp_match(noise(1) % 7), out[2] = warp_sum(noise(2));
            out[3] = lanes_before(noise(3)), out[4] = count_bits(noise(4));
            out[5] = lowest_bit(lane ? noise(5) << lane : 0);
        ]],
    },
    {
        "copy_async", 8, cuda [[
            u32* const mine = (u32*)shared_memory() + 8 * lane;
            for (int i = 0; i < 8; i++) out[i] = noise(i), mine[i] = 7;
            sync_block();
            copy_async<16>(mine, out + 4, lane % 2);
            copy_async<8>(mine + 4, out, lane % 3);
            copy_async<4>(mine + 7, out + 3, lane % 5);
            copy_commit();
            copy_wait<0>();
            for (int i = 0; i < 8; i++) out[i] = mine[i];
        ]],
    },
    { "warp_shuffle", 1, "out[0] = warp_shuffle(noise(0), noise(1) % 64);" },
    { "round_tf32", 64, "for (int i = 0; i < 64; i++) out[i] = round_tf32(bit_cast<u32>(awkward(i, 13)));" },
    { "to_f16", 64, "for (int i = 0; i < 64; i++) out[i] = f16(awkward(i, 13)).bits;" },
    { "to_bf16", 64, "for (int i = 0; i < 64; i++) out[i] = bf16(awkward(i, 16)).bits;" },
    {
        "from_f16", 64, cuda [[
            for (int i = 0; i < 64; i++) {
                const f32 x = bit_cast<f16>(u16(i ? noise(i) : lane << 10 | lane % 2 << 15));
                out[i] = x != x ? 1 : bit_cast<u32>(x);
            }
        ]],
    },
    {
        "atomics", 4, cuda [[
            u32 cell = noise(0), *at = (u32*)shared_memory() + lane;
            *at = cell;
            out[0] = atomic_add(at, noise(1)) ^ atomic_min(at, noise(2));
            out[1] = atomic_exchange(at, cell);
            out[2] = atomic_compare_swap(at, cell + lane % 2, noise(3));
            out[3] = *at;
        ]],
    },
}

local HELPERS = cuda [[
    __device__ u32 noise(int n) { return u32(mix(1000 * threadIdx.x + n + 1)); }
    __device__ f32 whole(int n) { return f32(int(noise(n + 100) % 16) * 2 - 15); }
    template <class T> __device__ u32 pair(int n) { return T(whole(2 * n)).bits | u32(T(whole(2 * n + 1)).bits) << 16; }

    // Floats around the range of f16, every other one a tie when `dropped` bits go; and the special ones.
    __device__ f32 awkward(int n, int dropped) {
        const u32 special[] = {0, 0x80000000, 0x7f800000, 0xff800000, 0x7fc00000, 0x7f7fffff, 0x477ff000, 0x477fefff};
        u32 bits = (noise(n) & 0x807fffff) | (127 - 28 + noise(n + 500) % 48) << 23;
        if (n % 2) bits = (bits >> dropped << dropped) | 1 << (dropped - 1);
        return bit_cast<f32>(n ? bits : special[threadIdx.x % 8]);
    }

    template <class Mma, class Word> __device__ void mma_probe(u32* out, Mma mma, Word word) {
        const u32 a[] = {word(0), word(1), word(2), word(3)}, b[] = {word(4), word(5)};
        f32 c[] = {whole(20), whole(21), whole(22), whole(23)};
        mma(c, a, b);
        for (int i = 0; i < 4; i++) out[i] = bit_cast<u32>(c[i]);
    }
]]

local KERNEL = cuda [[
    const u32 lane = threadIdx.x;
    u32* const out = ${name}_result + ${words} * lane;
    ${body}
]]

local tensors = {}
for i, probe in ipairs(PROBES) do
    tensors[i] = { probe[1] .. "_result", role = "out", dtype = "u32", shape = "32, " .. probe[2] }
end

return require "test.common" {
    tensors = tensors,
    plan = function(plan)
        plan:include(HELPERS)
        for _, probe in ipairs(PROBES) do
            local body = KERNEL { name = probe[1], words = probe[2], body = probe[3] }
            plan:kernel { name = "probe_" .. probe[1], grid = 1, block = 32, shared = 1024, body = body }
        end
    end,
}
