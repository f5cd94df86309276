"""What the recording shows that the source cannot: unknown values, workspaces and branches.

It is learnt from the text that ran. Its keys have no positions, so it holds for edited texts too.
"""

import ast
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...core import events as ev
from ...core import spaces as sp
from ...core.history import joined
from ...core.operands import Object, Variables
from ...core.record import Record
from ...core.spans import Span
from ...sources.modules import Modules
from ..code.liveness import declared, own_nodes, parameters, writes
from ..graph import (
    NEVER,
    Activation,
    Array,
    Buffer,
    Graph,
    Node,
    Plain,
    Steps,
    Visit,
    parts,
)
from ..ops.backends import CUPY, NUMPY, Backend, backend_of
from ..ops.table import ELEMENTWISE, FINDING, PICKING, SORTING

_EVENTS = 3000  # so many are read from the start, and as many on each side of the peak
_MOST_STRETCHES = 8  # further stretches of as many events, for lines that those missed
_SHARE = 50  # such a line counts if it allocates more than the peak divided by this
_STEPS = 200  # a call's allocations and frees are kept in their order, up to so many
_NOISE = 1 << 17  # bytes that NumPy's buffers and a pool's rounding may account for
_TUNABLE = ("einsum", "fft.")  # a further argument changes the method, and so the workspace
_FACTORS = ("linalg.svd", "linalg.qr")  # an argument's value changes them


@dataclass
class Cost:
    """The most that one run of an expression needed, and the most that it left."""

    high: int = 0
    kept: int = 0
    lasting: int = 0  # the part of `kept` that was still live at the end
    runs: int = 0
    steps: Steps = ()  # of its highest run
    callback: tuple[str, int] | None = None  # the user's line that it had called at its highest
    bare: int = 0  # the most that it needed while it had called none
    block: int = 0  # the largest block that it left, even where several runs passed for one

    def add(self, run: "_Stretch", alive: set[int]) -> None:
        if run.high > self.high:
            self.steps = tuple(run.steps) if len(run.steps) <= _STEPS else ()
            self.callback = run.callback
        self.bare = max(self.bare, run.bare)
        self.high, self.kept = max(self.high, run.high), max(self.kept, run.level)
        self.lasting = max(self.lasting, sum(run.blocks[s] for s in run.blocks.keys() & alive))
        self.block = max([self.block, *run.blocks.values()])
        self.runs += 1


class _Stretch:
    """The events of one run of an expression so far."""

    def __init__(self) -> None:
        self.blocks: dict[int, int] = {}  # the sizes of those that are live, by their serials
        self.steps: list[tuple[int, int]] = []
        self.level = self.high = self.bare = 0
        self.callback: tuple[str, int] | None = None

    def add(self, serial: int, size: int, callback: tuple[str, int] | None) -> None:
        if size > 0:
            self.steps.append((serial, size))
            self.blocks[serial] = size
            self.level += size
            if self.level > self.high:
                self.high, self.callback = self.level, callback
            if callback is None:
                self.bare = max(self.bare, self.level)
        elif serial in self.blocks:
            self.steps.append((serial, 0))
            self.level -= self.blocks.pop(serial)


def origin(frame: Activation, tree: ast.AST) -> Hashable:
    """Returns a key for an expression, which stays the same wherever an edit moves it."""
    return frame.text.source.file, getattr(frame.tree, "name", ""), _spelling(tree)


def with_operands(key: Hashable, given: Any) -> Hashable:
    """Returns a key for those runs of a call that are given arrays and options like these."""
    found = (x for x in parts(given) if type(x) in (Array, Plain))
    return key, *((x.shape, x.dtype) if type(x) is Array else repr(x.value) for x in found)


def maker(graph: Graph, buffer: Buffer) -> Hashable:
    """Returns a key for a buffer that holds in an edited text: its serial, or what made it."""
    if not 0 <= buffer.born < len(graph.nodes):
        return buffer.serial
    node = graph.nodes[buffer.born]
    return "made by", origin(node.visit.frame, node.tree)


@functools.lru_cache(4096)
def _spelling(tree: ast.AST) -> str:
    return ast.dump(tree)


@functools.lru_cache(256)
def _set_once(function: ast.FunctionDef) -> set[str]:
    """Returns the variables that get only one value in each call of a function."""
    counts = Counter(parameters(function))
    for statement in function.body:
        is_plain = isinstance(statement, ast.Assign | ast.AnnAssign)
        counts.update(dict.fromkeys(writes(statement), 1 if is_plain else 2))
    return {name for name, count in counts.items() if count == 1} - declared(function)


def kind_of(node: Node) -> tuple[Any, ...]:
    """Returns a key that is shared by calls whose workspaces scale alike with their operands."""
    layouts = tuple((x.dtype, x.is_contiguous, x.ndim, x.size < 2) for x in node.inputs[:3])
    results = tuple((out.ndim, out.dtype) for out in node.outputs)
    options: Hashable = 0
    if node.op.startswith(_TUNABLE):
        options = len(node.settings) + len(node.numbers)
    elif node.op in _FACTORS:
        options = tuple(str(setting.value) for setting in node.settings)
    return node.op, layouts, tuple(node.axes[:3]), results, options, node.is_hungry


def _transform_of(node: Node) -> Hashable:
    """Returns what decides an FFT's work area. A transform and its inverse share one plan."""
    pairs = zip(node.outputs[0].shape, node.axes[-1], strict=True)
    return node.outputs[0].dtype, tuple(length if label is None else 0 for length, label in pairs)


def _kinds_if_whole(node: Node) -> list[Hashable]:
    """Returns the kinds that a call on a tile may have had before its operands were sliced."""
    op, layouts, *rest, _ = kind_of(node)
    whole = tuple((dtype, True, *others) for dtype, _, *others in layouts)
    hungers = (True, False) if whole != layouts else (False,) if node.is_hungry else ()
    return [(op, whole, *rest, is_hungry) for is_hungry in hungers]


def _runs(nodes: Iterable[Node]) -> Counter[ast.AST]:
    """Returns how often the expression of each of these nodes runs."""
    counts = Counter[ast.AST]()
    for node in nodes:
        counts[node.tree] += node.weight
    return counts


def _of_one_run(cost: Cost, count: int) -> Cost:
    """Shares a cost out, where `count` runs with no other event between them passed for one."""
    if cost.runs != 1 or not cost.kept or count <= 1:
        return replace(cost, runs=0)
    kept = cost.kept // count
    return Cost(cost.high - cost.kept + kept, kept, cost.lasting // count)


class Evidence:
    """What is known of a run beyond its text. With nothing read, the interpreter just guesses."""

    def __init__(self) -> None:
        self.library = NUMPY.name  # of the space whose peak matters
        self.device = 0  # of that space, if it is on a GPU
        self.first_serial = 1 << 62  # of the blocks that the run itself allocated
        # An import runs one of the user's modules in a fresh kernel. In this one, it only finds it.
        self.modules: Modules | None = None
        self.loaded: Callable[[str, str], Object | None] = lambda name, importer: None
        # By the origins of expressions:
        self.resolved: dict[Hashable, Any] = {}  # the values seen where we infer an `Unknown`
        self.doubtful: set[Hashable] = set()  # those that were seen to be of several kinds
        self.costs: dict[Hashable, Cost] = {}  # of opaque nodes
        self.shares: dict[Hashable, float] = {}  # the fraction of a mask that is true
        self.branches: dict[Hashable, bool] = {}  # whether the body of an `if` or a `for` ran
        self.loop_counts: dict[Hashable, int] = {}  # the turns of loops over what we do not know
        # Of unknown calls: which of the user's functions ran at their highest, and their own bytes.
        self.callbacks: dict[Hashable, tuple[int, int]] = {}
        # By the kinds of calls:
        self.workspaces: dict[Hashable, float] = {}  # as a multiple of the largest operand
        self.plans: dict[Hashable, float] = {}  # the same, for an FFT's plan, which stays
        self.steps: dict[Hashable, Steps] = {}  # how CuPy's calls use the pool

        self.distinct = 0  # the most values that `unique` found
        self.tried: dict[Hashable, bool] = {}  # calls that have not run: whether trials sized them
        self.undescribed: set[Hashable] = set()  # calls that ran, and are tried for their shapes
        self.streams: set[int] = set()  # that blocks were allocated on
        self.misjudged: set[Hashable] = set()  # the code that audit.py found to have run otherwise
        self.is_learning = False  # the text is the one that ran, so the record's positions fit it
        self.has_failed = False  # the run ended in an error
        self._named: set[int] = set()  # blocks that last only for as long as their variables
        self._probes: dict[tuple[str, int, int], list[Variables]] = {}
        self._sites: dict[tuple[str, int, int], dict[tuple[int, int], Cost]] = {}
        self._lines: set[tuple[str, int]] = set()
        self._stacks: set[int] = set()  # those whose events have been read

    @property
    def backend(self) -> Backend:
        return backend_of(self.library)

    @property
    def extent(self) -> tuple[int, ...]:
        """A summary that changes whenever something is learnt that would give another graph."""
        shares = round(1000 * sum(self.shares.values()))  # a later one is of an earlier's result
        return len(self.resolved), len(self.costs), len(self.shares), shares, self.distinct

    def plan_for(self, space: int) -> None:
        """Chooses the memory space whose buffers count towards the peak."""
        self.library = NUMPY.name if space == sp.HOST else CUPY.name
        self.device = max(sp.device_of(space), 0)

    def read(self, record: Record, span: Span, space: int) -> None:
        """Reads a span's events and probes, from which the `learn_` methods then draw."""
        self.plan_for(space)
        self.first_serial, self.is_learning = span.first_serial, True
        self.has_failed = bool(span.error)
        for probe in span.study.probes or span.study.calls or ():
            place = (probe.source.file, probe.line, probe.column)
            self._probes.setdefault(place, []).append(probe.operands)
        stacks = (record.stacks[stack] for stack in span.tally(space).count)
        self._lines |= {(frame.file, frame.line) for stack in stacks for frame in stack.frames}
        if not record.is_thinned(span):
            peak, end = span.tally(space).peak_time, record.end_of(span)
            before = record.history.pieces(span.start, peak)
            early, late = joined(before[:8]), joined(before[-8:])
            after = joined(record.history.pieces(peak, end)[:8])[:_EVENTS]
            if sum(map(len, before)) > 2 * _EVENTS or len(before) > 8:
                self._add_up(record, early[:_EVENTS], space)
                early = late[-_EVENTS:]
            self._add_up(record, joined([early, after]), space)
            self._read_the_rest(record, span, space)

    def _read_the_rest(self, record: Record, span: Span, space: int) -> None:
        """Reads the events of lines that allocate much, but only between the stretches read."""
        tally = span.tally(space)
        wanted = {s for s, size in tally.allocated.items() if size * _SHARE > tally.peak}
        wanted = {s for s in wanted - self._stacks if record.stacks[s].owner.user}
        pieces = record.history.pieces(span.start, record.end_of(span)) if wanted else []
        left = _MOST_STRETCHES
        for index, piece in enumerate(pieces):
            while left and (unread := wanted - self._stacks):
                is_wanted = np.isin(piece["stack"], list(unread)) & (piece["space"] == space)
                if not len(found := np.flatnonzero(is_wanted & (piece["kind"] == ev.ALLOC))):
                    break
                rest = [piece[found[0] :], *pieces[index + 1 : index + 2]]
                self._add_up(record, joined([rows[:_EVENTS] for rows in rest])[:_EVENTS], space)
                left -= 1

    def _add_up(self, record: Record, events: ev.Rows, space: int) -> None:
        """Adds up the runs of expressions. A run is a stretch of events with it on their stacks."""
        events = events[(events["space"] == space) & (events["kind"] <= ev.FREE)]
        made = events[events["kind"] == ev.ALLOC]
        self._stacks.update(made["stack"].tolist())
        self.streams.update(0 if s in ev.DEFAULT_STREAMS else s for s in made["stream"].tolist())
        live = record.blocks.live()["serial"]
        alive = set(live[np.isin(live, made["serial"])].tolist()) - self._named
        running = defaultdict[Any, _Stretch](_Stretch)
        places: dict[int, dict[Any, Any]] = {-1: {}}  # each with the line that it has called
        for stack, serial, size in [*events[["stack", "serial", "size"]].tolist(), (-1, 0, 0)]:
            if stack not in places:
                frames = [f for f in record.stacks[stack].frames if f.user]
                called = [None, *((f.file, f.line) for f in frames)]
                places[stack] = {
                    (f.file, f.end_line, f.end_column, f.line, f.column): line
                    for f, line in zip(frames, called, strict=False)
                }
            for place in running.keys() - places[stack].keys():
                if (run := running.pop(place)).high:
                    costs = self._sites.setdefault(place[:3], {})
                    costs.setdefault(place[3:], Cost()).add(run, alive)
            for place, line in places[stack].items():
                running[place].add(serial, size, line)

    def key_of_a_run(self, key: Hashable, given: Any) -> Hashable:
        """Returns the key for a call on these very operands if it was tried, or else `key`."""
        own = with_operands(key, given) if key in self.undescribed else key
        return own if own in self.resolved else key

    def line_of(self, file: str, line: int) -> tuple[str, int]:
        """Returns where a recorded line is in the text that is interpreted."""
        return file, line

    def cost_at(self, frame: Activation, tree: Any) -> Cost | None:
        """Returns what the record shows an expression to have cost, if anything."""
        if not self.is_learning:
            return None
        found = self._sites.get((frame.text.source.file, tree.end_lineno, tree.end_col_offset), {})
        start = (tree.lineno, tree.col_offset)
        # Python puts the start of a call over several lines at its method's name.
        if start not in found and isinstance(tree, ast.Call):
            start = max((other for other in found if other > start), default=start)
        return found.get(start)

    def observed(self, visit: Visit, tree: ast.AST) -> list[Any]:
        """Returns what a name or an attribute was, each time that its statement was probed."""
        if isinstance(tree, ast.Attribute):
            owners = (x for x in self.observed(visit, tree.value) if type(x) is Object)
            return [owner.attributes.get(tree.attr) for owner in owners]
        place = (visit.text.source.file, visit.statement.lineno, visit.statement.col_offset)
        probes = self._probes.get(place, ()) if self.is_learning else ()
        if not isinstance(tree, ast.Name):
            return []
        return [probe.get(tree.id) for probe in probes] or self._arguments(visit.frame, tree.id)

    def _arguments(self, frame: Activation, name: str) -> list[Any]:
        """Returns what the probes in a function saw of a variable that keeps its one value."""
        function = frame.tree
        if not (self.is_learning and isinstance(function, ast.FunctionDef)):
            return []
        if name not in _set_once(function):
            return []
        file, own = (
            frame.text.source.file,
            (s for s in own_nodes(function) if isinstance(s, ast.stmt)),
        )
        probes = (p for s in own for p in self._probes.get((file, s.lineno, s.col_offset), ()))
        return [probe[name] for probe in probes if name in probe]

    def ask(
        self, visit: Visit, tree: ast.expr, callee: Any, args: list[Any], named: Variables
    ) -> None:
        """Reports a call that has no rule, so that a subclass may find out what it gives."""

    def is_unseen(self, visit: Visit) -> bool:
        """Whether no record could correct what is inferred of a statement."""
        return False

    def may_not_have_run(self, visit: Visit) -> bool:
        """Whether the run may have ended before a statement did."""
        return self.has_failed

    def was_alone(self, visit: Visit, name: str) -> bool:
        """Whether nothing but a top-level variable had its array when the visit's cell ended."""
        return False

    def corrections(self, frame: Activation, statement: ast.stmt) -> Variables:
        """Returns the variables that the record shows to differ from ours before a statement."""
        return {}

    def objection(self, visit: Visit) -> str:
        """Returns why no rewrite may rest on what was inferred of a statement, or "" if one may."""
        return ""

    def has_allocated(self, frame: Activation, block: list[ast.stmt]) -> bool:
        lines = range(block[0].lineno, (block[-1].end_lineno or 0) + 1) if block else ()
        return any((frame.text.source.file, line) in self._lines for line in lines)

    def learn_costs(self, graph: Graph) -> None:
        """Notes what unknown calls needed, and how much of each mask was true."""
        kinds = ("opaque", *PICKING)
        nodes = [n for n in graph.nodes if n.op in kinds and not n.visit.is_aside]
        counts = _runs(node for node in nodes if not self.is_unseen(node.visit))
        for node in sorted(nodes, key=lambda node: (self.is_unseen(node.visit), node.bulk)):
            key = origin(node.visit.frame, node.tree)
            cost = self.cost_at(node.visit.frame, node.tree)
            if node.op != "opaque" and self.is_unseen(node.visit):
                cost = None  # it is that of a run on other data
            if node.op in ("select", *FINDING) and node.inputs[0].size:
                self.shares[key] = self._share(node, cost.block if cost else 0)
                self.shares[maker(graph, node.inputs[-1].buffer)] = self.shares[key]
            elif node.op == "unique":
                count = NEVER
                if cost and not self.may_not_have_run(node.visit):
                    count = max(cost.kept, ev.LARGE) // node.inputs[0].dtype.itemsize
                self.distinct = max(self.distinct, count)
            elif cost:
                self.costs[key] = _of_one_run(cost, counts[node.tree])

    def _share(self, selection: Node, kept: int) -> float:
        if not kept and self.may_not_have_run(selection.visit):
            return 1
        x = selection.inputs[0]
        rank = 1 if selection.op == "flatnonzero" else x.ndim
        return min(kept / (8 * rank * x.size if selection.op in FINDING else x.nbytes), 1)

    def learn_workspaces(self, graph: Graph) -> None:
        """Notes what each kind of library call needed besides its result. Corrects the graph."""
        calls = [n for n in graph.nodes if n.work and n.op != "opaque" and not n.visit.is_aside]
        seen = sorted((n for n in calls if not self.is_unseen(n.visit)), key=lambda n: n.bulk)
        # Runs can have passed for one only if no other large block was made between them.
        makers = [node.tree for node in calls if node.allocated + node.workspace >= ev.LARGE]
        parted = set(makers) - {a for a, b in itertools.pairwise(makers) if a is b}
        largest = {node.tree: node for node in seen}
        counts = _runs(node for node in seen if node.tree not in parted)
        for node in sorted(largest.values(), key=lambda node: node.bulk):
            cost = self.cost_at(node.visit.frame, node.tree)
            if cost and node.bulk and not cost.callback:  # or the same text called the user's code
                self._learn_workspace(node, cost, counts[node.tree])
        for node in calls:
            self.correct(node)

    def _learn_workspace(self, node: Node, cost: Cost, count: int) -> None:
        kind, extra = kind_of(node), cost.high - node.allocated
        if cost.runs < count and extra >= (node.allocated or node.bulk):
            # Runs with no other event between them passed for one, with their results.
            extra = 0 if node.op in ELEMENTWISE else cost.high - max(cost.kept, 2 * node.allocated)
        elif self.library == "cupy" and node.op.startswith("fft."):
            plan = max(cost.kept - node.allocated, 0)
            extra -= plan
            if node.makes_plan:
                self.plans[kind] = self.plans[_transform_of(node)] = plan / node.bulk
        self.workspaces[kind] = extra / node.bulk if extra > _NOISE else 0.0
        if self.library == "cupy":
            self.steps[kind] = cost.steps
        is_exact = node.op in SORTING and abs(extra - node.workspace) * 200 < extra
        if is_exact or (node.workspace and max(extra, node.workspace) <= _NOISE):
            del self.workspaces[kind]  # the table is right, and knows other sizes

    def stay_under(self, graph: Graph, levels: list[int], peak: int) -> None:
        """Lowers any workspace that would take its node above the recorded peak."""
        calls = [node for node in graph.nodes if node.workspace and node.op != "opaque"]
        for node in calls:
            if (excess := levels[node.time] - peak) > _NOISE:
                share = max(node.workspace - node.plan - excess, 0) / node.bulk
                key = kind_of(node)
                self.workspaces[key] = min(self.workspaces.get(key, share), share)
        for node in calls:
            self.correct(node)

    def correct(self, node: Node) -> None:
        """Replaces the table's guess at a node's workspace with what calls of its kind needed."""
        kind = kind_of(node) if self.workspaces or self.steps else None
        node.steps = self.steps.get(kind, ())
        if (share := self.workspaces.get(kind)) is not None:
            node.plan = self._plan(node, kind)
            node.workspace = int(share * node.bulk) + node.plan
        elif kind and (wholes := [k for k in _kinds_if_whole(node) if k in self.workspaces]):
            # A strided operand needs no less than a contiguous one did.
            passing = max(node.workspace - node.plan, int(self.workspaces[wholes[0]] * node.bulk))
            node.plan = max(node.plan, self._plan(node, wholes[0]))
            node.workspace = passing + node.plan
        elif node.makes_plan and _transform_of(node) in self.plans:  # however it was called
            node.workspace += (plan := self._plan(node, kind)) - node.plan
            node.plan = plan

    def _plan(self, node: Node, kind: Hashable) -> int:
        if not node.makes_plan:
            return 0
        return int(self.plans.get(_transform_of(node), self.plans.get(kind, 0)) * node.bulk)
