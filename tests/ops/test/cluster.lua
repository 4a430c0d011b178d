-- As hopper.lua, for clusters, TMA's boxes, overlapped wgmma and vector additions.
local cuda = require "lib.template"

local PLANES, ROWS, COLUMNS, BLOCKS = 3, 11, 40, 4

-- Pairs of blocks get a box each, which sticks out of the tensor, and all four get the same bytes.
local COPIES = cuda [[
    constexpr u32 box_bytes = 2 * 8 * ${row_bytes};
    const u32 rank = cluster_rank();
    Barrier& full = *(Barrier*)(shared_memory() + 4096);
    if (threadIdx.x == 0) full.init(1);
    sync_cluster();
    if (threadIdx.x == 0) {
        if (rank % 2)
            tma_multicast(full, shared_memory(), map_${row_bytes}, rank / 2 + 1, 5, 8 * rank, 3 << rank - 1, rank > 1);
        bulk_multicast(full, shared_memory() + box_bytes + 16 * rank, pattern + 20 * rank, 16, 15);
        bulk_load(full, shared_memory() + box_bytes + 64, pattern + 4 * rank, 64);
        arrive_expect_tx(full, box_bytes + 128);
    }
    full.wait(0);
    u32 sum = 0;
    for (u32 i = threadIdx.x; i < box_bytes / 4 + 32; i += 128) sum = 31 * sum + ((u32*)shared_memory())[i];
    out = sum;
    sync_cluster();
]]

local MESSAGES = cuda [[
    // Each block hears a word from the next, and an arrival from the one before.
    const u32 rank = cluster_rank();
    Barrier& heard = *(Barrier*)shared_memory();
    u32* const mail = (u32*)shared_memory() + 4;
    if (threadIdx.x == 0) heard.init(2);
    sync_cluster();
    if (threadIdx.x == 0) arrive_expect_tx(heard, 512), arrive_in(heard, (rank + 1) % 4);
    send_word(heard, mail + (threadIdx.x ^ 37), u32(mix(128 * rank + threadIdx.x)), (rank + 3) % 4);
    heard.wait(0);
    out = mail[threadIdx.x];
    sync_cluster();
]]

local HELD = cuda [[
    // Whole numbers, whose sums are exact in any order. A's are rounded from just beside them.
    auto whole = [](u32 n) { return f32(int(mix(1000 * (128 * blockIdx.x + threadIdx.x) + n) % 16) * 2 - 15); };
    for (u32 i = 0; i < 16; i++) ((${type}*)shared_memory())[128 * i + threadIdx.x] = ${type}(whole(i));
    fence_async();
    sync_block();
    f32 sums[4][4] = {};
    u32 words[1][4];
    for (u32 i = 0; i < 4; i++) words[0][i] = pack_${type}(0.9999f * whole(20 + i), 1.0001f * whole(30 + i));
    pin(words);
    wgmma_begin(sums);
    wgmma_${type}_n32_rs(sums, words[0], describe_tile<128>(shared_memory() + 32));
    wgmma_commit(), wgmma_wait<1>();
    wgmma_fence();
    wgmma_${type}_n32_rs(sums, words[0], describe_tile<128>(shared_memory() + 96));
    wgmma_commit(), wgmma_wait<1>();
    wgmma_end(sums);
    u32 sum = words[0][0];
    for (u32 i = 0; i < 16; i++) sum = 1000003 * sum + u32(int(sums[i / 4][i % 4]));
    out = sum;
]]

-- One of each four is subnormal, and so is the sum in another.
local ADDITIONS = cuda [[
    f32* const four = totals + 4 * (128 * blockIdx.x + threadIdx.x);
    const f32 some = uniform(1, threadIdx.x), other = uniform(2, threadIdx.x);
    store_global(four, Vector<f32, 4>{some, 1e-40f, 0x1.8p-126f, -some});
    add_global(four, Vector<f32, 4>{other, 0x1p-126f, -0x1p-126f, 3 * other});
    add_global(four, Vector<f32, 2>{1e3f * some, 1e-39f});
    out = 0;
    for (u32 i = 0; i < 4; i++) out = 31 * out + atomic_add((u32*)four + i, 0u);
]]

local PROBES = {
    boxes_32 = COPIES { row_bytes = 32 }, boxes_64 = COPIES { row_bytes = 64 }, boxes_128 = COPIES { row_bytes = 128 },
    messages = MESSAGES, held_f16 = HELD { type = "f16" }, held_bf16 = HELD { type = "bf16" },
    additions = ADDITIONS,
}

local tensors = {}
for name in pairs(PROBES) do
    tensors[#tensors + 1] = { name .. "_result", role = "out", dtype = "u32", shape = BLOCKS .. ", 128" }
end

return require "test.common" {
    tensors = tensors,
    plan = function(plan)
        plan:buffer("pattern", "u32", PLANES * ROWS * COLUMNS)
        plan:buffer("totals", "f32", BLOCKS * 128 * 4)
        plan:loop {
            name = "make_pattern", over = { "i < " .. PLANES * ROWS * COLUMNS }, body = "pattern[i] = u32(mix(i));",
        }
        for _, row_bytes in ipairs { 32, 64, 128 } do
            plan:tensor_map("map_" .. row_bytes, {
                of = "pattern", shape = { PLANES, ROWS, COLUMNS }, box = { 2, 8, row_bytes // 4 }, swizzle = row_bytes,
            })
        end
        for name, probe in pairs(PROBES) do
            local body = { ("u32& out = %s_result[128 * blockIdx.x + threadIdx.x];"):format(name), probe }
            plan:kernel {
                name = "probe_" .. name, grid = BLOCKS, cluster = BLOCKS, block = 128, shared = 8192, body = body,
            }
        end
    end,
}
