"""Code that has not run may ask for anything, and following it must stay small."""

import tracemalloc

import pytest
from support import M

import memexplorer as mx
from memexplorer.core.operands import Source
from memexplorer.rewrite.model.whole import cells as whole
from memexplorer.rewrite.plan.goal import Goal
from memexplorer.rewrite.plan.whole.planner import of_cells

pytestmark = pytest.mark.host
ELIFS = "k = 200\nif k == 0:\n    pass\n" + "".join(
    f"elif k == {n}:\n    y = x * {n}\n" for n in range(1, 220)
)


def planned(shell, later):
    shell.restart(["import math, numpy as np", "x = np.ones(2**20)"])
    record = mx.recording()._record
    cells = whole.of_history(record, shell.ipython.history_manager.input_hist_raw)
    tracemalloc.start()
    try:
        fix = of_cells(
            record, [*cells, whole.Cell(Source("code cell 3", later))], Goal(2**30)
        ).fix()
        return fix, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "later",
    [
        "z = [0] * 10**8\ny = x + 1",
        "z = list(range(10**8))\ny = x + 1",
        "z = 'ab' * 10**9\ny = x + 1",
        "k = math.factorial(10**7)\ny = x + 1",
        "k = 10 ** 10**9\ny = x + 1",
        "k = 3\nfor _ in range(40):\n    k = k * k\ny = x + 1",
        "for i in range(10**20):\n    y = x + 1\n    break",
        pytest.param(ELIFS, id="elifs", marks=pytest.mark.long),
    ],
)
def test_what_is_huge_is_not_computed(shell, later):
    fix, used = planned(shell, later)
    assert fix.peak_before // M == 16
    assert used < 32 * M


def test_a_long_chain_of_branches_is_followed(shell, monkeypatch):
    monkeypatch.setattr(tracemalloc, "start", lambda: None)  # it is slow on so deep a stack
    assert planned(shell, ELIFS)[0].peak_before // M == 16


@pytest.mark.parametrize("length", ["math.factorial(10**7) % 9", "len([0] * 10**8) ** 10**9"])
def test_a_length_that_is_too_costly_is_not_sized(shell, length):
    fix, _ = planned(shell, f"y = np.ones({length})")
    assert fix.fits(2**30) is None
