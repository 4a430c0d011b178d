-- CUDA for one element of a node. An operand's element is found by pulling a tile of one element, so no index
-- arithmetic is written here, and the code is right under any tiling.
local Index = require "lib.fuse.index"
local Scope = require "lib.fuse.scope"
local access = require "lib.fuse.access"
local arithmetic = require "lib.fuse.arithmetic"
local checks = require "lib.fuse.checks"
local expr = require "lib.expr"
local graph = require "lib.fuse.graph"
local lists = require "lib.lists"
local rules = require "lib.fuse.rules"
local tile = require "lib.fuse.tile"

local value = {}

local function converted(scope, node, point, wanted)
    return arithmetic.convert(value.at(scope, node, point), node, wanted)
end

---Returns a function that gives the element of operand k, in a type, and the points of the operands.
local function operands_of(scope, node, point, folded)
    local ix = scope.site.ix
    local points = folded and rules.follow(node, point, folded) or rules.of[node.op].pull(ix, node, point, true)
    return function(k, wanted)
        return converted(scope, node.args[k], points[k] or {}, wanted or arithmetic.type(node))
    end, points
end

---CUDA for one term of a contraction.
---@param scope Scope
---@param node Node
---@param point Tile
---@param folded Int[] the term's coordinates on the axes that are folded away
---@return string
function value.term(scope, node, point, folded)
    local operand = operands_of(scope, node, point, tile.point(folded))
    if not node.args[2] then return operand(1) end
    local product = arithmetic.type(node) == "real" and "rounded_product(%s, %s)" or "i64(u64(%s) * u64(%s))"
    return product:format(operand(1), operand(2))
end

---Declares the function that folds two results of a contraction into one.
---@param scope Scope
---@param node Node
---@param name string
function value.declare_fold(scope, node, name)
    local type = arithmetic.type(node)
    scope:add(("auto %s = [](%s a, %s b) { return %s; };"):format(name, type, type, node.next))
end

---@class Total A contraction's running result, as CUDA.
---@field result string
---@field fold string
---@field add fun(term: string): string

---@param scope Scope
---@param node Node
---@return Total
function value.start_total(scope, node)
    local total, fold = scope:fresh "total", scope:fresh "fold"
    value.declare_fold(scope, node, fold)
    if node.fold == "logsumexp" then
        scope:add(("LogSum<real> %s{%s};"):format(total, node.first))
        return {
            result = total .. ".result()", fold = fold,
            add = function(term) return ("%s.add(%s);"):format(total, term) end,
        }
    end
    scope:add(("%s %s = %s;"):format(arithmetic.type(node), total, node.first))
    return {
        result = total, fold = fold,
        add = function(term) return ("%s = %s(%s, %s);"):format(total, fold, total, term) end,
    }
end

---@type table<string, fun(scope: Scope, node: Node, point: Tile): string>
local ELEMENT = {}

function ELEMENT.scalar(_, node) return "arg_" .. node.name end

function ELEMENT.count(_, node) return expr.cuda(expr.product(node.of)) end

function ELEMENT.iota(scope, node, point) return scope:index(point[node.axis].first) end

function ELEMENT.noise(scope, node, point)
    local position = scope:index(tile.ravel(scope.site.ix, point, node.shape))
    local key = operands_of(scope, node, point)(1, "i64")
    return ("real(mix(mix(%s) + u64(%s)) >> 40) * real(0x1p-24)"):format(key, position)
end

function ELEMENT.elementwise(scope, node, point)
    local text = arithmetic.apply(node, (operands_of(scope, node, point)))
    if node.operation == "check" then
        scope:add_if(access.bounds(point, node.shape), checks.report(scope.site.plan, node, text))
    end
    return text
end

---Its source is in memory. The index is a variable of this scope, so nothing that depends on it moves out.
function ELEMENT.take(scope, node, point)
    local site, operand, points = scope.site, operands_of(scope, node, point)
    local index, name = operand(2, "i64"), scope:fresh "index"
    if graph.volume(node.args[1].shape) == 0 then return "0" end
    scope:add(("const i64 %s = %s;"):format(name, index))
    scope.variables[name] = true
    points[1][node.axis] = { first = site.ix:variable(name, math.mininteger, math.maxinteger), count = 1 }
    return access.read_alone(scope, site.stage.memory[node.args[1]], points[1])
end

function ELEMENT.update(scope, node, point)
    local operand, points = operands_of(scope, node, point)
    return ("%s ? %s : %s"):format(scope:within(access.bounds(points[2], node.args[2].shape)), operand(2), operand(1))
end

function ELEMENT.concatenate(scope, node, point)
    local operand, choices = operands_of(scope, node, point), {}
    for k = 1, #node.args - 1 do
        choices[k] = ("%s < %d ? %s : "):format(scope:index(point[node.axis].first), node.offsets[k + 1], operand(k))
    end
    return table.concat(choices) .. operand(#node.args)
end

---One thread takes all the terms.
function ELEMENT.contraction(scope, node, point)
    local ix, terms, total = scope.site.ix, expr.product(node.extents), value.start_total(scope, node)
    local n = ix:counter(scope:fresh "n", terms)
    local loop = scope:open { n }
    if terms ~= 0 then loop:add(total.add(value.term(loop, node, point, tile.unravel(ix, n, node.extents)))) end
    scope:add(Scope.loop(n, terms, loop.lines, math.floor(math.min(graph.volume(node.extents), 8))))
    return total.result
end

---The name of an element, in the type that arithmetic.type gives.
---@param scope Scope
---@param node Node
---@param point Tile
---@return string
function value.at(scope, node, point)
    local site, type, firsts = scope.site, arithmetic.type(node), {}
    if graph.volume(node.shape) == 0 then return type .. "(0)" end
    for d, span in ipairs(point) do
        firsts[d] = span.first
    end
    scope = site.pinned and site.pinned[node] and scope or scope:home(firsts)
    local key = node.id .. ":" .. tile.key(site.ix, point, node.shape)
    if scope.known[key] then return scope.known[key] end

    local memory = site.stage.memory[node]
    local text = site.supply and site.supply(scope, node, point) or memory and access.read(scope, memory, point)
    if not text and node.expansion then return value.at(scope, node.expansion, point) end
    if node.op == "literal" then
        scope.known[key] = arithmetic.literal(node)
    elseif not text and not ELEMENT[node.op] then -- it only moves its operand
        scope.known[key] = operands_of(scope, node, point)(1)
    else
        text = text or ELEMENT[node.op](scope, node, point)
        scope.known[key] = scope:fresh "v"
        scope:add(("const %s %s = %s;"):format(type, scope.known[key], text))
    end
    return scope.known[key]
end

---The outermost scope of some fused code.
---@param plan Plan
---@param stage Stage
---@param supply (fun(scope: Scope, node: Node, point: Tile): string?)? as in a Site
---@return Scope
function value.begin(plan, stage, supply)
    plan:include(require "lib.fuse.vectors")
    local function define(scope, node) return converted(scope, node, {}, "i64") end
    local top = Scope.top {
        ix = Index.new(), plan = plan, p = plan.p, stage = stage, names = 0, supply = supply, define = define,
    }
    top:add(("using real = %s;"):format(stage.real))
    return top
end

---Stores a target's vector, at a point of its node.
---@param vectors Vectors
---@param target Output
---@param point Tile
---@param bounds Bound[] which say whether that is wanted
function value.store(vectors, target, point, bounds)
    local ix, node, place = vectors.once.site.ix, target.node, {}
    for d, span in ipairs(point) do
        place[d] = target.starts and tile.shift(ix, span, rules.start(ix, target.starts[d], target.memory.shape[d],
            node.shape[d])) or span
    end
    for d, last in pairs(target.lasts or {}) do
        bounds = lists.join(bounds, { { index = rules.integer(ix, target.starts[d]), limit = last + 1 } })
    end
    access.write(vectors, target.memory, place, bounds, value.at(vectors.element, node, point), arithmetic.type(node))
end

return value
