"""Works out the bands of one space's chart, and since when each block has been idle."""

from typing import Any, NamedTuple

import numpy as np

from ..core import events as ev
from ..core import queries
from ..core import spaces as sp
from ..core.blocks import ALIVE
from ..core.queries import Curve
from ..core.record import Record
from ..core.spans import Span
from ..diagnose import bands, moments
from ..diagnose.bands import Band
from ..diagnose.moments import Moments
from ..diagnose.naming import Labels
from ..rewrite.model.whole.idleness import Readings
from ..sources.session import is_paused, writing
from ..views.axis import Axis
from ..views.scene import Chart

COLUMNS, _FINER = 600, 4


class Scene(NamedTuple):
    curve: Curve
    bands: list[Band]  # their sizes are for `moments`
    moments: ev.Ints
    data: dict[str, Any]  # for the browser, with times counted from the recording's start


class Scenes:
    """One space's scenes. It reads each event once, so that it can follow a running cell."""

    def __init__(self, record: Record, space: int, columns: int = COLUMNS) -> None:
        self.record, self.space, self._columns = record, space, columns
        self.axis, self.labels, self._readings = Axis(record, space), Labels(record), Readings()
        self.chart = Chart(record, space, self.axis, columns)
        self._settled: Moments | None = None  # up to the end of the last cell that has ended,
        self._recent: Moments | None = None  # and since then
        self._read = (self.axis.start, self.axis.start)  # the times up to which they go

    def _follow(self) -> None:
        self.axis.follow()
        self.labels.follow()
        record, session = self.record, writing(self.record)
        # A cell that is starting is in the history a moment before its span knows its source.
        count = len(session.shell.history()) - 2 if session else 0
        self._readings.follow((*record.spans, *record.open), count)

    def whole(self, search: str = "") -> Scene:
        self._follow()
        record, axis, (settled, latest) = self.record, self.axis, self._read
        finely = axis.by_cell(axis.start, record.latest, _FINER * self._columns)

        def extended(old: Moments | None, start: int, end: int) -> Moments:
            new = moments.between(record, self.space, start, end, finely)
            return old.then(new, finely) if old else new

        if self._settled is None or self._settled.time[0] != axis.start:
            self._settled, settled = None, axis.start
        if self._settled is None or settled < axis.settled:
            self._settled, self._recent = extended(self._settled, settled, axis.settled), None
        # Without blocks, events arrive when their cell has ended, with their earlier times.
        start = latest if self._recent and sp.has_blocks(self.space) else axis.settled
        self._recent = extended(self._recent if start == latest else None, start, record.latest)
        self._read = (axis.settled, record.latest)
        columns = axis.by_cell(axis.start, record.latest, self._columns)
        return self._scene(self._settled.then(self._recent, columns), record.latest, search)

    def between(self, start: int, end: int, search: str = "") -> Scene:
        columns = self.axis.by_cell(start, end, self._columns)
        found = moments.between(self.record, self.space, start, end, columns)
        return self._scene(found, end, search)

    def last_use(self, serial: int, born: int) -> Span | None:
        """The last cell that made or read a block, if later code has run without doing so."""
        readers = None if is_paused(self.record) else self.labels.readers(serial)
        return None if readers is None else self._readings.last(born, readers)

    def _idle_since(self, serial: int, born: int) -> int:
        span = self.last_use(serial, born)
        return self.record.end_of(span) if span else ALIVE

    def _scene(self, found: Moments, end: int, search: str) -> Scene:
        record, axis, start = self.record, self.axis, int(found.time[0])
        word = search.lower().replace("'", '"')
        # Names change, and hatching begins, where a cell ends.
        time = np.union1d(found.time, axis.ends[(start < axis.ends) & (axis.ends < end)])
        live = found.live[np.searchsorted(found.time, time, "right") - 1]
        found = Moments(time, live, found.passing)
        rows = moments.blocks_at(record, self.space, found)
        split = bands.split(
            record,
            rows,
            found,
            self.labels,
            self._idle_since,
            lambda key: bool(word) and key.kind == bands.NAMED and word in key.name.lower(),
        )
        curve = queries.with_samples(record, self.space, time, live, end, self._columns)
        curve = queries.with_growth(record, self.space, curve, rows)
        return Scene(curve, split, time, self.chart.data(curve, split, time, end))
