-- A main loop's tiles by TMA: loads, which the blocks of a cluster may share by multicast, and the staged store.
local cuda = require "lib.template"
local matrix = require "lib.gemm.matrix"

local TILES = cuda [[
    // Loads a tile, a box for each panel, from [z, y, x] on. A panel spans so many `columns`.
    template <class Tile, u32 columns>
    __device__ __forceinline__ void load_tile(Barrier& full, char* to, const TensorMap& map, u32 z, u32 y, u32 x,
                                              bool once) {
        #pragma unroll
        for (u32 panel = 0; panel < Tile::count; panel++)
            tma_load(full, to + panel * Tile::panel_bytes, map, z, y, x + panel * columns, once);
    }

    // So many `blocks` of a cluster, `stride` ranks apart, need this tile. They take turns to multicast its boxes.
    template <class Tile, u32 columns, u32 box_rows, u32 blocks, u32 stride>
    __device__ __forceinline__ void multicast_tile(Barrier& full, char* to, const TensorMap& map, u32 z, u32 y, u32 x,
                                                   bool once) {
        constexpr u32 per_panel = Tile::rows / box_rows, boxes = Tile::count * per_panel;
        constexpr u32 pattern = ((1 << blocks * stride) - 1) / ((1 << stride) - 1);
        const u32 turn = cluster_rank() / stride % blocks, mask = pattern << (cluster_rank() - turn * stride);
        #pragma unroll
        for (u32 first = 0; first < boxes; first += blocks) {
            const u32 box = first + turn;
            if (boxes % blocks == 0 || box < boxes)
                tma_multicast(full, to + box * box_rows * Tile::row_bytes, map, z, y + box % per_panel * box_rows,
                              x + box / per_panel * columns, mask, once);
        }
    }

    // Each block of a cluster multicasts half of a tile whose bytes lie in global memory as they do in shared.
    __device__ __forceinline__ void multicast_bytes(Barrier& full, char* to, const char* from, u32 bytes) {
        const u32 half = cluster_rank() * (bytes / 2);
        bulk_multicast(full, to + half, from + half, bytes / 2, 0b11);
    }
]]

local STORE = cuda [[
    // A warp stores its 16 rows by TMA, in boxes 128 bytes wide. They take turns in its `buffers` of shared memory, so
    // that the warp can go on to its next tile while they leave.
    template <class T, u32 buffers> struct TmaStore {
        static constexpr u32 columns = 128 / sizeof(T), box_bytes = 16 * 128;
        const TensorMap& map;
        char* memory;
        u32 buffer = 0;

        // Takes an Accumulator's n-th vector. Every lane calls it for each, in order.
        template <u32 count>
        __device__ __forceinline__ void put(u32 n, u32 plane, u32 first_row, u32 first_column,
                                            const f32 (&values)[count]) {
            constexpr u32 per_box = columns / (2 * count), step = count < 16 / sizeof(T) ? count : 16 / sizeof(T);
            const u32 lane = threadIdx.x % 32, row = lane / 4 + n % 2 * 8;
            const u32 column = (n % per_box / 2 * 4 + lane % 4) * count;
            char* const box = memory + buffer * box_bytes;
            if (n % per_box == 0) tma_store_wait<buffers - 1>(), sync_warp();
            #pragma unroll
            for (u32 i = 0; i < count; i += step)
                store(box + swizzle<128>(row, (column + i) * sizeof(T)), round_vector<T, step>(values + i));
            if (n % per_box < per_box - 1) return;
            fence_async(), sync_warp();
            if (lane == 0) tma_store(map, plane, first_row, first_column + n / per_box * columns, box);
            tma_store_commit();
            if (++buffer == buffers) buffer = 0;
        }
    };
]]

local LOAD = cuda [[
    ${call}<${tile}, ${columns}${sharing}>(full, ${side}_stage, ${side}_map, ${plane}, ${y}, ${x}, ${once});
]]

local tma = { BOX_BYTES = 16 * 128, store = STORE }

---@class TmaSource Where a main loop's tile comes from. The last two are CUDA.
---@field matrix Matrix
---@field exact boolean? f32 is not to be rounded to tf32
---@field plane string?
---@field once string|boolean|nil whether no other block reads it

---The tallest boxes, in whole periods of the swizzle, that give the blocks equal shares. Failing that, the most.
local function box_rows(tile, blocks)
    local tallest = tile.rows
    for parts = 1, blocks do
        if tile.rows % (8 * parts) == 0 then tallest = tile.rows // parts end
        if tallest * parts == tile.rows and tile.panels * parts % blocks == 0 then break end
    end
    return tallest
end

---Declares the tensor map `a_map` or `b_map`.
---@param plan Plan
---@param s Mainloop
---@param side "a"|"b"
---@param from TmaSource
---@return Code load for the main loop's `load`, where `k` is the tile's first
function tma.load(plan, s, side, from)
    local tile, m = s[side], from.matrix
    local blocks, stride = side == "a" and s.cluster_n or s.cluster_m, side == "a" and s.cluster_m or 1
    local rows = box_rows(tile, blocks)
    local mn = side == "a" and "work.row" or "work.column"
    plan:include(require "lib.gemm.tile")
    plan:include(TILES)
    matrix.tensor_map(plan, side .. "_map", m, {
        rows = rows, row_bytes = 128, tf32 = s.unit == "tf32" and not from.exact,
    })
    local plane, y = from.plane or (m.planes == 1 and 0 or "work.plane"), tile.major == "k" and mn or "k"
    return LOAD {
        call = blocks > 1 and "multicast_tile" or "load_tile", tile = "Tile" .. side:upper(), columns = 128 // m.size,
        sharing = blocks > 1 and (", %d, %d, %d"):format(rows, blocks, stride) or "",
        side = side, once = from.once or false, plane = m.interleaved and mn .. " / 2" or plane,
        y = m.interleaved and 0 or y, x = tile.major == "k" and "k" or mn,
    }
end

---A statement that loads bytes which `blocks` of a cluster all need.
---@param plan Plan
---@param blocks integer
---@param arguments string `full`, where to, where from, and how many
---@return string
function tma.load_bytes(plan, blocks, arguments)
    assert(blocks <= 2, "only a pair of blocks can share bytes")
    plan:include(require "lib.gemm.tile")
    plan:include(TILES)
    return ("%s(%s);"):format(blocks > 1 and "multicast_bytes" or "bulk_load", arguments)
end

return tma
