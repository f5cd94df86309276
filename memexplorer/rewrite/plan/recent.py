"""Keeps what has been worked out about the latest few spans. Their graphs are large."""

from dataclasses import dataclass

from ...core.record import Record
from ...core.spans import Span
from ...diagnose.out_of_memory import PostMortem
from .cell import CellScope
from .goal import Goal
from .rescue.rescue import Rescue

_MOST = 6


@dataclass
class _Known:
    scope: CellScope
    rescue: Rescue | None = None


_known: dict[Span, _Known] = {}  # the oldest first


def scope_of(record: Record, span: Span) -> CellScope:
    """A span that is still running gets a new scope each time."""
    known = _known.get(span)
    if known is None or span.end is None:
        known = _known[span] = _Known(CellScope(record, span))
    for older in list(_known)[:-_MOST]:
        _known.pop(older, None)
    return known.scope


def rescue_of(span: Span) -> Rescue | None:
    """Returns the planner for a span's failure, if one has been made."""
    return known.rescue if (known := _known.get(span)) else None


def new_rescue(scope: CellScope, case: PostMortem) -> Rescue:
    rescue = Rescue(scope, case, Goal())
    _known[scope.span] = _Known(scope, rescue)
    return rescue
