-- The gather with one weight and a layout. A slice of `post` reads only its own run of each row, at 16 bits a synapse,
-- where with the plain table every slice reads all of it.
local cuda = require "lib.template"
local expr = require "lib.expr"
local layout = require "event.layout"
local machine = require "event.machine"
local staging = require "event.staging"

local gather_layout = {}

local WIDTH, MOST_DEPTH = 8, 5 -- targets in an access, and accesses in flight

local KERNEL = cuda [[
    // A block has a slice of post, and takes a part of the rows.
    using Real = ${real};
    using Sum = ${sum};
    constexpr u32 slices = ${s.slices}, parts = ${s.parts}, range = ${s.range}, threads = ${c.block};
    constexpr u32 lanes = ${c.lanes}, width = ${width}, depth = ${depth}, height = threads / lanes;
    const u32 slice = blockIdx.x % slices, b = blockIdx.x / slices % u32(B), part = blockIdx.x / slices / u32(B);
    const u32 first = min(slice * range, u32(n_post)), size = min(n_post - first, range);
    await_stream();
    const Layout sorted(layout);
    if (blockIdx.x == gridDim.x - 1) check_layout(sorted, indices, bad_layout);
    const Real scale = sorted.suits(n_pre) ? Real(weight[0]) : bit_cast<f32>(~0u);
    const dtype* values = post + i64(b) * n_post + first;
    ${stage}

    // Where a row's run lies is read a turn ahead.
    struct Run {
        u16 begin, end;
    };
    auto row_of = [](i64 top) { return min(top + threadIdx.x / lanes, i64(n_pre - 1)); };
    auto run_of = [&](i64 top) {
        const u16* const starts = sorted.starts(row_of(top)) + slice * (Layout::bins / slices);
        return Run{starts[0], starts[Layout::bins / slices]};
    };
    Run next = run_of(part * height);

    // Main loop: `lanes` threads sum each run's vectors of targets.
    for (i64 top = part * height; top < n_pre; top += parts * height) {
        const u32 begin = next.begin, end = size ? min(u32(next.end), u32(n_conn)) : 0;
        const u16* const targets = sorted.targets(row_of(top));
        next = run_of(top + parts * height);
        const u32 own = (begin / width + threadIdx.x % lanes) * width;
        Sum sum = 0;
        #pragma unroll 1
        for (u32 column = own; column < end; column += depth * lanes * width) {
            // All the loads go out before any is used.
            Vector<u32, width / 2> pairs[depth] = {};
            #pragma unroll
            for (u32 d = 0, at = column; d < depth; d++, at += lanes * width)
                if (at < end) pairs[d] = load<Vector<u32, width / 2>>(targets + at);
            #pragma unroll
            for (u32 n = 0; n < depth * width; n++) {
                const u32 at = column + n / width * lanes * width + n % width;
                const u16 place = (pairs[n / width][n % width / 2] >> n % 2 * 16) - first;
                const Real value = Real(values[min(u32(place), size - 1)]);
                sum += at < end && (n >= width || at >= begin) ? value : 0;
            }
        }

        // Reduce over the lanes, and store.
        sum = sum_over_lanes<lanes>(sum);
        if (const i64 row = top + threadIdx.x / lanes; threadIdx.x % lanes == 0 && row < n_pre)
            ${into}[(i64(b) * slices + slice) * n_pre + row] = ${type}(sum == 0 ? 0 : sum * scale);
    }
]]

---The accesses with which a thread usually covers its share of a run.
local function accesses(p, c, s)
    local length = p.n_conn / s.slices
    local spread = s.slices > 1 and 2.5 * math.sqrt(length * (1 - 1 / s.slices)) + WIDTH or 0
    return math.ceil((length + spread) / (WIDTH * c.lanes))
end

local function depth(p, c, s)
    local all = accesses(p, c, s)
    return expr.ceil_div(all, expr.ceil_div(all, MOST_DEPTH)) --[[@as integer]]
end

---What a block takes for one turn of rows.
---@param p Problem
---@param c Config
---@param s Staging
---@return number waits
---@return number busy
function gather_layout.turn(p, c, s)
    local rows, fetching = c.block // c.lanes, staging.fetching(p, c)
    local bytes = (2 * p.n_conn / s.slices + 64) * math.max(1, (256 / (2 * WIDTH * c.lanes)) ^ 0.5)
    return accesses(p, c, s) / depth(p, c, s),
        rows * bytes / machine.BYTES + c.block * WIDTH * accesses(p, c, s) / fetching
end

---@param plan Plan
---@param c Config
---@param s Staging
---@param holes table that the plain kernel has too
function gather_layout.plan(plan, c, s, holes)
    layout.include_check(plan)
    holes.width, holes.depth = WIDTH, depth(plan.p, c, s)
    staging.kernel(plan, c, s, "gather_layout", KERNEL(holes))
end

return gather_layout
