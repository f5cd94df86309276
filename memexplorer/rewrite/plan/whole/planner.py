"""The planner for a whole notebook or script."""

import dataclasses

from ....core.record import Record
from ....sources import session as sessions
from ...model.runs.history import FULL_WORK, RunHistory
from ...model.whole.cells import Cell
from ..fix import Fix, Outcome, Progress, Step
from ..planner import Prices, Rewriting, silently
from ..search import Options
from . import parking, spilling
from .again import Again, again_for
from .analysis import KINDS, WholeAnalysis
from .fix import Key, WholeFix

_FREE = "%gpumem free traceback fft garbage pinned cache"


class WholePlanner(Rewriting):
    """`banned` has the keys of the steps that the user does not want."""

    def __init__(
        self,
        analysis: WholeAnalysis,
        budget: int | None,
        banned: frozenset[Key] = frozenset(),
        commands: spilling.Commands = (),
    ) -> None:
        super().__init__(analysis, Options(budget, KINDS, banned=banned - {spilling.KEY}))
        self.whole, self.budget, self.commands = analysis, budget, commands
        self._may_spill = spilling.KEY not in banned

    def fix(self, prices: Prices = frozenset(), say: Progress = silently) -> WholeFix:
        found = self._covered(KINDS, prices, say)
        is_parking = any(step.kind == parking.KIND for step in found.steps)
        if found.spill and is_parking and not found.is_within(self.budget or 0):
            # Spilling moves an idle array by itself, so those lines would serve nothing.
            plain = self._covered(KINDS - {parking.KIND}, prices, say)
            found = plain if plain.spill else found
        self.started(found)
        return found

    def _covered(self, kinds: frozenset[str], prices: Prices, say: Progress) -> WholeFix:
        """The checked edits, and spilling for what they leave."""
        options = dataclasses.replace(self._options, kinds=kinds, prices=prices)
        edits, session = self.whole.checked(options, say), sessions.writing(self.record)
        assert isinstance(edits, WholeFix)
        if session is None:
            return edits
        found = spilling.covered(edits, session, self.commands)
        return found if self._may_spill or found.items == edits.items else edits

    def verify(self, fix: Fix, say: Progress = silently) -> Outcome:
        return self.whole.verify(fix, say)

    def choices(self, fix: Fix) -> list[Step]:
        """There are none where the edits fit without them."""
        assert isinstance(fix, WholeFix)
        is_within = self.budget is not None and fix.edits_fit(self.budget) is not False
        return [] if is_within else super().choices(fix)

    def started(self, fix: Fix, most_work: int = FULL_WORK) -> Fix:
        assert isinstance(fix, WholeFix)
        if not (fix.is_empty or self.whole.joined.is_script):
            again = self._again(fix)
            fix.reruns, fix.warning = again.cells, again.warning
        return fix

    def before(self, fix: Fix) -> str:
        """What makes room in this kernel for the cells that run again. It loses nothing."""
        assert isinstance(fix, WholeFix)
        session = sessions.writing(self.record)
        if fix.is_empty or session is None or self.whole.joined.is_script:
            return ""
        names = [name for name in self._again(fix).remade if name in session.shell.namespace()]
        freeing = f"del {', '.join(names)}\n" * bool(names) + _FREE
        return f"{freeing}\n%gpumem spill on" if fix.spill else freeing

    def _again(self, fix: WholeFix) -> Again:
        return again_for(RunHistory(self.record), fix, self.budget)


def of_cells(
    record: Record,
    cells: list[Cell],
    budget: int | None,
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
    analysis = WholeAnalysis(record, cells, is_script=is_script)
    return WholePlanner(analysis, budget, commands=commands)
