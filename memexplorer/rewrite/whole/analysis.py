"""The analysis of a whole notebook, and the planner for it."""

import dataclasses

from ...core import events as ev
from ...core.operands import Source
from ...core.record import Record
from ...core.recorder import own_work
from ...core.spans import Span
from ...diagnose.holders import look
from ...sources import probes
from ...sources import session as sessions
from ..analysis import Analysis
from ..fix import HARMLESS, Fix, Outcome, Progress
from ..memory import Profile
from ..notebook import Notebook
from ..search import MOST_WORK, PASSES, Options
from ..verify import sizing
from . import planning
from .cells import Cell
from .joined import Joined
from .model import Model
from .search import OWN_PASSES

KINDS = frozenset({*PASSES, *OWN_PASSES})


def space_of(cells: list[Cell], record: Record) -> int:
    """Where an allocation failed; or else the GPU that was used most; or else the host."""
    spans = [cell.span for cell in cells if cell.span]
    if failures := [failure for span in spans for failure in span.failures]:
        return max(failures, key=lambda failure: failure.time).space
    peaks = [(t.peak, s) for span in spans for s, t in span.tallies.items() if ev.is_gpu(s)]
    is_meant = record.devices and any("cupy" in cell.source.text for cell in cells)
    return max((pair for pair in peaks if pair[0]), default=(0, ev.CUDA if is_meant else ev.HOST))[
        1
    ]


class _Alone(Notebook):
    """A joined notebook has no other cells, and its searches keep nothing but its results."""

    def floor(self, profile: Profile) -> int:
        return profile.kept


class WholeAnalysis(Analysis):
    def __init__(self, record: Record, cells: list[Cell], *, is_script: bool = False) -> None:
        self.joined, space = Joined(cells, is_script=is_script), space_of(cells, record)
        super().__init__(record, Span("the notebook", None, 0, 0))
        session, self.space = sessions.writing(record), space
        assert session
        with session.books():
            text = "\n".join(cell.source.text for cell in cells if cell.span is None)
            now = probes.at_cell(record.stacks, Source("", text), session.shell.namespace()).globals
        self.model = Model(record, self.joined, space, now, look(session))
        self.span.entry = self.model.entry
        self._own = _Alone(record, self.model.entry, (), session.shell.namespace)
        graph = self.model.graph()
        least = max((buffer.size for buffer in graph.buffers), default=0) // 20
        with sessions.get().holding(), own_work():
            sizing.measure(session, self.model.evidence, list(self.model.not_run(graph)), least)

    @property
    def notebook(self) -> Notebook:
        return self._own

    def search(self, options: Options, most_work: int = MOST_WORK) -> Fix:
        if (options, False) not in self._fixes:
            own = dataclasses.replace(options, only=self.joined.source)
            fix = planning.plan(self.model, self._own, own, self.faults)
            fix.options, self._fixes[options, False] = options, fix
        return self._fixes[options, False]

    def verify(self, fix: Fix, say: Progress = lambda _: None) -> Outcome:
        if not fix.is_empty and not any(change.computes for change in fix.changes):
            fix.outcome = HARMLESS
            return HARMLESS
        return super().verify(fix, say)
