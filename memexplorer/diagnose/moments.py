"""The few moments that stand for a stretch of time on a chart, with the blocks live at them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core import blocks, queries
from ..core import events as ev
from ..core.history import joined
from ..core.record import Record

Columns = Callable[[ev.Ints], ev.Ints]  # gives the column of the chart for each time


class Moments(NamedTuple):
    """Live bytes at some times. `passing` has the short-lived blocks that were live at one."""

    time: ev.Ints
    live: ev.Ints
    passing: ev.Rows

    def then(self, later: "Moments", columns: Columns | None = None) -> "Moments":
        """Appends moments that begin where these end. With `columns`, it thins the result."""
        time, live = (np.concatenate([a, b[1:]]) for a, b in zip(self[:2], later[:2], strict=True))
        passing = np.concatenate([self.passing, later.passing])
        passing = passing[np.unique(passing["serial"], return_index=True)[1]]
        if columns:
            time, live = _thinned(time, live, columns)
        return Moments(time, live, passing[covers(passing, time)])


def between(record: Record, space: int, start: int, end: int, columns: Columns) -> Moments:
    """Returns the moments to draw between two times: at most two for each column, and the first."""
    time, live = _thinned(*_distinct(*queries.levels(record, space, start, end)), columns)
    return Moments(time, live, _passing(record, space, time))


def blocks_at(record: Record, space: int, moments: Moments) -> ev.Rows:
    """Returns the blocks that are live at any of the moments, in order of serial."""
    rows = record.blocks.rows
    rows = rows[(rows["space"] == space) & (rows["freed"] > moments.time[0])]
    rows = np.concatenate([rows[covers(rows, moments.time)], moments.passing])
    found: ev.Rows = rows[np.unique(rows["serial"], return_index=True)[1]]
    return found


def covers(rows: ev.Rows, time: ev.Ints) -> ev.Ints:
    """Returns the indices of the blocks that are live at any of these times."""
    first, end = (np.searchsorted(time, rows[name]) for name in ("time", "freed"))
    return np.flatnonzero(first < end)


def _distinct(time: ev.Ints, live: ev.Ints) -> tuple[ev.Ints, ev.Ints]:
    """Keeps the last level of each time. A higher one at that time moves a nanosecond earlier."""
    if len(starts := np.flatnonzero(np.diff(time, prepend=-1))) == len(time):
        return time, live
    high, last = np.maximum.reduceat(live, starts), live[np.append(starts[1:], len(time)) - 1]
    time = time[starts]
    peaks = 1 + np.flatnonzero((high[1:] > np.maximum(last[1:], last[:-1])) & (np.diff(time) > 1))
    return np.insert(time, peaks, time[peaks] - 1), np.insert(last, peaks, high[peaks])


def _thinned(time: ev.Ints, live: ev.Ints, columns: Columns) -> tuple[ev.Ints, ev.Ints]:
    """Keeps the first moment, and in each column the highest and the last."""
    column = columns(time)
    starts = np.flatnonzero(np.diff(column, prepend=column[0] - 1))
    counts = np.diff(starts, append=len(time))
    tops = np.flatnonzero(live == np.repeat(np.maximum.reduceat(live, starts), counts))
    tops = tops[np.diff(column[tops], prepend=column[0] - 1) != 0]
    keep = np.unique(np.concatenate([[0], tops, starts + counts - 1]))
    return time[keep], live[keep]


def _passing(record: Record, space: int, time: ev.Ints) -> ev.Rows:
    """Returns the blocks, live at one of the times, that were too short-lived for the table."""
    chunks = [c for c in record.history.chunks if c[1] > time[0] and c[0] <= time[-1]]
    firsts, lasts = np.searchsorted(time, np.array([c[:2] for c in chunks], int).reshape(-1, 2)).T
    events = joined([chunks[i][2] for i in np.flatnonzero(firsts < lasts)])
    kinds = np.where(events["space"] == space, events["kind"], ev.FAILED)
    births, frees = (np.flatnonzero(kinds == kind) for kind in (ev.ALLOC, ev.FREE))
    if not len(births):
        return blocks.from_events(events[:0])
    serials, times = events["serial"], events["time"]
    born = births[np.searchsorted(serials[births], serials[frees]).clip(max=len(births) - 1)]
    is_seen = np.searchsorted(time, times[born]) < np.searchsorted(time, times[frees])
    pairs = np.flatnonzero(is_seen & (serials[born] == serials[frees]))
    rows = blocks.from_events(events[born[pairs]])
    rows["freed"] = times[frees[pairs]]
    return rows
