"""Generated notebooks, planned as a whole: they show and leave the same, or else fail aloud.

MEMEXPLORER_WHOLE sets how many; `make test-long` runs the full number.
"""

import os
from collections import Counter

import numpy as np
import pytest
from support.cells import assert_same
from support.whole import generate, of_many_sizes, outcome, with_limit

import memexplorer as mx

PARTS = int(os.getenv("MEMEXPLORER_PARTS", "1"))
COUNT = int(os.getenv("MEMEXPLORER_WHOLE", "4")) // PARTS
FIRST = int(os.getenv("MEMEXPLORER_SEED", "0"))


def compare(old, new, removes):
    assert old[1] == new[1]
    assert_same(old[0], new[0], removes, may_add=True)


def check(written, cells, removes, xp, tally):
    compare(outcome(written.cells, xp), outcome(cells, xp), removes)
    for edit in (edit for edit in written.later_inputs if edit[0] in cells[0]):
        try:
            before = outcome([written.cells[0].replace(*edit), *written.cells[1:]], xp)
        except Exception:
            continue
        try:
            after = outcome([cells[0].replace(*edit), *cells[1:]], xp)
        except Exception:
            tally["failed aloud"] += 1
            continue
        compare(before, after, removes)
        tally["right on other inputs"] += 1


def run(shell, xp, part):
    tally, failures = Counter(), []
    for seed in range(FIRST + part * COUNT, FIRST + (part + 1) * COUNT):
        written = generate(seed)
        try:
            outcome(written.cells, xp)
        except Exception:  # such as a float written into integers
            continue
        counts = shell.restart([f"import {xp.__name__} as xp", *written.cells])[1:]
        plan = mx.plan([None, mx.plan(2**40).peak_before // 2, 1][seed % 3])
        tally.update({step.kind for step in plan.steps}, notebooks=1, plans=bool(plan.edits))
        cells = [plan.edits.get(n, cell) for n, cell in zip(counts, written.cells, strict=True)]
        try:
            assert plan._planner.scope.faults == []
            if plan.edits:
                assert plan.verify().ok, plan.verify().reason
                check(written, cells, plan.removes, xp, tally)
        except Exception as error:
            failures.append(f"seed {seed}: {error!r:.1500}\n{plan.diff}")
    print(dict(tally))
    assert not failures, "\n\n".join(failures[:4])
    assert tally["plans"] * 2 >= tally["notebooks"] >= COUNT * 0.7
    assert tally["right on other inputs"] > 0


@pytest.mark.host
@pytest.mark.parametrize("part", range(PARTS))
def test_numpy(shell, part):
    run(shell, np, part)


@pytest.mark.cupy
@pytest.mark.parametrize("part", range(PARTS))
def test_what_is_said_to_fit_runs_under_that_limit(card, shell, part):
    fitted = 0
    for seed in range(FIRST + part * COUNT, FIRST + (part + 1) * COUNT):
        counts = shell.restart(cells := of_many_sizes(seed))
        budget = int(mx.plan(2**40).peak_before * (0.9, 0.75, 0.6)[seed % 3])
        plan = mx.plan(budget)
        assert plan._planner.scope.faults == []
        if plan.fits:
            edited = [plan.edits.get(n, cell) for n, cell in zip(counts, cells, strict=True)]
            with_limit(shell, edited, budget)
            fitted += 1
    print(f"{fitted} of {COUNT} were said to fit")
    assert fitted * 2 > COUNT


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(PARTS))
def test_gpu(shell, cp, part):
    run(shell, cp, part)
