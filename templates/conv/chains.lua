-- How references and validation look voxels up: in chained buckets, which share nothing with the fast
-- kernels' table.
local cuda = require "lib.template"

local CHAINS = cuda [[
    struct Point {
        i64 at[4];  // batch, x, y, z
        template <int width> static __device__ Point read(View<const i32, 2> rows, i64 row) {
            return {{width == 4 ? rows(row, 0) : 0, rows(row, width - 3), rows(row, width - 2), rows(row, width - 1)}};
        }
        __device__ i64 bucket(i64 buckets) const { return mix(mix(mix(mix(at[0]) + at[1]) + at[2]) + at[3]) % buckets; }
    };

    // The cell that holds a row of coords.
    __device__ Point cell_of(View<const i32, 2> coords, i64 row) {
        const i64 size[] = {${cell}};
        Point point = Point::read<D>(coords, row);
        for (int d = 0; d < 3; d++) point.at[d + 1] = floor_div(point.at[d + 1], size[d]);
        return point;
    }

    // The lowest row of coords in a cell, or -1.
    __device__ i32 lowest_row(Point cell, View<const i32, 2> coords, i64 rows, const i32* head, const i32* next) {
        i32 lowest = -1;
        for (i32 n = cell.at[0] < 0 ? -1 : head[cell.bucket(rows + 1)]; n >= 0; n = next[n]) {
            bool same = true;
            for (int d = 0; d < 4; d++) same &= cell_of(coords, n).at[d] == cell.at[d];
            if (same && (lowest < 0 || n < lowest)) lowest = n;
        }
        return lowest;
    }
]]

---Chains the rows of `coords` in the buffers `head` and `next`.
---@param plan Plan
---@param cell integer[]? the voxels of a cell along x, y and z; one unless given
return function(plan, cell)
    plan:include(CHAINS { cell = table.concat(cell or { 1, 1, 1 }, ", ") })
    plan:buffer("head", "i32", plan.p.N + 1)
    plan:buffer("next", "i32", plan.p.N)
    plan:fill("head", 0xff)
    plan:loop {
        name = "chain_voxels",
        over = { "n < N" },
        body = cuda [[
            const Point cell = cell_of(coords, n);
            if (cell.at[0] >= 0) next[n] = atomic_exchange(&head[cell.bucket(N + 1)], i32(n));
        ]],
    }
end
