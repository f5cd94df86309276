"""Time and memory of a cell with its card, and of `who`, at ten times the usual size."""

import contextlib
import io
import time
import tracemalloc

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


def long_cell(lines):
    return "x = np.ones(2**19)", "\n".join(f"y = np.sin(x) * {i} + x" for i in range(lines))


def live_arrays(count):
    setup = f"kept = [np.empty(20_000, 'u1') for _ in range({count})]"
    return setup, "y = np.empty(2**20)\n%gpumem who"


def named_arrays(count):
    setup = f"globals().update((f'v{{i}}', np.empty(20_000, 'u1')) for i in range({count}))"
    return setup, "y = np.empty(2**20)\n%gpumem who"


def call_sites(count):
    """Each site piles arrays up in a loop, so each is examined as a leak."""
    lines = (f"    kept.append(np.empty(2**17 + {i}, 'u1'))" for i in range(count))
    return "kept = []", "\n".join(["for _ in range(10):", *lines])


def cost(shell, setup, cell, *, traced):
    for code in ("%reset -f", "%reload_ext memexplorer", "import numpy as np", setup):
        shell.run_cell(code, True).raise_error()
    if traced:
        tracemalloc.start()
    start = time.process_time()
    shell.run_cell(f"%%gpumem\n{cell}", True).raise_error()
    figure = tracemalloc.get_traced_memory()[1] if traced else time.process_time() - start
    tracemalloc.stop()
    return figure


if __name__ == "__main__":
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    for make, usual in (
        (long_cell, 50),
        (live_arrays, 1000),
        (named_arrays, 200),
        (call_sites, 50),
    ):
        with contextlib.redirect_stdout(io.StringIO()):
            programs = (make(usual), make(10 * usual))
            times = [min(cost(shell, *p, traced=False) for _ in range(3)) for p in programs]
            sizes = [cost(shell, *p, traced=True) for p in programs]
        print(
            f"{make.__name__.replace('_', ' ')}, {usual:,} to {10 * usual:,}: "
            f"{times[1] / times[0]:.1f}x the time ({times[1]:.2f} s), "
            f"{sizes[1] / sizes[0]:.1f}x the memory"
        )
