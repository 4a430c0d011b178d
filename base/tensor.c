#include "base/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

static const struct {
    const char *name;
    size_t size;
} dtypes[] = {
    [KILN_NO_DTYPE] = {"none", 0}, [KILN_BOOL] = {"bool", 1}, [KILN_U8] = {"u8", 1},
    [KILN_I8] = {"i8", 1},         [KILN_U16] = {"u16", 2},   [KILN_I16] = {"i16", 2},
    [KILN_U32] = {"u32", 4},       [KILN_I32] = {"i32", 4},   [KILN_U64] = {"u64", 8},
    [KILN_I64] = {"i64", 8},       [KILN_F16] = {"f16", 2},   [KILN_BF16] = {"bf16", 2},
    [KILN_F32] = {"f32", 4},       [KILN_F64] = {"f64", 8},
};

static size_t entry(kiln_dtype dtype) { return (size_t)dtype < KILN_COUNT(dtypes) ? dtype : 0; }

const char *kiln_dtype_name(kiln_dtype dtype) { return dtypes[entry(dtype)].name; }

size_t kiln_dtype_size(kiln_dtype dtype) { return dtypes[entry(dtype)].size; }

kiln_dtype kiln_dtype_named(const char *name) {
    for (size_t i = 1; i < KILN_COUNT(dtypes); i++)
        if (strcasecmp(name, dtypes[i].name) == 0) return (kiln_dtype)i;
    return KILN_NO_DTYPE;
}

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "as on every host that CUDA supports");

bool kiln_read_integer(const void *from, kiln_dtype dtype, int64_t *value) {
    size_t size = kiln_dtype_size(dtype);
    bool negative = kiln_dtype_name(dtype)[0] == 'i' && ((const int8_t *)from)[size - 1] < 0;
    *value = negative ? -1 : 0;
    memcpy(value, from, size);
    return negative || *value >= 0;
}

kiln_status kiln_tensor_layout(const char *name, const kiln_tensor *tensor, struct layout *layout) {
    int rank = tensor->rank;
    int64_t size = (int64_t)kiln_dtype_size(tensor->dtype);
    if (!size) return KILN_BAD_INPUT("%s has no valid dtype (%d)", name, (int)tensor->dtype);
    if (rank < 0 || rank > KILN_MAX_RANK)
        return KILN_BAD_INPUT("%s has rank %d; the most is %d", name, rank, KILN_MAX_RANK);

    bool given = false, empty = false;
    for (int d = 0; d < rank; d++) {
        if (tensor->shape[d] < 0)
            return KILN_BAD_INPUT("%s has the negative shape %s", name,
                                  kiln_shape_text(tensor->shape, rank).text);
        given |= tensor->strides[d] != 0;
        empty |= tensor->shape[d] == 0;
    }

    int64_t packed = 1, span = 1;
    bool overflow = false;
    layout->packed = true;
    for (int d = rank - 1; d >= 0; d--) {
        int64_t extent = tensor->shape[d] ? tensor->shape[d] : 1, reach = 0;
        int64_t stride = given && !empty && extent > 1 ? tensor->strides[d] : packed;
        if (stride < 0 || (d == rank - 1 && stride != 1))
            return KILN_BAD_INPUT("%s has strides %s; none may be negative, and the last must be 1",
                                  name, kiln_shape_text(tensor->strides, rank).text);
        layout->strides[d] = stride;
        layout->packed &= stride == packed;
        overflow |= __builtin_mul_overflow(stride, extent - 1, &reach);
        overflow |= __builtin_add_overflow(span, reach, &span);
        overflow |= __builtin_mul_overflow(packed, extent, &packed);
    }
    if (overflow || __builtin_mul_overflow(span, size, &span))
        return KILN_BAD_INPUT("%s, of shape %s, is too large to address", name,
                              kiln_shape_text(tensor->shape, rank).text);
    layout->bytes = empty ? 0 : (size_t)span;
    return KILN_OK;
}

size_t kiln_tensor_bytes(const kiln_tensor *tensor) {
    struct layout layout;
    return tensor && kiln_tensor_layout("the tensor", tensor, &layout) == KILN_OK ? layout.bytes
                                                                                  : 0;
}

void kiln_unravel(uint64_t position, const int64_t *shape, int rank, int64_t *index) {
    for (int d = rank - 1; d >= 0; d--) {
        uint64_t extent = shape[d] ? (uint64_t)shape[d] : 1;
        index[d] = (int64_t)(position % extent);
        position /= extent;
    }
}

struct shape_text kiln_shape_text(const int64_t *shape, int rank) {
    struct shape_text out = {"["};
    size_t used = 1;
    for (int d = 0; d < rank; d++)
        used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64,
                                 d ? "," : "", shape[d]);
    out.text[used] = ']';
    return out;
}
