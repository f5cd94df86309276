"""What chart.js draws: the bands of one space, with its cells and marks, as plain data."""

import weakref
from typing import Any, NamedTuple

import numpy as np

from ..core import events as ev
from ..core import queries
from ..core import spaces as sp
from ..core.blocks import ALIVE
from ..core.queries import Curve
from ..core.record import Record
from ..core.spans import Span
from ..core.totals import Spilling
from ..diagnose import bands, moments
from ..diagnose.bands import Band, Key
from ..diagnose.moments import Moments
from ..diagnose.naming import Labels
from ..rewrite.model.whole.idleness import Readings
from ..sources.session import is_paused, writing
from . import palette
from .axis import Axis
from .holdings import place
from .parts import clip

COLUMNS, _FINER = 600, 4
_colours = weakref.WeakKeyDictionary[Record, dict[Key, str]]()  # the same in every view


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
        self._settled: Moments | None = None  # up to the end of the last cell that has ended,
        self._recent: Moments | None = None  # and since then
        self._read = (self.axis.start, self.axis.start)  # the times up to which they go
        self._colours = _colours.setdefault(record, {})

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
        record, axis, start, word = (
            self.record,
            self.axis,
            int(found.time[0]),
            search.lower().replace("'", '"'),
        )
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
        which = np.searchsorted(time, curve.time, "right") - 1
        data = {
            "x": self._places(curve.time, start, end),
            "t": (curve.time - record.started).tolist(),
            "live": curve.live.tolist(),
            "cached": _changes(curve.cached),
            "outside": _changes(np.maximum(curve.outside, 0)),
            "bands": [self._band(band, which) for band in split],
        }
        return Scene(curve, split, time, data)

    def _places(self, time: ev.Ints, start: int, end: int) -> list[float]:
        """Moments that share a column are spread over it, so that its highest can be seen."""
        places, column = self.axis.place(time), self.axis.columns(start, end, self._columns)(time)
        left, right = self.axis.place(np.array([start, end]))
        first, after = (np.searchsorted(column, column, side) for side in ("left", "right"))
        share = (np.arange(len(time)) - first) / np.maximum(after - first - 1, 1)
        spread = np.minimum(left + (column + share) * (right - left) / self._columns, right)
        digits = 5 - int(np.log10(max(right - left, 1e-9)))
        found: list[float] = np.where(after - first > 1, spread, places).round(digits).tolist()
        return found

    def name_of(self, band: Band) -> str:
        if band.key == bands.REST:
            return _rest(self.record, self.space)
        if band.key.kind in (bands.NAMED, bands.SMALL):
            return band.key.name
        frame = self.record.stacks[band.stack].owner
        return f"{place(frame)} {frame.expression or frame.source or frame.function}".strip()

    def _band(self, band: Band, which: ev.Ints) -> dict[str, Any]:
        colour = palette.TEMPORARY if band.key.kind == bands.TEMPORARY else palette.SMALL
        if band.key.kind in (bands.NAMED, bands.UNNAMED) or not sp.has_blocks(self.space):
            following = palette.HOLDERS[len(self._colours) % len(palette.HOLDERS)]
            colour = self._colours.setdefault(band.key, following)
        return {
            "key": key_of(band),
            "name": clip(self.name_of(band), 90),
            "kind": band.key.kind,
            "colour": colour,
            "size": _changes(band.size[which]),
            "idle": _changes(band.idle[which]),
        }

    def frame(self, limit: int | None) -> dict[str, Any]:
        """The axis, the cells and the marks, which are the same at any zoom."""
        record, axis = self.record, self.axis
        copies = [copy for copy in record.copy_times if copy[1] == self.space][-300:]
        return {
            "space": self.space,
            "limit": limit,
            "running": any(span.is_cell for span in record.open),
            "knots": {
                "t": (axis.times - record.started).tolist(),
                "x": axis.places.round(9).tolist(),
                "seconds": axis.seconds.round(9).tolist(),
            },
            "cells": [self._cell(*cell) for cell in axis.cells],
            "failures": [self._failure(t) for t, own in record.failure_times if own == self.space],
            "copies": [[t - record.started, k == ev.UPLOAD, size] for t, _, k, size in copies],
            "colours": palette.FOR_THE_CHART,
        }

    def _cell(self, span: Span, left: float, right: float) -> dict[str, Any]:
        tally, level = span.tally(self.space), (span.after or span.before).get(self.space)
        return {
            "t": span.start - self.record.started,
            "x": [round(left, 4), round(right, 4)],
            "title": clip(span.title, 40),
            "line": clip(span.first_line, 70),
            "count": span.cell if span.is_cell else None,
            "peak": tally.start + tally.peak,
            "limit": level and level.limit,
            "spilled": span.spills.get(self.space, Spilling()).most,
            "failed": bool(span.error),
        }

    def _failure(self, time: int) -> list[int]:
        """Its time, what was live, and what was asked for."""
        events = self.record.history.between(time - 1, time)
        asked = events["size"][events["kind"] == ev.FAILED].max(initial=0)
        return [
            time - self.record.started,
            queries.level_at(self.record, self.space, time),
            int(asked),
        ]


def key_of(band: Band) -> str:
    return ":".join(map(str, band.key))


def _changes(values: ev.Ints) -> list[int]:
    """The index of each change from 0, and the value from then on."""
    where = np.flatnonzero(np.diff(values, prepend=0))
    found: list[int] = np.stack([where, values[where]], 1).ravel().tolist()
    return found


def _rest(record: Record, space: int) -> str:
    """What the live bytes are that are in no known block."""
    if not sp.has_blocks(space):
        return f"{sp.library_of(space).name}'s arrays"
    if record.history.whole_since or record.blocks.complete_since:
        return "tiny arrays, and short-lived ones of long ago"
    return "arrays under 16 KiB" if space == sp.HOST else "taken from the pool directly"
