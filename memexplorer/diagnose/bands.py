"""Splits the live bytes at some moments among their holders, so that every byte has a name."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core import events as ev
from ..core.blocks import ALIVE
from ..core.record import Record
from .holders import any_index
from .moments import Moments, covers
from .naming import Labels

NAMED, UNNAMED, TEMPORARY, SMALL = "named", "unnamed", "temporary", "small"
_MOST_NAMED = 3000  # blocks whose names are looked up
_MOST_BANDS = 120
_THINNEST = 150  # a band that is lower than the peak divided by this is merged with the small ones
_PIECE = np.dtype([(n, "i8") for n in ("band", "serial", "size", "time", "idle", "freed")])
IdleSince = Callable[[int, int], int]  # a block's serial and birth → when it went idle, or ALIVE


class Key(NamedTuple):
    """Identifies a band: by its holder's name, or by the line that made its unnamed blocks."""

    kind: str
    name: str = ""
    line: int = 0  # with `name` for its file


@dataclass
class Band:
    """One layer of the stacked chart: the bytes of one holder or line over time."""

    key: Key
    size: ev.Ints  # at each moment
    idle: ev.Ints  # the part of that which is past its last use
    pieces: ev.Rows  # a block each, for as long as it is in this band
    stack: int = ev.NO_STACK  # the one that made its largest block

    def serials_at(self, time: int) -> set[int]:
        pieces = self.pieces
        return set(pieces["serial"][(pieces["time"] <= time) & (time < pieces["freed"])].tolist())


_OTHERS, REST = Key(SMALL, "small arrays"), Key(SMALL, "rest")


def split(
    record: Record,
    rows: ev.Rows,
    moments: Moments,
    labels: Labels,
    idle_since: IdleSince,
    is_wanted: Callable[[Key], bool] = lambda _: False,
) -> list[Band]:
    """Returns the bands from the bottom up, oldest first. Thin ones are merged, unless wanted."""
    keys: dict[Key, int] = {_OTHERS: 0}
    pieces = _pieces(record, rows, keys, labels, idle_since)
    pieces = pieces[covers(pieces, moments.time)]
    least = int(moments.live.max()) / _THINNEST
    wanted = {number for key, number in keys.items() if is_wanted(key)}
    # A band is no higher than all its blocks together, which rules most out before any adding up.
    totals = np.bincount(pieces["band"], pieces["size"], len(keys))
    pieces, kept = _joining_all_but(pieces, totals, least, wanted, 8 * _MOST_BANDS)
    heights = np.zeros(len(keys))
    heights[kept] = _levels(pieces, kept, "time", moments.time).max(1)
    pieces, kept = _joining_all_but(pieces, heights, least, wanted, _MOST_BANDS)
    sizes, idle = (_levels(pieces, kept, since, moments.time) for since in ("time", "idle"))
    names, bands = list(keys), []
    for number, size, past in zip(kept, sizes, idle, strict=True):
        if len(own := pieces[pieces["band"] == number]):
            largest = np.searchsorted(rows["serial"], own["serial"][own["size"].argmax()])
            bands.append(Band(names[number], size, past, own, int(rows["stack"][largest])))
    bands.sort(key=lambda b: (b.key.kind == TEMPORARY, b.key != _OTHERS, b.pieces["serial"].min()))
    rest = moments.live - sizes.sum(0)
    if rest.any():
        bands.insert(0, Band(REST, rest, np.zeros_like(rest), pieces[:0]))
    return bands


def _joining_all_but(
    pieces: ev.Rows, heights: np.ndarray, least: float, wanted: Container[int], most: int
) -> tuple[ev.Rows, ev.Ints]:
    """Moves the pieces of low bands to band 0. Returns the pieces, and the bands that remain."""
    ranked = np.argsort(-heights, kind="stable")[: np.count_nonzero(heights)].tolist()
    high = [number for number in ranked[:most] if heights[number] >= least]
    kept = np.unique([0, *high, *[number for number in ranked if number in wanted][:most]])
    pieces["band"][~np.isin(pieces["band"], kept)] = 0
    return pieces, kept


def _levels(pieces: ev.Rows, bands: ev.Ints, since: str, time: ev.Ints) -> ev.Ints:
    """Returns a row for each band, with its bytes at each time."""
    changes = np.zeros((len(bands), len(time) + 1), np.int64)
    row = bands.searchsorted(pieces["band"])
    first = np.minimum(np.maximum(pieces[since], pieces["time"]), pieces["freed"])
    np.add.at(changes, (row, np.searchsorted(time, first)), pieces["size"])
    np.add.at(changes, (row, np.searchsorted(time, pieces["freed"])), -pieces["size"])
    return changes.cumsum(1)[:, :-1]


def _pieces(
    record: Record, rows: ev.Rows, keys: dict[Key, int], labels: Labels, idle_since: IdleSince
) -> ev.Rows:
    """Cuts each block's life into a piece per name that it had, and adds new bands to `keys`."""

    def number(key: Key) -> int:
        return keys.setdefault(key, len(keys))

    is_named = np.isin(rows["serial"], labels.serials())
    ranked = np.flatnonzero(is_named)[np.argsort(-rows["size"][is_named], kind="stable")]
    named, lists = [], dict[int, Key]()
    columns = ["serial", "size", "time", "freed", "stack"]
    for serial, size, born, freed, stack in rows[ranked[:_MOST_NAMED]][columns].tolist():
        idle = idle_since(serial, born)
        for name, since, until in labels.of(serial):
            key = Key(NAMED, any_index(name))
            named.append((number(key), serial, size, max(born, since), idle, min(freed, until)))
            if key.name != name:
                lists[stack] = key
    rest = np.delete(np.arange(len(rows)), ranked[:_MOST_NAMED])
    pieces = np.zeros(len(rest), _PIECE)
    for name in columns[:4]:
        pieces[name] = rows[name][rest]
    ends = np.sort([*(span.end or 0 for span in record.spans), ALIVE - 1])
    is_temporary = pieces["freed"] <= ends[np.searchsorted(ends, pieces["time"])]
    kinds, which = np.unique(rows["stack"][rest] * 2 + is_temporary, return_inverse=True)
    numbers = []
    for stack, is_passing in (divmod(kind, 2) for kind in kinds.tolist()):
        frame = record.stacks[stack].owner
        key = Key(TEMPORARY if is_passing else UNNAMED, frame.file or frame.source, frame.line)
        # Only so many items of a long list are looked up. The others join them by their stack.
        numbers.append(number(key if is_passing else lists.get(stack, key)))
    pieces["band"] = np.where(is_named[rest], 0, np.array(numbers, np.int64)[which])
    pieces["idle"] = ALIVE
    return np.concatenate([np.array(named, _PIECE), pieces])
