-- The reduction of split-K: a kernel that adds the partial sums that others have left in the workspace, in a fixed
-- order, and rounds them once.
local cuda = require "lib.template"
local dtype = require "lib.dtype"
local expr = require "lib.expr"

local THREADS, ENOUGH_BLOCKS = 256, 512

local KERNEL = cuda [[
    // A block takes `across` vectors of one matrix, and `down` threads share the parts of each.
    constexpr u32 width = ${width};
    const u32 across = ${across}, down = ${threads} / across, blocks = ${blocks}, matrix = blockIdx.x / blocks;
    const i64 elements = ${elements}, element = (i64(blockIdx.x % blocks) * across + threadIdx.x % across) * width;
    ${setup}
    let_next_start();
    await_previous();

    // Each thread adds its parts.
    using Sums = Vector<${type}, width>;
    Sums sums = {};
    auto add = [&](const Sums& more) {
        #pragma unroll
        for (u32 i = 0; i < width; i++) sums[i] += more[i];
    };
    auto add_parts = [&](i64 first, i64 count) {
        #pragma unroll 4
        for (i64 part = threadIdx.x / across; part < (element < elements ? count : 0); part += down)
            add(load<Sums>(${parts} + (first + part) * elements + element));
    };
    ${add}

    // The threads add their sums as a tree.
    Sums* const all = (Sums*)shared_memory();
    #pragma unroll
    for (u32 reach = down / 2; reach; reach /= 2) {
        if (threadIdx.x / across - reach < reach) all[threadIdx.x] = sums;
        sync_block();
        if (threadIdx.x / across < reach) add(all[threadIdx.x + reach * across]);
    }
    if (threadIdx.x >= across || element >= elements) return;
    ${write}
]]

local WRITE_EACH = cuda [[
    #pragma unroll
    for (u32 i = 0; i < width; i++) ${statement}
]]

---@class Reduction
---@field parts string a buffer, in which the parts lie end to end
---@field type string? of its elements: f32 unless given
---@field elements Int in a part
---@field width integer? of the vectors that tile a part, which must be given if `elements` is dynamic
---@field matrices Int? sums of that many elements: 1 unless given. With 0 there is no launch
---@field each integer? parts for every matrix, unless `setup` or `add` says
---@field most_threads Int? that may share one sum: `each`, unless given
---@field setup Text? runs before the kernel ahead has ended. It may define `first` and `count`: the parts of `matrix`
---@field add Text? in place of those, calls add_parts(first, count)
---@field into string? a packed tensor for the sums
---@field transposed integer? a part has this many columns, and is the transpose of its sum
---@field writer string? a function of a place and a sum, which `setup` defines, to do the writing
---@field write Text? in place of the last three: stores `sums`, which start at `element` of `matrix`
---@field name string? of the kernel, if there is no `into`

local split_k = {}

local function write_each(plan, spec)
    local columns = spec.transposed
    local place = columns and ("(element + i) %% %d * %d + (element + i) / %d"):format(
        columns, spec.elements // columns, columns) or "matrix * elements + element + i"
    return WRITE_EACH {
        statement = spec.writer and ("%s(%s, sums[i]);"):format(spec.writer, place)
            or ("%s[%s] = %s(sums[i]);"):format(spec.into, place, plan.p.tensors[spec.into].dtype),
    }
end

---@param plan Plan
---@param spec Reduction
function split_k.reduce(plan, spec)
    local type, matrices = spec.type or "f32", spec.matrices or 1
    local width = spec.width or expr.pow2_factor(spec.elements --[[@as integer]], 16 // dtype.size[type])
    local vectors = spec.elements // width
    local known = expr.is_symbolic(matrices) and 1 or math.min(matrices --[[@as integer]], ENOUGH_BLOCKS)
    local narrowest = THREADS // (spec.most_threads or spec.each or THREADS)
    local across = expr.min(expr.ceil_pow2(expr.max(vectors * known // ENOUGH_BLOCKS, narrowest)), THREADS)
    local blocks = expr.ceil_div(vectors, across)

    ---What is dynamic arrives as an argument, so that the source does not depend on it.
    local function pass(name, value)
        if not expr.is_symbolic(value) then return value end
        plan:argument(name, value)
        return name
    end
    local evenly = spec.each and ("const i64 count = %d, first = matrix * count;"):format(spec.each)
    plan:kernel {
        name = spec.name or spec.into .. "_finish",
        grid = blocks * matrices,
        block = THREADS,
        shared = THREADS * width * dtype.size[type],
        body = KERNEL {
            width = width, threads = THREADS, parts = spec.parts, type = type, elements = expr.cuda(spec.elements),
            across = pass("vectors_across", across), blocks = pass("blocks_of_matrix", blocks),
            setup = { evenly or {}, spec.setup }, add = spec.add or "add_parts(first, count);",
            write = spec.write or write_each(plan, spec),
        },
    }
end

return split_k
