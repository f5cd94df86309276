"""Replays a graph: the live bytes at each node, above those at its start."""

import functools
import itertools
import operator
from collections.abc import Hashable

from ..graph import OLDER, Buffer, Graph, Node
from .members import BufferNames

_GRACE = 0.01  # seconds, less than a notebook takes to show that a cell has run
UNEXPLAINED = -1  # the serial of a buffer for bytes that the record has, and the code does not show


class Profile:
    """The live bytes at each node of a graph (`levels`), their `peak`, and what is `kept` after.

    These are a first run's figures: freeing what an earlier run left does not lower them. It does
    lower `recorded_levels`, which are what the recorder should have seen.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, count = graph, len(graph.nodes)
        births, changes, leftovers = ([0] * (count + 2) for _ in range(3))
        for buffer in graph.buffers:
            size, death = buffer.size * buffer.copies, min(buffer.last, count) + 1
            if buffer.born != OLDER:
                births[min(buffer.born, count)] += size
            (changes if buffer.born != OLDER or buffer.is_read else leftovers)[death] -= size
        for node in (node for node in graph.nodes if node.plan):
            changes[node.time + 1] += node.plan
            changes[min(node.plan_end, count) + 1] -= node.plan
        live = list(itertools.accumulate(map(operator.add, births, changes)))
        self.before = list(map(operator.sub, live, births))  # the live bytes as each node starts
        self.levels = [
            level + node.workspace for level, node in zip(live, graph.nodes, strict=False)
        ]
        self.peak, self.kept = max([0, *self.levels]), max(live[count], 0)
        credited = zip(self.levels, itertools.accumulate(leftovers), strict=False)
        self.recorded_levels = list(map(sum, credited))
        self.recorded_peak = max([0, *self.recorded_levels])

    @functools.cached_property
    def names(self) -> BufferNames:
        return BufferNames(self.graph)

    @functools.cached_property
    def seconds(self) -> float:
        return sum(node.seconds for node in self.graph.nodes)

    @property
    def grace(self) -> float:
        """Extra seconds that nobody minds, if the peak is the workspace of one top-level call."""
        if not self.summits:
            return 0
        node, visit = self.summits[0], self.summits[0].visit
        runs_once = visit.parent is None and visit.frame.locals is visit.frame.globals
        return _GRACE if runs_once and node.workspace * 5 >= self.peak else 0

    @functools.cached_property
    def _allocating(self) -> list[Node]:
        nodes = (node for node in self.graph.nodes if node.allocated or node.workspace)
        return sorted(nodes, key=lambda node: -self.levels[node.time])

    @functools.cached_property
    def summits(self) -> list[Node]:
        """The highest node of each statement that allocates, per caller; the highest first."""
        found: dict[Hashable, Node] = {}
        for node in self._allocating:
            parent = node.visit.parent
            found.setdefault((node.visit.statement, parent and parent.statement), node)
        return list(found.values())

    @property
    def mass(self) -> float:
        """A measure of all the high points, in which the highest count most."""
        return float(sum(max(self.levels[node.time], 0) ** 3 for node in self.summits) ** (1 / 3))

    def above(self, line: int) -> int:
        """Counts the allocations that take the live bytes above a level."""
        return sum(self.levels[node.time] > line for node in self._allocating)

    def live_at(self, node: Node) -> list[Buffer]:
        """Returns the buffers that the run has made and that are live at a node, largest first."""
        live = [b for b in self.graph.buffers if 0 <= b.born <= node.time <= b.last and b.size]
        return sorted(live, key=lambda buffer: -buffer.size * buffer.copies)
