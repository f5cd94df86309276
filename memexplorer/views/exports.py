"""A record as a web page, as CSV and as a PyTorch memory snapshot."""

import csv
import io
import json
import pickle
from typing import Any, NamedTuple

import numpy as np

from ..core import events as ev
from ..core import queries
from ..core import spaces as sp
from ..core.record import Record
from ..core.spans import Span
from ..core.targets import PAGE_START, TABLE_COLUMNS
from ..core.totals import Level
from ..diagnose.holders import Holdings
from . import state
from .holdings import block_table
from .parts import Code, Page, Part, escape, source

_PAGE = """{start}
<meta name="color-scheme" content="light dark">
<meta name="viewport" content="width=device-width">
<style>{style}.memexplorer {{ overflow-x: auto; }}</style>
<body style="font-family:system-ui,sans-serif;max-width:1000px;margin:24px auto;padding:0 12px">
<h2>memexplorer</h2>{charts}{cards}
<script>{script}
document.querySelectorAll(".mx-chart").forEach((place, index) => {{
  const onPick = ({{ cell }}) => document.getElementById(`cell-${{cell}}`)?.scrollIntoView();
  const hint = "Point for a name, or drag to zoom.";
  chart(place, {{ hint, onPick }}).show({{ whole: SCENES[index] }});
}});</script>
"""


class Drawn(NamedTuple):
    """One space's chart, with the level that it ends at."""

    space: int
    level: Level
    data: dict[str, Any]


def page(held: Holdings, drawn: list[Drawn], shown: dict[Span, Page], count: int) -> bytes:
    """Returns a web page that needs no other file, with the charts and some of `count` cards."""
    record, charts = held.record, ""
    for space, level, _ in drawn:
        rows = [row for row in held.rows if row.space == space]
        above = state.levels(record, held.levels | {space: level}, space)
        below: list[Part] = [block_table(held, rows, 10)] if rows else []
        pieces = (Page(parts, framed=False).html() for parts in (above, below))
        charts += '<div class="mx-chart"></div>'.join(pieces) + "<br>"
    cards = "".join(
        f'<h4 id="cell-{span.start - record.started}">{escape(span.title)} '
        f"{Code(span.first_line).html()}</h4>{own.html()}"
        for span, own in shown.items()
    )
    if count > len(shown):
        cards += f"<p>Only the last {len(shown)} of {count} reports are shown.</p>"
    scenes = [each.data for each in drawn]
    data = json.dumps(scenes, separators=(",", ":")).replace("<", "\\u003c")
    script, style = f"{source('chart.js')}const SCENES = {data};", source("chart.css")
    return _PAGE.format(
        start=PAGE_START, style=style, charts=charts, cards=cards, script=script
    ).encode()


def _inert(value: object) -> object:
    """Quotes text that a spreadsheet would otherwise run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def table(record: Record) -> bytes:
    """Returns CSV with a row per report, space and line."""
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(TABLE_COLUMNS.split())
    for span in record.spans:
        for line in queries.lines(record, span):
            place = (sp.space_name(line.space), line.frame.file, line.frame.line, line.frame.source)
            peak = line.peak if span.tally(line.space).is_peak_known else None
            sizes = (peak, line.net, line.allocated, line.count)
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
    """Returns the address ranges that blocks covered, since real segments are not recorded."""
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
    """Returns a pickle for PyTorch's memory viewer. Without a GPU, the host stands as device 0."""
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
    gpus = filter(sp.is_gpu, np.union1d(events["space"], live["space"]).tolist())
    devices = {sp.device_of(space): space for space in gpus} or {0: sp.HOST}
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
