"""What makes a plan one that its author would keep: few lines, even edits, and honest timings."""

import difflib

import pytest
from support import M

from memexplorer.core.record import Applied
from memexplorer.rewrite.model.prices import TIMED
from memexplorer.rewrite.plan.goal import Goal
from memexplorer.rewrite.plan.obstacles import Why

pytestmark = pytest.mark.parametrize("xp", ["numpy"], indirect=True)

PAIRS = "cp.sin(w[:, :, None] - x[:8]).sum(2)"  # 16 MiB at its peak, for a result of 1 MiB
TILES = Goal(kinds=frozenset({"tile"}))


def added(fix):
    ((source, new),) = fix.edits.items()
    lines = difflib.ndiff(source.text.splitlines(), new.splitlines())
    return [line[2:].strip() for line in lines if line[0] == "+" and "del " not in line]


def right(made, goal):
    fix = made.scope.best(goal)
    made.assert_right({source.cell: text for source, text in fix.edits.items()}, fix.removes)
    return fix


def test_a_loop_must_save_a_hundredth_of_the_peak_for_each_line(case):
    cell = "kept = cp.zeros(2**{}, 'f4')\ny = " + PAIRS
    fix = right(case(cell.format(22)), TILES)
    assert 0 < len(added(fix)) <= 100 * fix.saving / fix.peak_before

    made = case(cell.format(26))  # the same loop now saves 15 of 272 MiB
    fix = made.scope.best(TILES)
    assert not fix.edits
    assert Why.TOO_LONG in [obstacle.why for obstacle in fix.obstacles]
    assert made.scope.best(Goal(260 * M)).peak_after <= 260 * M
    short = made.scope.best(Goal(200 * M, TILES.kinds))
    assert (short.edits, short.obstacles[0].why) == ({}, Why.TOO_LONG)


def test_a_second_fix_is_weighed_against_the_peak_before_the_first(case):
    made = case(f"y = {PAIRS}")
    span = made.scope.span
    made.scope.record.fixed[span.source.text.strip()] = Applied("", span, 900 * M, 16 * M, {}, "")
    assert not made.scope.best(TILES).edits


def test_two_sweeps_are_one_step(case):
    sweeps = "".join(f"    {name} = {PAIRS.replace('w[', f'{of}[')}\n" for name, of in ("pu", "qv"))
    made = case("y = f(w, w + 1)", f"def f(u, v):\n{sweeps}    return p, q")
    fix = right(made, TILES)
    assert len(fix.steps) == 1
    assert fix.peak_after < 6 * M < 16 * M < fix.peak_before


SCALED = """def f(x):
    dx = x + 1
    dy = x + 2
    dz = x + 3
    ax = dx * 2
    ay = dy * 2
    az = dz * 2
    return ax, ay, az{}"""


def test_parallel_lines_get_the_same_edit(case):
    fix = right(case("y = f(x)", SCALED.format("")), Goal(5 * M, frozenset({"reuse"})))
    assert sum("*=" in line or "out=" in line for line in added(fix)) == 3
    assert len(fix.steps) == 1


def test_or_none_unless_a_budget_needs_it(case):
    made, kinds = case("y = f(x)", SCALED.format(", dx")), frozenset({"reuse"})
    assert not made.scope.best(Goal(kinds=kinds)).edits
    assert right(made, Goal(int(4.1 * M), kinds)).peak_after == pytest.approx(4 * M, rel=0.01)


def test_a_loop_takes_in_all_of_the_parallel_lines(case):
    lines = "".join(f"    d{n} = {n}[:, None] - {n}\n" for n in "abc")
    definition = f"def f(a, b, c):\n{lines}    return (da * da + db * db + dc * dc).max(1)"
    made = case("y = f(x[:512], z[:512], w[0])", definition)
    fix = right(made, Goal(int(2.5 * M), TILES.kinds))
    assert sum("[rows" in line for line in added(fix) if line.startswith("d")) == 3


TIMING = f"""import contextlib, time
from time import perf_counter
def f():
    return {PAIRS}
def bench(function):
    start = time.time()
    function()
    time.time() - start
@contextlib.contextmanager
def clocked():
    start = time.time()
    yield
    time.time() - start
"""


@pytest.mark.parametrize(
    ("cell", "later", "is_timed"),
    [
        ("t = time.time()\ny = f()\nprint(time.time() - t)", "", True),
        ("t = perf_counter()\ny = f()\nu = perf_counter()\nprint(f'{u - t}')", "", True),
        (
            "t = time.time()\nprint(time.time() - t)\ny = f()\nt = time.time()\ntime.time() - t",
            "",
            False,
        ),
        ("%time y = f()", "", True),
        ("%%time\ny = f()", "", True),
        ("with clocked():\n    y = f()", "", True),
        ("y = f()", "t = bench(f)", True),
    ],
)
def test_a_loop_in_timed_code_is_a_choice(case, cell, later, is_timed):
    scope = case(cell, TIMING, after=[later] if later else []).scope
    fix = scope.best(TILES)
    assert bool(fix.edits) != is_timed
    assert list(fix.priced) == [(TIMED,)] * is_timed


def test_a_budget_that_needs_such_a_loop_gets_it_and_says_so(case):
    scope = case("t = time.time()\ny = f()\nprint(time.time() - t)", TIMING).scope
    assert [choice.prices for choice in scope.choices(scope.best(TILES))] == [(TIMED,)]
    fix = scope.best(Goal(4 * M))
    assert fix.peak_after <= 4 * M
    assert "code that you are timing" in fix.steps[0].message
    assert not any(change.tile for change in scope.best(Goal(9 * M)).changes)
    assert not any(change.tile for change in scope.best(Goal(M // 2)).changes)


def test_a_card_offers_the_loop_in_timed_code(case):
    made = case("%%time\ny = (w[:, :, None] - x[:16]).max(2)")
    plan = next(each for each in made.report.findings if each.kind == "temporaries").plan()
    assert not plan.edits
    assert plan.taking(*plan.choices).peak_after < 4 * M < 16 * M < plan.peak_before


def test_no_name_is_deleted_just_before_a_return(case):
    start = "def f(v):\n    t = v * 2\n    t[0] = 0\n    s = (t + 1) * 3\n    return s"
    fix = right(case("y = f(w)", start), Goal(kinds=frozenset({"reuse"})))
    assert "+    t *= 3\n+    s = t\n     return s" in fix.diff
