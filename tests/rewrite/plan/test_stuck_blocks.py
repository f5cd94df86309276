"""A plan runs under its limit where arrays sit idle or free blocks get stuck, by spilling."""

import random

import pytest
from support import M
from support.whole import with_limit

import memexplorer as mx
from memexplorer.core.operands import Source
from memexplorer.rewrite.model.whole import cells as whole
from memexplorer.rewrite.plan.goal import Goal
from memexplorer.rewrite.plan.whole.planner import of_cells

pytestmark = [pytest.mark.cupy, pytest.mark.usefixtures("card")]
START = "import cupy as xp\nM = 2**20"
RELEASE = "xp.get_default_memory_pool().free_all_blocks()"
BUSY = "\n".join(f"{name} = xp.ones(2 * M)" for name in "abcde")
# Each has its budget in MiB, and its cells.
NOTEBOOKS = {
    "an idle array": (
        44,
        ["a = xp.ones(4 * M)", "b = xp.zeros(4 * M)\nb.fill(2)\nprint(len(b))", "print(len(a))"],
    ),
    "an idle array among busy ones": (
        5 * 16 + 40 + 8,
        [
            f"{BUSY}\nidle = xp.ones(2 * M)\nprint(len(idle))",
            "print(len(xp.ones(5 * M)), len([a, b, c, d, e]))",
            "for each in (idle, a, b, c, d, e):\n    print(len(each))",
        ],
    ),
    # `small` is cut from the block of `a`, and the rest of that is too short for `b`.
    "a block that is cut": (
        60,
        [
            "a = xp.zeros(5 * M)\na.fill(1)",
            "small = xp.zeros(3 * M)",
            "b = xp.zeros(4 * M)\nsmall.fill(1)",
        ],
    ),
    "a release before the del": (
        60,
        [
            f"a = xp.zeros(5 * M)\n{RELEASE}\ndel a",
            "small = xp.zeros(3 * M)",
            "b = xp.zeros(4 * M)\nsmall.fill(1)",
        ],
    ),
    # `a` is cut from a block of 64 MiB, and `small` from the rest, which it then pins.
    "a tiny array": (
        70,
        [
            "def make():\n    xp.zeros(8 * M)\n    return xp.zeros(4 * M), xp.zeros(9)",
            "a, small = make()\na.fill(1)",
            "b = xp.zeros(8 * M + M // 4)",
            "b.fill(1)\nsmall.fill(1)",
        ],
    ),
    # `small` is cut from a block of 40 MiB, and the rest of that is too short for the result.
    "a local": (
        60,
        [
            "def make():\n    xp.zeros(5 * M)\n    small = xp.zeros(M)\n    small.fill(1)\n"
            "    return xp.zeros(6 * M)",
            "b = make()",
            "b.fill(1)",
        ],
    ),
}


def edited(plan, counts, cells):
    return [plan.edits.get(count, cell) for count, cell in zip(counts, cells, strict=True)]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs_with_spilling_and_is_not_said_to_fit_without(shell, name):
    budget, cells = NOTEBOOKS[name][0] * M, [START, *NOTEBOOKS[name][1]]
    counts = shell.restart(cells)
    plan, without = mx.plan(budget), mx.plan(budget, kinds=["delete", "reuse"])
    assert (plan.fits, plan.steps[-1].kind, without.fits) == (True, "spill", False)
    assert not plan._planner.scope.faults
    with pytest.raises(MemoryError):
        with_limit(shell, edited(without, counts, cells), budget)
    with_limit(shell, edited(plan, counts, cells), budget)


def test_a_release_after_the_del_makes_spilling_needless(shell):
    first = f"a = xp.zeros(5 * M)\ndel a\n{RELEASE}"
    shell.restart(cells := [START, first, *NOTEBOOKS["a block that is cut"][1][1:]])
    plan = mx.plan(60 * M)
    assert (plan.fits, plan.steps) == (True, [])
    with_limit(shell, cells, 60 * M)


def test_an_idle_array_is_whole_after_spilling(shell):
    making = "import numpy as np\na = xp.empty(4 * M)\na.set(np.arange(4.0 * M))"
    busy = "b = xp.zeros(4 * M)\nb.fill(2)\nprint(len(b))"
    counts = shell.restart(cells := [START, making, busy, "last = a.get()[-1]"])
    with_limit(shell, edited(mx.plan(40 * M), counts, cells), 40 * M)
    assert shell.names["last"] == 4 * M - 1


def with_sums(seed):
    """Returns cells in which large arrays come and go, and their sums stay."""
    rng, cells = random.Random(seed), ["a0 = xp.empty((512, 8192))"]
    for i in range(1, rng.randint(4, 7)):
        cells.append(f"a{i} = (a{rng.randrange(max(i - 2, 0), i)} * 2 + 1) * 3")
        for name in "ts":
            value = rng.choice([f"a{i}", f"(a{i} * a{i - 1})"])
            sums = f"{value}.reshape(-1, {2 ** rng.randint(5, 7)}).sum(axis=1)"
            cells.append(f"{name}{i} = {sums}{rng.choice(['', ' * 2', ' * 2 + 1'])}")
    return [*cells, f"total = {' + '.join(f's{j}[0]' for j in range(1, i + 1))}"]


@pytest.mark.long
@pytest.mark.standin  # where a sum has no workspace but the one that we give it
@pytest.mark.parametrize(
    ("seed", "budget", "spills"), [(13, 152, True), (0, 108, True), (0, 400, False)]
)
def test_cells_that_have_not_run_may_take_unforeseen_workspaces(
    shell, cp, monkeypatch, seed, budget, spills
):
    def total(array, axis):
        workspace = cp.cuda.alloc(int(2 ** rng.uniform(14, 21))) if rng.random() < 0.7 else None
        workspace = rng.choice([workspace, None])
        return own(array, axis)

    shell.restart([START, "xp.zeros(1);"])
    record = mx.recording()._record
    cells = whole.of_history(record, shell.ipython.history_manager.input_hist_raw)
    cells += [whole.Cell(Source(f"code cell {n}", c)) for n, c in enumerate(with_sums(seed), 3)]
    fix = of_cells(record, cells, Goal(budget * M)).fix()
    assert (fix.fits(budget * M), bool(fix.spill)) == (True, spills)
    rng, own = random.Random(seed), cp.ndarray.sum
    monkeypatch.setattr(cp.ndarray, "sum", total, raising=False)
    for _ in range(3):
        with_limit(shell, [fix.edits.get(c.source, c.source.text) for c in cells], budget * M)
