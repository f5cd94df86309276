"""Tries the passes at the peak, again and again, until the floor or the budget is reached."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...core.faults import shielded
from ...core.recorder import own_work
from ...diagnose.holders import collector_off
from ..code.emit import indented
from ..model.prices import TIMED
from ..passes.site import Site
from ..passes.tile.sizing import is_tiled
from . import obstacles
from .attempts import SLOWEST, Attempts, OutOfWorkError, place_of
from .costs import Costs
from .goal import Goal
from .kinds import PASSES
from .obstacles import Obstacle, Reason, Why
from .scope import MOST_WORK, Scope
from .state import State

_SMALL_FIRST = tuple(PASSES)
# A loop may be all that it takes; and a kernel makes a new array, where steps in place need none.
_LOOPS_FIRST = ("tile", *(kind for kind in PASSES if kind != "tile"))
_REUSE_FIRST = ("reuse", *(kind for kind in PASSES if kind != "reuse"))

_MOST_STEPS = 24  # in a plan; a change and its repeats are one
_MOST_FRUITLESS = 7  # steps in a row that hardly lower the peak
_MOST_OPENERS = 2  # changes of one pass that save nothing themselves, and are followed up
_LOOKING_AHEAD = 3  # such changes in a row
_MOST_PLACES = 6  # high points besides the peak
_HASTENED = 0.95  # a kernel that saves no memory must leave less than this share of the time
_PRUNED = 0.5  # the share of a state's lines that may be all that is left after pruning


class Search:
    """`peak` is that of the code as it is, while `start` may suppose that dead arrays are gone."""

    def __init__(self, scope: Scope, goal: Goal, start: State, most_work: int, peak: int) -> None:
        self._scope, self._goal, self._start = scope, goal, start
        self._costs = Costs(goal, start, scope.notebook.floor(start.profile), peak)
        self._attempts = Attempts(scope, self._costs, most_work)
        self._sites: dict[int, list[Site]] = {}  # with their refusals, by their states' peaks
        self._lowest = start.peak  # of all the states found, whatever their lines
        self.priced = self._attempts.priced  # the choices that it met
        self.is_finished = True

    @property
    def has_held_back(self) -> bool:
        """Whether it met changes that only a last resort may make."""
        return self._attempts.has_met_uneven or any(TIMED in prices for prices in self.priced)

    def run(self) -> State:
        """Returns the best state that it finds, or the start if we fail."""
        with own_work(), collector_off(), shielded("looking for a fix"):
            return self._run()
        return self._start

    def _run(self) -> State:
        found = [self._start]
        if self._goal.is_thorough:
            with self._spending(1):
                self._everywhere(found)
            return found[-1]
        self._descend_in_each_order(found)
        self._lowest = min(state.peak for state in found)
        best = self._costs.best(found)
        with self._spending(1):
            for state in dict.fromkeys([best, self._costs.best(found, rate=_PRUNED)]):
                self._prune(state, found)
        found = [self._costs.best(found)]
        with self._spending(1):
            if self._goal.fewest_rows:
                self._hasten(found)
            self._move_histories(found)
            for node in found[-1].profile.summits[:1]:  # even at the floor there may be a choice
                site = self._attempts.site(found[-1], node)
                next(self._attempts.tried(found[-1], site, "swap"), None)
        return found[-1]

    def obstacles(self, state: State) -> list[Obstacle]:
        """Returns what stands in the way at a state's peak."""
        return obstacles.located(self._reasons(state), self._scope.locate)

    def _reasons(self, state: State) -> list[Reason]:
        sites = self._sites.get(state.peak, ())
        met = list(obstacles.refusals(state.profile, sites))
        if not state.profile.summits:
            return met
        visit = state.profile.summits[0].visit
        if len(state.steps) >= _MOST_STEPS:
            return [Reason(visit, Why.TOO_MANY_STEPS, facts=(_MOST_STEPS,))]
        source = visit.text.source
        was_never_tried = not (sites or self._costs.is_enough(state))
        if self._goal.only not in (None, source) and (source.cell is None or not met):
            met.insert(0, Reason(visit, Why.NOT_EDITABLE))
        elif was_never_tried or not (self.is_finished or met):
            met.append(Reason(visit, Why.UNFINISHED))
        found = obstacles.at_the_peak(state.profile, met)
        is_lower = self._lowest < state.peak - self._costs.step
        is_beaten = is_lower and not self._goal.is_met_by(state.peak)
        if is_beaten or state.peak in self._costs.too_long:
            found.insert(0 if is_beaten else 1, Reason(visit, Why.TOO_LONG))
        return found

    @contextmanager
    def _spending(self, share: float) -> Iterator[None]:
        """Gives the block up when it has used this share of the work that is left."""
        self._attempts.reserve = self._attempts.work * (1 - share)
        try:
            yield
        except OutOfWorkError:
            self.is_finished = False

    # Finding states. Each of these adds to `found` as it goes, since the work may run out.

    def _descend_in_each_order(self, found: list[State]) -> None:
        with self._spending(0.7):
            self._descend(_SMALL_FIRST, found)
        state = self._costs.best(found)
        # A loop could hardly do better than one step, or than steps that save time without one.
        is_quick = state.profile.seconds < 0.7 * self._start.profile.seconds
        is_neat = len(state.steps) == 1 or (is_quick and not any(c.tile for c in state.changes))
        is_done = is_neat and self._costs.is_enough(state) and not self._goal.budget
        is_done |= self.is_finished and len(found) == 1  # no pass has anything, in any order
        if self._goal.kinds > {"tile"} and not is_done:
            with self._spending(0.5):
                self._descend(_LOOPS_FIRST, found)
        state = self._costs.best(found)
        kinds = {change.kind for each in found for change in each.changes}
        may_reuse_more = "fuse" in kinds or kinds >= {"release", "reuse"}
        is_affordable = self._attempts.work > 0.75 * MOST_WORK or not state.changes
        if may_reuse_more and is_affordable and not self._costs.is_enough(state):
            with self._spending(0.2):
                self._descend(_REUSE_FIRST, found)

    def _descend(self, order: Sequence[str], found: list[State]) -> State:
        state = self._start
        while not self._costs.is_enough(state) and len(state.steps) < _MOST_STEPS:
            if (better := self._improve(state, state, order, _LOOKING_AHEAD)) is None:
                break
            found.append(state := better)
            self._costs.note(state)
            recent = state.steps[-_MOST_FRUITLESS:]
            if (
                len(recent) == _MOST_FRUITLESS
                and state.peak > recent[0].peak - 4 * self._costs.step
            ):
                break
        return state

    def _everywhere(self, found: list[State]) -> None:
        """Finds the lowest peak, and then one change at each of the next highest places."""
        state = self._descend(_SMALL_FIRST, found)
        for place in list(map(place_of, state.profile.summits))[:_MOST_PLACES]:
            if site := self._attempts.site_at(state, place):
                tried = (
                    other for kind in PASSES for other in self._attempts.tried(state, site, kind)
                )
                least = state.profile.mass - self._costs.step
                lower = (
                    s
                    for s in tried
                    if (s.peak <= state.peak and s.profile.mass < least) or _spares_the_pool(s)
                )
                found.append(state := next(lower, state))

    def _hasten(self, found: list[State]) -> None:
        """Where tiles have proved slow, kernels inside their loops win launches back."""
        state = found[-1]
        tiled = [place_of(node) for node in state.profile.summits if is_tiled(node.visit)]
        for place in tiled[:_MOST_PLACES]:
            if site := self._attempts.site_at(state, place):
                tried, quick = (
                    self._attempts.tried(state, site, "fuse"),
                    _HASTENED * state.profile.seconds,
                )
                better = (s for s in tried if s.peak <= state.peak and s.profile.seconds < quick)
                found.append(state := next(better, state))

    def _move_histories(self, found: list[State]) -> None:
        """A history that the code keeps is part of the floor, but need not be on the GPU."""
        while (state := found[-1]).profile.summits and not self._goal.is_met_by(state.peak):
            site = self._attempts.site(state, state.profile.summits[0])
            if not (lower := self._sorted_out(state, state, site, "history")[0]):
                break
            found.append(lower[0])

    def _improve(self, state: State, mark: State, order: Sequence[str], depth: int) -> State | None:
        """Returns a state below `mark`, from the first pass that has one.

        It is one change on from `state`, or up to `depth` more if the first only opens the way.
        For a budget, the passes up to `reuse` or `tile` are compared, to find the smallest edit.
        """
        if not state.profile.summits:
            return None
        site = self._attempts.site(state, state.profile.summits[0])
        self._sites.setdefault(state.peak, []).append(site)
        order = self._scope.order(order, None if state is mark else state.change)
        best: list[State] = []
        for kind in order:
            lower, openers = self._sorted_out(state, mark, site, kind)
            if depth and not (lower or best):
                onward = (self._improve(s, mark, order, depth - 1) for s in openers[:_MOST_OPENERS])
                lower = list(itertools.islice(filter(None, onward), 1))
            best += lower
            if best and (self._goal.budget is None or kind in ("reuse", "tile")):
                break
        return min(best, key=self._costs.rank, default=None)

    def _sorted_out(
        self, state: State, mark: State, site: Site, kind: str
    ) -> tuple[list[State], list[State]]:
        """Returns one pass's states that are below `mark`, and those that may lead there."""
        lower, openers = list[State](), list[State]()
        takes_the_first = kind != "tile" and self._goal.budget is None
        for other in self._attempts.tried(state, site, kind):
            assert other.change
            if self._costs.is_lower(other, mark):
                if takes_the_first and not self._is_still_high(other):
                    return [other], openers
                lower.append(other)
            # Of two sweeps, the first may leave the peak above the mark.
            elif other.change.prepares or (
                state is not mark and self._costs.is_lower(other, state)
            ):
                openers.append(other)
        return lower, openers

    def _is_still_high(self, state: State) -> bool:
        """Whether a new kernel is itself at the peak, so that a shorter one may do more."""
        assert state.change
        line, levels = state.before.peak - self._costs.step, state.profile.levels
        high = (node for node in state.profile.summits if levels[node.time] > line)
        return state.change.kind == "fuse" and any(place_of(n) in state.change.code for n in high)

    def _prune(self, state: State, found: list[State]) -> None:
        """Finds states without the steps that do not pay for their lines, or that fit anyway."""
        slowest = max(SLOWEST * self._start.profile.seconds, state.profile.seconds)
        for index in reversed(range(len(state.steps))):
            step, *later = state.steps[index:]
            if later and self._is_surely_needed(state, step):
                continue
            shorter: State | None = step.before
            for model in later:  # they may have relied on it, so they are made anew
                shorter = shorter and self._attempts.again(shorter, model)
            if not shorter or shorter.profile.seconds > slowest:
                continue
            if shorter.peak <= self._height(state, self._costs.of_lines(state, shorter)):
                found += (state := shorter).steps

    def _height(self, state: State, worth: float) -> float:
        """Returns the peak that will do, for a state without lines that cost so many bytes."""
        if self._goal.is_met_by(state.peak):
            return self._goal.budget or 0
        return state.peak + max(worth, self._costs.step)

    def _is_surely_needed(self, state: State, step: State) -> bool:
        """Whether the peak rises when a step's old lines are simply put back, if they can be."""
        change = step.change
        assert change
        text, indent = state.edits[change.text.source], change.text.indent(change.statements[0])
        old, new = (f"\n{indented(code, indent)}\n" for code in (change.old_code, change.code))
        if change.extra or not change.code or text.count(new) != 1:
            return False
        profile = self._attempts.profile(state.edits | {change.text.source: text.replace(new, old)})
        height = self._height(state, self._costs.of_lines(step, step.before))
        return profile is not None and profile.peak > height


def _spares_the_pool(state: State) -> bool:
    """Joining pieces once, and not in each turn, is worth it even at the same peak."""
    assert state.change
    return state.change.kind == "lists" and state.peak <= 1.05 * state.before.peak
