"""`Recording`: every report of this process."""

from typing import TYPE_CHECKING

from ..core import events as ev
from ..core import queries
from ..core.record import Record
from ..core.sizes import counted
from ..core.spans import Tally
from ..sources import session as sessions
from ..views.parts import Headline, Page, Part, Size, Table
from .report import Report, reading
from .shown import Shown, frame_of

if TYPE_CHECKING:
    import pandas as pd


class Recording(Shown):
    """The reports of all cells and `track` blocks, oldest first."""

    def __init__(self, record: Record) -> None:
        self._record = record

    @property
    def reports(self) -> list[Report]:
        with reading(self._record):
            return [Report(self._record, span) for span in self._record.spans]

    def to_frame(self) -> "pd.DataFrame":
        """A row per report and space."""
        with reading(self._record):
            rows = [
                (
                    span.cell,
                    span.name,
                    ev.space_name(space),
                    seconds,
                    t.start,
                    t.peak,
                    t.net.total(),
                    t.allocated.total(),
                    t.count.total(),
                )
                for span in self._record.spans
                for seconds in [(self._record.end_of(span) - span.start) / 1e9]
                for space in sorted({*span.tallies, *span.after})
                for t in [span.tally(space)]
            ]
        return frame_of(
            rows, "cell name space seconds start_bytes peak_bytes net_bytes allocated_bytes count"
        )

    def _page(self) -> Page:
        with reading(self._record):
            spans = list(self._record.spans)
        tallies: list[tuple[str, int, Tally]] = [
            (span.title, space, span.tally(space))
            for span in spans
            for space in queries.main_spaces(span)
        ][-25:]
        scale = max((tally.peak for *_, tally in tallies), default=0)
        rows: list[list[Part | str]] = [
            [title, ev.space_name(space), Size(t.peak, scale), Size(t.net.total(), signed=True)]
            for title, space, t in tallies
        ]
        aside = counted(len(spans), "report") + ("; the latest are listed" * (len(spans) > 25))
        return Page(
            [Headline("Recording", aside=aside), Table(["", "space", ">peak", ">kept"], rows)]
        )


def recording() -> Recording:
    """Everything recorded so far. It goes on growing while the recorder is on."""
    session = sessions.current()
    return Recording(session.record if session else Record())
