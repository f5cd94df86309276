"""Cells that are one small step from a hazard, and must still get their plan."""

import pytest
from support.promise import DATA

pytestmark = pytest.mark.host
SUM = "t = (a * b[0]).sum(axis=1)"
FORWARD = """def forward(x):
    total = np.zeros_like(x)
    h = np.tanh(x)
    total += h
    return np.exp(-h) * 2 + 1, total"""
NEIGHBOURS = {
    "signed terms that do not cancel": (["w = b[0] - 1", "t = (a * w).sum(axis=1)"], "a @ w"),
    "positive weights after a sum": ([SUM, "t = np.exp(c[:8, :512]) @ t"], "a @ b[0]"),
    "a scale after a sum": ([SUM, "t = t * (c[:, 0] - 1)"], "a @ b[0]"),
    "a function's own total": ([FORWARD, "t = forward(a)"], "out=h"),
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_a_neighbour_keeps_its_step(promise, name):
    cells, step = NEIGHBOURS[name]
    offers = promise.kept([DATA, *cells], "t", routes=["cell"])
    assert any(step in offer.plan.diff for offer in offers)


def test_a_sum_whose_terms_cancel_is_a_choice(shell):
    stamps = "import numpy as np\nT = 1.7e12 + np.random.default_rng(5).normal(0, 30, (1024, 1024))"
    setup = f"{stamps}\ntrend = np.linspace(-1, 1, 1024)"
    plan = shell.measure(setup, "drift = (T * trend).sum(axis=1)").plan()
    assert "T @ trend" not in plan.diff
    (choice,) = (step for step in plan.choices if "cancel" in step.message)
    taken = plan.taking(choice)
    assert "T @ trend" in taken.diff
    assert taken.verify().ok


@pytest.mark.parametrize(
    ("setup", "cell", "is_taken"),
    [
        ("y = x + 1", "t = 3 * A @ x + y", True),
        ("y = -(3 * A @ x)", "t = 3 * A @ x + y", False),
        ("y = x + 1", "t = 3 * A @ x + y\ndel y", False),
        ("y = x + 1", "for _ in range(2):\n    t = 3 * A @ x + y", False),
    ],
    ids=["adds up", "cancels", "is gone", "runs twice"],
)
def test_an_addition_after_a_sum_is_judged_on_the_live_arrays(shell, setup, cell, is_taken):
    data = "import numpy as np\nA = np.random.default_rng(5).random((1024, 1024))\nx = A[0].copy()"
    plan = shell.measure(f"{data}\n{setup}", cell).plan(kinds=["algebra"])
    assert ("3 * (A @ x)" in plan.diff) == is_taken
