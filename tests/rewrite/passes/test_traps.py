"""Rewrites that must not happen. Each cell has waste elsewhere, so something is always offered."""

import numpy as np
import pytest
from support.cells import plans_by_pass

from memexplorer.rewrite.plan.goal import Goal
from memexplorer.views.obstacles import told

ELSEWHERE = "\nprint()\nother = cp.exp(cp.sin(w))"
TRAPS = {
    "scalar arithmetic": ("y = cp.sin(x) * (1 - a) + n * n", ""),
    "small integers": ("y = cp.sin(u * 0.1) + 1", "u = make(2**18, dtype='u1')"),
    "masks": ("y = (x > 1) * a + (z > 1) * n", ""),
    "whole reduction": ("y = cp.exp(x / cp.sum(cp.sin(x) * z))", ""),
    "a global": ("def f(v):\n    return cp.exp(cp.sin(v)) * a\ny = f(x)\na = 3.0\ny2 = f(x)", ""),
    "shapes": ("small = cp.sin(w[:1]) * 2\ny = cp.exp(w * small)\nkept = [small]", ""),
    "its input": ("def f(v):\n    t = cp.exp(cp.sin(v))\n    return v, t\np, q = f(x)", ""),
    "respelling": ("fma = 2**x + abs(z) * np.exp(x) - x.mean()", ""),
    "another name": ("t = cp.sin(x)\nsame = t\ny = cp.exp(t * 2)", ""),
    "a view": ("t = cp.sin(x)\nhead = t[:9]\ny = cp.exp(t * 2)", ""),
    "a list": ("t = cp.sin(x)\nbox = [t]\ny = cp.exp(t * 2)", ""),
    "an argument": ("def f(v):\n    v = cp.exp(cp.sin(v))\n    return v\ny = f(x)", ""),
    "its own operand": ("t = cp.sin(w)\nt /= abs(t).sum(1, keepdims=True)", ""),
    "wider": ("y = cp.exp(cp.sin(x)) * d", "d = make(2**18, dtype='f8')"),
    "wider next time": ("y = cp.sin(x) * 2 + z\nz = cp.exp(cp.sin(z)) + d", "d = x.astype('f8')"),
    "broadcast": ("y = cp.exp(cp.sin(w[:1]) + w)", ""),
    "shifted": ("x[1:] = cp.sin(x[:-1] * 2) + 1", ""),
    "matmul": ("t = cp.sin(w)\ny = cp.tanh(t @ w)", ""),
    "a scalar's name": ("k = 3.0\nk = cp.exp(cp.sin(x)) * k", ""),
    "read later": ("t = cp.sin(x)\ny = cp.exp(t + 1)\nprint(end='')\nlast = t[0]", ""),
    "read by a function": (
        "t = cp.sin(x)\ny = cp.exp(t + 1)\nlast = peek()\nt = z",
        "def peek(): return t[:1].copy()",
    ),
    "read after an error": (
        "try:\n    t = cp.sin(x)\n    y = cp.exp(t + 1)\n    int('')\n    t = z\n"
        "except ValueError:\n    pass\nlast = t[:1]",
        "",
    ),
    "read next time round": (
        "t = x\nfor _ in range(2):\n    y = t.copy()\n    t = cp.sin(y)\n    v = t * 2 + 1",
        "",
    ),
    "the last good value": (
        "state = x\ntry:\n    for i in range(3):\n        state = cp.exp(cp.sin(z)) * solve(i)\n"
        "except ZeroDivisionError:\n    pass",
        "def solve(i): return 1 / (2 - i)",
    ),
    "random": (
        "cp.random.seed(1)\ny = cp.exp(cp.random.random(2**18) - cp.sin(cp.random.random(2**18)))",
        "",
    ),
    "effects": (
        "y = cp.exp(cp.sin(noisy(x))) + noisy(z)",
        "calls = []\ndef noisy(v): calls.append(v.size); return v",
    ),
    "a callee in a variable": (
        "p, q = loss(x, z, cp.mean), loss(x, z, cp.sum)",
        "def loss(x, y, agg): return agg((x - y) ** 2 * cp.exp(y))",
    ),
    "a number for an array": (
        "p, q = f(0.5), f(x)",
        "def f(x): return 1 / (1 + cp.exp(-x)) + cp.sin(x) * cp.cos(x)",
    ),
    "a broadcast row": (
        "p, q = f(w, w[:1]), f(w[:1], w)",
        "def f(p, q): return cp.exp(cp.sin(p) * q) + cp.cos(p)",
    ),
    "an overlapping target": (
        "f(z, x)\nf(x, x[::-1])",
        "def f(out, v): out[...] = cp.sin(v) * 2 + cp.cos(v)",
    ),
    "NumPy's max": ("y = cp.sum((x - z) ** 2 * x)", "from numpy import *\nfrom numpy import max"),
    "the user's names": ("y = cp.sum((x - z) ** 2 * x)", "part = rows = start = total = i = 7"),
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_is_avoided(case, name):
    cell, setup = TRAPS[name]
    made = case(cell + ELSEWHERE, setup)
    found = made.each_pass()
    made.fix()
    assert found
    for _, text in found:
        fused = "".join(part.split("\n\n")[0] for part in text.split("@cp.fuse()")[1:])
        for word in ("1 - a", "n * n", "cp.sum", ".mean", "2**", "np.", ".random"):
            assert word not in fused


@pytest.mark.parametrize(
    "reader",
    [
        "kept = t",
        "def peek(): return t\nkept = peek()",
        "kept = eval('t')",
        "kept = globals()['t']",
        "@(lambda f, v=t: f)\ndef g(): pass",
        "%time kept = t",
        "%pinfo t",
    ],
)
def test_a_name_that_another_cell_reads_stays(case, reader):
    cell = "t = cp.exp(x) + z\nu = t * 2\ny = cp.sin(u) + cp.cos(z) * x"
    assert case(cell).fix().removes == ["t", "u"]
    assert case(cell, after=[reader]).fix().removes == ["u"]


def test_a_function_of_a_file_reads_the_notebook(case, tmp_path):
    (tmp_path / "peek.py").write_text("def peek(): return t")
    made = case("t = cp.exp(x) + z\ny = cp.sin(t * 2) * cp.cos(t)", f"%run -i {tmp_path}/peek.py")
    assert "t" not in made.fix().removes
    assert made.edits


def test_a_conjugate_may_be_its_operand_later(case):
    made = case("y = f(x + 1j * z)", "def f(z): return z.conj() * z + cp.sin(z) * cp.cos(z)")
    assert made.fix().changes
    made.then("v = f(x)")


def test_a_magnitude_may_be_of_complex_numbers_later(case):
    made = case("y = f(x)", "def f(v): return cp.abs(v * 2)")
    assert made.fix("reuse").changes
    assert made.then("v = f(z)")
    assert not made.then("v = f(x + 1j * z)")


def test_a_target_may_overlap_an_input_later(case):
    made = case("f(z, x)", "def f(out, v): out[...] = cp.sin(v) * 2 + cp.cos(v)")
    assert made.fix().peak_after <= 2**19
    assert made.on("x, z = z, x")
    assert not made.on("z = x[::-1]")
    made.then("f(x, x[::-1])")


@pytest.mark.parametrize("last", ["y = cp.exp(cp.sin(x))", "cp.exp(cp.sin(x)) * cp.cos(z)", "y;"])
def test_a_cell_displays_what_it_did(case, last):
    made = case(f"y = cp.exp(cp.sin(z)) * cp.cos(x)\n{last}")
    assert made.each_pass()
    assert made.fix().changes


@pytest.mark.host
@pytest.mark.parametrize("xp", [np])
def test_a_long_single_precision_sum_is_not_reordered(case):
    made = case("y = (p * p + p).mean(axis=0)", "p = make(2**20, 3)")
    fix = made.fix("tile")
    assert (fix.changes, "round differently" in told(fix.obstacles, 9)) == ([], True)


IMPOSTORS = """import pandas as pd, scipy.sparse
class Fake: abs = np.sort
class Duck(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, data): self.data = data
    def __getattr__(self, name): return getattr(self.data, name)
    def __array_ufunc__(self, ufunc, method, *args):
        return Duck(ufunc(*(arg.data if isinstance(arg, Duck) else arg for arg in args)))
"""


@pytest.mark.host
@pytest.mark.parametrize("xp", [np])
@pytest.mark.parametrize(
    "thing",
    [
        "x",
        "pd.Series(x)",
        "np.ma.masked_less(x, 1)",
        "np.matrix(w)",
        "scipy.sparse.csr_matrix(w)",
        "Duck(x)",
        "x.view(type('Subclass', (np.ndarray,), {}))",
        "x; cp = Fake",
        "pd.DataFrame({'a': x})['a']",
    ],
)
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_other_types_are_left_alone(case, thing):
    report = case("y = cp.abs(cp.abs(v * v) * 2)", f"{IMPOSTORS}v = {thing}").report
    assert any(plans_by_pass(report)) == bool(report.plan().edits) == (thing == "x")


@pytest.mark.host
@pytest.mark.parametrize("xp", [np])
def test_a_name_in_a_query_is_read(case):
    cell = "t = cp.sin(x)\nu = cp.cos(t)\ny = cp.exp(u)"
    frame = "import pandas as pd\ndf = pd.DataFrame({'a': x})"
    report = case(cell, frame, after=["rows = df.query('a > @t')"]).report
    assert report.plan().removes == ["u"]


def test_no_choice_overwrites_what_a_loop_has_kept(case, xp):
    made = case("seen = []\nfor _ in range(12):\n    x = x + 1\n    seen.append(x)")
    choices = made.scope.best(Goal()).priced.values()
    assert [change.kind for change in choices] == ([] if xp is np else ["history"])
    assert all("x = x + 1" in lines.code for change in choices for lines in change.extra)
