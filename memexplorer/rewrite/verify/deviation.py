"""Measures what single precision does to the results, on a small copy of the notebook.

Each statement runs in both precisions, on what the earlier ones gave. One that cannot run at
that size is left out, and its results are taken from the real arrays, or else made up.
A long loop runs only its first turns.
"""

import ast
import time
from typing import Any, NamedTuple

import numpy as np

from ...sources.arrays import array_base
from ...sources.session import Session
from ..code.emit import code_of
from ..code.liveness import writes
from ..graph import Array, Graph, Plain, Visit, top_visits
from ..model.notebook import Notebook
from ..ops.table import ROWS
from ..passes.change import Change
from . import data
from .bounds import Bounds, StoppedError
from .compare import MismatchError
from .data import key_of
from .private import UncheckedError, private
from .trial import Maker, Trial, TrialScope

_ITEMS = 1 << 18  # in the largest array of the copy
_MOST_SECONDS = 20
_TURNS = (128, 500)  # of each loop, and of all the loops of a statement


class Deviation(NamedTuple):
    """The largest difference in a variable, as a share of its largest value."""

    error: float
    name: str


def _may_run(graph: Graph, visit: Visit) -> bool:
    """Whether a statement works on arrays, and has nothing unknown in it but calls."""
    nodes = graph.nodes[visit.start : visit.end]
    unknown = (node.tree for node in nodes if node.op == "opaque")
    has_arrays = any(node.outputs or node.writes for node in nodes)
    return has_arrays and all(isinstance(tree, ast.Call) for tree in unknown)


class _Run:
    """A run of the notebook's small copy in one precision."""

    def __init__(self, graph: Graph, notebook: Notebook, scale: data.Scale, bounds: Bounds) -> None:
        self._graph, self._notebook, self._scale, self._bounds = graph, notebook, scale, bounds
        self.made: dict[object, Any] = {}  # arrays by their keys, and floats by their names

    def step(self, visit: Visit, lacking: Maker) -> dict[str, Any]:
        """Runs a top-level statement, and returns the floats and arrays that it wrote."""

        def make(x: Array) -> Any:
            if key_of(x) not in self.made:
                self.made[key_of(x)] = data.place(lacking(x).astype(x.dtype), x)
            return self.made[key_of(x)]

        nodes, code = self._graph.nodes[visit.start : visit.end], self._shrunk(visit)
        liveness = self._notebook.liveness(visit.text)
        trial = Trial(Change("", "", [visit], code), nodes, liveness, self._bounds)
        scope = TrialScope(trial, trial.program(code, is_new=False), make, self._scale)
        scope.variables |= {k: self.made[k] for k in scope.variables if k in self.made}
        after, found = scope.run(), {}
        names, changed = writes(visit.statement), {n.writes.buffer for n in nodes if n.writes}
        for name in after.keys() & visit.after.keys():
            x, value = visit.after[name], after[name]
            if type(x) is Array and (name in names or x.buffer in changed):
                if np.shape(value) == self._scale.of(x.shape):
                    found[name] = self.made[key_of(x)] = value
            elif type(x) is Plain and name in names and isinstance(value, float):
                found[name] = value
        return found

    def keep(self, visit: Visit, found: dict[str, Any]) -> None:
        """Replaces the floats that a statement assigns, for the statements after it."""
        for name in writes(visit.statement):
            self.made.pop(name, None)
        self.made |= {name: x for name, x in found.items() if isinstance(x, float)}

    def _shrunk(self, visit: Visit) -> str:
        """Returns a statement's code, with the lengths written into it at the small scale."""
        edits = (
            visit.text.replace(tree, str(small))
            for tree, x in visit.values.items()
            if isinstance(tree, ast.Constant | ast.BinOp) and type(x) is Plain and x.is_known
            if type(x.value) is int and (small := self._scale.of(x.value)) != x.value
        )
        return code_of(visit.text, [visit.statement], edits)


class _Inputs:
    """Values for the arrays that no statement has made, which both runs get in the same order."""

    def __init__(self, graph: Graph, scale: data.Scale, namespace: dict[str, Any]) -> None:
        self._scale, self._rng, self.waiting = scale, np.random.default_rng(0), list[Any]()
        self._real = {
            key_of(x): real
            for name, x in graph.results.items()
            if type(x) is Array and array_base(type(real := namespace.get(name)))
            if getattr(real, "shape", None) == x.shape
        }

    def first(self, x: Array) -> Any:
        """Makes values for the run in double precision, and keeps them for the other run."""
        shape, op = self._scale.of(x.shape), x.node.op if x.node else ""
        if key_of(x) in self._real:
            values = data.corner(self._real[key_of(x)], shape)
        elif op in ROWS and ROWS[op].is_random and x.dtype.kind == "f":
            is_normal = op.endswith(("normal", "randn"))
            values = (self._rng.standard_normal if is_normal else self._rng.random)(shape)
        else:
            values = data.values(self._rng, shape, x.dtype)
        self.waiting.append(np.asarray(values))
        return self.waiting[-1]

    def again(self, x: Array) -> Any:
        if not self.waiting or self.waiting[0].shape != self._scale.of(x.shape):
            raise _ApartError
        return self.waiting.pop(0)


class _ApartError(Exception):
    """The two runs no longer have the same data."""


def _difference(wide: Any, narrow: Any) -> float | None:
    wide, narrow = (np.asarray(x if np.isscalar(x) else data.to_host(x)) for x in (wide, narrow))
    if wide.dtype.kind not in "fc" or not (finite := np.isfinite(wide)).any():
        return None
    gap = np.nan_to_num(np.abs(narrow[finite] - wide[finite]), nan=np.inf, posinf=np.inf).max()
    return float(gap / (np.abs(wide[finite]).max() or 1))


def _attempt(run: _Run, visit: Visit, lacking: Maker) -> dict[str, Any] | Exception:
    try:
        return run.step(visit, lacking)
    except Exception as error:
        if type(error) is StoppedError:
            raise UncheckedError(str(error)) from None
        return error.with_traceback(None)


def measure(
    session: Session, library: str, notebook: Notebook, wide: Graph, narrow: Graph
) -> Deviation | None:
    """Returns the largest deviation. Raises MismatchError if only single precision fails."""
    arrays = [x for node in wide.nodes for x in node.outputs]
    scale, found = data.Scale(data.Sizes(arrays, ()), _ITEMS), list[Deviation]()
    bounds = Bounds(*_TURNS, time.monotonic() + _MOST_SECONDS)
    old, new = (_Run(graph, notebook, scale, bounds) for graph in (wide, narrow))
    inputs = _Inputs(wide, scale, session.shell.namespace())
    with private(session, library):
        for first, second in zip(top_visits(wide), top_visits(narrow), strict=True):
            before = after = {}
            if _may_run(wide, first) and _may_run(narrow, second):
                double = _attempt(old, first, inputs.first)
                single = _attempt(new, second, inputs.again)
                if inputs.waiting or isinstance(single, _ApartError | MemoryError | StoppedError):
                    old.made, new.made, inputs.waiting = {}, {}, []
                elif isinstance(double, dict):
                    if not isinstance(single, dict):
                        raise MismatchError(f"in single precision it raises {single!r}")
                    before, after = double, single
            old.keep(first, before)
            new.keep(second, after)
            errors = ((_difference(before[n], after[n]), n) for n in before.keys() & after.keys())
            found += [Deviation(error, name) for error, name in errors if error is not None]
        old.made, new.made = {}, {}
    return max(found, default=None)
