"""`report.plan()`: what it promises is what a rerun measures."""

import numpy as np
import pytest
from support import HAS_GPU, M
from support.cells import Notebook, assert_same, execute

import memexplorer as mx

WASTE = "p = cp.sin(big)\nq = cp.cos(big)\nr = p * q + p\ny = (r * r - q).sum(1)"
BIG = "big = make(2048, 1024)"  # 8 MiB


@pytest.fixture(autouse=True)
def computes(xp):
    if xp is not np and not HAS_GPU:
        pytest.skip("the stand-in computes nothing, so no plan passes its check")


def rerun(shell, made, plan):
    cells = made.notebook.edited(plan.edits)
    cells[made.measured] = cells[made.measured].partition("\n")[2]
    return Notebook(shell, cells, made.measured).report


def test_the_promise_is_kept(shell, case, usage):
    made = case(WASTE, BIG)
    plan = made.report.plan()
    assert (plan.verify().ok, plan.fits, plan.removes) == (True, True, ["p", "q", "r"])
    assert plan.peak_before == usage(made.report).peak_bytes >= 32 * M
    assert plan.floor == pytest.approx(2048 * 4, abs=1024)
    assert plan.before == "del p, q, r"
    assert sum(step.saved_bytes for step in plan.steps) == plan.peak_before - plan.peak_after
    assert {step.cell for step in plan.steps} == set(plan.edits) == {made.report.cell}
    assert plan.edits[made.report.cell].startswith("%%gpumem")
    assert "-p = cp.sin(big)" in plan.diff
    made.assert_right(plan.edits, plan.removes)
    after = usage(rerun(shell, made, plan)).peak_bytes
    assert after == pytest.approx(plan.peak_after, abs=M / 2)
    assert after < plan.peak_before / 4


@pytest.mark.parametrize(
    ("budget", "size"), [("28 MiB", 28 * M), ("12mib", 12 * M), (5 * M, 5 * M)]
)
def test_a_budget_is_met(shell, case, usage, budget, size):
    made = case(WASTE, BIG)
    plan = made.report.plan(budget)
    assert (plan.fits, len(plan.steps) <= 2) == (True, True)
    assert usage(rerun(shell, made, plan)).peak_bytes <= size


def test_a_budget_that_is_met_already_or_cannot_be(case):
    report = case("y = cp.exp(cp.sin(big))", BIG).report
    assert (report.plan("1 GiB").edits, report.plan("1 GiB").fits) == ({}, True)
    plan = report.plan("2 MiB")
    assert (plan.fits, plan.floor) == (False, 8 * M)
    assert "6 MiB over the budget" in repr(plan)
    assert "the results alone take 8 MiB" in repr(plan)
    with pytest.raises(ValueError, match="lots"):
        report.plan("lots")


def test_it_says_what_is_in_the_way(case):
    plan = case("y = len(copy.deepcopy([big, big * 2]))", f"import copy\n{BIG}").report.plan()
    assert (plan.edits, plan.verify().ok) == ({}, False)
    assert "`copy.deepcopy([big, big * 2])` sets the peak, and is not understood" in repr(plan)


def test_lines_that_do_not_set_the_peak_are_left_alone(case):
    plan = case("small = cp.exp(cp.sin(z))\ny = cp.exp(cp.sin(big))", BIG).report.plan()
    assert [step.line for step in plan.steps] == [3]


def test_peaks_of_equal_height_fall_together(case):
    plan = case(
        "big += cp.exp(cp.sin(big))\nprint()\nbig -= cp.exp(cp.cos(big))", BIG
    ).report.plan()
    assert {step.line for step in plan.steps} == {2, 4}
    assert plan.peak_after <= plan.peak_before / 2


def test_what_has_a_price_is_a_choice(shell, case, usage):
    made = case("big = cp.exp(cp.sin(big) + 1)", BIG)
    plan = made.report.plan()
    (choice,) = plan.choices
    assert (plan.peak_after, choice.line) == (pytest.approx(8 * M, rel=0.01), 2)
    assert choice.saved_bytes == pytest.approx(8 * M, rel=0.01)
    assert "overwritten" in choice.message
    assert usage(rerun(shell, made, plan.taking(choice))).peak_bytes < M / 4
    assert (
        case("big = cp.exp(cp.sin(big) + 1)", f"{BIG}\nhead = big[:5]").report.plan().choices == []
    )
    with pytest.raises(ValueError, match="choices"):
        plan.taking(plan.steps[0])


def test_one_plan_edits_several_cells(case):
    first, second = (
        f"def {f}(v):\n    print()\n    return cp.exp(cp.{f}(v))" for f in ("sin", "cos")
    )
    made = case("big += sin(big)\nbig += cos(big)", BIG, first, second)
    plan = made.report.plan()
    assert {made.report.cell - 2, made.report.cell - 1} < set(plan.edits)
    assert plan.edits[made.report.cell - 3] == BIG  # a rerun would add to `big` again
    assert plan.diff.count("+++") == 2
    made.assert_right(plan.edits)


def test_a_silent_cell_and_a_function_from_before_the_extension(shell, xp):
    shell.run(f"import {xp.__name__} as cp\nbig = cp.ones(2**20)")
    home = shell.run(
        "class A:\n    def f(self, v):\n        print()\n        return cp.exp(cp.sin(v))"
    )
    shell.run("%load_ext memexplorer")
    shell.run("y = A().f(big)")
    plan = mx.recording().reports[-1].plan()
    assert (list(plan.edits), plan.peak_after) == ([home], pytest.approx(8 * M, rel=0.01))


def test_a_cell_that_ran_twice_has_the_same_plan(shell, case):
    made = case("y = cp.exp(cp.sin(big))", BIG)
    first = made.report.plan()
    shell.run(made.notebook.cells[-1])
    second = shell.names["report_"].plan()
    assert list(second.edits.values()) == list(first.edits.values()) != []
    assert second.verify().ok


def test_a_later_cell_makes_a_plan_stale(shell, case):
    report = case(WASTE, BIG).report
    early = report.plan()
    shell.run("kept = q[0].copy()")
    assert "ask again" in early.verify().reason
    plan = report.plan()
    assert ("q" in early.removes, "q" in plan.removes, plan.verify().ok) == (True, False, True)


def test_a_function_in_a_file_gets_a_diff(xp, usage):
    def work():
        first = xp.ones(M)
        return xp.exp(xp.sin(first))

    with mx.track() as report:
        kept = work()
    plan = report.plan()
    assert (list(plan.edits), plan.verify().ok) == ([__file__], True)
    assert plan.peak_after == pytest.approx(8 * M, rel=0.05)
    assert {step.cell for step in plan.steps} == {None}


def test_overwriting_an_input_is_only_a_choice(case):
    plan = case("big = cp.exp(cp.sin(big) + 1)", BIG).report.plan(kinds="reuse")
    assert [step.price for step in plan.steps] == [""]
    (choice,) = plan.choices
    assert [step.price for step in plan.taking(choice).steps if step.price] == [choice.price]


def test_a_saved_recording_has_no_plans(case, tmp_path):
    case("y = cp.exp(cp.sin(big))", BIG)
    mx.recording().save(tmp_path / "run.mxr")
    plan = mx.load(tmp_path / "run.mxr").reports[-1].plan()
    assert (plan.edits, plan.peak_before) == ({}, pytest.approx(16 * M, rel=0.01))


@pytest.mark.parametrize(("ratio", "is_offered"), [(1.0, True), (1000.0, False)])
def test_a_change_that_the_check_times_as_slow_is_left_out(case, monkeypatch, ratio, is_offered):
    monkeypatch.setattr("memexplorer.rewrite.plan.outcome._time_ratio", lambda *_: ratio)
    plan = case("y = cp.sort(rows, axis=1)[:, 0].sum()", "rows = make(4096, 1024)").report.plan()
    assert bool(plan.edits) == is_offered
    assert ("it took much longer" in repr(plan)) != is_offered


def test_a_slow_change_is_a_choice(case, monkeypatch):
    monkeypatch.setattr("memexplorer.rewrite.plan.outcome._time_ratio", lambda *_: 1000.0)
    cell = "v = x\nseen = []\nfor _ in range(40):\n    v = v * 0.9 + 1\n    seen.append(v)"
    made = case(cell, after=["y = cp.stack(seen).mean(axis=0)"])
    plan = next(finding for finding in made.report.findings if finding.kind == "leak").plan()
    assert (plan.edits, [step.price for step in plan.choices]) == ({}, ["It takes longer."])
    taken = plan.taking(*plan.choices)
    assert taken.peak_after < 6 * M < 39 * M < plan.peak_after
    old, new = (execute(cells, cp=made.runner) for cells in (made.cells, made.edited(taken.edits)))
    assert_same(old, new, ["seen"], may_add=True)
