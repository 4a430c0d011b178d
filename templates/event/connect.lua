-- event.connect: a table of uniform random targets, which depends on the seed alone.
local drawing = require "event.drawing"
local generator = require "event.generator"
local refuse = require("lib.errors").refuse
local signature = require "event.signature"
local traffic = require "lib.traffic"

local op = { api = 1, doc = "A random table of synapses, the same on every device" }

local MOST = signature.MOST

op.attributes = signature.attributes { "index_dtype", drawing.PROB, drawing.DISTINCT, drawing.AUTAPSES }

op.scalars = { drawing.SEED }

op.dims = {
    { "n_pre", dynamic = true, max = MOST, ragged = 5, doc = "neurons that send" },
    { "n_post", always = true, min = 1, max = MOST, doc = "neurons that receive" },
    drawing.n_conn "event.connect",
}

op.tensors = { signature.indices "out" }

function op.check(p)
    drawing.check("event.connect", p)
    if p.index_dtype == "u16" and p.n_post > 1 << 16 then
        refuse("event.connect: n_post is %d, but u16 indices reach only 65536 targets", p.n_post)
    end
end

op.space = { version = 1, knobs = {} }

function op.plan(plan, p) generator.fill(plan, "seed", p) end

op.reference = op.plan -- the generator is its own definition

function op.sample() end

op.cost = { work = traffic.work }

return op
