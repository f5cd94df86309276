"""Asks for the largest size from a small run, and then runs at it and at 1.1 times it.

    python benchmarks/largest.py BUDGET FOLDER:NAME[=SMALL] ...

Folders are as for strangers.py. NAME is a constant of `main.py`, and SMALL its value in the small
run. Both later runs are under the budget as a limit. The first must end, and unless the answer
was only "at least", the second must run out of memory. Without a GPU, NumPy stands in for CuPy.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from clicking import wait
from strangers import cells_of
from support import HAS_GPU
from support.cells import Shell

import memexplorer as mx
from memexplorer.core.operands import Source
from memexplorer.rewrite.code import settings
from memexplorer.rewrite.code.places import place_in


def with_size(texts, name, size):
    """Returns the cells and files with another value for the constant."""
    sources = {Source(str(key), text): key for key, text in texts.items()}
    edits = settings.find(sources, name, place_in).put(size, {})
    return texts | {sources[source]: new for source, new in edits.items()}


@contextlib.contextmanager
def program(folder, edits, name, size):
    """Yields a shell in a copy of the folder, and the program's cells at this size."""
    os.environ["MPLBACKEND"] = "Agg"
    quietly = contextlib.redirect_stderr(io.StringIO())
    with tempfile.TemporaryDirectory() as copy, contextlib.chdir(copy), quietly:
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        sys.path.insert(0, copy)
        for path in () if HAS_GPU else Path().rglob("*.py"):
            path.write_text(re.sub(r"import cupy as ", "import numpy as ", path.read_text()))
        texts = dict(enumerate(cells_of(Path("main.py").read_text()))) | edits
        texts = with_size(texts, name, size) if size else texts
        for path in [key for key in texts if type(key) is str]:
            Path(path).write_text(texts.pop(path))
        shell = Shell()
        shell.run("%load_ext memexplorer")
        yield shell, list(texts.values())


def ask(folder, name, small, budget):
    with program(folder, {}, name, small) as (shell, cells):
        counts = list(map(shell.run, cells))
        start = time.perf_counter()
        found = mx.largest(name, budget)
        edits = {
            counts.index(key) if type(key) is int else os.path.relpath(key): new
            for key, new in found.edits.items()
        }
        answers = [("as it is", found.at_least, found.size, {})]
        if found.at_least_with_edits > found.at_least:
            answers.append(("with edits", found.at_least_with_edits, found.size_with_edits, edits))
        return answers, time.perf_counter() - start, str(found)


def attempt(folder, edits, name, size, budget):
    """Returns whether the program ends under the limit, or the error if it is of another kind."""
    with program(folder, edits, name, size) as (shell, cells):
        shell.run(cells[0])
        shell.run(f"%gpumem limit {budget}")
        try:
            for cell in cells[1:]:
                shell.run(cell)
            wait()
        except Exception as error:
            return False if isinstance(error, MemoryError) else repr(error)[:80]
        return True


def afresh(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(*arguments).result()


def verdict(is_known, fits, more_fits):
    if fits is not True:
        return "TOO HIGH" if fits is False else f"FAILS: {fits}"
    if more_fits is True:
        return "fits, and so does 1.1x" + (": TOO LOW" if is_known else "")
    return "fits, and 1.1x does not" if more_fits is False else f"fits; 1.1x FAILS: {more_fits}"


def judged(case, budget, at_once):
    folder, name, small = re.fullmatch(r"(.+):([\w.]+)(?:=(\d+))?", case).groups()
    folder, small = Path(folder).resolve(), int(small or 0)
    try:
        answers, seconds, text = afresh(ask, folder, name, small, budget)
    except Exception as error:
        return f"{folder.name:18}{error!r}"[:300]
    if diffs := os.getenv("MEMEXPLORER_DIFFS"):
        Path(diffs, f"{folder.name}.largest.txt").write_text(text)
    lines = [f"{folder.name:18}{name} from {small or 'its own value'}, answered in {seconds:.1f} s"]
    with ThreadPoolExecutor(at_once) as threads:
        runs = [
            [
                threads.submit(afresh, attempt, folder, edits, name, n, budget)
                for n in (size, size + -(-size // 20) * 2)  # an even size stays even
                if size
            ]
            for _, size, _, edits in answers
        ]
    for (words, size, known, _), own in zip(answers, runs, strict=True):
        figure = f"{size:,}" if known is not None else f"at least {size:,}" if size else "not known"
        said = verdict(known is not None, *(run.result() for run in own)) if own else ""
        lines.append(f"    {words:12}{figure:>20}  {said}")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("budget")
    parser.add_argument("cases", nargs="+")
    arguments, cores = parser.parse_args(), os.cpu_count()
    at_once = 2 if cores > 2 else 1
    with ThreadPoolExecutor(cores if cores > 2 else 1) as threads:
        rows = threads.map(lambda case: judged(case, arguments.budget, at_once), arguments.cases)
        for row in rows:
            print(row, flush=True)
