"""Replays a graph on a model of CuPy's pool, where a small block can keep a large one stuck."""

import itertools
import operator
import random
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..graph import OLDER, Buffer, Graph, Node
from ..ops.backends import CUPY
from .memory import Profile

# The pieces of one segment, in order: a size, and what names a live block or None for a cached one.
Layout = list[tuple[int, Hashable]]
# A time, an order, a key, and a size, which is 0 for a free. Without a key it releases the cache.
Event = tuple[int, int, Hashable, int]
_MOST_COPIES = 64  # blocks that stand for the many that pile up in a loop
_REPLAYS = 12  # where the pool has a choice between equal blocks
_SMALL = 1 << 17  # bytes of the buffers that a library takes to convert operands


@dataclass(eq=False)
class _Piece:
    """A live or cached part of a segment, which is one allocation from the driver."""

    size: int
    segment: list["_Piece"]
    is_free: bool = True


def _nearest_block_size(size: float) -> int:
    return max(round(size / CUPY.block_unit), 1) * CUPY.block_unit


def events_of(graph: Graph, *, is_result_first: bool = False) -> list[Event]:
    """Returns a graph's allocations and frees in order. An older block's key is its serial.

    Where the record does not show a call's order, `is_result_first` puts its result before its
    workspace.
    """
    events: list[Event] = []
    results: dict[int, list[Buffer]] = defaultdict(list)
    for buffer in filter(_is_replayed, graph.buffers):
        results[buffer.born].append(buffer)
        events.append((buffer.last, 2, buffer.serial if buffer.born == OLDER else buffer, 0))
    for node in graph.nodes:
        own = results[node.time]
        steps = _as_seen(node, own) if node.steps and not node.plan else None
        if steps is None:
            made = [(buffer, size) for buffer in own for size in _copies(buffer)]
            passing = [((node, "plan"), node.plan), (node, node.workspace - node.plan)]
            both = [*made, *passing] if is_result_first else [*passing, *made]
            steps = [step for step in both if step[1]]
            if node.workspace:
                steps.append((node, 0))
            if node.plan:
                events.append((node.plan_end, 2, (node, "plan"), 0))
        events += [(node.time, 1, key, size) for key, size in steps]
    return sorted(events, key=lambda event: event[:2])


def _is_replayed(buffer: Buffer) -> bool:
    return bool(buffer.size) and (buffer.born != OLDER or buffer.is_read)


def _copies(buffer: Buffer) -> list[int]:
    count = min(buffer.copies, _MOST_COPIES)
    return [buffer.size * buffer.copies // count] * count


def _as_seen(node: Node, results: list[Buffer]) -> list[tuple[Hashable, int]] | None:
    """Scales the recorded steps of a node's kind of call to its size, if they suit it."""
    sizes = {serial: size for serial, size in node.steps if size}
    kept = sizes.keys() - {serial for serial, size in node.steps if not size}
    if len(kept) != len(results) or any(buffer.copies > 1 for buffer in results):
        return None
    levels = itertools.accumulate(size or -sizes[serial] for serial, size in node.steps)
    extra = max(levels) - sum(map(sizes.__getitem__, kept))
    share = node.workspace / extra if extra and node.workspace else 1
    if (not extra) if node.workspace else extra > _SMALL:
        return None
    ranked = sorted(results, key=lambda buffer: buffer.size)
    own = dict(zip(sorted(kept, key=sizes.__getitem__), ranked, strict=True))
    return [
        (own[serial], own[serial].size)
        if serial in own
        else ((node, serial), size and _nearest_block_size(size * share))
        for serial, size in node.steps
    ]


class Pool:
    """A model of CuPy's pool, which takes the best fit and splits it.

    At its limit, it gives the segments that are all free back to the driver.
    """

    def __init__(self, layouts: Iterable[Layout], limit: int, seed: int = 0) -> None:
        """With a seed, it picks between equal blocks at random."""
        self._limit, self._total = limit, 0
        self._pick = random.Random(seed).choice if seed else operator.itemgetter(0)
        # Between equal blocks, the real pool goes by addresses that we cannot foresee.
        self.has_tied = False
        self._free: list[_Piece] = []
        self._live: dict[Hashable, list[_Piece]] = {}
        for layout in layouts:
            segment: list[_Piece] = []
            for size, key in layout:
                segment.append(piece := _Piece(size, segment, False))
                self._live.setdefault(key, []).append(piece)
                self._total += size
        self.free(None)
        self._release()
        self.highest = self._total  # the most that it had to hold from the driver

    def _release(self) -> None:
        self._total -= sum(piece.size for piece in self._free if len(piece.segment) == 1)
        self._free = [piece for piece in self._free if len(piece.segment) > 1]

    def _best_fit(self, size: int) -> _Piece | None:
        least = min((piece.size for piece in self._free if piece.size >= size), default=0)
        fits = [piece for piece in self._free if piece.size == least]
        self.has_tied |= len(fits) > 1 and any(len(piece.segment) > 1 for piece in fits)
        return self._pick(fits) if fits else None

    def allocate(self, key: Hashable, size: int) -> None:
        if piece := self._best_fit(size):
            self._free.remove(piece)
        else:
            if self._total + size > self._limit:
                self._release()
            piece, self._total = _Piece(size, []), self._total + size
            piece.segment.append(piece)
            self.highest = max(self.highest, self._total)
        if piece.size > size:
            self._free.append(rest := _Piece(piece.size - size, piece.segment))
            piece.segment.insert(piece.segment.index(piece) + 1, rest)
        piece.size, piece.is_free = size, False
        self._live.setdefault(key, []).append(piece)

    def free(self, key: Hashable) -> None:
        for piece in self._live.pop(key, ()):
            place = piece.segment.index(piece)
            for other in piece.segment[max(place - 1, 0) : place + 2]:
                if other.is_free:
                    piece.size += other.size
                    piece.segment.remove(other)
                    self._free.remove(other)
            piece.is_free = True
            self._free.append(piece)

    def replay(self, events: list[Event], releases: Iterable[int] = ()) -> None:
        """Plays the events, and releases the cache at each of the times in `releases`."""
        extra: list[Event] = [(time, 3, None, 0) for time in releases]
        for _, _, name, size in sorted(events + extra, key=lambda event: event[:2]):
            if size:
                self.allocate(name, size)
            elif name is None:
                self._release()
            else:
                self.free(name)


class Holding(NamedTuple):
    """What an allocator would take from the driver or the system."""

    most: int  # with the free bytes that are stuck beside live blocks
    is_certain: bool = True  # the pool never had a choice between equal blocks
    largest: int = 0  # the largest block, which is about what another choice can cost


def holding(profile: Profile, limit: int | None, releases: list[int]) -> Holding:
    """Returns what a run would hold. The code itself releases the cache at the `releases`."""
    sizes = [buffer.size for buffer in profile.graph.buffers if buffer.library == CUPY.name]
    if limit is None or not any(sizes):
        return Holding(profile.peak + min(_SMALL, profile.peak // 100))
    pools = [Pool([], limit), Pool([], limit)]
    for pool, is_result_first in zip(pools, (True, False), strict=True):
        pool.replay(events_of(profile.graph, is_result_first=is_result_first), releases)
    has_tied = any(pool.has_tied for pool in pools)
    return Holding(max(pool.highest for pool in pools), not has_tied, max(sizes))


def holdings(profile: Profile, limit: int, releases: list[int]) -> list[int]:
    """Returns what a run would hold, for several of the ways in which the pool may choose."""
    found = [(first := holding(profile, limit, releases)).most]
    if first.is_certain:
        return found
    orders = [events_of(profile.graph, is_result_first=is_first) for is_first in (True, False)]
    for seed in range(1, _REPLAYS + 1):
        (pool := Pool([], limit, seed)).replay(orders[seed % 2], releases)
        found.append(pool.highest)
    return found
