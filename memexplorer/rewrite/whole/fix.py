"""A plan for a notebook: the changes that a search found, and the deletions that they need."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.operands import Source
from ..emit import Change
from ..fix import Fix, Step
from ..graph import Graph
from ..memory import Profile
from ..text import text_of
from .endings import applied
from .model import Model, cell_peaks

Key = tuple[str, str]


class Item(NamedTuple):
    """A step, with the keys that would ban it."""

    step: Step
    title: str  # of its cell
    keys: frozenset[Key]
    old: str  # the joined text before it,
    new: str = ""  # and after it, unless these changes give that
    changes: Sequence[Change] = ()


@dataclass(eq=False, kw_only=True)
class WholeFix(Fix):
    model: Model
    first: Profile  # of the notebook as it is
    last: Profile  # and with every step
    text: str | None = None
    items: list[Item] = field(default_factory=list)
    held: int = 0  # the most that the pool would hold, with its stuck blocks
    lowest: list[tuple[str, int]] = field(default_factory=list)  # what the floor is made of
    highest: str = ""  # the cell that keeps it from going lower,
    at_peak: list[tuple[str, int]] = field(default_factory=list)  # and what is live there
    unknown: list[str] = field(default_factory=list)  # the calls that could not be sized
    is_tight: bool = False  # it fits only if calls that have not run use the pool as guessed

    @property
    def is_empty(self) -> bool:
        return not self.items

    @property
    def peak_after(self) -> int:
        return self.last.peak

    def fits(self, budget: int | None) -> bool:
        return budget is None or self.held <= budget

    @property
    def is_sure(self) -> bool:
        return not (self.unknown or self.is_tight)

    @property
    def prices(self) -> list[str]:
        return list(dict.fromkeys(item.step.price for item in self.items if item.step.price))

    @functools.cached_property
    def floor(self) -> int:
        return min(sum(size for _, size in self.lowest), self.peak_after)

    @functools.cached_property
    def edits(self) -> dict[Source, str]:
        return self.model.joined.split(self.text) if self.text else {}

    @functools.cached_property
    def removes(self) -> list[str]:
        return sorted(self.first.graph.results.keys() - self.last.graph.results.keys())

    @functools.cached_property
    def steps(self) -> list[Step]:
        return [item.step for item in self.items]

    def texts_of(self, item: Item) -> dict[Source, tuple[str, str]]:
        """The cells that one step edits, before it and after."""
        joined = self.model.joined
        new = item.new or applied(text_of(joined.source, item.old), item.changes)
        before, after = joined.split(item.old), joined.split(new)
        pairs = {s: (before.get(s, s.text), after.get(s, s.text)) for s in before | after}
        return {source: pair for source, pair in pairs.items() if pair[0] != pair[1]}

    def peaks(self) -> list[tuple[Source, int, int]]:
        """For each cell, the most that is live before the plan and with it."""
        sources = (cell.source for cell in self.model.joined.cells)
        return list(zip(sources, cell_peaks(self.first), cell_peaks(self.last), strict=False))


def holders(graph: Graph, time: int) -> list[tuple[str, int]]:
    """What is live at a node, by name and largest first."""
    sizes: dict[str, int] = {}
    for buffer in (b for b in graph.buffers if b.size and b.born <= time <= b.last):
        names = (f"`{hold.name}`" for hold in buffer.holds if hold.start <= time <= hold.end)
        name = next(names, "temporaries" if buffer.last < len(graph.nodes) else "other arrays")
        sizes[name] = sizes.get(name, 0) + buffer.size * buffer.copies
    node = graph.nodes[time]
    sizes["FFT plans"] = sum(n.plan for n in graph.nodes[: time + 1] if n.plan_end >= time)
    sizes["a library's workspace"] = node.workspace - node.plan
    return sorted(((name, size) for name, size in sizes.items() if size), key=lambda p: -p[1])
