-- The voxels of a frame by open addressing. A slot holds the number of an item, such as a row of coords, and a probe
-- compares whole coordinates, so there is no packed key for a large one to overflow. The bits that the number leaves
-- free hold a tag from the hash, by which a probe passes other voxels without reading their coordinates.
local cuda = require "lib.template"
local expr = require "lib.expr"
local voxel = require "conv.voxel"

local TABLE = cuda [[
    constexpr u32 vacant = ~0u;

    // The voxel of an item. One with a negative batch stays out of the table.
    __device__ __forceinline__ Voxel key_of(const i32* coords, u32 item) {
        ${key}
    }

    struct HashTable {
        const i32* coords;
        u32 *slots, last_slot, item_mask;

        // Where a search stands, and what it has read there.
        struct Probe {
            u32 slot, tag, content;
        };

        // The hash that the voxels of a column share.
        static __device__ __forceinline__ u64 column(i32 batch, i32 x, i32 y) {
            return mix((u64(u32(x)) << 32 | u32(y)) + (u32(batch) + 1u) * 0x9e3779b97f4a7c15ull);
        }

        // Eight voxels of a column get adjacent slots, so its taps share a sector.
        __device__ __forceinline__ Probe home(u64 column, u32 z) const {
            const u64 hash = column * ((z >> 3) + 1);
            return {(u32(hash >> 32) + z) & last_slot, (u32(hash) + z * 0x9e3779b9u) & ~item_mask};
        }

        __device__ __forceinline__ void step(Probe& probe) const {
            probe.slot = (probe.slot + 1) & last_slot;
            probe.content = slots[probe.slot];
        }

        // Goes on to a slot that is vacant or has the probe's tag, and gives `vacant` or its item.
        __device__ __forceinline__ u32 candidate(Probe& probe) const {
            while (probe.content != vacant && (probe.content ^ probe.tag) > item_mask) step(probe);
            return probe.content == vacant ? vacant : probe.content & item_mask;
        }

        // The lowest item with each key of a column, or `vacant`. The searches go abreast, so their loads overlap.
        template <int count>
        __device__ __forceinline__ void look_up(u64 column, const Voxel (&keys)[count], u32 (&items)[count]) const {
            Probe probes[count];
            Voxel found[count];
            #pragma unroll
            for (int i = 0; i < count; i++) {
                probes[i] = home(column, keys[i].z);
                probes[i].content = keys[i].batch < 0 ? vacant : slots[probes[i].slot];
            }
            #pragma unroll
            for (int i = 0; i < count; i++) items[i] = candidate(probes[i]);
            #pragma unroll
            for (int i = 0; i < count; i++) found[i] = items[i] == vacant ? keys[i] : key_of(coords, items[i]);
            #pragma unroll
            for (int i = 0; i < count; i++) {
                while (!(found[i] == keys[i])) {  // another voxel has the same tag
                    step(probes[i]);
                    items[i] = candidate(probes[i]);
                    found[i] = items[i] == vacant ? keys[i] : key_of(coords, items[i]);
                }
            }
        }

        // The lowest item that has the voxel of this one.
        __device__ __forceinline__ u32 lowest(u32 item) const {
            u32 items[1];
            const Voxel key = key_of(coords, item);
            look_up<1>(column(key.batch, key.x, key.y), {key}, items);
            return items[0];
        }
    };
]]

local INSERT = cuda [[
    await_previous();
    let_next_start();

    // A thread inserts an item, by linear probing.
    const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (row >= N) return;
    const u32 item = ${item};
    const Voxel voxel = key_of(${coords}, item);
    ${screen}
    if (voxel.batch < 0) return;
    const HashTable table = ${table};
    const auto home = table.home(table.column(voxel.batch, voxel.x, voxel.y), voxel.z);
    for (u32 slot = home.slot;; slot = (slot + 1) & table.last_slot) {
        const u32 content = atomic_compare_swap(&slots[slot], vacant, home.tag | item), owner = content ^ home.tag;
        if (content == vacant) return;
        if (owner <= table.item_mask && key_of(${coords}, owner) == voxel) {
            atomic_min(&slots[slot], home.tag | item);  // repeated: the lowest item wins, in any order of arrival
            ${on_repeat}
            return;
        }
    }
]]

local hash_table = {}

---@type Space
hash_table.space = {
    version = 1,
    knobs = {
        { "block", { 256, 128, 512 }, doc = "threads" },
        { "slack", { 8, 4, 16, 2 }, doc = "the least slots for each voxel" },
    },
}

---For an op that is not worth a search.
---@type Config
hash_table.USUAL = { block = 256, slack = 8 }

---@class Items By default, the N rows of `coords`.
---@field coords string? a buffer in place of that tensor
---@field key Text? the body of key_of
---@field planes integer? items of each row
---@field item string? the number of that of `row` in the plane blockIdx.y. Such items have no tags
---@field distinct Int? a bound on their voxels, if that is not N
---@field screen Text? statements that may turn `voxel` away
---@field on_repeat Text?

---A HashTable, in CUDA.
---@param coords string? as in Items
---@return string
function hash_table.cuda(coords)
    return ("HashTable{%s, slots, u32(last_slot), u32(item_mask)}"):format(coords or "coords")
end

---Fills the buffer `slots`, and defines HashTable and key_of.
---@param plan Plan
---@param c Config
---@param items Items
function hash_table.insert(plan, c, items)
    local p = plan.p
    local slots = expr.min(expr.ceil_pow2((items.distinct or p.N) * c.slack), 1 << 32) -- always more than the voxels
    plan:include(voxel.VOXEL)
    plan:include(TABLE { key = items.key or ("return %s(coords, item);"):format(voxel.reader(p.tensors.coords)) })
    plan:buffer("slots", "u32", slots)
    plan:argument("last_slot", slots - 1)
    -- No row's number is all ones, so a filled slot never reads as `vacant`.
    plan:argument("item_mask", items.item and (1 << 32) - 1 or expr.ceil_pow2(p.N + 1) - 1)
    plan:fill("slots", 0xff)
    plan:kernel {
        name = "conv_insert",
        grid = { expr.ceil_div(p.N, c.block), items.planes or 1 },
        block = c.block,
        body = INSERT {
            coords = items.coords or "coords", item = items.item or "row", screen = items.screen or {},
            on_repeat = items.on_repeat or {}, table = hash_table.cuda(items.coords),
        },
    }
end

---The lowest item that has the voxel of an item, in CUDA.
---@param item string
---@param coords string? as in Items
---@return string
function hash_table.lowest(item, coords) return ("%s.lowest(%s)"):format(hash_table.cuda(coords), item) end

return hash_table
