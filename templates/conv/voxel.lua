-- A row of coordinates in CUDA: a Voxel in kernels, and a Point in references.
local cuda = require "lib.template"

local voxel = {}

voxel.VOXEL = cuda [[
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
    };
]]

voxel.POINT = cuda [[
    struct Point {
        i64 at[4];  // batch, x, y, z
        template <int width> static __device__ Point read(View<const i32, 2> rows, i64 row) {
            return {{width == 4 ? rows(row, 0) : 0, rows(row, width - 3), rows(row, width - 2), rows(row, width - 1)}};
        }
    };
]]

---The function that reads a row of a tensor of coordinates as a Voxel.
---@param tensor Tensor
---@return string
function voxel.reader(tensor) return ("Voxel::read<%d, %d>"):format(tensor.shape[2], tensor.width) end

return voxel
