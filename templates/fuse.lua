-- fuse: an array expression, written in Lua, as a kernel. docs/fuse.md has the vocabulary, and lib/fuse/ the work.
local attributes = require "lib.fuse.attributes"
local dimensions = require "lib.fuse.dimensions"
local lists = require "lib.lists"
local saved = require "lib.fuse.saved"
local signature = require "lib.fuse.signature"
local standalone = require "lib.fuse.standalone"

local op = standalone.op "An array expression as one kernel"

op.attributes = { standalone.fn, attributes.dtype, attributes.inputs, attributes.graph }
op.saved = saved.NAMES

---Whether no thread reads an element that another writes, were the output one of the inputs.
local function works_in_place(g)
    for _, node in ipairs(g.nodes) do
        if node.args[1] and node.op ~= "elementwise" and node.op ~= "noise" then return false end
    end
    return #g.outputs == 1
end

function op.specialize(asked)
    local fusion, dims = dimensions.infer(asked, {
        expression = assert(signature.expression(asked, "fn", "copy")), taken = saved.NAMES,
        is_input = function(name) return not lists.has(saved.NAMES, name) end,
    })
    local offers = saved.offers(fusion.main)
    local wanted = lists.filter(offers, function(offer) return signature.has(asked, offer.memory.symbol) end)
    fusion.outputs = lists.join(signature.outputs(fusion.main), wanted)
    if works_in_place(fusion.main.graph) then fusion.outputs[1].in_place = true end
    standalone.schedule(asked, fusion)
    -- `inputs` now states every dtype, so the attribute must not tell one key from another.
    return signature.extend(asked, op, fusion, {
        dims = dims, tensors = {}, offers = offers, values = { dtype = "f32" },
    })
end

function op.gradient(p) return require("lib.fuse.steps").of_function(p) end

return op
