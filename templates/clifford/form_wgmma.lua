-- The fully connected product on wgmma. A block holds the sums of every blade for one tile of rows and features,
-- so that it reads x and y once. Its two warpgroups divide either the rows, or as two *teams* the blades.
--
-- A warpgroup forms a batch of planes in registers, as A operands of wgmma, while the tensor cores work on the batch
-- before. Its weights come as one stream of slices, each a step of K of one path, and an image has those of a batch.
local arithmetic = require "clifford.arithmetic"
local block = require "lib.gemm.block"
local cuda = require "lib.template"
local engines = require "clifford.engines"
local expr = require "lib.expr"
local recipe = require "clifford.recipe"
local stage_weights = require "clifford.weights"

local KERNEL = cuda [[
    constexpr u32 tile_m = ${s.tile_m}, tile_n = ${s.tile_n}, teams = ${s.teams}, blades = D / teams, consumers = 256;
    constexpr u32 depth = ${depth}, columns = ${columns};
    constexpr u32 cluster_m = ${s.cluster_m}, cluster_n = ${s.cluster_n}, cluster = cluster_m * cluster_n;

    // A chunk is two steps of K. One feed brings chunks of x, y and the gates, and the other an image for each team.
    constexpr u32 chunk_k = 64 / sizeof(dtype), chunks = ceil_div(depth, chunk_k), batches = ${s.batches};
    constexpr u32 plane_bytes = tile_m * 64, chunk_bytes = ${s.factor_planes} * plane_bytes;
    constexpr u32 image_bytes = tile_n * ${s.row_bytes}, stage_bytes = teams * image_bytes, stages = ${s.stages};
    char* const x_tile = shared_memory();
    char* const b_tile = x_tile + 2 * chunk_bytes;
    char* const barriers = b_tile + stages * stage_bytes;
    let_next_start();
    Feed<2, chunk_bytes, consumers, cluster_n> factors(barriers);
    Feed<stages, stage_bytes, consumers, cluster_m> weights(barriers + factors.barrier_bytes);
    cluster_n > 1 ? factors.open() : weights.open();
    await_previous();

    // Clusters that read the same rows are adjacent, so that they meet in L2.
    constexpr u32 clusters_n = ceil_div(columns, cluster_n * tile_n);
    const u32 block_row = (blockIdx.x / cluster / clusters_n * cluster_m + blockIdx.x % cluster_m) * tile_m;
    const u32 column_tile = blockIdx.x / cluster % clusters_n * cluster_n + blockIdx.x % cluster_n;
    const u32 warp = warp_shuffle(threadIdx.x / 32, 0);  // which tells the compiler that it is uniform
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
            const char* images = (const char*)${images} + u64(column_tile) * chunks * batches * stage_bytes;
            #pragma unroll 1
            for (u32 n = 0; n < chunks * batches; n++, images += stage_bytes)
                weights.produce([&](u32 stage, Barrier& full) {
                    same_columns.bytes(full, b_tile + stage, images, stage_bytes);
                });
            weights.finish();
        }
        return;
    }

    ${s.take}
    const u32 team = warp / 4 % teams, warp_row = warp * 16 % tile_m, lane = threadIdx.x % 32;
    const u32 own_bytes = swizzle<64>(warp_row + lane % 16, lane / 16 * 16);
    Fragments<16, tile_n, ${run}> of_blade[blades];
    using Words = u32[4];
    auto read = [&](Words& words, u32 stage, u32 plane, u32 step) {
        load_matrices(words, x_tile + stage + plane * plane_bytes + (own_bytes ^ 32 * step));
    };
    ${forming}

    // Starts a batch, and then waits for the one before it, if any, and frees that one's weights.
    auto multiply = [&](auto& operands, bool first, auto issue) {
        const u64 image = describe_tile<${s.row_bytes}>(b_tile + weights.acquire() + team * image_bytes);
        pin(operands);
        wgmma_continue();
        issue([&](u32 blade, u32 operand, u32 slice) {
            ${wgmma}(of_blade[blade].sums[0], operands[operand], image + 2 * slice);
        });
        wgmma_overlap();
        if (!first) weights.release();
    };
    auto pin_sums = [&] {
        #pragma unroll
        for (u32 blade = 0; blade < blades; blade++) pin(of_blade[blade].sums[0]);
    };
    auto finish = [&] {
        wgmma_end(of_blade[0].sums[0]);
        pin_sums();
        weights.release();
    };
    pin_sums();
    ${teams}

    #pragma unroll
    for (u32 blade = 0; blade < blades; blade++) {
        const struct { u32 job; } place = {team * blades + blade};
        const u32 sums_row = block_row + warp_row, sums_column = column_tile * tile_n;
        const auto& sums = of_blade[blade];
        ${corner}
        ${write}
    }
]]

local FORMING_TF32 = cuda [[
    // The tensor cores truncate, which loses this much on average. Adding it to x beforehand is as good as to round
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
    auto at = [](const Words& words, u32 e) { return f32(bit_cast<dtype>(u16(words[e / 2] >> e % 2 * 16))); };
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
        }
        finish();
    }
]]

local BATCH = cuda [[
    {
        Words operands[${count}] = {};
        ${forming}
        multiply(operands, ${first}, [](auto add) { ${products} });
    }
]]

local LOCATE_SLICE = cuda [[
    // A team's slices for one chunk, as 2 * path + step. Any that are left over are -1.
    static constexpr i8 streams[${teams}][${batches} * slices] = {
        ${streams}
    };
    constexpr i64 teams = ${teams}, batches = ${batches}, chunks = ceil_div(depth, 2 * step);
    const int entry = streams[image % teams][image / teams % batches * slices + slice];
    const i64 chunk = image / teams / batches, column_tile = chunk / chunks, matrix = entry / 2;
    const i64 first_k = entry < 0 ? depth : (chunk % chunks * 2 + entry % 2) * step;
]]

local MOST_BLADES, MOST_SUMS = 8, 128
local SLICES, ROW_BYTES = 2, 64 -- of an image. With more, two batches of operands would not fit in registers

local form_wgmma = {}

---A team's slices for one chunk. They go by the grade of y, so that few of its blades are in registers at once.
local function stream_of(algebra, first_blade, blades)
    local stream = {}
    for step = 0, 1 do
        for right = 0, #algebra.grades - 1 do
            for n, path in ipairs(algebra.paths) do
                local slice = { path = n - 1, step = step }
                for _, plane in ipairs(path.right == right and algebra.planes or {}) do
                    local own = plane.blade >= first_blade and plane.blade < first_blade + blades
                    slice[#slice + 1] = own and plane.path == n - 1 and plane or nil
                end
                stream[#stream + 1] = slice[1] and slice
            end
        end
    end
    return stream
end

local function batches_of(stream, first_blade, s, gated)
    local batches, in_registers = {}, {}
    for batch = 1, s.batches do
        local forming, products = {}, {}
        local function read(name, plane, step)
            if in_registers[name] == step then return end
            local weigh = name:find "^x" and (" weigh(%s, gate);"):format(name) or ""
            in_registers[name] = step
            forming[#forming + 1] = ("read(%s, stage, %s, %d);%s"):format(name, plane, step, weigh)
        end
        for place = 1, SLICES do
            local slice = stream[(batch - 1) * SLICES + place] or {}
            for _, plane in ipairs(slice) do
                if gated then read("gate", "2 * D", slice.step) end
                for _, term in ipairs(plane.terms) do
                    read(("xs[%d]"):format(term.left), term.left, slice.step)
                    read(("ys[%d]"):format(term.right), "D + " .. term.right, slice.step)
                end
                forming[#forming + 1] = ("form(operands[%d], gate, [&](u32 e) { return %s; });"):format(
                    #products, arithmetic.sum(plane, "at(xs[%d], e) * at(ys[%d], e)"))
                products[#products + 1] = ("add(%d, %d, %d);"):format(plane.blade - first_blade, #products, place - 1)
            end
        end
        batches[batch] = BATCH {
            count = math.max(#products, 1), first = batch == 1 and "chunk == 0", forming = forming,
            products = table.concat(products, " "),
        }
    end
    return { batches, "factors.release();" }
end

---@param r Recipe
---@param terms integer of the longest sum
---@return boolean
function form_wgmma.serves(r, terms) return #r.algebra.blades <= MOST_BLADES and terms <= block.LONGEST_SUM end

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
    local blades, teams = #r.algebra.blades, 128 // tile_m
    if teams > math.min(blades, 2) then return nil, "form_tile has too few rows for two warpgroups" end
    local sums = blades // teams * tile_n // 2
    if sums > MOST_SUMS then return nil, "form_tile has too many sums" end
    local factor_planes = 2 * blades + (spec.gates and 1 or 0)
    local s, why = engines.wgmma(r, {
        groups = 2, registers = sums + 8 * blades + 48, loader_registers = 24,
        stage_bytes = teams * tile_n * ROW_BYTES, other_bytes = 2 * factor_planes * tile_m * 64,
    })
    if not s then return nil, why end
    s.tile_m, s.tile_n, s.row_bytes, s.teams, s.factor_planes = tile_m, tile_n, ROW_BYTES, teams, factor_planes

    -- A pair shares whichever is more, the weights or the factors.
    local factors_are_more = factor_planes * tile_m > #r.algebra.paths * tile_n and spec.target.columns > tile_n
    s.cluster, s.cluster_n = cluster, factors_are_more and cluster or 1
    s.cluster_m = cluster // s.cluster_n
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
    local blades = #r.algebra.blades // s.teams
    s.batches, holes.teams = 0, {}
    for team = 1, s.teams do
        streams[team] = stream_of(r.algebra, (team - 1) * blades, blades)
        s.batches = math.max(s.batches, expr.ceil_div(#streams[team], SLICES) --[[@as integer]])
    end
    for team, stream in ipairs(streams) do
        local entries = arithmetic.listed(stream, function(slice) return 2 * slice.path + slice.step end)
        listed[team] = ("{%s%s},"):format(entries, (", -1"):rep(s.batches * SLICES - #stream))
        holes.teams[team] = TEAM { team = team - 1, batches = batches_of(stream, (team - 1) * blades, s, spec.gates) }
    end
    if opens then
        local chunks = expr.ceil_div(holes.depth * spec.x.size, 64)
        local column_tiles = expr.round_up(expr.ceil_div(holes.columns, s.tile_n), s.cluster_n)
        stage_weights(assert(scope.outer), r.unit, {
            name = holes.images, of = "weight", depth = holes.depth, columns = holes.columns,
            images = column_tiles * chunks * s.batches * s.teams --[[@as integer]],
            tile_n = s.tile_n, row_bytes = s.row_bytes, warp_n = s.tile_n, run = holes.run,
            locate = LOCATE_SLICE { teams = s.teams, batches = s.batches, streams = listed },
        })
    end
    for name, view in pairs { x = spec.x, y = spec.y, gates = spec.gates } do
        recipe.pass_map(scope, name, view, { planes = view.planes, rows = s.tile_m, row_bytes = 64 })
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
