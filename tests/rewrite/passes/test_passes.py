"""Each pass: the examples in its docstring and in the manual, and the kinds that it must find."""

import gc
import importlib
import re
import textwrap

import numpy as np
import pytest
from support import ROOT
from support.cells import execute

import memexplorer as mx
from memexplorer.rewrite.code.assertion import overlap_test
from memexplorer.rewrite.model.prices import Loss
from memexplorer.rewrite.passes import safety
from memexplorer.rewrite.plan.kinds import PASSES

INPUTS = """x, z, c = make(2**18), make(2**18), make(2**18)
a, b, k = make(512, 16), make(256, 16), 5
A, alpha, v, m = make(512, 512), 1.5, make(512), c > 1
u, new = make(2**18), make(2**18)
"""
EXAMPLE = r"Before:\n(.*?)\n\nAfter:\n(.*)"


def without_guards(code):
    code = re.sub(r'(?ms)^ *assert .*?"[a-z -]*needs? [^"]*"\n', "", code)
    code = code.replace(f"{overlap_test('cp')}\n\n", "")
    return re.sub(r"\A%%gpumem.*\n", "", code).strip()


def show(case, xp, name, before):
    """A pass that only prepares is followed as far as its own change."""
    if (name in ("fuse", "masks", "history")) == (xp is np):
        pytest.skip("the example is for the other library")
    made = case(before, INPUTS + "del cp" * (xp is np))
    change = next(iter(PASSES[name](site := made.site())))
    safety.admit(site, change, is_for_a_budget=False)
    if not change.moves:  # test_history.py compares those
        made.assert_right({made.report.cell: change.applied()}, change.removes)
    return change.applied()


@pytest.mark.parametrize("name", [name for name in PASSES if name != "join"])
def test_the_example_in_a_docstring(case, xp, name):
    text = importlib.import_module(f"memexplorer.rewrite.passes.{name}").__doc__
    before, after = map(textwrap.dedent, re.search(EXAMPLE, text, re.S).groups())
    assert without_guards(show(case, xp, name, before)) == after.strip()


def manual():
    text = (ROOT / "docs/rewrites.md").read_text()
    return re.findall(r"(?ms)^### (\w+).*?```python\n(.*?)\n```.*?```python\n(.*?)\n```", text)


def test_the_manual_shows_each_kind_of_step():
    assert [name for name, *_ in manual()] == [
        "tile",
        "fuse",
        "masks",
        "algebra",
        "swap",
        "lists",
        "reuse",
        "history",
    ]


@pytest.mark.parametrize(("name", "before", "after"), manual(), ids=[m[0] for m in manual()])
def test_the_example_in_the_manual(case, xp, name, before, after):
    assert show(case, xp, name, before).partition("\n")[2] == after


TILES = {
    "rows": "y = cp.sqrt(((w[:128, None, :16] - w[None, :, :16]) ** 2).sum(-1))",
    "sum": "y = cp.sum((x - z) ** 2)",
    "extremes": "y = abs(w * 2 - w.T).max(axis=0)",
    "products": "y = cp.tanh(cp.tanh(w @ w) @ w) @ w[:, :3]",
    "sort": "y = cp.sort(w * 2 - w.T, axis=1)[:, :4].sum(1)",
    "columns": "y = cp.median(w * 2 - w.T, axis=0)",
    "fft": "y = abs(cp.fft.rfft(w * 2, axis=1)).max(1)",
    "function": "def f(v, s):\n    t = cp.exp(v * s)\n    return (t / t.sum(1)[:, None]).max(1)\n"
    "y = f(w, a)",
    "halo": "d = w[2:] - 2 * w[1:-1] + w[:-2]\ny = (d[1:] * d[:-1]).sum(1)",
    "roll": "y = (cp.roll(w, 1, 0) + cp.roll(w, -1, 0) - 2 * w).max(1)",
    "two sweeps": "y = ((x * z - x.mean()) ** 2).sum()",
    "target": "w[...] = cp.exp(cp.sin(w)) * cp.cos(w)",
    "picked": "y = (x * z)[z > 1].mean()",
    "triangle": "y = cp.triu(w * 2 - w.T, 1).sum(1)",
    "diagonal": "d = abs(w * 2 - w.T)\ncp.fill_diagonal(d, 9)\ny = d.min(1)",
    "eye": "d = w * 2 - w.T\ny = (d - 9 * cp.eye(len(d), dtype='f4')).argmax(1)",
    "counter": "e = cp.exp(w)\ny = (e / e.sum(1)[:, None])[cp.arange(len(w)), w[0].astype(int)]",
    "counted": "m = len(w)\nprint()\ny = cp.exp(w * 2)[cp.arange(m), w[0].astype(int)]",
    "reshape": "m = int(w.size**0.5)\nprint()\ny = cp.exp(w * 2).reshape(m, -1, 1).sum(1)",
    "norm": "y = cp.linalg.norm(w * 2 - w.T)",
    "method": "y = (w * 2 - w.T).max(1).reshape(-1, 1).argmax(0)",
    "flattened": "y = cp.exp(x.ravel()[:4096, None] - z.ravel()[:4096, None] * x[:64]).sum(1)",
    "variance": "t = w * 2 - w.T + 1000\ny = t[:, :9].var(axis=0), cp.std(t)",
    "pair": "t = w * 2 - w.T\ny = t.argmax(1), t.max(1)",
    "rolls": "y = sum(cp.roll(w, (i, 1), (0, 1)) * i for i in (-1, 2)).max(1)",
    "histogram": "t = w * 2 - w.T\ny, edges = cp.histogram(t, 20, (-3, 6))",
    "counts": "y = cp.histogram((w[:, None, :16] - w[:, :16]).ravel(), cp.arange(4))[0] / 2",
    "weighted": "y = cp.histogram(x * z, range=(0, n / 9), weights=(x - z).astype(float))[0]",
    "close": "y = cp.isclose(w * 2, w + 1, 0.1).sum(1)",
    "all close": "y = cp.allclose(w * 2, w + w.T, atol=9)",
    "average": "y = cp.average(w * 2 - w.T, axis=1, weights=w[0])",
    "cases": "y = cp.select([w < 1, w < 2], [w * 2, cp.exp(w)]).max(1)",
    "windows": "y = (cp.lib.stride_tricks.sliding_window_view(x, 5) ** 2).max(1)[::9].sum()",
    "padded fft": "y = abs(cp.fft.fft2(w.reshape(len(w), 1, -1), (2, 6 * n))).max((1, 2))",
    "deleted": "t = w * 2\ny = t.max(1) - t.min(1)\ndel t",
    "displayed": "cp.exp(cp.sin(w)) * cp.cos(w) + cp.sin(w * 2) * w",
}


@pytest.mark.parametrize("name", TILES)
def test_tiles(case, xp, name):
    if name in ("columns", "picked") and xp is not np and not case("x").computes:
        pytest.skip("the stand-in cannot sort or count")
    made = case(TILES[name])
    fix = made.fix("tile", "inline")
    assert fix.peak_after - fix.floor < 0.35 * (fix.peak_before - fix.floor)
    assert "at a time" in made.code
    assert made.on("x, z, w = make(50_001), make(50_001), make(517, 517)")
    assert made.on("x, z, w = make(9), make(9), make(7, 7)")


def test_a_view_of_each_tile_is_copied(case):
    made = case("y = cp.exp(w * 2)[:, :2]")
    fix = made.fix("tile", "lists")
    assert ([change.kind for change in fix.changes], fix.peak_after < 2**18) == (["tile"], True)
    assert made.on("w = make(333, 512)")


@pytest.mark.parametrize("short", ["p", "q"])
def test_an_array_made_before_the_loop_must_have_its_length(case, short):
    made = case("y = cp.exp(p[:, None] * q.ravel()[:, None] * x[:64]).sum()", "p = q = -x[:4096]")
    assert made.fix("tile").changes
    cells = made.edited(made.edits)
    with pytest.raises(AssertionError, match="the loop needs"):
        execute([*cells[:2], f"{short} = {short}[:1]", cells[2]], cp=made.runner)


@pytest.mark.parametrize("between", ["", "print()\n"])
def test_a_total_that_starts_as_a_number(case, between):
    loop = "for i in range(3):\n    t += cp.exp(cp.sin(w * i)) * w\ny = t.sum(1)"
    fix = case(f"t = 0\n{between}{loop}").fix("tile")
    assert between or fix.peak_after < 0.2 * fix.peak_before


def test_an_identity_keeps_the_size_that_it_was_given(case):
    made = case("y = (w * 2 + cp.eye(side)).sum(1)", "side = 512")
    assert made.fix("tile").changes
    assert not made.on("w = w[:1]")


def test_a_number_widens_a_masked_array_but_not_in_place(case, xp):
    made = case("y = cp.tanh(cp.sin(x) * 0.25)")
    assert made.fix("reuse").changes
    assert xp is not np or not made.on("x = np.ma.masked_less(x, 1)")


CARRIED = """def f(v):
    kept = None
    total = v * 0
    for i in range(3):
        total = total + v
        {}
    return total, kept"""


def test_a_loop_updates_its_own_array_in_place(case):
    made = case("y = f(x)", CARRIED.format("pass"))
    assert made.fix("reuse").peak_after == pytest.approx(2**20, 0.01)


@pytest.mark.parametrize(
    "alias",
    ["kept = kept if i else total", "if v[0] > 9: kept = total", "kept = [kept, total[1:]]"],
)
def test_but_not_one_that_it_may_have_shared(case, alias):
    made = case("y = f(x)", CARRIED.format(alias))
    assert made.fix("reuse").changes == []


def test_an_array_from_either_branch_is_reused_through_where(case):
    body = (
        "if k:\n        t = x * 2\n    else:\n        t = x + 2\n    return cp.where(t > 1, t, 0)"
    )
    made = case("y = f(x, 1)", f"def f(x, k):\n    {body}")
    assert made.fix("reuse").peak_after <= 1.6 * 2**20  # one array, a mask and its inverse
    assert made.then("y = f(x, 0)")


def test_a_renamed_array_is_still_reused(case):
    made = case("t = x * 2\nu = t - 1\nv = u / 3\ny = v * z")
    assert made.fix("reuse").peak_after == pytest.approx(2**20, 0.01)


def test_one_array_may_be_tiled_along_two_axes(case):
    made = case(TILES["extremes"])
    assert made.fix("tile").changes
    assert not made.on("w = w[:1]")


@pytest.mark.parametrize(
    ("edges", "is_tiled"),
    [("9, (0, 3)", True), ("bins, (0, 3)", True), ("9", False), ("9, ends", False)],
)
def test_a_histogram_is_tiled_only_with_edges_that_the_data_cannot_move(case, edges, is_tiled):
    made = case(f"t = x * z - 1\ny = cp.histogram(t[t > 1], {edges})", "bins, ends = 9, (0.0, 3.0)")
    made.fix("tile")
    assert ("+= " in made.code) == is_tiled
    assert made.then("y = y[0]")
    assert made.on("x[: 2**17] = 0")


@pytest.mark.parametrize(
    "call",
    [
        "histogram(x * z, edges)[0]",
        "digitize(x * z, edges).max()",
        "interp(x * z, edges, edges).sum()",
    ],
)
def test_the_check_makes_up_edges_that_are_sorted(case, call):
    made = case(f"y = cp.{call}", "edges = cp.linspace(0, 9, 12)")
    fix = made.fix("tile")
    assert (len(fix.changes), made.scope.verify(fix).ok) == (1, True)


@pytest.mark.parametrize(
    "call", ["hilbert(v)", "detrend(v)", "sosfiltfilt(sos, v)", "lfilter(sos[0, :3], poles, v)"]
)
def test_series_are_filtered_a_few_at_a_time(case, xp, call):
    made = case(
        f"y = abs(signal.{call}).max(1)",
        f"from {'scipy' if xp is np else 'cupyx.scipy'} import signal",
        "poles = cp.asarray([1, -0.4, 0.2])",
        "v, sos = w.astype(float), cp.asarray([[0.2, 0.4, 0.2, 1, -0.4, 0.2]])",
    )
    fix = made.fix("tile")
    assert fix.peak_after < fix.peak_before / 3
    assert made.scope.verify(fix).ok


@pytest.mark.host
@pytest.mark.parametrize("xp", [np])
@pytest.mark.parametrize("sigma", ["s", "s / 2", "(s, 1)", "pair"])
def test_a_halo_follows_the_variable_that_sets_it(case, sigma):
    made = case(
        f"y = (ndimage.gaussian_filter(w, {sigma}) * w).max(1)",
        "from scipy import ndimage\ns, pair = a * 15_000, (a * 15_000, 1.0)",
    )
    assert made.fix("tile").peak_after < 2**19
    assert made.on("a = 5e-4")


@pytest.mark.host
@pytest.mark.parametrize("xp", [np])
def test_an_axis_that_a_filter_skips_is_asserted(case):
    made = case(
        "y = (ndimage.gaussian_filter(w, pair) * w).max(1)",
        "from scipy import ndimage\npair = (n - 100.0, 1.0)",
    )
    assert made.fix("tile").changes
    assert not made.on("n = 102")


# What a cell may take from variables, the cell, and other values for them.
OPTIONS = {
    "an index": ("both, k = (1, 0), n - 100", "cp.cumsum(cp.sin(w), axis=both[k])", "n = 101"),
    "into a literal": ("k = n - 100", "cp.cumsum(cp.sin(w), axis=(1, 0)[k])", "n = 101"),
    "keywords": ("kw = {} if n == 100 else {'axis': 0}", "cp.sort(cp.sin(w), **kw)", "n = 1"),
    "arguments": ("more = (0,) * (n - 100)", "cp.sort(cp.sin(w), *more)", "n = 101"),
    "a size of one": ("s = n / 100", "ndimage.maximum_filter(w, (s, 5)) * w", "n = 500"),
    "a mode": (
        "kw = {'mode': 'nearest' if n == 100 else 'wrap'}",
        "ndimage.gaussian_filter(w, 2, **kw) * w",
        "n = 1",
    ),
    "a spread size": ("s = (n // 50,)", "ndimage.gaussian_filter(w, *s) * w", "n = 500"),
    "an outer sigma": (
        "s, all_s = 4, [1, n // 25]",
        "sum(ndimage.gaussian_filter(w, s) * w for s in all_s)",
        "n = 400",
    ),
    "coefficients": ("p = make(3, 512, 1)", "cp.polyval(p, w * 2)", "n = 1"),
    "edges": (
        "bins = [0.0, 1.0, 2.0, 5.0] if n == 100 else 10",
        "cp.histogram(x * z - 1, cp.asarray(bins))[0][None]",
        "n = 1",
    ),
}


@pytest.mark.host
@pytest.mark.parametrize("xp", [np])
@pytest.mark.parametrize("name", OPTIONS)
def test_other_options_give_the_same_or_fail_aloud(case, name):
    setup, code, change = OPTIONS[name]
    made = case(f"y = ({code}).max(1)", f"from scipy import ndimage\n{setup}")
    made.fix("tile")
    assert made.on(change) == (name not in ("an index", "into a literal", "a size of one"))


@pytest.mark.parametrize("call", ["signal.detrend(v, axis=0)", "cp.fft.rfft(v, 4000, axis=0)"])
def test_a_strided_tile_is_promised_the_workspace_that_the_whole_needed(case, xp, call):
    scipy = "scipy" if xp is np else "cupyx.scipy"
    setup = f"from {scipy} import signal\nv = make(2000, 1024, dtype='f8')"
    made = case(f"y = abs({call}).max(0)", setup)
    fix = made.fix("tile", budget=made.scope.profile().peak // 4)
    names = execute(made.cells[:-1], cp=xp)
    if xp is not np:
        xp.fft.config.get_plan_cache().clear()
    gc.collect()  # or older arrays may be freed inside the block, and hide its peak
    with mx.track() as report:
        execute(made.edited(made.edits)[-1:], **names)
    peak = (report.host if xp is np else report.gpu).peak_bytes
    assert fix.peak_after == pytest.approx(peak, rel=0.1)


def test_a_padded_transform_is_tiled_for_any_length(case):
    made = case("y = (abs(cp.fft.rfft(w, n=8 * n, axis=0)) ** 2).max(axis=0)")
    assert made.fix("tile").peak_after < 2**19
    assert made.on("n = 77")


def test_an_axis_that_is_worked_out_is_asserted(case):
    made = case("y = cp.exp(cp.sin(w)).max(axis=n // 50 - 1)")
    assert made.fix("tile").changes
    assert (made.on("w = make(333, 40)"), made.on("n = 50")) == (True, False)


@pytest.mark.host
@pytest.mark.parametrize("xp", [np])
@pytest.mark.parametrize(
    "call",
    ["gaussian_filter(w, 2)", "uniform_filter(w, 5)", "laplace(w)", "convolve1d(w, [1, 2, 1], 0)"],
)
def test_a_filter_gets_a_halo(case, call):
    made = case(f"y = (ndimage.{call} * w).max(1)", "from scipy import ndimage")
    assert made.fix("tile").peak_after < 2**19
    assert made.on("w = make(333, 40)")


@pytest.mark.parametrize(
    ("cell", "arrays"),
    [
        ("z[1:-1] = 0.5 * (x[2:] + x[:-2])", 0),
        ("z += a * cp.exp(cp.sin(x))", 0),
        ("y = cp.where(x > 1, x > 2, 0.5) * 2 + (z > 2) * 0.5", 2),
        ("y = cp.clip(x - z, 0, None) * cp.clip(x + z, None, 2)", 1),
        ("p = w[0] * 2; q = w + 1\ns = q * 3; t = s - 1\ny = p[:, None] * t", 1),
        ("y = cp.sqrt(((w[:, None, :8] - w[None, :, :8]) ** 2).sum(-1))", 1),
        ("s = cp.sin(x)\nc = cp.cos(x)  # keep me\ntotal = s + c\ny = total * 2", 1),
        ("def f(xp, v):\n    return xp.exp(xp.sin(v)) * (1 - a)\ny = f(cp, x)", 1),
        ("def f(v):\n    t = cp.sin(v)\n    return t * 2, t + v\np, q = f(x)", 2),
    ],
)
@pytest.mark.cupy
@pytest.mark.parametrize("xp", ["cupy"], indirect=True)
def test_fusing(case, cell, arrays):
    made = case(cell)
    assert made.fix("fuse").peak_after == pytest.approx(arrays * 2**20, abs=2**12)
    assert ("# keep me" in made.code) == ("# keep me" in cell)
    assert "1 - a" not in made.code.partition("@cp.fuse()")[2].partition("\n\n")[0]


@pytest.mark.cupy
@pytest.mark.parametrize("xp", ["cupy"], indirect=True)
def test_small_integers_are_fused_as_the_floats_that_a_number_makes_them(case):
    made = case("y = ((u - u.min()) * a / 0.01).astype('u1')", "u = (x * 60).astype('u1')")
    assert made.fix("fuse").peak_after == pytest.approx(2**18, abs=2**12)
    assert made.on("a = 2e-4")
    assert not made.on("a = 2")  # the product would be of bytes


def test_a_kernel_for_an_update_of_ours_raises_if_it_does_not_fit(case, xp):
    """A kernel's `+=` does not raise where its operand is the larger."""
    if xp is np:
        pytest.skip("NumPy does not fuse")
    made = case("y = cp.tanh(cp.roll(w, 1) * w + u * u + w)", "u = w + 1")
    made.fix("reuse", "fuse", budget=2**20 + 2**16)
    assert "    y += u * u" in made.code
    cells = made.edited(made.edits)
    with pytest.raises(ValueError) as caught:
        execute([*cells[:2], "w = w[:1]", cells[2]], cp=made.runner)
    assert any(entry.name == "broadcast_to" for entry in caught.traceback)


def test_overwriting_an_input_has_a_price(case):
    made = case("x = 2 * (cp.sin(x) + 1)")
    (choice,) = made.scope.choices(made.fix())
    assert (choice.saved_bytes, "overwritten" in choice.price) == (pytest.approx(2**20, 0.05), True)


@pytest.mark.parametrize(
    ("cell", "spelling"),
    [
        ("y = a * w @ w[0]", "w @ (a * w[0])"),
        ("y = d @ d @ d[0]", "d @ (d @ d[0])"),
        ("p = d @ d\ny = p @ d[0]", "d @ (d @ d[0])"),
        ("y = (w * w[0][:, None]).mean(0)", "w[0] @ w / w.shape[0]"),
        ("y = cp.trace(w[:, :8] @ w[:8])", "y = (w[:, :8] * |ij,ji->"),
        ("y = cp.diag(w[:, :8] @ w[:8]) * 2", "sum(axis=1)|ij,ji->i"),
        ("y = (w[:64, :, None] * w[None, :, :64]).sum(axis=1)", "w[:64] @ w[:, :64]"),
        ("y = d + cp.tile(w[:1], (512, 1))", "broadcast_to"),
        ("p, q = cp.meshgrid(w[0], w[1])\ny = p * q", "copy=False"),
        ("i, j = cp.mgrid[:512, :512]\ny = i * j", "ogrid"),
    ],
)
def test_algebra(case, cell, spelling):
    made = case(cell, "d = w.astype('f8')")
    fix = made.fix("algebra", "join")
    assert any(each in made.code for each in spelling.split("|"))
    assert fix.saving >= 0.9 * 2**20


@pytest.mark.parametrize(
    "cell",
    ["z[m] = z[m] * z[m] + x[m]", "z[m] += x[m]", "y = d[m].mean()", "p = d[m]\ny = p.sum()"],
)
def test_masks(case, cell):
    made = case(cell, "m, d = x > 0.1, x.astype('f8')")
    fix = made.fix()
    assert fix.peak_after < 0.3 * fix.peak_before


@pytest.mark.parametrize(
    ("cell", "arrays"),
    [
        ("y = cp.exp(cp.sin(x))", 1),
        ("t = cp.sin(x)\ny = cp.exp(t)", 1),
        ("def f(v):\n    v = cp.sin(v)\n    return cp.exp(v)\ny = f(x)", 1),
        ("for _ in range(2):\n    if a:\n        z += cp.sqrt(cp.sin(x) + 2)", 1),
    ],
)
def test_reuse(case, cell, arrays):
    assert case(cell).fix("reuse").peak_after == pytest.approx(arrays * 2**20, abs=2**17)


def test_an_array_is_deleted_after_its_last_use(case):
    made = case("big = step(x)\nmore = step(big)\ny = step(more)", "def step(v): return v.copy()")
    assert made.fix("release").removes == ["big"]
    assert "more = step(big)\ndel big\n" in made.code


def test_an_old_value_goes_first_only_where_nobody_can_miss_it(case):
    loop = "for _ in range(3):\n    y = x.copy()"
    made = case("def f():\n" + textwrap.indent(loop, "    ") + "\n    return y\nr = f()")
    assert made.fix("release", budget=2**20 + 2**12).peak_after == pytest.approx(2**20, abs=2**12)
    fix = case(loop).fix("release")
    assert (fix.changes, list(fix.priced)) == ([], [(Loss.LAST_GOOD_VALUE.of("y"),)])
