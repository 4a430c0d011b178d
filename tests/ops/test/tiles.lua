-- Copies a matrix through a tensor map, in clusters of two blocks, with a primitive of its own.
local cuda = require "lib.template"
local expr = require "lib.expr"

local FETCH_BOX = {
    ptx = cuda [[
        __device__ void fetch_box(char* to, const TensorMap& map, int column, int row, u32 bytes) {
            const u32 barrier = shared_address(to + bytes);
            asm volatile("{ .reg .pred done;\n"
                         "mbarrier.init.shared.b64 [%0], 1;\n"
                         "fence.proxy.async.shared::cta;\n"
                         "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;\n"
                         "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         " [%2], [%3, {%4, %5}], [%0];\n"
                         "again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0;\n"
                         "@!done bra again; }"
                         :: "r"(barrier), "r"(bytes), "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row)
                         : "memory");
        }
        __device__ u32 cluster_size() {
            u32 blocks;
            asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
            return blocks;
        }
    ]],
    plain = cuda [[
        void fetch_box(char* to, const TensorMap& map, int column, int row, u32 bytes) {
            memset(to, 0, bytes);
            for (u32 r = 0; r < map.box[1] && row + r < map.shape[1]; r++)
                memcpy(to + r * map.box[0] * map.element_size,
                       map.base + (row + r) * map.byte_strides[1] + column * map.element_size,
                       map.box[0] * map.element_size);
        }
        u32 cluster_size() { return sim::self->block->launch->cluster.volume(); }
    ]],
}

return require "test.common" {
    dims = { { "R", dynamic = true, default = 21 } },
    tensors = {
        { "x", shape = "R, 16", dtype = "f32", strided = true, vector = true },
        { "y", shape = "R, 16", dtype = "f32", role = "out" },
    },
    plan = function(plan, p)
        plan:include(FETCH_BOX)
        plan:tensor_map("x_map", { of = "x", shape = { p.R, 16 }, strides = { p.x_stride0, 1 }, box = { 4, 8 } })
        plan:kernel {
            name = "copy_boxes", grid = { 2, expr.ceil_div(p.R, 4) }, cluster = 2, block = 32, shared = 128 + 8,
            body = cuda [[
                if (threadIdx.x == 0) fetch_box(shared_memory(), x_map, 8 * blockIdx.x, 4 * blockIdx.y, 128);
                sync_block();
                const i64 row = 4 * blockIdx.y + threadIdx.x / 8;
                const f32 value = ((f32*)shared_memory())[threadIdx.x];
                if (row < R) y[16 * row + 8 * blockIdx.x + threadIdx.x % 8] = value * cluster_size();
            ]],
        }
    end,
    reference = function(plan)
        plan:loop { name = "twice", over = { "r < R", "c < 16" }, body = "y(r, c) = 2 * x(r, c);" }
    end,
    sample = function(plan) plan:noise("x", -1, 1) end,
}
