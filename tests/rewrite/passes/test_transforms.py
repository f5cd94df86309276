"""The step that clears CuPy's cache of FFT plans."""

import math

import pytest
from support.graphs import graph_of
from support.whole import peak_of

import memexplorer as mx
from memexplorer.rewrite.model.memory import Profile
from memexplorer.rewrite.passes import transforms
from memexplorer.rewrite.passes.site import Aim, Site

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
