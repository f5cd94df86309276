"""Answers the buttons of a fix: puts it into the editor's cells, and takes it out again.

A click brings the text of every cell. We send back the edits, and the editor says how they went.
"""

from collections.abc import Callable
from typing import Any

from ..core.operands import Source
from ..core.spans import Span
from ..rewrite.findings import options_for
from ..rewrite.fix import Fix
from ..views import fixes
from ..views.parts import Note, Page, Part
from .fixes import Fixes

_FRESH = 3  # a card among so many latest cells has its fix looked for as soon as it is seen
_NO_EDITOR = "Cells cannot be edited from here: use `%gpumem fix` and `%gpumem apply`."
_Message = dict[str, Any]
_Edits = dict[str, tuple[str, str]]  # by a cell's id: its text now, and its new one


class _NotEditedError(Exception):
    """The editor's cells are not as a click needs them; the message says how."""


class Clicks:
    def __init__(self, fixes: Fixes) -> None:
        self._fixes = fixes
        self._pending: dict[str, tuple[Fix, _Edits]] = {}  # by click

    def answer(self, message: _Message, send: Callable[[_Message], None]) -> Page | None:
        """For a click, a note that has come into view, or the editor. None changes nothing."""
        _, verb, start, *number = message["command"].split()
        record = self._fixes.record
        spans = (*(applied.span for applied in record.fixed.values()), *record.spans)
        span = next((span for span in spans if span.start == int(start)), None)
        if verb in ("state", "listed"):
            return self._seen(span, message) if span else None
        if span is None:
            return fixes.page(Note("This fix is no longer known. Run the cell again."))
        try:
            if "result" in message:
                return self._edited(span, verb, message)
            if verb == "find":
                return self._found(span, message)
            if message.get("cells") is None:
                raise _NotEditedError(_NO_EDITOR)
            if verb == "undo":
                edits = self._undoing(span, _texts(message))
            else:
                edits = self._applying(span, int(number[0]), message, send)
        except _NotEditedError as error:
            return fixes.page(Note(str(error)), *self._buttons(span))
        if isinstance(edits, Page):
            return edits
        listed = [{"id": key, "before": old, "after": new} for key, (old, new) in edits.items()]
        send({"edits": listed, "then": message | {"cells": None}})
        return None

    def _buttons(self, span: Span) -> list[Part]:
        if self._fixes.applied(span):
            return [fixes.undo(span)]
        analysis = self._fixes.analysis(span)
        if (fix := analysis.best(options_for(analysis))).changes:
            return fixes.button(span, fix)
        return [Note(f"No fix was found. {fixes.limit(fix)}")]

    def _seen(self, span: Span, message: _Message) -> Page | None:
        if applied := self._fixes.applied(span):
            return fixes.page(fixes.done(applied))
        is_fresh = span in list(self._fixes.record.spans)[-_FRESH:]
        return self._found(span, message) if is_fresh and message.get("searches") else None

    def _found(self, span: Span, message: _Message) -> Page:
        self._fixes.analysis(span).editor = tuple(_texts(message).values())
        return fixes.page(*self._buttons(span))

    def _applying(
        self, span: Span, number: int, message: _Message, send: Callable[[_Message], None]
    ) -> _Edits | Page:
        def say(text: str) -> None:
            send({"html": fixes.page(Note(text)).html(), "progress": True})

        applied, texts, host = self._fixes.applied(span), _texts(message), message.get("host")
        earlier = applied.cells if applied else {}
        ours = {key: old for key, (old, new) in earlier.items() if texts.get(key) == new}
        is_copy = bool(span.source) and host not in earlier and texts.get(host) in ours.values()
        if applied and number == 1 and len(ours) == len(earlier) and not is_copy:
            return fixes.page(fixes.done(applied))
        originals, analysis = texts | ours, self._fixes.analysis(span)  # a choice replaces the fix
        analysis.editor = tuple(originals.values())
        fix, _ = self._fixes.numbered(span, number, say)
        if not fix.changes:
            return fixes.page(Note(f"No fix passed its check. {fixes.limit(fix)}"))
        if not (outcome := analysis.verify(fix, say)).ok:
            raise _NotEditedError(fixes.verdict(outcome, None, None))
        if not fixes.is_clickable(span, fix):
            return fixes.page(*fixes.summary(fix, [], None))
        cells = {}
        for source, new in fix.edits.items():
            key = _cell_of(source, originals, host if source == span.source else None, "it ran")
            cells[key] = (originals[key], new if "\r" in originals[key] else new.replace("\r", ""))
        self._pending[message["click"]] = (fix, cells)
        undone = {} if is_copy else {key: (texts[key], old) for key, old in ours.items()}
        return undone | {key: (texts[key], new) for key, (_, new) in cells.items()}

    def _undoing(self, span: Span, texts: dict[Any, str]) -> _Edits | Page:
        applied, edits = self._fixes.applied(span), {}
        pairs = zip(applied.cells.items(), applied.edits, strict=True) if applied else ()
        for (key, (old, new)), source in pairs:
            if texts.get(key) != old:
                edits[_cell_of(source._replace(text=new, id=key), texts, None, "the fix")] = (
                    new,
                    old,
                )
        if edits:
            return edits
        self._fixes.forget(span)
        return fixes.page(Note("The fix has been taken out."), *self._buttons(span))

    def _edited(self, span: Span, verb: str, message: _Message) -> Page:
        pending = self._pending.pop(message["click"], None)
        if message["result"] != "done":
            raise _NotEditedError("A cell was edited meanwhile, so all were left alone.")
        if pending is None:
            applied = self._fixes.applied(span)
            files = [source.file for source in applied.edits] if applied else ["The cell"]
            self._fixes.forget(span)
            sentence = (
                f"{' and '.join(files)} {'are as they were' if files[1:] else 'is as it was'}."
            )
            return fixes.page(Note(sentence), *self._buttons(span))
        fix, cells = pending
        choices = [] if fix.prices else self._fixes.analysis(span).choices(fix)
        applied = self._fixes.remember(span, fix, cells)
        return fixes.page(
            fixes.done(applied), fixes.change(fix), *fixes.offered_choices(span, choices)
        )


def _texts(message: _Message) -> dict[Any, str]:
    return {cell["id"]: cell["source"] for cell in message.get("cells") or ()}


def _cell_of(source: Source, texts: dict[str, str], host: str | None, since: str) -> str:
    """The editor's cell for a text: the one with the button, the one that ran, or the only such."""
    same = [key for key, text in texts.items() if text.strip() == source.text.strip()]
    for key in (host, source.id):
        if key in same:
            return key
    if len(same) == 1 and source.id not in texts:
        return same[0]
    if source.id in texts or (not same and source.id is None):
        again = " Run it again first." * (since == "it ran")
        raise _NotEditedError(
            f"{source.file} was edited since {since}, so nothing was changed.{again}"
        )
    raise _NotEditedError(f"{source.file} is no longer in this notebook, or stands in it twice.")
