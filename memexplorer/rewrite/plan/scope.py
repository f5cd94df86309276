"""What a plan covers, and the way from a search there to a plan that has passed its check."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from ...core.operands import Source
from ...core.record import Record
from ...core.recorder import own_work
from ...sources import session as sessions
from ..code.places import Place, place_in
from ..code.text import Text
from ..graph import Graph, Visit
from ..interpret.evidence import Evidence
from ..model.memory import Profile
from ..model.notebook import Notebook
from ..model.prices import TIME, TIMED, Prices, in_words
from ..passes.change import Change
from ..passes.site import Site
from ..verify.runs import Measured
from . import kinds, outcome
from .fix import Fix
from .goal import Goal, key_of
from .obstacles import Obstacle, Why
from .outcome import SLOWEST, Outcome, Progress, silently
from .step import Step, step_of

MOST_WORK = 160_000  # expressions evaluated, over all the graphs of one search
_MOST_RETRIES = 4  # after failed trials, and as many again after those that only round differently
_MOST_CHOICES = 3
LEAST_CHOICE = 50  # a choice saves at least one part in so many of the peak
_SLOWEST_CHOICE = 10  # times as long
_FEWEST_TILES = 3
_NEXT_SIZE = 1.1  # tiles must grow by so much to be any quicker
_STALE = Outcome(False, "cells that ran since then read or call what it changes; ask again")


class Scope(abc.ABC):
    """The texts that a plan may edit, and the state that they start from.

    That is one cell as it ran, or a whole notebook from a fresh kernel.
    """

    passes: Mapping[str, kinds.Pass] = kinds.PASSES
    site_type = Site
    results = frozenset[str]()  # the top-level names that no deletion may take

    def __init__(self, record: Record, space: int) -> None:
        self.record, self.space = record, space
        self.evidence = Evidence()
        self.faults: list[str] = []  # the tracebacks of passes that crashed, and wrong guards
        # The model of edited texts, or None for those that may fail; and the work that it took.
        self.profiles: dict[object, tuple[Profile | None, int]] = {}
        self._is_sharing = False
        self._searched: dict[Goal, Fix] = {}
        self._checked: dict[Goal, Fix] = {}
        self._trials: dict[object, Measured] = {}

    # What a search asks of its scope.

    @property
    @abc.abstractmethod
    def notebook(self) -> Notebook:
        """The code outside the scope, which may read its results."""

    @abc.abstractmethod
    def graph(self, edits: dict[Source, str], goal: Goal) -> Graph:
        """Returns the graph of the edited texts."""

    @abc.abstractmethod
    def soundness(self, start: Profile) -> Callable[[Graph], bool]:
        """Returns a test of whether edited code is understood as well as the code at the start."""

    def order(self, order: Sequence[str], opener: Change | None) -> Sequence[str]:
        """Returns the passes to try. `opener` is a change that has yet to lower the peak."""
        return order

    def may_edit(self, visit: Visit) -> bool:
        """Whether a statement is in a text that a plan may edit."""
        return True

    def allows(self, site: Site, change: Change, goal: Goal) -> bool:
        """Whether the search may consider a change."""
        return True

    def locate(self, text: Text, line: int) -> Place:
        """Returns the user's line for a line of a text that may have been edited."""
        return place_in(text, line)

    # What a planner asks of it.

    @abc.abstractmethod
    def search(self, goal: Goal, most_work: int = MOST_WORK) -> Fix:
        """Returns a fix that has not been checked. With too little work, it is not finished."""

    @contextmanager
    def _sharing(self) -> Iterator[None]:
        """Lets a block's searches share their profiles, which are too large to keep for longer."""
        was_sharing, self._is_sharing = self._is_sharing, True
        try:
            yield
        finally:
            self._is_sharing = was_sharing
            if not was_sharing:
                self.profiles.clear()

    def best(self, goal: Goal, most_work: int = MOST_WORK) -> Fix:
        """Like `search`, but it allows slower or less tidy code if a budget needs that."""
        with self._sharing():
            return self._best(goal, most_work)

    def _best(self, goal: Goal, most_work: int) -> Fix:
        fix = self.search(goal, most_work)
        if goal.budget is None or goal.is_met_by(fix.peak_after) or not fix.is_finished:
            return fix
        slower = self.search(goal.accepting([TIME]), most_work)
        if slower.has_held_back and not goal.is_met_by(slower.peak_after):
            last = dataclasses.replace(goal.accepting([TIME, TIMED]), is_last_resort=True)
            if goal.is_met_by((found := self.search(last, most_work)).peak_after):
                return found
        if slower.peak_after < 0.95 * fix.peak_after or goal.is_met_by(slower.peak_after):
            return slower
        fix.obstacles = _besides_time(fix) or _besides_time(slower)
        return fix

    def verify(self, fix: Fix, say: Progress = silently) -> Outcome:
        """Tries a fix's changes on private data, unless that has been done."""
        if not fix.changes:
            return outcome.NOTHING_TO_CHECK
        if fix.notebook is not self.notebook and self.best(fix.goal).edits != fix.edits:
            return _STALE
        if fix.outcome is None or not fix.outcome.is_conclusive:
            assert fix.notebook
            with sessions.get().holding() as session, own_work():
                fix.outcome = outcome.checked(session, fix.state, fix.notebook, self._trials, say)
            if fix.unexplained and fix.outcome.ok:
                fix.outcome = dataclasses.replace(fix.outcome, estimated=True)
        return fix.outcome

    def checked(self, goal: Goal, say: Progress = silently) -> Fix:
        """Returns the best fix that passes its check."""
        say("Looking for a fix…")
        with self._sharing():
            first = self.best(goal)
            if goal in self._checked:
                return self._checked[goal]
            fix, failures = self._passing(first, goal, say)
        if fix.is_empty and first.outcome and not first.outcome.is_conclusive:
            return first  # it may well be right, and its verdict says why we cannot tell
        if failures and fix.peak_after > 1.1 * first.peak_after:
            fix.obstacles = [self._left_out(failures[-1]), *fix.obstacles]
        slow = [self._place_of(failure) for failure in failures if failure.ok]
        fix.too_slow = slow[-1] if slow else None
        self._checked[goal] = fix
        return fix

    def _passing(self, fix: Fix, goal: Goal, say: Progress) -> tuple[Fix, list[Outcome]]:
        """Searches again without each change that fails or is slow. Returns those failures too."""
        failures: list[Outcome] = []
        while len(failures) < _MOST_RETRIES + min(len(goal.inexact), _MOST_RETRIES):
            found = self.verify(fix, say)
            may_be_slow = TIME in fix.goal.prices or goal.budget is not None
            if found.culprit is None or (found.ok and may_be_slow):
                return fix, failures
            failures.append(found)
            fix = self.best(goal := _avoiding(goal, found, found.culprit))
        fix = self.best(dataclasses.replace(goal, kinds=goal.kinds - {"tile"}))
        if not self.verify(fix, say).ok:
            fix = self.best(dataclasses.replace(goal, kinds=goal.kinds & kinds.WITHOUT_A_TRIAL))
        return fix, failures

    def _place_of(self, failure: Outcome) -> Place:
        assert failure.culprit
        return self.locate(failure.culprit.text, failure.culprit.statements[0].lineno)

    def _left_out(self, failure: Outcome) -> Obstacle:
        why = Why.TOO_SLOW if failure.ok else Why.FAILED
        return Obstacle(why, (), (failure.reason,), self._place_of(failure), is_slow=failure.ok)

    def choices(self, fix: Fix) -> list[Step]:
        """Returns the steps that would go lower still at a price, the largest saving first."""
        offers = list(fix.priced)[:_MOST_CHOICES]
        if any(obstacle.is_slow for obstacle in fix.obstacles):
            offers.append((TIME,))
        open_offers = (prices for prices in offers if not fix.goal.prices.issuperset(prices))
        steps = (self._choice(fix, prices) for prices in open_offers)
        with self._sharing():
            return sorted(filter(None, steps), key=lambda step: -step.saved_bytes)

    def _choice(self, fix: Fix, prices: Prices) -> Step | None:
        """Returns the step that these prices buy, if it is worth offering."""
        if fix.peak_after * LEAST_CHOICE < fix.peak_before:
            return None
        other, told = self.best(fix.goal.accepting(prices)), in_words(prices)
        seconds = fix.start.profile.seconds  # none, where no step is understood
        times = other.state.profile.seconds / seconds if seconds else 1
        if prices == (TIME,):
            own = [c for c in other.changes if _costs_time(c, fix.goal)]
            told = f"It takes about {times:.1f} times as long." if times > 1.25 else told
        else:
            own = [change for change in other.changes if change.prices == prices]
        saved = fix.peak_after - other.peak_after
        is_bearable = times < _SLOWEST_CHOICE or any(change.moves for change in own)
        is_worth_it = saved * LEAST_CHOICE >= fix.peak_before > 0 and is_bearable
        if not (own and is_worth_it):
            return None
        step = step_of(own[-1], saved, self.locate)
        return dataclasses.replace(step, message=f"{step.message} {told}", prices=prices)


def _costs_time(change: Change, goal: Goal) -> bool:
    return bool(change.tile) or TIME in change.prices or key_of(change) in goal.slow


def _besides_time(fix: Fix) -> list[Obstacle]:
    return [obstacle for obstacle in fix.obstacles if not obstacle.is_slow]


def _avoiding(goal: Goal, failure: Outcome, culprit: Change) -> Goal:
    """Returns a goal that leaves a failed change out, makes it a choice, or wants larger tiles."""
    key = key_of(culprit)
    if failure.is_wrong and failure.is_inexact and key not in goal.inexact:
        if culprit.tile and goal.budget and not goal.has_short_tiles:
            return dataclasses.replace(goal, has_short_tiles=True)
        return dataclasses.replace(goal, inexact=goal.inexact | {key})
    if not failure.ok:
        return dataclasses.replace(goal, banned=goal.banned | {key})
    fewest_rows = dict(goal.fewest_rows)
    tiles = filter(None, map(_tile_that_can_grow, (culprit, *failure.slow)))
    for rows, length in sorted(tiles, reverse=True):  # of loops over one length, the finest decides
        times = (failure.time_ratio or 1) / SLOWEST if (rows, length) == culprit.tile else 1
        times = 2 ** int(math.log2(max(times, 1)))  # coarsely, as timings vary
        if length in dict(goal.fewest_rows):  # the first retry took the next size that might do
            times *= 2
        longest = max(length / _FEWEST_TILES, rows * _NEXT_SIZE)  # so few tiles are always tried
        fewest_rows[length] = math.ceil(min(rows * max(times, _NEXT_SIZE), longest))
    slow = goal.slow if _tile_that_can_grow(culprit) else goal.slow | {key}
    return dataclasses.replace(goal, fewest_rows=tuple(sorted(fewest_rows.items())), slow=slow)


def _tile_that_can_grow(change: Change) -> tuple[int, int] | None:
    return change.tile if change.tile and change.tile[0] * 2 < change.tile[1] else None
