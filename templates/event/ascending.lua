-- How a layout serves a weight for each synapse. Where a table's rows ascend, they are already in the layout's order,
-- so its `starts` mark off each slice's run in `indices` and `weight` themselves. No weight is copied, and so none
-- goes stale as it learns. Runs and padding cover the row, so if each run holds only its own slice's targets and the
-- padding none, the sums are right, whatever table the layout was made from.
local cuda = require "lib.template"
local runs = require "event.runs"
local sums = require "event.sums"

local ascending = {}

local WIDTH = 4 -- synapses that a thread takes of a run at a time

local ADD = cuda [[
    // A run has `lanes` threads, which usually cover it in one turn. Padding comes first in its row.
    constexpr u32 bins = Layout::bins / slices, lanes = ${lanes}, width = ${width}, depth = ${depth};
    const Layout sorted(layout);
    auto padding_of = [&](u32 row) { return n_conn - min(u32(sorted.starts(row)[Layout::bins]), u32(n_conn)); };
    bool astray = false;
    list_spikes(own_spikes, part, list, [&](u32 rows) {
        for (u32 first = threadIdx.x; first < rows * lanes; first += depth * threads) {
            u32 neurons[depth], columns[depth], ends[depth];
            #pragma unroll
            for (u32 d = 0; d < depth; d++) {
                const u32 n = first + d * threads;
                neurons[d] = list.neurons[min(n / lanes, rows - 1)];
                const u16* const starts = sorted.starts(neurons[d]);
                const u64 share = u64(number * lanes + n % lanes) * n_conn / (slices * lanes);
                const i64 likely = i64(neurons[d]) * n_conn + share;  // the slices cover the row, ahead of its starts
                prefetch(indices + likely), prefetch(weight + likely);
                const u32 padding = padding_of(neurons[d]);
                columns[d] = padding + starts[number * bins] + n % lanes;
                ends[d] = n < rows * lanes ? min(padding + starts[number * bins + bins], u32(n_conn)) : 0;
            }
            for (bool more = true; more;) {
                // All the loads go out before any is used.
                Term terms[depth * width];
                #pragma unroll
                for (u32 h = 0; h < depth * width; h++) {
                    const u32 d = h / width, column = columns[d] + h % width * lanes;
                    const i64 at = i64(neurons[d]) * n_conn + column;
                    terms[h] = {~0u, 0};
                    if (column < ends[d]) terms[h] = {target_of(indices[at]), Sum(weight[at])};
                }
                #pragma unroll
                for (u32 h = 0; h < depth * width; h++) {
                    const u32 d = h / width;
                    terms[h].place -= slice.first;
                    ${drive}
                    astray |= columns[d] + h % width * lanes < ends[d] && terms[h].place >= slice.size;
                }
                slice.add(terms);
                more = false;
                #pragma unroll
                for (u32 d = 0; d < depth; d++) more |= (columns[d] += width * lanes) < ends[d];
            }
        }

        // The slices share out a check that no synapse has grown in the padding.
        for (u32 n = threadIdx.x; n < rows * lanes; n += threads) {
            const u32 row = list.neurons[n / lanes], padding = padding_of(row);
            for (u32 column = number * lanes + n % lanes; column < padding; column += slices * lanes)
                astray |= indices[i64(row) * n_conn + column] != -1;
        }
    });
    if (astray) report(bad_order);
]]

local COMPLAINT = "ascending=true expects each row in ascending order, with any -1 first"

---Declares the fault `bad_order`, and returns the statements that add a part's runs to its slice.
---@param plan Plan
---@param spec RunsSpec
---@return Text
function ascending.include(plan, spec)
    local lanes = runs.lanes(spec, WIDTH)
    local complaint = ("is not in its layout's order: %s, and event.prepare after each edit"):format(COMPLAINT)
    plan:fault("bad_order", { tensor = "indices", complaint = complaint })
    return ADD {
        lanes = lanes, width = WIDTH,
        depth = math.min(math.ceil(spec.count * lanes / spec.threads), sums.type(plan.p) == "f64" and 1 or 2),
        drive = plan.p.binary and {} or "terms[h].amount *= drive_of<Sum>(own_spikes, neurons[d]);",
    }
end

---For `validate`.
---@param plan Plan
function ascending.validate(plan)
    plan:rule {
        tensor = "indices",
        over = { "i < n_pre", "j < n_conn" },
        broken = "j > 0 && indices(i, j) < indices(i, j - 1)",
        complaint = "is below the entry before it: " .. COMPLAINT,
    }
end

return ascending
