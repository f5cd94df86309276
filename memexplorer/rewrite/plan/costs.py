"""Weighs states against each other: their bytes, their new lines and their time."""

import math
from collections.abc import Mapping

from ...core.operands import Source
from ..model.prices import TIME, UNREAD
from ..passes.change import Change
from ..passes.site import Site
from .goal import Goal
from .state import State, lines_in, new_lines

_LEAST = 1 << 13  # bytes that can be worth an edit
_LINES = 100  # so many new lines cost as much as the whole peak
_FOLLOWING = 4  # lines that are taken to follow a change which only opens the way
_REDUCING = 2  # a kernel with a reduction costs so many steps more than another


class Costs:
    """`peak` is that of the code as the user wrote it, of which a new line must save 1%."""

    def __init__(self, goal: Goal, start: State, floor: int, peak: int) -> None:
        self.goal, self.start, self._floor = goal, start, floor
        avoidable = max(start.peak - floor, start.peak // 2)
        self.step = max(avoidable // 64, _LEAST)  # less than this is not worth an edit
        self.tile_bytes = max(avoidable // 24, _LEAST)
        self._line = 0 if goal.is_thorough else peak / _LINES
        self._cheapest = float(start.peak)  # the lowest cost so far, in bytes and lines alone
        self.too_long: set[int] = set()  # the peaks at which a change was not tried for its lines

    def of_lines(self, state: State, other: State) -> float:
        """Returns the bytes that a state must save, for the lines that it has over another."""
        return self._line * (state.lines - other.lines)

    def note(self, state: State) -> None:
        """Takes in a state that has been found, which later ones have to beat."""
        self._cheapest = min(self._cheapest, state.peak + self.of_lines(state, self.start))

    def may_pay(self, state: State, site: Site, change: Change) -> bool:
        """Whether a change would pay for its own lines, if it saved all that it could here."""
        is_local = change.computes and not (change.prices or change.extra or change.others)
        if self.goal.budget is not None or not is_local:
            return True
        own = set(change.statements)
        live = (b for b in site.profile.live_at(site.node) if b.born < len(site.graph.nodes))
        makers = ((b, site.maker(b).visit.outwards()) for b in live)
        made = sum(b.size * b.copies for b, by in makers if any(v.statement in own for v in by))
        lines = new_lines(change.old_code, change.written)
        lines += _FOLLOWING if change.prepares else 0
        if is_too_long := self._line * lines > made + site.node.workspace:
            self.too_long.add(state.peak)
        return not is_too_long

    def may_be_best(self, state: State, edits: Mapping[Source, str]) -> bool:
        """Whether edited texts could beat the states so far, if they reached the floor."""
        least = self._lowest(state) + self._line * (lines_in(edits) - self.start.lines)
        if self.goal.budget is None and self._line and least > self._cheapest + self.step:
            self.too_long.add(state.peak)
            return False
        return True

    def _lowest(self, state: State) -> int:
        return min(state.profile.kept, self._floor)

    def best(self, states: list[State], *, rate: float = 1) -> State:
        """Returns the fewest lines that fit, or else the lowest peak that pays for its lines.

        A line counts at `rate` times its cost.
        """
        start = self.start
        if fitting := [state for state in states if self.goal.is_met_by(state.peak)]:
            return min(fitting, key=lambda state: (state.lines, state.size, state.peak))
        paying = [
            state
            for state in states
            if start.peak - state.peak >= max(self.step, rate * self.of_lines(state, start))
        ]
        return min([start, *paying], key=lambda state: self._cost(state, rate))

    def _cost(self, state: State, rate: float) -> float:
        """Returns its peak, with its edits and its time counted as bytes."""
        times = state.profile.seconds / (self.start.profile.seconds + 1e-12)
        steps = len(state.steps) / 4 + _REDUCING * sum(map(is_reducing, state.changes))
        lines = rate * self.of_lines(state, self.start)
        return state.peak + lines + self.step * (steps + math.log2(times + 1e-9))

    def rank(self, state: State) -> tuple[float, ...]:
        """Orders the states that one step can reach, the most promising first."""
        if self.goal.is_met_by(state.peak):
            return -1, state.lines, state.size, state.profile.seconds
        slowness = round(math.log(state.profile.seconds + 1e-9, 1.2))
        return round(state.profile.mass / self.step), slowness, state.lines, state.size

    def is_enough(self, state: State) -> bool:
        if self.goal.budget is not None:
            return self.goal.is_met_by(state.peak)
        if self.goal.prices.difference(
            [TIME, UNREAD], *(change.prices for change in state.changes)
        ):
            return False  # the user has accepted a choice that it has not taken yet
        # What the tiles of a loop take is not worth further edits inside it.
        margin = self.step * (4 if any(c.tile or c.kind == "lists" for c in state.changes) else 1)
        return state.peak - self._lowest(state) <= margin

    def is_lower(self, state: State, other: State) -> bool:
        """High points of nearly equal height must all fall, so it is progress when one does."""
        if self.goal.is_met_by(state.peak):
            return True
        line = other.peak - self.step
        is_no_higher = state.peak <= other.peak + self.step // 4
        return is_no_higher and state.profile.above(line) < other.profile.above(line)


def is_reducing(change: Change) -> bool:
    """Such a kernel takes seconds to compile, so a plan has one at most."""
    return change.kind == "fuse" and change.reorders
