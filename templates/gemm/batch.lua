-- The dimensions of gemm and of its gradient. Tensors with one leading dimension may have any strides. Those with more
-- are packed, and are one stack of matrices. If all of the stack shares b, it is packed too, and is one tall matrix.
local errors = require "lib.errors"
local expr = require "lib.expr"
local lists = require "lib.lists"
local matrix = require "lib.gemm.matrix"
local precision = require "lib.gemm.precision"
local traffic = require "lib.traffic"

local batch = { DIMS = { "B", "B2", "B3", "B4", "B5", "B6" } }

local MOST_PLANES, MOST_ROWS = 1 << 20, (1 << 31) - 1024
local MAX_STRIDE = 1 << 37 -- a tensor map's are below 2^40 bytes

---@type DimSpec[]
batch.MATRIX_DIMS = {
    { "M", dynamic = true, max = MOST_ROWS, like = "N", default = 1024, ragged = 267, doc = "rows of a" },
    { "N", max = 1 << 30, like = "M", default = 1024, doc = "columns of the output" },
    { "K", max = 1 << 24, like = "N", default = 1024, doc = "terms in each sum" },
}

---@type AttributeSpec
batch.b_layout = { "b_layout", type = "choice", values = { "nk", "kn" }, default = "nk", doc = "b is [N,K] or [K,N]" }

---The dimensions that a call has before M: as many as `a` has, or as the problem sets.
---@param asked Asked
---@return DimSpec[]
function batch.dims(asked)
    local count = 1
    for _, arg in ipairs(asked.request.args) do
        if arg.name == "a" and arg.shape then count = math.max(count, #arg.shape - 2) end
    end
    for i, name in ipairs(batch.DIMS) do
        if lists.find(asked.settings, function(setting) return setting.name == name end) then
            count = math.max(count, i)
        end
    end
    return lists.map(lists.copy(batch.DIMS, 1, count), function(name, i)
        return {
            name, dynamic = true, optional = count == 1, max = MOST_PLANES, default = 1, ragged = i == 1 and 2 or 1,
            batch = i == 1, doc = "products in a batch; further leading dimensions are B2, B3 and so on",
        }
    end)
end

---@param p Problem
---@param name string
---@param dims DimSpec[] the leading ones that it has
---@param shape string its last two
---@return TensorSpec
function batch.tensor(p, name, dims, shape)
    local leading, packed = lists.map(dims, function(dim) return dim[1] .. ", " end), dims[p.b_shared and 1 or 2]
    return {
        name, shape = table.concat(leading) .. shape, vector = true, strided = not packed, max_stride = MAX_STRIDE,
    }
end

---The same for b, or for its gradient.
---@param p Problem
---@param name string
---@param dims DimSpec[] the call's leading ones
---@return TensorSpec
function batch.weight(p, name, dims)
    return batch.tensor(p, name, p.b_shared and {} or dims, p.b_layout == "nk" and "N, K" or "K, N")
end

---Refuses a call whose bucket has more planes or rows than kernels count.
---@param op string
---@param p Problem
function batch.check(op, p)
    local count, several = p.b_shared and expr.ceil_pow2(p.M) or 1.0, p.b_shared or rawget(p, "B2")
    for _, name in ipairs(batch.DIMS) do
        count = 1.0 * count * expr.ceil_pow2(rawget(p, name) or 1) --[[@as number]]
    end
    local most = p.b_shared and 1 << 30 or MOST_PLANES
    if several and count > most then
        errors.refuse("%s: the leading dimensions, rounded up to powers of two, make %.0f %s; expected at most %d",
            op, count, p.b_shared and "rows" or "products", most)
    end
end

---@param p Problem
---@param shape Int[] of a tensor with the leading dimensions
---@return Int planes
---@return Int rows of each
function batch.sizes(p, shape)
    local planes, rows = expr.product(lists.copy(shape, 1, #shape - 2)), shape[#shape - 1]
    if p.b_shared then return 1, planes * rows end
    return planes, rows
end

---@param p Problem
---@param name string a tensor
---@return Matrix
function batch.matrix(p, name)
    local tensor = p.tensors[name]
    if tensor.spec.strided then return matrix.of(p, name) end
    local planes, rows = batch.sizes(p, tensor.shape)
    local columns = tensor.shape[#tensor.shape] --[[@as integer]]
    local packed = matrix.in_buffer(name, tensor.dtype, { planes, rows, columns })
    packed.align, packed.width = tensor.align, tensor.width
    return packed
end

---For a reference: loops over a tensor's leading dimensions, and their indices, each followed by a comma.
---@param tensor Tensor
---@return string[] over
---@return string indices
function batch.loops(tensor)
    local leading = lists.copy(tensor.shape, 1, #tensor.shape - 2)
    return lists.map(leading, function(extent, d) return ("i%d < %s"):format(d, extent) end),
        table.concat(lists.map(leading, function(_, d) return ("i%d, "):format(d) end))
end

---Of the product, or of b's gradient.
batch.cost = {
    cold = true,
    work = function(p)
        local planes, rows = batch.sizes(p, p.tensors.a.shape)
        return { flops = 2.0 * planes * rows * p.N * p.K, bytes = traffic.of_tensors(p), unit = precision.unit(p) }
    end,
}

return batch
