"""`plan(kinds=...)` uses only the kinds of step that it is given."""

import importlib

import numpy as np
import pytest
from support import M
from support.cells import assert_same, execute
from support.whole import peak_of

import memexplorer as mx

pytestmark = pytest.mark.host
FOR_A_CELL = {"history", "tile", "fuse", "masks", "algebra", "swap", "lists", "reuse"}
EVERY = FOR_A_CELL | {"delete", "unused", "output", "cache", "precision", "spill"}
START = "import numpy as xp\nM = 2**20\nx = xp.linspace(0, 1, M)\nw = x.reshape(1024, -1)"  # 8 MiB
WASTE = "p = xp.sin(w)\nq = xp.cos(w)\nr = p * q + p\ny = (r * r - q).sum(1)"
PRODUCT = "y = (w * w[0][:, None]).mean(0)"
HISTORY = "ys = []\nfor i in range(8):\n    ys.append(w[:256] * i)\ny = xp.stack(ys).sum(axis=0)"
# Each cell keeps 8 MiB that SORTING has no use for, and that kind of step lets them go.
NEEDLESS = {
    "delete": "a = xp.cumsum(x)\nprint(len(a))",
    "unused": "spare = x + 1",
    "output": "xp.cumsum(x)",
}
SORTING = "s = xp.sort(x)[5] + x[0]"


def kinds(plan):
    return {step.kind for step in plan.steps}


def latest():
    return mx.recording().reports[-1]


def edited(plan, counts, cells):
    return [plan.edits.get(count, cell) for count, cell in zip(counts, cells, strict=True)]


@pytest.mark.parametrize("is_whole", [False, True], ids=["cell", "notebook"])
@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        (WASTE, "reuse"),
        (WASTE, "tile"),
        (PRODUCT, "algebra"),
        (PRODUCT, "tile"),
        (HISTORY, "lists"),
        pytest.param(WASTE, "fuse", marks=pytest.mark.gpu),
    ],
    ids=["reuse", "tile", "algebra", "tile for algebra", "lists", "fuse"],
)
def test_only_the_given_kind_is_used_and_it_saves(shell, request, cell, kind, is_whole):
    xp = request.getfixturevalue("cp") if kind == "fuse" else np

    def peak():
        return peak_of(xp) if is_whole else (latest().host if xp is np else latest().gpu).peak_bytes

    counts = shell.restart(cells := [START.replace("numpy", xp.__name__), cell])
    before, plan = peak(), (mx if is_whole else latest()).plan(kinds=[kind])
    assert (kinds(plan), plan.verify().ok) == ({kind}, True)
    assert all(step.saved_bytes for step in plan.steps)
    shell.restart(new := edited(plan, counts, cells))
    assert peak() == pytest.approx(plan.peak_after, abs=M / 2)
    assert peak() < before - 7 * M
    assert_same(execute(cells), execute(new), plan.removes, may_add=True)


def test_kinds_that_cannot_help_give_no_steps(shell):
    shell.restart([START, WASTE])
    for planner in (latest(), mx):
        assert planner.plan(kinds=["algebra", "lists"]).steps == planner.plan(kinds=[]).steps == []
        assert planner.plan(10 * M, kinds=["algebra"]).fits is False


def test_several_kinds_work_together(shell):
    shell.restart([START, f"{PRODUCT}\nv = xp.exp(xp.sin(x[: M // 4]))"])
    assert kinds(latest().plan(kinds=["algebra", "reuse"])) == {"algebra", "reuse"}


def test_a_single_name_needs_no_list(shell):
    shell.restart([START, WASTE])
    for planner in (latest(), mx):
        assert planner.plan(kinds="reuse").diff == planner.plan(kinds=["reuse"]).diff != ""


@pytest.mark.parametrize("given", [["reuse", "chunk"], "chunk"])
def test_an_unknown_name_is_refused_with_a_list_of_the_kinds(shell, given):
    shell.restart([START])
    for planner in (latest(), mx):
        with pytest.raises(ValueError, match="'chunk'") as caught:
            planner.plan(kinds=given)
        assert set(str(caught.value).partition("the kinds are ")[2].split(", ")) == EVERY


def test_one_kind_edits_several_cells(shell):
    functions = [f"def {f}(v):\n    print()\n    return xp.exp(xp.{f}(v))" for f in ("sin", "cos")]
    counts = shell.restart([START, *functions, "y = sin(x)[0] + cos(x)[0]"])
    for plan in (latest().plan(kinds="reuse"), mx.plan(kinds="reuse")):
        assert (kinds(plan), list(plan.edits)) == ({"reuse"}, counts[1:3])
        assert plan.peak_before - plan.peak_after == pytest.approx(8 * M, rel=0.02)


def test_one_kind_edits_a_cell_and_a_file(shell, tmp_path, monkeypatch):
    path = tmp_path / "kinds_work.py"
    path.write_text(
        "import numpy as np\n\ndef sin(v):\n    print()\n    return np.exp(np.sin(v))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    cells = [START, "from kinds_work import sin", "y = sin(x)[0]\nz = xp.exp(xp.cos(x))"]
    counts = shell.restart(cells)
    plan = latest().plan(kinds="reuse")
    assert (kinds(plan), set(plan.edits)) == ({"reuse"}, {counts[2], str(path)})
    path.write_text(plan.edits[str(path)])
    importlib.reload(importlib.import_module("kinds_work"))
    shell.restart(edited(plan, counts, cells))
    assert latest().host.peak_bytes == pytest.approx(8 * M, rel=0.02)


@pytest.mark.parametrize("kind", NEEDLESS)
def test_a_way_of_letting_go_can_be_left_out(shell, kind):
    counts = shell.restart(cells := [START, NEEDLESS[kind], SORTING])
    assert kinds(mx.plan(17 * M)) == {kind}
    plan = mx.plan(17 * M, kinds=EVERY - {kind})
    assert kind not in kinds(plan)
    shell.restart(edited(plan, counts, cells))
    assert peak_of(np) == pytest.approx(plan.peak_after, rel=0.02)


@pytest.mark.parametrize("kind", NEEDLESS)
def test_a_way_of_letting_go_works_alone(shell, kind):
    shell.restart([START, NEEDLESS[kind], SORTING])
    assert kinds(mx.plan(17 * M, kinds=kind)) == {kind}


@pytest.mark.cupy
def test_spilling_can_be_left_out_or_be_the_only_kind(card, shell):
    spare, three = (
        "spare = cp.zeros(2**21)\nspare.fill(1)",
        "a, b = cp.zeros(2**21), cp.zeros(2**22)",
    )
    shell.restart(["import cupy as cp", spare, three, "print(len(a), len(b))"])
    plans = (mx.plan(32 * M, kinds=each) for each in (None, EVERY - {"spill"}, "spill"))
    assert [(kinds(plan), plan.fits, "spill" in plan.before) for plan in plans] == [
        ({"delete", "spill"}, True, True),
        ({"delete"}, False, False),
        ({"spill"}, True, True),
    ]
