"""What chart.js draws: the bands of one space, with its cells and marks, as plain data."""

import weakref
from typing import Any

import numpy as np

from ..core import events as ev
from ..core import queries
from ..core import spaces as sp
from ..core.queries import Curve
from ..core.record import Record
from ..core.spans import Span
from ..core.totals import Spilling
from ..diagnose import bands
from ..diagnose.bands import Band, Key
from . import palette
from .axis import Axis
from .holdings import place
from .parts import clip

_colours = weakref.WeakKeyDictionary[Record, dict[Key, str]]()  # the same in every view


class Chart:
    """Lays one space's bands, cells and marks out along an axis, in so many columns."""

    def __init__(self, record: Record, space: int, axis: Axis, columns: int) -> None:
        self.record, self.space, self.axis, self._columns = record, space, axis, columns
        self._colours = _colours.setdefault(record, {})

    def data(self, curve: Curve, split: list[Band], moments: ev.Ints, end: int) -> dict[str, Any]:
        """Returns the curves and the bands, whose sizes are for `moments`."""
        which = np.searchsorted(moments, curve.time, "right") - 1
        return {
            "x": self._places(curve.time, int(moments[0]), end),
            "t": (curve.time - self.record.started).tolist(),
            "live": curve.live.tolist(),
            "cached": _changes(curve.cached),
            "outside": _changes(np.maximum(curve.outside, 0)),
            "bands": [self._band(band, which) for band in split],
        }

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
