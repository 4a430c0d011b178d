-- conv.sites: the outputs of a regular convolution, or of a generative transposed one. They are all the sites within
-- bounds that any tap of any input reaches, in order of first appearance, tap by tap.
local chain_voxels = require "conv.chains"
local compact = require "conv.compact"
local cuda = require "lib.template"
local hash_table = require "conv.hash_table"
local limits = require "conv.limits"
local sample_voxels = require "conv.sample_voxels"
local voxel = require "conv.voxel"
local window = require "conv.window"

local op = { api = 1, doc = "The voxels that a regular or a generative convolution reaches" }

local CONFIG = { block = 256, slack = 2 } -- scans reach far fewer sites than they might
local BEYOND = "reaches a site beyond the range of int32"

op.attributes = window.attributes(0)

local function bound(axis)
    return { "bound_" .. axis, type = "int", min = 0, max = 1 << 31, default = 0, doc = "of the sites; 0 is none" }
end

op.scalars = { bound "x", bound "y", bound "z" }

---An item's number has its tap above so many bits of its row.
local function row_bits(p) return 31 - math.ceil(math.log(math.min(window.taps(p), limits.taps), 2)) end

---The most sites that one input reaches. Along an axis, the taps that land on a coarse site are a period apart.
local function reach(p)
    local sites = 1
    for axis, kernel in ipairs(p.kernel) do
        local period = 1
        while not p.transposed and period < kernel and period * p.dilation[axis] % p.stride[axis] > 0 do
            period = period + 1
        end
        sites = sites * ((kernel + period - 1) // period)
    end
    return sites
end

function op.dims(p)
    return {
        { "N", dynamic = true, max = (1 << row_bits(p)) - 1, default = 100000, ragged = 331, doc = "input voxels" },
        compact.capacity(function(settled) return math.min(settled.N * reach(p), limits.rows) end, 331 * reach(p)),
        { "D", min = 3, max = 4, default = 4, doc = "columns of coords: batch, x, y, z or x, y, z" },
    }
end

op.tensors = {
    { "coords", shape = "N, D", dtype = "i32", vector = true, doc = "a negative batch marks padding" },
    compact.tensors "M",
}

function op.check(p) window.check("conv.sites", p) end

op.space = { version = 1, knobs = {} }

local SCREEN = cuda [[
    auto outside = [](i32 at, i64 bound) { return bound > 0 && (at < 0 || at >= bound); };
    if (voxel.batch == -2 && !(bound_x && bound_y && bound_z)) report(beyond);
    if (outside(voxel.x, bound_x) || outside(voxel.y, bound_y) || outside(voxel.z, bound_z)) return;
]]

local KEY = cuda [[
    const u32 tap = item >> ${bits}, kz = ${kz};
    return across(${read}(coords, item % (1u << ${bits})), tap / kz, tap % kz);
]]

function op.plan(plan, p)
    local bits, taps = row_bits(p), window.taps(p)
    local item = ("(u32(plane) << %d | item)"):format(bits)
    plan:fault("beyond", { tensor = "coords", complaint = BEYOND })
    plan:include(voxel.VOXEL)
    plan:include(window.across(p, p.transposed))
    hash_table.insert(plan, CONFIG, {
        key = KEY { kz = p.kernel[3], read = voxel.reader(p.tensors.coords), bits = bits }, screen = SCREEN,
        planes = taps, item = ("blockIdx.y << %d | row"):format(bits), distinct = p.N * reach(p),
    })
    compact.plan(plan, {
        items = p.N, planes = taps, chosen = hash_table.lowest(item) .. " == " .. item,
        voxel = ("key_of(coords, %s)"):format(item),
    })
end

local CANDIDATES = cuda [[
    Point point = Point::read<D>(coords, n);
    ${move}
    const i64 bounds[] = {bound_x, bound_y, bound_z};
    bool within = point.at[0] >= 0, fits = true;
    for (int d = 0; d < 3; d++) {
        within &= !bounds[d] || (point.at[d + 1] >= 0 && point.at[d + 1] < bounds[d]);
        fits &= point.at[d + 1] == i32(point.at[d + 1]);
    }
    if (within && !fits) is_beyond[n] = true;
    for (int d = 0; d < 4; d++) candidates[4 * position + d] = within && fits ? point.at[d] : -1;
]]

local function candidates(plan, p)
    plan:include(voxel.POINT)
    plan:buffer("candidates", "i32", 4 * window.taps(p) * p.N)
    plan:buffer("is_beyond", "u8", p.N)
    plan:fill("is_beyond", 0)
    plan:loop {
        name = "reference_candidates",
        over = { "a < kernel[1]", "b < kernel[2]", "c < kernel[3]", "n < N" },
        body = CANDIDATES { move = window.reference(p, p.transposed) },
    }
    local cell, lowest = chain_voxels(plan, { buffer = "candidates", rows = window.taps(p) * p.N })
    return {
        items = p.N, planes = window.taps(p), source = "coords", chosen = lowest "position" .. " == position",
        voxel = cell "plane * N + item",
    }
end

function op.reference(plan, p) compact.reference(plan, candidates(plan, p)) end

function op.sample(plan) sample_voxels.coords(plan, "coords", "N", "D") end

function op.validate(plan, p)
    compact.validate(plan, candidates(plan, p))
    plan:rule { tensor = "coords", over = { "n < N" }, broken = "is_beyond[n]", complaint = BEYOND }
end

op.cost = { cold = true, work = function(p) return { flops = 0, bytes = 4.0 * (p.N * p.D + p.M * 4) } end }

return op
