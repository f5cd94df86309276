"""What recording costs on a GPU, beside CuPy's and PyTorch's recorders: ratios in one run."""

import argparse
import contextlib
import functools
import statistics
import time

import cupy as cp
from cupy.cuda import memory_hooks

import memexplorer as mx


def nested(depth, function):
    return nested(depth - 1, function) if depth else function()


def seconds(x, steps, recorder):
    """The loop under a recorder. Ours includes folding all its events into the report."""

    def loop():
        for _ in range(steps):
            z = x + x

    with recorder() as report:
        cp.cuda.Device().synchronize()
        start = time.perf_counter()
        nested(25, loop)
        if isinstance(report, mx.Report):
            assert report.gpu.count == steps
        cp.cuda.Device().synchronize()
        return time.perf_counter() - start


def compare(name, x, steps, recorder, pairs, plain=contextlib.nullcontext):
    ratios, bases = [], []
    seconds(x, steps, recorder)
    for pair in range(pairs):
        order = [plain, recorder][:: 1 if pair % 2 else -1]
        base, watched = [seconds(x, steps, each) for each in order][:: 1 if pair % 2 else -1]
        ratios.append(watched / base)
        bases.append(base / steps * 1e6)
    ratios.sort()
    reach = round(0.98 * pairs**0.5)  # the median's 95% interval, from order statistics
    low, high = ratios[max(pairs // 2 - reach, 0)], ratios[min(pairs // 2 + reach, pairs - 1)]
    figures = f"{statistics.median(ratios):6.3f}x  [{low:.3f}, {high:.3f}]  {pairs} pairs"
    print(f"{name:44}{figures}, {statistics.median(bases):.1f} us without", flush=True)


@contextlib.contextmanager
def torch_history():
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=100_000)
    yield
    torch.cuda.memory._record_memory_history(None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=61)
    pairs = parser.parse_args().pairs
    print(cp.cuda.runtime.getDeviceProperties(0)["name"].decode(), "with CuPy", cp.__version__)
    small = cp.ones(1000, "f4")
    spilling = functools.partial(mx.track, spill=True)
    for name, size, steps in (
        ("1,000 floats", 1000, 10_000),
        ("8 MiB", 2**21, 5000),
        ("64 MiB", 2**24, 2000),
    ):
        compare(
            f"{name}, spilling on, over recording",
            cp.ones(size, "f4"),
            steps,
            spilling,
            15,
            mx.track,
        )
    compare("1,000 floats, unwatched (noise)", small, 10_000, lambda: contextlib.nullcontext(), 31)
    compare("1,000 floats, memexplorer", small, 10_000, mx.track, pairs)
    compare("the same, 100,000 steps at a time", small, 100_000, mx.track, 15)
    compare("1 MiB, memexplorer", cp.ones(2**18, "f4"), 10_000, mx.track, pairs)
    compare("64 MiB, memexplorer", cp.ones(2**24, "f4"), 2000, mx.track, 15)
    with cp.cuda.Stream():
        compare("1,000 floats, on a stream of one's own", small, 10_000, mx.track, pairs)
    compare("1,000 floats, CuPy's LineProfileHook", small, 1000, memory_hooks.LineProfileHook, 7)
    try:
        import torch
    except ImportError:
        raise SystemExit("PyTorch is not installed, so its recorder was not timed") from None
    compare(
        "1,000 floats, PyTorch's recorder",
        torch.ones(1000, device="cuda"),
        10_000,
        torch_history,
        31,
    )
