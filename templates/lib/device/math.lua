-- Functions of numbers that C lacks. Those of reals take f32 or f64, but the `quick_` ones only f32.
local cuda = require "lib.template"

---@type Primitive[]
return {
    {
        names = "rounded_product",
        ptx = cuda [[
            // A product that is never fused into a sum.
            __device__ __forceinline__ f32 rounded_product(f32 a, f32 b) { return __fmul_rn(a, b); }
            __device__ __forceinline__ f64 rounded_product(f64 a, f64 b) { return __dmul_rn(a, b); }
        ]],
        plain = cuda [[ template <class T> T rounded_product(T a, T b) { return a * b; } ]],
    },
    {
        names = "max_or_nan min_or_nan",
        both = cuda [[
            template <class T> __device__ __forceinline__ T max_or_nan(T a, T b) { return a > b || a != a ? a : b; }
            template <class T> __device__ __forceinline__ T min_or_nan(T a, T b) { return a < b || a != a ? a : b; }
        ]],
    },
    {
        names = "inverse_sqrt",
        ptx = cuda [[ template <class T> __device__ __forceinline__ T inverse_sqrt(T x) { return rsqrt(x); } ]],
        plain = cuda [[ template <class T> T inverse_sqrt(T x) { return 1 / sqrt(x); } ]],
    },
    {
        names = "quick_exp2 quick_inverse",
        ptx = cuda [[
            // One instruction each, within two last places. Subnormal numbers count as zero.
            __device__ __forceinline__ f32 quick_exp2(f32 x) {
                asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
                return x;
            }
            __device__ __forceinline__ f32 quick_inverse(f32 x) {
                asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
                return x;
            }
        ]],
        plain = cuda [[
            inline f32 quick_exp2(f32 x) { return x < -126 ? 0 : exp2f(x); }
            inline f32 quick_inverse(f32 x) { return 1 / x; }
        ]],
    },
    {
        names = "quick_exp",
        both = cuda [[
            // Within 2 + 1.2 |x| units in the last place, and 0 below -87.4.
            __device__ __forceinline__ f32 quick_exp(f32 x) { return quick_exp2(x * 1.44269504f); }
        ]],
    },
    {
        names = "logistic",
        both = cuda [[
            __device__ __forceinline__ f32 logistic(f32 x) { return quick_inverse(1 + quick_exp(-x)); }
            __device__ __forceinline__ f64 logistic(f64 x) { return 1 / (1 + exp(-x)); }
        ]],
    },
    {
        names = "normal_cdf",
        both = cuda [[
            // The lower tail's logarithm is a polynomial, fitted up to 6 deviations. It keeps falling beyond them.
            // The error is below 5e-7, and within them also below 3e-5 of the value.
            __device__ __forceinline__ f32 normal_cdf(f32 x) {
                constexpr f32 terms[] = {3.80074039e-06f, 1.09084713e-05f, -0.000697071082f, 0.00792471599f,
                                         -0.0531888381f,  -0.458951771f,   -1.15113616f,     -1};
                f32 logarithm = -2.51192745e-07f;
                #pragma unroll
                for (int i = 0; i < 8; i++) logarithm = fmaf(logarithm, fabsf(x), terms[i]);
                const f32 tail = quick_exp2(logarithm);
                return x > 0 ? 1 - tail : tail;
            }
            __device__ __forceinline__ f64 normal_cdf(f64 x) { return erfc(-0.70710678118654752 * x) / 2; }
        ]],
    },
    {
        names = "precise_normal_cdf",
        both = cuda [[
            // The lower tail is the density times a polynomial in t. The error is about 1e-6 of the value within 3
            // deviations, and 1e-5 as far as f32 goes. It takes far fewer instructions than erfcf.
            __device__ __forceinline__ f32 precise_normal_cdf(f32 x) {
                constexpr f32 terms[] = {-0.152982926f, 0.185707102f, -0.0379670192f, 0.12101586f,
                                         0.103422903f,  0.12246643f,  0.121639763f};
                const f32 t = quick_inverse(fmaf(0.305f, fabsf(x), 1));
                f32 sum = 0.036697934f;
                #pragma unroll
                for (int i = 0; i < 7; i++) sum = fmaf(sum, t, terms[i]);
                const f32 tail = sum * t * quick_exp2(-0.72134752f * x * x);
                return x > 0 ? 1 - tail : tail;
            }
            __device__ __forceinline__ f64 precise_normal_cdf(f64 x) { return normal_cdf(x); }
        ]],
    },
    {
        names = "log_add_exp LogSum",
        both = cuda [[
            // log(exp(a) + exp(b)), with no overflow.
            template <class T> __device__ __forceinline__ T log_add_exp(T a, T b) {
                return (a > b ? a : b) + log1p(a == b ? T(1) : exp(-fabs(a - b)));
            }
            // The same of many terms, at one exp each: a running maximum, and the sum of exp(term - maximum).
            template <class T> struct LogSum {
                T most, sum = 0;
                __device__ __forceinline__ void add(T term) {
                    const T gap = -fabs(term - most);  // quick_exp loses digits only of terms too small to count
                    const T ratio = term == most ? T(1) : sizeof(T) == 4 ? quick_exp(gap) : exp(gap);
                    sum = term > most ? fma(sum, ratio, T(1)) : sum + ratio;
                    most = term > most ? term : most;
                }
                __device__ __forceinline__ T result() const { return most + log(sum); }
            };
        ]],
    },
    {
        names = "saturated",
        both = cuda [[
            // Rounds towards zero, to the nearest integer that the type has. NaN is 0.
            template <class Integer, class T> __device__ __forceinline__ Integer saturated(T x) {
                constexpr bool has_sign = Integer(-1) < 0;
                constexpr Integer most = ~0ull >> (64 - 8 * sizeof(Integer) + has_sign), least = has_sign ? ~most : 0;
                return x >= T(most) ? most : x <= T(least) ? least : x == x ? Integer(x) : 0;
            }
        ]],
    },
    {
        names = "real_mod real_floor_div",
        both = cuda [[
            // The remainder has the divisor's sign. It comes from fmod, as a rounded quotient would lose it.
            template <class T> __device__ __forceinline__ T real_mod(T a, T b) {
                const T rest = fmod(a, b);
                return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
            }
            // A quotient that was rounded up to a whole number leaves a remainder of the wrong sign.
            template <class T> __device__ __forceinline__ T real_floor_div(T a, T b) {
                const T whole = floor(a / b), rest = whole == 0 ? a : fma(-whole, b, a);
                return whole - (b < 0 ? rest > 0 : rest < 0);
            }
        ]],
    },
    {
        names = "whole_power",
        both = cuda [[
            // Of i64 or u64, modulo 2^64. A negative exponent gives the reciprocal, rounded towards zero.
            template <class T> __device__ __forceinline__ T whole_power(T base, T exponent) {
                if (T(-1) < T(1) && i64(exponent) < 0 && base != T(1) && base != T(-1)) return 0;
                u64 power = 1;
                for (u64 square = base, bits = exponent; bits; bits /= 2, square *= square)
                    power *= bits % 2 ? square : 1;
                return power;
            }
        ]],
    },
    {
        names = "wrapped_mod",
        both = cuda [[
            // As floor_mod, for integers so large that its product would overflow.
            __device__ constexpr i64 wrapped_mod(i64 a, i64 b) { return a % b + (a % b && (a < 0) != (b < 0) ? b : 0); }
        ]],
    },
}
