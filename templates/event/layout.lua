-- A layout, as event.prepare writes it and the scatter and the gather read it: each row's targets, in G equal bins.
--
--     header   u32 [4]       the tag, n_pre, n_conn and n_post
--     then for each row, in u16, each part padded with zeros to 16 bytes:
--     starts   [G + 1]       where each bin's targets begin, and where the last one's end
--     targets  [n_conn]      their low 16 bits, by bin and then by column. Padding is left out
--
-- A block owns fewer than 2^16 neighbouring targets, so the low bits tell which. Where that would take more room than
-- the table itself, or gain nothing, a layout is its header alone. Every byte is defined. Readers bound whatever they
-- find here, so that no content can lead them outside their arguments.
local cuda = require "lib.template"
local expr = require "lib.expr"
local targets = require "event.targets"

local layout = {}

local MOST_BINS, NARROWEST_BIN, WIDEST_BIN = 128, 32, 1 << 15
local FEWEST_SYNAPSES, MOST_SYNAPSES = 48, (1 << 16) - 1 -- in a row

---@class Bins
---@field count integer a power of two, or 0 for a header alone
---@field width integer targets
---@field starts integer the room for them in a row
---@field pitch integer of the rows

---@param p Problem
---@return Bins
function layout.bins(p)
    local count = MOST_BINS
    while count > 1 and (2 * count > p.n_conn or count * NARROWEST_BIN > p.n_post) do
        count = count // 2
    end
    local width, starts = expr.ceil_div(p.n_post, count), expr.round_up(count + 1, 8)
    local worthwhile = p.n_conn >= FEWEST_SYNAPSES and p.n_conn <= MOST_SYNAPSES and width > 0 and width <= WIDEST_BIN
    if not worthwhile or p.index_dtype == "u16" then return { count = 0, width = 1, starts = 0, pitch = 0 } end
    return { count = count, width = width, starts = starts, pitch = starts + expr.round_up(p.n_conn, 8) }
end

---@param role "in"|"out"
---@return TensorSpec
function layout.tensor(role)
    return {
        "layout", role = role, optional = role == "in", opaque = true, compare_as = "u16",
        bytes = function(p) return 16 + p.n_pre * (2 * layout.bins(p).pitch) end,
        shape_note = "which event.prepare gives for a table of this shape",
        doc = role == "in" and "from event.prepare, of the same table" or nil,
    }
end

local LAYOUT = cuda [[
    struct Layout {
        static constexpr u32 tag = 0x316c654b;  // "Kel1"
        static constexpr u32 bins = ${count}, bin_width = ${width}, pitch = ${pitch};
        Vector<u32, 4>* header;

        __device__ __forceinline__ Layout(const void* bytes) : header((Vector<u32, 4>*)bytes) {}
        __device__ __forceinline__ u16* starts(i64 row) const { return (u16*)(header + 1) + row * pitch; }
        __device__ __forceinline__ u16* targets(i64 row) const { return starts(row) + ${starts}; }

        __device__ __forceinline__ void sign(u32 rows) const { *header = {tag, rows, n_conn, n_post}; }
        __device__ __forceinline__ bool suits(u32 rows) const {
            const Vector<u32, 4> found = *header;
            return found[0] == tag && found[1] == rows && found[2] == n_conn && found[3] == n_post;
        }
    };
]]

---Defines `Layout`.
---@param plan Plan
function layout.include(plan)
    targets.include(plan)
    plan:include(LAYOUT(layout.bins(plan.p)))
end

local CHECK = cuda [[
    // One warp checks the header, and 32 rows across the table. A row's first synapse must open its bin, and its last
    // must close one.
    __device__ __forceinline__ void check_layout(Layout layout, const index_dtype* indices, Fault fault) {
        const i64 row = n_pre - 1 - i64(threadIdx.x) * ceil_div(i64(n_pre), 32);
        if (threadIdx.x >= 32 || row < 0) return;
        auto has_end = [&](u32 last) {
            const u32 target = target_of(indices[row * n_conn + last * (n_conn - 1)]);
            const u32 place = layout.starts(row)[min(target, u32(n_post - 1)) / Layout::bin_width + last] - last;
            return (layout.targets(row)[min(place, u32(n_conn - 1))] == u16(target)) | (target >= n_post);
        };
        if (u32(has_end(0)) + has_end(1) + layout.suits(n_pre) < 3) report(fault);
    }
]]

---Defines that and `check_layout`, and declares the fault `bad_layout`.
---@param plan Plan
function layout.include_check(plan)
    local complaint = "was not made from these indices with n_post=%d: make one with event.prepare"
    layout.include(plan)
    plan:include(CHECK)
    plan:fault("bad_layout", { tensor = "layout", complaint = complaint:format(plan.p.n_post) })
end

local SPELL = cuda [[
    using Table = View<const index_dtype, 2>;

    // Calls put(place, value) once for everything in a row of the layout.
    template <class Put> __device__ void spell_row(Layout layout, Table table, i64 i, Put put) {
        u32 next[Layout::bins + 1] = {};
        for (int j = 0; j < n_conn; j++)
            if (target_of(table(i, j)) < n_post) next[table(i, j) / Layout::bin_width + 1]++;
        for (u32 bin = 1; bin <= Layout::bins; bin++) next[bin] += next[bin - 1];
        u16 *const starts = layout.starts(i), *const targets = layout.targets(i);
        for (u32 bin = 0; starts + bin < targets; bin++) put(starts[bin], bin <= Layout::bins ? next[bin] : 0);
        for (int j = 0; j < n_conn; j++)
            if (target_of(table(i, j)) < n_post) put(targets[next[table(i, j) / Layout::bin_width]++], table(i, j));
        for (u16* rest = targets + next[Layout::bins]; rest < starts + Layout::pitch; rest++) put(*rest, 0);
    }

    __device__ void write_row(Layout layout, Table table, i64 i) {
        spell_row(layout, table, i, [](u16& place, u16 value) { place = value; });
    }

    __device__ bool row_differs(Layout layout, Table table, i64 i) {
        bool differs = false;
        spell_row(layout, table, i, [&](u16& place, u16 value) { differs |= place != value; });
        return differs;
    }
]]

---Writes `layout` from `indices`, a thread for each row.
---@param plan Plan
function layout.reference(plan)
    layout.include(plan)
    plan:loop { name = "reference_header", over = { "once < 1" }, body = "Layout(layout.data).sign(n_pre);" }
    if layout.bins(plan.p).count == 0 then return end
    plan:include(SPELL)
    local body = "write_row(layout.data, {indices.data, {n_conn, 1}}, i);"
    plan:loop { name = "reference_rows", over = { "i < n_pre" }, body = body }
end

---For `validate`: that the tensor `layout` is one, and belongs to `indices`.
---@param plan Plan
function layout.validate(plan)
    local p = plan.p
    layout.include(plan)
    plan:rule {
        tensor = "layout",
        over = { "byte < 1" },
        broken = "!Layout(layout.data).suits(n_pre)",
        complaint = ("does not start a layout for n_pre=%d n_conn=%d n_post=%d: make one with event.prepare"):format(
            p.n_pre, p.n_conn, p.n_post),
    }
    if layout.bins(p).count == 0 then return end
    plan:include(SPELL)
    plan:rule {
        tensor = "indices",
        over = { "i < n_pre" },
        broken = "row_differs(layout.data, indices, i)",
        complaint = "is not the row that the layout has, so that must have been made from another table",
    }
end

return layout
