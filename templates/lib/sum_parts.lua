-- Adds the partial sums that other kernels have left in the workspace, in a fixed order, and rounds them once.
local cuda = require "lib.template"
local dtype = require "lib.dtype"
local expr = require "lib.expr"

local THREADS, ENOUGH_BLOCKS = 256, 512

local KERNEL = cuda [[
    // A block takes `across` vectors, and its threads take their parts in turn, `down` at a time.
    constexpr u32 width = ${width}, across = ${across}, down = ${threads} / across;
    constexpr i64 elements = ${elements};
    const u32 matrix = blockIdx.x / ${blocks};
    const i64 element = (i64(blockIdx.x % ${blocks}) * across + threadIdx.x % across) * width;
    ${range}
    let_next_start();
    await_previous();

    using Sums = Vector<${type}, width>;
    Sums sums = {};
    auto add = [&](const Sums& more) {
        #pragma unroll
        for (u32 i = 0; i < width; i++) sums[i] += more[i];
    };
    #pragma unroll 4
    for (i64 part = threadIdx.x / across; part < (element < elements ? count : 0); part += down)
        add(load<Sums>(${parts} + (first + part) * elements + element));

    Sums* const all = (Sums*)shared_memory();
    #pragma unroll
    for (u32 reach = down / 2; reach; reach /= 2) {
        if (threadIdx.x / across / reach == 1) all[threadIdx.x] = sums;
        sync_block();
        if (threadIdx.x / across < reach) add(all[threadIdx.x + reach * across]);
    }
    if (threadIdx.x >= across || element >= elements) return;
    #pragma unroll
    for (u32 i = 0; i < width; i++) ${write}
]]

---@class PartsSpec
---@field parts string a buffer, in which the parts lie end to end
---@field type string? of its elements: f32 unless given
---@field elements integer in a part
---@field into string a packed tensor
---@field matrices Int? sums of that many elements in it: 1 unless given
---@field each integer? parts for every matrix, unless `range` says
---@field range Text? defines `first` and `count`: which parts belong to `matrix`
---@field turned integer? a part has this many columns, and is the transpose of its sum
---@field writer string? a function of a place and a sum, which `range` then defines, to do the writing

---@param plan Plan
---@param spec PartsSpec
return function(plan, spec)
    local type, matrices = spec.type or "f32", spec.matrices or 1
    local width = expr.pow2_factor(spec.elements, 16 // dtype.size[type])
    local vectors = spec.elements // width
    local all = vectors * (expr.is_symbolic(matrices) and 1 or matrices) --[[@as integer]]
    local wanted = math.max(math.min(all // ENOUGH_BLOCKS, vectors), THREADS // (spec.each or THREADS))
    local across = expr.min(expr.ceil_pow2(wanted), THREADS)
    local blocks = expr.ceil_div(vectors, across)
    local place = spec.turned and ("(element + i) %% %d * %d + (element + i) / %d"):format(
        spec.turned, spec.elements // spec.turned, spec.turned) or "matrix * elements + element + i"
    local write = spec.writer and ("%s(%s, sums[i]);"):format(spec.writer, place)
        or ("%s[%s] = %s(sums[i]);"):format(spec.into, place, plan.p.tensors[spec.into].dtype)
    local evenly = spec.each and ("const i64 count = %d, first = matrix * count;"):format(spec.each)
    plan:kernel {
        name = spec.into .. "_finish",
        grid = blocks * matrices,
        block = THREADS,
        shared = THREADS * width * dtype.size[type],
        body = KERNEL {
            width = width, across = across, threads = THREADS, blocks = blocks, elements = spec.elements,
            range = { evenly or {}, spec.range }, parts = spec.parts, type = type, write = write,
        },
    }
end
