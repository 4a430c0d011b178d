-- The fully connected product on sm_90: a warp-specialized kernel with two TMA pipelines and a compute step of its own.
-- A block holds the accumulators of up to 8 blades for one tile of rows and features, so that it reads x and y once for
-- all of them. Its two consumer warpgroups divide either the rows, or as *teams* the blades.
--
-- A warpgroup forms a batch of planes in registers, as A operands of wgmma, while the tensor cores work on the batch
-- before. product_schedule.lua writes that code.
local cuda = require "lib.template"
local engines = require "clifford.engines"
local epilogue_of = require "lib.gemm.epilogue"
local expr = require "lib.expr"
local lists = require "lib.lists"
local matrix = require "lib.gemm.matrix"
local pack_weights = require "clifford.weights"
local precision = require "lib.gemm.precision"
local roles = require "lib.gemm.roles"
local schedule = require "clifford.product_schedule"
local scheduler = require "lib.gemm.scheduler"
local tma = require "lib.gemm.tma"
local wgmma = require "lib.gemm.wgmma"

local KERNEL = cuda [[
    using Operand = ${operand};
    constexpr u32 tile_m = ${s.tile_m}, tile_n = ${s.tile_n}, consumer_warps = 8, depth = ${depth};

    // A tile is shared among blocks by blades, a block has teams, and a team has blades.
    constexpr u32 shares = ${s.shares}, teams = ${s.teams}, blades = D / shares / teams;

    // Shared memory: two chunks of K of x, y and the gates; stages with a tile of weights for each team; the barriers.
    constexpr u32 chunk_row = 32 * ${s.steps}, chunk_k = chunk_row / sizeof(Operand), chunks = ceil_div(depth, chunk_k);
    constexpr u32 plane_bytes = tile_m * chunk_row, chunk_bytes = ${s.factor_planes} * plane_bytes;
    constexpr u32 tile_bytes = tile_n * ${s.row_bytes}, stage_bytes = teams * tile_bytes, stages = ${s.stages};
    char* const x_tile = shared_memory();
    char* const b_tile = x_tile + 2 * chunk_bytes;
    Barrier* const barriers = (Barrier*)(b_tile + stages * stage_bytes);
    let_next_start();
    Pipeline<2, chunk_bytes, TmaArrival, ${s.cluster_n}> factors(barriers, consumer_warps);
    Pipeline<stages, stage_bytes, TmaArrival, ${s.cluster_m}> weights(barriers + 4, consumer_warps);
    ${synchronize}
    await_previous();

    // Each share of each tile of features has a stream of weights, and counts as a column of tiles.
    ${scheduler}
    const WorkTile work = scheduler[blockIdx.x];
    const u32 stream = work.column / tile_n;

    ${roles}
]]

local PRODUCER = cuda [[
    if (threadIdx.x == 32 * consumer_warps) {
        #pragma unroll 1
        for (u32 chunk = 0; chunk < chunks; chunk++) factors.produce([&](u32 stage, Barrier& full) {
            auto load = [&](u32 n, const TensorMap& map) {
                char* const to = x_tile + stage + n * D * plane_bytes;
                ${load_factor}
            };
            load(0, x_map);
            load(1, y_map);
            ${load_gates}
        });
        factors.producer_tail();
    } else if (threadIdx.x == 32 * consumer_warps + 32) {
        constexpr u32 stream_stages = chunks * ${s.tiles};
        const char* from = (const char*)${packed} + u64(stream) * stream_stages * stage_bytes;
        #pragma unroll 1
        for (u32 n = 0; n < stream_stages; n++, from += stage_bytes) weights.produce([&](u32 stage, Barrier& full) {
            ${load_weights}
        });
        weights.producer_tail();
    }
]]

-- By the blocks that share a factor, who take turns.
local LOAD_FACTOR = {
    "tma_load(full, to, map, 0, work.row, chunk * chunk_k);",
    "if (n % 2 == cluster_rank()) tma_multicast(full, to, map, 0, work.row, chunk * chunk_k, 0b11);",
}

local CONSUMER = cuda [[
    const u32 team = stream % shares * teams + warp / 4 % teams;
    const u32 warp_row = warp * 16 % tile_m, lane = threadIdx.x % 32;
    const u32 own_bytes = swizzle<chunk_row>(warp_row + lane % 16, lane / 16 * 16);
    Accumulator<16, tile_n, ${vector}> acc[blades];

    // Forming planes.
    using Words = u32[4];
    auto read = [&](Words& words, u32 stage, u32 plane, u32 step) {
        load_matrices(words, x_tile + stage + plane * plane_bytes + (own_bytes ^ 32 * step));
    };
    ${forming}

    // Multiplying them.
    u64 b_descriptor = 0;
    auto next_weights = [&] {
        b_descriptor = describe_tile<${s.row_bytes}>(b_tile + weights.consumer_wait() + team % teams * tile_bytes);
    };
    auto multiply = [&](auto& operands, auto issue) {  // and wait for the batch before
        pin(operands);
        wgmma_fence();
        issue([&](u32 blade, u32 operand, u32 slice) {
            ${wgmma}(acc[blade].fragments[0], operands[operand], b_descriptor + 2 * slice);
        });
        wgmma_commit();
        wgmma_wait<1>();
    };
    auto finish_chunk = [&] {  // in full, or ptxas would make every product wait for the last
        factors.consumer_release();
        wgmma_wait<0>();
        pin_each(acc);
        weights.consumer_release();
    };

    // Main loop.
    pin_each(acc);
    ${teams}

    // Epilogue.
    ${epilogue}
    auto row_of = [&](u32 row) { return work.row + warp_row + row; };
    #pragma unroll
    for (u32 blade = 0; blade < blades; blade++)
        epilogue(acc[blade], {team * blades + blade}, row_of, stream / shares * tile_n);
]]

local FORMING_TF32 = cuda [[
    // The tensor cores truncate, which loses this much on average. Adding it to y beforehand is as good as to round
    // each plane, at no cost: the mean error is nil, the worst is 0.72 of a last place, and what is exact stays so.
    constexpr f32 makeweight = 1 + 0.7213f / 2048;
    auto at = [](const Words& words, u32 e) { return bit_cast<f32>(words[e]); };
    auto weigh = [&](Words& words, const Words& gate) {
        #pragma unroll
        for (u32 e = 0; e < 4; e++) words[e] = bit_cast<u32>(at(words, e) * (${gate}makeweight));
    };
    auto form = [&](Words& operand, const Words&, auto plane) {
        #pragma unroll
        for (u32 e = 0; e < 4; e++) operand[e] = bit_cast<u32>(plane(e));
    };
]]

local FORMING_HALVES = cuda [[
    auto at = [](const Words& words, u32 e) { return f32(bit_cast<Operand>(u16(words[e / 2] >> e % 2 * 16))); };
    auto weigh = [](Words&, const Words&) {};
    auto form = [&](Words& operand, const Words& gate, auto plane) {
        auto gated = [&](u32 e) { return ${gate}plane(e); };
        #pragma unroll
        for (u32 w = 0; w < 4; w++) operand[w] = pack_${unit}(gated(2 * w), gated(2 * w + 1));
    };
]]

local TEAM = cuda [[
    if (team == ${team}) {
        #pragma unroll 1
        for (u32 chunk = 0; chunk < chunks; chunk++) {
            const u32 stage = factors.consumer_wait();
            Words xs[D], ys[D], gate;
            ${batches}
            finish_chunk();
        }
    }
]]

local LOCATE_SLICE = cuda [[
    // Each team's slices for one chunk, as 2 * path + step. Padding is -1.
    constexpr i64 shares = ${s.shares}, teams = ${s.teams}, tiles = ${s.tiles}, steps = ${s.steps};
    static constexpr i8 streams[shares * teams][tiles * slices] = {
        ${streams}
    };
    constexpr i64 chunks = ceil_div(depth, steps * step);
    const i64 chunk = tile / teams / tiles, stream = chunk / chunks, column_tile = stream / shares;
    const int entry = streams[stream % shares * teams + tile % teams][tile / teams % tiles * slices + slice];
    const i64 matrix = entry / 2, first_k = entry < 0 ? depth : (chunk % chunks * steps + entry % 2) * step;
]]

local MOST_BLADES, BLADES_OF_A_BLOCK, MOST_SUMS = 16, 8, 128
local BARRIERS_BYTES = 16 -- of a stage

local product_wgmma = {}

---@param r Recipe
---@param terms integer of the longest sum
---@return boolean
function product_wgmma.serves(r, terms) return #r.algebra.blades <= MOST_BLADES and terms <= precision.LONGEST_SUM end

---@param r Recipe
---@param spec ProductGemm
---@param tile_m integer
---@param tile_n integer
---@param cluster integer
---@return Tiling?
---@return string? why not
function product_wgmma.derive(r, spec, tile_m, tile_n, cluster)
    local against = engines.against_wgmma(r, { spec.x, spec.y })
    if against then return nil, against end
    local shares = math.max(#r.algebra.blades // BLADES_OF_A_BLOCK, 1)
    local blades, teams = #r.algebra.blades // shares, 128 // tile_m
    if teams > math.min(blades, 2) then return nil, "form_tile has too few rows for two warpgroups" end
    local sums = blades // teams * tile_n // 2
    if sums > MOST_SUMS or shares > teams then return nil, "form_tile has too many sums" end

    -- Rows of 32 bytes waste half of what L2 can send, but two longer chunks of 16 blades would not fit.
    local steps, row_bytes = 2 // shares, 32 * schedule.SLICES
    local factor_planes = 2 * #r.algebra.blades + (spec.gates and 1 or 0)
    local s, why = roles.fit(r.p.target, {
        warpgroups = 2, registers = sums + 8 * blades + 48, producer_warps = 2, producer_registers = 24,
        most_resident = 2, stage_bytes = teams * tile_n * row_bytes + BARRIERS_BYTES,
        other_bytes = 2 * (factor_planes * tile_m * 32 * steps + BARRIERS_BYTES),
    })
    if not s then return nil, why end
    ---@cast s +Tiling, -Roles
    s.engine, s.tile_m, s.tile_n, s.row_bytes, s.factor_planes = "wgmma", tile_m, tile_n, row_bytes, factor_planes
    s.shares, s.teams, s.steps = shares, teams, steps

    -- A pair shares whichever is more, the weights or the factors.
    local factors_are_more = factor_planes * tile_m > #r.algebra.paths * tile_n and spec.target.columns > tile_n
    s.cluster, s.cluster_n = cluster, (shares > 1 or factors_are_more) and cluster or 1
    s.cluster_m = cluster // s.cluster_n
    s.across = expr.round_up(expr.ceil_div(spec.target.columns, tile_n) * shares, s.cluster_n)
    return s
end

---@param scope Plan
---@param r Recipe
---@param spec ProductGemm
---@param holes table from linear_mma.holes
---@param target View as the kernel sees it
---@param opens boolean it is the kernel's first launch
---@return Code
function product_wgmma.body(scope, r, spec, holes, target, opens)
    local s, streams, listed = holes.s, {}, {}
    local blades = #r.algebra.blades // s.shares // s.teams
    s.tiles, holes.teams = 0, {}
    for team = 1, s.shares * s.teams do
        streams[team] = schedule.stream(r.algebra, (team - 1) * blades, blades, s.steps)
        s.tiles = math.max(s.tiles, expr.ceil_div(#streams[team], schedule.SLICES) --[[@as integer]])
    end
    for team, stream in ipairs(streams) do
        schedule.pad(stream, s.tiles)
        local entries = lists.spelled(stream, function(slice) return 2 * slice.path + slice.step end)
        listed[team] = "{" .. entries .. "},"
        holes.teams[team] = TEAM {
            team = team - 1,
            batches = schedule.code(stream, {
                first_blade = (team - 1) * blades, gated = spec.gates ~= nil,
                roomy = #r.algebra.blades <= 2 * spec.x.size, -- halves take twice the registers, once unpacked
            }),
        }
    end
    if opens then
        local chunks = expr.ceil_div(holes.depth * spec.x.size, 32 * s.steps)
        pack_weights(assert(scope.outer), r.unit, {
            name = holes.packed, of = "weight", depth = holes.depth, columns = holes.columns,
            tiles = s.across * chunks * s.tiles * s.teams --[[@as integer]],
            tile_n = s.tile_n, row_bytes = s.row_bytes, warp_n = s.tile_n, vector = holes.vector,
            locate = LOCATE_SLICE { s = s, streams = listed },
        })
    end
    for name, view in pairs { x = spec.x, y = spec.y, gates = spec.gates } do
        matrix.tensor_map(scope, name .. "_map", view,
            { planes = view.planes, rows = s.tile_m, row_bytes = 32 * s.steps })
    end
    holes.epilogue = epilogue_of(scope, { output = target }).code
    scope:include(require "lib.gemm.pipeline")
    scope:include(wgmma.helpers)
    holes.scheduler = scheduler.declare(scope, s, "rows", s.across * s.tile_n)
    holes.synchronize = s.cluster > 1 and "publish_barriers();" or "sync_block();"
    holes.load_factor, holes.load_gates = LOAD_FACTOR[s.cluster_n], spec.gates and "load(2, gates_map);" or {}
    holes.load_weights = tma.load_bytes(scope, s.cluster_m, "full, b_tile + stage, from, stage_bytes")
    holes.forming = (r.unit == "tf32" and FORMING_TF32 or FORMING_HALVES) {
        gate = spec.gates and "at(gate, e) * " or "", unit = r.unit,
    }
    holes.wgmma = ("wgmma_%s_n%d_rs"):format(r.unit, s.tile_n)
    holes.roles = roles.split(s --[[@as Roles]], PRODUCER(holes), CONSUMER(holes))
    return KERNEL(holes)
end

return product_wgmma
