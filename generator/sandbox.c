#include "generator/sandbox.h"

#include "generator/files.h"

#include <locale.h>
#include <lualib.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
    MEMORY_LIMIT = 256 << 20,
    INSTRUCTIONS_PER_TICK = 100000,
    TICK_LIMIT = 5000 /* for one question */
};

struct generator {
    pthread_mutex_t lock;
    lua_State *L;
    locale_t locale; /* "C": the caller's would change how Lua spells and sorts */
    size_t memory;
    int ticks;
    bool over_limit; /* an allocation was denied by the cap, and not by the system */
    const char **folders;
    struct arena arena;
};

static struct generator *owner(lua_State *L) {
    void *generator = NULL;
    lua_getallocf(L, &generator);
    return generator;
}

static void *allocate(void *user, void *block, size_t old_size, size_t size) {
    struct generator *generator = user;
    size_t others = generator->memory - (block ? old_size : 0);
    if (size == 0) {
        free(block);
        generator->memory = others;
        return NULL;
    }
    bool denied = size > MEMORY_LIMIT - others;
    generator->over_limit |= denied;
    void *moved = denied ? NULL : realloc(block, size);
    if (moved) generator->memory = others + size;
    return moved;
}

static void tick(lua_State *L, lua_Debug *where) {
    if (++owner(L)->ticks < TICK_LIMIT) return;
    /* From here on every instruction fails, so that no pcall can carry on. */
    lua_sethook(L, tick, LUA_MASKCOUNT, 1);
    lua_getinfo(L, "Sl", where);
    if (owner(L)->ticks == TICK_LIMIT) {
        lua_pushfstring(L, "%s:%d: stopped after %d million instructions", where->short_src,
                        where->currentline, TICK_LIMIT * (INSTRUCTIONS_PER_TICK / 1000) / 1000);
        lua_setfield(L, LUA_REGISTRYINDEX, "stopped");
    }
    lua_getfield(L, LUA_REGISTRYINDEX, "stopped");
    lua_error(L);
}

/* host.caller(level): the file of the function that many calls up. */
static int caller(lua_State *L) {
    lua_Debug where;
    if (!lua_getstack(L, (int)luaL_checkinteger(L, 1), &where)) return 0;
    lua_getinfo(L, "S", &where);
    lua_pushstring(L, where.source + 1);
    return 1;
}

/* host.parameters(f): the names of a function's parameters. */
static int parameters(lua_State *L) {
    luaL_checktype(L, 1, LUA_TFUNCTION);
    for (int count = 0;; count++) {
        luaL_checkstack(L, 2, NULL);
        lua_pushvalue(L, 1);
        const char *name = lua_getlocal(L, NULL, count + 1);
        lua_pop(L, 1);
        if (!name) return count;
        lua_pushstring(L, name);
    }
}

/* Leaves main.lua's table of verbs on the stack, starting it on first use. */
static void push_verbs(lua_State *L) {
    if (lua_getfield(L, LUA_REGISTRYINDEX, "verbs") == LUA_TTABLE) return;
    static const luaL_Reg libraries[] = {
        {LUA_GNAME, luaopen_base},       {LUA_STRLIBNAME, luaopen_string},
        {LUA_TABLIBNAME, luaopen_table}, {LUA_MATHLIBNAME, luaopen_math},
        {LUA_UTF8LIBNAME, luaopen_utf8},
    };
    for (size_t i = 0; i < KILN_COUNT(libraries); i++) {
        luaL_requiref(L, libraries[i].name, libraries[i].func, 1);
        lua_pop(L, 1);
    }
    kiln_embedded_load(L, kiln_embedded_file("lib/core/sandbox.lua"));
    kiln_files_push(L, owner(L)->folders);
    lua_pushcfunction(L, caller);
    lua_setfield(L, -2, "caller");
    lua_pushcfunction(L, parameters);
    lua_setfield(L, -2, "parameters");
    lua_call(L, 1, 1);
    lua_pushvalue(L, -1);
    lua_setfield(L, LUA_REGISTRYINDEX, "verbs");
}

static int converse(lua_State *L) {
    const struct question *question = lua_touserdata(L, 1);
    push_verbs(L);
    lua_getfield(L, -1, question->verb);
    lua_newtable(L);
    question->ask(L, question);
    lua_call(L, 1, 1);
    question->read(L, question);
    return 0;
}

/* Turns whatever was raised into text. A refusal, {reason}, gets a "!" in front. Any other error
 * that arose in the library gets the line of the op that called it. */
static int explain(lua_State *L) {
    if (lua_istable(L, 1) && lua_rawgeti(L, 1, 1) == LUA_TSTRING) {
        lua_pushfstring(L, "!%s", lua_tostring(L, -1));
        return 1;
    }
    const char *text = lua_isstring(L, 1) ? lua_tostring(L, 1) : "an error with no message";
    lua_Debug where;
    for (int level = 1; level < 50 && lua_getstack(L, level, &where); level++) {
        lua_getinfo(L, "Sl", &where);
        if (where.currentline < 0 || strncmp(where.short_src, "lib/", 4) == 0) continue;
        if (strstr(text, where.short_src)) break;
        lua_pushfstring(L, " %s:%d: %s", where.short_src, where.currentline, text);
        return 1;
    }
    lua_pushfstring(L, " %s", text);
    return 1;
}

static kiln_status verdict(struct generator *generator, int outcome) {
    if (outcome == LUA_OK) return KILN_OK;
    if (outcome == LUA_ERRMEM && !generator->over_limit) return KILN_NO_MEMORY();
    if (outcome == LUA_ERRMEM)
        return KILN_FAIL(KILN_ERROR_TEMPLATE, "a template used more than %d MiB of memory",
                         MEMORY_LIMIT >> 20);
    if (outcome != LUA_ERRRUN)
        return KILN_FAIL(KILN_ERROR_TEMPLATE, "a template overflowed Lua's stack");
    const char *text = lua_tostring(generator->L, -1);
    return KILN_FAIL(text[0] == '!' ? KILN_ERROR_INPUT : KILN_ERROR_TEMPLATE, "%s", text + 1);
}

kiln_status kiln_sandbox_ask(struct generator *generator, const struct question *question) {
    pthread_mutex_lock(&generator->lock);
    locale_t theirs = uselocale(generator->locale);
    lua_State *L = generator->L;
    generator->ticks = 0;
    generator->over_limit = false;
    lua_sethook(L, tick, LUA_MASKCOUNT, INSTRUCTIONS_PER_TICK);
    lua_pushcfunction(L, explain);
    lua_pushcfunction(L, converse);
    lua_pushlightuserdata(L, (void *)question);
    kiln_status status = verdict(generator, lua_pcall(L, 1, 0, 1));
    lua_settop(L, 0);
    if (status == KILN_ERROR_TEMPLATE) lua_gc(L, LUA_GCCOLLECT);
    uselocale(theirs);
    pthread_mutex_unlock(&generator->lock);
    return status;
}

kiln_status kiln_generator_open(const char *op_path, struct generator **generator) {
    struct generator *made = calloc(1, sizeof *made);
    if (!made) return KILN_NO_MEMORY();
    pthread_mutex_init(&made->lock, NULL);
    made->folders = kiln_arena_split(&made->arena, op_path, ":");
    made->locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    made->L = lua_newstate(allocate, made);
    if (!made->folders || !made->locale || !made->L) {
        kiln_generator_close(made);
        return KILN_NO_MEMORY();
    }
    *generator = made;
    return KILN_OK;
}

void kiln_generator_close(struct generator *generator) {
    if (!generator) return;
    if (generator->L) lua_close(generator->L);
    if (generator->locale) freelocale(generator->locale);
    pthread_mutex_destroy(&generator->lock);
    kiln_arena_free(&generator->arena);
    free(generator);
}
