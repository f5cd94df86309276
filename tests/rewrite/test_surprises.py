"""Plans for cells that have not run, when the calls in them take workspaces that nobody foresaw."""

import random

import pytest
from support import M

import memexplorer as mx
from memexplorer.core.operands import Source
from memexplorer.rewrite.model.whole import cells as whole
from memexplorer.rewrite.plan.whole.planner import of_cells
from memexplorer.views.claims import outlook

pytestmark = pytest.mark.standin  # where a sum has no workspace but the one that we give it
FIRST = "import cupy as xp"


def notebook(seed):
    """Large arrays come and go, and their sums stay."""
    rng, cells = random.Random(seed), ["a0 = xp.empty((512, 8192))"]
    for i in range(1, rng.randint(4, 7)):
        cells.append(f"a{i} = (a{rng.randrange(max(i - 2, 0), i)} * 2 + 1) * 3")
        for name in "ts":
            value = rng.choice([f"a{i}", f"(a{i} * a{i - 1})"])
            sums = f"{value}.reshape(-1, {2 ** rng.randint(5, 7)}).sum(axis=1)"
            cells.append(f"{name}{i} = {sums}{rng.choice(['', ' * 2', ' * 2 + 1'])}")
    return [*cells, f"total = {' + '.join(f's{j}[0]' for j in range(1, i + 1))}"]


def planned(shell, cells, budget):
    shell.restart([FIRST, "xp.zeros(1);"])
    record = mx.recording()._record
    ran = whole.of_history(record, shell.ipython.history_manager.input_hist_raw)
    later = [whole.Cell(Source(f"code cell {n}", cell)) for n, cell in enumerate(cells, 3)]
    fix = of_cells(record, [*ran, *later], budget).fix()
    shell.run("%unload_ext memexplorer")
    return fix, [fix.edits.get(cell.source, cell.source.text) for cell in [*ran, *later]]


def runs(cp, cells, budget, seed):
    """In a new pool, where a sum may take a workspace of up to 2 MiB before its result."""
    rng, pool = random.Random(seed), cp.cuda.MemoryPool()
    pool.set_limit(budget)
    names, own, has_run = {"xp": cp}, cp.ndarray.sum, True

    def total(array, axis):
        workspace = pool.malloc(int(2 ** rng.uniform(14, 21))) if rng.random() < 0.7 else None
        workspace = rng.choice([workspace, None])
        return own(array, axis)

    with cp.cuda.using_allocator(pool.malloc), pytest.MonkeyPatch.context() as patch:
        patch.setattr(cp.ndarray, "sum", total, raising=False)
        patch.setattr(cp, "get_default_memory_pool", lambda: pool)
        try:
            exec("\n".join(cells), names)
        except MemoryError:
            has_run = False
    names.clear()
    pool.free_all_blocks()
    return has_run


def failures(cp, cells, budget):
    return sum(not runs(cp, cells, budget, seed) for seed in range(20))


@pytest.mark.long
def test_releases_are_placed_for_other_workspaces_too(shell, cp, monkeypatch):
    cells, budget = notebook(13), 152 * M
    fix, careful = planned(shell, cells, budget)
    assert outlook(fix, budget) == ["It fits in 152 MiB."]
    assert failures(cp, careful, budget) == 0
    monkeypatch.setattr("memexplorer.rewrite.plan.whole.surprises._WAYS", 0)
    assert failures(cp, planned(shell, cells, budget)[1], budget) > 0


@pytest.mark.long
def test_what_a_workspace_can_still_break_is_not_promised(shell, cp):
    fix, cells = planned(shell, notebook(0), budget := 108 * M)
    assert outlook(fix, budget)[0] == "It may fit in 108 MiB."
    assert 0 < failures(cp, cells, budget) < 10
