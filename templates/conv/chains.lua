-- How references and validation look voxels up: in chained buckets, which share nothing with the fast
-- kernels' table.
local cuda = require "lib.template"
local voxel = require "conv.voxel"

local CHAINS = cuda [[
    __device__ i64 bucket(Point p, i64 buckets) {
        return mix(mix(mix(mix(p.at[0]) + p.at[1]) + p.at[2]) + p.at[3]) % buckets;
    }

    // The cell that holds a row of coords.
    __device__ Point cell_of(View<const i32, 2> coords, i64 row) {
        const i64 size[] = {${cell}};
        Point point = Point::read<${width}>(coords, row);
        for (int d = 0; d < 3; d++) point.at[d + 1] = floor_div(point.at[d + 1], size[d]);
        return point;
    }

    // The lowest row of coords in a cell, or -1.
    __device__ i32 lowest_row(Point cell, View<const i32, 2> coords, i64 rows, const i32* head, const i32* next) {
        i32 lowest = -1;
        for (i32 n = cell.at[0] < 0 ? -1 : head[bucket(cell, rows + 1)]; n >= 0; n = next[n]) {
            bool same = true;
            for (int d = 0; d < 4; d++) same &= cell_of(coords, n).at[d] == cell.at[d];
            if (same && (lowest < 0 || n < lowest)) lowest = n;
        }
        return lowest;
    }
]]

local CHAIN = cuda [[
    const Point cell = cell_of(${coords}, n);
    if (cell.at[0] >= 0) next[n] = atomic_exchange(&head[bucket(cell, chained + 1)], i32(n));
]]

---@class Chained
---@field cell integer[]? the voxels of a cell along x, y and z; one unless given
---@field buffer string? of rows of four, in place of `coords`
---@field rows Int? of that

---Chains the rows of `coords` in the buffers `head` and `next`.
---@param plan Plan
---@param spec Chained?
---@return fun(row: string): string cell the Point of a row
---@return fun(row: string): string lowest the lowest row in the cell of a row
return function(plan, spec)
    spec = spec or {}
    local rows, coords = spec.rows or plan.p.N, spec.buffer and ("{%s, {4, 1}}"):format(spec.buffer) or "coords"
    local width = spec.buffer and 4 or plan.p.tensors.coords.shape[2]
    plan:include(voxel.POINT)
    plan:include(CHAINS { cell = table.concat(spec.cell or { 1, 1, 1 }, ", "), width = width })
    plan:argument("chained", rows)
    plan:buffer("head", "i32", rows + 1)
    plan:buffer("next", "i32", rows)
    plan:fill("head", 0xff)
    plan:loop { name = "chain_voxels", over = { "n < chained" }, body = CHAIN { coords = coords } }
    local function cell(row) return ("cell_of(%s, %s)"):format(coords, row) end
    return cell, function(row) return ("lowest_row(%s, %s, chained, head, next)"):format(cell(row), coords) end
end
