/* Dtypes, and the arithmetic of shapes and strides. */
#ifndef KILN_BASE_TENSOR_H
#define KILN_BASE_TENSOR_H

#include "base/error.h"

#include <stdbool.h>

const char *kiln_dtype_name(kiln_dtype dtype);
size_t kiln_dtype_size(kiln_dtype dtype); /* 0 for what is no dtype */

/* By Kiln's own spelling, in either case. KILN_NO_DTYPE if there is none. */
kiln_dtype kiln_dtype_named(const char *name);

static inline bool kiln_dtype_is_float(kiln_dtype dtype) { return dtype >= KILN_F16; }

/* Reads one value of an integer dtype. False if it does not fit. */
bool kiln_read_integer(const void *from, kiln_dtype dtype, int64_t *value);

/* A tensor's strides in their one spelling: written out, and packed wherever they cannot matter. */
struct layout {
    int64_t strides[KILN_MAX_RANK];
    size_t bytes; /* from the first element to the end of the last */
    bool packed;
};

/* Refuses, by `name`, a description that no tensor can have. */
kiln_status kiln_tensor_layout(const char *name, const kiln_tensor *tensor, struct layout *layout);

/* The indices of the element that is `position`-th in row-major order. */
void kiln_unravel(uint64_t position, const int64_t *shape, int rank, int64_t *index);

/* "[3,4]" */
struct shape_text {
    char text[KILN_MAX_RANK * 21 + 3];
};
struct shape_text kiln_shape_text(const int64_t *shape, int rank);

#endif
