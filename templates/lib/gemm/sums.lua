-- The sums of a matrix product, as a warp holds them.
local cuda = require "lib.template"

local SUMS = cuda [[
    // rows x columns sums, as fragments of 16 x 8. With g = lane / 4 and t = lane % 4, a lane owns rows g
    // and g + 8 of each fragment, in columns 2t and 2t + 1.
    template <u32 rows, u32 columns, u32 widest_run> struct Fragments {
        static_assert(rows % 16 == 0 && columns % 16 == 0);
        static constexpr u32 down = rows / 16, across = columns / 8;
        f32 sums[down][across][4] = {};

        // Column c of the product belongs in this row of the B tile. That deals out the columns so that
        // each lane ends up with runs of adjacent ones, which it can store as vectors. Runs of 2 come free.
        static constexpr u32 run = widest_run < 2 * across ? widest_run : 2 * across;
        static __device__ constexpr u32 tile_row(u32 c) {
            return c / (4 * run) * (4 * run) + c % run / 2 * 8 + c / run % 4 * 2 + c % 2;
        }

        // Calls visit(place(row), column, values) for each of this lane's runs, counting columns from `corner`.
        template <class Place, class Visit>
        __device__ __forceinline__ void each_run(Place place, u32 corner, Visit visit) const {
            const u32 lane = threadIdx.x % 32;
            decltype(place(0u)) places[2 * down];
            #pragma unroll
            for (u32 r = 0; r < 2 * down; r++) places[r] = place(lane / 4 + 8 * r);
            #pragma unroll
            for (u32 j = 0; j < across; j += run / 2) {
                #pragma unroll
                for (u32 r = 0; r < 2 * down; r++) {
                    f32 values[run];
                    #pragma unroll
                    for (u32 i = 0; i < run; i++) values[i] = sums[r / 2][j + i / 2][r % 2 * 2 + i % 2];
                    visit(places[r], corner + lane % 4 * run + 8 * j, values);
                }
            }
        }
    };

    // Where a warp's Fragments start in its block's tile.
    struct Corner {
        u32 row, column;
    };
    template <u32 rows, u32 columns, u32 tile_columns> __device__ __forceinline__ Corner warp_corner() {
        constexpr u32 across = tile_columns / columns;
        return {threadIdx.x / 32 / across * rows, threadIdx.x / 32 % across * columns};
    }

    // Turns runs of 2 into runs of 8, if wanted and possible, by transposing among each four lanes.
    template <bool wanted, u32 rows, u32 columns>
    __device__ __forceinline__ auto widen_runs(const Fragments<rows, columns, 2>& narrow) {
        constexpr bool widen = wanted && columns % 32 == 0;
        auto wide = bit_cast<Fragments<rows, columns, widen ? 8 : 2>>(narrow);
        #pragma unroll
        for (u32 bit = 1; bit <= (widen ? 2 : 0); bit *= 2) {
            #pragma unroll
            for (u32 n = 0; n < rows * columns / 32; n++) {
                const u32 i = n / (columns / 2), j = n / 4 % (columns / 8);
                if (j & bit) continue;
                f32 &low = wide.sums[i][j][n % 4], &high = wide.sums[i][j | bit][n % 4];
                const bool keeps_high = threadIdx.x & bit;
                const f32 got = warp_shuffle(keeps_high ? low : high, threadIdx.x ^ bit);
                low = keeps_high ? got : low, high = keeps_high ? high : got;
            }
        }
        return wide;
    }

    // Rounds and stores those of `values` that fall within a row of `columns`, `width` at a time.
    // With `whole`, the compiler may not split a store.
    template <u32 width, bool whole = false, class Element, u32 count>
    __device__ __forceinline__ void store_run(Element* row, u32 column, u32 columns, const f32 (&values)[count]) {
        constexpr u32 step = width < count ? width : count;
        #pragma unroll
        for (u32 i = 0; i < count; i += step) {
            Vector<Element, step> rounded;
            #pragma unroll
            for (u32 j = 0; j < step; j++) rounded[j] = Element(values[i + j]);
            if (column + i >= columns) continue;
            if constexpr (whole) store_global(row + column + i, rounded);
            else store(row + column + i, rounded);
        }
    }
]]

return SUMS
