"""Tries the passes at the peak, again and again, until the floor or the budget is reached."""

import itertools
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ...core.faults import shielded
from ...core.operands import Source
from ...core.recorder import own_work
from ...diagnose.holders import collector_off
from ..code.assertion import Asserts
from ..code.emit import BlockedError, code_of, indented
from ..graph import Array, Graph, Node, NotUnderstoodError, kinds_of
from ..model.memory import Profile
from ..model.prices import TIME, Prices
from ..passes import safety
from ..passes.change import Change
from ..passes.site import Aim, Refusal, Site
from ..passes.tile.sizing import is_tiled
from . import obstacles
from .goal import Goal, key_of
from .kinds import PASSES
from .obstacles import Obstacle, Reason, Why
from .scope import MOST_WORK, Scope
from .state import State

Profiles = dict[object, Profile | None]  # of edited texts; None for those that may fail

_SMALL_FIRST = tuple(PASSES)
# A loop may be all that it takes; and a kernel makes a new array, where steps in place need none.
_LOOPS_FIRST = ("tile", *(kind for kind in PASSES if kind != "tile"))
_REUSE_FIRST = ("reuse", *(kind for kind in PASSES if kind != "reuse"))

_MOST_STEPS = 24  # changes in a plan
_MOST_FRUITLESS = 7  # changes in a row that hardly lower the peak
_MOST_TRIED = 14  # changes of one pass at one high point
_MOST_OPENERS = 2  # of those, the ones that save nothing themselves and are followed up
_LOOKING_AHEAD = 3  # such changes in a row
_MOST_PLACES = 6  # high points besides the peak
_LEAST = 1 << 13  # bytes that can be worth an edit
_REDUCING = 4  # a kernel with a reduction counts as so many changes
_HASTENED = 0.95  # a kernel that saves no memory must leave less than this share of the time
_SLOWEST = 1.18  # by the model, to leave room for its errors


class OutOfWorkError(Exception):
    """A search has used up the work that it was allowed."""


class Search:
    """Each state is a set of edited texts, which the interpreter follows anew to find its peak."""

    def __init__(
        self, scope: Scope, goal: Goal, start: State, profiles: Profiles, most_work: int
    ) -> None:
        self._scope, self._notebook, self._goal, self._start = scope, scope.notebook, goal, start
        self._profiles, self._is_sound = profiles, scope.soundness(start.profile)
        self._work, self._reserve = most_work, 0.0
        self._floor = self._notebook.floor(start.profile)
        self._avoidable = max(start.peak - self._floor, start.peak // 2)
        self._step = max(self._avoidable // 64, _LEAST)  # less than this is not worth an edit
        self._sites: dict[int, list[Site]] = {}  # with their refusals, by their states' peaks
        self._asserts = Asserts()
        self.priced: dict[Prices, Change] = {}  # the choices that it met
        self.is_finished = True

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
        found = [self._best(found)]
        with self._spending(1):
            self._prune(found)
            if self._goal.fewest_rows:
                self._hasten(found)
            for node in found[-1].profile.summits[:1]:  # even at the floor there may be a choice
                next(self._tried(found[-1], self._site(found[-1], node), "swap"), None)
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
        if len(state.path) >= _MOST_STEPS:
            return [Reason(visit, Why.TOO_MANY_STEPS, facts=(_MOST_STEPS,))]
        source = visit.text.source
        was_never_tried = not (sites or self._is_enough(state))
        if self._goal.only not in (None, source) and (source.cell is None or not met):
            met.insert(0, Reason(visit, Why.NOT_EDITABLE))
        elif was_never_tried or not (self.is_finished or met):
            met.append(Reason(visit, Why.UNFINISHED))
        return obstacles.at_the_peak(state.profile, met)

    @contextmanager
    def _spending(self, share: float) -> Iterator[None]:
        """Gives the block up when it has used this share of the work that is left."""
        self._reserve = self._work * (1 - share)
        try:
            yield
        except OutOfWorkError:
            self.is_finished = False

    # Finding states. Each of these adds to `found` as it goes, since the work may run out.

    def _descend_in_each_order(self, found: list[State]) -> None:
        with self._spending(0.7):
            self._descend(_SMALL_FIRST, found)
        state = self._best(found)
        # A loop could hardly do better than one change, or than changes that save time.
        is_neat = len(state.path) == 1 or state.profile.seconds < 0.7 * self._start.profile.seconds
        is_done = is_neat and self._is_enough(state) and not self._goal.budget
        if self._goal.kinds > {"tile"} and not is_done:
            with self._spending(0.5):
                self._descend(_LOOPS_FIRST, found)
        state = self._best(found)
        has_kernels = any(change.kind == "fuse" for each in found for change in each.changes)
        is_affordable = self._work > 0.75 * MOST_WORK or not state.changes
        if has_kernels and is_affordable and not self._is_enough(state):
            with self._spending(0.2):
                self._descend(_REUSE_FIRST, found)

    def _descend(self, order: Sequence[str], found: list[State]) -> State:
        state = self._start
        while not self._is_enough(state) and len(state.path) < _MOST_STEPS:
            if (better := self._improve(state, state, order, _LOOKING_AHEAD)) is None:
                break
            found.append(state := better)
            recent = state.path[-_MOST_FRUITLESS:]
            if len(recent) == _MOST_FRUITLESS and state.peak > recent[0].peak - 4 * self._step:
                break
        return state

    def _everywhere(self, found: list[State]) -> None:
        """Finds the lowest peak, and then one change at each of the next highest places."""
        state = self._descend(_SMALL_FIRST, found)
        for place in list(map(_place, state.profile.summits))[:_MOST_PLACES]:
            if site := self._site_at(state, place):
                tried = (other for kind in PASSES for other in self._tried(state, site, kind))
                least = state.profile.mass - self._step
                lower = (
                    s
                    for s in tried
                    if (s.peak <= state.peak and s.profile.mass < least) or _spares_the_pool(s)
                )
                found.append(state := next(lower, state))

    def _hasten(self, found: list[State]) -> None:
        """Where tiles have proved slow, kernels inside their loops win launches back."""
        state = found[-1]
        tiled = [_place(node) for node in state.profile.summits if is_tiled(node.visit)]
        for place in tiled[:_MOST_PLACES]:
            if site := self._site_at(state, place):
                tried, quick = self._tried(state, site, "fuse"), _HASTENED * state.profile.seconds
                better = (s for s in tried if s.peak <= state.peak and s.profile.seconds < quick)
                found.append(state := next(better, state))

    def _improve(self, state: State, mark: State, order: Sequence[str], depth: int) -> State | None:
        """Returns a state below `mark`, from the first pass that has one.

        It is one change on from `state`, or up to `depth` more if the first only opens the way.
        For a budget, the passes up to `reuse` or `tile` are compared, to find the smallest edit.
        """
        if not state.profile.summits:
            return None
        site = self._site(state, state.profile.summits[0])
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
        return min(best, key=self._rank, default=None)

    def _sorted_out(
        self, state: State, mark: State, site: Site, kind: str
    ) -> tuple[list[State], list[State]]:
        """Returns one pass's states that are below `mark`, and those that may lead there."""
        lower, openers = list[State](), list[State]()
        takes_the_first = kind != "tile" and self._goal.budget is None
        for other in self._tried(state, site, kind):
            assert other.change
            if self._is_lower(other, mark):
                if takes_the_first and not self._is_still_high(other):
                    return [other], openers
                lower.append(other)
            # Of two sweeps, the first may leave the peak above the mark.
            elif other.change.prepares or (state is not mark and self._is_lower(other, state)):
                openers.append(other)
        return lower, openers

    def _prune(self, found: list[State]) -> None:
        """Finds states without the changes that the last one's peak does not need."""
        state, budget = found[-1], self._goal.budget
        height = budget if budget is not None and state.peak <= budget else state.peak + self._step
        slowest = max(_SLOWEST * self._start.profile.seconds, state.profile.seconds)
        for index in reversed(range(len(state.path))):
            path = state.path
            shorter = path[index].previous
            if path[index + 1 :] and self._is_surely_needed(state, path[index], height):
                continue
            for later in path[index + 1 :]:  # they may have relied on it, so they are made anew
                shorter = shorter and self._again(shorter, later)
            if shorter and shorter.peak <= height and shorter.profile.seconds <= slowest:
                found.append(state := shorter)

    def _is_surely_needed(self, state: State, step: State, height: int) -> bool:
        """Whether the peak rises when a step's old lines are simply put back, if they can be."""
        change = step.change
        assert change
        text, indent = state.edits[change.text.source], change.text.indent(change.statements[0])
        old, new = (f"\n{indented(code, indent)}\n" for code in (change.old_code, change.code))
        if change.extra or not change.code or text.count(new) != 1:
            return False
        profile = self._profile(state.edits | {change.text.source: text.replace(new, old)})
        return profile is not None and profile.peak > height

    def _again(self, state: State, model: State) -> State | None:
        """Makes the change that led to `model` once more, from another state."""
        wanted, site = model.change, self._site_at(state, model.place)
        if not site and state.profile.summits:
            site = self._site(state, state.profile.summits[0])
        if not (wanted and site):
            return None
        same = [c for c in self._proposed(wanted.kind, site) if key_of(c) == key_of(wanted)]
        same.sort(key=lambda change: change.code != wanted.code)
        with self._attempting(site, wanted.kind):
            return self._after(state, site, same[0]) if same else None
        return None

    # Comparing states.

    def _best(self, states: list[State]) -> State:
        """Returns the smallest diff that fits, or else the lowest peak that is worth its edits."""
        if fitting := [state for state in states if self._goal.is_met_by(state.peak)]:
            return min(fitting, key=lambda state: (state.size, state.peak))
        low = [state for state in states if state.peak <= self._start.peak - self._step]
        return min([self._start, *low], key=self._cost)

    def _cost(self, state: State) -> float:
        """Returns its peak, with its edits and its time counted as bytes."""
        times = state.profile.seconds / (self._start.profile.seconds + 1e-12)
        count = sum(_REDUCING if _is_reducing(change) else 1 for change in state.changes)
        edits = 0.75 * count**0.85 + state.size / 40
        return float(state.peak + self._step * (edits + math.log2(times + 1e-9)))

    def _rank(self, state: State) -> tuple[float, ...]:
        if self._goal.is_met_by(state.peak):
            return -1, state.size, state.profile.seconds
        slowness = round(math.log(state.profile.seconds + 1e-9, 1.2))
        return round(state.profile.mass / self._step), slowness, state.size

    def _is_enough(self, state: State) -> bool:
        if self._goal.budget is not None:
            return self._goal.is_met_by(state.peak)
        if self._goal.prices.difference([TIME], *(change.prices for change in state.changes)):
            return False  # the user has accepted a choice that it has not taken yet
        # What the tiles of a loop take is not worth further edits inside it.
        margin = self._step * (4 if any(c.tile or c.kind == "lists" for c in state.changes) else 1)
        return state.peak - min(state.profile.kept, self._floor) <= margin

    def _is_lower(self, state: State, other: State) -> bool:
        """High points of nearly equal height must all fall, so it is progress when one does."""
        if self._goal.is_met_by(state.peak):
            return True
        line = other.peak - self._step
        is_no_higher = state.peak <= other.peak + self._step // 4
        return is_no_higher and state.profile.above(line) < other.profile.above(line)

    def _is_still_high(self, state: State) -> bool:
        """Whether a new kernel is itself at the peak, so that a shorter one may do more."""
        assert state.change and state.previous
        line, levels = state.previous.peak - self._step, state.profile.levels
        high = (node for node in state.profile.summits if levels[node.time] > line)
        return state.change.kind == "fuse" and any(_place(n) in state.change.code for n in high)

    # Trying one pass at one place.

    def _site(self, state: State, node: Node) -> Site:
        goal, start = self._goal, self._start.profile
        spare, fewest_rows = math.inf, {}
        if TIME not in goal.prices:  # half of the time that other changes have saved stays saved
            spent = max(state.profile.seconds, (start.seconds + state.profile.seconds) / 2)
            spare, fewest_rows = _SLOWEST * start.seconds + 1e-4 - spent, dict(goal.fewest_rows)
        aim = Aim(goal.budget, max(self._avoidable // 24, _LEAST), spare, fewest_rows, start.grace)
        make = self._scope.site_type
        return make(state.profile, node, self._notebook, aim, start.graph, self._asserts)

    def _site_at(self, state: State, place: str) -> Site | None:
        nodes = (node for node in state.profile.summits if _place(node) == place)
        return next((self._site(state, node) for node in nodes), None)

    def _tried(self, state: State, site: Site, kind: str) -> Iterator[State]:
        """Yields the state after each safe change that a pass proposes."""
        if kind not in self._goal.kinds and kind != "layout":
            return
        seen: set[object] = set()
        for change in self._proposed(kind, site):
            if change.key not in seen and len(seen) < _MOST_TRIED:
                seen.add(change.key)
                other = None
                with self._attempting(site, kind):
                    other = self._after(state, site, change)
                if other:
                    yield other

    def _proposed(self, kind: str, site: Site) -> Iterator[Change]:
        try:
            with self._attempting(site, kind):
                changes = self._scope.passes[kind](site)
                yield from (c for c in changes if self._scope.allows(site, c, self._goal))
        finally:
            self._work, site.work = self._work - site.work - 20, 0

    @contextmanager
    def _attempting(self, site: Site, kind: str) -> Iterator[None]:
        """A pass that is blocked or crashes has nothing more to propose; the others may."""
        with shielded(f"trying a rewrite ({kind})", but=(OutOfWorkError,)):
            try:
                yield
            except BlockedError as error:
                site.refuse(error)
            except (NotUnderstoodError, RecursionError):
                site.refusals.append(Refusal("the code is too intricate to rewrite"))
            except OutOfWorkError:
                raise
            except Exception as error:
                self._scope.faults.append("".join(traceback.format_exception(error)))
                words = f"memexplorer failed while trying a rewrite ({kind})"
                site.refusals.insert(0, Refusal(words, is_our_fault=True))
                raise

    def _after(self, state: State, site: Site, change: Change) -> State | None:
        """Returns the state after a wanted change. An unsafe one raises BlockedError."""
        if self._is_ruled_out(state, change):
            return None
        self._admit(site, change)
        if not self._goal.prices.issuperset(change.prices):
            self.priced.setdefault(change.prices, change)
            return None  # it is offered as a choice
        if change.others and (self._goal.only or not state.edits.keys().isdisjoint(change.others)):
            return None
        edits = state.edits | change.others | {change.text.source: change.applied()}
        profile = self._profile(edits, lambda graph: safety.wrong_guards(site, change, graph))
        if profile is None or not _keeps_results(state.profile, profile, change):
            return None
        safety.confirm(site, change, edits)
        return State(profile, edits, state, change, _place(site.node))

    def _is_ruled_out(self, state: State, change: Change) -> bool:
        goal, key = self._goal, key_of(change)
        if key in goal.banned or (key in goal.slow and TIME not in goal.prices):
            return True
        if goal.only not in (None, change.text.source):
            return True
        return _is_reducing(change) and any(map(_is_reducing, state.changes))

    def _admit(self, site: Site, change: Change) -> None:
        """Raises BlockedError if a change is unsafe. It may give the change a guard or a price."""
        objections = map(self._scope.evidence.objection, change.visits)
        if change.computes and (why := max(objections, default="")):
            raise BlockedError(why)
        if key_of(change) in self._goal.inexact:
            change.rounds, change.is_magnified = [*change.rounds, *change.may_round], True
        safety.admit(site, change, is_for_a_budget=self._goal.budget is not None)

    def _profile(
        self, edits: dict[Source, str], faults_in: Callable[[Graph], list[str]] | None = None
    ) -> Profile | None:
        """Returns the model of edited code, or None if that may fail where the user's did not."""
        if (key := tuple(edits.items())) not in self._profiles:
            if self._work - self._reserve < self._start.profile.graph.work:
                raise OutOfWorkError
            graph = self._scope.graph(edits, self._goal)
            self._work -= graph.work + 100
            is_sound = graph.is_whole and graph.visits and self._is_sound(graph)
            if faults_in and not is_sound:
                self._scope.faults += faults_in(graph)
            self._profiles[key] = Profile(graph) if is_sound else None
        return self._profiles[key]


def _is_reducing(change: Change) -> bool:
    """Such a kernel takes seconds to compile, so a plan has one at most."""
    return change.kind == "fuse" and change.reorders


def _spares_the_pool(state: State) -> bool:
    """Joining pieces once, and not in each turn, is worth it even at the same peak."""
    assert state.change and state.previous
    return state.change.kind == "lists" and state.peak <= 1.05 * state.previous.peak


def _keeps_results(old: Profile, new: Profile, change: Change) -> bool:
    before, after = old.graph.results, new.graph.results
    return all(
        name in after and (type(after[name]) is not Array or kinds_of(after[name]) == kinds_of(x))
        for name, x in before.items()
        if name not in (*change.removes, change.overwrites)
    )


def _place(node: Node) -> str:
    """Names a high point by its statement's code, which stays the same while other lines move."""
    return code_of(node.visit.text, [node.visit.statement])
