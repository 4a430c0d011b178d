-- Cuts a graph into kernels, whatever their tiling. Nearly always there is one. A value goes to the workspace, by an
-- earlier kernel, only where computing it in place would repeat much work or multiply the source.
local Index = require "lib.fuse.index"
local arithmetic = require "lib.fuse.arithmetic"
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local frames = require "lib.fuse.frames"
local graph = require "lib.fuse.graph"
local lists = require "lib.lists"
local propagate = require "lib.fuse.propagate"
local rules = require "lib.fuse.rules"
local tile = require "lib.fuse.tile"

---@class Output
---@field node Node
---@field memory Memory
---@field starts Node[]? of the window that it goes to
---@field lasts table<integer, integer>? as in a Store
---@field in_place boolean? it may be one of the inputs
---@field optional boolean? a call may leave it out
---@field saved boolean? later stages read it back, as they would from the workspace
---@field partial Node? `memory` gets this, which folds the node's values, and not those themselves

---@class Stage The work of one kernel, or of a hook in another's.
---@field shape Int[] its frame: the shape that its threads run over
---@field frame Frame how that lies over its targets
---@field whole Node? a matrix product or a scatter that is all its work, and has kernels of its own
---@field targets Output[]
---@field real "f32"|"f64"
---@field memory table<Node, Memory> of the nodes that it loads
---@field reads {node: Node, point: Tile}[] each load of an element
---@field indexed table<Node, true> those of them that `take` reads
---@field own Node? the value that it keeps for later stages
---@field teamed table<Node, true> contractions that a team of threads works out together
---@field outer integer? the leading axes of the frame that tell one team from another
---@field terms integer[][] the extents that each of those folds away
---@field interleaved boolean? memory runs along the frame, and not along the terms
---@field across integer? an axis of the frame along which an input runs, other than the last
---@field custom boolean? a user's rule has a say in its tiling
---@field ix Index that the points are in
---@field point Tile of the frame
---@field verdicts table<string, table> what pull has said of each tiling

---@class Schedule
---@field real "f32"|"f64"
---@field name string
---@field kept table<Node, Memory>
---@field pending table<integer, Node> kept, but with no stage yet
---@field values integer elements of code so far
local Schedule = {}
Schedule.__index = Schedule

local MOST_POINTS, MOST_KERNELS = 16, 64
local FEW_TERMS, MOST_SERIAL_TERMS, LONGEST_ROW, LONGEST_FOLDED_ROW = 16, 4096, 1 << 17, 1 << 13

---@param name string that its buffers start with
---@param real "f32"|"f64"
---@return Schedule
function Schedule.new(name, real)
    return setmetatable({ name = name, real = real, kept = {}, pending = {}, values = 0 }, Schedule)
end

---@param node Node
---@return Memory
function Schedule:keep(node)
    if not self.kept[node] then
        local type = node.stored or arithmetic.type(node)
        local symbol = ("%s_kept%d"):format(self.name, node.id)
        self.kept[node] = { symbol = symbol, dtype = type == "real" and self.real or type, shape = node.shape }
        self.pending[node.id] = node
    end
    return self.kept[node]
end

---The axes of the frame that some spans depend on, and whether they also depend on a term of a contraction.
local function dependence(stage, spans)
    local axes, on_term = {}, false
    for _, span in ipairs(spans) do
        for name in pairs(stage.ix:form(span.first).uses) do
            axes[tonumber(name:match "^c(%d+)$") or 0] = true
            on_term = on_term or name:find "^n%d" ~= nil
        end
    end
    axes[0] = nil
    return axes, on_term
end

---If each element of a node is wanted by one run of the frame's trailing axes, the number of the other axes.
local function outer_axes(stage, node, points)
    local outer
    for _, point in ipairs(points) do
        local axes, on_term = dependence(stage, point)
        local count = 0
        while count < #stage.shape and (axes[count + 1] or stage.shape[count + 1] == 1) do
            count = count + 1
        end
        local repeats = graph.volume(node.shape) < graph.volume(lists.copy(stage.shape, 1, count))
        if on_term or next(axes, count) or repeats or count ~= (outer or count) then return nil end
        outer = count
    end
    return outer
end

---Whether a team can sweep the frame's axes past `outer`. To fold them across rows, it must hold them in registers.
local function row_fits(stage, outer)
    local row, folded = lists.copy(stage.shape, outer + 1), stage.frame.folded
    if folded then return folded <= outer and graph.is_exact(row) and graph.volume(row) <= LONGEST_FOLDED_ROW end
    return (graph.is_exact(row) or #row == 1 and outer > 0) and graph.volume(row) <= LONGEST_ROW
end

---Whether a contraction is worked out in this stage, by a team or by each thread.
local function takes_on(stage, node, points, teams)
    local outer, terms = outer_axes(stage, node, points), graph.volume(node.extents)
    local each_its_own = outer == #stage.shape
    if terms == 0 or (each_its_own or outer == 0) and terms <= FEW_TERMS then return true end
    if teams and outer and outer == (stage.outer or outer) and row_fits(stage, outer) then
        stage.outer, stage.teamed[node], stage.terms[#stage.terms + 1] = outer, true, node.extents
        return true
    end
    for _, point in ipairs(points) do
        if select(2, dependence(stage, point)) then return false end
    end
    return terms <= (each_its_own and teams and MOST_SERIAL_TERMS or FEW_TERMS)
end

local function last_proper_axis(shape)
    local axis = #shape
    while shape[axis] == 1 do
        axis = axis - 1
    end
    return axis
end

---Notes where a load runs across the frame, or across the terms.
local function note_direction(stage, node, point)
    local own, last = last_proper_axis(node.shape), last_proper_axis(stage.shape)
    local along, along_terms = dependence(stage, { point[own] })
    local others, other_terms = dependence(stage, lists.copy(point, 1, own - 1))
    if not along[last] and others[last] and not along_terms then stage.across = stage.across or next(along) end
    stage.interleaved = stage.interleaved or along[last] and other_terms and not along_terms
end

---@class StageSpec
---@field shape Int[]
---@field targets Output[]
---@field own Node?
---@field folds [integer, integer]? the first and the last axis that its partial targets fold
---@field hosted boolean? it is a hook, whose threads cannot work in teams
---@field place (fun(ix: Index, point: Tile): Placed[])? the targets' elements, if they are not at the frame's point

---Follows one element of the frame back through the graph.
---@param self Schedule
---@param spec StageSpec
---@param frame Frame
---@return Stage
local function follow(self, spec, frame)
    local ix, coordinates, roots, counters = Index.new(), {}, {}, 0
    for d, extent in ipairs(frame.shape) do
        coordinates[d] = ix:counter("c" .. d, extent)
    end
    ---@type Stage
    local stage = {
        shape = frame.shape, frame = frame, targets = spec.targets, own = spec.own, real = self.real, ix = ix,
        point = tile.point(coordinates), memory = {}, indexed = {}, reads = {}, teamed = {}, terms = {}, verdicts = {},
    }
    for _, target in ipairs(spec.targets) do
        table.insert(roots, { node = target.node, tile = frames.locate(ix, frame, stage.point) })
        for _, start in ipairs(target.starts or {}) do
            table.insert(roots, { node = start, tile = {} })
        end
    end

    local function visit(node, points)
        if graph.volume(node.shape) == 0 then return false end
        local memory = node.memory or node ~= spec.own and self.kept[node] or nil
        local folds = node.op == "contraction" and not node.expansion
        if not memory and (node.keeps and node ~= spec.own or stage.indexed[node]
                or node.args[1] and #points > MOST_POINTS
                or folds and not takes_on(stage, node, points, not spec.hosted)) then
            memory = self:keep(node)
        end
        for _, point in ipairs(memory and points or {}) do
            stage.memory[node], stage.reads[#stage.reads + 1] = memory, { node = node, point = point }
            note_direction(stage, node, point)
        end
        if node.op == "take" and not memory then stage.indexed[node.args[1]] = true end
        stage.custom = stage.custom or node.op == "custom"
        return not memory
    end
    local function across(node, point)
        if node.op ~= "contraction" then return nil end
        counters = counters + 1
        local n = ix:counter("n" .. counters, expr.product(node.extents))
        return rules.follow(node, point, tile.point(tile.unravel(ix, n, node.extents)))
    end
    roots = spec.place and spec.place(ix, stage.point) or roots
    self.values = propagate.backwards(ix, roots, { exact = true, visit = visit, across = across, spent = self.values })
    stage.across = not stage.outer and stage.across or nil
    stage.interleaved = stage.outer == #stage.shape and stage.interleaved
    return stage
end

---Users' rules and transposed tiles need the axes as they are. A stage that folds some does without both.
---@param spec StageSpec
---@return Stage
function Schedule:stage(spec)
    local stage = follow(self, spec, spec.hosted and frames.plain(spec.shape) or frames.merged(spec.shape, spec.folds))
    if spec.folds then
        stage.custom, stage.across = nil, nil
    elseif stage.frame.runs and (stage.custom or stage.across) then
        return follow(self, spec, frames.plain(spec.shape))
    end
    return stage
end

local function partial_target(node, memory) return { node = node.args[1], memory = memory, partial = node } end

local function keeping_stage(self, node)
    local memory, source = self.kept[node], node.args[1]
    if node.op == "partial" then
        return self:stage { shape = source.shape, targets = { partial_target(node, memory) }, folds = node.axes }
    end
    local stage = { shape = node.shape, targets = { { node = node, memory = memory } }, own = node }
    if node.op ~= "product" and node.op ~= "scatter" then return self:stage(stage) end
    stage.whole, stage.memory = node, {}
    for _, operand in ipairs(node.args) do
        stage.memory[operand] = operand.memory or self:keep(operand)
    end
    return stage
end

---The stages of all that is kept so far, in the order in which they must run.
---@return Stage[]
function Schedule:earlier()
    local found, stages = {}, {}
    while next(self.pending) do
        local node
        for _, later in pairs(self.pending) do
            node = later
        end
        self.pending[node.id] = nil
        found[node.id] = keeping_stage(self, node)
    end
    for _, stage in pairs(found) do
        stages[#stages + 1] = stage
    end
    if #stages > MOST_KERNELS then
        tile.refuse("paths_disagree", "the paths need more than %d values in the workspace", MOST_KERNELS)
    end
    return stages
end

local function reads_a_ref(g, node)
    for _, ancestor in pairs(graph.ancestors({ node }, true)) do
        if g.contents[ancestor] then return true end
    end
    return false
end

---The partial reductions that some nodes depend on, themselves included.
local function partials_under(nodes)
    local found = {}
    for _, node in pairs(graph.ancestors(nodes, true)) do
        found[#found + 1] = node.op == "partial" and node or nil
    end
    return found
end

---One for the outputs of each shape. Partial reductions of that shape join it, and so share its loads, as the
---gradient of a norm's weight does with that of its input. What needs such a reduction comes later.
---@return StageSpec[] early
---@return StageSpec[] late
local function group(self, outputs)
    local early, late = {}, {}
    local function spec_for(specs, shape, folds)
        for _, spec in ipairs(specs) do
            if graph.same(spec.shape, shape) and graph.same(spec.folds or folds or {}, folds or {}) then return spec end
        end
        specs[#specs + 1] = { shape = shape, targets = {} }
        return specs[#specs]
    end
    for _, output in ipairs(outputs) do
        table.insert(spec_for(partials_under { output.node }[1] and late or early, output.node.shape).targets, output)
    end
    for _, node in ipairs(partials_under(lists.map(outputs, function(output) return output.node end))) do
        if not partials_under(node.args)[1] then
            local spec = spec_for(early, node.args[1].shape, node.axes)
            spec.folds, spec.targets[#spec.targets + 1] = node.axes, partial_target(node, self:keep(node))
            self.pending[node.id] = nil
        end
    end
    return early, late
end

---All the stages of a graph: what is kept, the outputs, and last the swaps, which so happen exactly once.
---@param g Graph
---@param outputs Output[]
---@return Stage[]
function Schedule:all(g, outputs)
    for _, output in ipairs(lists.filter(outputs, function(output) return output.saved end)) do
        self.kept[output.node], self.pending[output.node.id] = output.memory, output.node
    end
    local early, late = group(self, lists.filter(outputs, function(output) return not output.saved end))
    for _, store in ipairs(g.stores) do
        for _, node in ipairs { store.value, table.unpack(store.starts) } do
            if reads_a_ref(g, node) then self:keep(node) end
        end
        local target = { node = store.value, memory = store.ref.memory, starts = store.starts, lasts = store.lasts }
        late[#late + 1] = { shape = store.value.shape, targets = { target } }
    end
    local function stage_of(spec) return self:stage(spec) end
    local first, last, before, middle = lists.map(early, stage_of), lists.map(late, stage_of), {}, {}
    for _, stage in ipairs(self:earlier()) do
        table.insert(partials_under { stage.targets[1].node }[1] and middle or before, stage)
    end
    return lists.join(lists.join(before, first), lists.join(middle, last))
end

---The bytes that a stage moves for each element of its frame, and its smallest size of an element.
---@param stage Stage
---@return integer total
---@return integer narrowest
function Schedule.bytes(stage)
    local total, narrowest = 0, 8
    local function count(memory)
        total, narrowest = total + dtype.size[memory.dtype], math.min(narrowest, dtype.size[memory.dtype])
    end
    for _, read in ipairs(stage.reads) do
        if read.point[1] then count(stage.memory[read.node]) end
    end
    for _, target in ipairs(stage.targets) do
        count(target.memory)
    end
    return total, narrowest
end

return Schedule
