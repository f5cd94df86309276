"""The graph of a whole notebook from a fresh kernel, set against the recorded runs of its cells."""

import ast
import bisect
import itertools
from collections.abc import Iterator

from ...core.operands import Constant, Entry, Foreign, Library, Variables
from ...core.record import Record
from ...core.recorder import own_work
from ...core.sizes import MIB
from ...diagnose.holders import Holdings
from ...sources import session as sessions
from ..build.flow import build
from ..build.machine import buffers_in
from ..graph import NEVER, Array, Buffer, Closure, Graph, Node, Unknown, parts
from ..liveness import writes
from ..memory import Profile
from ..verify.sounding import Sounder
from . import guesses
from .evidence import Runs
from .joined import SHOW, Joined, is_shown, starts
from .lifetimes import shown_values, top_turns

_MOST_WORK, _MOST_ROUNDS = 400_000, 4
_OWNERS = ("variable", "module", "memo")
_COLLECTING = ("sum", "list", "tuple", "dict", "map")
_NOTICEABLE = 200  # a difference from the record counts from this share of the peak


def cell_times(graph: Graph) -> list[range]:
    """The times of each cell's nodes."""
    turns = top_turns(graph)
    lines = [turn.statement.lineno for turn in turns]
    times = [*(turn.start for turn in turns), len(graph.nodes)]
    edges = [times[bisect.bisect(lines, line)] for line in starts(turns[0].text.lines)]
    return list(map(range, edges, edges[1:]))


def cell_peaks(profile: Profile) -> list[int]:
    """The most that is live during each cell."""
    pairs = zip(_starting_levels(profile.graph), cell_times(profile.graph), strict=False)
    return [max([start, *profile.levels[times.start : times.stop]]) for start, times in pairs]


def _starting_levels(graph: Graph) -> list[int]:
    """The live bytes before each cell, and after the last."""
    cells, turns = cell_times(graph), top_turns(graph)
    edges = [*(times.start for times in cells), cells[-1].stop]
    lines = [turn.statement.lineno for turn in turns]
    firsts = [
        turns[min(bisect.bisect(lines, n), len(turns) - 1)] for n in starts(turns[0].text.lines)
    ]
    changes = [0] * (len(edges) + 1)
    for buffer in (buffer for buffer in graph.buffers if buffer.size):
        end = bisect.bisect(edges, buffer.last)
        # A cell that begins by dropping a variable has it at its start, but at none of its nodes.
        names = [hold.name for hold in buffer.holds if hold.end == buffer.last]
        if end < len(edges) and edges[end] == buffer.last + 1:
            end += buffer in buffers_in([firsts[end].before.get(name) for name in names])
        changes[bisect.bisect(edges, buffer.born)] += buffer.size * buffer.copies
        changes[end] -= buffer.size * buffer.copies
    for node in (node for node in graph.nodes if node.plan):
        changes[bisect.bisect(edges, node.time)] += node.plan
        changes[bisect.bisect(edges, node.plan_end)] -= node.plan
    return list(itertools.accumulate(changes))


def _shared(holdings: Holdings) -> Iterator[tuple[str, str]]:
    """Pairs of names that lead to the same block."""
    for row in (row for row in holdings.rows if row.size >= MIB):
        roots = dict.fromkeys(h.root for h in row.holders if h.kind in _OWNERS)
        yield from itertools.permutations(list(roots)[:4], 2)


class Model:
    def __init__(
        self, record: Record, joined: Joined, space: int, now: Variables, holdings: Holdings
    ) -> None:
        self.joined, self.space, self._shared = joined, space, set(_shared(holdings))
        with sessions.reading(record):
            self.evidence = Runs(record, joined, space, now)
        # Both are calls that we do not follow. The first may keep what it is given.
        showing = {SHOW: Foreign("IPython.displayhook"), "display": Library("builtins.print")}
        showing["print"] = showing["display"]  # or each would be looked for in the whole text
        self.entry = Entry(joined.source, {"__name__": Constant("__main__"), **showing})
        self._lacking: dict[int, tuple[int, int]] = {}  # by cell: bytes that stay, and that pass
        self._learn()

    def graph(self, text: str | None = None) -> Graph:
        """For the notebook as it is, or for an edited text."""
        edits = {} if text is None else {self.joined.source: text}
        graph = build(self.entry, self.evidence, edits, _MOST_WORK)
        for turn in (turn for turn in top_turns(graph) if is_shown(turn.statement)):
            for buffer in buffers_in(shown_values(turn)):
                buffer.last = NEVER  # `Out` keeps it
        for name, holder in self._shared:
            self._pin(graph, name, holder)
        cells = cell_times(graph) if self._lacking else []
        for index, (stays, passes) in self._lacking.items():
            if cells[index:] and (times := cells[index]):
                library = self.evidence.library
                graph.buffers.append(Buffer(library, stays, times[-1], NEVER))
                graph.buffers.append(Buffer(library, passes, times[0], times[-1]))
        return graph

    def _pin(self, graph: Graph, name: str, holder: str) -> None:
        """An object that we cannot look into has the last array of this name too."""
        turns = top_turns(graph)[::-1]
        x, owner = (next((t.after[n] for t in turns if n in t.after), None) for n in (name, holder))
        if type(x) is Array and x.buffer not in buffers_in(owner):
            x.buffer.last = x.buffer.held = NEVER

    def _learn(self) -> None:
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
                evidence.sounder = Sounder(session, evidence.library)
                self.graph()
            evidence.sounder = None
            graph = self.graph()
        evidence.learn_workspaces(graph)
        evidence.is_learning = False
        self._compare(Profile(graph))

    def _extent(self) -> object:
        evidence = self.evidence
        return evidence.extent, sum(map(bool, evidence.resolved.values())), dict(evidence.turns)

    def _resolve_the_unread(self, graph: Graph) -> None:
        """What no statement reads, the graph's making has not looked up."""
        turns, resolved = top_turns(graph), self.evidence.resolved
        for turn, following in itertools.pairwise(turns):
            for name in writes(turn.statement):
                value = turn.after.get(name)
                if type(value) is Unknown and value.origin and not resolved.get(value.origin):
                    resolved[value.origin] = self.evidence.value_before(name, following.statement)

    def _size_the_unseen(self, graph: Graph) -> None:
        for cell, times in zip(self.joined.cells, cell_times(graph), strict=False):
            if cell.span is None:
                for node in graph.nodes[times.start : times.stop]:
                    self.evidence.size_the_unseen(node)

    def _compare(self, profile: Profile) -> None:
        """Note what each cell was seen to need that the model lacks."""
        graph, least = profile.graph, profile.peak // _NOTICEABLE
        after, peaks = _starting_levels(graph), cell_peaks(profile)
        for index, cell in enumerate(self.joined.cells):
            if (span := cell.span) is None:
                continue
            tally, start = span.tally(self.space), after[index]
            failures = (f.level.live - tally.start + f.size for f in span.failures if span.error)
            passes = max([tally.peak, *failures]) - (peaks[index] - start)
            # A rerun has credit for what it replaces, so it can only seem to keep less.
            stays = (
                0 if span.error else min(tally.net.total() - (after[index + 1] - start), tally.peak)
            )
            if max(passes, stays) > least:
                self._lacking[index] = (stays * (stays > least), passes * (passes > least))

    def not_run(self, graph: Graph) -> Iterator[Node]:
        """The nodes of cells that have not run to their end while we watched."""
        for cell, times in zip(self.joined.cells, cell_times(graph), strict=False):
            if not cell.has_ended:
                yield from graph.nodes[times.start : times.stop]

    def unsized(self, graph: Graph) -> list[str]:
        """The code among those whose needs are unknown, and may well be large.

        What is unknown only because some of that is, is left out.
        """
        least = max((buffer.size for buffer in graph.buffers), default=0) // _NOTICEABLE
        nodes = [node for node in self.not_run(graph) if not node.turn.is_aside]
        found, following = list(guesses.heads(graph, nodes, least)), set[int]()
        for node in nodes:
            value = node.turn.values.get(node.tree)
            if node.op != "opaque" or (type(value) is Unknown and _follows(value, following)):
                continue
            unknown = [x for x in parts(value) if type(x) is Unknown]
            if unknown and self._may_be_large(node, unknown[0], least):
                found.append(ast.unparse(node.tree))
                following.update(map(id, unknown))
        return list(dict.fromkeys(found))

    def _may_be_large(self, node: Node, value: Unknown, least: int) -> bool:
        callee = node.turn.values.get(getattr(node.tree, "func", None))
        path = callee.path if type(callee) is Library else ""
        is_collecting = path.removeprefix("builtins.") in _COLLECTING
        if isinstance(node.turn.statement, ast.Expr):
            return False
        if path.startswith("builtins") and not is_collecting:
            return False
        homes = ("cupy",) if self.evidence.library == "cupy" else ("numpy", "scipy")
        if path.startswith(homes):  # even from small inputs, as with `bincount`
            return True
        given = [*node.inputs, *value.sources]
        given += [y for x in value.sources if type(x) is Unknown for y in x.sources]
        return any(
            (type(x) is Array and x.nbytes > least and x.library == self.evidence.library)
            or (type(x) is Closure and is_collecting)
            for x in given
        )


def _follows(value: Unknown, known: set[int]) -> bool:
    """Whether a value is made from one whose id is known. If so, its own is added."""
    waiting, seen = [value], set()
    while waiting:
        if id(x := waiting.pop()) in known:
            known.add(id(value))
            return True
        if id(x) not in seen:
            seen.add(id(x))
            waiting += (source for source in x.sources if type(source) is Unknown)
    return False
