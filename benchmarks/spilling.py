"""Runs programs unedited under a share of their peak, with spilling, beside their plain runs.

    python benchmarks/spilling.py [--pause SECONDS] [--share 0.5 SCRIPT ...]

Without scripts it takes the sample notebooks, under a third. A script must leave its results in a
list named RESULT. Each run has a fresh process, and the timed ones have the card to themselves.
The clock starts after the imports, as spilling is turned on, so it includes getting every host
page. A pause in between stands for a user who has yet to run the next cell.
"""

import argparse
import contextlib
import hashlib
import io
import json
import multiprocessing
import os
import runpy
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pynvml

M = 2**20
PRELOADED = ["cupy", "cupyx.scipy.ndimage", "matplotlib.pyplot", "torch", "memexplorer.api.public"]


def digest(value):
    value = getattr(value, "variable", value)  # xarray's
    value = value.data if hasattr(value, "dims") else value
    array = np.asarray(value.get() if hasattr(value, "get") else value)
    return hashlib.sha1(array.tobytes()).hexdigest()


def is_small(array):
    return array.dtype != object and array.nbytes < M // 4


def card_bytes():
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used


def program(path):
    """What runs it, once its imports have run, and gives its results by name."""
    if path.suffix == ".py":
        os.chdir(path.parent)
        sys.path.insert(0, "")
        return lambda: dict(enumerate(runpy.run_path(path.name, run_name="__main__")["RESULT"]))
    cells = [c for c in json.loads(path.read_text())["cells"] if c["cell_type"] == "code"]
    imports, *rest = ("".join(cell["source"]) for cell in cells)
    exec(imports, names := {"__name__": "__main__"})

    def run():
        arrays = (np.ndarray, np.generic, sys.modules["cupy"].ndarray)
        for cell in rest:
            exec(cell, names)
        return {
            name: value
            for name, value in names.items()
            if type(value) is float or (isinstance(value, arrays) and is_small(value))
        }

    return run


def measured(path, limit=None, pause=0):
    import cupy as cp

    import memexplorer as mx
    from memexplorer.sources.spill import switch

    run = program(path)
    cp.cuda.runtime.memGetInfo()
    mx.set_limit(limit)
    mx.set_spill(bool(limit))
    time.sleep(pause)
    with mx.track() as report:
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            results = run()
        cp.cuda.Device().synchronize()
        found = {"seconds": (end := time.perf_counter()) - start, "end": end}
        found["results"] = {name: digest(value) for name, value in results.items()}
        if limit:
            share = switch.current().shares[0]
            pynvml.nvmlInit()
            found |= {"crossed": share.crossed, "outside": card_bytes() - share.ranges.on_card}
    return found | {"peak": report.gpu.peak_bytes, "spilled": report.gpu.spilled_bytes}


def afresh(function, *arguments):
    """Its answer, and the most that NVML saw on the card until its `end`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        future, seen = pool.submit(function, *arguments), [(0, 0)]
        while not future.done():
            seen.append((card_bytes(), time.perf_counter()))
            time.sleep(0.02)
        found = future.result()
    return found | {"card": max(size for size, when in seen if when <= found["end"])}


def bus():
    """Its speed in bytes a second, from a copy to pinned memory."""
    import cupy as cp
    import cupyx

    source, target = cp.zeros(256 * M, "u1"), cupyx.empty_pinned(256 * M, "u1")
    source.get(out=target)
    start = time.perf_counter()
    source.get(out=target)
    return {"speed": 256 * M / ((end := time.perf_counter()) - start), "end": end}


def compared(path, share, speed, pause=0):
    plain = afresh(measured, path)
    spilt = afresh(measured, path, limit := int(plain["peak"] * share), pause)
    differing = [name for name, x in plain["results"].items() if spilt["results"][name] != x]
    ratio = spilt["seconds"] / plain["seconds"]
    print(
        f"{path.parent.name if path.suffix == '.py' else path.stem:17}"
        f"peak {plain['peak'] / M:5.0f} ={spilt['peak'] / M:5.0f}  limit {limit / M:5.0f}  "
        f"card {(spilt['card'] - spilt['outside']) / M:5.0f}  host {spilt['spilled'] / M:5.0f} MiB "
        f"{plain['seconds']:5.2f} ->{spilt['seconds']:6.2f} s {ratio:5.2f}x  "
        f"bus {spilt['crossed'] / 1e9:5.1f} GB in {spilt['crossed'] / speed:5.2f} s  "
        + (f"DIFFERS in {differing}" if differing else f"{len(plain['results'])} identical"),
        flush=True,
    )
    return ratio


def prepare():
    os.environ["MPLBACKEND"] = "Agg"
    multiprocessing.set_forkserver_preload(PRELOADED)
    pynvml.nvmlInit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1 / 3)
    parser.add_argument("--pause", type=float, default=0)
    parser.add_argument("programs", nargs="*", type=lambda name: Path(name).resolve())
    arguments = parser.parse_args()
    paths = arguments.programs or sorted(Path(__file__).with_name("notebooks").glob("*.ipynb"))
    prepare()
    with ThreadPoolExecutor(8) as threads:  # compiles the kernels
        list(threads.map(lambda path: afresh(measured, path), paths))
    print(f"the bus takes {(speed := afresh(bus)['speed']) / 1e9:.0f} GB/s")
    ratios = [compared(path, arguments.share, speed, arguments.pause) for path in paths]
    print(f"median {statistics.median(ratios):.2f}x, slowest {max(ratios):.2f}x")
