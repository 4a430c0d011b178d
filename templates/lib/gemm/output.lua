-- The end of a matrix product: its sums go through an epilogue into the output, either at once or,
-- with split-K, by way of the workspace and a second kernel that adds the parts in a fixed order.
local cuda = require "lib.template"
local expr = require "lib.expr"

-- Past the edges the epilogue works on the last row or column. With no branch around it, the compiler
-- can share its loads among rows.
local FINISH_RUN = cuda [[
    #pragma unroll
    for (u32 i = 0; i < sizeof values / sizeof(f32); i++) {
        const i64 row = min(run_row, ${rows} - 1), column = min(run_column + i, ${columns} - 1u);
        f32& value = values[i];
        ${epilogue}
    }
    if (run_row < ${rows}) store_run<${width}>(${output} + run_row * ${output}_stride0, run_column, ${columns}, values);
]]

local WRITE = cuda [[
    if (split_k > 1) {
        sums.each_run(place_row, sums_column, [&](i64 run_row, u32 run_column, auto& values) {
            f32* const part = partial + (split * ${rows} + run_row) * ${columns};
            if (run_row < ${rows}) store_run<${partial_width}>(part, run_column, ${columns}, values);
        });
    } else {
        sums.each_run(place_row, sums_column, [&](i64 run_row, u32 run_column, auto& values) {
            ${finish_run}
        });
    }
]]

local FINISH_KERNEL = cuda [[
    constexpr u32 width = ${partial_width}, runs = ${columns} / width;
    const i64 position = i64(blockIdx.x) * blockDim.x + threadIdx.x, run_row = position / runs;
    const u32 run_column = position % runs * width;
    if (run_row >= ${rows}) return;
    await_previous();
    f32 values[width] = {};
    for (i64 split = 0; split < split_k; split++) {
        const auto part = load<Vector<f32, width>>(partial + (split * ${rows} + run_row) * ${columns} + run_column);
        #pragma unroll
        for (u32 i = 0; i < width; i++) values[i] += part[i];
    }
    ${finish_run}
]]

local FINISH_THREADS = 256

---@class OutputSpec
---@field name string of the finishing kernel
---@field output string a strided tensor of [rows, columns]
---@field rows string a dimension
---@field columns string an exact dimension
---@field split_k integer which the kernels get as an argument, so that one binary serves all
---@field epilogue Text changes `value`, the f32 sum at `row` and `column`

---Declares `split_k` and its workspace.
---@param plan Plan
---@param spec OutputSpec
---@return Code write for where the kernel has defined `sums`, their first column `sums_column`, the function
---`place_row` from their rows to the output's, and `split`, the part of K that they cover
---@return fun() finish adds the finishing kernel to the plan
return function(plan, spec)
    local rows, columns, tensor = plan.p[spec.rows], plan.p[spec.columns], plan.p.tensors[spec.output]
    local holes = {
        output = spec.output, rows = spec.rows, columns = spec.columns, epilogue = spec.epilogue,
        width = tensor.align // tensor.size, partial_width = math.min(4, columns & -columns),
    }
    holes.finish_run = FINISH_RUN(holes)
    local split_sums = spec.split_k > 1 and rows * columns or 0
    plan:argument("split_k", spec.split_k)
    plan:buffer("partial", "f32", split_sums * spec.split_k)
    return WRITE(holes), function()
        plan:kernel {
            name = spec.name,
            grid = expr.ceil_div(split_sums // holes.partial_width, FINISH_THREADS),
            block = FINISH_THREADS,
            body = FINISH_KERNEL(holes),
        }
    end
end
