-- Operand tiles in shared memory, and the loader that fills them from anywhere.
local cuda = require "lib.template"

return cuda [[
    // Where a byte of a tile lies. Its rows hold 64 or 128 bytes of K, in 16-byte chunks that are
    // permuted so that one chunk of 8 consecutive rows covers all 32 banks.
    template <u32 row_bytes> __device__ __forceinline__ u32 swizzle(u32 row, u32 byte) {
        static_assert(row_bytes == 64 || row_bytes == 128);
        return row * row_bytes + (byte ^ row % 8 * row_bytes / 128 * 16);
    }

    // One piece of a tile: the row that it goes to, and where it comes from. Unless `real`, it is zeros.
    struct Piece {
        u32 row;
        const void* from;
        bool real;
    };

    // The threads of a block fill a tile in pieces of `bytes`. A thread has the same column in every row.
    template <u32 rows, u32 row_bytes, u32 threads, u32 bytes> struct TileLoader {
        static constexpr u32 per_row = row_bytes / bytes, per_pass = threads / per_row;
        static constexpr u32 passes = ceil_div(rows, per_pass);
        static_assert(threads % per_row == 0);

        static __device__ __forceinline__ u32 column_byte() { return threadIdx.x % per_row * bytes; }

        // `locate(row)` gives this thread's Piece of a row.
        template <class Locate> static __device__ __forceinline__ void fill(char* tile, Locate locate) {
            const u32 first = threadIdx.x % threads / per_row;
            if (rows < per_pass && first >= rows) return;
            if constexpr (bytes >= 4) {
                #pragma unroll(passes <= 16 ? passes : 8)
                for (u32 pass = 0; pass < passes; pass++) {
                    const Piece piece = locate(first + pass * per_pass);
                    copy_async<bytes>(tile + swizzle<row_bytes>(piece.row, column_byte()), piece.from, piece.real);
                }
            } else {  // too narrow for cp.async: through registers, several loads at a time
                constexpr u32 batch = passes < 8 ? passes : 8;
                #pragma unroll 1
                for (u32 pass = 0; pass < passes; pass += batch) {
                    u32 row[batch];
                    u16 value[batch];
                    #pragma unroll
                    for (u32 i = 0; i < batch; i++) {
                        const Piece piece = locate(first + (pass + i) * per_pass);
                        row[i] = piece.row;
                        value[i] = piece.real ? load<u16>(piece.from) : 0;
                    }
                    #pragma unroll
                    for (u32 i = 0; i < batch; i++) store(tile + swizzle<row_bytes>(row[i], column_byte()), value[i]);
                }
            }
        }
    };
]]
