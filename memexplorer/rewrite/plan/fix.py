"""A plan as the planner keeps it: edited texts, what they promise, and whether that was checked."""

import difflib
import functools
from collections.abc import Container
from dataclasses import dataclass, field

from ...core.operands import Source
from ...core.stacks import split_lines
from ..code.places import Place
from ..graph import Graph
from ..model.memory import Profile
from ..model.neighbours import Neighbours
from ..model.notebook import Notebook
from ..model.prices import Accepted, Loss, Prices
from ..model.unsized import Gap
from ..passes.change import Change
from .goal import Goal
from .obstacles import Obstacle
from .outcome import HARMLESS, PRICED, Outcome
from .state import State
from .step import Remedy, Step, steps_to


@dataclass(eq=False)
class Fix:
    """The changes that a search found, and the remedies that go with them."""

    state: State  # the texts with the changes
    goal: Goal
    notebook: Notebook | None  # None where no code was searched
    peak_before: int
    unexplained: int = 0  # the bytes of the recorded peak that the model lacks
    obstacles: list[Obstacle] = field(default_factory=list)  # why it goes no lower
    priced: dict[Prices, Change] = field(default_factory=dict)  # the choices that the search met
    is_finished: bool = True  # or the search was allowed too little work
    has_held_back: bool = False  # the search met changes that only a last resort may make
    outcome: Outcome | None = None
    too_slow: Place | None = None  # where timing took a step out of it
    remedies: list[Remedy] = field(default_factory=list)
    choices: list[Step] = field(default_factory=list)  # those that take no further search
    promised: int | None = None  # the peak after the remedies' edits
    gaps: list[Gap] = field(default_factory=list)  # the code that could not be sized
    neighbours: Neighbours = field(default_factory=Neighbours)
    unedited: State | None = None  # the code as it ran, where the search supposed deletions

    # For running the cells again.
    reruns: list[Source] = field(default_factory=list)  # unedited cells that must run too
    warning: str = ""  # what the user must know first

    # After a failure.
    room: int | None = None  # the bytes that a rerun which fits may take
    short: int = 0  # the bytes that one which does not fit lacks at best,
    free: int = 0  # and the bytes that are free for it
    unsized: str = ""  # the code whose needs are unknown
    advice: str = ""  # what the user could do by hand, where no step helps

    @property
    def start(self) -> State:
        return self.unedited or self.state.first

    @functools.cached_property
    def changes(self) -> list[Change]:
        return self.state.changes

    @property
    def is_empty(self) -> bool:
        return not (self.changes or self.remedies)

    @functools.cached_property
    def steps(self) -> list[Step]:
        found = steps_to(self.state, self.start.peak, self.saving)
        return [*(remedy.step for remedy in self.remedies), *found]

    @property
    def prices(self) -> Prices:
        """The prices of the choices that it has taken."""
        steps: list[Change | Step] = [*self.changes, *(remedy.step for remedy in self.remedies)]
        return tuple(dict.fromkeys(price for step in steps for price in step.prices))

    @property
    def untried_outcome(self) -> Outcome:
        """Its outcome, if it has no change that needs a trial."""
        return PRICED if self.prices else HARMLESS

    def untold_prices(self, warning: str) -> Prices:
        """Returns its prices, without that which a warning has told already."""
        return tuple(price for price in self.prices if price != Loss.TOLD_ELSEWHERE.of(warning))

    @property
    def peak_after(self) -> int:
        if self.promised is not None:
            return self.promised
        if not self.changes:
            return self.peak_before
        beside = self.unexplained + self.neighbours.guests.total()
        return min(self.state.peak + beside, self.peak_before)

    @property
    def saving(self) -> int:
        return self.peak_before - self.peak_after

    @functools.cached_property
    def floor(self) -> int:
        """The bytes of the results, which no edit can do without."""
        if self.notebook is None:
            return 0
        results = self.notebook.floor(self.start.profile)
        guests = self.neighbours.guests.total()
        return min(min(results, self.state.profile.kept) + guests, self.peak_after)

    def fits(self, budget: int | None) -> bool | None:
        """Whether it fits, or None if something that matters was not sized."""
        if self.short or (budget is not None and self.peak_after > budget):
            return False
        if self.room is not None and budget is None:
            return None if self.unsized else True
        if self.is_empty and self.neighbours.crowded(budget):
            return False
        return None if self.unsized or self.is_in_doubt(budget) else True

    def open_gaps(self, budget: int | None) -> list[Gap]:
        """Returns the gaps that could pass a budget. What has run is within its recorded peak."""
        most = self.peak_after + sum(gap.most or 0 for gap in self.gaps)
        is_covered = budget is None or min(most, self.peak_before) <= budget
        return [gap for gap in self.gaps if gap.most is None or not is_covered]

    def is_in_doubt(self, budget: int | None) -> bool:
        """Whether something that is not in `peak_after` could pass a budget."""
        others = self.neighbours
        return bool(self.open_gaps(budget) or others.unrecorded or others.crowded(budget))

    @functools.cached_property
    def edits(self) -> dict[Source, str]:
        """Each text's new version, with the line ends that it had; the cells in their order."""
        small = [pair for remedy in self.remedies for pair in remedy.edits.items()]
        found = sorted([*small, *self.state.edits.items()], key=lambda pair: pair[0].cell or 0)
        return {s: new.replace("\n", "\r\n") if "\r\n" in s.text else new for s, new in found}

    @property
    def files(self) -> list[Source]:
        """The files among the texts that it edits."""
        return [source for source in self.edits if source.is_file]

    @property
    def cell_edits(self) -> dict[Source, str]:
        return {source: new for source, new in self.edits.items() if not source.is_file}

    @property
    def callers(self) -> list[Source]:
        """The cells that run code of the files which it edits."""
        first = self.start.profile.graph.visits[:1] if self.files else []
        return [visit.text.source for visit in first]

    def diff_of(self, source: Source) -> list[str]:
        old, new = split_lines(source.text), split_lines(self.edits[source])
        return list(difflib.unified_diff(old, new, source.file, source.file, n=1, lineterm=""))

    @property
    def diff(self) -> str:
        return "\n".join(line for source in self.edits for line in self.diff_of(source))

    @functools.cached_property
    def removes(self) -> list[str]:
        """The user's top-level names that the cell no longer leaves defined."""
        before, after = (state.profile.graph.results for state in (self.start, self.state))
        named = set().union(*(change.removes for change in self.changes))
        return sorted(name for name in named if name in before and name not in after)

    @property
    def deletes(self) -> list[str]:
        """The variables that its remedies delete before the rerun."""
        return [name for remedy in self.remedies for name in remedy.deletes]

    @property
    def losses(self) -> list[str]:
        """The variables that it deletes for good."""
        lossy = (r for r in self.remedies if r.step.prices and not r.is_remade)
        return [name for remedy in lossy for name in remedy.deletes]

    @property
    def callees(self) -> frozenset[str]:
        """The user's functions that the new code relies on, and that must not be redefined."""
        return frozenset().union(*(change.callees for change in self.changes))

    def before(self, namespace: Container[str]) -> str:
        """Returns the code to run once, given the variables that there are now."""
        lines = []
        if stale := [n for n in dict.fromkeys([*self.deletes, *self.removes]) if n in namespace]:
            lines.append(f"del {', '.join(stale)}")
        if words := dict.fromkeys(word for remedy in self.remedies for word in remedy.releases):
            lines.append(f"%gpumem free {' '.join(words)}")
        return "\n".join([*lines, *(remedy.code for remedy in self.remedies if remedy.code)])


def unchanged(peak: int, remedies: list[Remedy], prices: Accepted = frozenset()) -> Fix:
    """Returns a fix in which no search has had a part."""
    return Fix(State(Profile(Graph())), Goal(prices=prices), None, peak, remedies=remedies)
