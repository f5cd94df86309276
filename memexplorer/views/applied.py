"""Fixes and plans that are in the notebook, with their Undo."""

import difflib
from collections.abc import Iterable, Sequence

from ..core.operands import Source
from ..core.sizes import counted
from ..core.stacks import split_lines
from ..rewrite.verify.rerun.receipt import FileEdit, Receipt
from . import palette
from .parts import Button, Fold, Live, Note, Part, Snippet, clip

_Cells = Iterable[tuple[str, str]]  # the title and the text of each
_MOST_NAMED = 4
RESTART = "Restart the kernel, since it still has the code that it imported."


def named(cells: _Cells) -> str:
    """Lists cells for a sentence, each with its first line, since execution counts change."""
    names = [
        f"{title} (`{clip(Source(title, text).first_line, 36).replace('`', '')}`)"
        for title, text in cells
    ]
    return in_a_row(names, _MOST_NAMED)


def in_a_row(words: list[str], most: int) -> str:
    """Joins words as in "a, b and 3 more"."""
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def changed(cells: int, files: Iterable[str]) -> str:
    """Names what an edit changes, as in "2 cells and helpers.py"."""
    return in_a_row([*[counted(cells, "cell")][:cells], *files], _MOST_NAMED)


def undoable(
    edit: str, kind: str, sentence: str, colour: str = palette.GOOD, extras: Sequence[Part] = ()
) -> Live:
    """Returns a note with an Undo button. A later kernel takes the note over, and updates it."""
    label = "Undo all" if kind == "plan" else "Undo"
    undo = Button(label, f"undo take {edit}", f"undo {edit}", "(once memexplorer is loaded)")
    return Live(f"undo state {edit}", [Note(sentence, colour, [undo, *extras])])


def written(receipt: Receipt | None) -> list[Part]:
    """Says which files an edit has changed, where it could not change the cells."""
    if not (receipt and receipt.files):
        return []
    sentence = f"Changed {changed(0, (file.title for file in receipt.files))}."
    sentence += f" {RESTART}" if receipt.first_run is None else ""
    return [undoable(receipt.id, receipt.kind, sentence)]


def listing() -> Live:
    """Returns a placeholder that, once in view, lists the edits that its output does not show."""
    return Live("undo list", [])


def restored(kind: str, titles: list[str], files: list[str], deleted: int) -> str:
    """Returns the sentence after an Undo. `deleted` counts the edited cells that are gone."""
    is_all = kind == "plan" and bool(titles)
    names = ["The cells", *files] if is_all else [*titles, *files]
    verb = "are as they were" if is_all or names[1:] else "is as it was"
    sentence = f"{in_a_row(names, _MOST_NAMED)} {verb}."
    if deleted > 0:
        sentence += f" The {kind} had changed {counted(deleted, 'more cell')}."
    return sentence


def refusal(
    edit: str, kind: str, edited: _Cells, locked: _Cells, files: list[str], *, has_others: bool
) -> Part:
    """Names what stands in the way of an Undo, with a button for each way to go on.

    No button gives up the user's edits of a file, since no editor could bring them back.
    """
    edited, locked, reasons = list(edited), list(locked), []
    buttons = [Button("Undo the others", f"undo take {edit} others", "-")] if has_others else []
    if names := [*map(named, [edited] if edited else []), *files]:
        verb = "were" if len(edited) + len(files) > 1 else "was"
        reasons.append(f"{in_a_row(names, _MOST_NAMED)} {verb} edited since the {kind}")
    if locked:
        reasons.append(f"{named(locked)} {'are' if locked[1:] else 'is'} read-only")
    label, how = ("Try again", "") if locked or files else ("Undo, and lose those edits", "all")
    buttons.append(Button(label, f"undo take {edit} {how}", f"undo {edit}"))
    return Note(f"Not undone: {', and '.join(reasons)}.", palette.PEAK, buttons)


def by_hand(file: FileEdit) -> Part:
    """Shows the lines that would take an edit out of a file."""
    new, old = (text.encode("latin-1").decode(errors="replace") for text in (file.new, file.old))
    return Fold(f"how to undo it by hand, in {file.title}", [diff(new, old)])


def diff(old: str, new: str) -> Part:
    """Shows the lines that differ, with one line around them."""
    lines = list(difflib.unified_diff(split_lines(old), split_lines(new), n=1, lineterm=""))[3:]
    code = "\n".join("…" if line.startswith("@@") else line for line in lines)
    return Snippet(code, is_diff=True, most=80)
