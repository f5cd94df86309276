/* Shrinks a batch of events before Python folds it, as part of _recorder.c.
 *
 * A block that is made and freed between two high marks changes no peak and survives nothing,
 * so its two events can be replaced by a sum. That leaves a handful of a busy loop's events.
 */

typedef struct { uint32_t space, made, freed; int64_t bytes, count; } Sum;
enum { SUMS = 512, ALL_GPUS = 256, GROUPS = ALL_GPUS + 1 + MOST_DEVICES };
enum { KEEP = 0, DROP = 1, HIGH_MARK = 2 };

typedef struct { int64_t now, high; size_t after; } Level;

/* Adds a run of one space's events, whose own sum is `now` and was highest `after` an event. */
static void add_run(Level *level, Level run)
{
    if (level->now + run.high > level->high) level->high = level->now + run.high, level->after = run.after;
    level->now += run.now;
}

/* A high is one of a space, of all GPUs together, or of all libraries on one device. */
static void mark_highs(const Event *batch, size_t total, uint8_t *marks)
{
    Level level[GROUPS] = {{0}};
    for (size_t i = 0; i < total;) {
        int space = batch[i].space;
        Level run = {0};
        for (; i < total && batch[i].space == space; i++)
            if (batch[i].kind != ADOPT && batch[i].kind <= UNSEEN && (run.now += batch[i].size) > run.high)
                run.high = run.now, run.after = i + 1;
        int device = space >= FIRST_GUEST ? space % MOST_DEVICES : space - CUDA;
        add_run(&level[space], run);
        if (space >= CUDA) add_run(&level[ALL_GPUS], run);
        if (space >= CUDA && device < MOST_DEVICES) add_run(&level[ALL_GPUS + 1 + device], run);
    }
    for (int group = 0; group < GROUPS; group++)
        if (level[group].after) marks[level[group].after - 1] = HIGH_MARK;
}

static size_t drop_pairs(const Event *batch, size_t total, uint8_t *marks, size_t *births, Sum *sums)
{
    size_t born = 0, since = 0, kept = total;
    for (size_t i = 0; i < total; i++) {
        const Event *event = &batch[i];
        if (event->kind == ALLOC || event->kind == ADOPT) births[born++] = i;
        if (marks[i] == HIGH_MARK) since = i + 1;
        if (event->kind != FREE || !born) continue;
        uint64_t nth = (uint64_t)(event->serial - batch[births[0]].serial);
        if (nth >= born || births[nth] < since || batch[births[nth]].kind != ALLOC) continue;
        uint32_t made = batch[births[nth]].stack;
        Sum *sum = &sums[(made * 31 + event->stack * 7 + event->space) % SUMS];
        if (!sum->count) *sum = (Sum){event->space, made, event->stack, 0, 0};
        if (sum->space != event->space || sum->made != made || sum->freed != event->stack) continue;
        sum->bytes -= event->size, sum->count++;
        marks[i] = marks[births[nth]] = DROP, kept -= 2;
    }
    return kept;
}

static PyObject *condense(const Event *batch, size_t total)
{
    Sum sums[SUMS] = {{0}};
    size_t *births = PyMem_RawCalloc(total + 1, sizeof(size_t) + 1);
    if (!births) return PyErr_NoMemory();
    uint8_t *marks = (uint8_t *)(births + total);
    mark_highs(batch, total, marks);
    size_t kept = drop_pairs(batch, total, marks, births, sums);
    PyObject *rest = PyByteArray_FromStringAndSize(NULL, kept * sizeof(Event));
    for (size_t i = 0, n = 0; rest && i < total; i++)
        if (marks[i] != DROP) ((Event *)PyByteArray_AS_STRING(rest))[n++] = batch[i];
    PyMem_RawFree(births);
    PyObject *rows = PyList_New(0);
    for (Sum *sum = sums; rows && sum < sums + SUMS; sum++) {
        if (!sum->count) continue;
        PyObject *row = Py_BuildValue("IIILL", sum->space, sum->made, sum->freed,
                                      (long long)sum->bytes, (long long)sum->count);
        if (!row || PyList_Append(rows, row)) Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    return Py_BuildValue("NN", rest, rows);
}
