-- CUDA with named holes, which remembers the Lua file and line that each of its lines came from.
--
--     local cuda = require "lib.template"
--     local scale = cuda [[ x *= ${factor}; ]]
--     local code = scale { factor = 2 }
--
-- A hole, ${name} or ${name.field}, takes a number, a boolean, a string, other code, or a list of
-- these, one to a line. Lines after the first get the indentation of the hole's line.
local host = require "host"

---@class Line
---@field text string
---@field file string?
---@field number integer?
---@field code string? without strings and comments, once that is known

---@class Code
---@field lines Line[] made from `text` and `file` when first read
---@field text string?
---@field file string?
---@field open boolean? its holes are still to be filled
---@overload fun(values: table): Code

---The metatable of all Code.
local Code = {}

---@alias Text string|number|boolean|Code|Text[]

local template = {}

local function split(text, file, first)
    local lines, from = {}, 1
    repeat
        local stop = text:find("\n", from, true)
        lines[#lines + 1] = { text = text:sub(from, stop and stop - 1), file = file, number = first and first + #lines }
        from = stop and stop + 1
    until not from
    return lines
end

local function trim(text) return text:find("^%S", -1) and text or text:match "^.*%S" or "" end

local function dedent(lines)
    if not lines[#lines].text:find "%S" then table.remove(lines) end
    local margin = math.maxinteger
    for _, line in ipairs(lines) do
        margin = math.min(margin, line.text:find "%S" or margin)
    end
    for _, line in ipairs(lines) do
        line.text = trim(line.text:sub(margin))
    end
    return lines
end

local function fail(line, format, ...)
    error(("%s:%s: " .. format):format(line.file or "a template", line.number or "?", ...), 0)
end

---@param value Text
---@return Line[]?
local function lines_of(value)
    if type(value) == "string" then return split(value) end
    if math.type(value) == "float" then
        return split((("%.17g"):format(value):gsub("^%-?%d+$", "%0.0")))
    end
    if type(value) == "number" or type(value) == "boolean" then return split(tostring(value)) end
    if getmetatable(value) == Code then
        return (value.open and value.text:find("${", 1, true) and value {} or value).lines
    end
    if type(value) ~= "table" or getmetatable(value) then return nil end
    local lines = {}
    for _, item in ipairs(value) do
        local more = lines_of(item)
        if not more then return nil end
        table.move(more, 1, #more, #lines + 1, lines)
    end
    return lines
end

local function look_up(values, path, line)
    local value = values
    for name in path:gmatch "[^.]+" do
        if type(value) == "table" then value = rawget(value, tonumber(name) or name) else value = nil end
        if value == nil then fail(line, "nothing fills the hole ${%s}", path) end
    end
    local lines = lines_of(value)
    if lines then return lines end
    if type(value) == "table" and rawget(value, "op") then
        fail(line, "${%s} is known only at launch; name it in the kernel, with no hole", path)
    end
    fail(line, "${%s} is a %s, which is not text", path, type(value))
end

local function fill(line, values, out)
    if not line.text:find("${", 1, true) then return table.insert(out, line) end
    local indent, rest = line.text:match "^%s*", 1
    local current = { text = "", file = line.file, number = line.number }
    for from, path, to in line.text:gmatch "()%${(.-)}()" do
        current.text = current.text .. line.text:sub(rest, from - 1)
        rest = to
        for i, part in ipairs(look_up(values, path, line)) do
            if i > 1 then
                out[#out + 1] = current
                current = { text = indent }
            end
            if part.file and (i > 1 or not current.text:find "%S") then
                current.file, current.number = part.file, part.number
            end
            current.text = current.text .. part.text
        end
    end
    current.text = current.text .. line.text:sub(rest)
    if current.text:find "%S" or rest == 1 then out[#out + 1] = current end
end

function Code.__call(code, values)
    local lines = {}
    for _, line in ipairs(code.lines) do
        fill(line, values, lines)
    end
    return setmetatable({ lines = lines }, Code)
end

---@param text Text
---@return Line[]
function template.lines(text) return lines_of(text) or error("expected text or code", 3) end

---@param lines Line[]
---@return Code
function template.of_lines(lines) return setmetatable({ lines = lines }, Code) end

---Flattens text into source, with `#line` wherever it takes up another place in a Lua file.
---@param text Text
---@return string
function template.render(text)
    local out, file, number, continued = {}, nil, 0, false
    for _, line in ipairs(template.lines(text)) do
        local trimmed = trim(line.text)
        if line.file and (line.file ~= file or line.number ~= number) and not continued then
            file, number = line.file, line.number
            out[#out + 1] = ("#line %d %q"):format(number, file)
        end
        out[#out + 1], number, continued = trimmed, number + 1, trimmed:sub(-1) == "\\"
    end
    return table.concat(out, "\n") .. "\n"
end

---A line without its strings and comments, and whether it ends inside a block comment.
local function bare(text, in_comment)
    local code, at = "", 1
    while true do
        if in_comment then
            at = text:match("%*/()", at)
            if not at then return code, true end
        end
        local mark = text:find("[\"'/]", at)
        code = code .. text:sub(at, mark and mark - 1) .. " "
        if not mark or text:find("^//", mark) then return code, false end
        in_comment = text:find("^/%*", mark)
        at = text:match("^/%*()", mark) or text:match('^".-"()', mark) or text:match("^'\\?.'()", mark)
            or mark + 1
    end
end

---@param lines Line[]
---@return string[] each without its strings and comments
function template.bare_lines(lines)
    local codes, in_comment = {}, false
    for i, line in ipairs(lines) do
        codes[i] = not in_comment and line.code
        if not codes[i] then
            local began_in_comment = in_comment
            codes[i], in_comment = bare(line.text, in_comment)
            line.code = not began_in_comment and not in_comment and codes[i] or nil
        end
    end
    return codes
end

---The set of identifiers in text, outside its comments and strings and other than members.
---@param text Text
---@param names table<string, true>? a set to add to
---@return table<string, true>
function template.identifiers(text, names)
    names = names or {}
    for _, code in ipairs(template.bare_lines(template.lines(text))) do
        for at, name in code:gmatch "()([%a_][%w_]*)" do
            if not names[name] and not (at > 2 and code:find("^[%w_)%]]%.", at - 2)) then names[name] = true end
        end
    end
    return names
end

local function line_at(source, at)
    local number, stop = 1, source:find("\n", 1, true)
    while stop and stop < at do
        number, stop = number + 1, source:find("\n", stop + 1, true)
    end
    return number
end

---A template is cut into lines on first use, since a plan uses few of those that are loaded.
function Code.__index(code, field)
    if field ~= "lines" then return nil end
    local source = code.file and host.source(code.file)
    local at = source and source:find(code.text, 1, true)
    local first = source and at and line_at(source, at)
    code.lines = dedent(split(code.text, first and code.file, first))
    return code.lines
end

---@param text string a long string, written in the caller's file
---@return Code
local function new(text) return setmetatable({ text = text, file = host.caller(3), open = true }, Code) end

---@overload fun(text: string): Code
return setmetatable(template, { __call = function(_, text) return (new(text)) end })
