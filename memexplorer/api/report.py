"""`Report`, and `track`, which makes one."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING

import numpy as np

from ..core import events as ev
from ..core import queries
from ..core.faults import shielded
from ..core.record import Record
from ..core.recorder import own_work
from ..core.sizes import counted, format_size
from ..core.spans import Finding, Span
from ..sources import session as sessions
from ..sources.arrays import local_variables
from ..views.card import card
from ..views.parts import Headline, Page
from .shown import Shown, frame_of

if TYPE_CHECKING:
    import pandas as pd


@contextmanager
def reading(record: Record) -> Iterator[None]:
    """Bring a record up to date if it is still being written, and keep it still."""
    session = sessions.current()
    with own_work(), session.books() if session and session.record is record else record.lock:
        yield


@dataclass(frozen=True, repr=False)
class Usage(Shown):
    """One space during one span. Where it is not tracked, the figures are None."""

    start_bytes: int | None = None
    peak_bytes: int | None = None
    net_bytes: int | None = None
    allocated_bytes: int | None = None
    count: int | None = None
    tracked: bool = False

    def _page(self) -> Page:
        if not self.tracked:
            return Page([Headline("Usage", aside="not tracked")])
        words = ("start", "peak", "kept", "allocated")
        sizes = (self.start_bytes, self.peak_bytes, self.net_bytes, self.allocated_bytes)
        figures = list(zip(words, map(format_size, sizes), strict=True))
        return Page([Headline("Usage", figures, counted(self.count or 0, "allocation"))])


class Report(Shown):
    """What one cell or `track` block did to memory."""

    def __init__(self, record: Record, span: Span) -> None:
        self._record, self._span = record, span

    @property
    def name(self) -> str | None:
        return self._span.name

    @property
    def cell(self) -> int | None:
        """The execution count of the cell."""
        return self._span.cell

    def _usage(self, spaces: list[int] | None, tracked: bool) -> Usage:
        if not tracked:
            return Usage()
        span = self._span
        with reading(self._record):
            tallies = [span.tally(s) for s in spaces or filter(ev.is_gpu, self._spaces())]
            return Usage(
                sum(tally.start for tally in tallies),
                sum(tally.peak for tally in tallies) if spaces else span.gpu_peak,
                sum(tally.net.total() for tally in tallies),
                sum(tally.allocated.total() for tally in tallies),
                sum(tally.count.total() for tally in tallies),
                tracked=True,
            )

    @property
    def gpu(self) -> Usage:
        """All devices together; the peak is the peak of their sum."""
        return self._usage(None, self._record.tracks_gpu)

    @property
    def host(self) -> Usage:
        """NumPy's array data."""
        return self._usage([ev.HOST], self._record.tracks_host)

    @property
    def pinned(self) -> Usage:
        return self._usage([ev.PINNED], self._record.tracks_gpu)

    @property
    def devices(self) -> dict[int, Usage]:
        """By CUDA device number: device 0, and every other one in use."""
        if not self._record.tracks_gpu:
            return {}
        spaces = sorted({ev.CUDA, *filter(ev.is_gpu, self._spaces())})
        return {space - ev.CUDA: self._usage([space], True) for space in spaces}

    def _spaces(self) -> list[int]:
        with reading(self._record):
            return sorted({*self._span.tallies, *self._span.before, *self._span.after})

    @property
    def lines(self) -> "pd.DataFrame":
        """A row per space and line. `peak_bytes` is what the line held at that space's peak."""
        with reading(self._record):
            lines = queries.lines(self._record, self._span)
        rows = (
            (
                ev.space_name(x.space),
                f.file,
                f.line,
                f.source,
                x.peak,
                x.net,
                x.allocated,
                x.count,
                f.expression,
            )
            for x in lines
            for f in [x.frame]
        )
        columns = "space file line source peak_bytes net_bytes allocated_bytes count expression"
        return frame_of(rows, columns)

    @property
    def timeline(self) -> "pd.DataFrame":
        """A row per change. Live bytes are exact; the cached and outside ones are sampled."""
        record, span = self._record, self._span
        columns = "seconds space live_bytes cached_bytes outside_bytes"
        with own_work():
            import pandas as pd

            frames = []
            for space in self._spaces():
                with reading(record):
                    time, live, cached, outside = queries.curve(
                        record, space, span.start, record.end_of(span)
                    )
                values = (
                    (time - span.start) / 1e9,
                    ev.space_name(space),
                    live,
                    cached,
                    np.where(outside < 0, np.nan, outside),
                )
                frames.append(pd.DataFrame(dict(zip(columns.split(), values, strict=True))))
            if not frames:
                return frame_of([], columns)
            return pd.concat(frames).sort_values("seconds", kind="stable", ignore_index=True)

    @property
    def findings(self) -> list[Finding]:
        """The diagnosed causes, most important first."""
        return []

    def _page(self) -> Page:
        with reading(self._record):
            return card(self._record, self._span)


class track:  # noqa: N801 (it is used like a function)
    """Measure a block of code: `with track("fit") as report: ...`. Blocks may nest."""

    def __init__(self, name: str | None = None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"the name must be a string, not {type(name).__name__}")
        self._name = name
        self._open: list[tuple[sessions.Session, Span, object]] = []

    def __enter__(self) -> Report:
        session, reason = sessions.get(), object()
        session.hold(reason)
        cell = next((span.cell for span in session.record.open if span.is_cell), None)
        span = session.open(self._name, cell)
        self._open.append((session, span, reason))
        return Report(session.record, span)

    def __exit__(self, kind: type | None, error: object, traceback: TracebackType | None) -> None:
        session, span, reason = self._open.pop()
        span.error = kind.__name__ if kind else None
        with shielded("finishing a report"):
            try:
                frame = sys._getframe(1)
                session.close(span, frame.f_globals | local_variables(frame))
            finally:
                session.drop(reason)
