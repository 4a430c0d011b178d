-- The gate and the norm in a program, and their gradients.
local cuda = require "lib.template"
local tile_copy = require "clifford.tile_copy"

local ACTIVATIONS = {
    cdf = { value = "cdf_of(v)", slope = "normal_density(v)" },
    sigmoid = { value = "sigmoid(v)", slope = "sigmoid(v) * sigmoid(-v)" },
    gelu = { -- by tanh, as in GATr
        setup = "const Number u = v * (Real(1.5957691216057308) + Real(0.071354816272600250) * v * v);",
        value = "v * sigmoid(u)",
        slope = "sigmoid(u) * (1 + sigmoid(-u) * (3 * u - Real(3.1915382432114616) * v))",
    },
}

local GATE = cuda [[
    ${x}
    const Number v = xs[0];
    ${setup}
    const Number factor = ${activation.value};
    #pragma unroll
    for (u32 k = 0; k < D; k++) xs[k] *= factor;
    ${write}
]]

local GATE_BACKWARD = cuda [[
    ${x}
    ${grad}
    const Number v = xs[0];
    ${setup}
    const Number factor = ${activation.value};
    Number grad_factor = 0;
    #pragma unroll
    for (u32 k = 0; k < D; k++) grad_factor += grads[k] * xs[k], grads[k] *= factor;
    grads[0] += grad_factor * (${activation.slope});
    ${write}
]]

local SQUARES = cuda [[
    ${z}
    Squares squares;
    squares.measure(zs);
]]

local DOTS = cuda [[
    #pragma unroll
    for (u32 k = 0; k < D; k++) sums[G + grade_of(k)] += grads[k] * zs[k];
]]

local CONCLUDE = cuda [[
    ${join}
    #pragma unroll
    for (u32 g = 0; g < G; g++) {
        const Number mean = sums[${own}] * (Real(1) / ${columns});
        const Number factor = inside ? ${factor} : 0;
        norms.write(g, r, 0, factor);
        ${more}
    }
]]

local JOIN = cuda [[
    #pragma unroll
    for (u32 i = 0; i < sizeof sums / sizeof(Number); i++)
        if (i % G) sums[i / G * G] += sums[i];
]]

local PULL = cuda [[
    // A scale falls as any of its elements grows, and pulls on all of them.
    norms.write(G + g, r, 0, sums[G + ${own}] * (Real(1) / ${columns}) * ${falls});
]]

local FACTOR = "norms.read(grade_of(k), r, 0)"

local SCALED = cuda [[
    ${z}
    #pragma unroll
    for (u32 k = 0; k < D; k++) ${name}[k] *= ${factor};
]]

local THROUGH_NORM = cuda [[
    ${grad}
    {
        ${squares}
        #pragma unroll
        for (u32 k = 0; k < D; k++) {
            const Number pull = squares.slope(k, zs[k], norms.read(G + grade_of(k), r, 0));
            ${name}[k] = norms.read(grade_of(k), r, 0) * (${name}[k] - pull);
        }
    }
]]

local tile_norm = {}

---The op clifford.gate, or its backward twin.
---@param program Program
function tile_norm.gate(program)
    local x, grad = assert(program:tensor "x"), program:tensor "grad_output"
    local activation = ACTIVATIONS[program.p.activation]
    local holes = { x = x.read "xs", activation = activation, setup = activation.setup or {} }
    holes.grad = grad and grad.read "grads"
    holes.write = grad and program:tensor("grad_x").write "grads" or program:tensor("output").write "xs"
    program:each {
        title = "Gate each multivector by its scalar blade.", columns = x.columns, reads = { x, grad },
        instructions = 50, body = (grad and GATE_BACKWARD or GATE)(holes),
    }
end

---Leaves each row's scales in the array `norms`, and after them, given a gradient, their pulls.
---@return Operand z or the array in which that was kept
local function measure(program, z, keep, grad, saved)
    local p, grades = program.p, #program.algebra.grades
    local holes = { columns = z.columns, own = p.joint and 0 or "g", join = p.joint and JOIN or {} }
    holes.factor = saved and "scale[row * G + g]"
        or p.joint and "inverse_root(mean < Real(eps) ? Real(eps) : mean)" or "scale_of(g, mean, Real(eps))"
    holes.falls = saved and 1 or p.joint and "(mean < Real(eps) ? 0 : factor * factor)" or "factor * factor"
    holes.more = grad and PULL(holes) or p.has.scale and "if (inside) scale[row * G + g] = result_of(factor);" or {}
    local count = program:statistics("norms", (grad and 2 or 1) * grades).planes
    program:measure {
        title = "Measure each row.", columns = z.columns, reads = { z, grad }, count = count,
        instructions = 2 * program.blades, conclude = CONCLUDE(holes),
        body = {
            grad and grad.read "grads" or {}, SQUARES { z = z.read "zs" }, "squares.add_to(sums);",
            grad and DOTS or {}, keep and keep.write "zs" or {},
        },
    }
    return keep or z
end

---@param program Program
---@param z Operand
---@param keep Array? where to leave it, so that it is read only once
---@return Operand normalized
function tile_norm.forward(program, z, keep)
    z = measure(program, z, keep)
    return {
        columns = z.columns, instructions = z.instructions + 2 * program.blades, far = z.far,
        tile = z.tile, factor = FACTOR,
        read = function(name) return SCALED { z = z.read(name), name = name, factor = FACTOR } end,
    }
end

---@param program Program
---@param z Operand what the norm took; or what it gave, if the call has its `scale`
---@param grad Operand the gradient of what it gave
---@param keep Array? as for `forward`
---@return Operand that of what it took
function tile_norm.backward(program, z, grad, keep)
    z = measure(program, z, keep, grad, program.p.has.scale)
    local squares = SQUARES { z = z.read "zs" }
    return {
        columns = z.columns, instructions = z.instructions + grad.instructions + 6 * program.blades, far = true,
        read = function(name) return THROUGH_NORM { grad = grad.read(name), squares = squares, name = name } end,
    }
end

---The op clifford.norm, or its backward twin.
---@param program Program
function tile_norm.norm(program)
    local x, grad = assert(program:tensor "x"), program:tensor "grad_output"
    if grad then
        tile_copy(program, "Write grad_x.", tile_norm.backward(program, x, grad), assert(program:tensor "grad_x"))
    else
        tile_copy(program, "Write the output.", tile_norm.forward(program, x), assert(program:tensor "output"))
    end
end

return tile_norm
