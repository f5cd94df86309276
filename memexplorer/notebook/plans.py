"""`%gpumem plan`, and the answers to its boxes and buttons."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..core.sizes import counted
from ..rewrite.fix import Progress, Step
from ..rewrite.notebook import body_of
from ..rewrite.whole import cells as whole
from ..rewrite.whole.fix import Item, WholeFix
from ..rewrite.whole.planner import WholePlanner, of_cells
from ..views import claims, palette, plan
from ..views.lists import Unless
from ..views.parts import Live, Note, Page, Part, Snippet
from .cells import Cells
from .inserting import insert

_MOST_KEPT = 3
_Message = dict[str, Any]
_Edits = dict[str, tuple[str, str]]  # by a cell's id: its text now, and its new one


@dataclass(eq=False)
class _View:
    """One plan on the screen."""

    number: int
    planner: WholePlanner
    is_charted: bool
    refused: list[Item] = field(default_factory=list)  # the steps whose boxes were cleared
    prices: frozenset[str] = frozenset()
    applied: _Edits = field(default_factory=dict)
    pending: _Edits = field(default_factory=dict)
    is_touched: bool = False  # it differs from the output that the notebook has saved

    def fix(self, say: Progress) -> WholeFix:
        banned = frozenset().union(*(item.keys for item in self.refused))
        self.planner = WholePlanner(self.planner.whole, self.planner.budget, banned)
        return self.planner.fix(self.prices, say)

    def command(self, verb: str) -> str:
        return f"plan {verb} {self.number}"


class Plans:
    def __init__(self, cells: Cells) -> None:
        self._shell, self._session, self._roots = cells.shell, cells.session, cells.roots
        self._views: dict[int, _View] = {}
        self._numbers = itertools.count(1)

    def new(self, budget: int | None) -> Page:
        """It starts from the cells that have run. Once in view, it asks the editor for its own."""
        with self._roots.progress() as say:
            return self._first(budget, say, is_charted=False)

    def charted(self, budget: int | None, send: Callable[[_Message], None]) -> Page:
        """For the dashboard, which draws the planned curve over its own."""
        return self._first(budget, _saying(send), is_charted=True)

    def inserted(self, budget: int | None) -> Page:
        """`%gpumem plan --insert`, for where no button can edit the cells."""
        with self._session.holding(), self._roots.progress() as say:
            planner = self._planner(budget)
            parts = claims.head(planner, fix := planner.fix(say=say))
            if fix.edits and planner.verify(fix, say).ok:
                parts.append(insert(self._shell, fix.edits, is_running=True))
        return Page(parts)

    def _planner(self, budget: int | None) -> WholePlanner:
        record = self._session.record
        return of_cells(record, whole.of_history(record, self._roots.history()), budget)

    def _first(self, budget: int | None, say: Progress, *, is_charted: bool) -> Page:
        with self._session.holding():
            view = _View(next(self._numbers), self._planner(budget), is_charted)
            parts = self._parts(view, say)
        recent = list(self._views.values())[1 - _MOST_KEPT :]
        self._views = {n: v for n, v in self._views.items() if v.applied or v in recent}
        self._views[view.number] = view
        return Page([Live(view.command("state"), parts)], max_bytes=plan.MOST_BYTES)

    def _parts(self, view: _View, say: Progress, *notes: Part) -> list[Part]:
        fix = view.fix(say)
        parts = claims.head(view.planner, fix, is_charted=view.is_charted)
        if view.applied:
            return [*parts, *plan.steps(fix), *notes, *self._done(view, fix)]
        parts += plan.steps(fix, view.command("tick"), view.refused, view.planner.choices(fix))
        parts += [*plan.whole_change(fix), *notes]
        if fix.edits and view.planner.verify(fix, say).ok:
            hint = Unless(plan.hint(view.planner.budget))
            parts += [plan.button("Apply", view.command("apply")), hint]
        return parts

    def _done(self, view: _View, fix: WholeFix) -> list[Part]:
        sentence = (
            f"Changed {counted(len(view.applied), 'cell')}. Restart the kernel and run all cells. "
            "To keep this kernel, and with it Undo all, run this first instead:"
        )
        return [
            Note(sentence, palette.GOOD, [Snippet(view.planner.before(fix))]),
            plan.button("Undo all", view.command("undo")),
        ]

    def answer(self, message: _Message, send: Callable[[_Message], None]) -> Page | None:
        """For a click, a plan that has come into view, or the editor. None changes nothing."""
        _, verb, number, *rest = message["command"].split()
        if (view := self._views.get(int(number))) is None:
            gone = Note("This plan is no longer known. Run `%gpumem plan` again.")
            return None if verb == "state" else Page([gone])
        say, notes = _saying(send), list[Part]()
        with self._session.holding():
            if verb == "show":
                parts = self._parts(view, say)
                return Page([Live(view.command("state"), parts)], max_bytes=plan.MOST_BYTES)
            if "result" in message:
                note = self._edited(view, message["result"])
            elif verb == "tick":
                note = self._ticked(view, int(rest[0]), say)
            elif message.get("cells") is None:
                note = "Cells cannot be edited from here." * (verb == "undo")
                if verb == "apply" and view.planner.verify(fix := view.fix(say), say).ok:
                    notes.append(insert(self._shell, fix.edits, is_running=False))
            elif verb == "state":
                if not (view.applied or self._has_followed(view, message) or view.is_touched):
                    return None
                note = ""
            else:
                note = (self._undoing if verb == "undo" else self._applying)(view, message, say)
            if view.pending:
                listed = [{"id": k, "before": a, "after": b} for k, (a, b) in view.pending.items()]
                send({"edits": listed, "then": message | {"cells": None}})
                return None
            view.is_touched = True
            notes += [Note(note, palette.LIVE)] * bool(note)
            return Page(self._parts(view, say, *notes), max_bytes=plan.MOST_BYTES)

    def _editor(self, message: _Message) -> list[whole.Cell]:
        editor = [(cell["id"], cell["source"]) for cell in message["cells"]]
        return whole.of_editor(self._session.record, self._roots.history(), editor)

    def _has_followed(self, view: _View, message: _Message) -> bool:
        """Plan anew if the editor's cells are not those that were planned."""
        cells, planned = self._editor(message), view.planner.whole.joined.cells
        if [body_of(c.source.text) for c in cells] == [body_of(c.source.text) for c in planned]:
            return False
        view.planner = of_cells(self._session.record, cells, view.planner.budget)
        return True

    def _ticked(self, view: _View, number: int, say: Progress) -> str:
        fix = view.fix(say)
        entries: list[Item | Step] = [*fix.items, *view.refused, *view.planner.choices(fix)]
        if view.applied or number >= len(entries):
            return ""
        if isinstance(entry := entries[number], Step):
            view.prices |= {entry.price}
        elif number >= len(fix.items):
            view.refused.remove(entry)
        elif entry.step.price:
            view.prices = frozenset(p for p in view.prices if not p.startswith(entry.step.price))
        else:
            view.refused.append(entry)
        return ""

    def _applying(self, view: _View, message: _Message, say: Progress) -> str:
        if view.applied:
            return ""
        if self._has_followed(view, message):
            return "A cell was edited meanwhile, so all were left alone. This is the new plan."
        fix = view.fix(say)
        if view.planner.verify(fix, say).ok:
            for now, then in zip(
                self._editor(message), view.planner.whole.joined.cells, strict=True
            ):
                if (new := fix.edits.get(then.source)) is not None and now.source.id:
                    view.pending[now.source.id] = (
                        now.source.text,
                        _like(now.source.text, then.source.text, new),
                    )
        return ""

    def _undoing(self, view: _View, message: _Message, _: Progress) -> str:
        texts = {cell["id"]: cell["source"] for cell in message["cells"]}
        changed = {
            key: (new, old) for key, (old, new) in view.applied.items() if texts.get(key) != old
        }
        if any(texts.get(key) != new for key, (new, _) in changed.items()):
            return (
                "A cell was edited or deleted since the plan was applied, so all were left alone."
            )
        view.pending = changed
        view.applied = view.applied if changed else {}
        return ""

    def _edited(self, view: _View, result: str) -> str:
        edits, view.pending = view.pending, {}
        if result != "done":
            return "A cell was edited meanwhile, so all were left alone."
        view.applied = {} if view.applied else edits
        return "" if view.applied else "The cells are as they were."


def _saying(send: Callable[[_Message], None]) -> Progress:
    return lambda text: send({"html": Page([Note(text)], framed=False).html(), "progress": True})


def _like(now: str, planned: str, new: str) -> str:
    """The new text, with a `%%gpumem` line if and as the cell has one now."""
    header = now[: now.index("\n") + 1] if now.startswith("%%gpumem") else ""
    return header + (new.partition("\n")[2] if planned.startswith("%%gpumem") else new)
