"""Puts a plan's text in a new cell, for front ends whose cells we cannot edit."""

from typing import Any

from ..core.operands import Source
from ..rewrite.model.notebook import body_of
from ..rewrite.verify.rerun.versions import HEADING
from ..views import palette
from ..views.parts import Note, Part, Snippet, clip


def insert(shell: Any, edits: dict[Source, str], *, is_running: bool, age: str = "new") -> Part:
    """Offers the edited text as the next cell, and returns a note that says so.

    Only the reply to a running cell can carry a new cell, so after a click it comes with the next.
    """
    if len(edits) == 1:
        ((source, text),) = edits.items()
        use = f"It takes the place of {source.file}, which begins `{clip(source.first_line, 60)}`."
    else:
        text = "\n\n".join(
            f"{HEADING.format(source.file, clip(source.first_line, 60))}\n{body_of(new)}"
            for source, new in edits.items()
        )
        use = "Move each part into the cell that it names."
    shell.set_next_input(text, replace=False)
    if is_running:
        return Note(f"The {age} text is in the next cell. {use}", palette.GOOD)
    sentence = (
        "Cells cannot be edited from here. Run any cell, and this comes in a new one below it."
    )
    return Note(f"{sentence} {use}", palette.GOOD, [Snippet(text, most=400)])
