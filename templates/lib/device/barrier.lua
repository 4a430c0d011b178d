-- Barriers in shared memory that count copies as well as threads (mbarrier), and the copy engine (TMA).
-- They need sm_90.
local cuda = require "lib.template"

---@type Primitive[]
return {
    {
        names = "Barrier",
        ptx = cuda [[
            // A phase ends when `count` arrivals have come and every bulk copy on the barrier has landed.
            struct Barrier {
                u64 state;

                // One thread calls this, and the block synchronises before any other use.
                __device__ __forceinline__ void init(u32 count) {
                    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n"
                                 "fence.proxy.async.shared::cta;" :: "r"(shared_address(this)), "r"(count) : "memory");
                }
                __device__ __forceinline__ void arrive() {
                    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(this)) : "memory");
                }
                // Returns at once, and arrives when all of this thread's copy_async so far have landed.
                __device__ __forceinline__ void arrive_after_copies() {
                    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                                 :: "r"(shared_address(this)) : "memory");
                }
                // Starts a copy from global to shared memory, all in multiples of 16 bytes. The thread must
                // still be due to arrive in this phase.
                __device__ __forceinline__ void copy_bulk(void* to, const void* from, u32 bytes) {
                    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;\n"
                                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                                 "[%0], [%1], %2, [%3];"
                                 :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(this))
                                 : "memory");
                }
                // Waits while the number of the current phase, from 0, has this parity.
                __device__ __forceinline__ void wait(u32 parity) {
                    asm volatile("{\n.reg .pred over;\n"
                                 "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
                                 "@!over bra again;\n}" :: "r"(shared_address(this)), "r"(parity) : "memory");
                }
            };
        ]],
        plain = cuda [[
            struct alignas(8) Barrier {
                u16 count, due, phase;

                void init(u32 arrivals) {
                    sim::check_shared("Barrier", this, 8);
                    count = due = arrivals, phase = 0;
                }
                void arrive() {
                    if (count == 0xffff) sim::fault("a Barrier is used before its init");
                    if (--due) return;
                    for (int t = 0; t < sim::self->block->count; t++)
                        sim::land_copies(sim::self->block->threads[t], [&](auto& c) { return c.barrier == this; });
                    due = count, phase++;
                    sim::release(this);
                }
                void arrive_after_copies() {
                    for (int i = sim::self->copies_landed; i < sim::self->copies_started; i++) {
                        sim::Copy& copy = sim::self->copies[i % sim::max_copies];
                        if (!copy.barrier) copy.barrier = this;
                    }
                    arrive();
                }
                void copy_bulk(void* to, const void* from, u32 bytes) {
                    sim::check_access("copy_bulk", from, 16);
                    sim::check_shared("copy_bulk", to, 16);
                    sim::check_shared("copy_bulk", (char*)to + bytes - 16, 16);
                    sim::Copy& copy = sim::start_copy(to, from, bytes);
                    copy.group = INT32_MAX, copy.barrier = this;
                }
                void wait(u32 parity) {
                    while (phase % 2 == parity) sim::wait_at("Barrier::wait", this);
                }
            };
        ]],
    },
    {
        names = "fence_async",
        ptx = cuda [[
            // Lets wgmma and bulk copies see the writes to shared memory that this thread has seen.
            __device__ __forceinline__ void fence_async() {
                asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            }
        ]],
        plain = cuda [[ inline void fence_async() {} ]],
    },
    {
        names = "copy_box",
        ptx = cuda [[
            // As Barrier::copy_bulk, for the box of a three-dimensional map that starts at [z, y, x]. All its
            // `bytes` are written, with zeros for what lies outside the tensor.
            __device__ __forceinline__ void copy_box(Barrier& barrier, void* to, const TensorMap& map, u32 z, u32 y,
                                                     u32 x, u32 bytes) {
                asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;\n"
                             "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                             "[%2], [%3, {%4, %5, %6}], [%0];"
                             :: "r"(shared_address(&barrier)), "r"(bytes), "r"(shared_address(to)), "l"(&map),
                                "r"(x), "r"(y), "r"(z) : "memory");
            }
        ]],
        plain = cuda [[
            inline void copy_box(Barrier& barrier, void* to, const TensorMap& map, u32 z, u32 y, u32 x, u32 bytes) {
                const u32 size = map.element_size, count = map.box[0] * map.box[1] * map.box[2];
                if (map.rank != 3 || bytes != count * size) sim::fault("copy_box of %u bytes does not fit its map", bytes);
                if (map.swizzle && map.box[0] * size != map.swizzle) sim::fault("a box is not as wide as its swizzle");
                if (shared_address(to) % (map.swizzle ? 8 * map.swizzle : 128)) sim::fault("misaligned copy_box");
                barrier.copy_bulk(to, nullptr, bytes);
                char* const box = sim::own_last_copy();
                for (u32 n = 0; n < count; n++) {
                    const u64 i = x + n % map.box[0], j = y + n / map.box[0] % map.box[1];
                    const u64 k = z + n / map.box[0] / map.box[1];
                    const u32 at = n * size ^ (map.swizzle ? n * size / 128 % (map.swizzle / 16) * 16 : 0);
                    if (i < map.shape[0] && j < map.shape[1] && k < map.shape[2])
                        memcpy(box + at, map.base + i * size + j * map.byte_strides[1] + k * map.byte_strides[2], size);
                }
            }
        ]],
    },
}
