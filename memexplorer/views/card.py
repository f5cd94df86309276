"""The card: one span's answer in the first line, and the reason in the next five."""

from ..core import events as ev
from ..core import queries
from ..core import spaces as sp
from ..core.queries import Line
from ..core.record import Record
from ..core.sizes import KIB, counted, format_size
from ..core.spans import FindingData, Span
from ..core.totals import Level, Tally
from ..diagnose import diffs
from ..sources import session as sessions
from . import diagnosis, fixes, sketch, spilling
from .headings import level_bar, library_label, space_title
from .holdings import advice, change_table, place
from .parts import Code, Fold, Headline, Label, Note, Page, Part, Size, Table

Rows = list[list[Part | str] | Label]
_Names = dict[tuple[int, str, int], Code]  # by space, file and line
_MAX_LINES = 10


def _together(span: Span, card: int) -> Tally:
    """Returns the tally of all the libraries on one card."""
    whole = Tally(peak=span.device_peak(card), is_peak_known=span.knows_peak(card))
    for tally in map(span.tally, span.spaces_on(card)):
        whole.start += tally.start
        whole.net.update(tally.net)
        whole.count.update(tally.count)
    return whole


def _library_line(span: Span, space: int) -> Label:
    tally, level = span.tally(space), span.after.get(space, Level(0))
    figures = [("peak", tally.known_peak), ("kept", tally.net.total())]
    words = [f"{word} {format_size(size, signed=True)}" for word, size in figures]
    return library_label(space, level, *words)


def headline(record: Record, span: Span, space: int) -> Headline:
    tally = _together(span, space) if sp.is_gpu(space) else span.tally(space)
    sizes = (("peak", tally.known_peak), ("kept", tally.net.total()))
    aside = []
    if tally.count or tally.known_peak == 0:
        aside.append(counted(tally.count.total(), "allocation"))
    if (tally.known_peak or 0) >= ev.LARGE and tally.start * 100 > tally.peak:
        aside.append(f"{format_size(tally.start + tally.peak)} in all at the peak")
    if space == sp.HOST and space in span.after:
        aside.append(f"{format_size(span.after[space].live)} live")
    aside += filter(None, [span.name, span.error and f"until {span.error}"])
    figures = [(word, format_size(size, signed=True)) for word, size in sizes]
    return Headline(space_title(record, space), figures, " · ".join(aside))


def one_line(record: Record, span: Span) -> Page:
    """Returns a span's headlines as one line, for when a card would be too much."""
    spaces = [space for space in queries.main_spaces(span) if not sp.is_guest(space)]
    parts = [headline(record, span, space).text() for space in spaces]
    hint = f"   `%gpumem report {span.cell}`" if span.cell else ""
    return Page([Note("; ".join(parts).replace("   ", " · ") + hint)], framed=False)


def card(record: Record, span: Span, findings: list[Part], failure: list[Part]) -> Page:
    """Returns a span's card. `failure` is its post-mortem, which comes before the measurements."""
    spaces = [s for s in queries.main_spaces(span) if s != sp.HOST or record.tracks_host]
    lines = queries.lines(record, span)
    busiest = max(spaces, key=lambda s: span.tally(s).peak, default=None)
    parts: list[Part] = [_failed(record, span), *failure] if failure else []
    for whole in (space for space in spaces if not sp.is_guest(space)):
        parts.append(headline(record, span, whole))
        if whole >= sp.CUDA and whole in span.after:
            parts.append(level_bar(whole, span.after[whole]))
        parts += spilling.summary(record, span, whole)
        members = [space for space in spaces if sp.card_of(space) == whole]
        if busiest is not None and busiest in members and not _is_dwarfed(span, busiest):
            own = [line for line in lines if line.space == busiest]
            parts += _chart(record, span, busiest, own, is_shared=len(members) > 1)
        parts += _line_table(_rows_of_a_card(record, span, lines, members, len(spaces)))
    parts += diagnosis.workers(span)
    parts += fixes.since_the_fix(record, span, busiest)
    parts += findings
    parts += diagnosis.driver_calls(record, span)
    parts += map(Note, queries.caveats(record, span))
    return Page([*parts, *_folds(record, span, lines, spaces, busiest)])


def _rows_of_a_card(
    record: Record, span: Span, lines: list[Line], members: list[int], tables: int
) -> Rows:
    """Returns the lines of a card's spaces. Where it has several, each has its library's label."""
    rows: Rows = []
    for space in members:
        if len(members) > 1:
            if space not in span.tallies:
                continue
            rows.append(_library_line(span, space))
        if span.tally(space).is_peak_known and not _is_dwarfed(span, space):
            rows += _line_rows(record, span, [x for x in lines if x.space == space], tables)
    return rows


def _folds(
    record: Record, span: Span, lines: list[Line], spaces: list[int], busiest: int | None
) -> list[Part]:
    parts: list[Part] = []
    difference = diffs.between_cells(record, None, span, 200)
    if difference.new or difference.freed:
        parts.append(Fold("New and freed arrays", [change_table(difference, 6, span.cell)]))
    if busiest is not None:
        parts += _stacks(record, span, busiest)
    return [*parts, *diagnosis.copies(record, span), *_other_spaces(record, span, lines, spaces)]


def _failed(record: Record, span: Span) -> Headline:
    if not span.failures:  # a saved recording has only the finding
        return Headline("Out of memory")
    failure = span.failures[-1]
    title = f"Out of memory · {space_title(record, failure.space)}"
    return Headline(title, [("asked for", format_size(failure.size))] if failure.size else [])


def _is_dwarfed(span: Span, space: int) -> bool:
    """Whether all that the span did is trifling beside the request that ended it."""
    return bool(span.error) and any(f.size > 20 * span.tally(space).peak for f in span.failures)


def without_a_plan(record: Record, span: Span, finding: FindingData) -> list[Part]:
    """Shows a finding without a plan, but with the offer to spill, which needs none."""
    is_offered = finding.kind == "out_of_memory" and spilling.is_offered(record, span)
    return [*advice([finding]), *([Note("", "", [spilling.offer(span)])] if is_offered else [])]


def spill_card(record: Record, span: Span) -> Page:
    """Returns the card of a cell that spilled, and that has no `%%gpumem`."""
    parts: list[Part] = []
    with sessions.reading(record):
        for space in spilling.devices(span):
            parts += [headline(record, span, space), *spilling.summary(record, span, space)]
    return Page([*parts, *map(Note, span.notes)])


def failure_card(record: Record, span: Span, findings: list[Part]) -> Page:
    """Returns the card of a cell in which an allocation failed, and that has no `%%gpumem`."""
    failure = span.failures[-1]
    is_alone = sp.is_gpu(failure.space) and not failure.level.beside
    bar = [level_bar(failure.space, failure.level)] if is_alone else []
    if not is_alone and (level := span.after.get(sp.card_of(failure.space))) and level.beside:
        bar = [level_bar(sp.card_of(failure.space), level)]
    return Page([_failed(record, span), *bar, *findings])


def _chart(
    record: Record, span: Span, space: int, lines: list[Line], *, is_shared: bool
) -> list[Part]:
    curve = queries.curve(record, space, span.start, record.end_of(span), 240)
    outside = curve.outside[curve.outside >= 0]
    if curve.live.max() - curve.live.min() < 16 * KIB and len(set(outside.tolist())) < 2:
        return []
    tally, text = span.tally(space), ""
    if tally.known_peak:
        # A scalar's few bytes may complete the peak; the expression to name is the large one.
        stack = tally.peak_stack
        if stack == ev.SMALL_STACK:
            stack = max(tally.at_peak, key=lambda s: (tally.at_peak[s], s))
        frame = record.stacks[stack].owner
        frame = next((x.frame for x in lines if x.frame[:2] == frame[:2]), frame)  # as highlighted
        text = f"peak at {frame.where(span.cell)}: {frame.expression}".rstrip(": ")
        text = f"{sp.library_of(space).name}'s {text}" if is_shared else text
    copies = [
        (time, kind == ev.UPLOAD)
        for time, where, kind, _ in record.copy_times
        if where == space and span.start < time <= record.end_of(span)
    ]
    return [sketch.timeline(curve, text if tally.peak >= 16 * KIB else "", copies)]


def _line_table(rows: Rows) -> list[Part]:
    return [Table([">line", "", ">at peak", ">kept", ""], rows)] if rows else []


def _weight(line: Line) -> float:
    return max(line.peak, abs(line.kept), line.allocated / max(line.count, 1))


def _rank(line: Line) -> float:
    """Orders lines for a table. Arrays that were made and freed off the peak count for little."""
    return max(line.peak, abs(line.kept), _weight(line) / 20)


def _line_rows(record: Record, span: Span, lines: list[Line], tables: int) -> Rows:
    """Returns a row for each of the heaviest lines. So many `tables` share the card's height."""
    floor = max(map(_weight, lines), default=0) / 2000
    worth = [line for line in lines if _weight(line) > floor]
    heaviest = set(map(id, sorted(worth, key=_rank)[-max(_MAX_LINES // tables, 2) :]))
    shown = [line for line in worth if id(line) in heaviest]
    if not shown or (all(not x.frame.line for x in shown) and max(map(_weight, shown)) < ev.LARGE):
        return []
    scale, names = max(line.peak for line in shown), _names_by_line(record, span)
    rows: Rows = [_line_row(span, line, scale, names) for line in shown]
    if len(worth) > len(shown):
        rest = [line for line in lines if id(line) not in heaviest]
        peak, kept = sum(x.peak for x in rest), sum(x.kept for x in rest)
        sizes = (Size(peak, scale), Size(kept, signed=True))
        rows.append(["", counted(len(rest), "more line"), *sizes, ""])
    return rows


def _line_row(span: Span, line: Line, scale: int, names: _Names) -> list[Part | str]:
    frame, is_highest = line.frame, line.peak == scale > 0
    source = Code(frame.source or frame.function, frame.expression if is_highest else "")
    kept = names.get((line.space, frame.file, frame.line), "")
    if not (line.peak or line.kept):
        each = format_size(line.allocated / max(line.count, 1))
        many = f"{line.count:,} arrays, of {each} on average" if line.count > 1 else each
        kept = Code("", after=f"made and freed {many}")
    sizes = (Size(line.peak, scale), Size(line.kept, signed=True))
    return [place(frame, span.cell), source, *sizes, kept]


def _names_by_line(record: Record, span: Span) -> _Names:
    """Returns for each line the variable that ends up with the largest block that it made."""
    new: dict[int, tuple[str, object, object]] = {
        a.serial: (name, a.shape, a.dtype)
        for name, a in reversed(list(span.names.items()))
        if a.serial >= span.first_serial
    }
    if any(map(sp.is_guest, span.tallies)):
        deep = ((s, d) for s, d in record.deep.items() if s >= span.first_serial)
        new = {serial: (d.holders[0][0], d.shape, d.dtype) for serial, d in deep} | new
    blocks = record.blocks.find(sorted(new))
    found = {}
    for block in blocks[blocks["size"].argsort(kind="stable")][-200:]:
        frame, (name, shape, dtype) = record.stacks[block["stack"]].owner, new[block["serial"]]
        key = (int(block["space"]), frame.file, frame.line)
        found[key] = Code(name, after="" if shape is None else f"{dtype} {shape}")
    return found


def _stacks(record: Record, span: Span, space: int) -> list[Part]:
    rows: list[list[Part | str]] = []
    for index, size in span.tally(space).at_peak.most_common(4):
        frames = record.stacks[index].frames[::-1]
        if index >= ev.FIRST_STACK:
            for depth, frame in enumerate(frames if len(frames) <= 5 else frames[:3] + frames[-2:]):
                inside = "" if frame.function.startswith("<") else f"in {frame.function}"
                code = Code(frame.expression, after=inside)
                rows.append(["" if depth else Size(size), place(frame, span.cell), code])
    return [Fold("Call stacks at the peak", [Table([">held", ">line", ""], rows)])] if rows else []


def _other_spaces(record: Record, span: Span, lines: list[Line], shown: list[int]) -> list[Part]:
    parts: list[Part] = []
    for space in (sp.HOST, sp.PINNED):
        tally = span.tally(space)
        if space not in shown and max(tally.peak, -tally.net.total()) >= ev.LARGE:
            parts.append(headline(record, span, space))
            own = [line for line in lines if line.space == space]
            parts += _line_table(_line_rows(record, span, own, 3))
    return [Fold("Host and pinned", parts)] if parts else []
