/* Device memory between two guard bands, which show whether a kernel wrote beside it. */
#ifndef KILN_RUNTIME_FENCE_H
#define KILN_RUNTIME_FENCE_H

#include "runtime/context.h"

struct fenced {
    char *block; /* what to release */
    char *data;
    size_t bytes;
};

/* `data` lies `shift` bytes past a well-aligned address. */
kiln_status kiln_fence(const struct visit *visit, size_t bytes, size_t shift, struct fenced *out);

/* Fills the memory with a byte, and lays the bands. */
kiln_status kiln_fence_poison(const struct visit *visit, const struct fenced *memory, int byte);

/* A band that has changed since is KILN_ERROR_MISMATCH, with `name` in the message. */
kiln_status kiln_fence_check(const struct visit *visit, const struct fenced *memory,
                             const char *name);

#endif
