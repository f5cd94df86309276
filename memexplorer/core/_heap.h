/* Passes over the whole heap or a whole namespace, as part of _recorder.c. twin.py documents them.
 *
 * They are in C for speed, and so that no other thread runs while we refer to a tuple that it is
 * still building.
 */

static PyObject *tracked_objects(void)
{
    PyObject *gc = PyImport_ImportModule("gc");
    PyObject *all = gc ? PyObject_CallMethod(gc, "get_objects", NULL) : NULL;
    Py_XDECREF(gc);
    for (Py_ssize_t i = 0; all && i < PyList_GET_SIZE(all); i++) {
        PyObject *thing = PyList_GET_ITEM(all, i);
        if (i + 16 < PyList_GET_SIZE(all)) PREFETCH(PyList_GET_ITEM(all, i + 16));
        if (PyTuple_CheckExact(thing) || PyModule_Check(thing)) PyList_SetItem(all, i, Py_NewRef(Py_None));
    }
    return all;
}

enum { KNOWN_TYPES = 4096, WAITING = 64 };
typedef struct {
    PyObject *objects, *bases, *targets, *shared, *pairs;
    int64_t parent;
    Py_ssize_t bytes, waiting;
    struct { int64_t parent; PyObject *child; } queue[WAITING];
    struct { PyTypeObject *type; int is_target; } known[KNOWN_TYPES];
} Scan;

static int is_target(Scan *scan, PyTypeObject *type)
{
    size_t slot = ((uintptr_t)type >> 4) % KNOWN_TYPES;
    if (scan->known[slot].type != type) {
        scan->known[slot].type = type, scan->known[slot].is_target = 0;
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(scan->bases); i++)
            scan->known[slot].is_target |= PyType_IsSubtype(type, (PyTypeObject *)PyTuple_GET_ITEM(scan->bases, i));
    }
    return scan->known[slot].is_target;
}

/* Adds a tuple or an untracked dict to the objects, once. */
static int add_container(Scan *scan, PyObject *thing)
{
    if (Py_REFCNT(thing) > 1) {
        PyObject *address = PyLong_FromVoidPtr(thing);
        Py_ssize_t before = PySet_GET_SIZE(scan->shared);
        int failed = !address || PySet_Add(scan->shared, address);
        Py_XDECREF(address);
        if (failed || PySet_GET_SIZE(scan->shared) == before) return -failed;
    }
    return PyList_Append(scan->objects, thing);
}

static int note_reference(Scan *scan, int64_t parent, PyObject *child)
{
    if (is_target(scan, Py_TYPE(child))) {
        if (PyList_Append(scan->targets, child)) return -1;
    } else if (!PyType_IS_GC(Py_TYPE(child)) || PyModule_CheckExact(child)) {
        return 0;
    } else if (PyTuple_CheckExact(child) || (PyDict_CheckExact(child) && !PyObject_GC_IsTracked(child))) {
        if (add_container(scan, child)) return -1;
    }
    int64_t pair[] = {parent, (intptr_t)child};
    if (scan->bytes == PyByteArray_GET_SIZE(scan->pairs) && PyByteArray_Resize(scan->pairs, 2 * scan->bytes)) return -1;
    memcpy(PyByteArray_AS_STRING(scan->pairs) + scan->bytes, pair, sizeof pair);
    scan->bytes += sizeof pair;
    return 0;
}

static int empty_queue(Scan *scan)
{
    for (; scan->waiting; scan->waiting--)
        if (note_reference(scan, scan->queue[scan->waiting - 1].parent, scan->queue[scan->waiting - 1].child)) return -1;
    return 0;
}

/* Children wait in a queue while the processor fetches them, which is where the time goes. */
static int visit_child(PyObject *child, void *state)
{
    Scan *scan = state;
    PREFETCH(child);
    scan->queue[scan->waiting].parent = scan->parent, scan->queue[scan->waiting].child = child;
    return ++scan->waiting == WAITING ? empty_queue(scan) : 0;
}

static PyObject *references(PyObject *bases)
{
    Scan *scan = PyMem_RawCalloc(1, sizeof(Scan));
    if (!scan) return PyErr_NoMemory();
    scan->bases = bases;
    int ok = (scan->targets = PyList_New(0)) && (scan->shared = PySet_New(NULL)) &&
             (scan->pairs = PyByteArray_FromStringAndSize(NULL, 1 << 24)) && (scan->objects = tracked_objects());
    for (; ok && scan->parent < PyList_GET_SIZE(scan->objects); scan->parent++) {
        PyObject *thing = PyList_GET_ITEM(scan->objects, scan->parent);
        traverseproc traverse = Py_TYPE(thing)->tp_traverse;
        if (traverse && thing != scan->targets && thing != scan->shared) ok = !traverse(thing, visit_child, scan);
        if (scan->parent + 8 < PyList_GET_SIZE(scan->objects)) PREFETCH(PyList_GET_ITEM(scan->objects, scan->parent + 8));
        else if (ok) ok = !empty_queue(scan);
    }
    ok = ok && !PyByteArray_Resize(scan->pairs, scan->bytes);
    PyObject *result = ok ? PyTuple_Pack(3, scan->objects, scan->pairs, scan->targets) : NULL;
    Py_XDECREF(scan->objects);
    Py_XDECREF(scan->targets);
    Py_XDECREF(scan->shared);
    Py_XDECREF(scan->pairs);
    PyMem_RawFree(scan);
    return result;
}

static PyObject *s_data, *s_mem, *s_shape, *s_dtype;

static PyObject *take_attribute(PyObject *object, PyObject *name)
{
    PyObject *value = object ? PyObject_GetAttr(object, name) : NULL;
    Py_XDECREF(object);
    return value;
}

/* A number that changes with an array's block, shape or dtype. It is 0 where Python must look. */
static uint64_t fingerprint(PyObject *thing, PyTypeObject *cupy_type)
{
    uint64_t hash = 0;
    if (PyArray_CheckExact(thing)) {
        PyArrayObject *array = (PyArrayObject *)thing, *owner = array;
        while (PyArray_BASE(owner) && PyArray_CheckExact(PyArray_BASE(owner))) owner = (PyArrayObject *)PyArray_BASE(owner);
        if (PyArray_BASE(owner)) return 0;
        hash = mix(mix(mix(1, array_serial(owner)), (uintptr_t)PyArray_DESCR(array)), PyArray_NBYTES(array));
        for (int axis = 0; axis < PyArray_NDIM(array); axis++) hash = mix(hash, PyArray_DIM(array, axis));
    } else if (Py_IS_TYPE(thing, cupy_type)) {
        PyObject *tag = take_attribute(take_attribute(PyObject_GetAttr(thing, s_data), s_mem), s_tag);
        PyObject *shape = tag ? PyObject_GetAttr(thing, s_shape) : NULL;
        PyObject *dtype = shape ? PyObject_GetAttr(thing, s_dtype) : NULL;
        if (dtype && Py_IS_TYPE(tag, &TagType))
            hash = mix(mix(mix(2, ((Tag *)tag)->block.serial), (uintptr_t)dtype), PyObject_Hash(shape));
        Py_XDECREF(tag);
        Py_XDECREF(shape);
        Py_XDECREF(dtype);
        PyErr_Clear();
    }
    return hash;
}

static PyObject *changed_arrays(PyObject *variables, PyObject *prints, PyTypeObject *cupy_type)
{
    PyObject *changed = PyDict_New(), *name, *value;
    Py_ssize_t arrays = 0;
    for (Py_ssize_t at = 0; changed && PyDict_Next(variables, &at, &name, &value);) {
        if (!PyUnicode_CheckExact(name) || !(PyArray_Check(value) || PyObject_TypeCheck(value, cupy_type))) continue;
        Py_INCREF(name), Py_INCREF(value), arrays++;
        uint64_t hash = fingerprint(value, cupy_type);
        PyObject *known = PyDict_GetItem(prints, name);
        if (!hash || !known || PyLong_AsUnsignedLongLongMask(known) != hash) {
            PyObject *print = PyLong_FromUnsignedLongLong(hash);
            if (!print || PyDict_SetItem(prints, name, print) || PyDict_SetItem(changed, name, value)) Py_CLEAR(changed);
            Py_XDECREF(print);
        }
        Py_DECREF(name), Py_DECREF(value);
    }
    return changed ? Py_BuildValue("Nn", changed, arrays) : NULL;
}

static PyObject *without_text(PyObject *all)
{
    PyObject *rest = PyDict_New(), *name, *value;
    for (Py_ssize_t at = 0; rest && PyDict_Next(all, &at, &name, &value);)
        if (!PyUnicode_CheckExact(value) && PyUnicode_CheckExact(name) && PyDict_SetItem(rest, name, value))
            Py_CLEAR(rest);
    return rest;
}
