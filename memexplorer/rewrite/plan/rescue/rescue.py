"""The planner for a cell that ran out of memory."""

import functools

from ....core.sizes import MIB
from ....diagnose.holders import collector_off, look
from ....diagnose.out_of_memory import PostMortem, examine
from ....sources import session as sessions
from ...model.prices import TIME, Accepted
from ..cell import CellScope
from ..fix import Fix
from ..goal import Goal
from ..outcome import Outcome, Progress, silently
from ..planner import CellPlanner
from ..scope import MOST_WORK
from .solver import Solver


class Rescue(CellPlanner):
    """Plans the rerun of a failed cell. It keeps its plan until a cell runs or memory changes."""

    def __init__(self, scope: CellScope, case: PostMortem, goal: Goal) -> None:
        super().__init__(scope.record, scope)
        self.case, self._goal = case, goal
        self._state = self._present()
        self._solver: Solver | None = None

    def _present(self) -> object:
        """Returns a summary of the kernel, which changes when a plan may be out of date."""
        with sessions.reading(self.record):
            live = self.record.live[self.case.failure.space] // MIB
            latest = self.record.spans[-1].cell if self.record.spans else None
        notebook = self.scope.span.study.entry and self.scope.notebook
        return live, latest, notebook, self.scope.editor

    @functools.cached_property
    def draft(self) -> Solver:
        """What a card can tell at once, with no check and no trial."""
        with collector_off():
            return Solver(self.scope, self.case, self._goal, is_draft=True).solve()

    def preview(self, most_work: int = MOST_WORK) -> Fix:
        return self.fix() if most_work >= MOST_WORK else self.draft.fix

    def fix(self, prices: Accepted = frozenset(), say: Progress = silently) -> Fix:
        state, session = self._present(), sessions.writing(self.record)
        is_cut_short = self._solver is None and not self.case.now.complete
        if session and (state != self._state or is_cut_short):
            self.case = examine(look(session), self.scope.span)
            self._state, self._solver = state, None
        with collector_off():
            self._solver = self._solver or Solver(self.scope, self.case, self._goal).solve(say)
            return self._solver.taking(prices - {TIME}, say)

    def verify(self, fix: Fix, say: Progress = silently) -> Outcome:
        now = self.fix(fix.goal.prices, say)
        session, needed = sessions.writing(self.record), set(fix.deletes) - set(now.deletes)
        if session and not needed.isdisjoint(session.shell.namespace()):
            return Outcome(False, "cells that ran since then read what it deletes; ask again")
        if fix.changes and now.edits == fix.edits and now.outcome:
            return now.outcome
        return super().verify(fix, say)
