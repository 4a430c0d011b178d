-- The warp-specialized main loop, for sm_90. Producers fill a pipeline of stages, by TMA or cp.async. Consumer
-- warpgroups multiply each stage by wgmma, with the one before still in flight, and then run the epilogue.
--
-- Two warpgroups either divide a tile's rows (cooperative), or take tiles in turn (ping-pong), so that one's epilogue
-- overlaps the other's products. A caller supplies the loads, the row map and the epilogue.
local cuda = require "lib.template"
local roles = require "lib.gemm.roles"
local tma = require "lib.gemm.tma"
local wgmma = require "lib.gemm.wgmma"

local KERNEL = cuda [[
    constexpr u32 tile_m = ${s.tile_m}, tile_n = ${s.tile_n}, tile_k = ${s.tile_k}, stages = ${s.stages};
    constexpr u32 consumer_warps = ${s.consumer_warps}, slabs = ${s.slabs};  // of 64 rows, for each warpgroup
    using TileA = Panels<${s.a.rows}, ${s.a.width}>;
    using TileB = Panels<${s.b.rows}, ${s.b.width}>;
    constexpr u32 stage_bytes = TileA::bytes + TileB::bytes;
    ${overhang}

    // Shared memory: the stages first, and the barriers last.
    char* const first_stage = shared_memory();
    ${regions}
    Barrier* const barriers = (Barrier*)(first_stage + ${barriers});
    ${let_next_start}
    ${setup}

    // Initialise the barriers.
    ${prefetch_maps}
    Pipeline<stages, stage_bytes, ${arrival}, ${s.cluster}> pipeline(barriers, ${releasing_warps});
    ${more_barriers}
    ${synchronize}
    ${await}

    ${roles}
]]

local PRODUCE = cuda [[
    #pragma unroll 1
    for (u32 k_tile = 0; k_tile < k_tiles; k_tile++) pipeline.produce([&](u32 offset, Barrier& full) {
        char *const a_stage = first_stage + offset, *const b_stage = a_stage + TileA::bytes;
        ${load}
    });
]]

local TRANSPOSE = cuda [[
    #pragma unroll 1
    for (u32 k_tile = 0; k_tile < k_tiles; k_tile++) {
        Barrier& done = transposed[pipeline.stage];
        char* const b_stage = first_stage + pipeline.consumer_wait() + TileA::bytes;
        #pragma unroll 1
        for (u32 panel = (warp + k_tile) % 3; panel < TileB::count; panel += 3)
            transpose_panel<${interleaved}>(b_stage + panel * TileB::panel_bytes);
        fence_async();
        done.arrive();
    }
]]

local TRANSPOSERS = cuda [[
    if (warp > consumer_warps) {  // three warps transpose each tile of B as it lands, and the consumers release it
        ${each_tile}
    }
]]

local CONSUMER = cuda [[
    const u32 group_row = ${group_row}, warp_row = group_row + warp % 4 * 16;
    ${start}
    ${each_tile}
    ${stop}
]]

local CONSUME_TILE = cuda [[
    ${pass}
    Accumulator<16, tile_n, ${s.vector}> acc[slabs];
    ${before}
    ${await_turn}

    ${main_loop}

    // Epilogue.
    ${after}
]]

local OVERLAPPED = cuda [[
    // Main loop. A stage is released once the next one's products are in flight.
    bool holding = false;
    pin_each(acc);
    ${k_loop}
    ${end_turn}
    wgmma_wait<0>();
    pin_each(acc);
    if (holding) pipeline.consumer_release();
]]

local SERIAL = cuda [[
    // Main loop.
    ${k_loop}
    ${end_turn}
]]

local STEP = cuda [[
    ${await_transpose}
    char *const a_stage = first_stage + pipeline.consumer_wait(), *const b_stage = a_stage + TileA::bytes;
    ${on_stage}
    ${multiply}
    ${release}
]]

local RELEASE_PREVIOUS = cuda [[
    wgmma_wait<1>();
    if (holding) pipeline.consumer_release();
    holding = true;
]]

local K_LOOP = cuda [[
    #pragma unroll 1
    for (u32 k_tile = 0; k_tile < k_tiles; k_tile++) {
        ${step}
    }
]]

local IF = cuda [[
    if (${test}) {
        ${body}
    }
]]

local EACH_SLAB = cuda [[
    #pragma unroll
    for (u32 slab = 0; slab < slabs; slab++) {
        auto row_of = [&](u32 row) { return ${row_map}; };
        ${body}
    }
]]

local PING_PONG = {
    barriers = cuda [[
        Barrier* const turns = barriers + ${first};
        if (threadIdx.x < 2) turns[threadIdx.x].init(128);
    ]],
    start = "u32 tiles_begun = 0;",
    pass = cuda [[
        const u32 turn = tiles_begun++;
        if (turn % 2 != warp / 4) {  // this tile is the other warpgroup's
            pipeline.skip(k_tiles);
            continue;
        }
    ]],
    await_turn = cuda [[
        // Wait until the other warpgroup has ended the main loop of the tile before, which it does once in two turns.
        // Else this one could be two phases ahead of a stage's barrier.
        if (turn > 0) turns[warp / 4].wait((turn - 1) / 2 % 2);
    ]],
    end_turn = "turns[1 - warp / 4].arrive();",
}

local TRANSPOSED_BARRIERS = cuda [[
    Barrier* const transposed = barriers + 2 * stages;
    if (threadIdx.x < stages) transposed[threadIdx.x].init(96);
]]

local mainloop = { shape = require "lib.gemm.mainloop_shape" }

---@class MainloopCode The code of a kernel. It may use the names that KERNEL above declares.
---@field setup Text? for every thread, before the barriers are initialised
---@field awaits boolean? every thread awaits the kernel before
---@field each_tile (fun(body: Text): Text)? defines `work` and its `k_tiles`, unless `setup` has for the only tile
---@field load Text? starts the copies of a `k_tile` to `a_stage` and `b_stage`, on the barrier `full`
---@field producer Text? in place of that: the producers' whole loop
---@field start Text? a consumer's first statements
---@field row_map string? the output's row for a `row` of the warp's accumulator, if not the tile's own
---@field before Text? for each `slab`, with the row map as `row_of`, ahead of the main loop
---@field k_loop (fun(step: Text): Text)? repeats a consumer's step for each stage, if not `k_tiles` times
---@field on_stage Text? what a consumer does first with `a_stage` and `b_stage`
---@field wanted string? whether this warpgroup multiplies them
---@field epilogue Text for each `slab`, with `row_of`

local function each_slab(s, code, body)
    local row_map = code.row_map or "work.row + warp_row + 64 * slab + row"
    local text = body and EACH_SLAB { row_map = row_map, body = body }
    return text and s.tile_m < wgmma.ROWS and IF { test = "warp_row < tile_m", body = text } or text or {}
end

local function producer(s, code, each_tile)
    local loop = code.producer or each_tile(PRODUCE { load = code.load })
    local transposers = wgmma.transposes(s) and TRANSPOSERS {
        each_tile = each_tile(TRANSPOSE { interleaved = s.a_major == "mn" }),
    }
    local elect = not s.copy_warps and "if (threadIdx.x != 32 * consumer_warps) return;"
    return { transposers or {}, elect or {}, loop, "pipeline.producer_tail();" }
end

---Whether a wgmma stays in flight. That holds a stage back from the producers, who cannot always spare it.
local function overlaps(s)
    if wgmma.from_registers(s) then return false end
    if s.copy_warps then return s.stages >= 4 and s.tile_n >= 256 end
    local cooperative = s.warpgroups > 1 and not s.ping_pong -- and so they fill each other's gaps
    return s.stages > (cooperative and 4 or 2)
end

local function consumer(s, code, each_tile)
    local from_registers, overlapped, turns = wgmma.from_registers(s), overlaps(s), s.ping_pong and PING_PONG or {}
    local multiply = { s.copy_warps and not from_registers and "fence_async();" or {}, wgmma.issue(s) }
    if not from_registers and not overlapped then
        multiply = { "pin_each(acc);", multiply, "wgmma_wait<0>();", "pin_each(acc);" }
    end
    if code.wanted then
        multiply = { IF { test = code.wanted, body = multiply }, overlapped and "else wgmma_commit();" or {} }
    end
    local step = STEP {
        await_transpose = wgmma.transposes(s) and "transposed[pipeline.stage].wait(pipeline.phase);" or {},
        on_stage = code.on_stage or {}, multiply = multiply,
        release = overlapped and RELEASE_PREVIOUS or "pipeline.consumer_release();",
    }
    local main_loop = (overlapped and OVERLAPPED or SERIAL) {
        k_loop = code.k_loop and code.k_loop(step) or K_LOOP { step = step }, end_turn = turns.end_turn or {},
    }
    return CONSUMER {
        group_row = (s.ping_pong or s.warpgroups == 1) and 0 or "warp / 4 * slabs * 64",
        start = { code.start or {}, turns.start or {} },
        each_tile = each_tile(CONSUME_TILE {
            s = s, pass = turns.pass or {}, await_turn = turns.await_turn or {}, main_loop = main_loop,
            before = each_slab(s, code, code.before), after = each_slab(s, code, code.epilogue),
        }),
        stop = s.store_buffers > 0 and "tma_store_wait<0>();" or {},
    }
end

---Has one thread fetch the descriptors that the code will use.
local function prefetch_maps(plan, text)
    local calls = {}
    for name in pairs(cuda.identifiers(text)) do
        local parameter = plan.parameters[name]
        local is_map = parameter and parameter.kind == "tensor_map"
        calls[#calls + 1] = is_map and ("prefetch_tensor_map(%s);"):format(name) or nil
    end
    return calls[1] and IF { test = "threadIdx.x == 32 * consumer_warps", body = calls } or {}
end

---@param plan Plan
---@param s Mainloop
---@param code MainloopCode
---@return Code body of a kernel with the shape's threads, cluster, shared memory and resident blocks
function mainloop.body(plan, s, code)
    for _, piece in ipairs { "tile", "accumulator", "pipeline" } do
        plan:include(require("lib.gemm." .. piece))
    end
    plan:include(wgmma.helpers)
    local each_tile, transposes = code.each_tile or function(body) return body end, wgmma.transposes(s)
    local staging = s.stages * (s.a.bytes + s.b.bytes)
    local extra = staging + s.consumer_warps * s.store_buffers * tma.BOX_BYTES
    local split = roles.split(s, producer(s, code, each_tile), consumer(s, code, each_tile))
    local names = cuda.identifiers { split, code.setup or {} }
    return KERNEL {
        overhang = s.tile_m < wgmma.ROWS and "// wgmma reads 64 rows all the same. Those past TileA are dropped." or {},
        s = s, setup = code.setup or {}, roles = split, prefetch_maps = prefetch_maps(plan, split),
        regions = {
            names.staging and ("char* const staging = first_stage + %d;"):format(staging) or {},
            names.extra and ("char* const extra = first_stage + %d;"):format(extra) or {},
        },
        barriers = extra + s.extra_bytes, releasing_warps = s.ping_pong and 4 or "consumer_warps",
        arrival = s.copy_warps and ("CopyArrival<%d>"):format(32 * s.copy_warps) or "TmaArrival",
        more_barriers = {
            transposes and TRANSPOSED_BARRIERS or {},
            s.ping_pong and PING_PONG.barriers { first = (transposes and 3 or 2) * s.stages } or {},
        },
        synchronize = s.cluster > 1 and "publish_barriers();" or "sync_block();",
        let_next_start = names.let_next_start and {} or "let_next_start();", -- unless the op says when
        await = code.awaits and "await_previous();" or {},
    }
end

return mainloop
