-- What a block of chunk_gradients.lua keeps in shared memory of its span's queries, keys and gates, for its own band
-- of channels, and how a warp makes its Channels of them.
local cuda = require "lib.template"
local dtype = require "lib.dtype"
local staging = require "gdn2.staging"

local span_inputs = {}

local INPUTS = cuda [[
    constexpr int span = ${span}, chunks = span / chunk_tokens, crew = ${crew};

    // A span's rows of one tensor. They are 0 past the end of the sequence and of the row.
    template <class Element> struct Band {
        static constexpr u32 each = 16 / sizeof(Element), across = 16 * crew / each;
        char rows[chunks][4][4][16 * across];

        // The lanes of a quad read rows that lie side by side, and are swizzled to share no banks.
        static __device__ __forceinline__ u32 byte_of(u32 quad, u32 c) {
            return sizeof(Element) * c ^ (across < 8 ? quad / 2 : quad) * 32;
        }
        // A token's channels, in some order.
        __device__ __forceinline__ const Element* operator[](u32 t) const {
            return (const Element*)rows[t / 16][t % 4][t / 4 % 4];
        }
        // The block starts to copy chunk n.
        __device__ __forceinline__ void fill(const Rows<const Element>& tensor, int band, int n, int length) {
            const int place = threadIdx.x % across * each, c = 16 * crew * band + place;
            #pragma unroll
            for (u32 pass = 0; pass < sizeof(Element) / 2; pass++) {
                const int t = pass * (32 * crew / across) + threadIdx.x / across;
                copy_async<16>(rows[n][t % 4][t / 4] + byte_of(t / 4, place), tensor[16 * n + t] + c,
                               16 * n + t < length && (K % (16 * crew) == 0 || c < K));
            }
        }
        // The lane's two channels of its i-th token.
        __device__ __forceinline__ void read(int n, int i, f32 (&to)[2][4]) const {
            Packed<Element, 2> both;
            both.read(rows[n][i][threadIdx.x % 4] + byte_of(threadIdx.x % 4, threadIdx.x / 4 * 2));
            to[0][i] = both[0], to[1][i] = both[1];
        }
    };

    // Two channels of four tokens. The norms and the narrow gates have been applied, but no wide gate's activation.
    struct Raw {
        f32 query[2][4], key[2][4], erase[2][4], log_decay[2][4];
    };

    struct alignas(16) SpanInputs {
        ${bands}
        f32 of_query[span], of_key[span], narrow_erase[span], narrow_log_decay[span];

        __device__ __forceinline__ void fill(const Gates& gates, int band, int n, int length) {
            ${fills}
        }

        __device__ __forceinline__ Raw read(int n, f32 scale) const {
            const int first = n * chunk_tokens + threadIdx.x % 4 * 4;
            auto own = [&](const f32* all) { return load<Vector<f32, 4>>(all + first); };
            Raw raw;
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                ${reads}
                #pragma unroll
                for (int r = 0; r < 2; r++) {
                    raw.query[r][i] *= l2norm ? scale * own(of_query)[i] : scale;
                    if (l2norm) raw.key[r][i] *= own(of_key)[i];
                    if (!wide_erase) raw.erase[r][i] = own(narrow_erase)[i];
                    if (!wide_decay) raw.log_decay[r][i] = own(narrow_log_decay)[i];
                }
            }
            return raw;
        }
    };
    static_assert(sizeof(SpanInputs) == ${bytes});

    // A warp's channels by a chunk's tokens.
    struct Channels {
        Block query, key, erase, probe;
        Decays<4, 1> decays[2];

        // The sequence has `count` tokens from the lane's first.
        __device__ __forceinline__ Channels(const Raw& raw, int count, const f32 (&bias)[2],
                                            const DecayGate<f32>& decay_gate) {
            query = make_block([&](int r, int i) { return raw.query[r][i]; });
            key = make_block([&](int r, int i) { return raw.key[r][i]; });
            erase = make_block([&](int r, int i) { return raw.erase[r][i]; });
            probe = make_block([&](int r, int i) { return -erase.at(r, i) * key.at(r, i); });
            #pragma unroll
            for (int r = 0; r < 2; r++) {
                f32 log_decay[4];
                #pragma unroll
                for (int i = 0; i < 4; i++) {
                    const f32 x = raw.log_decay[r][i], found = decay_gate(has_dt_bias ? x + bias[r] : x);
                    log_decay[i] = !wide_decay || !raw_decay ? x : i < count ? found : 0;
                }
                decays[r] = wide_decay || !r ? Decays<4, 1>(log_decay) : decays[0];
            }
        }

        __device__ __forceinline__ Operand since(int level, Block& x) {
            return make_block([&](int r, int i) { return x.at(r, i) * decays[r].since[level][i]; }).left();
        }
        __device__ __forceinline__ Operand until(int level, Block& x) {
            return make_block([&](int r, int i) { return x.at(r, i) * decays[r].until[level][i]; }).left();
        }
    };
]]

---@param p Problem
---@param span integer
---@param crew integer
---@return integer
function span_inputs.bytes(p, span, crew)
    local of_token = 16
    for _, tensor in ipairs(staging.tensors(p)) do
        of_token = of_token + 16 * crew * dtype.size[p[tensor.dtype]]
    end
    return span * of_token
end

---Defines SpanInputs and Channels.
---@param plan Plan
---@param c Config
function span_inputs.include(plan, c)
    local bands, fills, reads = {}, {}, {}
    for i, tensor in ipairs(staging.tensors(plan.p)) do
        bands[i] = ("Band<%s> %s;"):format(tensor.dtype, tensor.rows)
        fills[i] = ("%s.fill(gates.%s, band, n, length);"):format(tensor.rows, tensor.rows)
        reads[i] = ("%s.read(n, i, raw.%s);"):format(tensor.rows, tensor.name)
    end
    plan:include(INPUTS {
        span = c.span, crew = c.crew, bands = bands, fills = fills, reads = reads,
        bytes = span_inputs.bytes(plan.p, c.span, c.crew),
    })
end

return span_inputs
