"""Plans each notebook for a third of its peak, and runs the edited one under that limit.

    python benchmarks/whole.py [NAME ...]

Each run has a fresh process. Without a GPU the notebooks run on NumPy, at their small sizes.
With names, it also prints the plans.
"""

import contextlib
import io
import multiprocessing
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbformat
import numpy as np
from clicking import agree, host, wait
from support import HAS_GPU, M
from support.cells import Shell

import memexplorer as mx

FOLDER, SMALL, NO_LIMIT = Path(__file__).with_name("notebooks"), M // 4, 2**50
ON_NUMPY = {"import cupy": "import numpy", "cupyx.scipy": "scipy", "cp.asnumpy": "np.array"}


def cells_of(name):
    cells = nbformat.read(FOLDER / f"{name}.ipynb", 4).cells
    texts = [cell.source for cell in cells if cell.cell_type == "code"]
    for old, new in () if HAS_GPU else ON_NUMPY.items():
        texts = [re.sub(r"= .*# small:", "=", text).replace(old, new) for text in texts]
    return texts


def is_small(value):
    is_numeric = getattr(getattr(value, "dtype", None), "kind", "O") in tuple("biufc")
    return type(value) is float or (is_numeric and value.nbytes < SMALL)


def run(cells, limit=None):
    """The peak, the seconds and the small variables; without a limit, also the plan for a third."""
    os.environ["MPLBACKEND"] = "Agg"
    shell = Shell()
    shell.run("%load_ext memexplorer")
    counts = [shell.run(cells[0])]
    mx.set_limit(limit)
    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        counts += map(shell.run, cells[1:])
    wait()
    found = {"seconds": time.perf_counter() - start}
    usages = (report.gpu if HAS_GPU else report.host for report in mx.recording().reports)
    found["peak"] = max(usage.start_bytes + usage.peak_bytes for usage in usages)
    found["values"] = {
        name: host(value)[0]
        for name, value in shell.names.items()
        if name[0] != "_" and is_small(value)
    }
    if limit is None:
        start = time.perf_counter()
        plan = mx.plan(found["peak"] // 3)
        found |= {"planning": time.perf_counter() - start, "text": f"{plan}\n{plan.diff}"}
        edits = plan.edits if plan.verify().ok else {}
        found["cells"] = [edits.get(count, cell) for count, cell in zip(counts, cells, strict=True)]
        found |= {"promised": plan.peak_after, "fits": plan.fits, "removes": plan.removes}
    return found


def gap(before, after):
    """The largest difference, as a share of the largest value."""
    if before.shape != after.shape:
        return "its shape"
    return f"{np.nanmax(np.abs(after * 1.0 - before)) / np.nanmax(np.abs(before)):.0e}"


def afresh(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, *arguments).result()


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(path.stem for path in FOLDER.glob("*.ipynb")):
        if HAS_GPU:  # to compile its kernels
            afresh(cells_of(name), NO_LIMIT)
        old = afresh(cells_of(name))
        if sys.argv[1:]:
            print(old["text"])
        for _ in range(1 + HAS_GPU):
            new = afresh(old["cells"], old["peak"] // 3 if old["fits"] else NO_LIMIT)
        kept = old["values"].keys() - old["removes"]
        pairs = {n: (old["values"][n], new["values"][n]) for n in sorted(kept)}
        wrong = {n: gap(*pair) for n, pair in pairs.items() if not agree(*pair)}
        print(
            f"{name:10}{old['peak'] / M:6.0f} ->{new['peak'] / M:5.0f} MiB "
            f"({new['peak'] / old['peak']:.0%}, promised {old['promised'] / M:.0f})",
            "fits a third" if old["fits"] else "does not fit",
            f"{new['seconds'] / old['seconds']:.2f}x the time, planned in {old['planning']:.1f} s,",
            f"DIFFERS in {wrong}" if wrong else f"{len(kept)} results equal",
            flush=True,
        )
