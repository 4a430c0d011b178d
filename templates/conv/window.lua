-- The geometry of a convolution's window. On each axis, a coarse site and a tap stand for the fine site
--     coarse * stride - padding + tap * dilation
-- A convolution goes from fine sites to coarse ones, and a transposed one the other way.
local cuda = require "lib.template"
local errors = require "lib.errors"
local limits = require "conv.limits"

local window = {}

---@param name string
---@param default integer
---@param doc string
---@return AttributeSpec
function window.triple(name, default, doc)
    local max = name == "kernel" and limits.taps or name == "padding" and limits.padding or limits.stride
    local min = name == "padding" and math.min(default, 0) or 1
    return { name, type = "ints", size = 3, min = min, max = max, default = default, doc = doc }
end

---@param padding integer the default of that
---@param ... AttributeSpec the op's others
---@return AttributeSpec[]
function window.attributes(padding, ...)
    return {
        window.triple("kernel", 3, "taps along x, y and z"),
        window.triple("stride", 1, "input cells to an output cell"),
        window.triple("dilation", 1, "input cells between taps"),
        window.triple("padding", padding, "input cells before the first" .. (padding < 0 and "; -1 centres" or "")),
        { "transposed", type = "bool", default = false, doc = "the inputs are the coarse sites" },
        ...,
    }
end

---@param p Problem
---@return integer
function window.taps(p) return p.kernel[1] * p.kernel[2] * p.kernel[3] end

---@param op string
---@param p Problem
function window.check(op, p)
    if window.taps(p) <= limits.taps then return end
    errors.refuse("%s: kernel has %d taps; expected at most %d", op, window.taps(p), limits.taps)
end

---A window is centred, unless it could cover its own cell and would not.
local function centring(kernel, stride)
    local centred = (kernel - 1) // 2
    return kernel < stride and centred or math.min(centred, kernel - stride)
end

local ACROSS = cuda [[
    // The site at the other end of a tap. Where there is none, its batch is -1, and where int32 cannot hold it, -2.
    // The tap is number `column` * kz + `c`.
    __device__ __forceinline__ Voxel across(Voxel from, int column, int c) {
        constexpr int ky = ${p.kernel.2};
        bool exists = from.batch >= 0, fits = true;
        auto move = [&](i64 at, i64 stride, i64 offset) {
            ${move}
            fits &= i32(at) == at;
            return i32(at);
        };
        const i32 x = move(from.x, ${p.stride.1}, column / ky * ${p.dilation.1} - ${padding.1});
        const i32 y = move(from.y, ${p.stride.2}, column % ky * ${p.dilation.2} - ${padding.2});
        const i32 z = move(from.z, ${p.stride.3}, c * ${p.dilation.3} - ${padding.3});
        return {!exists ? -1 : fits ? from.batch : -2, x, y, z};
    }
]]

---Defines `across`, which takes a Voxel.
---@param p Problem
---@param to_fine boolean
---@return Code
function window.across(p, to_fine)
    local padding = {}
    for axis, given in ipairs(p.padding) do
        padding[axis] = given >= 0 and given or centring(p.kernel[axis], p.stride[axis]) * p.dilation[axis]
    end
    return ACROSS {
        p = p, padding = padding,
        move = to_fine and "at = at * stride + offset;"
            or { "exists &= (at - offset) % stride == 0;", "at = (at - offset) / stride;" },
    }
end

local REFERENCE = cuda [[
    const i64 tap[] = {a, b, c}, kernel[] = {${kernel}}, stride[] = {${stride}}, dilation[] = {${dilation}};
    const i64 padding[] = {${padding}};
    for (int d = 0; d < 3; d++) {
        i64 first = -((kernel[d] - 1) / 2), &at = point.at[d + 1];
        while (kernel[d] >= stride[d] && first + kernel[d] < stride[d]) first++;  // until it covers its cell
        const i64 offset = tap[d] * dilation[d] + (padding[d] < 0 ? first * dilation[d] : -padding[d]);
        if (!${to_fine} && floor_mod(at - offset, stride[d])) point.at[0] = -1;
        at = ${to_fine} ? at * stride[d] + offset : floor_div(at - offset, stride[d]);
    }
]]

---For references: statements that move `point` across the tap (a, b, c). Its batch is -1 if that leads to no site.
---@param p Problem
---@param to_fine boolean
---@return Code
function window.reference(p, to_fine)
    local holes = { to_fine = to_fine } ---@type table<string, Text>
    for _, name in ipairs { "kernel", "stride", "dilation", "padding" } do
        holes[name] = table.concat(p[name], ", ")
    end
    return REFERENCE(holes)
end

return window
