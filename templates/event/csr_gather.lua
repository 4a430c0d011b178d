-- event.csr_gather: the transpose of event.csr_scatter. It is a sparse matrix-vector product in CSR format.
--
-- A group of lanes sums a segment, and none is longer than two tiles, whatever the rows' lengths. Tiles cut the
-- synapses evenly. Each that lies within one row is a segment, and so is what such tiles leave of each row. A last
-- kernel adds up a row's segments in a fixed order.
local cuda = require "lib.template"
local expr = require "lib.expr"
local gather = require "event.gather"
local machine = require "event.machine"
local offsets = require "event.offsets"
local signature = require "event.signature"
local staging = require "event.staging"
local targets = require "event.targets"
local wiring = require "event.wiring"

local op = { api = 1, doc = "Each neuron's weighted sum over its targets: the transpose of event.csr_scatter" }

op.attributes = signature.attributes { "dtype", "index_dtype", "offset_dtype", "shared" }

op.dims = signature.dims { "B", "n_pre", "nnz", "n_post" }

function op.tensors(p)
    return {
        { "post", shape = "B, n_post" },
        signature.weight(p, "weight", "in", "nnz"),
        signature.indices("in", "nnz"),
        signature.offsets(),
        { "pre", shape = "B, n_pre", role = "out" },
    }
end

op.gradient = signature.gradient_of_gather("event.csr_scatter", "event.csr_weight_grad")
op.linear = gather.linear

local TILE, DEPTH = 32, 4 -- of a lane: synapses in a tile, and vectors in flight
local FINISHERS = 256 -- threads in a block of the last kernel

local ceil_div = expr.ceil_div --[[@as fun(a: integer, b: integer): integer]]

local function shape(p, c)
    local tiles = p.nnz // (TILE * c.lanes)
    return staging.shape(p, c, p.n_pre + tiles), tiles
end

op.space = { version = 1, knobs = staging.knobs {}, legal = staging.legal }

function op.space.estimate(p, c)
    if signature.is_unconnected(p) then return 0 end
    local s, tiles = shape(p, c)
    local ends, span = math.min(wiring.row(p), TILE * c.lanes), c.lanes * signature.widest(p, "weight")
    local synapses = (p.nnz + p.n_pre * span) / s.parts -- with the lanes that a row's end leaves idle
    local reading = signature.synapse_bytes(p) * math.max(1, 8 / span) / machine.BYTES
    return machine.kernel(p.target, {
        blocks = p.B * s.slices * s.parts, threads = c.block, shared = s.shared,
        waits = ceil_div(s.turns, s.parts) * (1 + 2 * ceil_div(ends, span * DEPTH)),
        busy = synapses * (reading + 1 / s.slices / staging.fetching(p, c)) + s.shared / machine.BYTES,
    }) + machine.pass(p.target, 8.0 * p.B * s.slices * (p.n_pre + tiles))
end

local TILES = cuda [[
    using Real = ${real};
    constexpr u32 slices = ${slices}, tile = ${tile}, tiles = nnz / tile;
    constexpr i64 segments = i64(tiles) + n_pre;

    // The tiles that lie wholly within a row.
    __device__ __forceinline__ Span tiles_within(Span row) {
        const u32 first = ceil_div(row.begin, tile);
        return {first, max(first, row.end / tile)};
    }
]]

local MARK = cuda [[
    const Offsets rows{offsets.data, bad_offsets};
    const Span within = tiles_within(rows.span(rows.row_of(t * tile)));
    is_segment[t] = within.begin <= t && t < within.end;
]]

local SEGMENTS = cuda [[
    // A block has a slice of post, and takes a part of the segments.
    constexpr u32 parts = ${s.parts}, range = ${s.range}, threads = ${c.block};
    constexpr u32 lanes = ${c.lanes}, width = ${width}, depth = ${depth}, height = threads / lanes;
    constexpr u32 in_vectors = nnz / width * width;
    constexpr bool weighted = ${weighted};
    using Weights = Vector<dtype, weighted ? width : 1>;
    const u32 slice = blockIdx.x % slices, b = blockIdx.x / slices % u32(B), part = blockIdx.x / slices / u32(B);
    const u32 first = slice * range, size = min(n_post - first, range);
    const dtype* values = post + i64(b) * n_post + first;
    let_next_start();
    ${stage}

    RangeCheck checked;
    for (i64 top = part * height; top < segments; top += parts * height) {
        // A segment is a span less a gap, which in a row is its tiles.
        const i64 segment = top + threadIdx.x / lanes;
        Span span = {}, gap = {};
        if (segment < tiles) {
            if (is_segment[segment]) span = {u32(segment * tile), u32(segment * tile + tile)};
        } else if (segment < segments) {
            span = Offsets{offsets, bad_offsets}.span(segment - tiles);
            gap = tiles_within(span);
        }
        const u32 skipped = (gap.end - gap.begin) * tile, head = span.begin % width, begin = span.begin - head;
        const u32 length = min(span.end, in_vectors) - begin - skipped;

        Real sum = 0;
        auto add = [&](index_dtype index, Real strength, bool inside) {
            const u32 place = checked(inside ? target_of(index) : ~0u) - first;
            const bool own = place < size;
            const Real held = own || ${staged} ? Real(values[own ? place : 0]) : 0;
            sum += (own ? strength : 0) * (own ? held : 0);
        };

        // Main loop, over aligned vectors. All loads go out before any is used, and one past the end repeats the last.
        #pragma unroll 1
        for (u32 n = threadIdx.x % lanes * width; n < length; n += depth * lanes * width) {
            Vector<index_dtype, width> targets[depth];
            Weights weights[depth];
            #pragma unroll
            for (u32 d = 0; d < depth; d++) {
                u32 at = begin + min(n + d * lanes * width, (length - 1) / width * width);
                if (at >= gap.begin * tile) at += skipped;
                targets[d] = load<Vector<index_dtype, width>>(indices + at);
                if constexpr (weighted) weights[d] = load<Weights>(weight + at);
            }
            #pragma unroll
            for (u32 m = 0; m < depth * width; m++) {
                const u32 d = m / width, j = m % width, position = n + d * lanes * width + j;
                add(targets[d][j], weighted ? Real(weights[d][j]) : 1, position - head < length - head);
            }
        }

        // The last few synapses of all fill no vector.
        if constexpr (in_vectors < nnz)
            for (u32 at = max(span.begin, in_vectors) + threadIdx.x % lanes; at < span.end; at += lanes)
                add(indices[at], weighted ? Real(weight[at]) : 1, true);

        // Reduce over the lanes, and store.
        sum = sum_over_lanes<lanes>(sum);
        if (threadIdx.x % lanes == 0 && segment < segments)
            partial[(i64(b) * slices + slice) * segments + segment] = sum;
    }
    checked.finish(bad_indices);
]]

local FINISH = cuda [[
    // A thread adds up a row's segments. Where those are many, its whole warp does.
    constexpr u32 blocks = ceil_div(u32(n_pre), ${threads}u), few = 4;
    const u32 b = blockIdx.x / blocks, row = blockIdx.x % blocks * blockDim.x + threadIdx.x, lane = threadIdx.x % 32;
    const Span own = row < n_pre ? tiles_within(Offsets{offsets, bad_offsets}.span(row)) : Span{};
    await_previous();
    auto add = [&](u32 begin, u32 end, u32 step) {
        f64 sum = 0;
        for (u32 segment = begin; segment < end; segment += step)
            for (u32 slice = 0; slice < slices; slice++) sum += partial[(i64(b) * slices + slice) * segments + segment];
        return sum;
    };
    const bool is_hub = own.end - own.begin > few;
    f64 sum = is_hub ? 0 : add(own.begin, own.end, 1);
    for (u32 hubs = warp_ballot(is_hub); hubs; hubs &= hubs - 1) {
        const u32 hub = lowest_bit(hubs), begin = warp_shuffle(own.begin, hub), end = warp_shuffle(own.end, hub);
        const f64 total = warp_sum(add(begin + lane, end, 32));
        if (lane == hub) sum = total;
    }
    if (row >= n_pre) return;
    sum += add(tiles + row, tiles + row + 1, 1);
    pre[i64(b) * n_pre + row] = dtype(sum == 0 ? 0 : sum * ${scale});
]]

function op.plan(plan, p, c)
    if signature.is_unconnected(p) then
        targets.check(plan)
        return plan:fill("pre", 0)
    end
    local real, s, tiles = signature.real(p), shape(p, c)
    targets.declare_fault(plan)
    offsets.include(plan)
    plan:include(TILES { real = real, slices = s.slices, tile = TILE * c.lanes })
    plan:buffer("is_segment", "u8", tiles)
    plan:buffer("partial", real, p.B * s.slices * (tiles + p.n_pre))
    plan:loop { name = "mark_tiles", over = { "t < " .. tiles }, body = MARK }
    staging.kernel(plan, c, s, "gather_segments", SEGMENTS {
        s = s, c = c, stage = s.stage, staged = c.strategy == "staged", weighted = not p.shared,
        width = signature.widest(p, "weight"), depth = DEPTH,
    })
    plan:kernel {
        name = "gather_finish", grid = p.B * ceil_div(p.n_pre, FINISHERS), block = FINISHERS,
        body = FINISH { threads = FINISHERS, scale = p.shared and "f64(weight[0])" or "1" },
    }
end

op.reference, op.sample, op.validate, op.cost = gather.reference, gather.sample, gather.validate, gather.cost

return op
