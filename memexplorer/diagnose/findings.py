"""Asks every question about a span, and ranks the answers."""

from collections.abc import Iterable

from ..core import events as ev
from ..core.faults import shielded
from ..core.record import Record
from ..core.sizes import MIB
from ..core.spans import Finding, Span
from ..sources import session as sessions
from . import hidden
from .holders import Held, Holdings, look

_CARD_SECONDS = 1.0
_CARD_BLOCKS = 5000


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.bytes)


def for_holdings(holdings: Holdings) -> list[Finding]:
    return ranked(hidden.findings(holdings))


def for_span(record: Record, span: Span) -> list[Finding]:
    """Worked out when first asked for. Holders can be looked up only while they are live."""
    if span.findings is None:
        found: list[Finding] = []
        with shielded("looking for causes"):
            if holdings := _holdings(record, span):
                found += _hidden(holdings, span)
        if span.end is None:
            return ranked(found)
        span.findings = ranked(found)
    return span.findings


def _holdings(record: Record, span: Span) -> Holdings | None:
    """None where top-level names explain all that is live, or there is too much for a card."""
    session = sessions.writing(record)
    if session is None or span.end is None:
        return None
    with session.books():
        blocks = record.blocks.live()
    shown = {array.serial: array.nbytes for array in span.names.values()}
    if len(blocks) > _CARD_BLOCKS:
        return None
    sizes = zip(blocks["serial"].tolist(), blocks["size"].tolist(), strict=True)
    if sum(size for serial, size in sizes if shown.get(serial, 0) * 4 <= size) < MIB:
        return None
    holdings = look(session, _CARD_SECONDS)
    holdings.rows = [row for row in holdings.rows if (row.born or 0) <= span.end]
    return holdings


def _hidden(holdings: Holdings, span: Span) -> Iterable[Finding]:
    previous = holdings.record.previous(span)
    had_names = {array.serial for array in previous.names.values()} if previous else set()

    def matters(kind: str, rows: list[Held]) -> bool:
        """The cell's own doing, or else too large to pass over."""
        size, live = sum(row.size for row in rows), holdings.levels[rows[0].space].live
        if kind.startswith("fft") and size < 64 * MIB:
            return False
        if rows[0].space == ev.HOST and span.gpu_tallies() and size < 64 * MIB:
            return False
        own = any(row.key >= span.first_serial or row.key in had_names for row in rows)
        return size >= live / (50 if own else 4)

    return hidden.findings(holdings, span.cell, matters)
