"""What a plan is asked to reach, and what it may use to get there."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from ...core.operands import Source
from ..graph import Visit
from ..model.lifetimes import Ending, Lifetimes
from ..model.prices import UNREAD, Accepted, Price
from ..passes.change import Change
from ..passes.tile.sizing import is_tiled
from .kinds import ALL

Key = tuple[str, str]  # a kind of change, and the code that it replaces


def key_of(change: Change) -> Key:
    """Names a change, whatever its new code and wherever other changes have moved it."""
    return change.kind, change.old_code


@dataclass(frozen=True)
class Goal:
    """A peak to stay within, or without a budget the lowest that is worth its edits."""

    budget: int | None = None
    kinds: frozenset[str] = ALL
    prices: Accepted = frozenset()  # those that the user accepts
    only: Source | None = None  # the one text that may be edited
    is_thorough: bool = False  # high points below the peak are lowered too
    is_last_resort: bool = False  # to meet the budget, edits may be uneven, or loop in timed code

    # What the user has refused, and what trials have shown.
    banned: frozenset[Key] = frozenset()
    slow: frozenset[Key] = frozenset()  # banned too, unless time is an accepted price
    inexact: frozenset[Key] = frozenset()  # they rounded differently, so they are choices
    has_short_tiles: bool = False  # as without a budget, since longer ones rounded differently
    fewest_rows: tuple[tuple[int, int], ...] = ()  # for an axis's length: of a tile that is quick

    @property
    def may_drop_products(self) -> bool:
        """Whether a top-level array may go although nothing has read it."""
        return self.budget is not None or UNREAD in self.prices

    def accepting(self, prices: Iterable[Price]) -> "Goal":
        return dataclasses.replace(self, prices=self.prices.union(prices))

    def endings(self, lifetimes: Lifetimes, height: int, changes: list[Change]) -> list[Ending]:
        """Returns where to delete, for a height. Without a budget, few lines count for more."""
        if self.budget is not None or self.is_thorough:
            return lifetimes.fewest(height)
        has_tiles = any(change.tile for change in changes)

        def saves_a_tile(visit: Visit) -> bool:
            return bool(has_tiles and visit.parent and is_tiled(visit.parent))

        return lifetimes.fewest(height, saves_a_tile, gathers=True)

    def height_for(self, peak: int, before: int) -> int:
        """Returns the level to which deletions must bring a peak that they could bring so low.

        Where it cannot fit, the last few percent are not worth further lines, nor is 1% of the
        peak `before` any edit.
        """
        if self.budget is not None and peak <= self.budget:
            return self.budget
        return 0 if self.is_thorough else peak + max(peak // 50, before // 100)

    def is_met_by(self, peak: int) -> bool:
        """Whether there is a budget, and this peak is within it."""
        return self.budget is not None and peak <= self.budget
