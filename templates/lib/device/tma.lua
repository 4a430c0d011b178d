-- The tensor memory accelerator (TMA), from sm_90. Tensor maps here have three dimensions, and a box starts at
-- [z, y, x]. A load counts its bytes on a Barrier. What lies outside the tensor comes as zeros, and counts too.
-- A multicast goes to the same place, and the same Barrier, in each of the `blocks`: a bit for each rank.
local cuda = require "lib.template"

---@type Primitive[]
return {
    {
        names = "prefetch_tensor_map",
        ptx = cuda [[
            __device__ __forceinline__ void prefetch_tensor_map(const TensorMap& map) {
                asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory");
            }
        ]],
        plain = cuda "inline void prefetch_tensor_map(const TensorMap&) {}",
    },
    {
        names = "plain_box",
        plain = cuda [[
            // Calls move(offset in the box, address) for each element that lies within the tensor.
            template <class Move>
            void plain_box(const void* box, const TensorMap& map, u32 z, u32 y, u32 x, Move move) {
                const u32 size = map.element_size, count = map.box[0] * map.box[1] * map.box[2];
                if (map.rank != 3) sim::fault("TMA takes a map of three dimensions");
                if (map.swizzle && map.box[0] * size != map.swizzle) sim::fault("a box is not as wide as its swizzle");
                if (shared_address(box) % (map.swizzle ? 8 * map.swizzle : 128)) sim::fault("a box is misaligned");
                sim::check_shared("a box", (const char*)box + count * size - 1, 1);
                for (u32 n = 0; n < count; n++) {
                    const u64 i = x + n % map.box[0], j = y + n / map.box[0] % map.box[1];
                    const u64 k = z + n / map.box[0] / map.box[1];
                    const u32 at = n * size ^ (map.swizzle ? n * size / 128 % (map.swizzle / 16) * 16 : 0);
                    if (i < map.shape[0] && j < map.shape[1] && k < map.shape[2])
                        move(at, map.base + i * size + j * map.byte_strides[1] + k * map.byte_strides[2]);
                }
            }
        ]],
    },
    {
        names = "tma_load tma_multicast",
        ptx = cuda [[
            // What is read only `once` is evicted from L2 first. Other loads take no hint: even evict_normal costs 2%.
            __device__ __forceinline__ u64 evict_first() {
                u64 policy;
                asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
                return policy;
            }
            __device__ __forceinline__ void tma_load(Barrier& full, void* to, const TensorMap& map, u32 z, u32 y, u32 x,
                                                     bool once = false) {
                const u32 box = shared_address(to), barrier = shared_address(&full);
                if (once)
                    asm volatile("cp.async.bulk.tensor.3d" OWN_SHARED ".global.mbarrier::complete_tx::bytes"
                                 ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
                                 :: "r"(box), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "l"(evict_first())
                                 : "memory");
                else
                    asm volatile("cp.async.bulk.tensor.3d" OWN_SHARED ".global.mbarrier::complete_tx::bytes "
                                 "[%0], [%1, {%2, %3, %4}], [%5];"
                                 :: "r"(box), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier) : "memory");
            }
            __device__ __forceinline__ void tma_multicast(Barrier& full, void* to, const TensorMap& map, u32 z, u32 y,
                                                          u32 x, u16 blocks, bool once = false) {
                const u32 box = shared_address(to), barrier = shared_address(&full);
                if (once)
                    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                                 ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
                                 :: "r"(box), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "h"(blocks),
                                    "l"(evict_first()) : "memory");
                else
                    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                                 ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
                                 :: "r"(box), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "h"(blocks) : "memory");
            }
        ]],
        plain = cuda [[
            inline void tma_multicast(Barrier& full, void* to, const TensorMap& map, u32 z, u32 y, u32 x, u16 blocks,
                                      bool = false) {
                const u32 bytes = map.box[0] * map.box[1] * map.box[2] * map.element_size;
                plain_deliver(full, to, bytes, blocks, [&](char* box) {
                    plain_box(to, map, z, y, x, [&](u32 at, const char* from) {
                        const u32 rounded = map.tf32 ? round_tf32(*(const u32*)from) : 0;
                        memcpy(box + at, map.tf32 ? (const char*)&rounded : from, map.element_size);
                    });
                });
            }
            inline void tma_load(Barrier& full, void* to, const TensorMap& map, u32 z, u32 y, u32 x, bool = false) {
                tma_multicast(full, to, map, z, y, x, 1 << cluster_rank());
            }
        ]],
    },
    {
        names = "bulk_load bulk_multicast",
        ptx = cuda [[
            // With no tensor map: plain bytes, all in multiples of 16.
            __device__ __forceinline__ void bulk_load(Barrier& full, void* to, const void* from, u32 bytes) {
                asm volatile("cp.async.bulk" OWN_SHARED ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                             :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&full)) : "memory");
            }
            __device__ __forceinline__ void bulk_multicast(Barrier& full, void* to, const void* from, u32 bytes,
                                                           u16 blocks) {
                asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                             "[%0], [%1], %2, [%3], %4;"
                             :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&full)), "h"(blocks)
                             : "memory");
            }
        ]],
        plain = cuda [[
            inline void bulk_multicast(Barrier& full, void* to, const void* from, u32 bytes, u16 blocks) {
                sim::check_access("a bulk copy", from, 16);
                sim::check_shared("a bulk copy", to, 16);
                plain_deliver(full, to, bytes, blocks, [=](char* carried) { memcpy(carried, from, bytes); });
            }
            inline void bulk_load(Barrier& full, void* to, const void* from, u32 bytes) {
                bulk_multicast(full, to, from, bytes, 1 << cluster_rank());
            }
        ]],
    },
    {
        names = "tma_store tma_store_commit tma_store_wait",
        ptx = cuda [[
            // Starts to store a box, less what lies outside the tensor. Its writers must have called fence_async.
            __device__ __forceinline__ void tma_store(const TensorMap& map, u32 z, u32 y, u32 x, const void* from) {
                asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                             :: "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(from)) : "memory");
            }
            __device__ __forceinline__ void tma_store_commit() {
                asm volatile("cp.async.bulk.commit_group;" ::: "memory");
            }
            // Waits until all but the last `pending` of this thread's groups have read their shared memory.
            template <int pending> __device__ __forceinline__ void tma_store_wait() {
                asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(pending) : "memory");
            }
        ]],
        plain = cuda [[
            inline void tma_store(const TensorMap& map, u32 z, u32 y, u32 x, const void* from) {
                if (sim::self->stores_started == sim::max_stores) sim::fault("too many TMA stores in flight");
                sim::self->stores[sim::self->stores_started++] = {&map, (const char*)from, z, y, x,
                                                                  sim::self->store_groups};
            }
            inline void tma_store_commit() { sim::self->store_groups++; }
            template <int pending> void tma_store_wait() {
                auto finish = [](const sim::Store& s) {
                    plain_box(s.from, *s.map, s.z, s.y, s.x,
                              [&](u32 at, char* to) { memcpy(to, s.from + at, s.map->element_size); });
                };
                sim::finish_groups(sim::self->stores, sim::self->stores_started, sim::self->store_groups, pending,
                                   finish);
            }
        ]],
    },
}
