-- The fully connected product on wgmma. A block holds the sums of every blade for one tile of rows and features,
-- so that it reads x and y once. Its two warpgroups divide either the rows, or as two *teams* the blades.
--
-- Each forms its planes in registers, as the A operands of wgmma, while the other has the tensor cores. Its weights
-- come as one stream of slices, a step of K of one path each, four to an image.
local arithmetic = require "clifford.arithmetic"
local block = require "lib.gemm.block"
local cuda = require "lib.template"
local engines = require "clifford.engines"
local expr = require "lib.expr"
local recipe = require "clifford.recipe"
local stage_weights = require "clifford.weights"

local KERNEL = cuda [[
    constexpr u32 tile_m = ${s.tile_m}, tile_n = ${s.tile_n}, teams = ${s.teams}, blades = D / teams, consumers = 256;
    constexpr u32 depth = ${depth}, columns = ${columns}, cluster_m = ${s.cluster_m}, cluster_n = ${s.cluster_n};

    // A chunk is two steps of K. One feed brings chunks of x, y and the gates, and the other an image for each team.
    constexpr u32 chunk_k = 64 / sizeof(dtype), chunks = ceil_div(depth, chunk_k), batches = ${s.batches};
    constexpr u32 plane_bytes = tile_m * 64, chunk_bytes = ${s.factor_planes} * plane_bytes, image_bytes = tile_n * 128;
    constexpr u32 stages = ${s.stages}, stage_bytes = teams * image_bytes, cluster = cluster_m * cluster_n;
    char* const x_tile = shared_memory();
    char* const b_tile = x_tile + 2 * chunk_bytes;
    char* const barriers = b_tile + stages * stage_bytes;
    let_next_start();
    Feed<2, chunk_bytes, consumers, (cluster_n > 1 ? cluster : 1)> factors(barriers);
    Feed<stages, stage_bytes, consumers, (cluster_m > 1 ? cluster : 1)> weights(barriers + factors.barrier_bytes);
    cluster_n > 1 ? factors.open() : weights.open();
    await_previous();

    // Clusters that read the same rows are adjacent, so that they meet in L2.
    constexpr u32 clusters_n = ceil_div(columns, cluster_n * tile_n);
    const u32 block_row = (blockIdx.x / cluster / clusters_n * cluster_m + blockIdx.x % cluster_m) * tile_m;
    const u32 column_tile = blockIdx.x / cluster % clusters_n * cluster_n + blockIdx.x / cluster_m % cluster_n;
    const u32 warp = warp_shuffle(threadIdx.x / 32, 0);  // which tells the compiler that it is uniform
    if (warp >= consumers / 32) {
        ${s.give}
        if (threadIdx.x == consumers) {
            const Sharers<cluster_n, cluster_m> same_rows;
            #pragma unroll 1
            for (u32 chunk = 0; chunk < chunks; chunk++) factors.produce([&](u32 stage, Barrier& full) {
                auto copy = [&](u32 turn, const TensorMap& map) {
                    same_rows.box(turn, full, x_tile + stage + turn * D * plane_bytes, map, 0, block_row, chunk * chunk_k);
                };
                copy(0, x_map);
                copy(1, y_map);
                ${copy_gates}
            });
            factors.finish();
        } else if (threadIdx.x == consumers + 32) {
            const Sharers<cluster_m, 1> same_columns;
            const char* images = (const char*)${images} + u64(column_tile) * chunks * batches * stage_bytes;
            #pragma unroll 1
            for (u32 n = 0; n < chunks * batches; n++, images += stage_bytes)
                weights.produce([&](u32 stage, Barrier& full) { same_columns.bytes(full, b_tile + stage, images, stage_bytes); });
            weights.finish();
        }
        return;
    }

    ${s.take}
    const u32 team = warp / 4 % teams, warp_row = warp * 16 % tile_m, lane = threadIdx.x % 32;
    const u32 own_bytes = swizzle<64>(warp_row + lane % 16, lane / 16 * 16);
    Fragments<16, tile_n, ${run}> of_blade[blades];
    #pragma unroll 1
    for (u32 chunk = 0; chunk < chunks; chunk++) factors.consume([&](u32 stage) __attribute__((always_inline)) {
        using Words = u32[4];
        Words xs[D], ys[D], gate;
        auto read = [&](Words& words, u32 plane, u32 step) {
            load_matrices(words, x_tile + stage + plane * plane_bytes + (own_bytes ^ 32 * step));
        };
        auto at = [](const Words& words, u32 e) {
            return f32(bit_cast<Vector<dtype, 4 / sizeof(dtype)>>(words[e * sizeof(dtype) / 4])[e % (4 / sizeof(dtype))]);
        };
        auto form = [&](Words& operand, auto plane) {
            auto gated = [&](u32 e) { return ${gate}plane(e); };
            #pragma unroll
            for (u32 w = 0; w < 4; w++) operand[w] = ${round};
        };
        auto multiply = [&](auto& operands, u32 image, auto issue) {
            pin(operands);
            wgmma_begin(of_blade[0].sums[0]);
            issue([&](u32 blade, u32 operand, u32 slice) {
                const u64 b = describe_tile<128>(b_tile + image + team * image_bytes) + 2 * slice;
                ${wgmma}(of_blade[blade].sums[0], operands[operand], b);
            });
            wgmma_end(of_blade[0].sums[0]);
            #pragma unroll
            for (u32 blade = 1; blade < blades; blade++) pin(of_blade[blade].sums[0]);
        };
        ${teams}
    });

    #pragma unroll
    for (u32 blade = 0; blade < blades; blade++) {
        const struct { u32 job; } place = {team * blades + blade};
        const u32 sums_row = block_row + warp_row, sums_column = column_tile * tile_n;
        const auto& sums = of_blade[blade];
        ${corner}
        ${write}
    }
]]

local TEAM = cuda [[
    if (team == ${team}) {
        ${batches}
    }
]]

local BATCH = cuda [[
    weights.consume([&](u32 image) __attribute__((always_inline)) {
        Words operands[${count}];
        ${forming}
        multiply(operands, image, [](auto add) { ${products} });
    });
]]

local LOCATE_SLICE = cuda [[
    // A team's slices for one chunk, as 2 * path + step. Any that are left over are -1.
    static constexpr i8 streams[${teams}][${batches} * 4] = {
        ${streams}
    };
    constexpr i64 teams = ${teams}, batches = ${batches}, chunks = ceil_div(depth, 2 * step);
    const int entry = streams[image % teams][image / teams % batches * 4 + slice];
    const i64 chunk = image / teams / batches, column_tile = chunk / chunks, matrix = entry / 2;
    const i64 first_k = entry < 0 ? depth : (chunk % chunks * 2 + entry % 2) * step;
]]

local MOST_BLADES, MOST_SUMS, SLICES = 8, 128, 4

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

local function batches_of(stream, first_blade, count, gated)
    local batches, in_registers = {}, {}
    for batch = 1, count do
        local forming, products = {}, {}
        local function read(name, plane, step)
            if in_registers[name] == step then return end
            in_registers[name], forming[#forming + 1] = step, ("read(%s, %s, %d);"):format(name, plane, step)
        end
        for place = 1, SLICES do
            local slice = stream[(batch - 1) * SLICES + place] or {}
            for _, plane in ipairs(slice) do
                if gated then read("gate", "2 * D", slice.step) end
                for _, term in ipairs(plane.terms) do
                    read(("xs[%d]"):format(term.left), term.left, slice.step)
                    read(("ys[%d]"):format(term.right), "D + " .. term.right, slice.step)
                end
                forming[#forming + 1] = ("form(operands[%d], [&](u32 e) { return %s; });"):format(
                    #products, arithmetic.sum(plane, "at(xs[%d], e) * at(ys[%d], e)"))
                products[#products + 1] = ("add(%d, %d, %d);"):format(plane.blade - first_blade, #products, place - 1)
            end
        end
        batches[batch] = products[1] and BATCH { count = #products, forming = forming, products = table.concat(products, " ") }
            or "weights.consume([](u32) {});"
    end
    return batches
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
        stage_bytes = teams * tile_n * 128, other_bytes = 2 * factor_planes * tile_m * 64,
    })
    if not s then return nil, why end
    s.tile_m, s.tile_n, s.teams, s.factor_planes = tile_m, tile_n, teams, factor_planes

    -- A pair shares whichever is more, the weights or the factors.
    local factors_are_more = factor_planes * tile_m > #r.algebra.paths * tile_n and spec.target.columns > tile_n
    s.cluster, s.cluster_n = cluster, (cluster == 4 or cluster == 2 and factors_are_more) and 2 or 1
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
        holes.teams[team] = TEAM { team = team - 1, batches = batches_of(stream, (team - 1) * blades, s.batches, spec.gates) }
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
    holes.gate = spec.gates and "at(gate, e) * " or ""
    holes.wgmma = ("wgmma_%s_n%d%s"):format(r.unit, s.tile_n, r.unit == "tf32" and "" or "_held")
    holes.round = r.unit == "tf32" and "round_tf32(bit_cast<u32>(gated(w)))"
        or ("pack_%s(gated(2 * w), gated(2 * w + 1))"):format(r.unit)
    return KERNEL(holes)
end

return form_wgmma
