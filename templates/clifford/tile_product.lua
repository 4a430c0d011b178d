-- The product in a program, and its gradients. A pointwise one stays in registers. A fully connected one forms its
-- planes in an array, for as many blades at a time as that holds, and multiplies them by their matrices from there.
local arithmetic = require "clifford.arithmetic"
local cuda = require "lib.template"
local tile_copy = require "clifford.tile_copy"
local tile_gemm = require "clifford.tile_gemm"
local tile_norm = require "clifford.tile_norm"

local OPEN = cuda [[
    ${x}
    ${y}
    Gate gate;
    gate.open(xs[0], ys[0]);
]]

local WEIGH = cuda [[
    Blades ${name} = {};
    {
        ${open}
        each_blade(xs, ys, [&](u32 k, u32 first, auto& planes) {
            #pragma unroll
            for (u32 i = 0; i < sizeof planes / sizeof(Number); i++) ${name}[k] += ${weight}planes[i];
            ${name}[k] *= gate.value();
        });
    }
]]

local FORM = cuda [[
    ${open}
    ${range.name}(xs, ys, [&](u32, u32 first, auto& planes) {
        #pragma unroll
        for (u32 i = 0; i < sizeof planes / sizeof(Number); i++)
            planes_tile.write(first + i - ${range.first_plane}, r, f, gate.value() * planes[i]);
    });
]]

local CONTRACT = cuda [[
    ${start}
    ${open}
    Number grad_gate = 0;
    ${walk}(xs, ys, [&](u32 k, u32 first, auto& planes) {
        ${visit}
    }, grad_xs, grad_ys);
    gate.backward(grad_gate, xs[0], ys[0], grad_xs[0], grad_ys[0]);
    ${finish}
]]

local THROUGH_WEIGHTS = cuda [[
    const Number gated = gate.value() * grads[k];
    Number ungated = 0;
    #pragma unroll
    for (u32 i = 0; i < sizeof planes / sizeof(Number); i++) {
        ${add_to_weight}
        ungated += ${weight}planes[i];
        planes[i] = ${weight}gated;
    }
    grad_gate += grads[k] * ungated;
]]

local FROM_PLANES = cuda [[
    #pragma unroll
    for (u32 i = 0; i < sizeof planes / sizeof(Number); i++) {
        const Number grad_plane = planes_tile.read(first + i - ${first_plane}, r, f);
        grad_gate += grad_plane * planes[i];
        planes[i] = gate.value() * grad_plane;
    }
]]

local ADD_TO_WEIGHT = "grad_weights[path_of(first + i)] += result_of(gated * planes[i]);"

local LEAVE_WEIGHTS = cuda [[
    #pragma unroll
    for (u32 path = 0; path < P; path++) grad_weight_totals.at(group, path, f) += grad_weights[path];
]]

local FROM_ZERO = "Blades grad_xs = {}, grad_ys = {};"
local GATE_INSTRUCTIONS = 40

---@class Factors
---@field x Operand
---@field y Operand
---@field grad_x Operand? which may take the place of the product's array
---@field grad_y Operand? which may be y
---@field connected boolean

local tile_product = {}

local function open(v) return OPEN { x = v.x.read "xs", y = v.y.read "ys" } end

local function write_gradients(grad_x, grad_y)
    return { grad_x and grad_x.write "grad_xs" or {}, grad_y and grad_y.write "grad_ys" or {} }
end

---The instructions of one product, or of the part that has so many planes.
local function instructions(program, planes)
    local all = #program.algebra.planes
    return (planes or all) * (program.blades * program.blades // all + 3) + (program.p.gate and GATE_INSTRUCTIONS or 0)
end

local function pointwise_weight(program)
    return { tensor = "weight", rows = #program.algebra.paths, columns = program.p.F, index = "c * P + r" }
end

---CUDA that multiplies by the weight of plane `first + i`.
local function weighing(program)
    return program:weights(pointwise_weight(program)) and "weight_packed.read(0, path_of(first + i), f) * " or ""
end

---@return Operand
local function pointwise(program, v)
    program.live = math.max(program.live, 3)
    return {
        columns = v.x.columns, instructions = v.x.instructions + v.y.instructions + instructions(program),
        far = v.x.far,
        read = function(name) return WEIGH { name = name, open = open(v), weight = weighing(program) } end,
    }
end

local function pointwise_backward(program, v, grad)
    local totals = program:totals(pointwise_weight(program))
    program:each {
        title = "Differentiate the product.", columns = v.x.columns, reads = { v.x, v.y, grad },
        instructions = 3 * instructions(program), live = totals and 8 or 6, sums = totals ~= nil,
        before = totals and "Real grad_weights[P] = {};", after = totals and LEAVE_WEIGHTS,
        body = CONTRACT {
            start = { grad.read "grads", FROM_ZERO }, open = open(v), walk = "each_blade",
            visit = THROUGH_WEIGHTS { weight = weighing(program), add_to_weight = totals and ADD_TO_WEIGHT or {} },
            finish = write_gradients(v.grad_x, v.grad_y),
        },
    }
end

---Cuts the blades into ranges whose planes fit in the array. Each is also the map from those planes to its blades.
local function ranges_of(program)
    local p, algebra, ranges, most = program.p, program.algebra, {}, 0
    local weight = tile_gemm.matrices("weight", #algebra.paths, p.F, p.Fo)
    for k, blade in ipairs(algebra.blades) do
        if k == 1 or #ranges[#ranges].terms + #blade.planes > program.most_planes then
            table.insert(ranges, {
                name = "blades_from_" .. k - 1, title = "the product", first = k - 1,
                first_plane = blade.planes[1].number, terms = {}, weight = weight,
            })
        end
        local range = ranges[#ranges]
        for _, plane in ipairs(blade.planes) do
            table.insert(range.terms, { input = #range.terms, output = k - 1, matrix = plane.path, sign = 1 })
        end
        range.last, most = k - 1, math.max(most, #range.terms)
    end
    for _, range in ipairs(ranges) do
        table.insert(program.includes, function() return arithmetic.walks(algebra, "Number", range) end)
    end
    return ranges, program:tile("planes", p.F, most)
end

local function form(program, v, range)
    program:each {
        title = ("Form the planes of blades %d to %d."):format(range.first, range.last), columns = v.x.columns,
        reads = { v.x, v.y }, instructions = instructions(program, #range.terms), live = 3,
        body = FORM { open = open(v), range = range },
    }
end

---@return Array
local function connected(program, v)
    local z, ranges, planes = program:tile("product", program.p.Fo), ranges_of(program)
    for _, range in ipairs(ranges) do
        form(program, v, range)
        tile_gemm.forward(program, range, planes, z)
    end
    return z
end

---Between ranges, the gradients of the factors wait in arrays.
local function contract(program, v, range, opens, closes)
    local function waiting(name) return v[name] and program:tile(name, program.p.F) end
    local function resume(name)
        return v[name] and waiting(name).read(name .. "s") or ("Blades %ss = {};"):format(name)
    end
    program:each {
        title = ("Differentiate the planes of blades %d to %d."):format(range.first, range.last), columns = v.x.columns,
        reads = { v.x, v.y }, instructions = 3 * instructions(program, #range.terms) + 4 * program.blades, live = 5,
        body = CONTRACT {
            start = opens and FROM_ZERO or { resume "grad_x", resume "grad_y" }, open = open(v), walk = range.name,
            visit = FROM_PLANES(range),
            finish = closes and write_gradients(v.grad_x, v.grad_y)
                or write_gradients(waiting "grad_x", waiting "grad_y"),
        },
    }
end

local function connected_backward(program, v, grad)
    local grad_product = program:tile("product", program.p.Fo)
    tile_copy(program, "Find the gradient of the product.", grad, grad_product)
    local ranges, planes = ranges_of(program)
    for i, range in ipairs(ranges) do
        if program.p.has.grad_weight then
            form(program, v, range)
            tile_gemm.weight_gradient(program, range, planes, grad_product)
        end
        if v.grad_x or v.grad_y then
            tile_gemm.backward(program, range, grad_product, planes)
            contract(program, v, range, i == 1, i == #ranges)
        end
    end
end

---Writes the tensors output and scale.
---@param program Program
---@param v Factors
---@param spare Array? that a pointwise product may overwrite
function tile_product.forward(program, v, spare)
    local z = v.connected and connected(program, v) or pointwise(program, v)
    if program.p.normalize then
        z = tile_norm.forward(program, z, not v.connected and (spare or program:tile("product", z.columns)) or nil)
    end
    tile_copy(program, "Write the output.", z, assert(program:tensor "output"))
end

---Reads the tensor grad_output and any saved output, and sums the gradient of the weight if the call has that.
---@param program Program
---@param v Factors
function tile_product.backward(program, v)
    local grad = assert(program:tensor "grad_output")
    if program.p.normalize then
        local z = program:tensor "output" or (v.connected and connected or pointwise)(program, v)
        grad = tile_norm.backward(program, z, grad, not v.connected and program:tile("product", z.columns) or nil)
    end
    (v.connected and connected_backward or pointwise_backward)(program, v, grad)
end

---An op that multiplies the tensors x and y, or its backward twin.
---@param program Program
---@param is_connected boolean
function tile_product.of_tensors(program, is_connected)
    local add = program.p.has.grad_output and tile_product.backward or tile_product.forward
    add(program, {
        x = assert(program:tensor "x"), y = assert(program:tensor "y"), grad_x = program:tensor "grad_x",
        grad_y = program:tensor "grad_y", connected = is_connected,
    })
end

return tile_product
