"""Dead locals, attributes and items are deleted, and nothing that is still needed is."""

import sys

import numpy as np
import pytest
from support import M
from support.whole import peak_of

import memexplorer as mx
from memexplorer.rewrite.model.lifetimes import Lifetimes

pytestmark = pytest.mark.host
START = "import numpy as np\nx = np.ones(2**17)"  # 1 MiB
STAGES = """class Stage:
    def run(self, x):
        self.out = np.cumsum(x)
a, b, c = Stage(), Stage(), Stage()"""
LOOP = "for i in range(4):\n    a.run(x)\n    b.run(a.out)\n    c.run(b.out)\n    y = c.out.max()"


def planned(shell, *cells):
    """Returns the plan of deletions, having run the notebook again with it."""
    counts = shell.restart(cells := [START, *cells])
    plan, y = mx.plan(kinds=["delete"]), shell.names["y"]
    shell.restart([plan.edits.get(count, cell) for count, cell in zip(counts, cells, strict=True)])
    assert shell.names["y"] == y
    return plan


def test_any_number_of_locals_is_one_step(shell):
    steps = "".join(f"        f{i + 1} = np.cumsum(f{i})\n" for i in range(30))
    function = f"def f(f0):\n    for _ in range(2):\n{steps}        f0 = f30 * 0\n    return f0[0]"
    assert len(planned(shell, function, "y = f(x)").steps) == 1
    assert peak_of(np) == pytest.approx(3 * M, rel=0.05)  # `x`, one step's input and its result
    cell = shell.measure(f"{START}\n{function}", "y = f(x)").plan(kinds=["reuse"])
    assert cell.peak_after == pytest.approx(2 * M, rel=0.05)
    assert cell.steps[0].message == "Delete 31 arrays in `f` after their last uses."


def test_an_argument_that_the_caller_is_done_with_goes_during_the_call(shell):
    functions = """def load():
    return np.ones(2**17)
def f(v):
    w = np.cumsum(v)
    return np.cumsum(w)[-1]
def main():
    raw = load()
    return f(raw)"""
    counts = shell.restart(cells := [START, functions, "y = main()"])
    edits = mx.plan(kinds=["delete", "reuse"]).edits
    shell.restart([edits.get(count, cell) for count, cell in zip(counts, cells, strict=True)])
    assert peak_of(np) == pytest.approx(3 * M, rel=0.05)  # `x`, and two of the three


def test_a_loop_keeps_what_it_carries_for_an_interrupt(shell):
    turn = "p = np.cumsum(x)\n    q = np.cumsum(p)\n    r = np.cumsum(q)\n    x = r * 0"
    plan = planned(shell, f"for _ in range(3):\n    {turn}", "y = x[0]")
    assert "del p" in plan.diff
    assert "del x" not in plan.diff


def test_an_array_that_nothing_has_read_goes_only_by_choice_or_for_a_budget(shell):
    cells = ["a = np.cumsum(x)\nunread = np.cumsum(a)", "y = np.cumsum(np.cumsum(x))[9] + x[0]"]
    plan = planned(shell, *cells)
    assert (plan.removes, round(peak_of(np) / M)) == (["a"], 4)
    shell.restart([START, *cells])
    (choice,) = (plan := mx.plan(kinds=["delete"])).choices
    assert choice.saved_bytes == M
    assert plan.taking(choice).removes == ["a", "unread"]
    assert mx.plan(int(4.5 * M), kinds=["delete"]).removes == ["a"]
    assert mx.plan(int(3.5 * M), kinds=["delete"]).removes == ["a", "unread"]


def test_parallel_arrays_go_together_and_join_a_del_below(shell):
    function = """def f(x):
    dx, dy, n = x + 1, x + 2, 0
    ax = dx.max()
    ay = dy.max()
    del n
    return np.cumsum(np.cumsum(x))[9] + ax + ay"""
    assert (
        "ay = dy.max()\n-    del n\n+    del dx, dy, n\n"
        in planned(shell, function, "y = f(x)").diff
    )
    assert peak_of(np) == pytest.approx(3 * M, rel=0.05)


def test_assigning_none_is_a_choice_unless_a_budget_needs_it(shell):
    function = "def f():\n    for i in range(3):\n        u, v = x + i, x - i\n    return u, v"
    shell.restart([START, function, "y = f()"])
    plan = mx.plan(kinds=["reuse"])
    assert not plan.edits
    for each in (plan.taking(*plan.choices), mx.plan(int(3.5 * M), kinds=["reuse"])):
        assert "u = v = None" in each.diff
        assert each.peak_after == pytest.approx(3 * M, rel=0.05)


def test_attributes_go_after_their_last_uses(shell):
    plan = planned(shell, STAGES, LOOP)
    assert peak_of(np) == pytest.approx(3 * M, rel=0.05)
    assert plan.removes == ["a.out", "b.out", "c.out"]


def test_the_peak_names_attributes(shell):
    shell.restart([START, STAGES, LOOP])
    assert "`b.out` 1 MiB" in str(mx.plan(kinds=["fuse"]))


def test_an_item_goes_after_its_last_use(shell):
    function = """def f(x):
    d = {"p": np.cumsum(x)}
    d["q"] = np.cumsum(d["p"])
    d["r"] = np.cumsum(d["q"])
    return d["r"].max()"""
    assert 'del d["p"]' in planned(shell, function, "y = f(x)").diff
    assert peak_of(np) == pytest.approx(3 * M, rel=0.05)


def test_items_with_computed_keys_go_as_a_loop_uses_them_up(shell):
    function = """def f(x):
    d = {"a0": x}
    for i in range(1, 5):
        d[f"a{i}"] = np.cumsum(d["a" + str(i - 1)])
    return d["a4"].max()"""
    assert 'del d["a" + str(i - 1)]' in planned(shell, function, "y = f(x)").diff
    assert peak_of(np) == pytest.approx(3 * M, rel=0.05)


def test_inner_objects_and_a_saved_argument_let_go(shell):
    classes = """class Base:
    def __init__(self):
        self.given = None
class Stage(Base):
    def __init__(self):
        super().__init__()
    def run(self, x):
        self.given = x
        self.out = np.cumsum(x)
class Chain:
    def __init__(self):
        self.parts = [Stage(), Stage(), Stage(), Stage()]
    def run(self, x):
        self.parts[0].run(x)
        for i in range(3):
            self.parts[i + 1].run(self.parts[i].out)
        top = self.parts[3].out.max()
        return top"""
    plan = planned(shell, classes, "chain = Chain()\nfor _ in range(3):\n    y = chain.run(x)")
    assert "del self.parts[i].out" in plan.diff
    assert not hasattr(shell.names["chain"].parts[1], "given")  # None would pass for its value
    assert peak_of(np) == pytest.approx(3 * M, rel=0.05)


LAYERS = """class Layer:
    def forward(self, x):
        self.given = x
        self.out=np.cumsum(x)
        return self.out{}
def fit(layers, hook=None):
    for _ in range(3):
        z = x
        for layer in layers:
            z = layer.forward(z)
        top = z.max()
        if hook:
            hook(layers)
    return top
layers = []
for _ in range(2):
    layers.append(Layer())
layers.append(Layer())"""


def test_a_layer_need_not_keep_what_nothing_reads(shell):
    assert "return np.cumsum(x)" in planned(shell, LAYERS.format(""), "y = fit(layers)").diff
    assert peak_of(np) == pytest.approx(3 * M, rel=0.05)


def test_a_method_that_has_not_run_still_works(shell):
    backward = "\n    def backward(self):\n        return self.given[1] + self.out[1]"
    planned(shell, LAYERS.format(backward), "y = fit(layers)")
    assert shell.names["layers"][1].backward() == 2 + 3


SOLVER = """import numpy as np
class Solver:
    def save(self):
        return dict(self.__dict__)
    def run(self, x, saves=False):
        for _ in range(3):
            self.first = np.cumsum(np.cumsum(np.cumsum(x)))
            self.second = self.first + 1
            total = self.second.max()
            if saves:
                self.save()
        return total
"""


def test_a_module_leaves_its_objects_as_it_did(shell, tmp_path, monkeypatch):
    (file := tmp_path / "own_solver.py").write_text(SOLVER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    cells = [START, "import own_solver\nsolver = own_solver.Solver()", "y = solver.run(x)"]
    shell.restart(cells)
    (edited,) = mx.plan(kinds=["delete"]).edits.values()
    assert "self.first = self.second = None" in edited
    file.write_text(edited)
    del sys.modules["own_solver"]
    shell.restart(cells)
    del sys.modules["own_solver"]
    assert peak_of(np) == pytest.approx(3 * M, rel=0.05)  # it was 5
    assert shell.names["solver"].second[0] == shell.names["solver"].first[0] + 1 == 2


@pytest.mark.parametrize(
    "cells",
    [
        [LOOP, "y = a.out[0]"],
        [LOOP, "y = hasattr(a, 'out')"],
        [LOOP, "y = len(vars(a))"],
        [LOOP, "import copy\ny = copy.copy(a).out[0]"],
        ["n = 0", f"{LOOP}\n    n += 1\n    if n == 4:\n        y = a.out[0]"],
        [LOOP.replace("a.run(x)", "if i < 2:\n        a.run(x)")],
        ["def g():\n    return a.out[0]", LOOP, "y = np.vectorize(lambda _: g())([0])[0]"],
        ["a.run(x)\nb.run(a.out)\nc.run(b.out)\ny = c.out.max()"],
        ["a.run(x)", LOOP.replace("a.run(x)", "b.run(a.out)\n    a.run(b.out * 0)")],
    ],
    ids=["read", "asked", "listed", "copied", "late", "old", "callback", "result", "state"],
)
def test_an_attribute_that_may_be_needed_stays(shell, cells):
    planned(shell, STAGES, *cells, "kept = a")
    assert shell.names["kept"].out.shape == (2**17,)


def test_a_list_that_repeats_an_array_holds_it_once(shell):
    function = "def f():\n    kept = [np.empty(2000) for _ in range(500)]\n    return len(kept)"
    shell.restart([START, function, "y = f()"])
    fix = mx.plan(kinds=["delete"])._fix
    assert max(map(len, Lifetimes(fix.first.graph, fix.notebook).holders.values())) == 1
