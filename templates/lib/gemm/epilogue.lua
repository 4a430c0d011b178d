-- The epilogue of a matrix product: a row map, a function and a store. A warp calls
--
--     epilogue(acc, work, row_of, first_column)
--
-- for each of its accumulators, where row_of maps the accumulator's rows to those of the work tile's plane. The store
-- is direct or by TMA. Under split-K it goes to the workspace, and the function runs in the reduction instead.
local cuda = require "lib.template"
local expr = require "lib.expr"
local matrix = require "lib.gemm.matrix"
local prefetch = require "lib.fuse.prefetch"
local split_k = require "lib.gemm.split_k"
local tma = require "lib.gemm.tma"

local EPILOGUE = cuda [[
    auto ${name} = [&](const auto& acc, WorkTile work, auto row_of, u32 first_column${buffer}) {
        ${plane}
        ${definitions}
        ${each_vector}
    };
]]

local EACH_VECTOR = cuda [[
    ${acc}.each_vector(row_of, first_column, [&](u32 n, i64 out_row, u32 out_column, auto& values) {
        ${apply}
        ${store}
    });
]]

local EACH_VECTOR_AHEAD = cuda [[
    auto fetch_at = [&](i64 out_row, u32 out_column) { return fetch(${row}, out_column); };
    each_vector_ahead<${ahead}, ${prefetched}>(${acc}, row_of, first_column, fetch_at, ${take},
        [&](u32 n, i64 out_row, u32 out_column, const Loaded& loaded, auto& values) {
            finish(${row}, out_column, loaded, values);
            ${store}
        });
]]

local AHEAD = cuda [[
    // As each_vector, with the global loads of the next few vectors in flight. The first ones may be in the prefetch
    // buffer, and then more can be in flight, since each vector that is finished frees its registers.
    // `take` must be callable even with no buffer: NVRTC 12.0 to 12.3 check a discarded branch in a generic lambda.
    template <u32 ahead, u32 prefetched, class Acc, class RowMap, class Fetch, class Take, class Visit>
    __device__ __forceinline__ void each_vector_ahead(const Acc& acc, RowMap row_of, u32 first_column, Fetch fetch,
                                                      Take take, Visit visit) {
        constexpr u32 lead = prefetched + ahead, count = Acc::vectors;
        i64 rows[count];
        u32 columns[count];
        Acc::each_position(row_of, first_column, [&](u32 n, i64 row, u32 column) {
            rows[n] = row, columns[n] = column;
        });
        decltype(fetch(0, 0)) loaded[count];
        #pragma unroll
        for (u32 n = prefetched; n < lead && n < count; n++) loaded[n] = fetch(rows[n], columns[n]);
        acc.each_vector([](u32 row) { return row; }, 0, [&](u32 n, u32, u32, auto& values) {
            if constexpr (prefetched > 0)
                if (n < prefetched) loaded[n] = take(n);
            visit(n, rows[n], columns[n], loaded[n], values);
            if (n + lead < count) loaded[n + lead] = fetch(rows[n + lead], columns[n + lead]);
        });
    }
]]

-- Past the edges it works on the last row or column. With no branch around it, the compiler can share its loads.
local APPLY = cuda [[
    #pragma unroll
    for (u32 i = 0; i < sizeof values / sizeof(f32); i++) {
        const i64 row = min(out_row, i64(${rows}) - 1), column = min(out_column + i, ${columns} - 1u);
        f32& value = values[i];
        ${apply}
    }
]]

local STORE = cuda [[
    if (out_row < ${rows}) store_vector<${width}, ${whole}>(${address}, out_column, ${columns}, values);
]]

local ADD = cuda [[
    if (${adds}out_row < ${rows} && out_column < ${columns})
        return add_global(${address} + out_column, bit_cast<Vector<f32, sizeof values / sizeof(f32)>>(values));
]]

local TMA_STORE = cuda [[
    TmaStore<${dtype}, ${buffers}> tma_out{output_map, staging + warp * ${buffers} * ${box_bytes}};
]]

local REDUCED = cuda [[
    ${position}
    const u32 out_column = element % ${columns};
    auto& values = sums.items;
    ${definitions}
    ${apply}
    ${store}
]]

local IN_MATRIX = cuda "const i64 out_row = element / ${columns};"
local IN_PLANES = cuda "const i64 plane = element / ${columns} / ${rows}, out_row = element / ${columns} % ${rows};"

local PARTS_OF_A_THREAD = 4 -- whose loads it has in flight at once

---@class EpilogueSpec
---@field output Matrix of which only the shape counts, if the hook does the storing
---@field name string? of the function: `epilogue`, unless given
---@field apply Text? changes `value`, the f32 sum at `plane`, `row` and `column`
---@field hook Hook? in its place
---@field vector integer? for a hook: the elements that it takes at once
---@field ahead integer? and for how many such vectors it loads at once
---@field buffer PrefetchBuffer? where the first of those may wait, at a fifth argument
---@field widens boolean? the accumulator has vectors of 2, which are to become vectors of 8
---@field adds string|boolean|nil whether it adds to an aligned f32 output, which needs sm_90
---@field split_k integer? if above 1, kernels get it as an argument, so that one binary serves all such

---@class Epilogue
---@field code Text defines the function
---@field splits string CUDA for split_k
---@field prefetch Text? defines prefetch_inputs(plane, row_of, first_column, buffer), if the buffer is of use
---@field finish fun(name: string) adds the kernels that must follow

---The function, for vectors of `width`: what it needs defined, and its statement.
local function function_of(plan, spec, holes, width)
    if not spec.hook then return {}, spec.apply and APPLY(holes) or {} end
    return spec.hook:code(plan, width),
        ("finish(%s, out_column, fetch(%s, out_column), values);"):format(holes.row, holes.row)
end

local function direct_store(spec, holes)
    if spec.hook and spec.hook.places then return {} end
    holes.address, holes.width = matrix.row(spec.output, "plane", "out_row"), spec.output.width
    holes.whole = not spec.apply -- which would keep the compiler from sharing its loads
    holes.adds = type(spec.adds) == "string" and spec.adds .. " && " or ""
    return { spec.adds and ADD(holes) or {}, spec.adds ~= true and STORE(holes) or {} }
end

---Columns past the last whole box are stored directly.
local function tma_store(plan, s, spec, direct)
    local m = spec.output
    plan:include(tma.store)
    matrix.tensor_map(plan, "output_map", m, { rows = 16, row_bytes = 128 })
    local put = ("tma_out.put(n, %s, row_of(0), first_column, values);"):format(m.planes == 1 and 0 or "plane")
    local boxed = s.tile_n - s.tile_n % (128 // m.size)
    local staged = boxed // 2 // (spec.widens and 8 or s.vector)
    return boxed == s.tile_n and put or { ("if (n < %d) return %s"):format(staged, put), direct },
        TMA_STORE { dtype = m.dtype, buffers = s.store_buffers, box_bytes = tma.BOX_BYTES }
end

local function holes_of(spec)
    local m, apply = spec.output, spec.apply
    if apply and m.planes == 1 and cuda.identifiers(apply).plane then apply = { "constexpr i64 plane = 0;", apply } end
    return {
        name = spec.name or "epilogue", rows = matrix.spell(m, "rows"), columns = m.columns,
        row = matrix.stacked_row(m, "plane", "out_row"),
        apply = apply, acc = spec.widens and "widen_vectors(acc)" or "acc", buffer = "",
    }
end

---@return Text definition
---@return Text? prefetch
local function define(plan, spec, s, plane)
    local hook, holes = spec.hook, holes_of(spec)
    local definitions, apply = function_of(plan, spec, holes, spec.vector)
    ---@type Text, Text?
    local staging, start = {}, nil
    holes.plane = spec.output.planes == 1 and {} or ("const i64 plane = %s;"):format(plane)
    holes.store = direct_store(spec, holes)
    if s and s.store_buffers > 0 then holes.store, staging = tma_store(plan, s, spec, holes.store) end
    if hook and hook:fetched(spec.vector) > 0 then
        holes.ahead, holes.prefetched, holes.take = spec.ahead, 0, "[](u32) { return Loaded{}; }"
        local host = s and spec.buffer
            and { accumulator = ("Accumulator<16, %d, %d>"):format(s.tile_n, spec.vector), row = holes.row }
        local buffered = host and prefetch.code(plan, hook, spec.vector, spec.buffer, host)
        if buffered then
            holes.prefetched, holes.take, holes.buffer = buffered.count, "take", ", char* buffer"
            definitions, start = { definitions, buffered.take }, buffered.start
        end
        plan:include(AHEAD)
        holes.each_vector = EACH_VECTOR_AHEAD(holes)
    else
        holes.each_vector = EACH_VECTOR { acc = holes.acc, apply = apply, store = holes.store }
    end
    holes.definitions = definitions
    return { staging, EPILOGUE(holes) }, start
end

---The first kernel of split-K stores its sums as they are, in a plane of the workspace for each split and plane.
local function define_partial(plan, spec)
    local m = spec.output
    local parts = matrix.in_buffer("partial", "f32", { spec.split_k * m.planes, m.rows, m.columns })
    plan:argument("split_k", spec.split_k)
    plan:buffer("partial", "f32", parts.planes * m.rows * m.columns)
    local plane = m.planes == 1 and "work.split" or ("work.split * %s + work.plane"):format(matrix.spell(m, "planes"))
    return (define(plan, { name = spec.name, output = parts }, nil, plane))
end

local function add_reduction(plan, name, spec)
    local m, holes, width = spec.output, holes_of(spec), expr.pow2_factor(spec.output.columns, 4)
    local definitions, apply = function_of(plan, spec, holes, width)
    split_k.reduce(plan, {
        name = name, parts = "partial", elements = m.planes * m.rows * m.columns, width = width,
        most_threads = expr.ceil_div(spec.split_k, PARTS_OF_A_THREAD), add = "add_parts(0, split_k);",
        write = REDUCED {
            position = (m.planes == 1 and IN_MATRIX or IN_PLANES)(holes), columns = m.columns,
            definitions = definitions, apply = apply, store = direct_store(spec, holes),
        },
    })
end

---Also declares the workspace of split-K, and adds any kernels that a hook needs first.
---@param plan Plan
---@param spec EpilogueSpec
---@param s Mainloop? if that is its main loop, which may have room for a TMA store
---@return Epilogue
return function(plan, spec, s)
    local hook, splits = spec.hook, (spec.split_k or 1) > 1
    plan:include(require "lib.gemm.tile")
    plan:include(require "lib.gemm.accumulator")
    if hook then hook:begin(plan, "epilogue_inputs") end
    local epilogue = { splits = splits and "split_k" or "1" }
    if splits then
        epilogue.code = define_partial(plan, spec)
    else
        epilogue.code, epilogue.prefetch = define(plan, spec, s, "work.plane")
    end
    function epilogue.finish(name)
        if splits then add_reduction(plan, name .. "_finish", spec) end
        if hook then hook:finish(plan, name .. "_epilogue") end
    end
    return epilogue
end
