"""What CuPy's pool would hold under a limit, and what keeps its blocks from sticking."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ...core.sizes import MIB
from ..graph import Graph, Turn
from ..memory import Profile
from ..pool import Layout, Pool
from .joined import is_release, only_frees
from .lifetimes import top_turns

MARGIN = 0.98  # of a budget is planned for; the rest is for what the model overlooks
_BUFFERS = 1 << 17  # that NumPy takes to convert operands
_GRAIN, _RESERVES = 512, (256, 96, 48, 24)  # the second are shares of the budget
_LARGE = 32  # a block of this share of the budget is worth releasing


class Care(NamedTuple):
    releases: list[Turn]  # the statements after which the cache goes back
    reserve: int  # the size of a cached block that stays: being the best fit, it gets small arrays


def _has_a_pool(graph: Graph) -> bool:
    return any(buffer.library == "cupy" and buffer.size for buffer in graph.buffers)


def held(graph: Graph, budget: int | None, releases: Sequence[Turn] = (), reserve: int = 0) -> int:
    """The most that the pool holds, if its cache is released after these statements too."""
    if budget is None or not _has_a_pool(graph):
        peak = Profile(graph).peak
        return peak + min(_BUFFERS, peak // 100)
    layout: Layout = [(_GRAIN, "the pin"), (reserve - _GRAIN, None)]
    own = [turn.start - 1 for turn in top_turns(graph) if is_release(turn.statement)]
    # Between equal blocks the real pool goes by their addresses, which we cannot foresee.
    pools = [Pool([layout] * bool(reserve), budget, tie) for tie in (1, -1)]
    for pool in pools:
        pool.replay(graph, [*own, *(turn.end - 1 for turn in releases)])
    return max(pool.highest for pool in pools)


def care(graph: Graph, budget: int) -> Care:
    """The least that keeps the pool within the budget, or else as low as it can be kept."""
    without = held(graph, budget)
    if not _has_a_pool(graph) or without <= max(budget, Profile(graph).peak):
        return Care([], 0)
    sizes = [0, *(size for share in _RESERVES if (size := budget // share // MIB * MIB))]
    places = _places(graph, budget)
    ways = [Care(turns, size) for size in sizes for turns in ([], places)]
    heights = [max(held(graph, budget, *way), budget) for way in ways]
    height = min(heights)
    turns, reserve = ways[heights.index(height)]
    size = len(turns)
    while size := size // 2:  # long runs first, so that a long notebook takes few replays
        for start in reversed(range(0, len(turns), size)):
            fewer = turns[:start] + turns[start + size :]
            turns = fewer if held(graph, budget, fewer, reserve) <= height else turns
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
