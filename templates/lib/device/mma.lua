-- Tensor cores, by warp: ldmatrix and mma.sync.
--
-- In bytes, every operand type has one geometry. A step of K is 32 bytes: 16 halves or 8 tf32.
-- With g = lane / 4 and t = lane % 4, a lane holds the word at byte 4t of
--     a[0]: row g, first 16 bytes     a[1]: row g + 8, first 16 bytes     b[0]: column g, first 16
--     a[2]: row g, last 16 bytes      a[3]: row g + 8, last 16 bytes      b[1]: column g, last 16
-- and the sums c[0], c[1] of row g and c[2], c[3] of row g + 8, in columns 2t and 2t + 1.
local cuda = require "lib.template"

local MMA_PTX = cuda [[
    // c += a * b, for 16 x 8 sums and one step of K.
    __device__ __forceinline__ void mma_${type}(f32 (&c)[4], const u32* a, const u32* b) {
        asm("mma.sync.aligned.${shape}.row.col.f32.${type}.${type}.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    }
]]

local MMA_PLAIN = cuda [[
    inline void mma_${type}(f32 (&c)[4], const u32* a, const u32* b) {
        plain_mma<${per_word}>("mma_${type}", c, a, b, [](u32 word, int i) -> f32 { return ${element}; });
    }
]]

---@return Primitive
local function mma(variant)
    return { names = "mma_" .. variant.type, ptx = MMA_PTX(variant), plain = MMA_PLAIN(variant) }
end

---@type Primitive[]
return {
    {
        names = "load_matrices",
        ptx = cuda [[
            // Loads four matrices of 8 rows x 16 bytes from shared memory. Lane l names row l % 8 of
            // matrix l / 8, and receives the word at byte 4 * (l % 4) of row l / 4 of each.
            __device__ __forceinline__ void load_matrices(u32 (&words)[4], const void* row) {
                asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                             : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                             : "r"(shared_address(row)) : "memory");
            }
        ]],
        plain = cuda [[
            inline void load_matrices(u32 (&words)[4], const void* row) {
                struct Lane { u32* words; const u32* row; };
                sim::check_shared("load_matrices", row, 16);
                sim::note_read(row);
                sim::collective("load_matrices", Lane{words, (const u32*)row}, [](Lane** lanes) {
                    for (int l = 0; l < 32; l++)
                        for (int m = 0; m < 4; m++) lanes[l]->words[m] = lanes[8 * m + l / 4]->row[l % 4];
                });
            }
        ]],
    },
    {
        names = "load_matrices_transposed",
        ptx = cuda [[
            // Loads four matrices of 8 x 8 halves from shared memory. Lane l names row l % 8 of matrix
            // l / 8, and receives column l / 4 of rows 2 * (l % 4) and 2 * (l % 4) + 1 of each.
            __device__ __forceinline__ void load_matrices_transposed(u32 (&words)[4], const void* row) {
                asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                             : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                             : "r"(shared_address(row)) : "memory");
            }
        ]],
        plain = cuda [[
            inline void load_matrices_transposed(u32 (&words)[4], const void* row) {
                struct Lane { u32* words; const u16* row; };
                sim::check_shared("load_matrices_transposed", row, 16);
                sim::note_read(row);
                sim::collective("load_matrices_transposed", Lane{words, (const u16*)row}, [](Lane** lanes) {
                    for (int l = 0; l < 32; l++)
                        for (int m = 0; m < 4; m++) {
                            Lane** const two = lanes + 8 * m + l % 4 * 2;
                            lanes[l]->words[m] = two[0]->row[l / 4] | u32(two[1]->row[l / 4]) << 16;
                        }
                });
            }
        ]],
    },
    {
        names = "round_tf32",
        ptx = cuda [[
            // The bits of an f32, rounded to the nearest tf32. Left to itself, mma would truncate.
            __device__ __forceinline__ u32 round_tf32(u32 bits) {
            #if __CUDA_ARCH__ >= 900
                asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bit_cast<f32>(bits)));
            #else
                asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bit_cast<f32>(bits)));
            #endif
                return bits;
            }
        ]],
        plain = cuda [[
            inline u32 round_tf32(u32 bits) {
                if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fffe000;
                return bits + (__CUDA_ARCH__ >= 900 ? 0xfff + (bits >> 13 & 1) : 0x1000) & ~0x1fffu;
            }
        ]],
    },
    {
        names = "plain_mma",
        plain = cuda [[
            template <int per_word, class Element>
            void plain_mma(const char* name, f32* c, const u32* a, const u32* b, Element element) {
                struct Lane { f32* c; const u32 *a, *b; };
                sim::collective(name, Lane{c, a, b}, [=](Lane** lanes) {
                    constexpr int depth = 8 * per_word;
                    f64 rows[16][depth], columns[8][depth];
                    for (int l = 0; l < 32; l++)
                        for (int half = 0; half < 2; half++)
                            for (int i = 0; i < per_word; i++) {
                                const int k = (4 * half + l % 4) * per_word + i;
                                rows[l / 4][k] = element(lanes[l]->a[2 * half], i);
                                rows[l / 4 + 8][k] = element(lanes[l]->a[2 * half + 1], i);
                                columns[l / 4][k] = element(lanes[l]->b[half], i);
                            }
                    for (int l = 0; l < 32; l++)
                        for (int j = 0; j < 4; j++) {
                            const f64 *row = rows[l / 4 + j / 2 * 8], *column = columns[l % 4 * 2 + j % 2];
                            f64 sum = lanes[l]->c[j];
                            for (int k = 0; k < depth; k++) sum += row[k] * column[k];
                            lanes[l]->c[j] = f32(sum);
                        }
                });
            }
        ]],
    },
    mma { type = "f16", shape = "m16n8k16", per_word = 2, element = "bit_cast<f16>(u16(word >> 16 * i))" },
    mma { type = "bf16", shape = "m16n8k16", per_word = 2, element = "bit_cast<bf16>(u16(word >> 16 * i))" },
    mma { type = "tf32", shape = "m16n8k8", per_word = 1, element = "bit_cast<f32>(word & ~0x1fffu)" },
}
