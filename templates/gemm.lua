-- gemm: output[m,n] = epilogue(sum over k of prologue(a)[m,k] * b[n,k])
local attributes = require "lib.fuse.attributes"
local batch = require "gemm.batch"
local cuda = require "lib.template"
local hosting = require "lib.fuse.hosting"
local lists = require "lib.lists"
local precision = require "lib.gemm.precision"
local saved = require "lib.fuse.saved"
local strategy = require "gemm.strategy"

local op = { api = 1, doc = "A matrix product, with array expressions before and after it", dims = {}, tensors = {} }

op.attributes = precision.attributes("bf16", batch.b_layout,
    {
        "b_shared", type = "bool", default = false, doc = "b has no leading dimensions, though a has",
        shown = function(given) return given.a and given.b and #given.a.shape > 2 and #given.b.shape == 2 end,
    },
    { "prologue", type = "text", default = "", doc = "a Lua function of a, or its name" },
    attributes.epilogue, attributes.inputs, attributes.graph)

op.autocast, op.saved = true, { saved.SUMS }

function op.linear(p) return p.prologue == "" and (p.epilogue == "" or p.epilogue == "copy") and { "a", "b" } or nil end

---@param at HostNames
function op.gradient(p, _, at)
    local plain = { b_layout = p.b_layout == "nk" and "kn" or "nk", prologue = "", epilogue = "", inputs = "" }
    return {
        { "gemm", names = { a = at.grad, output = at.grad_operand }, settings = plain },
        { "gemm.backward_weight", names = { grad_output = at.grad, a = at.operand } },
    }
end

function op.specialize(asked, bind)
    attributes.check_hooks(asked, { "prologue", "epilogue" })
    local leading = batch.dims(asked)
    local sized = {
        dims = lists.join(leading, batch.MATRIX_DIMS),
        tensors = function(p) return { batch.tensor(p, "a", leading, "M, K"), batch.weight(p, "b", leading) } end,
    }
    return hosting.specialize(setmetatable(sized, { __index = op }), {
        rows = lists.join(batch.DIMS, { "M" }), columns = "N", tensors = { "a", "b" }, operand = "a", depth = "K",
        pairs = function(p, rank) return p.b_layout == "nk" and (p.b_shared or rank == 2) end,
    }, asked, bind)
end

function op.check(p) batch.check("gemm", p) end

op.space, op.plan, op.tolerance = strategy.space, strategy.plan, precision.tolerance

local REFERENCE = cuda [[
    f64 sum = 0;
    for (i64 k = 0; k < K; k++) sum += f64(${a}) * f64(b(${batch}${b}));
    whole_sums[position] = sum;
]]

function op.reference(plan, p)
    local over, indices = batch.loops(p.tensors.a)
    plan:loop {
        name = "gemm_reference",
        over = lists.join(over, { "m < M", "n < N" }),
        body = REFERENCE {
            a = p.prologue ~= "" and "new_operand[position / N * K + k]" or ("a(%sm, k)"):format(indices),
            b = p.b_layout == "nk" and "n, k" or "k, n", batch = p.b_shared and "" or indices,
        },
    }
end

function op.sample(plan, p)
    local scale = math.max(p.K, 1) ^ -0.5
    plan:noise("a", -2, 2)
    plan:noise("b", -3 * scale, 3 * scale)
end

op.cost = batch.cost

return op
