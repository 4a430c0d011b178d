-- The memory traffic that an op's cost counts.
local traffic = {}

---@param tensor Tensor whose extents are all numbers
---@return number bytes
function traffic.of_tensor(tensor)
    local bytes = 1.0 * tensor.size
    for _, extent in ipairs(tensor.shape) do
        bytes = bytes * extent --[[@as integer]]
    end
    return bytes
end

---The bytes of reading or writing each tensor of a call once.
---@param p Problem whose dimensions are all numbers
---@param except string? a tensor to leave out
---@return number
function traffic.of_tensors(p, except)
    local total = 0.0
    for name, tensor in pairs(p.tensors) do
        if tensor.present and name ~= except then total = total + traffic.of_tensor(tensor) end
    end
    return total
end

---The `work` of an op that only moves its tensors.
---@param p Problem
---@return {flops: number, bytes: number}
function traffic.work(p) return { flops = 0, bytes = traffic.of_tensors(p) } end

return traffic
