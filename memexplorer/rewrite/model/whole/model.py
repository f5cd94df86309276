"""The graph of a whole notebook from a fresh kernel, set against the recorded runs of its cells."""

import ast
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping

from ....core import spaces as sp
from ....core.operands import Constant, Entry, Foreign, Library, Source, Variables
from ....core.record import Record
from ....core.recorder import own_work
from ....core.sizes import MIB
from ....core.stacks import Frame, Stack
from ....diagnose.holders import Holdings
from ....sources import session as sessions
from ....sources.modules import Modules
from ...code.liveness import writes
from ...code.text import FUNCTIONS, Text
from ...graph import NEVER, Array, Graph, Node, Unknown, top_visits
from ...interpret import audit
from ...interpret.escape import callee_path
from ...interpret.evidence import Evidence
from ...interpret.flow import build
from ...interpret.machine import buffers_in
from ...ops.backends import CUPY
from ...ops.table import PICKING, row_of
from .. import unsized
from ..memory import Profile
from ..neighbours import Neighbours, guests_in
from ..unsized import Gap
from .evidence import CellRuns, Extrapolate
from .joined import SHOW, Joined, is_shown
from .lifetimes import shown_values
from .recorded import Recorded, cell_peaks, cell_times, in_one_go, starting_levels

_Trials = Callable[[sessions.Session, str], Extrapolate]
_MOST_WORK = 400_000  # expressions evaluated for one graph
_MOST_ROUNDS = 4  # of building a graph and learning from it
_IMPORTED = re.compile(r"(?m)^\s*(?:from|import) +(\w+)")
_OWNERS = ("variable", "module", "memo")  # the kinds of holder that have a top-level name


def entry_of(joined: Joined) -> Entry:
    """Returns the state of a fresh kernel that is about to run the joined text."""
    # Both are calls that we do not follow. The first may keep what it is given.
    showing = {SHOW: Foreign("IPython.displayhook"), "display": Library("builtins.print")}
    showing["print"] = showing["display"]  # or each would be looked for in the whole text
    return Entry(joined.source, {"__name__": Constant("__main__"), **showing})


def space_of(record: Record, joined: Joined) -> int:
    """Returns where a cell ran out of memory, or else the busiest GPU, or else the host."""
    spans = [cell.span for cell in joined.cells if cell.span]
    if failures := [failure for span in spans if span.error for failure in span.failures]:
        return sp.card_of(max(failures, key=lambda failure: failure.time).space)
    tallies = (pair for span in spans for pair in span.tallies.items())
    if peaks := [(t.peak, sp.card_of(s)) for s, t in tallies if s >= sp.CUDA and t.peak]:
        return max(peaks)[1]
    return sp.CUDA if _will_use_a_gpu(record, joined) else sp.HOST


def _will_use_a_gpu(record: Record, joined: Joined) -> bool:
    """Whether code that has not run while we watched makes CuPy's arrays, or may."""
    spans = [cell.span for cell in joined.cells if cell.span]
    # A cell that ran unseen did not use the GPU if the cells after it found none in use.
    is_idle = bool(spans) and not any(sp.is_gpu(space) for span in spans for space in span.after)
    settled = [c.has_ended or (is_idle and c.source.cell and not c.span) for c in joined.cells]
    evidence = Evidence()
    evidence.modules = modules = Modules(record.stacks)
    imported = _IMPORTED.findall(joined.source.text)
    if all(settled) or not (CUPY.name in joined.source.text or any(map(modules.get, imported))):
        return False
    graph = build(entry_of(joined), evidence, {})
    pairs = zip(cell_times(graph), settled, strict=False)
    return any(_uses_cupy(graph.nodes[t]) for times, is_over in pairs if not is_over for t in times)


def _uses_cupy(node: Node) -> bool:
    return CUPY.name in (callee_path(node).rpartition(".")[0], *(x.library for x in node.outputs))


def _may_take_a_workspace(node: Node) -> bool:
    computes = bool(node.bulk and (node.work or node.op == "opaque"))
    return computes and not row_of(node.op).is_elementwise


def _shared(holdings: Holdings) -> Iterator[tuple[str, str]]:
    """Yields the pairs of names that lead to the same block."""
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
            self.evidence = CellRuns(record, joined, space, now, first_runs)
            self._run = audit.run_of(record, *first_runs.values())
        self.recorded = Recorded(joined.cells, first_runs, space)
        self._cell_peaks = functools.lru_cache(4)(cell_peaks)

    @property
    def files(self) -> list[Source]:
        """The user's own modules that the notebook imports."""
        return self.evidence.modules.sources if self.evidence.modules else []

    @property
    def changed_files(self) -> list[Source]:
        """Those that it does not follow, since they have changed after they were imported."""
        return self.evidence.modules.changed if self.evidence.modules else []

    def may_edit(self, text: Text, statement: ast.stmt) -> bool:
        """Whether a plan may change a statement. Of a module, it changes only the functions."""
        if text.source == self.joined.source:
            return True
        return text.source in self.files and isinstance(text.scope(statement), FUNCTIONS)

    def graph(self, edits: Mapping[Source, str] | None = None) -> Graph:
        """Returns the graph of the notebook as it is, or with its joined text or files edited."""
        graph = build(self.entry, self.evidence, edits or {}, _MOST_WORK)
        for visit in (visit for visit in top_visits(graph) if is_shown(visit.statement)):
            for buffer in buffers_in(shown_values(visit)):
                buffer.last = NEVER  # `Out` keeps it
        for name, holder in self._shared:
            self._pin(graph, name, holder)
        self.recorded.add_to(graph, self.evidence.library)
        return graph

    def _pin(self, graph: Graph, name: str, holder: str) -> None:
        """Keeps a name's last array alive, if `holder` has it in a way that the graph misses."""
        visits = top_visits(graph)[::-1]
        x = next((visit.after[name] for visit in visits if name in visit.after), None)
        owner = next((visit.after[holder] for visit in visits if holder in visit.after), None)
        if type(x) is Array and x.buffer not in buffers_in(owner):
            x.buffer.last = x.buffer.held = NEVER

    def learn(self, describer: _Trials, extrapolator: _Trials) -> None:
        """Fills in from the record what the source cannot show, and tries the other calls."""
        evidence, graph = self.evidence, self._read_the_record()
        if evidence.choose_trials(graph):
            known = self._extent()
            with sessions.get().holding() as session, own_work():
                evidence.describer = describer(session, evidence.library)
                self.graph()
            evidence.describer = None
            graph = graph if known == self._extent() else self._read_the_record()
        if evidence.has_failed:
            with sessions.get().holding() as session, own_work():
                evidence.extrapolator = extrapolator(session, evidence.library)
                self.graph()
            evidence.extrapolator = None
            graph = self.graph()
        evidence.learn_workspaces(graph)
        evidence.misjudged = audit.misjudged(graph, self._run, evidence.line_of)
        evidence.is_learning = False
        self.recorded.compare(Profile(graph))

    def _read_the_record(self) -> Graph:
        """Builds graphs for as long as each lets more be learnt, and returns the last."""
        for _ in range(_MOST_ROUNDS):
            known, graph = self._extent(), self.graph()
            self._resolve_the_unread(graph)
            self.evidence.learn_costs(graph)
            self.evidence.learn_turns(graph)
            self._size_the_unseen(graph)
            if known == self._extent():
                break
        return graph

    def _extent(self) -> object:
        """Returns a summary of the evidence, which changes whenever more has been learnt."""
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
        """Returns each cell's peak in `last`, which is the profile `first` after some edits.

        Unless the edits raise it, a peak is no higher than it was recorded to be.
        """
        pairs = enumerate(zip(self._cell_peaks(first), self._cell_peaks(last), strict=True))
        seen, found = self.recorded.peaks, []
        if last is first:
            return [seen.get(index, old) for index, (old, _) in pairs]
        for index, (old, new) in pairs:
            peak = new + self.recorded.offsets.get(index, 0)
            found.append(min(peak, seen.get(index, peak)) if new <= old else peak)
        return found

    def peaks(self, first: Profile, last: Profile) -> list[int]:
        """Like `own_peaks`, but with what other libraries have on the card."""
        found, guests = self.own_peaks(first, last), 0
        for index, span in enumerate(cell.span for cell in self.joined.cells):
            if span and self.neighbours.guests:
                guests = guests_in(span, self.space, is_absolute=True).total()
                # Two peaks in one cell need not coincide.
                apart = span.tally(self.space).peak - span.device_peak(self.space)
                apart += guests_in(span, self.space, is_absolute=False).total()
                if last is first and not span.error:
                    found[index] -= max(apart, 0)
            found[index] += guests
        return found

    def not_run(self, graph: Graph) -> Iterator[Node]:
        """Yields the nodes of statements that have not run to their end while we watched."""
        for visit in filter(self.evidence.is_unseen, top_visits(graph)):
            yield from graph.nodes[visit.start : visit.end]

    def uses_the_pool_as_modelled(self, graph: Graph) -> bool:
        """Whether there is only one stream's cache, and no workspace that is still unknown."""
        has_switched = any(buffer.stream and buffer.size for buffer in graph.buffers)
        has_streams = has_switched or len(self.evidence.streams) > 1
        return not (has_streams or any(map(_may_take_a_workspace, self.not_run(graph))))

    def unsized(self, graph: Graph) -> list[Gap]:
        """Returns the code that has not run, and whose unknown needs may be large."""
        if not self.evidence.has_failed:
            return []
        nodes: list[Node] = []
        for visit in top_visits(graph):
            span = self.joined.cell_at(self.evidence.cell_of(visit.statement)).span
            never_runs = span and span.error in ("SyntaxError", "IndentationError", "TabError")
            if self.evidence.is_unseen(visit) and not never_runs:
                nodes += graph.nodes[visit.start : visit.end]
        return unsized.not_run(graph, self.evidence, nodes, self.joined.locate)

    def masks(self, graph: Graph) -> list[Gap]:
        """Returns the large selections that have not run. Each is taken to pick everything."""
        least = unsized.least_in(graph)
        nodes = (n for n in self.not_run(graph) if n.op in PICKING)
        return [unsized.gap_at(n, self.joined.locate) for n in nodes if n.allocated > least]

    def unexplained(self, first: Profile, last: Profile, budget: int) -> list[Gap]:
        """Returns the lines whose recorded blocks the model lacks, if they may pass the budget."""
        lines, found = unsized.modelled_lines(first.graph), list[Gap]()
        starts, peaks = starting_levels(last), cell_peaks(last)

        def is_modelled(frame: Frame) -> bool:
            return self.evidence.line_of(frame.file, frame.line) in lines

        for index, cell in enumerate(self.joined.cells):
            if cell.span and starts[index] + cell.span.tally(self.space).peak > budget:
                lack = sum(x.size for x in self.recorded.lacking.get(index, ()) if not x.is_left)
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
            for maker, own in self.recorded.lacking.items()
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
