"""Keeps a trial short: it counts turns and calls, and watches the time."""

import functools
import itertools
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ..ops.pure import small

_MOST_CALLS, _MOST_BLOCKS = 20_000, 1024


class StoppedError(Exception):
    """The trial would take too long. Its own code cannot catch this."""


class TooManyTurnsError(StoppedError):
    """Loops inside loops have too many turns in all, though each is cut short."""


def short(value: Any) -> Any:
    """Something to go through in one step, unless it is a long range."""
    return small(value) if type(value) is range else value


def factor(value: Any, other: Any) -> Any:
    """One side of a product, unless that repeats a sequence a great many times."""
    for items, count in ((value, other), (other, value)):
        if type(items) in (list, tuple, str, bytes) and isinstance(count, int | np.integer):
            small(int(count))
    return value


def modest(value: Any, limit: float) -> Any:
    """An argument, unless it is a number far above the real run's. It may be a kernel's width."""
    for x in value if type(value) in (tuple, list) else [value]:
        is_number = isinstance(x, int | float) or getattr(x, "shape", None) == ()
        if is_number and limit < abs(x) < np.inf:
            raise OverflowError("made-up data gives a call a far larger number than it really had")
    return value


def narrow(base: Any) -> Any:
    """The base of a power, unless it is an integer so long that the power might never be found."""
    if type(base) is int and base.bit_length() > 64:
        raise OverflowError("a trial takes no power of so long an integer")
    return base


class Bounds:
    """Each loop ends after `turns`, and a run may have `total` of them in all."""

    def __init__(self, turns: int, total: int, deadline: float) -> None:
        self.turns, self._total, self.deadline = turns, total, deadline
        self.longest = 0  # of the loops that were cut short: the most turns, as far as is known
        self._turns_left = self._calls_left = 0

    def start(self, *, is_counted: bool) -> None:
        """Begin a run. Tiles repeat the loops inside them, so the new code's are not counted."""
        self._check_time()
        self._turns_left = self._total if is_counted else -1
        self._calls_left = _MOST_CALLS * (1 if is_counted else _MOST_BLOCKS)

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise StoppedError("its check took too long")

    def called(self) -> None:
        """A recursion cannot be cut short and still give a result, so its run is given up."""
        self._check_time()
        self._calls_left -= 1
        if self._calls_left < 0:
            raise RecursionError("it calls its functions too often")

    def few(self, items: Iterable[Any]) -> Iterator[Any]:
        """The first of a loop's items. No generator is used, which would keep the last alive."""
        length = 0
        with suppress(TypeError, OverflowError):
            length = len(items)  # type: ignore[arg-type]
        return map(functools.partial(self._turn, length), itertools.count(), items)

    def _turn(self, length: int, number: int, item: Any) -> Any:
        self._check_time()
        if number == self.turns:
            self.longest = max(self.longest, length, number + 1)
            raise StopIteration
        if not self._turns_left:
            raise TooManyTurnsError("its loops have too many turns to be checked")
        self._turns_left -= 1
        return item

    def forever(self) -> Iterator[bool]:
        """The turns of a `while` loop."""
        return self.few(itertools.repeat(True))

    def every(self, items: Iterable[Any]) -> Iterator[Any]:
        """All the items of a loop that a change has added."""
        return map(self._timed, items)

    def _timed(self, item: Any) -> Any:
        self._check_time()
        return item

    def blocks(self, starts: Any) -> Iterator[Any]:
        """A loop over the blocks of an array has to fill the whole of its result."""
        is_short = type(starts) is range and not starts[_MOST_BLOCKS:]
        return self.every(starts) if is_short else self.few(starts)

    def shortened(self, value: Any) -> Any:
        """A loop's count or its sequence, for code that also uses it outside the loop."""
        is_count = isinstance(value, int | np.integer)
        has_rows = type(value) in (range, list, tuple) or bool(getattr(value, "shape", ()))
        if not (is_count or has_rows):
            return value
        length = int(value) if is_count else len(value)
        if length <= self.turns:
            return value
        self.longest = max(self.longest, length)
        return type(value)(self.turns) if is_count else value[: self.turns]
