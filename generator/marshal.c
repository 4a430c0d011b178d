#include "generator/marshal.h"

#include "base/tensor.h"

#include <string.h>

enum { MAX_EXPR_NODES = 1000 };

void kiln_put_text(lua_State *L, const char *key, const char *text) {
    lua_pushstring(L, text);
    lua_setfield(L, -2, key);
}

void kiln_put_integer(lua_State *L, const char *key, int64_t value) {
    lua_pushinteger(L, value);
    lua_setfield(L, -2, key);
}

void kiln_put_real(lua_State *L, const char *key, double value) {
    lua_pushnumber(L, value);
    lua_setfield(L, -2, key);
}

void kiln_put_flag(lua_State *L, const char *key, bool value) {
    lua_pushboolean(L, value);
    lua_setfield(L, -2, key);
}

static void push_field(lua_State *L, const char *key, int type) {
    luaL_checkstack(L, 4, key);
    if (lua_getfield(L, -1, key) != type)
        luaL_error(L, "%s must be a %s, not a %s", key, lua_typename(L, type),
                   luaL_typename(L, -1));
}

void kiln_raise_no_memory(lua_State *L) {
    lua_pushliteral(L, "not enough memory"); /* which Lua raises as LUA_ERRMEM */
    lua_error(L);
    __builtin_unreachable();
}

void *kiln_get_memory(struct reader *reader, size_t count, size_t size) {
    void *memory = kiln_arena_alloc(reader->arena, count, size);
    if (!memory) kiln_raise_no_memory(reader->L);
    return memory;
}

void kiln_read_text(struct reader *reader, void *item) {
    size_t size = 0;
    const char *text = luaL_checklstring(reader->L, -1, &size);
    *(char **)item = memcpy(kiln_get_memory(reader, size + 1, 1), text, size);
}

const char *kiln_get_text(struct reader *reader, const char *key) {
    const char *text = NULL;
    push_field(reader->L, key, LUA_TSTRING);
    kiln_read_text(reader, (void *)&text);
    lua_pop(reader->L, 1);
    return text;
}

int64_t kiln_get_integer(struct reader *reader, const char *key) {
    int whole = 0;
    push_field(reader->L, key, LUA_TNUMBER);
    int64_t value = lua_tointegerx(reader->L, -1, &whole);
    if (!whole) luaL_error(reader->L, "%s must be a whole number", key);
    lua_pop(reader->L, 1);
    return value;
}

int kiln_get_int(struct reader *reader, const char *key, int min, int max) {
    int64_t value = kiln_get_integer(reader, key);
    if (value < min || value > max)
        luaL_error(reader->L, "%s is %I, outside %d..%d", key, (lua_Integer)value, min, max);
    return (int)value;
}

double kiln_get_real(struct reader *reader, const char *key) {
    push_field(reader->L, key, LUA_TNUMBER);
    double value = lua_tonumber(reader->L, -1);
    lua_pop(reader->L, 1);
    return value;
}

bool kiln_get_flag(struct reader *reader, const char *key) {
    lua_getfield(reader->L, -1, key);
    bool value = lua_toboolean(reader->L, -1);
    lua_pop(reader->L, 1);
    return value;
}

kiln_dtype kiln_get_dtype(struct reader *reader, const char *key) {
    push_field(reader->L, key, LUA_TSTRING);
    const char *name = lua_tostring(reader->L, -1);
    kiln_dtype dtype = kiln_dtype_named(name);
    if (!dtype) luaL_error(reader->L, "'%s' is not a dtype", name);
    lua_pop(reader->L, 1);
    return dtype;
}

unsigned kiln_get_choice(struct reader *reader, const char *key, const char *const *choices) {
    push_field(reader->L, key, LUA_TSTRING);
    const char *text = lua_tostring(reader->L, -1);
    unsigned choice = 0;
    while (choices[choice] && strcmp(choices[choice], text) != 0) choice++;
    if (!choices[choice]) luaL_error(reader->L, "%s cannot be '%s'", key, text);
    lua_pop(reader->L, 1);
    return choice;
}

/* Pops an integer or a node of templates/lib/expr.lua. */
static const struct expr *pop_expr(struct reader *reader, int *nodes) {
    static const char *const ops[] = {"",  "variable", "+",   "-",         "*", "//",
                                      "%", "min",      "max", "ceil_pow2", NULL};
    lua_State *L = reader->L;
    if (++*nodes > MAX_EXPR_NODES)
        luaL_error(L, "an expression has more than %d terms", MAX_EXPR_NODES);
    struct expr *expr = kiln_get_memory(reader, 1, sizeof *expr);
    if (lua_isinteger(L, -1)) {
        expr->value = lua_tointeger(L, -1);
    } else if (!lua_istable(L, -1)) {
        luaL_error(L, "expected an integer or an expression, not %s", luaL_tolstring(L, -1, NULL));
    } else {
        expr->op = kiln_get_choice(reader, "op", ops);
        if (expr->op == EXPR_VARIABLE) {
            expr->value = kiln_get_int(reader, "index", 0, reader->variable_count - 1);
        } else {
            lua_rawgeti(L, -1, 1);
            expr->left = pop_expr(reader, nodes);
        }
        if (expr->left && expr->op != EXPR_CEIL_POW2) {
            lua_rawgeti(L, -1, 2);
            expr->right = pop_expr(reader, nodes);
        }
    }
    lua_pop(L, 1);
    return expr;
}

void kiln_read_expr(struct reader *reader, void *item) {
    int nodes = 0;
    lua_pushvalue(reader->L, -1);
    *(const struct expr **)item = pop_expr(reader, &nodes);
}

const struct expr *kiln_get_expr(struct reader *reader, const char *key) {
    int nodes = 0;
    lua_getfield(reader->L, -1, key);
    return pop_expr(reader, &nodes);
}

static int list_length(lua_State *L, const char *key, int limit) {
    push_field(L, key, LUA_TTABLE);
    lua_Unsigned length = lua_rawlen(L, -1);
    if (length > (lua_Unsigned)limit) luaL_error(L, "there may be at most %d %s", limit, key);
    lua_pop(L, 1);
    return (int)length;
}

int kiln_get_array(struct reader *reader, const char *key, read_item *read, void *items,
                   size_t size, int limit) {
    int count = list_length(reader->L, key, limit);
    push_field(reader->L, key, LUA_TTABLE);
    for (int i = 0; i < count; i++) {
        lua_rawgeti(reader->L, -1, i + 1);
        read(reader, (char *)items + (size_t)i * size);
        lua_pop(reader->L, 1);
    }
    lua_pop(reader->L, 1);
    return count;
}

void *kiln_get_list(struct reader *reader, const char *key, read_item *read, size_t size, int limit,
                    int *count) {
    int length = list_length(reader->L, key, limit);
    void *items = kiln_get_memory(reader, (size_t)length, size);
    *count = kiln_get_array(reader, key, read, items, size, length);
    return items;
}
