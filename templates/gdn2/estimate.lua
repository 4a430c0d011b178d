-- The cycles that a config of the delta rules takes. The constants are fitted to an H100 at K = V = 128, where the
-- estimates are off by about 10%.
local block = require "lib.block"
local chunk = require "gdn2.chunk"
local chunk_gradients = require "gdn2.chunk_gradients"
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local fitted = require "lib.fitted"
local gate = require "gdn2.gate"
local gradients = require "gdn2.gradients"
local pieces = require "gdn2.pieces"
local record = require "gdn2.record"
local scan = require "gdn2.scan"
local signature = require "gdn2.signature"
local sweep = require "gdn2.sweep"

---For blocks that each take `alone` with a multiprocessor to themselves, and `busy` of its time otherwise.
local function in_waves(p, blocks, footprint, alone, busy)
    local resident = math.max(1, block.resident(p.target, footprint))
    local each = math.ceil(blocks / p.target.multiprocessors)
    return block.overlapped(math.ceil(each / resident) * alone, each * busy)
end

local function memory_cycles(p, bytes) return bytes / (0.85 * p.target.bytes_per_second) * p.target.hertz end

local function scan_cycles(p, c, heads, length)
    local shape, directions = scan.shape(p, c), pieces.directions(p)
    local shuffles = math.log(c.lanes, 2)
    local issue = shape.held * (8 * c.run + 2) + 4 * c.run * shuffles + 2 * p.K / c.warps
    local alone = 1500 + length * (750 + issue + 35 * shuffles + 400 / math.min(c.warps, shape.staged))
    local footprint = { threads = 32 * c.warps, registers = shape.held * c.run + 56, shared = shape.shared }
    local cycles = in_waves(p, heads * shape.slices * directions, footprint, alone, 640 + length * issue * c.warps / 4)
    local state_size = dtype.size[p.state_dtype]
    local segment = state_size * (p.v_first and 4 * c.lanes or c.run * 32 // c.lanes) -- bytes that a warp reads at once
    cycles = block.overlapped(cycles, memory_cycles(p, 2.0 * state_size * heads * p.K * p.V) * (0.9 + 15 / segment))
    if directions == 1 then return cycles end
    local again = scan.from_boundaries(p, c) and 0.5 or 1
    return cycles + heads * length * p.K * p.V * (0.36 + 4 * again / c.span) / p.target.multiprocessors
end

---The bytes of a token's gates for each channel of its key.
local function gate_bytes(p)
    local function of(name) return gate.is_wide(p, name) and dtype.size[p[gate.DTYPES[name]]] or 0 end
    return of "erase" + of "log_decay"
end

---Of one sweep that has so many `slices` for each of `heads`.
local function sweep_cycles(p, c, heads, slices, length)
    local chunks, steps, tall = math.ceil(length / chunk.TOKENS), p.K / 16, c.columns / 16
    local carry = fitted(240) + fitted(71) * steps * tall
    local effort = record.by_head(p) and 0.35 or 1 -- of preparing a chunk, by its instructions
    local prepare = effort * (fitted(1000) + fitted(700) * steps) * (1 + (c.warps * tall + c.feeders) / fitted(40))
    local feed = c.fused and prepare / math.min(c.feeders, c.stages - 0.5) or 1000 / (c.stages - 1)
    local alone = 4000 + (c.fused and prepare or 0) + chunks * block.overlapped(carry, feed)
    return in_waves(p, heads * slices * pieces.directions(p), sweep.footprint(p, c), alone,
        chunks * steps * (fitted(26) * c.warps + (c.fused and effort * fitted(190) or 0))), prepare
end

---What a split does before its sweep, if each sequence has `count` pieces. These constants are counted, and not fitted.
local function split_cycles(p, c, heads, count, length)
    local launches = 3000 * ((p.has.cu_seqlens and 1 or 0) + (c.pieces > 1 and 2 or 0))
    if count == 1 then return launches end
    local cuts, slices = heads * (count - 1), expr.ceil_div(p.V + p.K, c.warps * c.columns)
    local bytes = pieces.directions(p) * cuts * length * ((5 + (c.fused and gate_bytes(p) or 0)) * p.K + 4 * p.V)
    local summaries = block.overlapped(sweep_cycles(p, c, cuts, slices, length), memory_cycles(p, bytes))
    return launches + summaries + count * (1000 + 12 * p.K)
end

local function chunked_cycles(p, c, heads, length)
    local shape, directions = sweep.shape(p, c), pieces.directions(p)
    local count = pieces.splits(c) and math.max(1, math.ceil(length / pieces.size(p, c))) or 1
    local sweeps, prepare = sweep_cycles(p, c, heads * count, shape.slices, length / count)
    local rows = 1.0 * heads * length
    local read = directions * (c.fused and 5 + gate_bytes(p) or 7.5) * p.K * (1 + fitted(0.07) * shape.slices)
        + (directions * 11 - 4) * p.V
    local cycles = block.overlapped(sweeps, memory_cycles(p, rows * read))
    if pieces.splits(c) then cycles = cycles + split_cycles(p, c, heads, count, length / count) end
    if not c.fused then
        cycles = cycles + 3000 + block.overlapped(prepare, memory_cycles(p, rows * (11 + gate_bytes(p)) * p.K))
    end
    if directions == 1 then return cycles end
    local bytes = 20 * p.K + 6 * p.V + 8 * p.K * p.V / c.span
    local slowness = fitted(0.3) + fitted(0.6) / c.crew + fitted(4) / (c.crew * chunk_gradients.resident(p, c))
    return cycles + memory_cycles(p, rows * (bytes * slowness + (gradients.wait(p, c) and 20 * p.K or 0)))
end

---@param p Problem
---@param c Config
---@return number
return function(p, c)
    local sequences = math.max(signature.sequences(p) --[[@as integer]], 1)
    local length = p.has.cu_seqlens and p.T / sequences or p.T
    local scans = (rawget(c, "strategy") or "scan") == "scan"
    return (scans and scan_cycles or chunked_cycles)(p, c, sequences * p.H, length)
end
