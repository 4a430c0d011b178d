-- What the two engines of gemm share: the knobs, the order of the tiles, the prologue and the end.
local block = require "lib.block"
local cuda = require "lib.template"
local engine = require "lib.gemm.engine"
local expr = require "lib.expr"
local gemm_output = require "lib.gemm.output"
local hosting = require "lib.fuse.hosting"
local kernel = require "lib.fuse.kernel"
local precision = require "lib.gemm.precision"
local traffic = require "lib.traffic"

---@class GemmShape : Footprint All that follows from a config.
---@field tile_k integer
---@field cluster integer blocks, one above the other
---@field resident integer
---@field persistent boolean? a block goes on to further jobs
---@field run integer of the sums that the epilogue gets
---@field ahead integer such runs whose loads are under way
---@field shelf Shelf?
---@field rewritten integer rows of a that one set of threads applies the prologue to
---@field rewriters integer those threads
---@field jobs Int
---@field [string] any whatever else its engine needs

---@class GemmEngine
---@field derive fun(p: Problem, c: Config, a_align: integer): GemmShape?, string?
---@field wave fun(p: Problem, c: Config, s: GemmShape, tiles: number, blocks: integer): number cycles
---@field body fun(plan: Plan, c: Config, holes: table): Code

---@type table<string, GemmEngine>
local ENGINES = { mma = require "gemm.mma", wgmma = require "gemm.wgmma" }

local JOB = cuda [[
    // One tile of the output, over one share of K. Jobs go down a band of tiles and then across, so that those that run
    // together meet in L2.
    template <u32 tile_m, u32 tile_n, u32 tile_k> struct Job {
        static constexpr u32 across = ceil_div(N, tile_n), deep = ceil_div(K, tile_k), band = ceil_div(2048, tile_m);
        u32 batch, split, row, column, first, tiles;

        __device__ __forceinline__ Job(u32 number, u32 rows, u32 splits) {
            const u32 down = ceil_div(rows, tile_m), tile = number % (down * across), rest = number / (down * across);
            const u32 top = tile / (band * across) * band, within = tile - top * across;
            const u32 height = down - top < band ? down - top : band;
            batch = rest / splits, split = rest % splits;
            row = (top + within % height) * tile_m, column = within / height * tile_n;
            first = deep * split / splits, tiles = deep * (split + 1) / splits - first;
        }
    };
]]

local REWRITE = cuda [[
    ${code}
    constexpr u32 per_row = row_bytes / 16, width = 16 / sizeof(dtype), chunks = ${s.rewritten} * per_row;
    #pragma unroll
    for (u32 pass = 0; pass < ceil_div(chunks, ${s.rewriters}); pass++) {
        const u32 chunk = pass * ${s.rewriters} + threadIdx.x % ${s.rewriters};
        if (chunk >= chunks) break;
        const i64 row = first_row + chunk / per_row;
        const u32 k = first_k + chunk % per_row * width;
        char* const place = rows + swizzle<row_bytes>(chunk / per_row, chunk % per_row * 16);
        const auto held = load<Vector<dtype, width>>(place);
        f32 values[width];
        #pragma unroll
        for (u32 i = 0; i < width; i++) values[i] = held[i];
        finish(row, k, fetch(row, k), values);
        store(place, round_run<dtype, width>(values));
    }
]]

---@type Knob[]
local KNOBS = {
    { "engine", { "wgmma", "mma" }, doc = "on sm_90 the copy engine and wgmma, or mma.sync (FMAs for exact f32)" },
    { "tile_m", { 128, 256, 64, 32, 16 }, doc = "output rows of a job" },
    { "tile_n", { 256, 128, 64, 32, 16 }, doc = "output columns of a job" },
    { "tile_k", { 64, 32, 16 }, when = engine.is_mma, doc = "elements of K in a stage" },
    { "warps", { 8, 4, 2 }, when = engine.is_mma },
    {
        "groups", { "together", "in_turn", "one" }, when = engine.is_wgmma,
        doc = "two warpgroups divide a job's rows, or take jobs in turn so that one finishes as the other multiplies",
    },
    { "cluster", { 2, 1 }, when = engine.is_wgmma, doc = "blocks that share each tile of b" },
    { "stages", { 4, 3, 6, 8, 12, 2 }, doc = "tiles in flight" },
    { "split_k", { 1, 2, 3, 4, 8, 16, 32, 64, 256 }, doc = "jobs that share one sum" },
    {
        "rewrite", { "tile", "pass" }, when = function(_, p) return p.prologue ~= "" end,
        doc = "the prologue changes each tile of a as it lands, or all of a beforehand",
    },
}

local function derive(p, c)
    local fusion, rewrite, a = p.fusion, rawget(c, "rewrite"), p.tensors.a
    if c.tile_n > 16 and c.tile_n >= 2 * math.max(p.N, 32) then return nil, "tile_n is far wider than the output" end
    if p.K > c.split_k * precision.LONGEST_SUM then return nil, "so long a sum needs a greater split_k" end
    if rewrite == "tile" and not fusion.prologue then return nil, "the prologue needs more of a than one tile" end
    local s, why = ENGINES[c.engine].derive(p, c, rewrite == "pass" and a.best_align or a.align)
    if not s then return nil, why end
    local deep = expr.ceil_div(p.K, s.tile_k)
    if c.split_k > 1 and 2 * c.split_k > deep then return nil, "split_k exceeds half the tiles of K" end
    why = fusion.epilogue:objection(c.tile_m, c.tile_n)
    if rewrite == "tile" then why = why or fusion.prologue:objection(c.tile_m, s.tile_k) end
    if why then return nil, why end
    s.jobs = p.B * expr.ceil_div(p.M, c.tile_m * s.cluster) * expr.ceil_div(p.N, c.tile_n) * c.split_k
    return s
end

local strategy = {}

---@type Space
strategy.space = {
    version = 1,
    knobs = KNOBS,
    legal = function(p, c)
        local s, why = derive(p, c)
        return s ~= nil, why
    end,

    -- Cycles, by the card's nominal rates.
    estimate = function(p, c)
        local s, target = assert(derive(p, c)), p.target
        local per_cycle = target.bytes_per_second / target.hertz
        local tiles = math.ceil(p.K / s.tile_k / c.split_k)
        local function wave(blocks) return ENGINES[c.engine].wave(p, c, s, tiles, blocks) end
        local work = block.makespan(target, s.jobs * s.cluster --[[@as integer]], s.resident, wave)
        local parts = c.split_k > 1 and 3000 + 8.0 * c.split_k * p.B * p.M * p.N / per_cycle or 0
        local pass = rawget(c, "rewrite") == "pass" and 5000 + 2 * traffic.of_tensor(p.tensors.a) / per_cycle or 0
        return block.overlapped(work, traffic.of_tensors(p) / per_cycle) + parts + pass
    end,
}

---Where an operand lies: its name, and the strides of its batch and of its rows.
local function operand(p, name, tensor, packed)
    local shape = p.tensors[tensor].shape
    local rows, columns = shape[#shape - 1], shape[#shape]
    local pitch = packed and columns or p[("%s_stride%d"):format(tensor, #shape - 2)]
    local plane = shape[3] and not packed and p[tensor .. "_stride0"] or rows * pitch
    return {
        name = name, shape = { p.B, rows, columns }, strides = { plane, pitch, 1 },
        plane = expr.cuda(plane), pitch = expr.cuda(pitch),
    }
end

---@param plan Plan
---@param p Problem
---@param c Config
function strategy.plan(plan, p, c)
    local fusion, s, rewrite = p.fusion, assert(derive(p, c)), rawget(c, "rewrite")
    if p.N == 0 then return fusion.epilogue:finish(plan, "gemm_epilogue") end -- which can read no sum
    local holes = { c = c, s = s, b = operand(p, "b", "b"), notes = {}, rewrite = {}, rewrites = rewrite == "tile" }
    holes.a = rewrite == "pass" and operand(p, hosting.OPERAND, "a", true) or operand(p, "a", "a")
    if rewrite == "pass" then
        kernel.hold(plan, fusion.traced.prologue.outputs[1].memory)
        kernel.add_all(plan, "gemm_prologue", fusion.prologue_pass)
    elseif rewrite then
        fusion.prologue:begin(plan, "gemm_prologue")
        holes.notes = fusion.prologue:describe("prologue", c.tile_m, s.tile_k)
        holes.rewrite = REWRITE { s = s, code = fusion.prologue:code(plan, 16 // p.tensors.a.size) }
    end
    holes.notes = { holes.notes, fusion.epilogue:describe("epilogue", c.tile_m, c.tile_n) }

    local write, finish, stock = gemm_output(plan, {
        name = "gemm_finish", rows = "(B * M)", columns = "N", split_k = c.split_k,
        hook = fusion.epilogue, run = s.run, ahead = s.ahead, shelf = s.shelf,
    })
    holes.write, holes.stock = write, stock or {}
    plan:include(JOB)
    local clusters = s.persistent and expr.min(s.jobs, p.target.multiprocessors * s.resident // s.cluster) or s.jobs
    plan:argument("jobs", s.jobs)
    plan:kernel {
        name = "gemm", grid = clusters * s.cluster, block = s.threads, cluster = s.cluster, shared = s.shared,
        resident = s.resident, body = ENGINES[c.engine].body(plan, c, holes),
    }
    finish()
end

return strategy
