"""One message from the page, and the ways to answer it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from ..core.recorder import uninterrupted
from ..rewrite.model.notebook import body_of
from ..rewrite.verify.rerun.receipt import Kind
from ..views.parts import Page

# An answer replaces the note that asked (here) or the part around it (outside), or is added to it.
Place = Literal["here", "outside", "beside", "below"]


class Mark(NamedTuple):
    """An edit of one cell, as that cell's metadata keeps it. A copy of the cell has it too."""

    id: str  # the same in all the cells of one fix or plan
    kind: Kind
    time: float
    cells: int  # how many cells that fix or plan changed
    cell: str  # the id of the cell that was edited, which a copy of it does not have
    origin: str  # the card or plan that made it
    before: str
    after: str


def marks_in(metadata: Any) -> list[Mark]:
    """Returns a cell's marks, oldest first. Anyone can write metadata, so bad ones are skipped."""
    entries = metadata.get("undo") if isinstance(metadata, dict) else None
    if not isinstance(entries, list):
        return []
    types, found = (str, str, int | float, int, str, str, str, str), []
    for entry in entries:
        if isinstance(entry, dict):
            values: list[Any] = [entry.get(name) for name in Mark._fields]
            if all(map(isinstance, values, types)) and values[0].isalnum():
                found.append(Mark(*values))
    return found


class EditorCell(NamedTuple):
    """A code cell of the editor."""

    id: str
    text: str
    title: str  # a copy of a cell has its execution count, and so its title
    is_locked: bool
    marks: list[Mark]  # the edits that are in effect

    def has(self, text: str) -> bool:
        return body_of(self.text) == body_of(text)


def _cell(data: dict[str, Any], position: int) -> EditorCell:
    title = f"In[{data['count']}]" if data.get("count") else f"code cell {position}"
    cell = EditorCell(data["id"], data["source"], title, bool(data.get("locked")), [])
    for mark in marks_in(data.get("metadata")):
        if cell.has(mark.before):  # the editor's own undo has taken it out
            break
        cell.marks.append(mark)
    return cell


class Request:
    """A message from the page: its command, and the editor's cells if there is an editor."""

    def __init__(self, message: dict[str, Any], send: Callable[[dict[str, Any]], None]) -> None:
        self._send, self._awaits_the_editor = send, False
        self.click: str = message["click"]
        self.words: list[str] = message["command"].split()
        self.within: list[str] = message.get("within", "").split()  # the command of the outer part
        self.shown: list[str] = message.get("shown", [])  # the edits with an Undo in this output
        self.is_stale = bool(message.get("stale"))  # another kernel drew the note that asks
        self.searches = bool(message.get("searches"))
        self.is_confirmation = "edited" in message
        self.has_edited = bool(message.get("edited"))
        self.has_editor = message.get("cells") is not None
        cells = (_cell(data, n) for n, data in enumerate(message.get("cells") or (), 1))
        self.cells = {cell.id: cell for cell in cells}
        self.host = self.cells.get(message.get("host", ""))  # the cell that was clicked in
        self.place: Place = "here"
        self.runs_its_cell = False  # after the answer, the page runs the cell that was clicked in

    def _reply(self, **fields: Any) -> None:
        with uninterrupted():
            self._send({"click": self.click, **fields})

    def say(self, text: str) -> None:
        """Show progress, with a button that stops it."""
        if text:
            self._reply(progress=text)

    def edit(self, edits: list[dict[str, Any]]) -> None:
        """Sends edits to the editor. It confirms them in a new request, which gets the answer."""
        self._awaits_the_editor = True
        self._reply(edits=edits)

    def answer(self, page: Page | None) -> None:
        if page:
            page.framed = False
        if not self._awaits_the_editor:
            self._reply(html=page and page.html(), place=self.place, run=self.runs_its_cell)


@contextmanager
def interruptible() -> Iterator[None]:
    """Lets an interrupt raise KeyboardInterrupt, which a kernel ignores between cells."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
