-- Drops the functions, member functions, structs and aliases that no kernel reaches.
--
-- It goes by names and braces alone, and keeps whatever it does not recognise.
local cuda = require "lib.template"

---@class Declaration With the comments above it.
---@field first integer line
---@field last integer
---@field name string? unless it must stay
---@field code string its own, without that of its members
---@field members Declaration[]

local IMPLICIT = { begin = true, ["end"] = true, get = true, operator = true } -- called without being named

---The name of the one thing that `code` declares, and whether that is a struct.
local function declared(code, owner)
    local head, rest = code:gsub("^%s*template%s*%b<>", ""):match "^([^{;]*)(.*)$"
    head = head:gsub("alignas%b()", ""):gsub("decltype%b()", "auto")
    if not rest:gsub("^%b{}", ""):find "^%s*;?%s*$" or head:find "__global__" or head:find "#" then return nil end
    local struct = head:match "^%s*struct%s+([%w_]+)"
    if struct then return struct, true end
    local name = head:match "^%s*using%s+([%w_]+)%s*=" or rest:find "^{" and head:match "^[^(=]-[%w_>*&]%s+([%w_]+)%("
    return name ~= owner and not IMPLICIT[name] and not head:find "operator" and name or nil
end

local function use(code, used)
    for name in code:gmatch "[%a_][%w_]*" do
        used[name] = true
    end
end

---Cuts lines of bare code into declarations. Nil if the braces do not match.
local function parse(codes, from, to, owner)
    local declarations, first, opening, depth = {}, from, nil, 0
    for at = from, to do
        local code = codes[at]
        for bracket in code:gmatch "[{}()]" do
            depth = depth + ((bracket == "{" or bracket == "(") and 1 or -1)
        end
        opening = opening or code:find "%S" and at
        local directive = opening and codes[opening]:find "^%s*#" and not code:find "\\%s*$"
        if depth < 0 then return nil end
        if depth == 0 and (directive or code:find "[;}]%s*$") or at == to then
            local text = table.concat(codes, " ", first, at)
            local name, is_struct = declared(text, owner)
            local members = is_struct and at > opening and codes[opening]:find "{%s*$" and code:find "^%s*};%s*$"
                and parse(codes, opening + 1, at - 1, name)
            declarations[#declarations + 1] = {
                first = first, last = at, name = name, members = members or {},
                code = members and codes[opening] or text,
            }
            first, opening = at + 1, nil
        end
    end
    return depth == 0 and declarations or nil
end

local parsed = setmetatable({}, { __mode = "k" }) -- library code is the same from one plan to the next

---@return {lines: Line[], declarations: Declaration[], pastes: boolean}
local function read(text)
    if parsed[text] then return parsed[text] end
    local lines = cuda.lines(text)
    local codes = cuda.bare_lines(lines)
    local all = table.concat(codes, " ")
    local declarations = parse(codes, 1, #codes)
        or { { first = 1, last = #lines, code = all, members = {} } }
    local result = { lines = lines, declarations = declarations, pastes = all:find "##" ~= nil }
    if type(text) == "table" then parsed[text] = result end
    return result
end

---Marks what is `used`, and adds what that uses. Returns whether anything new was marked.
local function mark(declarations, used, kept)
    local changed = false
    for i = #declarations, 1, -1 do
        local declaration = declarations[i]
        if not kept[declaration] and (not declaration.name or used[declaration.name]) then
            kept[declaration], changed = true, true
            use(declaration.code, used)
        end
        if kept[declaration] then changed = mark(declaration.members, used, kept) or changed end
    end
    return changed
end

local function drop(declarations, kept, dropped)
    for _, declaration in ipairs(declarations) do
        for at = declaration.first, kept[declaration] and 0 or declaration.last do
            dropped[at] = true
        end
        drop(kept[declaration] and declaration.members or {}, kept, dropped)
    end
    return dropped
end

---@param texts Text[] of declarations
---@param users Text the code that they serve
---@return Text[] what is left of each, less any of which nothing is
return function(texts, users)
    local code = table.concat(cuda.bare_lines(cuda.lines(users)), " ")
    local files, used, kept, left, pastes = {}, {}, {}, {}, code:find "##"
    use(code, used)
    for i, text in ipairs(texts) do
        files[i] = read(text)
        pastes = pastes or files[i].pastes
    end
    if pastes then return texts end -- a macro may make any name
    repeat
        local changed = false
        for i = #files, 1, -1 do
            changed = mark(files[i].declarations, used, kept) or changed
        end
    until not changed
    for _, file in ipairs(files) do
        local dropped, lines = drop(file.declarations, kept, {}), {}
        for at, line in ipairs(file.lines) do
            lines[#lines + 1] = not dropped[at] and (lines[1] or line.text:find "%S") and line or nil
        end
        left[#left + 1] = lines[1] and cuda.of_lines(lines) or nil
    end
    return left
end
