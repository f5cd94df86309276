"""Copies that are slower than they need be, and the pinned memory that they leave behind."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..core import events as ev
from ..core import spaces as sp
from ..core.record import Record
from ..core.sizes import KIB, MIB, format_size
from ..core.spans import FindingData, Span, finding_at
from ..core.stacks import Frame
from .holders import Holdings

# Rough costs on an H100, used only to rank findings.
_PAGEABLE_BYTES_PER_SECOND, _SECONDS_PER_COPY = 4e9, 3.5e-5
_FEWEST_COPIES = 4


@dataclass
class Copies:
    """The copies between the host and the GPU that one line made in one direction."""

    frame: Frame
    up: bool
    pinned: bool
    count: int = 0
    bytes: int = 0


def by_line(record: Record, span: Span) -> list[Copies]:
    """Returns the span's copies by line, direction and kind of host memory, largest first."""
    found: dict[object, Copies] = {}
    for (stack, kind, flags), (count, size) in span.observations.transfers.items():
        if (frame := record.stacks[stack].owner).user:
            copies = found.setdefault(
                (frame.file, frame.line, kind, flags), Copies(frame, kind == ev.UPLOAD, bool(flags))
            )
            copies.count, copies.bytes = copies.count + count, copies.bytes + size
    return sorted(found.values(), key=lambda copies: -copies.bytes)


def slow_copies(record: Record, span: Span) -> Iterator[FindingData]:
    """Yields findings about many tiny copies, and about repeated ones from unpinned memory."""
    lines = by_line(record, span)
    small = [
        copies for copies in lines if copies.count >= 200 and copies.bytes < copies.count * 64 * KIB
    ]
    for copies in sorted(small, key=lambda copies: -copies.count)[:2]:
        frame, each = copies.frame, format_size(copies.bytes // copies.count)
        what = f"uploads {each}" if copies.up else f"waits for the GPU and downloads {each}"
        cure = "One copy of everything is far faster."
        if copies.bytes == copies.count and not copies.up:  # a truth value, which is needed at once
            cure = "If it is a test for convergence, make it only every tenth step."
        message = (
            f"`{frame.expression}` on {frame.where(span.cell)} {what} {copies.count:,} times. "
            f"{cure}"
        )
        seconds = copies.count * _SECONDS_PER_COPY
        yield finding_at("small_transfers", copies.bytes, frame, message, seconds=seconds)
    # Pinning memory takes as long as one copy, so it pays only where a line copies again and again.
    pageable = [c for c in lines if not c.pinned and c not in small and c.count >= _FEWEST_COPIES]
    if (size := sum(copies.bytes for copies in pageable)) >= 128 * MIB:
        first = pageable[0]
        message = (
            f"`{first.frame.expression}` on {first.frame.where(span.cell)} copies "
            f"{format_size(first.bytes)} {'from' if first.up else 'to'} ordinary host memory, in "
            f"{first.count:,} pieces. Pinned host memory is several times faster."
        )
        seconds = size / _PAGEABLE_BYTES_PER_SECOND
        yield finding_at("pageable_transfer", first.bytes, first.frame, message, seconds=seconds)


def pinned_rounding(holdings: Holdings, span: Span) -> Iterator[FindingData]:
    """Yields a finding if rounding up to powers of two wastes much pinned memory."""
    rows = [r for r in holdings.rows if r.space == sp.PINNED and r.key >= span.first_serial]
    rows = [row for row in rows if row.shape is not None and row.visible * 2 > row.size]
    asked, taken = sum(row.visible for row in rows), sum(row.size for row in rows)
    if taken - asked >= max(64 * MIB, asked // 8):
        frame = holdings.frame(rows[0])
        message = (
            f"{format_size(asked)} of pinned memory from {frame.where(span.cell)} takes "
            f"{format_size(taken)}, because the pinned pool rounds each array up to a power of two."
        )
        yield finding_at("pinned_rounding", taken - asked, frame, message)


def pinned_growth(holdings: Holdings, span: Span | None) -> Iterator[FindingData]:
    """Yields a finding if the pinned pool keeps much memory that no array uses."""
    if (level := holdings.levels.get(sp.PINNED)) is None:
        return
    size = level.cached + sum(
        row.size for row in holdings.rows if row.space == sp.PINNED and not row.holders
    )
    frame = Frame("")
    if span and (made := span.tally(sp.PINNED).allocated.most_common(1)):
        frame = holdings.record.stacks[made[0][0]].owner
    dropped = span and any(-tally.net.total() >= size // 4 for tally in span.gpu_tallies())
    concerns_span = (
        span is None or dropped or (frame.line and span.tally(sp.PINNED).peak * 2 >= size)
    )
    if size >= 64 * MIB and concerns_span:
        source = (
            f" of the upload on {frame.where(span.cell if span else None)}" if frame.line else ""
        )
        message = (
            f"The pinned pool keeps {format_size(size)} of host memory: staging copies{source}, "
            "rounded up to a power of two."
        )
        yield finding_at("pinned_growth", size, frame, message, "free pinned")
