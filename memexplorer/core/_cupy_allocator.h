/* Stands in front of one of CuPy's allocators, as part of _recorder.c. */

typedef struct { PyObject_HEAD vectorcallfunc call; PyObject *inner, *total, *prepare; } Allocator;
static PyObject *s_pool, *s_tag;

/* Looking up four attributes and the stream through Python costs 5% of a small CuPy operation.
 * So we read the fields directly, at offsets found in a sample object by learn_cupy(). */
static struct {
    PyTypeObject *pointer_type;
    Py_ssize_t mem, address, size, device;
    intptr_t (*stream)(void);
    Py_ssize_t only_stream; /* -1 once the program has used another */
} cupy;
#define FIELD(type, object, offset) (*(type *)((char *)(object) + (offset)))

static int64_t take_int(PyObject *number)
{
    int64_t value = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    return value;
}

static Py_ssize_t offset_of(PyObject *object, const void *value, Py_ssize_t size)
{
    for (Py_ssize_t at = sizeof(PyObject); at + size <= Py_TYPE(object)->tp_basicsize; at += size)
        if (!memcmp((char *)object + at, value, size)) return at;
    PyErr_SetString(PyExc_TypeError, "this CuPy lays out its memory objects in an unknown way");
    return 0;
}

/* Reading the pool's size around a request tells whether it went to the driver, at a cost of 2%.
 * A size that the cache has served many times in a row is checked only now and then, until it
 * next goes to the driver or the events are drained. */
enum { STREAKS = 61, TRUSTED_AFTER = 64, CHECKED_EVERY = 16 };
static struct { int64_t size; uint32_t hits; } streaks[STREAKS];

static int worth_checking(int64_t size)
{
    int slot = size % STREAKS;
    if (streaks[slot].size != size) streaks[slot].size = size, streaks[slot].hits = 0;
    return ++streaks[slot].hits <= TRUSTED_AFTER || streaks[slot].hits % CHECKED_EVERY == 0;
}

static PyObject *despite_faults(PyObject *pointer)
{
    if (PyErr_Occurred()) {
        if (PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
        else Py_CLEAR(pointer);
    }
    return pointer;
}

/* Takes over `pointer`. A fault in here leaves the block unrecorded and the caller unharmed. */
static PyObject *track(Allocator *self, PyObject *pointer, int64_t size, int64_t total_before)
{
    if (!cupy.pointer_type || !PyObject_TypeCheck(pointer, cupy.pointer_type)) return pointer;
    PyObject *tag = NULL, *mem = FIELD(PyObject *, pointer, cupy.mem);
    if (mem == Py_None) return pointer;
    if (self->prepare != Py_None) {
        PyObject *prepared = PyObject_CallFunction(self->prepare, "OL", pointer, (long long)size);
        if (!prepared || !PyObject_TypeCheck(prepared, cupy.pointer_type)) {
            Py_XDECREF(prepared);
            return despite_faults(pointer);
        }
        Py_SETREF(pointer, prepared);
        mem = FIELD(PyObject *, pointer, cupy.mem);
    }
    Block block = {FIELD(intptr_t, mem, cupy.address), FIELD(size_t, mem, cupy.size), 0,
                   cupy.only_stream < 0 ? cupy.stream() : cupy.only_stream,
                   CUDA + FIELD(int, mem, cupy.device), 0};
    if (total_before >= 0 && take_int(PyObject_CallNoArgs(self->total)) != total_before)
        block.flags = FRESH, streaks[size % STREAKS].hits = 0;
    if (!PyErr_Occurred() && block.size > 0) {
        if (self->prepare == Py_None || PyObject_HasAttr(mem, s_pool)) block.flags |= POOLED;
        tag = new_tag(block, ALLOC);
    }
    if (tag) {
        PyObject **dict = _PyObject_GetDictPtr(mem);
        if (dict && *dict) PyDict_SetItem(*dict, s_tag, tag);
        else PyObject_SetAttr(mem, s_tag, tag);
        Py_DECREF(tag);
    }
    return despite_faults(pointer);
}

/* Working out a shared limit takes many times a small operation, so while there is room it is
 * done only once the requests add up. limit.py has the same figure. */
static int ask_now_and_then(int64_t size)
{
    enum { UNASKED = 1 << 18 };
    static int64_t unasked;
    if (size < UNASKED && (unasked += size) < UNASKED) return 0;
    unasked = call_back(on_request, CUDA, size) ? UNASKED : 0;
    return 1;
}

static PyObject *allocator_call(Allocator *self, PyObject *const *args, size_t n, PyObject *names)
{
    if (local.inside || !wanted() || PyVectorcall_NARGS(n) != 1)
        return PyObject_Vectorcall(self->inner, args, n, names);
    int64_t size = PyLong_AsLongLong(args[0]), total = -1;
    if (size >= WATCHED && self->total != Py_None && worth_checking(size))
        total = take_int(PyObject_CallNoArgs(self->total));
    if (size < 0 || (size >= WATCHED && total < 0)) PyErr_Clear(); /* The allocator will raise it again. */
    before_allocation(CUDA, size);
    int has_asked = on_request && ask_now_and_then(size);
    local.inside = 1, in_flight++;
    PyObject *pointer = PyObject_Vectorcall(self->inner, args, n, names);
    local.inside = 0;
    if (pointer) pointer = track(self, pointer, size, total);
    in_flight--;
    if (has_asked) call_back(on_request, CUDA, 0);
    if (!pointer && local.mode == RECORD && PyErr_ExceptionMatches(PyExc_Exception)) {
        /* Raw cudaMalloc reports exhaustion as a runtime error with status 2. */
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        PyErr_NormalizeException(&type, &value, &traceback);
        int exhausted = PyErr_GivenExceptionMatches(type, PyExc_MemoryError) ||
                        take_int(PyObject_GetAttrString(value, "status")) == 2;
        PyErr_Restore(type, value, traceback);
        if (exhausted) call_back(on_failure, CUDA, size);
    }
    return pointer;
}

static int allocator_init(Allocator *self, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *inner, *total, *prepare;
    if (!PyArg_ParseTuple(args, "OOO", &inner, &total, &prepare)) return -1;
    Py_XSETREF(self->total, Py_NewRef(total));
    Py_XSETREF(self->prepare, Py_NewRef(prepare));
    Py_XSETREF(self->inner, Py_NewRef(inner));
    self->call = (vectorcallfunc)allocator_call;
    Py_TYPE(self)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL; /* Before 3.12 a subclass loses it. */
    return 0;
}

static void allocator_dealloc(Allocator *self)
{
    Py_XDECREF(self->inner);
    Py_XDECREF(self->total);
    Py_XDECREF(self->prepare);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef allocator_members[] = {
    {"inner", T_OBJECT, offsetof(Allocator, inner), READONLY, NULL}, {0}};
static PyTypeObject AllocatorType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "memexplorer.core._recorder.Allocator",
    .tp_basicsize = sizeof(Allocator), .tp_new = PyType_GenericNew,
    .tp_init = (initproc)allocator_init, .tp_dealloc = (destructor)allocator_dealloc,
    .tp_call = PyVectorcall_Call, .tp_vectorcall_offset = offsetof(Allocator, call),
    .tp_members = allocator_members,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL};
