"""`Report`: what one cell or one `track` block did."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..core import queries
from ..core import spaces as sp
from ..core.record import Record
from ..core.recorder import own_work
from ..core.sizes import counted, format_size
from ..core.spans import Span
from ..rewrite.plan.cures import cure
from ..rewrite.plan.goal import Goal
from ..rewrite.plan.kinds import named
from ..rewrite.plan.recent import scope_of
from ..sources.session import reading
from ..views.parts import Headline, Page
from .cards import card, for_span
from .finding import Finding, with_plans
from .plan import Plan, parse_budget
from .shown import Shown, frame_of

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Usage(Shown):
    """How a cell or a block used one kind of memory. The figures are None if it is not tracked.

    A peak is also None if it is unavailable, as PyTorch's may be where it has only counters.
    """

    start_bytes: int | None = None
    peak_bytes: int | None = None
    net_bytes: int | None = None
    allocated_bytes: int | None = None
    count: int | None = None
    tracked: bool = False
    spilled_bytes: int | None = None  # the most that was on the host at once

    def __post_init__(self) -> None:
        if self.tracked and self.spilled_bytes is None:
            object.__setattr__(self, "spilled_bytes", 0)

    def _page(self) -> Page:
        if not self.tracked:
            return Page([Headline("Usage", aside="not tracked")])
        words = ("start", "peak", "kept", "allocated")
        sizes = (self.start_bytes, self.peak_bytes, self.net_bytes, self.allocated_bytes)
        figures = list(zip(words, map(format_size, sizes), strict=True))
        if self.spilled_bytes:
            figures.append(("spilled", format_size(self.spilled_bytes)))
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

    def _usage(
        self, wanted: Callable[[int], bool], tracked: bool, peak: int | None = None
    ) -> Usage:
        if not tracked:
            return Usage()
        with reading(self._record):
            tallies = [self._span.tally(space) for space in filter(wanted, self._spaces())]
            peak = sum(tally.peak for tally in tallies) if peak is None else peak
            return Usage(
                sum(tally.start for tally in tallies),
                peak if all(tally.is_peak_known for tally in tallies) else None,
                sum(tally.net.total() for tally in tallies),
                sum(tally.allocated.total() for tally in tallies),
                sum(tally.count.total() for tally in tallies),
                tracked=True,
                spilled_bytes=sum(x.most for s, x in self._span.spills.items() if wanted(s)),
            )

    @property
    def gpu(self) -> Usage:
        """All devices together; the peak is the peak of their sum."""
        with reading(self._record):
            return self._usage(sp.CUDA.__le__, self._record.tracks_gpu, self._span.gpu_peak)

    @property
    def torch(self) -> Usage:
        """PyTorch's part of `gpu`. Over several devices, its peak is the sum of theirs."""
        return self.libraries.get("PyTorch", Usage())

    @property
    def libraries(self) -> dict[str, Usage]:
        """Each library's part of `gpu`, by name. Over several devices, peaks are added."""
        groups: dict[str, set[int]] = {}
        for space in (space for space in self._spaces() if space >= sp.CUDA):
            groups.setdefault(sp.library_of(space).name, set()).add(space)
        return {name: self._usage(own.__contains__, True) for name, own in groups.items()}

    @property
    def workers(self) -> "pd.DataFrame":
        """A row per Dask worker, where `tasks` is empty, and one per prefix of its tasks."""
        rows = (
            (w.name, w.space, prefix, peak, kept, w.lost)
            for w in self._span.workers.values()
            for prefix, (peak, kept) in {"": [w.peak, w.kept], **w.tasks}.items()
        )
        return frame_of(rows, "worker space tasks peak_bytes net_bytes lost")

    @property
    def host(self) -> Usage:
        """NumPy's array data."""
        return self._usage(sp.HOST.__eq__, self._record.tracks_host)

    @property
    def pinned(self) -> Usage:
        return self._usage(sp.PINNED.__eq__, self._record.tracks_gpu)

    @property
    def devices(self) -> dict[int, Usage]:
        """By CUDA device number: device 0, and every other one in use."""
        if not self._record.tracks_gpu:
            return {}
        spaces = sorted({sp.CUDA, *filter(sp.is_gpu, self._spaces())})
        return {
            sp.device_of(s): self._usage(
                set(self._span.spaces_on(s)).__contains__, True, self._span.device_peak(s)
            )
            for s in spaces
        }

    def _spaces(self) -> list[int]:
        with reading(self._record):
            return sorted({*self._span.tallies, *self._span.before, *self._span.after})

    @property
    def lines(self) -> "pd.DataFrame":
        """A row per space and line. `peak_bytes` is what the line held at that space's peak."""
        with reading(self._record):
            lines = queries.lines(self._record, self._span)
        rows = []
        for line in lines:
            place = (sp.space_name(line.space), line.frame.file, line.frame.line, line.frame.source)
            peak = line.peak if self._span.tally(line.space).is_peak_known else None
            rows.append((*place, peak, line.net, line.allocated, line.count, line.frame.expression))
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
                    sp.space_name(space),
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
        with own_work():
            return with_plans(for_span(self._record, self._span), self._record, self._span)

    def plan(self, budget: str | float | None = None, kinds: Iterable[str] | None = None) -> Plan:
        """Returns checked edits that lower this peak: as far as they can, or to within `budget`.

        After a failure it is the post-mortem's plan, which also makes room for the rerun.
        `kinds` names the kinds of step that it may use, such as `["fuse", "reuse"]`; what
        makes room after a failure edits nothing, and is not held to those.
        """
        size = parse_budget(budget)
        with own_work():
            planner = cure.of_cell(scope_of(self._record, self._span), Goal(size, named(kinds)))
            return Plan(planner, planner.fix(), size)

    def _page(self) -> Page:
        with own_work():
            return card(self._record, self._span)
