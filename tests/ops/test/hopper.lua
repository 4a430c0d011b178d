-- As primitives.lua, for those that need sm_90, in one warpgroup.
local cuda = require "lib.template"

local HELPERS = cuda [[
    constexpr int tile_bytes = 16384;
    __device__ u32 noise(int n) { return u32(mix(1000 * threadIdx.x + n + 1)); }

    // Small whole numbers, whose sums are exact in any order. The low 13 bits of an f32 must be ignored.
    template <class T> __device__ T whole(int n) {
        const f32 value = f32(int(noise(n) % 16) * 2 - 15);
        return T(sizeof(T) == 4 ? bit_cast<f32>(bit_cast<u32>(value) | noise(n + 500) % 8192) : value);
    }

    template <class T, int columns, class Multiply> __device__ void wgmma_probe(u32* out, Multiply multiply) {
        T* const tiles = (T*)shared_memory();
        for (int i = 0; i < 2 * tile_bytes / sizeof(T) / 128; i++) tiles[128 * i + threadIdx.x] = whole<T>(i);
        fence_async();
        sync_block();
        f32 sums[columns / 8][4];
        for (int i = 0; i < columns / 2; i++) sums[i / 4][i % 4] = f32(noise(i) % 100);
        u32 words[1][4];
        for (int i = 0; i < 4; i++) words[0][i] = bit_cast<u32>(whole<f32>(200 + i));
        pin(words);
        wgmma_begin(sums);
        multiply(sums, shared_memory(), shared_memory() + tile_bytes, words[0]);
        wgmma_end(sums);
        for (int i = 0; i < 4; i++) out[i] = 0;
        for (int i = 0; i < columns / 2; i++) out[i % 4] = out[i % 4] * 1000003 + u32(int(sums[i / 4][i % 4]));
    }
]]

local function wgmma(name, type, columns, call)
    local body = "wgmma_probe<%s, %d>(out, [](auto& sums, char* a, char* b, auto& words) { %s; });"
    return { name, body:format(type, columns, call) }
end

local PROBES = {
    wgmma("wide_rows", "f16", 128,
        "wgmma_f16_n128<false>(sums, describe_tile<128>(a + 96), describe_tile<128>(b + 32))"),
    wgmma("narrow_rows", "bf16", 256,
        "wgmma_bf16_n256<false>(sums, describe_tile<64>(a + 4128), describe_tile<64>(b))"),
    wgmma("transposed", "f16", 256,
        "wgmma_f16_n256<true>(sums, describe_tile<128, 4096>(a + 2048), describe_tile<128, 4096>(b + 2048))"),
    wgmma("tf32", "f32", 16, "wgmma_tf32_n16(sums, words, describe_tile<128>(b + 64))"),
    {
        "barrier", cuda [[
            // In each of three phases, the first two warps copy for all: one in bulk and one by words.
            Barrier& barrier = *(Barrier*)shared_memory();
            u32* const words = (u32*)shared_memory() + 32;
            for (int i = 0; i < 4; i++) out[i] = noise(i);
            if (threadIdx.x == 0) barrier.init(33);
            u32 sum = 0;
            for (u32 phase = 0; phase < 3; phase++) {
                sync_block();
                if (threadIdx.x == 0) barrier.copy_bulk(words, pattern + 16 * phase, 128), barrier.arrive();
                if (threadIdx.x / 32 == 1)
                    copy_async<4>(words + threadIdx.x, out + phase, true), barrier.arrive_after_copies();
                barrier.wait(phase % 2);
                sum = 7 * sum + words[noise(phase) % 64];
            }
            out[0] = sum;
        ]],
    },
    {
        "sync_threads", cuda [[
            u32* const words = (u32*)shared_memory();
            words[threadIdx.x] = noise(0);
            threadIdx.x < 64 ? sync_threads<1, 64>() : sync_threads<2, 64>();
            for (int i = 0; i < 4; i++) out[i] = words[threadIdx.x ^ (32 + i)];
        ]],
    },
}

local tensors = {}
for i, probe in ipairs(PROBES) do
    tensors[i] = { probe[1] .. "_result", role = "out", dtype = "u32", shape = "128, 4" }
end

return require "test.common" {
    tensors = tensors,
    plan = function(plan)
        plan:include(HELPERS)
        plan:buffer("pattern", "u32", 64)
        plan:loop { name = "make_pattern", over = { "i < 64" }, body = "pattern[i] = u32(mix(i));" }
        for _, probe in ipairs(PROBES) do
            local body = { ("u32* const out = %s_result + 4 * threadIdx.x;"):format(probe[1]), probe[2] }
            plan:kernel { name = "probe_" .. probe[1], grid = 1, block = 128, shared = 32768, body = body }
        end
    end,
}
