-- The space and the plan of an op that has a program for tiles of rows, and perhaps a recipe too. The knob `engine`
-- chooses: `fused` and `phased` run the program, and the recipe has the others.
local Program = require "clifford.program"
local algebra_of = require "clifford.algebra"
local engine = require "lib.gemm.engine"
local estimate = require "clifford.tiled_estimate"
local lists = require "lib.lists"
local numbers = require "clifford.numbers"
local only = require "lib.only"
local signature = require "clifford.signature"
local tiled = require "clifford.tiled"

local ENGINES, NARROW = { "fused", "phased" }, 128 -- features, past which a recipe's tiles are full
local DOUBT = 2 -- the factor by which a program's estimate may be off

local function is_fused(c) return rawget(c, "engine") == "fused" end

local function is_tiled(c) return is_fused(c) or rawget(c, "engine") == "phased" end

local function forms_planes(p) return p.has.weight and #p.tensors.weight.shape == 3 and signature.has_product(p) end

---@type Knob[]
local KNOBS = {
    { "tile_rows", { 1, 2, 4, 8, 16, 32, 64 }, when = is_tiled, doc = "rows that a block takes at once" },
    { "warps", { 4, 8, 12, 16 }, when = is_tiled, doc = "of a block" },
    {
        "on_chip", { "all", "weights", "totals", "none" }, when = is_fused,
        doc = "what stays in shared memory, of the weights and the totals of their gradients",
    },
    { "prefetch", { true, false }, when = is_fused, doc = "the next tile, into L2" },
    {
        "planes", { 1, 2, 4, 8 }, when = function(c, p) return is_tiled(c) and forms_planes(p) or false end,
        doc = "that are formed at once, for each blade of the algebra",
    },
}

---Calls visit(c) with each way to set the knobs from the `first` on.
local function each_config(p, c, first, visit)
    local knob = KNOBS[first]
    if not knob then return visit(c) end
    if not knob.when(c, p) then return each_config(p, c, first + 1, visit) end
    for _, value in ipairs(knob[2]) do
        c[knob[1]] = value
        each_config(p, c, first + 1, visit)
    end
end

---@param write fun(program: Program) adds the phases
---@param staged {space: Space, plan: fun(plan: Plan, p: Problem, c: Config)}? a recipe
---@return Space
---@return fun(plan: Plan, p: Problem, c: Config) plan
return function(write, staged)
    local recipe_knobs = staged and staged.space.knobs or {}
    local recipe_engine = lists.find(recipe_knobs, function(knob) return knob[1] == "engine" end)
    local memo = setmetatable({}, { __mode = "k" })
    local function known(p)
        memo[p] = memo[p] or {}
        return memo[p]
    end

    local function has_engine(p) return recipe_engine ~= nil and recipe_engine.when({}, p) end

    ---Where blades are last a recipe works on transposed copies, which only its matrix products can repay.
    local function has_recipe(p)
        local seen = known(p)
        if seen.has_recipe == nil then
            local is_plain = staged and p.dtype ~= "f64" and p.maps == "grades" and not numbers.are_dual(p)
            seen.has_recipe = is_plain and (p.blades == "first" or has_engine(p)) or false
        end
        return seen.has_recipe
    end

    local function derive(p, c)
        local planes, programs = rawget(c, "planes") or 1, known(p)
        if not programs[planes] then
            signature.need_an_output(p)
            local program = Program.new(p, planes * #algebra_of(p).blades)
            write(program)
            programs[planes] = program
        end
        return tiled.derive(programs[planes], c)
    end

    local space = { version = 1 }
    space.knobs = { {
        "engine", lists.join(recipe_engine and engine.KNOB[2] or {}, ENGINES),
        doc = (recipe_engine and engine.KNOB.doc .. "; or " or "") .. "one kernel on chip, or a kernel for each phase",
        when = function(_, p) return not has_recipe(p) or has_engine(p) end,
    } }
    for _, knob in ipairs(lists.filter(recipe_knobs, function(knob) return knob ~= recipe_engine end)) do
        table.insert(space.knobs, only(knob, function(c, p) return not is_tiled(c) and has_recipe(p) end))
    end
    space.knobs = lists.join(space.knobs, KNOBS)

    function space.legal(p, c)
        if not is_tiled(c) then
            if not has_recipe(p) then
                return false, "f64, tangents, maps=all, and blades last with no matrix product are fused or phased"
            end
            return assert(staged).space.legal(p, c)
        elseif has_recipe(p) and (c.engine == "phased" or math.max(p.F, rawget(p, "Fo") or 0) > NARROW) then
            return false, "engine=mma serves this better"
        elseif (rawget(c, "planes") or 1) // 2 * #algebra_of(p).blades >= #algebra_of(p).planes then
            return false, "a smaller array holds all planes"
        end
        return derive(p, c)
    end

    ---A recipe's estimate is fitted to timings and a program's is not, so a search must try both: fused configs rank
    ---from beside the recipe's best, which is known by then since its engines come first. They rank just ahead of it
    ---where their own estimate is lower, and far behind where it is higher beyond doubt.
    function space.estimate(p, c)
        local seen = known(p)
        if not is_tiled(c) then
            local cycles = assert(staged).space.estimate(p, c)
            seen.least_staged = math.min(seen.least_staged or cycles, cycles)
            return cycles
        end
        local cycles = estimate(assert(derive(p, c)))
        if not seen.least_staged then return cycles end
        if not seen.least_fused then
            each_config(p, { engine = "fused" }, 1, function(other)
                local s = derive(p, other)
                seen.least_fused = math.min(seen.least_fused or cycles, s and estimate(s) or cycles)
            end)
        end
        local ratio = seen.least_fused / seen.least_staged
        return cycles / ratio * (ratio < 1 and 0.999 or math.max(ratio / DOUBT, 1.001))
    end

    return space, function(plan, p, c)
        if is_tiled(c) then return tiled.launch(plan, assert(derive(p, c))) end
        assert(staged).plan(plan, p, c)
    end
end
