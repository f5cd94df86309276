"""What CuPy's pool would hold under a limit, and what keeps its blocks from sticking."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...core.sizes import MIB
from ..build.evidence import maker
from ..graph import NEVER, Graph, Turn
from ..memory import Profile
from ..pool import Layout, Pool, events_of
from .joined import is_release, only_frees
from .lifetimes import top_turns

MARGIN = 0.98  # of a budget is planned for; the rest is for what the model overlooks
_BUFFERS = 1 << 17  # that NumPy takes to convert operands
_GRAIN, _RESERVES = 512, (256, 96, 48, 24)  # the second are shares of the budget
_LARGE = 32  # a block of this share of the budget is worth releasing
_NOTICEABLE = 100  # and stuck bytes count from this share
_TIES = (1, -1, *range(2, 12))


class Care(NamedTuple):
    releases: list[Turn]  # the statements after which the cache goes back
    reserve: int  # the size of a cached block that stays: being the best fit, it gets small arrays


def _has_a_pool(graph: Graph) -> bool:
    return any(buffer.library == "cupy" and buffer.size for buffer in graph.buffers)


class _Replays:
    def __init__(self, graph: Graph, budget: int) -> None:
        first, second = (events_of(graph, is_result_first=way) for way in (True, False))
        self._orders, self._budget = [first, second][: 1 + (first != second)], budget
        self._own = [turn.start - 1 for turn in top_turns(graph) if is_release(turn.statement)]

    def pools(self, releases: Sequence[Turn] = (), reserve: int = 0) -> Iterator[Pool]:
        """One for each way that it may go, with the cache released after these statements too."""
        layout: Layout = [(_GRAIN, "the pin"), (reserve - _GRAIN, None)]
        for events in self._orders:
            for tie in _TIES:
                pool = Pool([layout] * bool(reserve), self._budget, tie)
                pool.replay(events, [*self._own, *(turn.end - 1 for turn in releases)])
                yield pool
                if not pool.has_tied:
                    break

    def held(self, releases: Sequence[Turn] = (), reserve: int = 0, most: int = NEVER) -> int:
        """It stops at the first figure above `most`."""
        highest = 0
        for pool in self.pools(releases, reserve):
            if (highest := max(highest, pool.highest)) > most:
                break
        return highest


def held(graph: Graph, budget: int | None) -> int:
    """The most that the pool holds, with its stuck blocks."""
    if budget is None or not _has_a_pool(graph):
        peak = Profile(graph).peak
        return peak + min(_BUFFERS, peak // 100)
    return _Replays(graph, budget).held()


def stuck(graph: Graph, budget: int) -> dict[Hashable, int]:
    """By the origin of an array: the free bytes that it pins while the pool is over the budget."""
    found: dict[Hashable, int] = {}
    for pool in _Replays(graph, budget).pools() if _has_a_pool(graph) else ():
        for buffer, size in pool.stuck.items():
            if size * _NOTICEABLE > budget:
                key = maker(graph, buffer)
                found[key] = max(found.get(key, 0), size)
    return found


def burden(graph: Graph, sizes: Mapping[Hashable, int]) -> Graph:
    """Count stuck bytes as part of the arrays that pin them, so that a search allows for them."""
    for buffer in (buffer for buffer in graph.buffers if buffer.size and sizes):
        buffer.size += sizes.get(maker(graph, buffer), 0) // buffer.copies
    return graph


def care(graph: Graph, budget: int) -> Care:
    """The least that keeps the pool within the budget, or else as low as it can be kept."""
    if not _has_a_pool(graph):
        return Care([], 0)
    replays, best = _Replays(graph, budget), Care([], 0)
    if (height := replays.held()) <= max(budget, Profile(graph).peak):
        return best
    sizes = [0, *(size for share in _RESERVES if (size := budget // share // MIB * MIB))]
    places = _places(graph, budget)
    for way in (Care(turns, size) for size in sizes for turns in ([], places)):
        if height > budget and (own := max(replays.held(*way, height - 1), budget)) < height:
            best, height = way, own
    turns, reserve = best
    size = len(turns)
    while size := size // 2:  # long runs first, so that a long notebook takes few replays
        for start in reversed(range(0, len(turns), size)):
            fewer = turns[:start] + turns[start + size :]
            turns = fewer if replays.held(fewer, reserve, height) <= height else turns
    return Care(turns, reserve)


def _places(graph: Graph, budget: int) -> list[Turn]:
    """The statements after which there is a large block to release."""
    deaths = {b.last for b in graph.buffers if b.size * b.copies * _LARGE > budget}
    deaths |= {node.time for node in graph.nodes if node.workspace * _LARGE > budget}
    places, is_due = [], False
    for turn, following in itertools.pairwise(top_turns(graph)):
        is_due |= not deaths.isdisjoint(range(turn.start, turn.end))
        is_apart = following.statement.lineno != turn.statement.end_lineno
        if is_due and is_apart and not only_frees(following.statement):
            places.append(turn)
            is_due = False
    return places
