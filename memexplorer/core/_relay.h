/* Stands in front of a resource with `allocate` and `deallocate`, as part of _recorder.c.
 *
 * C++ code calls it between its kernels. Python code in this place would be the first to run
 * after Ctrl-C, and the interrupt would be lost in a destructor.
 */

typedef struct {
    PyObject_HEAD PyObject *inner, *spare, *on_error, *tags;
    long long bytes, lent;
    int space, is_retired;
} Relay;

static PyObject *relay_to(Relay *self, const char *name, PyObject *args)
{
    PyObject *method = PyObject_GetAttrString(self->inner, name);
    PyObject *result = method ? PyObject_Call(method, args, NULL) : NULL;
    Py_XDECREF(method);
    return result;
}

static void relay_error(Relay *self, int64_t size, int is_lent)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject *result = PyObject_CallFunction(self->on_error, "OOL", self, value, (long long)size);
    if (!result && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
    if (!is_lent && local.mode == RECORD) call_back(on_failure, self->space, size);
}

static PyObject *relay_allocate(Relay *self, PyObject *args)
{
    PyObject *first = PyTuple_GetItem(args, 0), *address = NULL;
    int64_t size = first ? PyLong_AsLongLong(first) : -1;
    if (PyErr_Occurred()) return NULL;
    int is_lent = local.inside, is_recorded = !is_lent && wanted() && size > 0;
    if (is_recorded) before_allocation(self->space, size);
    if (local.mode == RECORD && call_back(on_request, self->space, size)) {
        PyErr_SetString(PyExc_MemoryError, "the limit that was set with memexplorer is reached");
    } else {
        local.inside = 1, in_flight++;
        address = relay_to(self, "allocate", args);
        local.inside = is_lent, in_flight--;
    }
    if (!address) {
        if (PyErr_ExceptionMatches(PyExc_MemoryError)) relay_error(self, size, is_lent);
        return NULL;
    }
    self->bytes += size, self->lent += is_recorded ? 0 : size;
    if (is_recorded) {
        Block block = {PyLong_AsLongLong(address), size, 0, 0, (uint8_t)self->space, 0};
        PyObject *tag = PyErr_Occurred() ? NULL : new_tag(block, ALLOC);
        if (tag) PyDict_SetItem(self->tags, address, tag);
        Py_XDECREF(tag);
        PyErr_Clear();
    }
    call_back(on_request, self->space, 0);
    return address;
}

static PyObject *relay_settle(Relay *self)
{
    if (self->is_retired && !self->bytes) Py_SETREF(self->inner, Py_NewRef(self->spare));
    Py_RETURN_NONE;
}

static PyObject *relay_deallocate(Relay *self, PyObject *args)
{
    PyObject *address, *stream;
    long long size;
    if (!PyArg_ParseTuple(args, "OL|O", &address, &size, &stream)) return NULL;
    if (PyDict_DelItem(self->tags, address)) PyErr_Clear(), self->lent -= size;
    PyObject *result = relay_to(self, "deallocate", args);
    self->bytes -= size;
    if (!result) return NULL;
    Py_DECREF(result);
    call_back(on_request, self->space, 0);
    return relay_settle(self);
}

static PyObject *relay_retire(Relay *self, PyObject *Py_UNUSED(args))
{
    self->is_retired = 1;
    return relay_settle(self);
}

static PyObject *relay_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *inner, *spare, *on_error, *tags;
    int space;
    if (!PyArg_ParseTuple(args, "OOiO!O", &inner, &spare, &space, &PyDict_Type, &tags, &on_error))
        return NULL;
    Relay *self = (Relay *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->inner = Py_NewRef(inner), self->spare = Py_NewRef(spare), self->space = space;
    self->tags = Py_NewRef(tags), self->on_error = Py_NewRef(on_error);
    return (PyObject *)self;
}

static void relay_dealloc(Relay *self)
{
    Py_DECREF(self->inner);
    Py_DECREF(self->spare);
    Py_DECREF(self->tags);
    Py_DECREF(self->on_error);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef relay_methods[] = {
    {"allocate", (PyCFunction)relay_allocate, METH_VARARGS, NULL},
    {"deallocate", (PyCFunction)relay_deallocate, METH_VARARGS, NULL},
    {"retire", (PyCFunction)relay_retire, METH_VARARGS, NULL}, {0}};
static PyMemberDef relay_members[] = {
    {"inner", T_OBJECT, offsetof(Relay, inner), READONLY, NULL},
    {"space", T_INT, offsetof(Relay, space), READONLY, NULL},
    {"bytes", T_LONGLONG, offsetof(Relay, bytes), READONLY, NULL},
    {"lent", T_LONGLONG, offsetof(Relay, lent), READONLY, NULL},
    {"is_retired", T_INT, offsetof(Relay, is_retired), READONLY, NULL}, {0}};
static PyTypeObject RelayType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "memexplorer.core._recorder.Relay",
    .tp_basicsize = sizeof(Relay), .tp_new = relay_new, .tp_dealloc = (destructor)relay_dealloc,
    .tp_methods = relay_methods, .tp_members = relay_members, .tp_flags = Py_TPFLAGS_DEFAULT};
