-- Matrix products between the arrays of a program: c(m, n) += a(m, k) * b(n, k), summed over *links* between their
-- planes. Each warp takes pieces of c. Features are m and the rows of a tile are n, so that 8 rows fill an mma.sync.
local cuda = require "lib.template"
local lists = require "lib.lists"
local warp_tile = require "clifford.warp_tile"

local TYPES = cuda [[
    // A job makes one plane of c. Its negative links come first, and the last of those negates the sums.
    struct alignas(8) Job { u16 c, first_link, end_link; };
    struct alignas(8) Link { u16 a, b, negates; };
]]

local TABLES = cuda [[
    __constant__ const Job ${name}_jobs[] = {${jobs}};
    __constant__ const Link ${name}_links[] = {${links}};
]]

local PRODUCT = cuda [[
    // ${spec.title}
    for (Index item = thread / 32; item < ${jobs} * ${down} * ${across}; item += threads / 32) {
        const Job job = ${name}_jobs[item / (${down} * ${across})];
        const u32 m = item % ${down} * ${warp_m}, n = item / ${down} % ${across} * ${warp_n};
        WarpTile<${warp_m}, ${warp_n}> piece;
        #pragma unroll 1
        for (u32 i = job.first_link; i < job.end_link; i++) {
            const Link link = ${name}_links[i];
            ${add}
            ${negate}
        }
        ${write}
    }
]]

local OVER_FEATURES = {
    add = cuda [[
        piece.add_features<${b.width}, ${b.pitch}>(&${a.name}.at(link.a, m / 16, 0), &${b.name}.at(link.b, n, 0));
    ]],
    write = cuda [[ piece.write_rows<${c.pitch}, ${accumulates}>(&${c.name}.at(job.c, n, m)); ]],
}

local OVER_ROWS = {
    add = cuda [[
        piece.add_rows<tile_rows, ${a.pitch}, ${b.pitch}>(&${a.name}.at(link.a, 0, m), &${b.name}.at(link.b, 0, n));
    ]],
    write = cuda [[ piece.add_to_strips<${c.pitch}>(&${c.name}.at(job.c, m / 16, 16 * n)); ]],
}

local PIECES = { { 32, 32 }, { 32, 16 }, { 16, 32 }, { 16, 16 }, { 32, 8 }, { 16, 8 } }
local STEPS_IN_FLIGHT, LINK_INSTRUCTIONS = 4, 20

---@class TileProduct Weights times a tile, summed over features; or a tile times a tile, summed over rows into totals.
---@field title string
---@field a Array
---@field b Array
---@field c Array
---@field links {a: integer, b: integer, c: integer, sign: integer}[]
---@field accumulates boolean it adds to c

local tile_gemm = {}

---The links of each plane of c, the longest lists first. Dual numbers take the product rule, and totals only that.
local function jobs_of(program, spec)
    local jobs, by_plane = {}, {}
    local function link(c, a, b, sign)
        if not by_plane[c] then
            by_plane[c] = { c = c, negatives = 0 }
            table.insert(jobs, by_plane[c])
        end
        local job = by_plane[c]
        job.negatives = job.negatives + (sign < 0 and 1 or 0)
        table.insert(job, sign < 0 and job.negatives or #job + 1, { a = a, b = b })
    end
    for _, it in ipairs(spec.links) do
        local tangent = spec.c.dual and spec.c.planes + it.c or it.c
        if spec.c.dual or not program.dual then link(it.c, it.a, it.b, it.sign) end
        if spec.a.dual then link(tangent, spec.a.planes + it.a, it.b, it.sign) end
        if spec.b.dual then link(tangent, it.a, spec.b.planes + it.b, it.sign) end
    end
    table.sort(jobs, function(x, y) return #x > #y or #x == #y and x.c < y.c end)
    return jobs
end

local function tables(name, jobs)
    local links = {}
    local spelt = lists.spelled(jobs, function(job)
        for i, link in ipairs(job) do
            table.insert(links, ("{%d, %d, %d}"):format(link.a, link.b, i == job.negatives and 1 or 0))
        end
        return ("{%d, %d, %d}"):format(job.c, #links - #job, #links)
    end)
    return TABLES { name = name, jobs = spelt, links = table.concat(links, ", ") }, #links
end

---The largest piece that tiles c and leaves no warp idle.
local function piece_of(m, n, jobs, warps)
    for _, piece in ipairs(PIECES) do
        local fits = m % piece[1] == 0 and n % piece[2] == 0
        if fits and jobs * (m // piece[1]) * (n // piece[2]) >= warps then return piece[1], piece[2] end
    end
    return 16, 8
end

---Adds the phase.
---@param program Program
---@param spec TileProduct
local function add(program, spec)
    local name, jobs, over_rows = "phase" .. #program.phases, jobs_of(program, spec), spec.c.pool == "totals"
    local code, links = tables(name, jobs)
    local signed = lists.find(jobs, function(job) return job.negatives > 0 end)
    local way = over_rows and OVER_ROWS or OVER_FEATURES
    table.insert(program.includes, function() return warp_tile.code(program.p) end)
    table.insert(program.includes, function() return TYPES end)
    table.insert(program.includes, function() return code end)
    table.insert(program.phases, function(s, emits)
        local m, n, depth = spec.c.width, s.tile_rows, spec.b.width
        if over_rows then m, n, depth = spec.a.width, spec.b.width, s.tile_rows end
        local warp_m, warp_n = piece_of(m, n, #jobs, s.threads // 32)
        local down, across, each, steps = warp_m // 16, warp_n // 8, links / #jobs, depth // 8
        local instructions, cycles = warp_tile.step(program.p, down, across, over_rows, s.far.tile)
        local stores = 4 * down * across * (spec.accumulates and 2 or 1)
        return {
            items = 32 * #jobs * (m // warp_m) * (n // warp_n),
            instructions = each * (steps * instructions + LINK_INSTRUCTIONS) + stores + LINK_INSTRUCTIONS,
            cycles = each * steps * cycles + stores,
            waits = (s.far[spec.a.pool] and each * math.ceil(steps / STEPS_IN_FLIGHT) or 0)
                + (s.far[spec.c.pool] and spec.accumulates and 1 or 0),
            body = emits and PRODUCT {
                spec = spec, name = name, jobs = #jobs, down = m // warp_m, across = n // warp_n, warp_m = warp_m,
                warp_n = warp_n, add = way.add(spec), write = way.write(spec),
                negate = signed and "if (link.negates) piece.negate();" or {},
            },
        }
    end)
end

---@param tensor string of [count, rows, columns]
---@param count integer
---@param rows integer
---@param columns integer
---@return Layout
function tile_gemm.matrices(tensor, count, rows, columns)
    local index = ("(k * %d + r) * %d + c"):format(rows, columns)
    return { tensor = tensor, planes = count, rows = rows, columns = columns, index = index }
end

---@param program Program
---@param matrices Layout
---@param order StripOrder
---@param m_is_row boolean and not a column of the matrices
---@return Packing
local function strips(program, matrices, order, m_is_row)
    local m, other, r, c = matrices.columns, matrices.rows, order.other, order.m
    if m_is_row then m, other, r, c = other, m, c, r end
    return {
        suffix = m_is_row and "_transposed" or "", rows = program:padded(m) // 16, pitch = 16 * program:padded(other),
        r = r, c = c, rounds = program.p.tf32,
    }
end

local function packed(program, matrices, m_is_row)
    return assert(program:weights(matrices, strips(program, matrices, warp_tile.order_of_weights(program.p), m_is_row)))
end

---@param terms MapTerm[]
local function links_of(terms, a, b, c)
    return lists.map(terms, function(term) return { a = term[a], b = term[b], c = term[c], sign = term.sign } end)
end

---@class TileMap Planes times matrices.
---@field title string what it makes
---@field terms MapTerm[]
---@field weight Layout

---@param program Program
---@param map TileMap
---@param x Array
---@param output Array
function tile_gemm.forward(program, map, x, output)
    add(program, {
        title = ("Multiply by the weights of %s."):format(map.title), accumulates = false,
        a = packed(program, map.weight, false), b = x, c = output,
        links = links_of(map.terms, "matrix", "input", "output"),
    })
end

---@param program Program
---@param map TileMap
---@param grad_output Array
---@param grad_x Array
---@param accumulates boolean?
function tile_gemm.backward(program, map, grad_output, grad_x, accumulates)
    add(program, {
        title = ("Multiply by the transposed weights of %s."):format(map.title), accumulates = accumulates or false,
        a = packed(program, map.weight, true), b = grad_output, c = grad_x,
        links = links_of(map.terms, "matrix", "output", "input"),
    })
end

---The call must have the gradient of the weight.
---@param program Program
---@param map TileMap
---@param x Array
---@param grad_output Array
function tile_gemm.weight_gradient(program, map, x, grad_output)
    local totals = assert(program:totals(map.weight, strips(program, map.weight, warp_tile.ORDER_OF_TOTALS, false)))
    add(program, {
        title = ("Add to the gradient of the weights of %s."):format(map.title), accumulates = true,
        a = grad_output, b = x, c = totals, links = links_of(map.terms, "output", "input", "matrix"),
    })
end

return tile_gemm
