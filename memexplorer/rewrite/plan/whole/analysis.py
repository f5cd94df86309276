"""The analysis of a whole notebook, and the planner for it."""

import dataclasses
import functools

from ....core import spaces as sp
from ....core.operands import WORD, Source, Variables
from ....core.record import Record
from ....core.recorder import own_work
from ....core.spans import Span
from ....diagnose.holders import look
from ....sources import probes
from ....sources import session as sessions
from ...code.places import Place
from ...code.text import Text
from ...interpret.escape import path_of
from ...interpret.evidence import Evidence
from ...interpret.flow import build
from ...model import neighbours
from ...model.memory import Profile
from ...model.notebook import Notebook
from ...model.whole import staleness
from ...model.whole.cells import Cell, runs_in
from ...model.whole.joined import Joined
from ...model.whole.model import Model, entry_of
from ...model.whole.recorded import cell_times
from ...passes import narrowing
from ...verify import precision, sizing
from ...verify.compare import MismatchError
from ...verify.private import UncheckedError
from ..analysis import Analysis
from ..fix import HARMLESS, PRICED, Fix, Outcome, Progress, Step
from ..search import MOST_WORK, PASSES, Options
from . import parking, planning
from .fix import Item, WholeFix
from .search import OWN_PASSES

KINDS = frozenset({*PASSES, *OWN_PASSES})


def space_of(joined: Joined) -> int:
    """Where a cell ran out of memory; or else the GPU that was or will be busiest; or the host."""
    spans = [cell.span for cell in joined.cells if cell.span]
    if failures := [failure for span in spans if span.error for failure in span.failures]:
        space = max(failures, key=lambda failure: failure.time).space
        return sp.card_of(space)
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
    for node in (graph.nodes[time] for times, is_over in pairs if not is_over for time in times):
        callee = path_of(node.visit.values.get(getattr(node.tree, "func", None)))
        if any(x.library == "cupy" for x in node.outputs) or callee.rpartition(".")[0] == "cupy":
            return True
    return False


class _Alone(Notebook):
    """A joined notebook has no other cells, and its searches keep nothing but its results."""

    def floor(self, profile: Profile) -> int:
        return profile.kept


class WholeAnalysis(Analysis):
    def __init__(self, record: Record, cells: list[Cell], *, is_script: bool = False) -> None:
        super().__init__(record, Span("the notebook", None, 0, 0))
        session = sessions.writing(record)
        assert session
        if not is_script:
            cells = staleness.marked(cells, runs_in(record, session.shell.history()))

        def describe(text: str) -> Variables:
            with session.books():
                namespace = session.shell.namespace()
                return probes.at_cell(record.stacks, Source("", text), namespace).globals

        self.joined = Joined(cells, describe, is_script=is_script)
        self.space = space_of(self.joined)
        now = describe("\n".join(cell.source.text for cell in cells if cell.span is None))
        others = neighbours.of_notebook((cell.span for cell in cells if cell.span), self.space)
        if self.space == sp.HOST:
            names = set(WORD.findall(self.joined.source.text))
            others.unrecorded = neighbours.on_the_host(names, session.shell.namespace())
            others.unrecorded += [] if record.tracks_host else ["NumPy"]
        self.model = Model(record, self.joined, self.space, now, look(session), others)
        self.span.study.entry = self.model.entry
        self._own = _Alone(record, self.model.entry, (), session.shell.namespace)
        graph = self.model.graph()
        least = max((buffer.size for buffer in graph.buffers), default=0) // 20
        with sessions.get().holding(), own_work():
            sizing.measure(session, self.model.evidence, list(self.model.not_run(graph)), least)

    @property
    def notebook(self) -> Notebook:
        return self._own

    def locate(self, text: Text, line: int) -> Place:
        return self.joined.locate(text, line)

    @functools.cached_property
    def _single(self) -> tuple[Item, precision.Deviation | None] | None:
        """The step to single precision, with its error; None if there is none that runs."""
        model, library = self.model, self.model.evidence.library
        if (text := narrowing.narrowed(model)) is None:
            return None
        try:
            with sessions.get().holding() as session, own_work():
                found = precision.measure(
                    session, library, self._own, model.graph(), model.graph(text)
                )
        except MismatchError:
            return None
        except UncheckedError:
            found = None
        message = f"Work in single precision. {_in_words(found)}"
        return planning.chosen(model, text, narrowing.KIND, message, narrowing.PRICE), found

    def search(self, options: Options, most_work: int = MOST_WORK) -> Fix:
        if (options, False) not in self._fixes:
            own = dataclasses.replace(options, only=self.joined.source)
            single = self._single if narrowing.PRICE in options.prices else None
            fix = planning.plan(self.model, self._own, own, self.faults, single and single[0])
            fix.options, self._fixes[options, False] = options, fix
        return self._fixes[options, False]

    def verify(self, fix: Fix, say: Progress = lambda _: None) -> Outcome:
        if fix.outcome and fix.outcome.ok:
            return fix.outcome
        if fix.is_empty or any(change.computes for change in fix.changes):
            outcome = super().verify(fix, say)
        else:
            outcome = HARMLESS
        if outcome.ok and narrowing.PRICE in fix.prices and self._single:
            error = self._single[1] and self._single[1].error
            outcome = dataclasses.replace(
                outcome, reason=PRICED.reason, max_error=error, is_compared=False
            )
        if outcome.ok and (outcome.culprit is None or fix.options.budget is not None):
            outcome = dataclasses.replace(outcome, time_ratio=self._time_ratio(fix, outcome))
        if outcome.ok:
            fix.outcome = outcome
        return outcome

    def _time_ratio(self, fix: Fix, outcome: Outcome) -> float | None:
        """Against the time that the cells took, plots and all. Moves to the host count too."""
        spans = (cell.span for cell in self.joined.cells if cell.span)
        seen = sum((span.end or span.start) - span.start for span in spans) / 1e9
        start, end = fix.start.profile, fix.state.profile
        moving = parking.seconds(max(parking.moved(end.graph) - parking.moved(start.graph), 0))
        if outcome.time_ratio is None and not moving:
            return None
        more = ((outcome.time_ratio or 1) - 1) * start.seconds + moving
        return 1 + more / max(seen, start.seconds, 1e-9)

    def choices(self, fix: Fix) -> list[Step]:
        assert isinstance(fix, WholeFix)
        found, prices = super().choices(fix), fix.options.prices
        if narrowing.PRICE not in prices and narrowing.may_help(fix.last) and self._single:
            other = self.best(dataclasses.replace(fix.options, prices=prices | {narrowing.PRICE}))
            if (saved := fix.peak_after - other.peak_after) * 10 >= fix.peak_after:
                found.append(dataclasses.replace(self._single[0].step, saved_bytes=saved))
        return sorted(found, key=lambda step: -step.saved_bytes)


def _in_words(found: precision.Deviation | None) -> str:
    if found is None:
        return "Its error could not be measured."
    if found.error >= 1:
        return f"In a small trial, no digit of `{found.name}` stayed the same."
    if not found.error:
        return "In a small trial, no result changed."
    return (
        f"In a small trial, `{found.name}` changed most, by {found.error:.0e} of its largest value."
    )
