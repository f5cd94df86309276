"""Keeps a trial short: it counts turns and calls, and watches the time."""

import ast
import functools
import itertools
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ..code.text import LOOPS, walk
from ..ops.pure import small

_MOST_CALLS = 20_000  # of the user's functions, in one run
_MOST_BLOCKS = 1024  # turns of a tile loop that is run in full


class StoppedError(Exception):
    """The trial would take too long. Its own code cannot catch this."""


class TooManyTurnsError(StoppedError):
    """Loops inside loops have too many turns in all, though each is cut short."""


def short(value: Any) -> Any:
    """Returns its argument, but raises if that is a long range."""
    return small(value) if type(value) is range else value


def factor(value: Any, other: Any) -> Any:
    """Returns one side of a product; raises if the product repeats a sequence very often."""
    for items, count in ((value, other), (other, value)):
        if type(items) in (list, tuple, str, bytes) and isinstance(count, int | np.integer):
            small(int(count))
    return value


def modest(value: Any, limit: float) -> Any:
    """Returns an argument; raises if it has a number above `limit`, such as a filter's width."""
    for x in value if type(value) in (tuple, list) else [value]:
        is_number = isinstance(x, int | float) or getattr(x, "shape", None) == ()
        if is_number and limit < abs(x) < np.inf:
            raise OverflowError("made-up data gives a call a far larger number than it really had")
    return value


def narrow(base: Any) -> Any:
    """Returns the base of a power; raises if it is an integer so long that Python might stall."""
    if type(base) is int and base.bit_length() > 64:
        raise OverflowError("a trial takes no power of so long an integer")
    return base


def branches_in_a_loop(statements: Iterable[ast.stmt]) -> bool:
    """Whether a loop has code that only some turns run, which cutting it short might leave out."""
    nodes = (node for statement in statements for node in walk(statement))
    loops = (node for node in nodes if isinstance(node, LOOPS) or hasattr(node, "generators"))
    inside = (node for loop in loops for node in walk(loop))
    return any(isinstance(node, ast.IfExp) or getattr(node, "ifs", None) for node in inside)


class Bounds:
    """Ends each loop of a trial after `turns`, and gives up a run that has `total` in all."""

    def __init__(self, turns: int, total: int, deadline: float, *, may_cut: bool = True) -> None:
        self._may_cut = may_cut
        self.turns, self._total, self.deadline = turns, total, deadline
        self.longest = 0  # of the loops that were cut short: the most turns, as far as is known
        self._turns_left = self._calls_left = 0

    def start(self, *, is_counted: bool) -> None:
        """Begins a run. Tiles repeat the loops inside them, so new code's turns are not counted."""
        self._check_time()
        self._turns_left = self._total if is_counted else -1
        self._calls_left = _MOST_CALLS * (1 if is_counted else _MOST_BLOCKS)

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise StoppedError("its check took too long")

    def called(self) -> None:
        """Counts a call. A recursion cannot be cut short, so one with too many is given up."""
        self._check_time()
        self._calls_left -= 1
        if self._calls_left < 0:
            raise RecursionError("it calls its functions too often")

    def few(self, items: Iterable[Any]) -> Iterator[Any]:
        """Returns a loop's first items. It is no generator, which would keep the last one alive."""
        length = 0
        with suppress(TypeError, OverflowError):
            length = len(items)  # type: ignore[arg-type]
        return map(functools.partial(self._turn, length), itertools.count(), items)

    def _turn(self, length: int, number: int, item: Any) -> Any:
        self._check_time()
        if number == self.turns and not self._may_cut:
            raise StoppedError("a branch there may be taken only in turns that a check leaves out")
        if number == self.turns:
            self.longest = max(self.longest, length, number + 1)
            raise StopIteration
        if not self._turns_left:
            raise TooManyTurnsError("its loops have too many turns to be checked")
        self._turns_left -= 1
        return item

    def forever(self) -> Iterator[bool]:
        """Returns the turns that a `while` loop may have."""
        return self.few(itertools.repeat(True))

    def every(self, items: Iterable[Any]) -> Iterator[Any]:
        """Returns all of a loop's items, and only watches the time."""
        return map(self._timed, items)

    def _timed(self, item: Any) -> Any:
        self._check_time()
        return item

    def blocks(self, starts: Any) -> Iterator[Any]:
        """Lets a tile loop run in full, to fill its result, unless it has very many turns."""
        is_short = type(starts) is range and not starts[_MOST_BLOCKS:]
        return self.every(starts) if is_short else self.few(starts)

    def shortened(self, value: Any) -> Any:
        """Cuts a loop's count or sequence short, for code that also uses it outside the loop."""
        is_count = isinstance(value, int | np.integer)
        has_rows = type(value) in (range, list, tuple) or bool(getattr(value, "shape", ()))
        if not (is_count or has_rows):
            return value
        length = int(value) if is_count else len(value)
        if length <= self.turns:
            return value
        self.longest = max(self.longest, length)
        return type(value)(self.turns) if is_count else value[: self.turns]
