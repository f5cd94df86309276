"""The graph of a whole notebook from a fresh kernel, set against the recorded runs of its cells."""

import functools
import itertools
from collections.abc import Callable, Iterator

from ....core import spaces as sp
from ....core.operands import Constant, Entry, Foreign, Library, Variables
from ....core.record import Record
from ....core.recorder import own_work
from ....core.sizes import MIB
from ....core.stacks import Frame, Stack
from ....diagnose.holders import Holdings
from ....sources import session as sessions
from ...code.liveness import writes
from ...graph import NEVER, Array, Graph, Node, Unknown, top_visits
from ...interpret.escape import path_of
from ...interpret.evidence import Evidence
from ...interpret.flow import build
from ...interpret.machine import buffers_in
from ...ops.table import ELEMENTWISE
from .. import unsized
from ..memory import Profile
from ..neighbours import Neighbours, guests_in
from ..unsized import Gap
from .evidence import Extrapolate, Runs
from .joined import SHOW, Joined, is_shown
from .lifetimes import shown_values
from .recorded import Recorded, cell_peaks, cell_times, in_one_go, starting_levels

_MOST_WORK, _MOST_ROUNDS = 400_000, 4
_OWNERS = ("variable", "module", "memo")


def entry_of(joined: Joined) -> Entry:
    # Both are calls that we do not follow. The first may keep what it is given.
    showing = {SHOW: Foreign("IPython.displayhook"), "display": Library("builtins.print")}
    showing["print"] = showing["display"]  # or each would be looked for in the whole text
    return Entry(joined.source, {"__name__": Constant("__main__"), **showing})


def space_of(joined: Joined) -> int:
    """Returns where a cell ran out of memory, or else the busiest GPU, or else the host."""
    spans = [cell.span for cell in joined.cells if cell.span]
    if failures := [failure for span in spans if span.error for failure in span.failures]:
        return sp.card_of(max(failures, key=lambda failure: failure.time).space)
    tallies = (pair for span in spans for pair in span.tallies.items())
    if peaks := [(t.peak, sp.card_of(s)) for s, t in tallies if s >= sp.CUDA and t.peak]:
        return max(peaks)[1]
    return sp.CUDA if _will_use_a_gpu(joined) else sp.HOST


def _will_use_a_gpu(joined: Joined) -> bool:
    """Whether code that has not run while we watched makes CuPy's arrays, or may."""
    spans = [cell.span for cell in joined.cells if cell.span]
    # A cell that ran unseen did not use the GPU if the cells after it found none in use.
    is_idle = bool(spans) and not any(sp.is_gpu(space) for span in spans for space in span.after)
    settled = [c.has_ended or (is_idle and c.source.cell and not c.span) for c in joined.cells]
    if "cupy" not in joined.source.text or all(settled):
        return False
    graph = build(entry_of(joined), Evidence(), {})
    pairs = zip(cell_times(graph), settled, strict=False)
    return any(_uses_cupy(graph.nodes[t]) for times, is_over in pairs if not is_over for t in times)


def _uses_cupy(node: Node) -> bool:
    callee = path_of(node.visit.values.get(getattr(node.tree, "func", None)))
    return any(x.library == "cupy" for x in node.outputs) or callee.rpartition(".")[0] == "cupy"


def _may_take_a_workspace(node: Node) -> bool:
    return bool(node.bulk and (node.work or node.op == "opaque")) and node.op not in ELEMENTWISE


def _shared(holdings: Holdings) -> Iterator[tuple[str, str]]:
    """Pairs of names that lead to the same block."""
    for row in (row for row in holdings.rows if row.size >= MIB):
        roots = dict.fromkeys(h.root for h in row.holders if h.kind in _OWNERS)
        yield from itertools.permutations(list(roots)[:4], 2)


class Model:
    """Makes the graphs of a joined notebook. It is ready once `learn` has been called."""

    def __init__(
        self,
        record: Record,
        joined: Joined,
        space: int,
        now: Variables,
        holdings: Holdings,
        neighbours: Neighbours,
    ) -> None:
        self.joined, self.space, self._shared = joined, space, set(_shared(holdings))
        self.entry, self.neighbours, self.record = entry_of(joined), neighbours, record
        with sessions.reading(record):
            first_runs = in_one_go(record, joined.cells, space)
            self.evidence = Runs(record, joined, space, now, first_runs)
        self.recorded = Recorded(joined.cells, first_runs, space)
        self._lacking = self.recorded.lacking
        self._cell_peaks = functools.lru_cache(4)(cell_peaks)

    def graph(self, text: str | None = None) -> Graph:
        """For the notebook as it is, or for an edited text."""
        edits = {} if text is None else {self.joined.source: text}
        graph = build(self.entry, self.evidence, edits, _MOST_WORK)
        for visit in (visit for visit in top_visits(graph) if is_shown(visit.statement)):
            for buffer in buffers_in(shown_values(visit)):
                buffer.last = NEVER  # `Out` keeps it
        for name, holder in self._shared:
            self._pin(graph, name, holder)
        self.recorded.add_to(graph, self.evidence.library)
        return graph

    def _pin(self, graph: Graph, name: str, holder: str) -> None:
        """An object that we cannot look into has the last array of this name too."""
        visits = top_visits(graph)[::-1]
        x, owner = (
            next((t.after[n] for t in visits if n in t.after), None) for n in (name, holder)
        )
        if type(x) is Array and x.buffer not in buffers_in(owner):
            x.buffer.last = x.buffer.held = NEVER

    def learn(self, extrapolator: Callable[[sessions.Session, str], Extrapolate]) -> None:
        """Fills in from the record what the source cannot show, and tries the calls yet to run."""
        evidence = self.evidence
        for _ in range(_MOST_ROUNDS):
            known, graph = self._extent(), self.graph()
            self._resolve_the_unread(graph)
            evidence.learn_costs(graph)
            evidence.learn_turns(graph)
            self._size_the_unseen(graph)
            if known == self._extent():
                break
        if evidence.has_failed:
            with sessions.get().holding() as session, own_work():
                evidence.extrapolator = extrapolator(session, evidence.library)
                self.graph()
            evidence.extrapolator = None
            graph = self.graph()
        evidence.learn_workspaces(graph)
        evidence.is_learning = False
        self.recorded.compare(Profile(graph))

    def _extent(self) -> object:
        evidence = self.evidence
        resolved = sum(map(bool, evidence.resolved.values()))
        return evidence.extent, resolved, dict(evidence.loop_counts), len(evidence.branches)

    def _resolve_the_unread(self, graph: Graph) -> None:
        """Looks up the unknown values that no statement reads, which the interpreter skips."""
        visits, resolved = top_visits(graph), self.evidence.resolved
        for visit, following in itertools.pairwise(visits):
            for name in writes(visit.statement):
                value = visit.after.get(name)
                if type(value) is Unknown and value.origin and not resolved.get(value.origin):
                    resolved[value.origin] = self.evidence.value_before(name, following.statement)

    def _size_the_unseen(self, graph: Graph) -> None:
        for cell, times in zip(self.joined.cells, cell_times(graph), strict=False):
            if cell.span is None:
                for node in graph.nodes[times.start : times.stop]:
                    self.evidence.size_the_unseen(node)

    def own_peaks(self, first: Profile, last: Profile) -> list[int]:
        """By cell. Unless edits raise it, a peak is no higher than it was recorded to be."""
        pairs = enumerate(zip(self._cell_peaks(first), self._cell_peaks(last), strict=True))
        seen = self.recorded.peaks
        if last is first:
            return [seen.get(index, old) for index, (old, _) in pairs]
        full = ((i, new + self.recorded.offsets.get(i, 0), new <= old) for i, (old, new) in pairs)
        return [min(new, seen.get(i, new)) if is_lower else new for i, new, is_lower in full]

    def peaks(self, first: Profile, last: Profile) -> list[int]:
        """The same, with what other libraries have on the card."""
        found, guests = self.own_peaks(first, last), 0
        for index, span in enumerate(cell.span for cell in self.joined.cells):
            if span and self.neighbours.guests:
                guests = guests_in(span, self.space, is_absolute=True).total()
                # Two peaks in one cell need not coincide.
                apart = span.tally(self.space).peak - span.device_peak(self.space)
                apart += guests_in(span, self.space, is_absolute=False).total()
                found[index] -= max(apart, 0) if last is first and not span.error else 0
            found[index] += guests
        return found

    def not_run(self, graph: Graph) -> Iterator[Node]:
        """The nodes of statements that have not run to their end while we watched."""
        for visit in top_visits(graph) if self.evidence.has_failed else ():
            if self.evidence.is_unseen(visit):
                yield from graph.nodes[visit.start : visit.end]

    def uses_the_pool_as_modelled(self, graph: Graph) -> bool:
        """Each stream has a cache of its own, and a call that has not run may take a workspace."""
        has_switched = any(buffer.stream and buffer.size for buffer in graph.buffers)
        has_streams = has_switched or len(self.evidence.streams) > 1
        return not (has_streams or any(map(_may_take_a_workspace, self.not_run(graph))))

    def unsized(self, graph: Graph) -> list[Gap]:
        """The code that has not run, and whose needs are unknown, and may well be large."""
        if not self.evidence.has_failed:
            return []
        cells, nodes = self.joined.cells, list[Node]()
        for visit in top_visits(graph):
            span = cells[min(self.evidence.cell_of(visit.statement), len(cells) - 1)].span
            never_runs = span and span.error in ("SyntaxError", "IndentationError", "TabError")
            if self.evidence.is_unseen(visit) and not never_runs:
                nodes += graph.nodes[visit.start : visit.end]
        return unsized.not_run(graph, self.evidence, nodes, self.joined.locate)

    def masks(self, graph: Graph) -> list[Gap]:
        """The large selections that have not run, each of which is taken to pick everything."""
        least = unsized.least_in(graph)
        nodes = (n for n in self.not_run(graph) if n.op in ("select", "unique"))
        return [unsized.gap_at(n, self.joined.locate) for n in nodes if n.allocated > least]

    def unexplained(self, first: Profile, last: Profile, budget: int) -> list[Gap]:
        """The lines whose recorded blocks the model lacks, where those could pass the budget."""
        lines, found = unsized.modelled_lines(first.graph), list[Gap]()
        starts, peaks = starting_levels(last.graph), cell_peaks(last)

        def is_modelled(frame: Frame) -> bool:
            return self.evidence.line_of(frame.file, frame.line) in lines

        for index, cell in enumerate(self.joined.cells):
            if cell.span and starts[index] + cell.span.tally(self.space).peak > budget:
                lack = sum(x.size for x in self._lacking.get(index, ()) if not x.is_left)
                with sessions.reading(self.record):
                    own = unsized.unexplained(self.record, cell.span, self.space, is_modelled, lack)
                if peaks[index] + sum(gap.most or 0 for gap in own) > budget:
                    found += own
        return found

    def unfollowed_at(self, index: int, peak: int) -> tuple[Stack, int] | None:
        """Returns the recorded stack that much of a cell's peak comes from, if the model lacks it.

        If that ran in an earlier cell, the bytes that it left come with it.
        """
        lacks = [
            (lack.size, maker, lack.is_left)
            for maker, own in self._lacking.items()
            for lack in own
            if maker == index or (lack.is_left and maker < index <= lack.until)
        ]
        size, maker, is_left = max(lacks, default=(0, index, False))
        if (span := self.joined.cells[maker].span) is None or size * 4 <= peak:
            return None
        tally = span.tally(self.space)
        with sessions.reading(self.record):
            if maker == index or not (is_left and tally.kept):
                return self.record.stacks[unsized.peak_maker(tally)], 0
            stack = self.record.stacks[max(tally.kept, key=tally.kept.__getitem__)]
            return stack, size
