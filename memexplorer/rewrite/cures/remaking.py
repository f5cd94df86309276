"""The other cells that a plan edits. They must run again too, in the same memory."""

import ast
from collections.abc import Iterable

from ...core import queries
from ...core.operands import Source, parse
from ...diagnose.hidden import listing
from ...diagnose.holders import bytes_of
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


def _deleting_its_own(rerun: Rerun, source: Source) -> Remedy:
    body, held = parse(source.text).body, variables(rerun)
    made = set().union(*(writes(s) for s in body if isinstance(s, ast.Assign)))
    taken = taken_by([s for s in body if not isinstance(s, (*FUNCTIONS, ast.ClassDef))])
    names = sorted((made - taken) & held.keys())
    message = f"Delete {listing(names, 8)}, which {source.file} makes again."
    step = Step("delete", source.cell, 1, message, 0)
    return Remedy(step, tuple(names), releases=collecting(rerun, names), is_remade=True)


def clearing(rerun: Rerun, remedies: list[Remedy], edited: Iterable[Source]) -> list[Remedy] | None:
    """What those cells need let go of first; None if one has no room even so."""
    found, room = [], rerun.room(remedies)
    for source in edited:
        is_other = source.cell is not None and source != rerun.analysis.span.source
        if is_other and (lack := 1.02 * _peak(rerun, source) - room) > 0:
            found.append(remedy := _deleting_its_own(rerun, source))
            freed = bytes_of(rerun.freed([*remedies, remedy], for_good=False))
            if freed - bytes_of(rerun.freed(remedies)) < lack:
                return None
    return found
