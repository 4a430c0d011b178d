#include "base/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

/* DLPack's type codes. */
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };

static const struct {
    const char *name;
    uint8_t size, code;
} dtypes[] = {
    [KILN_NO_DTYPE] = {"none", 0, 0},  [KILN_BOOL] = {"bool", 1, DL_BOOL},
    [KILN_U8] = {"u8", 1, DL_UINT},    [KILN_I8] = {"i8", 1, DL_INT},
    [KILN_U16] = {"u16", 2, DL_UINT},  [KILN_I16] = {"i16", 2, DL_INT},
    [KILN_U32] = {"u32", 4, DL_UINT},  [KILN_I32] = {"i32", 4, DL_INT},
    [KILN_U64] = {"u64", 8, DL_UINT},  [KILN_I64] = {"i64", 8, DL_INT},
    [KILN_F16] = {"f16", 2, DL_FLOAT}, [KILN_BF16] = {"bf16", 2, DL_BFLOAT},
    [KILN_F32] = {"f32", 4, DL_FLOAT}, [KILN_F64] = {"f64", 8, DL_FLOAT},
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
    bool negative = dtypes[entry(dtype)].code == DL_INT && ((const int8_t *)from)[size - 1] < 0;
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

/* The layout of DLPack's DLTensor, which its ABI fixes. */
struct dl_tensor {
    char *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
};

kiln_status kiln_tensor_from_dlpack(const void *dl_tensor, kiln_tensor *tensor) {
    if (!dl_tensor || !tensor) return KILN_BAD_INPUT("kiln_tensor_from_dlpack: a pointer is NULL");
    struct dl_tensor dl;
    memcpy(&dl, dl_tensor, sizeof dl);
    kiln_tensor made = {.data = dl.data ? dl.data + dl.byte_offset : NULL, .rank = dl.rank};
    for (size_t i = 1; i < KILN_COUNT(dtypes); i++)
        if (dtypes[i].code == dl.code && dtypes[i].size * 8 == dl.bits && dl.lanes == 1)
            made.dtype = (kiln_dtype)i;
    if (!made.dtype)
        return KILN_BAD_INPUT("Kiln has no dtype for DLPack's code %d with %d bits and %d lanes",
                              dl.code, dl.bits, dl.lanes);
    for (int d = 0; d < dl.rank && d < KILN_MAX_RANK; d++) {
        made.shape[d] = dl.shape[d];
        made.strides[d] = dl.strides ? dl.strides[d] : 0;
        /* To DLPack, all zeros is a broadcast scalar. This keeps it from reading as packed. */
        if (dl.strides && d == dl.rank - 1 && dl.shape[d] == 1) made.strides[d] = 1;
    }
    struct layout layout;
    KILN_TRY(kiln_tensor_layout("the DLPack tensor", &made, &layout));
    if (dl.strides && dl.rank && layout.bytes && made.strides[dl.rank - 1] == 0)
        return KILN_BAD_INPUT("the DLPack tensor is broadcast along its last dimension");
    memcpy(made.strides, layout.strides, (size_t)dl.rank * sizeof *made.strides);
    *tensor = made;
    return KILN_OK;
}
