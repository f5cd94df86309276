"""Histories that go to the host. The stand-in for a GPU copies for real, but computes nothing."""

import types

import numpy as np
import pytest
from support import HAS_GPU
from support.cells import execute, numpy_as_cupy
from support.whole import peak_of

import memexplorer as mx
from memexplorer.rewrite.model.prices import TIME, Loss

pytestmark = pytest.mark.cupy
FRAME = 64 * 64 * 8
FIRST = """import cupy as cp
import numpy as np
u = cp.asarray(np.arange(4096.0).reshape(64, 64))
def step(x):
    return x * 0.5 + 1
def spoil(x):
    x += 1
    return x"""
FILLED = "h = cp.zeros((64, 64, 64))\nh[0] = u\nfor i in range(1, 64):\n    h[i] = h[i - 1] / 2 + u"
LISTED = "h = []\nfor i in range(64):\n    u += 1\n    h.append(u.copy())"
MOVED = {
    "filled": (FILLED, "y = h[-1] - h[3]"),
    "by a function": (FILLED.replace("h[i - 1] / 2 + u", "step(h[i - 1])"), "y = h[9][2, 3] * 1"),
    "frame to frame": (FILLED.replace(" / 2 + u", ""), "y = h[-1].get() + len(h) + h.shape[1]"),
    "downloaded": (FILLED, "y = cp.asnumpy(h)[::9]"),
    "listed": (LISTED, "y = h[-1] * h[0]"),
    "a new array each turn": (
        "h = [u.copy()]\nfor i in range(64):\n    u = u * 0.5\n    u[0] = 1\n    h.append(u)",
        "y = h[5] + h[0]",
    ),
    "looped over": (LISTED, "y = np.stack([x.get() for x in h[::8]])"),
    "counted": (LISTED, "y = u * 0\nfor k, x in enumerate(h):\n    y += k * x"),
    "joined": (LISTED, "y = cp.stack(h, axis=1).get()"),
    "in a function": (
        "def run(u):\n    " + FILLED.replace("\n", "\n    ") + "\n    return h[-1] + h[1]",
        "y = run(u)",
    ),
}
LEFT = {
    "never filled": ("h = cp.zeros((64, 64, 64))", "y = h[3] + u"),
    "as a whole": (FILLED, "y = h * 2"),
    "a frame is named": (FILLED, "x = h[0]\nh[0] = 5\ny = x + 1"),
    "written through a frame": (FILLED, "h[3][0] = 5\ny = h[3] + 1"),
    "in place": (FILLED, "h[3] += 5\ny = h[3] + 1"),
    "as a target": (FILLED, "cp.add(u, 1, out=h[3])\ny = h[3] + 1"),
    "a function writes": (FILLED.replace("h[i - 1] / 2 + u", "spoil(h[i - 1])"), "y = h[3] + 1"),
    "a function's global": (FILLED, "def last():\n    return h[-1] + 1\ny = last()"),
    "an alias": (FILLED, "g = h\ny = g[3] + 1"),
    "indexed by an array": (FILLED, "y = h[cp.asarray([1, 2])] + 1"),
    "by name": (FILLED, "y = eval('h[3]') + 1"),
    "the same code on the host": (
        "def run(u):\n    " + LISTED.replace("\n", "\n    ") + "\n    return h[-1] + h[1]",
        "y = run(u), run(np.ones(3))",
    ),
    "its code is printed": (FILLED, "y = f'{h[3][0, 0] + 1=}'"),
    "an item changes": (LISTED, "h[3] += 1\ny = h[3] + 1"),
    "an item is filled": (LISTED, "h[3].fill(0)\ny = h[3] + 1"),
    "changed after it is listed": (
        "h = []\nfor i in range(64):\n    u *= 2\n    u = u + 1\n    h.append(u)",
        "y = h[5] + 1",
    ),
    "changed two turns later": (
        "a, b = u + 1, u + 2\nh = []\nfor i in range(64):\n"
        "    a += 1\n    a, b, u = b, u, u + 1\n    h.append(u)",
        "y = h[5] + 1",
    ),
    "changed in a branch": (
        "h = []\nfor i in range(64):\n    if i == 9:\n        u += 1\n"
        "    u = u * 0.5\n    h.append(u)",
        "y = h[8] + 1",
    ),
    "a late item is no array": (
        "h = []\nfor i in range(64):\n    h.append(u * i if i != 40 else None)",
        "y = h[5] + h[3]",
    ),
    "a function gives a number late": (
        "def g(i):\n    if i == 40:\n        return 0.0\n    return u * i\n"
        + FILLED.replace("h[i - 1] / 2 + u", "g(i)"),
        "y = h[40] + h[3]",
    ),
    "the loop's variable is read": (LISTED, "for x in h:\n    pass\ny = x + 1"),
}


class _OnTheGpu(np.ndarray):
    """Stands for CuPy's array: it has `get`, and does not mix with NumPy's."""

    def get(self):
        return np.array(self)

    def __getitem__(self, index):
        return np.asarray(super().__getitem__(index)).view(_OnTheGpu)

    def __array_ufunc__(self, ufunc, method, *given, out=()):
        assert not any(type(x) is np.ndarray for x in given)
        plain = [np.asarray(x) if type(x) is _OnTheGpu else x for x in (*given, *out)]
        return np.asarray(getattr(ufunc, method)(*plain)).view(_OnTheGpu)


def result_of(cells, cp):
    """Without a GPU, the cells run on an imitation of CuPy that computes."""
    if not HAS_GPU:
        cp = types.SimpleNamespace(**vars(numpy_as_cupy()) | {"asnumpy": _OnTheGpu.get})
        for name in ("asarray", "zeros", "stack"):
            make = getattr(np, name.replace("as", ""))
            setattr(cp, name, lambda *a, make=make, **k: make(*a, **k).view(_OnTheGpu))
    y = execute([cell.replace("import cupy as cp", "") for cell in cells], cp=cp)["y"]
    return type(y), np.asarray(y.get() if hasattr(y, "get") else y).tobytes()


def planned(shell, *cells, first=FIRST):
    """Returns the cells, those cells after the plan with all its choices, and their prices."""
    counts = shell.restart(cells := [first, *cells])
    plan, prices = mx.plan(kinds=["history", "delete"]), set()
    for choice in plan.choices[:1]:
        plan, prices = plan.taking(choice), set(choice.prices)
    return cells, [plan.edits.get(n, cell) for n, cell in zip(counts, cells, strict=True)], prices


def some_are_long(cases):
    long = [pytest.param(name, marks=pytest.mark.long) for name in cases]
    return [name if i % 5 == 0 else long[i] for i, name in enumerate(cases)]


@pytest.mark.parametrize("name", some_are_long(MOVED))
def test_a_history_goes_to_the_host(shell, cp, name):
    old, new, prices = planned(shell, *MOVED[name])
    assert peak_of(cp) >= 63 * FRAME
    assert prices <= {TIME}
    shell.restart(new)
    assert peak_of(cp) <= 5 * FRAME
    assert result_of(new, cp) == result_of(old, cp)


@pytest.mark.parametrize("name", some_are_long(LEFT))
def test_a_history_with_a_use_that_cannot_be_respelt_stays(shell, cp, name):
    old, new, _ = planned(shell, *LEFT[name])
    assert new == old


def test_moving_is_no_choice_where_the_transfers_are_rare(shell, cp):
    loop = "h = []\nfor i in range(16):\n    for _ in range(200):\n        u += 1\n"
    old, new, prices = planned(shell, loop + "    h.append(u.copy())", "y = h[3] + 1")
    assert new != old
    assert not prices


@pytest.mark.gpu
def test_a_recurrence_gives_the_same_bits_on_a_gpu(shell, cp):
    loop = """h = cp.empty((400, 256, 256))
h[0] = cp.random.default_rng(0).random((256, 256))
for i in range(1, 400):
    h[i] = 0.5 * (h[i - 1] + cp.roll(h[i - 1], 1, 0))"""
    old, new, prices = planned(shell, loop, "y = cp.stack([h[0].std(), h[-1].std()])")
    assert prices == {TIME}
    shell.restart(new)
    assert peak_of(cp) <= 40 * 256 * 256 * 8  # a tenth of it; the generator's state takes 12 MiB
    assert result_of(new, cp) == result_of(old, cp)


def test_moving_a_result_is_a_choice(shell, cp):
    first = FIRST.replace("import numpy as np", "").replace("np.arange", "cp.arange")
    _, new, prices = planned(shell, FILLED, "y = u + 1\nh[3] = y", first=first)
    assert Loss.ON_THE_HOST.of("h") in prices
    shell.restart(new)
    assert type(shell.names["h"]) is np.ndarray
