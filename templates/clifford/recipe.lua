-- A recipe is how an op takes wide rows: a list of steps, each a kernel or a few, over views of its tensors and of
-- scratch memory. Its space and its plan both follow from that list.
local algebra_of = require "clifford.algebra"
local arithmetic = require "clifford.arithmetic"
local expr = require "lib.expr"
local layout = require "clifford.layout"
local matrix = require "lib.gemm.matrix"
local only = require "lib.only"
local precision = require "lib.gemm.precision"
local signature = require "clifford.signature"
local transpose = require "clifford.transpose"

---@class View: Matrix A plane for each blade, or for whatever else the algebra counts.
---@field planes integer

---@class Step
---@field knobs string[] those that it reads
---@field derive fun(c: Config): table?, string? all that follows from a config, or nil and why it is no good
---@field cycles fun(s: table): number roughly, to rank configs
---@field launch fun(plan: Plan, s: table)

---@class Pass A range of rows. To need less scratch memory, a recipe may take the batch in several.
---@field first Int row
---@field rows Int
---@field capacity Int the rows of the first, which is the largest
---@field opens boolean it is the first
---@field closes boolean it is the last

---@class Recipe
---@field p Problem
---@field algebra Algebra
---@field rows Int of the whole batch
---@field copies table<string, View> the planes of the tensors whose blades are last
---@field unit Unit what multiplies matrices
---@field pass Pass of the steps that are being added
---@field steps Step[]
---@field knobs table<string, true> that some step reads
---@field buffers {name: string, dtype: string, count: Int}[] also by name
local Recipe = {}
Recipe.__index = Recipe

local PASS_ROWS = 64 -- a pass is a multiple of this

---Has `add_steps` add those of each pass.
---@param count integer
---@param add_steps fun()
function Recipe:in_passes(count, add_steps)
    local batch = self.rows
    local capacity = expr.min(expr.round_up(expr.ceil_div(batch, count), PASS_ROWS), batch)
    for n = 1, count do
        local first = expr.min((n - 1) * capacity, batch)
        self.pass = {
            first = first, rows = expr.min(batch - first, capacity), capacity = capacity,
            opens = n == 1, closes = n == count,
        }
        add_steps()
    end
end

---The rows of a tensor that this pass covers, or nil if it is absent. A matrix is one plane.
---@param name string
---@return View?
function Recipe:tensor(name)
    local p = self.p
    if not p.has[name] then return nil end
    local whole = name == "scale" and matrix.in_buffer(name, "f32", { 1, self.rows, #self.algebra.grades })
        or self.copies[name] or matrix.of(p, name)
    return matrix.with(whole, { rows = self.pass.rows, offset = self.pass.first * whole.row_stride }) --[[@as View]]
end

---@param names string[]
---@return table<string, View> views of those that are present
function Recipe:tensors(names)
    local views = {}
    for _, name in ipairs(names) do
        views[name] = self:tensor(name)
    end
    return views
end

---Workspace for the rows of a pass. The next one has the same.
---@param name string
---@param dtype string
---@param planes integer
---@param columns integer
---@return View
function Recipe:scratch(name, dtype, planes, columns)
    name = "scratch_" .. name
    if not self.buffers[name] then
        self.buffers[name] = { name = name, dtype = dtype, count = planes * self.pass.capacity * columns }
        table.insert(self.buffers, self.buffers[name])
    end
    local whole = matrix.in_buffer(name, dtype, { planes, self.pass.capacity, columns })
    return matrix.with(whole, { rows = self.pass.rows }) --[[@as View]]
end

---The same recipe, for steps that multiply on another unit.
---@param unit Unit
---@return Recipe
function Recipe:on(unit) return setmetatable({ unit = unit }, { __index = self }) end

---@param step Step
function Recipe:add(step)
    table.insert(self.steps, step)
    for _, name in ipairs(step.knobs) do
        self.knobs[name] = true
    end
end

local recipe = {}

---@param view View
---@param count integer
---@return View
function recipe.first_planes(view, count) return matrix.with(view, { planes = count }) --[[@as View]] end

---Passes a view to the kernels of a scope, as NAME, NAME_stride0 and NAME_stride1. Its rows are the argument `rows`.
---@param scope Plan
---@param name string
---@param view View
---@return View as those kernels see it
function recipe.pass_view(scope, name, view)
    scope:pointer(name, view.of, view.offset)
    scope:argument(name .. "_stride0", view.plane_stride)
    scope:argument(name .. "_stride1", view.row_stride)
    local names = { rows = "rows", plane_stride = name .. "_stride0", row_stride = name .. "_stride1" }
    return matrix.with(view, { of = name, offset = 0, names = names }) --[[@as View]]
end

---Adds the steps that copy the multivectors of one role.
local function transpose_all(r, role)
    for name, copy in pairs(r.copies) do
        if r.p.tensors[name].role == role then transpose(r, name, copy) end
    end
end

local function new(p)
    local rows = layout.rows(p)
    local r = setmetatable({
        p = p, algebra = algebra_of(p), unit = precision.unit(p), rows = rows, steps = {}, knobs = {},
        buffers = {}, copies = {}, pass = { first = 0, rows = rows, capacity = rows, opens = true, closes = true },
    }, Recipe)
    for name, tensor in pairs(p.blades == "last" and p.tensors or {}) do
        if tensor.present and tensor.spec.strided then
            r.copies[name] = r:scratch("planes_of_" .. name, p.dtype, #r.algebra.blades, layout.features(p, name))
        end
    end
    return r
end

---@param knobs Knob[][] those of each kind of step that it may have
---@param write fun(r: Recipe) adds the steps
---@return {space: Space, plan: fun(plan: Plan, p: Problem, c: Config)}
function recipe.new(knobs, write)
    local written = setmetatable({}, { __mode = "k" })
    local function recipe_for(p)
        if written[p] then return written[p] end
        signature.need_an_output(p)
        local r = new(p)
        transpose_all(r, "in")
        write(r)
        transpose_all(r, "out")
        written[p] = r
        return r
    end

    local space = { knobs = {} }
    for _, group in ipairs(knobs) do
        for _, knob in ipairs(group) do
            table.insert(space.knobs, only(knob, function(_, p) return recipe_for(p).knobs[knob[1]] ~= nil end))
        end
    end

    function space.legal(p, c)
        for _, step in ipairs(recipe_for(p).steps) do
            local s, why = step.derive(c)
            if not s then return false, why end
        end
        return true
    end

    function space.estimate(p, c)
        local cycles = 0
        for _, step in ipairs(recipe_for(p).steps) do
            cycles = cycles + step.cycles(assert(step.derive(c)))
        end
        return cycles
    end

    local function add_steps(plan, p, c)
        local r = recipe_for(p)
        if signature.has_product(p) then arithmetic.include(plan, "f32") end
        for _, buffer in ipairs(r.buffers) do
            plan:buffer(buffer.name, buffer.dtype, buffer.count)
        end
        for _, step in ipairs(r.steps) do
            step.launch(plan, assert(step.derive(c)))
        end
    end

    return { space = space, plan = add_steps }
end

return recipe
