"""Fixes and plans that are in the notebook, with their Undo."""

from collections.abc import Iterable, Sequence

from ..core.operands import Source
from ..core.sizes import counted
from . import palette
from .parts import Button, Live, Note, Part, clip

_Cells = Iterable[tuple[str, str]]  # the title and the text of each
_MOST_NAMED = 4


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


def undoable(
    edit: str, kind: str, sentence: str, colour: str = palette.GOOD, extras: Sequence[Part] = ()
) -> Live:
    """Returns a note with an Undo button. A later kernel takes the note over, and updates it."""
    label = "Undo all" if kind == "plan" else "Undo"
    undo = Button(label, f"undo take {edit}", f"undo {edit}", "(once memexplorer is loaded)")
    return Live(f"undo state {edit}", [Note(sentence, colour, [undo, *extras])])


def listing() -> Live:
    """Returns a placeholder that, once in view, lists the edits that its output does not show."""
    return Live("undo list", [])


def restored(kind: str, titles: list[str], deleted: int) -> str:
    """Returns the sentence after an Undo. `deleted` counts the edited cells that are gone."""
    if kind == "plan":
        sentence = "The cells are as they were."
    else:
        sentence = f"{' and '.join(titles)} {'are as they were' if titles[1:] else 'is as it was'}."
    if deleted > 0:
        sentence += f" The {kind} had changed {counted(deleted, 'more cell')}."
    return sentence


def refusal(edit: str, kind: str, edited: _Cells, locked: _Cells, *, has_others: bool) -> Part:
    """Names the cells that stand in the way of an Undo, with a button for each way to go on."""
    edited, locked, reasons = list(edited), list(locked), []
    buttons = [Button("Undo the others", f"undo take {edit} others", "-")] if has_others else []
    if edited:
        reasons.append(f"{named(edited)} {'were' if edited[1:] else 'was'} edited since the {kind}")
    if locked:
        reasons.append(f"{named(locked)} {'are' if locked[1:] else 'is'} read-only")
    label = "Try again" if locked else "Undo, and lose those edits"
    buttons.append(Button(label, f"undo take {edit} {'' if locked else 'all'}", f"undo {edit}"))
    return Note(f"Not undone: {', and '.join(reasons)}.", palette.PEAK, buttons)
