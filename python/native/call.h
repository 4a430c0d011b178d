/* A call on Python's tensors: the context of their device, and the tensors as Kiln takes them. */
#ifndef KILN_PYTHON_CALL_H
#define KILN_PYTHON_CALL_H

#include "context.h"

/* The capsule of the context that serves a place. */
PyObject *call_context(PyObject *contexts, const struct place *place);

PyObject *call_describe(PyObject *module, PyObject *given);
PyObject *call_describe_fully(PyObject *module, PyObject *given);
PyObject *call_run(PyObject *module, PyObject *const *given, Py_ssize_t count);
PyObject *call_plan(PyObject *module, PyObject *given);

#endif
