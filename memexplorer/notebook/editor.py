"""Changes the editor's cells and the user's files, for a fix, a plan or an Undo: all, or none.

Each changed cell keeps its old text in its own metadata, so that Undo needs nothing of the kernel
that made the change. We send the edits, and the editor confirms them in a second message.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..core.operands import Source
from ..core.recorder import uninterrupted
from ..rewrite.plan.fix import Fix
from ..rewrite.verify.rerun.receipt import FileEdit, Kind, Receipt
from ..views.applied import named
from ..views.parts import Page
from . import files
from .files import NotEditedError
from .requests import EditorCell, Mark, Request
from .reruns import Reruns

Then = Callable[[Request], Page | None]


class CellEdit(NamedTuple):
    """The text and the marks that a cell is to get."""

    cell: EditorCell
    text: str
    marks: list[Mark]


def in_effect(request: Request) -> dict[str, list[tuple[EditorCell, Mark]]]:
    """Returns the cells that have each fix or plan, copies included, with the latest edit last."""
    found: dict[str, list[tuple[EditorCell, Mark]]] = {}
    pairs = ((cell, mark) for cell in request.cells.values() for mark in cell.marks)
    for cell, mark in sorted(pairs, key=lambda pair: pair[1].time):
        found.setdefault(mark.id, []).append((cell, mark))
    return found


def without(cell: EditorCell, mark: Mark) -> CellEdit:
    """Returns the edit that puts a cell back as it was before the marked change."""
    return CellEdit(
        cell, _like(cell.text, mark.after, mark.before), cell.marks[: cell.marks.index(mark)]
    )


def _like(now: str, expected: str, new: str) -> str:
    """Returns the new text, with the line ends and the `%%gpumem` line that the cell has now."""
    new = new if "\r" in now else new.replace("\r", "")
    header, old_header = (text.partition("\n")[0] for text in (now, expected))
    if header == old_header:
        return new
    body = new.partition("\n")[2] if new.startswith("%%gpumem") else new
    return f"{header}\n{body}" if header.startswith("%%gpumem") else body


class Editor:
    """Sends edits to the notebook's editor, and goes on when it has confirmed them."""

    def __init__(self, reruns: Reruns) -> None:
        self._reruns = reruns
        self._pending: dict[str, tuple[Then, Receipt | None, Sequence[FileEdit]]] = {}  # by click

    def change(
        self,
        request: Request,
        edits: Iterable[CellEdit],
        then: Then,
        receipt: Receipt | None = None,
        undone: Sequence[FileEdit] = (),
    ) -> Page | None:
        """Asks the editor to make the edits. `then` answers its confirmation, or at once if none.

        The files of `receipt` or `undone` are written first, and put back if the editor refuses.
        """
        edits = list(edits)
        if locked := [(e.cell.title, e.cell.text) for e in edits if e.cell.is_locked]:
            verb = "are" if locked[1:] else "is"
            raise NotEditedError(f"Nothing was changed, since {named(locked)} {verb} read-only.")
        message = [
            {"id": cell.id, "before": cell.text, "after": new, "marks": [m._asdict() for m in own]}
            for cell, new, own in edits
        ]
        with uninterrupted():
            if receipt:
                self._reruns.write(receipt)
            files.write(file.reversed() for file in undone)
            if edits:
                self._pending[request.click] = then, receipt, undone
                request.edit(message)
        return None if edits else then(request)

    def made_by(self, request: Request, origin: str) -> list[str]:
        """Returns the ids of the edits in effect that a card or a plan has made."""
        marked = (edit for edit, held in in_effect(request).items() if held[0][1].origin == origin)
        written = (edit for edit, own in self._reruns.in_files().items() if own.origin == origin)
        return list(dict.fromkeys([*marked, *written]))

    def confirmed(self, request: Request) -> Page | None:
        then, receipt, undone = self._pending.pop(request.click)
        if not request.has_edited:
            files.write(undone)
            if receipt:
                files.write(file.reversed() for file in receipt.files)
                self._reruns.undone(receipt.id)
            raise NotEditedError("A cell was edited meanwhile, so all were left alone.")
        return then(request)

    def apply(
        self,
        request: Request,
        kind: Kind,
        fix: Fix,
        targets: dict[Source, EditorCell],
        origin: str,
        then: Callable[[Request, Receipt], Page | None],
        *,
        replaced: Iterable[CellEdit] = (),
        measured: Source | None = None,
    ) -> Page | None:
        """Writes a fix into its cells and files, and keeps a receipt to check their next run with.

        `replaced` takes out another fix in the same step. `then` gets the new edit's receipt.
        """
        request.say("Keeping fingerprints of the results…")
        edits = {edit.cell.id: edit for edit in replaced}
        texts = [edits.get(key, cell).text for key, cell in request.cells.items()]
        receipt = self._reruns.receipt(kind, fix, measured, texts)
        receipt.origin = origin
        for source, cell in targets.items():
            _, old, marks = edits.get(cell.id, CellEdit(cell, cell.text, cell.marks))
            new = _like(old, source.text, fix.edits[source])
            mark = Mark(receipt.id, kind, receipt.time, len(targets), cell.id, origin, old, new)
            edits[cell.id] = CellEdit(cell, new, [*marks, mark])

        def done(confirmation: Request) -> Page | None:
            if not receipt.files:
                with uninterrupted():
                    self._reruns.add(receipt)
            return then(confirmation, receipt)

        return self.change(request, edits.values(), done, receipt if receipt.files else None)
