/* Turns source into binaries: a CUBIN by NVRTC, or a shared library by the host's C++ compiler. */
#ifndef KILN_GENERATOR_COMPILER_H
#define KILN_GENERATOR_COMPILER_H

#include "base/digest.h"
#include "generator/target.h"

#include <pthread.h>

/* One compilation. The caller sets the first two fields, zeroes the rest and frees the arena. */
struct build {
    const char *source;
    const struct target *target;

    const void *binary;
    size_t size;
    const char *compiler; /* its name and version */
    const char *log;      /* from NVRTC, with each kernel's registers and spills */
    struct arena arena;
};

kiln_status kiln_build_binary(struct build *build);

/* How many threads may compile at once, and how to start one. It takes none of the program's
 * signals. */
int kiln_most_compilers(void);
bool kiln_start_compiler(void *(*work)(void *), void *argument, pthread_t *thread);

/* What tells whether a template still emits the code that a winner was timed with. Comments, line
 * marks and layout do not count. */
struct digest kiln_fingerprint(const char *source);

/* What a binary is stored under: a hash of its code, options and target. Needs no compiler. */
struct digest kiln_binary_key(const char *source, const struct target *target);

/* ---- The two compilers ----------------------------------------------------------------------- */

struct nvrtc_info {
    const char *path;
    int major, minor;
};

/* Loads NVRTC on first use. */
kiln_status kiln_nvrtc_find(struct nvrtc_info *info);
kiln_status kiln_nvrtc_compile(struct build *build);
extern const char kiln_nvrtc_options[];

/* $KILN_CXX, else "c++". */
const char *kiln_cxx_command(void);
kiln_status kiln_cxx_compile(struct build *build);
extern const char kiln_cxx_options[];

#endif
