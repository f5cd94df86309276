"""Where memory stands now."""

from ..core import events as ev
from ..core import queries
from ..core import spaces as sp
from ..core.record import Record
from ..core.sizes import format_size
from ..core.spans import FindingData, Span
from ..core.totals import Level
from ..diagnose.holders import Holdings
from . import sketch
from .headings import level_bar, library_label, space_title
from .holdings import advice, block_table, place, totals
from .parts import Code, Headline, Note, Page, Part, Size, Table, clip


def _highest(record: Record, space: int) -> tuple[list[tuple[str, str]], str]:
    """Returns the figure for the highest peak so far, and the first line of its cell."""
    spans = [s for s in (*record.spans, *record.open) if s.device_peak(space) >= ev.LARGE]
    heights = ((span.start_on(space) + span.device_peak(space), span) for span in spans)
    size, span = max(heights, key=lambda pair: (pair[0], pair[1].is_cell), default=(0, None))
    if span is None:
        return [], ""
    return [(f"peak, in {clip(span.title, 40)}", format_size(size))], clip(span.first_line, 40)


def levels(record: Record, now: dict[int, Level], only: int | None = None) -> list[Part]:
    """Returns a headline for each space, or for `only` one, and a bar for each GPU."""
    parts: list[Part] = []
    for space in sorted(now, key=lambda s: (s < sp.CUDA, s)) if only is None else [only]:
        level = now[space]
        (peak, line), title = _highest(record, space), space_title(record, space)
        figures = [("live", format_size(level.live))]
        if sp.is_gpu(space):
            live = sum(other.live for s, other in now.items() if sp.card_of(s) == space)
            figures = [("live", format_size(live))]
            if level.total:
                figures.append(("of", format_size(level.total)))
            if level.spilled:
                figures.append(("spilled", format_size(level.spilled)))
            parts += [Headline(title, figures + peak, line), level_bar(space, level)]
            members = (space, *dict(level.beside)) if level.beside and only is None else ()
            parts += [library_label(s, now[s]) for s in members if s in now and any(now[s][:2])]
        elif sp.is_guest(space) and only is None:
            continue
        elif space != sp.PINNED or level.live or level.cached:
            extras = (("cached", level.cached), ("limit", level.limit))
            figures += [(word, format_size(size)) for word, size in extras if size]
            parts.append(Headline(title, figures + peak, line))
    return parts


def now(holdings: Holdings, findings: list[FindingData], problems: list[str]) -> Page:
    """Returns the page of a bare `%gpumem`: each space, the largest holders, and what is wrong."""
    parts = levels(holdings.record, holdings.levels)
    if rows := [row for row in holdings.rows if row.size >= ev.LARGE]:
        parts.append(totals(rows, 6))
    return Page([*parts, *advice(findings[:3]), *map(Note, problems)])


def cell_table(spans: list[tuple[Span, int]]) -> Table:
    scale = max((span.tally(space).peak for span, space in spans), default=0)
    rows: list[list[Part | str]] = [
        [
            span.title,
            Code(clip(span.first_line, 60)),
            sp.space_name(space),
            Size(tally.peak, scale) if tally.is_peak_known else "unavailable",
            Size(tally.net.total(), signed=True),
        ]
        for span, space in spans
        for tally in [span.tally(space)]
    ]
    return Table(["", "", "space", ">peak", ">kept"], rows)


def spaces(record: Record, now: dict[int, Level]) -> list[int]:
    """Returns the spaces to chart. The first is the busiest GPU, or the host if none was used."""
    peaks = dict.fromkeys([space for space in now if space != sp.PINNED] or [sp.HOST], 0)
    for span in (*record.spans, *record.open):
        for space, tally in span.tallies.items():
            peaks[space] = max(peaks.get(space, 0), tally.start + tally.peak)
    return sorted(peaks, key=lambda s: (s < sp.CUDA or not peaks[s], -peaks[s], s == sp.PINNED, s))


def overview(holdings: Holdings, space: int) -> Page:
    """Returns the whole recording as one static page."""
    record = holdings.record
    parts = levels(record, holdings.levels)
    if spans := [span for span in record.spans if span.tally(space).peak]:
        curve = queries.curve(record, space, spans[0].start, record.latest, 240)
        parts.append(sketch.timeline(curve, ""))
        largest = sorted(spans, key=lambda span: -span.tally(space).peak)[:6]
        parts.append(cell_table([(span, space) for span in largest]))
    if rows := [row for row in holdings.rows if row.space == space]:
        parts.append(block_table(holdings, rows, 6))
    return Page(parts)


def comparison(before: Record, after: Record) -> Page:
    """Returns a page of the lines that need more memory than they did before."""
    rows: list[list[Part | str]] = [
        [
            sp.space_name(space),
            place(frame),
            Code(frame.source),
            Size(old),
            Size(new),
            Size(new - old, signed=True),
        ]
        for space, frame, old, new in queries.growth(before, after)[:50]
    ]
    table = Table(["space", ">line", "", ">before", ">after", ">more"], rows)
    return Page([table if rows else Note("No line needs more than before.")])
