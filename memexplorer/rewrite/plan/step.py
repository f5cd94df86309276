"""The steps of a plan, as the user sees them."""

from dataclasses import dataclass, field, replace

from ...core.operands import Source
from ..code.places import Locator, place_in
from ..model.memory import Profile
from ..model.prices import Prices, in_words
from ..passes.change import Change
from .kinds import shown_as
from .state import State

RESTART = "restart"  # the kind of the step that says where a rerun starts


@dataclass(frozen=True)
class Step:
    """One change in a plan. `line` is in the text as it ran. A choice has a `price`."""

    kind: str
    cell: int | None
    line: int
    message: str
    saved_bytes: int
    prices: Prices = field(default=(), repr=False)

    @property
    def price(self) -> str:
        return in_words(self.prices)

    def as_a_choice(self) -> "Step":
        """Returns the step with its price in its message. A rerun's warning comes first."""
        words = (self.price, self.message) if self.kind == RESTART else (self.message, self.price)
        return replace(self, message=" ".join(filter(None, words)))


@dataclass(frozen=True)
class Remedy:
    """A step that no search finds: something to run once before the rerun, or a small edit."""

    step: Step
    deletes: tuple[str, ...] = ()  # variables
    is_remade: bool = False  # another cell makes those again, before the rerun
    releases: tuple[str, ...] = ()  # words for `%gpumem free`
    code: str = ""  # to run once
    edits: dict[Source, str] = field(default_factory=dict)
    likeness: dict[Source, str] = field(default_factory=dict)  # edits that the model can follow
    resized: dict[int, int] = field(default_factory=dict)  # new sizes of blocks, by serial
    returning: tuple[int, ...] = ()  # blocks that it frees, and that the rerun makes again
    trial: tuple[Change, Profile] | None = None  # its edit, and the model that a check starts from
    profile: Profile | None = None  # of the cell with it, where it changes what the cell needs


def step_of(change: Change, saved: int, locate: Locator = place_in) -> Step:
    source, line = locate(change.text, change.statements[0].lineno)
    kind = shown_as(change.kind)
    return Step(kind, source.cell, line, change.message, max(saved, 0), change.prices)


def steps_to(state: State, height: int, saving: int) -> list[Step]:
    """Returns the steps from a peak of `height` to a state, which save `saving` in all.

    Changes that bring the peak down only together share what they save.
    """
    if state.is_letting_go:  # it is made last, but is the one to read first
        assert state.change and state.previous
        own = min(height - state.first.peak, saving) if state.previous.path else saving
        return [step_of(state.change, own), *steps_to(state.previous, height - own, saving - own)]
    steps: list[Step] = []
    waiting: list[Change] = []
    for each in state.steps:
        if (change := each.leader.change) and change.kind != "layout":
            waiting.append(change)
        if each is state:
            steps += _sharing(waiting, saving - sum(step.saved_bytes for step in steps))
        elif each.peak < height * 0.99:
            steps += _sharing(waiting, height - each.peak)
            waiting, height = [], each.peak
    return steps


def _sharing(changes: list[Change], saved: int) -> list[Step]:
    count = len(changes)
    shares = (saved * (i + 1) // count - saved * i // count for i in range(count))
    return list(map(step_of, changes, shares))
