"""The makers of plans: what they all answer, and the two that start from a cell that has run."""

import abc
import ast
import builtins
import dataclasses
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ...core.operands import parse
from ...core.record import Record
from ...core.recorder import own_work
from ...core.spans import Span
from ...sources import session as sessions
from ..code.liveness import taken_by
from ..model.prices import Accepted
from ..model.runs.data import irreplaceable
from ..model.runs.history import FULL_WORK
from ..verify.check import check
from ..verify.compare import MismatchError
from ..verify.private import UncheckedError
from .cell import CellScope
from .fix import Fix, unchanged
from .goal import Goal
from .outcome import NOTHING_TO_CHECK, Outcome, Progress, silently
from .scope import MOST_WORK
from .start import Starts
from .step import Remedy, Step

CARD_WORK = 3000  # in expressions; about 50 ms


class Planner(abc.ABC):
    """What a `Plan`, a button or a magic asks for, whichever way the plan is made."""

    record: Record

    @abc.abstractmethod
    def fix(self, prices: Accepted = frozenset(), say: Progress = silently) -> Fix:
        """Returns the checked plan, with the choices that have these prices."""

    def choices(self, fix: Fix) -> list[Step]:
        """Returns the steps that `fix` leaves out because they have a price."""
        return list(fix.choices)

    @abc.abstractmethod
    def verify(self, fix: Fix, say: Progress = silently) -> Outcome:
        """Checks that a plan is right for the kernel as it is now."""

    @abc.abstractmethod
    def before(self, fix: Fix) -> str:
        """Returns the code to run once, before the cells run again."""


class Proposal(NamedTuple):
    """A cell's plan with all that its button needs, so that drawing it takes no search."""

    record: Record
    span: Span
    key: str
    fix: Fix
    before: str
    choices: list[Step]


class CellPlanner(Planner):
    """`key` names it among a cell's plans: it is empty, or the kind of a finding.

    It has no scope if its finding belongs to no cell.
    """

    def __init__(self, record: Record, scope: CellScope | None, key: str = "") -> None:
        self.record, self._scope, self.key = record, scope, key

    @property
    def scope(self) -> CellScope:
        assert self._scope
        return self._scope

    @property
    def span(self) -> Span:
        return self.scope.span

    def see(self, cells: Iterable[str]) -> None:
        """Takes in the editor's cells, which may read what a plan would remove."""
        if self._scope:
            self._scope.editor = tuple(cells)

    @abc.abstractmethod
    def preview(self, most_work: int = MOST_WORK) -> Fix:
        """Returns the plan for a button. It may be unchecked, and with little work unfinished."""

    def proposal(self, fix: Fix, choices: list[Step] | None = None) -> Proposal:
        """Unless choices are given, it looks for them only if the plan has no steps."""
        before = self.before(fix) if fix.is_finished and not fix.is_empty else ""
        if choices is None:
            choices = self.choices(fix) if fix.is_finished and fix.is_empty else []
        return Proposal(self.record, self.span, self.key, fix, before, choices)

    def verify(self, fix: Fix, say: Progress = silently) -> Outcome:
        if fix.changes:
            return self.scope.verify(fix, say)
        if fix.is_empty:
            return NOTHING_TO_CHECK
        session = sessions.writing(self.record)
        if gone := _read_by(fix.remedies).difference(session.shell.namespace() if session else ()):
            return Outcome(False, f"`{min(gone)}` is no longer defined")
        return fix.untried_outcome

    def before(self, fix: Fix) -> str:
        session = sessions.writing(self.record)
        code = fix.before(session.shell.namespace().keys() - self._kept(fix) if session else ())
        return code if session and session.shell.has_magics else _without_magics(code)

    def _kept(self, fix: Fix) -> set[str]:
        """Returns the names that the edits no longer define, and whose values must stay even so."""
        if not (fix.removes and fix.notebook):
            return set()
        data = irreplaceable(fix.start.profile.graph, fix.removes)
        escaped = filter(fix.notebook.has_escaped, fix.removes)
        return data.union(escaped, Starts(self.scope).made_later(fix.removes)) - set(fix.deletes)

    def started(self, fix: Fix, most_work: int = FULL_WORK) -> Fix:
        """Notes where a plan's rerun starts.

        If that may repeat a change or lose data, it returns an empty plan, with this as a choice.
        """
        if fix.is_empty or not (fix.edits or self.span.failures):
            return fix
        start = Starts(self.scope, most_work).of(fix.edits)
        fix.reruns, fix.warning = list(start.cells), start.warning
        if start.is_right or not (self.span.error or start.loses):
            return fix
        step = start.step(self.span)
        if fix.prices or fix.goal.prices.issuperset(step.prices):
            return fix
        empty = unchanged(fix.peak_before, [], fix.goal.prices)
        empty.warning, empty.unsized = start.warning, fix.unsized or "the rerun"
        empty.choices = [dataclasses.replace(step.as_a_choice(), saved_bytes=fix.saving)]
        return empty


class Rewriting(CellPlanner):
    """Its plans come from a search."""

    def __init__(self, scope: CellScope, goal: Goal, key: str = "") -> None:
        super().__init__(scope.record, scope, key)
        self._goal = goal

    def preview(self, most_work: int = MOST_WORK) -> Fix:
        fix = self.scope.best(self._goal, most_work)
        return self.started(fix, FULL_WORK if most_work >= MOST_WORK else most_work)

    def fix(self, prices: Accepted = frozenset(), say: Progress = silently) -> Fix:
        return self.started(self.scope.checked(self._goal.accepting(prices), say))

    def choices(self, fix: Fix) -> list[Step]:
        return super().choices(fix) or self.scope.choices(fix)

    def before(self, fix: Fix) -> str:
        code = super().before(fix)
        has_failed = fix.changes and self.span.error and self.span.is_cell
        return f"{code}\n%gpumem free traceback".lstrip("\n") if has_failed else code


class Mending(CellPlanner):
    """Its plans are made of a finding's remedies."""

    def __init__(
        self, record: Record, scope: CellScope | None, remedies: list[Remedy], key: str
    ) -> None:
        super().__init__(record, scope, key)
        self.remedies = remedies

    def preview(self, most_work: int = MOST_WORK) -> Fix:
        return self._taking(frozenset())

    def fix(self, prices: Accepted = frozenset(), say: Progress = silently) -> Fix:
        fix = self._taking(prices)
        fix.outcome = None if fix.is_empty else self.verify(fix, say)
        return fix

    def verify(self, fix: Fix, say: Progress = silently) -> Outcome:
        """An edit with a trial has a proof too, so it stands where the trial cannot be run."""
        for change, profile in (remedy.trial for remedy in fix.remedies if remedy.trial):
            say("Checking the edit…")
            liveness = self.scope.notebook.liveness(change.text)
            try:
                with sessions.get().holding() as session, own_work(), suppress(UncheckedError):
                    check(session, change, profile, liveness)
            except MismatchError as error:
                return Outcome(False, str(error), is_wrong=True)
        return super().verify(fix, say)

    def _taking(self, prices: Accepted) -> Fix:
        taken = [remedy for remedy in self.remedies if prices.issuperset(remedy.step.prices)]
        fix = self._made_of(taken, prices)
        fix.choices += [r.step.as_a_choice() for r in self.remedies if r not in taken]
        return fix

    def _made_of(self, taken: list[Remedy], prices: Accepted) -> Fix:
        if self._scope is None:
            return unchanged(0, taken, prices)
        fix = unchanged(self.span.tally(self.scope.space).peak, taken, prices)
        likeness = {source: text for r in taken for source, text in r.likeness.items()}
        if fix.edits and (peaks := self.scope.peaks_with(fix.edits | likeness)):
            fix.peak_before, fix.promised = peaks
        if self.span.failures:  # only the post-mortem works out what a rerun needs
            fix.unsized = "the rerun"
        return self.started(fix)


def _read_by(remedies: list[Remedy]) -> set[str]:
    """Returns the variables that the remedies' code needs."""
    body = parse(re.sub(r"(?m)^%.*", "", "\n".join(remedy.code for remedy in remedies))).body
    imported = {alias.name for s in body if isinstance(s, ast.Import) for alias in s.names}
    return taken_by(body) - imported - vars(builtins).keys()


def _without_magics(code: str) -> str:
    """Returns the same code for a script."""

    def call(match: re.Match[str]) -> str:
        if match[1] == "limit":
            return f"memexplorer.set_limit({match[2]!r})"
        return f"memexplorer.release({', '.join(map(repr, match[2].split()))})"

    new = re.sub(r"(?m)^%gpumem (free|limit) (.*)", call, code)
    return code if new == code else f"import memexplorer\n{new}"
