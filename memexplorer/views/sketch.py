"""The card's small charts, as SVG in colours that suit both themes."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..core.queries import Curve
from ..core.sizes import MIB, format_size
from . import palette
from .parts import Picture, clip, escape

WIDTH, _TOP, _BOTTOM = 860, 18, 80
_FEW_STEPS = 60
_STYLE = (
    "path{vector-effect:non-scaling-stroke}.narrow{display:none}"
    "@media(max-width:700px){.wide{display:none}.narrow{display:inline}}"
)


def format_time(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else "1 s"
    return f"{seconds:.3g} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def picture(height: int, shapes: str, marks: str, alt: str) -> Picture:
    """The shapes stretch to the card's width, while the marks over them keep their size."""
    font = 'font-family="system-ui,sans-serif" font-size="11"'
    inner = f'<svg viewBox="0 0 {WIDTH} {height}" preserveAspectRatio="none">{shapes}</svg>'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {font}><style>{_STYLE}</style>'
    return Picture(f"{svg}{inner}{marks}</svg>", height, alt)


def label(
    x: float, y: float, text: str, colour: str = palette.GREY, anchor: str = "start", kind: str = ""
) -> str:
    """One of the kind `wide` shows only on a wide card, and a `narrow` one on a narrow card."""
    place = f'x="{x / WIDTH:.1%}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}" class="{kind}">{escape(text)}</text>'


def _under(x: NDArray[np.float64], y: NDArray[np.float64]) -> str:
    steps = "".join(f"V{b:.0f}H{a:.0f}" for a, b in zip(x[1:], y, strict=True))
    return f"M{x[0]:.0f} {_BOTTOM}{steps}V{_BOTTOM}"


def _area(path: str, colour: str, opacity: float) -> str:
    paint = f'fill="{colour}" fill-opacity="{opacity}" stroke="{colour}" stroke-linejoin="round"'
    return f'<path d="{path}" fill-rule="evenodd" {paint}/>'


def timeline(curve: Curve, peak_label: str, copies: Sequence[tuple[int, bool]] = ()) -> Picture:
    """Live bytes above their lowest, with any growth outside the pool stacked on top."""
    known = curve.outside[curve.outside >= 0]
    outside = np.maximum(curve.outside - (known[0] if len(known) else 0), 0)
    live = curve.live - curve.live.min()
    height = max(int((live + outside).max()), 1)
    pixels = np.ceil(np.stack([live, outside]) / height * (_BOTTOM - _TOP) - 0.01)
    changes = np.concatenate([[True], (np.diff(pixels) != 0).any(0)])
    top = int(live.argmax())
    changes[top] = True
    time, live, outside = curve.time[changes], live[changes], outside[changes]
    seconds = (int(curve.time[-1]) - int(curve.time[0])) / 1e9
    # Kernels are launched microseconds apart, so a few steps on a time axis would be hairlines.
    stepwise = len(time) <= _FEW_STEPS
    edges = np.arange(len(time) + 1) if stepwise else np.append(time, curve.time[-1]) - time[0]
    x = 1 + (WIDTH - 2) * edges / max(edges[-1], 1)
    y, stacked = (_BOTTOM - (_BOTTOM - _TOP) * v / height for v in (live, live + outside))
    body = marks = ""
    if outside.max() >= MIB:
        body += _area(_under(x, stacked) + _under(x, y), palette.OUTSIDE, 0.25)
        note = f"outside pool +{format_size(int(outside.max()))} (sampled)"
        marks += label(WIDTH / 2, _BOTTOM + 13, note, palette.OUTSIDE, "middle", "wide")
        note = f"outside +{format_size(int(outside.max()))}"
        marks += label(WIDTH * 0.45, _BOTTOM + 13, note, palette.OUTSIDE, "middle", "narrow")
    body += _area(_under(x, y), palette.LIVE, 0.45)
    # Each copy, by its time and whether it went up, is a small triangle on the axis.
    moments = np.append(time, curve.time[-1]) - time[0]
    arrows = {(int(np.interp(at - time[0], moments, x)) // 12 * 12 + 6, up) for at, up in copies}
    if arrows:
        path = "".join(
            f"M{at - 4} {_BOTTOM if up else _BOTTOM - 7}h8l-4 {-7 if up else 7}z"
            for at, up in sorted(arrows)
        )
        body += f'<path d="{path}" fill="{palette.GOOD}"/>'
        key = "▲ to GPU  ▼ to host"
        marks += label(WIDTH / 4, _BOTTOM + 13, key, palette.GOOD, "middle", "wide")
    if peak_label:
        top = int(live.argmax())
        at = (x[top] + x[top + 1]) / 2
        marks += f'<circle cx="{at / WIDTH:.1%}" cy="{y[top]:.0f}" r="3.5" fill="{palette.PEAK}"/>'
        side = "start" if at < 0.3 * WIDTH else "end" if at > 0.7 * WIDTH else "middle"
        for kind, most in (("wide", 80), ("narrow", 48)):
            marks += label(at, _TOP - 7, clip(peak_label, most), palette.PEAK, side, kind)
    base = int(curve.live.min())
    marks += label(1, _BOTTOM + 13, f"live, above {format_size(base)}" if base >= MIB else "live")
    axis = f"step by step, over {format_time(seconds)}" if stepwise else format_time(seconds)
    marks += label(WIDTH - 1, _BOTTOM + 13, axis, anchor="end")
    return picture(_BOTTOM + 17, body, marks, f"Live bytes over time. {clip(peak_label, 80)}")


def waterfall(steps: list[tuple[str, int]]) -> Picture:
    """Each change as a bar that starts where the last one ended, and then their sum."""
    ends = np.cumsum([0, *(size for _, size in steps)])
    bars = [(name, size, ends[i]) for i, (name, size) in enumerate(steps)]
    bars.append(("net", int(ends[-1]), ends[0]))
    width, scale = min(WIDTH / len(bars), 130), 70 / max(int(np.ptp(ends)), 1)
    body = marks = ""
    for i, (name, size, start) in enumerate(bars):
        colour = palette.GREY if i == len(steps) else palette.LIVE if size > 0 else palette.GOOD
        top, middle = 16 + (ends.max() - max(start, start + size)) * scale, (i + 0.5) * width
        box = f'x="{i * width + 6:.0f}" y="{top:.0f}" width="{width - 12:.0f}"'
        body += f'<rect {box} height="{max(abs(size) * scale, 1):.0f}" rx="2" fill="{colour}"/>'
        marks += label(middle, top - 4, format_size(size, signed=True), anchor="middle")
        for kind, pixels in (("wide", 7.5), ("narrow", 11)):
            marks += label(middle, 101, clip(name, int(width / pixels)), anchor="middle", kind=kind)
    return picture(106, body, marks, "A waterfall chart of the changes")


def peaks(cells: list[tuple[str, int, int]], budget: int | None) -> Picture:
    """For each cell, its peak as it is and with the plan; and a line for the budget."""
    top, bottom = 18, 116
    highest = max(budget or 0, *(max(old, new) for _, old, new in cells), 1)
    width, scale = min((WIDTH - 80) / len(cells), 70), (bottom - top) / highest
    body = marks = ""
    every, end = math.ceil(52 / width), len(cells) * width
    for index, (name, old, new) in enumerate(cells):
        x = index * width
        for size, opacity in ((old, 0.25), (new, 0.9)):
            box = f'x="{x + width * 0.1:.1f}" y="{bottom - size * scale:.1f}"'
            paint = f'fill="{palette.LIVE}" fill-opacity="{opacity}"'
            body += f'<rect {box} width="{width * 0.8:.1f}" height="{size * scale:.1f}" {paint}/>'
        if index % every == 0:
            side = "middle" if index or width > 40 else "start"
            text, kind = name.replace("code cell ", "#"), "wide" * (index // every % 2)
            marks += label(x + width / 2, bottom + 13, text, anchor=side, kind=kind)
    body += f'<path d="M0 {bottom}H{end:.0f}" stroke="{palette.GREY}" stroke-width="0.5"/>'
    if budget is not None:
        y = bottom - budget * scale
        body += f'<path d="M0 {y:.0f}H{end:.0f}" stroke="{palette.PEAK}" stroke-dasharray="5 3"/>'
        marks += label(end + 5, y + 4, "budget", palette.PEAK)
    marks += label(0, 10, "the most that is live in each cell: now (pale), and with the plan")
    return picture(bottom + 18, body, marks, "The peak of each cell, now and with the plan")
