import gc
import math

import numpy as np
import pytest
from support import HAS_GPU
from support.cells import Notebook, assert_same, execute, numpy_as_cupy, plans_by_pass, unchecked

from memexplorer.rewrite.passes.site import Aim, Site
from memexplorer.rewrite.plan.recent import scope_of
from memexplorer.sources import session
from memexplorer.sources.spill import switch

DATA = """import numpy as np
rng = np.random.default_rng(1)
def make(*shape, dtype='f4'): return cp.asarray((rng.random(shape) * 3).astype(dtype))
x, z, w = make(2**18), make(2**18), make(512, 512)
a, n = 1e-4, 100
"""


class Case:
    """A notebook that has run, in which `cp` is the library under test.

    The stand-in for a GPU computes nothing, so there the texts are compared on NumPy.
    """

    def __init__(self, shell, xp, cell, before=(), after=()):
        self.computes = xp is np or HAS_GPU
        self.runner = xp if self.computes else numpy_as_cupy()
        self.cells, self.measured = [DATA, *before, cell, *after], len(before) + 1
        first = f"import {xp.__name__} as cp\n{DATA}"
        self.notebook = Notebook(shell, [first, *self.cells[1:]], self.measured)
        self.report = self.notebook.report
        self.scope = scope_of(self.report._record, self.report._span)

    def edited(self, edits):
        return [DATA, *self.notebook.edited(edits)[1:]]

    def assert_right(self, edits, removes=()):
        old, new = (execute(cells, cp=self.runner) for cells in (self.cells, self.edited(edits)))
        assert_same(old, new, removes, may_add="except" in "".join(self.cells))
        assert self.scope.faults == []

    def fix(self, *kinds, budget=None):
        """What these passes alone make of it, whatever the time. It is compared, not checked."""
        fix = unchecked(self.report, *kinds, budget=budget)._fix
        self.edits = {source.cell: text for source, text in fix.edits.items()}
        self.code = "\n".join(self.edits.values())
        self.assert_right(self.edits, fix.removes)
        return fix

    def site(self):
        profile = self.scope.profile()
        aim = Aim(None, profile.peak // 24, math.inf)
        return Site(profile, profile.summits[0], self.scope.notebook, aim, profile.graph)

    def then(self, code):
        """Whether the last fix is right after more code; if it is not, it must fail aloud."""
        before = execute([*self.cells, code], cp=self.runner)
        try:
            after = execute([*self.edited(self.edits), code], cp=self.runner)
        except Exception:
            return False
        assert_same(before, after, before.keys() - after.keys())
        return True

    def on(self, inputs):
        """Whether the last fix is right on other inputs; if it is not, it must fail aloud."""
        before = execute([DATA + inputs, *self.cells[1:]], cp=self.runner)
        try:
            after = execute([DATA + inputs, *self.edited(self.edits)[1:]], cp=self.runner)
        except Exception:
            return False
        assert_same(before, after, before.keys() - after.keys())
        return True

    def each_pass(self):
        """Returns each pass's name and edited text, which is compared before it is checked."""
        found = []
        for name, plan in plans_by_pass(self.report):
            if not plan._fix.prices:
                self.assert_right(plan.edits, plan.removes)
            assert not self.computes or plan.verify().ok, (plan.diff, plan.verify().reason)
            found += [(name, text) for text in plan.edits.values()]
        return found


@pytest.fixture
def case(shell, xp):
    def make(cell, *before, after=()):
        needs = ("@", "random", "einsum", "dot", "fft", "sort", "cumsum", "outer", "[m]")
        needs += ("histogram", "digitize", "interp(", "average", "sliding_window", "import signal")
        if xp is not np and not HAS_GPU and any(w in " ".join([cell, *before]) for w in needs):
            pytest.skip("the stand-in has none of CUDA's libraries")
        return Case(shell, xp, cell, before, after)

    return make


@pytest.fixture
def card(cp, monkeypatch):
    """Lets a test spill. Without a GPU, the stand-in gets a card with virtual memory."""
    if not HAS_GPU:
        from support import standin_card

        standin_card.install(monkeypatch.setattr)
    monkeypatch.setattr(switch, "_spill", None)  # its blocks must not count in later tests
    yield
    session.stop()
    gc.collect()
    switch.leave()
