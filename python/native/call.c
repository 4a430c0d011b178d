#include "call.h"

#include "allocator.h"
#include "writes.h"

struct call {
    PyObject *capsule; /* held, whatever `configure` does meanwhile */
    kiln_context *context;
    const char *problem;
    struct place place;
    struct arguments args;
};

#define PLAN "kiln_plan"

PyObject *call_context(PyObject *contexts, const struct place *place) {
    PyObject *gpu = PyLong_FromLong(dl_on_gpu(place->device) ? place->device.id : -1);
    PyObject *key = gpu ? PyTuple_Pack(2, gpu, place->framework ? Py_True : Py_False) : NULL;
    PyObject *capsule = key ? PyObject_GetItem(contexts, key) : NULL;
    Py_XDECREF(key);
    Py_XDECREF(gpu);
    return capsule;
}

/* Whether or not it fails, call_end must follow. */
static bool call_begin(struct call *call, PyObject *contexts, PyObject *problem, PyObject *stream,
                       PyObject *keywords) {
    call->capsule = NULL;
    call->args.count = 0;
    if (!PyUnicode_Check(problem)) {
        PyErr_Format(PyExc_TypeError, "the problem is a %R; expected a str", Py_TYPE(problem));
        return false;
    }
    call->problem = text_of(problem);
    if (!call->problem || !arguments_locate(keywords, stream, &call->place)) return false;
    call->capsule = call_context(contexts, &call->place);
    call->context = call->capsule ? context_of(call->capsule) : NULL;
    if (!call->context || !arguments_read(keywords, call->context, &call->place, &call->args))
        return false;
    allocator_choose(call->place.framework, call->place.device);
    return true;
}

static void call_end(struct call *call) {
    arguments_drop(&call->args);
    Py_XDECREF(call->capsule);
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

PyObject *call_describe(PyObject *module, PyObject *given) {
    PyObject *capsule = NULL, *keywords = NULL;
    const char *problem = NULL;
    struct arguments args;
    if (!PyArg_ParseTuple(given, "OsO!", &capsule, &problem, &PyDict_Type, &keywords)) return NULL;
    kiln_context *context = context_of(capsule);
    PyObject *list = context ? PyList_New(0) : NULL;
    if (!list) return NULL;
    if (arguments_read(keywords, context, NULL, &args))
        succeeded(kiln_describe(context, problem, args.items, args.count, append_operand, list),
                  NULL);
    arguments_drop(&args);
    if (PyErr_Occurred()) Py_CLEAR(list);
    return list;
}

PyObject *call_describe_fully(PyObject *module, PyObject *given) {
    PyObject *capsule = NULL, *keywords = NULL, *text = NULL;
    const char *problem = NULL;
    kiln_report *report = NULL;
    struct arguments args;
    if (!PyArg_ParseTuple(given, "OsO!", &capsule, &problem, &PyDict_Type, &keywords)) return NULL;
    kiln_context *context = context_of(capsule);
    if (!context) return NULL;
    if (arguments_read(keywords, context, NULL, &args) &&
        succeeded(kiln_describe_call(context, problem, args.items, args.count, &report), NULL))
        text = PyUnicode_FromString(kiln_report_json(report));
    kiln_report_destroy(report);
    arguments_drop(&args);
    return text;
}

/* ---- Running --------------------------------------------------------------------------------- */

static bool launch(const struct call *call, const kiln_plan *plan, uint64_t written) {
    const struct arguments *args = &call->args;
    kiln_stream stream = call->place.stream;
    PyThreadState *thread = PyEval_SaveThread(); /* Kiln may wait for a thread that logs */
    kiln_status status =
        plan ? kiln_plan_run(plan, args->items, args->count, stream)
             : kiln_run(call->context, call->problem, args->items, args->count, stream);
    bool ran = status == KILN_OK;
    if (ran && arguments_own_memory(args)) status = kiln_synchronize(call->context, stream);
    PyEval_RestoreThread(thread);
    bool announced = !ran || writes_announce(args, written);
    return !context_interrupted() && announced && succeeded(status, NULL);
}

PyObject *call_run(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count < 5 || count > 6 || !PyDict_Check(given[4]))
        return PyErr_Format(
            PyExc_TypeError,
            "run takes five arguments, of which the last is a dict, and perhaps a plan");
    PyObject *contexts = given[0], *known = given[1], *problem = given[2];
    const kiln_plan *plan = count == 6 ? PyCapsule_GetPointer(given[5], PLAN) : NULL;
    if (count == 6 && !plan) return NULL;
    struct call call;
    uint64_t written = 0;
    bool done = call_begin(&call, contexts, problem, given[3], given[4]) &&
                writes_admit(call.context, problem, known, &call.args, &written) &&
                launch(&call, plan, written);
    call_end(&call);
    return done ? Py_NewRef(Py_None) : NULL;
}

/* ---- Planning -------------------------------------------------------------------------------- */

static void close_plan(PyObject *capsule) {
    kiln_plan_destroy(PyCapsule_GetPointer(capsule, PLAN));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule)); /* its context */
}

static PyObject *make_plan(const struct call *call) {
    kiln_plan *plan = NULL;
    size_t workspace = 0;
    PyThreadState *thread = PyEval_SaveThread();
    kiln_status status = kiln_plan_create(call->context, call->problem, call->args.items,
                                          call->args.count, call->place.stream, &plan);
    if (!status) status = kiln_plan_workspace(plan, NULL, 0, &workspace);
    PyEval_RestoreThread(thread);
    bool made = !context_interrupted() && succeeded(status, NULL);
    PyObject *capsule = made ? PyCapsule_New(plan, PLAN, close_plan) : NULL;
    if (!capsule) {
        kiln_plan_destroy(plan);
        return NULL;
    }
    PyCapsule_SetContext(capsule, Py_NewRef(call->capsule));
    return Py_BuildValue("Nsssn", capsule, kiln_plan_config(plan), kiln_plan_key(plan),
                         kiln_origin_name(kiln_plan_origin(plan)), (Py_ssize_t)workspace);
}

PyObject *call_plan(PyObject *module, PyObject *given) {
    PyObject *contexts = NULL, *problem = NULL, *stream = NULL, *keywords = NULL;
    if (!PyArg_ParseTuple(given, "OOOO!", &contexts, &problem, &stream, &PyDict_Type, &keywords))
        return NULL;
    struct call call;
    PyObject *plan =
        call_begin(&call, contexts, problem, stream, keywords) ? make_plan(&call) : NULL;
    call_end(&call);
    return plan;
}
