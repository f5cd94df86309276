"""A record as a web page, as CSV and as a PyTorch memory snapshot."""

import csv
import io
import json
import pickle
from typing import Any

import numpy as np

from ..core import events as ev
from ..core import queries
from ..core.record import Record
from ..core.targets import PAGE_START, TABLE_COLUMNS
from ..diagnose import diffs
from ..diagnose.holders import look
from ..sources.session import writing
from . import figures, state
from .card import card
from .parts import escape

_MOST_CARDS = 200
_PAGE = """{start}
<meta name="color-scheme" content="light dark">
<body style="font-family:system-ui,sans-serif;max-width:890px;margin:24px auto">
<h2>memexplorer</h2>{overview}<div id="timeline"></div>{cards}
<script>{library}</script>
<script>const figure = {figure};
figure.layout.font = {{color: getComputedStyle(document.body).color}};
Plotly.newPlot("timeline", figure.data, figure.layout, {{displayModeBar: false}});</script>
"""


def page(record: Record) -> bytes:
    from .chart import plotly_js

    spans = [span for span in record.spans if not span.is_empty]
    peaks = {space: t.peak for span in spans for space, t in span.tallies.items() if t.peak}
    space = max(peaks, key=lambda s: (s >= ev.CUDA, peaks[s]), default=ev.HOST)
    if session := writing(record):
        held = look(session)
    else:
        held = diffs.live_at(record, record.latest)
        held.levels = record.spans[-1].after if record.spans else {}
    axis = figures.Axis(record)
    figure = figures.timeline(record, space, figures.Trace(record, space).whole(axis), axis, None)
    cards = "".join(
        f"<h4>{escape(span.title)}</h4>{card(record, span).html()}" for span in spans[-_MOST_CARDS:]
    )
    if len(spans) > _MOST_CARDS:
        cards += f"<p>Only the last {_MOST_CARDS} of {len(spans)} reports are shown.</p>"
    scripts = {
        "start": PAGE_START,
        "library": plotly_js().decode(),
        "figure": json.dumps(figure).replace("<", "\\u003c"),
    }
    return _PAGE.format(
        overview=state.overview(held, space, with_chart=False).html(), cards=cards, **scripts
    ).encode()


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def table(record: Record) -> bytes:
    """A row per report, space and line."""
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(TABLE_COLUMNS.split())
    for span in record.spans:
        for line in queries.lines(record, span):
            place = (ev.space_name(line.space), line.frame.file, line.frame.line, line.frame.source)
            sizes = (line.peak, line.net, line.allocated, line.count)
            writer.writerow(map(_inert, (span.cell, span.name, *place, *sizes)))
    return out.getvalue().encode("utf-8-sig", errors="replace")


def _block(address: int, size: int, state: str, frames: list[Any]) -> dict[str, Any]:
    return {
        "address": address,
        "size": size,
        "requested_size": size,
        "state": state,
        "frames": frames,
    }


def _segments(blocks: ev.Rows, live: ev.Rows, device: int, frames: Any) -> list[dict[str, Any]]:
    """The pool's own segments are not recorded: these are the ranges that blocks covered."""
    order = np.argsort(blocks["address"], kind="stable")
    starts = blocks["address"][order]
    ends = np.maximum.accumulate(starts + np.abs(blocks["size"][order]))
    firsts = np.flatnonzero(np.append(True, starts[1:] >= ends[:-1]))
    live = live[np.argsort(live["address"])]
    segments = []
    for start, end in zip(
        starts[firsts].tolist(), ends[np.append(firsts[1:], len(ends)) - 1].tolist(), strict=True
    ):
        inside = live[slice(*np.searchsorted(live["address"], [start, end]))]
        parts, at = [], start
        for address, size, stack in (*inside[["address", "size", "stack"]].tolist(), (end, 0, 0)):
            if address > at:
                parts.append(_block(at, address - at, "inactive", []))
            if size:
                parts.append(_block(address, size, "active_allocated", frames(stack)))
            at = address + size
        used = int(inside["size"].sum())
        segment = {
            "device": device,
            "address": start,
            "total_size": end - start,
            "stream": 0,
            "blocks": parts,
            "frames": [],
        }
        segment |= dict.fromkeys(("allocated_size", "active_size", "requested_size"), used)
        segments.append(
            segment | {"segment_type": "large", "segment_pool_id": (0, 0), "is_expandable": False}
        )
    return segments


def torch_snapshot(record: Record) -> bytes:
    """CuPy's devices; or, where there are none, the host as device 0."""
    known: dict[int, list[dict[str, Any]]] = {}

    def frames(stack: int) -> list[dict[str, Any]]:
        if stack not in known:
            calls = record.stacks[stack].frames
            known[stack] = [
                {"filename": f.file, "line": f.line, "name": f.expression or f.function or f.source}
                for f in calls
            ]
        return known[stack]

    events = record.history.between(record.history.whole_since, record.latest)
    live = record.blocks.live()
    events = events[(events["kind"] <= ev.FREE) | (events["kind"] == ev.FAILED)]
    gpus = filter(ev.is_gpu, np.union1d(events["space"], live["space"]).tolist())
    devices = {ev.device_of(space): space for space in gpus} or {0: ev.HOST}
    traces: list[list[dict[str, Any]]] = [[] for _ in range(max(devices) + 1)]
    segments = []
    actions = {
        ev.ALLOC: ("alloc",),
        ev.FREE: ("free_requested", "free_completed"),
        ev.FAILED: ("oom",),
    }
    for device, space in devices.items():
        own, kept = events[events["space"] == space], live[live["space"] == space]
        ranges = np.concatenate(
            [
                r[["address", "size"]].astype([("address", "i8"), ("size", "i8")])
                for r in (own[own["kind"] <= ev.FREE], kept)
            ]
        )
        segments += _segments(ranges, kept, device, frames) if len(ranges) else []
        for time, kind, address, size, stack in own[
            ["time", "kind", "address", "size", "stack"]
        ].tolist():
            entry = {
                "size": abs(size),
                "stream": 0,
                "time_us": (time - record.started) // 1000,
                "frames": frames(stack),
            }
            entry |= {"device_free": 0} if kind == ev.FAILED else {"addr": address}
            traces[device] += [entry | {"action": action} for action in actions[kind]]
    marks = [
        {"name": span.title, "stage": stage, "time_us": (time - record.started) // 1000}
        for span in record.spans
        for stage, time in (("START", span.start), ("END", record.end_of(span)))
    ]
    snapshot = {
        "segments": segments,
        "device_traces": traces,
        "allocator_settings": {},
        "external_annotations": marks,
    }
    return pickle.dumps(snapshot, protocol=4)  # the viewer reads no later one


FORMATS = {".html": page, ".htm": page, ".csv": table, ".pickle": torch_snapshot}
