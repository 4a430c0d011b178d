/* The files that Lua may read: the embedded templates, then the user's folders of ops. */
#ifndef KILN_GENERATOR_FILES_H
#define KILN_GENERATOR_FILES_H

#include <lua.h>
#include <stddef.h>

struct embedded_file {
    const char *path; /* below templates/ */
    const char *text;
    size_t size;
    const char *bytecode; /* empty, unless it is Lua */
    size_t bytecode_size;
};

/* Written by cmake/embed.c. Ends with a NULL path. */
extern const struct embedded_file kiln_embedded_files[];

const struct embedded_file *kiln_embedded_file(const char *path);

/* Pushes the function that an embedded Lua file compiles to. */
void kiln_embedded_load(lua_State *L, const struct embedded_file *file);

/* Pushes a table of three functions: read(path), a file's text or nil; chunk(path, globals), an
 * embedded file's function or nil; and list(), the paths of the Lua files that could be ops.
 * `folders` ends with NULL and outlives the state. */
void kiln_files_push(lua_State *L, const char **folders);

#endif
