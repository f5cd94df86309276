"""The time and the memory that a plan takes, for a notebook and for one ten times as long.

Each is planned in a process of its own, whose data may not pass 1 GiB.
"""

import multiprocessing
import os
import resource
import sys
import time
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each thread's buffer would count against the cap
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import M, long
from support.cells import Shell

import memexplorer as mx

NOTEBOOKS = {
    "cells of scalars": (long.of_scalars, 100, 20 * M),
    "cells of arrays": (long.of_arrays, 100, 4 * M),
    "appends": (long.of_appends, 490, 20 * M),
}


def resident():
    """The most bytes that this process has had so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(name, times):
    make, count, budget = NOTEBOOKS[name]
    resource.setrlimit(resource.RLIMIT_DATA, (1024 * M, 1024 * M))
    Shell().restart(make(count * times))
    start, before = time.process_time(), resident()
    plan = mx.plan(budget)
    print(
        f"{count * times:,} {name}: {time.process_time() - start:.1f} s of CPU and "
        f"{(resident() - before) / M:.0f} MiB, for a plan from {plan.peak_before / M:.0f} to "
        f"{plan.peak_after / M:.1f} MiB"
    )


if __name__ == "__main__":
    for name in NOTEBOOKS:
        for times in (1, 10):
            process = multiprocessing.get_context("spawn").Process(
                None, measure, args=(name, times)
            )
            process.start()
            process.join()
