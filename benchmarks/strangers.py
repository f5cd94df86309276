"""Plans whole programs as notebooks, with no choice and no spilling, and reruns the edited ones.

    python benchmarks/strangers.py [--times] [--share 0.5] FOLDER ...

A folder has `main.py`, which leaves its results in a list named RESULT, and that program's own
modules. It is cut into cells at `# %%`, or else around its definitions. Each run has a fresh
process and a copy of the folder. `--times` plans twice, and times both versions once more, alone.
`--share` gives each plan that share of the peak as its budget; otherwise it has none.
MEMEXPLORER_DIFFS names a folder for the plans.
"""

import argparse
import ast
import contextlib
import difflib
import io
import itertools
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from clicking import agree, host, wait
from support import HAS_GPU, M
from support.cells import Shell

import memexplorer as mx
from memexplorer.rewrite.plan import kinds

EDITS = set(map(kinds.shown_as, kinds.ALL - {"layout", "spill"}))


def cells_of(text):
    if "\n# %%\n" in text:
        return text.split("\n# %%\n")
    lines, ends = text.split("\n"), [0]
    for _, group in itertools.groupby(ast.parse(text).body, _kind):
        ends.append(list(group)[-1].end_lineno)
    return ["\n".join(lines[start:end]).strip("\n") for start, end in itertools.pairwise(ends)]


def _kind(statement):
    """Statements of one kind in a row share a cell, and each definition has its own."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return statement
    return isinstance(statement, ast.Import | ast.ImportFrom)


def run(folder, edits=None, plans=0, share=None):
    """Runs the program, with edits to its cells by index and to its files by relative path."""
    os.environ["MPLBACKEND"] = "Agg"
    quietly = contextlib.redirect_stderr(io.StringIO())
    with tempfile.TemporaryDirectory() as copy, contextlib.chdir(copy), quietly:
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        sys.path.insert(0, copy)
        texts = dict(enumerate(cells_of(Path("main.py").read_text()))) | (edits or {})
        for name in [key for key in texts if type(key) is str]:
            Path(name).write_text(texts.pop(name))
        shell = Shell()
        shell.run("%load_ext memexplorer")
        counts = [shell.run(texts[0])]
        start = time.perf_counter()
        counts += map(shell.run, list(texts.values())[1:])
        wait()
        found = {"seconds": time.perf_counter() - start, "results": host(shell.names["RESULT"])}
        usages = (report.gpu if HAS_GPU else report.host for report in mx.recording().reports)
        found["peak"] = max(usage.start_bytes + usage.peak_bytes for usage in usages)
        budget = share and int(share * found["peak"])
        return found | planned(texts, counts, budget, plans > 1) if plans else found


def planned(cells, counts, budget, twice):
    start, work = time.perf_counter(), time.process_time()
    plan = mx.plan(budget, EDITS)
    found = {"planning": time.perf_counter() - start, "work": time.process_time() - work}
    found |= {"text": str(plan), "edits": {}, "lines": [], "promised": plan.peak_after}
    found["is_steady"] = not twice or mx.plan(budget, EDITS).edits == plan.edits
    for key, new in plan.edits.items() if plan.verify().ok else ():
        place = counts.index(key) if type(key) is int else os.path.relpath(key)
        old = cells[place] if type(key) is int else Path(key).read_text()
        found["edits"][place] = new
        found["lines"] += new_lines(old, new)
    return found


def new_lines(old, new):
    """The lines that are added or changed, less blank ones."""
    changes = difflib.ndiff(old.splitlines(), new.splitlines())
    return [line[2:].strip() for line in changes if line[0] == "+" and line[2:].strip()]


def afresh(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, *arguments).result()


def compared(folder, plans, share):
    """Returns the runs before and after the plan, or the error that one of them raised."""
    try:
        old = afresh(folder, None, plans, share)
        if diffs := os.getenv("MEMEXPLORER_DIFFS"):
            Path(diffs, f"{folder.name}.txt").write_text(old["text"])
        return old, afresh(folder, old["edits"]) if old["edits"] else old
    except Exception as error:
        return error


def row(old, new):
    deletions = sum(line.startswith("del ") for line in old["lines"])
    is_equal = len(old["results"]) == len(new["results"])
    is_equal = is_equal and all(map(agree, old["results"], new["results"]))
    return (
        f"{old['peak'] / M:5.0f} ->{new['peak'] / M:5.0f} MiB {new['peak'] / old['peak']:4.0%} "
        f"(promised {old['promised'] / M:4.0f}) {len(old['lines']):3} new lines, "
        f"{deletions:2} of them del; planned in {old['planning']:4.1f} s"
        f" ({old['work']:.1f} of CPU)"
        f"{'' if old['is_steady'] else ', then OTHERWISE'}; {'equal' if is_equal else 'DIFFERS'}"
    )


def main(folders, *, times, share):
    shares, lines = [], []
    with ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as threads:
        outcomes = list(threads.map(lambda each: compared(each, 2 if times else 1, share), folders))
    for folder, outcome in zip(folders, outcomes, strict=True):
        if isinstance(outcome, Exception):
            print(f"{folder.name:25} FAILS: {outcome!r}"[:400])
            shares.append(1)
            continue
        (old, new), slower = outcome, ""
        if times and old["edits"]:
            before, after = (afresh(folder, edits)["seconds"] for edits in (None, old["edits"]))
            slower = f"; {after / before:.2f}x of {before:.1f} s"
        print(f"{folder.name:25}{row(old, new)}{slower}", flush=True)
        shares.append(new["peak"] / old["peak"])
        lines.append(len(old["lines"]))
    print(
        f"median {statistics.median(shares):.0%} of the peak, {sum(s <= 0.65 for s in shares)} of "
        f"{len(shares)} at 65% or less; median {statistics.median(lines or [0]):.0f} new lines"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", action="store_true")
    parser.add_argument("--share", type=float)
    parser.add_argument("folders", nargs="+", type=lambda name: Path(name).resolve())
    arguments = parser.parse_args()
    main(arguments.folders, times=arguments.times, share=arguments.share)
