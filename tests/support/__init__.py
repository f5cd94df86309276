"""What the tests share: a stand-in for CUDA, a kernel driver and a browser driver."""

import ctypes
import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
M = 2**20
IN_FULL = bool(os.getenv("MEMEXPLORER_FULL"))  # `make test-long` repeats each stress far more often
# On a busy machine the check can time a fix as slower, and a search or a sizing can stop early.
PATIENCE = {("rewrite.plan.outcome", "SLOWEST"): 100, ("diagnose.findings", "_CARD_SECONDS"): 60}
PATIENCE[("diagnose.naming", "_SECONDS")] = 60
_SIZING = ("_SLOW", "_LONGEST", "_MOST_SECONDS")
PATIENCE |= {("rewrite.verify.sizing", name): 60 for name in _SIZING}
UNTIMED = "; ".join(
    f"__import__('importlib').import_module('memexplorer.{module}').{name} = {value}"
    for (module, name), value in PATIENCE.items()
)
# Spares the collector, and our searches, all that a kernel has imported.
FREEZE = "__import__('gc').collect(); __import__('gc').freeze()"


def _has_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


HAS_GPU = _has_driver()


def import_cupy():
    """The real CuPy: on the GPU if there is one, or else on the stand-in."""
    if not HAS_GPU:
        from . import standin

        standin.install()
    import cupy

    if not HAS_GPU:
        standin.skip_compiling(cupy)
    return cupy
