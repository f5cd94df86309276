"""Who holds each block, and the findings about hidden holders."""

import collections
import functools
import gc
import json
import threading
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import M

import memexplorer as mx
from memexplorer.diagnose import heap, places, search
from memexplorer.diagnose.holders import collector_off, look
from memexplorer.sources import fft, session


def holders(size):
    arrays = mx.snapshot().arrays
    (found,) = arrays[arrays.bytes == size].holders
    return sorted(found)


class Model:
    pass


class Slotted:
    __slots__ = ("unset", "weight")


def test_paths(xp):
    mx.snapshot()
    x = xp.empty(M, "u1")
    results, model, slotted = [0, (1, x)], Model(), Slotted()
    model.cache, slotted.weight = {"a": x, (1, 2): x}, x
    model.me, queue = model, collections.deque([x])
    point = collections.namedtuple("Point", "left right")(0, x)

    def closure(default=x):
        return x

    assert holders(M) == [
        "closure (closure: x)",
        "closure (default: default)",
        'model.cache["a"]',
        "model.cache[1, 2]",
        "point.right",
        "queue[0]",
        "results[1][1]",
        "slotted.weight",
        "x",
    ]


@pytest.mark.usefixtures("whole_heap")
def test_module_globals_and_cached_functions(xp, monkeypatch):
    mx.snapshot()
    monkeypatch.setattr(json, "kept", [xp.empty(M, "u1")], raising=False)
    cached = functools.cache(lambda size: xp.empty(size, "u1"))
    cached(2 * M)
    assert holders(M) == ["json.kept[0]"]
    assert holders(2 * M) == ["cached (cached results)"]
    assert mx.release("memo").freed_bytes == 2 * M


@pytest.mark.host
def test_frames_sparse_matrices_and_object_arrays():
    mx.snapshot()
    frame = pd.DataFrame({"a": np.zeros(M)})
    matrix = scipy.sparse.csr_array(np.ones((300, 300)))
    boxes = np.empty(2, object)
    boxes[1] = np.empty(M, "u1")
    tiny = np.empty(123, "u1")
    found = [holders(size) for size in (8 * M, 720_000, M, 123)]
    assert found == [["frame"], ["matrix.data"], ["boxes.flat[1]"], ["tiny"]]


def test_rows_add_up_and_older_arrays_are_labelled(xp, usage):
    older = xp.empty(M, "u1")
    with mx.track() as report:
        newer = xp.empty((2, M), "u1")
        arrays = mx.snapshot().arrays.query("space == '%s'" % ("host" if xp is np else "cuda:0"))
    by_name = {row.holders[0]: row for row in arrays.itertuples() if row.holders}
    assert by_name["older"].note == "older than the recording"
    assert (by_name["newer"].shape, by_name["newer"].dtype, by_name["newer"].file) == (
        (2, M),
        "uint8",
        __file__,
    )
    live = usage(report).start_bytes + usage(report).net_bytes
    assert arrays.bytes.sum() == pytest.approx(live, abs=4096 * (xp is np))  # pandas made some


def test_looking_runs_no_user_code_and_keeps_nothing(xp):
    calls = []

    class Wary(dict):
        def __getattribute__(self, name):
            calls.append(name)
            raise AttributeError(name)

        __repr__ = __iter__ = items = __len__ = lambda self: calls.append("method")
        __hash__ = object.__hash__

    mx.snapshot()
    wary = Wary()
    dict.update(wary, {wary: xp.empty(M, "u1")})
    array = xp.empty(2 * M, "u1")
    gone, snapshot = weakref.ref(array), mx.snapshot()
    del array
    assert (gone(), calls) == (None, [])
    assert "wary[<Wary>]" in repr(snapshot)


def test_a_search_that_stops_early_says_so(xp):
    mx.snapshot()
    deep = [[xp.empty(M, "u1")]]
    snapshot = mx.Snapshot(look(session.get(), seconds=0))
    assert not snapshot.complete
    assert "stopped early" in repr(snapshot)
    assert M in snapshot.arrays.bytes.tolist()


def test_held_by_view(xp):
    kept = []
    with mx.track() as report:
        for _ in range(5):
            kept.append(xp.empty(M // 8)[:50])
    for findings in (report.findings, mx.snapshot().findings):
        (finding,) = (f for f in findings if f.kind == "held_by_view")
        assert finding.bytes == 5 * (M - 400)
        assert "`kept[…]`" in finding.message
        assert ".copy()" in finding.message


def test_garbage_is_found_without_collecting_it(xp):
    mx.snapshot()
    gc.disable()
    try:
        alive, model = Model(), Model()
        alive.me, alive.array = alive, xp.empty(M, "u1")
        model.me, model.parts = model, {"w": xp.empty(4 * M, "u1")}
        del model
        assert [(f.kind, f.bytes) for f in mx.snapshot().findings] == [("garbage", 4 * M)]
        assert mx.release("garbage").freed_bytes == 4 * M
    finally:
        gc.enable()


def test_a_slow_pass_over_the_heap_is_not_wasted(xp, monkeypatch):
    clock, references = types.SimpleNamespace(now=0), heap.hot.references

    def slowly(bases):
        clock.now += 3600
        return references(bases)

    monkeypatch.setattr(search, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(heap, "hot", types.SimpleNamespace(references=slowly))
    with collector_off():
        with mx.track() as report:
            ring = [xp.empty(4 * M, "u1")]
            ring.append(ring)
            del ring
        assert [(f.kind, f.bytes) for f in report.findings] == [("garbage", 4 * M)]
    assert clock.now == 3600


def test_a_cycle_held_from_c_is_unnamed_not_garbage(xp):
    import ctypes

    mx.snapshot()
    model = Model()
    model.me, model.array = model, xp.empty(4 * M, "u1")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(model))
    weak, model = weakref.ref(model), None
    snapshot = mx.snapshot()
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(weak()))
    assert snapshot.findings == []
    assert snapshot.arrays.query("bytes == 4 * 2**20").note.tolist() == ["unnamed"]
    gc.collect()


def test_diff_of_snapshots(xp):
    mx.snapshot()
    gone, same, again = xp.empty(M, "u1"), xp.empty(2 * M, "u1"), xp.empty(3 * M, "u1")
    before = mx.snapshot()
    del gone
    again, fresh = xp.empty(5 * M, "u1"), xp.empty(7 * M, "u1")
    diff = mx.snapshot().diff(before)
    assert diff.new[["holders", "bytes"]].values.tolist() == [
        [["fresh"], 7 * M],
        [["again"], 5 * M],
    ]
    assert diff.freed.holders.tolist() == [["again"], ["gone"]]
    assert diff.net_bytes == 8 * M
    assert "rebound  +2 MiB" in repr(diff)


@pytest.mark.gpu
def test_fft_plans_here_and_in_another_thread(cp, pool):
    from concurrent.futures import ThreadPoolExecutor

    def transform():
        for length in (10_000_019, 2**24, 3_000_001):
            cp.fft.fft(cp.ones(length, "c16"))

    cp.fft.config.get_plan_cache().clear()
    start = pool.used_bytes()
    with mx.track() as report:
        transform()
    size = pool.used_bytes() - start
    assert [f.bytes for f in report.findings if f.kind == "fft_cache"] == [size]
    assert mx.release("fft").freed_bytes == size > 256 * M
    with ThreadPoolExecutor(1) as thread:
        mx.snapshot()
        thread.submit(transform).result()
        (finding,) = (f for f in mx.snapshot().findings if f.kind == "fft_cache")
        assert (finding.bytes, "another thread" in finding.message) == (size, True)
        released = mx.release("fft")
        assert (released.freed_bytes, "another thread" in repr(released)) == (0, True)


@pytest.mark.cupy
def test_an_fft_cache_that_is_half_cleared_is_read_safely(cp):
    """CuPy unlinks its list first. Another thread, or an interrupt, can find the cache so."""
    cache = pytest.importorskip("cupy.fft._cache").PlanCache()
    cache[(1,)] = types.SimpleNamespace(work_area=(area := cp.cuda.alloc(M)), gpus=None)
    assert fft.work_areas([cache]) == [area]
    assert (list(fft.entries(cache)), cache.get_curr_size()) == ([(1,)], 1)
    table, links = gc.get_referents(cache)[-2:]
    table.clear()
    next(part for part in gc.get_referents(links) if type(part) is weakref.finalize)()
    assert fft.work_areas([cache]) == []


def test_no_module_is_asked_for_its_referents(xp, monkeypatch):
    """On Python 3.12.3, asking `_asyncio` hangs the process."""
    asked, real = set(), gc.get_referents
    monkeypatch.setattr(gc, "get_referents", lambda *x: asked.update(map(type, x)) or real(*x))
    mx.snapshot()
    model = Model()
    model.me, model.array = model, xp.empty(4 * M, "u1")
    gc.disable()
    try:
        del model
        mx.snapshot()
    finally:
        gc.enable()
    assert Model in asked
    assert type(gc) not in asked


@pytest.mark.host
def test_a_list_in_a_traceback_is_named_once(shell):
    code = "def f():\n    xs, y = [np.ones(M), np.ones(M)], np.ones(M)\n    raise KeyError"
    with pytest.raises(KeyError):
        shell.restart([f"import numpy as np\nM = 2**20\n{code}", "f()"])
    (finding,) = (f for f in mx.snapshot().findings if f.kind == "held_by_traceback")
    named = finding.message.partition("the last traceback (")[2].partition("). ")[0]
    assert sorted(named.split(", ")) == ["local xs of f", "local y of f"]


@pytest.mark.host
def test_no_del_is_offered_for_another_threads_local():
    has_begun, may_end = threading.Event(), threading.Event()

    def work():
        x = np.ones(M)
        has_begun.set()
        may_end.wait()

    mx.snapshot()
    thread = threading.Thread(target=work)
    thread.start()
    has_begun.wait()
    rows = look(session.current()).rows
    may_end.set()
    thread.join()
    assert [holder.is_in_thread for holder in rows[0].holders] == [True]
    assert places.deleting(rows[0], rows) == ("", [])


def test_a_class_of_ours_does_not_lead_the_search_into_our_caches():
    """They hold all the syntax that was ever planned, and nothing of the user's."""
    walked = {}
    for module in ("memexplorer.rewrite", "__main__"):
        kind = type("Kind", (), {"__module__": module, "cache": [np.ones(1)]})
        finder = search.HolderSearch(60, [])
        finder.explore([(search.Holder("Kind", "variable"), kind)])
        walked[module] = len(finder.found)
    assert walked == {"memexplorer.rewrite": 0, "__main__": 1}
