-- How one warp works out the rows of a chunk's Record from its Staging, of which `count` tokens are real. It returns
-- the links below the diagonal, and the scores on and above it. A lane has two tokens, and 8 channels of each panel.
-- docs/gdn2-algebra.md derives both ways.
local cuda = require "lib.template"
local gate = require "gdn2.gate"
local staging = require "gdn2.staging"

local prepare = {}

local BY_CHANNEL = cuda [[
    __device__ __forceinline__ Block prepare(Record& record, const Staging& staging, const NarrowGates& own,
                                             const DecayGate<f32>& decay_gate, int count, f32 scale) {
        const u32 lane = threadIdx.x % 32;

        // The norms.
        Block query_query = {}, key_key = {};
        #pragma unroll
        for (int step = 0; l2norm && step < 2 * panels; step++) {
            query_query.add(staging.queries.left(step), staging.queries.right(step));
            key_key.add(staging.keys.left(step), staging.keys.right(step));
        }
        const f32 of_query[] = {scale * inverse_norm(query_query, 0), scale * inverse_norm(query_query, 1)};
        const f32 of_key[] = {inverse_norm(key_key, 0), inverse_norm(key_key, 1)};

        // One product for each level. Odd groups put their probes on the left and their queries on the right, and even
        // groups their keys on both sides. So the links come out below the diagonal, and the scores above it.
        Block products[levels] = {};
        f32 own_score[2] = {};
        #pragma unroll 1
        for (int panel = 0; panel < panels; panel++) {
            const PanelRows given_query = staging.queries[panel], given_key = staging.keys[panel];
            ${erase}
            ${log_decay}
            Vector<u32, 4> query[2], key[2], probe[2];

            // Four channels make a step of the products. It leaves their words of the Record.
            #pragma unroll
            for (int step = 0; step < 2; step++) {
                Decays<2, 4> decays[4];
                f32 q[2][4], k[2][4], p[2][4];
                #pragma unroll
                for (int i = 0; i < 4; i++) {
                    const int at = 4 * step + i;
                    decays[i] = Decays<2, 4>({log_decay(0, at), log_decay(1, at)});
                    #pragma unroll
                    for (int r = 0; r < 2; r++) {
                        q[r][i] = of_query[r] * given_query.rows[r][at];
                        k[r][i] = of_key[r] * given_key.rows[r][at];
                        own_score[r] += q[r][i] * k[r][i];
                        q[r][i] *= decays[i].since[0][r];
                        p[r][i] = -erase(r, at) * k[r][i] * decays[i].since[0][r];
                    }
                }
                auto word = [](const f32 (&x)[2][4], int n) { return pack(x[n % 2][n & 2], x[n % 2][n | 1]); };
                #pragma unroll
                for (int level = 0; level < levels; level++) {
                    Operand left, right;
                    #pragma unroll
                    for (int n = 0; n < 4; n++) {
                        const bool odd = decays[0].in_odd_group(level, n % 2);
                        const u32 of_even = word(k, n), on_left = word(p, n), on_right = word(q, n);
                        left.words[n] = odd ? on_left : of_even, right.words[n] = odd ? on_right : of_even;
                    }
                    products[level].add(left, right.other_side());
                    #pragma unroll
                    for (int n = 0; n < 8; n++) {
                        const int r = n / 4, i = n % 4;
                        q[r][i] *= decays[i].before(level, r), p[r][i] *= decays[i].before(level, r);
                        k[r][i] *= decays[i].after(level, r);
                    }
                }
                #pragma unroll
                for (int n = 0; n < 4; n++) {
                    const int w = 2 * step + n / 2;
                    probe[n % 2][w] = word(p, n), query[n % 2][w] = word(q, n), key[n % 2][w] = word(k, n);
                    if (lane < 4 && n % 2)
                        put(record.decay[panel][w] + 2 * lane, {decays[n - 1].whole, decays[n].whole});
                }
            }
            record.probes.fill(panel, probe), record.queries.fill(panel, query), record.keys.fill(panel, key);
        }

        const f32 diagonal[] = {sum_over_lanes<4>(own_score[0]), sum_over_lanes<4>(own_score[1])};
        return make_block([&](int r, int i) {
            f32 x = diagonal[r];
            #pragma unroll
            for (int level = 0; level < levels; level++) x = Pair(r, i).meets(level) ? products[level].at(r, i) : x;
            return x;
        });
    }
]]

local ERASES = {
    narrow = "auto erase = [&](int r, int) { return own.erase[r]; };",
    wide = "auto erase = [given = staging.erases[panel]](int r, int i) { return given.rows[r][i]; };",
}

local DECAYS = {
    narrow = "auto log_decay = [&](int r, int) { return own.log_decay[r]; };",
    wide = cuda [[
        const PanelRows given_decay = staging.log_decays[panel];
        auto log_decay = [&](int r, int i) {
            const int c = 32 * panel + lane % 4 * 8;
            const bool real = lane / 4 * 2 + r < count && (K % 32 == 0 || c < K);
            const f32 found = decay_gate(given_decay.rows[r][i]${bias});
            return (raw_decay && !real) || (own.apart && !r) ? 0 : found;
        };
    ]],
}

---For any gates.
---@param p Problem
---@return Code
function prepare.by_channel(p)
    local bias = staging.has_bias(p) and " + staging.bias[c + i]" or ""
    return BY_CHANNEL {
        erase = gate.is_wide(p, "erase") and ERASES.wide or ERASES.narrow,
        log_decay = gate.is_wide(p, "log_decay") and DECAYS.wide { bias = bias } or DECAYS.narrow,
    }
end

---For one decay and one erase gate in a head, as in Gated DeltaNet. They factor out of the sums over channels, as the
---norms do. So the rows go into the tensor cores as they are in memory, and each element is scaled only once.
prepare.by_head = cuda [[
    __device__ __forceinline__ Block prepare(Record& record, const Staging& staging, const NarrowGates& own,
                                             const DecayGate<f32>&, int, f32 scale) {
        const u32 lane = threadIdx.x % 32;

        // The products of all pairs of rows.
        Block key_key = {}, key_query = {}, query_query = {};
        #pragma unroll
        for (int step = 0; step < 2 * panels; step++) {
            const Operand keys = staging.keys.left(step), queries = staging.queries.right(step);
            key_key.add(keys, staging.keys.right(step));
            key_query.add(keys, queries);
            if (l2norm) query_query.add(staging.queries.left(step), queries);
        }
        const f32 of_query[] = {scale * inverse_norm(query_query, 0), scale * inverse_norm(query_query, 1)};
        const f32 of_key[] = {inverse_norm(key_key, 0), inverse_norm(key_key, 1)};

        // The Record's rows, from a second reading.
        const Decays<2, 4> rows(own.log_decay);
        auto scaled = [](const Packed<dtype, 8>& row, f32 factor) {
            Vector<u32, 4> words;
            #pragma unroll
            for (int w = 0; w < 4; w++) words[w] = pack(factor * row[2 * w], factor * row[2 * w + 1]);
            return words;
        };
        #pragma unroll 4
        for (int panel = 0; panel < panels; panel++) {
            const PanelRows given_query = staging.queries[panel], given_key = staging.keys[panel];
            Vector<u32, 4> probe[2], query[2], key[2];
            #pragma unroll
            for (int r = 0; r < 2; r++) {
                query[r] = scaled(given_query.rows[r], of_query[r] * rows.since[levels][r]);
                probe[r] = scaled(given_key.rows[r], -own.erase[r] * of_key[r] * rows.since[levels][r]);
                key[r] = scaled(given_key.rows[r], of_key[r] * rows.until[levels][r]);
            }
            record.probes.fill(panel, probe), record.queries.fill(panel, query), record.keys.fill(panel, key);
            record.decay[panel][lane / 8][lane % 8] = rows.whole;
        }

        // The links below the diagonal and the scores above it, each with the decay between its two tokens.
        f32 log_decay[4], column_of_query[4], column_of_key[4];
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            auto of_column = [&](const f32 (&x)[2]) { return warp_shuffle(x[i % 2], lane % 4 * 8 + i / 2 * 4); };
            log_decay[i] = of_column(own.log_decay);
            column_of_query[i] = l2norm ? of_column(of_query) : scale;
            column_of_key[i] = l2norm ? of_column(of_key) : 1;
        }
        const Decays<4, 1> columns(log_decay);
        return make_block([&](int r, int i) {
            const Pair pair(r, i);
            f32 since = 1, until = 1;
            #pragma unroll
            for (int level = 0; level < levels; level++) {
                const bool later = rows.in_odd_group(level, r);
                since = !pair.meets(level) ? since : later ? rows.since[level][r] : columns.since[level][i];
                until = !pair.meets(level) ? until : later ? columns.until[level][i] : rows.until[level][r];
            }
            const f32 link = -own.erase[r] * column_of_key[i] * key_key.at(r, i);
            const f32 product = pair.row > pair.column ? link : column_of_query[i] * key_query.at(r, i);
            return of_key[r] * since * until * product;
        });
    }
]]

return prepare
