"""What CuPy's pool would hold under a limit, and what keeps its blocks from sticking."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ....core.sizes import MIB
from ...graph import NEVER, Graph, Node, Visit, top_visits
from ...interpret.evidence import maker
from ...model.memory import Profile
from ...model.pool import GRAIN, Event, Layout, Pool, events_of
from ...model.whole.joined import is_release, only_frees
from . import surprises

MARGIN = 0.98  # of a budget is planned for; the rest is for what the model overlooks
_BUFFERS = 1 << 17  # that NumPy takes to convert operands
_RESERVES = (256, 96, 48, 24)  # shares of the budget
_LARGE = 32  # a block of this share of the budget is worth releasing
_NOTICEABLE = 100  # and stuck bytes count from this share
_TIES = (1, -1, *range(2, 12))
_MOST_EVENTS = 1_500_000  # that are replayed in the search for a safer way


class Care(NamedTuple):
    releases: list[Visit]  # the statements after which the cache goes back
    reserve: int  # the size of a cached block that stays: being the best fit, it gets small arrays


def _has_a_pool(graph: Graph) -> bool:
    return any(buffer.library == "cupy" and buffer.size for buffer in graph.buffers)


class _Replays:
    def __init__(self, graph: Graph, budget: int, not_run: Sequence[Node] = ()) -> None:
        first, second = (events_of(graph, is_result_first=way) for way in (True, False))
        self._orders, self._budget = [first, second][: 1 + (first != second)], budget
        self._own = [visit.start - 1 for visit in top_visits(graph) if is_release(visit.statement)]
        room = budget - Profile(graph).peak if not_run else 0
        self.surprises = list(surprises.ways(first, not_run, room // 2))

    def _pool(self, events: list[Event], releases: Sequence[Visit], reserve: int, tie: int) -> Pool:
        layout: Layout = [(GRAIN, "the pin"), (reserve - GRAIN, None)]
        pool = Pool([layout] * bool(reserve), self._budget, tie)
        pool.replay(events, [*self._own, *(visit.end - 1 for visit in releases)])
        return pool

    def overruns(self, releases: Sequence[Visit] = (), reserve: int = 0) -> int:
        """How many of the surprises would take it over the budget."""
        ways = enumerate(self.surprises, 2)
        pools = (self._pool(events, releases, reserve, tie) for tie, events in ways)
        return sum(pool.highest > self._budget for pool in pools)

    def pools(self, releases: Sequence[Visit] = (), reserve: int = 0) -> Iterator[Pool]:
        """One for each way that it may go, with the cache released after these statements too."""
        for events in self._orders:
            for tie in _TIES:
                yield (pool := self._pool(events, releases, reserve, tie))
                if not pool.has_tied:
                    break

    def held(self, releases: Sequence[Visit] = (), reserve: int = 0, most: int = NEVER) -> int:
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


def is_tight(graph: Graph, budget: int, not_run: list[Node]) -> bool:
    """Whether calls that have not run could leave enough stuck to pass the budget."""
    return bool(not_run and _has_a_pool(graph) and _Replays(graph, budget, not_run).overruns())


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


def care(graph: Graph, budget: int, not_run: list[Node]) -> Care:
    """The least that keeps the pool within the budget, or else as low as it can be kept."""
    if not _has_a_pool(graph):
        return Care([], 0)
    replays = _Replays(graph, budget, not_run)
    least = _least(replays, graph, budget)
    is_in_doubt = replays.surprises and replays.held(*least) <= budget
    return _safest(replays, graph, budget, least) if is_in_doubt else least


def _reserves(budget: int) -> list[int]:
    return [0, *(size for share in _RESERVES if (size := budget // share // MIB * MIB))]


def _least(replays: _Replays, graph: Graph, budget: int) -> Care:
    best = Care([], 0)
    if (height := replays.held()) <= max(budget, Profile(graph).peak):
        return best
    places = _places(graph, budget)
    for way in (Care(visits, size) for size in _reserves(budget) for visits in ([], places)):
        if height > budget and (own := max(replays.held(*way, height - 1), budget)) < height:
            best, height = way, own
    visits, reserve = best
    size = len(visits)
    while size := size // 2:  # long runs first, so that a long notebook takes few replays
        for start in reversed(range(0, len(visits), size)):
            fewer = visits[:start] + visits[start + size :]
            visits = fewer if replays.held(fewer, reserve, height) <= height else visits
    return Care(visits, reserve)


def _safest(replays: _Replays, graph: Graph, budget: int, best: Care) -> Care:
    """Makes one change at a time. A release can also do harm, as it takes small blocks too."""
    risk, places = replays.overruns(*best), _places(graph, budget)
    tries = _MOST_EVENTS // sum(map(len, replays.surprises))
    while risk and tries:
        chosen = set(best.releases)
        others = [
            best._replace(
                releases=[visit for visit in places if (visit in chosen) != (visit is place)]
            )
            for place in places[:tries]
        ]
        others = [*others, *(best._replace(reserve=size) for size in _reserves(budget))][:tries]
        tries -= len(others)
        risks = sorted((replays.overruns(*other), i) for i, other in enumerate(others))
        safer = ((own, others[i]) for own, i in risks if own < risk)
        found = next((pair for pair in safer if replays.held(*pair[1], budget) <= budget), None)
        if not found:
            break
        risk, best = found
    return best


def _places(graph: Graph, budget: int) -> list[Visit]:
    """The statements after which there is a large block to release."""
    deaths = {b.last for b in graph.buffers if b.size * b.copies * _LARGE > budget}
    deaths |= {node.time for node in graph.nodes if node.workspace * _LARGE > budget}
    places, is_due = [], False
    for visit, following in itertools.pairwise(top_visits(graph)):
        is_due |= not deaths.isdisjoint(range(visit.start, visit.end))
        is_apart = following.statement.lineno != visit.statement.end_lineno
        if is_due and is_apart and not only_frees(following.statement):
            places.append(visit)
            is_due = False
    return places
