-- What an op's `plan`, `reference`, `sample` and `validate` write to: a list of steps.
--
-- A kernel declares no parameters. It receives whichever of the call's tensors, dynamic dimensions,
-- strides and scalars, and of the plan's buffers, arguments, faults and tensor maps, its body names.
local cuda = require "lib.template"
local dtype = require "lib.dtype"
local expr = require "lib.expr"
local faces = require "lib.core.call"

---@class Parameter One that kernels may name; C's `struct parameter` takes what a launch needs.
---@field name string
---@field type string in CUDA
---@field kind "pointer"|"integer"|"real"|"tensor_map"|"fault"
---@field tensor Tensor?
---@field slot integer?
---@field offset Int?
---@field value Int?
---@field bytes Int? of a pointer's memory, if it is packed
---@field dtype string? of its elements
---@field of string? what a scope's pointer points into
---@field message string? of a fault

---@class Kernel
---@field name string
---@field grid Int|Int[] blocks; with none, the kernel is skipped
---@field block integer|integer[] threads
---@field cluster integer|integer[]|nil blocks
---@field shared Int? bytes, at shared_memory()
---@field resident integer? blocks that must fit on a multiprocessor, which caps registers
---@field body Text
---@field loop boolean?

---@class Plan
---@field op string
---@field p Problem
---@field parameters Parameter[] also by name
---@field includes {ptx: Text, plain: Text}[] also by their source
---@field steps table[]
---@field rules table[]
---@field workspace Int
---@field sizes {bytes: Int, count: integer}[] of its buffers; also by their text
local Plan = {}
Plan.__index = Plan

local BUFFER_ALIGN = 256
local LOOP_THREADS, LOOP_BLOCKS = 256, 1 << 16

local function declare(plan, parameter)
    if plan.parameters[parameter.name] then error(("'%s' is declared twice"):format(parameter.name), 3) end
    table.insert(plan.parameters, parameter)
    plan.parameters[parameter.name] = parameter
end

local function memory(plan, name)
    local parameter = plan.parameters[name] or plan.outer and plan.outer.parameters[name]
    if parameter and parameter.kind == "pointer" and parameter.slot then return parameter end
    error(("there is no tensor or buffer '%s'"):format(name), 3)
end

---@param call Call
---@param target Target
---@param writes_inputs boolean?
---@return Plan
function Plan.new(call, target, writes_inputs)
    local p = faces.view(call, target)
    local plan = { op = call.name, p = p, parameters = {}, includes = {}, steps = {}, rules = {}, workspace = 0 }
    plan.sizes = {}
    setmetatable(plan, Plan)
    local slots = 0
    for _, declared in ipairs(call.tensors) do
        local tensor = p.tensors[declared.name]
        local constant = tensor.role == "in" and not writes_inputs
        declare(plan, {
            name = tensor.spec.alias or tensor.name, kind = "pointer", tensor = tensor, dtype = tensor.dtype,
            type = (constant and "const " or "") .. tensor.dtype .. "*",
            slot = tensor.present and slots or nil, offset = 0,
            bytes = not tensor.spec.strided and expr.product(tensor.shape) * tensor.size or nil,
        })
        slots = slots + (tensor.present and 1 or 0)
    end
    for _, variable in ipairs((faces.variables(call))) do
        local real = variable.kind == "real"
        if variable.name ~= "align" then
            declare(plan, {
                name = variable.alias or variable.name, kind = real and "real" or "integer",
                type = real and "f64" or "i64", value = variable.symbol,
            })
        end
    end
    return plan
end

---Adds code above the kernels, once. A new primitive gives its two bodies: `{ ptx = , plain = }`.
---@param code Text|{ptx: Text, plain: Text}
function Plan:include(code)
    local bodies = type(code) == "table" and rawget(code, "ptx") and code or { ptx = code, plain = code }
    local text = cuda.render(bodies.ptx)
    if self.includes[text] then return end
    self.includes[text] = bodies
    table.insert(self.includes, bodies)
end

---Sets aside workspace, which arrives as garbage. `count` must not shrink as a dimension grows.
---@param name string
---@param element string a dtype
---@param count Int
function Plan:buffer(name, element, count)
    if self.outer then error("a buffer belongs to the plan, not to a scope", 2) end
    local bytes = count * (dtype.size[element] or error(("'%s' is not a dtype"):format(element), 2))
    declare(self, {
        name = name, kind = "pointer", type = element .. "*", dtype = element,
        slot = -1, offset = self.workspace, bytes = bytes,
    })

    -- Buffers of one size are counted, so that an offset stays a short expression however many there are.
    local key = tostring(bytes)
    if not self.sizes[key] then
        self.sizes[key] = { bytes = expr.round_up(bytes, BUFFER_ALIGN), count = 0 }
        table.insert(self.sizes, self.sizes[key])
    end
    self.sizes[key].count, self.workspace = self.sizes[key].count + 1, 0
    for _, size in ipairs(self.sizes) do
        self.workspace = self.workspace + size.bytes * size.count
    end
end

---Passes an integer at launch, so that the source does not depend on it.
---@param name string
---@param value Int
function Plan:argument(name, value) declare(self, { name = name, kind = "integer", type = "i64", value = value }) end

---Declares a kind of bad data. A kernel that meets it calls `report(name)`, and the context's next call fails.
---@param name string
---@param fault {tensor: string, complaint: string} which read as a sentence
function Plan:fault(name, fault)
    local message = ("%s: %s %s"):format(self.op, fault.tensor, fault.complaint)
    declare(self, { name = name, kind = "fault", type = "Fault", message = message })
end

---@class TensorMapSpec Each list runs from the outermost dimension to the innermost.
---@field of string a tensor or a buffer
---@field shape Int[]
---@field strides Int[]? in elements; packed unless given
---@field offset Int? in elements
---@field box integer[]
---@field swizzle 0|32|64|128|nil
---@field tf32 boolean? a load rounds f32 to the nearest tf32

---Passes a TMA descriptor, encoded at each launch.
---@param name string
---@param spec TensorMapSpec
function Plan:tensor_map(name, spec)
    local base = memory(self, spec.of)
    local strides = spec.strides or faces.packed_strides(spec.shape)
    local map = {
        name = name, kind = "tensor_map", type = "const __grid_constant__ TensorMap",
        slot = base.slot, offset = base.offset + (spec.offset or 0) * dtype.size[base.dtype], dtype = base.dtype,
        swizzle = spec.swizzle or 0, tf32 = spec.tf32 or false, shape = {}, byte_strides = {}, box = {},
    }
    for axis = #spec.shape, 1, -1 do
        table.insert(map.shape, spec.shape[axis])
        table.insert(map.byte_strides, strides[axis] * dtype.size[base.dtype])
        table.insert(map.box, spec.box[axis])
    end
    declare(self, map)
end

---Sets every byte of a buffer or a packed tensor.
---@param name string
---@param byte integer
function Plan:fill(name, byte)
    local target = memory(self, name)
    local bytes = target.bytes or error(("%s is strided, so a loop must fill it"):format(name), 2)
    table.insert(self.steps, { kind = "fill", slot = target.slot, offset = target.offset, bytes = bytes, byte = byte })
end

local function xyz(size)
    if type(size) ~= "table" or expr.is_symbolic(size) then size = { size } end
    return { size[1] or 1, size[2] or 1, size[3] or 1 }
end

---@param kernel Kernel
function Plan:kernel(kernel)
    for _, field in ipairs { "name", "grid", "block", "body" } do
        if not kernel[field] then error(("the kernel has no `%s`"):format(field), 2) end
    end
    local cluster = xyz(kernel.cluster)
    if expr.product(cluster) > 1 and not self.p.target.has.cluster then error("clusters need sm_90 or later", 2) end
    table.insert(self.steps, {
        kind = "launch", name = kernel.name, body = kernel.body, resident = kernel.resident, loop = kernel.loop,
        grid = xyz(kernel.grid), block = xyz(kernel.block), cluster = cluster, shared = kernel.shared or 0,
        most_shared = self.p.target.shared_per_block, scope = self,
    })
end

local LOOP = cuda [[
    const i64 first_ = i64(blockIdx.x) * blockDim.x + threadIdx.x, step_ = i64(gridDim.x) * blockDim.x;
    for (i64 position = first_; position < ${count}; position += step_) {
        ${indices}
        ${body}
    }
]]

---Runs `body` for every combination of indices, in parallel. There a tensor is called with its
---indices, `input(n, i)`, and `position` counts the combinations in row-major order.
---@param loop {name: string, over: string[], body: Text} `over` is like `{ "m < M", "o < Co" }`
function Plan:loop(loop)
    local function value(name) return rawget(self.p, name) or (self.parameters[name] or {}).value end
    local function symbol(name) -- the source names an argument, and does not spell out its value
        return self.parameters[name] and expr.variable(name) or rawget(self.p, name)
    end
    local indices, extents, inner = {}, {}, "1"
    for axis = #loop.over, 1, -1 do
        local index, text = loop.over[axis]:match "^%s*([%w_]+)%s*<%s*(.+)$"
        if not index then error(('expected "index < extent", not %q'):format(loop.over[axis]), 2) end
        local bound = expr.cuda(expr.parse(text, symbol)[1])
        local quotient = axis == #loop.over and "position" or ("position / (%s)"):format(inner)
        extents[axis] = expr.parse(text, value)[1]
        indices[axis] = ("const i64 %s = %s%s;"):format(index, quotient, axis > 1 and " % " .. bound or "")
        inner = axis == #loop.over and ("i64(%s)"):format(bound) or inner .. " * " .. bound
    end
    self:kernel {
        name = loop.name,
        grid = expr.min(expr.ceil_div(expr.product(extents), LOOP_THREADS), LOOP_BLOCKS),
        block = LOOP_THREADS,
        loop = true,
        body = LOOP { count = inner, indices = indices, body = loop.body },
    }
end

local function indices_of(tensor, rank)
    local over, names = {}, {}
    for axis = 1, rank do
        names[axis] = "i" .. axis - 1
        over[axis] = ("%s < %s"):format(names[axis], tostring(tensor.shape[axis]))
    end
    return over, table.concat(names, ", ")
end

---For `sample`: fills a tensor, if it is present, with uniform noise from `low` to `high`.
---@param name string
---@param low number
---@param high number
function Plan:noise(name, low, high)
    local tensor = self.p.tensors[name]
    if not tensor.present then return end
    local over, indices = indices_of(tensor, #tensor.shape)
    name = tensor.spec.alias or name
    self:loop {
        name = "sample_" .. name,
        over = over,
        body = cuda "${name}(${indices}) = ${dtype}(${low} + ${width} * uniform(${seed}, position));" {
            name = name, indices = indices, dtype = tensor.dtype == "bool" and "int" or tensor.dtype,
            low = low, width = high - low,
            seed = self.parameters[name].slot + 1,
        },
    }
end

---For `validate`: reports the first position at which the condition `broken` holds.
---@param rule {tensor: string, over: string[], broken: Text, complaint: string} `over` its first dimensions
function Plan:rule(rule)
    self:loop {
        name = ("validate_%s_%d"):format(rule.tensor, #self.rules),
        over = rule.over,
        body = cuda "if (${broken}) atomic_min(&verdicts[${rule}], u64(position));" {
            broken = rule.broken, rule = #self.rules,
        },
    }
    table.insert(self.rules, { slot = memory(self, rule.tensor).slot, rank = #rule.over, complaint = rule.complaint })
end

---@class Plan
---@field outer Plan? of a scope

---The same plan, but with arguments, pointers and tensor maps that only its own kernels see, and that
---hide the plan's. So one kernel can be launched several times, on different memory.
---@return Plan
function Plan:scope()
    return setmetatable({ outer = self, parameters = {} }, { __index = self })
end

---In a scope, passes a pointer into one of the plan's tensors or buffers.
---@param name string
---@param of string
---@param offset Int? in elements
function Plan:pointer(name, of, offset)
    local base = memory(assert(self.outer), of)
    declare(self, {
        name = name, kind = "pointer", type = base.type, dtype = base.dtype, slot = base.slot, of = of,
        offset = base.offset + (offset or 0) * dtype.size[base.dtype],
    })
end

---All that a kernel may name.
---@return Parameter[]
function Plan:visible()
    local all = table.move(self.parameters, 1, #self.parameters, 1, {})
    for _, parameter in ipairs(self.outer and self.outer.parameters or {}) do
        if not self.parameters[parameter.name] then all[#all + 1] = parameter end
    end
    return all
end

return Plan
