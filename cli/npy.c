/* NumPy's .npy format, versions 1 to 3: "\x93NUMPY", a major and a minor version, the header's
 * length (2 bytes in version 1, else 4), the header, and the elements. The header is a Python
 * literal: {'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), } */
#include "base/tensor.h"
#include "cli/formats.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char MAGIC[] = "\x93NUMPY";
enum { MAGIC_SIZE = sizeof MAGIC - 1 };

bool cli_is_npy(const char *bytes, size_t size) {
    return size > 0 && memcmp(bytes, MAGIC, size < MAGIC_SIZE ? size : MAGIC_SIZE) == 0;
}

/* Skips white space, and then `token` if it is next. */
static bool take(const char **at, const char *token) {
    *at += strspn(*at, " \t\r\n");
    if (strncmp(*at, token, strlen(token)) != 0) return false;
    *at += strlen(token);
    return true;
}

struct word {
    char text[32];
};

static bool take_string(const char **at, struct word *word) {
    const char *quote = take(at, "'") ? "'" : take(at, "\"") ? "\"" : NULL;
    size_t length = quote ? strcspn(*at, quote) : 0;
    if (!quote || length >= sizeof word->text) return false;
    *word = (struct word){{0}};
    memcpy(word->text, *at, length);
    *at += length;
    return take(at, quote);
}

/* Counts the dimensions that do not fit too, so that the rank can be refused by name. */
static bool take_shape(const char **at, kiln_tensor *tensor) {
    if (!take(at, "(")) return false;
    for (tensor->rank = 0; !take(at, ")"); tensor->rank++) {
        char *end = NULL;
        if (!isdigit((unsigned char)**at)) return false;
        int64_t extent = strtoll(*at, &end, 10); /* one that saturates is too large anyway */
        if (tensor->rank < KILN_MAX_RANK) tensor->shape[tensor->rank] = extent;
        *at = end;
        take(at, "L");
        if (!take(at, ",") && **at != ')') return false;
    }
    return true;
}

struct header {
    struct word descr;
    bool fortran_order;
};

static kiln_status parse_header(const char *at, struct header *header, kiln_tensor *tensor) {
    unsigned seen = 0;
    bool sound = take(&at, "{");
    for (struct word key; sound && !take(&at, "}"); take(&at, ",")) {
        sound = take_string(&at, &key) && take(&at, ":");
        if (sound && strcmp(key.text, "descr") == 0) {
            if (take(&at, "["))
                return KILN_BAD_INPUT("it is a structured array; expected plain numbers");
            sound = take_string(&at, &header->descr);
            seen |= 1;
        } else if (sound && strcmp(key.text, "fortran_order") == 0) {
            header->fortran_order = take(&at, "True");
            sound = header->fortran_order || take(&at, "False");
            seen |= 2;
        } else {
            sound = sound && strcmp(key.text, "shape") == 0 && take_shape(&at, tensor);
            seen |= 4;
        }
    }
    return sound && seen == 7 ? KILN_OK : KILN_BAD_INPUT("its .npy header is malformed");
}

/* "<f4": a byte order, a kind and a size in bytes. */
static kiln_dtype parse_descr(const char *descr) {
    if (strlen(descr) != 3 || !strchr("<>|=", descr[0])) return KILN_NO_DTYPE;
    if (strcmp(descr + 1, "b1") == 0) return KILN_BOOL;
    char name[8];
    snprintf(name, sizeof name, "%c%d", descr[1], 8 * (descr[2] - '0'));
    return islower((unsigned char)descr[1]) ? kiln_dtype_named(name) : KILN_NO_DTYPE;
}

static void swap_bytes(char *data, size_t bytes, size_t size) {
    for (char *element = data; element < data + bytes; element += size) {
        for (size_t i = 0; i < size / 2; i++) {
            char low = element[i];
            element[i] = element[size - 1 - i];
            element[size - 1 - i] = low;
        }
    }
}

static kiln_status to_row_major(kiln_tensor *tensor, const struct layout *layout,
                                struct arena *arena) {
    size_t size = kiln_dtype_size(tensor->dtype);
    char *packed = kiln_arena_alloc(arena, layout->bytes, 1);
    if (!packed) return KILN_NO_MEMORY();
    for (size_t from = 0; from < layout->bytes / size; from++) {
        size_t rest = from, to = 0;
        for (int d = 0; d < tensor->rank; d++) {
            to += rest % (size_t)tensor->shape[d] * (size_t)layout->strides[d];
            rest /= (size_t)tensor->shape[d];
        }
        memcpy(packed + to * size, (char *)tensor->data + from * size, size);
    }
    tensor->data = packed;
    return KILN_OK;
}

kiln_status cli_read_npy(char *bytes, size_t size, struct arena *arena, kiln_tensor *tensor) {
    if (!cli_is_npy(bytes, size)) return KILN_BAD_INPUT("it is not a .npy file");
    if (size < MAGIC_SIZE + 6) return KILN_BAD_INPUT("it is cut off before its header");
    int version = (unsigned char)bytes[MAGIC_SIZE];
    if (version < 1 || version > 3)
        return KILN_BAD_INPUT("it has .npy format version %d; expected 1, 2 or 3", version);
    size_t length = 0, length_size = version == 1 ? 2 : 4, start = MAGIC_SIZE + 2 + length_size;
    memcpy(&length, bytes + MAGIC_SIZE + 2, length_size);
    if (length > size - start)
        return KILN_BAD_INPUT("it is cut off: its header claims %zu bytes, but only %zu follow",
                              length, size - start);

    const char *text = kiln_arena_copy(arena, bytes + start, length);
    if (!text) return KILN_NO_MEMORY();
    struct header header = {0};
    struct layout layout;
    *tensor = (kiln_tensor){.data = bytes + start + length};
    KILN_TRY(parse_header(text, &header, tensor));
    tensor->dtype = parse_descr(header.descr.text);
    if (!tensor->dtype)
        return KILN_BAD_INPUT("its dtype is '%s'; expected booleans, integers or real numbers",
                              header.descr.text);
    KILN_TRY(kiln_tensor_layout("its array", tensor, &layout));
    size_t held = size - start - length;
    if (held != layout.bytes)
        return KILN_BAD_INPUT("%s: shape %s of %s needs %zu bytes, but it holds %zu",
                              held < layout.bytes ? "it is cut off" : "it has bytes to spare",
                              kiln_shape_text(tensor->shape, tensor->rank).text,
                              kiln_dtype_name(tensor->dtype), layout.bytes, held);
    if (header.descr.text[0] == '>') swap_bytes(tensor->data, held, kiln_dtype_size(tensor->dtype));
    return header.fortran_order ? to_row_major(tensor, &layout, arena) : KILN_OK;
}
