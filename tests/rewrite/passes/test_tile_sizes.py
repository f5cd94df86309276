"""How large the tiles are, where time decides: by the model, and after the check has timed them."""

import pytest
from support import HAS_GPU

from memexplorer.rewrite.plan import costs
from memexplorer.rewrite.plan.goal import Goal
from memexplorer.rewrite.plan.outcome import Outcome

on_a_gpu = pytest.mark.parametrize(
    "xp", [pytest.param("cupy", marks=pytest.mark.cupy)], indirect=True
)
ESCAPE = """def escape(x, turns):
    c = x + x[:, None] * 1j
    z = cp.zeros(c.shape, "c16")
    for _ in range(turns):
        inside = abs(z) < 2
        z[...] = cp.where(inside, z**2 + c, z)
    return z
line = cp.arange(-1000, 1000) / 1000"""
SMOOTH = """def smooth(u, out):
    lap = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
    flux = (lap[1:] - lap[:-1]) * (u[2:-1, 1:-1] - u[1:-2, 1:-1])
    side = (lap[1:] + lap[:-1]) * (u[2:-1, 1:-1] + u[1:-2, 1:-1])
    out[:] = u[2:-2, 1:-1] - 0.5 * (flux[1:] - flux[:-1] + side[1:] - side[:-1])
u, out = cp.ones((4100, 4098)), cp.empty((4096, 4096))"""
PAIRS = """def wide(p):
    a, b, c = p[:, None] - p, p[:, None] + p, p[:, None] * p
    return a.max(1) + b.max(1) + c.max(1) + (a * b * c).max(1)
def narrow(p):
    return cp.maximum(p[:, None], q).max(1)
p, q = cp.arange(8192.0), cp.arange(10000.0)"""


def tiles(fix):
    return [change.tile for change in fix.changes if change.tile]


@on_a_gpu
def test_a_complex_product_is_exact_as_it_stands(case):
    made = case("y = escape(line, 12)", ESCAPE)
    fix = made.scope.best(Goal(kinds=frozenset({"fuse"})))
    assert "cp.where(inside, cp.square(z) + c, z)" in fix.diff
    assert all(change.must_be_exact for change in fix.changes)
    assert not HAS_GPU or made.scope.verify(fix).ok


@on_a_gpu
def test_a_few_tiles_are_as_many_as_time_allows(case):
    made = case("y = escape(line, 12)", ESCAPE)
    ((rows, length),) = tiles(made.scope.best(Goal()))
    assert 4 < length / rows < 7.5  # between two powers of two


@on_a_gpu
def test_a_second_loop_goes_no_lower_than_the_first(case):
    made = case("y = wide(p) + narrow(p)", PAIRS)
    first, second = tiles(made.scope.best(Goal(kinds=frozenset({"tile"}))))
    assert second[0] >= 2 * first[0]


@on_a_gpu
def test_slow_tiles_get_more_kernels(case):
    made = case("smooth(u, out)", SMOOTH)
    plain = made.scope.best(Goal())
    hastened = made.scope.best(Goal(fewest_rows=tuple((n, rows) for rows, n in tiles(plain))))
    assert tiles(hastened) == tiles(plain) != []
    assert hastened.peak_after <= plain.peak_after
    assert hastened.state.profile.seconds < 0.9 * plain.state.profile.seconds


@on_a_gpu
def test_slow_tiles_grow_by_little_at_first_and_then_by_more(case, monkeypatch):
    made, tried = case("y = escape(line, 12)", ESCAPE.replace("1000, 1000", "1200, 1200")), []

    def verify(fix, _):
        (change,) = (change for change in fix.changes if change.tile)
        tried.append(change.tile[0])
        is_slow = len(tried) < 3
        return Outcome(True, "", 1.25 if is_slow else 1, culprit=change if is_slow else None)

    monkeypatch.setattr(costs, "_LINES", 1000)  # so that a loop of few tiles pays too
    monkeypatch.setattr(made.scope, "verify", verify)
    made.scope.checked(Goal())
    assert tried[0] < tried[1] < 1.25 * tried[0]
    assert tried[2] >= 2 * tried[1]


@pytest.mark.parametrize("xp", ["numpy"], indirect=True)
def test_a_loop_over_slices_gets_another_only_for_a_budget(case):
    body = "y[i : i + 256] = cp.exp(w[i : i + 256, :, None] - x[:16]).sum(2)"
    made = case(f"for i in range(0, len(w), 256):\n    {body}", "y = w.copy()")
    assert not (fix := made.fix("tile")).edits
    assert made.fix("tile", budget=fix.peak_before // 2).edits


@on_a_gpu
def test_tiles_leave_a_sum_over_a_middle_axis_enough_results_to_fill_the_gpu(case):
    """It takes 4,096 of them, and each row gives four. Splitting the sum would be a choice."""
    start = "state, near = cp.ones((8000, 4)), cp.ones((8000, 8000), bool)"
    made = case("y = (state[None] * near[:, :, None]).sum(axis=1) > 0", start)
    fix = made.scope.best(Goal(kinds=frozenset({"tile"})))
    ((rows, _),) = tiles(fix)
    assert 1024 <= rows <= 2000
    assert not fix.changes[0].reorders
