/* kiln._native: kiln_run and kiln_describe on Python's objects. _native.pyi has the signatures. */
#include "arguments.h"
#include "loans.h"

#include <string.h>

#define CONTEXT "kiln_context"

/* Signal handlers run inside the log callback. What they raise waits here until the call ends. */
static _Thread_local struct { PyObject *type, *value, *traceback; } raised;

static void forward_log(void *callback, kiln_log_level level, const char *message) {
    if (level == KILN_LOG_PROGRESS || raised.type) return;
    PyGILState_STATE state = PyGILState_Ensure();
    Py_XDECREF(
        PyObject_CallFunction(callback, "iN", (int)level, PyUnicode_FromFormat("%s", message)));
    PyErr_Fetch(&raised.type, &raised.value, &raised.traceback);
    PyGILState_Release(state);
}

static bool was_interrupted(void) {
    if (!raised.type) return false;
    PyErr_Restore(raised.type, raised.value, raised.traceback);
    raised.type = NULL;
    return true;
}

/* A context is never destroyed, since a captured graph may hold its kernels. */
static PyObject *open_context(PyObject *module, PyObject *given) {
    kiln_options options = {.size = sizeof options, .log = forward_log};
    kiln_context *context = NULL;
    PyObject *log = NULL;
    int mode = 0, borrows = 0;
    if (!PyArg_ParseTuple(given, "spzzzdippO", &options.device, &borrows, &options.database,
                          &options.shipped, &options.op_path, &options.tune_seconds, &mode,
                          &options.validate, &options.deterministic, &log))
        return NULL;
    options.mode = (kiln_mode)mode;
    options.log_user = Py_NewRef(log);
    if (borrows) options.allocate = loans_allocate, options.release = loans_release;
    if (!succeeded(kiln_context_create(&options, &context), NULL)) return NULL;
    return PyCapsule_New(context, CONTEXT, NULL);
}

static PyObject *stats(PyObject *module, PyObject *capsule) {
    kiln_stats found = {.size = sizeof found};
    kiln_context *context = PyCapsule_GetPointer(capsule, CONTEXT);
    if (!context || !succeeded(kiln_context_stats(context, &found), NULL)) return NULL;
    return Py_BuildValue("KK", found.compiled, found.timed);
}

/* ---- Describing ------------------------------------------------------------------------------ */

static void append_operand(void *list, const kiln_operand *operand) {
    const kiln_tensor *tensor = &operand->tensor;
    PyObject *axes = PyErr_Occurred() ? NULL : PyTuple_New(tensor->rank);
    for (int d = 0; axes && d < tensor->rank; d++)
        PyTuple_SetItem(axes, d, Py_BuildValue("Lz", tensor->shape[d], operand->dynamic[d]));
    PyObject *entry = Py_BuildValue("siiN", operand->name, operand->role, tensor->dtype, axes);
    if (entry) PyList_Append(list, entry);
    Py_XDECREF(entry);
}

static PyObject *describe(PyObject *module, PyObject *given) {
    PyObject *capsule = NULL, *keywords = NULL;
    const char *problem = NULL;
    struct arguments args;
    if (!PyArg_ParseTuple(given, "OsO!", &capsule, &problem, &PyDict_Type, &keywords)) return NULL;
    kiln_context *context = PyCapsule_GetPointer(capsule, CONTEXT);
    PyObject *list = context ? PyList_New(0) : NULL;
    if (!list) return NULL;
    if (arguments_read(keywords, context, NULL, &args))
        succeeded(kiln_describe(context, problem, args.items, args.count, append_operand, list),
                  NULL);
    arguments_drop(&args);
    if (PyErr_Occurred()) Py_CLEAR(list);
    return list;
}

/* ---- Running --------------------------------------------------------------------------------- */

static void refuse_if_written(void *user, const kiln_operand *operand) {
    const struct arguments *args = user;
    for (size_t i = 0; i < args->count && operand->role != KILN_ROLE_IN; i++)
        if (args->read_only >> i & 1 && strcmp(args->items[i].name, operand->name) == 0)
            PyErr_Format(PyExc_BufferError, "%s is written, but it is read-only", operand->name);
}

/* Roles take milliseconds to learn, so `cleared` has the kinds of call that have passed. */
static bool writes_no_read_only(kiln_context *context, const char *problem, PyObject *cleared,
                                struct arguments *args) {
    if (!args->read_only) return true;
    PyObject *kind = PyBytes_FromString(problem);
    for (size_t i = 0; i < args->count; i++)
        if (args->read_only >> i & 1)
            PyBytes_ConcatAndDel(&kind, PyBytes_FromFormat("\n%s", args->items[i].name));
    if (kind && PySet_Contains(cleared, kind) == 0) {
        kiln_status status =
            kiln_describe(context, problem, args->items, args->count, refuse_if_written, args);
        if (succeeded(status, NULL) && !PyErr_Occurred()) PySet_Add(cleared, kind);
    }
    Py_XDECREF(kind);
    return !PyErr_Occurred();
}

static kiln_context *context_at(PyObject *contexts, const struct place *place) {
    PyObject *key = Py_BuildValue("iO", dl_on_gpu(place->device) ? place->device.id : -1,
                                  place->framework ? Py_True : Py_False);
    PyObject *capsule = key ? PyObject_GetItem(contexts, key) : NULL;
    kiln_context *context = capsule ? PyCapsule_GetPointer(capsule, CONTEXT) : NULL;
    Py_XDECREF(capsule);
    Py_XDECREF(key);
    return context;
}

static PyObject *run(PyObject *module, PyObject *given) {
    PyObject *contexts = NULL, *cleared = NULL, *stream = NULL, *keywords = NULL;
    const char *problem = NULL;
    struct place place;
    struct arguments args;
    if (!PyArg_ParseTuple(given, "OOsOO!", &contexts, &cleared, &problem, &stream, &PyDict_Type,
                          &keywords) ||
        !arguments_locate(keywords, stream, &place))
        return NULL;
    kiln_context *context = context_at(contexts, &place);
    if (!context) return NULL;
    bool done = arguments_read(keywords, context, &place, &args) &&
                writes_no_read_only(context, problem, cleared, &args);
    if (done) {
        loans_from(place.framework, place.device);
        PyThreadState *thread = PyEval_SaveThread(); /* Kiln may wait for a thread that logs */
        kiln_status status = kiln_run(context, problem, args.items, args.count, place.stream);
        PyEval_RestoreThread(thread);
        done = !was_interrupted() && succeeded(status, NULL);
    }
    arguments_drop(&args);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"open_context", open_context, METH_VARARGS, NULL},
    {"stats", stats, METH_O, NULL},
    {"describe", describe, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "kiln._native", .m_size = -1,
                                     .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "version", kiln_version())) Py_CLEAR(module);
    return module;
}
