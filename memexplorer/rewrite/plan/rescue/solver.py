"""The whole way from a failed allocation to a rerun that fits, and the ways that have a price."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

from ....core.operands import Source, Tensor
from ....core.sizes import MIB
from ....diagnose import segments
from ....diagnose.findings import card_seconds
from ....diagnose.out_of_memory import PostMortem
from ...code.deadline import OutOfTime, keep_time, within
from ...graph import Graph
from ...model.memory import Profile
from ...model.prices import Accepted, Prices
from ...model.runs.history import FULL_WORK
from ..cell import CellScope
from ..cures.edits import releasing_before
from ..fix import Fix, unchanged
from ..goal import Goal
from ..obstacles import Obstacle, Why
from ..outcome import Progress, silently
from ..planner import CARD_WORK
from ..start import Start, Starts
from ..step import RESTART, Remedy, Step
from . import leftovers, remaking, shrinking
from .rerun import FAILURE_WORK, Rerun

_SHARES = (0.9, 0.6, 0.3)  # of the room: a rewrite that leaves blocks stuck must go lower
_DRAFT_WORK = 5 * CARD_WORK  # for each of a card's graphs and searches
_MOST_LOSSES = 3  # among the choices


class Way(NamedTuple):
    """What a plan may use beyond the remedies that lose nothing."""

    losses: tuple[Remedy, ...] = ()
    prices: Accepted = frozenset()  # of rewrites
    shrunk: Remedy | None = None  # which makes the cell itself need less
    may_rewrite: bool = False


class Offer(NamedTuple):
    """A choice, with the way and the plan that it stands for."""

    step: Step
    way: Way
    fix: Fix  # which has not been checked


class Solver:
    """Finds a rerun that fits. It tries releases, then rewrites, and then what has a price.

    Once `solve` has run, `fix` is the plan that has no price, and `offers` are the choices.
    A draft checks nothing and tries no call. If it runs out of time, its plan is not finished.
    """

    fix: Fix

    def __init__(
        self, scope: CellScope, case: PostMortem, goal: Goal, *, is_draft: bool = False
    ) -> None:
        self._goal = goal
        self._scope, self._case, self._is_draft = scope, case, is_draft
        self._seconds = card_seconds() if is_draft else math.inf
        self._work = _DRAFT_WORK if is_draft else FAILURE_WORK
        profile = Profile(Graph(is_whole=False))
        with within(self._seconds / 2):
            profile = scope.profile(self._work)
        self.rerun = Rerun(scope, case, profile, goal.budget, may_try=not is_draft)
        self._starts = Starts(scope, _DRAFT_WORK if is_draft else FULL_WORK)
        self._certain: list[Remedy] = []  # for what the failed run left
        self._lossless: list[Remedy] = []  # all that have no price, the certain ones first
        self._lowest: Fix | None = None  # of the rewrites that were tried
        self.offers: list[Offer] = []
        self._taken: dict[Prices, Fix] = {}

    def solve(self, say: Progress = silently) -> Self:
        with within(self._seconds * 0.75):
            self._need(is_finished=self.rerun.profile.graph.is_whole)
            fix, offers = self._solve(say)
            self._need(is_finished=not self._starts.is_cut_short)
            self.fix, self.offers, fix.choices = fix, offers, [offer.step for offer in offers]
            return self
        self.fix = self._nothing(self._case.short)
        self.fix.is_finished = False
        return self

    def taking(self, prices: Accepted, say: Progress) -> Fix:
        """Returns the plan with the one choice that uses most of these prices. One is enough."""
        accepted = (offer for offer in self.offers if prices.issuperset(offer.step.prices))
        for offer in sorted(accepted, key=lambda offer: -len(offer.step.prices)):
            if (own := offer.step.prices) not in self._taken:
                fix = self._cure(offer.way, say) if offer.fix.changes else offer.fix
                if fix is None or not set(fix.prices) <= set(offer.fix.prices):
                    continue
                fix.goal = fix.goal.accepting(own)
                self._taken[own] = fix
            return self._taken[own]
        return self.fix

    def _need(self, *, is_finished: bool) -> None:
        """Makes a draft give up, if a graph or a search needed more work than it allows."""
        if self._is_draft and not is_finished:
            raise OutOfTime

    def _solve(self, say: Progress) -> tuple[Fix, list[Offer]]:
        rerun, start = self.rerun, self._starts.of(())
        rerun.regained = self._regained(start)
        self._certain = list(leftovers.certain(rerun, self._starts))
        if start.cells and self._clearing(self._certain, {}) is None:  # those cells may use them
            self._certain = [remedy for remedy in self._certain if not remedy.deletes]
        self._lossless = [*self._certain, *leftovers.spare(rerun, self._certain)]
        if self._case.failure.status:
            return self._by_default(Way(), self._outside())
        if in_turn := list(shrinking.threads_in_turn(rerun)):
            return self._nothing(self._case.short), self._offers([Way(shrunk=in_turn[0])])
        if fix := self._cure(way := Way(may_rewrite=True), say):
            return self._by_default(way, fix)
        keep_time()
        losses, lowest = leftovers.losses(rerun, self._starts), self._lowest
        losses = [remedy for remedy in losses if self._clearing([remedy], {}) is not None]
        offers = self._losing(losses)
        fix = self._hopeless(lowest, is_advised=not offers)
        return fix, [*offers, *self._offers(self._other_ways(lowest))]

    def _by_default(self, way: Way, fix: Fix) -> tuple[Fix, list[Offer]]:
        """Returns a plan as the solution, or as a choice if it would repeat a change."""
        if not fix.prices or fix.is_empty:
            return fix, []
        return self._nothing(self._case.short), [_offer(way, fix)]

    def _unchanged(self) -> Fix:
        others = self.rerun.neighbours
        fix = unchanged(self.rerun.peak + others.guests.total(), [])
        fix.neighbours = others
        return fix

    def _nothing(self, short: int) -> Fix:
        """Returns an empty plan, which leaves the cell so many bytes short."""
        fix = self._unchanged()
        fix.short, fix.unsized = max(short, 1), self.rerun.unsized
        fix.warning = self._starts.warning_so_far()
        return fix

    def _hopeless(self, lowest: Fix | None, *, is_advised: bool) -> Fix:
        """Returns an empty plan that says how near the lowest rewrite came, and why no nearer."""
        rerun, remedies = self.rerun, self._lossless
        can_lower = lowest is not None and bool(lowest.changes) and lowest.outcome is None
        profile = lowest.state.profile if lowest and can_lower else None
        fix = self._nothing(rerun.short(remedies, profile))
        fix.free = rerun.room(remedies)
        fix.obstacles = _obstacles(lowest, fix.free)
        if is_advised and rerun.profile.graph.visits and rerun.missing * 20 <= rerun.peak:
            fix.advice = shrinking.smaller_input(rerun, remedies, 2 * self._work)
        return fix

    def _losing(self, losses: list[Remedy]) -> list[Offer]:
        """Offers each loss that is enough, alone or with a rewrite, or else several together."""
        enough = [remedy for remedy in losses if self.rerun.fits([*self._lossless, remedy])]
        alone = (enough or losses)[:_MOST_LOSSES]
        offers = self._offers(Way((remedy,), may_rewrite=True) for remedy in alone)
        if losses[1:] and not enough:  # a rewrite may yet fail its check
            offers += self._offers([Way(tuple(losses), may_rewrite=not offers)])
        return offers

    def _other_ways(self, lowest: Fix | None) -> Iterator[Way]:
        rerun, remedies = self.rerun, self._lossless
        if lowest and lowest.notebook and not self._is_draft:
            for step in self._scope.choices(lowest):
                yield Way(prices=frozenset(step.prices), may_rewrite=True)
        elif lowest:
            self._need(is_finished=not lowest.priced)
        makers = {"lists": shrinking.shorter_list, "precision": shrinking.single_precision}
        for make in (make for kind, make in makers.items() if kind in self._goal.kinds):
            keep_time()
            if rerun.profile.graph.visits:
                found = make(rerun, remedies)
                yield from (Way(shrunk=r) for r in found if rerun.fits([*remedies, r], r.profile))

    def _offers(self, ways: Iterable[Way]) -> list[Offer]:
        found = ((way, self._cure(way, None)) for way in ways)
        return [_offer(way, fix) for way, fix in found if fix and fix.prices]

    def _cure(self, way: Way, say: Progress | None) -> Fix | None:
        """Returns a way's smallest plan that fits. With no `say`, a rewrite is not checked."""
        keep_time()
        remedies = [*self._lossless, *way.losses]
        if way.shrunk or self.rerun.fits(remedies):
            return self._pruned(None, remedies, way.shrunk)
        if not way.may_rewrite:
            return None
        for fix, fits in self._rewrites(remedies, way.prices, say):
            self._lowest = fix
            if fits:
                return self._pruned(fix, remedies, None)
        return None

    def _rewrites(
        self, remedies: list[Remedy], prices: Accepted, say: Progress | None
    ) -> Iterator[tuple[Fix, bool]]:
        """Yields ever lower rewrites, each with whether it will do."""
        scope, room = self._scope, self.rerun.room(remedies)
        if self._goal.budget is not None:
            room = min(room, self._goal.budget)
        if room <= 0 or not self.rerun.profile.graph.nodes:
            return
        goal = self._goal.accepting(prices)
        for budget in (None, *(int(share * room) for share in _SHARES)):
            fix = self._best(goal := dataclasses.replace(goal, budget=budget))
            if fix.changes and self._clearing(remedies, fix.edits) is None:
                fix = self._best(goal := dataclasses.replace(goal, only=self._case.span.source))
            is_roomy = budget is not None or fix.peak_after <= 0.8 * room
            if is_roomy and self._fits(remedies, fix):
                if say is None or self._is_draft:
                    yield fix, True
                    return
                fix = scope.checked(goal, say)
                if self._fits(remedies, fix):
                    yield fix, scope.verify(fix, say).ok
                    return
            yield dataclasses.replace(fix, outcome=None), False
            if budget is not None and fix.peak_after > budget:
                return

    def _best(self, goal: Goal) -> Fix:
        keep_time()
        fix = self._scope.best(goal, self._work)
        self._need(is_finished=fix.is_finished)
        return fix

    def _fits(self, remedies: list[Remedy], fix: Fix) -> bool:
        can_remake = bool(fix.changes) and self._clearing(remedies, fix.edits) is not None
        return can_remake and self.rerun.fits(remedies, fix.state.profile)

    def _clearing(self, remedies: list[Remedy], edits: Iterable[Source]) -> list[Remedy] | None:
        """Returns the deletions that the other cells need to run again, or None if they cannot."""
        return remaking.clearing(self.rerun, remedies, [*edits, *self._starts.of(edits).cells])

    def _regained(self, start: Start) -> int:
        """Returns the bytes by which making the failed run's inputs again raises the start."""
        entry, rows = self._case.span.study.entry, self.rerun.rows
        if not (entry and start.cells):
            return 0
        live, inputs = {row.key for row in rows}, map(entry.globals.get, start.spoilt)
        gone = {x.block: x.nbytes for x in inputs if type(x) is Tensor and x.block not in live}
        new = (row for row in rows if row.key >= self._case.span.first_serial)
        held = (row for row in new if {h.root for h in row.holders} & {*start.spoilt})
        return max(sum(gone.values()) - sum(row.size for row in held), 0)

    def _pruned(self, rewrite: Fix | None, remedies: list[Remedy], choice: Remedy | None) -> Fix:
        """Returns the plan of a rewrite or a choice, with those of the remedies that it needs."""
        rerun, last = self.rerun, [choice] if choice else []
        fix = dataclasses.replace(rewrite) if rewrite else self._unchanged()
        profile, edited = (rewrite.state.profile, rewrite.edits) if rewrite else (None, {})
        if choice and choice.profile:
            profile, edited = choice.profile, choice.edits
            fix.promised = profile.peak + rerun.missing + rerun.neighbours.guests.total()
        remedies = self._needed(remedies, edited, lambda own: rerun.fits([*own, *last], profile))
        fix.remedies = [*leftovers.with_savings(rerun, remedies), *last]
        self._begin(fix, remedies, edited)
        if not rewrite:
            fix.outcome = fix.untried_outcome
        is_on_record = bool(choice and choice.step.kind == "threads")
        fix.room, fix.unsized = rerun.room(fix.remedies), "" if is_on_record else rerun.unsized
        return fix

    def _needed(
        self, remedies: list[Remedy], edited: Iterable[Source], fits: Callable[[list[Remedy]], bool]
    ) -> list[Remedy]:
        """Drops the remedies that it fits without. Where needs are unknown, the lossless stay."""
        rerun, losses = self.rerun, remedies[len(self._lossless) :]
        others = [] if rerun.unsized else self._lossless[len(self._certain) :]
        remade = [remedy for remedy in self._certain if remedy.deletes]
        can_remake = self._clearing(remedies, edited) is not None
        for remedy in [*losses[::-1], *others[::-1], *remade]:  # what costs most goes first
            fewer = [other for other in remedies if other is not remedy]
            if remedy in remade and rerun.start(fewer) > rerun.start(remedies):
                continue  # it loses nothing, so it goes only where it frees nothing
            is_as_good = not can_remake or self._clearing(fewer, edited) is not None
            if is_as_good and fits(fewer):
                remedies = fewer
        return remedies

    def _begin(self, fix: Fix, remedies: list[Remedy], edited: Iterable[Source]) -> None:
        """Adds to a plan what keeps its rerun from repeating a change, or else the warning."""
        start, span = self._starts.of(edited), self._case.span
        if (clearing := self._clearing(remedies, edited)) is None:
            start = start.without_room()
        fix.remedies += clearing or []
        fix.reruns, fix.warning = list(start.cells), start.warning
        if start.warning:
            step = start.step(span)
            # Without these, a rerun of this cell alone fails aloud.
            names = [n for n in start.spoilt if start.is_right and not self.rerun.has_escaped(n)]
            fix.remedies.insert(0, Remedy(step, tuple(names), is_remade=True))

    def _outside(self) -> Fix:
        """Plans for a request outside the pool, whose size is unknown, by freeing all it may."""
        case, rerun = self._case, self.rerun
        remedies = leftovers.with_savings(rerun, self._lossless)
        cached = sum(chunk.size for chunk in case.failure.chunks if chunk.whole)
        if segments.pool_growth(case.span) * 2 >= cached > 0:  # the cell would fill it again
            remedies += releasing_before(self._scope, case.failure.stack, cached)
        if cached + sum(r.step.saved_bytes for r in remedies) < 16 * MIB:
            return self._nothing(1)
        fix = unchanged(rerun.profile.peak, remedies)
        self._begin(fix, self._lossless, fix.edits)
        fix.outcome, fix.unsized = fix.untried_outcome, rerun.unsized
        return fix


def _offer(way: Way, fix: Fix) -> Offer:
    """Returns a plan as one choice, which tells all its prices. A repeated change comes first."""
    steps = [step for step in fix.steps if step.prices]
    words = list(dict.fromkeys(step.as_a_choice().message for step in steps))
    own = next((step for step in steps if step.kind != RESTART), None)
    if own is None:
        words += [step.message for step in fix.steps if not step.prices]
    saved = sum(step.saved_bytes for step in (steps if own else fix.steps))
    step = dataclasses.replace(
        own or steps[0], message=" ".join(words), saved_bytes=saved, prices=fix.prices
    )
    return Offer(step, way, fix)


def _obstacles(lowest: Fix | None, room: int) -> list[Obstacle]:
    sizes = shrinking.results(lowest.state.profile) if lowest else Counter[str]()
    if sizes.total() > room:
        names = [name for name, size in sizes.most_common(3) if size * 8 > sizes.total()]
        named = tuple(filter(str.isidentifier, names))
        return [Obstacle(Why.LARGE_RESULTS, named, (sizes.total(),))]
    if lowest and lowest.outcome:
        return [Obstacle(Why.FAILED_TO_FIT, facts=(lowest.peak_after, lowest.outcome.reason))]
    return lowest.obstacles[:1] if lowest else []
