"""After a failure, `report.plan(budget)` makes room for the rerun and keeps it in the budget."""

import numpy as np
import pytest
from support import HAS_GPU, M
from support.rerunning import Session

import memexplorer as mx

pytestmark = [
    pytest.mark.host,
    pytest.mark.skipif(HAS_GPU, reason="with a GPU, limits apply to it"),
]
DATA = "w = np.linspace(0, 1, 2**19).reshape(512, -1)"  # 4 MiB
# It fails with its third array of 4 MiB, and leaves the first two behind.
CELL = "p = np.sin(w)\nq = np.cos(w)\nr = p * q + p\ny = (r * r - q).sum(1)"


@pytest.fixture
def session(shell, monkeypatch):
    monkeypatch.setattr("memexplorer.actions.limits._card", lambda _: None)  # even with CuPy loaded
    yield Session(shell)
    mx.set_limit(None)


def follow(session, plan):
    """Returns the peak of the rerun, which must succeed."""
    session.follow(plan, failed=session.report.cell)
    return session.report.host.peak_bytes


@pytest.mark.parametrize("budget", [2**30, 9 * M, 2 * M])
def test_it_deletes_the_leftovers_and_meets_the_budget(session, budget):
    wanted = session.wanted([DATA, CELL], "y")
    session.start([DATA, CELL], limit=15 * M)
    plan = session.report.plan(budget)
    assert (plan.fits, plan.peak_after <= budget) == (True, True)
    assert plan.before.startswith("del p, q")
    assert follow(session, plan) <= budget
    np.testing.assert_allclose(session.look("y"), wanted)


@pytest.mark.parametrize(("budget", "is_edited"), [(None, False), (20 * M, False), (6 * M, True)])
def test_a_cell_that_room_would_cure_is_edited_only_for_the_budget(session, budget, is_edited):
    session.start([DATA, "head = np.ones(2**21)[:9]", f"{CELL}\nprint(head[0])"], limit=30 * M)
    plan = session.report.plan(budget)
    assert (plan.fits, bool(plan.edits), "head.copy()" in plan.before) == (
        True,
        is_edited,
        not is_edited,
    )
    assert follow(session, plan) <= (budget or 17 * M)


def test_a_budget_below_the_results_is_not_met(session):
    session.start([DATA, "y = np.exp(np.sin(w))"], limit=11 * M)
    report = session.report
    assert [report.plan(budget).fits for budget in (2 * M, 5 * M, None)] == [False, True, True]


def test_a_large_budget_does_not_lift_the_limit(session):
    session.start([DATA, "y = np.concatenate([w, w, w])"], limit=11 * M)
    assert session.report.plan("1 GiB").fits is False


@pytest.mark.parametrize("kind", ["reuse", "tile"])
def test_its_edits_are_of_the_given_kinds(session, kind):
    session.start([DATA, CELL], limit=19 * M)
    plan = session.report.plan(13 * M, kinds=kind)
    assert {step.kind for step in plan.steps} & {"reuse", "tile"} == {kind}
    assert follow(session, plan) <= 13 * M
