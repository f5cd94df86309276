"""A plan for a notebook: the changes that a search found, and the deletions that they need."""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ....core.operands import Source
from ....core.sizes import MIB, rough_time
from ...code.text import Text
from ...graph import outermost
from ...model.members import paths
from ...model.memory import Profile
from ...model.prices import Prices
from ...model.unsized import Gap
from ...model.whole.floor import Parts, total
from ...model.whole.model import Model
from ...passes.change import Change
from ...passes.endings import applied_to_each
from ..fix import Fix
from ..goal import Key
from ..step import Step

SPILL = "spill"  # the kind of the step that turns spilling on


class Item(NamedTuple):
    """A step of a notebook's plan, with what its box and its diff need."""

    step: Step
    source: Source  # its cell or file
    keys: frozenset[Key]  # that would ban it
    old: Text  # the joined text, or the file, before it
    new: str = ""  # the same after it; if empty, `changes` give that
    changes: Sequence[Change] = ()


class SpillNeed(NamedTuple):
    """What spilling has to make up for, once the edits are made."""

    size: int  # the sized bytes that pass the budget; there are none where the edits may fit
    room: int  # what the host can take
    seconds: float  # the likely cost
    is_recorded: bool  # that cost comes from a run that spilled, and not from the model
    is_bounded: bool  # all the code was sized, and at worst the host has room
    is_contested: bool  # another library asks for memory while the card is full

    @property
    def cost(self) -> str:
        """The time that it takes and what that figure rests on, as its step's message has it."""
        basis = "going by the run that spilled" if self.is_recorded else "a rough estimate"
        return f"{rough_time(self.seconds)} ({basis})"


class NoSpill(enum.Enum):
    """Why a plan that could do with spilling has none."""

    HOST = enum.auto()
    ALLOCATOR = enum.auto()
    SHARING = enum.auto()
    TURNED_OFF = enum.auto()
    OTHER_LIBRARIES = enum.auto()
    NO_PLACE = enum.auto()


@dataclass(eq=False, kw_only=True)
class WholeFix(Fix):
    """A notebook's plan. `state` has only what the search found, and `items` has every step."""

    model: Model
    first: Profile  # of the notebook as it is
    last: Profile  # of the notebook with every step
    texts: dict[Source, str] = field(default_factory=dict)  # the joined text and files, so edited
    items: list[Item] = field(default_factory=list)
    unread: Step | None = None  # the choice to delete arrays that nothing has read
    held: int = 0  # the most that the pool would hold, with its stuck blocks
    lowest: Parts = field(default_factory=list)  # what the floor is made of
    highest: str = ""  # the title of the cell with the planned peak
    at_peak: Parts = field(default_factory=list)  # what is live at that peak
    is_tight: bool = False  # it fits only if the pool is used just as in the model
    masks: list[Gap] = field(default_factory=list)  # that have not run, and may pick less than all
    spill: SpillNeed | None = None  # by its last step, or by a line that the notebook has already
    no_spill: NoSpill | None = None
    host_room: int = 0  # the bytes that the host can take, if they are too few

    @property
    def is_empty(self) -> bool:
        return not self.items

    @property
    def has_edits(self) -> bool:
        """Whether it has a step besides spilling."""
        return any(item.step.kind != SPILL for item in self.items)

    @property
    def peak_after(self) -> int:
        return max(after for *_, after in self.peaks())

    def is_within(self, budget: int) -> bool:
        """Whether all that was sized stays within a budget."""
        return max(self.held, self.peak_after) <= budget

    def fits(self, budget: int | None) -> bool | None:
        if self.spill is None:
            return self.edits_fit(budget)
        return True if self.spill.is_bounded and not self.spill.is_contested else None

    def edits_fit(self, budget: int | None) -> bool | None:
        """Whether it fits without spilling."""
        if budget is not None and not self.is_within(budget):
            return None if self.masks else False
        return super().fits(budget)

    def open_gaps(self, budget: int | None) -> list[Gap]:
        return self.gaps

    def is_in_doubt(self, budget: int | None) -> bool:
        is_crowded = budget is not None and self.held + self.neighbours.reserved > budget
        return self.is_tight or self.is_blank or is_crowded or super().is_in_doubt(budget)

    @property
    def is_blank(self) -> bool:
        """Whether no array has been seen yet, in the record or in the code."""
        has_arrays = any(node.allocated for node in self.first.graph.nodes)
        return not has_arrays and self.peak_before < MIB

    @property
    def prices(self) -> Prices:
        return tuple(dict.fromkeys(price for item in self.items for price in item.step.prices))

    @functools.cached_property
    def floor(self) -> int:
        return min(total(self.lowest), self.peak_after)

    @functools.cached_property
    def edits(self) -> dict[Source, str]:
        return self.model.joined.apart(self.texts)

    @property
    def callers(self) -> list[Source]:
        files, cell_of = self.files, self.model.evidence.cell_of
        inside = (v for v in self.first.graph.visits if v.frame.locals is not v.frame.globals)
        tops = {outermost(visit).statement for visit in inside if visit.text.source in files}
        return [self.model.joined.cell_at(i).source for i in sorted(set(map(cell_of, tops)))]

    @functools.cached_property
    def removes(self) -> list[str]:
        """The variables that are gone at the end, and the arrays gone from those that stay."""
        before, after = self.first.graph.results, self.last.graph.results
        staying = paths({name: before[name] for name in before.keys() & after.keys()})
        has_members = any(change.kind == "members" for change in self.changes)
        inside = staying.keys() - paths(after).keys() if has_members else ()
        return sorted([*before.keys() - after.keys(), *inside])

    @functools.cached_property
    def steps(self) -> list[Step]:
        return [item.step for item in self.items]

    def texts_of(self, item: Item) -> dict[Source, tuple[str, str]]:
        """Returns the cells or the file that a step edits, each with its text before and after."""
        joined = self.model.joined
        texts = [item.old, *(change.text for change in item.changes)]
        before = joined.apart({text.source: text.text for text in texts})
        after = joined.apart(applied_to_each(item.changes) or {item.old.source: item.new})
        pairs = {s: (before.get(s, s.text), after.get(s, s.text)) for s in before | after}
        return {source: pair for source, pair in pairs.items() if pair[0] != pair[1]}

    def peaks(self) -> list[tuple[Source, int, int]]:
        """Returns each cell, with the most that is live in it before the plan and with it."""
        sources = (cell.source for cell in self.model.joined.cells)
        before, after = (self.model.peaks(self.first, each) for each in (self.first, self.last))
        return list(zip(sources, before, after, strict=False))
