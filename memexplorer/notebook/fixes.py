"""`%gpumem fix` and `%gpumem apply`, and the memory of which fixes are in the notebook."""

import ast
import dataclasses

from ..actions import release
from ..core.operands import Source
from ..core.record import Applied
from ..core.spans import Span
from ..rewrite.analysis import Analysis, analysis_of
from ..rewrite.findings import for_span, options_for
from ..rewrite.fix import Fix, Progress, Step
from ..views import fixes, palette
from ..views.parts import Note, Page
from .cells import Cells


class Fixes:
    def __init__(self, cells: Cells) -> None:
        self._shell, self._session, self._roots = cells.shell, cells.session, cells.roots
        self.record = cells.session.record
        self._listed: tuple[Span, Span] | None = None  # a list's cell, and the latest one then
        self._rest: tuple[int, Span, Fix, list[Source]] | None = None  # of a fix of several cells

    def analysis(self, span: Span) -> Analysis:
        for_span(self.record, span)
        return analysis_of(self.record, span)

    def numbered(self, span: Span, number: int, say: Progress) -> tuple[Fix, list[Step]]:
        """Number 1 is the plan, given with its choices. Each further number takes one of those."""
        analysis = self.analysis(span)
        fix = analysis.checked(options_for(analysis), say)
        choices = analysis.choices(fix)
        if not 1 <= number <= len(choices) + 1:
            raise ValueError(f"{span.title} has no rewrite {number}; `%gpumem fix` lists them")
        if number == 1:
            return fix, choices
        prices = fix.options.prices | {choices[number - 2].price}
        return analysis.checked(dataclasses.replace(fix.options, prices=prices), say), []

    def listing(self, span: Span, latest: Span) -> Page:
        """`%gpumem fix`: the checked plan, and its choices."""
        self._listed, self._rest = (span, latest), None
        with self._roots.progress() as say:
            fix, choices = self.numbered(span, 1, say)
        return fixes.page(*fixes.listed(span, fix), *fixes.offered_choices(span, choices))

    def insert(self, number: int, latest: Span) -> Page:
        """`%gpumem apply K`. Only a running cell may call `set_next_input`, and only once."""
        if self._rest and self._rest[0] == number:
            _, span, fix, sources = self._rest
        else:
            span = self._listed[0] if self._listed and self._listed[1] is latest else latest
            fix = self._verified(span, number)
            if any(source.cell is None for source in fix.edits):
                note = Note("It changes a file, which is yours to edit.", "", fixes.diffs(fix))
                return fixes.page(note)
            sources = list(fix.edits)
            self.remember(span, fix, {})
        source, *rest = sources
        self._rest = (number, span, fix, rest) if rest else None
        self._shell.set_next_input(fix.edits[source], replace=False)
        sentence = f"The new version of {source.file} is in the next cell: {fixes.result(fix)}"
        more = f" Run it, then `%gpumem apply {number}` again for {rest[0].file}." if rest else ""
        return fixes.page(Note(sentence + more, palette.GOOD))

    def _verified(self, span: Span, number: int) -> Fix:
        with self._roots.progress() as say:
            fix, _ = self.numbered(span, number, say)
        if not fix.changes:
            raise ValueError(f"{span.title} has no rewrite {number}. {fixes.limit(fix)}")
        if not (outcome := self.analysis(span).verify(fix)).ok:
            raise ValueError(f"rewrite {number} was refused: {outcome.reason}")
        return fix

    def remember(self, span: Span, fix: Fix, cells: dict[str, tuple[str, str]]) -> Applied:
        """Note that a fix is in the notebook, and do what it wants done before the next run."""
        assert span.source
        self.forget(span)
        message = f"Changed {' and '.join(s.file for s in fix.edits)}: {fixes.result(fix)}"
        applied = Applied(span, fix.peak_before, fix.peak_after, fix.edits, cells, message)
        self.record.fixed[fix.edits.get(span.source, span.source.text).strip()] = applied
        helpers = (ast.parse(change.helper).body for change in fix.changes if change.helper)
        self.record.helpers |= {getattr(body[-1], "name", "") for body in helpers}
        for name in fix.removes:
            self._shell.user_ns.pop(name, None)
        if span.error:
            with self._session.holding():
                release.release(self._session, release.chosen(("traceback",)))
        return applied

    def applied(self, span: Span) -> Applied | None:
        """The fix of this span that a click has put into the editor, if one has."""
        return next((a for a in self.record.fixed.values() if a.span is span and a.cells), None)

    def forget(self, span: Span) -> None:
        self.record.fixed = {k: a for k, a in self.record.fixed.items() if a.span is not span}
