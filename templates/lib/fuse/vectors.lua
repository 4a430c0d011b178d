-- How fused code moves memory: in vectors of adjacent elements, `step` to an access.
local cuda = require "lib.template"

local VECTORS = cuda [[
    // `inside(j)` says whether element j of a vector may be touched. Unless `ragged`, it is the same throughout an
    // access. Loaded elements stay packed in words until they are used, or each load would be waited for at once.
    template <u32 bytes> struct Words { using Type = Vector<u32, bytes / 4>; };
    template <> struct Words<2> { using Type = u16; };
    template <> struct Words<1> { using Type = u8; };

    template <class T, int count, int step> struct LoadedVector {
        using Part = typename Words<step * sizeof(T)>::Type;
        Part parts[count / step];

        __device__ __forceinline__ T operator[](int j) const {
            if constexpr (sizeof(T) >= 4 || sizeof(Part) < 4)
                return bit_cast<Vector<T, step>>(parts[j / step])[j % step];
            else  // by shifts, since the compiler would move a cast up to the load
                return bit_cast<T>(typename Words<sizeof(T)>::Type(
                    parts[j / step][j % step * sizeof(T) / 4] >> j * sizeof(T) % 4 * 8));
        }

        template <bool ragged, class Inside>
        __device__ __forceinline__ void read(const T* array, i64 offset, Inside inside) {
            #pragma unroll
            for (int j = 0; j < count; j += step) {
                parts[j / step] = {};
                if (inside(ragged ? j + step - 1 : j)) {
                    parts[j / step] = load<Part>(array + offset + j);
                } else if (ragged && inside(j)) {
                    Vector<T, step> some = {};
                    #pragma unroll
                    for (int i = 0; i < step - 1; i++)
                        if (inside(j + i)) some[i] = array[offset + j + i];
                    parts[j / step] = bit_cast<Part>(some);
                }
            }
        }
    };

    template <class T> __device__ __forceinline__ void prefetch_element(const T* array, u64 offset, u64 size) {
        if (offset < size) prefetch(array + offset);
    }

    template <int step, bool ragged, class T, class Value, int count, class Inside>
    __device__ __forceinline__ void put_vector(T* array, i64 offset, const Value (&values)[count], Inside inside) {
        #pragma unroll
        for (int j = 0; j < count; j += step) {
            const Vector<T, step> rounded = round_vector<T, step>(values + j);
            if (inside(ragged ? j + step - 1 : j)) {
                store_global(array + offset + j, rounded);
            } else if (ragged) {
                #pragma unroll
                for (int i = 0; i < step - 1; i++)
                    if (inside(j + i)) array[offset + j + i] = rounded[i];
            }
        }
    }
]]

return VECTORS
