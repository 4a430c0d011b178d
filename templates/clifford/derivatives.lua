-- The derivatives of an op and of its backward twin, up to the second. With J the Jacobian of the op, and H the Hessian
-- of its output times grad_output:
--
--     the op with a tangent t gives J t, and the twin gives J' grad_output, or with a tangent H t + J' t_grad_output.
--
-- H is symmetric. So the gradient of any of these is again one of them, with a gradient in the place of a tangent.
local lists = require "lib.lists"
local numbers = require "clifford.numbers"
local signature = require "clifford.signature"

local derivatives = {}

---For each input NAME of the forward op, `rename` sets the names of a step's tensors. The step gets no saved work.
local function step(op, p, rename)
    local names = {}
    for _, spec in ipairs(require(op).tensors(p)) do
        local input = spec[1]:match "^tangent_(.*)"
        if lists.has(signature.SAVED, spec[1]) then names[spec[1]] = false end
        if input == "grad_output" then names[spec[1]] = false end
        if input and input ~= "grad_output" then rename(names, input) end
    end
    return { op, names = names }
end

---With its output and scale saved, the backward op need not repeat the product. scale is f32, so f64 saves nothing.
local function saves(p, connected)
    return connected and p.normalize and p.dtype ~= "f64" and { "output", "scale" } or nil
end

---@param op table a forward op, which gets its declarations
---@param name string its name
---@param is_connected (fun(p: Problem): boolean)? whether its product is fully connected
function derivatives.of_forward(op, name, is_connected)
    local backward = name .. "_backward"
    op.dual, op.hints = true, is_connected and { "saved_output", "saved_scale" }

    function op.gradient(p, hints)
        if not numbers.are_dual(p) then return { backward, saves = saves(p, is_connected and is_connected(p)) } end
        local of_tangents = step(backward, p, function(names, input)
            names["tangent_" .. input], names["grad_" .. input] = false, "grad_tangent_" .. input
        end)
        if hints.saved_output and hints.saved_scale then
            of_tangents.names.output, of_tangents.names.scale = "saved_output", "saved_scale"
        end
        return { of_tangents, backward }
    end
end

---A call with tangents has gradients only for those. Any other would be a third derivative.
---@param op table a backward op, which gets its declarations
---@param name string the forward op's
function derivatives.of_backward(op, name)
    op.dual, op.redundant = true, signature.SAVED

    function op.gradient(p)
        local prefix = numbers.are_dual(p) and "grad_tangent_" or "grad_"
        local of_grad_output = step(name, p, function(names, input)
            names["tangent_" .. input] = "grad_grad_" .. input
        end)
        of_grad_output.names.output = prefix .. "grad_output"
        return {
            of_grad_output,
            step(name .. "_backward", p, function(names, input)
                names["tangent_" .. input], names["grad_" .. input] = "grad_grad_" .. input, prefix .. input
            end),
        }
    end
end

return derivatives
