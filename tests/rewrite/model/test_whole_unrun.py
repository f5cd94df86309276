"""Cells that have not run: what the plan takes them to need, against really running them."""

import numpy as np
import pytest
from support import M
from support.whole import peak_of

import memexplorer as mx
from memexplorer.core.operands import Source
from memexplorer.rewrite.model.whole import cells as whole
from memexplorer.rewrite.model.whole import staleness
from memexplorer.rewrite.plan.goal import Goal
from memexplorer.rewrite.plan.whole.planner import of_cells

pytestmark = pytest.mark.host
START = """M = 2**20
x = xp.arange(M) / M
image, points = x.reshape(1024, 1024), x[:6000].reshape(2000, 3)
edges = xp.linspace(0, 1, 301)"""
IMPORTS = {
    "numpy": "import numpy as xp\nfrom scipy import ndimage, signal, spatial",
    "cupy": "import cupy as xp\nfrom cupyx.scipy import ndimage, signal",
}
# None of these has a row in the table of operations.
CALLS = [
    "y = xp.histogram(x, bins=edges)[0][:, None] * x[:9000]",
    "y = xp.histogram2d(x, x, bins=40)[0].reshape(-1, 1) * x[:2000]",
    "y = xp.kron(image[:, :40], image[:30, :4])",
    "y = xp.convolve(x, x[:500])",
    "y = xp.indices((1500, 900))",
    "y = xp.random.permutation(3 * M) * 2",
    "y = xp.take(image, xp.arange(3000) % 9, axis=1)",
    "y = image.take(xp.arange(3000) % 9, 0)",
    "y = xp.lib.stride_tricks.sliding_window_view(x, 4) * 2",
    "y = xp.linalg.lstsq(x.reshape(-1, 4), x[::4], rcond=None)[0][:, None] * x",
    "y = ndimage.zoom(image, 2, order=1)",
    "y = ndimage.zoom(x[:960_000].reshape(80, 100, 120), 1.3, order=0)",
    "y = xp.split(x[:1_000_000].reshape(50, -1), 4, axis=1)[0] * 2",
    "y = signal.stft(x.reshape(32, -1), nperseg=256)[2]",
    "y, count = ndimage.label(image > 0.5)",
    "y = ndimage.binary_erosion(image > 0.5) * image",
    "y = signal.fftconvolve(image, image[:9, :9], mode='same')",
    "k = int(x.argmin())\ny = x[k : k + 3, None] * x",
    "k = int(x.argmax()) + 1\ny = x[:k] * 2",
    "y = xp.stack([xp.roll(x, k) for k in xp.arange(3).tolist()])",
    "y = xp.array([float(x[0]), float(x[1]), 2.0])[:, None] * x",
]
LIBRARIES = ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)]


def planned(shell, later, budget=2**40, library="numpy"):
    shell.restart([IMPORTS[library], START])
    record = mx.recording()._record
    cells = whole.of_history(record, shell.ipython.history_manager.input_hist_raw)
    return of_cells(record, [*cells, whole.Cell(Source("code cell 3", later))], Goal(budget)).fix()


def unsized(fix):
    return [gap.code for gap in fix.gaps]


def assert_is_sized(shell, later):
    fix = planned(shell, later)
    shell.restart([IMPORTS["numpy"], START, later])
    assert (fix.peak_before, unsized(fix)) == (pytest.approx(peak_of(np), rel=0.02), [])


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("later", CALLS)
def test_a_call_without_a_row_is_sized(shell, later, library):
    fix = planned(shell, later, library=library)
    shell.restart([IMPORTS[library], START, later])
    model, real = fix.first.graph.results["y"], shell.names["y"]
    assert (model.shape, model.dtype, unsized(fix)) == (real.shape, real.dtype, [])
    assert fix.peak_before == pytest.approx(peak_of(shell.names["xp"]), rel=0.15)


def test_a_result_far_larger_than_its_inputs_is_never_made(shell):
    fix = planned(shell, "p = x[:600_000].reshape(-1, 3)\ny = spatial.distance.cdist(p, p)")
    assert fix.first.graph.results["y"].shape == (200_000, 200_000)
    assert fix.peak_before == pytest.approx(8 * 200_000**2, rel=0.01)


def test_a_workspace_that_grows_with_all_pairs(shell):
    later = "from scipy import stats\ny = stats.theilslopes(x[:2000], x[:2000])[0]"
    fix = planned(shell, later)
    shell.restart([IMPORTS["numpy"], START, later])
    assert fix.peak_before == pytest.approx(peak_of(np), rel=0.2)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "call",
    [
        "rfft(xp.ones((4096, 50 * k, 60), 'f4'), axis=0)",
        "rfft(xp.ones((80 * k, 96, 1500), 'f4'))",
        "rfft2(xp.ones((4 * k, 2048, 2048), 'f4'))",
        "irfft2(xp.ones((4 * k, 2048, 1025), 'c8'), s=(2048, 2048))",
        "irfftn(xp.ones((12 * k, 1024, 513), 'c8'), (12 * k, 1024, 1024), (0, 1, 2))",
        "fft(xp.ones((1000 * k, 4099), 'c8'))",
    ],
)
def test_a_transform_is_sized(shell, call, library):
    """Its input is larger than a trial may be, and its workspace hangs on its lengths."""
    later = f"k = {1 if library == 'numpy' else 8}\ny = xp.fft.{call}"
    mx.release("fft")
    fix = planned(shell, later, library=library)
    shell.restart([IMPORTS[library], START, later])
    assert fix.peak_before == pytest.approx(peak_of(shell.names["xp"]), rel=0.1)


@pytest.mark.parametrize(
    "call",
    ["xp.compress(x.ravel() > 0.5, x)", "xp.bincount((x * M).astype(int))", "xp.load('a.npy')"],
)
def test_what_hangs_on_the_data_is_named_but_not_what_follows_from_it(shell, call):
    fix = planned(shell, f"a = {call}\nb = xp.sqrt(a)\nc = xp.cumsum(b + 1)")
    assert unsized(fix) == [call]


def test_sizing_writes_no_file_and_draws_none_of_the_users_numbers(shell, tmp_path):
    later = f"r = xp.save({str(tmp_path / 'a')!r}, x), x.tofile({str(tmp_path / 'b')!r})\n"
    np.random.seed(3)
    fix = planned(shell, f"{later}xp.random.seed(9)\ny = xp.random.permutation(x)")
    assert fix.first.graph.results["y"].shape == (M,)
    assert np.random.random() == np.random.RandomState(3).random()
    assert not list(tmp_path.iterdir())


def test_a_cell_that_has_not_run_is_a_reader(shell):
    sums = "a = xp.cumsum(x)\nb = xp.cumsum(a)\nc = xp.cumsum(b)\nr = float(c[-1] + x[0])"
    shell.restart(["import numpy as xp", "M = 2**20\nx = xp.arange(M) / M", *sums.split("\n")])
    record = mx.recording()._record
    cells = whole.of_history(record, shell.ipython.history_manager.input_hist_raw)
    later = whole.Cell(Source("code cell 7", "big = xp.tile(a, 3)\nprint(big.max())"))
    fix = of_cells(record, [*cells, later], Goal(40 * M)).fix()
    assert (fix.peak_before // M, fix.peak_after // M, "a" in fix.removes) == (56, 32, False)


@pytest.mark.parametrize(
    ("later", "named"),
    [
        ("t, ys = 0, []\nwhile t < 1:\n    ys.append(x * t)\n    t += 0.004", "while t < 1"),
        ("ys = [x * 2 for k in range(int(x.sum()) % 9)]", "for … in range(int(x.sum()) % 9)"),
        ("ys = {k: x * k for k in range(30)}", "for … in range(30)"),
        ("y = stats.norm.rvs(size=(3000, 3000))", "stats.norm.rvs(size=(3000, 3000))"),
        (
            "for _ in range(int(x.sum()) % 9):\n    x = xp.tile(x, 2)",
            "for … in range(int(x.sum()) % 9)",
        ),
        ("n = 0\nfor _ in range(800):\n    n += 9999\ny = xp.ones(n)", "for … in range(800)"),
        ("y = x[:9] if x.all() else xp.ones(8 * M)", "if x.all()"),
        (
            "ys = []\nfor t in range(500):\n    if t % 50 == 0:\n        ys.append(x * t)",
            "if t % 50 == 0",
        ),
        ("step = 64 if x.all() else 1\ny = x[::step] * 2", "if x.all()"),
        (
            "d, e = 0.5, float(x.max())\nwhile e > 0.1:\n    d /= 2\n    e /= 2\n"
            "n = int(1 / d)\ny = xp.ones(2 * n)",
            "while e > 0.1",
        ),
        (
            "import collections\nq = collections.deque()\n"
            "for k in range(6000):\n    q.append(edges * k)",
            "q.append(edges * k)",
        ),
        ("n = 10\nif x.any():\n    n = 8 * M\ny = xp.ones(n)", "if x.any()"),
        ("y = x[:10]\nif x.any():\n    y = x\nz = y[:, None] * x[:8]", "if x.any()"),
        ("for k in range(200):\n    if k == 150:\n        y = xp.ones(8 * M)", "if k == 150"),
    ],
)
def test_what_the_peak_hangs_on_is_named(shell, later, named):
    assert unsized(planned(shell, f"from scipy import stats\n{later}")) == [named]


HOOKED = "class Set:\n    def __len__(self):\n        return len(xp.ones(9 * M))\n"
CYCLE = "class Run:\n    def __init__(self):\n        self.u, self.go = x * 2, self.stop\n"


@pytest.mark.parametrize(
    "later",
    [
        "ys = [x * t for t in range(120) if t % 20 == 7]",
        "ys = []\nfor t in range(99):\n    if t % 20 != 7:\n        continue\n    ys.append(x * t)",
        "ys = [[x * i + j for i in range(9)] for j in range(9)]",
        "ys = [None] * 40\nfor t in range(40):\n    ys[t] = x * t",
        "ys = ()\nfor t in range(99):\n    ys += (x * t,)",
        "ys, y = [], x\nwhile y.max() > 0.1:\n    y = y / 2\n    ys = [y] + ys",
        "a = b = c = d = x\nfor t in range(99):\n    a, b, c, d = b, c, d, d * 2",
        "s = {'u': x[:9]}\nwhile s['u'].std() < 9:\n    s['u'] = s['u'].repeat(2)",
        "s = {'n': 9}\nif x.any():\n    s['n'] = 9 * M\ny = xp.ones(s['n'])",
        "y = x * 2\nif x.all():\n    y = None\nz = x * 3",
        "k = x.reshape(1024, -1) * 2\nk += k.T",
        HOOKED + "print(bool(Set()))",
        CYCLE + "    def stop(self):\n        pass\nfor _ in range(9):\n    run = Run()",
    ],
)
def test_code_that_the_graph_shows_in_part_is_not_said_to_fit(shell, later):
    assert planned(shell, later).fits(2**40) is None


@pytest.mark.parametrize(
    "later",
    [
        "y = x\nwhile len(y) < 8 * M:\n    y = xp.concatenate([y, y])",
        "y = x[:1000]\nfor _ in range(13):\n    y = xp.concatenate([y, y])",
        "ys, i = [], 0\nwhile i < 9:\n    ys.append(x * 2)\n    i += 1",
        "n = 1\nfor _ in range(23):\n    n *= 2\ny = xp.zeros(n)",
        "for k in range(24):\n    y = xp.zeros(2**k)",
        "u, steps = x * 2, 0\nfor _ in range(100):\n    u = u * 0.5 + x\n    steps += 1",
        "y = x * 2 + x\nif y.any():\n    print(y.max())",
    ],
)
def test_a_loop_is_followed_while_its_sizes_change(shell, later):
    assert_is_sized(shell, later)


def test_a_default_of_a_method_counts(shell):
    assert_is_sized(shell, "class C:\n    def f(self, flat=x * 2):\n        pass\ny = x * 3")


def test_all_positions_may_be_found(shell):
    assert_is_sized(shell, "a = xp.flatnonzero(x >= 0)\nb = xp.sqrt(a)")


def test_the_length_of_what_a_mask_picks_is_not_taken_for_the_masks(shell):
    picking = "y = points[points[:, 0] > 0.003]\nd = xp.abs(y[:, None] - points[None]).sum(-1)\n"
    later = picking + "count = len(d) + d.size\nnearest = d.argmin(1)"
    (edited,) = (text for s, text in planned(shell, later, 30 * M).edits.items() if not s.cell)
    counts = [
        shell.restart([IMPORTS["numpy"], START, t]) and shell.names["count"]
        for t in (later, edited)
    ]
    assert counts == [951 * 2001] * 2


@pytest.mark.parametrize(
    ("later", "named"),
    [
        ("n = xp.arange(301)\ny = edges.repeat(n)", "edges.repeat(n)"),
        ("import matplotlib.pyplot as p\np.hist2d(edges, edges)", "p.hist2d(edges, edges)"),
        ("print(sorted(edges))", "sorted(edges)"),
        ("import json, tables_of_mine", "import json, tables_of_mine"),
        ("def f(flat=xp.load('a.npy')):\n    pass", "xp.load('a.npy')"),
        ("class C:\n    def f(self, flat=xp.load('a')):\n        pass", "xp.load('a')"),
        ("import matplotlib.pyplot as p\np.plot([1, 2])\nprint(round(x.max()))", None),
        ("import functools\n@functools.cache\ndef f(n=3):\n    pass", None),
    ],
)
def test_only_what_is_known_to_need_little_is_passed_over(shell, later, named):
    assert unsized(planned(shell, later)) == [named] * bool(named)


@pytest.mark.parametrize(
    ("call", "has_a_row"),
    [("xp.compress(v.ravel() > 0.99, v)", False), ("xp.argwhere(v > 0.99)", True)],
)
def test_a_recorded_length_that_hangs_on_the_values_is_not_used_again(shell, call, has_a_row):
    hits = f"def hits(v):\n    return {call}\nfew = hits(image)"
    shell.restart([IMPORTS["numpy"], START, hits])
    record = mx.recording()._record
    cells = whole.of_history(record, shell.ipython.history_manager.input_hist_raw)
    later = whole.Cell(Source("code cell 4", "many = hits(image + 1)"))
    fix = of_cells(record, [*cells, later], Goal(2**40)).fix()
    assert unsized(fix) == ([] if has_a_row else [call])
    assert not has_a_row or fix.first.graph.results["many"].shape == (M, 2)


@pytest.mark.parametrize(
    "holding",
    ["def f(v=y):\n    pass", "fs = []\ndef keep(v):\n    fs.append(lambda: v)\nkeep(y)"],
)
def test_a_function_holds_an_array_after_its_name_has_gone(shell, holding):
    assert planned(shell, f"y = x * 2\n{holding}\ndel y\nz = x * 3").peak_before // M == 24


GRID = "class Grid:\n    def resize(self, n):\n        self.n = n\ngrid = Grid()"
GLOBAL = "n = 1\ndef choose(k):\n    global n\n    n = k"


@pytest.mark.parametrize(
    ("first", "edited", "last", "is_stale"),
    [
        (GRID, "grid.resize(8)", "y = xp.ones(grid.n)", True),
        ("c = {'g': {}}\ng = c['g']", "g['n'] = 8", "y = xp.ones(c['g']['n'])", True),
        ("v = edges.reshape(-1)[2:]", "v[:8] = 2", "y = xp.argwhere(edges > 1)", True),
        ("v = edges.copy()", "v[:8] = 2", "y = xp.argwhere(edges > 1)", False),
        (GLOBAL, "choose(8)", "y = xp.ones(n)", True),
        ("pass", "xp.save('scan.npy', xp.ones(8))", "y = xp.load('scan.npy')", True),
        ("pass", "z = edges * 8", "y = xp.argwhere(z > 1)", True),
        ("def top(v):\n    return v.max()", "print(top(edges) * 8)", "y = top(edges)", False),
    ],
)
def test_what_an_edit_makes_stale(shell, tmp_path, monkeypatch, first, edited, last, is_stale):
    monkeypatch.chdir(tmp_path)
    shell.restart(["import numpy as xp", START, first, edited, last, edited.replace("8", "9")])
    runs = whole.runs_in(mx.recording()._record, shell.ipython.history_manager.input_hist_raw)
    assert staleness.marked([*runs[:-3], runs[-1], runs[-2]], runs)[-1].is_stale is is_stale


def test_a_statement_that_is_repeated_makes_its_readers_stale(shell):
    shell.restart(["import numpy as xp", "n = 2\nn *= 2", "y = xp.ones(n)"])
    runs = whole.runs_in(mx.recording()._record, shell.ipython.history_manager.input_hist_raw)
    again = whole.Cell(Source("code cell 3", "n *= 2"))
    assert staleness.marked([*runs[:-1], again, runs[-1]], runs)[-1].is_stale


def test_a_list_of_lists_has_all_its_arrays(shell):
    fix = planned(shell, "ys = [[x * j for _ in range(9)] for j in range(7)]")
    assert fix.peak_before == pytest.approx((1 + 9 * 7) * 8 * M, rel=0.01)
