"""What leaving memexplorer on costs, on any machine."""

import contextlib
import io
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from IPython.core.interactiveshell import InteractiveShell

import memexplorer as mx
from memexplorer.sources import session

LOAD = """
import time
from IPython.core.interactiveshell import InteractiveShell
shell, start = InteractiveShell.instance(), time.perf_counter()
shell.run_line_magic("load_ext", "memexplorer")
print(time.perf_counter() - start)
"""


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def churn(count, size):
    for _ in range(count):
        np.empty(size, "u1")


def memory_added():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with mx.track() as report:
        churn(10_000_000, 20_000)
    assert report.host.count == 10_000_000
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def tiny_loop(statement):
    code = compile(f"for _ in range(100_000): z = {statement}", "<loop>", "exec")
    ratios, names = [], {"np": np, "x": np.ones(10)}
    for _ in range(21):
        session.stop()
        base = seconds(exec, code, names)
        with mx.track():
            ratios.append(seconds(exec, code, names) / base)
    return statistics.median(ratios)


def report_on_many():
    with mx.track() as report:
        kept = [np.empty(20_000, "u1") for _ in range(50_000)]
        churn(50_000, 20_000)
        start = time.perf_counter()
    html = report._repr_html_()
    return time.perf_counter() - start, len(html.encode())


def silent_cell(shell):
    def cells():
        return statistics.median(seconds(shell.run_cell, "b = a + a", True) for _ in range(50))

    extra = []
    for _ in range(7):
        base = cells()
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_line_magic("load_ext", "memexplorer")
        extra.append(cells() - base)
        shell.run_line_magic("unload_ext", "memexplorer")
    return statistics.median(extra)


def saving():
    session.stop()
    with mx.track():
        for step in range(500_000):
            np.empty(20_000 + step % 977, "u1")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "million.mxr")
        return seconds(mx.recording().save, path), seconds(mx.load, path), path.stat().st_size / 1e6


if __name__ == "__main__":
    print(f"10 million allocations add {memory_added():.0f} MiB")
    for statement in ("x + x", "np.empty(10)", "np.empty(1000)"):
        print(f"a loop of {statement}: {tiny_loop(statement):.2f}x")
    took, size = report_on_many()
    print(f"a report on 100,000 allocations: {took * 1e3:.0f} ms, {size / 1e3:.1f} KB")
    print("a million events: save {:.2f} s, load {:.2f} s, {:.1f} MB".format(*saving()))
    session.stop()
    runs = (subprocess.check_output([sys.executable, "-c", LOAD]).split()[-1] for _ in range(5))
    print(f"loading, NumPy's import included: {statistics.median(map(float, runs)) * 1e3:.0f} ms")
    shell = InteractiveShell.instance()
    shell.run_cell("try:\n import cupy as xp; xp.empty(1)\nexcept Exception:\n import numpy as xp")
    shell.run_cell("a = xp.ones(10_000)")
    library = shell.user_ns["xp"].__name__
    print(f"a silent {library} cell: {silent_cell(shell) * 1e3:+.2f} ms")
    shell.run_cell("objects = [[i] for i in range(1_000_000)]")
    print(f"the same among a million objects: {silent_cell(shell) * 1e3:+.2f} ms")
