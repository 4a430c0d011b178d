#include "base/arena.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* Each allocation is its own block, so that AddressSanitizer sees its bounds. */
struct arena_block {
    struct arena_block *next;
    max_align_t bytes[];
};

void *kiln_arena_alloc(struct arena *arena, size_t count, size_t size) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > PTRDIFF_MAX / 2) return NULL;
    struct arena_block *block = calloc(1, sizeof *block + bytes);
    if (!block) return NULL;
    block->next = arena->blocks;
    arena->blocks = block;
    return block->bytes;
}

char *kiln_arena_copy(struct arena *arena, const void *bytes, size_t size) {
    char *copy = kiln_arena_alloc(arena, size + 1, 1);
    if (copy && size) memcpy(copy, bytes, size);
    return copy;
}

char *kiln_arena_text(struct arena *arena, const char *text) {
    return kiln_arena_copy(arena, text, strlen(text));
}

char *kiln_arena_format(struct arena *arena, const char *format, ...) {
    va_list args;
    va_start(args, format);
    int length = vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *text = length < 0 ? NULL : kiln_arena_alloc(arena, (size_t)length + 1, 1);
    if (!text) return NULL;
    va_start(args, format);
    vsnprintf(text, (size_t)length + 1, format, args);
    va_end(args);
    return text;
}

const char **kiln_arena_split(struct arena *arena, const char *list, const char *marks) {
    size_t length = strlen(list);
    char *copy = kiln_arena_copy(arena, list, length);
    const char **entries = kiln_arena_alloc(arena, length / 2 + 2, sizeof *entries);
    if (!copy || !entries) return NULL;
    char *rest = NULL;
    size_t count = 0;
    for (char *entry = strtok_r(copy, marks, &rest); entry; entry = strtok_r(NULL, marks, &rest))
        entries[count++] = entry;
    return entries;
}

char *kiln_arena_read(struct arena *arena, const char *path, size_t *size) {
    struct stat about;
    if (stat(path, &about) != 0) return NULL;
    if (!S_ISREG(about.st_mode)) {
        errno = S_ISDIR(about.st_mode) ? EISDIR : ESPIPE;
        return NULL;
    }
    FILE *file = fopen(path, "rbe");
    if (!file) return NULL;
    char *bytes = kiln_arena_alloc(arena, (size_t)about.st_size + 1, 1);
    if (bytes) *size = fread(bytes, 1, (size_t)about.st_size, file);
    int failure = !bytes ? ENOMEM : ferror(file) ? EIO : 0;
    fclose(file);
    errno = failure;
    return failure ? NULL : bytes;
}

void kiln_arena_free(struct arena *arena) {
    struct arena_block *block = arena->blocks;
    arena->blocks = NULL;
    while (block) {
        struct arena_block *next = block->next;
        free(block);
        block = next;
    }
}
