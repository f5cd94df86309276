"""`%gpumem` and `%%gpumem`."""

import argparse
import functools
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import needs_local_scope, no_var_expand
from IPython.display import display

from ..actions import spill
from ..actions.limits import Target
from ..api.controls import release
from ..api.doctor import doctor, summary
from ..api.recording import dashboard, write
from ..api.report import Report
from ..api.shown import page_of
from ..core.events import LARGE
from ..core.faults import shielded, warn
from ..core.recorder import own_work
from ..core.sizes import format_size, parse_size
from ..core.spans import Span
from ..core.targets import NotOursError
from ..diagnose import diffs
from ..diagnose.holders import collector_off, look
from ..rewrite.model.whole import idleness
from ..rewrite.plan.findings import for_holdings
from ..views import applied, holdings, palette, spilling, state
from ..views.headings import space_title
from ..views.parts import Headline, Note, Page, Part, Snippet
from .arguments import CELL, LINE
from .cells import Cells, show
from .clicks import Clicks
from .editor import Editor
from .fixes import Fixes
from .plans import Plans
from .requests import Request, interruptible
from .undoing import Undoing

_loaded: "Commands | None" = None


def say(sentence: str) -> Page:
    return Page([Note(sentence)], framed=False)


def _touched_memory(span: Span) -> bool:
    return any(
        max(t.peak, t.allocated.total(), -t.net.total()) >= LARGE for t in span.tallies.values()
    ) or bool(span.study.probes)


class Commands:
    """One method per command of `%gpumem`."""

    def __init__(self, cells: Cells) -> None:
        self.cells, self.session = cells, cells.session
        self._fixes = Fixes(cells, self.answer)
        self._editor = editor = Editor(cells.reruns)
        self._clicks, self._plans = Clicks(self._fixes, editor), Plans(cells, editor)
        self._undoing = Undoing(cells, editor, self._redrawn)

    def answer(self, line: str) -> Page | None:
        """Runs the command on a `%gpumem` line, and returns the page to show."""
        arguments = LINE.read("help" if {"-h", "--help"} & set(line.split()) else line)
        try:
            with own_work():
                page: Page | None = getattr(self, arguments.command or "state")(arguments)
        except (ValueError, OSError) as error:
            raise UsageError(f"%gpumem {arguments.command}: {error}") from None
        except RuntimeError as error:
            if not type(error).__name__.startswith(("CUDA", "Accelerator")):
                raise
            raise UsageError(
                f"%gpumem: the GPU answered {error}. If that is left from an earlier error, save "
                "what you need from the host and restart the kernel."
            ) from None
        return page

    def clicked(self, bridge: Any, message: dict[str, Any]) -> None:
        """Answers a message from the page: a click, a note now in view, or a confirmed edit."""
        request = Request(message, bridge.send)
        page: Page | None = say("That did not work; see the log for the cause.")
        try:
            with own_work(), interruptible():
                page = self._reply(request)
        except (UsageError, ValueError) as error:
            page, request.place = say(str(error)), "beside"
        except KeyboardInterrupt:
            outcome = "The cells have been edited" if request.has_edited else "No cell was changed"
            page, request.place = say(f"Stopped. {outcome}."), "beside"
        finally:
            request.answer(page)

    def _reply(self, request: Request) -> Page | None:
        if request.is_confirmation:
            return self._editor.confirmed(request)
        match request.words:
            case ["fix", *_]:
                return self._clicks.answer(request)
            case ["plan", "new", *size]:
                return self._plans.asked(self._budget(" ".join(size)), request, is_charted=True)
            case ["plan", "offered", size]:
                return self._plans.asked(self._budget(size), request, is_charted=False)
            case ["plan", *_]:
                return self._plans.answer(request)
            case ["undo", *_]:
                return self._undoing.answer(request)
            case ["once", advice]:
                return self._fixes.run_advice(advice)
        return self.answer(" ".join(request.words)) or say("Done.")

    def _redrawn(self, request: Request, note: Part) -> Page | None:
        """Draws the card or plan around an Undo button again, now that its edit is undone."""
        owner = self._clicks if request.within[0] == "fix" else self._plans
        return owner.undone(request, note)

    def _span(self, key: str | None) -> Span:
        """Returns the cell asked for, or by default the latest one that touched memory."""
        with self.session.books() as record:
            if key is not None:
                return record.find(key)
            if not record.spans:
                raise ValueError("no cell has been recorded yet")
            return next(
                (span for span in reversed(record.spans) if _touched_memory(span)), record.spans[-1]
            )

    @collector_off()
    def state(self, _: argparse.Namespace) -> Page:
        with self.session.holding():
            found = look(self.session)
            return state.now(found, for_holdings(found), self.session.problems())

    def dashboard(self, _: argparse.Namespace) -> None:
        display(dashboard())  # type: ignore[no-untyped-call]

    @collector_off()
    def who(self, arguments: argparse.Namespace) -> Page:
        with self.session.holding():
            found = look(self.session)
        marks = functools.partial(idleness.marks, self.session.shell.history())
        return holdings.who(found, for_holdings(found), arguments.names, marks)

    def diff(self, arguments: argparse.Namespace) -> Page:
        if len(arguments.cells) > 2:
            raise ValueError("it compares at most two cells")
        spans = [self._span(key) for key in arguments.cells]
        with self.session.books() as record:
            last = spans[1] if spans[1:] else record.spans[-1] if spans else self._span(None)
            difference = diffs.between_cells(record, spans[0] if spans else None, last)
        if any(not row.holders for row in difference.new):  # those still live can be asked
            difference.name_from(look(self.session))
        return holdings.diff(difference)

    def fix(self, arguments: argparse.Namespace) -> Page:
        return self._fixes.listing(self._span(arguments.cell), arguments.kind, self._span(None))

    def _budget(self, size: str | None) -> int | None:
        with self.session.holding():
            budget = parse_size(size, lambda: Target(self.session).capacity()) if size else None
        if budget == 0:
            raise ValueError("a budget of 0 would allow nothing")
        return budget

    def plan(self, arguments: argparse.Namespace) -> Page:
        budget = self._budget(arguments.size)
        if arguments.largest is not None:
            return self._plans.largest(arguments.largest, budget, inserts=arguments.insert)
        return self._plans.inserted(budget) if arguments.insert else self._plans.new(budget)

    def apply(self, arguments: argparse.Namespace) -> Page:
        return self._fixes.insert(arguments.number, self._span(None))

    def undo(self, arguments: argparse.Namespace) -> Page:
        return self._undoing.typed(arguments.id, inserts=arguments.insert)

    def save(self, arguments: argparse.Namespace) -> Page:
        path = arguments.path
        if path.lower().endswith((".ipynb", ".py")) and not arguments.force:
            other = path.rpartition(".")[0] + ".mxr"
            raise ValueError(f"{path!r} is a name for code; try {other!r}, or add --force")
        try:
            is_export = write(path, overwrite=arguments.force)
        except NotOursError as error:
            raise ValueError(error.on_a_command_line) from None
        kind = "" if is_export else ", a recording for `mx.load`"
        return say(f"Saved `{path}`{kind}. It has source lines and names, and no array's values.")

    def free(self, arguments: argparse.Namespace) -> Page:
        return page_of(release(*arguments.what))

    def limit(self, arguments: argparse.Namespace) -> Page:
        with self.session.holding():
            target = Target(self.session, arguments.device)
            warnings = target.caveats() if arguments.size is None else target.set(arguments.size)
        size = format_size(limit) if (limit := target.get()) else "off"
        title = Headline(space_title(self.session.record, target.space), [("limit", size)])
        return Page([title, *(Note(warning, palette.PEAK) for warning in warnings)], framed=False)

    def spill(self, arguments: argparse.Namespace) -> Page:
        with self.session.holding():
            return spilling.switched(spill.set_lasting(self.session, arguments.switch == "on"))

    def report(self, arguments: argparse.Namespace) -> Page:
        return page_of(Report(self.session.record, self._span(arguments.cell)))

    def auto(self, arguments: argparse.Namespace) -> Page:
        self.cells.auto = arguments.switch == "on"
        if self.cells.auto:
            return say("Cells whose memory changes by 16 MiB or more now get a summary line.")
        return say("Cells no longer get a summary line.")

    def on(self, _: argparse.Namespace) -> Page:
        self.session.hold("notebook")
        return say("Recording.")

    def off(self, _: argparse.Namespace) -> Page:
        self.session.drop("notebook", "python")
        return say("Paused until `%gpumem on`. Cells with `%%gpumem` are still measured.")

    def help(self, _: argparse.Namespace) -> Page:
        return Page([Snippet(LINE.format_help())], framed=False)

    def doctor(self, _: argparse.Namespace) -> Page:
        return doctor(self.session)


def _misplaced(_: str) -> None:
    """Below a cell's first line, IPython takes `%%gpumem` for a line magic of this name."""
    raise UsageError("%%gpumem must be the very first line of its cell, above any comment")


def load(shell: Any) -> None:
    """Registers the magics and starts to record cells. `%load_ext memexplorer` calls it."""
    global _loaded
    unload(shell)
    cells = Cells(shell)
    commands = _loaded = Commands(cells)

    def line_magic(line: str) -> None:
        try:
            if page := commands.answer(line):
                show(page)
        except UsageError:
            raise
        except Exception as error:  # each time, since the user is waiting for an answer
            warn(f"answering `%gpumem {line}`", error)

    @no_var_expand
    @needs_local_scope
    def cell_magic(line: str, cell: str, local_ns: dict[str, Any] | None = None) -> Any:
        return cells.run_nested(line, cell, local_ns)

    for kind, magic, parser in (("line", line_magic, LINE), ("cell", cell_magic, CELL)):
        magic.__doc__ = parser.format_help()
        shell.register_magic_function(magic, kind, "gpumem")
    shell.register_magic_function(_misplaced, "line", "%gpumem")
    cells.roots.answer = commands.clicked
    cells.attach()
    print(f"memexplorer: {summary(cells.session)}.")
    if cells.roots.has_editor:  # the notebook may have edits from an earlier kernel
        with shielded("offering Undo"):
            show(Page([applied.listing()], framed=False))


def unload(shell: Any) -> None:
    global _loaded
    if _loaded is not None:
        _loaded.cells.detach()
        _loaded = None
        for table in shell.magics_manager.magics.values():
            table.pop("gpumem", None)
            table.pop("%gpumem", None)
