-- The accumulator of a matrix product, as a warp holds it, and the vectors in which it reaches memory.
local cuda = require "lib.template"

local ACCUMULATOR = cuda [[
    // rows x columns sums, as fragments of 16 x 8. With g = lane / 4 and t = lane % 4, a lane owns rows g
    // and g + 8 of each fragment, in columns 2t and 2t + 1.
    template <u32 rows, u32 columns, u32 widest_vector> struct Accumulator {
        static_assert(rows % 16 == 0 && columns % 16 == 0);
        static constexpr u32 down = rows / 16, across = columns / 8;
        f32 fragments[down][across][4] = {};

        // A lane has so many vectors of adjacent columns. Vectors of 2 come free. For wider ones, column c of the
        // product must be loaded into row tile_row(c) of the B tile.
        static constexpr u32 vector = widest_vector < 2 * across ? widest_vector : 2 * across;
        static constexpr u32 vectors = rows * columns / 32 / vector;
        static __device__ constexpr u32 tile_row(u32 c) {
            return c / (4 * vector) * (4 * vector) + c % vector / 2 * 8 + c / vector % 4 * 2 + c % 2;
        }

        // Calls visit(n, row_of(row), column) for this lane's n-th vector. They go down, and then across.
        template <class RowMap, class Visit>
        static __device__ __forceinline__ void each_position(RowMap row_of, u32 first_column, Visit visit) {
            const u32 lane = threadIdx.x % 32;
            decltype(row_of(0u)) mapped[2 * down];
            #pragma unroll
            for (u32 r = 0; r < 2 * down; r++) mapped[r] = row_of(lane / 4 + 8 * r);
            #pragma unroll
            for (u32 n = 0; n < vectors; n++)
                visit(n, mapped[n % (2 * down)], first_column + (n / (2 * down) * 4 + lane % 4) * vector);
        }

        // Element i of the n-th vector.
        template <class Self> static __device__ __forceinline__ auto& element(Self& self, u32 n, u32 i) {
            return self.fragments[n / 2 % down][(n / (2 * down) * vector + i) / 2][n % 2 * 2 + i % 2];
        }

        // As each_position, with a copy of the vector's values as a fourth argument.
        template <class RowMap, class Visit>
        __device__ __forceinline__ void each_vector(RowMap row_of, u32 first_column, Visit visit) const {
            each_position(row_of, first_column, [&](u32 n, auto row, u32 column) {
                f32 values[vector];
                #pragma unroll
                for (u32 i = 0; i < vector; i++) values[i] = element(*this, n, i);
                visit(n, row, column, values);
            });
        }

        // Starts from what read(row, column, values) leaves. To add that after the main loop instead, each load would
        // have to wait for the store before it.
        template <class RowMap, class Read>
        __device__ __forceinline__ void seed(RowMap row_of, u32 first_column, Read read) {
            each_position(row_of, first_column, [&](u32 n, auto row, u32 column) {
                f32 values[vector] = {};
                read(row, column, values);
                #pragma unroll
                for (u32 i = 0; i < vector; i++) element(*this, n, i) = values[i];
            });
        }
    };

    // Where a warp's Accumulator starts in its block's tile.
    struct Corner {
        u32 row, column;
    };
    template <u32 rows, u32 columns, u32 tile_columns> __device__ __forceinline__ Corner warp_corner() {
        constexpr u32 across = tile_columns / columns;
        return {threadIdx.x / 32 / across * rows, threadIdx.x / 32 % across * columns};
    }

    // Turns vectors of 2 into vectors of 8, by transposing among each four lanes.
    template <u32 rows, u32 columns>
    __device__ __forceinline__ auto widen_vectors(const Accumulator<rows, columns, 2>& narrow) {
        static_assert(columns % 32 == 0);
        auto wide = bit_cast<Accumulator<rows, columns, 8>>(narrow);
        #pragma unroll
        for (u32 bit = 1; bit <= 2; bit *= 2) {
            #pragma unroll
            for (u32 n = 0; n < rows * columns / 32; n++) {
                const u32 i = n / (columns / 2), j = n / 4 % (columns / 8);
                if (j & bit) continue;
                f32 &low = wide.fragments[i][j][n % 4], &high = wide.fragments[i][j | bit][n % 4];
                const bool keeps_high = threadIdx.x & bit;
                const f32 got = warp_shuffle(keeps_high ? low : high, threadIdx.x ^ bit);
                low = keeps_high ? got : low, high = keeps_high ? high : got;
            }
        }
        return wide;
    }

    // Loads `values` from a row of `columns`, `width` at a time. Those past its end repeat its last: a branch would
    // have each load wait for the one before.
    template <u32 width, class Element, u32 count>
    __device__ __forceinline__ void load_vector(const Element* row, u32 column, u32 columns, f32 (&values)[count]) {
        constexpr u32 step = width < count ? width : count;
        #pragma unroll
        for (u32 i = 0; i < count; i += step) {
            const auto loaded = load<Vector<Element, step>>(row + min(column + i, columns - step));
            #pragma unroll
            for (u32 j = 0; j < step; j++) values[i + j] = f32(loaded[j]);
        }
    }

    // Rounds those of `values` that fall within a row of `columns`, and stores them `width` at a time. With `whole`,
    // the compiler may not split a store.
    template <u32 width, bool whole, class Element, u32 count>
    __device__ __forceinline__ void store_vector(Element* row, u32 column, u32 columns, const f32 (&values)[count]) {
        constexpr u32 step = width < count ? width : count;
        #pragma unroll
        for (u32 i = 0; i < count; i += step) {
            const auto rounded = round_vector<Element, step>(values + i);
            if (column + i >= columns) continue;
            if constexpr (whole) store_global(row + column + i, rounded);
            else store(row + column + i, rounded);
        }
    }
]]

return ACCUMULATOR
