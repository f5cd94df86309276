"""The check catches what is wrong, and leaves no trace."""

import contextlib
import functools

import numpy as np
import pytest
from support import HAS_GPU, M
from support.cells import unchecked

import memexplorer as mx
from memexplorer.rewrite.ops import pure
from memexplorer.rewrite.verify import check, compare
from memexplorer.sources import session


@pytest.fixture(autouse=True)
def computes(xp):
    if xp is not np and not HAS_GPU:
        pytest.skip("the stand-in computes nothing")


def planted(report, code="", kind="reuse"):
    """Returns an unchecked plan and its one change, which has this code in place of its own."""
    plan = unchecked(report, kind)
    (change,) = plan._fix.changes
    change.code = code or change.code
    return plan, change


def arguments_of_check(plan, change):
    fix = plan._fix
    return session.get(), change, fix.start.profile, fix.notebook.liveness(change.text)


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
    verdict = planted(report, wrong)[0].verify()
    assert verdict.ok == (cause is None)
    assert (cause or "agree") in verdict.reason


def test_tiles_are_tried_with_an_uneven_last_one(case):
    made = case("y = cp.sum((x - z) ** 2)")
    plan, change = planted(made.report, kind="tile")
    assert plan.verify().ok
    made.assert_right(plan.edits)
    plan._fix.outcome = None
    made.scope._trials.clear()
    right = change.retiled
    assert "0, len(x)," in change.code
    change.retiled = lambda rows: right(rows).replace("0, len(x)", f"0, len(x) // {rows} * {rows}")
    assert "more than rounding" in plan.verify().reason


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
    kernel.run("v = r.plan(kinds='reuse').verify()")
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


@pytest.mark.parametrize(
    ("code", "is_right"),
    [
        ("y = cp.sin(t); y *= 1 - a", True),
        ("y = cp.sin(t.copy(order='C')); y *= 1 - a", False),
        ("y = cp.sin(t.transpose(1, 0, 2).copy()).transpose(1, 0, 2); y *= 1 - a", False),
    ],
)
@pytest.mark.host
def test_a_result_keeps_the_order_of_its_axes(shell, code, is_right):
    setup = "import numpy as cp\nt, a = cp.ones((64, 64, 64)).T, 0.5"
    report = shell.measure(setup, "y = cp.sin(t * 1) * (1 - a)")
    verdict = planted(report, code)[0].verify()
    assert (verdict.ok, "another order" in verdict.reason) == (is_right, not is_right)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("cp.log(x[:9] - 9)", "invalid value"),
        ("1 / (x[:9] * 0)", "divide by zero"),
        ("cp.nanmean(x[:9] * cp.nan)", "RuntimeWarning"),
        ("with cp.errstate(all='ignore'): cp.log(x[:9] - 9)", None),
        ("cp.exp(-1000 - x[:9] ** 2)", None),
    ],
)
@pytest.mark.host
def test_new_code_may_not_warn_where_the_old_does_not(case, xp, extra, cause):
    if xp is not np:
        pytest.skip("CuPy reports no floating-point errors")
    code = f"{extra}\ny = cp.sin(x); y *= 1 - a"
    verdict = planted(case("y = cp.sin(x * 1) * (1 - a)").report, code)[0].verify()
    assert (verdict.ok, (cause or "agree") in verdict.reason) == (cause is None, True)


@pytest.mark.parametrize(
    ("code", "is_exact"),
    [
        ("y = cp.sin(x); y *= 1 - a", True),
        ("y = cp.sin(x); y /= 1 / (1 - a)", False),
        ("y = cp.sin(x); y *= 1 - a; y += 0", False),  # it loses the sign of a zero
        ("y = cp.sin(x); y *= 1 - a\nif x.size > 2**17: y[-1:] = cp.nextafter(y[-1:], 9)", False),
    ],
)
def test_a_change_that_must_be_exact_is_compared_to_the_bit(case, code, is_exact):
    plan, change = planted(case("y = cp.sin(x * 1) * (1 - a)").report, code)
    assert plan.verify().ok
    assert [found.is_exact for found in plan._fix.outcome.measured] == [is_exact]

    change.must_be_exact, given = "a sign", arguments_of_check(plan, change)
    with contextlib.nullcontext() if is_exact else pytest.raises(compare.RoundingError):
        check.check(*given)


def test_a_loop_that_must_be_exact_is_tried_with_its_real_tiles(case):
    plan, change = planted(case("y = cp.sin(x * z) * cp.exp(x - z)").report, kind="tile")
    given = arguments_of_check(plan, change)
    change.must_be_exact = "a sign"
    assert check.check(*given).is_exact
    change.code += "\ny[-1:] = cp.nextafter(y[-1:], 99)"  # other lengths of tile lack this line
    with pytest.raises(compare.RoundingError):
        check.check(*given)


def tiled_and_ranked(shell, xp, code):
    """The arguments of `check` for a tile loop whose sums reach an `argmin` inside it."""
    setup = f"""import numpy as np, {xp.__name__} as xp
rng = np.random.default_rng(0)
p, q = xp.asarray(rng.random((3001, 40))), xp.asarray(rng.random((400, 40)))"""
    plan, change = planted(shell.measure(setup, code), kind="tile")
    assert change.must_be_exact
    return arguments_of_check(plan, change)


def test_sums_that_do_not_depend_on_the_tiles_count_as_exact(shell, xp):
    given = tiled_and_ranked(shell, xp, "y = xp.cumsum(p[:, :1] * q[:, 0], axis=1).argmin(1)")
    assert check.check(*given).is_exact


@pytest.mark.host
@pytest.mark.parametrize("room", [2**40, 2**20])
@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("einsum", "y = (xp.einsum('ik,jk->ij', p, q) - 9).argmin(1)"),
        ("sum", "y = ((p[:, None] - q[:20]) ** 2).sum(-1).argmin(1)"),
        ("rfft", "y = abs(xp.fft.rfft(p[:, :1] * q[:, 0])).argmin(1)"),
    ],
)
def test_a_kernel_that_rounds_otherwise_for_the_real_tile_is_found(
    shell, monkeypatch, name, code, room
):
    given, member = tiled_and_ranked(shell, np, code), pure.member
    monkeypatch.setattr(check.data, "room", lambda *_: room)
    assert check.check(*given).is_exact
    last = 3001 % given[1].tile[0]

    def by_shape(function, *args, **named):
        result = function(*args, **named)
        if len(result) == last:
            result.real[-1, -1] = np.nextafter(result.real[-1, -1], 1e9)
        return result

    def swapped(owner, wanted):
        found = member(owner, wanted)
        return functools.partial(by_shape, found) if wanted == name else found

    monkeypatch.setattr(pure, "member", swapped)
    with pytest.raises(compare.RoundingError, match="rounded differently in tiles"):
        check.check(*given)


@pytest.mark.host
def test_a_product_written_as_an_operator_is_compared_too(shell):
    given = tiled_and_ranked(shell, np, "y = (p @ q.T - 9).argmin(1)")
    retiled = given[1].retiled
    given[1].retiled = lambda rows: retiled(rows).replace("@ q.T", "@ (q.T * (1 + 2e-16))")
    given[1].code = given[1].retiled(given[1].tile[0])
    with pytest.raises(compare.RoundingError, match="rounded differently in tiles"):
        check.check(*given)


def test_what_a_measured_run_left_is_not_changed_by_the_next_run(xp):
    total = xp.ones(9)
    left = compare.gather({"total": total}, sample=100)
    total += 1
    assert left["total"].data.tolist() == [1] * 9
