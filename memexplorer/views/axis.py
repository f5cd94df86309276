"""Where each moment lies across the chart."""

import math

import numpy as np
from numpy.typing import NDArray

from ..core import events as ev
from ..core.record import MAX_SPANS, Record
from ..core.spans import Span
from ..diagnose.moments import Columns

_GAP, _QUIET, _NOW = 0.04, 0.3, 0.4  # widths, where a short cell that allocates has 1
_MOST_STEPS, _MOST_READ = 60, 20_000
Knot = tuple[int, float, float]  # a time, its place, and the seconds that cells had run by then


def cells_of(record: Record) -> list[Span]:
    """The spans that do not lie inside another."""
    outer: list[Span] = []
    for span in sorted((*record.spans, *record.open), key=lambda span: span.start):
        if not outer or span.start >= record.end_of(outer[-1]):
            outer.append(span)
    return outer


class Axis:
    """Idle time is cut out, and long cells are narrowed. A cell that has ended never moves.

    Kernels are launched microseconds apart, so each large step of a cell gets some width too.
    """

    def __init__(self, record: Record, space: int) -> None:
        self._record, self._space = record, space
        self._ended: list[tuple[Span, list[Knot]]] = []
        self.follow()

    def follow(self) -> None:
        """Take in what has happened since the last time."""
        record, cells = self._record, self._ended[-MAX_SPANS:]
        known, first = len(cells), (record.started, 0.0, 0.0)
        for span in cells_of(record):
            if not cells or span.start >= cells[-1][1][-1][0]:
                cells.append((span, self._knots(span, cells[-1][1][-1] if cells else first)))
        running = (i for i in range(known, len(cells)) if cells[i][0].end is None)
        self._ended = cells[: next(running, len(cells))]
        knots = [knot for _, own in cells for knot in own] or [first]
        time, place, seconds = knots[-1]
        if not cells:
            seconds += (record.latest - time) / 1e9
        knots.append((max(record.latest, time) + 1, place + _NOW, seconds))
        self.cells = [(span, own[0][1], own[-1][1]) for span, own in cells]
        self.times = np.array([knot[0] for knot in knots])
        self.places, self.seconds = np.array([knot[1:] for knot in knots]).T
        self.ends = np.array([own[-1][0] for _, own in self._ended], np.int64)
        self.start = int(self.times[0])
        self.settled = self._ended[-1][1][-1][0] if self._ended else self.start

    def _knots(self, span: Span, before: Knot) -> list[Knot]:
        end, tally = max(self._record.end_of(span), span.start + 1), span.tally(self._space)
        seconds, steps = (end - span.start) / 1e9, np.empty(0, np.int64)
        is_busy = (
            span.end is None
            or bool(span.error)
            or max(tally.peak, -tally.net.total()) >= 4 * ev.LARGE
        )
        if is_busy and span.end is not None:
            steps = self._steps(span.start, end)
        width = (1 if is_busy else _QUIET) + math.log2(1 + seconds) / 2 + math.sqrt(len(steps)) / 4
        times = np.array([span.start, *steps, end])
        timely = (times - span.start) / (end - span.start)
        places = before[1] + _GAP + width * (0.2 * timely + 0.8 * np.linspace(0, 1, len(times)))
        clock = before[2] + timely * seconds
        return list(zip(times.tolist(), places.tolist(), clock.tolist(), strict=True))

    def _steps(self, start: int, end: int) -> ev.Ints:
        """The times of the largest allocations and frees, if those are few."""
        pieces = self._record.history.pieces(start, end - 1)
        if start < self._record.history.whole_since or sum(map(len, pieces)) > _MOST_READ:
            return np.empty(0, np.int64)
        own = (
            rows[(rows["space"] == self._space) & (rows["kind"] <= ev.FAILED)] for rows in pieces
        )
        events = np.concatenate([np.empty(0, ev.EVENT), *own])
        sizes = np.where(events["kind"] == ev.FAILED, 0, np.abs(events["size"]))
        sizes[events["kind"] == ev.FAILED] = sizes.max(initial=0)
        for share in (40, 3):
            if len(times := events["time"][sizes * share >= sizes.max(initial=0)]) <= _MOST_STEPS:
                return np.unique(times)
        return np.empty(0, np.int64)

    def place(self, times: ev.Ints) -> NDArray[np.float64]:
        found: NDArray[np.float64] = np.interp(
            times - self.start, self.times - self.start, self.places
        )
        return found

    def columns(self, start: int, end: int, count: int) -> Columns:
        """The stretch of the chart between two times, cut into so many."""
        left, right = self.place(np.array([start, end]))
        scale = count / max(right - left, 1e-12)
        return lambda times: ((self.place(times) - left) * scale).astype(np.int64)

    def by_cell(self, start: int, end: int, count: int) -> Columns:
        """The same, but each cell's end is a column's too, so that thinning keeps its level."""
        columns = self.columns(start, end, count)
        return lambda times: columns(times) + np.searchsorted(self.ends, times)

    def span_at(self, time: int) -> Span | None:
        spans = (span for span, *_ in self.cells)
        return next((s for s in spans if s.start <= time <= self._record.end_of(s)), None)
