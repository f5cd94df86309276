"""Replays a graph: the live bytes at each node, above those at its start."""

import functools
import itertools
from collections.abc import Hashable

from ..graph import OLDER, Buffer, Graph, Node

_ONCE = 0.01  # seconds, less than a notebook takes to show that a cell has run
UNEXPLAINED = -1  # the serial of a buffer for bytes that the record has, and the code does not show


class Profile:
    """Its levels are those of a first run: freeing what an earlier run left earns no credit."""

    def __init__(self, graph: Graph) -> None:
        self.graph, count = graph, len(graph.nodes)
        changes, leftovers = [0] * (count + 2), [0] * (count + 2)
        for buffer in graph.buffers:
            size, death = buffer.size * buffer.copies, min(buffer.last, count) + 1
            if buffer.born != OLDER:
                changes[min(buffer.born, count)] += size
            (changes if buffer.born != OLDER or buffer.is_read else leftovers)[death] -= size
        for node in (node for node in graph.nodes if node.plan):
            changes[node.time + 1] += node.plan
            changes[min(node.plan_end, count) + 1] -= node.plan
        live = list(itertools.accumulate(changes))
        self.levels = [
            level + node.workspace for level, node in zip(live, graph.nodes, strict=False)
        ]
        self.peak, self.kept = max([0, *self.levels]), max(live[count], 0)
        credited = zip(self.levels, itertools.accumulate(leftovers), strict=False)
        self.recorded_levels = list(map(sum, credited))  # what the recorder should have seen
        self.recorded_peak = max([0, *self.recorded_levels])

    @functools.cached_property
    def seconds(self) -> float:
        return sum(node.seconds for node in self.graph.nodes)

    @property
    def grace(self) -> float:
        """Seconds that nobody minds, where a hungry library call at top level runs only once."""
        node = next(iter(self.summits), None)
        is_hungry = node and node.workspace * 5 >= self.peak and node.visit.parent is None
        return (
            _ONCE
            if node and is_hungry and node.visit.frame.locals is node.visit.frame.globals
            else 0
        )

    @functools.cached_property
    def _allocating(self) -> list[Node]:
        nodes = (node for node in self.graph.nodes if node.allocated or node.workspace)
        return sorted(nodes, key=lambda node: -self.levels[node.time])

    @functools.cached_property
    def summits(self) -> list[Node]:
        """For each statement that allocates, and each of its callers, its highest node."""
        found: dict[Hashable, Node] = {}
        for node in self._allocating:
            found.setdefault(
                (node.visit.statement, getattr(node.visit.parent, "statement", 0)), node
            )
        return list(found.values())

    @property
    def mass(self) -> float:
        """A measure of all the high points, in which the highest count most."""
        return float(sum(max(self.levels[node.time], 0) ** 3 for node in self.summits) ** (1 / 3))

    def above(self, line: int) -> int:
        """How many allocations reach higher than this."""
        return sum(self.levels[node.time] > line for node in self._allocating)

    def live_at(self, node: Node) -> list[Buffer]:
        """The buffers that the run has made and that are live then, largest first."""
        live = [b for b in self.graph.buffers if 0 <= b.born <= node.time <= b.last and b.size]
        return sorted(live, key=lambda buffer: -buffer.size * buffer.copies)
