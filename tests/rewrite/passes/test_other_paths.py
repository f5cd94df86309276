"""Code that did one thing when it was measured, and does another on later inputs."""

import numpy as np
import pytest
from support.cells import execute

pytestmark = pytest.mark.host
WAVES = "def f(v, terms):\n    return sum(p * cp.sin(q * v) * cp.cos(v) for p, q in terms)"
STEPS = """def f(v, count, watch):
    seen = []
    u = v * 2
    for i in range(count):
        u = cp.sin(u) * 0.9 + 1
        {}
    return u, seen
def keep(u, seen): return seen.append(u)"""
FIELD = "d = cp.sin(w) * cp.cos(w)\n"
# For each: an earlier cell, the measured one, and what changes between them later.
CASES = {
    "an iterator": ("", "t = zip([1, 2], [3, 4])\ny = sum(p * cp.sin(q * x) for p, q in t)", ""),
    "an iterator passed on": (WAVES, "y = f(x, ((k, 2) for k in range(3)))", ""),
    "an iterator later": (WAVES + "\nt = [(1, 2), (3, 4)]", "y = f(x, t)", "t = iter(t)"),
    "a list made between": ("", FIELD + "y = []\ny.append(d.sum(1))\ny = y, (d * d).sum(1)", ""),
    "a late test": (STEPS.format("if i == 7 and keep(u, seen): break"), "y = f(x, 20, 0)", ""),
    "a skipped test": (STEPS.format("if watch and keep(u, seen): break"), "y = f(x, 3, n)", "n=1"),
    "a callback": (
        STEPS.format("watch(u, seen)") + "\ng = lambda *_: 0",
        "y = f(x, 3, g)",
        "g=keep",
    ),
    "an element": (STEPS.format("seen.append(u[0])"), "y = f(x, 3, 0)", "x = w"),
    "a default": ("s = 2.0", FIELD + "y = (cp.exp(d) / (s or d.max())).sum(1)", "s = None"),
    "a flag": ("", FIELD + "y = (cp.exp(d) / (d.max() if n else 1)).sum(1)", "n = 1"),
    "no turns": ("", FIELD + "for _ in range(n): d = d - d.mean(0)\ny = cp.exp(d).sum(1)", "n = 1"),
    "no copy": ("", "y = cp.exp(cp.sin(x.astype(float, copy=False)))", "x = x.astype(float)"),
    "an index": ("i = cp.arange(2**18)", "t = x[i]\nt = cp.exp(cp.sin(t))", "i = slice(None)"),
    "a last axis": ("", "y = cp.sin(cp.roll(w, 1, -2)) * cp.cos(w) - w", "w = make(3, 64, 64)"),
    "a flat roll": ("", "y = (cp.sin(cp.roll(w, (1, 1))) * cp.cos(w)).sum(1)", ""),
    "complex": ("", "y = cp.std(cp.exp(a * x) * cp.cos(x))", "a = 2j"),
    "a column": ("w = make(8, 2**15)", "y = (cp.sin(w * a) * cp.cos(w)).sum()", "a = make(8, 1)"),
    "indices": ("m = x > 1", "y = (cp.sin(x[m]) * cp.cos(z[m])).mean()", "m = m.astype(int)"),
    "masks": ("", "y = (x * z) @ (x * x * z)", "x, z = x > 1, z > 1"),
    "a bound method": ("", "t = cp.sin(w)\ng = t.sum\nt = cp.exp(t) * 2 + 1\ny = g()", ""),
}


@pytest.fixture
def xp():
    return np


@pytest.mark.parametrize("kinds", [(), ("tile",), ("reuse",)], ids=["all", "tile", "reuse"])
@pytest.mark.parametrize("name", CASES)
def test_it_is_right_or_fails_aloud(case, name, kinds):
    setup, cell, later = CASES[name]
    made = case(cell, f"n = 0\n{setup}", "pass")
    made.fix(*kinds)
    made.cells[2] = made.notebook.cells[2] = later
    assert made.on("") or later


def test_a_name_that_is_said_to_stay_outlasts_a_caught_error(case):
    body = ["u = cp.cumsum(x)", "t = cp.cumsum(u)", "y = cp.cumsum(t)", "int('x' * (a > 1) or 0)"]
    made = case("\n    ".join(["try:", *body, "u = z"]) + "\nexcept ValueError:\n    pass")
    made.fix("release")
    assert "u" in execute([made.cells[0] + "a = 2", *made.edited(made.edits)[1:]], cp=made.runner)


@pytest.mark.parametrize("xp", [pytest.param("numpy", marks=pytest.mark.host)], indirect=True)
@pytest.mark.parametrize(
    "cell",
    [
        "items = []\nfor i in range(9):\n    items.append(x * i)\ny = cp.stack(items).mean(axis=0)",
        "y = cp.stack([x * i for i in range(9)]).mean(axis=0)",
    ],
)
def test_a_running_total_refuses_masked_arrays(case, xp, cell):
    made = case(cell)
    made.fix("lists")
    assert "stack" not in made.code
    assert (made.on("x = z"), made.on("x = np.ma.masked_less(x, 1)")) == (True, False)
