-- The WY representation of a chunk, its Record: all that it does to a state. One warp works it out, with no regard
-- to the state or the values: see prepare.lua.
local chunk = require "gdn2.chunk"
local cuda = require "lib.template"
local expr = require "lib.expr"
local gate = require "gdn2.gate"
local prepare = require "gdn2.prepare"
local staging = require "gdn2.staging"
local tokens = require "gdn2.tokens"

local record = {}

local PANEL = 32

local RECORD = cuda [[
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

    // What a lane's token r is multiplied by, from the products of all pairs of rows.
    __device__ __forceinline__ f32 inverse_norm(Block& products, int r) {
        f32 x = 0;
        #pragma unroll
        for (int i = 0; i < 4; i++) x = Pair(r, i).row == Pair(r, i).column ? products.at(r, i) : x;
        return l2norm ? inverse_norm(sum_over_lanes<4>(x)) : 1;
    }

    // Into L2.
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

        __device__ __forceinline__ NarrowGates(const NarrowReads& given, const Gates& gates, int count, bool opens)
            : apart(first_decay_apart && opens && threadIdx.x % 32 < 4) {
            #pragma unroll
            for (int r = 0; r < 2; r++) {
                const bool real = threadIdx.x % 32 / 4 * 2 + r < count;
                auto only_if = [](bool wanted, f32 x) { return wanted ? x : 0; };
                if (!wide_erase) erase[r] = only_if(real, beta_of<f32>(given.erase[r]));
                if (!wide_write) write[r] = only_if(real, beta_of<f32>(given.write[r]));
                if (!wide_decay) log_decay[r] = only_if(real && (r || !apart), gates.activated(given.log_decay[r], 0));
            }
        }
    };

    // The rest of a Record, from `pairs`: the links below the diagonal, and the scores on and above it.
    __device__ __forceinline__ void finish(Record& record, Block& pairs, const NarrowGates& own, Staging& staging) {
        ${fill_writes}
        record.scores.fill(make_block([&](int r, int i) {
            return Pair(r, i).row <= Pair(r, i).column ? pairs.at(r, i) : 0;
        }));
        invert(pairs, record.solve, staging.links);
    }
]]

local KERNEL = cuda [[
    // A block is one warp, and takes one chunk.
    const Sequences sequences = ${sequences};
    const int head = blockIdx.x % H;
    const Sequence sequence = sequences.from_piece(blockIdx.x / H, chunk_tokens, head);
    if (!sequence.length) return;
    ${gates}
    Staging& staging = *(Staging*)shared_memory();
    const NarrowReads narrow = staging.fetch(gates, ${writes}, 0, sequence.length);
    staging.keep_bias(gates);
    const NarrowGates own(narrow, gates, sequence.length, sequence.begin == sequences.whole(sequence.number).begin);
    copy_wait<0>();
    sync_warp();
    Record& record = ((Record*)records)[blockIdx.x];
    Block pairs = prepare(record, staging, own, gates.decay_gate, sequence.length, scale);
    finish(record, pairs, own, staging);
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

---Defines Record, `prepare` and `finish`.
---@param plan Plan
function record.include(plan)
    local p = plan.p
    local narrow = not gate.is_wide(p, "write")
    staging.include(plan)
    plan:include(RECORD {
        bytes = record.bytes(p), apart = p.dtype == "f16" and p.has.grad_initial_state or false,
        writes = narrow and "NarrowWrites writes;" or {},
        fill_writes = narrow and "record.writes.fill(own.write);" or {},
    })
    plan:include(record.by_head(p) and prepare.by_head or prepare.by_channel(p))
end

---Prepares every chunk at once, into the buffer `records`.
---@param plan Plan
---@param p Problem
function record.prepare_all(plan, p)
    local count = tokens.pieces(p, chunk.TOKENS) * p.H
    plan:buffer("records", "u8", count * record.bytes(p))
    plan:kernel {
        name = "gdn2_prepare", grid = count, block = 32, resident = 12, shared = staging.bytes(p),
        body = KERNEL { sequences = tokens.sequences(p), gates = tokens.gates(p), writes = tokens.writes(p) },
    }
end

return record
