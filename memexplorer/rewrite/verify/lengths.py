"""The lengths of a call's arrays in small runs, and the rules that its results' lengths follow."""

import copy
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from ..graph import Shape
from .data import SHORT

_NEAR = 2  # lengths that differ by no more than this keep their difference
_WINDOWS = 4  # an axis that has room for so many windows keeps room for them
_ROUNDINGS: list[Callable[[Fraction], int]] = [math.floor, round, math.ceil]


class Lengths:
    """The lengths in one call: the real ones, or shorter ones after `cut`.

    `numbers` are the call's other arguments. An integer among them is a length if the call makes
    arrays, or if it is not far below the longest axis. Any other is a window or a count, and stays.
    """

    def __init__(self, shapes: set[Shape], numbers: list[Any], *, is_making: bool) -> None:
        axes = {n for shape in shapes for n in shape}
        longest = 0 if is_making else max(axes, default=0)
        whole = [n for n in numbers if type(n) is int and n > 1]
        own = tuple(n for n in whole if n * _WINDOWS >= longest)
        self._shapes = shapes | {own}
        self._windows = [n for n in whole if n not in own and (n <= SHORT or n not in axes)]
        self.long = sorted(n for n in {*axes, *own} if n > SHORT)
        self._cut: dict[int, int] = {}
        self.factors = [Fraction(str(n)) for n in numbers if type(n) is float and 0 < n < 64]
        self.factors += [Fraction(overlap, n) for n in self._windows for overlap in (1, 2, 4)]

    def cut(self, cap: float, count: int) -> "Lengths":
        """Returns the lengths for run number `count`: each long axis is near `cap`, but unique."""
        other, jitter = copy.copy(self), random.Random(count)
        other._cut = {}
        for rank, length in enumerate(self.long):
            windows = [n for n in self._windows if n * _WINDOWS < length]
            own = int(cap * (1 + rank / 5)) + _WINDOWS * max(windows, default=0)
            own += jitter.randrange(4)  # or one length might pass for a multiple of another
            if (unit := math.lcm(*(n for n in windows if not length % n))) > 1:
                own = (own // unit + count) * unit
            other._cut[length] = other._near(length) or min(own, length)
        return other

    def _near(self, value: int) -> int | None:
        """Returns the short length for a value near a cut one, so `n` and `n + 1` stay 1 apart."""
        near = (cut + value - n for n, cut in self._cut.items() if abs(value - n) <= _NEAR)
        return self._cut.get(value) or next(near, None)

    def of(self, value: Any) -> Any:
        """Returns a length, or a shape, in this run. Other values are unchanged."""
        if type(value) is tuple:
            return tuple(map(self.of, value))
        return (self._near(value) or value) if type(value) is int and value > SHORT else value

    @property
    def items(self) -> int:
        return max(math.prod(self.of(shape)) for shape in self._shapes)

    @property
    def cut_axes(self) -> int:
        return max(sum(self.of(n) < n for n in shape) for shape in self._shapes)

    def terms(self) -> list[int]:
        """Returns what a result's length may be in proportion to, the likeliest first."""
        lengths = [self.of(n) for n in reversed(self.long)]
        pairs = itertools.combinations_with_replacement(lengths, 2)
        sizes = (math.prod(self.of(shape)) for shape in sorted(self._shapes))
        joined = (n for a, b in pairs for n in (a + b, a - b, a * b))
        return [*lengths, *sizes, *joined, *(n * (n + sign) for n in lengths for sign in (-1, 1))]


class Rules:
    """Fits a result's length to a rule: a term times a ratio, rounded, plus a constant."""

    def __init__(self, runs: list[Lengths], whole: Lengths) -> None:
        terms = zip(*(lengths.terms() for lengths in (*runs, whole)), strict=True)
        self._terms, self._factors = [t for t in terms if t[0] != t[-2]], whole.factors
        self._plain = set(whole.long)

    def real(self, seen: Sequence[int]) -> int | None:
        """Returns the real length by the simplest rule that gives all those seen, if one does."""
        if len(set(seen)) == 1:
            return seen[0]
        return min(self._fitting(seen), key=lambda fit: fit[0], default=((), None))[1]

    def _fitting(self, seen: Sequence[int]) -> Iterator[tuple[tuple[int, ...], int]]:
        """Yields how complicated each rule that fits is, and the real length that it gives."""
        for *term, real in self._terms:
            slope = Fraction(seen[-1] - seen[0], term[-1] - term[0])
            ratios = [*map(slope.limit_denominator, (1, 16)), *self._factors]
            if 0 < slope < 1:
                ratios.append(Fraction(1, round(1 / slope)))
            for ratio, rounded in itertools.product(ratios, _ROUNDINGS):
                offsets = {n - rounded(ratio * t) for n, t in zip(seen, term, strict=True)}
                if len(offsets) == 1:
                    is_odd = ratio.denominator > 1 and ratio not in self._factors
                    offset, is_joined = offsets.pop(), real not in self._plain
                    yield (is_joined, is_odd, abs(offset)), rounded(ratio * real) + offset
