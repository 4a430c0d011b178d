-- A chunk's queries, keys and gates in shared memory, where a warp prepares its Record from them. All arrive by one
-- batch of cp.async, so the warp waits for global memory once, and can start the next batch before it has finished.
local cuda = require "lib.template"
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local gate = require "gdn2.gate"

local staging = {}

local STAGING = cuda [[
    constexpr int panels = ceil_div(K, 32);

    // A lane's 8 channels of a panel, for its two tokens.
    template <class Element> struct PanelRows {
        Packed<Element, 8> rows[2];
    };

    // A chunk's rows of one tensor. They are 0 past the end of the sequence and of the row.
    template <class Element> struct StagedRows {
        static constexpr u32 each = 16 / sizeof(Element), parts = 8 / each;
        Vector<u32, 4> vectors[panels][2][parts][32];  // a quad copies 64 bytes of a row at once

        // Swizzled, so that no read has a bank conflict.
        static __device__ __forceinline__ u32 slot(u32 lane, u32 part) { return lane ^ (parts > 1 ? part : lane / 8); }

        __device__ __forceinline__ void fill(const Rows<const Element>& tensor, int first, int length) {
            const u32 lane = threadIdx.x % 32;
            #pragma unroll
            for (int r = 0; r < 2; r++) {
                const int t = first + lane / 4 * 2 + r;
                const Element* const row = tensor[t] + lane % 4 * each;
                #pragma unroll
                for (u32 n = 0; n < panels * parts; n++)
                    copy_async<16>(&vectors[n / parts][r][n % parts][slot(lane, n % parts)], row + 4 * each * n,
                                   t < length && (K % 32 == 0 || (4 * n + lane % 4) * each < K));
            }
        }
        __device__ __forceinline__ PanelRows<Element> operator[](int panel) const {
            const u32 lane = threadIdx.x % 32, part = lane % 4 * parts / 4, place = lane / 4 * 4 + lane * parts % 4;
            PanelRows<Element> found;
            #pragma unroll
            for (u32 n = 0; n < 2 * parts; n++)
                found.rows[n / parts].parts[n % parts] = vectors[panel][n / parts][part][slot(place + n % parts, part)];
            return found;
        }

        // 16 channels of halves, for a product that sums over them.
        __device__ __forceinline__ const void* at(int step, u32 row, u32 byte) const {
            return &vectors[step / 2][row / 8][0][slot(row % 8 * 4 + step % 2 * 2 + byte / 16, 0)];
        }
        __device__ __forceinline__ Operand left(int step) const {
            Operand operand;
            load_matrices(operand.words, at(step, threadIdx.x % 16, threadIdx.x & 16));
            return operand;
        }
        __device__ __forceinline__ Operand right(int step) const {
            return fetch<false>([&](u32 row, u32 byte) { return at(step, row, byte); });
        }
    };

    // The gates that have one element for a head, of a lane's two tokens, as they are in memory. Nothing is computed
    // here and no read has a branch, so none is waited for. The last token stands in for those after it.
    struct NarrowReads {
        erase_dtype erase[2] = {};
        ${write_dtype} write[2] = {};
        decay_dtype log_decay[2] = {};

        NarrowReads() = default;
        __device__ __forceinline__ NarrowReads(const Gates& gates, const Writes& writes, int first, int length) {
            #pragma unroll
            for (int r = 0; r < 2; r++) {
                const int t = min(first + int(threadIdx.x % 32 / 4 * 2) + r, length - 1);
                if (!wide_erase) erase[r] = *gates.erases[t];
                if (!wide_write) write[r] = *writes.rows[t];
                if (!wide_decay) log_decay[r] = *gates.log_decays[t];
            }
        }
    };

    // A warp's own shared memory.
    struct Staging {
        ${members}
        Vector<f32, 4> links[chunk_tokens][4];  // to invert

        // Once for each head.
        __device__ __forceinline__ void keep_bias(const Gates& gates) {
            ${keep_bias}
        }

        // Starts to copy the chunk from token `first`, as one group. The warp must wait for that, and synchronise.
        __device__ __forceinline__ NarrowReads fetch(const Gates& gates, const Writes& writes, int first, int length) {
            sync_warp();
            ${fills}
            copy_commit();
            return {gates, writes, first, length};
        }
    };
    static_assert(sizeof(Staging) == ${bytes});
]]

local KEEP_BIAS = "for (u32 c = threadIdx.x % 32; c < 32 * panels; c += 32) bias[c] = c < K ? gates.bias[c] : 0;"

---The tensors that have a row for each token: each one's name in Gates, and the attribute that holds its dtype.
---@param p Problem
---@return {name: string, rows: string, dtype: string}[]
function staging.tensors(p)
    local found = {
        { name = "query", rows = "queries", dtype = "dtype" }, { name = "key", rows = "keys", dtype = "dtype" },
    }
    for _, name in ipairs { "erase", "log_decay" } do
        local tensor = { name = name, rows = name .. "s", dtype = gate.DTYPES[name] }
        if gate.is_wide(p, name) then table.insert(found, tensor) end
    end
    return found
end

---Whether it has a `bias` for each channel.
---@param p Problem
---@return boolean
function staging.has_bias(p) return p.has.dt_bias and gate.is_wide(p, "log_decay") or false end

---@param p Problem
---@return integer
function staging.bytes(p)
    local of_channel = staging.has_bias(p) and 4 or 0
    for _, tensor in ipairs(staging.tensors(p)) do
        of_channel = of_channel + 16 * dtype.size[p[tensor.dtype]]
    end
    return 1024 + of_channel * expr.round_up(p.K, 32) --[[@as integer]]
end

---Defines Staging.
---@param plan Plan
function staging.include(plan)
    local p, members, fills = plan.p, {}, {}
    for i, tensor in ipairs(staging.tensors(p)) do
        members[i] = ("StagedRows<%s> %s;"):format(tensor.dtype, tensor.rows)
        fills[i] = ("%s.fill(gates.%s, first, length);"):format(tensor.rows, tensor.rows)
    end
    plan:include(STAGING {
        members = { members, staging.has_bias(p) and "f32 bias[32 * panels];" or {} }, fills = fills,
        keep_bias = staging.has_bias(p) and KEEP_BIAS or {}, bytes = staging.bytes(p),
        write_dtype = gate.DTYPES[gate.tensor(p, "write")],
    })
end

return staging
