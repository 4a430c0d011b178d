-- The counter-based generator behind event.connect. docs/event.md defines it, and no release may change it.
local cuda = require "lib.template"

local GENERATOR = cuda [[
    // The n-th number of SplitMix64.
    __device__ __forceinline__ u64 draw(u64 state, u64 n) { return mix(state + (n + 1) * 0x9e3779b97f4a7c15ull); }

    __device__ __forceinline__ u32 any_target(u64 seed, u64 i, u32 j) { return draw(draw(mix(seed), i), j) % n_post; }

    // A row's own permutation of the targets: a Feistel network, applied again until it lands on one.
    __device__ __forceinline__ u32 distinct_target(u64 seed, u64 i, u32 j) {
        constexpr u32 low_bits = ${bits} / 2;
        constexpr u32 low_mask = (1u << low_bits) - 1, high_mask = (1u << (${bits} - low_bits)) - 1;
        const u64 state = draw(mix(seed), i);
        u32 high = j >> low_bits, low = j & low_mask;
        do {
            for (u32 round = 0; round < 12; round += 2) {
                high ^= draw(state, round << 16 | low) & high_mask;
                low ^= draw(state, (round + 1) << 16 | high) & low_mask;
            }
        } while ((high << low_bits | low) >= n_post);
        return high << low_bits | low;
    }
]]

local FEWEST_BITS = 8 -- a narrower network mixes badly

---Fills the tensor `indices`.
---@param plan Plan
---@param seed string CUDA
---@param distinct boolean
return function(plan, seed, distinct)
    local bits = FEWEST_BITS
    while 1 << bits < plan.p.n_post do
        bits = bits + 1
    end
    local draw = cuda "indices(i, j) = index_dtype(${kind}_target(${seed}, i, j));"
    plan:include(GENERATOR { bits = bits })
    plan:loop {
        name = "connect",
        over = { "i < n_pre", "j < n_conn" },
        body = draw { kind = distinct and "distinct" or "any", seed = seed },
    }
end
