"""Finds the result and the memory of a library call that has no row in the table and has not run.

It is called on growing private data. The lengths of its results, and the bytes that it takes, are
then extrapolated to the real size.
"""

import functools
import itertools
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...core.operands import Library, Tensor, Variables
from ...core.sizes import MIB
from ...sources.session import Session
from ...sources.variables import tensor
from ..graph import Array, Method, NotUnderstoodError, Plain, contiguous, parts
from ..interpret.evidence import Cost
from ..ops.backends import CUPY, NUMPY, backend_of
from . import calls, data
from .data import SHORT, Style
from .lengths import Lengths, Rules
from .private import Wait

_MAKING = {"zeros", "ones", "empty", "full", "logspace", "geomspace", "kaiser"}
_MAKING |= {"indices", "tri", "tril_indices", "triu_indices"}
_WITHOUT_LENGTHS = ("array", "asarray", "__getitem__")
_GROWTH = 4  # each run has so many times the items of the last
_LEAST_RUNS = 5
_MADE_ON_THE_HOST = 1 << 16  # the most items of an input whose values are all random
_MOST_RESULTS = 64  # in a tuple or a list that a call returns
_NOTICEABLE = 1 << 14  # bytes; fewer are too noisy to show how they grow
_MOST_SECONDS = 10.0  # for all the calls of a notebook
_LONGEST = 1.0  # seconds within which one call must have had its least runs
_SLOW = 0.05  # seconds for one run, after which the next might take sixteen times as long
_SLOW_AT_ONCE = 0.05  # the same, for the smallest run
_HARMLESS = {"numpy": 4.0, "cupy": 16.0}  # no argument up to this makes a small run slow
_BEYOND_ANY_SIZE = 2**32  # a larger argument is not a width or a count
_blocks = itertools.count(1)


class _Sample(NamedTuple):
    """One run of a call: its lengths, its described result, and its peak and kept bytes."""

    scale: Lengths
    result: Any
    high: int
    kept: int


class Question:
    """One call to extrapolate. Making one raises NotUnderstoodError if it may not be tried."""

    def __init__(self, callee: Any, args: list[Any], named: Variables) -> None:
        self._callee, self._args, self._named = callee, args, named
        given = parts([getattr(callee, "owner", ()), args, named])
        self.arrays = [x for x in given if type(x) is Array]
        is_described = all(type(x) in (Array, Plain, tuple, list, dict, slice) for x in given)
        is_doubtful = any(x.is_doubtful for x in self.arrays)
        if is_doubtful or not (is_described and self._may_give_arrays()):
            raise NotUnderstoodError
        numbers = [] if self._name in _WITHOUT_LENGTHS else [x for x in given if type(x) is Plain]
        # A float that we do not know is a weight or a width, where an integer may be a length.
        if not all(n.is_known or type(n.value) is float for n in numbers):
            raise NotUnderstoodError
        if type(callee) is Method:
            self.library = self.arrays[0].library
        else:
            self.library = CUPY.name if callee.path.startswith(CUPY.name) else NUMPY.name
        is_making = not self.arrays or ".random." in getattr(callee, "path", "")
        self._numbers = [n.value for n in numbers if n.is_known]
        self._lengths = Lengths({x.shape for x in self.arrays}, self._numbers, is_making=is_making)

    def _may_give_arrays(self) -> bool:
        if type(self._callee) is Method:
            return type(self._callee.owner) is Array
        if type(self._callee) is not Library or self._callee.path.startswith(("builtins", "math")):
            return False
        is_making = self._name in (*_MAKING, *_WITHOUT_LENGTHS) or self._callee.path.count(".") > 1
        return bool(self.arrays or is_making)

    @property
    def _name(self) -> str:
        return str(getattr(self._callee, "function", None) or self._callee.path.rpartition(".")[2])

    @property
    def key(self) -> str:
        """A text that is equal for calls that have the same answer."""
        given = parts([self._callee, self._args, self._named])
        kinds = [
            (x.library, x.shape, x.dtype, x.strides) if type(x) is Array else x.value
            for x in given
            if type(x) in (Array, Plain)
        ]
        return repr([getattr(self._callee, "path", self._name), *self._named, *kinds])

    def answer(self, most: int, wait: Wait) -> tuple[Any, Cost]:
        """Returns the result and the cost. A part whose length depends on the data is None."""
        self._approach(wait)
        runs = list(self._runs(most))
        rules = Rules([run.scale for run in runs], self._lengths)
        result = _extrapolated([run.result for run in runs], rules)
        return result, self._cost(runs, result)

    def _cost(self, runs: list[_Sample], result: Any) -> Cost:
        """Extrapolates the bytes that the runs took, against the size of their largest array."""
        is_known = None not in parts(result)  # or the results cannot count towards that size
        bulks = [self._bulk(run.scale, run.result if is_known else None) for run in runs]
        real = self._bulk(self._lengths, result if is_known else None)
        # The growth is taken from a far smaller run, since a near one would show mostly noise.
        last, first, since = runs[-1], _Sample(self._lengths, None, 0, 0), 0
        for run, bulk in zip(runs, bulks, strict=True):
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
            given = (_capped(x, cap) for x in (self._args, self._named))
            milder = Question(self._callee, *given)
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

    def _runs(self, most: int) -> Iterator[_Sample]:
        """Yields runs that grow step by step, so that a costly call is stopped in time."""
        cap, before, deadline = float(SHORT), math.inf, math.inf
        for count in itertools.count(1):
            start, scale = time.monotonic(), self._lengths.cut(cap, count)
            if self._bulk(scale, None) > most * _GROWTH:
                raise NotUnderstoodError
            yield (run := self._run(scale, count))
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

    def _run(self, scale: Lengths, seed: int) -> _Sample:
        make = functools.partial(_made_up, np.random.default_rng(seed), scale, seed)
        function, args = calls.real([self._callee, self._args], scale.of, make)
        named = {name: calls.real(x, scale.of, make) for name, x in self._named.items()}
        result, high, kept = calls.metered(function, args, named)
        return _Sample(scale, _described(result), high, kept)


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


def _described(value: Any) -> Any:
    """Describes a result by its shapes and dtypes. A number becomes an array without axes."""
    if isinstance(value, tuple | list) and len(value) <= _MOST_RESULTS:
        return tuple(map(_described, value))
    if isinstance(value, int | float | complex | np.number | np.bool_):
        value = np.asarray(value)
    is_array = type(value).__name__ == "ndarray"
    return tensor(value) if is_array else None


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


class Extrapolator:
    """Extrapolates each distinct call once, until its time is used up."""

    def __init__(self, session: Session, library: str) -> None:
        self._session, self._library = session, library
        self._answers: dict[str, tuple[Any, Cost | None] | None] = {}
        self._most_bytes, self._seconds = calls.most_bytes(session, library), _MOST_SECONDS

    def __call__(self, callee: Any, args: list[Any], named: Variables) -> tuple[Any, Cost | None]:
        """Returns the result and the cost. Either may be None, and another library's cost is."""
        # Made-up values need not suit a call.
        with suppress(Exception):
            question = Question(callee, args, named)
            if question.key not in self._answers and self._seconds > 0:
                self._answers[question.key] = None
                self._answers[question.key] = self._answer(question)
            return self._answers[question.key] or (None, None)
        return None, None

    def _answer(self, question: Question) -> tuple[Any, Cost | None]:
        counts, start = question.library == self._library, time.monotonic()
        most = self._most_bytes if counts else MIB
        try:
            with calls.memory_for(self._session, question.library, most) as wait:
                result, cost = question.answer(most, wait)
        finally:
            self._seconds -= time.monotonic() - start
        return result, cost if counts else None
