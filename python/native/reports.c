#include "reports.h"

#include "allocator.h"
#include "context.h"
#include "xla.h"

#define WORKLOAD "kiln_workload"

/* ---- Converters, for the O& of PyArg_ParseTuple ---------------------------------------------- */

static int to_context(PyObject *capsule, kiln_context **context) {
    *context = context_of(capsule);
    return *context != NULL;
}

static int to_workload(PyObject *capsule, kiln_workload **workload) {
    *workload = capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, WORKLOAD);
    return capsule == Py_None || *workload;
}

static int to_options(PyObject *tuple, kiln_tune_options *options) {
    *options = (kiln_tune_options){.size = sizeof *options, .progress = context_progress};
    return PyArg_Parse(tuple, "(iIdiiO)", &options->effort, &options->flags, &options->seconds,
                       &options->shard, &options->shards, &options->progress_user);
}

/* From a place, as `Contexts` has it. This also chooses the allocator. */
static int to_stream(PyObject *place, kiln_stream *stream) {
    int gpu = 0, lender = 0;
    if (!PyArg_Parse(place, "(ii)", &gpu, &lender)) return 0;
    struct dl_device device = {gpu < 0 ? DL_CPU : DL_CUDA, gpu < 0 ? 0 : gpu};
    const struct dl_framework *framework = lender == LENDER_DLPACK ? allocator_latest() : NULL;
    allocator_choose(framework, device);
    return !framework || framework->current_stream(device.type, device.id, stream) == 0;
}

/* A tuple of str as an array for PyMem_Free, or NULL. */
static const char **texts_of(PyObject *tuple, size_t *count) {
    *count = (size_t)PyTuple_Size(tuple);
    const char **texts = PyMem_Malloc(*count * sizeof *texts);
    if (!texts) PyErr_NoMemory();
    for (size_t i = 0; i < *count && texts && !PyErr_Occurred(); i++)
        texts[i] = text_of(PyTuple_GetItem(tuple, (Py_ssize_t)i));
    if (!PyErr_Occurred()) return texts;
    PyMem_Free(texts);
    return NULL;
}

/* ---- Calling --------------------------------------------------------------------------------- */

/* A call that runs without the GIL. */
struct pending {
    PyThreadState *thread;
    kiln_report *report;
};

static struct pending start(void) { return (struct pending){.thread = PyEval_SaveThread()}; }

static PyObject *finish(struct pending *pending, kiln_status status) {
    PyEval_RestoreThread(pending->thread);
    PyObject *result =
        context_interrupted()
            ? NULL
            : Py_BuildValue("iNz", (int)status, PyUnicode_FromFormat("%s", kiln_last_error()),
                            pending->report ? kiln_report_json(pending->report) : NULL);
    kiln_report_destroy(pending->report);
    return result;
}

/* ---- Looking at ops -------------------------------------------------------------------------- */

static PyObject *ops(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    const char *problem = NULL;
    if (!PyArg_ParseTuple(given, "O&z", to_context, &context, &problem)) return NULL;
    struct pending pending = start();
    return finish(&pending, kiln_ops(context, problem, &pending.report));
}

static PyObject *describe_op(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    const char *problem = NULL;
    if (!PyArg_ParseTuple(given, "O&s", to_context, &context, &problem)) return NULL;
    struct pending pending = start();
    return finish(&pending, kiln_describe_op(context, problem, &pending.report));
}

static PyObject *emit(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    const char *problem = NULL, *arch = NULL;
    if (!PyArg_ParseTuple(given, "O&sz", to_context, &context, &problem, &arch)) return NULL;
    struct pending pending = start();
    return finish(&pending, kiln_emit(context, problem, arch, 0, &pending.report));
}

static PyObject *check(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    const char *problem = NULL;
    int configs = 0;
    if (!PyArg_ParseTuple(given, "O&si", to_context, &context, &problem, &configs)) return NULL;
    struct pending pending = start();
    return finish(&pending, kiln_check(context, problem, NULL, 0, configs, NULL, &pending.report));
}

/* ---- Tuning offline -------------------------------------------------------------------------- */

static void close_workload(PyObject *capsule) {
    kiln_workload_destroy(PyCapsule_GetPointer(capsule, WORKLOAD));
}

static PyObject *wrap_workload(kiln_status status, kiln_workload *workload) {
    bool made = !context_interrupted() && succeeded(status, NULL);
    PyObject *capsule = made ? PyCapsule_New(workload, WORKLOAD, close_workload) : NULL;
    if (!capsule) kiln_workload_destroy(workload);
    return capsule;
}

static PyObject *create_workload(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    kiln_workload *workload = NULL;
    PyObject *tuple = NULL;
    size_t count = 0;
    if (!PyArg_ParseTuple(given, "O&O!", to_context, &context, &PyTuple_Type, &tuple)) return NULL;
    const char **problems = texts_of(tuple, &count);
    if (!problems) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    kiln_status status = kiln_workload_create(context, problems, count, &workload);
    PyEval_RestoreThread(thread);
    PyMem_Free(problems);
    return wrap_workload(status, workload);
}

static PyObject *read_workload(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    kiln_workload *workload = NULL;
    const char *path = NULL;
    if (!PyArg_ParseTuple(given, "O&s", to_context, &context, &path)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    kiln_status status = kiln_workload_read(context, path, &workload);
    PyEval_RestoreThread(thread);
    return wrap_workload(status, workload);
}

static PyObject *tune(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    kiln_workload *workload = NULL;
    kiln_tune_options options;
    if (!PyArg_ParseTuple(given, "O&O&O&", to_context, &context, to_workload, &workload, to_options,
                          &options))
        return NULL;
    struct pending pending = start();
    return finish(&pending, kiln_tune(context, workload, &options, NULL, &pending.report));
}

/* A context that borrows memory works in its framework's current stream. */
static PyObject *wait_for(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    kiln_tune_options options;
    kiln_stream stream = NULL;
    if (!PyArg_ParseTuple(given, "O&O&O&", to_context, &context, to_stream, &stream, to_options,
                          &options))
        return NULL;
    xla_stand_in(context);
    struct pending pending = start();
    return finish(&pending, kiln_wait(context, &options, stream, &pending.report));
}

static PyObject *foresee(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    kiln_stream stream = NULL;
    const char *problem = NULL;
    if (!PyArg_ParseTuple(given, "O&O&s", to_context, &context, to_stream, &stream, &problem))
        return NULL;
    struct pending pending = start();
    return finish(&pending, kiln_foresee(context, problem, NULL, 0, stream));
}

/* ---- The database ---------------------------------------------------------------------------- */

static PyObject *db_list(PyObject *module, PyObject *capsule) {
    kiln_context *context = context_of(capsule);
    if (!context) return NULL;
    struct pending pending = start();
    return finish(&pending, kiln_db_list(context, &pending.report));
}

static PyObject *db_show(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    const char *problem = NULL;
    if (!PyArg_ParseTuple(given, "O&s", to_context, &context, &problem)) return NULL;
    struct pending pending = start();
    return finish(&pending, kiln_db_show(context, problem, &pending.report));
}

static PyObject *db_merge(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    PyObject *tuple = NULL;
    unsigned flags = 0;
    size_t count = 0;
    if (!PyArg_ParseTuple(given, "O&O!I", to_context, &context, &PyTuple_Type, &tuple, &flags))
        return NULL;
    const char **paths = texts_of(tuple, &count);
    if (!paths) return NULL;
    struct pending pending = start();
    PyObject *result =
        finish(&pending, kiln_db_merge(context, paths, count, flags, &pending.report));
    PyMem_Free(paths);
    return result;
}

static PyObject *db_export(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    kiln_workload *workload = NULL;
    const char *path = NULL;
    unsigned flags = 0;
    if (!PyArg_ParseTuple(given, "O&sO&I", to_context, &context, &path, to_workload, &workload,
                          &flags))
        return NULL;
    struct pending pending = start();
    return finish(&pending, kiln_db_export(context, path, workload, flags, &pending.report));
}

static PyObject *db_verify(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    kiln_workload *workload = NULL;
    unsigned flags = 0;
    if (!PyArg_ParseTuple(given, "O&O&I", to_context, &context, to_workload, &workload, &flags))
        return NULL;
    struct pending pending = start();
    return finish(&pending, kiln_db_verify(context, workload, flags, &pending.report));
}

static PyObject *db_prune(PyObject *module, PyObject *given) {
    kiln_context *context = NULL;
    unsigned flags = 0;
    if (!PyArg_ParseTuple(given, "O&I", to_context, &context, &flags)) return NULL;
    struct pending pending = start();
    return finish(&pending, kiln_db_prune(context, flags, &pending.report));
}

PyMethodDef report_functions[] = {
    {"ops", ops, METH_VARARGS, NULL},
    {"describe_op", describe_op, METH_VARARGS, NULL},
    {"emit", emit, METH_VARARGS, NULL},
    {"check", check, METH_VARARGS, NULL},
    {"create_workload", create_workload, METH_VARARGS, NULL},
    {"read_workload", read_workload, METH_VARARGS, NULL},
    {"tune", tune, METH_VARARGS, NULL},
    {"wait", wait_for, METH_VARARGS, NULL},
    {"foresee", foresee, METH_VARARGS, NULL},
    {"db_list", db_list, METH_O, NULL},
    {"db_show", db_show, METH_VARARGS, NULL},
    {"db_merge", db_merge, METH_VARARGS, NULL},
    {"db_export", db_export, METH_VARARGS, NULL},
    {"db_verify", db_verify, METH_VARARGS, NULL},
    {"db_prune", db_prune, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
