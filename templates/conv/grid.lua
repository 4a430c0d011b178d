-- What the ops between voxels and a dense tensor have in common.
local cuda = require "lib.template"
local expr = require "lib.expr"
local limits = require "conv.limits"
local traffic = require "lib.traffic"
local voxel = require "conv.voxel"

local grid = {}

local THREADS = 256
local OUTSIDE = "lies outside the dense tensor"

---@type AttributeSpec[]
grid.attributes = {
    { "dtype", type = "dtype", values = { "f16", "bf16", "f32", "f64" } },
    { "channels_last", type = "bool", default = false, doc = "dense is [B,X,Y,Z,C], and not [B,C,X,Y,Z]" },
}

---@param ... DimSpec the op's others
---@return DimSpec[]
function grid.dims(...)
    local function extent(name, default, ragged)
        return { name, dynamic = true, max = limits.rows, default = default, ragged = ragged }
    end
    return {
        extent("B", 2, 2), extent("X", 200, 7), extent("Y", 176, 9), extent("Z", 5, 11),
        { "C", min = 1, max = limits.channels, default = 64, doc = "channels" },
        ...,
    }
end

---@type DimSpec
grid.rows = { "N", dynamic = true, max = limits.rows, default = 30000, ragged = 331, doc = "voxels" }

---@type TensorSpec
grid.coords = { "coords", shape = "N, 4", dtype = "i32", vector = true, doc = "a negative batch marks padding" }

---@param p Problem
---@param role "in"|"out"
---@return TensorSpec
function grid.tensor(p, role)
    return { "dense", shape = p.channels_last and "B, X, Y, Z, C" or "B, C, X, Y, Z", role = role }
end

---For references: an element of `dense`.
---@param p Problem
---@param site string an array of batch, x, y and z
---@param channel string
---@return string
function grid.element(p, site, channel)
    local indices = { site .. "[0]", site .. "[1]", site .. "[2]", site .. "[3]" }
    table.insert(indices, p.channels_last and 5 or 2, channel)
    return ("dense(%s)"):format(table.concat(indices, ", "))
end

local KERNEL = cuda [[
    await_previous();

    // A thread for each channel of each row.
    const i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x, row = at / C, channel = at % C;
    if (row >= N) return;
    const Voxel v = ${read}(coords, row);
    const bool inside = u32(v.batch) < B && u32(v.x) < X && u32(v.y) < Y && u32(v.z) < Z;
    if (!inside && v.batch >= 0) report(outside);
    const i64 site = inside ? (v.x * Y + v.y) * Z + v.z : 0, batch = inside ? v.batch : 0;
    const i64 element = ${p.channels_last} ? (batch * X * Y * Z + site) * C + channel
                                           : (batch * C + channel) * X * Y * Z + site;
    ${move}
]]

---Adds a kernel in which `move` has a `row`, a `channel`, and if those are `inside`, their `element` of `dense`.
---@param plan Plan
---@param name string
---@param move Text
function grid.plan(plan, name, move)
    local p = plan.p
    plan:include(voxel.VOXEL)
    plan:fault("outside", { tensor = "coords", complaint = "has a voxel that " .. OUTSIDE })
    plan:kernel {
        name = name, grid = expr.ceil_div(p.N * p.C, THREADS), block = THREADS,
        body = KERNEL { p = p, read = voxel.reader(p.tensors.coords), move = move },
    }
end

local SITE = cuda [[
    const i64 site[] = {coords(n, 0), coords(n, 1), coords(n, 2), coords(n, 3)}, extents[] = {B, X, Y, Z};
    bool inside = true;
    for (int d = 0; d < 4; d++) inside &= site[d] >= 0 && site[d] < extents[d];
]]

---The same for a reference, where `move` has `n`, `c`, `inside` and `site`.
---@param plan Plan
---@param move Text
function grid.reference(plan, move)
    plan:loop { name = "reference", over = { "n < N", "c < C" }, body = { SITE, move } }
end

local SAMPLE = cuda [[
    // Every third site, and padding where those run out.
    const i64 site = 3 * n, values[] = {site / (X * Y * Z), site / (Y * Z) % X, site / Z % Y, site % Z};
    coords(n, d) = values[d];
]]

---Writes `coords`.
---@param plan Plan
function grid.sample(plan)
    plan:fill("coords", 0xff)
    plan:loop { name = "sample_coords", over = { "n < min(N - N // 64, B * X * Y * Z // 3)", "d < 4" }, body = SAMPLE }
end

---@param plan Plan
function grid.validate(plan)
    local broken = "coords(n, 0) >= 0 && (coords(n, 0) >= B || u32(coords(n, 1)) >= X || u32(coords(n, 2)) >= Y"
        .. " || u32(coords(n, 3)) >= Z)"
    plan:rule { tensor = "coords", over = { "n < N" }, broken = broken, complaint = OUTSIDE }
end

---@type CostSpec
grid.cost = { cold = true, work = traffic.work }

return grid
