"""One point of a search: the edited texts, their model, and the changes that led there."""

import difflib
import functools
from collections.abc import Mapping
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
    is_repeat: bool = False  # its change repeats the one before it, and they are one step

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
    def leader(self) -> "State":
        """The state after the first change of its last step."""
        return self.previous.leader if self.previous and self.is_repeat else self

    @property
    def before(self) -> "State":
        """The state before its last step."""
        return self.leader.previous or self

    @property
    def steps(self) -> list["State"]:
        """The state after each step, which is a change with its repeats."""
        return [*self.before.steps, self] if self.previous else []

    @functools.cached_property
    def lines(self) -> int:
        """The number of its new lines, where those that are hard to read count more."""
        return lines_in(self.edits) + sum(state.clutter for state in self.path)

    @functools.cached_property
    def clutter(self) -> int:
        change = self.change
        return change.clutter_in(self.edits.get(change.text.source, "")) if change else 0

    @property
    def changes(self) -> list[Change]:
        return [state.change for state in self.path if state.change]

    @functools.cached_property
    def size(self) -> int:
        """The number of lines that differ."""
        pairs = ((split_lines(old.text), new.split("\n")) for old, new in self.edits.items())
        blocks = (op for pair in pairs for op in difflib.SequenceMatcher(None, *pair).get_opcodes())
        return sum(max(b - a, d - c) for tag, a, b, c, d in blocks if tag != "equal")


def new_lines(old: str, new: str) -> int:
    """Counts the lines that are added, changed or moved, apart from blank and `del` lines."""
    before, after = (
        [line for line in split_lines(text) if line.split()[:1] not in ([], ["del"])]
        for text in (old, new)
    )
    kept = difflib.SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
    return len(after) - sum(block.size for block in kept)


def lines_in(edits: Mapping[Source, str]) -> int:
    return sum(new_lines(source.text, text) for source, text in edits.items())
