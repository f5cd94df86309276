"""One edit that lets go of a member's array, and the choice of the fewest such edits."""

import ast
import enum
import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from ...graph import NEVER, Array, Buffer, Visit
from ...interpret.machine import buffers_in
from ...model.members import Key, Members
from ..site import Site

EXITS = (ast.Break, ast.Continue, ast.Return)
_SLACK = 100  # edits are left out while that adds less than the peak divided by this


class Manner(enum.Enum):
    """How an edit lets go of an array. Where edits meet at a line, the later lands higher."""

    LEAVE_OUT = enum.auto()  # its statement, which is the store, goes
    RETURN = enum.auto()  # its statement returns the value, and the `return` below it goes
    CLEAR = enum.auto()  # above its statement, whether it is set or not
    DELETE = enum.auto()  # below its statement


class Occasion(NamedTuple):
    """One run of an edit's statement, and the member that the edit then lets go of."""

    visit: Visit
    owner: Any
    key: Key


class Release(NamedTuple):
    """An edit at the statement of `visit`, where `code` spells the member."""

    manner: Manner
    visit: Visit
    code: str
    runs: list[Occasion]
    is_public: bool = False  # code that we have not seen may miss the member
    blanks: tuple[Visit, ...] = ()  # stores of None that go too, or later code would read that

    @property
    def members(self) -> set[tuple[int, Key]]:
        return {(id(run.owner), run.key) for run in self.runs}


class _Hold(NamedTuple):
    """A member that keeps a buffer alive: up to `end`, or to `sooner` with an edit."""

    end: int
    edit: int | None  # its index
    sooner: int


def _holds(members: Members, releases: list[Release]) -> dict[Buffer, list[_Hold]]:
    times, found = defaultdict(list), defaultdict(list)
    for index, release in enumerate(releases):
        for visit, owner, key in release.runs:
            time = visit.start if release.manner is Manner.CLEAR else visit.end
            times[id(owner), key].append((time, index))
    for owner in members.owners.values():
        for key in members.keys(owner):
            uses, own = members.uses(owner, key), times[id(owner), key]
            end = NEVER if own or members.lasts(owner) else members.last_use(owner)
            for use, following in itertools.zip_longest(uses, uses[1:]):
                is_last = following is None or following.is_store
                if is_last and (own or type(use.value) is Array):  # an inner member may go alone
                    until = following.time if following else end
                    time, chosen = next((p for p in own if use.time <= p[0] <= until), (0, None))
                    for buffer in buffers_in(use.value):
                        found[buffer].append(_Hold(until, chosen, time - 1))
    return found


def fewest(site: Site, members: Members, releases: list[Release]) -> list[Release]:
    """Returns those of the edits that the lowest peak needs, or else the high point.

    It supposes that no variable keeps an array any longer. If one does, an edit is only wasted.
    """
    holds, chosen = _holds(members, releases), set(range(len(releases)))
    used = {x.buffer: node.time for node in site.graph.nodes for x in node.inputs}
    freed = [b for b, own in holds.items() if b.size and any(h.edit is not None for h in own)]

    def levels() -> Any:
        found = np.array(site.profile.levels)
        for buffer in freed:
            ends = (h.sooner if h.edit in chosen else h.end for h in holds[buffer])
            death = max(buffer.born, used.get(buffer, 0), *ends)
            found[death + 1 : buffer.last + 1] -= buffer.size * buffer.copies
        return found

    lowest, time, slack = levels(), site.node.time, site.profile.peak // _SLACK
    falls = lowest.max() < site.profile.levels[time] - 2 * slack
    limit = np.maximum(lowest, lowest.max() if falls else lowest[time]) + slack
    for line in reversed(by_line(releases)):  # a further name on a line costs nothing
        own = {index for index, release in enumerate(releases) if release in line}
        chosen.difference_update(own)
        if (levels() > limit).any():
            chosen.update(own)
    return [releases[index] for index in sorted(chosen)]


def by_line(releases: list[Release]) -> list[list[Release]]:
    """Groups the edits that one line can make."""
    groups = defaultdict(list)
    for release in releases:
        groups[release.manner, release.visit.statement].append(release)
    return list(groups.values())
