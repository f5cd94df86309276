"""`%gpumem fix` and `%gpumem apply`, and the memory of which fixes are in the notebook."""

import ast
import re
from collections.abc import Callable

from ..actions import spill
from ..api.cards import for_span
from ..core.operands import Source
from ..core.record import Applied
from ..core.recorder import RECORD, own_work
from ..core.sizes import MIB, format_size
from ..core.spans import Span
from ..diagnose.holders import look
from ..rewrite.plan.cures import cure
from ..rewrite.plan.findings import for_holdings
from ..rewrite.plan.fix import Fix
from ..rewrite.plan.outcome import Progress
from ..rewrite.plan.planner import CellPlanner
from ..rewrite.plan.recent import scope_of
from ..rewrite.plan.start import Starts
from ..rewrite.plan.step import Step
from ..rewrite.verify.rerun.receipt import Receipt
from ..sources.spill import switch
from ..views import claims, fixes, palette, spilling
from ..views.applied import RESTART, written
from ..views.holdings import fingerprint
from ..views.parts import Note, Page, Part
from .cells import Cells
from .inserting import insert
from .requests import Request


class Fixes:
    """Lists, inserts and runs the fixes of cells, and notes which are in the notebook."""

    def __init__(self, cells: Cells, run_command: Callable[[str], object]) -> None:
        self._shell, self._session, self._roots = cells.shell, cells.session, cells.roots
        self.record, self._run_command = cells.session.record, run_command
        self._reruns = cells.reruns
        # The cell and the key that `%gpumem fix` last listed, and the latest cell at that time.
        self._listed: tuple[Span, str, Span] | None = None
        # The number of a fix of several cells, the fix, and the cells still to be inserted.
        self._rest: tuple[int, Fix, list[Source]] | None = None

    def planner(self, span: Span, key: str) -> CellPlanner:
        """Returns the planner for a cell, or for the finding that `key` names."""
        found = for_span(self.record, span)
        key = "" if key in cure.BY_THE_PLAN else key
        if planner := cure.of_key(self.record, span, key):
            return planner
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in found)) or "none"
        raise ValueError(f"{span.title} has no cure for {key!r}; its findings are: {kinds}")

    def numbered(self, planner: CellPlanner, number: int, say: Progress) -> tuple[Fix, list[Step]]:
        """Returns the plan and its choices for number 1, and the plan with a choice for others."""
        fix = planner.fix(say=say)
        choices = planner.choices(fix)
        if not 1 <= number <= len(choices) + 1:
            title = planner.span.title
            raise ValueError(f"{title} has no rewrite {number}; `%gpumem fix` lists them")
        if number == 1:
            return fix, choices
        return planner.fix(fix.goal.prices.union(choices[number - 2].prices), say), []

    def chosen(self, planner: CellPlanner, choice: str, say: Progress) -> Fix | None:
        """Returns the plan with the choice that a button names, if it is still on offer."""
        fix = planner.fix(say=say)
        if choice == fixes.NO_CHOICE:
            return fix
        steps = (step for step in planner.choices(fix) if fingerprint(step.price) == choice)
        prices = {price for step in steps for price in step.prices}
        return planner.fix(fix.goal.prices | prices, say) if prices else None

    def listing(self, span: Span, key: str, latest: Span) -> Page:
        """Answers `%gpumem fix` with the checked plan and its choices."""
        planner = self.planner(span, key)
        self._listed, self._rest = (span, key, latest), None
        with self._roots.progress() as say:
            fix, choices = self.numbered(planner, 1, say)
        return fixes.listed(planner.proposal(fix, choices))

    def insert(self, number: int, latest: Span) -> Page:
        """Answers `%gpumem apply K`, with one cell at a time, as `set_next_input` demands."""
        if self._rest and self._rest[0] == number:
            _, fix, sources = self._rest
        else:
            span, key = latest, ""
            if self._listed and self._listed[2] is latest:
                span, key, _ = self._listed
            planner = self.planner(span, key)
            fix = self._verified(planner, number)
            if not fix.edits:
                return self.run_alone(planner, fix)
            if not fixes.is_clickable(span, fix) and any(s.cell is None for s in fix.edits):
                return fixes.page(Note("This change is yours to make.", "", fixes.diffs(fix)))
            applied = self._remember_inserted(planner, fix)
            if not (sources := list(fix.cell_edits)):
                return fixes.page(fixes.done(applied), fixes.change(fix))
        source, *rest = sources
        self._rest = (number, fix, rest) if rest else None
        self._shell.set_next_input(fix.edits[source], replace=False)
        sentence = f"The new version of {source.file} is in the next cell: {fixes.result(fix)}"
        more = f" Run it, then `%gpumem apply {number}` again for {rest[0].file}." if rest else ""
        return fixes.page(Note(sentence + more, palette.GOOD), *self._written(fix))

    def put_aside(self, planner: CellPlanner, fix: Fix) -> Page:
        """Puts a fix in a new cell, for a click in a front end whose cells we cannot edit."""
        self._remember_inserted(planner, fix)
        note = insert(self._shell, fix.cell_edits, is_running=False)
        return fixes.page(Note(f"Checked: {fixes.result(fix)}"), note, *self._written(fix))

    def _written(self, fix: Fix) -> list[Part]:
        return written(self._reruns.find("")) if fix.files else []

    def _verified(self, planner: CellPlanner, number: int) -> Fix:
        with self._roots.progress() as say:
            fix, _ = self.numbered(planner, number, say)
        if fix.is_empty:
            raise ValueError(f"{planner.span.title} has no rewrite {number}. {claims.nothing(fix)}")
        if not (outcome := planner.verify(fix)).ok:
            raise ValueError(f"rewrite {number} was refused: {outcome.reason}")
        return fix

    def _run(self, code: str) -> str:
        """Runs a plan's code as the user's own. Returns a sentence on what that freed."""

        def live() -> int:
            with self._session.books() as record:
                return sum(record.live.values())

        before = live()
        for index, part in enumerate(re.split(r"(?m)^%gpumem (.*)", code)):
            if index % 2:
                self._run_command(part)
                continue
            try:
                with own_work(RECORD):
                    exec(part, self._shell.user_ns)
            except Exception as error:
                raise ValueError(f"The code raised {type(error).__name__}: {error}") from None
        return f" That freed {format_size(freed)}." if (freed := before - live()) >= MIB else ""

    def run_alone(self, planner: CellPlanner, fix: Fix) -> Page:
        """Carries out a plan that edits nothing."""
        is_rescue = planner.span.failures and not planner.key
        again = f" {fix.warning} Then run this cell." if fix.reruns else " Run the cell again."
        again = again if is_rescue else ""
        return fixes.page(Note(f"Done.{self._run(planner.before(fix))}{again}", palette.GOOD))

    def spill(self, span: Span, request: Request) -> Page:
        """Turns spilling on. The page runs the failed cell again, if that repeats no change."""
        with self._session.holding():
            warnings = spill.set_lasting(self._session, True)
        if not switch.is_on():
            return spilling.switched(warnings)
        scope = scope_of(self.record, span)
        scope.editor = tuple(cell.text for cell in request.cells.values())
        start = Starts(scope).of([])
        is_same = bool(request.host and span.source and request.host.has(span.source.text))
        request.runs_its_cell = is_same and start.is_right and not (start.cells or start.warning)
        then = "Run this cell again." if not start.warning else start.warning
        then += " Then run this cell." if start.cells and start.is_right else ""
        if not start.is_right:
            then += " After a restart, put `%gpumem spill on` below `%load_ext memexplorer`."
        colour = palette.GOOD if start.is_right else palette.PEAK
        return fixes.page(Note(" ".join(["Spilling is on.", *warnings, then]), colour))

    def run_advice(self, wanted: str) -> Page:
        """Runs the snippet with this fingerprint, for a finding that belongs to no cell."""
        with self._session.holding():
            found = for_holdings(look(self._session))
        for code in (finding.snippet for finding in found):
            if fingerprint(code) == wanted:
                return fixes.page(Note(f"Done.{self._run(code)}", palette.GOOD))
        return fixes.page(Note("This advice is out of date. `%gpumem who` shows how things stand."))

    def _remember_inserted(self, planner: CellPlanner, fix: Fix) -> Applied:
        return self.remember(planner, fix, self._reruns.inserted("fix", fix, planner.span.source))

    def remember(self, planner: CellPlanner, fix: Fix, receipt: Receipt) -> Applied:
        """Notes that a fix is in the notebook, and runs its code for before the next run."""
        span = planner.span
        assert span.source
        fixed, own = self.record.fixed, (span, planner.key)
        self.record.fixed = {text: a for text, a in fixed.items() if (a.span, a.key) != own}
        message = f"Changed {' and '.join(s.title for s in fix.edits)}: {fixes.result(fix)}"
        peaks, needs_more = (fix.peak_before, fix.peak_after), bool(fix.warning)
        if receipt.first_run is None:
            message, needs_more = f"{message} {RESTART}", True
        applied = Applied(receipt.id, span, *peaks, fix.edits, message, planner.key, needs_more)
        text = fix.edits.get(span.source, span.source.text).strip()
        self.record.fixed[text] = applied
        helpers = (ast.parse(change.helper).body for change in fix.changes if change.helper)
        self.record.helpers |= {getattr(body[-1], "name", "") for body in helpers}
        if (freed := self._run(planner.before(fix))) and fix.remedies:
            self.record.fixed[text] = applied = applied._replace(message=message + freed)
        return applied
