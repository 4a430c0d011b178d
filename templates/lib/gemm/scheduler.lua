-- The tile scheduler: which tile of the output a block takes, and which share of K.
local cuda = require "lib.template"
local expr = require "lib.expr"

local SCHEDULER = cuda [[
    // A tile of one plane of the output, and the split of K that it sums.
    struct WorkTile {
        u32 plane, split, row, column;
    };

    // Clusters go down a band of so many rows of tiles, and then across, so that those that run together meet in L2.
    // A band of 1 is row-major order. With `sideways`, bands are of columns. Splits come next, and then planes.
    template <u32 tile_m, u32 tile_n, u32 columns, u32 cluster_m, u32 cluster_n, u32 band, bool sideways>
    struct TileScheduler {
        static constexpr u32 across = ceil_div(columns, cluster_n * tile_n);
        u32 down, splits;

        __device__ __forceinline__ TileScheduler(u32 rows, u32 splits)
            : down(ceil_div(rows, cluster_m * tile_m)), splits(splits) {}

        __device__ __forceinline__ WorkTile operator[](u32 block) const {
            const u32 number = block / (cluster_m * cluster_n), rank = block % (cluster_m * cluster_n);
            const u32 tile = number % (down * across), rest = number / (down * across);
            const u32 banded = sideways ? across : down, length = sideways ? down : across;
            const u32 first = tile / length / band * band, within = tile - first * length;
            const u32 breadth = band == 1 || first + band <= banded ? band : banded - first;
            const u32 fast = first + within % breadth, slow = within / breadth;
            const u32 m = (sideways ? slow : fast) * cluster_m + rank % cluster_m;
            const u32 n = (sideways ? fast : slow) * cluster_n + rank / cluster_m;
            return {rest / splits, rest % splits, m * tile_m, n * tile_n};
        }

        // The first of a split's share of `k_tiles`.
        __device__ __forceinline__ u32 first_k_tile(u32 k_tiles, u32 split) const { return k_tiles * split / splits; }
    };
]]

local DECLARATION = cuda [[
    const TileScheduler<${t.tile_m}, ${t.tile_n}, ${columns}, ${m}, ${n}, ${band}, ${sideways}>
        scheduler(${rows}, ${splits});
]]

local EACH_TILE = cuda [[
    #pragma unroll 1
    for (u32 number = blockIdx.x; number < u32(work_tiles); number += gridDim.x) {
        const WorkTile work = scheduler[number];
        ${k_range}
        ${body}
    }
]]

---@class Tiles
---@field tile_m integer
---@field tile_n integer
---@field cluster_m integer? blocks of a cluster, one above the other
---@field cluster_n integer? and side by side
---@field band_rows integer? of the output, that a band spans; or columns, if clusters are wider than tall

local scheduler = { BAND_ROWS = 2048 } -- the usual `band_rows`

---Declares `scheduler`.
---@param plan Plan
---@param t Tiles
---@param rows string|integer
---@param columns Int that is known
---@param splits string? 1 unless given
---@return Code
function scheduler.declare(plan, t, rows, columns, splits)
    local m, n = t.cluster_m or 1, t.cluster_n or 1
    plan:include(SCHEDULER)

    -- On an H100, L2 serves up to a tenth more if consecutive clusters share the operand that they multicast.
    local sideways = t.band_rows ~= nil and n > m
    return DECLARATION {
        t = t, rows = rows, columns = columns, splits = splits or 1, m = m, n = n,
        band = expr.ceil_div(t.band_rows or 1, sideways and n * t.tile_n or m * t.tile_m), sideways = sideways,
    }
end

---A persistent block's loop, up to the kernel's argument `work_tiles`.
---@param k_range Text defines `k_tiles` for each `work`
---@return fun(body: Text): Code
function scheduler.each_tile(k_range)
    return function(body) return EACH_TILE { k_range = k_range, body = body } end
end

---The work tiles of one split of one plane, in whole clusters.
---@param t Tiles
---@param rows Int
---@param columns integer
---@return Int
function scheduler.count(t, rows, columns)
    local m, n = rawget(t, "cluster_m") or 1, rawget(t, "cluster_n") or 1 -- a config may stand for the tiles
    return expr.ceil_div(rows, m * t.tile_m) * (expr.ceil_div(columns, n * t.tile_n) * m * n)
end

return scheduler
