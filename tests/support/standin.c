/* Entry points that pass a call from CuPy's compiled code on to standin.py.
 * Every replaced function takes integers or pointers, which travel in the same registers. */
#include <Python.h>

PyObject *dispatch;
intptr_t failure[64];

static intptr_t call(int slot, intptr_t a, intptr_t b, intptr_t c, intptr_t d)
{
    PyObject *result = PyObject_CallFunction(dispatch, "innnn", slot, a, b, c, d);
    intptr_t value = result ? PyLong_AsSsize_t(result) : failure[slot];
    Py_XDECREF(result);
    return value;
}

#define SLOT(high, low) \
    intptr_t slot_##high##low(intptr_t a, intptr_t b, intptr_t c, intptr_t d) \
    { return call(8 * high + low, a, b, c, d); }
#define EIGHT(n) SLOT(n, 0) SLOT(n, 1) SLOT(n, 2) SLOT(n, 3) SLOT(n, 4) SLOT(n, 5) SLOT(n, 6) SLOT(n, 7)
EIGHT(0) EIGHT(1) EIGHT(2) EIGHT(3) EIGHT(4) EIGHT(5) EIGHT(6) EIGHT(7)
