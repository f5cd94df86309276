"""Undo, by a button or `%gpumem undo`. It reads the cells' metadata, so any kernel can do it."""

import secrets
from collections.abc import Callable

from ..core.operands import Source
from ..core.sizes import counted
from ..views import applied, palette
from ..views.parts import Live, Note, Page, Part
from .cells import Cells
from .editor import Editor, NotEditedError, in_effect, without
from .inserting import insert
from .requests import EditorCell, Mark, Request

_Held = list[tuple[EditorCell, Mark]]
_NOTHING = "No fix or plan is in this notebook's cells."


class Undoing:
    """Takes edits out again. `redraw` then gives the card or plan around the Undo button."""

    def __init__(
        self, cells: Cells, editor: Editor, redraw: Callable[[Request, Part], Page | None]
    ) -> None:
        self._shell, self._roots, self._reruns = cells.shell, cells.roots, cells.reruns
        self._editor, self._redraw = editor, redraw
        self._typed: tuple[str, int] | None = None  # a token, and the history's length by then

    def typed(self, edit: str, *, inserts: bool) -> Page:
        """Answers `%gpumem undo`. The editor can be asked only later, so the output asks it."""
        receipt = self._reruns.find(edit)
        is_inserted = receipt and receipt.is_inserted and (edit or self._reruns.is_met(receipt))
        if self._roots.has_editor and not (inserts or is_inserted):
            self._typed = (secrets.token_hex(4), len(self._roots.history()))
            hint = Note("If nothing happens, `%gpumem undo --insert` gives the old text.")
            return Page([Live(f"undo typed {self._typed[0]} {edit}", [hint])], framed=False)
        if receipt is None:
            what = f"No edit {edit!r} is" if edit else "No fix or plan is"
            raise ValueError(f"{what} known for the notebooks of this folder")
        olds = {Source(cell.title, cell.new): cell.old for cell in receipt.cells}
        self._reruns.undone(receipt.id)
        return Page([insert(self._shell, olds, is_running=True, age="old")], framed=False)

    def answer(self, request: Request) -> Page | None:
        """Answers the page's `undo list`, `undo typed`, `undo state` and `undo take`."""
        _, verb, *rest = request.words
        if not request.has_editor:
            if verb == "take":
                raise NotEditedError(f"Cells cannot be edited from here: `%gpumem undo {rest[0]}`.")
            return None
        edits = in_effect(request)
        if verb == "list":
            request.place = "below"
            missing = [held for edit, held in edits.items() if edit not in request.shown]
            return Page(list(map(_standing, missing))) if missing else None
        if verb == "typed":
            return self._answer_typed(request, edits, *rest)
        if (held := edits.get(rest[0])) is None:
            self._reruns.undone(rest[0])
            return self._page(request, Note("memexplorer's edit has been undone."))
        if verb == "state":
            return Page(list(_standing(held).parts)) if request.is_stale else None
        return self._take(request, held, rest[1] if rest[1:] else "")

    def _answer_typed(
        self, request: Request, edits: dict[str, _Held], token: str, edit: str = ""
    ) -> Page | None:
        """Carries out a typed undo: only once, and not if Run All has gone on to other cells."""
        if self._typed is None or self._typed[0] != token:
            return None
        is_last, self._typed = self._typed[1] == len(self._roots.history()), None
        if not edits or (edit and edit not in edits):
            return Page([Note(f"No cell has the edit {edit}." if edits else _NOTHING)])
        if is_last:
            return self._take(request, edits[edit] if edit else list(edits.values())[-1], "")
        note = Note("Nothing was undone, since other cells have run after this one.")
        return Page([note, *map(_standing, edits.values())])

    def _take(self, request: Request, held: _Held, how: str) -> Page | None:
        """Undoes an edit. For cells edited since, `how` is "all" to overwrite, "others" to skip."""
        chosen, mark = _chosen(request.host, held), held[0][1]
        stuck = [c for c, m in chosen if c.is_locked or (how != "all" and not c.has(m.after))]
        free = [(cell, own) for cell, own in chosen if cell not in stuck]
        if stuck and not (how == "others" and free):
            return Page(_refusal(mark, stuck, has_others=bool(free)))

        def done(confirmation: Request) -> Page | None:
            titles = [cell.title for cell, _ in free]
            sentence = applied.restored(mark.kind, titles, mark.cells - len(chosen))
            if stuck:
                return Page([Note(sentence), *_refusal(mark, stuck, has_others=False)])
            if mark.id not in in_effect(confirmation):
                self._reruns.undone(mark.id)
            return self._page(confirmation, Note(sentence, palette.LIVE))

        self._editor.change(request, (without(*pair) for pair in free), done)
        return None

    def _page(self, request: Request, note: Part) -> Page:
        if request.within and (page := self._redraw(request, note)):
            request.place = "outside"
            return page
        return Page([note])


def _chosen(host: EditorCell | None, held: _Held) -> _Held:
    """Picks, among a cell and its copies, the one that was clicked, or else the original."""
    originals = {mark.cell for cell, mark in held if cell.id == mark.cell}
    copied = next((mark for cell, mark in held if cell == host and cell.id != mark.cell), None)
    if copied and copied.cells > 1 and any(cell.id == copied.cell for cell, _ in held):
        raise NotEditedError(
            f"This cell is a copy, and the {copied.kind} changed {copied.cells} cells. "
            "Use the button of the original."
        )
    clicked = {mark.cell for cell, mark in held if cell == host}

    def is_chosen(cell: EditorCell, mark: Mark) -> bool:
        if mark.cell in clicked:
            return cell == host
        return cell.id == mark.cell or mark.cell not in originals

    return [pair for pair in held if is_chosen(*pair)]


def _standing(held: _Held) -> Live:
    """Returns the note that says where an edit is applied, with its Undo button."""
    cells = {mark.cell: (cell.title, cell.text) for cell, mark in reversed(held)}
    mark = held[0][1]
    what = (
        counted(len(cells), "cell") if len(cells) > 2 else applied.named(reversed(cells.values()))
    )
    return applied.undoable(mark.id, mark.kind, f"A {mark.kind} is applied to {what}.")


def _refusal(mark: Mark, stuck: list[EditorCell], *, has_others: bool) -> list[Part]:
    locked = [(cell.title, cell.text) for cell in stuck if cell.is_locked]
    edited = [(cell.title, cell.text) for cell in stuck if not cell.is_locked]
    return [applied.refusal(mark.id, mark.kind, edited, locked, has_others=has_others)]
