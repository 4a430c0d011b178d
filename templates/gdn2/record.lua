-- The WY representation of a chunk, its Record: all that it does to a state. One warp works it out, with no regard
-- to the state or the values: see prepare.lua.
local chunk = require "gdn2.chunk"
local cuda = require "lib.template"
local expr = require "lib.expr"
local gate = require "gdn2.gate"
local prepare = require "gdn2.prepare"
local tokens = require "gdn2.tokens"

local record = { WORK_BYTES = 1024 }

local PANEL, WARPS = 32, 4

local RECORD = cuda [[
    constexpr int panels = ceil_div(K, 32);

    // The gradient of an initial state has the first token's decay as a factor, which f16 may be too narrow for. Then
    // that decay is left out of the Record, and acts on the state in f32.
    constexpr bool first_decay_apart = ${apart};

    // Tokens by channels.
    struct Factors {
        char bytes[panels][1024];

        template <bool down> __device__ __forceinline__ Operand right(int step) const {
            return fetch<down>([&](u32 row, u32 byte) {
                return bytes[step / 2] + swizzle<64>(row, step % 2 * 32 + byte);
            });
        }
        // With a lane's two tokens, and 8 channels of each.
        __device__ __forceinline__ void fill(int panel, const Vector<u32, 4> (&rows)[2]) {
            #pragma unroll
            for (u32 r = 0, lane = threadIdx.x % 32; r < 2; r++)
                store(bytes[panel] + swizzle<64>(lane / 4 + 8 * r, lane % 4 * 16), rows[r]);
        }
    };

    // A chunk's write gates, where a token has one for all columns.
    struct NarrowWrites {
        Vector<f32, 4> tokens[4];

        __device__ __forceinline__ void fill(const f32 (&own)[2]) {
            if (threadIdx.x % 4 == 0) put((f32*)tokens + threadIdx.x % 32 / 2, own);
        }
        // Columns by tokens.
        template <int count> __device__ __forceinline__ void read(Block (&blocks)[count]) const {
            const Vector<f32, 4> own = tokens[threadIdx.x % 4];
            #pragma unroll
            for (Block& block : blocks) block = make_block([&](int, int i) { return own[i]; });
        }
    };

    //     updates = solve * (news + probes * state)
    //     output = queries * state + scores * updates
    //     state = decay * state + keys' * updates
    struct alignas(16) Record {
        Factors probes, keys;
        f32 decay[panels][4][8];  // [panel][lane % 4] is for the lane's columns of two Blocks
        ${writes}
        Square solve;             // transposed, as is the next
        Square scores;            // a replay needs nothing from here on
        Factors queries;
    };
    constexpr u32 replay_bytes = sizeof(Record) - sizeof(Square) - sizeof(Factors);
    static_assert(sizeof(Record) == ${bytes});

    // (1 - links)^-1 from what lies below the diagonal, by forward substitution in f32, a column to a lane. A series
    // in the powers of the links would cancel badly where keys repeat.
    __device__ __forceinline__ void invert(Block& links, Square& transposed, Vector<f32, 4> (*work)[4]) {
        const u32 lane = threadIdx.x % 32;
        sync_warp();
        #pragma unroll
        for (int r = 0; r < 2; r++)
            work[lane / 4 * 2 + r][lane % 4] = {links.at(r, 0), links.at(r, 1), links.at(r, 2), links.at(r, 3)};
        sync_warp();
        f32 x[chunk_tokens];
        #pragma unroll
        for (int i = 0; i < chunk_tokens; i++) {
            x[i] = i == lane % 16;
            #pragma unroll
            for (int j = 0; j < i; j += 4) {
                const Vector<f32, 4> row = work[i][j / 4];
                #pragma unroll
                for (int n = 0; n < 4; n++)
                    if (j + n < i) x[i] += row[n] * x[j + n];
            }
        }
        Vector<u32, 4> words;
        #pragma unroll
        for (int w = 0; w < 4; w++)
            words[w] = lane < 16 ? pack(x[4 * w], x[4 * w + 2]) : pack(x[4 * w + 1], x[4 * w + 3]);
        store(transposed.bytes + swizzle<32>(row_of_token(lane % 16), lane / 16 * 16), words);
    }

    // A lane's 8 channels of a panel, for its two tokens. They are 0 past the end of the sequence and of the row.
    template <class Element> struct PanelRows {
        Packed<Element, 8> rows[2] = {};

        PanelRows() = default;
        __device__ __forceinline__ PanelRows(const Rows<const Element>& from, int panel, int token, int length) {
            #pragma unroll
            for (int r = 0; r < 2; r++)
                if (token + r < length && (K % 32 == 0 || 32 * panel + threadIdx.x % 4 * 8 < K))
                    rows[r].read(from[token + r] + 32 * panel);
        }
        __device__ __forceinline__ const Vector<u32, 4>& words(int r) const { return rows[r].parts[0]; }
        __device__ __forceinline__ Operand operand(int step) const {
            return {{words(0)[2 * step], words(1)[2 * step], words(0)[2 * step + 1], words(1)[2 * step + 1]}};
        }
    };

    // What a lane's token r is multiplied by, from the products of all pairs of rows.
    __device__ __forceinline__ f32 inverse_norm(Block& products, int r) {
        f32 x = 0;
        #pragma unroll
        for (int i = 0; i < 4; i++) x = Pair(r, i).row == Pair(r, i).column ? products.at(r, i) : x;
        return l2norm ? inverse_norm(sum_over_lanes<4>(x)) : 1;
    }

    // It pays where few warps prepare. Where there are enough to hide each other's reads, it only costs.
    __device__ __forceinline__ void prefetch_chunk(const Gates& gates, int first, int length) {
        const int t = first + threadIdx.x % 16;
        #pragma unroll
        for (int pair = 0; pair < K; pair += 64) {
            const int c = pair + threadIdx.x % 32 / 16 * 32;
            if (t >= length || c >= K) return;
            prefetch(gates.queries[t] + c), prefetch(gates.keys[t] + c);
            if (wide_erase || !c) prefetch(gates.erases[t] + c);
            if (wide_decay || !c) prefetch(gates.log_decays[t] + c);
        }
    }

    // The gates that have one element for a head, of a lane's two tokens. They are 0 past the end of the sequence.
    struct NarrowGates {
        f32 erase[2] = {}, write[2] = {}, log_decay[2] = {};
        bool apart;  // the first of the two has the decay that is left out

        __device__ __forceinline__ NarrowGates(const Gates& gates, const Writes& writes, int token, int length,
                                               bool opens)
            : apart(first_decay_apart && opens && threadIdx.x % 32 < 4) {
            #pragma unroll
            for (int r = 0; r < 2; r++) {
                // With no branch around them, the reads are in flight together.
                const int t = min(token + r, length - 1);
                const bool real = token + r < length;
                auto only_if = [](bool wanted, f32 x) { return wanted ? x : 0; };
                if (!wide_erase) erase[r] = only_if(real, gates.erase(t, 0));
                if (!wide_write) write[r] = only_if(real, writes(t, 0));
                if (!wide_decay) log_decay[r] = only_if(real && (r || !apart), gates.log_decay(t, 0));
            }
        }
    };

    // The rest of a Record, from `pairs`: the links below the diagonal, and the scores on and above it.
    __device__ __forceinline__ void finish(Record& record, Block& pairs, const NarrowGates& own, void* work) {
        ${fill_writes}
        record.scores.fill(make_block([&](int r, int i) {
            return Pair(r, i).row <= Pair(r, i).column ? pairs.at(r, i) : 0;
        }));
        invert(pairs, record.solve, (Vector<f32, 4>(*)[4])work);
    }
]]

local KERNEL = cuda [[
    const i64 task = i64(blockIdx.x) * ${warps} + threadIdx.x / 32;
    if (task >= record_count) return;
    const Sequences sequences = ${sequences};
    const int head = task % H;
    const Sequence sequence = sequences.from_piece(task / H, chunk_tokens, head);
    if (!sequence.length) return;
    ${gates}
    const auto writes = ${writes};
    const bool opens = sequence.begin == sequences.whole(sequence.number).begin;
    prepare(((Record*)records)[task], gates, writes, 0, sequence.length, opens, scale,
            shared_memory() + threadIdx.x / 32 * ${work});
]]

---@param p Problem
---@return integer
function record.bytes(p)
    local writes = gate.is_wide(p, "write") and 0 or 4 * chunk.TOKENS
    return expr.ceil_div(p.K, PANEL) * (3 * 1024 + 4 * PANEL) + writes + 2 * 512 --[[@as integer]]
end

---Whether the gates let a Record be prepared the cheaper way.
---@param p Problem
---@return boolean
function record.by_head(p) return not gate.is_wide(p, "log_decay") and not gate.is_wide(p, "erase") end

---Defines Record and `prepare`.
---@param plan Plan
---@param reads_ahead boolean whether a warp has the registers to read one panel while it works on another
function record.include(plan, reads_ahead)
    local p = plan.p
    local narrow = not gate.is_wide(p, "write")
    plan:include(RECORD {
        bytes = record.bytes(p), apart = p.dtype == "f16" and p.has.grad_initial_state or false,
        writes = narrow and "NarrowWrites writes;" or {},
        fill_writes = narrow and "record.writes.fill(own.write);" or {},
    })
    plan:include(record.by_head(p) and prepare.by_head or prepare.by_channel { reads_ahead = reads_ahead })
end

---Prepares every chunk at once, into the buffer `records`.
---@param plan Plan
---@param p Problem
function record.prepare_all(plan, p)
    local count = tokens.pieces(p, chunk.TOKENS) * p.H
    plan:buffer("records", "u8", count * record.bytes(p))
    plan:argument("record_count", count)
    plan:kernel {
        name = "gdn2_prepare",
        grid = expr.ceil_div(count, WARPS),
        block = 32 * WARPS,
        resident = 4,
        shared = WARPS * record.WORK_BYTES,
        body = KERNEL {
            warps = WARPS, work = record.WORK_BYTES, sequences = tokens.sequences(p), gates = tokens.gates(p),
            writes = tokens.writes(p),
        },
    }
end

return record
