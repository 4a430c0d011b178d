-- The fully connected product on wgmma. A block holds the sums of up to 8 blades for one tile of rows and features,
-- so that it reads x and y once for all of them. Its two warpgroups divide either the rows, or as *teams* the blades.
--
-- A warpgroup forms a batch of planes in registers, as A operands of wgmma, while the tensor cores work on the batch
-- before. form_schedule.lua writes that code.
local cuda = require "lib.template"
local engines = require "clifford.engines"
local expr = require "lib.expr"
local lists = require "lib.lists"
local precision = require "lib.gemm.precision"
local recipe = require "clifford.recipe"
local schedule = require "clifford.form_schedule"
local stage_weights = require "clifford.weights"

local KERNEL = cuda [[
    using Operand = ${operand};
    constexpr u32 tile_m = ${s.tile_m}, tile_n = ${s.tile_n}, consumers = 256;
    constexpr u32 depth = ${depth}, columns = ${columns};

    // A tile is shared among blocks by blades, a block has teams, and a team has blades.
    constexpr u32 shares = ${s.shares}, teams = ${s.teams}, blades = D / shares / teams;
    constexpr u32 cluster_m = ${s.cluster_m}, cluster_n = ${s.cluster_n}, cluster = cluster_m * cluster_n;

    // One feed brings a chunk of K of x, y and the gates, and the other an image of weights for each team.
    constexpr u32 chunk_row = 32 * ${s.steps}, chunk_k = chunk_row / sizeof(Operand), chunks = ceil_div(depth, chunk_k);
    constexpr u32 plane_bytes = tile_m * chunk_row, chunk_bytes = ${s.factor_planes} * plane_bytes;
    constexpr u32 image_bytes = tile_n * ${s.row_bytes}, stage_bytes = teams * image_bytes, stages = ${s.stages};
    constexpr u32 stream_stages = chunks * ${s.images};
    char* const x_tile = shared_memory();
    char* const b_tile = x_tile + 2 * chunk_bytes;
    char* const barriers = b_tile + stages * stage_bytes;
    let_next_start();
    Feed<2, chunk_bytes, consumers, cluster_n> factors(barriers);
    Feed<stages, stage_bytes, consumers, cluster_m> weights(barriers + factors.barrier_bytes);
    cluster_n > 1 ? factors.open() : weights.open();
    await_previous();

    // Clusters that read the same rows are adjacent, so that they meet in L2.
    constexpr u32 clusters_n = ceil_div(ceil_div(columns, tile_n) * shares, cluster_n);
    const u32 block_row = (blockIdx.x / cluster / clusters_n * cluster_m + blockIdx.x % cluster_m) * tile_m;
    const u32 stream = blockIdx.x / cluster % clusters_n * cluster_n + blockIdx.x % cluster_n;
    const u32 warp = uniform_warp();
    if (warp >= consumers / 32) {
        ${s.give}
        if (threadIdx.x == consumers) {
            const Sharers<cluster_n> same_rows;
            #pragma unroll 1
            for (u32 chunk = 0; chunk < chunks; chunk++) factors.produce([&](u32 stage, Barrier& full) {
                auto copy = [&](u32 turn, const TensorMap& map) {
                    char* const to = x_tile + stage + turn * D * plane_bytes;
                    same_rows.box(turn, full, to, map, 0, block_row, chunk * chunk_k);
                };
                copy(0, x_map);
                copy(1, y_map);
                ${copy_gates}
            });
            factors.finish();
        } else if (threadIdx.x == consumers + 32) {
            const Sharers<cluster_m> same_columns;
            const char* images = (const char*)${images} + u64(stream) * stream_stages * stage_bytes;
            #pragma unroll 1
            for (u32 n = 0; n < stream_stages; n++, images += stage_bytes)
                weights.produce([&](u32 stage, Barrier& full) {
                    same_columns.bytes(full, b_tile + stage, images, stage_bytes);
                });
            weights.finish();
        }
        return;
    }

    ${s.take}
    const u32 team = stream % shares * teams + warp / 4 % teams;
    const u32 warp_row = warp * 16 % tile_m, lane = threadIdx.x % 32;
    const u32 own_bytes = swizzle<chunk_row>(warp_row + lane % 16, lane / 16 * 16);
    Fragments<16, tile_n, ${run}> of_blade[blades];
    using Words = u32[4];
    auto read = [&](Words& words, u32 stage, u32 plane, u32 step) {
        load_matrices(words, x_tile + stage + plane * plane_bytes + (own_bytes ^ 32 * step));
    };
    ${forming}

    u64 image = 0;
    auto next_image = [&] {
        image = describe_tile<${s.row_bytes}>(b_tile + weights.acquire() + team % teams * image_bytes);
    };
    auto multiply = [&](auto& operands, auto issue) {  // and wait for the batch before
        pin(operands);
        wgmma_continue();
        issue([&](u32 blade, u32 operand, u32 slice) {
            ${wgmma}(of_blade[blade].sums[0], operands[operand], image + 2 * slice);
        });
        wgmma_overlap();
    };
    auto pin_sums = [&] {
        #pragma unroll
        for (u32 blade = 0; blade < blades; blade++) pin(of_blade[blade].sums[0]);
    };
    auto finish_chunk = [&] {  // in full, or ptxas would make every product wait for the last
        factors.release();
        wgmma_end(of_blade[0].sums[0]);
        pin_sums();
        weights.release();
    };
    pin_sums();
    ${teams}

    #pragma unroll
    for (u32 blade = 0; blade < blades; blade++) {
        const struct { u32 job; } place = {team * blades + blade};
        const u32 sums_row = block_row + warp_row, sums_column = stream / shares * tile_n;
        const auto& sums = of_blade[blade];
        ${corner}
        ${write}
    }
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
            const u32 stage = factors.acquire();
            Words xs[D], ys[D], gate;
            ${batches}
            finish_chunk();
        }
    }
]]

local LOCATE_SLICE = cuda [[
    // Each team's slices for one chunk, as 2 * path + step. Padding is -1.
    constexpr i64 shares = ${s.shares}, teams = ${s.teams}, images = ${s.images}, steps = ${s.steps};
    static constexpr i8 streams[shares * teams][images * slices] = {
        ${streams}
    };
    constexpr i64 chunks = ceil_div(depth, steps * step);
    const i64 chunk = image / teams / images, stream = chunk / chunks, column_tile = stream / shares;
    const int entry = streams[stream % shares * teams + image % teams][image / teams % images * slices + slice];
    const i64 matrix = entry / 2, first_k = entry < 0 ? depth : (chunk % chunks * steps + entry % 2) * step;
]]

local MOST_BLADES, BLADES_OF_A_BLOCK, MOST_SUMS = 16, 8, 128

local form_wgmma = {}

---@param r Recipe
---@param terms integer of the longest sum
---@return boolean
function form_wgmma.serves(r, terms) return #r.algebra.blades <= MOST_BLADES and terms <= precision.LONGEST_SUM end

---@param r Recipe
---@param spec Form
---@param tile_m integer
---@param tile_n integer
---@param cluster integer
---@return Tiling?
---@return string? why not
function form_wgmma.derive(r, spec, tile_m, tile_n, cluster)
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
    local s, why = engines.wgmma(r, {
        groups = 2, registers = sums + 8 * blades + 48, loader_registers = 24,
        stage_bytes = teams * tile_n * row_bytes, other_bytes = 2 * factor_planes * tile_m * 32 * steps,
    })
    if not s then return nil, why end
    s.tile_m, s.tile_n, s.row_bytes, s.factor_planes = tile_m, tile_n, row_bytes, factor_planes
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
---@param spec Form
---@param holes table from mix_mma.holes
---@param opens boolean it is the kernel's first launch
---@return Code
function form_wgmma.body(scope, r, spec, holes, opens)
    local s, streams, listed = holes.s, {}, {}
    local blades = #r.algebra.blades // s.shares // s.teams
    s.images, holes.teams = 0, {}
    for team = 1, s.shares * s.teams do
        streams[team] = schedule.stream(r.algebra, (team - 1) * blades, blades, s.steps)
        s.images = math.max(s.images, expr.ceil_div(#streams[team], schedule.SLICES) --[[@as integer]])
    end
    for team, stream in ipairs(streams) do
        schedule.pad(stream, s.images)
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
        stage_weights(assert(scope.outer), r.unit, {
            name = holes.images, of = "weight", depth = holes.depth, columns = holes.columns,
            images = s.across * chunks * s.images * s.teams --[[@as integer]],
            tile_n = s.tile_n, row_bytes = s.row_bytes, warp_n = s.tile_n, run = holes.run,
            locate = LOCATE_SLICE { s = s, streams = listed },
        })
    end
    for name, view in pairs { x = spec.x, y = spec.y, gates = spec.gates } do
        recipe.pass_map(scope, name, view, { planes = view.planes, rows = s.tile_m, row_bytes = 32 * s.steps })
    end
    scope:include(require "lib.gemm.feed")
    holes.copy_gates = spec.gates and "copy(2, gates_map);" or {}
    holes.forming = (r.unit == "tf32" and FORMING_TF32 or FORMING_HALVES) {
        gate = spec.gates and "at(gate, e) * " or "", unit = r.unit,
    }
    holes.wgmma = ("wgmma_%s_n%d%s"):format(r.unit, s.tile_n, r.unit == "tf32" and "" or "_held")
    return KERNEL(holes)
end

return form_wgmma
