-- How kernels read the offsets of compressed sparse rows, and report those that fall or leave the synapses.
local cuda = require "lib.template"
local wiring = require "event.wiring"

local offsets = {}

local OFFSETS = cuda [[
    // The synapses of a row.
    struct Span {
        u32 begin, end;
    };

    struct Offsets {
        const ${offset}* data;
        Fault fault;

        // A row with bad offsets is reported, and has no synapses.
        __device__ __forceinline__ Span span(u32 row) const {
            const ${offset} begin = data[row], end = data[row + 1];
            if (0 <= begin && begin <= end && end <= ${synapses}) return {u32(begin), u32(end)};
            report(fault);
            return {};
        }

        // The last row that begins at or before a synapse, by bisection.
        __device__ __forceinline__ u32 row_of(u32 synapse) const {
            u32 row = 0;
            for (u32 rows = ${dim}; rows > 1; rows -= rows / 2)
                if (data[row + rows / 2] <= i64(synapse)) row += rows / 2;
            return row;
        }
    };
]]

local function expectation(p)
    return ("expected offsets that never fall, from 0 to at most nnz=%d"):format(wiring.synapses(p))
end

---Defines `Span` and `Offsets`, and declares the fault `bad_offsets`.
---@param plan Plan
---@param rows RowSet? the network's own unless given
function offsets.include(plan, rows)
    rows = rows or wiring.own(plan.p)
    plan:include(OFFSETS(rows))
    local complaint = "has an entry out of order: " .. expectation(plan.p)
    plan:fault("bad_offsets", { tensor = rows.offsets, complaint = complaint })
end

---For a loop: the neuron whose row has a place, in a table or in ragged rows.
---@param plan Plan
---@param place string CUDA
---@return string
function offsets.source_of(plan, place)
    if not wiring.is_ragged(plan.p) then return place .. " / n_conn" end
    plan:include(OFFSETS(wiring.own(plan.p)))
    return ("Offsets{offsets.data}.row_of(%s)"):format(place)
end

---Checks them all, for a plan with no other kernel that reads them.
---@param plan Plan
function offsets.check(plan)
    offsets.include(plan)
    plan:loop { name = "check_offsets", over = { "i < n_pre" }, body = "Offsets{offsets.data, bad_offsets}.span(i);" }
end

---For `validate`.
---@param plan Plan
---@param rows RowSet
function offsets.validate(plan, rows)
    plan:rule {
        tensor = rows.offsets,
        over = { ("i < %s + 1"):format(rows.dim) },
        broken = cuda "${offsets}(i) < (i ? ${offsets}(i - 1) : 0) || ${offsets}(i) > ${synapses}"(rows),
        complaint = "is out of order: " .. expectation(plan.p),
    }
end

return offsets
