"""The planner for a whole notebook or script."""

from ...core.record import Record
from ...sources import session as sessions
from ..cures.history import FULL_WORK, History
from ..cures.planner import Prices, Rewriting, silently
from ..fix import Fix, Outcome, Progress, Step
from ..search import Options
from .again import Again, again_for
from .analysis import KINDS, WholeAnalysis
from .cells import Cell
from .fix import Key, WholeFix

_FREE = "%gpumem free traceback fft garbage pinned cache"


class WholePlanner(Rewriting):
    """`banned` has the keys of the steps that the user does not want."""

    def __init__(
        self, analysis: WholeAnalysis, budget: int | None, banned: frozenset[Key] = frozenset()
    ) -> None:
        super().__init__(analysis, Options(budget, KINDS, banned=banned))
        self.whole, self.budget = analysis, budget

    def fix(self, prices: Prices = frozenset(), say: Progress = silently) -> WholeFix:
        found = super().fix(prices, say)
        assert isinstance(found, WholeFix)
        return found

    def verify(self, fix: Fix, say: Progress = silently) -> Outcome:
        return self.whole.verify(fix, say)

    def choices(self, fix: Fix) -> list[Step]:
        """There are none where it fits without them."""
        is_within = self.budget is not None and fix.fits(self.budget) is not False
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
        return f"del {', '.join(names)}\n" * bool(names) + _FREE

    def _again(self, fix: WholeFix) -> Again:
        return again_for(History(self.record), fix, self.budget)


def of_cells(
    record: Record, cells: list[Cell], budget: int | None, *, is_script: bool = False
) -> WholePlanner:
    if not cells:
        raise ValueError("no cell has run yet; a script is planned by `memexplorer run --plan`")
    return WholePlanner(WholeAnalysis(record, cells, is_script=is_script), budget)
