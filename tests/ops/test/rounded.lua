-- y = x rounded to tf32, by one TMA load and one TMA store, whose box sticks out of both tensors.
local cuda = require "lib.template"

local KERNEL = cuda [[
    Barrier& full = *(Barrier*)(shared_memory() + 2048);
    full.init(1);
    arrive_expect_tx(full, 2048);
    prefetch_tensor_map(y_map);
    tma_load(full, shared_memory(), x_map, 0, 0, 0, true);
    full.wait(0);
    tma_store(y_map, 0, 0, 0, shared_memory());
    tma_store_commit();
    tma_store_wait<0>();
]]

return require "test.common" {
    tensors = { { "x", shape = "11, 24", dtype = "f32" }, { "y", shape = "11, 24", dtype = "f32", role = "out" } },
    plan = function(plan)
        for _, name in ipairs { "x", "y" } do
            plan:tensor_map(name .. "_map", {
                of = name, shape = { 1, 11, 24 }, box = { 1, 16, 32 }, swizzle = 128, tf32 = name == "x",
            })
        end
        plan:kernel { name = "rounded", grid = 1, block = 1, shared = 2048 + 8, body = KERNEL }
    end,
}
