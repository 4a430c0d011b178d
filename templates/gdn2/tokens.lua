-- Where a kernel's tokens are: the sequences of a batch, packed or not, and the rows that one head has in each tensor.
local cuda = require "lib.template"
local expr = require "lib.expr"
local gate = require "gdn2.gate"
local signature = require "gdn2.signature"
local states = require "gdn2.states"

local tokens = {}

local SETTLED = {
    ptx = cuda [[
        // A pointer into global memory that the compiler keeps, and does not work out again at each use.
        template <class T> __device__ __forceinline__ T* settled(T* pointer) {
            asm volatile("" : "+l"(pointer));
            __builtin_assume(__isGlobal(pointer));
            return pointer;
        }
    ]],
    plain = cuda [[ template <class T> T* settled(T* pointer) { return pointer; } ]],
}

local SEQUENCES = cuda [[
    // `length` tokens from `begin`, in one row of the batch.
    struct Sequence {
        i64 number, row;
        int begin, length;
    };

    // Whatever `cuts` holds, each sequence lies within the tensors, and its pieces within their scratch.
    struct Sequences {
        static constexpr bool packed = ${packed}, trimmed = ${trimmed};
        const i32* cuts;
        i64 count, tokens;
        const i32* lengths;  // if `trimmed`, as padding.lua leaves them

        __device__ __forceinline__ int cut(i64 s) const { return min(max(cuts[s], 0), int(tokens)); }
        __device__ __forceinline__ Sequence whole(i64 s) const {
            if (!packed) return {s, s, 0, int(tokens)};
            return {s, 0, cut(s), max(cut(s + 1) - cut(s), 0)};
        }
        // The tokens that count for a head.
        __device__ __forceinline__ Sequence of_head(i64 s, int head) const {
            Sequence sequence = whole(s);
            if (trimmed) sequence.length = lengths[s * H + head];
            return sequence;
        }

        // Pieces of `size` tokens are numbered through all sequences. Leaving out a number or none after each packed
        // one spares a prefix sum.
        __device__ __forceinline__ i64 first_piece(i64 s, int size) const {
            return packed ? cut(s) / size + s : s * ceil_div(tokens, size);
        }

        // The tokens of a piece, and all that follow in their sequence. A number that was left out has none.
        __device__ __forceinline__ Sequence from_piece(i64 piece, int size, int head) const {
            i64 s = packed ? 0 : piece / ceil_div(tokens, size);
            for (i64 beyond = count; packed && beyond - s > 1;) {
                const i64 middle = (s + beyond) / 2;
                (first_piece(middle, size) <= piece ? s : beyond) = middle;
            }
            const Sequence all = of_head(s, head);
            const i64 skipped = (piece - first_piece(s, size)) * size;
            if (skipped < 0 || skipped >= all.length) return {s, 0, 0, 0};
            return {s, all.row, all.begin + int(skipped), all.length - int(skipped)};
        }
    };

    // One head's rows of a tensor, from the first token of a Sequence.
    template <class Element> struct Rows {
        Element* first;
        u32 pitch;  // in bytes

        __device__ __forceinline__ Rows(Element* tensor, const Sequence& sequence, i64 head, i64 by_row, i64 by_token,
                                        i64 by_head)
            : first(tensor + sequence.row * by_row + sequence.begin * by_token + head * by_head),
              pitch(by_token * sizeof(Element)) {}

        __device__ __forceinline__ Element* operator[](u32 token) const {
            return (Element*)((char*)first + u64(token) * pitch);
        }
        // The same without their first elements. An address in them then takes one instruction.
        __device__ __forceinline__ Rows from(int element) const {
            Rows rest = *this;
            rest.first = settled(first + element);
            return rest;
        }
    };

    template <int count, class Element>
    __device__ __forceinline__ Vector<Element, count> load_vector(const Element* from) {
        return load<Vector<Element, count>>(from);
    }

    template <class Element, int count> __device__ __forceinline__ void put(Element* to, const f32 (&values)[count]) {
        Vector<Element, count> rounded;
        #pragma unroll
        for (int i = 0; i < count; i++) rounded[i] = Element(values[i]);
        store(to, rounded);
    }

    constexpr bool l2norm = ${l2norm};

    // What a row of query or key is multiplied by. The branches in 1 / sqrtf(x) would hold up the next row's reads.
    __device__ __forceinline__ f32 inverse_norm(f32 squares) { return l2norm ? inverse_sqrt(squares + 1e-6f) : 1; }

    // `lanes` neighbours read the row together, in vectors. With no branch around them, the reads are all in flight.
    template <int lanes, int vec, int count = K> __device__ __forceinline__ f32 inverse_norm(const dtype* row) {
        f32 squares = 0;
        #pragma unroll
        for (int first = 0; l2norm && first < count; first += lanes * vec) {
            const int c = first + threadIdx.x % lanes * vec;
            const bool real = first + lanes * vec <= count || c < count;
            const auto x = load<Vector<dtype, vec>>(row + (real ? c : 0));
            #pragma unroll
            for (int i = 0; i < vec; i++) squares += real ? f32(x[i]) * f32(x[i]) : 0;
        }
        return l2norm ? inverse_norm(sum_over_lanes<lanes>(squares)) : 1;
    }
]]

local GATES = cuda [[
    constexpr bool wide_erase = ${wide_erase}, wide_write = ${wide_write}, wide_decay = ${wide_decay};
    constexpr bool raw_decay = ${raw_decay};

    // What a token has for the channels of its key. A gate that is not wide has one element for them all.
    struct Gates {
        Rows<const dtype> queries, keys;
        Rows<const erase_dtype> erases;
        Rows<const decay_dtype> log_decays;
        DecayGate<f32> decay_gate;
        const f32* bias;

        __device__ __forceinline__ f32 erase(int t, int c) const { return beta_of<f32>(erases[t][wide_erase ? c : 0]); }
        __device__ __forceinline__ f32 biased(f32 x, int c) const {
            return has_dt_bias ? x + bias[wide_decay ? c : 0] : x;
        }
        __device__ __forceinline__ f32 activated(f32 x, int c) const { return decay_gate(biased(x, c)); }
        __device__ __forceinline__ f32 log_decay(int t, int c) const {
            return activated(log_decays[t][wide_decay ? c : 0], c);
        }
    };

    struct Writes {
        Rows<const ${write_dtype}> rows;

        __device__ __forceinline__ f32 operator()(int t, int v) const {
            return beta_of<f32>(rows[t][wide_write ? v : 0]);
        }
    };
]]

---@param plan Plan
function tokens.include(plan)
    local p = plan.p
    gate.include(plan)
    plan:include(SETTLED)
    plan:include(SEQUENCES {
        packed = p.has.cu_seqlens or false, trimmed = p.has.grad_output or false, l2norm = p.l2norm,
    })
    plan:include(GATES {
        wide_erase = gate.is_wide(p, "erase"), wide_write = gate.is_wide(p, "write"),
        wide_decay = gate.is_wide(p, "log_decay"), raw_decay = p.decay_gate ~= "none",
        write_dtype = gate.DTYPES[gate.tensor(p, "write")],
    })
    states.include(plan)
end

---CUDA for the call's Sequences.
---@param p Problem
---@return string
function tokens.sequences(p)
    local cuts = p.has.cu_seqlens and "cu_seqlens, S" or "nullptr, B"
    return ("Sequences{%s, T, %s}"):format(cuts, p.has.grad_output and "lengths" or "nullptr")
end

---How many numbers Sequences::first_piece deals out.
---@param p Problem
---@param size integer
---@return Int
function tokens.pieces(p, size)
    if not p.has.cu_seqlens then return p.B * expr.ceil_div(p.T, size) end
    return (p.T // size + p.S) * expr.min(p.S, 1)
end

---CUDA for the Rows that `sequence` and `head` have in a tensor.
---@param name string
---@return string
function tokens.rows(name)
    local head = (name:find "query$" or name:find "key$") and "head / (H / Hq)" or "head"
    return (("Rows(@, sequence, %s, @_stride0, @_stride1, @_stride2)"):format(head):gsub("@", name))
end

---The same for a gate, or with a `prefix` for its gradient.
---@param p Problem
---@param name "log_decay"|"erase"|"write"
---@param prefix "grad_"?
---@return string
function tokens.gate_rows(p, name, prefix)
    local rows = tokens.rows((prefix or "") .. gate.tensor(p, name))
    return gate.is_wide(p, name) and rows or (rows:gsub("[%w_]+_stride2", "1"))
end

local OWN_GATES = cuda [[
    const Gates gates{
        ${1},
        ${2},
        ${3},
        ${4},
        ${5}, ${6}};
]]

---CUDA that declares their `gates`.
---@param p Problem
---@return Code
function tokens.gates(p)
    return OWN_GATES {
        tokens.rows "query", tokens.rows "key", tokens.gate_rows(p, "erase"), tokens.gate_rows(p, "log_decay"),
        gate.of_head(p, "f32", "a_log[head]"),
        not p.has.dt_bias and "nullptr" or gate.is_wide(p, "log_decay") and "dt_bias + head * K" or "dt_bias + head",
    }
end

---CUDA for their Writes.
---@param p Problem
---@return string
function tokens.writes(p) return ("Writes{%s}"):format(tokens.gate_rows(p, "write")) end

---Sets aside a row of scratch for each token and head.
---@param plan Plan
---@param name string
---@param element string
---@param width "K"|"W"|integer
function tokens.buffer(plan, name, element, width)
    local p = plan.p
    local elements = width == "W" and signature.columns(p) or width == "K" and p.K or width
    plan:buffer(name, element, signature.rows(p) * p.T * p.H * elements)
end

---CUDA for the Rows of such scratch.
---@param name string
---@param width "K"|"W"|integer
---@return string
function tokens.buffer_rows(name, width)
    return (("Rows(%s, sequence, head, T * H * @, @, T * @)"):format(name):gsub("@", width))
end

return tokens
