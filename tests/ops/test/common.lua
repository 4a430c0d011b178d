-- Fills in the parts of an op that a test does not care about.
return function(op)
    op.api = 1
    op.dims = op.dims or {}
    op.space = op.space or { version = 1, knobs = {} }
    op.sample = op.sample or function() end
    op.reference = op.reference or function() end
    op.plan = op.plan or op.reference
    op.cost = op.cost or { work = function() return { flops = 0, bytes = 1 } end }
    return op
end
