-- Where a kernel finds the states that its `sequence` and `head` start from and end with.
local cuda = require "lib.template"
local signature = require "gdn2.signature"

local states = {}

local STATE_VIEW = cuda [[
    constexpr int W = ${columns};  // columns of the state: those past V hold a transition

    // One state in memory. Null stands for zeros.
    template <class Element, bool v_first, int count = W> struct StateView {
        Element* data;
        i64 pitch = v_first ? K : count;

        __device__ __forceinline__ Element* at(int c, int v) const {
            return data + (v_first ? v : c) * pitch + (v_first ? c : v);
        }
        __device__ __forceinline__ f32 element(int c, int v) const { return data ? f32(*at(c, v)) : 0; }
    };

    // The summary of no tokens: a state of zeros, and the identity for its transition.
    struct Identity {
        __device__ __forceinline__ f32 element(int c, int v) const { return v == V + c; }
    };

    // One of the op's own, or of boundary_states.
    template <class Element> __device__ __forceinline__ StateView<Element, false> kept(Element* data) { return {data}; }
]]

---@param plan Plan
function states.include(plan)
    plan:include(STATE_VIEW { columns = signature.summarizes(plan.p) and "V + K" or "V" })
end

---CUDA for the first of the boundary_states of `sequence` and `head`, or for null if there are none.
---@param p Problem
---@return string
function states.boundaries(p)
    if not p.has.boundary_states then return "nullptr" end
    return ("boundary_states + (sequence.number * H + head) * (ceil_div(T, %d) + 1) * (K * V)"):format(p.chunk)
end

---CUDA for the StateView that they have in a tensor of states, which may be absent.
---@param p Problem
---@param name string
---@return string
function states.view(p, name)
    local data = p.has[name] and name .. " + (sequence.number * H + head) * (K * W)" or "nullptr"
    local element = name:find "summary$" and "f32" or "state_dtype"
    local constant = p.has[name] and p.tensors[name].role == "in"
    return ("StateView<%s%s, %s>{%s}"):format(constant and "const " or "", element, p.v_first, data)
end

---The state that they start from, if that is in no pool.
---@param p Problem
---@return string
function states.first(p)
    if signature.summarizes(p) then return "Identity{}" end
    local replays = p.has.boundary_states and p.has.grad_output
    return replays and ("kept(%s)"):format(states.boundaries(p)) or states.view(p, "initial_state")
end

---The one that they end with, or in the backward op its gradient.
---@param p Problem
---@return string
function states.last(p)
    local prefix = p.has.grad_output and "grad_" or ""
    return states.view(p, prefix .. (signature.summarizes(p) and "summary" or "final_state"))
end

return states
