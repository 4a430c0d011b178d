-- A stage as a kernel of its own.
local Scope = require "lib.fuse.scope"
local access = require "lib.fuse.access"
local arithmetic = require "lib.fuse.arithmetic"
local cuda = require "lib.template"
local expr = require "lib.expr"
local frames = require "lib.fuse.frames"
local graph = require "lib.fuse.graph"
local lists = require "lib.lists"
local partial = require "lib.fuse.partial"
local tile = require "lib.fuse.tile"
local tiling = require "lib.fuse.tiling"
local value = require "lib.fuse.value"

local kernel = {}

local MOST_CHUNKS = 1 << 40

local TEAM = cuda [[
    // Folds the values of `lanes` threads that lie `apart`, and gives each the same bits. The whole block calls it.
    template <u32 lanes, u32 apart, class T, class Fold> __device__ __forceinline__ T over_team(T x, Fold fold) {
        constexpr u32 end = lanes * apart, step = apart > 32 ? apart : 32;
        #pragma unroll
        for (u32 reach = apart; reach < end && reach < 32; reach *= 2)
            x = fold(x, warp_shuffle(x, threadIdx.x ^ reach));
        T* const all = (T*)shared_memory();
        if constexpr (apart == 1 && lanes > 32) {  // a lane takes each warp's result, and the warp folds again
            constexpr u32 warps = lanes / 32;
            sync_block();
            if (threadIdx.x % 32 == 0) all[threadIdx.x / 32] = x;
            sync_block();
            return over_team<warps, 1>(all[threadIdx.x / lanes * warps + threadIdx.x % warps], fold);
        } else if constexpr (end > step) {
            sync_block();
            all[threadIdx.x] = x;
            sync_block();
            const u32 first = threadIdx.x & ~(end - step);
            x = all[first];
            #pragma unroll
            for (u32 reach = step; reach < end; reach += step) x = fold(x, all[first + reach]);
        }
        return x;
    }
]]

---@class Block What the parts of one kernel share.
---@field top Scope
---@field t FuseTiling
---@field lane Int
---@field walk Walk?
---@field counters table<string, Int>
---@field resident table<string, string> vectors that stay in registers from one sweep to the next
---@field waiting (fun(): Text)? takes the loads of the sweep that is being written
---@field staged {node: Node, tile: Tile, name: string}[]

---Sweeps of one geometry share their variables, and so their loads.
local function counter(block, stem, count)
    local key = stem .. tostring(count)
    if not block.counters[key] then
        local name = block.counters[stem] and block.top:fresh(stem) or stem
        block.counters[key] = block.top.site.ix:counter(name, expr.min(count, MOST_CHUNKS))
        block.counters[stem] = count ~= 1 and count ~= 0 and block.counters[key] or block.counters[stem]
    end
    return block.counters[key]
end

---Has a team go over some elements. `visit` gets each one's coordinates, and the bound that says whether it exists.
---@param block Block
---@param sweep Sweep
---@param visit fun(vectors: Vectors, coordinates: Int[], bound: Bound, nth: Int) `nth` counts a thread's own
---@return Text loads which may run early
---@return Text rest
local function go_over(block, sweep, visit)
    local ix, lanes = block.top.site.ix, block.t.lanes
    local chunk, piece = counter(block, "chunk", sweep.chunks), counter(block, "piece", sweep.pieces)
    local j = counter(block, "j", sweep.width)
    local position = ix(((chunk * sweep.pieces + piece) * lanes + block.lane) * sweep.width + j)
    local spelling = sweep.pieces > 1 and ("%%s[%s]"):format(tostring(piece)) or "%s"
    local vectors = access.vectors(block.top, { chunk, piece, block.lane }, j, sweep.width, spelling,
        sweep.chunks == 1 and block.resident or nil)
    vectors.walk = sweep.chunks == 1 and block.walk or nil
    local function take_loads()
        local loads = {}
        for i, vector in ipairs(vectors.declared) do
            local extent = sweep.pieces > 1 and ("[%d]"):format(sweep.pieces) or ""
            loads[i] = ("%s %s%s;"):format(vector.type, vector.name, extent)
        end
        loads[#loads + 1] = loads[1] and Scope.loop(piece, sweep.pieces, vectors.loads.lines)
        vectors.declared, vectors.loads = {}, block.top:open { chunk, piece, block.lane }
        return loads
    end

    -- A sweep that another has asked for comes before it, and may use what that has loaded so far.
    local waiting = block.waiting
    if waiting then block.top:add(waiting()) end
    block.waiting = sweep.chunks == 1 and take_loads or nil
    visit(vectors, tile.unravel(ix, position, sweep.extents), { index = position, limit = sweep.elements },
        piece * sweep.width + j)
    block.waiting = waiting

    local loads = take_loads()
    local rest = Scope.loop(piece, sweep.pieces, access.body(vectors))
    if sweep.chunks == 1 then return loads, rest end
    return {}, Scope.loop(chunk, sweep.chunks, { loads, rest }, 1)
end

---A reduction, by the team whose row it belongs to.
local function reduce(block, node, point)
    local top, t = block.top, block.t
    local interleaved = top.site.stage.interleaved
    local total = value.start_total(top, node)
    local sweep = tiling.sweep(node.extents, t.lanes, interleaved and 1 or t.width)
    top:add { go_over(block, sweep, function(vectors, folded, bound)
        vectors.element:add_if({ bound }, total.add(value.term(vectors.element, node, point, folded)))
    end) }
    local apart = interleaved and t.threads // t.lanes or 1
    return ("over_team<%d, %d>(%s, %s)"):format(t.lanes, apart, total.result, total.fold)
end

local function offset_by(ix, spans, coordinates)
    return lists.map(spans, function(span, d) return ix(span.first + coordinates[d]) end)
end

---Starts to bring the tiles that run across the frame into shared memory. Returns the code that completes that.
local function stage_tiles(block, spans)
    local top, site, offset, stores = block.top, block.top.site, 0, {}
    for _, need in ipairs(block.t.staged[1] and assert(tiling.transposed(site.ix, site.stage, spans)) or {}) do
        local name, type = top:fresh "transposed", arithmetic.type(need.node)
        top:add(("%s* const %s = (%s*)(shared_memory() + %d);"):format(type, name, type, offset))
        local sweep = tiling.sweep(tile.counts(need.tile), block.t.lanes, block.t.width)
        local loads, rest = go_over(block, sweep, function(vectors, coordinates, bound)
            local point, scope = tile.point(offset_by(site.ix, need.tile, coordinates)), vectors.element
            local place = scope:index(tile.ravel(site.ix, tile.point(coordinates), tiling.padded(need.tile)))
            local element = access.read(scope, site.stage.memory[need.node], point)
            scope:add_if({ bound }, ("%s[%s] = %s;"):format(name, place, element))
        end)
        top:add(loads)
        table.insert(stores, rest)
        table.insert(block.staged, { node = need.node, tile = need.tile, name = name })
        offset = offset + tiling.staged_bytes(site.stage, need)
    end
    return stores[1] and { stores, "sync_block();" } or {}
end

---An element from shared memory, if it is certain to lie in a staged tile.
local function read_staged(block, scope, node, point)
    local ix = scope.site.ix
    for _, staged in ipairs(scope.vectors and block.staged or {}) do
        local within, counts = {}, {}
        for d, span in ipairs(staged.node == node and staged.tile or {}) do
            within[d], counts[d] = { first = ix(point[d].first - span.first) }, span.count
        end
        if within[1] and not scope:doubtful(access.bounds(within, counts))[1] then
            return ("%s[%s]"):format(staged.name, scope:index(tile.ravel(ix, within, tiling.padded(staged.tile))))
        end
    end
end

---Comments that give the tile that each input needs.
---@param ix Index
---@param stage Stage
---@param needs Placed[]?
---@param refusal TileRefusal?
---@return string[]
function kernel.describe(ix, stage, needs, refusal)
    if refusal then
        local why = refusal.text:gsub("[%c\\]", " ")
        return { "// Its inputs are found element by element, as pull refuses the tile.", "// " .. why }
    end
    local lines = {}
    for i, need in ipairs(needs --[[@as Placed[] ]]) do
        local memory = stage.memory[need.node] or need.node.memory
        local name = need.node.name or memory and memory.symbol or need.node.label
        lines[i] = ("//   %s needs %s"):format(name, tile.text(ix, need.tile))
    end
    return lines
end

---Along a folded axis, the block's number is that of its part.
local function declare_grid(top, blocks, spans, folded)
    ---@type Int
    local inner = 1
    for d = #spans, 1, -1 do
        if expr.is_symbolic(spans[d].first) or d == folded then
            local outermost = expr.product(lists.copy(blocks, 1, d - 1)) == 1
            top:add(("const int %s = blockIdx.x%s%s;"):format(d == folded and "part" or "g" .. d - 1,
                inner == 1 and "" or (" / u32(%s)"):format(top:index(inner)),
                outermost and "" or (" %% u32(%s)"):format(top:index(blocks[d]))))
            inner = inner * blocks[d]
        end
    end
end

---Adds the kernel to a plan.
---@param plan Plan
---@param name string
---@param stage Stage
---@param t FuseTiling
---@param follows boolean? another stage, whose end its launch may overlap
function kernel.add(plan, name, stage, t, follows)
    if graph.volume(stage.shape) == 0 then return end
    local block = { t = t, counters = {}, resident = {}, staged = {} }
    local top = value.begin(plan, stage, function(scope, node, point)
        return stage.teamed[node] and reduce(block, node, point) or read_staged(block, scope, node, point)
    end)
    local ix, teams, outer = top.site.ix, t.threads // t.lanes, stage.outer or 0
    local spans, team = tiling.tile(ix, t), ix:counter("team", teams)
    block.top, block.lane = top, ix:counter("lane", t.lanes)
    if stage.outer then plan:include(TEAM) end

    local heading = { ("// A block makes the tile %s of %s."):format(tile.text(ix, spans), graph.text(stage.shape)) }
    heading[2] = not stage.frame.runs and kernel.describe(ix, stage, tiling.needs(ix, stage, spans)) or nil
    local walk = stage.frame.folded and partial.begin(top, t)
    local along = walk and ix:form(spans[stage.frame.folded].first).terms[1]
    block.walk = walk and along and { tile = along.atom, stride = tostring(walk.blocks[stage.frame.folded]) } or nil
    declare_grid(top, walk and walk.blocks or t.blocks, spans, stage.frame.folded)
    top:add(teams == 1 and "const int lane = threadIdx.x;"
        or stage.interleaved and ("const int team = threadIdx.x %% %d, lane = threadIdx.x / %d;"):format(teams, teams)
        or ("const int team = threadIdx.x / %d, lane = threadIdx.x %% %d;"):format(t.lanes, t.lanes))

    local rows, opening = lists.copy(t.counts, 1, outer), top.lines
    top.lines = {}
    local row, staging = tile.unravel(ix, team, rows), stage_tiles(block, spans)
    local loads, rest = go_over(block, t.sweep, function(vectors, coordinates, bound, nth)
        local point = tile.point(offset_by(ix, spans, lists.join(row, coordinates)))
        local in_tile = { bound, { index = team, limit = expr.product(rows) } }
        local bounds = lists.join(in_tile, access.bounds(point, stage.shape))
        point = frames.locate(ix, stage.frame, point)
        for _, target in ipairs(stage.targets) do
            if target.partial then
                partial.add(vectors.element, target, point, bounds, nth)
            else
                value.store(vectors, target, point, bounds)
            end
        end
    end)
    local body = { top.lines, loads, staging, rest }
    if walk then body = { partial.walk(top, t, spans, body) } end
    plan:kernel {
        name = name, grid = walk and walk.grid or expr.substitute(expr.product(t.blocks), plan.p), block = t.threads,
        shared = t.shared,
        body = { heading, follows and "await_previous();" or {}, opening, body },
    }
end

---Sets aside the workspace for an array.
---@param plan Plan
---@param memory Memory
function kernel.hold(plan, memory)
    plan:buffer(memory.symbol, memory.dtype, expr.substitute(expr.product(memory.shape), plan.p))
end

---Adds stages to a plan, with the workspace that they keep their values in.
---@param plan Plan
---@param name string
---@param stages Stage[]
---@param chosen table<Stage, FuseTiling>? for those that do not take the likeliest tiling
function kernel.add_all(plan, name, stages, chosen)
    for i, stage in ipairs(stages) do
        local memory, own_name = stage.targets[1].memory, stages[2] and ("%s_%d"):format(name, i - 1) or name
        if stage.own and not memory.tensor then kernel.hold(plan, memory) end
        if stage.whole then
            require("lib.fuse." .. stage.whole.op).add(plan, own_name, stage)
        else
            kernel.add(plan, own_name, stage, chosen and chosen[stage] or tiling.likeliest(stage, plan.p), i > 1)
        end
    end
end

return kernel
