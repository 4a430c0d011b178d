#include "base/system.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

double kiln_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int kiln_cores(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

const char *kiln_env(const char *name, const char *otherwise) {
    const char *value = secure_getenv(name);
    return value && *value ? value : otherwise;
}

kiln_status kiln_scratch_folder(struct arena *arena, const char **path) {
    const char *parent = kiln_env("TMPDIR", "/tmp");
    char *folder = kiln_arena_format(arena, "%s/kiln-XXXXXX", parent);
    if (!folder) return KILN_NO_MEMORY();
    if (!mkdtemp(folder))
        return KILN_FAIL(KILN_ERROR_IO, "cannot make a folder in %s: %s (set TMPDIR)", parent,
                         strerror(errno));
    *path = folder;
    return KILN_OK;
}

kiln_status kiln_write_file(const char *path, const void *bytes, size_t size) {
    FILE *file = fopen(path, "wbe");
    bool written = file && fwrite(bytes, 1, size, file) == size;
    if (file && fclose(file) != 0) written = false;
    return written ? KILN_OK
                   : KILN_FAIL(KILN_ERROR_IO, "cannot write %s: %s", path, strerror(errno));
}
