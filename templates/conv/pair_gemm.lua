-- conv.backward_weight as an implicit GEMM for each tap, grad_output' * input, whose K runs over the tap's pairs of
-- rows. Both operands are gathered by cp.async, and are MN-major. K is split as pair_lists.lua describes.
local check_map = require "conv.map_check"
local cuda = require "lib.template"
local epilogue_of = require "lib.gemm.epilogue"
local expr = require "lib.expr"
local include_pair_lists = require "conv.pair_lists"
local layer = require "conv.layer"
local mainloop = require "lib.gemm.mainloop"
local matrix = require "lib.gemm.matrix"
local merge = require "conv.merge"
local mma_sync = require "lib.gemm.mma_sync"
local pair_space = require "conv.pair_space"
local scheduler = require "lib.gemm.scheduler"
local split_k = require "lib.gemm.split_k"

local SETUP = cuda [[
    // Find this block's tile, and its worker's share of K. A plane of the workspace belongs to one worker in one phase.
    ${scheduler}
    const WorkTile work = scheduler[blockIdx.x];
    const u32 phase = work.plane / u32(workers), worker = work.plane % u32(workers);
    const bool keeps_record = worker == 0 && work.row == 0 && work.column == 0 && threadIdx.x < 32;
    Team* const record = keeps_record ? (Team*)teams + u64(phase) * V : nullptr;
    ${features}
    const PairLists lists{${lists}, u32(M)};
    const Share share = share_out<tile_k>(lists, phase, phases, worker, workers, record);
    const u32 k_tiles = share.tiles;
    if (k_tiles == 0) return;

    // The pairs come through a ring of their own, which runs a whole round ahead of the stages.
    Pair (*const pairs)[tile_k] = (Pair (*)[tile_k])extra;
    auto copy_pairs = [&](u32 tile, u32 first_row, u32 step) {
        for (u32 row = first_row; row < tile_k; row += step) {
            const u32 place = share.first + tile * share.stride + row;
            lists.copy(&pairs[tile % (2 * stages)][row], share.v, place, place < share.end);
        }
    };
    for (u32 tile = 0; tile < stages; tile++) copy_pairs(tile, threadIdx.x, ${s.threads});
    copy_commit();
    copy_wait<0>();

    // Gather a stage. As unsigned numbers, -1 and every other bad index are past the last row.
    constexpr u32 loaders = ${s.loaders};
    using GradLoader = TileLoader<tile_k, TileA::row_bytes, loaders, ${s.grad_piece}>;
    using InputLoader = TileLoader<tile_k, TileB::row_bytes, loaders, ${s.input_piece}>;
    const char* const grads = (const char*)(grad_output + work.row) + GradLoader::column_byte();
    const char* const inputs = (const char*)(features + work.column) + InputLoader::column_byte();
    const u32 grad_pitch = grad_output_stride0 * sizeof(dtype);
    const u32 grad_bytes = (Co % tile_m ? Co - work.row : tile_m) * sizeof(dtype);
    const u32 input_bytes = (${depth} % tile_n ? ${depth} - work.column : tile_n) * sizeof(dtype);
    auto fill = [&](u32 offset, u32 tile) {
        const u32 first = share.first + tile * share.stride;
        const Pair* const listed = pairs[tile % (2 * stages)];
        const int left = share.end - first;
        auto locate = [&](int row, bool of_input) {
            const Pair pair = PairLists::read(&listed[row], first + row);
            const bool real = (row < left) & (pair.input < u32(${sources})) & (pair.output < u32(M));
            return of_input ? Piece{row_address(inputs, pair.input, feature_pitch), real}
                            : Piece{row_address(grads, pair.output, grad_pitch), real};
        };
        char *const a_stage = first_stage + offset, *const b_stage = a_stage + TileA::bytes;
        GradLoader::fill<TileA::count>(a_stage, [&](int row) { return locate(row, false); }, grad_bytes);
        InputLoader::fill<TileB::count>(b_stage, [&](int row) { return locate(row, true); }, input_bytes);
        ${check_pairs}
        copy_pairs(tile + stages, threadIdx.x % loaders, loaders);
    };
]]

local CHECK_PAIRS = cuda [[
    for (int row = threadIdx.x % loaders; row < min(left, int(tile_k)); row += loaders)
        if (listed[row].input + 1 > u32(${sources})) report(bad_index);
]]

local EPILOGUE = cuda [[
    let_next_start();
    ${store_whole}
    ${store_part}
    // A tap's only worker has its whole sum.
    if (phases == 1 && share.team_size == 1) store_whole(${acc}, {share.v}, row_of, ${column});
    else store_part(${acc}, work, row_of, ${column});
]]

local MULTISTAGE = cuda [[
    constexpr u32 tile_m = ${c.tile_m}, tile_n = ${c.tile_n}, tile_k = ${c.tile_k}, stages = ${c.stages};
    using TileA = Panels<tile_k, tile_m * sizeof(dtype)>;
    using TileB = Panels<tile_k, tile_n * sizeof(dtype)>;
    constexpr u32 stage_bytes = TileA::bytes + TileB::bytes, warp_m = ${s.warp_m}, warp_n = ${s.warp_n};
    char *const first_stage = shared_memory(), *const extra = first_stage + stages * stage_bytes;
    ${setup}
    sync_block();

    // Main loop.
    const Corner warp = warp_corner<warp_m, warp_n, tile_n>();
    WarpMma<warp_m, warp_n, TileA, TileB> acc(warp.row, warp.column);
    multistage<stages, stage_bytes>(acc, first_stage, first_stage + TileA::bytes, k_tiles, fill);

    // Epilogue.
    auto row_of = [&](u32 row) { return work.row + warp.row + row; };
    ${epilogue}
]]

local ADD_TEAMS = cuda [[
    for (i64 phase = 0; phase < phases; phase++) {
        const Team team = ((const Team*)teams)[phase * V + matrix];
        if (phases == 1 && team.size == 1) return;
        add_parts(phase * workers + team.first, team.size);
    }
]]

local WRITE_TAP = cuda [[
    constexpr int depth = ${depth};
    auto* const row = grad_weight + (element / depth * V + matrix) * depth;
    store_vector<${width}, true>(row, element % depth, depth, sums.items);
]]

local MOST_THREADS = 16 -- that share a sum in the reduction

local strategy = { space = pair_space.space }

---The epilogue of an accumulator of so many `columns`.
local function epilogue(plan, parts, acc, column, columns)
    local p = plan.p
    local depth = p.Ci // p.groups
    local weights = matrix.with(matrix.of(p, "grad_weight"), {
        planes = p.V, rows = p.Co, plane_stride = depth, row_stride = p.V * depth,
    })
    local widens = weights.size == 2 and columns % 32 == 0
    return EPILOGUE {
        store_whole = epilogue_of(plan, { name = "store_whole", output = weights, widens = widens }).code,
        store_part = epilogue_of(plan, { name = "store_part", output = parts }).code, acc = acc, column = column,
    }
end

---@param plan Plan
---@param p Problem
---@param c Config
function strategy.plan(plan, p, c)
    local s = assert(pair_space.derive(p, c))
    local workers, phases = pair_space.divide(p, c, s)
    local depth, sources = p.Ci // p.groups, layer.inputs(p)
    local parts = matrix.in_buffer("partial", "f32", { phases * workers, p.Co, depth })
    local lists = include_pair_lists(plan)
    plan:argument("workers", workers)
    plan:argument("phases", phases)
    plan:buffer("teams", "u32", 2 * p.V * phases)
    plan:buffer("partial", "f32", phases * workers * p.Co * depth)

    local group = p.groups > 1 and ("work.row / %d * %d"):format(p.Co // p.groups, depth) or nil
    local setup = SETUP {
        s = s, scheduler = scheduler.declare(plan, s, "Co", depth), features = merge.plan(plan, "input", group),
        lists = lists, depth = depth, sources = sources,
        check_pairs = (lists == "neighbor" or lists == "repeats") and CHECK_PAIRS { sources = sources } or {},
    }
    local body
    if c.engine == "mma" then
        mma_sync.include(plan, layer.unit(p), "mn")
        plan:include(require "lib.gemm.multistage")
        local finish = epilogue(plan, parts, "acc", "work.column + warp.column", s.warp_n)
        body = MULTISTAGE { c = c, s = s, setup = setup, epilogue = finish }
    else
        local finish = epilogue(plan, parts, "acc[slab]", "work.column", c.tile_n)
        body = mainloop.body(plan, s, { setup = setup, load = "fill(offset, k_tile);", epilogue = finish })
    end
    plan:kernel {
        name = "conv_backward_weight", grid = phases * workers * s.tiles_mn, block = s.threads, shared = s.shared,
        resident = s.resident, body = body,
    }
    split_k.reduce(plan, {
        name = "conv_backward_weight_finish", parts = "partial", matrices = p.V, elements = p.Co * depth,
        width = expr.pow2_factor(depth, 4), most_threads = MOST_THREADS, setup = check_map(plan, "neighbor", "input"),
        add = ADD_TEAMS, write = WRITE_TAP { depth = depth, width = p.tensors.grad_weight.width },
    })
end

return strategy
