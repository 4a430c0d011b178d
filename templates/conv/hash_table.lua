-- conv.neighbors by open addressing. A slot holds only a row of coords, and a probe compares whole
-- coordinates, so there is no packed key for a large one to overflow.
local cuda = require "lib.template"
local expr = require "lib.expr"

local TABLE = cuda [[
    struct Voxel {
        i32 batch, x, y, z;

        template <int width, int vector> static __device__ __forceinline__ Voxel read(const i32* rows, i64 row) {
            i32 at[4] = {};
            #pragma unroll
            for (int d = 0; d < width; d += vector) {
                const auto part = load<Vector<i32, vector>>(rows + row * width + d);
                #pragma unroll
                for (int i = 0; i < vector; i++) at[4 - width + d + i] = part[i];
            }
            return {at[0], at[1], at[2], at[3]};
        }

        __device__ __forceinline__ bool operator==(Voxel v) const {
            return ((batch ^ v.batch) | (x ^ v.x) | (y ^ v.y) | (z ^ v.z)) == 0;
        }

        // The first slot to probe. A column of voxels gets adjacent slots, so its taps share a sector.
        __device__ __forceinline__ u32 home(u32 last_slot) const {
            const u64 column = mix(u64(u32(x)) << 32 | u32(y)) + (u64(u32(batch)) << 32 | u32(z) >> 3);
            return (u32(mix(column)) + u32(z)) & last_slot;
        }
    };

    constexpr u32 vacant = ~0u;
]]

local INSERT = cuda [[
    const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (row >= N) return;
    const Voxel voxel = ${read_input}(coords, row);
    if (voxel.batch < 0) return;
    for (u32 slot = voxel.home(last_slot);; slot = (slot + 1) & last_slot) {
        const u32 owner = atomic_compare_swap(&slots[slot], vacant, u32(row));
        if (owner == vacant) return;
        if (${read_input}(coords, owner) == voxel) {  // repeated: the lowest row wins, in any order of arrival
            atomic_min(&slots[slot], u32(row));
            return;
        }
    }
]]

local LOOK_UP = cuda [[
    // A thread for each entry of the map, so that its stores coalesce.
    constexpr int kx = ${p.kernel.1}, ky = ${p.kernel.2}, kz = ${p.kernel.3}, taps = kx * ky * kz;
    const i64 entry = i64(blockIdx.x) * blockDim.x + threadIdx.x, row = entry / taps;
    if (row >= ${rows}) return;
    const int tap = entry % taps;
    const Voxel centre = ${read_output}(${output_coords}, row);
    const i64 x = i64(centre.x) * ${p.stride.1} + (tap / (ky * kz) - (kx - 1) / 2) * ${p.dilation.1};
    const i64 y = i64(centre.y) * ${p.stride.2} + (tap / kz % ky - (ky - 1) / 2) * ${p.dilation.2};
    const i64 z = i64(centre.z) * ${p.stride.3} + (tap % kz - (kz - 1) / 2) * ${p.dilation.3};
    const Voxel wanted{centre.batch, i32(x), i32(y), i32(z)};

    u32 owner = vacant;
    if (wanted.batch >= 0 && wanted.x == x && wanted.y == y && wanted.z == z) {
        for (u32 slot = wanted.home(last_slot);; slot = (slot + 1) & last_slot) {
            owner = slots[slot];
            if (owner == vacant || ${read_input}(coords, owner) == wanted) break;
        }
    }
    neighbor[entry] = i32(owner);
]]

local strategy = {}

---@type Space
strategy.space = {
    version = 1,
    knobs = {
        { "block", { 256, 128, 512 }, doc = "threads" },
        { "slack", { 8, 4, 16, 2 }, doc = "the least slots for each voxel" },
    },
}

local function reader(tensor) return ("Voxel::read<%d, %d>"):format(tensor.shape[2], tensor.align // tensor.size) end

---@param plan Plan
---@param p Problem
---@param c Config
function strategy.plan(plan, p, c)
    local output = p.has.out_coords and p.tensors.out_coords or p.tensors.coords
    local holes = {
        p = p, rows = tostring(output.shape[1]), output_coords = output.name,
        read_input = reader(p.tensors.coords), read_output = reader(output),
    }
    local slots = expr.min(expr.ceil_pow2(p.N * c.slack), 1 << 32) -- always more than N
    plan:include(TABLE)
    plan:buffer("slots", "u32", slots)
    plan:argument("last_slot", slots - 1)
    plan:fill("slots", 0xff)
    plan:kernel { name = "conv_insert", grid = expr.ceil_div(p.N, c.block), block = c.block, body = INSERT(holes) }
    plan:kernel {
        name = "conv_look_up",
        grid = expr.ceil_div(expr.product(p.tensors.neighbor.shape), c.block),
        block = c.block,
        body = LOOK_UP(holes),
    }
end

return strategy
