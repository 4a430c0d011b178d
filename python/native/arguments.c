#include "arguments.h"

bool succeeded(kiln_status status, const char *subject) {
    if (!status) return true;
    PyObject *message = subject ? PyUnicode_FromFormat("%s: %s", subject, kiln_last_error())
                                : PyUnicode_FromFormat("%s", kiln_last_error());
    PyObject *errors = message ? PyImport_ImportModule("kiln._errors") : NULL;
    if (errors) Py_XDECREF(PyObject_CallMethod(errors, "fail", "iO", (int)status, message));
    Py_XDECREF(errors);
    Py_XDECREF(message);
    return false;
}

/* ---- DLPack ---------------------------------------------------------------------------------- */

static const struct dl_framework *framework_of(PyObject *tensor) {
    /* Most calls have tensors of one type. It is kept alive, so no other can take its address. */
    static PyObject *last_type;
    static const struct dl_framework *last;
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    if (type == last_type) return last;

    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    const struct dl_framework *found =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    PyErr_Clear();
    Py_XDECREF(capsule);
    while (found && found->major != DL_MAJOR) found = found->earlier;
    PyObject *earlier_type = last_type;
    last_type = Py_NewRef(type);
    last = found = found && found->view ? found : NULL;
    Py_XDECREF(earlier_type);
    return found;
}

/* NumPy's scalars are numbers too. */
static bool is_number(PyObject *value) {
    if (PyLong_Check(value) || PyFloat_Check(value)) return true;
    return PyNumber_Check(value) && !framework_of(value) &&
           !PyObject_HasAttrString(value, "__dlpack__");
}

static bool has_protocol(PyObject *name, PyObject *value) {
    if (PyObject_HasAttrString(value, "__dlpack__")) return true;
    PyErr_Format(PyExc_TypeError, "%S is a %R; expected a DLPack tensor, an int or a float", name,
                 Py_TYPE(value));
    return false;
}

static bool ask_device(PyObject *name, PyObject *tensor, struct dl_device *device) {
    if (!has_protocol(name, tensor)) return false;
    PyObject *pair = PyObject_CallMethod(tensor, "__dlpack_device__", NULL);
    bool read = pair && PyArg_Parse(pair, "(ii)", &device->type, &device->id);
    Py_XDECREF(pair);
    return read;
}

bool arguments_locate(PyObject *keywords, PyObject *stream, struct place *place) {
    PyObject *name = NULL, *value = NULL, *first_name = NULL, *first = NULL;
    *place = (struct place){.device = {DL_CPU, 0}};
    for (Py_ssize_t at = 0; PyDict_Next(keywords, &at, &name, &value);) {
        if (value == Py_None || is_number(value)) continue;
        if (!first) first_name = name, first = value;
        place->framework = stream == Py_None ? framework_of(value) : NULL;
        if (!place->framework) continue;
        struct dl_tensor view;
        if (place->framework->view(value, &view) != 0) return false;
        place->device = view.device;
        return place->framework->current_stream(view.device.type, view.device.id, &place->stream) ==
               0;
    }
    if (stream != Py_None) place->stream = PyLong_AsVoidPtr(stream);
    return !PyErr_Occurred() && (!first || ask_device(first_name, first, &place->device));
}

/* The tensor's framework makes the call's stream wait for it. */
static PyObject *export(PyObject *tensor, const struct place *place) {
    size_t stream = place->stream ? (size_t)place->stream : DL_LEGACY_STREAM;
    PyObject *method = PyObject_GetAttrString(tensor, "__dlpack__"), *none = PyTuple_New(0);
    PyObject *asked =
        Py_BuildValue("{s:N, s:(ii)}", "stream",
                      dl_on_gpu(place->device) ? PyLong_FromSize_t(stream) : Py_NewRef(Py_None),
                      "max_version", DL_MAJOR, 0);
    PyObject *capsule = method && none && asked ? PyObject_Call(method, none, asked) : NULL;
    if (!capsule && method && asked && PyErr_ExceptionMatches(PyExc_TypeError)) { /* before 1.0 */
        PyErr_Clear();
        PyDict_DelItemString(asked, "max_version");
        capsule = PyObject_Call(method, none, asked);
    }
    Py_XDECREF(asked);
    Py_XDECREF(none);
    Py_XDECREF(method);
    return capsule;
}

/* A capsule is never consumed, so dropping it releases its tensor. */
static bool read_tensor(PyObject *name, PyObject *value, kiln_context *context,
                        const struct place *place, struct arguments *arguments, size_t i) {
    struct dl_tensor own, *view = &own;
    if (place->framework && framework_of(value) == place->framework) {
        if (place->framework->view(value, view) != 0) return false;
    } else {
        PyObject *capsule = has_protocol(name, value) ? export(value, place) : NULL;
        arguments->capsules[i] = capsule;
        if (!capsule) return false;
        if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
            struct dl_managed *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
            arguments->read_only |= (managed->flags & DL_READ_ONLY) << i;
            view = &managed->tensor;
        } else if (!(view = PyCapsule_GetPointer(capsule, "dltensor"))) {
            return false;
        }
    }
    kiln_arg *arg = &arguments->items[i];
    return succeeded(kiln_tensor_from_dlpack(context, view, &arg->tensor), arg->name);
}

/* ---- The rest -------------------------------------------------------------------------------- */

static bool read_scalar(PyObject *value, struct arguments *arguments, size_t i) {
    bool real = !PyIndex_Check(value);
    if (real)
        arguments->scalars[i].real = PyFloat_AsDouble(value);
    else
        arguments->scalars[i].integer = PyLong_AsLongLong(value);
    arguments->items[i].tensor = (kiln_tensor){
        .data = &arguments->scalars[i], .dtype = real ? KILN_F64 : KILN_I64, .rank = KILN_SCALAR};
    return !PyErr_Occurred();
}

static bool read_pair(PyObject *pair, kiln_tensor *tensor) {
    int dtype = 0;
    PyObject *shape = NULL;
    if (!PyArg_Parse(pair, "(iO!)", &dtype, &PyTuple_Type, &shape)) return false;
    *tensor = (kiln_tensor){.dtype = (kiln_dtype)dtype, .rank = (int32_t)PyTuple_Size(shape)};
    for (int d = 0; d < tensor->rank && d < KILN_MAX_RANK && !PyErr_Occurred(); d++)
        tensor->shape[d] = PyLong_AsLongLong(PyTuple_GetItem(shape, d));
    return !PyErr_Occurred();
}

bool arguments_read(PyObject *keywords, kiln_context *context, const struct place *place,
                    struct arguments *arguments) {
    PyObject *name = NULL, *value = NULL;
    arguments->count = arguments->read_only = 0;
    for (Py_ssize_t at = 0; PyDict_Next(keywords, &at, &name, &value);) {
        if (value == Py_None) continue;
        if (arguments->count == MAX_ARGUMENTS) {
            PyErr_Format(PyExc_TypeError, "a call has at most %d arguments", MAX_ARGUMENTS);
            return false;
        }
        size_t i = arguments->count++;
        arguments->capsules[i] = NULL;
        if (!PyArg_Parse(name, "s", &arguments->items[i].name)) return false;
        bool read = is_number(value) ? read_scalar(value, arguments, i)
                    : place          ? read_tensor(name, value, context, place, arguments, i)
                                     : read_pair(value, &arguments->items[i].tensor);
        if (!read) return false;
    }
    return true;
}

void arguments_drop(struct arguments *arguments) {
    PyObject *type = NULL, *value = NULL, *traceback = NULL; /* a release may run Python code */
    PyErr_Fetch(&type, &value, &traceback);
    for (size_t i = 0; i < arguments->count; i++) Py_XDECREF(arguments->capsules[i]);
    PyErr_Restore(type, value, traceback);
}
