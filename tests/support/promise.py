"""Asks for every plan that a notebook gets, takes each, and holds it to what "safe" means."""

import contextlib
import pickle
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import memexplorer as mx

ROUTES = ("cell", "finding", "whole")
DATA = """rng = np.random.default_rng(3)
a, b, c = (xp.asarray(rng.random((512, 1024)) + 0.5) for _ in range(3))"""
SPIKE = "spike = xp.concatenate([a, b, c, a])\ntop = float(spike[5, 5])"
_TOLERANCE = {2: 4e-3, 4: 1e-4, 8: 1e-9}


class Offer(NamedTuple):
    route: str
    plan: object
    cells: list


def _plain(value):
    """A copy that holds no memory of the notebook's, and keeps the order of an array's axes."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [part for item in value for part in _plain(item)]
    on_the_host = value.get(order="A") if type(value).__module__ == "cupy" else value
    return [(type(value).__name__, np.array(on_the_host, order="K"))]


def _assert_equal(got, wanted, diff):
    assert len(got) == len(wanted), diff
    for (kind, new), (old_kind, old) in zip(got, wanted, strict=True):
        assert (kind, new.dtype, new.shape) == (old_kind, old.dtype, old.shape), diff
        assert new.flags.c_contiguous == old.flags.c_contiguous, diff
        if old.dtype.kind in "fc":
            room = _TOLERANCE[np.finfo(old.dtype).bits // 8]
            floor = room * np.abs(old[np.isfinite(old)]).max(initial=0)
            np.testing.assert_allclose(new, old, rtol=room, atol=floor, err_msg=diff)
        else:
            np.testing.assert_array_equal(new, old, err_msg=diff)


def _surroundings(shell):
    """The random states, and the files in the working directory."""
    generators = [x for x in shell.names.values() if isinstance(x, np.random.Generator)]
    states = [np.random.get_state(), *(each.bit_generator.state for each in generators)]
    return pickle.dumps(states), {f: f.read_bytes() for f in Path().rglob("*") if f.is_file()}


class Promise:
    """Runs notebooks in the working directory, which should be an empty one."""

    def __init__(self, shell, xp=np):
        self.shell, self.first = shell, f"import numpy as np\nimport {xp.__name__} as xp"

    def _look(self, code):
        return _plain(eval(code, self.shell.names))

    def _ask(self, counts, routes, budget):
        reports = [report for report in mx.recording().reports if report.cell in counts]
        if "cell" in routes:
            yield from (("cell", report.plan()) for report in reports)
        if "finding" in routes:
            yield from (("finding", f.plan()) for report in reports for f in report.findings)
        if "whole" in routes:
            yield "whole", (plan := mx.plan(budget))
            if "unread" in routes and plan._fix.unread:
                yield "whole", plan.taking(plan._fix.unread)

    def offers(self, cells, routes=ROUTES, budget=None):
        """Runs the cells afresh. Gives the checked plans that edit them, with no choice taken.

        The route "unread" adds the notebook's plan that deletes arrays which nothing has read.
        """
        cells = [self.first, *cells]
        counts = self.shell.restart(cells)
        before, found = _surroundings(self.shell), []
        for route, plan in self._ask(counts, routes, budget):
            if plan and plan.edits and plan.verify().ok:
                new = [plan.edits.get(n, cell) for n, cell in zip(counts, cells, strict=True)]
                found.append(Offer(route, plan, new))
        assert _surroundings(self.shell) == before, "asking changed a file or a random state"
        return found

    def kept(self, cells, look, later=None, routes=ROUTES, budget=None):
        """The offers, having asserted that each leaves the value of `look` as it was.

        After the cell `later`, that value must again be the same, unless the cell raises.
        """
        with warnings.catch_warnings(), np.errstate():
            warnings.simplefilter("ignore")
            offers = self.offers(cells, routes, budget)
            wanted = [self._look(look)]
            if later:
                self.shell.run(later)
                wanted.append(self._look(look))
            for offer in {tuple(offer.cells): offer for offer in offers}.values():
                self.shell.restart(offer.cells)
                _assert_equal(self._look(look), wanted[0], offer.plan.diff)
                got = None
                with contextlib.suppress(Exception):
                    got = later and self.shell.run(later) and self._look(look)
                if got:
                    _assert_equal(got, wanted[1], offer.plan.diff)
        return offers
