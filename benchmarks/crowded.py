"""What `who`, a card and a silent cell cost in a notebook that is full of libraries or arrays."""

import contextlib
import io
import statistics
import time

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

LIBRARIES = """import numpy as np, pandas, matplotlib.pyplot, numba, xarray
import sklearn.ensemble, sklearn.linear_model, sklearn.cluster, sklearn.svm
class Node: pass
x = np.ones(2**20)"""
LOST = {
    "in a cycle": "node = Node(); node.me, node.data = node, np.empty(2**23); del node",
    "in an old cycle": "del old",
    "in a library's global": "sklearn.stash = np.empty(2**23)",
    "deep in a library": "matplotlib.rcParams._stash = {'a': [np.empty(2**23)]}",
}
shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))


def run(cell):
    """The seconds that a cell takes, and what it shows."""
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        start = time.perf_counter()
        shell.run_cell(cell, store_history=True).raise_error()
        return time.perf_counter() - start, shown.getvalue()


def median(cell, times=7):
    return statistics.median(run(cell)[0] for _ in range(times))


def who():
    took, shown = run("%gpumem who")
    assert "stopped early" not in shown
    assert "unnamed" not in shown.partition("MiB")[2].partition("KiB")[0], shown
    return took


if __name__ == "__main__":
    run("%load_ext memexplorer\n" + LIBRARIES)
    run("%%gpumem\ny = x + 1")
    for case, cell in LOST.items():
        run("import gc; old = Node(); old.me, old.data = old, np.empty(2**23); gc.collect()")
        first = run(f"%%gpumem\n{cell}")[0]
        later = median("%%gpumem\ny = x + 1")
        print(f"an array {case}: who {who():.2f} s")
        print(f"  its card {first * 1e3:.0f} ms, later cards {later * 1e3:.0f} ms")
        run("old = sklearn.stash = matplotlib.rcParams._stash = None; gc.collect()")
    run("many = [np.empty(20_000, 'u1') for _ in range(200_000)]")
    print(f"200,000 live arrays: who {who():.2f} s")
    run("del many; globals().update({f'v{i}': np.empty(20_000, 'u1') for i in range(20_000)})")
    print(f"20,000 top-level arrays: a silent cell {median('v7 = v7 + 1', 31) * 1e3:.1f} ms")
    print(f"20,000 top-level arrays: who {who():.2f} s")
