-- Narrows where a knob applies.

---The same knob, for only those configs that also meet a condition.
---@param knob Knob
---@param when fun(c: Config, p: Problem): boolean
---@return Knob
return function(knob, when)
    return {
        knob[1], knob[2], doc = knob.doc, tried = knob.tried,
        when = function(c, p) return when(c, p) and (not knob.when or knob.when(c, p)) end,
    }
end
