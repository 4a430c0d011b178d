/* The Lua state that ops run in, and the one way into it. */
#ifndef KILN_GENERATOR_SANDBOX_H
#define KILN_GENERATOR_SANDBOX_H

#include "generator/generator.h"

#include <lauxlib.h>
#include <lua.h>

/* One question for templates/lib/core/main.lua. `ask` fills the request and `read` takes the reply;
 * each finds its table on top of the stack. Both run protected and may raise Lua errors, so they
 * must acquire nothing except from `arena`. */
struct question {
    const char *verb;
    void (*ask)(lua_State *L, const struct question *question);
    void (*read)(lua_State *L, const struct question *question);
    const void *request;
    void *reply;
    struct arena *arena;
};

/* A refusal by the op is KILN_ERROR_INPUT, and any other Lua error KILN_ERROR_TEMPLATE. */
kiln_status kiln_sandbox_ask(struct generator *generator, const struct question *question);

#endif
