"""Copies that are slower than they need be, and the pinned memory that they leave behind."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..core import events as ev
from ..core.record import Record
from ..core.sizes import KIB, MIB, format_size
from ..core.spans import Finding, Span, finding_at
from ..core.stacks import Frame
from .holders import Holdings

# Rough costs on an H100, used only to rank findings.
_PAGEABLE_BYTES_PER_SECOND, _SECONDS_PER_COPY = 4e9, 3.5e-5

_PINNED = """import cupyx
pinned = cupyx.empty_pinned(host.shape, host.dtype)  # once; then fill and reuse it
pinned[...] = host
device = cp.empty(host.shape, host.dtype)
device.set(pinned)
device.get(out=pinned)"""
_PREFETCH = """import cupyx
copier = cp.cuda.Stream(non_blocking=True)  # uploads the next batch while this one is in use
pinned = cupyx.empty_like_pinned(batches[0])
current, coming = cp.asarray(batches[0]), cp.empty(pinned.shape, pinned.dtype)
for batch in batches[1:]:
    pinned[...] = batch
    coming.set(pinned, stream=copier)
    work(current)
    cp.cuda.Device().synchronize()
    current, coming = coming, current
work(current)"""
_ONE_UPLOAD = "device = cp.asarray(np.stack(pieces))  # then use device[i]"
_ONE_DOWNLOAD = "host = cp.stack(values).get()  # after the loop; inside it, keep values on the GPU"


@dataclass
class Copies:
    frame: Frame
    up: bool
    pinned: bool
    count: int = 0
    bytes: int = 0


def by_line(record: Record, span: Span) -> list[Copies]:
    """Largest first."""
    found: dict[object, Copies] = {}
    for (stack, kind, flags), (count, size) in span.transfers.items():
        if (frame := record.stacks[stack].owner).user:
            copies = found.setdefault(
                (frame.file, frame.line, kind, flags), Copies(frame, kind == ev.UPLOAD, bool(flags))
            )
            copies.count, copies.bytes = copies.count + count, copies.bytes + size
    return sorted(found.values(), key=lambda copies: -copies.bytes)


def slow_copies(record: Record, span: Span) -> Iterator[Finding]:
    lines = by_line(record, span)
    small = [
        copies for copies in lines if copies.count >= 200 and copies.bytes < copies.count * 64 * KIB
    ]
    for copies in sorted(small, key=lambda copies: -copies.count)[:2]:
        frame, each = copies.frame, format_size(copies.bytes // copies.count)
        what = f"waits for the GPU and downloads {each}"
        cure, code = "One copy of everything is far faster:", _ONE_DOWNLOAD
        if copies.up:
            what, code = f"uploads {each}", _ONE_UPLOAD
        elif copies.bytes == copies.count:  # a truth value, which the loop needs at once
            cure, code = "If it is a test for convergence, make it only every tenth step.", ""
        message = (
            f"`{frame.expression}` on {frame.where(span.cell)} {what} {copies.count:,} times. "
            f"{cure}"
        )
        seconds = copies.count * _SECONDS_PER_COPY
        yield finding_at(
            "small_transfers", copies.bytes, frame, message, snippet=code, seconds=seconds
        )
    pageable = [copies for copies in lines if not copies.pinned and copies not in small]
    if (size := sum(copies.bytes for copies in pageable)) >= 128 * MIB:
        first = pageable[0]
        message = (
            f"{format_size(size)} is copied to or from ordinary host memory, most of it on "
            f"{first.frame.where(span.cell)}. "
            "If that happens often, a pinned buffer is several times faster:"
        )
        code = _PREFETCH if first.up and first.count >= 4 else _PINNED
        seconds = size / _PAGEABLE_BYTES_PER_SECOND
        yield finding_at(
            "pageable_transfer", size, first.frame, message, snippet=code, seconds=seconds
        )


def pinned_growth(holdings: Holdings, span: Span | None) -> Iterator[Finding]:
    if (level := holdings.levels.get(ev.PINNED)) is None:
        return
    size = level.cached + sum(
        row.size for row in holdings.rows if row.space == ev.PINNED and not row.holders
    )
    frame = Frame("")
    if span and (made := span.tally(ev.PINNED).allocated.most_common(1)):
        frame = holdings.record.stacks[made[0][0]].owner
    dropped = span and any(-tally.net.total() >= size // 4 for tally in span.gpu_tallies())
    if size >= 64 * MIB and (
        span is None or dropped or (frame.line and span.tally(ev.PINNED).peak * 2 >= size)
    ):
        source = (
            f" of the upload on {frame.where(span.cell if span else None)}" if frame.line else ""
        )
        message = (
            f"The pinned pool keeps {format_size(size)} of host memory: staging copies{source}, "
            "rounded up to a power of two."
        )
        yield finding_at("pinned_growth", size, frame, message, "free pinned")
