/* Moving values across the Lua boundary. Each function works on the table on top of the stack,
 * leaves the stack as it was, and raises a Lua error if a value is not what C relies on. */
#ifndef KILN_GENERATOR_MARSHAL_H
#define KILN_GENERATOR_MARSHAL_H

#include "generator/sandbox.h"

_Noreturn void kiln_raise_no_memory(lua_State *L);

void kiln_put_text(lua_State *L, const char *key, const char *text);
void kiln_put_integer(lua_State *L, const char *key, int64_t value);
void kiln_put_real(lua_State *L, const char *key, double value);
void kiln_put_flag(lua_State *L, const char *key, bool value);

/* Where decoded values go, and the bounds of the indices in them. */
struct reader {
    lua_State *L;
    struct arena *arena;
    int slot_count, variable_count;
};

void *kiln_get_memory(struct reader *reader, size_t count, size_t size);

const char *kiln_get_text(struct reader *reader, const char *key);
int64_t kiln_get_integer(struct reader *reader, const char *key);
int kiln_get_int(struct reader *reader, const char *key, int min, int max);
double kiln_get_real(struct reader *reader, const char *key);
bool kiln_get_flag(struct reader *reader, const char *key);
kiln_dtype kiln_get_dtype(struct reader *reader, const char *key);
const struct expr *kiln_get_expr(struct reader *reader, const char *key);

/* The position of a text among `choices`, which end with NULL. */
unsigned kiln_get_choice(struct reader *reader, const char *key, const char *const *choices);

/* Reads one item of a list, which is on top of the stack. */
typedef void read_item(struct reader *reader, void *item);
read_item kiln_read_text, kiln_read_expr;

/* Reads a list of at most `limit` items, of `size` bytes each, into `items`. Returns how many. */
int kiln_get_array(struct reader *reader, const char *key, read_item *read, void *items,
                   size_t size, int limit);

/* The same, into the arena. */
void *kiln_get_list(struct reader *reader, const char *key, read_item *read, size_t size, int limit,
                    int *count);

#endif
