-- conv.neighbors: tap v = (a * ky + b) * kz + c of output row m is the input row of the same batch at the other end of
-- that tap. window.lua has the geometry.
local chain_voxels = require "conv.chains"
local cuda = require "lib.template"
local expr = require "lib.expr"
local hash_table = require "conv.hash_table"
local limits = require "conv.limits"
local merge = require "conv.merge"
local sample_voxels = require "conv.sample_voxels"
local voxel = require "conv.voxel"
local window = require "conv.window"

local op = { api = 1, doc = "The neighbour map of a set of voxels" }

op.attributes = window.attributes(-1,
    { "merge", type = "bool", default = false, doc = "a voxel may repeat, and the map names its lowest row" })

op.dims = {
    { "N", dynamic = true, max = limits.rows, like = "M", default = 100000, ragged = 331, doc = "input voxels" },
    { "M", dynamic = true, max = limits.rows, like = "N", default = 100000, ragged = 277, doc = "output voxels" },
    { "D", min = 3, max = 4, default = 4, doc = "columns of coords: batch, x, y, z or x, y, z" },
    { "Do", min = 3, max = 4, like = "D", default = 4, doc = "columns of out_coords" },
}

function op.tensors(p)
    local rows = p.has.out_coords and "M" or "N"
    return {
        { "coords", shape = "N, D", dtype = "i32", vector = true, doc = "a negative batch marks padding" },
        { "out_coords", shape = "M, Do", dtype = "i32", vector = true, optional = true, doc = "coords unless given" },
        { "neighbor", shape = rows .. ", kernel[1] * kernel[2] * kernel[3]", dtype = "i32", role = "out" },
    }
end

function op.check(p) window.check("conv.neighbors", p) end

op.space = hash_table.space

local LONGEST_RUN = 7

local LOOK_UP = cuda [[
    constexpr u32 run = ${run}, runs = ${taps} / run;

    // A thread takes a run of taps along z, which lie in one column.
    const u64 first = u64(blockIdx.x) * blockDim.x, first_row = first / runs;
    const u32 own = first - first_row * runs + threadIdx.x;
    const i64 row = first_row + own / runs;
    const Voxel from = row < ${rows} ? ${read}(${outputs}, row) : Voxel{-1};
    Voxel keys[run];
    #pragma unroll
    for (u32 i = 0; i < run; i++) keys[i] = across(from, own % runs / ${stacked}, own % runs % ${stacked} * run + i);
    const u64 column = HashTable::column(from.batch, keys[0].x, keys[0].y);

    await_previous();
    u32 items[run];
    ${table}.look_up(column, keys, items);

    // A warp's entries pass through shared memory, so that their stores coalesce.
    const u32 lane = threadIdx.x % 32, start = (threadIdx.x - lane) * run;
    u32* const entries = (u32*)shared_memory() + start;
    #pragma unroll
    for (u32 i = 0; i < run; i++) entries[lane * run + i] = items[i];
    sync_warp();
    #pragma unroll
    for (u32 i = 0; i < run; i++) {
        const i64 entry = first * run + start + 32 * i + lane;
        if (entry < ${rows} * ${taps}) neighbor[entry] = entries[32 * i + lane];
    }
]]

function op.plan(plan, p, c)
    local outputs = p.has.out_coords and p.tensors.out_coords or p.tensors.coords
    plan:fault("repeated", { tensor = "coords", complaint = "repeats a voxel, which takes merge=true" })
    hash_table.insert(plan, c, { on_repeat = not p.merge and "report(repeated);" or nil })
    plan:include(window.across(p, not p.transposed))
    local run = LONGEST_RUN
    while p.kernel[3] % run > 0 do
        run = run - 1
    end
    plan:kernel {
        name = "conv_look_up",
        grid = expr.ceil_div(expr.product(p.tensors.neighbor.shape), c.block * run),
        block = c.block,
        shared = 4 * c.block * run,
        body = LOOK_UP {
            taps = window.taps(p), rows = tostring(outputs.shape[1]), outputs = outputs.name,
            read = voxel.reader(outputs), run = run, stacked = p.kernel[3] // run, table = hash_table.cuda(),
        },
    }
end

local REFERENCE = cuda [[
    Point point = ${output};
    ${move}
    neighbor(m, (a * kernel[1] + b) * kernel[2] + c) = lowest_row(point, coords, N, head, next);
]]

function op.reference(plan, p)
    chain_voxels(plan)
    plan:loop {
        name = "conv_neighbors_reference",
        over = { p.has.out_coords and "m < M" or "m < N", "a < kernel[1]", "b < kernel[2]", "c < kernel[3]" },
        body = REFERENCE {
            output = p.has.out_coords and "Point::read<Do>(out_coords, m)" or "Point::read<D>(coords, m)",
            move = window.reference(p, not p.transposed),
        },
    }
end

function op.sample(plan, p)
    sample_voxels.coords(plan, "coords", "N", "D")
    if p.has.out_coords then sample_voxels.coords(plan, "out_coords", "M", "Do") end
end

function op.validate(plan, p)
    if not p.merge then merge.validate_distinct(plan) end
end

op.cost = {
    cold = true,
    work = function(p)
        local read = p.N * p.D + (p.has.out_coords and p.M * p.Do or 0)
        return { flops = 0, bytes = 4.0 * (read + p.tensors.neighbor.shape[1] * window.taps(p)) }
    end,
}

return op
