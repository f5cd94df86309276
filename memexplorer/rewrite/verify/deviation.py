"""Measures what single precision does to the results, on a small copy of the notebook.

Each statement runs in both precisions, with the functions that it calls, on what the earlier ones
gave. One that cannot run at that size is left out, and its results are taken from the real arrays,
or else made up. A long loop runs only its first turns.
"""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core.operands import Object
from ...core.sizes import MIB
from ...sources.arrays import array_base
from ...sources.session import Session
from ..code.liveness import writes
from ..graph import Array, Graph, Plain, Visit, top_visits
from ..model.notebook import Notebook
from . import data
from .bounds import Bounds, StoppedError
from .compare import MismatchError
from .data import key_of
from .miniature import Miniature
from .private import UncheckedError, private
from .trial import Maker, TrialScope

_ITEMS = (1 << 18, 1 << 15)  # in the largest array of the copy: if it has few steps, and if many
_FEW_STEPS = 1000
_MOST_BYTES = 512 * MIB
_MOST_SECONDS = 20
_TURNS = (8, 128, 500)  # of each loop at least and at most, and of all the loops of a statement
_STEPS = 100_000  # a loop's turns, times the nodes of the graph


class Deviation(NamedTuple):
    """The largest difference in a variable, as a share of its largest value."""

    error: float
    name: str


class _Hurrying(Bounds):
    """Once a statement has had its turns, each loop ends after one, so that there is a result."""

    is_hurried, taken = False, 0  # whether that has come to pass, and the turns so far

    def _turn(self, length: int, number: int, item: Any) -> Any:
        self._check_time()
        if number == self.turns or (number and self._turns_left <= 0):
            self.is_hurried |= number < self.turns
            raise StopIteration
        self._turns_left, self.taken = self._turns_left - 1, self.taken + 1
        return item

    def start(self, *, is_counted: bool) -> None:
        super().start(is_counted=is_counted)
        self.is_hurried, self.taken = False, 0


class _Step(NamedTuple):
    """What one statement gave in one precision."""

    results: dict[str, Any]  # floats and arrays, by their names
    failed: set[int]  # its steps that raised, and were stood in for
    cut: int  # the turns that it had, if its loops ran out of them


def _pairs(name: str, x: Any, real: Any, seen: set[int]) -> Iterator[tuple[str, Any, Any]]:
    """Yields the arrays and numbers in a value, each with its name and its abstract value."""
    if type(x) in (Array, Plain):
        yield name, x, real
    elif id(x) not in seen:
        seen.add(id(x))
        if type(x) in (list, tuple) and type(real) is type(x):
            for index, pair in enumerate(zip(x, real, strict=False)):
                yield from _pairs(f"{name}[{index}]", *pair, seen)
        elif type(x) is dict and type(real) is dict:
            for key in (key for key in x if key in real):
                yield from _pairs(f"{name}[{key!r}]", x[key], real[key], seen)
        elif type(x) is Object and not x.is_class:
            for key, value in getattr(real, "__dict__", {}).items():
                yield from _pairs(f"{name}.{key}", x.attributes.get(key), value, seen)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, float | np.inexact) or bool(array_base(type(value)))


class _Run:
    """A run of the notebook's small copy in one precision."""

    def __init__(
        self, graph: Graph, notebook: Notebook, scale: data.Scale, bounds: _Hurrying
    ) -> None:
        self._graph, self._notebook, self._scale, self._bounds = graph, notebook, scale, bounds
        self.made: dict[object, Any] = {}  # arrays by their keys, and floats by their names

    def has_arrays(self, visit: Visit) -> bool:
        nodes = self._graph.nodes[visit.start : visit.end]
        return any(node.outputs or node.writes for node in nodes)

    def step(self, visit: Visit, lacking: Maker) -> _Step:
        """Runs a top-level statement. Its results are what it writes, prints, plots or saves."""

        def make(x: Array) -> Any:
            if key_of(x) not in self.made:
                self.made[key_of(x)] = data.place(lacking(x).astype(x.dtype), x)
            return self.made[key_of(x)]

        liveness = self._notebook.liveness(visit.text)
        trial = Miniature(self._graph, visit, liveness, self._bounds, self._scale)
        scope = TrialScope(trial, trial.program(trial.code, is_new=False), make, self._scale)
        scope.variables |= {k: self.made[k] for k in scope.variables if k in self.made}
        trial.hooks.real = scope.real
        try:
            found = self._written(visit, scope.run())
            found = {k: x for k, x in trial.hooks.shown.items() if _is_numeric(x)} | found
        finally:
            trial.hooks.shown = {}
            scope.clear()
        return _Step(
            found, trial.hooks.failed, self._bounds.taken if self._bounds.is_hurried else 0
        )

    def _written(self, visit: Visit, after: dict[str, Any]) -> dict[str, Any]:
        """Returns the floats and arrays that a statement wrote, and keeps the arrays."""
        changed = {n.writes.buffer for n in self._graph.nodes[visit.start : visit.end] if n.writes}
        names, found, seen = writes(visit.statement), {}, set[int]()
        for root in sorted(after.keys() & visit.after.keys()):
            for name, x, value in _pairs(root, visit.after[root], after[root], seen):
                is_written = root in names
                if type(x) is Array:
                    is_written = x.buffer in changed or visit.start <= x.buffer.born < visit.end
                    if is_written and np.shape(value) == self._scale.of(x.shape):
                        self.made[key_of(x)] = value
                if is_written and _is_numeric(value):
                    found[name] = value
        return found

    def keep(self, visit: Visit, found: dict[str, Any]) -> None:
        """Replaces the floats that a statement assigns, for the statements after it."""
        for name in writes(visit.statement):
            self.made.pop(name, None)
        self.made |= {name: x for name, x in found.items() if isinstance(x, float)}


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
        shape = self._scale.of(x.shape)
        if key_of(x) in self._real:
            values = data.corner(self._real[key_of(x)], shape)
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
    if wide.dtype.kind not in "fc" or wide.shape != narrow.shape:
        return None
    if not (finite := np.isfinite(wide)).any():
        return None
    gap = np.nan_to_num(np.abs(narrow[finite] - wide[finite]), nan=np.inf, posinf=np.inf).max()
    return float(gap / (np.abs(wide[finite]).max() or 1))


def _attempt(run: _Run, visit: Visit, lacking: Maker) -> _Step | Exception:
    try:
        return run.step(visit, lacking)
    except Exception as error:
        if type(error) is StoppedError:
            raise UncheckedError(str(error)) from None
        return error.with_traceback(None)


def _compared(
    old: _Run, new: _Run, inputs: _Inputs, first: Visit, second: Visit
) -> list[Deviation] | None:
    """Runs one statement in both precisions. It returns None if it has to be left out."""
    before, after = dict[str, Any](), dict[str, Any]()
    is_left_out = old.has_arrays(first) and new.has_arrays(second)
    if is_left_out:
        double, single = _attempt(old, first, inputs.first), _attempt(new, second, inputs.again)
        if inputs.waiting or isinstance(single, _ApartError | MemoryError):
            old.made, new.made, inputs.waiting = {}, {}, []
        elif isinstance(double, _Step):
            if not isinstance(single, _Step):
                raise MismatchError(f"in single precision it raises {single!r}")
            if len(single.failed) > len(double.failed):
                raise MismatchError("in single precision a call fails")
            if double.cut == single.cut:
                before, after, is_left_out = double.results, single.results, False
    old.keep(first, before)
    new.keep(second, after)
    errors = ((_difference(before[name], after[name]), name) for name in before if name in after)
    return None if is_left_out else [Deviation(e, name) for e, name in errors if e is not None]


def measure(
    session: Session, library: str, notebook: Notebook, wide: Graph, narrow: Graph
) -> Deviation | None:
    """Returns the largest deviation. Raises MismatchError if only single precision fails.

    It returns None if the statements that could run do less than half of the work.
    """
    sizes = data.Sizes([x for node in wide.nodes for x in node.outputs], ())
    is_long = sum(node.weight for node in wide.nodes if node.work) > _FEW_STEPS or wide.unfinished
    fewest, most, total = _TURNS
    turns = min(max(_STEPS // max(len(wide.nodes), 1), fewest), most)
    bounds = _Hurrying(turns, total, time.monotonic() + _MOST_SECONDS)
    for only in (False, True):  # halving keeps lengths even; the code may rely on the short ones
        scale = data.Scale(sizes, _ITEMS[bool(is_long)], only=only, step=2)
        old, new = (_Run(graph, notebook, scale, bounds) for graph in (wide, narrow))
        inputs, found, missed = _Inputs(wide, scale, session.shell.namespace()), [], 0
        with private(session, library, _MOST_BYTES):
            for first, second in zip(top_visits(wide), top_visits(narrow), strict=True):
                if (own := _compared(old, new, inputs, first, second)) is None:
                    missed += _work(wide, first.start, first.end)
                found += own or []
            old.made, new.made = {}, {}
        if found and 2 * missed <= _work(wide, 0, len(wide.nodes)):
            return max(found)
    return None


def _work(graph: Graph, start: int, end: int) -> int:
    """Returns the bytes that a stretch of steps computes, whatever the turns of its loops."""
    return sum(node.bulk for node in graph.nodes[start:end] if node.work)
