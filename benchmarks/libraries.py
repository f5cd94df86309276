"""What recording adds to one small allocation and its free, in each library: pairs in one run.

Without a GPU they run on the tests' stand-in, whose own time is no GPU's. Only the difference
means anything there, and PyTorch's history, which is the stand-in's, is left out.
"""

import contextlib
import statistics
import time

from support import HAS_GPU, libraries

import memexplorer as mx

STEPS, PAIRS = 2000, 21


def microseconds(step, recorder):
    start = time.perf_counter()
    with recorder():
        for _ in range(STEPS):
            step()
    return (time.perf_counter() - start) / STEPS * 1e6


def compare(name, step, recorder=mx.track):
    microseconds(step, recorder)
    pairs = [
        (microseconds(step, contextlib.nullcontext), microseconds(step, recorder))
        for _ in range(PAIRS)
    ]
    more = statistics.median(watched - alone for alone, watched in pairs)
    ratio = statistics.median(watched / alone for alone, watched in pairs)
    base = statistics.median(pair[0] for pair in pairs)
    print(f"{name:32}{base:8.1f} us unwatched {more:+8.1f} us {ratio:6.2f}x", flush=True)


if __name__ == "__main__":
    cp = libraries.prepare()
    compare("CuPy, alone", lambda: cp.empty(1000, "f4"))

    import jax.numpy as jnp
    import rmm
    import torch
    from numba import cuda

    libraries.start_jax()
    rmm.reinitialize(pool_allocator=True, initial_pool_size=2**26)
    ones, tensor = jnp.ones(1000), torch.ones(1000, device="cuda")
    compare("CuPy", lambda: cp.empty(1000, "f4"))
    compare(
        "CuPy, under a shared limit", lambda: cp.empty(1000, "f4"), lambda: mx.track(limit="3GiB")
    )
    compare("the same, 1 MiB", lambda: cp.empty(2**18, "f4"), lambda: mx.track(limit="3GiB"))
    compare("RMM", lambda: rmm.DeviceBuffer(size=4000))
    compare("Numba", lambda: cuda.device_array(1000, "f4"))
    compare("JAX", lambda: ones + ones)
    if HAS_GPU:
        compare("PyTorch", lambda: tensor + tensor)
