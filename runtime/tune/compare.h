/* Compares two arrays where they lie, by templates/lib/compare.lua. */
#ifndef KILN_RUNTIME_COMPARE_H
#define KILN_RUNTIME_COMPARE_H

#include "runtime/launch/context.h"

enum { KILN_MAX_LANES = 1 << 14 };

/* The op writes one for each lane of elements. */
struct difference {
    double error2, norm2, worst, largest, misfits, poisoned, not_finite;
};

/* Zero it, and set the scope. */
struct comparer {
    const struct device_scope *scope;
    void *lanes;
    struct difference host_lanes[KILN_MAX_LANES];
    struct arena arena;
};

/* The op, bound and loaded for arrays of one dtype and size. It lasts as long as its comparer. */
struct comparison {
    struct binding binding;
    struct program program;
};

/* The tensors and scalars of a comparison. All from `envelope` on may be left as zeros. */
struct comparands {
    void *got, *expected, *envelope;
    bool widens;
    double doubt, typical;
};

/* The byte that fills an output until a program writes it. */
int kiln_poison_for(kiln_dtype dtype);

kiln_status kiln_comparison_prepare(struct comparer *comparer, kiln_dtype dtype, size_t bytes,
                                    bool enveloped, struct comparison *comparison);

kiln_status kiln_compare(struct comparer *comparer, const struct comparison *comparison,
                         const struct comparands *these, struct difference *total);

void kiln_comparer_close(struct comparer *comparer);

#endif
