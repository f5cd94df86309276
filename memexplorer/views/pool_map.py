"""A pool's segments, each with its live and cached pieces in place, and with what pins it."""

import html
from dataclasses import dataclass

from ..core.events import DEFAULT_STREAMS
from ..core.sizes import counted, format_size
from ..diagnose.holders import Holdings
from ..diagnose.segments import Segment, largest_request, segments
from . import palette
from .holdings import made_by, place
from .lists import Hidden
from .parts import Bar, Code, Note, Part, Size, Table

_MOST_SEGMENTS = 24
_MOST_PIECES = 60  # the live ones that are drawn in a segment, and likewise the cached ones


@dataclass
class _Strip:
    """A segment drawn as a strip, in which `scale` bytes are the full width."""

    segment: Segment
    scale: int

    def html(self) -> str:
        segment, boxes = self.segment, ""
        pieces = [(c.address, c.size, palette.CACHED) for c in segment.cached if c.whole]
        pieces += [(c.address, c.size, palette.OTHERS) for c in segment.cached if not c.whole]
        live = sorted(segment.live, key=lambda row: -row.size)[:_MOST_PIECES]
        for address, size, colour in [
            *sorted(pieces, key=lambda piece: -piece[1])[:_MOST_PIECES],
            *((row.address, row.size, palette.LIVE) for row in live),
        ]:
            left, width = (address - segment.address) / self.scale, size / self.scale
            style = f"left:{left:.2%};width:{width:.2%};background:{colour}"
            boxes += f'<i style="{style}" title="{html.escape(format_size(size))}"></i>'
        return f'<div class="mx-strip">{boxes}</div>'

    def text(self) -> str:
        return ""


def _pin(held: Holdings, segment: Segment) -> list[Part | str]:
    """Returns table cells for the largest live block that keeps a segment from the driver."""
    if not segment.live:
        return ["nothing: it can be released", "", ""]
    row = max(segment.live, key=lambda row: row.size)
    more = f" and {len(segment.live) - 1:,} more" if segment.live[1:] else ""
    name = Code(
        row.holders[0].path if row.holders else "unnamed", after=format_size(row.size) + more
    )
    return [Hidden("serial", str(row.key), name), place(held.frame(row)), made_by(held.frame(row))]


def pool_map(held: Holdings, space: int) -> list[Part]:
    """Returns the map, with the most stuck segments first; or nothing if the space has no pool."""
    chunks, level = held.chunks.get(space), held.levels.get(space)
    if chunks is None or level is None or not (found := segments(held.rows, chunks, space)):
        return []
    shown = sorted(found, key=lambda segment: -segment.stuck)[:_MOST_SEGMENTS]
    has_streams, rows = any(s.stream not in DEFAULT_STREAMS for s in shown), []
    for segment in shown:
        stream = "default" if segment.stream in DEFAULT_STREAMS else f"{segment.stream:#x}"
        own: list[Part | str] = [Size(segment.size), _Strip(segment, found[0].size)]
        own += [Size(segment.stuck), *_pin(held, segment), stream if has_streams else ""]
        rows.append(own)
    shares: list[tuple[str, int | None, str]] = [
        ("live", level.live, palette.LIVE),
        ("stuck", sum(segment.stuck for segment in found), palette.OTHERS),
        ("releasable", sum(chunk.size for chunk in chunks if chunk.whole), palette.CACHED),
        ("largest request that fits", largest_request(level, chunks), ""),
    ]
    headings = [">segment", "", ">stuck", "pinned by", ">line", "", "stream" if has_streams else ""]
    parts: list[Part] = [Bar(shares), Table(headings, rows)]
    if rest := found[_MOST_SEGMENTS:]:
        parts.append(Note(f"There are {counted(len(rest), 'more segment')}."))
    return parts
