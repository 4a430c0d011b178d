-- Operand tiles in shared memory, and the loader that fills them from anywhere.
local cuda = require "lib.template"

return cuda [[
    // Where a byte of a tile lies. Its rows hold 64 or 128 bytes of K, in 16-byte chunks that are
    // permuted so that one chunk of 8 consecutive rows covers all 32 banks.
    template <u32 row_bytes> __device__ constexpr u32 swizzle(u32 row, u32 byte) {
        static_assert(row_bytes == 64 || row_bytes == 128);
        return row * row_bytes + (byte ^ row % 8 * row_bytes / 128 * 16);
    }

    // Where a piece of a tile comes from. Unless `real`, it is zeros.
    struct Piece {
        const void* from;
        bool real;
    };

    struct InOrder {
        static __device__ constexpr u32 tile_row(u32 row) { return row; }
    };

    // The threads of a block fill a tile in pieces of `bytes`. A thread has the same column in every row.
    // A row lands in Order::tile_row(row), which may permute the bits of its number.
    template <int rows, int row_bytes, int threads, int bytes, class Order = InOrder> struct TileLoader {
        static constexpr int per_row = row_bytes / bytes, per_pass = threads / per_row;
        static constexpr int passes = ceil_div(rows, per_pass), batch = passes < 8 ? passes : 8;
        static_assert(threads % per_row == 0);

        static __device__ __forceinline__ int first_row() { return threadIdx.x % threads / per_row; }
        static __device__ __forceinline__ u32 column_byte() { return threadIdx.x % per_row * bytes; }

        // The swizzle is linear in the bits of a row, so a pass is a constant XOR and offset from the first.
        static __device__ __forceinline__ char* place(char* tile, int pass) {
            const u32 first = swizzle<row_bytes>(Order::tile_row(first_row()), column_byte());
            const u32 step = swizzle<row_bytes>(Order::tile_row(pass * per_pass), 0);
            return tile + (first ^ step % row_bytes) + step / row_bytes * row_bytes;
        }

        // `locate(row)` gives this thread's Piece of a row. A batch is located before any of it is
        // copied, or each lookup would have to wait for the copy before it.
        template <class Locate> static __device__ __forceinline__ void fill(char* tile, Locate locate) {
            if (rows < per_pass && first_row() >= rows) return;
            #pragma unroll(passes <= 16 ? 2 : 1)
            for (int pass = 0; pass < passes; pass += batch) {
                Piece pieces[batch];
                #pragma unroll
                for (int i = 0; i < batch; i++) pieces[i] = locate(first_row() + (pass + i) * per_pass);
                if constexpr (bytes >= 4) {
                    #pragma unroll
                    for (int i = 0; i < batch; i++)
                        copy_async<bytes>(place(tile, pass + i), pieces[i].from, pieces[i].real);
                } else {  // too narrow for cp.async
                    u16 values[batch];
                    #pragma unroll
                    for (int i = 0; i < batch; i++) values[i] = pieces[i].real ? load<u16>(pieces[i].from) : 0;
                    #pragma unroll
                    for (int i = 0; i < batch; i++) store(place(tile, pass + i), values[i]);
                }
            }
        }
    };
]]
