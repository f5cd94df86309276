"""A bounded history: the latest events whole, older ones thinned to their highs and lows."""

from bisect import bisect_left
from collections import deque

import numpy as np

from . import events as ev

MAX_EVENTS = 1_250_000
MAX_THINNED = 30_000
MAX_SAMPLES = 50_000
_MAX_CHUNKS = 20_000

# What the pools hold in all, and what the process has outside them; -1 is unavailable.
SAMPLE = np.dtype([("time", "i8"), ("space", "u1"), ("reserved", "i8"), ("outside", "i8")])


def extremes(values: ev.Ints, buckets: int) -> ev.Ints:
    """Indexes of the first and last value, and of each bucket's highest and lowest."""
    if len(values) <= 2 * buckets + 2:
        return np.arange(len(values))
    width = -(-len(values) // buckets)
    grid = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = np.arange(len(grid)) * width
    picks = (starts + grid.argmax(1), starts + grid.argmin(1), [0, len(values) - 1])
    return np.unique(np.concatenate(picks))


def thin(rows: ev.Rows, buckets: int, *columns: str) -> ev.Rows:
    """Returns fewer rows, keeping every space's highs and lows in `columns`."""
    keep = [np.empty(0, np.int64)]
    for space in np.flatnonzero(np.bincount(rows["space"])):
        where = np.flatnonzero(rows["space"] == space)
        keep += [where[extremes(rows[column][where], buckets)] for column in columns]
    return rows[np.unique(np.concatenate(keep))]


def window(rows: ev.Rows, start: int, end: int) -> ev.Rows:
    """The rows after `start`, up to and including `end`."""
    if not len(rows) or (start < rows["time"][0] and rows["time"][-1] <= end):
        return rows
    first, last = np.searchsorted(rows["time"], [start, end], "right")
    return rows[first:last]


def joined(chunks: list[ev.Rows]) -> ev.Rows:
    # Copying bytes is several times faster than copying fields.
    return np.concatenate([np.empty(0, "V64"), *(c.view("V64") for c in chunks)]).view(ev.EVENT)


class History:
    """The events and samples of a recording, in order of time."""

    def __init__(self) -> None:
        self.chunks: deque[tuple[int, int, ev.Rows]] = deque()  # first time, last time, events
        self.thinned: list[ev.Rows] = []
        self.whole_since = 0  # every event after this time is kept
        self.samples: list[tuple[int, int, int, int]] = []
        self._events = self._thinned = 0

    def add(self, events: ev.Rows) -> None:
        self.chunks.append((int(events["time"][0]), int(events["time"][-1]), events))
        self._events += len(events)
        while self._events > MAX_EVENTS or len(self.chunks) > _MAX_CHUNKS:
            _, self.whole_since, oldest = self.chunks.popleft()
            self._events -= len(oldest)
            self.thinned.append(ev.lasting(thin(oldest, 32, "level")))
            self._thinned += len(self.thinned[-1])
            if self._thinned > MAX_THINNED or len(self.thinned) > _MAX_CHUNKS:
                self.thinned = [ev.lasting(thin(joined(self.thinned), MAX_THINNED // 16, "level"))]
                self._thinned = len(self.thinned[0])

    def add_sample(self, time: int, space: int, reserved: int, outside: int | None) -> None:
        self.samples.append((time, space, reserved, -1 if outside is None else outside))
        if len(self.samples) > MAX_SAMPLES:
            rows = np.array(self.samples, SAMPLE)
            self.samples = thin(rows, MAX_SAMPLES // 32, "reserved", "outside").tolist()

    def pieces(self, start: int, end: int) -> list[ev.Rows]:
        """The events of a stretch of time, in order, without copying them."""
        old = self.thinned if start < self.whole_since else []
        new = [rows for first, last, rows in self.chunks if last > start and first <= end]
        return [piece for rows in (*old, *new) if len(piece := window(rows, start, end))]

    def between(self, start: int, end: int) -> ev.Rows:
        return joined(self.pieces(start, end))

    def passing(self, time: int) -> ev.Rows:
        """Returns the allocations that are still live at `time`, of the batch that it falls in."""
        batch = joined([rows for first, last, rows in self.chunks if first <= time < last])
        batch = batch[batch["time"] <= time]
        births, frees = batch[batch["kind"] == ev.ALLOC], batch[batch["kind"] == ev.FREE]
        live: ev.Rows = births[~np.isin(births["serial"], frees["serial"])]
        return live

    def samples_between(self, start: int, end: int) -> ev.Rows:
        first = bisect_left(self.samples, (start,))
        return np.array(self.samples[first : bisect_left(self.samples, (end + 1,))], SAMPLE)

    def sample_before(self, space: int, time: int) -> tuple[int, int]:
        """The space's reserved and outside bytes, as last sampled up to `time`."""
        last = bisect_left(self.samples, (time + 1,))
        recent = self.samples[max(last - 64, 0) : last]
        return next((sample[2:] for sample in reversed(recent) if sample[1] == space), (0, -1))
