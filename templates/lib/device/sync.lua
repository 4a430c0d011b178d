-- Barriers, warp collectives and atomics. All 32 lanes take part in a collective.
local cuda = require "lib.template"

---@type Primitive[]
return {
    {
        names = "sync_block",
        ptx = cuda [[ __device__ __forceinline__ void sync_block() { __syncthreads(); } ]],
        plain = cuda [[ inline void sync_block() { sim::sync_block(); } ]],
    },
    {
        names = "warp_shuffle",
        ptx = cuda [[
            // The value that lane `from` (modulo 32) passed.
            template <class T> __device__ __forceinline__ T warp_shuffle(T value, int from) {
                return __shfl_sync(~0u, value, from);
            }
        ]],
        plain = cuda [[
            template <class T> T warp_shuffle(T value, int from) {
                struct Lane { T sent, received; int from; };
                return sim::collective("warp_shuffle", Lane{value, value, from}, [](Lane** lanes) {
                    for (int l = 0; l < 32; l++) lanes[l]->received = lanes[lanes[l]->from & 31]->sent;
                }).received;
            }
        ]],
    },
    {
        names = "atomic_add atomic_min atomic_exchange atomic_compare_swap",
        ptx = cuda [[
            // Each returns the old value.
            template <class T> __device__ __forceinline__ T atomic_add(T* at, T x) { return atomicAdd(at, x); }
            template <class T> __device__ __forceinline__ T atomic_min(T* at, T x) { return atomicMin(at, x); }
            template <class T> __device__ __forceinline__ T atomic_exchange(T* at, T x) { return atomicExch(at, x); }
            template <class T> __device__ __forceinline__ T atomic_compare_swap(T* at, T expected, T x) {
                return atomicCAS(at, expected, x);
            }
        ]],
        plain = cuda [[
            template <class T> T atomic_add(T* at, T x) { return sim::atomic(at, [=](T old) { return T(old + x); }); }
            template <class T> T atomic_min(T* at, T x) { return sim::atomic(at, [=](T old) { return min(old, x); }); }
            template <class T> T atomic_exchange(T* at, T x) { return sim::atomic(at, [=](T) { return x; }); }
            template <class T> T atomic_compare_swap(T* at, T expected, T x) {
                return sim::atomic(at, [=](T old) { return old == expected ? x : old; });
            }
        ]],
    },
}
