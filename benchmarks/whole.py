"""Plans each notebook for a third of its peak, and runs the edited one under that limit.

    python benchmarks/whole.py [NOTEBOOK ...]

Each run has a fresh process; the timed ones run alone. Then each notebook fails under that limit,
is planned from that state, and is run again, afresh and in place. Without a GPU the notebooks run
on NumPy, at their small sizes. MEMEXPLORER_DIFFS names a file for the plans.
"""

import contextlib
import io
import multiprocessing
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import nbformat
import numpy as np
from clicking import agree, host, wait
from support import HAS_GPU, M
from support.cells import Shell

import memexplorer as mx
from memexplorer.rewrite.model.whole.cells import of_editor
from memexplorer.rewrite.plan.goal import Goal
from memexplorer.rewrite.plan.whole.planner import of_cells

FOLDER, SMALL = Path(__file__).with_name("notebooks"), M // 4
VERDICTS = {True: "fits", False: "does not fit", None: "may fit"}
ON_NUMPY = {"import cupy": "import numpy", "cupyx.scipy": "scipy", "cp.asnumpy": "np.array"}


def cells_of(path):
    texts = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    for old, new in () if HAS_GPU else ON_NUMPY.items():
        texts = [re.sub(r"= .*# small:", "=", text).replace(old, new) for text in texts]
    return texts


def is_small(value):
    is_numeric = getattr(getattr(value, "dtype", None), "kind", "O") in tuple("biufc")
    return type(value) is float or (is_numeric and value.nbytes < SMALL)


def run(cells, limit=None, shell=None):
    """The peak, the seconds and the small variables; or the cell that ran out of memory."""
    os.environ["MPLBACKEND"] = "Agg"
    shell, counts = shell or Shell(), []
    shell.run("%load_ext memexplorer")
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            counts.append(shell.run(cells[0]))
            mx.set_limit(limit)
            start = time.perf_counter()
            for cell in cells[1:]:
                counts.append(shell.run(cell))
    except MemoryError:
        return {"failed": len(counts) + 1}
    wait()
    found = {"seconds": time.perf_counter() - start, "counts": counts, "failed": 0}
    usages = (report.gpu if HAS_GPU else report.host for report in mx.recording().reports)
    found["peak"] = max(usage.start_bytes + usage.peak_bytes for usage in usages)
    found["values"] = {
        name: host(value)[0]
        for name, value in shell.names.items()
        if name[0] != "_" and is_small(value)
    }
    return found


def spills(plan):
    """Whether the plan needed a spill step, and how far its edits go."""
    step = next((step for step in plan.steps if step.kind == "spill"), None)
    needed = f"a spill step of {step.saved_bytes / M:.0f} MiB" if step else "no spill step"
    return f"{needed} (the edits reach {plan.peak_after / M:.0f} MiB)"


def planned(cells):
    found = run(cells)
    start, budget = time.perf_counter(), found["peak"] // 3
    plan = mx.plan(budget)
    found |= {"planning": time.perf_counter() - start, "text": str(plan), "budget": budget}
    edits = plan.edits if plan.verify().ok else {}
    found["cells"] = [edits.get(n, cell) for n, cell in zip(found["counts"], cells, strict=True)]
    found["spills"] = spills(plan)
    return found | {"fits": plan.fits, "removes": plan.removes}


def rescued(cells, limit):
    """The cells as planned after a failure, and how they fare in the same process."""
    shell = Shell()
    failed, record = run(cells, limit, shell)["failed"], mx.recording()._record
    history = shell.ipython.history_manager.input_hist_raw
    editor = [(str(index), cell) for index, cell in enumerate(cells)]
    planner = of_cells(record, of_editor(record, history, editor), Goal(limit))
    fix = planner.fix()
    edits = {source.id: text for source, text in fix.edits.items()}
    edited = [edits.get(key, cell) for key, cell in editor]
    shell.run(planner.before(fix) or "pass")
    if diffs := os.getenv("MEMEXPLORER_DIFFS"):
        with open(diffs, "a") as file:
            print(f"\nAfter a failure in cell {failed}:", *edits.values(), sep="\n\n", file=file)
    return edited, (
        f"fails in cell {failed}; {VERDICTS[fix.fits(limit)]} with {spills(fix)}, "
        f"and {len(fix.gaps)} calls not sized; "
        f"in the same kernel it {ending(run(edited, limit, shell))}"
    )


def ending(found):
    return f"fails in {found['failed']}" if found["failed"] else "runs"


def after_a_failure(cells, limit):
    edited, story = afresh(rescued, cells, limit)
    return f"{story}, and restarted it {ending(afresh(run, edited, limit))}"


def afresh(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def prepared(cells):
    """The plan, with the kernels of both versions compiled."""
    old = afresh(planned, cells)
    if HAS_GPU:
        afresh(run, old["cells"])
    return old


def gap(before, after):
    """The largest difference, as a share of the largest value."""
    if before.shape != after.shape:
        return "its shape"
    return f"{np.nanmax(np.abs(after * 1.0 - before)) / np.nanmax(np.abs(before)):.0e}"


def compared(cells, old):
    seconds = afresh(run, cells)["seconds"]
    new = afresh(run, old["cells"], None if old["fits"] is False else old["budget"])
    if new["failed"]:
        return f"{VERDICTS[old['fits']].upper()}, it said, and fails in cell {new['failed']}"
    kept = sorted(old["values"].keys() - old["removes"])
    pairs = {name: (old["values"][name], new["values"][name]) for name in kept}
    wrong = {name: gap(*pair) for name, pair in pairs.items() if not agree(*pair)}
    return (
        f"{old['peak'] / M:5.0f} ->{new['peak'] / M:5.0f} MiB ({new['peak'] / old['peak']:.0%}), "
        f"{VERDICTS[old['fits']]} with {old['spills']}"
        f", {new['seconds'] / seconds:.2f}x {seconds:.2f} s, planned in {old['planning']:.0f} s, "
        + (f"DIFFERS in {wrong}" if wrong else f"{len(kept)} results equal")
    )


if __name__ == "__main__":
    paths = list(map(Path, sys.argv[1:])) or sorted(FOLDER.glob("*.ipynb"))
    notebooks = list(map(cells_of, paths))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        plans = list(threads.map(prepared, notebooks))
        if diffs := os.getenv("MEMEXPLORER_DIFFS"):
            Path(diffs).write_text("\n\n".join(plan["text"] for plan in plans))
        for path, cells, plan in zip(paths, notebooks, plans, strict=True):
            print(f"{path.stem:13}{compared(cells, plan)}", flush=True)
        budgets = [plan["budget"] for plan in plans]
        stories = threads.map(after_a_failure, notebooks, budgets)
        for path, story in zip(paths, stories, strict=True):
            print(f"{path.stem:13}{story}", flush=True)
