-- The step for all work that memory bounds. Blocks stay resident and stride over the rows. Each row is read
-- once into shared memory, measured as a whole, changed in place and written once.
--
-- A row that is too wide for one block is cut into slices. On sm_90 up to eight slices are a cluster, which
-- measures the row together. Otherwise measuring takes a kernel of its own, and so a second reading.
local block = require "lib.gemm.block"
local cuda = require "lib.template"
local expr = require "lib.expr"
local recipe = require "clifford.recipe"
local sum_parts = require "lib.sum_parts"

---@class RowTile A tensor's rows in shared memory, which a program's code sees as the Column `name`.
---@field name string
---@field from View? what fills it
---@field to View? where it goes afterwards

---@class RowProgram Its `measure` and `apply` run for each of a thread's columns, `n`. The others run once.
---@field name string
---@field tiles RowTile[] of the same rows and columns
---@field views table<string, View>? others that it names
---@field statistics integer? how many `sums` it measures over a row
---@field registers {each: integer, fixed: integer} for each of a thread's columns, and besides
---@field instructions integer for each column, roughly
---@field start Text? before the first row
---@field prepare Text? before row `own_row` is measured
---@field measure Text? adds to `sums`
---@field conclude Text? once `sums` are the totals of row `own_row`
---@field apply Text
---@field totals {count: integer, into: string}? it adds to `totals[n][count]`, whose sums over all rows are that tensor
---@field tuned boolean? it reads the knobs; otherwise the estimate decides

local KERNEL = cuda [[
    constexpr u32 per_thread = ${s.per_thread}, stages = ${s.stages}, stage_bytes = ${s.stage_bytes};
    constexpr u32 columns = ${s.columns}, slices = ${s.slices};
    using Rows = RowBlock<${s.threads}, ${s.lanes}, per_thread, ${s.piece}>;
    const u32 worker = blockIdx.x / slices, slice = blockIdx.x % slices, first_column = slice * Rows::span;
    const i64 first_row = i64(worker) * Rows::height, step = i64(gridDim.x / slices) * Rows::height;

    auto window = [&](auto* tensor, i64 plane_stride, i64 row_stride, i64 row) {
        return Rows::window(tensor + row * row_stride + first_column, plane_stride, row_stride, rows - row,
                            columns - first_column);
    };
    auto fetch = [&](char* stage, i64 row) {
        if (row < rows) {
            ${fetch}
        }
        copy_commit();
    };
    let_next_start();
    ${open}
    await_previous();
    #pragma unroll 1
    for (u32 i = 0; i < stages; i++) fetch(shared_memory() + i * stage_bytes, first_row + i * step);
    ${start}

    u32 turn = 0;
    for (i64 row = first_row; row < rows; row += step, turn = (turn + 1) % stages) {
        char* const stage = shared_memory() + turn * stage_bytes;
        const i64 own_row = row + Rows::row();
        copy_wait<stages - 1>();
        sync_block();
        ${work}
        sync_block();
        ${drain}
        fetch(stage, row + stages * step);
    }
    ${finish}
]]

local EACH_COLUMN = cuda [[
    #pragma unroll
    for (u32 n = 0; n < per_thread; n++) {
        ${columns}
        ${code}
    }
]]

local MEASURE = cuda [[
    constexpr u32 statistics = ${statistics};
    f32 sums[statistics] = {};
    ${prepare}
    ${measure}
    ${gather}
    Rows::total(sums, (f32*)(shared_memory() + stages * stage_bytes));
    ${exchange}
]]

local PUBLISH = cuda [[
    #pragma unroll
    for (u32 i = 0; i < statistics; i++)
        if (own_row < rows && Rows::column(0) == 0) ${slice_sums}[(own_row * slices + slice) * statistics + i] = sums[i];
]]

local GATHER = cuda [[
    // The kernel before this one has measured every slice.
    #pragma unroll
    for (u32 i = 0; i < statistics; i++) sums[i] = 0;
    for (u32 other = Rows::column(0); other < slices; other += ${lanes}) {
        #pragma unroll
        for (u32 i = 0; i < statistics; i++) sums[i] += ${slice_sums}[(own_row * slices + other) * statistics + i];
    }
]]

local APPLY = cuda [[
    if (own_row < rows) {
        ${conclude}
        ${apply}
    }
]]

local LEAVE_TOTALS = cuda [[
    f32* const part = ${parts} + (first_row + Rows::row()) * ${count} * columns + first_column;
    #pragma unroll
    for (u32 n = 0; n < per_thread; n++) {
        if (first_column + Rows::column(n) >= columns) continue;
        #pragma unroll
        for (u32 i = 0; i < ${count} && resumes; i++) totals[n][i] += part[i * columns + Rows::column(n)];
        #pragma unroll
        for (u32 i = 0; i < ${count}; i++) part[i * columns + Rows::column(n)] = totals[n][i];
    }
]]

local rows = {}

local MAX_CLUSTER = 8
local THREADS, PER_THREAD, STAGES = { 32, 128, 256, 512, 1024 }, { 1, 2, 4, 8 }, { 1, 2, 3, 4 }

---@type Knob[]
rows.knobs = {
    { "threads", THREADS, doc = "of a block that works on rows" },
    { "per_thread", PER_THREAD, doc = "features of a row" },
    { "stages", STAGES, doc = "rows in shared memory" },
}

local function held(tile) return tile.from or tile.to end

local function derive(target, program, c)
    local s = { threads = c.threads, per_thread = c.per_thread, stages = c.stages, piece = 16, stage_bytes = 0 }
    s.columns, s.column_bytes, s.read_bytes = held(program.tiles[1]).columns, 0, 0
    if c.per_thread > expr.ceil_pow2(s.columns) then return nil, "per_thread is more than a row has" end
    s.lanes = expr.min(expr.ceil_pow2(expr.ceil_div(s.columns, c.per_thread)), c.threads)
    s.height, s.slices = c.threads // s.lanes, expr.ceil_div(s.columns, s.lanes * c.per_thread)
    for _, tile in ipairs(program.tiles) do
        s.stage_bytes = s.stage_bytes + held(tile).planes * c.threads * c.per_thread * held(tile).size
        for _, view in ipairs { held(tile), tile.from and tile.to } do
            s.piece, s.column_bytes = math.min(s.piece, view.align // view.size), s.column_bytes + view.planes * view.size
        end
        s.read_bytes = s.read_bytes + (tile.from and tile.from.planes * tile.from.size or 0)
    end
    local statistics = program.statistics or 0
    s.cluster = statistics > 0 and target.arch == 90 and s.slices <= MAX_CLUSTER and s.slices or 1
    s.twice = statistics > 0 and s.slices > s.cluster
    s.exchange_offset = expr.round_up(c.stages * s.stage_bytes + c.threads // 32 * statistics * 4, 8)
    s.shared = s.exchange_offset + (s.cluster > 1 and 2 * (8 + s.cluster * statistics * 4) or 0)

    -- A column that needs more registers than a thread can have must spill.
    local registers = program.registers.fixed + c.per_thread * program.registers.each
    s.registers = c.per_thread == 1 and math.min(registers, 255) or registers
    local fits, why = block.fits(target, s)
    s.resident = block.resident(target, s)
    return fits and s or nil, why
end

local function cycles(target, program, s, row_count)
    local twice = s.twice
    local bytes = s.column_bytes + (twice and s.read_bytes or 0)
    local warps, taken = s.resident * s.threads // 32, s.threads * s.per_thread
    local memory = bytes * target.hertz * target.multiprocessors / (0.9 * target.bytes_per_second)
    local issue = (program.instructions + (60 + 25 * (program.statistics or 0)) / s.per_thread) / 128 * (1 + 4 / warps)
    local alone = (2000 + 500 * (s.cluster - 1) ^ 0.5 + s.resident * taken * issue) / (s.resident * taken) / (s.stages > 1 and s.stages - 0.5 or 1)
    local filled = s.columns / (s.slices * s.lanes * s.per_thread)
    local column = block.overlapped(memory * filled, issue, s.stages * s.resident > 1 and alone or alone + memory / 2)
    local turns = expr.ceil_div(row_count, s.height) * s.slices / target.multiprocessors
    local startup = (program.registers.each + s.stages) * math.min(turns + 0.5, s.resident) * taken / 8
    return (turns + 0.5) * taken * column + startup + (twice and 4000 or 0)
end

---The config that the estimate favours for a large batch. The source must not depend on the actual one.
local function favourite(target, program)
    local best, least = nil, math.huge
    for _, threads in ipairs(THREADS) do
        for _, per_thread in ipairs(PER_THREAD) do
            for _, stages in ipairs(STAGES) do
                local s = derive(target, program, { threads = threads, per_thread = per_thread, stages = stages })
                local estimate = s and cycles(target, program, s, (1 << 21) // s.columns + 1) or math.huge
                if estimate < least then best, least = s, estimate end
            end
        end
    end
    return best
end

---Passes the tiles' views. Returns the lines that fetch them, name their columns and drain them.
local function tile_code(scope, program, s)
    local fetch, columns, drain, offset = {}, {}, {}, 0
    local function window(name, view)
        recipe.pass_view(scope, name, view)
        return ("window(%s, %s_stride0, %s_stride1, row)"):format(name, name, name)
    end
    for i, tile in ipairs(program.tiles) do
        local view, at = held(tile), "stage + " .. offset
        columns[i] = ("const Rows::Column<%s> %s(%s, n);"):format(view.dtype, tile.name, at)
        fetch[#fetch + 1] = tile.from
            and ("Rows::fetch<%d>(%s, %s);"):format(view.planes, at, window(tile.name .. "_from", tile.from))
        drain[#drain + 1] = tile.to
            and ("Rows::drain<%d, %s>(%s, %s);"):format(tile.to.planes, view.dtype, at, window(tile.name .. "_to", tile.to))
        offset = offset + view.planes * s.threads * s.per_thread * view.size
    end
    return fetch, columns, drain
end

local function launch(plan, program, s, pass)
    local scope, totals, slice_sums = plan:scope(), program.totals, program.name .. "_slices"
    -- A cluster lies within one group of multiprocessors, so larger ones than pairs leave some of each group out.
    local room = math.max(plan.p.target.multiprocessors * (s.cluster > 2 and 7 or 8) // 8 * s.resident // s.slices, 1)
    local workers = expr.min(expr.ceil_div(pass.capacity, s.height), room)
    local fetch, columns, drain = tile_code(scope, program, s)
    for name, view in pairs(program.views or {}) do
        recipe.pass_view(scope, name, view)
    end
    scope:argument("rows", pass.rows)
    scope:argument("resumes", pass.opens and 0 or 1)
    plan:include(require "lib.row_block")
    if s.cluster > 1 then plan:include(require "lib.exchange") end

    local function each_column(code) return EACH_COLUMN { columns = columns, code = code } end
    local function measure(gather)
        return MEASURE {
            statistics = program.statistics, prepare = program.prepare or {}, measure = each_column(program.measure),
            gather = gather, exchange = s.cluster > 1 and "exchange.total(sums);" or {},
        }
    end
    local function kernel(name, holes)
        holes.s, holes.fetch, holes.start = s, fetch, { program.start or {}, holes.totals or {} }
        holes.open = s.cluster > 1
            and ("Exchange<slices, %d> exchange(shared_memory() + %d);"):format(program.statistics, s.exchange_offset) or {}
        scope:kernel {
            name = name, cluster = s.cluster, grid = workers * s.slices * expr.min(pass.rows, 1), block = s.threads, shared = s.shared,
            resident = s.resident, body = KERNEL(holes),
        }
    end

    local work = { APPLY { conclude = program.conclude or {}, apply = each_column(program.apply) } }
    if s.twice then
        if pass.opens then plan:buffer(slice_sums, "f32", pass.capacity * s.slices * program.statistics) end
        kernel(program.name .. "_measure", {
            work = { measure {}, PUBLISH { slice_sums = slice_sums } }, drain = {}, finish = {},
        })
        table.insert(work, 1, measure(GATHER { slice_sums = slice_sums, lanes = s.lanes }))
    elseif program.statistics then
        table.insert(work, 1, measure {})
    end
    if not totals then return kernel(program.name, { work = work, drain = drain, finish = {} }) end

    local parts = totals.into .. "_parts"
    if pass.opens then plan:buffer(parts, "f32", workers * s.height * totals.count * s.columns) end
    kernel(program.name, {
        totals = ("f32 totals[per_thread][%d] = {};"):format(totals.count),
        work = work, drain = drain, finish = LEAVE_TOTALS { parts = parts, count = totals.count },
    })
    if not pass.closes then return end
    scope:argument("count", workers * s.height)
    sum_parts(scope, {
        parts = parts, elements = totals.count * s.columns, into = totals.into, turned = s.columns,
        range = "const i64 first = 0;",
    })
end

---@param r Recipe
---@param program RowProgram
function rows.add(r, program)
    local target, pass = r.p.target, r.pass
    local fixed = not program.tuned and favourite(target, program)
    r:add {
        knobs = fixed and {} or { "threads", "per_thread", "stages" },
        derive = function(c)
            if fixed then return fixed end
            return derive(target, program, c)
        end,
        cycles = function(s) return cycles(target, program, s, pass.rows) end,
        launch = function(plan, s) launch(plan, program, s, pass) end,
    }
end

return rows
