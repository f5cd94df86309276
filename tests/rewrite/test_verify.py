"""The check catches what is wrong, and leaves no trace."""

import numpy as np
import pytest
from support import HAS_GPU, M

import memexplorer as mx
from memexplorer.rewrite.verify import compare


@pytest.fixture(autouse=True)
def computes(xp):
    if xp is not np and not HAS_GPU:
        pytest.skip("the stand-in computes nothing")


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ("y = cp.sin(x); y *= 1 - a", None),
        ("y = cp.sin(x); y *= np.float16(1 - a)", "more than rounding"),
        ("y = cp.sin(x.astype('f8')) * (1 - a)", "dtype"),
        ("y = (cp.sin(x) * (1 - a))[None]", "shape"),
        ("y = cp.sin(x, out=x); y *= 1 - a", "shares its memory"),
        ("y = cp.sin(x) * (1 - a); x[0] = 9", "the input x"),
        ("y = cp.sin(cp.abs(x)); y *= 1 - a", "more than rounding"),
        ("y = cp.sin(cp.nan_to_num(x)); y *= 1 - a", "NaN"),
        ("y = cp.sin(x); y *= 0.9999", "more than rounding"),
        ("v = cp.sin(x)", "no longer defined"),
        ("y = cp.sin(x)[1, 1]", "raises IndexError"),
        ("t = cp.ones(2**22); y = cp.sin(x) * (1 - a)", "more memory"),
    ],
)
def test_a_planted_wrong_rewrite_is_caught(case, wrong, cause):
    report = case("y = cp.sin(x * 1) * (1 - a)").report
    rewrite = next(r for r in report.rewrites() if r.kind == "inplace")
    (change,) = rewrite._fix.changes
    change.code = wrong
    verdict = rewrite.verify()
    assert verdict.ok == (cause is None)
    assert (cause or "agree") in verdict.reason


def test_tiles_are_tried_with_an_uneven_last_one(case):
    (rewrite,) = (r for r in case("y = cp.sum((x - z) ** 2)").rewrites() if r.kind == "chunk")
    (change,), rewrite._fix.outcome = rewrite._fix.changes, None
    rewrite._analysis._checked.clear()
    right = change.retiled
    assert "len(x) or 1" in change.code
    change.retiled = lambda rows: right(rows).replace("len(x) or 1", f"len(x) // {rows} * {rows}")
    assert "more than rounding" in rewrite.verify().reason


def test_checking_changes_and_records_nothing(shell, case, xp, usage):
    report = case("x += cp.exp(cp.sin(cp.random.random(2**18)))").report
    before = shell.names["x"].copy()
    xp.random.seed(5)
    expected = float(xp.random.random(1)[0])
    xp.random.seed(5)
    with mx.track() as during:
        plan = report.plan()
    assert (plan.verify().ok, usage(during).count, usage(during).net_bytes) == (True, 0, 0)
    assert float(xp.random.random(1)[0]) == expected
    assert (before == shell.names["x"]).all()


@pytest.mark.skipif(HAS_GPU, reason="with a GPU, limits apply to it")
def test_after_running_out_of_memory_figures_are_scaled_estimates(kernel):
    kernel.run("x = np.ones(4 * M)\n%gpumem limit 80 MiB")
    kernel.attempt("%%gpumem -o r\ny = np.exp(np.sin(x))")
    kernel.run("v = r.rewrites()[0].verify()")
    assert kernel.get("v.ok, v.estimated") == (True, True)
    assert kernel.get("v.peak_before, v.peak_after") == pytest.approx((64 * M, 32 * M), rel=0.01)


@pytest.mark.host
def test_a_trial_is_small_though_a_reshape_makes_its_longest_axis(shell, monkeypatch):
    largest, to_host = [], compare.to_host
    monkeypatch.setattr(compare, "to_host", lambda x: largest.append(x.size) or to_host(x))
    setup = "import numpy as np\ng, s = np.ones((128, 128)), np.ones(200)"
    plan = shell.measure(setup, "y = np.exp(np.sin(g.ravel()[:, None] - s))").plan()
    assert plan.verify().ok
    assert max(largest) <= 2**16
