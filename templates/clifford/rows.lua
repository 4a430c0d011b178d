-- A persistent, multistage kernel for all work that is bound by memory. Each row is loaded into shared memory once, by
-- cp.async; its statistics, such as its norm, are computed (`measure`) and applied there, and it is stored once.
--
-- A row that is too wide for one block is cut into slices. On sm_90 up to eight slices are a cluster, which
-- measures the row together. Otherwise measuring takes a kernel of its own, and so a second reading.
local block = require "lib.block"
local cuda = require "lib.template"
local expr = require "lib.expr"
local recipe = require "clifford.recipe"
local split_k = require "lib.gemm.split_k"

---@class RowTile A tensor's rows in shared memory, which a program's code sees as the Column `name`.
---@field name string
---@field from View? what fills it, and gives it its dtype
---@field to View? where it goes afterwards

---@class Totals A program adds to `INTO_totals[n][count]`, whose sums over all rows are a tensor.
---@field into string that tensor, of [columns, count]
---@field count integer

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
---@field totals Totals[]?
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

    // Prologue: start a load into every stage.
    let_next_start();
    ${open}
    await_previous();
    #pragma unroll 1
    for (u32 i = 0; i < stages; i++) fetch(shared_memory() + i * stage_bytes, first_row + i * step);
    ${start}

    // Main loop: wait for a stage, work on it in place, store it, and refill it.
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
        if (own_row < rows && Rows::column(0) == 0)
            ${slice_sums}[(own_row * slices + slice) * statistics + i] = sums[i];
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

local OPEN_EXCHANGE = cuda [[
    Exchange<slices, ${program.statistics}> exchange(shared_memory() + ${s.exchange_offset});
]]

local APPLY = cuda [[
    if (own_row < rows) {
        ${conclude}
        ${apply}
    }
]]

local LEAVE_TOTALS = cuda [[
    #pragma unroll
    for (u32 n = 0; n < per_thread; n++) {
        const u32 column = first_column + Rows::column(n);
        if (column >= columns) continue;
        f32* const part = ${into}_parts + (first_row + Rows::row()) * ${count} * columns + column;
        #pragma unroll
        for (u32 i = 0; i < ${count} && resumes; i++) ${into}_totals[n][i] += part[i * columns];
        #pragma unroll
        for (u32 i = 0; i < ${count}; i++) part[i * columns] = ${into}_totals[n][i];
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
            s.piece = math.min(s.piece, view.width)
            s.column_bytes = s.column_bytes + view.planes * view.size
        end
        s.read_bytes = s.read_bytes + (tile.from and tile.from.planes * tile.from.size or 0)
    end
    local statistics = program.statistics or 0
    s.cluster = statistics > 0 and target.has.cluster and s.slices <= MAX_CLUSTER and s.slices or 1
    s.twice = statistics > 0 and s.slices > s.cluster
    s.exchange_offset = expr.round_up(c.stages * s.stage_bytes + c.threads // 32 * statistics * 4, 8)
    s.shared = s.exchange_offset + (s.cluster > 1 and 2 * (8 + s.cluster * statistics * 4) or 0)

    -- A column that needs more registers than a thread can have must spill.
    local registers = program.registers.fixed + c.per_thread * program.registers.each
    s.registers = c.per_thread == 1 and math.min(registers, 255) or registers
    return block.fit(target, s)
end

---Cycles, which decide the default config and the order of the search, and nothing else. The constants come from a
---fit to timings on an H100.
local function cycles(target, program, s, row_count)
    local taken, warps = s.threads * s.per_thread, s.resident * s.threads // 32
    local filled = s.columns / (s.slices * s.lanes * s.per_thread)

    -- One column keeps memory and the schedulers busy for so long. Short runs of memory are slower.
    local bytes = (s.column_bytes + (s.twice and s.read_bytes or 0)) * filled * (1 + 4 / taken + s.threads / 25000)
    local memory = bytes * target.hertz * target.multiprocessors / (0.9 * target.bytes_per_second)
    local issue = (program.instructions + 500 / s.per_thread) / 128 * (0.38 + 5.2 / warps)
    local waits = (160 * math.log(s.cluster, 2) / taken + (s.stages == 1 and 0.38 * memory or 0)) / s.resident
    local column = block.overlapped(memory, issue + waits) * (s.cluster > 2 and 1.06 or 1)

    local turns = expr.ceil_div(row_count, s.height) * s.slices / target.multiprocessors + 0.5
    local startup = (program.registers.each + s.stages) * math.min(turns, s.resident) * taken / 8
    return turns * taken * column + startup + (s.twice and 4000 or 0)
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
    return assert(best, "no block can hold a row")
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
        local to = tile.to and window(tile.name .. "_to", tile.to)
        drain[#drain + 1] = to and ("Rows::drain<%d, %s>(%s, %s);"):format(view.planes, view.dtype, at, to)
        offset = offset + view.planes * s.threads * s.per_thread * view.size
    end
    return fetch, columns, drain
end

---Adds the kernel, after one that only measures if that has to be.
local function add_kernels(scope, program, s, grid, holes)
    local fetch, columns, drain = tile_code(scope, program, s)
    local function each_column(code) return EACH_COLUMN { columns = columns, code = code } end
    local function measure(gather)
        return MEASURE {
            statistics = program.statistics, prepare = program.prepare or {}, measure = each_column(program.measure),
            gather = gather, exchange = s.cluster > 1 and "exchange.total(sums);" or {},
        }
    end
    local function kernel(name, own)
        own.s, own.fetch, own.open = s, fetch, s.cluster > 1 and OPEN_EXCHANGE { s = s, program = program } or {}
        scope:kernel {
            name = name, grid = grid, block = s.threads, cluster = s.cluster, shared = s.shared, resident = s.resident,
            body = KERNEL(own),
        }
    end

    local slices = { slice_sums = program.name .. "_slices", lanes = s.lanes }
    if s.twice then
        local work = { measure {}, PUBLISH(slices) }
        kernel(program.name .. "_measure", { start = program.start or {}, work = work, drain = {}, finish = {} })
    end
    holes.drain, holes.work = drain, {
        program.statistics and measure(s.twice and GATHER(slices) or {}) or {},
        APPLY { conclude = program.conclude or {}, apply = each_column(program.apply) },
    }
    kernel(program.name, holes)
end

local function launch(plan, program, s, pass)
    -- A cluster lies within one group of multiprocessors, so those larger than pairs leave some of each group out.
    local room = plan.p.target.multiprocessors * (s.cluster > 2 and 7 or 8) // 8 * s.resident
    local workers = expr.min(expr.ceil_div(pass.capacity, s.height), math.max(room // s.slices, 1))
    local scope, parts, holes = plan:scope(), workers * s.height, { start = { program.start or {} }, finish = {} }
    for name, view in pairs(program.views or {}) do
        recipe.pass_view(scope, name, view)
    end
    scope:argument("rows", pass.rows)
    scope:argument("resumes", pass.opens and 0 or 1)
    scope:argument("parts", parts)
    plan:include(require "clifford.row_block")
    if s.cluster > 1 then plan:include(require "clifford.exchange") end
    if s.twice and pass.opens then
        plan:buffer(program.name .. "_slices", "f32", pass.capacity * s.slices * program.statistics)
    end
    for _, totals in ipairs(program.totals or {}) do
        if pass.opens then plan:buffer(totals.into .. "_parts", "f32", parts * totals.count * s.columns) end
        table.insert(holes.start, ("f32 %s_totals[per_thread][%d] = {};"):format(totals.into, totals.count))
        table.insert(holes.finish, LEAVE_TOTALS(totals))
    end
    add_kernels(scope, program, s, workers * s.slices * expr.min(pass.rows, 1), holes)
    for _, totals in ipairs(pass.closes and program.totals or {}) do
        split_k.reduce(scope, {
            parts = totals.into .. "_parts", elements = totals.count * s.columns, into = totals.into,
            transposed = s.columns, setup = "const i64 first = 0, count = parts;",
        })
    end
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
