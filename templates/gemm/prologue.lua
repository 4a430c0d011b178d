-- gemm's prologue, applied to each tile of a in shared memory as it lands.
local cuda = require "lib.template"
local matrix = require "lib.gemm.matrix"

local REWRITE = cuda [[
    // Prologue: ${threads} threads rewrite ${rows} rows of the stage, 16 bytes at a time.
    ${code}
    constexpr u32 row_bytes = tile_k * sizeof(dtype), per_row = row_bytes / 16, width = 16 / sizeof(dtype);
    #pragma unroll
    for (u32 pass = 0; pass < ceil_div(${rows} * per_row, ${threads}); pass++) {
        const u32 chunk = pass * ${threads} + threadIdx.x % ${threads}, own_row = ${first_row}chunk / per_row;
        if (chunk >= ${rows} * per_row) break;
        const i64 in_plane = i64(work.row) + own_row, row = ${row};
        const u32 column = k + chunk % per_row * width;
        char* const place = a_stage + swizzle<row_bytes>(own_row, chunk % per_row * 16);
        const auto held = load<Vector<dtype, width>>(place);
        f32 values[width];
        #pragma unroll
        for (u32 i = 0; i < width; i++) values[i] = held[i];
        finish(row, column, fetch(row, column), values);
        ${rounding}
        store(place, round_vector<dtype, width>(values));
    }
]]

local ROUND = "for (f32& value : values) value = bit_cast<f32>(round_tf32(bit_cast<u32>(value)));"

---@param plan Plan
---@param output Matrix
---@param team {threads: integer, rows: integer, first_row: string?} who rewrite which rows of the tile
---@return Code for where `work`, `a_stage` and its first `k` are defined
return function(plan, output, team)
    local p = plan.p
    return REWRITE {
        code = p.fusion.prologue:code(plan, 16 // p.tensors.a.size), rounding = p.tf32 and ROUND or {},
        row = matrix.stacked_row(output, "i64(work.plane)", "in_plane"),
        threads = team.threads, rows = team.rows, first_row = team.first_row and team.first_row .. " + " or "",
    }
end
