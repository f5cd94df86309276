"""Measures library calls that the record lacks, by making them on smaller private data.

The table gives the result of a call that has a row, so one run shows its workspace. Any other call
is made on growing data. The lengths of its results, and the bytes that it takes, are then
extrapolated to the real size.
"""

import ast
import functools
import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ...core.operands import Library, Tensor, Variables
from ...core.sizes import MIB
from ...sources.session import Session
from ..graph import (
    Array,
    Method,
    Node,
    NotUnderstoodError,
    Plain,
    Shape,
    contiguous,
    parts,
)
from ..interpret.evidence import Cost, Evidence, kind_of
from ..ops.backends import CUPY, NUMPY, backend_of
from ..ops.signals import IN_ONE_PASS
from ..ops.table import ELEMENTWISE, ROWS, SORTING
from . import data
from .calls import AbstractCall, Sample
from .data import SHORT, Style
from .lengths import Lengths, Rules
from .private import Wait, private

_MAKING = {"zeros", "ones", "empty", "full", "logspace", "geomspace", "kaiser"}
_MAKING |= {"indices", "tri", "tril_indices", "triu_indices"}
_WITHOUT_LENGTHS = ("array", "asarray", "__getitem__")
_GROWTH = 4  # each run has so many times the items of the last
_LEAST_RUNS = 5
_MADE_ON_THE_HOST = 1 << 16  # the most items of an input whose values are all random
_NOTICEABLE = 1 << 14  # bytes; fewer are too noisy to show how they grow
_MOST_BYTES = {"cupy": 128 * MIB, "numpy": 16 * MIB}  # of an array that a call is given
_MOST_SECONDS = 10.0  # for all the calls that have no row
_SECONDS_FOR_ROWS = 3.0  # for all those that have one
_LONGEST_ROW = 0.5  # seconds for one of those, by the model
_LONGEST = 1.0  # seconds within which one call must have had its least runs
_SLOW = 0.05  # seconds for one run, after which the next might take sixteen times as long
_SLOW_AT_ONCE = 0.05  # the same, for the smallest run
_HARMLESS = {"numpy": 4.0, "cupy": 16.0}  # no argument up to this makes a small run slow
_BEYOND_ANY_SIZE = 2**32  # a larger argument is not a width or a count
_blocks = itertools.count(1)


class Sizer:
    """Measures each distinct call once, until its time is used up."""

    def __init__(
        self, session: Session, library: str, seconds: float | None = None, most: int = 0
    ) -> None:
        self._session, self._library, self._seconds = session, library, seconds or _MOST_SECONDS
        self._answers: dict[Hashable, Any] = {}
        with session.books():
            self._most = most or max(
                min(_MOST_BYTES[library], data.room(session, library) // 8), 2 * MIB
            )

    def once(self, key: Hashable, library: str, answer: Callable[[int, Wait], Any]) -> Any:
        """Returns what `answer` finds in private memory, given the bytes that an array may have.

        It returns None if that raises, since made-up values need not suit a call.
        """
        if key not in self._answers and self._seconds > 0:
            most, start = self._most if library == self._library else MIB, time.monotonic()
            self._answers[key], room = None, max(16 * most, 64 * MIB)
            with suppress(Exception), private(self._session, library, room) as wait:
                self._answers[key] = answer(most, wait)
            self._seconds -= time.monotonic() - start
        return self._answers.get(key)

    def __call__(self, callee: Any, args: list[Any], named: Variables) -> tuple[Any, Cost | None]:
        """Extrapolates a result and a cost. Either may be None, and another library's cost is."""
        with suppress(Exception):
            series = _Series(call := AbstractCall(callee, args, named))
            if found := self.once(call.key, series.library, series.extrapolate):
                return found[0], found[1] if series.library == self._library else None
        return None, None


def describer(session: Session, library: str) -> Sizer:
    """Returns a sizer for calls whose costs are on record. Small runs show their shapes."""
    return Sizer(session, library, _SECONDS_FOR_ROWS, 2 * MIB)


def measure(session: Session, evidence: Evidence, nodes: list[Node], least: int) -> None:
    """Adds to the evidence the workspace of each kind of call on `least` bytes or more."""
    library = evidence.library
    sizer = Sizer(session, library, _SECONDS_FOR_ROWS)
    for node in sorted(nodes, key=lambda node: -node.bulk):
        if all(x.library == library for x in node.inputs) and _is_worth_sizing(node, least):
            key = (kind := kind_of(node), _transformed(node))
            if shares := sizer.once(key, library, functools.partial(_shares, node)):
                evidence.workspaces[kind] = max(shares[0], evidence.workspaces.get(kind, 0))
                evidence.plans[kind] = max(shares[1], evidence.plans.get(kind, 0))


def _is_worth_sizing(node: Node, least: int) -> bool:
    row = ROWS.get(node.op)
    is_library_call = row and not row.is_random and node.work and isinstance(node.tree, ast.Call)
    is_plain = node.op in ELEMENTWISE or not node.inputs or node.writes or node.is_fused
    if not is_library_call or is_plain:
        return False
    is_gpu_sort = node.op in SORTING and backend_of(node.inputs[0].library) is CUPY
    return node.bulk >= least and not is_gpu_sort


def _transformed(node: Node) -> Shape:
    """Returns the lengths along which an FFT transforms its input. Other calls have none."""
    if not node.op.startswith("fft.") or "shift" in node.op:
        return ()
    pairs = zip(node.inputs[0].shape, node.axes[0], strict=True)
    return tuple(length for length, label in pairs if label is None)


def _shorter_batch(node: Node, most: int) -> Shape | None:
    """Returns a shape of about `most` bytes for an FFT's input, or None if there is none.

    The workspace depends on the prime factors of the transformed lengths, so the batch is
    shortened first. If that is not enough, the first of several transformed axes is halved.
    """
    x, labels = node.inputs[0], node.axes[0]
    shape, room = list(x.shape), x.size * most // node.bulk
    for axis in (axis for axis, label in enumerate(labels) if label is not None):
        shape[axis] = min(shape[axis], max(shape[axis] * room // math.prod(shape), 2))
    first = labels.index(None)
    if labels.count(None) > 1 and shape[first] <= IN_ONE_PASS:
        while math.prod(shape) > room and shape[first] % 2 == 0 and shape[first] > 2:
            shape[first] //= 2
    return tuple(shape) if math.prod(shape) <= 2 * room else None


def _shrunk(node: Node, most: int) -> tuple[AbstractCall, Callable[[Any], Any]]:
    """Returns a node's call, and a function that shortens its arrays to about `most` bytes."""
    tree: Any = node.tree
    x, values, lengths = node.inputs[0], node.visit.values, _transformed(node)
    callee, *args = (values[part] for part in (tree.func, *tree.args))
    named = {keyword.arg: values[keyword.value] for keyword in tree.keywords}
    if not (shape := lengths and _shorter_batch(node, most)):
        sizes = data.Sizes([*node.inputs, *node.outputs], node.inputs)
        items = max(map(math.prod, sizes.shapes)) * most / node.bulk
        return AbstractCall(callee, args, named), data.Scale(sizes, items, only=x.ndim > 1).of
    if lengths[1:]:
        named |= dict(zip(("s", "axes", "norm"), args[1:], strict=False))
        del args[1:]
        if isinstance(s := named.get("s"), tuple | list) and s[0].value == lengths[0]:
            named["s"] = (Plain(shape[node.axes[0].index(None)]), *s[1:])

    def scaled(value: Any) -> Any:
        return shape if type(value) is tuple and value == x.shape else value

    return AbstractCall(callee, args, named), scaled


def _shares(node: Node, most: int, _: Wait) -> tuple[float, float] | None:
    """Returns a call's workspace, and the FFT plan that it leaves, as shares of its bulk."""
    if (quick := int(node.bulk * _LONGEST_ROW / node.work)) <= MIB / 4:
        return None
    call, scaled = _shrunk(node, min(most, quick))
    run = call.run(scaled, lambda x: data.large(np.random.default_rng(0), scaled, x))
    share = (run.high - run.kept) / run.bulk
    if share * node.bulk <= MIB / 8:  # so little is noise
        share = 0.0
    if backend_of(node.inputs[0].library) is CUPY and _transformed(node):
        share = max(share, (node.workspace - node.plan) / node.bulk)  # it surely copies its input
    return share, run.lasting / run.bulk


class _Series:
    """The growing runs of one call. Making one raises NotUnderstoodError if it may not be tried."""

    def __init__(self, call: AbstractCall) -> None:
        self._call, callee = call, call.callee
        path = getattr(callee, "path", "")
        name = str(getattr(callee, "function", None) or path.rpartition(".")[2])
        given = parts([getattr(callee, "owner", ()), call.args, call.named])
        self.arrays = [x for x in given if type(x) is Array]
        is_described = set(map(type, given)) <= {Array, Plain, tuple, list, dict, slice}
        is_doubtful = any(x.is_doubtful for x in self.arrays)
        if is_doubtful or not (is_described and self._may_give_arrays(name)):
            raise NotUnderstoodError
        numbers = [] if name in _WITHOUT_LENGTHS else [x for x in given if type(x) is Plain]
        # A float that we do not know is a weight or a width, where an integer may be a length.
        if not all(n.is_known or type(n.value) is float for n in numbers):
            raise NotUnderstoodError
        if type(callee) is Method:
            self.library = self.arrays[0].library
        else:
            self.library = CUPY.name if path.startswith(CUPY.name) else NUMPY.name
        is_making = not self.arrays or ".random." in path
        self._numbers = [n.value for n in numbers if n.is_known]
        self._lengths = Lengths({x.shape for x in self.arrays}, self._numbers, is_making=is_making)

    def _may_give_arrays(self, name: str) -> bool:
        if type(callee := self._call.callee) is Method:
            return type(callee.owner) is Array
        if type(callee) is not Library or callee.path.startswith(("builtins", "math")):
            return False
        is_making = name in (*_MAKING, *_WITHOUT_LENGTHS) or callee.path.count(".") > 1
        return bool(self.arrays or is_making)

    def extrapolate(self, most: int, wait: Wait) -> tuple[Any, Cost]:
        """Returns the result and the cost. A part whose length depends on the data is None."""
        self._approach(wait)
        runs = dict(self._runs(most))
        rules = Rules(list(runs), self._lengths)
        result = _extrapolated([run.result for run in runs.values()], rules)
        return result, self._cost(runs, result)

    def _cost(self, runs: dict[Lengths, Sample], result: Any) -> Cost:
        """Extrapolates the bytes that the runs took, against the size of their largest array."""
        is_known = None not in parts(result)  # or the results cannot count towards that size
        bulks = [self._bulk(scale, run.result if is_known else None) for scale, run in runs.items()]
        real = self._bulk(self._lengths, result if is_known else None)
        # The growth is taken from a far smaller run, since a near one would show mostly noise.
        last, first, since = [*runs.values()][-1], Sample(None, 0, 0, 0, 0), 0
        for run, bulk in zip(runs.values(), bulks, strict=True):
            if 2 * bulk <= bulks[-1]:
                first, since = run, bulk
        steps = (real - bulks[-1]) / (bulks[-1] - since)
        high = last.high + round(max(last.high - first.high, 0) * steps)
        if first.high > _NOTICEABLE and last.high > first.high * (bulks[-1] / since) ** 1.7:
            high = round(last.high * (real / bulks[-1]) ** 2)  # it works on all pairs
        kept = last.kept + round(max(last.kept - first.kept, 0) * steps)
        return Cost(max(high, kept), kept)

    def _approach(self, wait: Wait) -> None:
        """Raises if a number, such as a width or a count of rounds, makes even a small run slow.

        A library's call cannot be interrupted, so its numbers start small and grow in steps.
        """
        first = self._lengths.cut(SHORT, 1)
        sizes = [abs(first.of(n)) for n in self._numbers if _is_number(n)]
        rank = max([1, *(x.ndim for x in self.arrays)])
        cap = _HARMLESS[self.library]
        while cap < min(max(sizes, default=0), _BEYOND_ANY_SIZE):
            callee, args, named = self._call
            milder = _Series(AbstractCall(callee, _capped(args, cap), _capped(named, cap)))
            # The first of two runs may import or compile.
            if all(milder._seconds(wait) > _SLOW_AT_ONCE for _ in range(2)):
                raise NotUnderstoodError
            cap *= _GROWTH ** (1 / rank)

    def _seconds(self, wait: Wait) -> float:
        """Returns the processor time of the smallest run, which a busy machine does not add to."""
        start = time.thread_time()
        try:
            self._run(self._lengths.cut(SHORT, 1), 1)
            wait()
        except MemoryError:
            return math.inf
        except Exception:  # other numbers need not suit the call
            return 0
        return time.thread_time() - start

    def _bulk(self, scale: Lengths, result: Any) -> int:
        given = (math.prod(scale.of(x.shape)) * x.dtype.itemsize for x in self.arrays)
        return max([scale.items, *given, *(x.nbytes for x in parts(result) if type(x) is Tensor)])

    def _runs(self, most: int) -> Iterator[tuple[Lengths, Sample]]:
        """Yields runs that grow step by step, so that a costly call is stopped in time."""
        cap, before, deadline = float(SHORT), math.inf, math.inf
        for count in itertools.count(1):
            start, scale = time.monotonic(), self._lengths.cut(cap, count)
            if self._bulk(scale, None) > most * _GROWTH:
                raise NotUnderstoodError
            yield scale, (run := self._run(scale, count))
            size = max(run.high, self._bulk(scale, None))
            # The first run on a GPU may compile, so the time counts from its end.
            since = time.monotonic() if backend_of(self.library).is_gpu else start
            deadline = min(deadline, since + _LONGEST)
            is_late = time.monotonic() > deadline and count < _LEAST_RUNS
            if is_late or size > most * _GROWTH:
                raise NotUnderstoodError
            is_slow = count > 1 and time.monotonic() - start > _SLOW
            is_last = is_slow or not scale.cut_axes or size * max(size / before, _GROWTH) > most
            if is_last and count >= _LEAST_RUNS:
                return
            if is_last:  # enough to show a length that grows slowly, such as a count of windows
                cap += 3 + max(map(scale.of, scale.long), default=0) // 8
            else:
                cap = cap * _GROWTH ** (1 / scale.cut_axes) + 1
            before = size

    def _run(self, scale: Lengths, seed: int) -> Sample:
        make = functools.partial(_made_up, np.random.default_rng(seed), scale, seed)
        return self._call.run(scale.of, make)


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, int | float | np.integer | np.floating)
    return is_real and abs(value) < math.inf


def _capped(value: Any, cap: float) -> Any:
    """Lowers the numbers in arguments to about `cap`. An odd one stays odd, as a window's must."""
    if type(value) in (tuple, list):
        return type(value)(_capped(item, cap) for item in value)
    if type(value) is dict:
        return {name: _capped(item, cap) for name, item in value.items()}
    if type(value) is not Plain or not _is_number(n := value.value) or abs(n) <= cap:
        return value
    size = int(cap) // 2 * 2 + int(n) % 2
    return Plain(type(n)(size if n > 0 else -size))


def _made_up(rng: np.random.Generator, scale: Lengths, seed: int, x: Array) -> Any:
    """Integers differ in range from run to run. Vectors ascend, since they may be edges of bins."""
    if math.prod(shape := scale.of(x.shape)) > _MADE_ON_THE_HOST:
        return data.large(rng, scale.of, x)
    values = data.values(rng, shape, x.dtype, Style.TINY if seed == 2 else Style.POSITIVE)
    return data.place(np.sort(values) if x.ndim == 1 else values, x)


def _extrapolated(results: list[Any], rules: Rules) -> Any:
    """Returns the result at the real size, with None for each part that follows no rule."""
    last = results[-1]
    if type(last) is tuple and all(type(x) is tuple and len(x) == len(last) for x in results):
        return tuple(_extrapolated(list(each), rules) for each in zip(*results, strict=True))
    if not all(type(x) is Tensor and len(x.shape) == len(last.shape) for x in results):
        return None
    shape: Any = tuple(map(rules.real, zip(*(x.shape for x in results), strict=True)))
    if None in shape:
        return None
    gap = 1 if last.strides == contiguous(last.shape, last.dtype) else 2  # a reshape then copies
    strides = tuple(gap * step for step in contiguous(shape, last.dtype))
    return Tensor(last.library, shape, last.dtype, strides, -next(_blocks))
