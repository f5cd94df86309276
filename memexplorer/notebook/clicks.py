"""Answers the buttons of a fix: puts it into the editor's cells, and takes it out again.

A click brings the text of every cell. We send back the edits, and the editor says how they went.
"""

from collections.abc import Callable
from typing import Any

from ..core.operands import Source
from ..core.spans import Span
from ..diagnose.hidden import listing
from ..rewrite.cures.planner import Planner
from ..rewrite.fix import Fix
from ..views import claims, fixes
from ..views.parts import Note, Page, Part
from .fixes import Fixes

_FRESH = 3  # a card among so many latest cells has its fix looked for as soon as it is seen
_NO_EDITOR = "Cells cannot be edited from here."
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
        _, verb, address, *rest = message["command"].split()
        (start, _, key), record = address.partition(":"), self._fixes.record
        spans = (*(applied.span for applied in record.fixed.values()), *record.spans)
        span = next((span for span in spans if span.start == int(start)), None)
        if verb in ("state", "listed"):
            return self._seen(span, key, message) if span else None
        if span is None:
            return fixes.page(Note("This fix is no longer known. Run the cell again."))
        planner = self._fixes.planner(span, key)
        try:
            if "result" in message:
                return self._edited(planner, message)
            if verb == "find":
                return self._found(planner, message)
            if verb == "undo":
                edits = self._undoing(planner, message)
            else:
                edits = self._applying(planner, int(rest[0]), rest[1:], message, send)
        except _NotEditedError as error:
            return fixes.page(Note(str(error)), *self._buttons(planner))
        if isinstance(edits, Page):
            return edits
        listed = [{"id": key, "before": old, "after": new} for key, (old, new) in edits.items()]
        send({"edits": listed, "then": message | {"cells": None}})
        return None

    def _buttons(self, planner: Planner) -> list[Part]:
        if self._fixes.applied(planner.span, planner.key):
            return [fixes.undo(planner.span, planner.key)]
        fix = planner.preview()
        return fixes.buttons(planner, fix) or [Note(f"No fix was found. {claims.nothing(fix)}")]

    def _seen(self, span: Span, key: str, message: _Message) -> Page | None:
        if applied := self._fixes.applied(span, key):
            return fixes.page(fixes.done(applied))
        if span in list(self._fixes.record.spans)[-_FRESH:] and message.get("searches"):
            return self._found(self._fixes.planner(span, key), message)
        return None

    def _found(self, planner: Planner, message: _Message) -> Page:
        planner.see(_texts(message).values())
        return fixes.page(*self._buttons(planner))

    def _applying(
        self,
        planner: Planner,
        number: int,
        losses: list[str],
        message: _Message,
        send: Callable[[_Message], None],
    ) -> _Edits | Page:
        """`losses` are the variables that the user was told would be deleted."""

        def say(text: str) -> None:
            send({"html": fixes.page(Note(text)).html(), "progress": True})

        span, texts, host = planner.span, _texts(message), message.get("host")
        applied = self._fixes.applied(span, planner.key)
        earlier = applied.cells if applied else {}
        ours = {key: old for key, (old, new) in earlier.items() if texts.get(key) == new}
        is_copy = bool(span.source) and host not in earlier and texts.get(host) in ours.values()
        if applied and number == 1 and len(ours) == len(earlier) and not is_copy:
            return fixes.page(fixes.done(applied))
        originals = texts | ours  # a choice replaces the fix
        planner.see(originals.values())
        fix, choices = self._fixes.numbered(planner, number, say)
        if fix.is_empty:
            sentence = (
                claims.nothing(fix)
                if fix.notebook is None
                else f"No fix passed its check. {claims.limit(fix)}"
            )
            return fixes.page(Note(sentence), *fixes.offered_choices(planner, choices))
        if not (outcome := planner.verify(fix, say)).ok:
            raise _NotEditedError(claims.verdict(outcome, None, None))
        if unseen := [name for name in fix.losses if name not in losses]:
            note = Note(f"Nothing has been done yet, because this deletes {listing(unseen, 8)}.")
            return fixes.page(note, *fixes.button(planner, fix, number))
        if not fix.edits:
            return self._fixes.run_alone(planner, fix)
        if not fixes.is_clickable(span, fix):
            return fixes.page(*fixes.summary(fix, planner.before(fix)))
        if message.get("cells") is None:
            return self._fixes.put_aside(planner, fix)
        cells = {}
        for source, new in fix.edits.items():
            key = _cell_of(source, originals, host if source == span.source else None, "it ran")
            cells[key] = (originals[key], new if "\r" in originals[key] else new.replace("\r", ""))
        self._pending[message["click"]] = (fix, cells)
        undone = {} if is_copy else {key: (texts[key], old) for key, old in ours.items()}
        return undone | {key: (texts[key], new) for key, (_, new) in cells.items()}

    def _undoing(self, planner: Planner, message: _Message) -> _Edits | Page:
        if message.get("cells") is None:
            raise _NotEditedError(_NO_EDITOR)
        applied, texts = self._fixes.applied(planner.span, planner.key), _texts(message)
        edits = {}
        pairs = zip(applied.cells.items(), applied.edits, strict=True) if applied else ()
        for (key, (old, new)), source in pairs:
            if texts.get(key) != old:
                edits[_cell_of(source._replace(text=new, id=key), texts, None, "the fix")] = (
                    new,
                    old,
                )
        if edits:
            return edits
        self._fixes.forget(planner)
        return fixes.page(Note("The fix has been taken out."), *self._buttons(planner))

    def _edited(self, planner: Planner, message: _Message) -> Page:
        pending = self._pending.pop(message["click"], None)
        if message["result"] != "done":
            raise _NotEditedError("A cell was edited meanwhile, so all were left alone.")
        if pending is None:
            applied = self._fixes.applied(planner.span, planner.key)
            files = [source.file for source in applied.edits] if applied else ["The cell"]
            self._fixes.forget(planner)
            sentence = (
                f"{' and '.join(files)} {'are as they were' if files[1:] else 'is as it was'}."
            )
            return fixes.page(Note(sentence), *self._buttons(planner))
        fix, cells = pending
        choices = [] if fix.prices else planner.choices(fix)
        applied = self._fixes.remember(planner, fix, cells)
        return fixes.page(
            fixes.done(applied), fixes.change(fix), *fixes.offered_choices(planner, choices)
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
