"""The other cells that a plan edits or starts from. They run again too, in the same memory."""

import ast
from collections.abc import Iterable, Iterator

from ....core import queries
from ....core.operands import Source, parse
from ....diagnose.hidden import PRICES, RELEASABLE, listing
from ....diagnose.holders import Held, bytes_of
from ....sources import session as sessions
from ...code.liveness import mentions, stores, taken_by
from ...code.text import FUNCTIONS
from ..step import Remedy, Step
from .leftovers import collecting, variables
from .rerun import Rerun, released_by


def _peak(rerun: Rerun, source: Source) -> int:
    record, space = rerun.scope.record, rerun.space
    with sessions.reading(record):
        spans = [span for span in record.spans if span.source == source]
        peaks = (queries.own_peak(record, s, space) or s.tally(space).peak for s in spans)
        return max(peaks, default=0)


def _run_at_once(source: Source) -> list[ast.stmt]:
    return [s for s in parse(source.text).body if not isinstance(s, (*FUNCTIONS, ast.ClassDef))]


def _made_by(rerun: Rerun, source: Source) -> list[str]:
    """Returns the variables that hold memory now, and that a cell assigns without reading."""
    body = _run_at_once(source)
    made, taken = set[str]().union(*map(stores, body)), taken_by(body)
    names = sorted((made - taken) & variables(rerun).keys())
    return [name for name in names if not rerun.has_escaped(name)]


def _deleting(rerun: Rerun, source: Source, names: list[str], rows: list[Held]) -> Remedy:
    """Returns a remedy that deletes the names, and releases what else keeps their old values."""
    kinds = sorted({kind for row in rows for kind in row.kinds} & RELEASABLE.keys())
    lossless = (word for word in map(RELEASABLE.__getitem__, kinds) if word not in PRICES)
    words = dict.fromkeys([*lossless, *collecting(rerun, names)])
    message = f"Delete {listing(names, 8)}, which {source.file} makes again."
    step = Step("delete", source.cell, 1, message, 0)
    return Remedy(step, tuple(names), releases=tuple(words), is_remade=True)


def _use_a_deleted_name(cells: list[Source], remedies: list[Remedy]) -> bool:
    deleted = {name for remedy in remedies if not remedy.is_remade for name in remedy.deletes}
    return any(deleted & mentions(statement) for cell in cells for statement in _run_at_once(cell))


def clearing(rerun: Rerun, remedies: list[Remedy], edited: Iterable[Source]) -> list[Remedy] | None:
    """Returns the deletions that the other cells need before they run again.

    It returns None if one has no room even so, if one uses a variable that the remedies delete, or
    if another variable would keep what it makes again.
    """
    others = [s for s in edited if s.cell is not None and s != rerun.scope.span.source]
    if _use_a_deleted_name(others, remedies):
        return None
    room, gone, released = rerun.room(remedies), rerun.gone(remedies), released_by(remedies)
    made = {source: _made_by(rerun, source) for source in others}
    rows = {source: list(_from(rerun, source, made[source], gone)) for source in others}
    found = [_deleting(rerun, source, made[source], rows[source]) for source in others]
    freed = [r for r in rerun.freed([*remedies, *found], for_good=False) if r.key not in gone]
    keys, spare, is_needed = {row.key for row in freed}, bytes_of(freed), False
    for source, remedy in zip(others, found, strict=True):
        lack = 1.02 * _peak(rerun, source) - room
        doubled = bytes_of(row for row in rows[source] if row.key not in keys)
        if spare < lack or doubled * 256 > rerun.capacity:
            return None
        spare -= bytes_of(rows[source]) - doubled
        is_needed |= lack > 0 or bool(set(remedy.releases) - released - {"garbage"})
    return [remedy for remedy in found if remedy.deletes] if is_needed else []


def _from(rerun: Rerun, source: Source, names: list[str], gone: set[int]) -> Iterator[Held]:
    """Yields the blocks that a cell made and these variables hold, less those that are gone."""
    stacks = rerun.scope.record.stacks
    for row in (row for row in rerun.rows if row.key not in gone):
        is_held = any(h.kind == "variable" and h.root in names for h in row.holders)
        if is_held and any(frame.file == source.file for frame in stacks[row.stack].frames):
            yield row
