-- A block that works on whole rows of stacked matrices, by way of shared memory. Memory moves in the widest
-- pieces that its alignment allows, while the arithmetic sees one column at a time.
local cuda = require "lib.template"

local ROW_BLOCK = cuda [[
    // `lanes` threads share `span` columns of a row, and the block takes `height` rows at once. A tile holds
    // those of each plane of a tensor. All sizes are powers of two; `piece` counts elements.
    template <u32 threads, u32 lanes, u32 per_thread, u32 piece> struct RowBlock {
        static constexpr u32 height = threads / lanes, span = lanes * per_thread, plane = height * span;

        static __device__ __forceinline__ u32 row() { return threadIdx.x / lanes; }
        static __device__ __forceinline__ u32 column(u32 n) { return n * lanes + threadIdx.x % lanes; }

        // One of this thread's columns of a tile.
        template <class T> struct Column {
            T* first;

            __device__ __forceinline__ Column(char* tile, u32 n) : first((T*)tile + row() * span + column(n)) {}
            __device__ __forceinline__ f32 operator[](u32 k) const { return f32(first[k * plane]); }
            __device__ __forceinline__ void set(u32 k, f32 value) const { first[k * plane] = T(value); }
            template <u32 count> __device__ __forceinline__ void read(f32 (&values)[count]) const {
                #pragma unroll
                for (u32 k = 0; k < count; k++) values[k] = (*this)[k];
            }
            template <u32 count> __device__ __forceinline__ void write(const f32 (&values)[count]) const {
                #pragma unroll
                for (u32 k = 0; k < count; k++) set(k, values[k]);
            }
        };

        // Where a tile lies in a tensor, and how much of that is left from there on.
        template <class T> struct Window {
            T* corner;
            i64 plane_stride, row_stride, rows;
            u32 columns;
        };
        template <class T>
        static __device__ Window<T> window(T* corner, i64 plane_stride, i64 row_stride, i64 rows, u32 columns) {
            return {corner, plane_stride, row_stride, rows, columns};
        }

        // Calls visit(index in the tile, address, whether that is in the tensor) for this thread's pieces.
        template <u32 planes, class T, class Visit>
        static __device__ __forceinline__ void each_piece(const Window<T>& window, Visit visit) {
            constexpr u32 pieces = plane / piece, together = ceil_div(threads, pieces);
            const u32 first = together > 1 ? threadIdx.x / pieces : 0;
            #pragma unroll
            for (u32 sweep = 0; sweep < ceil_div(pieces, threads); sweep++) {
                const u32 at = (sweep * threads + threadIdx.x % pieces) * piece, r = height > 1 ? at / span : 0;
                const bool real = r < window.rows && at % span < window.columns;
                T* address = window.corner + first * window.plane_stride + r * window.row_stride + at % span;
                #pragma unroll 8
                for (u32 k = 0; k < planes; k += together, address += together * window.plane_stride)
                    if (planes % together == 0 || first + k < planes) visit((first + k) * plane + at, address, real);
            }
        }

        // Starts to fill a tile, with zeros past the tensor's edges.
        template <u32 planes, class T> static __device__ __forceinline__ void fetch(char* tile, Window<T> from) {
            each_piece<planes>(from, [&](u32 index, T* address, bool real) {
                char* const to = tile + index * sizeof(T);
                if constexpr (piece * sizeof(T) >= 4) copy_async<piece * sizeof(T)>(to, address, real);
                else store(to, real ? load<u16>(address) : u16(0));
            });
        }

        // Stores a tile of Held. A thread reads the very pieces that it fetches, so a fetch may follow at once.
        template <u32 planes, class Held, class T>
        static __device__ __forceinline__ void drain(const char* tile, Window<T> to) {
            each_piece<planes>(to, [&](u32 index, T* address, bool real) {
                const auto held = load<Vector<Held, piece>>((const Held*)tile + index);
                Vector<T, piece> rounded;
                #pragma unroll
                for (u32 i = 0; i < piece; i++) rounded[i] = T(held[i]);
                if (real) store_global(address, rounded);
            });
        }

        // Gives each thread the totals over its row, by way of `count` words for each warp.
        template <u32 count> static __device__ __forceinline__ void total(f32 (&sums)[count], f32* exchange) {
            static_assert(count <= 32);
            constexpr u32 warps = lanes / 32;
            sum_each_over_lanes<warps ? 32 : lanes>(sums);
            if constexpr (warps > 1) {
                #pragma unroll
                for (u32 i = 0; i < count; i++)
                    if (threadIdx.x % 32 == 0) exchange[threadIdx.x / 32 * count + i] = sums[i];
                sync_block();
                f32 own = 0;
                #pragma unroll
                for (u32 w = 0; w < warps; w++) own += exchange[(row() * warps + w) * count + threadIdx.x % 32 % count];
                #pragma unroll
                for (u32 i = 0; i < count; i++) sums[i] = warp_shuffle(own, i);
            }
        }
    };
]]

return ROW_BLOCK
