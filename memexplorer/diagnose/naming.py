"""What each block was called over its life, so that the past has names too."""

import bisect
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from ..core import events as ev
from ..core.blocks import ALIVE
from ..core.names import Names
from ..core.record import Record
from ..core.recorder import hot
from ..core.sizes import MIB
from ..core.spans import Span
from ..sources.session import Session
from ..sources.variables import words_in
from .holders import (
    MOST_REMEMBERED,
    add_holders,
    collector_off,
    remember,
    rows_of,
    serial_of,
)
from .roots import ERROR
from .search import Holder, HolderSearch

_SECONDS = 0.008  # for the search after each cell
_FEW_VARIABLES = 500  # in a larger namespace, only the names that the cell mentions are searched
_READ_BY_NAME = ("variable", "output", "traceback", "garbage")  # a library reads the others


def after(session: Session, span: Span, variables: dict[str, Any]) -> None:
    """Look briefly for the holders of what a span left without a top-level name."""
    with session.books() as record:
        rows = rows_of(_left_unnamed(record, span))
    if sum(row.size for row in rows.values()) < MIB:
        return
    shell, mentioned = session.shell, words_in(span.source.text) if span.source else []
    hidden = shell.hidden()
    others = hot.without_text(variables) if len(variables) <= _FEW_VARIABLES else ()
    names = [name for name in dict.fromkeys([*mentioned, *others]) if name != "__builtins__"]
    own = [name for name in names if name in variables and hidden.get(name) is not variables[name]]
    with collector_off():
        search = HolderSearch(0, [variables, shell.namespace(), hidden])
        search.allow(_SECONDS)
        # What the cell mentions is the likeliest holder, and the rest may use up the time.
        for group in (set(own).intersection(mentioned), set(own).difference(mentioned)):
            search.explore((Holder(n, "variable", n), variables[n]) for n in own if n in group)
        search.allow(_SECONDS / 4)
        search.explore((Holder(n, "output", n), value) for n, value in shell.outputs().items())
        search.explore((ERROR, error) for error in shell.last_error())
        for key, holders in search.holders().items():
            if row := rows.get(serial_of(search.found[key])):
                add_holders(row, search.found[key], holders)
    with session.books():
        remember(record, list(rows.values()))


def _left_unnamed(record: Record, span: Span) -> ev.Rows:
    """Returns the largest live blocks that the span made or unbound, and left without a name."""
    previous = record.spans[-2].names if len(record.spans) > 1 else span.names
    if span.names is previous and record.next_serial == span.first_serial:
        return record.blocks.find([])
    changes, rows = span.names.since(previous), record.blocks.rows
    earlier = {array.serial for name in changes if (array := previous.get(name))}
    first = bisect.bisect_left(rows["serial"], span.first_serial)
    older = record.blocks.find(sorted(serial for serial in earlier if serial < span.first_serial))
    named = [array.serial for array in changes.values() if array]
    rows = np.concatenate([older, rows[first:]])
    rows = rows[(rows["freed"] == ALIVE) & (rows["size"] >= ev.LARGE)]
    rows = rows[~np.isin(rows["serial"], named)] if len(rows) else rows
    largest: ev.Rows = rows[np.argsort(-rows["size"], kind="stable")[:MOST_REMEMBERED]]
    return largest


class Period(NamedTuple):
    """A stretch of time in which a block had one name."""

    name: str
    since: int
    until: int


class Labels:
    """Keeps track of which names each block had, and when."""

    def __init__(self, record: Record) -> None:
        self._record, self._names, self._time = record, Names(), 0
        self.periods: dict[int, list[Period]] = defaultdict(list)  # by serial

    def follow(self) -> None:
        """Takes in the spans that have ended since the last call."""
        for span in self._record.spans:
            if (time := span.end or 0) <= self._time:
                continue
            for name, new in span.names.since(self._names).items():
                old = self._names.get(name)
                if old and not (new and new.serial == old.serial):
                    self.periods[old.serial] = [
                        p._replace(until=min(p.until, time)) if p.name == name else p
                        for p in self.periods[old.serial]
                    ]
                if new and not (old and new.serial == old.serial):
                    self.periods[new.serial].append(Period(name, time, ALIVE))
            self._names, self._time = span.names, time

    def serials(self) -> list[int]:
        return [*self.periods, *self._record.deep]

    def of(self, serial: int) -> list[Period]:
        """Returns a block's names in order, with exactly one for any time, or none at all."""
        deep, found = self._record.deep.get(serial), list[Period]()
        periods = self.periods.get(serial, [])
        if deep and deep.holders[0][0] in (period.name for period in periods):
            deep = None  # it was seen in the middle of the cell that made it
        if deep:
            path, _, root = deep.holders[0]
            if not periods or (root and deep.time < periods[0].since):
                return [Period(path, 0, ALIVE)]
        for name, _, until in periods:
            if until > (since := found[-1].until if found else 0):
                found.append(Period(name, since, until))
        if found and (since := found[-1].until) < ALIVE:
            name = deep.holders[0][0] if deep else f"what was {found[-1].name}"
            found.append(Period(name, since, ALIVE))
        return found

    def readers(self, serial: int) -> list[tuple[str, int]] | None:
        """Returns each variable through which code could read a block, and until when.

        Returns None if a library may read it without any variable.
        """
        found = [(period.name, period.until) for period in self.periods.get(serial, ())]
        if (deep := self._record.deep.get(serial)) is None:
            return found
        for _, kind, root in deep.holders:
            if kind not in _READ_BY_NAME:
                return None
            found += [(name, ALIVE) for name in (("Out", "_") if kind == "output" else (root,))]
        return found
