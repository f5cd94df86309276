"""Changes the editor's cells, for a fix, a plan or an Undo: all of them, or none.

Each changed cell keeps its old text in its own metadata, so that Undo needs nothing of the kernel
that made the change. We send the edits, and the editor confirms them in a second message.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..core.operands import Source
from ..core.recorder import uninterrupted
from ..rewrite.plan.fix import Fix
from ..rewrite.verify.rerun.receipt import Kind
from ..views.applied import named
from ..views.parts import Page
from .requests import EditorCell, Mark, Request
from .reruns import Reruns

Then = Callable[[Request], Page | None]


class NotEditedError(ValueError):
    """The editor's cells are not as a click needs them; the message says how."""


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
        self._pending: dict[str, Then] = {}  # by click

    def change(self, request: Request, edits: Iterable[CellEdit], then: Then) -> None:
        """Asks the editor to make the edits. `then` answers its confirmation."""
        edits = list(edits)
        if locked := [(e.cell.title, e.cell.text) for e in edits if e.cell.is_locked]:
            verb = "are" if locked[1:] else "is"
            raise NotEditedError(f"Nothing was changed, since {named(locked)} {verb} read-only.")
        message = [
            {"id": cell.id, "before": cell.text, "after": new, "marks": [m._asdict() for m in own]}
            for cell, new, own in edits
        ]
        with uninterrupted():
            self._pending[request.click] = then
            request.edit(message)

    def confirmed(self, request: Request) -> Page | None:
        then = self._pending.pop(request.click)
        if not request.has_edited:
            raise NotEditedError("A cell was edited meanwhile, so all were left alone.")
        return then(request)

    def apply(
        self,
        request: Request,
        kind: Kind,
        fix: Fix,
        targets: dict[Source, EditorCell],
        origin: str,
        then: Callable[[Request, str], Page | None],
        *,
        replaced: Iterable[CellEdit] = (),
        measured: Source | None = None,
    ) -> None:
        """Writes a fix into its cells, and keeps a receipt with which to check their next run.

        `replaced` takes out another fix in the same step. `then` gets the new edit's id.
        """
        request.say("Keeping fingerprints of the results…")
        edits = {edit.cell.id: edit for edit in replaced}
        texts = [edits.get(key, cell).text for key, cell in request.cells.items()]
        receipt = self._reruns.receipt(kind, fix, measured, texts)
        for source, cell in targets.items():
            _, old, marks = edits.get(cell.id, CellEdit(cell, cell.text, cell.marks))
            new = _like(old, source.text, fix.edits[source])
            mark = Mark(receipt.id, kind, receipt.time, len(targets), cell.id, origin, old, new)
            edits[cell.id] = CellEdit(cell, new, [*marks, mark])

        def done(confirmation: Request) -> Page | None:
            with uninterrupted():
                self._reruns.add(receipt)
            return then(confirmation, receipt.id)

        self.change(request, edits.values(), done)
