-- What conv.forward and its two gradients have in common.
local cuda = require "lib.template"
local dtype = require "lib.dtype"
local errors = require "lib.errors"
local format = require "conv.schedule_format"
local groups = require "conv.groups"
local limits = require "conv.limits"
local lists = require "lib.lists"
local mask_sort = require "conv.mask_sort"
local merge = require "conv.merge"
local precision = require "lib.gemm.precision"
local sample_voxels = require "conv.sample_voxels"

local layer = {}

layer.unit, layer.tolerance = precision.unit, precision.tolerance

layer.attributes = precision.attributes("f16", groups.attribute,
    { "pointwise", type = "bool", default = false, doc = "there is no map: each row reads its own voxel" },
    {
        "master_weights", type = "bool", default = false, when = function(p) return p.dtype ~= "f32" end,
        doc = "weight and grad_weight are f32, and the products round weight to dtype",
    })

local function default_taps(p) return p.pointwise and 1 or 27 end

---@type DimSpec[]
layer.dims = {
    { "N", dynamic = true, max = limits.rows, like = "M", default = 100000, ragged = 331, doc = "input voxels" },
    { "M", dynamic = true, max = limits.rows, like = "N", default = 100000, ragged = 277, doc = "output voxels" },
    { "Ci", min = 1, max = limits.channels, like = "Co", default = 64, doc = "input channels" },
    { "Co", min = 1, max = limits.channels, like = "Ci", default = 64, doc = "output channels" },
    { "V", min = 1, max = limits.taps, default = default_taps, doc = "kernel taps" },
}

---The step of a gradient that transposes `neighbor`.
---@type GradientStep
layer.TRANSPOSE = { "conv.transpose_map", names = { transposed = "transposed" }, settings = { N = "N" } }

---The dimension that counts the inputs.
---@param p Problem
---@return string
function layer.inputs(p) return p.pointwise and "M" or "N" end

---The declaration of the weights, or of their gradient.
---@param p Problem
---@param spec TensorSpec which lacks a shape and a dtype
---@return TensorSpec
function layer.weights(p, spec)
    spec.shape, spec.dtype = groups.weight_shape(p), p.master_weights and "f32" or nil
    return spec
end

---A product's tensors, less those of the map if it has none.
---@param p Problem
---@param specs TensorSpec[]
---@return TensorSpec[]
function layer.tensors(p, specs)
    local of_map = { neighbor = true, transposed = true, schedule = true }
    return lists.filter(specs, function(spec) return not (p.pointwise and of_map[spec[1]]) end)
end

---@param op string
---@param p Problem
function layer.check(op, p)
    groups.check(op, p)
    if p.pointwise and p.V > 1 then errors.refuse("%s: V is %d; a pointwise product has one tap", op, p.V) end
end

---@param p Problem
---@return boolean
function layer.is_scheduled(p) return rawget(p.has, "schedule") or false end

---An entry of the map in a kernel. With no map, a row reads its own voxel.
---@param p Problem
---@param map string a tensor
---@param row string CUDA, as is the next
---@param tap string
---@return string
function layer.entry(p, map, row, tap)
    if not p.pointwise then return ("%s[%s * V + %s]"):format(map, row, tap) end
    if p.has.repeats then return ("repeats[2 * %s]"):format(row) end
    return p.has.out_coords and ("%s ? -1 : %s"):format(layer.is_padding(row), row) or row
end

---The tensor that a pointwise product's entries come from, which may be absent.
---@param p Problem
---@return string?
function layer.stand_in(p) return p.pointwise and (p.has.repeats and "repeats" or "out_coords") or nil end

---An entry in a reference.
---@param p Problem
---@param entry string what it is where there is a map
---@param row string
---@return string
function layer.reference_entry(p, entry, row)
    if not p.pointwise then return entry end
    return (("has_repeats ? repeats(@, 0) : has_out_coords && out_coords(@, 0) < 0 ? -1 : @"):gsub("@", row))
end

---Declares the fault `bad_index`.
---@param plan Plan
---@param map string a tensor
---@param source string the tensor whose rows it names
function layer.declare_bad_index(plan, map, source)
    plan:fault("bad_index", { tensor = map, complaint = "has an entry that is neither -1 nor a row of " .. source })
end

---@type TensorSpec
layer.out_coords = {
    "out_coords", shape = "M, 4", dtype = "i32", optional = true, doc = "a row with a negative batch is padding",
}

---Whether an output row is padding, in CUDA.
---@param row string
---@return string
function layer.is_padding(row) return ("out_coords[4 * %s] < 0"):format(row) end

---For `sample`: a map, and what else the call has of the voxels.
---@param plan Plan
---@param map string a tensor
---@param sources string the dimension that its entries count
function layer.sample_map(plan, map, sources)
    if rawget(plan.p.has, map) then sample_voxels.map(plan, map, sources) end
    merge.sample(plan, sources)
    if layer.is_scheduled(plan.p) then mask_sort.build(plan, map) end
    if rawget(plan.p.has, "out_coords") then sample_voxels.coords(plan, "out_coords", "M", "4") end
end

---For `validate`: that a map's entries are rows of `source`, and that any schedule and repeats are sound.
---@param plan Plan
---@param map string a tensor
---@param source string another
function layer.validate_map(plan, map, source)
    local tensors = plan.p.tensors
    merge.validate(plan, tostring(tensors[source].shape[1]))
    if not rawget(plan.p.has, map) then return end
    plan:rule {
        tensor = map,
        over = { "row < " .. tostring(tensors[map].shape[1]), "v < V" },
        broken = cuda "${map}(row, v) < -1 || ${map}(row, v) >= ${sources}" {
            map = map, sources = tostring(tensors[source].shape[1]),
        },
        complaint = "is out of range: expected -1 or a row of " .. source,
    }
    if layer.is_scheduled(plan.p) then format.validate(plan, map) end
end

---The tally of a map's links.
---@param p Problem
---@param map string a tensor
---@param rows string its first dimension
---@return Tally
function layer.links(p, map, rows)
    local entry = layer.reference_entry(p, map .. "(m, v)", "m")
    return { over = { "m < " .. rows, "v < V" }, count = ("(%s) >= 0"):format(entry) }
end

---The least work for a map with so many links.
---@param p Problem
---@param links integer
---@param rows integer of the map
---@param elements number of the features, which move once
---@return {flops: number, bytes: number, unit: string}
function layer.work(p, links, rows, elements)
    local map_bytes = p.pointwise and 0 or 4.0 * rows * p.V
    local weight_bytes = p.Co * p.V * p.Ci / p.groups * dtype.size[p.master_weights and "f32" or p.dtype]
    return {
        flops = 2.0 * links * p.Ci * p.Co / p.groups,
        bytes = elements * dtype.size[p.dtype] + weight_bytes + map_bytes,
        unit = layer.unit(p),
    }
end

return layer
