"""The graph of some code, replayed, gives the peak that the recorder saw."""

import numpy as np
import pytest
from support import M

from memexplorer.rewrite.plan.recent import scope_of

CELLS = {
    "a chain": "y = 2 * (cp.sin(x) + 1)",
    "named steps": "s = cp.sin(x)\nc = cp.cos(x)\ny = (s + c) * 2",
    "views": "t = (x * 2)[::2].real\nu = cp.asarray(t).conj()\ny = u.reshape(2, -1).T + 1",
    "a loop": "u = x\nfor _ in range(50):\n    u = u * 0.5 + z",
    "a list that grows": "rows = []\nfor i in range(9):\n    rows.append(x * i)",
    "a comprehension": "y = cp.concatenate([x * i for i in range(3)]) * 2",
    "a function": "def f(v, k=2):\n    t = v * k\n    return cp.exp(t) + t\ny = f(f(x), k=a)",
    "a closure": "def outer(k):\n    return lambda v: cp.exp(v * k) + v\ny = outer(a)(x)",
    "methods": "class A:\n    def __init__(self):\n        self.v = x * 2\n"
    "    def __call__(self):\n        return cp.sin(self.v) * self.v\ny = A()()",
    "a branch": "if float(a) > 1:\n    y = x\nelse:\n    y = cp.sin(x) * cp.cos(x)",
    "a deletion": "t = x * 2\ndel t, z\ny = cp.sin(x) * cp.cos(x)",
    "an unknown call": "import copy\nt = copy.deepcopy([x])[0]\ny = cp.sin(t) * cp.cos(t)",
    "a target": "z[1:] = cp.sin(x[1:]) * cp.cos(x[:-1])",
}


@pytest.mark.parametrize("name", CELLS)
def test_the_model_reproduces_the_recorded_peak(case, usage, name):
    made = case(CELLS[name])
    recorded = usage(made.report).peak_bytes
    assert recorded >= M
    assert made.scope.profile().recorded_peak == pytest.approx(recorded, abs=2**15)


def test_numpy_reuses_temporaries_and_cupy_does_not(case, xp):
    profile = case("y = (x * z + x) * z").scope.profile()
    assert (profile.peak, profile.kept) == (M if xp is np else 2 * M, M)


def test_an_unknown_call_does_not_end_the_analysis(case):
    made = case("t = copy.deepcopy([x])[0]\ny = cp.exp(cp.sin(t)) * cp.cos(t)", "import copy")
    assert made.fix().saving >= M * 0.9
    assert "= opaque(" in repr(made.scope.profile().graph)


@pytest.mark.host
def test_a_call_without_a_workspace_says_nothing_of_one_with(shell):
    cell = "t = np.diff(x)\ny = np.diff(x[2:], prepend=0)"
    report = shell.measure("import numpy as np\nx = np.ones(2**18)", cell)
    profile = scope_of(report._record, report._span).profile()
    assert profile.peak == pytest.approx(3 * 2 * M, abs=2**15)


@pytest.mark.host
def test_a_selection_from_a_selection_has_its_recorded_size(shell):
    setup = "import numpy as np\nx = np.ones((2048, 1024))\nhalf = np.arange(2048) % 2 == 0"
    report = shell.measure(setup + "\nmost = np.arange(1024) >= 128", "y = x[half][:, most]")
    profile = scope_of(report._record, report._span).profile()
    assert profile.kept == pytest.approx(1024 * 896 * 8, rel=0.01)
