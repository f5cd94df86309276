"""The planner for a whole notebook or script."""

from collections.abc import Container

from ...core.record import Record
from ...sources import session as sessions
from ..build.machine import buffers_in
from ..cures.planner import Prices, Rewriting, silently
from ..fix import Fix, Outcome, Progress, Step
from ..liveness import taken_by
from ..search import Options
from ..text import text_of
from .analysis import KINDS, WholeAnalysis
from .cells import Cell
from .fix import Key, WholeFix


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
        return [] if self.budget is not None and fix.fits(self.budget) else super().choices(fix)

    def before(self, fix: Fix) -> str:
        """What makes this kernel as good as a fresh one."""
        session = sessions.writing(self.record)
        if fix.is_empty or session is None or self.whole.joined.is_script:
            return ""
        assert isinstance(fix, WholeFix)
        names = self._remade(fix, session.shell.namespace())
        return f"del {', '.join(names)}\n" * bool(names) + "%gpumem free all"

    def _remade(self, fix: WholeFix, namespace: Container[str]) -> list[str]:
        """The smallest count too, since they may pin large blocks."""
        given = taken_by(text_of(self.whole.joined.source, None).tree.body)
        return [
            name
            for name, value in fix.first.graph.results.items()
            if name in namespace
            and name not in given
            and any(buffer.size for buffer in buffers_in(value))
        ]


def of_cells(
    record: Record, cells: list[Cell], budget: int | None, *, is_script: bool = False
) -> WholePlanner:
    if not cells:
        raise ValueError("no cell has run yet; a script is planned by `memexplorer run --plan`")
    return WholePlanner(WholeAnalysis(record, cells, is_script=is_script), budget)
