-- A phase that copies one operand of a program to another. Between a tile and a tensor whose blades come first, a
-- thread moves four features at a time.
local cuda = require "lib.template"
local layout = require "clifford.layout"

local WIDTH = 4

local BY_VECTORS = cuda [[
    // ${title}
    for (Index item = thread; item < tile_rows * Index(${across}); item += threads) {
        const u32 r = ${row}, f = item % ${across} * 4;
        const i64 row = first_row + r;
        const bool inside = row < rows && f < ${columns};
        ${body}
    }
]]

local LOAD = cuda [[
    // The loads of a batch of blades go out before any is used.
    constexpr u32 batch = D < 8 ? D : 8;
    #pragma unroll
    for (u32 first = 0; first < D; first += batch) {
        Vector<dtype, 4> given[batch] = {};
        #pragma unroll
        for (u32 k = 0; k < batch; k++)
            if (inside) given[k] = load<Vector<dtype, 4>>(${address} + (first + k) * ${apart});
        #pragma unroll
        for (u32 k = 0; k < batch; k++)
            store(&${tile}.at(first + k, r, f), Vector<f32, 4>{given[k][0], given[k][1], given[k][2], given[k][3]});
    }
]]

local STORE = cuda [[
    if (!inside) continue;
    #pragma unroll
    for (u32 k = 0; k < D; k++) {
        const auto held = load<Vector<f32, 4>>(&${tile}.at(k, r, f));
        Vector<dtype, 4> result;
        #pragma unroll
        for (u32 i = 0; i < 4; i++) result[i] = dtype(${factor}held[i]);
        store_global(${address} + k * ${apart}, result);
    }
]]

local function has_vectors(program, tensor)
    local p = program.p
    local plain = program.multiplies and not program.dual and p.dtype ~= "f64"
    return plain and p.blades == "first" and p.tensors[tensor].width >= WIDTH
end

local function by_vectors(program, title, from, to)
    local tensor, tile = from.tensor or to.tensor, from.tile or to.tile
    local width, address, apart = program:padded(from.columns), layout.address(program.p, tensor)
    local holes = { address = address, apart = apart, tile = tile, factor = from.factor and from.factor .. " * " or "" }
    local body = BY_VECTORS {
        title = title, across = width // WIDTH, columns = from.columns, body = (from.tensor and LOAD or STORE)(holes),
        row = program:row("item / " .. width // WIDTH, width),
    }
    if from.tensor then program.inputs[tensor] = (program.inputs[tensor] or 0) + 1 end
    table.insert(program.phases, function(s)
        return {
            body = body, items = s.tile_rows * width // WIDTH, instructions = 8 * program.blades + 20,
            cycles = WIDTH * program.blades, reads_tensors = from.far,
            waits = (from.far or s.far.tile) and math.ceil(program.blades / 8) or 0,
        }
    end)
end

---@param program Program
---@param title string
---@param from Operand
---@param to Operand
---@return Operand `to`
return function(program, title, from, to)
    local tensor = to.tile and from.tensor or from.tile and to.tensor
    if tensor and has_vectors(program, tensor) then
        by_vectors(program, title, from, to)
    else
        local body = { from.read "values", to.write "values" }
        program:each { title = title, columns = from.columns, reads = { from }, body = body }
    end
    return to
end
