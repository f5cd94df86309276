"""Tries the passes at the peak, again and again, until the floor or the budget is reached."""

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ...core.faults import shielded
from ...core.operands import Entry, Source
from ..code.emit import BlockedError, code_of, indented
from ..graph import Array, Graph, Node, NotUnderstoodError, kinds_of
from ..interpret.callers import problems
from ..interpret.evidence import Evidence
from ..interpret.flow import build
from ..model.memory import Profile
from ..model.notebook import Notebook
from ..passes import (
    algebra,
    fuse,
    inline,
    layout,
    lists,
    masks,
    pins,
    release,
    reuse,
    safety,
    swap,
    tile,
)
from ..passes.change import Change
from ..passes.site import Aim, Site
from .obstacles import Reason, at_the_peak, complaints
from .state import State

Pass = Callable[[Site], Iterator[Change]]
Keys = frozenset[tuple[str, str]]  # each is a kind of change, and the code that it replaces
PASSES: dict[str, Pass] = {
    "algebra": algebra.changes,
    "swap": swap.changes,
    "lists": lists.changes,
    "pins": pins.changes,
    "masks": masks.changes,
    "fuse": fuse.changes,
    "release": release.changes,
    "reuse": reuse.changes,
    "inline": inline.changes,
    "join": inline.openings,
    "layout": layout.changes,
    "tile": tile.changes,
}
# Small edits first, with a loop only where they end; or a loop first, which may be all it takes.
_SMALL = ("layout", "join", "algebra", "swap", "lists", "pins", "masks", "fuse", "release", "reuse")
SMALL_FIRST, _LOOPS_FIRST = (*_SMALL, "tile", "inline"), ("tile", *_SMALL, "inline")
# A kernel makes a new array, where steps in place may need none.
_REUSE_FIRST = ("reuse", *(kind for kind in SMALL_FIRST if kind != "reuse"))
TIME = "It takes longer."
MOST_WORK = 160_000  # expressions evaluated, over all the graphs of one search
_MOST_PLACES, _MOST_WAYS, _MOST_FRUITLESS = 6, 2, 7
_MOST_STEPS, _MOST_TRIED, _LOOKING_AHEAD, _LEAST = 24, 14, 3, 1 << 13
_REDUCING = 4  # a kernel with a reduction counts as so many changes
_HASTENED = 0.95  # a kernel that saves no memory must leave less than this share of the time
_SLOWEST = 1.18  # by the model, to leave room for its errors


class OutOfWorkError(Exception):
    """A search has used up what it was allowed."""


@dataclass(frozen=True)
class Options:
    budget: int | None = None
    kinds: frozenset[str] = frozenset(PASSES)
    prices: frozenset[str] = frozenset()  # those that the user accepts
    only: Source | None = None  # the one text that may be edited
    banned: Keys = frozenset()
    slow: Keys = frozenset()  # banned too, unless time is an accepted price
    inexact: Keys = frozenset()  # their trials rounded differently, so they are choices
    caution: tuple[tuple[int, int], ...] = ()  # by length: the fewest rows, where fewer proved slow
    is_thorough: bool = False  # it also lowers the high points that are not the peak


class Search:
    passes = PASSES

    def __init__(
        self,
        entry: Entry,
        evidence: Evidence,
        notebook: Notebook,
        start: Profile,
        options: Options,
        profiles: dict[object, Profile | None],
        most_work: int = MOST_WORK,
    ) -> None:
        self._entry, self._evidence, self._notebook = entry, evidence, notebook
        self.options, self.start, self._work = options, State(start), most_work
        self._profiles, self._reserve = profiles, 0.0
        self._problems = problems(start.graph)
        self._floor = notebook.floor(start)
        self._avoidable = max(start.peak - self._floor, start.peak // 2)
        self._step = max(self._avoidable // 64, _LEAST)  # less than this is not worth an edit
        self._reasons: dict[int, list[Site]] = {}  # by the peak they were met at
        self.priced: dict[str, Change] = {}  # the choices that it met
        self.faults: list[str] = []  # of our own
        self.is_finished = True

    def run(self) -> State:
        found, options = [self.start], self.options
        if options.is_thorough:
            with self._spending(1):
                self._everywhere(found)
            return found[-1]
        with self._spending(0.7):
            self._descend(self.start, SMALL_FIRST, found)
        state = self._best(found)
        # A loop could hardly do better than one change, or than changes that save time.
        is_neat = len(state.path) == 1 or state.profile.seconds < 0.7 * self.start.profile.seconds
        is_done = is_neat and self._is_enough(state) and not options.budget
        if options.kinds > {"tile"} and not is_done:
            with self._spending(0.5):
                self._descend(self.start, _LOOPS_FIRST, found)
        state = self._best(found)
        has_kernels = any(change.kind == "fuse" for each in found for change in each.changes)
        if has_kernels and not self._is_enough(state):
            with self._spending(0.2):
                if self._work > 0.75 * MOST_WORK or not state.changes:
                    self._descend(self.start, _REUSE_FIRST, found)
        found = [self._best(found)]
        with self._spending(1):
            self._prune(found)
            if options.caution:
                self._hasten(found)
            for node in found[-1].profile.summits[:1]:  # even at the floor there may be a choice
                next(self._tried(found[-1], self._site(found[-1], node), "swap"), None)
        return found[-1]

    @contextmanager
    def _spending(self, share: float) -> Iterator[None]:
        """Give the block up when it has used this share of the work that is left."""
        self._reserve = self._work * (1 - share)
        try:
            yield
        except OutOfWorkError:
            self.is_finished = False

    def obstacles(self, state: State) -> list[Reason]:
        """What stands in the way at a state's peak."""
        sites = self._reasons.get(state.peak, ())
        met = list(complaints(state.profile, sites))
        for node in state.profile.summits[:1]:
            source = node.visit.text.source
            if self.options.only not in (None, source) and (source.cell is None or not met):
                met.insert(0, Reason(node.visit, "the peak is in code that this plan may not edit"))
            elif not (sites or self._is_enough(state)) or not (self.is_finished or met):
                met.append(Reason(node.visit, "the search ended before it had tried everything"))
            if len(state.path) >= _MOST_STEPS:
                return [Reason(node.visit, f"a search ends after {_MOST_STEPS} changes")]
        return at_the_peak(state.profile, met)

    def _everywhere(self, found: list[State]) -> None:
        """The lowest peak, and then one change at each of the next highest places."""
        state = self._descend(self.start, SMALL_FIRST, found)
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
        tiled = [_place(node) for node in state.profile.summits if tile.is_tiled(node.visit)]
        for place in tiled[:_MOST_PLACES]:
            if site := self._site_at(state, place):
                tried, quick = self._tried(state, site, "fuse"), _HASTENED * state.profile.seconds
                better = (s for s in tried if s.peak <= state.peak and s.profile.seconds < quick)
                found.append(state := next(better, state))

    def _best(self, states: list[State]) -> State:
        """The smallest diff that fits; or else the lowest peak, if each change earns its place."""
        lowest, budget = min(state.peak for state in states), self.options.budget
        if budget is not None and lowest <= budget:
            fitting = (state for state in states if state.peak <= budget)
            return min(fitting, key=lambda state: (*self._effort(state), state.peak))
        low = [state for state in states if state.peak <= self.start.peak - self._step]

        def cost(state: State) -> float:
            times = state.profile.seconds / (self.start.profile.seconds + 1e-12)
            count = sum(_REDUCING if _is_reducing(c) else 1 for c in state.changes)
            edits = 0.75 * count**0.85 + state.size / 40
            return float(state.peak + self._step * (edits + math.log2(times + 1e-9)))

        return min([self.start, *low], key=cost)

    def _effort(self, state: State) -> tuple[int, ...]:
        """Of states that fit, the one with the least of this is taken."""
        return (state.size,)

    def _is_enough(self, state: State) -> bool:
        if self.options.budget is not None:
            return state.peak <= self.options.budget
        if self.options.prices - {TIME, *(change.price for change in state.changes)}:
            return False
        # What the tiles of a loop take is not worth further edits inside it.
        margin = self._step * (4 if any(c.tile or c.kind == "lists" for c in state.changes) else 1)
        return state.peak - min(state.profile.kept, self._floor) <= margin

    def _descend(self, state: State, order: tuple[str, ...], found: list[State]) -> State:
        while not self._is_enough(state) and len(state.path) < _MOST_STEPS:
            if (better := self._improve(state, state, order, _LOOKING_AHEAD)) is None:
                break
            found.append(state := better)
            recent = state.path[-_MOST_FRUITLESS:]
            if len(recent) == _MOST_FRUITLESS and state.peak > recent[0].peak - 4 * self._step:
                break
        return state

    def _improve(
        self, state: State, mark: State, order: tuple[str, ...], depth: int
    ) -> State | None:
        """A state below `mark`, from the first pass that has one.

        It is one change on from `state`; or more, where the first only opens the way.
        """
        if not state.profile.summits:
            return None
        site = self._site(state, state.profile.summits[0])
        self._reasons.setdefault(state.peak, []).append(site)
        is_picky, best = self.options.budget is not None, list[State]()
        for kind in order:
            found, ways = [], []
            for other in self._tried(state, site, kind):
                assert other.change
                if self._is_lower(other, mark):
                    found.append(other)
                    if kind != "tile" and not is_picky and not self._is_still_high(other):
                        del found[:-1]
                        break
                # Of two sweeps, the first may leave the peak above the mark.
                elif other.change.prepares or (state is not mark and self._is_lower(other, state)):
                    ways.append(other)
            for way in ways[:_MOST_WAYS] if depth and not found and not best else ():
                if onward := self._improve(way, mark, order, depth - 1):
                    found.append(onward)
                    break
            best += found
            if best and (not is_picky or kind == "reuse" or kind == "tile"):
                break
        return min(best, key=self._rank, default=None)

    def _is_still_high(self, state: State) -> bool:
        """Whether a new kernel is itself at the peak, so that a shorter one may do more."""
        assert state.change and state.previous
        line, levels = state.previous.peak - self._step, state.profile.levels
        high = (node for node in state.profile.summits if levels[node.time] > line)
        return state.change.kind == "fuse" and any(_place(n) in state.change.code for n in high)

    def _is_lower(self, state: State, other: State) -> bool:
        """High points of nearly equal height must all fall, so it is progress when one does."""
        if self.options.budget is not None and state.peak <= self.options.budget:
            return True
        line = other.peak - self._step
        is_no_higher = state.peak <= other.peak + self._step // 4
        return is_no_higher and state.profile.above(line) < other.profile.above(line)

    def _rank(self, state: State) -> tuple[float, ...]:
        if self.options.budget is not None and state.peak <= self.options.budget:
            return -1, *self._effort(state), state.profile.seconds
        slowness = round(math.log(state.profile.seconds + 1e-9, 1.2))
        return round(state.profile.mass / self._step), slowness, state.size

    def _site(self, state: State, node: Node) -> Site:
        options, before, now = self.options, self.start.profile.seconds, state.profile.seconds
        # Half of the time that other changes have saved stays saved.
        spare = _SLOWEST * before + 1e-4 - max(now, (before + now) / 2)
        spare = math.inf if TIME in options.prices else spare
        aim = Aim(
            options.budget,
            max(self._avoidable // 24, _LEAST),
            spare,
            {} if spare == math.inf else dict(options.caution),
            self.start.profile.grace,
        )
        return Site(state.profile, node, self._notebook, aim, self.start.profile.graph)

    def _site_at(self, state: State, place: str) -> Site | None:
        nodes = (node for node in state.profile.summits if _place(node) == place)
        return next((self._site(state, node) for node in nodes), None)

    def _tried(self, state: State, site: Site, kind: str) -> Iterator[State]:
        seen: set[object] = set()
        for change in self._proposed(kind, site) if kind in (*self.options.kinds, "layout") else ():
            if change.key not in seen and len(seen) < _MOST_TRIED:
                seen.add(change.key)
                other = None
                with self._attempting(site, kind):
                    other = self._after(state, site, change)
                if other:
                    yield other

    @contextmanager
    def _attempting(self, site: Site, kind: str) -> Iterator[None]:
        """A pass that is blocked or crashes has nothing more to propose; the others may."""
        with shielded(f"trying a rewrite ({kind})", but=(OutOfWorkError,)):
            try:
                yield
            except BlockedError as error:
                site.reasons.append(str(error))
            except (NotUnderstoodError, RecursionError):
                site.reasons.append("the code is too intricate to rewrite")
            except OutOfWorkError:
                raise
            except Exception as error:
                self.faults.append("".join(traceback.format_exception(error)))
                site.reasons.insert(0, f"memexplorer failed while trying a rewrite ({kind})")
                raise

    def _proposed(self, kind: str, site: Site) -> Iterator[Change]:
        try:
            with self._attempting(site, kind):
                yield from self.passes[kind](site)
        finally:
            self._work, site.work = self._work - site.work - 20, 0

    def _after(self, state: State, site: Site, change: Change) -> State | None:
        """It raises BlockedError if the change is unsafe."""
        options, source = self.options, change.text.source
        is_slow = change.key[:2] in options.slow and TIME not in options.prices
        if is_slow or change.key[:2] in options.banned or options.only not in (None, source):
            return None
        if _is_reducing(change) and any(map(_is_reducing, state.changes)):
            return None
        if change.computes and (
            why := max(map(self._evidence.objection, change.visits), default="")
        ):
            raise BlockedError(why)
        if change.key[:2] in options.inexact:
            change.rounds, change.is_magnified = [*change.rounds, *change.may_round], True
        safety.admit(site, change, is_for_a_budget=options.budget is not None)
        # Whoever accepts a price accepts its first sentence.
        if change.price and not any(price.startswith(change.price) for price in options.prices):
            self.priced.setdefault(change.price, change)
            return None  # it is offered as a choice
        if not state.edits.keys().isdisjoint(change.others) or (change.others and options.only):
            return None
        edits = state.edits | change.others | {source: change.applied()}
        profile = self._profile(edits)
        if profile is None or not _keeps_results(state.profile, profile, change):
            return None
        safety.confirm(site, change, edits)
        return State(profile, edits, state, change, _place(site.node))

    def _profile(self, edits: dict[Source, str]) -> Profile | None:
        """None if the edited code may fail where the user's did not."""
        if (key := tuple(edits.items())) not in self._profiles:
            if self._work - self._reserve < self.start.profile.graph.work:
                raise OutOfWorkError
            graph = self._graph(edits)
            self._work -= graph.work + 100
            is_sound = graph.is_whole and graph.visits and self._is_as_sure(graph)
            self._profiles[key] = Profile(graph) if is_sound else None
        return self._profiles[key]

    def _graph(self, edits: dict[Source, str]) -> Graph:
        return build(self._entry, self._evidence, edits)

    def _is_as_sure(self, graph: Graph) -> bool:
        return problems(graph) <= self._problems

    def _prune(self, found: list[State]) -> None:
        """Add states without the changes that the last one's peak does not need."""
        state, budget = found[-1], self.options.budget
        height = budget if budget is not None and state.peak <= budget else state.peak + self._step
        slowest = max(_SLOWEST * self.start.profile.seconds, state.profile.seconds)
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
        """A quick test: put the old lines back, if they can be, and see the peak rise."""
        change = step.change
        assert change
        text, indent = state.edits[change.text.source], change.text.indent(change.statements[0])
        old, new = (f"\n{indented(code, indent)}\n" for code in (change.old_code, change.code))
        if change.extra or not change.code or text.count(new) != 1:
            return False
        profile = self._profile(state.edits | {change.text.source: text.replace(new, old)})
        return profile is not None and profile.peak > height

    def _again(self, state: State, model: State) -> State | None:
        wanted, site = model.change, self._site_at(state, model.place)
        if not site and state.profile.summits:
            site = self._site(state, state.profile.summits[0])
        if not (wanted and site):
            return None
        same = [c for c in self._proposed(wanted.kind, site) if c.key[:2] == wanted.key[:2]]
        same.sort(key=lambda change: change.code != wanted.code)
        with self._attempting(site, wanted.kind):
            return self._after(state, site, same[0]) if same else None
        return None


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
    return code_of(node.visit.text, [node.visit.statement])
