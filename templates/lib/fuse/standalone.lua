-- What the ops share whose expression has kernels of its own: `fuse` and `fuse.backward`.
local Schedule = require "lib.fuse.stages"
local graph = require "lib.fuse.graph"
local kernel = require "lib.fuse.kernel"
local lists = require "lib.lists"
local reference = require "lib.fuse.reference"
local sample = require "lib.fuse.sample"
local signature = require "lib.fuse.signature"
local tiling = require "lib.fuse.tiling"
local traffic = require "lib.traffic"
local validate = require "lib.fuse.validation"

---@class Fusion
---@field stages Stage[]? of a standalone expression
---@field heaviest Stage? the one of them that the config decides
---@field main Traced? that expression

local standalone = {}

---@type AttributeSpec
standalone.fn = { "fn", type = "text", default = "copy", doc = "a Lua function of arrays and scalars, or its name" }

local function heaviest(stages)
    local found, most = nil, -1
    for _, stage in ipairs(lists.filter(stages, function(stage) return not stage.whole end)) do
        local work = graph.volume(stage.shape) * Schedule.bytes(stage)
        for _, extents in ipairs(stage.terms) do
            work = work + graph.volume(lists.copy(stage.shape, 1, stage.outer)) * graph.volume(extents)
        end
        if work > most then found, most = stage, work end
    end
    return found
end

---Cuts the graph into kernels for the fusion's outputs.
---@param asked Asked
---@param fusion Fusion
function standalone.schedule(asked, fusion)
    local traced = assert(fusion.main)
    fusion.stages = signature.insist(asked, traced.graph.name, function()
        return Schedule.new("fuse", traced.real):all(traced.graph, fusion.outputs)
    end)
    fusion.heaviest = heaviest(fusion.stages)
end

local function derive(p, c) return tiling.derive(p.fusion.heaviest, p.target, c) end

---@param doc string
---@return Op which lacks only its attributes and `specialize`
function standalone.op(doc)
    local op = { api = 1, doc = doc, dims = {}, tensors = {} }
    op.space = {
        version = 1,
        knobs = tiling.knobs(function(p) return p.fusion.heaviest end),
        legal = derive,
        estimate = function(p, c) return tiling.estimate(p.fusion.heaviest, p, assert(derive(p, c))) end,
    }
    function op.plan(plan, p, c)
        kernel.add_all(plan, "fuse", p.fusion.stages, { [p.fusion.heaviest] = derive(p, c) })
    end
    function op.reference(plan, p)
        reference.add(plan, "fuse", p.fusion.main.graph, p.fusion.outputs, p.fusion.main.real)
    end
    function op.validate(plan, p) validate(plan, p.fusion) end
    function op.tolerance(p, tensor) return sample.tolerance(p.fusion.main, tensor) end
    function op.sample(plan, p) sample.inputs(plan, p.fusion) end
    op.cost = {
        cold = true,
        work = function(p)
            return { flops = sample.flops(p.fusion.main, p), bytes = traffic.of_tensors(p), unit = p.fusion.main.real }
        end,
    }
    return op
end

return standalone
