-- Shared memory where the matrices that an epilogue reads arrive during the main loop, which has no registers to spare.
-- Each warp has its own shelf, and each lane its own places there. Runs for which there is no room are loaded later.
local cuda = require "lib.template"
local lists = require "lib.lists"

local shelf = {}

local SLOT = cuda [[
    // Stands in for a Run until it is taken. The lanes' parts lie side by side.
    template <class Run> struct Slot {
        using Part = typename Run::Part;
        static constexpr int parts = sizeof(Run) / sizeof(Part);
        char* place;

        __device__ __forceinline__ Part* part(int i) const { return (Part*)place + 32 * i + threadIdx.x % 32; }

        template <bool, class T, class Inside>
        __device__ __forceinline__ void read(const T* array, i64 offset, Inside inside) const {
            constexpr int step = sizeof(Part) / sizeof(T);
            #pragma unroll
            for (int i = 0; i < parts; i++)
                copy_async<sizeof(Part)>(part(i), array + offset + i * step, inside(i * step));
        }

        __device__ __forceinline__ Run take() const {
            Run run;
            #pragma unroll
            for (int i = 0; i < parts; i++) run.parts[i] = load<Part>(part(i));
            return run;
        }
    };
]]

local STOCK = cuda [[
    ${top}
    auto stock = [&](u32 n, i64 row, u32 column) {
        const int run = column / ${width};
        struct {
            ${members}
        } loaded{${places}};
        ${loads}
    };
    u32 stocked = 0;
    sums.each_run(place_row, sums_column, [&](i64 row, u32 column, auto&) {
        if (stocked < ${count}) stock(stocked++, row, column);
    });
    copy_commit();
]]

local TAKE = cuda [[
    auto take = [&](u32 n) {
        copy_wait<0>();
        return Loaded{${takes}};
    };
]]

local LANES = 32

---@class Shelf
---@field bytes integer at the kernel's `char* shelf`
---@field lacking number the share of the runs that it has no room for

---As much as a hook has use for.
---@param hook Hook?
---@param width integer of a run
---@param count integer of runs that each lane has
---@param room integer bytes
---@return Shelf
function shelf.fit(hook, width, count, room)
    local each = hook and hook:fetched(width) * LANES or 0
    local held = each > 0 and math.min(count, math.max(room, 0) // each) or count
    return { bytes = held * each, lacking = 1 - held / count }
end

---A copy takes whole parts of at least a word.
local function can_copy(runs)
    for _, run in ipairs(runs.declared) do
        if run.ragged or run.part_bytes < 4 then return false end
    end
    return runs.declared[1] ~= nil
end

---@param plan Plan
---@param hook Hook
---@param width integer
---@param s Shelf
---@return integer count of each lane's runs that it holds
---@return Text stock starts their copies, given the names that lib/gemm/output.lua asks for
---@return Text take defines take(n), which does for run n what the hook's `fetch` would
function shelf.code(plan, hook, width, s)
    local top, runs = hook:lower(plan, width)
    local each, starts = 0, {}
    for i, run in ipairs(runs.declared) do
        starts[i], each = each, each + run.bytes * LANES
    end
    if each > s.bytes or not can_copy(runs) then return 0, {}, {} end

    local function type_of(run) return ("Slot<%s>"):format(run.type) end
    local function place(_, i) return ("{shelf + n * %d + %d}"):format(each, starts[i]) end
    local function taken(run, i) return type_of(run) .. place(run, i) .. ".take()" end
    plan:include(SLOT)
    return s.bytes // each, STOCK {
        top = top.lines, loads = runs.loads.lines, width = width, count = s.bytes // each,
        places = lists.spelled(runs.declared, place),
        members = lists.map(runs.declared, function(run) return ("%s %s;"):format(type_of(run), run.name) end),
    }, TAKE { takes = lists.spelled(runs.declared, taken) }
end

return shelf
