"""The edges of a process's life: fork, spawn, unloading, exit and the recursion limit."""

import sys

import numpy as np
import pytest
from support import IN_FULL, M
from support.kernel import script

import memexplorer as mx
from memexplorer.core.recorder import COMPILED
from memexplorer.sources import session

START = """
import multiprocessing, os, sys, threading, numpy as np, support, memexplorer as mx
xp = np if {name!r} == "numpy" else support.import_cupy()
M = 2**20
def usage(report):
    return report.host if xp is np else report.gpu
"""

# A child cannot use its parent's CUDA context, so children make NumPy arrays.
CHILDREN = """
def child(size):
    with mx.track() as report:
        array = np.empty(size, "u1")
    assert not (xp is not np and {method!r} == 'fork' and report.gpu.tracked)
    return report.host.peak_bytes

def churn():
    while not done:
        xp.empty(M, "u1"), usage(report)

if __name__ == "__main__":
    done, context = False, multiprocessing.get_context({method!r})
    with mx.track() as report:
        kept = xp.empty(3 * M, "u1")
        (thread := threading.Thread(target=churn)).start()
        for size in range(M, M + {count}):
            with context.Pool(1) as pool:
                assert pool.apply(child, [size]) == size
        done = True
        thread.join()
    print(usage(report).net_bytes)
"""


@pytest.mark.host
@pytest.mark.parametrize(("method", "few", "many"), [("fork", 10, 200), ("spawn", 1, 20)])
def test_children_measure_themselves_and_leave_the_parent_alone(xp, tmp_path, method, few, many):
    code = (START + CHILDREN).format(
        name=xp.__name__, method=method, count=many if IN_FULL else few
    )
    (path := tmp_path / "parent.py").write_text(code)
    assert script(str(path), "-W", "ignore::DeprecationWarning") == (f"{3 * M}\n", "")


FORK_INSIDE = """
from memexplorer.sources import session
def read():
    with session.current().record.lock:
        reading.set(), forked.wait()
reading, forked = threading.Event(), threading.Event()
with mx.track() as report:
    threading.Thread(target=read).start()
    reading.wait()
    child = os.fork()
    forked.set()
    array = np.empty(M, "u1")
if child:
    print(os.wait()[1], report.host.net_bytes)
else:
    print("forked child" in repr(report), flush=True)
"""


@pytest.mark.host
def test_a_child_leaves_a_block_that_another_thread_was_reading():
    code = START.format(name="numpy") + FORK_INSIDE
    assert script(code, "-W", "ignore::DeprecationWarning", "-c") == (f"True\n0 {M}\n", "")


ENDINGS = {
    "live arrays": "a = xp.empty(M); b = [a, a[:1]]; b.append(b)",
    "an open block": "block = mx.track(limit='1GiB'); block.__enter__(); a = xp.empty(M)",
    "a busy thread": (
        "def work():\n    while True: np.empty(M)\n"
        "threading.Thread(target=work, daemon=True).start()"
    ),
    "a late finalizer": (
        "class Late:\n    def __del__(self, empty=np.empty): empty(2**20)\nlate = Late()"
    ),
    "a late handler": "import atexit; atexit.register(lambda: xp.empty(M))",
}


@pytest.mark.parametrize("ending", ENDINGS if IN_FULL else ["all"])
def test_exit_is_silent(xp, ending):
    body = ENDINGS.get(ending) or "\n".join(ENDINGS.values())
    code = f"{START.format(name=xp.__name__)}mx.snapshot()\n{body}\nprint('end')"
    assert script(code, "-W", "ignore:Before CuPy 14.1", "-c") == ("end\n", "")


def test_arrays_outlive_unloading(xp, usage):
    with mx.track():
        older = xp.empty(M, "u1")
    for _ in range(300 if IN_FULL else 10):
        session.stop()
        between = xp.empty(2 * M, "u1")
        with mx.track() as report:
            newer = xp.empty(M, "u1")
            del older, between
        assert (usage(report).count, usage(report).net_bytes) == (1, -2 * M)
        older, newer = newer, None
    session.stop()
    del older


@pytest.mark.skipif(not COMPILED, reason="the twin needs a few frames of its own")
def test_an_allocation_at_every_depth_up_to_the_recursion_limit(xp, usage):
    def down():
        nonlocal count
        xp.ndarray(20_480, "u1")
        count += 1
        down()

    count, limit = 0, sys.getrecursionlimit()
    sys.setrecursionlimit(5000 if IN_FULL and xp is np else 600)
    try:
        with pytest.raises(RecursionError):
            down()
        unwatched, count = count, 0
        with mx.track() as report, pytest.raises(RecursionError):
            down()
    finally:
        sys.setrecursionlimit(limit)
    assert usage(report).count == count >= unwatched - 8
    assert report.lines.query("count > 0").source.tolist() == ['xp.ndarray(20_480, "u1")']
