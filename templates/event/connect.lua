-- event.connect: a table of uniform random targets, which depends on the seed alone.
local generate = require "event.generator"
local refuse = require("lib.errors").refuse
local signature = require "event.signature"
local traffic = require "lib.traffic"

local op = { api = 1, doc = "A random table of synapses, the same on every device" }

local UNSET, MOST = -1, signature.MOST

---floor(n_post * prob) for the decimal that was written: 0.29 of 100 is 29, though the doubles' product is less.
local function connections(p)
    if p.prob == UNSET then return nil end
    local count = math.floor(p.n_post * p.prob) + 1
    while count / p.n_post > p.prob and count > 0 do
        count = count - 1
    end
    return count
end

local function required_connections(p)
    return connections(p) or refuse("event.connect: the problem must set prob or n_conn")
end

op.attributes = signature.attributes {
    "index_dtype",
    { "prob", type = "real", default = UNSET, min = 0, max = 1, doc = "gives n_conn, rounded down; or leave it out" },
    { "distinct", type = "bool", default = false, doc = "no target repeats in a row" },
}

op.scalars = { { "seed", type = "int", default = 0 } }

op.dims = {
    { "n_pre", dynamic = true, max = MOST, ragged = 5, doc = "neurons that send" },
    { "n_post", always = true, min = 1, max = MOST, doc = "neurons that receive" },
    { "n_conn", max = MOST, default = required_connections, doc = "synapses of each, unless prob gives them" },
}

op.tensors = { signature.indices "out" }

function op.check(p)
    local implied = connections(p)
    if implied == 0 then
        refuse("event.connect: prob=%s of n_post=%d is fewer than one connection", p.prob, p.n_post)
    elseif implied and implied ~= p.n_conn then
        refuse("event.connect: prob=%s of n_post=%d is %d connections, but n_conn is %d", p.prob, p.n_post, implied,
            p.n_conn)
    elseif p.n_conn == 0 then
        refuse("event.connect: n_conn is 0; expected at least one connection")
    elseif p.distinct and p.n_conn > p.n_post then
        refuse("event.connect: n_conn=%d distinct targets cannot be drawn from n_post=%d", p.n_conn, p.n_post)
    elseif p.index_dtype == "u16" and p.n_post > 1 << 16 then
        refuse("event.connect: n_post is %d, but u16 indices reach only 65536 targets", p.n_post)
    end
end

op.space = { version = 1, knobs = {} }

function op.plan(plan, p) generate(plan, "seed", p.distinct) end

op.reference = op.plan -- the generator is its own definition

function op.sample() end

op.cost = { work = function(p) return { flops = 0, bytes = traffic.of_tensors(p) } end }

return op
