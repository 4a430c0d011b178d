-- Adds the partial sums that other kernels have left in the workspace, in a fixed order, and rounds them once.
local cuda = require "lib.template"
local expr = require "lib.expr"

local THREADS, ENOUGH_BLOCKS = 256, 512

local KERNEL = cuda [[
    // A block takes `across` vectors, and its threads take their parts in turn, `down` at a time.
    constexpr u32 width = ${width}, across = ${across}, down = ${threads} / across;
    constexpr i64 elements = ${elements};
    const u32 matrix = blockIdx.y;
    const i64 element = (i64(blockIdx.x) * across + threadIdx.x % across) * width;
    ${range}
    let_next_start();
    await_previous();

    using Sums = Vector<f32, width>;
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
    for (u32 i = 0; i < width; i++) ${into}[${place}] = ${dtype}(sums[i]);
]]

---@class PartsSpec
---@field parts string a buffer of f32, in which the parts lie end to end
---@field elements integer in a part
---@field into string a packed tensor
---@field matrices integer? sums of that many elements in it: 1 unless given
---@field range Text defines `first` and `count`: which parts belong to `matrix`
---@field turned integer? a part has this many columns, and is the transpose of its sum

---@param plan Plan
---@param spec PartsSpec
return function(plan, spec)
    local width, matrices = math.min(4, spec.elements & -spec.elements), spec.matrices or 1
    local vectors = spec.elements // width
    local across = expr.min(expr.ceil_pow2(math.min(vectors * matrices // ENOUGH_BLOCKS, vectors)), THREADS)
    local place = spec.turned and ("(element + i) %% %d * %d + (element + i) / %d"):format(
        spec.turned, spec.elements // spec.turned, spec.turned)
    plan:kernel {
        name = spec.into .. "_finish",
        grid = { expr.ceil_div(vectors, across), matrices },
        block = THREADS,
        shared = THREADS * width * 4,
        body = KERNEL {
            width = width, across = across, threads = THREADS, elements = spec.elements, range = spec.range,
            parts = spec.parts, into = spec.into, dtype = plan.p.tensors[spec.into].dtype,
            place = place or "matrix * elements + element + i",
        },
    }
end
