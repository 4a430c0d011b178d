-- What an op may save for its gradient, which would otherwise work it out again. A host saves its sums. In `fuse` a
-- logsumexp is worth that, as in a cross-entropy: its gradient then reads each row once, however long.
local graph = require "lib.fuse.graph"
local lists = require "lib.lists"

local saved = {
    SUMS = "output_sums",
    NAMES = { "output_saved0", "output_saved1", "output_saved2", "output_saved3" },
}

local LONGEST_HELD = 1 << 14 -- a row that stays in registers

local SMOOTH = { "add", "sub", "mul", "neg", "erf", "gelu", "sigmoid", "silu", "softplus", "tanh" }
local MOVES = { "rearrange", "reshape", "slice", "split" }

---The dtype in which a host saves its sums. bf16 has f32's range, and an unfused product would round them to it too.
---But rounding could carry a sum across a kink or into a pole, so any other function of them keeps them in f32.
---@param traced Traced the epilogue
---@param float string the host's dtype
---@return "bf16"|"f32"
function saved.dtype_of_sums(traced, float)
    local reached = graph.descendants(traced.host, traced.graph.outputs)
    for _, node in ipairs(traced.graph.nodes) do
        local harmless = node == traced.host or lists.has(SMOOTH, node.operation) or lists.has(MOVES, node.op)
        if reached[node] and not harmless then return "f32" end
    end
    return float == "bf16" and "bf16" or "f32"
end

---The optional outputs, before any gradient is in the graph. Their names do not depend on which dimensions are dynamic.
---@param traced Traced
---@return Output[]
function saved.offers(traced)
    local offers = {}
    for _, node in pairs(graph.ancestors(traced.graph.outputs)) do
        local name = node.log_sum_of and saved.NAMES[#offers + 1]
        if name then
            local memory = { symbol = name, tensor = name, dtype = traced.real, shape = node.shape }
            offers[#offers + 1] = { node = node, memory = memory, optional = true, saved = true }
        end
    end
    return offers
end

---The names of those that pay: the rows may be long, and no result needs a second pass over them.
---@param traced Traced
---@return string[]
function saved.worthwhile(traced)
    local names = {}
    for _, offer in ipairs(saved.offers(traced)) do
        local node = offer.node
        local terms = graph.volume(node.log_sum_of.shape)
        local long = not graph.is_exact(node.extents) or graph.volume(node.extents) > LONGEST_HELD
        local as_large = lists.filter(traced.graph.outputs, function(result)
            return result == node or graph.volume(result.shape) >= terms
        end)
        names[#names + 1] = long and not as_large[1] and offer.memory.symbol or nil
    end
    return names
end

return saved
