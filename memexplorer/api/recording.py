"""`Recording`: every report of this process."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..core import files, queries, targets
from ..core import spaces as sp
from ..core.record import Record
from ..core.recorder import own_work
from ..core.sizes import counted
from ..diagnose import findings
from ..sources import session as sessions
from ..sources.session import reading
from ..views.parts import Headline, Page
from ..views.state import cell_table, comparison
from .cards import for_span
from .report import Report
from .shown import Shown, frame_of

if TYPE_CHECKING:
    import pandas as pd

    from .dashboard import Dashboard

_PICTURES = ".png .jpg .jpeg .gif .svg .pdf .eps .webp .avif .bmp .tif .tiff"
_DOCUMENTS = ".json .txt .md .tsv .xls .xlsx .parquet .docx .pptx"


class Recording(Shown):
    """The reports of all cells and `track` blocks, oldest first."""

    def __init__(self, record: Record) -> None:
        self._record = record

    @property
    def reports(self) -> list[Report]:
        with reading(self._record):
            return [Report(self._record, span) for span in self._record.spans]

    def to_frame(self) -> "pd.DataFrame":
        """Returns a row per report and space."""
        rows = []
        with reading(self._record):
            for span in self._record.spans:
                seconds = (self._record.end_of(span) - span.start) / 1e9
                for space in sorted({*span.tallies, *span.after}):
                    tally = span.tally(space)
                    totals = (tally.net.total(), tally.allocated.total(), tally.count.total())
                    place = (span.cell, span.name, sp.space_name(space))
                    rows.append((*place, seconds, tally.start, tally.known_peak, *totals))
        return frame_of(
            rows, "cell name space seconds start_bytes peak_bytes net_bytes allocated_bytes count"
        )

    def save(self, path: targets.PathLike, overwrite: bool = False) -> None:
        """Write one file, for `load`. It has source lines and names, and no array's values.

        An existing file that is neither empty nor one of ours is kept, unless `overwrite` is set.
        """
        check_ending(path)
        targets.checked(path, overwrite=overwrite)
        with reading(self._record), findings.one_search():
            for span in list(self._record.spans):
                for_span(self._record, span)
            files.save(self._record, path, overwrite=overwrite)

    def export(self, path: targets.PathLike, overwrite: bool = False) -> None:
        """Write a web page (.html), a table of lines (.csv) or a PyTorch snapshot (.pickle)."""
        if (make := _exporter(path)) is None:
            check_ending(path)
            raise ValueError(
                f"cannot export as {targets.expanded(path).suffix or str(path)!r}; end the name "
                "in .html, .csv or .pickle"
            )
        with reading(self._record), findings.one_search():
            targets.write(path, lambda file: file.write(make(self._record)), overwrite=overwrite)

    def compare(self, before: "Recording | targets.PathLike") -> "pd.DataFrame":
        """Returns the lines that hold more at a peak than they did in `before`, most first."""
        before = _opened(before, "compare")
        with reading(self._record), reading(before._record):
            grown = queries.growth(before._record, self._record)
        rows = (
            (sp.space_name(space), f.file, f.line, f.source, old, new)
            for space, f, old, new in grown
        )
        return frame_of(rows, "space file line source before_bytes after_bytes")

    def _page(self) -> Page:
        with reading(self._record):
            spans = list(self._record.spans)
        rows = [(span, space) for span in spans for space in queries.main_spaces(span)]
        aside = counted(len(spans), "report")
        if len(rows) > 25:
            aside += "; the latest are listed"
        return Page([Headline("Recording", aside=aside), cell_table(rows[-25:])])


def recording() -> Recording:
    """Returns everything recorded so far. It goes on growing while the recorder is on."""
    session = sessions.current()
    return Recording(session.record if session else Record())


def load(path: targets.PathLike) -> Recording:
    """Read a saved recording. This needs no GPU and no CuPy."""
    with own_work():
        return Recording(files.load(path))


def _opened(recording: Recording | targets.PathLike, by: str) -> Recording:
    if isinstance(recording, str | os.PathLike):
        return load(recording)
    if not isinstance(recording, Recording):
        raise TypeError(f"{by} needs a Recording or a file's path, not {type(recording).__name__}")
    return recording


def _exporter(path: targets.PathLike) -> Callable[[Record], bytes] | None:
    from .exports import FORMATS

    name = targets.expanded(path).name.lower()
    return next((make for ending, make in FORMATS.items() if name.endswith(ending)), None)


def check_ending(path: targets.PathLike) -> None:
    """Refuse a name that promises a format which we do not write."""
    name = targets.expanded(path)
    if name.suffix.lower() in _PICTURES.split():
        raise ValueError(
            f"cannot save a picture as {str(path)!r}; save {name.stem + '.html'!r}, which has the "
            "chart, and print it or take a screenshot in a browser"
        )
    if name.suffix.lower() in _DOCUMENTS.split():
        raise ValueError(
            f"cannot save as {name.suffix!r}; end the name in .mxr for a recording, or in .html, "
            ".csv or .pickle for an export"
        )


def write(path: targets.PathLike, *, overwrite: bool) -> bool:
    """Export this process's recording if the name's ending asks for that, or else save it.

    Returns whether it was exported.
    """
    is_export = _exporter(path) is not None
    (recording().export if is_export else recording().save)(path, overwrite)
    return is_export


def cards(path: targets.PathLike) -> str:
    """Returns the text of each saved report that has anything to show."""
    record = load(path)._record
    shown = (
        f"== {span.title}\n{Report(record, span)}" for span in record.spans if not span.is_empty
    )
    return "\n\n".join(shown) or "No report in it has any allocation."


def compared(before: targets.PathLike, after: targets.PathLike) -> Page:
    return comparison(load(before)._record, load(after)._record)


def dashboard(recording: Recording | targets.PathLike | None = None) -> "Dashboard":
    """The interactive view of a recording; by default, of this process as it runs."""
    with own_work():
        from .dashboard import Dashboard

    if recording is None:
        return Dashboard(sessions.for_python().record)
    return Dashboard(_opened(recording, "dashboard")._record)
