"""Undo, by a button or `%gpumem undo`.

Any kernel can do it: a cell's old text is in its metadata, and a file's is in the edit's receipt.
"""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from ..core.operands import Source
from ..rewrite.verify.rerun.receipt import WITH_FILES, FileEdit, Receipt
from ..sources.loaded import imported, text_on_disk
from ..views import applied, palette
from ..views.parts import Live, Note, Page, Part
from . import files
from .cells import Cells
from .editor import Editor, in_effect, without
from .files import NotEditedError
from .inserting import insert
from .requests import EditorCell, Mark, Request

_Held = list[tuple[EditorCell, Mark]]
_NOTHING = "No fix or plan is in this notebook's cells."
_UNDONE = "memexplorer's edit has been undone."

_ELSEWHERE = "The latest edit of a file may be another notebook's."


class _Edit(NamedTuple):
    """A fix or a plan that is in effect."""

    id: str
    kind: str
    time: float
    cells: int  # how many it changed
    held: _Held  # the cells that have it now
    receipt: Receipt | None  # if files have it

    @property
    def is_listed(self) -> bool:
        """Whether some of it may be undone. An edit of files that have all moved on may not."""
        return bool(self.held or _files_of(self.receipt)[0])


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
        if receipt.files and not (edit or self._reruns.is_met(receipt)):
            raise ValueError(f"{_ELSEWHERE} To undo it, run `%gpumem undo {receipt.id}`")
        return Page(self._without_the_editor(receipt), framed=False)

    def _without_the_editor(self, receipt: Receipt) -> list[Part]:
        """Puts an edit's files back, and offers its cells' old text in a new cell."""
        free, stuck = _files_of(receipt)
        if stuck:
            return _refusal(receipt.id, receipt.kind, [], stuck, has_others=False)
        parts: list[Part] = []
        if free:
            sentence = applied.restored(receipt.kind, [], [file.title for file in free], 0)
            files.write(file.reversed() for file in free)
            parts.append(Note(sentence + _advice(receipt), palette.LIVE))
        self._reruns.undone(receipt.id)
        if olds := {Source(c.title, c.new): c.old for c in receipt.cells if c.old != c.new}:
            parts.append(insert(self._shell, olds, is_running=True, age="old"))
        return parts or [Note(_UNDONE)]

    def answer(self, request: Request) -> Page | None:
        """Answers the page's `undo list`, `undo typed`, `undo state` and `undo take`."""
        _, verb, *rest = request.words
        written = self._reruns.in_files()
        if not request.has_editor:
            if verb != "take":
                return None
            if (own := written.get(rest[0])) is None or any(c.old != c.new for c in own.cells):
                raise NotEditedError(f"Cells cannot be edited from here: `%gpumem undo {rest[0]}`.")
        edits = _in_effect(request, written)
        if verb == "list":
            request.place = "below"
            missing = [e for key, e in edits.items() if key not in request.shown and e.is_listed]
            return Page(list(map(_standing, missing))) if missing else None
        if verb == "typed":
            return self._answer_typed(request, edits, *rest)
        if (edit := edits.get(rest[0])) is None:
            self._reruns.undone(rest[0])
            return self._page(request, Note(_UNDONE + _advice(self._reruns.find(rest[0]))))
        if verb == "state":
            return Page(list(_standing(edit).parts)) if request.is_stale else None
        return self._take(request, edit, rest[1] if rest[1:] else "")

    def _answer_typed(
        self, request: Request, edits: dict[str, _Edit], token: str, edit: str = ""
    ) -> Page | None:
        """Carries out a typed undo: only once, and not if Run All has gone on to other cells."""
        if self._typed is None or self._typed[0] != token:
            return None
        is_last, self._typed = self._typed[1] == len(self._roots.history()), None
        if not edits or (edit and edit not in edits):
            return Page([Note(f"No cell has the edit {edit}." if edits else _NOTHING)])
        own = [
            e for e in edits.values() if e.held or (e.receipt and self._reruns.is_met(e.receipt))
        ]
        if is_last and (edit or own):
            return self._take(request, edits[edit] if edit else own[-1], "")
        late = "Nothing was undone, since other cells have run after this one."
        note = Note(_ELSEWHERE if is_last else late)
        return Page([note, *map(_standing, edits.values())])

    def _take(self, request: Request, edit: _Edit, how: str) -> Page | None:
        """Undoes an edit. For cells edited since, `how` is "all" to overwrite, "others" to skip."""
        chosen, (own, kept) = _chosen(request.host, edit.held), _files_of(edit.receipt)
        stuck = [c for c, m in chosen if c.is_locked or (how != "all" and not c.has(m.after))]
        free = [(cell, mark) for cell, mark in chosen if cell not in stuck]
        if (stuck or kept) and not (how == "others" and (free or own)):
            return Page(_refusal(edit.id, edit.kind, stuck, kept, has_others=bool(free or own)))

        def done(confirmation: Request) -> Page | None:
            titles, deleted = [cell.title for cell, _ in free], edit.cells - len(chosen)
            sentence = applied.restored(edit.kind, titles, [f.title for f in own], deleted)
            sentence += _advice(edit.receipt)
            if edit.id.startswith(WITH_FILES) and not self._reruns.find(edit.id):
                sentence += f" The {edit.kind} changed files too, whose old text is not known here."
            if stuck or kept:
                refusal = _refusal(edit.id, edit.kind, stuck, kept, has_others=False)
                return Page([Note(sentence), *refusal])
            if edit.id not in in_effect(confirmation):
                self._reruns.undone(edit.id)
            return self._page(confirmation, Note(sentence, palette.LIVE))

        return self._editor.change(request, (without(*pair) for pair in free), done, undone=own)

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


def _in_effect(request: Request, written: dict[str, Receipt]) -> dict[str, _Edit]:
    """Returns the edits that are in the cells or in files, with the latest last."""
    found = {key: _Edit(key, own.kind, own.time, 0, [], own) for key, own in written.items()}
    for key, held in in_effect(request).items():
        mark = held[0][1]
        found[key] = _Edit(key, mark.kind, mark.time, mark.cells, held, written.get(key))
    return dict(sorted(found.items(), key=lambda pair: pair[1].time))


def _files_of(receipt: Receipt | None) -> tuple[list[FileEdit], list[FileEdit]]:
    """Returns the files that are as an edit left them, and those that were edited since."""
    now = {file: files.content(file.path) for file in (receipt.files if receipt else ())}
    edited = [file for file in now if now[file] not in (file.old, file.new)]
    return [file for file in now if now[file] == file.new], edited


def _advice(receipt: Receipt | None) -> str:
    """Returns a sentence if this kernel has to restart, to run an edit's files as they now are."""
    own = (Source(f.path, text_on_disk(f.path) or "") for f in (receipt.files if receipt else ()))
    return "" if all(map(imported.runs, own)) else f" {applied.RESTART}"


def _standing(edit: _Edit) -> Live:
    """Returns the note that says where an edit is applied, with its Undo button."""
    cells = {mark.cell: (cell.title, cell.text) for cell, mark in reversed(edit.held)}
    what = applied.changed(
        len(cells), (file.title for own in _files_of(edit.receipt) for file in own)
    )
    if len(cells) <= 2 and not edit.receipt:
        what = applied.named(reversed(cells.values()))
    return applied.undoable(edit.id, edit.kind, f"A {edit.kind} is applied to {what}.")


def _refusal(
    edit: str, kind: str, stuck: list[EditorCell], kept: list[FileEdit], *, has_others: bool
) -> list[Part]:
    locked = [(cell.title, cell.text) for cell in stuck if cell.is_locked]
    edited = [(cell.title, cell.text) for cell in stuck if not cell.is_locked]
    titles = [file.title for file in kept]
    note = applied.refusal(edit, kind, edited, locked, titles, has_others=has_others)
    return [note, *map(applied.by_hand, kept)]
