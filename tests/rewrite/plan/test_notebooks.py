"""Generated notebooks: a plan leaves their results, and on other inputs is right or fails aloud.

MEMEXPLORER_CELLS sets how many; `make test-long` runs the full number.
"""

import os
from collections import Counter

import numpy as np
import pytest
from support.cells import Notebook, assert_same, execute
from support.notebooks import generate

from memexplorer.rewrite.model.prices import TIME
from memexplorer.rewrite.plan.goal import Goal
from memexplorer.rewrite.plan.recent import scope_of

PARTS = int(os.getenv("MEMEXPLORER_PARTS", "2"))
COUNT = int(os.getenv("MEMEXPLORER_CELLS", "6")) // PARTS
FIRST = int(os.getenv("MEMEXPLORER_SEED", "0"))


def check(written, cells, removes, xp, tally):
    again = written.measured
    for order in (range(len(cells)), [*range(again + 1), *range(again, len(cells))]):
        old, new = ([version[i] for i in order] for version in (written.cells, cells))
        before = execute(old, xp=xp)
        try:
            after = execute(new, xp=xp)
        except AssertionError:
            assert len(order) > len(cells)  # a first run may leave a second one other inputs
        else:
            assert_same(before, after, removes)
    for inputs in written.later_inputs:
        try:
            before = execute([inputs, *written.cells[1:]], xp=xp)
        except Exception:
            continue
        try:
            after = execute([inputs, *cells[1:]], xp=xp)
        except Exception:
            tally["failed aloud"] += 1
            continue
        try:
            assert_same(before, after, removes)
        except AssertionError as error:
            error.add_note(f"after {inputs.splitlines()[-1]}")
            raise
        tally["right on other inputs"] += 1


def run(shell, xp, runner, part, plan_of):
    tally, failures = Counter(), []
    for seed in range(FIRST + part * COUNT, FIRST + (part + 1) * COUNT):
        written = generate(seed)
        try:
            execute(written.cells, xp=runner)
        except Exception:  # such as a float written into integers
            continue
        setup = f"import {xp.__name__} as xp\n"
        notebook = Notebook(shell, [setup + written.cells[0], *written.cells[1:]], written.measured)
        edits, removes = plan_of(notebook.report, seed)
        tally.update(notebooks=1, plans=bool(edits))
        cells = [written.cells[0], *notebook.edited(edits)[1:]]
        try:
            assert notebook.faults == []
            if edits:
                check(written, cells, removes, runner, tally)
        except Exception as error:
            notes = "\n".join(getattr(error, "__notes__", ()))
            failures.append(f"seed {seed}: {error!r:.900}\n{notes}\n" + "\n----\n".join(cells[2:]))
    print(dict(tally))
    assert not failures, "\n\n".join(failures[:4])
    assert tally["plans"] * 2 >= tally["notebooks"] >= COUNT * 0.7
    assert tally["right on other inputs"] >= tally["plans"] / 2


def checked(report, seed):
    """Arrays this small are worth tiles only with a budget, so every other notebook has one."""
    plan = report.plan(1 if seed % 2 else None)
    assert not plan.edits or plan.verify().ok, (seed, plan.verify().reason)
    return plan.edits, plan.removes


def unchecked(report, seed):
    fix = scope_of(report._record, report._span).best(Goal(prices=frozenset([TIME] * (seed % 2))))
    return {source.cell: text for source, text in fix.edits.items()}, fix.removes


@pytest.mark.host
@pytest.mark.parametrize("part", range(PARTS))
def test_numpy(shell, part):
    run(shell, np, np, part, checked)


@pytest.mark.host
@pytest.mark.parametrize("part", range(PARTS))
def test_plans_are_right_before_they_are_checked(shell, part):
    run(shell, np, np, part + PARTS, unchecked)


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(PARTS))
def test_gpu(shell, cp, part):
    run(shell, cp, cp, part, checked)
