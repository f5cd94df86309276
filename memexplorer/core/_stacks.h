/* Gives each distinct Python stack a number, without creating a Python object. */

/* The public frame API builds an object per frame, which costs more than the rest of an event.
 * So the interpreter's own frames are read on the versions whose layout the tests cover. */
#if PY_VERSION_HEX < 0x030F0000 && !defined(MEMEXPLORER_PUBLIC_FRAMES)
#define Py_BUILD_CORE
#if PY_VERSION_HEX < 0x030E0000
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_interpframe.h>
#endif
#undef Py_BUILD_CORE
#define INTERNAL_FRAMES
#endif

#ifdef __GNUC__
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define PREFETCH(address)
#endif

enum { NO_STACK, SMALL_STACK, OLDER_STACK, UNSEEN_STACK, FIRST_STACK, MAX_DEPTH = 256 };

typedef struct { PyCodeObject *code; Py_ssize_t offset; } Call;
typedef struct { uint64_t hash; uint32_t id, visit; } Site;

static Site *sites;
static size_t site_slots;
static uint32_t next_stack = FIRST_STACK, visit = 1;
static Call *new_calls; /* the stacks that Python has not seen yet, each ended by a NULL code */
static size_t new_count, new_capacity;

static uint64_t mix(uint64_t hash, uintptr_t value)
{
    return ((hash << 23 | hash >> 41) ^ value) * 0x9E3779B97F4A7C15u;
}

#ifdef INTERNAL_FRAMES
#if PY_VERSION_HEX < 0x030D0000
#define TOP_FRAME (PyThreadState_Get()->cframe->current_frame)
#define _PyFrame_GetCode(frame) ((frame)->f_code)
#define instr_ptr prev_instr
#else
#define TOP_FRAME (PyThreadState_Get()->current_frame)
#endif

static int walk(Call *calls)
{
    int depth = 0, seen = 0;
    for (_PyInterpreterFrame *frame = TOP_FRAME; frame && seen++ < MAX_DEPTH; frame = frame->previous)
        if (!_PyFrame_IsIncomplete(frame))
            calls[depth++] = (Call){_PyFrame_GetCode(frame), 2 * _PyInterpreterFrame_LASTI(frame)};
    return depth;
}

/* The callers of the last event's frame. Following a chain of frames waits for memory at each
 * link. Checking a remembered chain does not, since the processor fetches all its links at once. */
typedef struct { _PyInterpreterFrame *volatile frame; void *instruction; } Caller;
static Caller callers[MAX_DEPTH - 1], *callers_end = callers;
static uint64_t callers_hash;

static int callers_unchanged(_PyInterpreterFrame *next)
{
    for (const Caller *call = callers, *end = callers_end; call != end; call++) {
        if (next != call->frame) return 0;
        _PyInterpreterFrame *frame = call->frame; /* read again: `next` may be late */
        if ((void *)frame->instr_ptr != call->instruction) return 0;
        next = frame->previous;
    }
    return !next || callers_end == callers + MAX_DEPTH - 1;
}

/* An instruction's address names both the code and the offset, so no code object is touched. */
static uint64_t stack_hash(void)
{
    _PyInterpreterFrame *top = TOP_FRAME;
    if (!top) return 0;
    if (!callers_unchanged(top->previous)) {
        uint64_t hash = 0;
        Caller *call = callers;
        for (_PyInterpreterFrame *f = top->previous; f && call != callers + MAX_DEPTH - 1; f = f->previous) {
            call->frame = f, call++->instruction = f->instr_ptr;
            hash = mix(hash, (uintptr_t)f->instr_ptr);
        }
        callers_end = call, callers_hash = hash;
    }
    return mix(callers_hash, (uintptr_t)top->instr_ptr);
}
#else
static int walk(Call *calls)
{
    int depth = 0;
    PyFrameObject *frame = PyThreadState_GetFrame(PyThreadState_Get());
    while (frame && depth < MAX_DEPTH) {
        calls[depth] = (Call){PyFrame_GetCode(frame), PyFrame_GetLasti(frame)};
        Py_DECREF(calls[depth++].code);
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    Py_XDECREF(frame);
    return depth;
}

static uint64_t stack_hash(void)
{
    Call calls[MAX_DEPTH];
    uint64_t hash = 0;
    for (int i = walk(calls); i--;) hash = mix(mix(hash, (uintptr_t)calls[i].code), calls[i].offset);
    return hash;
}
#endif

static Site *find_site(Site *table, size_t slots, uint64_t hash)
{
    size_t i = (hash >> 32) & (slots - 1);
    while (table[i].id && table[i].hash != hash) i = (i + 1) & (slots - 1);
    return &table[i];
}

static int make_room_for_stack(int depth)
{
    if (new_count + depth + 1 > new_capacity) {
        size_t wanted = 2 * new_capacity + MAX_DEPTH + 1;
        Call *grown = PyMem_RawRealloc(new_calls, wanted * sizeof(Call));
        if (!grown) return 0;
        new_calls = grown, new_capacity = wanted;
    }
    if (2 * (size_t)next_stack >= site_slots) {
        size_t slots = site_slots ? 2 * site_slots : 256;
        Site *table = PyMem_RawCalloc(slots, sizeof(Site));
        if (!table) return 0;
        for (size_t i = 0; i < site_slots; i++)
            if (sites[i].id) *find_site(table, slots, sites[i].hash) = sites[i];
        PyMem_RawFree(sites);
        sites = table, site_slots = slots;
    }
    return 1;
}

static Py_NO_INLINE Site *add_stack(uint64_t hash)
{
    static Site unknown;
    Call calls[MAX_DEPTH];
    int depth = walk(calls);
    if (!depth || !make_room_for_stack(depth)) return &unknown;
    for (int i = 0; i < depth; i++) Py_INCREF(calls[i].code), new_calls[new_count++] = calls[i];
    new_calls[new_count++] = (Call){NULL, 0};
    Site *site = find_site(sites, site_slots, hash);
    *site = (Site){hash, next_stack++, 0};
    return site;
}

/* A stack is known by a 64-bit hash of addresses in its code. Python keeps those code
 * objects alive until it calls for forget_stacks(); otherwise a reused address would pass for
 * an old stack. */
static Site *current_stack(void)
{
    uint64_t hash = stack_hash();
    Site *site = sites ? find_site(sites, site_slots, hash) : NULL;
    return site && site->id ? site : add_stack(hash);
}

static void forget_stacks(void)
{
    PyMem_RawFree(sites);
    sites = NULL, site_slots = 0, next_stack = FIRST_STACK;
}

/* Returns [[(code, offset), ...], ...]. The calls are detached first, because building the
 * list can start the garbage collector, whose frees add stacks. */
static PyObject *take_new_stacks(void)
{
    Call *calls = new_calls;
    size_t total = new_count;
    new_calls = NULL, new_count = new_capacity = 0;
    PyObject *stacks = PyList_New(0);
    for (size_t start = 0, end = 0; stacks && start < total; start = ++end) {
        while (calls[end].code) end++;
        PyObject *stack = PyList_New(end - start);
        for (size_t i = start; stack && i < end; i++) {
            PyObject *call = Py_BuildValue("On", calls[i].code, calls[i].offset);
            if (call) PyList_SET_ITEM(stack, i - start, call);
            else Py_CLEAR(stack);
        }
        if (!stack || PyList_Append(stacks, stack)) Py_CLEAR(stacks);
        Py_XDECREF(stack);
    }
    for (size_t i = 0; i < total; i++) Py_XDECREF(calls[i].code);
    PyMem_RawFree(calls);
    return stacks;
}
