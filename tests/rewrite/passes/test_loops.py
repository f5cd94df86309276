"""How a loop over tiles collects its results."""

import pytest

from memexplorer.rewrite.plan.goal import Goal

on_a_gpu = pytest.mark.parametrize(
    "xp", [pytest.param("cupy", marks=pytest.mark.cupy)], indirect=True
)
on_the_host = pytest.mark.parametrize("xp", ["numpy"], indirect=True)
TILES = Goal(kinds=frozenset({"tile"}))
GAPS = "def f(p, q, k):\n    return (k * abs(p[:, None] - q[None])).sum(2)"


@on_a_gpu
def test_a_large_result_is_made_before_the_loop(case):
    made = case("y = f(p, q, 2.0)", GAPS, "p, q = make(512, 8), make(300, 8)")
    made.fix("tile")
    assert "result = cp.empty((len(p), len(q)), p.dtype)\n" in made.code
    assert made.then("y = f(p[:0], q, 2.0), f(p[:77], q[:1], 3)")
    assert not made.then("y = f(p, q, 2j)")
    assert not made.then("y = f(p, q.astype('f8'), 2.0)")


@on_a_gpu
def test_unless_its_dtype_differs_between_calls(case):
    made = case("y = f(p, p, 2.0), f(p[:9], p.astype('f8'), 2.0)", GAPS, "p = make(512, 8)")
    made.fix("tile")
    assert "empty_like(part" in made.code


@on_the_host
def test_small_results_are_joined(case):
    made = case("d = w[:, :, None] - x[:8]\nlow = d.min((1, 2))\nhigh = d.max((1, 2))")
    made.fix("tile")
    assert "high, low = [], []" in made.code
    assert "low.append(d.min((1, 2)))" in made.code


@on_the_host
def test_a_sum_of_a_total_is_that_total(case):
    made = case("y = 2 * cp.sum(cp.sum(w[:, :, None] > x[:8]))")
    made.fix("tile")
    assert "y = 2 * y_total\n" in made.code


@on_the_host
def test_loops_in_one_cell_share_their_names_in_any_order(case):
    lines = [f"m{n} = abs(w[:, :, None] - x[:{n}]).max()" for n in (8, 10, 12)]
    made = case("\n".join(lines))
    made.fix("tile")
    assert made.code.count("for start in") == 3


@on_the_host
def test_a_vector_that_runs_along_the_columns_is_cut_into_columns(case):
    made = case("y = abs(p[:, :, None] - q).max(0)", "p, q = make(7, 6), make(2**15)")
    made.fix("tile")
    assert "columns at a time" in made.code


@on_a_gpu
def test_for_a_budget_no_part_is_kept_in_a_block_that_a_tile_has_left(case):
    made = case("d = cp.exp(p - 1)\ny = (d * p).sum(1)", "p = make(4096, 256)")
    assert ".append(" in made.scope.best(TILES).diff
    fix = made.scope.best(Goal(2**21, TILES.kinds))
    assert "y[rows] = " in fix.diff
    assert ".append(" not in fix.diff


@on_the_host
def test_a_function_is_defined_ahead_of_the_loop_though_a_parameter_has_a_tiles_name(case):
    made = case("d = w[:, :, None] - x[:8]\ndef low(d):\n    return d.min((1, 2))\ny = low(d)")
    made.fix("tile")
    assert made.code.index("def low") < made.code.index("for start")


@on_the_host
def test_a_guard_stays_on_an_array_that_calls_make_from_unlike_arguments(case):
    best = "def best(s):\n    t = w + s\n    return cp.argsort(-t, axis=1)[:, :2].copy()"
    made = case("y = best(w), best(w[0])", best)
    made.fix("tile")
    assert "t.ndim == 2" in made.code
