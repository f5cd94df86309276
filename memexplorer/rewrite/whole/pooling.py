"""What CuPy's pool would hold under a limit, and where its cache has to go back to the driver."""

import itertools

from ..graph import Graph, Turn
from ..memory import Profile
from ..pool import Pool
from .lifetimes import top_turns

MARGIN = 0.98  # of a budget is planned for; the rest is for what the model overlooks
_BUFFERS = 1 << 17  # that NumPy takes to convert operands
_LARGE = 32  # a block of this share of the budget is worth releasing


def _has_a_pool(graph: Graph) -> bool:
    return any(buffer.library == "cupy" and buffer.size for buffer in graph.buffers)


def held(graph: Graph, budget: int | None, releases: list[Turn]) -> int:
    """The most that the pool holds, if its cache is released after these statements."""
    if budget is None or not _has_a_pool(graph):
        peak = Profile(graph).peak
        return peak + min(_BUFFERS, peak // 100)
    pool = Pool([], budget)
    pool.replay(graph, [turn.end - 1 for turn in releases])
    return pool.highest


def releases(graph: Graph, budget: int) -> list[Turn]:
    """The fewest such statements that keep it within the budget, or as low as they all would."""
    without = held(graph, budget, [])
    if not _has_a_pool(graph) or without <= max(budget, Profile(graph).peak):
        return []
    deaths = {b.last for b in graph.buffers if b.size * b.copies * _LARGE > budget}
    deaths |= {node.time for node in graph.nodes if node.workspace * _LARGE > budget}
    every = top_turns(graph)
    turns = [
        turn
        for turn, following in itertools.pairwise(every)
        if not deaths.isdisjoint(range(turn.start, turn.end))
        and following.statement.lineno != turn.statement.end_lineno
    ]
    if without <= (height := max(held(graph, budget, turns), budget)):
        return []
    size = len(turns)
    while size := size // 2:  # long runs first, so that a long notebook takes few replays
        for start in reversed(range(0, len(turns), size)):
            if held(graph, budget, fewer := turns[:start] + turns[start + size :]) <= height:
                turns = fewer
    return turns
