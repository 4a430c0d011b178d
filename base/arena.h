/* Memory with one owner and one moment of release. A zeroed arena is empty. */
#ifndef KILN_BASE_ARENA_H
#define KILN_BASE_ARENA_H

#include "base/error.h"

struct arena {
    struct arena_block *blocks;
};

/* Each returns NULL when memory runs out. Allocations are zeroed, and copies end in a NUL. */
void *kiln_arena_alloc(struct arena *arena, size_t count, size_t size);
char *kiln_arena_copy(struct arena *arena, const void *bytes, size_t size);
char *kiln_arena_text(struct arena *arena, const char *text);
char *kiln_arena_format(struct arena *arena, const char *format, ...) KILN_PRINTF(2);

/* Splits a list at any of `marks` into a NULL-terminated array, leaving out empty entries. */
const char **kiln_arena_split(struct arena *arena, const char *list, const char *marks);

/* Reads a whole file. On failure, errno says why. */
char *kiln_arena_read(struct arena *arena, const char *path, size_t *size);

/* Releases everything. The arena itself may live in one of its allocations. */
void kiln_arena_free(struct arena *arena);

#endif
