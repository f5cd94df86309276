/* The functions of the CUDA runtime that RMM calls. Memory and devices are left to standin.py. */
#include <Python.h>

PyObject *standin;
static intptr_t handles = 0x10000000;

/* RMM calls without the GIL, under its own locks, and even after Python has ended. The collector
 * is paused, because a buffer that it freed would wait for a lock that this thread holds. */
static intptr_t call(const char *name, const char *format, ...)
{
    if (!Py_IsInitialized())
        return 0;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    int collecting = PyGC_Disable();
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *function = PyObject_GetAttrString(standin, name);
    PyObject *result = PyObject_CallObject(function, arguments);
    int is_interrupted = !result && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
    if (is_interrupted) { /* CUDA would leave Ctrl-C to the caller. */
        PyErr_Clear();
        result = PyObject_CallObject(function, arguments);
        PyErr_SetInterrupt();
    }
    intptr_t value = result && result != Py_None ? PyLong_AsSsize_t(result) : 0;
    if (PyErr_Occurred())
        PyErr_WriteUnraisable(function);
    Py_XDECREF(result), Py_DECREF(function), Py_DECREF(arguments);
    if (collecting)
        PyGC_Enable();
    PyErr_Restore(type, error, traceback);
    PyGILState_Release(gil);
    return value;
}

int succeed(void) { return 0; }
int new_handle(intptr_t *out) { *out = __sync_add_and_fetch(&handles, 16); return 0; }
int stream_id(intptr_t stream, intptr_t *out) { *out = stream; return 0; }
int version(int *out) { *out = 12090; return 0; }
int attribute(int *out) { *out = 1; return 0; }
int device_count(int *out) { *out = 2; return 0; }
int get_device(int *out) { *out = call("device", "()"); return 0; }
int set_device(int device) { return call("set_device", "(i)", device); }
int allocate(intptr_t *out, size_t size) { return (*out = call("allocate", "(k)", size)) ? 0 : 2; }
int host_alloc(intptr_t *out, size_t size) { *out = call("host_alloc", "(k)", size); return 0; }
int release(intptr_t address) { return call("free", "(n)", address); }
const char *error_name(int error) { return error == 2 ? "cudaErrorMemoryAllocation" : "cudaErrorUnknown"; }
const char *error_text(int error) { return error == 2 ? "out of memory" : "not in the stand-in"; }

int copy(intptr_t target, intptr_t source, size_t size, int kind)
{
    return call("copy", "(nnni)", target, source, size, kind);
}

int free_and_total(size_t *free, size_t *total)
{
    int device = call("device", "()");
    set_device(device);
    *free = call("free_bytes", "(i)", device);
    *total = CARD_BYTES;
    return 0;
}

/* RMM goes to the driver only to wait for a stream. */
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *missing)
{
    int known = !strcmp(name, "cuInit") || !strcmp(name, "cuStreamSynchronize");
    *function = known ? succeed : NULL;
    if (missing)
        *missing = !known;
    return 0;
}
