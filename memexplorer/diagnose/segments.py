"""The pool's segments, and the findings about memory that the pool holds but cannot use."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..core import events as ev
from ..core.record import Record
from ..core.sizes import MIB, format_size
from ..core.spans import Chunk, Finding, Level, Span, finding_at
from .hidden import listing
from .holders import Held, Holdings, bytes_of

_NOTABLE = 64 * MIB


@dataclass
class Segment:
    """One allocation from the driver, cut into live blocks and cached chunks."""

    address: int
    size: int
    stream: int
    cached: list[Chunk] = field(default_factory=list)
    live: list[Held] = field(default_factory=list)

    @property
    def stuck(self) -> int:
        return sum(chunk.size for chunk in self.cached if not chunk.whole)


def segments(rows: list[Held], chunks: list[Chunk], space: int) -> list[Segment]:
    """Largest first. Live blocks of a segment with no cached chunk are shown one by one."""
    found: dict[int, Segment] = {}
    for chunk in chunks:
        found.setdefault(
            chunk.segment, Segment(chunk.segment, chunk.segment_size, chunk.stream)
        ).cached.append(chunk)
    starts = sorted(found)
    blocks = [row for row in rows if row.space == space and row.address]
    for row, index in zip(
        blocks, np.searchsorted(starts, [row.address for row in blocks], "right"), strict=True
    ):
        segment = found[starts[index - 1]] if index else None
        if segment is None or row.address >= segment.address + segment.size:
            segment = found[row.address] = Segment(row.address, row.size, row.stream)
        segment.live.append(row)
    return sorted(found.values(), key=lambda segment: -segment.size)


def largest_request(level: Level, chunks: list[Chunk]) -> int | None:
    """From a cached chunk, or from the driver once the pool has returned what it can."""
    releasable = sum(chunk.size for chunk in chunks if chunk.whole)
    rooms = [
        room + releasable
        for room in (level.free, level.limit and level.limit - level.live - level.cached)
        if room is not None
    ]
    return max([min(rooms), *(chunk.size for chunk in chunks)]) if rooms else None


def unpin(holdings: Holdings, rows: list[Held], span: Span | None) -> tuple[str, str]:
    """How to get small arrays out of a large segment: a sentence, and perhaps code."""
    if span and all(row.key >= span.first_serial for row in rows):
        where = holdings.frame(min(rows, key=lambda row: row.key)).where(span.cell)
        return (
            f"Release the cache before {where} makes it:",
            "cp.get_default_memory_pool().free_all_blocks()",
        )
    names = [
        row.holders[0].path for row in rows if len(row.holders) == 1 and row.kinds == {"variable"}
    ]
    if len(names) < len(rows) or len(names) > 4 or any("(" in name for name in names):
        return "Delete it, or release the cache before it is made.", ""
    down, up = (
        [f"{name} = cp.{verb}({name})" for name in names] for verb in ("asnumpy", "asarray")
    )
    return "Move it to a segment of its own:", "\n".join(
        [*down, "cp.get_default_memory_pool().free_all_blocks()", *up]
    )


def pins(holdings: Holdings, rows: list[Held], cell: int | None) -> str:
    names = listing([row.holders[0].path for row in rows if row.holders]) or "a block"
    return f"{names} ({format_size(bytes_of(rows))}, {holdings.frame(rows[0]).where(cell)})"


def fragmentation(holdings: Holdings, span: Span | None) -> Iterator[Finding]:
    """Pools cut small blocks from large ones all the time: it matters when memory is wanted."""
    for space, chunks in holdings.chunks.items():
        level = holdings.levels.get(space)
        pinned = [
            s
            for s in segments(holdings.rows, chunks, space)
            if s.live and s.stuck * 4 >= s.size * 3
        ]
        stuck = sum(segment.stuck for segment in pinned)
        if level is None or stuck < _NOTABLE:
            continue
        wanted = (
            span.released
            if span
            else stuck >= 512 * MIB and stuck * 4 >= (level.live + level.cached) * 3
        )
        if wanted or stuck * 4 >= (level.limit or level.total or 1 << 62):
            rows = sorted(pinned[0].live, key=lambda row: -row.size)
            frame, (advice, code) = holdings.frame(rows[0]), unpin(holdings, rows, span)
            message = (
                f"{format_size(stuck)} of cache cannot go back to the driver: "
                f"{pins(holdings, rows, span.cell if span else None)} "
                f"sits in a segment of {format_size(pinned[0].size)}. {advice}"
            )
            yield finding_at("fragmentation", stuck, frame, message, snippet=code)


def stream_cache(
    holdings: Holdings, line: int | None = None, cell: int | None = None
) -> Iterator[Finding]:
    for chunks in holdings.chunks.values():
        by_stream: Counter[int] = Counter()
        for chunk in chunks:
            by_stream[chunk.stream] += chunk.size
        sizes = sorted(by_stream.values(), reverse=True)
        if sum(sizes[1:]) >= max(_NOTABLE, sum(sizes[:1])):
            message = (
                f"{format_size(sum(sizes))} is cached across {len(sizes)} streams, which "
                "share no blocks. "
                "Reuse a few streams rather than making new ones, or allocate before entering them."
            )
            yield Finding("stream_cache", sum(sizes), cell, line, message, "free")


_PREALLOCATE = """result = cp.empty((steps, *piece.shape), piece.dtype)
for i in range(steps):
    result[i] = piece"""
_REUSE = """buffer = cp.empty_like(x)
for _ in range(steps):
    cp.multiply(x, 2, out=buffer)"""


def driver_traffic(record: Record, span: Span) -> Iterator[Finding]:
    """`never_reused` and `churn`: lines that keep going to the driver."""
    no_pool = span.allocators[1].name == "plain cudaMalloc"
    if not any(tally.count.total() >= 10 for tally in span.gpu_tallies()):
        return
    pieces = []
    for events in record.history.pieces(span.start, record.end_of(span)):
        from_driver = events["flags"] & ev.FRESH > 0
        from_driver |= no_pool & (events["flags"] & ev.POOLED == 0)
        pieces.append(
            events[from_driver & (events["kind"] == ev.ALLOC) & (events["space"] >= ev.CUDA)]
        )
    if not pieces or not len(fresh := np.concatenate(pieces)):
        return
    stacks, counts = np.unique(fresh["stack"], return_counts=True)
    for stack in stacks[np.argsort(-counts)][: min(5, np.count_nonzero(counts >= 10))]:
        own = fresh[fresh["stack"] == stack]
        sizes, frame = own["size"], record.stacks[stack].owner
        if len(record.blocks.live_among(own["serial"].tolist())) * 2 > len(own):
            continue  # it keeps them, so the pool had to grow
        total, largest, where = int(sizes.sum()), int(sizes.max()), frame.where(span.cell)
        if (
            not no_pool
            and (np.diff(sizes) > 0).mean() > 0.9
            and total >= max(4 * largest, _NOTABLE)
        ):
            message = (
                f"Sizes only grow on {where}, so no cached block ever fits: the pool took "
                f"{format_size(total)} "
                f"for an array of {format_size(largest)}. Allocate the result once and fill it:"
            )
            yield finding_at("never_reused", total - largest, frame, message, snippet=_PREALLOCATE)
        elif (
            len(sizes) >= 20
            and len(np.unique(sizes)) * 4 <= len(sizes)
            and pool_growth(span) * 2 < total
        ):
            cause = "there is no pool" if no_pool else "the cache is released in between"
            message = (
                f"{where[0].upper()}{where[1:]} asked the driver for memory {len(sizes):,} "
                f"times, because {cause}. "
                "That is far slower than the pool. Keep the pool and its cache, or reuse one "
                "buffer:"
            )
            yield finding_at(
                "churn", total, frame, message, snippet=_REUSE, seconds=len(sizes) * 2e-4
            )


def pool_growth(span: Span) -> int:
    before, after = (
        sum(x.live + x.cached for s, x in levels.items() if ev.is_gpu(s))
        for levels in (span.before, span.after)
    )
    return after - before


def allocator_changed(span: Span) -> Iterator[Finding]:
    old, new = span.allocators
    if old.key and old.key != new.key and (old.limit or old.bytes >= MIB):
        message = f"{span.title} changed CuPy's allocator from {old.name} to {new.name}."
        if old.limit:
            message += (
                f" The old limit of {format_size(old.limit)} does not cover new arrays; `%gpumem "
                "limit` sets one."
            )
        if old.bytes:
            message += (
                f" The old pool had {format_size(old.bytes)}, which the new allocator cannot use."
            )
        yield Finding(
            "allocator_changed", old.bytes, span.cell, None, message, "free" * bool(old.bytes)
        )
