"""The pool's segments, and the findings about memory that the pool holds but cannot use."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from ..core import events as ev
from ..core import spaces as sp
from ..core.observations import Chunk
from ..core.record import Record
from ..core.sizes import MIB, format_size, parse_size
from ..core.spans import FindingData, Span, finding_at
from ..core.totals import Level
from ..sources import session as sessions
from .hidden import who
from .holders import Held, Holdings, bytes_of
from .places import sole_path, value_at

_NOTABLE = 64 * MIB
_LIMIT = "CUPY_GPU_MEMORY_LIMIT"
_SECONDS_PER_MALLOC = 2e-4  # a rough cost, used only to rank findings
_USE_THE_POOL = "cp.cuda.set_allocator(cp.get_default_memory_pool().malloc)"
FREE_ALL = "cp.get_default_memory_pool().free_all_blocks()"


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
    """Returns the segments, largest first. A block outside any with cached chunks gets its own."""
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
    """Returns the largest request that fits: in a cached chunk, or after releasing the cache."""
    releasable = sum(chunk.size for chunk in chunks if chunk.whole)
    rooms = [
        room + releasable
        for room in (level.free, level.limit and level.limit - level.on_card)
        if room is not None
    ]
    return max([min(rooms), *(chunk.size for chunk in chunks)]) if rooms else None


def moving(rows: list[Held]) -> str:
    """Returns code that moves a few arrays out of their segment by way of the host, or ""."""
    names = [sole_path(row) for row in rows if row.visible + 512 > row.size]
    can_assign_all = len(names) == len(rows) and all(names)
    if not can_assign_all or len(names) > 4:
        return ""
    on_default_stream = all(row.stream in ev.DEFAULT_STREAMS for row in rows)
    if not (on_default_stream and all(map(_comes_back_alike, names))):
        return ""
    lines = [f"{name} = cp.{verb}({name})" for verb in ("asnumpy", "asarray") for name in names]
    lines.insert(len(names), FREE_ALL)
    return in_the_users_words("\n".join(lines))


def _comes_back_alike(path: str) -> bool:
    """Whether an array is in C order on the current device, as it would be after an upload."""
    array, session = value_at(path), sessions.current()
    watch = session and session.account.cupy
    is_here = bool(watch and array.data.device_id == watch.current_device())
    return is_here and array.flags.c_contiguous


def in_the_users_words(code: str) -> str:
    """Replaces `cp` in our code by the user's name for CuPy, with an import if there is none."""
    session, cupy = sessions.current(), sys.modules.get("cupy")
    variables = list(session.shell.namespace().items()) if session else []
    names = [name for name, value in variables if value is cupy and not name.startswith("_")]
    alias = "cp" if "cp" in names else next(iter(names), "cupy")
    code = re.sub(r"(?<![\w.])cp\.", f"{alias}.", code)
    return code if names else f"import cupy\n{code}"


def pins(holdings: Holdings, rows: list[Held], cell: int | None) -> str:
    """Names the blocks that keep a segment from the driver, as in "`x` (1 MiB, line 3)"."""
    names = who([row.holders[0] for row in rows if row.holders]) or "a block"
    where = f", {frame.where(cell)}" if (frame := holdings.frame(rows[0])).line else ""
    return f"{names} ({format_size(bytes_of(rows))}{where})"


def fragmentation(holdings: Holdings, span: Span | None) -> Iterator[FindingData]:
    """Yields a finding where small live blocks keep a large cache from going back to the driver.

    That is normal in a pool, so it is reported only after a release, or when it is very large.
    """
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
        is_most_of_pool = stuck >= 512 * MIB and stuck * 4 >= (level.live + level.cached) * 3
        wanted = span.observations.released if span else is_most_of_pool
        if wanted or stuck * 4 >= (level.limit or level.total or 1 << 62):
            rows = sorted(pinned[0].live, key=lambda row: -row.size)
            frame, code = holdings.frame(rows[0]), moving(rows)
            message = (
                f"{format_size(stuck)} of cache cannot go back to the driver: "
                f"{pins(holdings, rows, span.cell if span else None)} "
                f"sits in a segment of {format_size(pinned[0].size)}. "
                "Move it to a segment of its own, or release the cache before it is made."
            )
            yield finding_at("fragmentation", stuck, frame, message, snippet=code)


def stream_cache(
    holdings: Holdings, line: int | None = None, cell: int | None = None
) -> Iterator[FindingData]:
    """Yields a finding where the cache is spread over streams, which cannot share blocks."""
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
            yield FindingData("stream_cache", sum(sizes), cell, line, message, "free")


def driver_traffic(record: Record, span: Span) -> Iterator[FindingData]:
    """Yields `never_reused` and `churn`, for lines that keep asking the driver for memory."""
    old, new = span.observations.allocators
    no_pool = new.name == "plain cudaMalloc"
    if not any(tally.count.total() >= 10 for tally in span.gpu_tallies()):
        return
    pieces = []
    for events in record.history.pieces(span.start, record.end_of(span)):
        from_driver = events["flags"] & ev.FRESH > 0
        from_driver |= no_pool & (events["flags"] & ev.POOLED == 0)
        is_cupys = np.isin(events["space"], list(filter(sp.is_gpu, span.tallies)))
        pieces.append(events[from_driver & (events["kind"] == ev.ALLOC) & is_cupys])
    if not pieces or not len(fresh := np.concatenate(pieces)):
        return
    stacks, counts = np.unique(fresh["stack"], return_counts=True)
    for stack in stacks[np.argsort(-counts)][: min(5, np.count_nonzero(counts >= 10))]:
        own = fresh[fresh["stack"] == stack]
        sizes, frame = own["size"], record.stacks[stack].owner
        if len(record.blocks.live_among(own["serial"].tolist())) * 2 > len(own):
            continue  # it keeps them, so the pool had to grow
        total, largest, where = int(sizes.sum()), int(sizes.max()), frame.where(span.cell)
        keeps_growing = (np.diff(sizes) > 0).mean() > 0.9 and total >= max(4 * largest, _NOTABLE)
        repeats_sizes = len(sizes) >= 20 and len(np.unique(sizes)) * 4 <= len(sizes)
        if keeps_growing and not no_pool:
            cause = (
                f"Sizes only grow on {where}, so no cached block ever fits: the pool took "
                f"{format_size(total)} for an array of {format_size(largest)}."
            )
            message = f"{cause} Allocate the result once, and fill it."
            yield finding_at("never_reused", total - largest, frame, message, cause=cause)
        elif repeats_sizes and pool_growth(span) * 2 < total:
            cause = "there is no pool" if no_pool else "the cache is released in between"
            message = (
                f"{where[0].upper()}{where[1:]} asked the driver for memory {len(sizes):,} "
                f"times, because {cause}. "
                "That is far slower than taking it from the pool."
            )
            code = in_the_users_words(_USE_THE_POOL) if no_pool and old == new else ""
            seconds = len(sizes) * _SECONDS_PER_MALLOC
            yield finding_at("churn", total, frame, message, snippet=code, seconds=seconds)


def pool_growth(span: Span) -> int:
    before, after = (
        sum(x.live + x.cached for s, x in levels.items() if sp.is_gpu(s))
        for levels in (span.before, span.after)
    )
    return after - before


def allocator_changed(span: Span) -> Iterator[FindingData]:
    """Yields a finding if the span replaced an allocator that had a limit, or held memory."""
    old, new = span.observations.allocators
    was_replaced = old.key and old.key != new.key
    if was_replaced and (old.limit or old.bytes >= MIB):
        message = f"{span.title} changed CuPy's allocator from {old.name} to {new.name}."
        if old.limit:
            message += f" The old limit of {format_size(old.limit)} does not cover new arrays."
        if old.bytes:
            message += (
                f" The old pool had {format_size(old.bytes)}, which the new allocator cannot use."
            )
        is_lost = bool(old.limit) and not new.limit and new.is_other_pool
        code = f"%gpumem limit {old.limit}" if is_lost else ""
        command = "free" if old.bytes else ""
        yield FindingData("allocator_changed", old.bytes, span.cell, None, message, command, code)


def limit_ignored(span: Span) -> Iterator[FindingData]:
    """Yields a finding if a cell set CUPY_GPU_MEMORY_LIMIT after the pool had read it."""
    session, size = sessions.current(), os.environ.get(_LIMIT, "").strip()
    sets_it = size and span.source and _LIMIT in span.source.text
    has_cupy = session and session.account.cupy
    if not (sets_it and has_cupy):
        return
    old, new = span.observations.allocators
    if old.is_in_use and new.limit == old.limit:
        with suppress(ValueError):
            if parse_size(size, lambda: span.after[sp.CUDA].total or 0) != new.limit:
                message = (
                    f"`{_LIMIT}` has no effect now, because CuPy read it when the pool was first "
                    f"used. `%gpumem limit {size}` sets the limit at any time."
                )
                yield FindingData("limit_ignored", 0, span.cell, None, message, f"limit {size}")
