-- The two ways to run a program over all tiles of rows.
--
-- `fused` is one persistent kernel. A tile stays in shared memory from x to the output, and so do the weights and the
-- totals of their gradients if there is room. `phased` serves rows that are too wide for that: each phase is a kernel,
-- and the arrays are in the workspace. Either way each block leaves its own totals, which are added in a fixed order.
local Program = require "clifford.program"
local arithmetic = require "clifford.arithmetic"
local block = require "lib.block"
local cuda = require "lib.template"
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local layout = require "clifford.layout"
local lists = require "lib.lists"
local numbers = require "clifford.numbers"
local split_k = require "lib.gemm.split_k"

---@class ProgramShape: Footprint All that follows from a config.
---@field program Program
---@field fused boolean
---@field prefetch boolean
---@field tile_rows integer
---@field resident integer
---@field far table<string, boolean> the pools that are in global memory
---@field sizes table<string, integer> Reals in each array, and in each pool
---@field offsets table<string, integer> of each array in its pool, and of each pool in shared memory
---@field most_workers integer blocks that take different tiles

local KERNEL = cuda [[
    constexpr u32 tile_rows = ${tile_rows};
    ${threads}
    ${lasting}
    ${prologue}
    ${loop}
    ${epilogue}
]]

local IN_BLOCK = "const Index thread = threadIdx.x, threads = %d;"
local IN_GRID = "const Index thread = blockIdx.y * blockDim.x + threadIdx.x, threads = gridDim.y * blockDim.x;"

local EACH_TILE = cuda [[
    for (i64 first_row = i64(blockIdx.x) * tile_rows; first_row < rows; first_row += i64(gridDim.x) * tile_rows) {
        ${arrays}
        ${phases}
    }
]]

local PACK = cuda [[
    #pragma unroll 8
    for (Index item = thread; item < Index(${array.planes}) * ${array.rows} * ${array.pitch}; item += threads) {
        const Index k = item / ${array.pitch} / ${array.rows}, i = item / ${array.pitch} % ${array.rows};
        const Index j = item % ${array.pitch}, r = ${packing.r}, c = ${packing.c};
        Number value = 0;
        if (r < ${weight.rows} && c < ${weight.columns}) {
            ${loads}
        }
        ${array.name}.write(k, i, j, ${value});
    }
]]

local ROUNDED = "bit_cast<f32>(tf32_bits(%s))"

local PREFETCH = cuda [[
    for (Index item = thread; item < tile_rows * ${lines} * ${planes}; item += threads) {
        const i64 row = first_row + i64(gridDim.x) * tile_rows + item / ${lines} % tile_rows;
        const u32 f = item % ${lines} * ${features}, k = item / ${lines} / tile_rows;
        if (row < rows) prefetch(${address} + k * ${apart});
    }
]]

local CLEAR = cuda [[ for (Index i = thread; i < ${size}; i += threads) ${name}.data[i] = 0; ]]

local LEAVE = cuda [[
    for (Index i = thread; i < ${size}; i += threads) ${name}_parts[i64(blockIdx.x) * ${size} + i] = ${name}.data[i];
]]

local UNPACK = cuda [[
    const i64 first = 0, count = workers * ${groups};
    auto unpack = [&](i64 place, Real sum) {
        const i64 k = place / ${array.pitch} / ${array.rows}, i = place / ${array.pitch} % ${array.rows};
        const i64 j = place % ${array.pitch}, r = ${array.packing.r}, c = ${array.packing.c};
        if (r < ${weight.rows} && c < ${weight.columns}) grad_${weight.tensor}[${weight.index}] = dtype(sum);
    };
]]

local POOLS = { "tile", "weights", "totals" }
local MMA_N, MOST_FEATURES = 8, 4096 -- of a matrix, whose sums are not made in parts
local TOTALS_BYTES, MOST_SLICES = 1 << 28, 1024
local LINE_BYTES = 128

local tiled = {}

local function in_pool(program, pool) return lists.filter(program.arrays, function(it) return it.pool == pool end) end

local function planes_of(array, s) return array.planes or Program.groups(s, array.width) end

local function real_size(program) return dtype.size[numbers.real(program.p)] end

local function place_arrays(program, s)
    s.sizes, s.offsets, s.shared = { tile = 0, weights = 0, totals = 0 }, {}, 0
    for _, array in ipairs(program.arrays) do
        local size = (array.dual and 2 or 1) * planes_of(array, s) * (array.rows or s.tile_rows) * array.pitch
        s.sizes[array.name], s.offsets[array.name] = size, s.sizes[array.pool]
        s.sizes[array.pool] = s.sizes[array.pool] + size
    end
    for _, pool in ipairs(POOLS) do
        s.offsets[pool] = s.shared // real_size(program)
        s.shared = s.shared + (s.far[pool] and 0 or s.sizes[pool] * real_size(program))
    end
end

---@param program Program
---@param c Config
---@return ProgramShape?
---@return string? why not
function tiled.derive(program, c)
    local target, fused = program.p.target, c.engine == "fused"
    local on_chip = fused and c.on_chip or "none"
    local s = { program = program, fused = fused, tile_rows = c.tile_rows, threads = 32 * c.warps }
    s.prefetch = fused and c.prefetch
    if s.prefetch and #program.phases == 1 then return nil, "one phase has nothing to overlap" end
    local function is_far(pool) return on_chip ~= "all" and on_chip ~= pool end
    s.far = { tile = not fused, weights = is_far "weights", totals = is_far "totals" }
    if program.multiplies and c.tile_rows < MMA_N then return nil, "a matrix product takes 8 rows or more" end
    for _, array in ipairs(program.multiplies and program.arrays or {}) do
        if array.columns > MOST_FEATURES then return nil, "such a call's matrices take at most 4096 features" end
    end
    place_arrays(program, s)
    local keeps_one = s.far.weights ~= s.far.totals
    if keeps_one and (s.sizes.weights == 0 or s.sizes.totals == 0) then return nil, "it lacks weights or totals" end
    if fused and on_chip == "none" and s.sizes.weights + s.sizes.totals == 0 then return nil, "it has no weights" end

    -- A feature that needs more registers than a thread can have must spill.
    local words = real_size(program) // 4 * (program.dual and 2 or 1)
    s.registers = math.min(math.max(48 + words * program.live * program.blades, program.multiplies and 96 or 0), 255)
    local fits, why = block.fit(target, s)
    if not fits then return nil, why end
    local room = TOTALS_BYTES // math.max(s.sizes.totals * real_size(program), 1)
    s.most_workers = math.max(math.min(target.multiprocessors * s.resident, room), 1)
    return s
end

local function address(array, s)
    local offset = s.offsets[array.name]
    if not s.far[array.pool] then return "(Real*)shared_memory() + " .. s.offsets[array.pool] + offset end
    if array.pool == "weights" then return "packed_weights + " .. offset end
    if array.pool == "totals" then return array.name .. "_parts + i64(blockIdx.x) * " .. s.sizes[array.name] end
    return ("tile_arrays + first_row / tile_rows * %d + %d"):format(s.sizes.tile, offset)
end

---Adds a kernel, with the arrays that its parts name.
local function add_kernel(plan, s, name, grid, parts)
    local names, lasting, arrays = cuda.identifiers { parts.prologue or {}, parts.phases or {} }, {}, {}
    for _, array in ipairs(lists.filter(s.program.arrays, function(it) return names[it.name] end)) do
        table.insert(array.pool == "tile" and arrays or lasting, ("const Array<%s, %d, %s, %d> %s{%s};"):format(
            array.dual and "Number" or "Real", planes_of(array, s), array.rows or "tile_rows", array.pitch, array.name,
            address(array, s)))
    end
    plan:kernel {
        name = name, grid = grid, block = s.threads, shared = parts.in_block and s.shared or 0,
        resident = s.resident,
        body = KERNEL {
            tile_rows = s.tile_rows, threads = parts.in_block and IN_BLOCK:format(s.threads) or IN_GRID,
            lasting = lasting, prologue = parts.prologue or {}, epilogue = parts.epilogue or {},
            loop = parts.phases and EACH_TILE { arrays = arrays, phases = parts.phases } or {},
        },
    }
end

local function packing(program)
    return lists.map(in_pool(program, "weights"), function(array)
        local loads = lists.map(numbers.parts(program.p, array.parameter.tensor), function(it)
            local element = ("%s[%s]"):format(it.tensor, array.parameter.index)
            return ("%s(value) = %s;"):format(it.part, array.packing.rounds and ROUNDED:format(element) or element)
        end)
        return PACK {
            array = array, packing = array.packing, weight = array.parameter, loads = loads,
            value = array.dual and "value" or "value_of(value)",
        }
    end)
end

---Asks L2 for the block's next tile of each input, so that memory stays busy while this one is worked on.
local function prefetching(program)
    local p, code = program.p, { "// Prefetch the next tile." }
    for name in pairs(program.inputs) do
        local adjacent = p.blades == "last" and program.blades or 1
        local features = math.max(LINE_BYTES // (adjacent * p.tensors[name].size), 1)
        local first, apart = layout.address(p, name)
        table.insert(code, PREFETCH {
            lines = expr.ceil_div(layout.features(p, name), features), features = features,
            planes = program.blades // adjacent, address = first, apart = apart,
        })
    end
    return code
end

local function slices(s, items) return math.min((items + s.threads - 1) // s.threads, MOST_SLICES) end

local function add_fused(plan, s, name, workers)
    local program, phases, epilogue = s.program, { s.prefetch and prefetching(s.program) or {} }, {}
    local prologue = s.far.weights and {} or packing(program)
    for _, array in ipairs(s.far.totals and {} or in_pool(program, "totals")) do
        local holes = { name = array.name, size = s.sizes[array.name] }
        table.insert(prologue, CLEAR(holes))
        table.insert(epilogue, LEAVE(holes))
    end
    if prologue[1] then table.insert(prologue, "sync_block();") end
    if epilogue[1] and s.sizes.tile == 0 then table.insert(epilogue, 1, "sync_block();") end
    for _, phase in ipairs(program.phases) do
        table.insert(phases, { phase(s, true).body, s.sizes.tile > 0 and "sync_block();" or {} })
    end
    add_kernel(plan, s, name, workers, { in_block = true, prologue = prologue, phases = phases, epilogue = epilogue })
end

---@param plan Plan
---@param s ProgramShape
function tiled.launch(plan, s)
    local program, real, name = s.program, numbers.real(plan.p), plan.op:gsub("%.", "_")
    local rows = layout.rows(plan.p)
    local tiles = expr.ceil_div(rows, s.tile_rows)
    local workers = expr.min(tiles, s.most_workers)
    numbers.include(plan, real)
    arithmetic.include(plan, "Number")
    layout.include(plan)
    for _, code in ipairs { s.fused and "using Index = u32;" or "using Index = u64;", Program.ARRAY } do
        plan:include(code)
    end
    for _, make in ipairs(program.includes) do
        plan:include(make())
    end
    plan:argument("rows", rows)
    plan:argument("workers", workers)

    for _, array in ipairs(in_pool(program, "totals")) do
        plan:buffer(array.name .. "_parts", real, workers * s.sizes[array.name])
        if s.far.totals then plan:fill(array.name .. "_parts", 0) end
    end
    if s.far.weights and s.sizes.weights > 0 then
        plan:buffer("packed_weights", real, s.sizes.weights)
        local grid = { expr.min(rows, 1), slices(s, s.sizes.weights) }
        add_kernel(plan, s, name .. "_pack", grid, { prologue = packing(program) })
    end
    if s.fused then
        add_fused(plan, s, name .. "_fused", workers)
    else
        plan:buffer("tile_arrays", real, tiles * s.sizes.tile)
        for i, phase in ipairs(program.phases) do
            local work = phase(s, true)
            add_kernel(plan, s, name .. "_phase" .. i - 1, { workers, slices(s, work.items) }, { phases = work.body })
        end
    end
    for _, array in ipairs(in_pool(program, "totals")) do
        local groups = array.planes and 1 or planes_of(array, s)
        split_k.reduce(plan, {
            name = array.name .. "_finish", parts = array.name .. "_parts", type = real, writer = "unpack",
            elements = s.sizes[array.name] // groups,
            setup = UNPACK { array = array, weight = array.parameter, groups = groups },
        })
    end
end

return tiled
