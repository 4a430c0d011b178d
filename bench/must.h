/* A benchmark stops at its first failure. */
#ifndef KILN_BENCH_MUST_H
#define KILN_BENCH_MUST_H

#include <kiln/kiln.h>
#include <stdio.h>
#include <stdlib.h>

static inline void must(kiln_status status) {
    if (status == KILN_OK) return;
    fprintf(stderr, "%s\n", kiln_last_error());
    exit(1);
}

#endif
