/* Records NumPy's array data, as part of _recorder.c.
 *
 * PyDataMem_SetHandler holds for one context, so it would miss other threads and be lost in
 * asyncio tasks. We point the capsule of NumPy's default handler at ours instead. Ours passes
 * every request on unchanged, so arrays may be made and freed on either side of the swap.
 */

typedef struct { void *address; int64_t size, serial; } HostBlock;

static HostBlock *host_blocks; /* open addressing, at most half full */
static size_t host_slots, host_count;
static int64_t host_limit;
static PyDataMem_Handler *numpy_default;
/* Blocks under LARGE bytes get no event each: a run of them is summed, with its high mark. */
static struct { int64_t net, high, allocated, count; } small;

static size_t home_slot(const void *address)
{
    return (size_t)(((uint64_t)(uintptr_t)address * 0x9E3779B97F4A7C15u) >> 32) & (host_slots - 1);
}

static HostBlock *find_host(const void *address)
{
    size_t i = home_slot(address);
    while (host_blocks[i].address && host_blocks[i].address != address)
        i = (i + 1) & (host_slots - 1);
    return &host_blocks[i];
}

static int make_room_for_host(void)
{
    if (2 * host_count < host_slots) return 1;
    HostBlock *old = host_blocks;
    size_t old_slots = host_slots, slots = old_slots ? 2 * old_slots : 1024;
    HostBlock *table = PyMem_RawCalloc(slots, sizeof(HostBlock));
    if (!table) return 0;
    host_blocks = table, host_slots = slots;
    for (size_t i = 0; i < old_slots; i++)
        if (old[i].address) *find_host(old[i].address) = old[i];
    PyMem_RawFree(old);
    return 1;
}

/* Removes and returns the entry; its address is NULL if there was none. */
static HostBlock take_host(const void *address)
{
    if (!host_count) return (HostBlock){0};
    size_t mask = host_slots - 1, hole = find_host(address) - host_blocks;
    HostBlock found = host_blocks[hole];
    if (!found.address) return found;
    for (size_t i = (hole + 1) & mask; host_blocks[i].address; i = (i + 1) & mask)
        if (((i - home_slot(host_blocks[i].address)) & mask) >= ((i - hole) & mask))
            host_blocks[hole] = host_blocks[i], hole = i;
    host_blocks[hole].address = NULL;
    host_count--;
    return found;
}

static void flush_small(void)
{
    Block rise = {.address = small.allocated, .serial = small.count}, fall = {0};
    if (small.count) log_event(SMALL, &rise, small.high, SMALL_STACK);
    if (small.net != small.high) log_event(SMALL, &fall, small.net - small.high, SMALL_STACK);
    memset(&small, 0, sizeof small);
}

static void host_opened(void *address, int64_t size, int kind)
{
    Block block = {.address = (intptr_t)address, .size = size, .serial = SMALL_SERIAL};
    int mode = local.mode;
    if (kind != ADOPT && (mode == MUTE ? size < LARGE : mode == RECORD && !recording)) return;
    if (!make_room_for_host()) return;
    if (mode == MUTE && kind != ADOPT) {
        block.serial = OURS;
    } else if (mode == RECORD && size < LARGE) {
        small.allocated += size, small.count++;
        if ((small.net += size) > small.high) small.high = small.net;
    } else {
        flush_small();
        open_block(&block, kind);
    }
    HostBlock *slot = find_host(address);
    host_count += !slot->address;
    *slot = (HostBlock){address, size, block.serial};
}

static void host_closed(HostBlock found)
{
    if (found.serial == SMALL_SERIAL) {
        small.net -= found.size;
    } else if (found.serial != OURS) {
        flush_small();
        close_block(&(Block){(intptr_t)found.address, found.size, found.serial, 0, HOST, 0});
    }
}

/* Tells `on_site` of the first small block that each stack makes, for each power of two. */
static void before_small(int64_t size)
{
    enum { SLOTS = 1 << 12 };
    static uint64_t seen[SLOTS]; /* open addressing, at most half full */
    static uint32_t last_visit, taken;
    if (!on_site || local.mode != RECORD || size <= 32) return;
    if (last_visit != visit) last_visit = visit, taken = 0, memset(seen, 0, sizeof seen);
    if (2 * taken >= SLOTS) return;
    int bits = 6;
    while (size >> bits) bits++;
    uint64_t key = mix(stack_hash(), bits) | 1;
    size_t i = key >> 52;
    while (seen[i] && seen[i] != key) i = (i + 1) % SLOTS;
    if (!seen[i]) seen[i] = key, taken++, call_back(on_site, HOST, size);
}

static int host_allows(int64_t size, int64_t growth)
{
    if (recording) size < LARGE ? before_small(size) : before_allocation(HOST, size);
    /* Small blocks always pass: Python needs some to print the error. */
    if (size < LARGE) return 1;
    if (local.mode == METER) return !meter.limit || growth <= meter.limit - meter.live;
    if (!host_limit || local.mode != RECORD) return 1;
    return growth <= host_limit - live[HOST] - small.net;
}

static void *host_result(void *address, size_t size)
{
    if (address) host_opened(address, (int64_t)size, ALLOC);
    else if (recording && local.mode == RECORD) call_back(on_failure, HOST, (int64_t)size);
    return address;
}

#define BASE numpy_default->allocator

static void *host_malloc(void *Py_UNUSED(context), size_t size)
{
    return host_result(host_allows(size, size) ? BASE.malloc(BASE.ctx, size) : NULL, size);
}

static void *host_calloc(void *Py_UNUSED(context), size_t items, size_t each)
{
    size_t size = items * each;
    return host_result(host_allows(size, size) ? BASE.calloc(BASE.ctx, items, each) : NULL, size);
}

/* The one call that NumPy makes without the GIL, when it parses text. */
static void *host_realloc(void *Py_UNUSED(context), void *old, size_t size)
{
    PyGILState_STATE gil = PyGILState_Ensure();
    HostBlock *known = old && host_count ? find_host(old) : NULL;
    int64_t growth = (int64_t)size - (known && known->address ? known->size : 0);
    void *address = host_allows(size, growth) ? BASE.realloc(BASE.ctx, old, size) : NULL;
    HostBlock found = address && old ? take_host(old) : (HostBlock){0};
    if (found.address) host_closed(found);
    host_result(address, size);
    PyGILState_Release(gil);
    return address;
}

static void host_free(void *Py_UNUSED(context), void *address, size_t size)
{
    HostBlock found = take_host(address);
    if (!found.address && address && size >= LARGE && recording && local.mode == RECORD) {
        host_opened(address, (int64_t)size, ADOPT); /* older than the recording */
        found = take_host(address);
    }
    if (found.address) host_closed(found);
    BASE.free(BASE.ctx, address, size);
}

static PyDataMem_Handler handler = {
    "default_allocator", 1, {NULL, host_malloc, host_calloc, host_realloc, host_free}};

static void reset_host(int install)
{
    if (!numpy_default) numpy_default = PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler");
    PyCapsule_SetPointer(PyDataMem_DefaultHandler, install ? &handler : numpy_default);
    PyMem_RawFree(host_blocks);
    host_blocks = NULL, host_slots = host_count = 0, host_limit = 0;
    memset(&small, 0, sizeof small);
}

/* The serial of the block that an array owns, adopting it if it is older than the recording. */
static int64_t array_serial(PyArrayObject *array)
{
    void *address = PyArray_DATA(array);
    if (!PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA) || PyArray_HANDLER(array) != PyDataMem_DefaultHandler)
        return OURS;
    if (!(host_count && find_host(address)->address)) {
        if (!recording || local.mode == METER || PyArray_NBYTES(array) < LARGE) return OURS;
        host_opened(address, PyArray_NBYTES(array), ADOPT);
    }
    return host_count && find_host(address)->address ? find_host(address)->serial : OURS;
}
