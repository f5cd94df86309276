"""The dashboard's charts, as plain plotly figure dictionaries."""

from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core import events as ev
from ..core import queries
from ..core.queries import Curve
from ..core.record import Record
from ..core.sizes import GIB, KIB, MIB, format_size
from ..core.spans import Span
from ..diagnose.holders import Holdings
from ..diagnose.segments import Segment
from . import palette
from .holdings import place
from .parts import clip

Figure = dict[str, Any]
_COLUMNS = 700


def _text(text: str, width: int = 60) -> str:
    return escape(clip(text, width), quote=False)  # plotly reads tags in labels


def _unit(largest: float) -> tuple[int, dict[str, Any]]:
    unit, name = (
        (GIB, "GiB") if largest >= 2 * GIB else (MIB, "MiB") if largest >= 2 * MIB else (KIB, "KiB")
    )
    axis = {"ticksuffix": f" {name}", "gridcolor": palette.FAINT, "zerolinecolor": palette.RULE}
    return unit, axis | {"hoverformat": ",.2~f", "fixedrange": True, "automargin": True}


def _figure(data: list[dict[str, Any]], height: int, **layout: Any) -> Figure:
    clear = "rgba(0,0,0,0)"
    legend = {"orientation": "h", "x": 0, "y": -0.04, "yanchor": "top", "traceorder": "normal"}
    base = {"height": height, "margin": {"l": 8, "r": 8, "t": 8, "b": 8}, "legend": legend}
    return {"data": data, "layout": base | {"paper_bgcolor": clear, "plot_bgcolor": clear} | layout}


def cells_of(record: Record) -> list[Span]:
    """The spans that do not lie inside another."""
    outer: list[Span] = []
    for span in sorted((*record.spans, *record.open), key=lambda span: span.start):
        if not outer or span.start >= record.end_of(outer[-1]):
            outer.append(span)
    return outer


class Axis:
    """Seconds of running, with the idle time cut out and short cells widened to be seen."""

    def __init__(self, record: Record) -> None:
        self.spans = cells_of(record)
        ends = [time for span in self.spans for time in (span.start, record.end_of(span))]
        self.times = np.array(
            [*ends, record.latest + 1] if ends else [record.started, record.latest + 1]
        )
        widths = np.diff(self.times) / 1e9 + 0.3
        widths[1::2] = 0.03
        self.places = np.concatenate([[0], np.cumsum(widths)])

    def place(self, times: ev.Ints) -> NDArray[np.float64]:
        places: NDArray[np.float64] = np.interp(
            times - self.times[0], self.times - self.times[0], self.places
        )
        return places

    def time(self, place: float) -> int:
        return int(self.times[0]) + int(np.interp(place, self.places, self.times - self.times[0]))

    def span_at(self, place: float) -> Span | None:
        index = int(np.searchsorted(self.places, place) - 1) // 2
        return self.spans[index] if 0 <= index < len(self.spans) else None


def to_columns(curve: Curve, axis: Axis) -> Curve:
    """Keep the highest and the last point in each column of pixels."""
    if len(curve.time) <= 2 * _COLUMNS:
        return curve
    x = axis.place(curve.time)
    column = ((x - x[0]) * (_COLUMNS / max(x[-1] - x[0], 1e-12))).astype(int)
    starts = np.flatnonzero(np.diff(column, prepend=-1))
    keep = [starts[:1], np.append(starts[1:], len(x)) - 1]
    for values in (curve.live, curve.live + curve.cached + curve.outside):
        highs = np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(x)))
        tops = np.flatnonzero(values == highs)
        keep.append(tops[np.diff(column[tops], prepend=-1) != 0])
    chosen = np.unique(np.concatenate(keep))
    return Curve(*(values[chosen] for values in curve))


def _cell_strip(axis: Axis) -> dict[str, Any]:
    cells = slice(0, 2 * len(axis.spans), 2)
    starts, widths = axis.places[cells], np.diff(axis.places)[cells]
    titles = [_text(span.title, 24) for span in axis.spans]
    return {
        "type": "bar",
        "x": (starts + widths / 2).tolist(),
        "width": widths.tolist(),
        "y": [1] * len(titles),
        "yaxis": "y2",
        "text": titles,
        "textposition": "inside",
        "textangle": 0,
        "textfont": {"color": palette.GREY},
        "insidetextanchor": "middle",
        "marker": {"color": palette.FAINT},
        "hoverinfo": "text",
        "hovertext": titles,
        "showlegend": False,
    }


def _marks(record: Record, space: int, axis: Axis, top: int, unit: int) -> Iterator[dict[str, Any]]:
    def marks(name: str, points: list[tuple[int, int]], **style: Any) -> dict[str, Any]:
        times, sizes = np.array(points, np.int64).reshape(-1, 2).T
        places = {"x": axis.place(times).tolist(), "y": (sizes / unit).tolist()}
        return places | {"name": name, "mode": "markers", "marker": style, "hoverinfo": "skip"}

    # A temporary lives for microseconds, so its peak is a hairline: mark each cell's.
    tallies = [t for span in axis.spans if (t := span.tally(space)).peak > top / 50]
    yield marks(
        "peak", [(t.peak_time, t.start + t.peak) for t in tallies], color=palette.PEAK, size=6
    )
    for kind, name, way in ((ev.UPLOAD, "to GPU", "up"), (ev.DOWNLOAD, "to host", "down")):
        if copies := [copy for copy in record.copy_times if copy[1:3] == (space, kind)][-300:]:
            points = [(copy[0], 0) for copy in copies]
            trace = marks(name, points, color=palette.GOOD, symbol=f"triangle-{way}")
            texts = [f"{format_size(copy[3])} {name}" for copy in copies]
            yield trace | {"hovertext": texts, "hoverinfo": "text", "cliponaxis": False}
    if failures := [(time, top) for time, where in record.failure_times if where == space]:
        trace = marks("out of memory", failures, color=palette.PEAK, symbol="x", size=10)
        yield trace | {"hoverinfo": "name"}


def timeline(record: Record, space: int, curve: Curve, axis: Axis, limit: int | None) -> Figure:
    outside = np.maximum(curve.outside, 0)
    top = int((curve.live + curve.cached + outside).max())
    unit, y_axis = _unit(top)
    x = axis.place(curve.time).round(7).tolist()
    bands = [
        ("live", curve.live, palette.LIVE),
        ("cached", curve.cached, palette.CACHED),
        ("outside pool", outside, palette.OUTSIDE),
    ]
    data: list[dict[str, Any]] = [
        {
            "name": name,
            "x": x,
            "y": (values / unit).round(3).tolist(),
            "stackgroup": "memory",
            "mode": "lines",
            "fillcolor": "rgba({},{},{},0.7)".format(*bytes.fromhex(colour[1:])),
            "line": {"shape": "hv", "width": 1, "color": colour},
        }
        for name, values, colour in bands
        if name == "live" or values.any()
    ]
    data += [_cell_strip(axis), *_marks(record, space, axis, top, unit)]
    if limit:
        line = {"dash": "dash", "color": palette.PEAK, "width": 1.5}
        shown = True if limit <= 8 * top else "legendonly"  # a far limit would flatten the rest
        ends = {"x": [0, axis.places[-1]], "y": [limit / unit] * 2, "hoverinfo": "skip"}
        name = f"limit {format_size(limit)}"
        data.append(ends | {"name": name, "mode": "lines", "visible": shown, "line": line})
    return _figure(
        data,
        290,
        xaxis={
            "showticklabels": False,
            "showgrid": False,
            "zeroline": False,
            "unifiedhovertitle": {"text": " "},
        },
        yaxis=y_axis | {"domain": [0, 0.89], "rangemode": "tozero"},
        yaxis2={"domain": [0.91, 1], "visible": False, "fixedrange": True, "range": [0, 1]},
        hovermode="x unified",
        uirevision=space,
        showlegend=True,
    )


def cell_bars(spans: list[Span], space: int) -> Figure:
    tallies = [span.tally(space) for span in spans]
    unit, y_axis = _unit(max((max(t.peak, -t.net.total()) for t in tallies), default=0))
    titles = [_text(span.title, 24) for span in spans]
    series = (
        ("peak", [t.peak for t in tallies], palette.PEAK),
        ("kept", [t.net.total() for t in tallies], palette.LIVE),
    )
    data = [
        {
            "type": "bar",
            "name": name,
            "y": [size / unit for size in sizes],
            "hovertext": titles,
            "hoverinfo": "y+text+name",
            "marker": {"color": colour},
        }
        for name, sizes, colour in series
    ]
    every = -(-len(spans) // 14) or 1
    ticks = {
        "tickvals": list(range(0, len(spans), every)),
        "ticktext": titles[::every],
        "automargin": True,
    }
    return _figure(
        data,
        230,
        xaxis=ticks,
        yaxis=y_axis,
        legend={"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
    )


def icicle(record: Record, span: Span, space: int) -> Figure:
    """The call stacks of what the span held at its peak."""
    sizes: dict[tuple[Any, ...], int] = {}
    for stack, size in span.tally(space).at_peak.most_common(200):
        frames = record.stacks[stack].frames[::-1][:12]
        for depth in range(len(frames) + 1):
            sizes[frames[:depth]] = sizes.get(frames[:depth], 0) + size
    ids = {path: str(i) for i, path in enumerate(sizes)}
    names = [
        f"{place(p[-1])} {p[-1].expression or p[-1].function or p[-1].source}"
        if p
        else f"{span.title} at its peak"
        for p in sizes
    ]
    trace = {
        "type": "icicle",
        "ids": list(ids.values()),
        "parents": [ids[path[:-1]] if path else "" for path in sizes],
        "labels": [
            f"{_text(name)}<br>{format_size(size)}"
            for name, size in zip(names, sizes.values(), strict=True)
        ],
        "values": list(sizes.values()),
        "marker": {"colors": [palette.LIVE if p and p[-1].user else palette.DRIVER for p in sizes]},
        "textfont": {"color": "white"},
    }
    return _figure(
        [
            trace
            | {
                "branchvalues": "total",
                "tiling": {"orientation": "v", "pad": 2},
                "hoverinfo": "label",
            }
        ],
        260,
    )


def pool_map(holdings: Holdings, found: list[Segment]) -> Figure:
    """A bar per segment, grouped by stream, with its live, stuck and releasable pieces in place."""
    shown = sorted(found[:40], key=lambda segment: segment.stream)
    unit, x_axis = _unit(max((segment.size for segment in shown), default=0))
    pieces: dict[str, list[tuple[int, int, int, str]]] = {"live": [], "stuck": [], "releasable": []}
    for i, segment in enumerate(shown):
        for row in segment.live[:100]:
            name, frame = row.holders[0].path if row.holders else "unnamed", holdings.frame(row)
            about = f"{_text(name)}<br>{_text(f'{place(frame)} {frame.expression}')}"
            pieces["live"].append((i, row.address - segment.address, row.size, about))
        for chunk in segment.cached[:100]:
            word = "releasable" if chunk.whole else "stuck"
            pieces[word].append((i, chunk.address - segment.address, chunk.size, word))
    colours = {"live": palette.LIVE, "stuck": palette.OTHERS, "releasable": palette.CACHED}
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": word,
            "hoverinfo": "text",
            "marker": {
                "color": colours[word],
                "line": {"color": colours[word], "width": 1 + 2 * (word == "live")},
            },
            "y": [p[0] for p in parts],
            "base": [p[1] / unit for p in parts],
            "x": [p[2] / unit for p in parts],
            "hovertext": [f"{format_size(p[2])} {p[3]}" for p in parts],
        }
        for word, parts in reversed(pieces.items())
        if parts
    ]
    streams = list(dict.fromkeys(segment.stream for segment in shown))
    ticks = [next(i for i, s in enumerate(shown) if s.stream == stream) for stream in streams]
    names = [f"stream {stream:#x}" if stream else "default stream" for stream in streams]
    y_axis = {
        "tickvals": ticks,
        "ticktext": names,
        "autorange": "reversed",
        "automargin": True,
        "showgrid": False,
        "zeroline": False,
    }
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"}
    return _figure(
        data,
        80 + 16 * len(shown),
        xaxis=x_axis,
        yaxis=y_axis,
        barmode="overlay",
        legend=legend,
        showlegend=True,
    )


class Trace:
    """A space's whole curve, extended as the record grows rather than read again."""

    def __init__(self, record: Record, space: int) -> None:
        self._record, self._space = record, space
        self._curve: Curve | None = None

    def whole(self, axis: Axis) -> Curve:
        start = int(axis.times[0] if self._curve is None else self._curve.time[-1])
        running = self._record.open and self._record.open[0].start <= start
        fresh = queries.curve(
            self._record, self._space, start, self._record.latest, 200 if running else None
        )
        if self._curve is not None:
            fresh = Curve(
                *(
                    np.concatenate([old, new[1:]])
                    for old, new in zip(self._curve, fresh, strict=True)
                )
            )
        self._curve = to_columns(fresh, axis)
        return self._curve

    def between(self, axis: Axis, left: float, right: float) -> Curve:
        return to_columns(
            queries.curve(self._record, self._space, axis.time(left), axis.time(right)), axis
        )
