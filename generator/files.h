/* The files that Lua may read: the embedded templates, then the user's folders of ops. */
#ifndef KILN_GENERATOR_FILES_H
#define KILN_GENERATOR_FILES_H

#include <lua.h>
#include <stddef.h>

struct embedded_file {
    const char *path; /* below templates/ */
    const char *text;
    size_t size;
};

/* Written by cmake/embed.cmake. Ends with a NULL path. */
extern const struct embedded_file kiln_embedded_files[];

const struct embedded_file *kiln_embedded_file(const char *path);

/* Pushes a table of two functions: read(path), a file's text or nil, and list(), the paths of the
 * Lua files that could be ops. `folders` ends with NULL and outlives the state. */
void kiln_files_push(lua_State *L, const char **folders);

#endif
