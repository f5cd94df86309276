"""Shows fixes, puts them into cells, and takes them out again."""

import ast
import dataclasses
from collections.abc import Callable
from typing import Any

from ..actions import release
from ..core.operands import Source
from ..core.record import Applied
from ..core.spans import Span
from ..rewrite.analysis import Analysis, analysis_of
from ..rewrite.findings import for_span, options_for
from ..rewrite.fix import Fix, Progress, Step
from ..views import fixes, palette
from ..views.parts import Button, Fold, Live, Note, Page, Part
from .cells import Cells

_FRESH = 3  # a card among so many latest cells has its fix looked for as soon as it is seen
_NO_EDITOR = "Cells cannot be edited from here: use `%gpumem fix` and `%gpumem apply`."


class _NotEditedError(Exception):
    """The editor's cells are not as a click needs them; the message says how."""


def _page(*parts: Part) -> Page:
    return Page(list(parts), framed=False, max_bytes=60_000)


class Fixes:
    def __init__(self, cells: Cells) -> None:
        self._shell, self._session, self._record = cells.shell, cells.session, cells.session.record
        self._roots = cells.roots
        self._listed: tuple[Span, Span] | None = None  # a list's cell, and the latest one then
        self._rest: tuple[int, Span, Fix, list[Source]] | None = None  # of a fix of several cells
        self._pending: dict[str, tuple[Span, Fix, dict[str, tuple[str, str]]]] = {}  # by click

    def _analysis(self, span: Span) -> Analysis:
        for_span(self._record, span)
        return analysis_of(self._record, span)

    def _fix(self, span: Span, number: int, say: Progress) -> tuple[Fix, list[Step]]:
        """Number 1 is the plan, and each further number takes one of its choices."""
        analysis = self._analysis(span)
        fix = analysis.checked(options_for(analysis), say)
        choices = analysis.choices(fix)
        if not 1 <= number <= len(choices) + 1:
            raise ValueError(f"{span.title} has no rewrite {number}; `%gpumem fix` lists them")
        if number > 1:
            prices = fix.options.prices | {choices[number - 2].price}
            return analysis.checked(dataclasses.replace(fix.options, prices=prices), say), []
        return fix, choices

    def listing(self, span: Span, latest: Span) -> Page:
        """`%gpumem fix`: the checked plan, and its choices."""
        self._listed, self._rest = (span, latest), None
        with self._roots.progress() as say:
            fix, choices = self._fix(span, 1, say)
        parts = fixes.summary(fix, [], None)
        if fix.changes and fix.outcome and fix.outcome.ok and fixes.is_clickable(span, fix):
            apply = Button(
                f"Fix: {fixes.from_to(fix.peak_before, fix.peak_after)}",
                f"fix apply {span.start} {fix.key}",
                "apply 1",
            )
            parts.append(Note("", "", [Live(f"fix listed {span.start}", [apply])]))
        return _page(*parts, *self._choices(span, choices))

    def _choices(self, span: Span, choices: list[Step]) -> list[Part]:
        return [
            fixes.choice(
                step,
                *[Button("Apply anyway", f"fix take {span.start} {number}", f"apply {number}")]
                * span.is_cell,
            )
            for number, step in enumerate(choices, 2)
        ]

    def insert(self, number: int, latest: Span) -> Page:
        """`%gpumem apply K`. Only a running cell may call `set_next_input`, and only once."""
        if self._rest and self._rest[0] == number:
            _, span, fix, sources = self._rest
        else:
            span = self._listed[0] if self._listed and self._listed[1] is latest else latest
            with self._roots.progress() as say:
                fix, _ = self._fix(span, number, say)
            if not fix.changes:
                raise ValueError(f"{span.title} has no rewrite {number}. {fixes.limit(fix)}")
            if not (outcome := self._analysis(span).verify(fix)).ok:
                raise ValueError(f"rewrite {number} was refused: {outcome.reason}")
            sources = [source for source in fix.edits if source.cell is not None]
            if len(sources) < len(fix.edits):
                return _page(
                    Note("It changes a file, which is yours to edit.", "", fixes.diffs(fix))
                )
            self._remember(span, fix, {})
        source, *rest = sources
        self._rest = (number, span, fix, rest) if rest else None
        self._shell.set_next_input(fix.edits[source], replace=False)
        more = f" Run it, then `%gpumem apply {number}` again for {rest[0].file}." if rest else ""
        sentence = (
            f"The new version of {source.file} is in the next cell: {self._verdict(fix)}{more}"
        )
        return _page(Note(sentence, palette.GOOD))

    def _verdict(self, fix: Fix) -> str:
        assert fix.outcome
        return fixes.verdict(fix.outcome, fix.peak_before, fix.peak_after) + fixes.conditions(fix)

    def _remember(self, span: Span, fix: Fix, cells: dict[str, tuple[str, str]]) -> None:
        """Also does what the plan wants done before the next run."""
        assert span.source
        self._forget(span)
        message = f"Changed {' and '.join(s.file for s in fix.edits)}: {self._verdict(fix)}"
        applied = Applied(span, fix.peak_before, fix.peak_after, fix.edits, cells, message)
        self._record.fixed[fix.edits.get(span.source, span.source.text).strip()] = applied
        helpers = (ast.parse(change.helper).body for change in fix.changes if change.helper)
        self._record.helpers |= {getattr(body[-1], "name", "") for body in helpers}
        for name in fix.removes:
            self._shell.user_ns.pop(name, None)
        if span.error:
            with self._session.holding():
                release.release(self._session, release.chosen(["traceback"]))

    def _applied(self, span: Span) -> Applied | None:
        return next((a for a in self._record.fixed.values() if a.span is span and a.cells), None)

    def _forget(self, span: Span) -> None:
        self._record.fixed = {k: a for k, a in self._record.fixed.items() if a.span is not span}

    def clicked(
        self, message: dict[str, Any], send: Callable[[dict[str, Any]], None]
    ) -> Page | None:
        """A click, a note that has come into view, or the editor's answer. None leaves all as it is."""
        _, verb, start, *rest = message["command"].split()
        spans = (*(a.span for a in self._record.fixed.values()), *self._record.spans)
        if (span := next((span for span in spans if span.start == int(start)), None)) is None:
            return (
                None
                if verb in ("state", "listed")
                else _page(Note("This fix is no longer known. Run the cell again."))
            )
        try:
            if "result" in message:
                return self._edited(span, verb, message)
            if verb in ("state", "listed", "find"):
                return self._state(span, verb, message)
            if message.get("cells") is None:
                raise _NotEditedError(_NO_EDITOR)
            edits = (
                self._undoing(span, message)
                if verb == "undo"
                else self._applying(span, verb, rest[0], message, send)
            )
        except _NotEditedError as error:
            return _page(Note(str(error)), *self._again(span))
        if isinstance(edits, Page):
            return edits
        send(
            {
                "edits": [
                    {"id": key, "before": old, "after": new} for key, (old, new) in edits.items()
                ],
                "then": message | {"cells": None},
            }
        )
        return None

    def _again(self, span: Span) -> list[Part]:
        if self._applied(span):
            return [Button("Undo", f"fix undo {span.start}", "-")]
        analysis = self._analysis(span)
        fix = analysis.best(options_for(analysis))
        return (
            fixes.button(span, fix)
            if fix.changes
            else [Note(f"No fix was found. {fixes.limit(fix)}")]
        )

    def _state(self, span: Span, verb: str, message: dict[str, Any]) -> Page | None:
        if applied := self._applied(span):
            return self._done(applied)
        is_fresh = span in list(self._record.spans)[-_FRESH:]
        if verb == "find" or (verb == "state" and message.get("searches") and is_fresh):
            self._analysis(span).editor = tuple(
                cell["source"] for cell in message.get("cells") or ()
            )
            return _page(*self._again(span))
        return None

    def _done(self, applied: Applied, *extras: Part) -> Page:
        others = [s.file for s in applied.edits if s != applied.span.source]
        then = f"Run {' and '.join(others)}, and then this cell." if others else "Run it to see."
        undo = Button("Undo", f"fix undo {applied.span.start}", "-")
        return _page(Note(f"{applied.message} {then}", palette.GOOD, [undo]), *extras)

    def _applying(
        self,
        span: Span,
        verb: str,
        which: str,
        message: dict[str, Any],
        send: Callable[[dict[str, Any]], None],
    ) -> Any:
        def say(text: str) -> None:
            send({"html": _page(Note(text)).html(), "progress": True})

        applied, texts = (
            self._applied(span),
            {cell["id"]: cell["source"] for cell in message["cells"]},
        )
        ours = (
            {key: old for key, (old, new) in applied.cells.items() if texts.get(key) == new}
            if applied
            else {}
        )
        is_copy = (
            applied is not None
            and span.source is not None
            and message.get("host") not in ours
            and texts.get(message.get("host")) == span.source.text
            and span.source in applied.edits
        )
        if applied and verb == "apply" and len(ours) == len(applied.cells) and not is_copy:
            return self._done(applied)
        originals = texts | ours  # a choice replaces the fix that is there
        self._analysis(span).editor = tuple(originals.values())
        fix, _ = self._fix(span, int(which) if verb == "take" else 1, say)
        outcome = self._analysis(span).verify(fix, say) if fix.changes else None
        if outcome is None:
            return _page(Note(f"No fix passed its check. {fixes.limit(fix)}"))
        if not outcome.ok:
            raise _NotEditedError(fixes.verdict(outcome, None, None))
        if not fixes.is_clickable(span, fix):
            return _page(*fixes.summary(fix, [], None))
        cells = {}
        for source, new in fix.edits.items():
            host = message.get("host") if source == span.source else None
            key = _cell_of(source, originals, host)
            cells[key] = (
                originals[key],
                new.replace("\r\n", "\n") if "\r" not in originals[key] else new,
            )
        self._pending[message["click"]] = (span, fix, cells)
        undone = {
            key: (texts[key], old) for key, old in ours.items() if key not in cells and not is_copy
        }
        return undone | {key: (texts[key], new) for key, (_, new) in cells.items()}

    def _undoing(self, span: Span, message: dict[str, Any]) -> Any:
        applied, texts = (
            self._applied(span),
            {cell["id"]: cell["source"] for cell in message["cells"]},
        )
        if applied is None or all(texts.get(key) == old for key, (old, _) in applied.cells.items()):
            self._forget(span)
            return _page(Note("The fix has been taken out."), *self._again(span))
        edits = {}
        for (key, (old, new)), source in zip(applied.cells.items(), applied.edits, strict=True):
            if texts.get(key) != old:
                edits[_cell_of(source._replace(text=new, id=key), texts, None, "the fix")] = (
                    new,
                    old,
                )
        return edits

    def _edited(self, span: Span, verb: str, message: dict[str, Any]) -> Page:
        pending = self._pending.pop(message["click"], None)
        if message["result"] != "done":
            raise _NotEditedError("A cell was edited meanwhile, so all were left alone.")
        if pending is None:
            applied = self._applied(span)
            files = " and ".join(source.file for source in applied.edits) if applied else "The cell"
            self._forget(span)
            return _page(
                Note(f"{files} {'are as they were' if ' and ' in files else 'is as it was'}."),
                *self._again(span),
            )
        _, fix, cells = pending
        self._remember(span, fix, cells)
        applied, choices = (
            self._applied(span),
            self._fix(span, 1, lambda _: None)[1] if verb == "apply" else [],
        )
        assert applied
        change = Fold("the change", [*fixes.diffs(fix), Note(fixes.limit(fix))])
        return self._done(applied, change, *self._choices(span, choices))


def _cell_of(source: Source, texts: dict[str, str], host: str | None, since: str = "it ran") -> str:
    """The editor's cell for a text: the one with the button, the one that ran, or the only such."""
    same = [key for key, text in texts.items() if text.strip() == source.text.strip()]
    if found := [key for key in (host, source.id) if key in same] or (
        same if len(same) == 1 and source.id not in texts else []
    ):
        return found[0]  # type: ignore[return-value]
    if source.id in texts or (not same and source.id is None):
        again = " Run it again first." * (since == "it ran")
        raise _NotEditedError(
            f"{source.file} was edited since {since}, so nothing was changed.{again}"
        )
    raise _NotEditedError(f"{source.file} is no longer in this notebook, or stands in it twice.")
