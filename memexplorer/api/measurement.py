"""`track`, and the measurement of one span from its start to its end."""

import sys
import threading
import warnings
from contextlib import ExitStack
from types import TracebackType
from typing import Any

from ..actions import limits
from ..actions import spill as spilling
from ..core.faults import shielded
from ..core.record import Record
from ..core.recorder import own_work, uninterrupted
from ..core.sizes import MIB, format_size
from ..core.spans import Span
from ..diagnose import naming
from ..sources import probes
from ..sources import session as sessions
from ..sources.arrays import local_variables
from ..sources.host import process_memory
from ..sources.variables import words_in
from .report import Report


class Measurement:
    """A span from start to finish, with the limit that holds during it."""

    def __init__(
        self,
        name: str | None,
        limit: limits.Size = None,
        *,
        is_cell: bool = False,
        probed: bool = True,
        driver: bool = False,
        spill: bool = False,
    ) -> None:
        self.session = session = sessions.get()
        self.warnings: list[str] = []
        self._thread = threading.get_ident()
        self._variables: dict[str, Any] = {}
        self.span = Span(name, None, 0, 0)  # until it is open
        with ExitStack() as steps:
            steps.callback(session.drop, self)
            session.hold(self)
            if spill:  # it ends after the limit, so that what then fits comes back
                self.warnings += steps.enter_context(spilling.during(session))
            if limit is not None:
                self.warnings += steps.enter_context(limits.during(session, limit))
            cells = [h for h in session.holds if isinstance(h, Measurement) and h is not self]
            cells.sort(key=lambda other: other._thread != self._thread)
            cell = next((m.span.cell for m in cells if m.span.is_cell and not is_cell), None)
            self.span = span = session.open(name, cell, is_cell=is_cell, probed=probed)
            steps.callback(self._name_the_rest)
            if probed:
                steps.callback(self._note_compiled_code)
            steps.callback(lambda: session.close(span, self._variables))
            if probed and not session.record.tracks_gpu:
                steps.callback(self._note_other_growth, process_memory())
            span.notes += self.warnings
            if driver:
                self._watch_the_driver(steps)
            self.report = Report(session.record, span)
            self._ending = steps.pop_all()

    def _name_the_rest(self) -> None:
        if not self.session.closed:
            with shielded("noting deeper names"), own_work():
                naming.after(self.session, self.span, self._variables)

    def _note_compiled_code(self) -> None:
        """Adds a note if the code uses Numba's compiled functions, whose arrays we cannot see."""
        kind = getattr(sys.modules.get("numba.core.registry"), "CPUDispatcher", None)
        entry = self.span.study.entry
        source = self.span.source or (entry and entry.source)
        if kind and source:
            names = [n for n in words_in(source.text) if type(self._variables.get(n)) is kind]
            self.span.notes += [
                f"Arrays that Numba's compiled code makes, as in `{name}`, are not recorded."
                for name in names[:1]
            ]

    def _note_other_growth(self, before: tuple[int, int]) -> None:
        """Adds a note if the process grew outside NumPy's arrays, as it does with many strings."""
        grown = min(new - old for new, old in zip(process_memory(), before, strict=True))
        if grown >= 64 * MIB and (more := grown - (self.report.host.peak_bytes or 0)) >= 64 * MIB:
            self.span.notes.append(
                f"The process grew by about {format_size(more)} more, outside NumPy's arrays: "
                "Python objects, say, or another library."
            )

    def _watch_the_driver(self, steps: ExitStack) -> None:
        from ..sources.cupti import DriverWatch

        watch = DriverWatch(self.session.account.cards.driver.present)
        if watch.problem:
            self.span.notes.append(f"--driver sees nothing, because {watch.problem}.")
        else:
            steps.callback(watch.finish, self.session.record, self.span)

    def _finish_inner(self) -> None:
        """Ends inner blocks, and their limits, that Ctrl-C left open as `__exit__` was entered."""
        for other in reversed(self.session.holds[self.session.holds.index(self) + 1 :]):
            if isinstance(other, Measurement) and other._thread == self._thread:
                other.finish({}, KeyboardInterrupt)

    def finish(self, variables: dict[str, Any], error: type | None) -> None:
        """Ends the span and lifts its limit. `variables` give the blocks their names."""
        self.span.error, self._variables = error.__name__ if error else None, variables
        try:
            with self._ending:
                if error is KeyboardInterrupt and self in self.session.holds:
                    self._finish_inner()
        finally:
            self._variables = {}


class track:  # noqa: N801 (it is used like a function)
    """Measure a block of code: `with track("fit") as report: ...`. Blocks may nest.

    `limit` caps the pool, or NumPy's arrays where there is no GPU, until the block ends.
    With `spill`, what does not fit on the card is kept in the host's memory.
    """

    def __init__(
        self, name: str | None = None, limit: str | float | None = None, spill: bool = False
    ) -> None:
        if not isinstance(spill, bool):
            raise TypeError(f"spill must be True or False, not {spill!r}")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"the name must be a string, not {type(name).__name__}")
        self._name, self._limit, self._spill = name, limit, spill
        self._open: list[Measurement | None] = []  # None where a fault of ours got in the way

    def __enter__(self) -> Report:
        measurement, bad_limit = None, () if self._limit is None else (ValueError,)
        try:
            with uninterrupted(), shielded("starting to record", but=bad_limit):
                measurement = Measurement(self._name, self._limit, spill=self._spill)
                with measurement.session.books() as record:
                    measurement.span.study.entry = probes.at_block(record.stacks, sys._getframe(1))
            if measurement:
                for warning in measurement.warnings:
                    warnings.warn(warning, stacklevel=2)
        except BaseException as error:  # Ctrl-C, or a warning made an error: no __exit__ follows
            if measurement:
                measurement.finish({}, type(error))
            raise
        self._open.append(measurement)
        return measurement.report if measurement else Report(Record(), Span(self._name, None, 0, 0))

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if (measurement := self._open.pop()) is None:
            return
        with shielded("finishing a report"):
            try:
                frame = sys._getframe(1)
                measurement.span.observations.released |= "free_all_blocks" in frame.f_code.co_names
                with uninterrupted():
                    if error is not None:
                        measurement.session.note_error(error)
                    measurement.finish(frame.f_globals | local_variables(frame), kind)
            finally:
                if measurement.span.end is None:
                    measurement.finish({}, kind)
