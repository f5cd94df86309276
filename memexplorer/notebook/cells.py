"""Records every cell as a span, and shows the card of those that ask for one."""

import argparse
import ast
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from ..actions.limits import Target
from ..api.cards import failure_card
from ..api.measurement import Measurement
from ..api.report import Report
from ..api.shown import page_of
from ..core import queries
from ..core.faults import shielded
from ..core.operands import Source
from ..core.recorder import RECORD, hot, own_work, uninterrupted
from ..core.sizes import MIB, format_size, parse_size
from ..core.spans import Span
from ..core.stacks import CellCode, split_lines
from ..sources import probes
from ..sources import session as sessions
from ..sources.loaded import imported
from ..sources.patches import Patches
from ..views import spilling
from ..views.card import one_line, spill_card
from ..views.diagnosis import workers
from ..views.parts import Note, Page
from . import header
from .arguments import CELL, with_variables
from .reruns import Reruns
from .shell import IPythonShell
from .sources import CellSources

_MUCH = 16 * MIB  # the change from which `%gpumem auto` gives a cell a line
_MOST_SHOWN = 100  # outputs whose HTML stays in the kernel
_shown: list[dict[str, str]] = []


class _CellRun(Measurement):
    """A cell being recorded, with the options of its `%%gpumem` line if it has one."""

    def __init__(self, options: argparse.Namespace | None, *, is_cell: bool) -> None:
        self.options = options
        if options:
            super().__init__(
                options.name,
                options.limit,
                is_cell=is_cell,
                driver=options.driver,
                spill=options.spill,
            )
        else:
            super().__init__(None, is_cell=is_cell, probed=False)

    def finish(self, variables: Any, error: type | None) -> None:
        if self.options and self.options.output:
            variables[self.options.output] = self.report
        source = self.span.source
        self.span.observations.released |= bool(source and "free_all_blocks" in source.text)
        super().finish(variables, error)


@dataclass
class _ThreadState:
    """What one thread is running. Each of ipykernel's subshells has a thread of its own."""

    info: Any = None  # IPython's record of the cell
    run: _CellRun | None = None
    interrupted: bool = False


class _OneLineError(BaseException):
    """An error that IPython shows without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class PeakTooHighError(_OneLineError, MemoryError):
    """A cell needed more than its `--max-peak`."""


class CardInterruptedError(_OneLineError, KeyboardInterrupt):
    """Ctrl-C came while the card was being made."""


def _cells_running() -> int:
    calls = traceback.walk_stack(sys._getframe())
    return sum(frame.f_code.co_name == "run_cell_async" for frame, _ in calls)


def _error_of(result: Any) -> BaseException | None:
    if not result:
        return KeyboardInterrupt()
    errors = (result.error_before_exec, result.error_in_exec)
    return next((error for error in errors if error is not None), None)


def show(page: Page) -> None:
    """Publish plain data, so that no output keeps a reference to anything."""
    with own_work():
        _shown.append(page._repr_mimebundle_())
        display(_shown[-1], raw=True)  # type: ignore[no-untyped-call]
        # IPython 9 keeps every output for `%notebook`. Of our older ones it gets the text.
        if len(_shown) > _MOST_SHOWN:
            del _shown.pop(0)["text/html"]


class Cells:
    """Hooks into IPython, to open a span before each cell and to close and report it afterwards."""

    def __init__(self, shell: Any) -> None:
        self.shell, self.session = shell, sessions.get()
        self.auto = False
        self._sources = CellSources(shell)
        self.roots = IPythonShell(shell, self._is_busy)
        self.reruns = Reruns(self.roots, self.session.record)
        self._patches = Patches()
        self._states: dict[int, _ThreadState] = {}  # by thread

    @property
    def _state(self) -> _ThreadState:
        return self._states.setdefault(threading.get_ident(), _ThreadState())

    def _is_busy(self) -> bool:
        alive = {thread.ident for thread in threading.enumerate()}
        return any(state.info and key in alive for key, state in list(self._states.items()))

    def attach(self) -> None:
        shell, cache = self.shell, self.shell.compile.cache

        def remember(code: str, number: int = 0, raw_code: str | None = None) -> str:
            if self._state.interrupted:
                self._state.interrupted = False
                raise KeyboardInterrupt
            file: str = cache(code, number, raw_code=raw_code)
            with shielded("noting a cell's source"):
                self._compiled(file, code, number, raw_code or code)
            return file

        self._patches.set(shell.compile, "cache", remember)
        self.session.record.stacks.find_cell = self._sources.find
        self.session.shell = self.roots
        shell.input_transformers_cleanup.append(self._transform)
        shell.events.register("pre_run_cell", self._before)
        shell.events.register("post_run_cell", self._after)
        self.session.hold("notebook")
        imported.note()
        with self.session.books():  # so that the arrays which are there already count from now
            self.session.names.read(shell.user_ns, self.roots.hidden())

    def detach(self) -> None:
        self._patches.undo()
        self.shell.input_transformers_cleanup.remove(self._transform)
        self.shell.events.unregister("pre_run_cell", self._before)
        self.shell.events.unregister("post_run_cell", self._after)
        for state in list(self._states.values()):
            self._close(state, None)
        if self.roots.bridge:
            self.roots.bridge.close()
        sessions.stop()

    def _options(self, lines: list[str]) -> argparse.Namespace | None:
        """Returns the options of a cell's `%%gpumem` line, if it has a valid one.

        A line with a mistake stays in the cell, where the magic itself refuses it.
        """
        if (line := header.arguments(lines)) is not None:
            with suppress(UsageError):
                return CELL.read(with_variables(line, self.shell.user_ns))
        return None

    def _transform(self, lines: list[str]) -> list[str]:
        with shielded("reading the %%gpumem line"):
            if self._state.info is None and self._options(lines):
                others = [t for t in self.shell.input_transformers_cleanup if t != self._transform]
                lines = header.without_header(lines, others)
                if sum(map(bool, map(str.strip, lines))) == 2 and len(lines) == 2:
                    return [lines[0], self._automagic(lines[1])]
        return lines

    def _automagic(self, line: str) -> str:
        """Expands a bare `pwd` to `%pwd`, which IPython does only in a cell of one line."""
        with suppress(Exception):
            return str(self.shell.prefilter_manager.prefilter_lines(line)).rstrip("\n") + "\n"
        return line

    def _before(self, info: Any) -> None:
        try:
            with uninterrupted(), shielded("starting to record a cell"):
                self._begin(info)
        except KeyboardInterrupt:  # IPython would swallow it and run the cell, so it comes later
            self._state.interrupted = True

    def _begin(self, info: Any) -> None:
        if self._state.info is not None and (not info.store_history or _cells_running() > 1):
            return  # a magic such as %%capture is running its body
        self._state.info, self._state.interrupted = info, False
        hot.set_mode(RECORD)  # an interrupt may have cut our own work short,
        self._close(self._state, KeyboardInterrupt)  # or the end of the last cell
        self._sources.running = CellCode(None, info.raw_cell, 0, getattr(info, "cell_id", None))
        with shielded("looking at the inputs of an edited cell"), own_work():
            self.reruns.before(info.raw_cell)
        options = self._options(list(split_lines(info.raw_cell)))
        if options or self.session.holds:
            self._state.run = run = _CellRun(options, is_cell=True)
            with self.session.books() as record:
                source = Source("In[]", info.raw_cell)
                run.span.study.entry = probes.at_cell(record.stacks, source, self.shell.user_ns)

    def _close(self, state: _ThreadState, error: type | None) -> None:
        run, state.run = state.run, None
        if run:
            run.finish(self.shell.user_ns, error)

    def _compiled(self, file: str, code: str, number: int, raw: str) -> None:
        """Notes the code's source, and the cell's execution count, which is known only now."""
        running = self._sources.running
        if running and running.number is None and self._state.info.store_history:
            self._sources.running = running._replace(number=number)
            if span := self._state.run and self._state.run.span:
                span.cell = number
                span.source = Source(f"In[{number}]", running.text, number, running.id)
                span.study.entry = span.study.entry and span.study.entry._replace(
                    source=span.source
                )
        self._sources.compiled(file, code, raw)

    def _after(self, result: Any) -> None:
        with shielded("noting what was imported"), own_work():
            imported.note()
            imported.is_kept_current = self.roots.reloads_modules
        if self._state.info is None:
            if result and result.info.store_history:  # this cell has loaded the extension
                with shielded("comparing results"), own_work():
                    self.reruns.catch_up()
                    self.reruns.after(result.info.raw_cell, _error_of(result), has_card=False)
            return
        # After an interrupt in its own code, IPython makes a new `info` for the same cell.
        if result and result.info.raw_cell != self._state.info.raw_cell:
            return
        info, run, stop = self._state.info, self._state.run, None
        try:
            with shielded("reporting on a cell"):
                self._end(result)
                stop = self._report(run) if run else None
            if info.store_history:
                with shielded("comparing results"), own_work():
                    has_card = bool(run and run.options and not run.options.quiet)
                    self.reruns.after(info.raw_cell, _error_of(result), has_card=has_card)
        except KeyboardInterrupt:  # IPython would swallow it, and go on to the queued cells
            stop = CardInterruptedError("the cell had ended; `%gpumem report` shows its card")
        if stop and result and result.success:
            result.error_in_exec, self.shell.last_execution_succeeded = stop, False
            self.shell._showtraceback(type(stop), stop, stop._render_traceback_())

    def _end(self, result: Any) -> None:
        error = _error_of(result)
        with uninterrupted():
            self._state.info, self._state.interrupted = None, False
            if self._state.run and result and result.execution_count:
                self._state.run.span.cell = result.execution_count
            try:
                if error is not None:
                    self.session.note_error(error)
            finally:
                self._close(self._state, None if error is None else type(error))
                self._sources.running = None

    def _report(self, run: _CellRun) -> _OneLineError | None:
        """Shows what the cell asked for or needs, and returns any error that it should end in."""
        span, options = run.span, run.options
        if options is None or options.quiet:
            self._show_failures(span)
        if options is None:
            self._show_unasked(span)
            return None
        with shielded("showing a card"):
            if span.source and len(span.source.text.strip().splitlines()) == 1:
                hint = Note("Put the code to measure below the `%%gpumem` line.")
                show(Page([hint], framed=False))
            elif not options.quiet:
                show(page_of(run.report))
            elif options.output:
                run.report.findings  # noqa: B018 (holders must be looked up while they are live)
        if options.max_peak is None or span.error:
            return None
        return self._check_peak(run.report, options.max_peak)

    def _show_failures(self, span: Span) -> None:
        if span.failures:
            with shielded("showing a post-mortem"), own_work():
                show(failure_card(self.session.record, span))
        if any(worker.failure for worker in span.workers.values()):
            show(Page(workers(span)))

    def _show_unasked(self, span: Span) -> None:
        """Shows that a cell without the magic has spilled, or its line for `%gpumem auto`."""
        if spilling.devices(span) and not span.error:
            show(spill_card(self.session.record, span))
        elif self.auto:
            tallies = map(span.tally, queries.main_spaces(span))
            if any(max(t.peak, -t.net.total()) >= _MUCH for t in tallies):
                show(one_line(self.session.record, span))

    def _check_peak(self, report: Report, most: str) -> PeakTooHighError | None:
        allowed = parse_size(most, lambda: Target(self.session).capacity())
        peak = (report.gpu if report.gpu.tracked else report.host).peak_bytes
        if peak is None:
            return PeakTooHighError("--max-peak cannot be checked, since nothing is tracked")
        if peak <= allowed:
            return None
        excess = f"{format_size(peak - allowed)} over --max-peak {most}"
        return PeakTooHighError(f"the peak was {format_size(peak)}, {excess}")

    def run_nested(self, line: str, body: str, local_ns: dict[str, Any] | None) -> Any:
        """Runs and measures a `%%gpumem` that is under another magic, or called as a function."""
        shell, options = self.shell, None
        with shielded("reading the %%gpumem line", but=(UsageError,)):
            options = CELL.read(with_variables(line, shell.user_ns))
        code = shell.transform_cell(body)
        file = shell.compile.cache(code, shell.execution_count, raw_code=body)
        tree = shell.transform_ast(shell.compile.ast_parse(code, filename=file))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        scopes = (shell.user_global_ns, shell.user_ns if local_ns is None else local_ns)
        run = error = excess = None
        try:
            with uninterrupted(), shielded("starting to record a cell"):
                run = _CellRun(options, is_cell=False)
            exec(shell.compile(tree, file, "exec"), *scopes)
            value = last and eval(shell.compile(ast.Expression(last.value), file, "eval"), *scopes)
        except BaseException as raised:
            error = type(raised)
            self.session.note_error(raised)
            raise
        finally:
            if run:
                with shielded("reporting on a cell"):
                    run.finish(shell.user_ns, error)
                    excess = self._report(run)
        if excess:
            raise excess
        return None if body.rstrip().endswith(";") else value
