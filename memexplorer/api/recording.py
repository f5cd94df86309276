"""`Recording`: every report of this process."""

from typing import TYPE_CHECKING

from ..core import events as ev
from ..core import queries
from ..core.record import Record
from ..core.recorder import own_work
from ..core.sizes import counted
from ..sources import session as sessions
from ..sources.session import reading
from ..views.parts import Headline, Page
from ..views.state import cell_table
from .report import Report
from .shown import Shown, frame_of

if TYPE_CHECKING:
    import pandas as pd

    from ..views.dashboard import Dashboard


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
        rows = [(span, space) for span in spans for space in queries.main_spaces(span)]
        aside = counted(len(spans), "report") + "; the latest are listed" * (len(rows) > 25)
        return Page([Headline("Recording", aside=aside), cell_table(rows[-25:])])


def recording() -> Recording:
    """Everything recorded so far. It goes on growing while the recorder is on."""
    session = sessions.current()
    return Recording(session.record if session else Record())


def dashboard(recording: Recording | None = None) -> "Dashboard":
    """The interactive view of a recording; by default, of this process as it runs."""
    with own_work():
        from ..views.dashboard import Dashboard

    return Dashboard(recording._record if recording else sessions.for_python().record)
