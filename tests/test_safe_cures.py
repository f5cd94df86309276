"""A rerun repeats no change unasked, and no data is dropped from a live kernel by default."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import HAS_GPU, M
from support.rerunning import LIMIT, SETUP, TOO_MUCH, WASTEFUL, Session

import memexplorer as mx
from memexplorer.rewrite.interpret.deeds import Deed, deed_of
from memexplorer.rewrite.plan import outcome
from memexplorer.rewrite.verify import sizing

pytestmark = [
    pytest.mark.host,
    pytest.mark.skipif(HAS_GPU, reason="with a GPU, limits apply to it"),
]
# With three arrays of 2 MiB it fits only in place, so a rewrite is the cure.
HEAVY = "y = np.exp(np.sin(c) * c) * np.cos(c) + np.tanh(c) * (np.sqrt(c) + np.log1p(c))"


@pytest.fixture
def session(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("memexplorer.actions.limits._card", lambda _: None)  # even with CuPy loaded
    yield Session(shell)
    mx.set_limit(None)


def fails(session, *cells):
    """The plan for the last of these cells, which runs out of memory for what a view keeps."""
    session.start([SETUP, *cells[:-1], WASTEFUL, cells[-1]], LIMIT)
    return session.report.plan()


MODEL = """class Model:
    def __init__(self):
        self.w, self.steps = np.arange(9.0), 0
    def step(self):
        self.w *= 2
    def count(self):
        self.steps += 1
    def forward(self):
        self.h = self.w + 1
model = Model()"""

# An earlier cell, what the failing cell does first, and what must come out as after one run.
CHANGES = {
    "a store": ("pass", "a[:] = a - 0.5", "a"),
    "a function": ("def dark(x):\n    x -= 0.25", "dark(a)", "a"),
    "a method": (MODEL, "model.step()", "model.w"),
    "an attribute": (MODEL, "model.count()", "model.steps"),
    "a shuffle": ("order = np.arange(50)", "rng.shuffle(order)", "order, rng.random()"),
    "a draw": ("pass", "noise = rng.normal(size=9)", "noise, rng.random()"),
    "one number drawn": ("pass", "u = rng.random()", "u"),
    "the global state": ("np.random.seed(1)", "noise = np.random.rand(9)", "noise"),
    "Python's random": ("import random\nrandom.seed(2)", "u = random.random()", "u"),
    "a RandomState": ("state = np.random.RandomState(4)", "u = state.rand(3)", "u"),
    "an iterator": ("batches = iter([1, 2, 3])", "first = next(batches)", "first"),
    "a loop over one": ("it = iter([1, 2])", "n = 0\nfor k in it:\n    n += k", "n"),
    "a comprehension": ("pairs = iter([(1, 2), (3, 4)])", "d = {k: v for k, v in pairs}", "len(d)"),
    "a default": (
        "import collections\ngroups = collections.defaultdict(list)",
        "n = len(groups)\ngroups['new']",
        "n",
    ),
    "a list": ("log = []", "log.append(1)", "log"),
    "a queue": ("jobs = [1, 2, 3]", "job = jobs.pop()", "job, jobs"),
    "a dict": ("seen = {'n': 0}", "seen['n'] += 1", "seen['n']"),
    "a number": ("t = 0.0", "t += 0.1", "t"),
    "a global": ("n = 0\ndef tick():\n    global n\n    n += 1", "tick()", "n"),
    "a swap": ("p, q = 1, 2", "p, q = q, p", "p, q"),
    "a sort": ("v = np.array([3, 1, 2])", "lowest = int(v[0])\nv.sort()", "lowest"),
    "an out by position": ("v = np.arange(5.0)", "np.multiply(v, 2, v)", "v"),
    "a call without a row": ("v = np.zeros(5)", "np.add.at(v, [1], 1)", "v"),
    "a view from between": ("top_rows = a[:3]", "top_rows += 1", "a, top_rows"),
    "a change between": ("a *= 2\nb[0] = rng.random()", "a += 1", "a, b"),
    "a store after a read": (MODEL, "old = hasattr(model, 'h')\nmodel.h = 1", "old"),
    "a default of getattr": (MODEL, "model.h = getattr(model, 'h', 0) + 1", "model.h"),
    "a mapped function": ("log = []", "list(map(lambda k: log.append(k), [1]))", "log"),
    "a lambda": ("T = 10.0\ncooled = lambda: 0.9 * T", "T = cooled()", "T"),
    "a bit generator": ("g = np.random.Generator(np.random.PCG64(4))", "u = g.random()", "u"),
    "a generator as a seed": ("pass", "u = np.random.default_rng(rng).random(3)", "u"),
    "a masked reset": ("v = np.ones(9)", "np.copyto(v, 0.0, where=v < 0)\nv += 1", "v"),
    "a flag in an array": ("on = np.ones(1)", "n = 1 if on[0] else 2\non[0] = 0", "n"),
    "a late seed": ("state = np.random.RandomState()\nstate.seed(4)", "u = state.rand(3)", "u"),
    "a slice of a list": ("levels = [1.0]", "levels[:0] = [0.0]", "levels"),
    "a branch": ("pass", "if a[0, 0] >= 0:\n    a += 1", "a"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_cure_starts_from_the_cell_that_made_a_changed_input(session, name):
    earlier, change, look = CHANGES[name]
    wanted = session.wanted([SETUP, earlier, f"{change}\n{TOO_MUCH}"], f"{look}, top")
    plan, failed = fails(session, earlier, f"{change}\n{TOO_MUCH}"), session.report
    assert re.search(r"changed `.*: run In\[\d+\].* again first", failed.findings[0].message)
    assert (plan.steps[0].kind, plan.fits) == ("restart", True)
    session.follow(plan, failed=failed.cell)
    assert session.look(f"{look}, top") == wanted


def test_a_rerun_that_skips_that_cell_fails_aloud(session):
    session.attempt(fails(session, cell := f"a -= 1\n{TOO_MUCH}").before)
    assert issubclass(session.attempt(cell), NameError)


def test_every_failed_attempt_is_undone(session):
    cell = f"a -= 1\n{TOO_MUCH}"
    wanted = session.wanted([SETUP, cell], "a")
    fails(session, cell)
    assert issubclass(session.attempt(cell), MemoryError)
    session.follow(session.report.plan(), failed=session.report.cell)
    assert session.look("a") == wanted


def test_the_user_has_made_the_input_again(session):
    fails(session, "v = np.zeros(3)", f"v += 1\n{TOO_MUCH}")
    failed = session.report
    session.attempt("v = np.zeros(3)")
    assert (failed.plan().edits, failed.plan().choices) == ({}, [])


ODE = """from scipy.integrate import ode
solver = ode(lambda t, y: -y).set_integrator('dopri5').set_initial_value([1.0], 0.0)"""
TABLE = "import pandas as pd\ndf, cut = pd.DataFrame({'x': a[0]}), 0.5"
UNDOABLE = {
    "a file": ("pass", "with open('log.txt', 'a') as f:\n    f.write('x')", "add to a file"),
    "an open file": ("log = open('log.txt', 'w')", "print(1, file=log)", "changed `log`"),
    "a file read and saved": (
        "np.save('n.npy', 0)",
        "np.save('n.npy', np.load('n.npy') + 1)",
        "add to a file",
    ),
    "a file under two names": ("np.save('n', 0)", "np.save('n', np.load('n.npy') + 1)", "a file"),
    "a read by another holder": (
        "import pandas as pd\nraw = a[:9, :3].copy()\ndf = pd.DataFrame(raw, copy=False)",
        "total = float(df.sum().sum())\nraw[:] = 0",
        "changed `raw`",
    ),
    "loaded data": ("np.save('v.npy', a[0])\nv = np.load('v.npy')", "v -= 1", "other data"),
    "unseeded data": ("v = np.random.default_rng().random(9)", "v -= 1", "other data"),
    "an unknown call": ("import operator\nv = [1]", "operator.iadd(v, [2])", "`operator.iadd"),
    "a generator": (
        "def count():\n    yield from range(9)\nit = count()",
        "k = next(it)",
        "may have changed `it`",
    ),
    "a zip, which may hold a generator": (
        "pairs = zip('ab', (k for k in [1, 2]))",
        "d = {k: v for k, v in pairs}",
        "may have changed `pairs`",
    ),
    "a closure's state": (
        "def make(seen=[]):\n    seen.append(1)",
        "make()",
        "`seen.append(1)`",
    ),
    "a callback": (
        "import heapq\nlog = []",
        "heapq.nlargest(1, [1], key=lambda k: log.append(k))",
        "may have changed",
    ),
    "a library's iterator": ("tiles = np.ndindex(4, 4)", "i, j = next(tiles)", "changed `tiles`"),
    "a solver": (ODE, "y = solver.integrate(solver.t + 1)", "changed `solver`"),
    "a sampler": ("from scipy.stats import qmc\ns = qmc.Halton(2)", "p = s.random(4)", "`s`"),
    "hidden draws": (
        "from scipy import optimize as o\nnp.random.seed(0)",
        "o.differential_evolution(o.rosen, [(0, 2)] * 2, maxiter=1)",
        "`o.differential_evolution",
    ),
    "a copy of an object": (
        f"import copy\n{MODEL}",
        "copy.copy(model)\nmodel.steps = 5",
        "changed",
    ),
    "a name in a string": (TABLE, "cut = len(df.query('x > @cut'))", "changed"),
    "a look for a file": ("import os", "new = os.path.exists('r.npy')\nnp.save('r', 0)", "exists"),
    "a setting": ("import sys", "sys.path += []", "`sys.path"),
}


@pytest.mark.parametrize("name", UNDOABLE)
def test_where_it_cannot_it_is_a_choice_that_says_so_first(session, name):
    earlier, change, words = UNDOABLE[name]
    plan = fails(session, earlier, f"{change}\n{TOO_MUCH}")
    assert (plan.before, plan.edits, plan.steps) == ("", {}, [])
    (choice,) = plan.choices
    assert choice.message.startswith(choice.price)
    assert words in choice.price
    session.follow(plan.taking(choice), failed=session.report.cell)


def test_a_write_into_an_array_of_a_librarys_object_is_not_repeated(session):
    earlier = "from scipy import sparse\nS = sparse.csr_matrix(a[:20, :20])"
    plan = fails(session, earlier, f"np.log1p(S.data, S.data)\n{TOO_MUCH}")
    assert (plan.steps, [choice.kind for choice in plan.choices]) == ([], ["restart"])


@pytest.mark.parametrize(
    ("path", "is_listed"),
    [
        ("cupy.cuda.Stream().use", False),
        ("cupy.cuda.set_allocator", False),
        ("cupy.cuda.Stream.null.synchronize", True),
        ("cupyx.scipy.ndimage.zoom", True),
        ("matplotlib.axes._axes.Axes().invert_yaxis", False),
        ("matplotlib.pyplot.gca", False),
        ("matplotlib.pyplot.plot", True),
        ("matplotlib.pyplot.subplots().set_title", True),
    ],
)
def test_which_calls_may_run_twice(path, is_listed):
    assert deed_of(path) is (Deed.COMPUTES if is_listed else Deed.UNKNOWN)


HARMLESS = {
    "a change after the failure": ("pass", f"{TOO_MUCH}\na -= 1"),
    "its own array": ("pass", f"v = a[0] + 1\nv -= 1\nv.sort()\n{TOO_MUCH}"),
    "a filled buffer": ("out = np.empty(9)", f"out[:] = 0\nout += a[0, :9]\n{TOO_MUCH}"),
    "a result under a key": ("found = {}", f"found['a'] = float(a.sum())\n{TOO_MUCH}"),
    "a cached attribute": (MODEL, f"model.forward()\n{TOO_MUCH}"),
    "its own generator": ("pass", f"u = np.random.default_rng(1).random(3)\n{TOO_MUCH}"),
    "its own seed": ("np.random.seed(1)", f"np.random.seed(2)\nu = np.random.rand()\n{TOO_MUCH}"),
    "no seed": ("free = np.random.default_rng()", f"free.random(3), np.random.rand(3)\n{TOO_MUCH}"),
    "pure calls": ("import time", f"t = time.time()\nprint(np.kron(a[0, :3], b[0]))\n{TOO_MUCH}"),
    "a table": (TABLE, f"df.mean()\n{TOO_MUCH}"),
    "a saved file": ("pass", f"np.save('row.npy', a[0])\n{TOO_MUCH}"),
    "names that it had": ("i = n = 5", f"n = 0\nfor i in range(3):\n    n += i\n{TOO_MUCH}"),
    "the first turn": (
        "pass",
        "for _ in range(3):\n    top = np.roll(np.concatenate([c, c]), 5).max()\n    a += 1",
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_run_that_changed_no_input_is_simply_cured(session, name):
    wanted = session.wanted([SETUP, *HARMLESS[name]], "a, top")
    plan = fails(session, *HARMLESS[name])
    assert (plan.edits, plan.choices, plan.before) == (
        {},
        [],
        "%gpumem free traceback\nhead = head.copy()",
    )
    assert "changed" not in session.report.findings[0].message
    session.follow(plan, failed=session.report.cell)
    assert session.look("a, top") == wanted


def test_a_later_turn_has_the_changes_of_those_before_it(session):
    cell = "for n in (9, 256):\n    top = np.roll(np.vstack([c[:n]] * 2), 5).max()\n    a += 1"
    wanted = session.wanted([SETUP, cell], "a")
    session.follow(fails(session, cell), failed=session.report.cell)
    assert session.look("a") == wanted


def test_a_plan_for_a_budget_is_held_back_too(session):
    session.start([SETUP, f"open('log.txt', 'a').write('x')\n{HEAVY}"], "11 MiB")
    plan = session.report.plan("5 MiB")
    assert (plan.edits, [choice.kind for choice in plan.choices]) == ({}, ["restart"])
    assert plan.taking(*plan.choices).edits


def test_a_fix_of_a_cell_that_succeeded_starts_there_too(session):
    wanted = session.wanted([SETUP, f"c -= 0.01 * c\n{HEAVY}"], "c, y")
    plan = session.report.plan()
    assert re.search(r"changed `c`: run In\[\d+\] again first", " ".join(repr(plan).split()))
    session.follow(plan)
    assert session.look("c, y") == wanted


LATER = {
    "it writes the result": ("y[:, :16] = 0", "y"),
    "it assigns the result": ("y = c * 2", "y"),
    "it takes a view": ("row = y[0]", "np.shares_memory(row, y)"),
    "it writes an input through a view of a view": ("r = c[:9]\nr = r[:, 5:]\nr -= 1", "y, c"),
}


@pytest.mark.parametrize("name", LATER)
def test_a_later_cell_runs_again_too(session, name):
    later, look = LATER[name]
    wanted = session.wanted([SETUP, HEAVY, later], look)
    plan = mx.recording().reports[-2].plan()
    assert later in plan.edits.values()
    session.follow(plan)
    assert session.look(look) == wanted


def test_a_rerun_that_would_replace_a_later_cells_data_is_a_choice(session):
    session.start([SETUP, HEAVY, "y = np.random.default_rng().random(9)"])
    plan = mx.recording().reports[-2].plan()
    assert (plan.edits, [choice.kind for choice in plan.choices]) == ({}, ["restart"])


def test_a_later_cell_that_is_not_understood_calls_for_a_restart(session):
    session.start([SETUP, HEAVY, "import os\nos.chdir('.')"])
    assert "restart the kernel" in " ".join(repr(mx.recording().reports[-2].plan()).split())


def test_where_it_cannot_start_there_it_says_so(session):
    session.start(["c = np.random.default_rng().random((256, 1024))", f"c *= 0.5\n{HEAVY}"])
    plan = session.report.plan()
    assert list(plan.edits) == [session.report.cell]
    assert "changed `c`, so a rerun builds on that" in " ".join(repr(plan).split())


MEMO = "import functools\n@functools.cache\ndef noise():\n    return rng.normal(size=a.shape)"
DATA = {
    "memoized": ([MEMO, "m = noise().sum()"], "noise()", "differ if they were drawn"),
    "displayed": (["a + b"], "list(Out.values())[-1]", "no longer be read from `Out`"),
    "drawn": (["d = rng.normal(size=a.shape)"], "d", "`d` is then lost"),
    "loaded": (["np.save('d.npy', a)", "d = np.load('d.npy')"], "d", "`d` is then lost"),
    "changed in place": (["d = a + b", "d[0] = 0"], "d", "`d` is then lost"),
    "of a changed input": (["d = a + b", "a[0] = 0"], "d", "`d` is then lost"),
    "for a cell still to run": (["d = a + b"], "d", "must then run again"),
}


@pytest.mark.parametrize("name", DATA)
def test_dropping_data_is_a_choice(session, name):
    cells, look, price = DATA[name]
    session.start([SETUP, *cells, "def later():\n    return a, b", TOO_MUCH], LIMIT)
    plan, failed = session.report.plan(), session.report.cell
    assert (plan.before, plan.fits, np.shape(session.look(look))) == ("", False, (1, 256, 1024))
    choice = plan.choices[0]
    assert (price in choice.price, choice.saved_bytes) == (True, 2 * M)
    session.follow(plan.taking(choice), failed=failed)


def test_losses_that_are_enough_only_together_are_one_choice(session):
    cells = [SETUP, "d = a + b", "a - b", "def later():\n    return a, b", TOO_MUCH]
    session.start(cells, LIMIT)
    choice = (plan := session.report.plan()).choices[0]
    assert plan.taking(choice).before == "del d\n%gpumem free traceback outputs"
    session.follow(plan.taking(choice), failed=session.report.cell)


def test_an_output_that_the_cell_reads_is_not_even_a_choice(session):
    session.start([SETUP, "def later():\n    return a, b", "a + b", f"{TOO_MUCH}\n_.max();"], LIMIT)
    assert "release" not in [choice.kind for choice in session.report.plan().choices]


def test_what_a_later_cell_in_the_editor_reads_is_not_even_a_choice(session):
    cells = [SETUP, "d = a + b", "def later():\n    return a, b", TOO_MUCH]
    session.start(cells, LIMIT)
    assert session.report.plan().choices[0].kind == "delete"
    session.report.plan()._planner.see([*cells, "np.save('d.npy', d)"])
    assert "delete" not in [choice.kind for choice in session.report.plan().choices]


def test_an_array_whose_address_is_out_is_not_deleted(session):
    cells = [SETUP, "d = a + b\naddress = d.ctypes.data", "def later():\n    return a, b", TOO_MUCH]
    session.start(cells, LIMIT)
    assert "delete" not in [choice.kind for choice in session.report.plan().choices]


def test_old_data_under_a_name_that_the_cell_would_assign_later_stays(session):
    session.start([SETUP, "d = rng.random(a.shape)", f"{TOO_MUCH}\nd = top"], LIMIT)
    assert session.report.plan().before == ""


def test_the_cure_of_a_displayed_array_is_a_choice(session):
    session.start([SETUP, "a + b"])
    (finding,) = session.report.findings
    plan, price = finding.plan(), "can then no longer be read from `Out`"
    assert (plan.before, price in plan.choices[0].price, price in finding.message) == (
        "",
        True,
        True,
    )
    assert plan.taking(*plan.choices).before == "%gpumem free outputs"


def test_a_cells_plan_leaves_drawn_data_in_the_kernel(session):
    draw = "noisy = a + np.random.default_rng().random(a.shape)"
    session.start([SETUP, f"{draw}\ns = noisy.cumsum(1)\nz = (s * b).cumsum(0)"])
    plan = session.report.plan()
    assert (plan.removes, plan.before) == (["s"], "del s")
    plan = plan.taking(*plan.choices)
    assert ("noisy" in plan.removes, "noisy" in plan.before) == (True, False)


VIEWS = {
    "a named base": ("image = np.exp(a)\nroi = image[:9]", "roi[:] = 0", "image[0, 0]"),
    "a second name": ("roi = np.exp(a)[:9]\nsame = roi", "roi[:] = 0", "same[0, 0]"),
    "an address": (
        "roi = np.exp(a)[:9]\nat = roi.ctypes.data",
        "pass",
        "roi.ctypes.data == at",
    ),
}


@pytest.mark.parametrize("name", VIEWS)
def test_only_a_view_that_shares_with_nothing_is_copied(session, name):
    cell, later, look = VIEWS[name]
    wanted = session.wanted([SETUP, cell, later], look)
    session.start([SETUP, cell, WASTEFUL])
    snippets = [finding.snippet for finding in mx.snapshot().findings]
    assert "roi" not in "".join(snippets)
    for code in (*snippets, later):
        assert not code or session.attempt(code) is None
    assert session.look(look) == wanted


def test_the_cure_of_a_view_leaves_one_of_a_named_array_alone(session):
    cells = [SETUP, f"{WASTEFUL}\nimage = np.exp(a)\nroi = image[:9]"]
    session.start(cells)
    (finding,) = session.report.findings
    session.follow(finding.plan(), ["roi[:] = 0"])
    assert session.look("head.base is None, image[0, 0]") == [True, 0]


PEAK = "z = np.concatenate([a, b, c]).cumsum(0)\ntop = float(z[-5, 0])"
NOTEBOOKS = {
    "an input of an edited cell": (["w = np.exp(a)", "x = w + b\nm = float(x.max())"], "m"),
    "a change in an edited cell": (["w = np.exp(a)", "w -= b\nm = float(w.max())"], "m"),
    "a name used again": (["w = np.exp(a)", "m = float((w + b).max())", PEAK, "w = b[0]"], "m, w"),
    "a draw": (["w = rng.random(a.shape)\nm = float(w.max())", "u = rng.random()"], "m, u"),
    "an import": (["from scipy import fft\nw = np.exp(a)\nm = float(w.max())", "fft = 3"], "fft"),
    "a star import": (["from math import *\nw = np.exp(a)\nm = float(w.max())", "e = 3"], "e"),
    "a default": (
        ["log = []\nw = np.exp(a)\nm = float(w.max())", "def where(x=log):\n    return x"],
        "where() is log",
    ),
    "a displayed array": (["w = np.exp(a)", "m = float(w.max())", "a[0] + 1"], "m, len(Out)"),
}


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_before_and_then_only_the_plans_cells(session, name):
    cells, look = NOTEBOOKS[name]
    cells = [SETUP, *cells, *([] if PEAK in cells else [PEAK]), "print(a[0, 0], b[0, 0], z[0])"]
    wanted, plan = session.wanted(cells, f"{look}, top, a, z"), mx.plan()
    assert plan.edits
    session.follow(plan)
    assert session.look(f"{look}, top, a, z") == wanted


def test_before_leaves_room_for_all_the_cells(session):
    cells = [SETUP, "w = np.exp(a)", "m = float(w.max())", PEAK, "print(a[0], b[0], c[0], z[0])"]
    session.start(cells)
    plan = mx.plan("19 MiB")
    assert plan.fits
    edited = [plan.edits.get(count, cell) for count, cell in session.counts.items()]
    session.attempt(plan.before)
    mx.set_limit("19 MiB")
    assert [session.attempt(cell) for cell in edited] == [None] * len(cells)


def test_a_notebook_whose_cells_cannot_run_again_says_to_restart(session):
    np.save("w.npy", np.ones((256, 1024)))
    session.start([SETUP, "w = np.load('w.npy')", "w -= b\nm = float(w.max())", PEAK])
    Path("w.npy").unlink()
    plan = mx.plan("19 MiB")
    assert "Restart the kernel after applying this" in " ".join(repr(plan).split())
    assert not re.search(r"\bw\b", plan.before)


@pytest.mark.parametrize(
    "made",
    [
        "np.load('w.npy')",
        "np.random.rand(256, 1024)",
        "a * _",
        "a + time.time_ns() % 2",
        "a + 1\nnp.seterr(**np.geterr())",
        "a + solver.integrate(solver.t + 1)",
    ],
)
def test_an_edited_cell_that_may_give_other_data_asks_for_a_restart(session, made):
    first = f"import time\n{ODE}\nnp.save('w.npy', a)\nfloat(a.mean())"
    session.start([SETUP, first, f"w = {made}\nv = np.exp(w)\nm = float(v.max())", PEAK])
    plan = mx.plan()
    assert "Restart the kernel after applying this" in " ".join(repr(plan).split())
    assert "del" not in plan.before


def test_a_later_cell_with_an_unknown_call_asks_for_a_restart(session):
    session.start([SETUP, "w = np.exp(a)\nm = float(w.max())", "np.seterr(**np.geterr());", PEAK])
    assert "Restart the kernel after applying this" in " ".join(repr(mx.plan()).split())


def test_a_loop_that_piles_up_after_the_failure_is_not_said_to_fit(session):
    loop = "kept, u = [], a\nwhile u.max() > 0.2:\n    u = u * 0.9\n    kept.append(u)"
    session.start([SETUP, "head = np.ones((4096, 1024))[:1]", f"{TOO_MUCH}\n{loop}"], "44 MiB")
    plan = session.report.plan()
    assert plan.before and plan.fits is None


def test_a_smaller_input_is_advice(session):
    session.start(["signal = np.ones(2**20)", "both = np.tile(signal, 3)"], "20 MiB")
    plan, message = session.report.plan(), " ".join(repr(session.report.plan()).split())
    assert (plan.steps, "batch" in [choice.kind for choice in plan.choices]) == ([], False)
    assert "Use a smaller input: the length of `signal` is 1,048,576, and" in message


def test_a_failure_inside_a_library_has_no_false_shortfall(session):
    session.start([SETUP, WASTEFUL, "big = np.resize(np.cov(a), (1024, 1024))"], LIMIT)
    message = session.report.findings[0].message
    assert "The whole shortfall is unknown" in message
    assert not re.search(r"iB short", message + repr(session.report.plan()))
    assert session.report.plan().fits is not True


def test_the_card_neither_checks_nor_tries_a_call(session):
    with (
        mock.patch.object(outcome, "check", wraps=outcome.check) as check,
        mock.patch.object(sizing, "measure", wraps=sizing.measure) as measure,
    ):
        session.start([SETUP, HEAVY], "11 MiB")
        assert session.report.findings[0].command == f"fix {session.report.cell}"
        assert (check.called, measure.called) == (False, False)
        plan = session.report.plan()
        assert (check.called, measure.called) == (True, True)
    session.follow(plan, failed=session.report.cell)


def test_a_card_that_is_out_of_time_leaves_the_cure_for_later(session, monkeypatch):
    cell = f"for _ in range(3):\n    {HEAVY}"
    wanted = session.wanted([SETUP, cell], "y")
    with monkeypatch.context() as patch:
        patch.setattr("memexplorer.rewrite.plan.rescue.solver.card_seconds", lambda: -1)
        session.start([SETUP, cell], "11 MiB")
    assert "takes a little longer" in session.output.getvalue()
    session.follow(session.report.plan(), failed=session.report.cell)
    assert session.look("y") == wanted
