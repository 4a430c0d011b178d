-- Tensor cores, by warpgroup: wgmma, on sm_90a alone. Four warps multiply 64 rows by up to 256 columns,
-- a step of K (32 bytes) at a time. Warp w has rows 16w to 16w + 15, as the fragments of mma.lua side by side.
--
--     wgmma_begin(sums);  wgmma_f16_n128<false>(sums, a, b);  ...  wgmma_end(sums);
local cuda = require "lib.template"

local primitives = {
    {
        names = "describe_tile",
        both = cuda [[
            // A descriptor of an operand in shared memory, in rows of 64 or 128 bytes with the swizzle of
            // that width. It starts a multiple of 8 rows from a 1024-byte boundary, plus any steps of K.
            // Where the rows run across K, the next 128 bytes of each lie `panel_bytes` on.
            template <u32 row_bytes, u32 panel_bytes = 16>
            __device__ __forceinline__ u64 describe_tile(const void* at) {
                static_assert(row_bytes == 64 || row_bytes == 128);
                return u64(128 / row_bytes) << 62 | u64(8 * row_bytes / 16) << 32 |
                       (panel_bytes / 16 << 16 | shared_address(at) % (1 << 18) / 16);
            }
        ]],
    },
    {
        names = "pin wgmma_begin wgmma_end",
        ptx = cuda [[
            // Keeps the compiler from moving any use of these registers past this point.
            template <int across> __device__ __forceinline__ void pin(f32 (&sums)[across][4]) {
                #pragma unroll
                for (int i = 0; i < 4 * across; i++) asm volatile("" : "+f"(sums[i / 4][i % 4]) :: "memory");
            }
            template <int steps> __device__ __forceinline__ void pin(u32 (&words)[steps][4]) {
                #pragma unroll
                for (int i = 0; i < 4 * steps; i++) asm volatile("" : "+r"(words[i / 4][i % 4]) :: "memory");
            }
            template <int across> __device__ __forceinline__ void wgmma_begin(f32 (&sums)[across][4]) {
                pin(sums);
                asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
            }
            // Waits for the products, and so for the last read of their operands.
            template <int across> __device__ __forceinline__ void wgmma_end(f32 (&sums)[across][4]) {
                asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
                pin(sums);
            }
        ]],
        plain = cuda [[
            template <class Registers> void pin(Registers&) {}
            template <class Sums> void wgmma_begin(Sums&) {
                sim::collective("wgmma_begin", 0, [](int**) {});
            }
            template <class Sums> void wgmma_end(Sums&) {
                const sim::Product* const products = sim::self->products;
                for (int i = 0; i < sim::self->products_started; i++) products[i].finish(products[i]);
                sim::self->products_started = 0;
                sim::collective("wgmma_end", 0, [](int**) {});
            }
        ]],
    },
    {
        names = "plain_wgmma",
        plain = cuda [[
            template <class T> f32 operand(const void* at) {  // an f32 is read as tf32
                return bit_cast<f32>(bit_cast<u32>(f32(load<T>(at))) & ~0x1fffu);
            }

            // One step of K of a row of a described operand.
            template <class T, bool transposed> void read_described(f32* into, u64 descriptor, u32 row) {
                auto field = [=](int bit) { return u32(descriptor >> bit) % (1 << 14) * 16; };
                const u32 row_bytes = 128 / (descriptor >> 62), panel_bytes = field(16), eight_rows = field(32);
                for (u32 k = 0; k < 32 / sizeof(T); k++) {
                    const u32 line = transposed ? k : row, byte = (transposed ? row : k) * sizeof(T);
                    u32 at = field(0) + line / 8 * eight_rows + line % 8 * row_bytes;
                    at += byte / 128 * panel_bytes + byte % 128;
                    at ^= at / 128 % (row_bytes / 16) * 16;
                    into[k] = operand<T>(sim::shared_memory() + at);
                }
            }

            template <class T, bool transposed, int columns, bool b_transposed>
            void finish_wgmma(const sim::Product& product) {
                const u32 lane = threadIdx.x % 32, first_row = threadIdx.x % 128 / 32 * 16 + lane / 4;
                f32 rows[2][16], column[16];
                for (int r = 0; r < 2; r++) {
                    if (product.a) read_described<T, transposed>(rows[r], product.a, first_row + 8 * r);
                    else for (u32 k = 0; k < 32 / sizeof(T); k++) rows[r][k] = operand<T>((T*)product.rows[r] + k);
                }
                for (int c = 0; c < columns / 4; c++) {
                    read_described<T, b_transposed>(column, product.b, c / 2 * 8 + lane % 4 * 2 + c % 2);
                    for (int r = 0; r < 2; r++) {
                        f64 sum = product.sums[c / 2 * 4 + 2 * r + c % 2];
                        for (u32 k = 0; k < 32 / sizeof(T); k++) sum += f64(rows[r][k]) * column[k];
                        product.sums[c / 2 * 4 + 2 * r + c % 2] = f32(sum);
                    }
                }
            }

            template <class T, bool transposed, int columns, bool b_transposed = false>
            void plain_wgmma(f32* sums, u64 a, const u32* words, u64 b) {
                if (sim::self->products_started == sim::max_products) sim::fault("too many wgmma in flight");
                sim::Product& product = sim::self->products[sim::self->products_started++];
                product = {finish_wgmma<T, transposed, columns, b_transposed>, sums, a, b};
                if (words) sim::settle_reads();  // which they are taken to come from
                struct Lane { sim::Product* product; const u32* words; };
                if (words) sim::collective("wgmma", Lane{&product, words}, [](Lane** lanes) {
                    for (int l = 0; l < 32; l++)
                        for (int r = 0; r < 2; r++)
                            for (int k = 0; k < 8; k++)
                                lanes[l]->product->rows[r][k] = lanes[l / 4 * 4 + k % 4]->words[k / 4 * 2 + r];
                });
            }
        ]],
    },
}

local HALVES = {
    ptx = cuda [[
        // sums += a * b'. The rows of a tile that is `transposed` run across K.
        template <bool transposed, bool b_transposed = transposed>
        __device__ __forceinline__ void ${name}(f32 (&sums)[${across}][4], u64 a, u64 b) {
            asm volatile("wgmma.mma_async.sync.aligned.m64n${columns}k16.f32.${type}.${type} {"
                         ${places}
                         "}, ${next.1}, ${next.2}, 1, 1, 1, ${next.3}, ${next.4};"
                         : ${operands}
                         : "l"(a), "l"(b), "n"(int(transposed)), "n"(int(b_transposed)));
        }
    ]],
    plain = cuda [[
        template <bool transposed, bool b_transposed = transposed>
        void ${name}(f32 (&sums)[${across}][4], u64 a, u64 b) {
            plain_wgmma<${type}, transposed, ${columns}, b_transposed>(*sums, a, nullptr, b);
        }
    ]],
}

local TF32 = {
    ptx = cuda [[
        // sums += a * b', with a in registers as for mma, where it can be rounded.
        __device__ __forceinline__ void ${name}(f32 (&sums)[${across}][4], const u32 (&a)[4], u64 b) {
            asm volatile("wgmma.mma_async.sync.aligned.m64n${columns}k8.f32.tf32.tf32 {"
                         ${places}
                         "}, {${next.1}, ${next.2}, ${next.3}, ${next.4}}, ${next.5}, 1, 1, 1;"
                         : ${operands}
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
        }
    ]],
    plain = cuda [[
        inline void ${name}(f32 (&sums)[${across}][4], const u32 (&a)[4], u64 b) {
            plain_wgmma<f32, false, ${columns}>(*sums, 0, a, b);
        }
    ]],
}

local HALVES_IN_REGISTERS = {
    ptx = cuda [[
        // sums += a * b', with a in registers as for mma.
        __device__ __forceinline__ void ${name}(f32 (&sums)[${across}][4], const u32 (&a)[4], u64 b) {
            asm volatile("wgmma.mma_async.sync.aligned.m64n${columns}k16.f32.${type}.${type} {"
                         ${places}
                         "}, {${next.1}, ${next.2}, ${next.3}, ${next.4}}, ${next.5}, 1, 1, 1, 0;"
                         : ${operands}
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
        }
    ]],
    plain = cuda [[
        inline void ${name}(f32 (&sums)[${across}][4], const u32 (&a)[4], u64 b) {
            plain_wgmma<${type}, false, ${columns}>(*sums, 0, a, b);
        }
    ]],
}

---The instruction spells out every register, so each width is a primitive of its own.
local function add_wgmma(type, columns, bodies, suffix)
    local across, places, operands, next = columns // 8, {}, {}, {}
    for j = 0, across - 1 do
        local comma = j < across - 1 and "," or ""
        local fragment = ('"+f"(sums[#][0]), "+f"(sums[#][1]), "+f"(sums[#][2]), "+f"(sums[#][3])'):gsub("#", j)
        places[j + 1] = ('"%%%d, %%%d, %%%d, %%%d%s"'):format(4 * j, 4 * j + 1, 4 * j + 2, 4 * j + 3, comma)
        operands[j + 1] = fragment .. comma
    end
    for i = 1, 5 do
        next[i] = "%" .. 4 * across + i - 1
    end
    local holes = {
        name = ("wgmma_%s_n%d%s"):format(type, columns, suffix), type = type, columns = columns, across = across,
        places = places, operands = operands, next = next,
    }
    primitives[#primitives + 1] = { names = holes.name, ptx = bodies.ptx(holes), plain = bodies.plain(holes) }
end

for _, type in ipairs { "f16", "bf16", "tf32" } do
    for _, columns in ipairs { 16, 32, 64, 128, 256 } do
        add_wgmma(type, columns, type == "tf32" and TF32 or HALVES, "")
        if type ~= "tf32" then add_wgmma(type, columns, HALVES_IN_REGISTERS, "_held") end
    end
end

primitives[#primitives + 1] = {
    names = "wgmma_continue wgmma_overlap",
    ptx = cuda [[
        // In place of wgmma_begin, while products may be under way: their sums must not be pinned.
        __device__ __forceinline__ void wgmma_continue() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
        // In place of wgmma_end: waits only for the products that were started before the last wgmma_overlap.
        __device__ __forceinline__ void wgmma_overlap() {
            asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
        }
    ]],
    plain = cuda [[
        inline void wgmma_continue() { sim::collective("wgmma_continue", 0, [](int**) {}); }
        inline void wgmma_overlap() {
            int pending = 0;
            for (int i = 0; i < sim::self->products_started; i++) {
                sim::Product product = sim::self->products[i];
                if (product.committed) product.finish(product);
                else product.committed = true, sim::self->products[pending++] = product;
            }
            sim::self->products_started = pending;
            sim::collective("wgmma_overlap", 0, [](int**) {});
        }
    ]],
}

primitives[#primitives + 1] = {
    names = "give_registers take_registers",
    ptx = cuda [[
        // A whole warpgroup lowers or raises the registers of its threads to `count`, a multiple of 8 from 24.
        // What one takes, others of the block must give. The kernel must state `resident`.
        template <u32 count> __device__ __forceinline__ void give_registers() {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(count));
        }
        template <u32 count> __device__ __forceinline__ void take_registers() {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(count));
        }
    ]],
    plain = cuda [[
        template <u32 count> void give_registers() { sim::collective("give_registers", 0, [](int**) {}); }
        template <u32 count> void take_registers() { sim::collective("take_registers", 0, [](int**) {}); }
    ]],
}

---@type Primitive[]
return primitives
