"""Post-mortems, transfers, driver calls and the result of `fit`."""

import math

from ..actions.fit import SizeSearch
from ..core.record import Record
from ..core.sizes import counted, format_size
from ..core.spans import Span
from ..diagnose import transfers
from ..diagnose.holders import bytes_of
from ..diagnose.out_of_memory import PostMortem
from . import palette, sketch
from .holdings import block_table, made_by, place, totals
from .parts import Fold, Headline, Note, Page, Part, Picture, Size, Table


def live_at_failure(case: PostMortem) -> list[Part]:
    rows = case.holdings.rows
    if bytes_of(rows) * 20 < case.short:
        return []  # it is the request that is too large
    rows = [row for row in rows if row.size * 200 >= rows[0].size]
    if len(rows) <= 6:
        return [Note("Live when it failed:"), block_table(case.holdings, rows, 6)] if rows else []
    blocks = Fold("The largest blocks", [block_table(case.holdings, rows, 8)], in_text=True)
    return [Note("Live when it failed:"), totals(rows, 5), blocks]


def copies(record: Record, span: Span) -> list[Part]:
    if not (lines := transfers.by_line(record, span)):
        return []
    rows: list[list[Part | str]] = [
        [
            place(c.frame, span.cell),
            made_by(c.frame),
            "to GPU" if c.up else "to host",
            "pinned" if c.pinned else "pageable",
            f"{c.count:,}",
            Size(c.bytes),
        ]
        for c in lines[:6]
    ]
    count, size = sum(c.count for c in lines), sum(c.bytes for c in lines)
    table = Table([">line", "", "direction", "host side", ">copies", ">size"], rows)
    return [Fold(f"Transfers: {counted(count, 'copy', 'copies')}, {format_size(size)}", [table])]


def driver_calls(record: Record, span: Span) -> list[Part]:
    if not span.observations.native:
        return []
    rows: list[list[Part | str]] = []
    for call in sorted(
        span.observations.native, key=lambda call: (-sum(call.unfreed), -call.bytes)
    )[:8]:
        frame = record.stacks[call.stack].owner
        rows.append(
            [
                place(frame, span.cell),
                made_by(frame),
                call.what,
                f"{call.count:,}",
                Size(call.bytes),
                Size(sum(call.unfreed)),
            ]
        )
    return [Table([">line", "asked of the driver", "", ">calls", ">size", ">never freed"], rows)]


def workers(span: Span) -> list[Part]:
    """Returns a row per Dask worker, with only its own pools, so that a shared card counts once."""
    rows: list[list[Part | str]] = []
    scale = max((worker.peak for worker in span.workers.values()), default=0)
    busiest = sorted(span.workers.values(), key=lambda w: (not (w.lost or w.failure), -w.peak))
    most_tasks = 3 if len(busiest) <= 4 else 1
    for worker in busiest[:12]:
        name = f"{worker.name} (lost)" if worker.lost else worker.name
        rows.append(
            [name, worker.space, "all", Size(worker.peak, scale), Size(worker.kept, signed=True)]
        )
        tasks = sorted(worker.tasks.items(), key=lambda task: -task[1][0])[:most_tasks]
        rows += [
            ["", "", prefix, Size(peak, scale), Size(kept, signed=True)]
            for prefix, (peak, kept) in tasks
        ]
    notes = [Note(f"Worker {w.name}: {w.failure}", palette.PEAK) for w in busiest[:2] if w.failure]
    if any(worker.overlapped for worker in busiest):
        notes.append(Note("Tasks ran side by side, so each one's figures include the others'."))
    if busiest[12:]:
        notes.append(Note(f"{len(busiest) - 12} quieter workers are not shown."))
    return [Table(["worker", "space", "tasks", ">peak", ">kept"], rows), *notes] if rows else []


def fitted(search: SizeSearch) -> Page:
    fixed, linear, quadratic = search.curve()
    peak = max(point.peak for point in search.points if point.size == search.best)
    growth = f"{format_size(max(fixed, 0))} fixed, {format_size(max(linear, 0))} per item"
    if quadratic > 0:
        growth += f", {format_size(quadratic)} per item squared"
    figures = [
        ("size", f"{search.best:,}"),
        ("peak", format_size(peak)),
        ("budget", format_size(search.budget)),
    ]
    notes = f"{growth}. A size of {search.efficient:,} already reaches 90% of the best throughput."
    if not search.too_large and peak < 0.9 * search.budget:
        notes += " The budget was not reached: larger sizes were not tried."
    return Page([Headline("Fit", figures), _fit_chart(search), Note(notes)])


def _fit_chart(search: SizeSearch) -> Picture:
    """Draws peak and throughput side by side, against size on a logarithmic axis."""
    points = sorted(point for point in search.points if point.size <= search.best)
    reach, half = math.log(points[-1].size) or 1, sketch.WIDTH / 2
    body = marks = ""
    panels = (
        ("peak", [float(p.peak) for p in points], palette.LIVE, search.best),
        ("items per second", [p.size / p.seconds for p in points], palette.GOOD, search.efficient),
    )
    for side, (title, values, colour, marked) in enumerate(panels):
        left, top = side * half + 6, max(values) or 1
        places = [
            (left + (half - 60) * math.log(p.size) / reach, 92 - 70 * v / top)
            for p, v in zip(points, values, strict=True)
        ]
        line = " ".join(f"{x:.0f},{y:.0f}" for x, y in places)
        body += f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
        for point, (x, y) in zip(points, places, strict=True):
            radius, fill = (4, palette.PEAK) if point.size == marked else (2, colour)
            marks += (
                f'<circle cx="{x / sketch.WIDTH:.1%}" cy="{y:.0f}" r="{radius}" fill="{fill}"/>'
            )
            if point.size == marked:
                anchor = "end" if x > left + 80 else "start"
                marks += sketch.label(x, 108, f"size {marked:,}", palette.PEAK, anchor)
        marks += sketch.label(
            left, 12, f"{title}, up to {format_size(top) if not side else f'{top:,.0f}'}", colour
        )
    return sketch.picture(112, body, marks, "Peak and throughput against size")
