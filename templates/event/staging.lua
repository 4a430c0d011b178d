-- Where a gather reads `post`: staged in shared memory, in slices, or in place.
local cuda = require "lib.template"
local expr = require "lib.expr"
local layout = require "event.layout"
local lists = require "lib.lists"
local machine = require "event.machine"
local signature = require "event.signature"

local staging = {}

local MOST_SLICES = 16

local ceil_div = expr.ceil_div --[[@as fun(a: integer, b: integer): integer]]

local STAGE = cuda [[
    // Stage the slice in shared memory.
    #pragma unroll 8
    for (u32 place = threadIdx.x; place < size; place += threads) ((dtype*)shared_memory())[place] = values[place];
    values = (dtype*)shared_memory();
    sync_block();
]]

---@param more Knob[]
---@return Knob[]
function staging.knobs(more)
    return lists.join({
        { "strategy", { "staged", "direct" }, doc = "whether post is kept in shared memory, in slices" },
        { "sharing", { 1, 4, 16, 64 }, doc = "steps of a batch that share the GPU" },
        { "lanes", { 32, 16, 8, 4, 1 }, doc = "threads for a row" },
        { "block", { 1024, 512, 256 } },
    }, more)
end

---How many slices there are, and their targets. With a layout each is of whole bins, and 16 bits tell its places.
---@return integer
---@return integer
local function slicing(p, c)
    local room = p.target.shared_per_block // p.tensors.post.size
    if rawget(c, "sorted") then
        local bins = layout.bins(p)
        local most_bins = math.max(math.min(room, 1 << 16) // bins.width, 1)
        local slices = expr.ceil_pow2(ceil_div(bins.count, most_bins)) --[[@as integer]]
        return slices, bins.count // slices * bins.width
    end
    local slices = c.strategy == "staged" and ceil_div(p.n_post, room) or 1
    return slices, ceil_div(p.n_post, math.max(slices, 1))
end

---@param p Problem
---@param c Config
---@return boolean
---@return string? why not
function staging.legal(p, c)
    if c.sharing > 1 and not signature.is_batched(p) then return false, "there is no batch" end
    if rawget(c, "sorted") and layout.bins(p).count == 0 then return false, "the layout has no bins" end
    local slices, range = slicing(p, c)
    if signature.is_unconnected(p) then return true end
    if c.strategy ~= "direct" and range * p.tensors.post.size > p.target.shared_per_block then
        return false, "a slice does not fit in shared memory"
    end
    return slices <= MOST_SLICES, "post would take too many slices"
end

---@class Staging
---@field slices integer
---@field range integer targets in each
---@field shared integer bytes
---@field turns integer in which one block would take all the rows
---@field parts integer blocks that share those turns
---@field stage Text points `values` at the slice's `size` elements

---@param p Problem
---@param c Config
---@param rows integer
---@return Staging
function staging.shape(p, c, rows)
    local slices, range = slicing(p, c)
    local staged, turns = c.strategy == "staged", ceil_div(rows, c.block // c.lanes)
    local shared = staged and range * p.tensors.post.size or 0
    local most = math.max(machine.slots(p.target, c.block, shared) // slices // c.sharing, 1)
    return {
        slices = slices, range = range, shared = shared, turns = turns, parts = math.min(turns, most),
        stage = staged and STAGE or {},
    }
end

---The elements of `post` that a multiprocessor fetches in a microsecond.
---@param p Problem
---@param c Config
---@return number
function staging.fetching(p, c)
    local cached = p.n_post * p.tensors.post.size < 1 << 16
    local near = c.strategy == "staged" and 0.25 or cached and 0.1 or 0
    return near * machine.SYNAPSES + machine.SCATTERED_READS
end

---Adds a kernel with a block for each slice, step and part.
---@param plan Plan
---@param c Config
---@param s Staging
---@param name string
---@param body Text
function staging.kernel(plan, c, s, name, body)
    plan:kernel {
        name = name, grid = plan.p.B * s.slices * s.parts, block = c.block, resident = machine.resident(c.block),
        shared = s.shared, body = body,
    }
end

return staging
