-- Rewrites Lua that has already compiled, line for line, so that each value it tests passes a check of guard.lua's.

local function set(words)
    local members = {}
    for word in words:gmatch "%S+" do
        members[word] = true
    end
    return members
end

local KEYWORDS = set [[
    and break do else elseif end false for function goto if in local nil not or repeat return then true until while
]]
local VALUES, UNARY = set "nil true false ... number string name", set "not - # ~"
local ARITHMETIC, COMPARISONS = set "+ - * / // % .. & | ~ << >>", set "< > <= >= == ~="
local CONDITIONS, CLOSERS = set "if elseif while until", set "end ) ] } eof"
local SUFFIXES = set ". : [ ( { string"

local NUMBERS = { "^0[xX][%x.]+[pP][+-]%d+", "^%.?%d[%d.]*[eE][+-]%d+", "^%.?%d[%w.]*" }
local SYMBOLS = { "^%.%.%.?", "^[=~<>]=", "^<<", "^>>", "^//", "^::", "^." }

local function long_bracket(source, at)
    local level = source:match("^%[(=*)%[", at)
    return level and source:match("^.-%]" .. level .. "%]", at)
end

local function first_match(source, at, patterns)
    for _, pattern in ipairs(patterns) do
        local text = source:match(pattern, at)
        if text then return text end
    end
end

local function quoted(source, at)
    local quote, last = source:match("^['\"]", at), at
    if not quote then return nil end
    repeat
        last = source:find("[\\" .. quote .. "]", last + (source:sub(last, last) == "\\" and 2 or 1))
    until source:sub(last, last) == quote
    return source:sub(at, last)
end

---The text and the kind of the token at a position. White space and comments have no kind.
local function token_at(source, at)
    if source:find("^%s", at) then return source:match("^%s+", at) end
    if source:find("^%-%-", at) then
        return "--" .. (long_bracket(source, at + 2) or source:match("^[^\r\n]*", at + 2))
    end
    local text = source:match("^[%a_][%w_]*", at)
    if text then return text, KEYWORDS[text] and text or "name" end
    text = quoted(source, at) or long_bracket(source, at)
    if text then return text, "string" end
    text = first_match(source, at, NUMBERS)
    if text then return text, "number" end
    text = first_match(source, at, SYMBOLS)
    return text, text
end

local function tokens_of(source)
    local tokens, at, space = {}, 1, ""
    while at <= #source do
        local text, kind = token_at(source, at)
        if kind then tokens[#tokens + 1] = { space = space, text = text, kind = kind } end
        at, space = at + #text, kind and "" or space .. text
    end
    tokens[#tokens + 1] = { space = space, text = "", kind = "eof" }
    return tokens
end

---Only expressions are parsed. Of statements it is enough to pair their brackets and to find their conditions.
---@param source string
---@return string # a chunk that takes the three checks as its arguments
return function(source)
    local tokens, at = tokens_of(source), 1
    local expression, unary

    local function take(kind)
        if tokens[at].kind ~= kind then return false end
        at = at + 1
        return true
    end

    ---Puts text around the tokens from `first` to the last one taken.
    local function wrap(first, before, after)
        tokens[first].text = " " .. before .. tokens[first].text
        tokens[at - 1].text = tokens[at - 1].text .. after
    end

    local function check(first, how, word) wrap(first, how .. "(", (", %q)"):format(word)) end

    ---Takes everything up to and with the closing bracket or `end`. Returns the last expression's outermost operator.
    local function enclosed()
        local operator
        while not CLOSERS[tokens[at].kind] do
            local first, kind = at, tokens[at].kind
            operator = expression()
            if at == first then at = at + 1 end
            if CONDITIONS[kind] then
                expression()
                check(first + 1, "kiln_test", kind)
            end
            if kind == "if" or kind == "do" or kind == "[" then enclosed() end
        end
        at = at + 1
        return operator
    end

    local function simple()
        local has_suffixes, operator = tokens[at].kind == "name" or tokens[at].kind == "(", nil
        if take "(" or take "{" or take "function" then
            operator = enclosed()
        elseif VALUES[tokens[at].kind] then
            at = at + 1
        end
        while has_suffixes and SUFFIXES[tokens[at].kind] do
            local kind = tokens[at].kind
            at, operator = at + 1, nil
            if kind == "[" then
                local first = at
                expression()
                check(first, "kiln_test", "[]")
            end
            if kind == "." or kind == ":" then take "name" elseif kind ~= "string" then enclosed() end
        end
        return operator
    end

    function unary()
        local first, kind = at, tokens[at].kind
        if not UNARY[kind] then
            local operator = simple()
            if tokens[at].kind ~= "^" then return operator end
        end
        at = at + 1
        unary()
        if kind == "not" then check(first + 1, "kiln_test", kind) end
    end

    local function arithmetic()
        local operator = unary()
        while ARITHMETIC[tokens[at].kind] do
            at, operator = at + 1, nil
            unary()
        end
        return operator
    end

    local function comparison()
        local first, operator = at, arithmetic()
        while COMPARISONS[tokens[at].kind] do
            local token = tokens[at]
            at, operator = at + 1, nil
            arithmetic()
            if token.kind == "==" or token.kind == "~=" then -- in brackets, as a tail call would lose the line
                token.text = ","
                wrap(first, ("(kiln_equal(%q, "):format(token.kind), "))")
            end
        end
        return operator
    end

    ---Operands joined by `and` or `or`, which test all but the last.
    local function chain(word, operand)
        local first, operator = at, operand()
        if tokens[at].kind ~= word then return operator end
        repeat
            check(first, word == "or" and operator == "and" and "kiln_chosen" or "kiln_test", word)
            take(word)
            first, operator = at, operand()
        until tokens[at].kind ~= word
        return word
    end

    function expression() return chain("or", function() return chain("and", comparison) end) end

    enclosed()
    local parts = { "local kiln_test, kiln_chosen, kiln_equal = ...; " }
    for i, token in ipairs(tokens) do
        parts[i + 1] = token.space .. token.text
    end
    return table.concat(parts)
end
