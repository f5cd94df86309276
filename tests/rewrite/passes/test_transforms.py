"""The steps for FFTs on a GPU: clearing the cache of plans, and transforming in place."""

import math
import re

import numpy as np
import pytest
from support.cells import execute
from support.graphs import graph_of
from support.whole import peak_of

import memexplorer as mx
from memexplorer.core.operands import Source
from memexplorer.rewrite.model.memory import Profile
from memexplorer.rewrite.model.whole import cells as whole
from memexplorer.rewrite.passes import transforms
from memexplorer.rewrite.passes.site import Aim, Site
from memexplorer.rewrite.plan.goal import Goal
from memexplorer.rewrite.plan.whole.planner import of_cells

START = "from cupyx.scipy.signal import hilbert\nv = np.ones(2**14)"


@pytest.mark.parametrize("call", ["np.fft.fft(v)", "hilbert(v)"])
def test_the_plans_are_cleared_after_the_call_that_made_one(call):
    graph = graph_of(f"{START}\nw = {call}\nz = np.ones(2**20)", "cupy")
    profile = Profile(graph)
    (change,) = transforms.changes(
        Site(profile, profile.summits[0], None, Aim(None, 1, math.inf), graph)
    )
    assert change.code == f"w = {call}\nnp.fft.config.get_plan_cache().clear()"


@pytest.mark.gpu
def test_an_inverse_needs_the_plan_again_that_it_found_in_the_cache(shell, cp):
    """A length of 8 * 283 has a work area of several times the array."""
    cells = [
        "import cupy as cp",
        "x = cp.ones((512, 2264), complex)",
        "y = cp.fft.fft(x)",
        "w = cp.ones((6, 512, 2264), complex)\nfirst = float(w[0, 0, 0].real)",
        "z = cp.fft.ifft(y) * first + x",
    ]
    counts = shell.restart(cells)
    plan = mx.plan()
    assert "get_plan_cache" in plan.diff
    shell.restart([plan.edits.get(n, cell) for n, cell in zip(counts, cells, strict=True)])
    assert plan.peak_after == pytest.approx(peak_of(cp), rel=0.05)


WAVES = """import cupy as cp
def f(z):
    BODY
z = cp.arange(2**20) * 1j
y = f(z)
y = y, z"""
# Each body of `f`, and whether a transform in it may work in place.
BODIES = {
    "return cp.fft.ifft(z * z)": True,
    "t = z * z; return cp.fft.fft(t, norm='ortho')": True,
    "t = z * z; t = cp.fft.fft(t); return t": True,
    "t = z.imag; return cp.fft.fft(t)": True,
    "return cp.fft.fft(z)": False,
    "return cp.fft.fft(cp.asarray(z))": False,
    "return cp.fft.fft(z.astype(complex, copy=False))": False,
    "t = z; return cp.fft.fft(t)": False,
    "t = z * z; s = t[:9]; return cp.fft.fft(t), s": False,
    "t = z * z; return cp.fft.fft(t), t": False,
    "t = z * z; s = cp.fft.fft(t); return s, t": False,
    "t = z * z; return [cp.fft.fft(t) for _ in (1, 2)]": False,
    "t = z * z; g = lambda: t; return cp.fft.fft(t), g()": False,
    "cupyx = 2; return cp.fft.fft(z * cupyx)": False,
}


def spoiling(name):
    def transform(x, overwrite_x, **named):
        made = getattr(np.fft, name)(x, **named)
        x[...] = np.nan
        return made

    return transform


def on_numpy(code):
    code = code.replace("import cupy as", "import numpy as").replace("2**20", "64")
    code = re.sub(r"cupyx.scipy.fft.(\w+)", r"spoiling('\1')", code)
    return execute([code.replace("import cupyx.scipy.fft", "")], spoiling=spoiling)["y"]


@pytest.mark.parametrize(
    "body", [pytest.param(b, marks=[pytest.mark.long] * (i % 3 > 0)) for i, b in enumerate(BODIES)]
)
def test_a_transform_overwrites_only_what_nothing_reads_again(shell, cp, body):
    code = WAVES.replace("BODY", body.replace("; ", "\n    "))
    shell.restart(["import cupy\nx = cupy.empty(2**18)\ndel x"])
    record, source = mx.recording()._record, Source("code cell 2", code)
    cells = whole.of_history(record, shell.ipython.history_manager.input_hist_raw)
    goal = Goal(kinds=frozenset({"swap"}))
    scope = of_cells(record, [*cells, whole.Cell(source)], goal).scope
    fix = scope.best(goal)
    new = fix.edits.get(source, code)
    assert ("overwrite_x=True" in new, scope.faults) == (BODIES[body], [])
    assert fix.peak_before - fix.peak_after == BODIES[body] * 16 * 2**20
    np.testing.assert_equal(on_numpy(new), on_numpy(code))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**22,), (2048, 2048), (1500, 1100)])
@pytest.mark.parametrize("operand", ["z * z", "t"])
def test_a_transform_in_place_gives_the_same_bits_and_the_promised_peak(shell, cp, shape, operand):
    cells = [
        f"import cupy as cp\nz = cp.sin(cp.arange({math.prod(shape)})).reshape({shape}) * (1 + 2j)",
        f"def f(z, t):\n    return cp.fft.ifftn({operand})",
        "t = z.real.copy()\ny = f(z, t), z, t",
    ]
    counts = shell.restart(cells)
    old, plan = shell.names["y"][0].get(), mx.plan()
    assert "overwrite_x=True" in plan.diff
    assert plan.verify().ok
    shell.restart([plan.edits.get(n, cell) for n, cell in zip(counts, cells, strict=True)])
    assert plan.peak_after == pytest.approx(peak_of(cp), rel=0.05)
    np.testing.assert_array_equal(shell.names["y"][0].get(), old)
