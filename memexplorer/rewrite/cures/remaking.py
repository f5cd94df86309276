"""The other cells that a plan edits. They must run again too, in the same memory."""

import ast
from collections.abc import Iterable, Iterator

from ...core import queries
from ...core.operands import Source, parse
from ...diagnose.hidden import RELEASABLE, listing
from ...diagnose.holders import Held, bytes_of
from ...sources import session as sessions
from ..fix import Remedy, Step
from ..liveness import taken_by, writes
from ..text import FUNCTIONS
from .leftovers import collecting, variables
from .rerun import Rerun


def _peak(rerun: Rerun, source: Source) -> int:
    record = rerun.analysis.record
    with sessions.reading(record):
        spans = [span for span in record.spans if span.source == source]
        peaks = (
            queries.own_peak(record, s, rerun.space) or s.tally(rerun.space).peak for s in spans
        )
        return max(peaks, default=0)


def _made_by(rerun: Rerun, source: Source) -> list[str]:
    """The variables that hold memory now, and that the cell assigns without reading."""
    body = parse(source.text).body
    made = set().union(*(writes(s) for s in body if isinstance(s, ast.Assign)))
    taken = taken_by([s for s in body if not isinstance(s, (*FUNCTIONS, ast.ClassDef))])
    return sorted((made - taken) & variables(rerun).keys())


def _deleting(rerun: Rerun, source: Source, names: list[str], rows: list[Held]) -> Remedy:
    """With whatever else would keep their old values alive beside the new ones."""
    kinds = sorted({kind for row in rows for kind in row.kinds} & RELEASABLE.keys())
    words = dict.fromkeys([*map(RELEASABLE.__getitem__, kinds), *collecting(rerun, names)])
    message = f"Delete {listing(names, 8)}, which {source.file} makes again."
    step = Step("delete", source.cell, 1, message, 0)
    return Remedy(step, tuple(names), releases=tuple(words), is_remade=True)


def clearing(rerun: Rerun, remedies: list[Remedy], edited: Iterable[Source]) -> list[Remedy] | None:
    """What those cells need let go of first.

    None if one has no room even so, or if another variable would keep what it makes again.
    """
    others = [s for s in edited if s.cell is not None and s != rerun.analysis.span.source]
    if not others:
        return []
    found, room = [], rerun.room(remedies)
    gone = {row.key for row in rerun.freed(remedies)}
    released = {word for remedy in remedies for word in remedy.releases}
    for source in others:
        names, lack = _made_by(rerun, source), 1.02 * _peak(rerun, source) - room
        rows = [row for row in _from(rerun, source, names) if row.key not in gone]
        remedy = _deleting(rerun, source, names, rows)
        freed = [r for r in rerun.freed([*remedies, remedy], for_good=False) if r.key not in gone]
        keys = {row.key for row in freed}
        doubled = bytes_of(row for row in rows if row.key not in keys)
        if bytes_of(freed) < lack or doubled * 256 > rerun.capacity:
            return None
        found += [remedy] * (lack > 0 or bool(set(remedy.releases) - released - {"garbage"}))
    return found


def _from(rerun: Rerun, source: Source, names: list[str]) -> Iterator[Held]:
    """The blocks that the cell made, and that these variables hold."""
    stacks = rerun.analysis.record.stacks
    for row in rerun.rows:
        is_held = any(h.kind == "variable" and h.root in names for h in row.holders)
        if is_held and any(frame.file == source.file for frame in stacks[row.stack].frames):
            yield row
