/* A call's keyword arguments, as Kiln takes them. Whatever returns false has set an exception. */
#ifndef KILN_PYTHON_ARGUMENTS_H
#define KILN_PYTHON_ARGUMENTS_H

#include <Python.h>

#include "dlpack.h"

#include <kiln/kiln.h>
#include <stdbool.h>

enum { MAX_ARGUMENTS = 64 };

/* Where a call runs. */
struct place {
    struct dl_device device;
    const struct dl_framework *framework; /* which gave the stream and lends memory, or NULL */
    kiln_stream stream;
};

struct arguments {
    size_t count;
    uint64_t read_only; /* a bit for each */
    kiln_arg items[MAX_ARGUMENTS];
    PyObject *capsules[MAX_ARGUMENTS];
    union {
        int64_t integer;
        double real;
    } scalars[MAX_ARGUMENTS];
};

/* `stream` is an integer or None. */
bool arguments_locate(PyObject *keywords, PyObject *stream, struct place *place);

/* Takes numbers, DLPack tensors and None. With no `place`, a pair of a dtype's number and a shape
 * stands for each tensor. Must be followed by arguments_drop, and `keywords` must outlive both. */
bool arguments_read(PyObject *keywords, kiln_context *context, const struct place *place,
                    struct arguments *arguments);
void arguments_drop(struct arguments *arguments);

/* Turns a failure into the exception for its status. `subject` may be NULL. */
bool succeeded(kiln_status status, const char *subject);

#endif
