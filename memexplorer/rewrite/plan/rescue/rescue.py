"""The planner for a failed cell. It keeps what has been worked out while that holds."""

from ....core.sizes import MIB
from ....diagnose.holders import collector_off, look
from ....diagnose.out_of_memory import PostMortem, examine
from ....sources import session as sessions
from ..analysis import Analysis
from ..fix import Fix, Outcome, Progress, Step
from ..planner import Planner, Prices, silently
from ..search import MOST_WORK, TIME
from .solver import Solution, Solver


class Rescue(Planner):
    """What it works out holds until another cell runs, or memory changes."""

    def __init__(self, analysis: Analysis, case: PostMortem) -> None:
        super().__init__(analysis.record, analysis)
        self._analysis, self.case = analysis, case
        self._state = self._present()
        self._draft: Solution | None = None
        self._solution: Solution | None = None

    def _present(self) -> object:
        with sessions.reading(self.record):
            live = self.record.live[self.case.failure.space] // MIB
            latest = self.record.spans[-1].cell if self.record.spans else None
        notebook = self._analysis.span.study.entry and self._analysis.notebook
        return live, latest, notebook, self._analysis.editor

    def draft(self) -> Solution:
        """For the card: what can be told at once, with no check and no trial."""
        if self._draft is None:
            with collector_off():
                self._draft = Solver(self._analysis, self.case, is_draft=True).solve()
        return self._draft

    def _solved(self, say: Progress) -> Solution:
        state, session = self._present(), sessions.writing(self.record)
        is_cut_short = self._solution is None and not self.case.now.complete
        if session and (state != self._state or is_cut_short):
            self.case = examine(look(session), self._analysis.span)
            self._state, self._solution = state, None
        if self._solution is None:
            with collector_off():
                self._solution = Solver(self._analysis, self.case).solve(say)
        return self._solution

    def preview(self, most_work: int = MOST_WORK) -> Fix:
        return self.fix() if most_work >= MOST_WORK else self.draft().fix

    def fix(self, prices: Prices = frozenset(), say: Progress = silently) -> Fix:
        solution = self._solved(say)
        with collector_off():
            return solution.taking(prices - {TIME}, say)

    def choices(self, fix: Fix) -> list[Step]:
        own = (each for each in (self._draft, self._solution) if each and each.fix is fix)
        return [offer.step for each in own for offer in each.offers]

    def verify(self, fix: Fix, say: Progress = silently) -> Outcome:
        now = self.fix(fix.options.prices, say)
        deleted = [{name for r in each.remedies for name in r.deletes} for each in (fix, now)]
        if not deleted[0] <= deleted[1] and self._is_live(deleted[0] - deleted[1]):
            return Outcome(False, "cells that ran since then read what it deletes; ask again")
        if fix.changes and now.edits == fix.edits and now.outcome:
            return now.outcome
        return super().verify(fix, say)

    def _is_live(self, names: set[str]) -> bool:
        session = sessions.writing(self.record)
        return bool(session and not names.isdisjoint(session.shell.namespace()))
