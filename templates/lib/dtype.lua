-- The element types. Each name is also a type in emitted CUDA.
local dtype = {}

---Bytes in an element.
---@type table<string, integer>
dtype.size = {
    bool = 1, u8 = 1, i8 = 1, u16 = 2, i16 = 2, u32 = 4, i32 = 4, u64 = 8, i64 = 8,
    f16 = 2, bf16 = 2, f32 = 4, f64 = 8,
}

local ALIASES = { half = "f16", float = "f32", single = "f32", double = "f64", int = "i32", long = "i64" }
local PREFIXES = { fp = "f", float = "f", bfloat = "bf", int = "i", uint = "u" }

---Kiln's name for any usual spelling ("fp16", "Float16", "half").
---@param text string
---@return string?
function dtype.parse(text)
    text = text:lower()
    local prefix, bits = text:match "^(%a+)(%d+)$"
    local name = ALIASES[text] or (PREFIXES[prefix] and PREFIXES[prefix] .. bits) or text
    return dtype.size[name] and name or nil
end

---@param name string
---@return boolean
function dtype.is_integer(name) return name:find "^[iu]" ~= nil end

---@param name string
---@return boolean
function dtype.is_float(name) return name:find "f" ~= nil end

return dtype
