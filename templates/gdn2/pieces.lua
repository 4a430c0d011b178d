-- The strategy `split`: sequence parallelism within a card. Long sequences are cut into pieces that run side by side.
--
-- A piece takes any state S to M S + H. So a first sweep finds each piece's summary [H M], a small kernel chains the
-- summaries in f32 into the state that each piece starts from, and the sweep proper starts from those. Nothing is
-- assumed to have decayed. The gradient of the state is affine too, and takes the same three steps from the other end.
local chunk = require "gdn2.chunk"
local cuda = require "lib.template"
local expr = require "lib.expr"
local signature = require "gdn2.signature"
local slots = require "gdn2.slots"
local states = require "gdn2.states"
local tokens = require "gdn2.tokens"

local pieces = {}

local CHAINED, CLASSES = 8, 256 -- columns in a block of the chain, and classes of length

local PIECE = cuda [[
    // Some tokens of a sequence, after so many were `skipped`: the `index`-th of its `count` pieces. A number that was
    // left out has a count of 0.
    struct SequencePiece {
        Sequence tokens;
        int skipped = 0, index = 0, count = 1;
        i64 first_cut = 0;  // of its sequence, among the call's

        __device__ __forceinline__ bool is_last() const { return index == count - 1; }

        // In the workspace, where each cut has a summary of the piece before it, or to rewind of that after it.
        __device__ __forceinline__ StateView<f32, true, V + K> summary(f32* all, int head, bool rewind) const {
            return {all + (((first_cut + index - rewind) * H + head) * ${directions} + rewind) * (K * (V + K))};
        }
        // A sequence with cuts has at most twice as many pieces. Its first needs a start too, since the last may
        // overwrite a pool's state before the first has read it.
        __device__ __forceinline__ StateView<f32, false> start(f32* all, int head, bool rewind) const {
            return {all + (((2 * first_cut + index) * H + head) * ${directions} + rewind) * (K * W)};
        }
    };
]]

local PIECES = cuda [[
    // Each sequence is cut evenly into as few pieces of at most `size` tokens as it takes. One that starts after n
    // tokens of the call numbers its cuts from n / size, which spares a prefix sum. Some numbers are left out.
    struct Pieces {
        Sequences sequences;
        i64 size;

        __device__ __forceinline__ i64 first_cut(i64 s) const {
            return (Sequences::packed ? sequences.cut(s) : s * sequences.tokens) / size;
        }

        // By a number, where a sequence has one for each cut and `extra` more, and its first means the piece `from`.
        __device__ __forceinline__ SequencePiece find(i64 number, int extra, int from, int head) const {
            i64 s = 0;
            for (i64 beyond = sequences.count; beyond - s > 1;) {
                const i64 middle = (s + beyond) / 2;
                (first_cut(middle) + extra * middle <= number ? s : beyond) = middle;
            }
            const Sequence all = sequences.of_head(s, head);
            const i64 length = max(all.length, 1), nth = number - first_cut(s) - extra * s;
            const i64 even = ceil_div(ceil_div(length, ceil_div(length, size)), ${grain}) * ${grain};
            const int count = ceil_div(length, even);
            if (nth < 0 || nth >= count - 1 + extra) return {{}, 0, 0, 0};
            const int index = nth + from, skipped = index * even;
            const Sequence own{s, all.row, all.begin + skipped, int(lesser(all.length - skipped, even))};
            return {own, skipped, index, count, first_cut(s)};
        }
        __device__ __forceinline__ SequencePiece numbered(i64 number, int head) const {
            return find(number, 1, 0, head);
        }
        __device__ __forceinline__ SequencePiece beside_cut(i64 cut, bool after, int head) const {
            return find(cut, 0, after, head);
        }
    };
]]

local WHOLE = "const SequencePiece piece{sequences.of_head(block / slices / H, head)};"

local FIND = cuda [[
    const SequencePiece piece = Pieces{sequences, piece_size}.${piece};
    if (!piece.count) return;
]]

local ORDER = cuda [[
    // A counting sort of the pieces, longest first, in eight classes to an octave. The order changes no result.
    constexpr u32 classes = ${classes};
    const Pieces pieces{${sequences}, piece_size};
    u32* const places = (u32*)shared_memory();
    auto class_of = [&](i64 number) {
        const f32 length = pieces.numbered(number, 0).tokens.length;
        return classes - 1 - (bit_cast<u32>(length + 1) - bit_cast<u32>(1.0f) >> 20);
    };
    places[threadIdx.x] = 0;
    sync_block();
    for (i64 number = threadIdx.x; number < piece_count; number += classes) atomic_add(&places[class_of(number)], 1u);
    sync_block();
    u32 longer = 0;
    for (u32 other = 0; other < threadIdx.x; other++) longer += places[other];
    sync_block();
    places[threadIdx.x] = longer;
    sync_block();
    for (i64 number = threadIdx.x; number < piece_count; number += classes)
        order[atomic_add(&places[class_of(number)], 1u)] = number;
]]

local CHAIN = cuda [[
    // The block of a sequence's first cut takes some columns of its state over all cuts. A thread has one channel.
    constexpr int count = ${columns}, groups = W / count, batch = K > 128 ? K / 2 : K;
    const bool rewind = ${directions} == 2 && blockIdx.x % 2;
    const u32 block = blockIdx.x / ${directions};
    const int column = block % groups * count, head = block / groups % H, c = min(int(threadIdx.x), K - 1);
    auto piece = Pieces{${sequences}, piece_size}.beside_cut(block / groups / H, false, head);
    if (!piece.count || piece.index) return;
    const Sequence sequence = piece.tokens;
    ${state_of}
    const auto first = ${first};
    const auto last = ${last};
    struct alignas(16) Row {
        f32 at[count];
    };
    Row carried, *const before = (Row*)shared_memory();
    #pragma unroll
    for (int j = 0; j < count; j++) carried.at[j] = rewind ? last.element(c, column + j) : first.element(c, column + j);

    for (int done = 0;; done++) {
        piece.index = rewind ? piece.count - 1 - done : done;
        if (threadIdx.x < K) *(Row*)piece.start(starts, head, rewind).at(c, column) = carried;
        if (done == piece.count - 1) return;

        // S = M S + H. The reads of M do not wait for S, and are in flight together.
        const auto own = piece.summary(summaries, head, rewind);
        Row next;
        #pragma unroll
        for (int j = 0; j < count; j++) next.at[j] = column < V ? *own.at(c, column + j) : 0;
        #pragma unroll
        for (int from = 0; from < K; from += batch) {
            f32 factors[batch];
            #pragma unroll
            for (int i = 0; i < batch; i++) factors[i] = *own.at(c, V + from + i);
            sync_block();
            if (!from && threadIdx.x < K) before[c] = carried;
            if (!from) sync_block();
            #pragma unroll
            for (int i = 0; i < batch; i++) {
                const Row row = before[from + i];
                #pragma unroll
                for (int j = 0; j < count; j++) next.at[j] += factors[i] * row.at[j];
            }
        }
        carried = next;
    }
]]

---@param c Config
---@return boolean
function pieces.splits(c) return rawget(c, "strategy") == "split" end

---How many sweeps an op makes side by side.
---@param p Problem
---@return integer
function pieces.directions(p) return p.has.grad_output and 2 or 1 end

---A piece starts at a multiple of this many tokens, where a state is kept.
local function grain(p, c) return p.has.grad_output and c.span or p.has.boundary_states and p.chunk or chunk.TOKENS end

---The most tokens in a piece.
---@param p Problem
---@param c Config
---@return Int
function pieces.size(p, c)
    return expr.round_up(expr.max(expr.ceil_div(signature.rows(p) * p.T, c.pieces), 1), grain(p, c))
end

local function cut_count(p, c) return (c.pieces - 1) * expr.min(signature.sequences(p), 1) end
local function piece_count(p, c) return c.pieces * expr.min(signature.sequences(p), 1) + signature.sequences(p) end

---Defines SequencePiece. For a split it also sets aside the workspace, and puts packed sequences in order.
---@param plan Plan
---@param c Config
function pieces.include(plan, c)
    local p = plan.p
    plan:include(PIECE { directions = pieces.directions(p) })
    if not pieces.splits(c) then return end
    local count = cut_count(p, c) * p.H * pieces.directions(p)
    plan:include(PIECES { grain = grain(p, c) })
    plan:argument("piece_size", pieces.size(p, c))
    plan:buffer("summaries", "f32", count * p.K * (p.V + p.K))
    plan:buffer("starts", "f32", 2 * count * p.K * signature.columns(p))
    if not p.has.cu_seqlens then return end
    plan:argument("piece_count", piece_count(p, c))
    plan:buffer("order", "u32", piece_count(p, c))
    plan:kernel {
        name = "gdn2_order", grid = expr.min(p.S, 1), block = CLASSES, shared = 4 * CLASSES,
        body = ORDER { classes = CLASSES, sequences = tokens.sequences(p) },
    }
end

---For the sweep proper: how many pieces there may be, and CUDA that declares the `piece` of a block.
---@param p Problem
---@param c Config
---@return Int
---@return Text
function pieces.all(p, c)
    if not pieces.splits(c) then return signature.sequences(p), WHOLE end
    local number = p.has.cu_seqlens and "order[block / slices / H]" or "block / slices / H"
    return piece_count(p, c), FIND { piece = ("numbered(%s, head)"):format(number) }
end

---The same for the sweep that finds the summaries.
---@param p Problem
---@param c Config
---@return Int
---@return Text
function pieces.to_summarize(p, c)
    return cut_count(p, c), FIND { piece = "beside_cut(block / slices / H, rewind, head)" }
end

---From `summaries` to `starts`.
---@param plan Plan
---@param c Config
function pieces.chain(plan, c)
    local p = plan.p
    plan:kernel {
        name = "gdn2_chain",
        grid = cut_count(p, c) * p.H * (signature.columns(p) // CHAINED) * pieces.directions(p),
        block = expr.round_up(p.K, 32) --[[@as integer]],
        resident = 1,
        shared = 4 * CHAINED * p.K,
        body = CHAIN {
            columns = CHAINED, directions = pieces.directions(p), sequences = tokens.sequences(p),
            state_of = p.has.state and slots.state_of(p) or {},
            first = p.has.state and "state_of(sequence.number, head)" or states.first(p),
            last = p.has.grad_output and states.last(p) or "first",
        },
    }
end

---CUDA for the State that a block starts from, where its whole sequence would start from `view`.
---@param c Config
---@param view string
---@return string
function pieces.start(c, view)
    local whole = ("State(slice, %s)"):format(view)
    if not pieces.splits(c) then return whole end
    return "piece.count > 1 ? State(slice, piece.start(starts, head, rewind))\n    : " .. whole
end

return pieces
