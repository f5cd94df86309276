"""`%gpumem` and `%%gpumem`."""

import argparse
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import needs_local_scope, no_var_expand

from ..api.doctor import doctor, summary
from ..api.report import Report
from ..core.recorder import own_work
from ..core.spans import Span
from ..views import state
from ..views.parts import Note, Page
from .arguments import CELL, LINE
from .cells import Cells, show

_loaded: "Commands | None" = None


def say(sentence: str) -> Page:
    return Page([Note(sentence)], framed=False)


class Commands:
    """One method per command of `%gpumem`."""

    def __init__(self, cells: Cells) -> None:
        self.cells, self.session = cells, cells.session

    def run(self, line: str) -> None:
        arguments = LINE.read(line)
        try:
            with own_work():
                page = getattr(self, arguments.command or "state")(arguments)
        except ValueError as error:
            raise UsageError(f"%gpumem {arguments.command}: {error}") from None
        if page is not None:
            show(page)

    def _span(self, key: str | None) -> Span:
        """The cell asked for, or else the latest one that touched memory."""
        with self.session.books() as record:
            if key is not None:
                return record.find(key)
            if not record.spans:
                raise ValueError("no cell has been recorded yet")
            return next((span for span in reversed(record.spans) if span.tallies), record.spans[-1])

    def state(self, _: argparse.Namespace) -> Page:
        with self.session.books() as record:
            return Page(
                [*state.levels(record, self.session.levels()), *map(Note, self.session.problems())]
            )

    def report(self, arguments: argparse.Namespace) -> Page:
        return Report(self.session.record, self._span(arguments.cell))._page()

    def auto(self, arguments: argparse.Namespace) -> Page:
        self.cells.auto = arguments.switch == "on"
        if self.cells.auto:
            return say("Cells whose memory changes by 16 MiB or more now get a line.")
        return say("Cells get no line of their own.")

    def on(self, _: argparse.Namespace) -> Page:
        self.session.hold(self.cells)
        return say("Recording.")

    def off(self, _: argparse.Namespace) -> Page:
        self.session.drop(self.cells, "python")
        return say("Paused until `%gpumem on`. Cells with `%%gpumem` are still measured.")

    def doctor(self, _: argparse.Namespace) -> Page:
        return doctor(self.session)


def load(shell: Any) -> None:
    global _loaded
    unload(shell)
    cells = Cells(shell)
    commands = _loaded = Commands(cells)

    def line_magic(line: str) -> None:
        commands.run(line)

    @no_var_expand
    @needs_local_scope
    def cell_magic(line: str, cell: str, local_ns: dict[str, Any] | None = None) -> Any:
        return cells.run_nested(line, cell, local_ns)

    for kind, magic, parser in (("line", line_magic, LINE), ("cell", cell_magic, CELL)):
        magic.__doc__ = parser.format_help()
        shell.register_magic_function(magic, kind, "gpumem")
    cells.attach()
    print(f"memexplorer: {summary(cells.session)}.")


def unload(shell: Any) -> None:
    global _loaded
    if _loaded is not None:
        _loaded.cells.detach()
        _loaded = None
        for table in shell.magics_manager.magics.values():
            table.pop("gpumem", None)
