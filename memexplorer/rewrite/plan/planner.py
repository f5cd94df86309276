"""The makers of plans: one that searches for rewrites, and one with a fixed list of remedies."""

import ast
import builtins
import dataclasses
import re
from collections.abc import Iterable
from contextlib import suppress

from ...core.operands import parse
from ...core.record import Record
from ...core.recorder import own_work
from ...core.spans import Span
from ...sources import session as sessions
from ..code.liveness import taken_by
from ..model.runs.data import irreplaceable
from ..model.runs.history import FULL_WORK
from ..verify.check import check
from ..verify.compare import MismatchError
from ..verify.private import UncheckedError
from .analysis import Analysis
from .fix import HARMLESS, PRICED, Fix, Outcome, Progress, Remedy, Step, unchanged
from .search import MOST_WORK, Options
from .start import Starts

CARD_WORK = 3000  # in expressions; about 50 ms
Prices = frozenset[str]


def silently(_: str) -> None:
    pass


def _without_magics(code: str) -> str:
    """The same code, for a script."""

    def call(match: re.Match[str]) -> str:
        if match[1] == "limit":
            return f"memexplorer.set_limit({match[2]!r})"
        return f"memexplorer.release({', '.join(map(repr, match[2].split()))})"

    new = re.sub(r"(?m)^%gpumem (free|limit) (.*)", call, code)
    return "import memexplorer\n" * (new != code) + new


class Planner:
    """`key` names it among a cell's plans: it is empty, or the kind of a finding."""

    key = ""
    _doubtful: tuple[Fix, Step] | None = None

    def __init__(self, record: Record, analysis: Analysis | None) -> None:
        self.record, self.analysis = record, analysis

    @property
    def span(self) -> Span:
        assert self.analysis
        return self.analysis.span

    def see(self, cells: Iterable[str]) -> None:
        """Take in the editor's cells, which may read what a plan would remove."""
        if self.analysis:
            self.analysis.editor = tuple(cells)

    def preview(self, most_work: int = MOST_WORK) -> Fix:
        """For a button. It need not have been checked, nor with little work be finished."""
        return self.fix()

    def fix(self, prices: Prices = frozenset(), say: Progress = silently) -> Fix:
        """The checked plan, with the choices that have these prices."""
        raise NotImplementedError

    def choices(self, fix: Fix) -> list[Step]:
        """The steps that `fix` leaves out because they have a price."""
        raise NotImplementedError

    def verify(self, fix: Fix, say: Progress = silently) -> Outcome:
        if fix.changes and self.analysis:
            return self.analysis.verify(fix, say)
        if fix.is_empty:
            return Outcome(False, "there is nothing to change")
        code = re.sub(r"(?m)^%.*", "", "\n".join(remedy.code for remedy in fix.remedies))
        session = sessions.writing(self.record)
        body = parse(code).body
        imported = {a.name for s in body if isinstance(s, ast.Import) for a in s.names}
        names = taken_by(body) - imported - vars(builtins).keys()
        if gone := sorted(names - set(session.shell.namespace() if session else ())):
            return Outcome(False, f"`{gone[0]}` is no longer defined")
        return PRICED if fix.prices else HARMLESS

    def before(self, fix: Fix) -> str:
        session = sessions.writing(self.record)
        code = fix.before(session.shell.namespace().keys() - self._kept(fix) if session else ())
        return code if session and session.shell.has_magics else _without_magics(code)

    def _kept(self, fix: Fix) -> set[str]:
        """The names that the edits no longer define, and whose old values must stay even so."""
        if not (fix.removes and fix.notebook):
            return set()
        data = irreplaceable(fix.start.profile.graph, fix.removes)
        kept = data | {name for name in fix.removes if fix.notebook.has_escaped(name)}
        kept |= Starts(self.analysis).made_later(fix.removes) if self.analysis else set()
        return kept - {name for remedy in fix.remedies for name in remedy.deletes}

    def started(self, fix: Fix, most_work: int = FULL_WORK) -> Fix:
        """The plan, with where its rerun starts. After an error, a doubtful rerun is a choice."""
        if self.analysis is None or fix.is_empty or not (fix.edits or self.span.failures):
            return fix
        start = Starts(self.analysis, most_work).of(fix.edits)
        fix.reruns, fix.warning = list(start.cells), start.warning
        is_chosen = bool(fix.prices) or start.warning in fix.options.prices
        if start.is_right or is_chosen or not (self.span.error or start.loses):
            return fix
        held_back = unchanged(fix.peak_before, [], fix.options.prices)
        held_back.warning, step = start.warning, start.step(self.span)
        held_back.unsized = fix.unsized or "the rerun"
        self._doubtful = (held_back, dataclasses.replace(step, saved_bytes=fix.saving))
        return held_back

    def _restarts(self, fix: Fix) -> list[Step]:
        """The choice that `started` has held back."""
        return [self._doubtful[1]] if self._doubtful and self._doubtful[0] is fix else []


class Rewriting(Planner):
    def __init__(self, analysis: Analysis, options: Options, key: str = "") -> None:
        super().__init__(analysis.record, analysis)
        self._analysis, self._options, self.key = analysis, options, key

    def preview(self, most_work: int = MOST_WORK) -> Fix:
        fix = self._analysis.best(self._options, most_work)
        return self.started(fix, FULL_WORK if most_work >= MOST_WORK else most_work)

    def fix(self, prices: Prices = frozenset(), say: Progress = silently) -> Fix:
        options = dataclasses.replace(self._options, prices=self._options.prices | prices)
        return self.started(self._analysis.checked(options, say))

    def choices(self, fix: Fix) -> list[Step]:
        return self._restarts(fix) or self._analysis.choices(fix)

    def before(self, fix: Fix) -> str:
        has_failed = bool(fix.changes and self.span.error and self.span.is_cell)
        return "\n".join(filter(None, [super().before(fix), "%gpumem free traceback" * has_failed]))


class Mending(Planner):
    def __init__(
        self, record: Record, analysis: Analysis | None, remedies: list[Remedy], key: str
    ) -> None:
        super().__init__(record, analysis)
        self.remedies, self.key = remedies, key

    def preview(self, most_work: int = MOST_WORK) -> Fix:
        return self._taking(frozenset())

    def fix(self, prices: Prices = frozenset(), say: Progress = silently) -> Fix:
        fix = self._taking(prices)
        fix.outcome = None if fix.is_empty else self.verify(fix, say)
        return fix

    def verify(self, fix: Fix, say: Progress = silently) -> Outcome:
        """An edit with a trial has a proof too, so it stands where the trial cannot be run."""
        for change, profile in (remedy.trial for remedy in fix.remedies if remedy.trial):
            assert self.analysis
            say("Checking the edit…")
            liveness = self.analysis.notebook.liveness(change.text)
            try:
                with sessions.get().holding() as session, own_work(), suppress(UncheckedError):
                    check(session, change, profile, liveness)
            except MismatchError as error:
                return Outcome(False, str(error), is_wrong=True)
        return super().verify(fix, say)

    def _taking(self, prices: Prices) -> Fix:
        taken = [remedy for remedy in self.remedies if remedy.step.price in (*prices, "")]
        analysis = self.analysis
        peak = analysis.span.tally(analysis.space).peak if analysis else 0
        fix = unchanged(peak, taken, prices)
        likeness = {source: text for r in taken for source, text in r.likeness.items()}
        if analysis and fix.edits and (peaks := analysis.peaks_with(fix.edits | likeness)):
            fix.peak_before, fix.promised = peaks
        if analysis and analysis.span.failures:  # only the post-mortem works out what a rerun needs
            fix.unsized = "the rerun"
        return self.started(fix)

    def choices(self, fix: Fix) -> list[Step]:
        priced = [r.step for r in self.remedies if r.step.price not in (*fix.options.prices, "")]
        return [*self._restarts(fix), *priced]
