-- gemm.backward_weight: grad_b[n,k] = sum over m of grad_output[m,n] * a[m,k], and over the batch if that shares b
local batch = require "gemm.batch"
local block = require "lib.block"
local cuda = require "lib.template"
local dense = require "lib.gemm.dense"
local engine = require "lib.gemm.engine"
local lists = require "lib.lists"
local precision = require "lib.gemm.precision"
local scheduler = require "lib.gemm.scheduler"

local op = { api = 1, doc = "The gradient of gemm with respect to b", dims = {}, tensors = {} }

op.attributes = precision.attributes("bf16", batch.b_layout, {
    "b_shared", type = "bool", default = false, doc = "b has no leading dimensions, so their gradients are added",
})
op.tolerance = precision.tolerance

function op.specialize(asked)
    local leading = batch.dims(asked)
    local function tensors(p)
        local grad_b = batch.weight(p, "grad_b", leading)
        grad_b.role, grad_b.strided = "out", false
        return { batch.tensor(p, "grad_output", leading, "M, N"), batch.tensor(p, "a", leading, "M, K"), grad_b }
    end
    return setmetatable({ dims = lists.join(leading, batch.MATRIX_DIMS), tensors = tensors }, { __index = op })
end

function op.check(p) batch.check("gemm.backward_weight", p) end

---@return Dense
local function product(p)
    local first, second = batch.matrix(p, "grad_output"), batch.matrix(p, "a")
    if p.b_layout == "kn" then first, second = second, first end
    return {
        name = "gemm_backward_weight", unit = precision.unit(p), a = first, b = second, a_major = "mn", b_major = "mn",
        output = batch.matrix(p, "grad_b"),
    }
end

local function derive(p, c)
    local spec = product(p)
    if c.tile_m > 64 and c.tile_m >= 2 * spec.output.rows or c.tile_n > 64 and c.tile_n >= 2 * spec.output.columns then
        return nil, "the tile is far larger than the result"
    end
    return dense.shape(p.target, spec, c)
end

local SPLITS = { 1, 2, 4, 8, 16, 32, 64, 128, 256 }

op.space = {
    version = 1,
    knobs = {
        { "engine", { "wgmma", "mma" }, doc = "as in gemm" },
        { "tile_m", { 128, 256, 64, 32 }, doc = "rows of a tile of grad_b" },
        { "tile_n", { 256, 128, 64, 32 }, doc = "and its columns" },
        { "cluster", { 2, 1 }, when = engine.is_wgmma, doc = "blocks that share a tile by multicast" },
        {
            "split_k", SPLITS, doc = "tiles that share one sum, if it is long enough",
            tried = function(c, p)
                local output = product(p).output
                local tiles = output.planes * scheduler.count(c, output.rows, output.columns)
                return lists.filter(SPLITS, function(n) return n == 1 or n * tiles <= 4 * p.target.multiprocessors end)
            end,
        },
    },
    legal = derive,

    -- Cycles, by the card's nominal rates.
    estimate = function(p, c)
        local s, spec, target = assert(derive(p, c)), product(p), p.target
        local output, splits, k_tiles = spec.output, dense.splits(spec, s, c)
        local rate = target.flops_per_cycle[spec.unit] * (engine.is_mma(c) and target.mma_sync_share or 1)
        local loads = (c.tile_m + c.tile_n / (s.cluster or 1)) * spec.a.size / 40
        local step = s.tile_k * block.overlapped(2 * c.tile_m * c.tile_n / rate, loads)
        local tile = k_tiles / math.max(splits --[[@as integer]], 1) * step + 0.1 * c.tile_m * c.tile_n
        local tiles = scheduler.count(s, output.rows, output.columns) * output.planes * splits --[[@as integer]]
        local part_bytes = splits > 1 and 8.0 * splits * output.planes * output.rows * output.columns or 0
        return block.makespan(target, tiles, s.resident, function(blocks) return 2000 + blocks * tile end)
            + (splits > 1 and 6000 or 0) + part_bytes * target.hertz / target.bytes_per_second
    end,
}

function op.plan(plan, p, c)
    if p.N > 0 and p.K > 0 then dense.add(plan, product(p), c) end
end

local REFERENCE = cuda [[
    f64 sum = 0;
    ${loops}for (i64 m = 0; m < M; m++) sum += f64(grad_output(${batch}m, n)) * f64(a(${batch}m, k));
    grad_b(${own}${place}) = dtype(sum);
]]

function op.reference(plan, p)
    local over, indices = batch.loops(p.tensors.a)
    local loops = lists.map(p.b_shared and over or {}, function(test, d)
        return ("for (i64 i%d = 0; %s; i%d++) "):format(d, test, d)
    end)
    plan:loop {
        name = "gemm_backward_weight_reference",
        over = lists.join(p.b_shared and {} or over, { "n < N", "k < K" }),
        body = REFERENCE {
            loops = table.concat(loops), batch = indices, own = p.b_shared and "" or indices,
            place = p.b_layout == "nk" and "n, k" or "k, n",
        },
    }
end

function op.sample(plan)
    plan:noise("grad_output", -0.25, 0.25)
    plan:noise("a", -2, 2)
end

op.cost = batch.cost

return op
