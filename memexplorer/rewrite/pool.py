"""Replays a graph on a model of CuPy's pool, where a small block can keep a large one stuck."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from .graph import OLDER, Graph

# The pieces of one segment, in order: a size, and what names a live block or None for a cached one.
Layout = list[tuple[int, Hashable]]
_MOST_COPIES = 64


@dataclass(eq=False)
class _Piece:
    size: int
    segment: list["_Piece"]
    is_free: bool = True


class Pool:
    """It takes the best fit and splits it. At its limit, it returns segments that are all free."""

    def __init__(self, layouts: Iterable[Layout], limit: int, tie: int = 0) -> None:
        """Of equal blocks, it takes the least split one where `tie` is 1, and the most at -1."""
        self._limit, self._total, self._tie = limit, 0, tie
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

    def allocate(self, key: Hashable, size: int) -> None:
        fits = (piece for piece in self._free if piece.size >= size)
        if piece := min(fits, key=lambda p: (p.size, self._tie * len(p.segment)), default=None):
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

    def replay(self, graph: Graph, releases: Iterable[int] = ()) -> None:
        """Older blocks go by their serials. The cache is released after the nodes given."""
        # Each has a time, an order, a key and a size, which is 0 for a free.
        events: list[tuple[int, int, Hashable, int]] = [(time, 3, None, 0) for time in releases]
        for buffer in (b for b in graph.buffers if b.size and (b.born != OLDER or b.is_read)):
            key = buffer.serial if buffer.born == OLDER else buffer
            count = min(buffer.copies, _MOST_COPIES) * (buffer.born != OLDER)
            events += [(buffer.born, 1, key, buffer.size * buffer.copies // max(count, 1))] * count
            events.append((buffer.last, 2, key, 0))
        for node in (node for node in graph.nodes if node.workspace):
            passing = [(node.time, 0, node, node.workspace - node.plan), (node.time, 2, node, 0)]
            events += passing * (node.workspace > node.plan)
            events += [(node.time, 0, (node, "plan"), node.plan)] * bool(node.plan)
        for _, _, name, size in sorted(events, key=lambda event: event[:2]):
            if size:
                self.allocate(name, size)
            else:
                self._release() if name is None else self.free(name)
