"""Asks every question about a span, and ranks the answers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from ..core import spaces as sp
from ..core.faults import shielded
from ..core.record import Record
from ..core.sizes import GIB, MIB
from ..core.spans import FindingData, Span
from ..sources import session as sessions
from . import calls, hidden, leaks, neighbours, segments, threads, training, transfers
from .holders import FULL_SECONDS, Held, Holdings, bytes_of, cached_chunks, look, named_rows
from .out_of_memory import PostMortem, examine

_shared: ContextVar[list[Holdings]] = ContextVar("shared search")
_CARD_SECONDS = 1.0
_CARD_BLOCKS = 20_000
# Each of these explains a high peak better than those after it.
_CAUSES = ("threads", "never_reused", "leak", "held_by_view", "whole_file", "widening", "workspace")


def card_seconds() -> float:
    """Returns the time limit of each search for holders that a card needs."""
    return min(_CARD_SECONDS, FULL_SECONDS)


def ranked(findings: Iterable[FindingData]) -> list[FindingData]:
    """Sorts failures first, and then by what is at stake, with a second counting as a GiB."""

    def stake(finding: FindingData) -> tuple[bool, float]:
        failed = finding.kind in ("out_of_memory", "swallowed_oom")
        return failed, finding.seconds * GIB or finding.bytes

    return sorted(findings, key=stake, reverse=True)


def notable(found: list[FindingData], span: Span) -> list[FindingData]:
    """Drops the findings about bytes that are trifling beside the peak."""
    peak = max((t.peak for space, t in span.tallies.items() if space != sp.PINNED), default=0)
    others = ("allocator_changed", "limit_ignored")
    return [f for f in found if f.seconds or f.kind in others or f.bytes * 20 > peak]


def once_each(found: list[FindingData]) -> list[FindingData]:
    """Counts a line's bytes under their best cause only, where it has several."""
    order = {kind: rank for rank, kind in enumerate(_CAUSES)}
    result = [finding for finding in found if finding.kind not in order]
    causes: list[FindingData] = []
    for finding in sorted((f for f in found if f.kind in order), key=lambda f: order[f.kind]):
        place = (finding.cell, finding.line)
        same = (f for f in causes if (f.cell, f.line) == place or f.kind == "threads")
        rest = finding.bytes - sum(other.bytes for other in same if other.kind != finding.kind)
        if rest * 2 > finding.bytes:
            causes.append(replace(finding, bytes=rest))
    return result + causes


def with_temporaries(found: list[FindingData], finding: FindingData) -> list[FindingData]:
    """Adds the finding for a rewrite. If a workspace is the cause, that gets the button."""
    for index, other in enumerate(found):
        if other.kind == "workspace" and other.bytes * 2 >= finding.bytes:
            found[index] = replace(other, command=finding.command)
            return found
    explained = sum(other.bytes for other in found if other.kind in _CAUSES)
    is_whole = {"never_reused", "threads"} & {other.kind for other in found}
    rest = replace(finding, bytes=finding.bytes - explained)
    return [*found, rest] if not is_whole and (rest.bytes > 0 or not explained) else found


def for_holdings(holdings: Holdings) -> list[FindingData]:
    """Returns the ranked findings about what is live now, whichever cell made it."""
    found = [
        *hidden.findings(holdings),
        *segments.fragmentation(holdings, None),
        *segments.stream_cache(holdings),
    ]
    found += [*neighbours.findings(holdings, None), *training.graphs(holdings, None)]
    return ranked([*found, *transfers.pinned_growth(holdings, None)])


def for_span(record: Record, span: Span) -> tuple[list[FindingData], PostMortem | None]:
    """Returns a span's findings, and its post-mortem if an allocation failed.

    Call it soon after the span ends, since holders can be looked up only while they are live.
    """
    found: list[FindingData] = []
    case = None
    with shielded("looking for causes"):
        holdings = _holdings(record, span)
        with sessions.reading(record):
            found += [*calls.inside_calls(record, span), *transfers.slow_copies(record, span)]
            found += [*segments.driver_traffic(record, span), *segments.allocator_changed(span)]
            found += [*leaks.outside_the_pool(record, span), *threads.together(record, span)]
            found += segments.limit_ignored(span)
            if holdings:
                case = examine(holdings, span) if span.failures else None
                found += _from_holdings(holdings, span)
    return found, case


def _from_holdings(holdings: Holdings, span: Span) -> Iterator[FindingData]:
    yield from _hidden(holdings, span)
    yield from ranked([*leaks.in_loops(holdings, span), *leaks.across_reruns(holdings, span)])[:2]
    yield from transfers.pinned_growth(holdings, span)
    yield from transfers.pinned_rounding(holdings, span)
    yield from neighbours.findings(holdings, span)
    if not all(map(sp.has_blocks, span.tallies)):
        yield from (*training.graphs(holdings, span.cell), *training.activations(holdings, span))
    if not span.failures:
        yield from segments.fragmentation(holdings, span)
    if made := [
        stack for tally in span.gpu_tallies() for stack, _ in tally.allocated.most_common(1)
    ]:
        frame = holdings.record.stacks[made[0]].owner
        if segments.pool_growth(span) >= 64 * MIB:
            yield from segments.stream_cache(holdings, frame.line, frame.cell)


def _holdings(record: Record, span: Span) -> Holdings | None:
    """Returns the live blocks, and searches for holders unless top-level names explain them."""
    session = sessions.writing(record)
    if session is None or span.end is None:
        return None
    with session.books():
        blocks = record.blocks.live()
    if len(blocks) > _CARD_BLOCKS and not span.failures:
        return None
    shown = {array.serial: array.nbytes for array in span.names.values()}
    sizes = zip(blocks["serial"].tolist(), blocks["size"].tolist(), strict=True)
    unexplained = sum(size for serial, size in sizes if shown.get(serial, 0) * 8 <= size * 7)
    needs_search = span.failures or unexplained >= MIB or not all(map(sp.has_blocks, span.tallies))
    if needs_search:
        shared, seconds = _shared.get([]), card_seconds()
        holdings = shared[0] if shared else look(session, seconds, afresh=bool(span.failures))
        shared[:] = [holdings]
    else:
        with session.books():
            rows = sorted(named_rows(blocks, span).values(), key=lambda row: -row.size)
            chunks = cached_chunks(session)
            holdings = Holdings(record, span.end, rows, session.levels(), False, chunks)
    return replace(holdings, rows=[row for row in holdings.rows if (row.born or 0) <= span.end])


@contextmanager
def one_search() -> Iterator[None]:
    """Makes the findings of all spans inside the block share one search for holders."""
    token = _shared.set([])
    try:
        yield
    finally:
        _shared.reset(token)


def _hidden(holdings: Holdings, span: Span) -> Iterable[FindingData]:
    previous = holdings.record.previous(span)
    had_names = {array.serial for array in previous.names.values()} if previous else set()

    def matters(kind: str, rows: list[Held]) -> bool:
        """Whether this cell caused it, or it is too large to pass over."""
        size, card = bytes_of(rows), sp.card_of(rows[0].space)
        live = sum(x.live for space, x in holdings.levels.items() if sp.card_of(space) == card)
        is_host_beside_gpu = rows[0].space == sp.HOST and span.gpu_tallies()
        if size < 64 * MIB and (kind.startswith("fft") or is_host_beside_gpu):
            return False
        own = any(row.key >= span.first_serial or row.key in had_names for row in rows)
        is_latest = (
            span is holdings.record.spans[-1]
        )  # an older cell's card is not about the present
        return size >= live / 50 if own else is_latest and size >= live / 4

    return hidden.findings(holdings, span.cell, matters)
