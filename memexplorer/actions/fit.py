"""Finds the largest size at which a step stays within a budget."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..core import spaces as sp
from ..core.recorder import own_work
from ..core.sizes import format_size
from ..core.totals import Level
from ..sources.failures import is_out_of_memory
from ..sources.session import Session
from .limits import Target

_MARGIN = 0.1  # the share of the available memory that the default budget leaves free
_MOST_CONFIRMATIONS = 12
_FLAT_UNTIL = 1 << 22  # a step that has not grown by this size is taken not to depend on it


class Point(NamedTuple):
    """One measured call of the step."""

    size: int
    peak: int
    seconds: float


@dataclass
class SizeSearch:
    """The sizes that have been tried so far, and what they show."""

    budget: int
    points: list[Point] = field(default_factory=list)
    best: int = 0  # the largest size that ran within the budget
    too_large: int | None = None

    def curve(self) -> tuple[float, float, float]:
        """Fits the peak as fixed + linear·n + quadratic·n² to the largest sizes measured."""
        sizes, peaks = np.array([point[:2] for point in sorted(self.points)[-5:]], float).T
        scaled, tolerance = sizes / sizes[-1], 1024 + peaks.max() / 1e4
        for degree in range(min(3, len(sizes))):
            terms = np.polynomial.polynomial.polyfit(scaled, peaks, degree)
            if np.abs(np.polynomial.polynomial.polyval(scaled, terms) - peaks).max() <= tolerance:
                break
        fixed, linear, quadratic = np.pad(terms, (0, 3 - len(terms))) / sizes[-1] ** np.arange(3)
        return float(fixed), float(linear), float(quadratic)

    def guess(self, most: int) -> int:
        """Returns the next size to try, by extrapolating the curve to the budget."""
        fixed, linear, quadratic = self.curve()
        roots = np.roots([quadratic, linear, fixed - self.budget])
        sizes = [root.real for root in roots if not root.imag and root.real > 0]
        guess = int(min(sizes, default=4 * self.best) * 0.999)
        if self.too_large and not self.best < guess < self.too_large:
            return (self.best + self.too_large) // 2
        return min(max(guess, self.best + 1), most, 64 * self.best)

    @property
    def efficient(self) -> int:
        """The smallest size that reaches 90% of the best throughput."""
        rates = {p.size: p.size / p.seconds for p in self.points if p.size <= self.best}
        return min(size for size, rate in rates.items() if rate >= 0.9 * max(rates.values()))


def default_budget(session: Session, target: Target) -> int:
    with session.books():
        level = session.levels().get(target.space, Level(0))
    cupy = session.account.cupy if target.space != sp.HOST else None
    room = target.free() + (cupy.releasable() if cupy else 0)
    if limit := target.get():
        room = min(room, level._replace(limit=limit).room or 0)
    return int(room * (1 - _MARGIN))


def fit(
    session: Session,
    step: Callable[[int], object],
    budget: str | float | None,
    most: int,
    say: Callable[[str], None],
) -> SizeSearch:
    target = Target(session)
    search = SizeSearch(default_budget(session, target) if budget is None else target.size(budget))

    def attempt(size: int) -> None:
        say(f"Trying {size:,}…")
        point = _measure(session, target, step, size)
        if point:
            search.points.append(point)
        if point and point.peak <= search.budget:
            search.best = max(search.best, size)
        else:
            search.too_large = min(search.too_large or size, size)

    _measure(session, target, step, 1)  # kernels compile and caches fill on the first call
    attempt(1)
    if not search.best:
        need = (
            f"needs {format_size(search.points[0].peak)}" if search.points else "runs out of memory"
        )
        raise ValueError(f"even step(1) {need}, with a budget of {format_size(search.budget)}")
    first = search.points[0].peak
    while not search.too_large and search.best < most:
        if (search.points[-1].peak - first) * 20 >= search.budget - first:
            break  # the peak has grown enough to extrapolate from
        if search.best >= _FLAT_UNTIL and search.points[-1].peak <= first + 1024:
            return search
        attempt(min(4 * search.best, most))
    for _ in range(_MOST_CONFIRMATIONS):
        near = search.too_large and search.too_large - search.best <= max(1, search.best // 50)
        with own_work():
            guess = search.guess(most)
        full = max(p.peak for p in search.points if p.size == search.best) >= 0.98 * search.budget
        if near or search.best >= most or (full and guess <= search.best * 1.01):
            break
        attempt(guess)
    return search


def _measure(
    session: Session, target: Target, step: Callable[[int], object], size: int
) -> Point | None:
    """Runs `step(size)`. Returns None if it ran out of memory, and records no failure for that."""
    failures = {span: list(span.failures) for span in session.record.open}
    target.synchronize()
    needs_history = not all(source.library.has_blocks for source in session.account.sources)
    span = session.open(None, None, is_cell=False, probed=needs_history)
    try:
        start = time.perf_counter()
        step(size)
        target.synchronize()
        seconds: float | None = time.perf_counter() - start
    except Exception as error:
        if not is_out_of_memory(session.account, error):
            raise
        seconds = None
    finally:
        session.close(span, {}, keep=False)
        for outer, before in failures.items():
            outer.failures[:] = before
    if seconds is not None and not span.knows_peak(target.space):
        raise ValueError(f"the peak of step({size:,}) is unavailable; give it fewer operations")
    return None if seconds is None else Point(size, span.device_peak(target.space), seconds)
