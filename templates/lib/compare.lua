-- How far one array is from another, measured where they lie. It is an unlisted op, of which
-- runtime/workbench.c runs the reference. Each of L lanes sums up every L-th element.
local cuda = require "lib.template"
local dtype = require "lib.dtype"

local LANE = cuda [[
    f64 error2 = 0, norm2 = 0, worst = 0, largest = 0, misfits = 0, poisoned = 0;
    for (i64 i = lane; i < N; i += L) {
        const dtype a = got(i), b = expected(i);
        const f64 x = f64(a), y = f64(b);
        bool untouched = true;
        for (int byte = 0; byte < sizeof a; byte++) untouched &= bit_cast<Vector<u8, sizeof a>>(a)[byte] == poison;
        poisoned += untouched;
        if (${exact}) {
            misfits += a != b;
        } else if (x - x != 0 || y - y != 0) {  // an infinity or a NaN must meet another
            misfits += (x - x != 0) != (y - y != 0);
        } else {
            error2 += (x - y) * (x - y);
            norm2 += y * y;
            worst = max(worst, fabs(x - y));
            largest = max(largest, fabs(y));
        }
    }
    const f64 all[] = {error2, norm2, worst, largest, misfits, poisoned};
    for (int i = 0; i < 6; i++) lanes(lane, i) = all[i];
]]

local DTYPES = {}
for name in pairs(dtype.size) do
    DTYPES[#DTYPES + 1] = name
end

local function nothing() end

---@type Op
return {
    api = 1,
    attributes = { { "dtype", type = "dtype", values = DTYPES } },
    scalars = { { "poison", type = "int", default = 0, doc = "the byte that unwritten elements are made of" } },
    dims = { { "N", dynamic = true, default = 0 }, { "L", dynamic = true, default = 0 } },
    tensors = {
        { "got", shape = "N" },
        { "expected", shape = "N" },
        { "lanes", role = "out", dtype = "f64", shape = "L, 6" },
    },
    reference = function(plan, p)
        plan:loop { name = "compare", over = { "lane < L" }, body = LANE { exact = not dtype.is_float(p.dtype) } }
    end,
    space = { version = 1, knobs = {} },
    plan = nothing,
    sample = nothing,
    cost = { work = function() return { flops = 0, bytes = 0 } end },
}
