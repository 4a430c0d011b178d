-- Exclusive prefix sums of u32: over a warp, over a block, and along the rows of an array.
local cuda = require "lib.template"

local scan = {}

scan.code = cuda [[
    // The sum of the values of the lanes before this one.
    __device__ __forceinline__ u32 warp_scan(u32 value) {
        const u32 lane = threadIdx.x % 32;
        u32 sum = value;
        #pragma unroll
        for (u32 reach = 1; reach < 32; reach *= 2) {
            const u32 earlier = warp_shuffle(sum, lane - reach);
            if (lane >= reach) sum += earlier;
        }
        return sum - value;
    }

    struct Scan {
        u32 before, total;
    };

    // `scratch` is 32 words of shared memory, which are free again on return.
    __device__ __forceinline__ Scan block_scan(u32 value, u32* scratch) {
        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, before = warp_scan(value);
        if (lane == 31) scratch[warp] = before + value;
        sync_block();
        const u32 of_warp = lane < blockDim.x / 32 ? scratch[lane] : 0;
        sync_block();
        return {before + warp_sum(lane < warp ? of_warp : 0), warp_sum(of_warp)};
    }
]]

local ROWS = cuda [[
    await_previous();
    const i64 length = ${length};
    u32* const row = ${array} + blockIdx.x * (length + 1);
    u32 total = 0;
    for (i64 first = 0; first < length; first += blockDim.x) {
        const i64 i = first + threadIdx.x;
        const Scan scan = block_scan(i < length ? row[i] : 0, (u32*)shared_memory());
        if (i < length) row[i] = total + scan.before;
        total += scan.total;
    }
    if (threadIdx.x == 0) row[length] = total;
]]

---Scans each row of an array in place, with a block for each. A row has `length` counts, and then a
---word that receives their total.
---@param plan Plan
---@param spec {name: string, array: string, rows: Int, length: string} `array` and `length` are CUDA
function scan.rows(plan, spec)
    plan:include(scan.code)
    plan:kernel { name = spec.name, grid = spec.rows, block = 512, shared = 32 * 4, body = ROWS(spec) }
end

return scan
