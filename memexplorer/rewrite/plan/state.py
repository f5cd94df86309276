"""One point of a search: the edited texts, their model, and the changes that led there."""

import difflib
import functools
from dataclasses import dataclass, field

from ...core.operands import Source
from ...core.stacks import split_lines
from ..model.memory import Profile
from ..passes.change import Change


@dataclass(eq=False)
class State:
    """The texts after some changes."""

    profile: Profile
    edits: dict[Source, str] = field(default_factory=dict)
    previous: "State | None" = None
    change: Change | None = None
    place: str = ""  # the statement at the high point that the change was made for
    is_letting_go: bool = False  # it makes the deletions that the search has supposed

    @property
    def peak(self) -> int:
        return self.profile.peak

    @property
    def first(self) -> "State":
        """The state before any change."""
        return self.previous.first if self.previous else self

    @property
    def path(self) -> list["State"]:
        """The state after each change."""
        return [*self.previous.path, self] if self.previous else []

    @property
    def changes(self) -> list[Change]:
        return [state.change for state in self.path if state.change]

    @functools.cached_property
    def size(self) -> int:
        """The number of lines that differ."""
        pairs = ((split_lines(old.text), new.split("\n")) for old, new in self.edits.items())
        blocks = (op for pair in pairs for op in difflib.SequenceMatcher(None, *pair).get_opcodes())
        return sum(max(b - a, d - c) for tag, a, b, c, d in blocks if tag != "equal")
