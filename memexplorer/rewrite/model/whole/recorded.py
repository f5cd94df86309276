"""Sets the model of a notebook against what its cells were seen to need."""

import bisect
from typing import NamedTuple

from ....core.record import Record
from ....core.spans import Span
from ...graph import NEVER, Buffer, Graph, top_visits
from ...interpret.machine import buffers_in
from ..memory import UNEXPLAINED, Profile
from ..neighbours import wanted
from ..unsized import NOTICEABLE
from .cells import Cell
from .joined import starts


class Lack(NamedTuple):
    """Bytes that a cell was seen to need, and that the model has not."""

    size: int
    is_left: bool = False  # they stay after the cell's end
    until: int = NEVER  # if so, the index of the cell at whose end they go


def _first_visits(graph: Graph) -> list[int]:
    """Returns the index among the top-level visits at which each cell starts, and the last ends."""
    visits = top_visits(graph)
    lines = [visit.statement.lineno for visit in visits]
    return [bisect.bisect(lines, line) for line in starts(visits[0].text.lines)]


def cell_times(graph: Graph) -> list[range]:
    """Returns the times of each cell's nodes."""
    times = [*(visit.start for visit in top_visits(graph)), len(graph.nodes)]
    edges = [times[index] for index in _first_visits(graph)]
    return list(map(range, edges, edges[1:]))


def cell_peaks(profile: Profile) -> list[int]:
    """Returns the most that is live during each cell."""
    pairs = zip(starting_levels(profile), cell_times(profile.graph), strict=False)
    return [max([start, *profile.levels[times.start : times.stop]]) for start, times in pairs]


def starting_levels(profile: Profile) -> list[int]:
    """Returns the live bytes before each cell, and after the last."""
    graph = profile.graph
    cells, visits, firsts = cell_times(graph), top_visits(graph), _first_visits(graph)
    edges = [*(times.start for times in cells), cells[-1].stop]
    levels = [profile.before[time] for time in edges]
    # A cell that begins by dropping a variable has it at its start, but at none of its nodes.
    for buffer in (buffer for buffer in graph.buffers if buffer.size):
        index = bisect.bisect(edges, buffer.last)
        if index < len(edges) and edges[index] == buffer.last + 1:
            variables = visits[min(firsts[index], len(visits) - 1)].before
            names = (hold.name for hold in buffer.holds if hold.end == buffer.last)
            if buffer in buffers_in(list(map(variables.get, names))):
                levels[index] += buffer.size * buffer.copies
    return levels


def in_one_go(record: Record, cells: list[Cell], space: int) -> dict[int, Span]:
    """Returns the spans of the first cells, by index, as far as they ran as in a fresh kernel.

    Each of those began with the bytes that the one before it left.
    """
    found: dict[int, Span] = {}
    first = next(iter(record.spans), None)
    level, time = (first.tally(space).start, 0) if first else (0, 0)
    noise = max((c.span.tally(space).peak for c in cells if c.span), default=0) // NOTICEABLE
    for index, cell in enumerate(cells):
        if cell.span is None and not found and cell.source.cell and not cell.is_stale:
            continue  # it ran before the recording began
        if (span := cell.span) is None or span.start < time:
            break
        tally = span.tally(space)
        if abs(tally.start - level) > noise and tally.peak:
            break
        found[index], time = span, span.start
        level += tally.net.total()
        if span.error:
            break
    return found


class Recorded:
    """Finds the bytes that the record has and the model lacks, and adds them to graphs."""

    def __init__(self, cells: list[Cell], first_runs: dict[int, Span], space: int) -> None:
        self._cells, self._first_runs, self._space = cells, first_runs, space
        self.lacking: dict[int, list[Lack]] = {}  # by cell
        self.peaks: dict[int, int] = {}  # the most that was live, in cells that ran in one go
        self.offsets: dict[int, int] = {}  # their bytes at the start, if too few for a `Lack`

    def compare(self, profile: Profile) -> None:
        """Notes what each cell needed, and what it left, beyond the model of the unedited text."""
        least, space = profile.peak // NOTICEABLE, self._space
        starts, peaks = starting_levels(profile), cell_peaks(profile)
        level, left = starts[min(self._first_runs, default=0)], list[tuple[int, int]]()
        for index, cell in enumerate(self._cells):
            if (span := cell.span) is None:
                continue
            tally, before = span.tally(space), sum(size for _, size in left)
            high, net = max([tally.peak, *wanted(span, space)]), tally.net.total()
            if index in self._first_runs:
                extra = level + high - peaks[index] - before
                stays = level + net - starts[index + 1] - before
                if not span.error:
                    self.peaks[index] = level + high
                self.offsets[index] = max(level - starts[index] - before, 0)
                level += net
            else:  # a rerun frees what it replaces, so it can only seem to keep less
                extra = high - (peaks[index] - starts[index])
                stays = max(min(net - (starts[index + 1] - starts[index]), tally.peak), 0)
            if extra > least:
                self.lacking.setdefault(index, []).append(Lack(extra))
            if not span.error:
                self._note_what_stays(left, index, stays, least)
        for maker, size in left:
            self.lacking.setdefault(maker, []).append(Lack(size, True))

    def _note_what_stays(
        self, left: list[tuple[int, int]], index: int, stays: int, least: int
    ) -> None:
        """Adds a cell's leftover to `left`. A negative one ends the latest of those before it."""
        if stays > least:
            left.append((index, stays))
        while left and stays < -least:
            maker, size = left.pop()
            self.lacking.setdefault(maker, []).append(Lack(min(size, -stays), True, index))
            if size > -stays:
                left.append((maker, size + stays))
            stays += size

    def add_to(self, graph: Graph, library: str) -> None:
        """Adds a buffer to a graph for each lack."""
        cells = cell_times(graph) if self.lacking else []
        for index, lacks in self.lacking.items():
            first, last = cells[index].start, max(cells[index].stop - 1, cells[index].start)
            left = sum(lack.size for lack in lacks if lack.is_left)
            for size, is_left, until in lacks:
                if is_left:
                    spans = [(size, last, NEVER if until == NEVER else cells[until].stop - 1)]
                else:  # at the last node, what stays is a part of it
                    spans = [(min(size, left), first, last - 1), (size - left, first, last)]
                graph.buffers += (
                    Buffer(library, size, born, end, serial=UNEXPLAINED)
                    for size, born, end in spans
                    if size > 0 and born <= end
                )
