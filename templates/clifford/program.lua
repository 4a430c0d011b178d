-- An op as a program for one tile of rows: a list of *phases*, with a barrier after each, over arrays. In a phase the
-- threads share items of work: features of rows, whole rows, or pieces of a matrix product. tiled.lua runs programs.
--
-- The code of a phase sees `thread` of `threads`, the tile's `first_row` of all `rows`, and `tile_rows`.
local algebra_of = require "clifford.algebra"
local cuda = require "lib.template"
local expr = require "lib.expr"
local layout = require "clifford.layout"
local numbers = require "clifford.numbers"

---@class Operand A multivector for each feature of each row. Its code is for feature `f` of `row`, the tile's `r`th.
---@field columns integer features
---@field read fun(name: string): Text declares Blades of that name, which are 0 past the edges
---@field write (fun(name: string): Text)?
---@field instructions integer of reading it, roughly
---@field far boolean? reading it waits for global memory
---@field tensor string? that it is
---@field tile string? or the array that it is, but for any `factor`
---@field factor string? CUDA for what blade `k` of the row is multiplied by

---@class Array: Operand Planes of [rows, columns]. Those of dual numbers are followed by the planes of their tangents.
---@field name string
---@field pool "tile"|"weights"|"totals" it lasts for one tile, or is constant, or sums over all of a block's tiles
---@field planes integer? a plane for each group of threads, unless given
---@field rows integer? those of the tile, unless given
---@field width integer its columns and their padding, which is 0
---@field pitch integer
---@field dual boolean
---@field parameter Layout? of weights and totals
---@field packing Packing? likewise

---@class Layout A tensor of weights as an array.
---@field tensor string
---@field planes integer? of matrices; any other weights have one
---@field rows integer
---@field columns integer
---@field index string of the element at plane `k`, row `r` and column `c`

---@class Packing How a Layout's elements are ordered in each plane of their array.
---@field suffix string of the array's name, since a tensor may be packed in two ways
---@field rows integer of the array
---@field pitch integer
---@field r string CUDA for the Layout's row, from the array's row `i` and column `j`
---@field c string and for its column
---@field rounds boolean? weights are rounded to tf32

---@class PhaseWork
---@field body Text
---@field items integer that the threads share
---@field instructions number of each, roughly
---@field cycles number? for which 32 items occupy the multiprocessor, where a unit is slower than their issue
---@field waits number for global memory, one after another, in each
---@field reads_tensors boolean? and not only the workspace

---@alias Phase fun(s: ProgramShape, emits: boolean?): PhaseWork which has a body if it `emits`

local ARRAY = cuda [[
    template <class T> struct Parts { Real of[sizeof(T) / sizeof(Real)]; };

    // Planes of [rows, pitch], and then as many for each further part of a T.
    template <class T, Index planes, Index rows, Index pitch> struct Array {
        Real* data;

        __device__ __forceinline__ Real& at(u32 k, u32 r, u32 c) const { return data[(k * rows + r) * pitch + c]; }
        __device__ __forceinline__ T read(u32 k, u32 r, u32 c) const {
            Parts<T> parts;
            #pragma unroll
            for (u32 i = 0; i < sizeof(T) / sizeof(Real); i++) parts.of[i] = at(i * planes + k, r, c);
            return bit_cast<T>(parts);
        }
        __device__ __forceinline__ void write(u32 k, u32 r, u32 c, T value) const {
            #pragma unroll
            for (u32 i = 0; i < sizeof(T) / sizeof(Real); i++)
                at(i * planes + k, r, c) = bit_cast<Parts<T>>(value).of[i];
        }
    };

    // The n-th row of a tile, in an order in which those that a warp takes together, `words` of each, share no banks.
    template <u32 words> __device__ __forceinline__ u32 spread(u32 n) {
        constexpr u32 together = 32 / words;
        return n / 8 * 8 + n % together * (8 / together) + n % 8 / together;
    }

    template <u32 lanes> __device__ __forceinline__ void total_over_lanes(Number& sum) {
        auto parts = bit_cast<Parts<Number>>(sum);
        sum_each_over_lanes<lanes>(parts.of);
        sum = bit_cast<Number>(parts);
    }
]]

local READ_TENSOR = cuda [[
    Blades ${name} = {};
    if (inside) {
        ${loads}
    }
]]

local WRITE_TENSOR = cuda [[
    if (inside)
        ${store}
]]

local READ_TILE = cuda [[
    Blades ${name};
    #pragma unroll
    for (u32 k = 0; k < D; k++) ${name}[k] = ${array}.read(k, r, f);
]]

local WRITE_TILE = cuda [[
    #pragma unroll
    for (u32 k = 0; k < D; k++) ${array}.write(k, r, f, ${name}[k]);
]]

local EACH = cuda [[
    // ${spec.title}
    for (Index item = thread; item < tile_rows * Index(${width}); item += threads) {
        const u32 r = ${row}, f = item % ${width};
        const i64 row = first_row + r;
        const bool inside = row < rows && f < ${spec.columns};
        ${spec.body}
    }
]]

local EACH_IN_GROUPS = cuda [[
    // ${spec.title} A thread keeps to one feature of a group of rows, whose totals are its own.
    for (Index item = thread; item < ${groups} * ${width}; item += threads) {
        const u32 group = item / ${width}, f = item % ${width};
        ${before}
        #pragma unroll 1
        for (u32 n = group; n < tile_rows; n += ${groups}) {
            const u32 r = ${row};
            const i64 row = first_row + r;
            const bool inside = row < rows && f < ${spec.columns};
            ${spec.body}
        }
        ${after}
    }
]]

local MEASURE = cuda [[
    // ${spec.title}
    for (Index item = thread; item < tile_rows * ${lanes}; item += threads) {
        const u32 r = ${row}, lane = item % ${lanes};
        const i64 row = first_row + r;
        Number sums[${spec.count}] = {};
        #pragma unroll 1
        for (u32 f = lane; f < ${width}; f += ${lanes}) {
            const bool inside = row < rows && f < ${spec.columns};
            ${spec.body}
        }
        #pragma unroll
        for (Number& sum : sums) total_over_lanes<${lanes}>(sum);
        if (lane) continue;
        const bool inside = row < rows;
        ${spec.conclude}
    }
]]

local MMA_M, SKEW = 16, 4 -- rows that lie an odd multiple of 4 words apart give fragments no bank conflicts

---@class Program
---@field p Problem
---@field algebra Algebra
---@field blades integer
---@field dual boolean
---@field multiplies boolean it has matrices, for which its arrays are padded
---@field arrays Array[] also by name
---@field inputs table<string, integer> how often it reads each tensor of multivectors
---@field phases Phase[]
---@field includes (fun(): Text)[]
---@field live integer Blades that a thread holds at once
---@field most_planes integer of a product that are formed at once
local Program = { ARRAY = ARRAY }
Program.__index = Program

---@param p Problem
---@param most_planes integer
---@return Program
function Program.new(p, most_planes)
    local algebra, weight = algebra_of(p), p.has.linear_weight and "linear_weight" or p.has.weight and "weight"
    return setmetatable({
        p = p, algebra = algebra, blades = #algebra.blades, dual = numbers.are_dual(p), most_planes = most_planes,
        multiplies = weight and #p.tensors[weight].shape == 3 or false, arrays = {}, phases = {}, includes = {},
        inputs = {}, live = 1,
    }, Program)
end

local function ceil_pow2(n) return expr.ceil_pow2(n) --[[@as integer]] end

local function floor_pow2(n) return ceil_pow2(math.max(n, 1) + 1) // 2 end

---Into how many groups the rows of a tile fall, where threads add to totals.
---@param s ProgramShape
---@param width integer
---@return integer
function Program.groups(s, width) return math.min(floor_pow2(s.threads // width), s.tile_rows) end

---@param columns integer
---@return integer
function Program:padded(columns) return expr.round_up(columns, self.multiplies and MMA_M or 1) --[[@as integer]] end

---CUDA for the n-th row of a tile, where neighbouring lanes take so many words of each.
---@param n string
---@param words integer
---@return string
function Program:row(n, words)
    return self.multiplies and (words == 8 or words == 16) and ("spread<%d>(%s)"):format(words, n) or n
end

---@param array table
---@return Array array or the one that has its name already
function Program:add(array)
    if self.arrays[array.name] then return self.arrays[array.name] end
    array.width = array.width or self:padded(array.columns)
    array.pitch = array.pitch or array.width + (self.multiplies and SKEW or 0)
    self.arrays[array.name] = array
    table.insert(self.arrays, array)
    return array
end

---@param name string
---@return Operand? unless the call lacks that tensor
function Program:tensor(name)
    local p = self.p
    if not p.has[name] then return nil end
    local instructions = math.max(2 * self.blades, 2 * layout.lines(p, name)) + 20 * p.axes
    local operand = { columns = layout.features(p, name), instructions = instructions, far = true, tensor = name }
    function operand.read(into)
        local loads = {}
        for i, it in ipairs(numbers.parts(p, name)) do
            local take = ("[&](u32 k, Real blade) { %s(%s[k]) = blade; }"):format(it.part, into)
            loads[i] = layout.access(p, "load", it.tensor, take)
            self.inputs[it.tensor] = (self.inputs[it.tensor] or 0) + 1
        end
        return READ_TENSOR { name = into, loads = loads }
    end
    function operand.write(from)
        local give = ("[&](u32 k) { return result_of(%s[k]); }"):format(from)
        return WRITE_TENSOR { store = layout.access(p, "store", name, give) }
    end
    return operand
end

---@param name string
---@param columns integer
---@param planes integer? one for each blade, unless given
---@return Array
function Program:tile(name, columns, planes)
    name = name .. "_tile"
    return self:add {
        name = name, pool = "tile", planes = planes or self.blades, columns = columns, dual = self.dual,
        instructions = 2 * self.blades, tile = name,
        read = function(into) return READ_TILE { name = into, array = name } end,
        write = function(from) return WRITE_TILE { name = from, array = name } end,
    }
end

---Some numbers for each row of the tile.
---@param name string
---@param count integer
---@return Array
function Program:statistics(name, count)
    return self:add { name = name, pool = "tile", planes = count, columns = 1, width = 1, pitch = 1, dual = self.dual }
end

---@param array table all but its shape
---@param parameter Layout
---@param packing Packing? row by row, unless given
local function add_parameter(program, array, parameter, packing)
    local pitch = program:padded(parameter.columns)
    packing = packing or { suffix = "", rows = parameter.rows, pitch = pitch, r = "i", c = "j" }
    array.name, array.parameter, array.packing = array.name .. packing.suffix, parameter, packing
    array.rows, array.columns, array.width, array.pitch = packing.rows, parameter.columns, packing.pitch, packing.pitch
    return program:add(array)
end

---@param parameter Layout
---@param packing Packing?
---@return Array? a copy of it, unless the call lacks it
function Program:weights(parameter, packing)
    local name = parameter.tensor
    local array = { name = name .. "_packed", pool = "weights", planes = parameter.planes or 1 }
    array.dual = self.p.has["tangent_" .. name] or false
    return self.p.has[name] and add_parameter(self, array, parameter, packing) or nil
end

---@param parameter Layout
---@param packing Packing?
---@return Array? where its gradient is summed, unless the call lacks that
function Program:totals(parameter, packing)
    local name = "grad_" .. parameter.tensor
    local array = { name = name .. "_totals", pool = "totals", planes = parameter.planes, dual = false }
    return self.p.has[name] and add_parameter(self, array, parameter, packing) or nil
end

---@class FeatureWork
---@field title string a sentence
---@field columns integer
---@field body Text for one feature of one row
---@field reads Operand[]
---@field instructions integer? besides those of reading
---@field live integer? Blades
---@field sums boolean? it adds to totals, in the plane `group`
---@field before Text? and then this runs before a thread's first row
---@field after Text? and this after its last
---@field count integer? of `sums` over a row
---@field conclude Text? once those are complete

---The instructions for one feature, and whether they wait for global memory.
local function cost(program, spec)
    local instructions, far = (spec.instructions or 0) + 3 * program.blades + 10, false
    for _, operand in ipairs(spec.reads) do
        instructions, far = instructions + operand.instructions, far or operand.far or false
    end
    program.live = math.max(program.live, spec.live or #spec.reads)
    return instructions * (program.dual and 3 or 1), far
end

---Adds a phase for each feature of each row.
---@param spec FeatureWork
function Program:each(spec)
    local width, instructions, far = self:padded(spec.columns), cost(self, spec)
    table.insert(self.phases, function(s, emits)
        local groups = spec.sums and Program.groups(s, width) or s.tile_rows
        local waits = (far or s.far.tile or spec.sums and s.far.totals) and s.tile_rows / groups or 0
        return {
            body = emits and (spec.sums and EACH_IN_GROUPS or EACH) {
                spec = spec, width = width, groups = groups, before = spec.before or {}, after = spec.after or {},
                row = self:row(spec.sums and "n" or "item / " .. width, width),
            },
            items = groups * width, instructions = instructions * s.tile_rows / groups, waits = waits,
            reads_tensors = far,
        }
    end)
end

---Adds a phase in which lanes of a warp share each row, and add to its `sums`.
---@param spec FeatureWork
function Program:measure(spec)
    local width, instructions, far = self:padded(spec.columns), cost(self, spec)
    table.insert(self.phases, function(s, emits)
        local wanted = math.min(math.max(floor_pow2(s.threads // s.tile_rows), 8), ceil_pow2(spec.columns), 32)
        local lanes = math.max(wanted, 32 // s.tile_rows)
        local each, row = expr.ceil_div(width, lanes), self:row("item / " .. lanes, lanes)
        return {
            body = emits and MEASURE { spec = spec, lanes = lanes, width = width, row = row },
            items = s.tile_rows * lanes, reads_tensors = far,
            instructions = instructions * each + 15 * spec.count, waits = (far or s.far.tile) and each or 0,
        }
    end)
end

return Program
