"""Records every cell as a span, and shows the card of those that ask for one."""

import argparse
import ast
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from ..actions.limits import Target
from ..api.report import Measurement
from ..core import queries
from ..core.faults import shielded
from ..core.operands import Source
from ..core.recorder import RECORD, hot, own_work
from ..core.sizes import MIB, format_size, parse_size
from ..core.spans import Span
from ..core.stacks import Cell, split_lines
from ..sources import session as sessions
from ..sources.patches import Patches
from ..views.card import failure_card, one_line
from ..views.diagnosis import workers
from ..views.parts import Page
from . import header
from .arguments import CELL
from .shell import IPythonShell
from .sources import CellSources

_MUCH = 16 * MIB


@dataclass
class _Run:
    measurement: Measurement
    options: argparse.Namespace | None  # of `%%gpumem`

    @property
    def span(self) -> Span:
        return self.measurement.span


class PeakTooHighError(MemoryError):
    """A cell needed more than its `--max-peak`."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


def show(page: Page) -> None:
    """Publish plain data, so that no output keeps a reference to anything."""
    with own_work():
        display(page._repr_mimebundle_(), raw=True)  # type: ignore[no-untyped-call]


class Cells:
    def __init__(self, shell: Any) -> None:
        self.shell, self.session = shell, sessions.get()
        self.auto = False
        self._sources = CellSources(shell)
        self.roots = IPythonShell(shell, lambda: self._info is not None)
        self._patches = Patches()
        self._info: Any = None  # IPython's record of the running cell
        self._run: _Run | None = None

    def attach(self) -> None:
        shell, cache = self.shell, self.shell.compile.cache

        def remember(code: str, number: int = 0, raw_code: str | None = None) -> str:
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

    def detach(self) -> None:
        self._patches.undo()
        self.shell.input_transformers_cleanup.remove(self._transform)
        self.shell.events.unregister("pre_run_cell", self._before)
        self.shell.events.unregister("post_run_cell", self._after)
        if self._run:
            self._run.measurement.finish({}, None)
        if self.roots.bridge:
            self.roots.bridge.close()
        sessions.stop()

    def _options(self, lines: list[str]) -> argparse.Namespace | None:
        """A header with a mistake stays in the cell, where the magic itself refuses it."""
        if (line := header.arguments(lines)) is not None:
            with suppress(UsageError):
                return CELL.read(line)
        return None

    def _transform(self, lines: list[str]) -> list[str]:
        with shielded("reading the %%gpumem line"):
            if self._info is None and self._options(lines):
                others = [t for t in self.shell.input_transformers_cleanup if t != self._transform]
                lines = header.without_header(lines, others)
                if sum(map(bool, map(str.strip, lines))) == 2 and len(lines) == 2:
                    return [lines[0], self._automagic(lines[1])]
        return lines

    def _automagic(self, line: str) -> str:
        """IPython reads a bare `pwd` as `%pwd` only in a cell of one line."""
        with suppress(Exception):
            return str(self.shell.prefilter_manager.prefilter_lines(line)).rstrip("\n") + "\n"
        return line

    def _before(self, info: Any) -> None:
        if self._info is not None:
            return  # a magic such as %%capture is running its body
        self._info = info
        with shielded("starting to record a cell"):
            hot.set_mode(RECORD)  # in case an interrupt cut our own work short
            self._sources.running = Cell(None, info.raw_cell, 0, getattr(info, "cell_id", None))
            options = self._options(split_lines(info.raw_cell))
            if options or self.session.holds:
                self._run = self._start(options, is_cell=True)

    def _compiled(self, file: str, code: str, number: int, raw: str) -> None:
        running = self._sources.running
        if running and running.number is None and self._info.store_history:
            self._sources.running = running._replace(number=number)
            if self._run:
                self._run.span.cell = number
                self._run.span.source = Source(f"In[{number}]", running.text, number, running.id)
        self._sources.compiled(file, code, raw)

    def _after(self, result: Any) -> None:
        if result is not None and result.info is not self._info:
            return
        run, self._run, self._info = self._run, None, None
        with shielded("reporting on a cell"):
            if run:
                error = result and (result.error_before_exec or result.error_in_exec)
                if result and result.execution_count:
                    run.span.cell = result.execution_count
                if excess := self._finish(run, error if result else KeyboardInterrupt()):
                    result.error_in_exec, self.shell.last_execution_succeeded = excess, False
                    self.shell._showtraceback(type(excess), excess, excess._render_traceback_())
        self._sources.running = None

    def _start(self, options: argparse.Namespace | None, *, is_cell: bool) -> _Run:
        name, limit = (options.name, options.limit) if options else (None, None)
        return _Run(
            Measurement(
                name,
                limit,
                is_cell=is_cell,
                probed=bool(options),
                driver=bool(options and options.driver),
            ),
            options,
        )

    def _finish(self, run: _Run, error: BaseException | None) -> PeakTooHighError | None:
        span, options, report = run.span, run.options, run.measurement.report
        run.measurement.finish(self.shell.user_ns, None if error is None else type(error))
        span.released |= bool(span.source and "free_all_blocks" in span.source.text)
        if span.failures and (options is None or options.quiet):
            with shielded("showing a post-mortem"), own_work():
                show(failure_card(self.session.record, span))
        if (options is None or options.quiet) and any(w.failure for w in span.workers.values()):
            show(Page(workers(span)))
        if options is None:
            tallies = map(span.tally, queries.main_spaces(span))
            if self.auto and any(max(t.peak, -t.net.total()) >= _MUCH for t in tallies):
                show(one_line(self.session.record, span))
            return None
        if options.output:
            self.shell.user_ns[options.output] = report
        with shielded("showing a card"):
            if not options.quiet:
                show(report._page())
            elif options.output:
                report.findings  # noqa: B018 (holders must be looked up while they are live)
        if options.max_peak is None or error is not None:
            return None
        allowed = parse_size(options.max_peak, lambda: Target(self.session).capacity())
        peak = (report.gpu if report.gpu.tracked else report.host).peak_bytes
        if peak is None:
            return PeakTooHighError("--max-peak cannot be checked, since nothing is tracked")
        excess = f"{format_size(peak - allowed)} over --max-peak {options.max_peak}"
        return (
            PeakTooHighError(f"the peak was {format_size(peak)}, {excess}")
            if peak > allowed
            else None
        )

    def run_nested(self, line: str, body: str, local_ns: dict[str, Any] | None) -> Any:
        """`%%gpumem` under another cell magic, or called as a function."""
        options, shell = CELL.read(line), self.shell
        code = shell.transform_cell(body)
        file = shell.compile.cache(code, shell.execution_count, raw_code=body)
        tree = shell.transform_ast(shell.compile.ast_parse(code, filename=file))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        scopes = (shell.user_global_ns, shell.user_ns if local_ns is None else local_ns)
        run = self._start(options, is_cell=False)
        try:
            exec(shell.compile(tree, file, "exec"), *scopes)
            value = last and eval(shell.compile(ast.Expression(last.value), file, "eval"), *scopes)
        except BaseException as error:
            with shielded("reporting on a cell"):
                self._finish(run, error)
            raise
        excess = None
        with shielded("reporting on a cell"):
            excess = self._finish(run, None)
        if excess:
            raise excess
        return None if body.rstrip().endswith(";") else value
