"""The search on a joined notebook. It supposes that each array goes after its last use."""

import ast
from collections.abc import Hashable, Iterator, Mapping

from ....core.operands import Source
from ...code.assertion import assertion
from ...code.emit import BlockedError
from ...code.text import MARK
from ...graph import Array, Graph, Node, Visit
from ...interpret.evidence import origin
from ...model.memory import Profile
from ...model.notebook import Notebook
from ...model.whole.lifetimes import Lifetimes
from ...model.whole.model import Model
from ...model.whole.recorded import cell_times
from ...passes import gathering, ordering, transforms
from ...passes.change import Change
from ...passes.site import Site, is_pure
from ..search import MOST_WORK, PASSES, SMALL_FIRST, Options, Search
from ..state import State
from . import parking, pooling, refusals

KEPT = "kept"  # among the banned changes, the kind for a name that must stay
OWN_PASSES = {each.KIND: each.changes for each in (ordering, gathering, parking, transforms)}
_WORK = 2 * MOST_WORK
_COSTLY = 100  # an unknown call that needs this share of the peak must keep its spelling


def kept_by(options: Options) -> frozenset[str]:
    return frozenset(name for kind, name in options.banned if kind == KEPT)


def at_best(graph: Graph, options: Options) -> Graph:
    Lifetimes(graph, kept_by(options)).suppose()
    return graph


class _CellSite(Site):
    """The user may edit an earlier cell, so its arrays are inputs like any others."""

    def _is_from_this_cell(self, visit: Visit, x: object) -> bool:
        own = (times for times in cell_times(self.profile.graph) if visit.start in times)
        return type(x) is Array and x.buffer.born >= next(own, range(visit.start, 0)).start

    def is_private(self, visit: Visit, path: str, x: Array) -> bool:
        return self._is_from_this_cell(visit, x) and super().is_private(visit, path, x)

    def owns(self, visit: Visit, name: str) -> bool:
        return self._is_from_this_cell(visit, visit.before.get(name)) and super().owns(visit, name)


class WholeSearch(Search):
    passes = PASSES | OWN_PASSES

    def __init__(
        self,
        model: Model,
        notebook: Notebook,
        options: Options,
        text: str | None,
        stuck: Mapping[Hashable, int],
    ) -> None:
        """It starts from `text`, where a choice has edited the notebook."""
        self._model, self._stuck = model, stuck
        if stuck:
            self.passes = self.passes | {parking.KIND: parking.among_all}
        start = Profile(at_best(self.burdened(text), options))
        super().__init__(model.entry, model.evidence, notebook, start, options, {}, _WORK)
        self.start.edits = {model.joined.source: text} if text else {}
        self._least = start.peak // _COSTLY
        self._unknown, self._costly = self._doubts(start.graph)

    def burdened(self, text: str | None) -> Graph:
        return pooling.burden(self._model.graph(text), self._stuck)

    def resume(self, earlier: State) -> State:
        """Going on from another search's result takes far less work than beginning again."""
        state = self.start
        for step in earlier.path:
            profile = Profile(self._graph(step.edits))
            state = State(profile, step.edits, state, step.change, step.place)
        found = [state]
        with self._spending(0.3):
            self._descend(state, SMALL_FIRST, found)
        return found[-1] if self._is_enough(found[-1]) else self.run()

    def _graph(self, edits: dict[Source, str]) -> Graph:
        text = edits[self._entry.source]
        try:
            self._model.joined.split(text)
        except BlockedError:
            return Graph()
        return at_best(self.burdened(text), self.options)

    def _effort(self, state: State) -> tuple[int, ...]:
        return parking.moved(state.profile.graph), state.size

    def _site(self, state: State, node: Node) -> Site:
        return _CellSite(**vars(super()._site(state, node)))

    def _doubts(self, graph: Graph) -> tuple[set[object], set[object]]:
        """What may fail or is not understood; and the unknown calls that take much memory."""
        nodes = [node for node in graph.nodes if node.op == "opaque"]
        steps = [node for node in nodes if isinstance(node.tree, ast.expr | ast.AugAssign)]
        costly = (node for node in nodes if node.allocated + node.workspace > self._least)
        return {*graph.doubts, *map(_kind, steps)}, {origin(n.visit.frame, n.tree) for n in costly}

    def _is_as_sure(self, graph: Graph) -> bool:
        """An edit may give `print` or a plot a name in place of an expression."""
        unknown, costly = self._doubts(graph)
        return unknown <= self._unknown and costly >= self._costly

    def _improve(
        self, state: State, mark: State, order: tuple[str, ...], depth: int
    ) -> State | None:
        kinds = [transforms.KIND, *(k for k in order if k not in OWN_PASSES), ordering.KIND]
        if state is not mark and state.change and state.change.kind == gathering.KIND:
            kinds = ["tile"]
        elif state is mark:
            kinds.insert(0 if order[0] == "tile" else len(kinds), gathering.KIND)
        found = super()._improve(state, mark, tuple(kinds), depth)
        if found or state is not mark or self.options.budget is None:
            return found
        return super()._improve(state, mark, (parking.KIND,), 0)  # it costs most time

    def _proposed(self, kind: str, site: Site) -> Iterator[Change]:
        for change in super()._proposed(kind, site):
            is_supposed = kind == "release" and change.removes and change.visits[0].parent is None
            is_wanted = not is_supposed and change.removes.isdisjoint(kept_by(self.options))
            is_refused = refusals.is_refused(self._model.joined, change, self.options.banned)
            if is_wanted and not is_refused and _with_its_marks(site, change):
                yield change


def _kind(node: Node) -> object:
    if isinstance(node.tree, ast.Call):
        return ast.unparse(node.tree.func)
    return "text" if isinstance(node.tree, ast.JoinedStr) else origin(node.visit.frame, node.tree)


def _with_its_marks(site: Site, change: Change) -> bool:
    """Code that takes the place of statements from several cells goes into the last of them."""
    marks = [line for line in change.old_code.split("\n") if MARK.fullmatch(line)]
    lines = change.code.split("\n")
    if [line for line in lines if MARK.fullmatch(line)] == marks and change.kind != "tile":
        return True
    if not marks:
        return True
    last = change.text.lines.index(marks[-1]) + 1
    earlier = [visit for visit in change.visits if visit.statement.lineno < last]
    if not all(node.writes or is_pure(node, earlier[0].start) for node in site.nodes(earlier)):
        return False
    kept = [
        line
        for above, line in zip(["", *lines], lines, strict=False)
        if not MARK.fullmatch(line) and not (MARK.fullmatch(above) and not line.strip())
    ]
    remark = "# What stood here has moved down, to save memory."
    guard = [assertion(change.guards, "", may_fold=False)] if change.guards else []
    change.code = "\n".join([*(f"{remark}\n{mark}\n" for mark in marks), *guard, *kept])
    change.guards = []
    return True
