"""Takes each program's plan as one click would, and reruns the edited cells beside the originals.

MEMEXPLORER_DIFFS names a file for the diffs. Without a GPU the programs run on NumPy.
"""

import contextlib
import io
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import HAS_GPU, M
from support.cells import Shell

from memexplorer.rewrite.plan.goal import Goal
from memexplorer.rewrite.plan.recent import scope_of

LIBRARY = "cupy" if HAS_GPU else "numpy"
START = f"""import numpy, {LIBRARY} as xp
rng = numpy.random.default_rng(7)
def R(*shape, t="f8"): return xp.asarray(rng.random(shape).astype(t))"""

ROW = (
    "{name:16}{before:6.0f} -> {after:4.0f} MiB (promised {promised:4.0f}){removed:5.0%} removed"
    "{faster:6.2f}x faster  card {card:.3f} s  search {search:.1f} s  check {check:.1f} s  "
    "{same} "
)


def wait():
    if HAS_GPU:
        sys.modules["cupy"].cuda.Device().synchronize()


def host(value):
    if isinstance(value, tuple | list):
        return [array for item in value for array in host(item)]
    return [] if value is None else [np.array(value.get() if hasattr(value, "get") else value)]


def agree(before, after):
    """Floats within a thousand roundings of their own size and the array's typical one."""
    if (before.shape, before.dtype) != (after.shape, after.dtype):
        return False
    if before.dtype.kind not in "fc":
        return np.array_equal(before, after)
    unit = max(1000 * np.finfo(before.dtype).eps, 1e-9)
    typical = np.nanmean(np.abs(before[np.isfinite(before)])) if before.size else 0
    return np.allclose(after, before, unit, unit * typical, equal_nan=True)


class Run:
    """A fresh notebook: definitions, inputs and the measured cell."""

    def __init__(self, shell, cells, changed):
        shell.clear()
        shell.run(START)
        self.counts = []
        for cell in cells:
            self.counts.append(shell.ipython.execution_count)
            shell.run(cell)
        self.report, self.names = shell.names["report"], shell.names
        self.usage = self.report.gpu if HAS_GPU else self.report.host
        self.values = host(
            [self.names["result"], *(eval(name, self.names) for name in changed.split())]
        )
        self.result_bytes = sum(array.nbytes for array in host(self.names["result"]))
        self.code = compile(cells[-1].partition("\n")[2], "<cell>", "exec")

    def seconds(self, inputs):
        """The best of several runs, each on fresh inputs if the program changes them."""
        times = []
        while len(times) < 2 or (len(times) < 7 and sum(times) < 0.5):
            for name, array in inputs.items():
                self.names[name][...] = array
            wait()
            start = time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
                exec(self.code, self.names)
            wait()
            times.append(time.perf_counter() - start)
        return min(times)


def click(shell, definitions, inputs, cell, changed):
    keep = (
        "\nfirst = {"
        + ", ".join(f"'{n}': {n}.copy()" for n in changed.split() if n.isidentifier())
        + "}"
    )
    cells = [
        definitions.replace("LIBRARY", LIBRARY),
        inputs + keep,
        f"%%gpumem -o report --quiet\n{cell}",
    ]
    old = Run(shell, cells, changed)
    start = time.perf_counter()
    old.report._repr_html_()
    card, start = time.perf_counter() - start, time.perf_counter()
    scope_of(old.report._record, old.report._span).best(Goal())  # a card in view does this
    search, start = time.perf_counter() - start, time.perf_counter()
    plan = old.report.plan()
    verdict, check = plan.verify(), time.perf_counter() - start
    edits = plan.edits if verdict.ok else {}
    seconds = old.seconds(shell.names["first"])
    new = Run(
        shell,
        [edits.get(count, text) for count, text in zip(old.counts, cells, strict=True)],
        changed,
    )
    before, after = old.usage.peak_bytes, new.usage.peak_bytes
    return {
        "before": before / M,
        "after": after / M,
        "promised": plan.peak_after / M,
        "removed": min((before - after) / max(before - old.result_bytes, 1), 1),
        "faster": seconds / new.seconds(shell.names["first"]),
        "card": card,
        "search": search,
        "check": check,
        "equal": len(old.values) == len(new.values) and all(map(agree, old.values, new.values)),
        "kept": abs(plan.peak_after - after) <= max(0.1 * after, 8 * M),
        "plan": plan,
    }


def main(programs, names=()):
    shell, rows = Shell(), []
    for name in names or programs:
        shell.run("%reload_ext memexplorer")
        row = click(shell, *programs[name])
        plan = row.pop("plan")
        rows.append(row)
        print(
            ROW.format(name=name, **row, same="equal" if row["equal"] else "DIFFERS"),
            *dict.fromkeys(step.kind for step in plan.steps),
            flush=True,
        )
        if path := os.getenv("MEMEXPLORER_DIFFS"):
            with open(path, "a") as file:
                print(f"== {name}\n{plan}\n", file=file)
    middle = {key: statistics.median(row[key] for row in rows) for key in ("removed", "faster")}
    print(
        f"median {middle['removed']:.0%} removed, {sum(row['removed'] > 0.5 for row in rows)} of "
        f"{len(rows)} over half; median {middle['faster']:.2f}x faster, slowest "
        f"{min(row['faster'] for row in rows):.2f}x; "
        f"{sum(row['kept'] for row in rows)} promises kept; "
        f"{sum(row['equal'] for row in rows)} equal"
    )
