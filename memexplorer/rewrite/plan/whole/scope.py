"""The scope of a whole notebook or script, from a fresh kernel."""

import ast
import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence

from ....core import spaces as sp
from ....core.operands import WORD, Source, Variables
from ....core.record import Record
from ....core.recorder import own_work
from ....diagnose.holders import look
from ....sources import probes
from ....sources import session as sessions
from ...code.emit import BlockedError
from ...code.places import Place
from ...code.text import Text
from ...graph import Graph, Node, Visit
from ...interpret.evidence import origin
from ...model import neighbours
from ...model.memory import Profile
from ...model.notebook import Notebook, written_by
from ...model.whole import staleness
from ...model.whole.cells import Cell, runs_in
from ...model.whole.joined import Joined
from ...model.whole.lifetimes import results_of
from ...model.whole.model import Model, space_of
from ...passes import precision
from ...passes.change import Change
from ...passes.site import Site
from ...verify import deviation, sizing
from ...verify.compare import MismatchError
from ...verify.private import UncheckedError
from ..fix import Fix
from ..goal import Goal
from ..kinds import NOTEBOOK_PASSES, PASSES
from ..outcome import HARMLESS, PRICED, Outcome, Progress, silently
from ..scope import MOST_WORK, Scope
from ..step import Step
from . import boundaries, planning, refusals
from .fix import Item, WholeFix

_COSTLY = 100  # an unknown call that needs this share of the peak must keep its spelling


class _Alone(Notebook):
    """A joined notebook has no other cells, and its searches keep nothing but its results."""

    def floor(self, profile: Profile) -> int:
        return profile.kept


class NotebookScope(Scope):
    """Its cells are joined into one text, and its peaks are absolute."""

    passes = PASSES | NOTEBOOK_PASSES
    site_type = boundaries.CellSite

    def __init__(self, record: Record, cells: list[Cell], *, is_script: bool = False) -> None:
        session = sessions.writing(record)
        assert session
        if not is_script:
            cells = staleness.marked(cells, runs_in(record, session.shell.history()))
            with sessions.reading(record):
                cells = staleness.with_old_files(record, cells)

        def describe(text: str) -> Variables:
            with session.books():
                namespace = session.shell.namespace()
                return probes.at_cell(record.stacks, Source("", text), namespace).globals

        self.joined = Joined(cells, describe, is_script=is_script)
        super().__init__(record, space_of(record, self.joined))
        now = describe("\n".join(cell.source.text for cell in cells if cell.span is None))
        others = neighbours.of_notebook((cell.span for cell in cells if cell.span), self.space)
        if self.space == sp.HOST:
            names = set(WORD.findall(self.joined.source.text))
            others.unrecorded = neighbours.on_the_host(names, session.shell.namespace())
            if not record.tracks_host:
                others.unrecorded.append("NumPy")
        self.model = Model(record, self.joined, self.space, now, look(session), others)
        self.model.learn(sizing.describer, sizing.Sizer)
        self.evidence = self.model.evidence
        files = self.model.files
        self._notebook = _Alone(record, self.model.entry, (), session.shell.namespace, files)
        self._notebook.written = written_by(cell.source.text for cell in cells)
        graph = self.model.graph()
        self.results = results_of(graph)
        least = max((buffer.size for buffer in graph.buffers), default=0) // 20
        with sessions.get().holding(), own_work():
            sizing.measure(session, self.evidence, list(self.model.not_run(graph)), least)

    def with_model(self, model: Model) -> "NotebookScope":
        """Returns a scope for another model of the same cells, in which nothing has been tried."""
        other = copy.copy(self)
        Scope.__init__(other, self.record, self.space)
        other.model, other.evidence = model, model.evidence
        return other

    @property
    def notebook(self) -> Notebook:
        return self._notebook

    def locate(self, text: Text, line: int) -> Place:
        return self.joined.locate(text, line)

    def graph(self, edits: dict[Source, str], goal: Goal) -> Graph:
        """The search supposes that each array goes after its last use; the `del`s come later."""
        try:
            self.joined.apart(edits)
        except BlockedError:
            return Graph()
        return planning.at_best(self, self.model.graph(edits), goal)

    def soundness(self, start: Profile) -> Callable[[Graph], bool]:
        """An edit may give `print` or a plot a name in place of an expression."""
        least = start.peak // _COSTLY
        unknown, costly = _unknown_in(start.graph), _costly_in(start.graph, least)
        return lambda graph: _unknown_in(graph) <= unknown and _costly_in(graph, least) >= costly

    def order(self, order: Sequence[str], opener: Change | None) -> Sequence[str]:
        if opener and opener.kind == "gather":  # it is of use only for a loop
            return ["tile"]
        kinds = ["members", "plans", *(kind for kind in order if kind in PASSES), "order"]
        if opener:
            return kinds
        return ["gather", *kinds] if order[0] == "tile" else [*kinds, "gather"]

    def may_edit(self, visit: Visit) -> bool:
        is_written = self.notebook.is_written(visit.text.source)
        return not is_written and self.model.may_edit(visit.text, visit.statement)

    def allows(self, site: Site, change: Change, goal: Goal) -> bool:
        if not self.may_edit(change.visits[0]):
            return False
        if not change.removes.isdisjoint(planning.kept_by(goal)):
            return False
        is_refused = refusals.is_refused(self.joined, change, goal.banned)
        return not is_refused and boundaries.fit_into_cells(site, change)

    def search(self, goal: Goal, most_work: int = MOST_WORK) -> Fix:
        if goal not in self._searched:
            single = self._single if precision.PRICE in goal.prices else None
            self._searched[goal] = planning.plan(self, self.model, goal, single and single[0])
        return self._searched[goal]

    @functools.cached_property
    def _single(self) -> tuple[Item, deviation.Deviation | None] | None:
        """The step to single precision, with its error; None if there is none that runs."""
        model, library = self.model, self.evidence.library
        if (text := precision.narrowed_notebook(model)) is None:
            return None
        try:
            with sessions.get().holding() as session, own_work():
                graphs = model.graph(), model.graph({self.joined.source: text})
                found = deviation.measure(session, library, self._notebook, *graphs)
        except MismatchError:
            return None
        except UncheckedError:
            found = None
        message = f"Work in single precision. {_in_words(found)}"
        return planning.chosen(model, text, precision.KIND, message, precision.PRICE), found

    def verify(self, fix: Fix, say: Progress = silently) -> Outcome:
        if fix.outcome and fix.outcome.ok:
            return fix.outcome
        needs_trials = fix.is_empty or any(change.computes for change in fix.changes)
        found = super().verify(fix, say) if needs_trials else HARMLESS
        if not found.ok:
            return found
        if precision.PRICE in fix.prices and self._single:
            error = self._single[1] and self._single[1].error
            found = dataclasses.replace(
                found, reason=PRICED.reason, max_error=error, is_compared=False, is_priced=True
            )
        if found.time_ratio and (found.culprit is None or fix.goal.budget is not None):
            found = dataclasses.replace(found, time_ratio=self._overall(fix, found.time_ratio))
        fix.outcome = found
        return found

    def _overall(self, fix: Fix, ratio: float) -> float:
        """Sets a ratio of modelled times against the time that the cells took, plots and all."""
        spans = (cell.span for cell in self.joined.cells if cell.span)
        seen = sum((span.end or span.start) - span.start for span in spans) / 1e9
        modelled = fix.start.profile.seconds
        return 1 + (ratio - 1) * modelled / max(seen, modelled, 1e-9)

    def choices(self, fix: Fix) -> list[Step]:
        assert isinstance(fix, WholeFix)
        found = [*super().choices(fix), *filter(None, [fix.unread])]
        is_open = precision.KIND in fix.goal.kinds and precision.PRICE not in fix.goal.prices
        is_open &= fix.peak_after * 20 >= fix.peak_before  # or half of it is not worth a search
        if is_open and precision.may_help(fix.last) and self._single:
            other = self.best(fix.goal.accepting([precision.PRICE]))
            if (saved := fix.peak_after - other.peak_after) * 10 >= fix.peak_after:
                found.append(dataclasses.replace(self._single[0].step, saved_bytes=saved))
        return sorted(found, key=lambda step: -step.saved_bytes)


def _unknown_in(graph: Graph) -> set[object]:
    """Returns what may fail or is not understood, with a call known only by its callee."""
    nodes = (node for node in graph.nodes if node.op == "opaque")
    steps = (node for node in nodes if isinstance(node.tree, ast.expr | ast.AugAssign))
    return {*graph.doubts, *map(_kind, steps)}


def _kind(node: Node) -> object:
    if isinstance(node.tree, ast.Call):
        return ast.unparse(node.tree.func)
    return "text" if isinstance(node.tree, ast.JoinedStr) else origin(node.visit.frame, node.tree)


def _costly_in(graph: Graph, least: int) -> set[object]:
    """Returns the steps that are not understood, and that take more than so many bytes."""
    nodes = (node for node in graph.nodes if node.op == "opaque")
    return {origin(n.visit.frame, n.tree) for n in nodes if n.allocated + n.workspace > least}


def _in_words(found: deviation.Deviation | None) -> str:
    if found is None:
        return "Its error could not be measured."
    if found.error >= 1:
        return f"In a small trial, no digit of `{found.name}` stayed the same."
    if not found.error:
        return "In a small trial, no result changed."
    return (
        f"In a small trial, `{found.name}` changed most, by {found.error:.0e} of its largest value."
    )
