-- A dense matrix product on sm_90, output = epilogue(a * b'): a persistent, warp-specialized kernel, in which one
-- producer thread loads tiles by TMA and consumer warpgroups multiply them by wgmma. See docs/writing-an-op.md.
local cuda = require "lib.template"
local epilogue_of = require "lib.gemm.epilogue"
local expr = require "lib.expr"
local mainloop = require "lib.gemm.mainloop"
local matrix = require "lib.gemm.matrix"
local precision = require "lib.gemm.precision"
local scheduler = require "lib.gemm.scheduler"
local tma = require "lib.gemm.tma"

local SPLIT = cuda [[
    const u32 first_k_tile = scheduler.first_k_tile(${k_tiles}, work.split);
    const u32 k_tiles = scheduler.first_k_tile(${k_tiles}, work.split + 1) - first_k_tile;
]]

---@class Gemm: EpilogueSpec
---@field name string of the kernel
---@field output Matrix|string or the name of a tensor, as are the next two
---@field a Matrix|string|nil [planes, M, K]
---@field b Matrix|string|nil [planes, N, K], or if the shape's b_major is "mn" [planes, K, N]
---@field load Text? starts the copies of any operand that is not given, for the stage whose K starts at `k`
---@field depth integer? K, if there is no `a`
---@field a_plane string? CUDA for the plane of a that a work tile reads, if not its own
---@field a_exact boolean? an f32 a lands as it is, for `on_stage` to round
---@field streams boolean? nothing reads the operands again soon
---@field setup Text? these four as in MainloopCode
---@field awaits boolean?
---@field before Text?
---@field on_stage Text?

local gemm = { shape = mainloop.shape }

---How many blocks run at once. A cluster lies within one GPC, and not every GPC has a multiple of four multiprocessors.
---@param target Target
---@param s Mainloop
---@return integer
function gemm.room(target, s)
    local usable = s.cluster > 2 and target.multiprocessors * 10 // 11 or target.multiprocessors
    return usable * s.resident // s.cluster * s.cluster
end

---The blocks of a persistent kernel. With one on each multiprocessor, as few as need no further wave.
---@param target Target
---@param s Mainloop
---@param tiles Int
---@return Int
function gemm.grid(target, s, tiles)
    local room = gemm.room(target, s) // s.cluster
    local clusters = tiles // s.cluster
    if s.resident > 1 then return expr.min(clusters, room) * s.cluster end
    return expr.ceil_div(clusters, expr.max(expr.ceil_div(clusters, room), 1)) * s.cluster
end

local function loads(plan, s, spec, a, b, output)
    for _, operand in pairs { a = a, b = b } do
        if operand.align < 16 then error(("the rows of %s must be aligned to 16 bytes"):format(operand.of), 3) end
    end
    local one_column = output.columns <= s.tile_n * s.cluster_n
    local one_row = ("%s <= %d"):format(matrix.spell(output, "rows"), s.tile_m * s.cluster_m)
    return {
        a and tma.load(plan, s, "a", {
            matrix = a, plane = spec.a_plane, exact = spec.a_exact, once = spec.streams and one_column,
        }) or {},
        b and tma.load(plan, s, "b", { matrix = b, once = spec.streams and one_row }) or {},
        spec.load,
    }
end

---Adds the kernel, and those that its epilogue needs.
---@param plan Plan
---@param s Mainloop from gemm.shape
---@param spec Gemm
function gemm.add(plan, s, spec)
    local function resolve(m) return type(m) == "string" and matrix.of(plan.p, m) or m end
    local a, b, output = resolve(spec.a), resolve(spec.b), resolve(spec.output)
    local depth, splits = spec.depth or a.columns, spec.split_k or 1
    if depth > splits * precision.LONGEST_SUM then error("so long a sum needs a greater split_k", 2) end
    if s.store_buffers > 0 and output.align < 16 then
        error(("for a TMA store, the rows of %s must be aligned to 16 bytes"):format(output.of), 2)
    elseif s.store_buffers > 0 and output.size ~= s.store_size then
        error(("store_size is %d, but an element of %s has %d bytes"):format(s.store_size, output.of, output.size), 2)
    end
    local epilogue = epilogue_of(plan, setmetatable({ output = output, name = "epilogue" }, { __index = spec }), s)
    local tiles = scheduler.count(s, output.rows, output.columns) * output.planes * splits
    local k_tiles = expr.ceil_div(depth, s.tile_k)
    local k_range = splits > 1 and SPLIT { k_tiles = k_tiles } or ("constexpr u32 k_tiles = %d;"):format(k_tiles)
    local k = ("const u32 k = %s * tile_k;"):format(splits > 1 and "(first_k_tile + k_tile)" or "k_tile")
    local buffer = epilogue.prefetch and (", extra + (warp * slabs + slab) * %d"):format(spec.buffer.bytes) or ""
    local prefetch = epilogue.prefetch and ("prefetch_inputs(work.plane, row_of, work.column%s);"):format(buffer)
    plan:argument("work_tiles", tiles)
    plan:kernel {
        name = spec.name, grid = gemm.grid(plan.p.target, s, tiles), block = s.threads, cluster = s.cluster,
        shared = s.shared, resident = s.resident,
        body = mainloop.body(plan, s, {
            setup = {
                spec.setup or {},
                scheduler.declare(plan, s, matrix.spell(output, "rows"), output.columns, epilogue.splits),
            },
            awaits = spec.awaits,
            each_tile = scheduler.each_tile(k_range),
            load = { k, loads(plan, s, spec, a, b, output) },
            start = { epilogue.prefetch or {}, epilogue.code },
            before = spec.before or prefetch,
            on_stage = spec.on_stage and { k, spec.on_stage },
            epilogue = ("epilogue(acc[slab], work, row_of, work.column%s);"):format(buffer),
        }),
    }
    epilogue.finish(spec.name)
end

return gemm
