/* The hot path: one call per allocation and per free, each appending to an event buffer.
 *
 * Everything runs under the GIL, and logging an event creates no Python object, so it can start
 * neither the garbage collector nor a signal handler. twin.py is the same recorder in Python.
 */
#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <structmember.h>

#include "_stacks.h"

#if PY_VERSION_HEX < 0x030D0000
#define now() _PyTime_GetPerfCounter()
#else
static int64_t now(void) { PyTime_t t; PyTime_PerfCounterRaw(&t); return t; }
#endif

/* Events are stamped with the cycle counter, which is several times cheaper than the clock. */
#if defined(__GNUC__) && defined(__x86_64__)
#define ticks() ((int64_t)__builtin_ia32_rdtsc())
#else
#define ticks() now()
#endif

/* Event, kinds, flags and spaces mirror events.py and spaces.py. */
typedef struct {
    int64_t time, size, address, serial, stream, level;
    uint32_t stack, thread;
    uint8_t space, kind, flags, padding[5];
} Event;
enum { ALLOC, FREE, ADOPT, SMALL, UNSEEN, FAILED };
enum { POOLED = 1, FRESH = 2 };
enum { HOST, PINNED, CUDA, FIRST_GUEST = 128, MOST_DEVICES = 16 };
enum { RECORD, MUTE, METER };                             /* what a thread's allocations are */
enum { SMALL_SERIAL = 0, OURS = -1, METERED = -2 };       /* serials of blocks without events */
enum { BATCH = 1 << 15, LARGE = 1 << 14, WATCHED = 1 << 20 };

typedef struct { int64_t address, size, serial, stream; uint8_t space, flags; } Block;

static Event *events;
static size_t count, capacity;
static int64_t next_serial = 1, first_serial = 1, in_flight, live[256];
static int recording;
static PyObject *on_full, *on_failure, *on_site, *on_request;
static PyThread_type_lock never_released;
static struct { int64_t live, peak, limit; } meter;
#ifdef _MSC_VER
#define _Thread_local __declspec(thread)
#endif
static _Thread_local struct { int mode, inside; } local;

/* ---- Events ---- */

/* Our callers cannot raise, so Ctrl-C that lands in a callback is raised again afterwards.
 * Returns whether the answer was True. */
static int call_back(PyObject *function, int space, int64_t size)
{
    if (!function) return 0;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    int mode = local.mode;
    local.mode = MUTE;
    Py_INCREF(function);
    PyObject *result = PyObject_CallFunction(function, "iL", space, (long long)size);
    if (!result && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    int answer = result == Py_True;
    Py_XDECREF(result);
    Py_DECREF(function);
    local.mode = mode;
    PyErr_Restore(type, value, traceback);
    return answer;
}

static void log_event(int kind, const Block *b, int64_t size, uint32_t stack)
{
    if (count == capacity) {
        size_t wanted = capacity ? 2 * capacity : 2 * BATCH;
        Event *grown = PyMem_RawRealloc(events, wanted * sizeof(Event));
        if (!grown) return;
        events = grown, capacity = wanted;
    }
    if (kind <= UNSEEN) live[b->space] += size;
    events[count++] = (Event){ticks(), size, b->address, b->serial, b->stream, live[b->space], stack,
                              (uint32_t)PyThreadState_Get()->native_thread_id,
                              b->space, (uint8_t)kind, b->flags, {0}};
    PREFETCH(events + count + 2);
}

/* Moves the events out. Ticks become nanoseconds, in proportion between this call and the last. */
static void take_events(Event *taken)
{
    static int64_t last_tick, last_time;
    int64_t tick = ticks(), time = now(), earliest = last_time + 1;
    double rate = tick > last_tick ? (double)(time - last_time) / (tick - last_tick) : 0;
    for (size_t i = 0; i < count; i++) {
        int64_t stamp = last_time + (int64_t)((events[i].time - last_tick) * rate);
        taken[i] = events[i];
        taken[i].time = earliest = Py_MAX(earliest, Py_MIN(stamp, time));
    }
    last_tick = tick, last_time = time, count = 0;
}

/* Called where no table is half updated, since it lets other threads run. */
static void ask_for_drain(void)
{
    static size_t last;
    if (count < BATCH) { last = 0; return; }
    if (last && count >= last && count - last < 1024) return;
    last = count;
    call_back(on_full, 0, 0);
    if (count >= 4 * BATCH) { /* The draining thread is starved of the GIL: lend it 1 ms. */
        Py_BEGIN_ALLOW_THREADS
        PyThread_acquire_lock_timed(never_released, 1000, 0);
        Py_END_ALLOW_THREADS
    }
}

static void open_block(Block *b, int kind)
{
    if (local.mode == METER) {
        b->serial = METERED;
        if ((meter.live += b->size) > meter.peak) meter.peak = meter.live;
        return;
    }
    uint32_t stack = kind == ADOPT ? OLDER_STACK : current_stack()->id;
    b->serial = next_serial++;
    log_event(kind, b, b->size, stack);
}

static void close_block(const Block *b)
{
    if (b->serial == METERED) meter.live -= b->size;
    else if (b->serial >= first_serial) log_event(FREE, b, -b->size, current_stack()->id);
}

static int wanted(void) { return local.mode == METER || (recording && local.mode == RECORD); }

static void before_allocation(int space, int64_t size)
{
    if (local.mode != RECORD) return;
    ask_for_drain();
    if (on_site && size >= LARGE) {
        Site *site = current_stack();
        if (site->visit != visit) site->visit = visit, call_back(on_site, space, size);
    }
}

#include "_condense.h"
#include "_numpy_handler.h"

/* ---- Tag: rides on a block's owner, and logs the free when it dies with it ---- */

typedef struct { PyObject_HEAD Block block; } Tag;

static void tag_dealloc(Tag *self)
{
    close_block(&self->block);
    PyObject_Free(self);
}

static PyMemberDef tag_members[] = {
    {"serial", T_LONGLONG, offsetof(Tag, block.serial), READONLY, NULL}, {0}};
static PyTypeObject TagType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "memexplorer.core._recorder.Tag",
    .tp_basicsize = sizeof(Tag), .tp_dealloc = (destructor)tag_dealloc,
    .tp_members = tag_members, .tp_flags = Py_TPFLAGS_DEFAULT};

static PyObject *new_tag(Block block, int kind)
{
    Tag *tag = PyObject_New(Tag, &TagType);
    if (tag) tag->block = block, open_block(&tag->block, kind);
    return (PyObject *)tag;
}

#include "_cupy_allocator.h"
#include "_heap.h"
#include "_relay.h"

/* ---- The module; twin.py documents each function ---- */

#define FUNCTION(name) static PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *args)
#define PARSE(...) if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL

static void set_callback(PyObject **slot, PyObject *function)
{
    Py_XSETREF(*slot, function == Py_None ? NULL : Py_NewRef(function));
}

FUNCTION(reset)
{
    PyObject *full, *failure;
    PARSE("OO", &full, &failure);
    recording = 0, count = 0, in_flight = 0, first_serial = next_serial;
    take_events(NULL);
    memset(live, 0, sizeof live);
    reset_host(full != Py_None);
    forget_stacks();
    Py_XDECREF(take_new_stacks());
    set_callback(&on_full, full);
    set_callback(&on_failure, failure);
    set_callback(&on_site, Py_None);
    set_callback(&on_request, Py_None);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(first_serial);
}

FUNCTION(learn_cupy)
{
    PyObject *pointer, *mem, *capsule, *stream; /* the last is for the twin */
    Py_ssize_t address, size;
    int device;
    PARSE("OOnniOO", &pointer, &mem, &address, &size, &device, &capsule, &stream);
    if (!(cupy.stream = PyCapsule_GetPointer(capsule, "intptr_t (void)"))) return NULL;
    cupy.mem = offset_of(pointer, &mem, sizeof mem);
    cupy.address = offset_of(mem, &address, sizeof address);
    cupy.size = offset_of(mem, &size, sizeof size);
    cupy.device = offset_of(mem, &device, sizeof device);
    if (PyErr_Occurred()) return NULL;
    cupy.pointer_type = Py_TYPE(pointer);
    Py_RETURN_NONE;
}

FUNCTION(assume_stream) { PARSE("n", &cupy.only_stream); Py_RETURN_NONE; }

FUNCTION(record) { PARSE("p", &recording); Py_RETURN_NONE; }

FUNCTION(set_mode)
{
    int previous = local.mode;
    PARSE("i", &local.mode);
    return PyLong_FromLong(previous);
}

FUNCTION(watch_sites)
{
    PyObject *function;
    PARSE("O", &function);
    visit++;
    set_callback(&on_site, function);
    Py_RETURN_NONE;
}

FUNCTION(watch_requests)
{
    PyObject *function;
    PARSE("O", &function);
    set_callback(&on_request, function);
    Py_RETURN_NONE;
}

FUNCTION(tag)
{
    long long address, size;
    int space, flags, kind;
    PARSE("iiLLi", &kind, &space, &address, &size, &flags);
    if (kind != ADOPT && (!wanted() || (local.inside && space >= CUDA))) Py_RETURN_NONE;
    ask_for_drain();
    return new_tag((Block){address, size, 0, 0, (uint8_t)space, (uint8_t)flags}, kind);
}

FUNCTION(note)
{
    long long address, size;
    int space, flags, kind;
    PARSE("iiLLi", &kind, &space, &address, &size, &flags);
    Block block = {address, size, 0, 0, (uint8_t)space, (uint8_t)flags};
    ask_for_drain();
    if (recording && (kind <= FAILED || local.mode == RECORD))
        log_event(kind, &block, size, kind == UNSEEN ? UNSEEN_STACK : current_stack()->id);
    Py_RETURN_NONE;
}

FUNCTION(pending)
{
    PARSE("");
    return PyLong_FromSsize_t(in_flight ? ~(Py_ssize_t)count : (Py_ssize_t)count);
}

FUNCTION(drain)
{
    int forget;
    PyObject *room;
    Py_buffer view;
    PARSE("pO", &forget, &room);
    if (PyObject_GetBuffer(room, &view, PyBUF_WRITABLE)) return NULL;
    flush_small();
    size_t size = count * sizeof(Event);
    int fits = size <= (size_t)view.len;
    PyObject *data = fits ? Py_NewRef(room) : PyByteArray_FromStringAndSize(NULL, size);
    if (data) take_events(fits ? view.buf : (Event *)PyByteArray_AS_STRING(data));
    PyBuffer_Release(&view);
    if (!data) return NULL;
    memset(streaks, 0, sizeof streaks);
    if (capacity > 8 * BATCH) PyMem_RawFree(events), events = NULL, capacity = 0;
    if (forget) forget_stacks();
    return Py_BuildValue("NnN", data, (Py_ssize_t)(size / sizeof(Event)), take_new_stacks());
}

FUNCTION(condense)
{
    Py_buffer batch;
    PARSE("y*", &batch);
    PyObject *result = condense(batch.buf, batch.len / sizeof(Event));
    PyBuffer_Release(&batch);
    return result;
}

FUNCTION(read_meter)
{
    PARSE("");
    int64_t peak = meter.peak;
    meter.peak = meter.live;
    return Py_BuildValue("LL", (long long)meter.live, (long long)peak);
}

FUNCTION(limit_meter)
{
    long long room;
    PARSE("L", &room);
    meter.limit = room ? meter.live + room : 0;
    Py_RETURN_NONE;
}

FUNCTION(limit_host)
{
    long long limit;
    PARSE("L", &limit);
    host_limit = limit;
    Py_RETURN_NONE;
}

FUNCTION(host_serial)
{
    PyArrayObject *array;
    PARSE("O!", &PyArray_Type, &array);
    return PyLong_FromLongLong(array_serial(array));
}

FUNCTION(heap) { PARSE(""); return tracked_objects(); }

FUNCTION(references)
{
    PyObject *bases;
    PARSE("O!", &PyTuple_Type, &bases);
    return references(bases);
}

FUNCTION(changed_arrays)
{
    PyObject *variables, *prints;
    PyTypeObject *cupy_type;
    PARSE("O!O!O!", &PyDict_Type, &variables, &PyDict_Type, &prints, &PyType_Type, &cupy_type);
    return changed_arrays(variables, prints, cupy_type);
}

FUNCTION(without_text)
{
    PyObject *all;
    PARSE("O!", &PyDict_Type, &all);
    return without_text(all);
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}
static PyMethodDef methods[] = {
    METHOD(reset), METHOD(record), METHOD(set_mode), METHOD(watch_sites), METHOD(tag),
    METHOD(note), METHOD(pending), METHOD(drain), METHOD(read_meter), METHOD(limit_host),
    METHOD(host_serial), METHOD(condense), METHOD(learn_cupy), METHOD(assume_stream),
    METHOD(heap), METHOD(references), METHOD(changed_arrays), METHOD(without_text),
    METHOD(watch_requests), METHOD(limit_meter), {0}};
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_recorder", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__recorder(void)
{
    import_array();
    if (!(never_released = PyThread_allocate_lock())) return PyErr_NoMemory();
    PyThread_acquire_lock(never_released, 1);
#define INTERN(variable, text) if (!(variable = PyUnicode_InternFromString(text))) return NULL
    INTERN(s_pool, "pool");
    INTERN(s_tag, "_memexplorer_tag");
    INTERN(s_data, "data");
    INTERN(s_mem, "mem");
    INTERN(s_shape, "shape");
    INTERN(s_dtype, "dtype");
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &TagType) || PyModule_AddType(module, &AllocatorType) ||
                   PyModule_AddType(module, &RelayType)))
        Py_CLEAR(module);
    return module;
}
