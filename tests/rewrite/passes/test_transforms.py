"""The step that clears CuPy's cache of FFT plans."""

import math

import pytest
from support.graphs import graph_of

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
