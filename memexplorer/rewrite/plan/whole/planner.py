"""The planner for a whole notebook or script."""

import dataclasses

from ....core.record import Record
from ....sources import session as sessions
from ...model.prices import Accepted
from ...model.whole.cells import Cell
from ..fix import Fix
from ..goal import Goal
from ..outcome import Outcome, Progress, silently
from ..planner import Planner
from ..step import Step
from . import spilling
from .again import again_for
from .fix import SPILL, WholeFix
from .scope import NotebookScope

_FREE = "%gpumem free traceback fft garbage pinned cache"


class WholePlanner(Planner):
    """Its plans have the checked edits, and spilling for what those leave."""

    def __init__(self, scope: NotebookScope, goal: Goal, commands: spilling.Commands = ()) -> None:
        self.record, self.scope, self.goal, self.commands = scope.record, scope, goal, commands

    def fix(self, prices: Accepted = frozenset(), say: Progress = silently) -> WholeFix:
        banned = self.goal.banned - {spilling.KEY}  # the search is the same either way
        fix = self.scope.checked(dataclasses.replace(self.goal, prices=prices, banned=banned), say)
        assert isinstance(fix, WholeFix)
        if session := sessions.writing(self.record):
            covered = spilling.covered(fix, session, self.commands)
            may_spill = SPILL in self.goal.kinds and spilling.KEY not in self.goal.banned
            if may_spill or covered.items == fix.items:
                fix = covered
        if not (fix.is_empty or self.scope.joined.is_script):
            again = again_for(fix)
            fix.reruns, fix.warning = again.cells, again.warning
        return fix

    def verify(self, fix: Fix, say: Progress = silently) -> Outcome:
        return self.scope.verify(fix, say)

    def choices(self, fix: Fix) -> list[Step]:
        """There are none where the edits fit without them."""
        assert isinstance(fix, WholeFix)
        is_within = self.goal.budget is not None and fix.edits_fit(self.goal.budget) is not False
        return [] if is_within else self.scope.choices(fix)

    def before(self, fix: Fix) -> str:
        """Returns what makes room in this kernel for the cells that run again. It loses nothing."""
        assert isinstance(fix, WholeFix)
        session = sessions.writing(self.record)
        if fix.is_empty or session is None or self.scope.joined.is_script:
            return ""
        lines = [_FREE, "%gpumem spill on"] if fix.spill else [_FREE]
        if names := [name for name in again_for(fix).remade if name in session.shell.namespace()]:
            lines.insert(0, f"del {', '.join(names)}")
        return "\n".join(lines)


def of_cells(
    record: Record,
    cells: list[Cell],
    goal: Goal,
    *,
    is_script: bool = False,
    commands: spilling.Commands | None = None,
) -> WholePlanner:
    """`commands` are those of the editor, where the cells come from there."""
    if not cells:
        raise ValueError("no cell has run yet; a script is planned by `memexplorer run --plan`")
    if commands is None:
        session = sessions.writing(record)
        commands = spilling.commands_in_history(cells, session.shell.history() if session else ())
    return WholePlanner(NotebookScope(record, cells, is_script=is_script), goal, commands)
