"""Ctrl-C at random moments, in a real kernel."""

import random
import time

import numpy as np
import pytest
from support import HAS_GPU, IN_FULL

from memexplorer.core.recorder import COMPILED

SIZE = 20_480
SETUP = """import itertools
%xmode minimal
ring = [None] * 8
def for_a_while():
    return itertools.takewhile((time.monotonic() + 10).__gt__, iter(time.monotonic, None))"""
STEP = f"ring[n % 8] = xp.ndarray({SIZE} * (n % 5 + 1), 'u1')"
LOOP = "print(flush=True)\nfor n, _ in enumerate(for_a_while(), 1):\n    "
CELLS = [
    f"n = 0\n{LOOP}{STEP}",
    f"%%gpumem\nn = 0\n{LOOP}{STEP}",
    # Here most of the time goes to our own code, so most interrupts land in it.
    f"%%gpumem\nn = 0\n{LOOP}with mx.track(limit='1GiB') as r:\n        {STEP}\n    repr(r)",
]


@pytest.mark.skipif(not COMPILED, reason="Python swallows Ctrl-C in the twin's finalizers")
def test_each_stops_the_cell_and_skews_nothing(xp, xp_kernel):
    if xp is not np and not HAS_GPU:
        pytest.skip("the stand-in runs Python inside CuPy's deallocators, which swallows Ctrl-C")
    kernel, rng, live = xp_kernel, random.Random(7), 0
    usage = f"mx.recording().reports[-1].{'host' if xp is np else 'gpu'}"

    def interrupt():
        time.sleep(rng.uniform(0, 0.03))
        kernel.manager.interrupt_kernel()

    kernel.run(SETUP)
    for attempt in range(1000 if IN_FULL else 24):
        result = kernel.attempt(CELLS[attempt % 3], on_print=interrupt)
        assert (result.errors, result.stderr) == (["KeyboardInterrupt"], "")
        before = live
        steps, live = kernel.get("n, sum(a.nbytes for a in ring if a is not None)")
        kept, count = kernel.get(f"{usage}.net_bytes, {usage}.count")
        assert kept == live - before
        assert count in (steps - 1, steps)
        assert kernel.get("len(mx.recording()._record.open)") == 0
    assert "limit off" in kernel.run("%xmode context\n%gpumem limit").text


@pytest.mark.host
def test_one_that_lands_as_a_block_ends_lifts_its_limit(kernel):
    # An operator gives Python no chance to see the signal, so `__exit__` is the first to.
    kernel.run("import _thread\nclass Slow:\n    __neg__ = staticmethod(_thread.interrupt_main)")
    stopped = kernel.attempt("with mx.track(limit='2MiB'):\n    -Slow()")
    assert stopped.errors == ["KeyboardInterrupt"]
    assert "limit off" in kernel.run("%gpumem limit").text
