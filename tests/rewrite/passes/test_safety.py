"""Notebooks on which a careless plan does harm, each beside a neighbour that still gets one.

A case is a notebook with a gap, `GAP`. The first filling makes some edit unsafe, and every plan
that is still offered must keep the results. With the second, that edit is offered.
"""

import re
from typing import NamedTuple

import pytest
from support.promise import DATA, SPIKE, Promise

import memexplorer as mx
from memexplorer.rewrite.code.assertion import OVERLAP, overlap_test
from memexplorer.rewrite.plan.goal import Goal
from memexplorer.rewrite.plan.recent import scope_of


class Case(NamedTuple):
    cells: list
    harmful: str
    harmless: str
    look: str
    edit: str  # a pattern for a line that the edit adds
    later: str | None = None
    routes: tuple = ("cell", "whole")

    def filled(self, text):
        return [DATA, *(cell.replace("GAP", text) for cell in self.cells)]


pytestmark = pytest.mark.host
WHOLE, CELL = ("whole",), ("cell",)
FRAMES = "frames = []\nfor t in range(8):\n    frames.append(np.sin(a * t))"
SCORE = "def score(x):\n    return (np.abs(shape(x * 2)) * np.exp(-x)).max(axis=1)"
ON_THE_HOST = {
    "a list is read before it is made again": Case(
        ["GAP", FRAMES, "late = np.mean(frames, axis=0)"],
        "frames = [b, c]\nearly = np.mean(frames, axis=0)",
        "early = 0",
        "early, late",
        "frames_total",
        routes=WHOLE,
    ),
    "sum is NumPy's": Case(
        ["GAP", FRAMES, "total = sum(frames) + np.mean(frames, axis=0)"],
        "from numpy import sum",
        "pass",
        "total",
        "frames_total",
    ),
    "a callee has another meaning in another call": Case(
        [
            "GAP",
            SCORE,
            "q = score(b[:50])",
            "def shape(x):\n    return np.log1p(x)",
            "p = score(a)",
        ],
        "def shape(x):\n    return x - x.mean(axis=0)",
        "def shape(x):\n    return np.log1p(x)",
        "p, q",
        "in range",
    ),
    "a wider number comes later": Case(
        [
            "raw = (a * 9000).astype('i2').repeat(4, axis=0)\n"
            "def gain(raw, k):\n    return np.abs(raw - 5) * k + 1",
            "y = gain(raw, 2)",
            "z = GAP",
        ],
        "gain(raw[:9], np.int64(40))",
        "gain(raw[:9], 1)",
        "y, z",
        r"(\*=|out=)",
        "y = gain(raw, np.int32(77))",
    ),
    "a draw is converted to a dtype that varies": Case(
        [
            "def draw(n, dtype):\n    w = rng.random((n, 1024))GAP\n    return w",
            "w = draw(1024, np.float32)",
            "v = draw(8, np.float64)",
        ],
        ".astype(dtype) * 3",
        ".astype('f4') * 3",
        "w, v",
        "part.shape",
        "v = draw(8, np.float16)",
    ),
    "the result is in Fortran order": Case(
        ["x = GAP\ny = np.where(x > 1, np.sin(x) * x, np.cos(x))"], "a.T", "a", "y", "in range"
    ),
    "a mean is rounded down": Case(
        [
            "ones = np.full((999, 700), 0.1)",
            "m = (np.abs(ones - 0.2) * 30 + ones).mean()",
            "r = GAP",
        ],
        "np.floor(m * 10)",
        "m * 10",
        "r",
        "in range",
    ),
    "a scale keeps a product in range": Case(
        [
            "x = (a * 150).repeat(2, axis=1).astype(GAP)\nw = np.ones(2048, x.dtype)",
            "y = (x / 200) @ w",
        ],
        "'f2'",
        "'f8'",
        "y",
        r"x @ \(?w",
        "y = y + 0",
    ),
    "a view is written through": Case(
        [
            "def edge(k):\n    grid = np.cumsum(a * k, axis=1)\n    top = grid[:4]\n"
            "    GAP\n    return top, grid.sum(axis=1)",
            "edges = [edge(k) for k in range(1, 5)]",
        ],
        "np.random.default_rng(1).shuffle(top)",
        "pass",
        "edges",
        r"\.copy\(",
    ),
    "an address is kept": Case(
        ["import ctypes\ntable = np.exp(a)\nGAP", SPIKE, "v = p[3]"],
        "p = table.ctypes.data_as(ctypes.POINTER(ctypes.c_double))",
        "p = table[0].tolist()",
        "v, top",
        "del .*table",
        routes=WHOLE,
    ),
    "dropping an object removes a file": Case(
        [
            "import os, tempfile\nclass Store:\n    def __init__(self, x):\n"
            "        self.x = np.exp(x)\n        self.name = '.'\n        GAP",
            "store = Store(a)\nname = store.name",
            SPIKE,
            "found = os.path.exists(name)",
        ],
        "self.folder = tempfile.TemporaryDirectory(); self.name = self.folder.name",
        "pass",
        "found",
        "del .*store",
        routes=WHOLE,
    ),
    "timeit assigns nothing": Case(
        ["y = 0\nGAP", SPIKE],
        "%timeit -q -n1 -r1 w = np.sqrt(a) + b",
        "w = np.sqrt(a) + b",
        "top",
        "`w` is left out",
        routes=(*WHOLE, "unread"),
    ),
    "a string reads a name": Case(
        ["import pandas as pd\nd = np.exp(a)\nm = d.max()", SPIKE, "r = GAP"],
        "pd.eval('d' + ' + 1').shape",
        "'a label'",
        "r",
        r"del .*\bd\b",
        routes=WHOLE,
    ),
    "a cell asks whether a name is defined": Case(
        ["flat = np.exp(a)\nm = flat.max()", SPIKE, "r = GAP"],
        "'flat' in globals()",
        "'top' in globals()",
        "r",
        "del .*flat",
        routes=WHOLE,
    ),
    "an old value would show through": Case(
        ["GAP = c[c > 1.4]", "picked = a[b > 0.6]\nlevel = picked.mean()"],
        "picked",
        "other",
        "level",
        "in range",
        "level = len(picked)",
        CELL,
    ),
    "a name looks like a plot's": Case(
        [
            "axon, x = rng.random((2, 1200))",  # so that `d` outweighs the data
            "d = abs(x[:, None] - x)",
            "GAP",
            "s = (d * axon).sum(1)",
        ],
        "axon.sort()",
        "print(axon.max())",
        "s",
        "(@|einsum|in range)",
        routes=WHOLE,
    ),
    "a mask leaves out what would raise": Case(
        ["x, y = a.copy(), b.copy()\nGAP\nok = x < 9", "x[ok] = x[ok] - y[ok] * 2"],
        "np.seterr(all='raise')\nx[-1] = y[-1] = np.inf",
        "pass",
        "x",
        "in range",
    ),
    "a file differs in a late turn": Case(
        [
            "for i in range(7):\n    np.save(f'{i}.npy', GAP)",
            "tops = []\nfor i in range(7):\n    x = np.load(f'{i}.npy')\n"
            "    tops.append((np.exp(-x) * np.sin(x) + x).sum(axis=1).max())",
        ],
        "a if i < 6 else a.reshape(512, 512, 2)",
        "a",
        "tops",
        "in range",
        routes=CELL,
    ),
}
ON_A_GPU = {
    "another stream still reads it": Case(
        [
            "side = xp.cuda.Stream(non_blocking=True)\nk = xp.eye(1024)\n(k @ k).sum().get()",
            "s = a * 3\nxp.cuda.Device().synchronize()\nGAP\n    for _ in range(300):\n"
            "        k = k @ k\n    mixed = s + b\nbig = xp.tile(c * 50, (12, 1))\n"
            "side.synchronize()\nm = float(mixed.mean()), float(big[0, 0])",
        ],
        "with side:",
        "with np.errstate(all='ignore'):",
        "m",
        r"del .*\bs\b",
        routes=WHOLE,
    ),
    "a product is subtracted from itself": Case(
        ["u, v = a.copy(), b.copy()", "side = GAP(a * v - b * u) * c"],
        "xp.sign",
        "xp.exp",
        "side",
        "fuse",
    ),
    "a fused step would let an old value show through": Case(
        ["GAP = a - c", "d = xp.exp(a) - b\ne = d * d * c + 1"],
        "d",
        "other",
        "e",
        "fuse",
        "e = d.max()",
        CELL,
    ),
}


def _check(promise, case):
    promise.kept(case.filled(case.harmful), case.look, case.later, case.routes)
    offers = promise.kept(case.filled(case.harmless), case.look, case.later, case.routes)
    diffs = "\n".join(offer.plan.diff for offer in offers)
    assert re.search(rf"^\+.*{case.edit}", diffs, re.MULTILINE), diffs


@pytest.mark.parametrize("name", ON_THE_HOST)
def test_on_the_host(promise, name):
    _check(promise, ON_THE_HOST[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_on_a_gpu(promise, cp, name):
    _check(Promise(promise.shell, cp), ON_A_GPU[name])


@pytest.mark.parametrize(
    ("draw", "dtype"),
    [
        ("np.random.randint(1, high=1000, size=2**21)", "int16"),
        ("rng.integers(0, 128, 2**21, endpoint=True)", "int16"),
        ("rng.integers(0, 128, 2**21)", "int8"),
        ("rng.integers(low=-200, high=5, size=2**21)", "int16"),
    ],
)
def test_a_narrower_draw_has_room_for_its_bounds(shell, draw, dtype):
    shell.restart(["import numpy as np\nrng = np.random.default_rng(0)", f"k = {draw}"])
    (choice,) = mx.recording().reports[-1].plan().choices
    assert f"as {dtype}." in choice.message


class _Borrowed:
    def __init__(self, array):
        self.__cuda_array_interface__ = array.__cuda_array_interface__


@pytest.mark.cupy
def test_the_guard_sees_an_overlap_through_another_owner(cp):
    names = {"cp": cp}
    exec(overlap_test("cp"), names)
    x = cp.empty(100)
    late = cp.asarray(_Borrowed(x[40:]))
    assert names[OVERLAP](x[:41], late)
    assert not names[OVERLAP](x[:40], late)


@pytest.mark.cupy
def test_a_result_that_a_kernel_fills_is_not_tiled_away(shell, cp):
    cell = "result = xp.stack([v * i for i in range(8)])"
    shell.restart(["import cupy as xp\nv = xp.empty(2**20)", cell])
    report = mx.recording().reports[-1]
    fix = scope_of(report._record, report._span).best(Goal(budget=2**24))
    assert (bool(fix.edits), "result" in fix.removes) == (True, False)
