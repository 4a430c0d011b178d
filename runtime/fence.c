#include "runtime/fence.h"

enum { GUARD_BYTES = 4096, GUARD = 0x5a };

static kiln_status fill(const struct visit *visit, void *memory, int byte, size_t bytes) {
    return bytes ? visit->device->ops->fill(memory, byte, bytes, visit->stream) : KILN_OK;
}

kiln_status kiln_fence(const struct visit *visit, size_t bytes, size_t shift, struct fenced *out) {
    KILN_TRY(kiln_acquire(visit, bytes + shift + 2 * (size_t)GUARD_BYTES, (void **)&out->block));
    out->data = out->block + GUARD_BYTES + shift;
    out->bytes = bytes;
    return KILN_OK;
}

kiln_status kiln_fence_poison(const struct visit *visit, const struct fenced *memory, int byte) {
    KILN_TRY(fill(visit, memory->data - GUARD_BYTES, GUARD, GUARD_BYTES));
    KILN_TRY(fill(visit, memory->data, byte, memory->bytes));
    return fill(visit, memory->data + memory->bytes, GUARD, GUARD_BYTES);
}

kiln_status kiln_fence_check(const struct visit *visit, const struct fenced *memory,
                             const char *name) {
    unsigned char bands[2][GUARD_BYTES];
    KILN_TRY(kiln_transfer(visit, bands[0], memory->data - GUARD_BYTES, GUARD_BYTES));
    KILN_TRY(kiln_transfer(visit, bands[1], memory->data + memory->bytes, GUARD_BYTES));
    for (int side = 0; side < 2; side++)
        for (int i = 0; i < GUARD_BYTES; i++)
            if (bands[side][i] != GUARD)
                return KILN_FAIL(KILN_ERROR_MISMATCH, "it wrote %s %s",
                                 side ? "past the end of" : "before the start of", name);
    return KILN_OK;
}
