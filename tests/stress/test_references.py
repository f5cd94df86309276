"""The C recorder gives back every reference and every byte that it takes."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from support import M

import memexplorer as mx
from memexplorer.core import events as ev
from memexplorer.core import spaces as sp
from memexplorer.core.recorder import hot
from memexplorer.sources import session

pytestmark = [pytest.mark.host, pytest.mark.cupy]


def test_every_entry_point_leaks_nothing(cp):
    with mx.track():
        pass  # the recorder learns CuPy's layout
    session.stop()
    pool, error = cp.cuda.MemoryPool(), MemoryError()

    def callback(*_):
        return pool

    def refuse(_):
        raise MemoryError(error)

    def attach(pointer, _):
        return pointer

    malloc, total = pool.malloc, pool.total_bytes

    def exercise():
        hot.reset(callback, callback)
        hot.record(True)
        hot.watch_sites(callback)
        for allocator in (hot.Allocator(malloc, total, None), hot.Allocator(malloc, None, attach)):
            allocator(M), allocator(0)
        with pytest.raises(MemoryError):
            hot.Allocator(refuse, total, None)(M)
        with pytest.raises(MemoryError):
            np.empty(2**60, "u1")
        array = np.zeros(M, "u1")
        array.resize(2 * M, refcheck=False)
        (
            hot.host_serial(array),
            hot.tag(ev.ALLOC, sp.PINNED, 1, M, 0),
            hot.note(ev.UPLOAD, 2, 0, 1, 0),
        )
        hot.without_text({"pool": pool, "text": ""})
        hot.pending(), hot.read_meter(), hot.limit_host(0), hot.set_mode(0)
        events, count, stacks = hot.drain(True, bytearray(64))
        assert len(events) == 10 * ev.EVENT.itemsize
        hot.condense(events)
        np.empty(M)  # its stack is never handed over
        hot.reset(None, None)

    def counts(rounds):
        for _ in range(rounds):
            exercise()
        hot.heap()
        gc.collect()
        watched = (callback, pool, error, malloc, total, attach, refuse, exercise.__code__)
        return tracemalloc.get_traced_memory()[0], list(map(sys.getrefcount, watched))

    tracemalloc.start()
    try:
        (size, references), (later_size, later_references) = counts(200), counts(2000)
    finally:
        tracemalloc.stop()
    assert later_references == references
    assert later_size - size < 2000 * 8  # the smallest object has 16 bytes


def test_old_code_and_its_stacks_are_let_go(monkeypatch):
    from memexplorer.core import history, record, stacks

    monkeypatch.setattr(stacks, "_MAX_RAW_STACKS", 20)
    monkeypatch.setattr(record, "MAX_SPANS", 5)
    monkeypatch.setattr(history, "MAX_EVENTS", 10)
    monkeypatch.setattr(history, "thin", lambda rows, *_: rows[:0])
    before, codes = mx.snapshot(), []
    with mx.track() as first:
        held = np.empty(M, "u1")
    snapshot = mx.snapshot()
    del held
    for number in range(400):
        code = compile("empty(M)", f"cell{number}.py", "eval")
        codes.append(weakref.ref(code))
        with mx.track():
            eval(code, {"empty": np.empty, "M": M})
    assert sum(code() is not None for code in codes) <= 25
    assert sum(stack.owner.file.startswith("cell") for stack in first._record.stacks.all) <= 40
    assert first.lines.source.tolist() == ['held = np.empty(M, "u1")']
    assert snapshot.diff(before).new.source.tolist() == ['held = np.empty(M, "u1")']
