"""The whole way from a failed allocation to a rerun that fits."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from ...core.sizes import MIB, format_size
from ...diagnose import segments
from ...diagnose.hidden import listing
from ...diagnose.holders import collector_off, look
from ...diagnose.out_of_memory import PostMortem, examine
from ...sources import session as sessions
from ..analysis import Analysis
from ..fix import HARMLESS, PRICED, Fix, Outcome, Progress, Remedy, Step, unchanged
from ..search import TIME, Options
from . import leftovers, remaking, shrinking
from .edits import releasing_before
from .planner import Planner, Prices, silently
from .rerun import FAILURE_WORK, Rerun

_SHARES = (0.9, 0.6, 0.3)  # of the room: a rewrite that leaves blocks stuck must go lower


def _fits(rerun: Rerun, remedies: list[Remedy], fix: Fix) -> bool:
    can_remake = remaking.clearing(rerun, remedies, fix.edits) is not None
    return can_remake and rerun.fits(remedies, fix.state.profile)


class Rescue(Planner):
    """What it works out holds until another cell runs, or memory changes."""

    def __init__(self, analysis: Analysis, case: PostMortem) -> None:
        super().__init__(analysis.record, analysis)
        self._analysis, self.case = analysis, case
        self._state = self._present()
        self._fixes: dict[Prices, Fix] = {}
        self._choices: list[Step] = []
        self._shrunk: dict[str, shrinking.Choice] = {}  # by price

    def _present(self) -> object:
        with sessions.reading(self.record):
            live = self.record.live[self.case.failure.space] // MIB
        return live, self._analysis.span.study.entry and self._analysis.notebook

    def fix(self, prices: Prices = frozenset(), say: Progress = silently) -> Fix:
        if (state := self._present()) != self._state and (session := sessions.writing(self.record)):
            self.case = examine(look(session), self._analysis.span)
            self._state, self._fixes = state, {}
        if prices not in self._fixes:
            if prices:
                self.fix()
            with collector_off():
                self._fixes[prices] = self._solve(Rerun(self._analysis, self.case), prices, say)
        return self._fixes[prices]

    def choices(self, fix: Fix) -> list[Step]:
        return [] if fix.options.prices - {TIME} else list(self._choices)

    def verify(self, fix: Fix, say: Progress = silently) -> Outcome:
        now = self.fix(fix.options.prices - {TIME}, say)
        deleted = [{name for r in each.remedies for name in r.deletes} for each in (fix, now)]
        if not deleted[0] <= deleted[1] and self._is_live(deleted[0] - deleted[1]):
            return Outcome(False, "cells that ran since then read what it deletes; ask again")
        if fix.changes and now.edits == fix.edits and now.outcome:
            return now.outcome
        return super().verify(fix, say)

    def _is_live(self, names: set[str]) -> bool:
        session = sessions.writing(self.record)
        return bool(session and not names.isdisjoint(session.shell.namespace()))

    def _solve(self, rerun: Rerun, prices: Prices, say: Progress) -> Fix:
        certain = list(leftovers.certain(rerun))
        if self.case.failure.status:
            return self._outside(rerun, certain)
        lossless = [*certain, *leftovers.spare(rerun)]
        variables = list(leftovers.unread(rerun))
        unread = [r for r in variables if r.step.price in (*prices, "")]
        if choice := next((self._shrunk[p] for p in prices if p in self._shrunk), None):
            fix = self._pruned(rerun, None, [*lossless, *unread], len(certain), choice)
            fix.options = Options(prices=prices)
            return fix
        self._choices = self._choices if prices else []
        if not prices and (in_turn := list(shrinking.threads_in_turn(rerun))):
            self._choices, fix = [self._offered(in_turn[0])], unchanged(rerun.peak, [])
            fix.short = self.case.short
            return fix
        lowest, searched = None, prices - {r.step.price for r in variables}
        for remedies in [lossless, *[lossless + unread] * bool(unread)]:
            fits = rerun.fits(remedies)
            for lowest in () if fits else self._rewrites(rerun, remedies, searched, say):
                fits = bool(lowest.outcome and lowest.outcome.ok)
            if fits:
                fix = self._pruned(
                    rerun, None if rerun.fits(remedies) else lowest, remedies, len(certain)
                )
                fix.options = dataclasses.replace(fix.options, prices=fix.options.prices | prices)
                return fix
        remedies = [*lossless, *unread]
        if not prices:
            self._choices = list(self._priced(rerun, remedies, variables, lowest))
        fix = unchanged(rerun.peak, [], prices)
        can_lower = lowest is not None and bool(lowest.changes) and lowest.outcome is None
        fix.short = max(
            rerun.short(remedies, lowest.state.profile if lowest and can_lower else None), 1
        )
        fix.free = rerun.room(remedies)
        fix.obstacles = self._obstacles(lowest, fix.free)
        return fix

    def _obstacles(self, lowest: Fix | None, room: int) -> list[str]:
        sizes = shrinking.results(lowest.state.profile) if lowest else Counter[str]()
        if sizes.total() > room:
            names = [name for name, size in sizes.most_common(3) if size * 8 > sizes.total()]
            names = [name for name in names if name.isidentifier()]
            where = f" in {listing(names)}" * bool(names)
            return [f"what it keeps{where} takes {format_size(sizes.total())}"]
        if lowest and lowest.outcome:
            size = format_size(lowest.peak_after)
            return [f"a rewrite to {size} was found, but {lowest.outcome.reason}"]
        return lowest.obstacles[:1] if lowest else []

    def _rewrites(
        self, rerun: Rerun, remedies: list[Remedy], prices: Prices, say: Progress
    ) -> Iterator[Fix]:
        """Ever lower rewrites, up to one that fits. Only such a one has been checked."""
        analysis, room = self._analysis, rerun.room(remedies)
        if room <= 0 or not rerun.profile.graph.nodes:
            return
        only = None
        for budget in (None, *(int(share * room) for share in _SHARES)):
            fix = analysis.best(Options(budget, prices=prices, only=only), FAILURE_WORK)
            if fix.changes and remaking.clearing(rerun, remedies, fix.edits) is None:
                only = self.span.source
                fix = analysis.best(Options(budget, prices=prices, only=only), FAILURE_WORK)
            is_roomy = budget is not None or fix.peak_after <= 0.8 * room
            if is_roomy and _fits(rerun, remedies, fix) and fix.changes:
                fix = analysis.checked(Options(budget, prices=prices, only=only), say)
                if fix.changes and _fits(rerun, remedies, fix):
                    analysis.verify(fix, say)
                    yield fix
                    return
            yield dataclasses.replace(fix, outcome=None)
            if budget is not None and fix.peak_after > budget:
                return

    def _pruned(
        self,
        rerun: Rerun,
        rewrite: Fix | None,
        remedies: list[Remedy],
        certain: int,
        choice: shrinking.Choice | None = None,
    ) -> Fix:
        """Without the remedies that are not needed. Where needs are unknown, the lossless stay."""
        profile = choice.profile if choice else rewrite.state.profile if rewrite else None
        last = [choice.remedy] if choice else []
        edited = choice.remedy.edits if choice else rewrite.edits if rewrite else {}
        deletions = [remedy for remedy in remedies[certain:] if remedy.deletes]
        others = [] if rerun.unsized else remedies[certain : len(remedies) - len(deletions)]
        remade = [remedy for remedy in remedies[:certain] if remedy.deletes]
        # The smallest variables go first, and then what costs most to do without.
        for remedy in [*deletions[::-1], *others[::-1], *remade]:
            fewer = [other for other in remedies if other is not remedy]
            if remedy in remade and rerun.start(fewer) > rerun.start(remedies):
                continue  # it loses nothing, so it goes only where it frees nothing
            can_remake = remaking.clearing(rerun, fewer, edited) is not None
            if can_remake and rerun.fits([*fewer, *last], profile):
                remedies = fewer
        clearing = remaking.clearing(rerun, remedies, edited) or []
        remedies = [*leftovers.with_savings(rerun, remedies), *clearing, *last]
        if rewrite:
            fix = dataclasses.replace(rewrite, remedies=remedies)
        else:
            fix = unchanged(rerun.peak, remedies)
            fix.promised = choice and choice.profile.peak + rerun.missing
            fix.outcome = PRICED if fix.prices else HARMLESS
        fix.room, fix.unsized = rerun.room(remedies), rerun.unsized
        return fix

    def _priced(
        self, rerun: Rerun, remedies: list[Remedy], variables: list[Remedy], lowest: Fix | None
    ) -> Iterator[Step]:
        """The choices that would each make it fit."""
        for remedy in (remedy for remedy in variables if remedy.step.price):
            if rerun.fits([*remedies, remedy]):
                step = leftovers.with_savings(rerun, [*remedies, remedy])[-1].step
                yield dataclasses.replace(step, message=f"{step.message} {step.price}")
                break
        for step in self._analysis.choices(lowest) if lowest else ():
            assert lowest
            options = dataclasses.replace(
                lowest.options, prices=lowest.options.prices | {step.price}
            )
            if rerun.fits(remedies, self._analysis.best(options).state.profile):
                yield step
        makers = (shrinking.shorter_list, shrinking.single_precision, shrinking.smaller_batch)
        found = (choice for make in makers for choice in make(rerun, remedies))
        for choice in found if rerun.profile.graph.turns else ():
            if rerun.fits([*remedies, choice.remedy], choice.profile):
                yield self._offered(choice)

    def _offered(self, choice: shrinking.Choice) -> Step:
        self._shrunk[(step := choice.remedy.step).price] = choice
        return dataclasses.replace(step, message=f"{step.message} {step.price}")

    def _outside(self, rerun: Rerun, certain: list[Remedy]) -> Fix:
        """The size of the request is unknown, so everything that loses nothing goes."""
        case = self.case
        remedies = leftovers.with_savings(rerun, [*certain, *leftovers.spare(rerun)])
        cached = sum(chunk.size for chunk in case.failure.chunks if chunk.whole)
        if segments.pool_growth(case.span) * 2 >= cached > 0:  # the cell would fill it again
            remedies += releasing_before(self._analysis, case.failure.stack, cached)
        is_hopeful = cached + sum(r.step.saved_bytes for r in remedies) >= 16 * MIB
        fix = unchanged(rerun.profile.peak, remedies * is_hopeful)
        fix.outcome, fix.short = HARMLESS if is_hopeful else None, int(not is_hopeful)
        return fix
