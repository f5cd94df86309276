"""The parts that every view is made of. Each renders as static HTML and as plain text.

Styles are inline and colours literal, since that is all an untrusted notebook keeps.
"""

import base64
import html
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ..core.sizes import format_size
from ..sources import session as sessions
from . import palette

MAX_BYTES = 30_000
_DIM = f"color:{palette.GREY}"
_CODE = "background:transparent;color:inherit;padding:0;font-size:12px;white-space:pre-wrap"


def source(*files: str) -> str:
    """Returns the text of our scripts or style sheets."""
    return "\n".join(Path(__file__).with_name(file).read_text(encoding="utf-8") for file in files)


def escape(text: str) -> str:
    return html.escape(text.encode(errors="replace").decode(), quote=False)


def clip(text: str, width: int) -> str:
    """Returns text as one printable line of at most `width` characters."""
    text = "".join(char if char.isprintable() else " " for char in text[: width + 1])
    return text if len(text) <= width else text[: width - 1] + "…"


class Part(Protocol):
    """A piece of a page, which renders as HTML and as plain text."""

    def html(self) -> str: ...
    def text(self) -> str: ...


@dataclass
class Code:
    """Source code or a name. `mark` is the piece to highlight, and `after` a remark in grey."""

    source: str
    mark: str = ""
    after: str = ""

    def html(self) -> str:
        source = clip(self.source, 110)
        before, mark, rest = source.partition(self.mark) if self.mark else (source, "", "")
        style = "background-color:rgba(224,98,13,0.22);border-radius:3px"
        marked = mark and f'<span style="{style}">{escape(mark)}</span>'
        after = (
            self.after
            and f' <span style="{_DIM};display:inline-block">{escape(clip(self.after, 70))}</span>'
        )
        return f'<code style="{_CODE}">{escape(before)}{marked}{escape(rest)}</code>{after}'

    def text(self) -> str:
        return f"{clip(self.source, 48)} {clip(self.after, 40)}".strip()


@dataclass
class Size:
    """A number of bytes in a table, over a bar that shows its share of `scale`."""

    bytes: int
    scale: int = 0
    signed: bool = False

    def html(self) -> str:
        if not (self.scale and self.bytes > 0):
            return self.text()
        share, tint = f"{min(100 * self.bytes / self.scale, 100):.0f}%", "rgba(43,131,201,0.22)"
        bar = f"linear-gradient(to left,{tint} {share},transparent {share})"
        return f'<div style="background:{bar};min-width:72px;padding:0 3px">{self.text()}</div>'

    def text(self) -> str:
        return format_size(self.bytes, signed=self.signed) if self.bytes else "·"


@dataclass
class Headline:
    """A page's first line: a title, large figures, and a remark in grey."""

    title: str
    figures: Sequence[tuple[str, str]] = ()  # a label and its value
    aside: str = ""

    def html(self) -> str:
        items = [f"<b>{escape(clip(self.title, 80))}</b>"]
        for label, value in self.figures:
            big = f'<b style="font-size:16px">{escape(value)}</b>'
            items.append(f'<span style="{_DIM}">{escape(label)}</span> {big}')
        items.append(f'<span style="{_DIM}">{escape(clip(self.aside, 120))}</span>')
        style = "display:inline-block;margin-right:22px"
        return (
            "<div>" + "".join(f'<span style="{style}">{item}</span>' for item in items) + "</div>"
        )

    def text(self) -> str:
        figures = (f"{label} {value}" for label, value in self.figures)
        return "   ".join([clip(self.title, 80), *figures, clip(self.aside, 120)]).strip()


@dataclass
class Label:
    """Names one band of the bar above it."""

    title: str
    figures: str
    colour: str

    def html(self) -> str:
        return (
            f'<div style="font-size:13px"><span style="color:{self.colour}">■</span> '
            f'<b>{escape(self.title)}</b> <span style="{_DIM};margin-left:10px">'
            f"{escape(self.figures)}</span></div>"
        )

    def text(self) -> str:
        return f"{self.title}   {self.figures}"


@dataclass
class Bar:
    """Shares of a whole: a word, its bytes and its colour. Colourless ones are only listed.

    A large free share is cut short and fades out, so that the others can still be told apart.
    """

    shares: Sequence[tuple[str, int | None, str]]

    def html(self) -> str:
        used = sum(size or 0 for _, size, colour in self.shares if colour not in ("", palette.FREE))
        bar = key = ""
        for word, size, colour in self.shares:
            if size and colour:
                share, paint = 100 * size / max(used, 1), f"background-color:{colour}"
                if colour == palette.FREE and share > 100:
                    share = 100
                    paint = f"background:linear-gradient(to right,{colour} 70%,transparent)"
                bar += f'<div style="width:{share:.1f}%;min-width:2px;{paint}"></div>'
            dot = colour and f'<span style="color:{colour}">■</span> '
            key += f'<span style="display:inline-block;margin-right:14px">{dot}'
            key += f'<span style="{_DIM}">{word}</span> {format_size(size)}</span>'
        style = "display:flex;height:9px;border-radius:4px;overflow:hidden;margin:6px 0 3px"
        return f'<div style="{style}">{bar}</div><div style="font-size:12px">{key}</div>'

    def text(self) -> str:
        return " | ".join(f"{word} {format_size(size)}" for word, size, _ in self.shares)


@dataclass
class Picture:
    """An SVG image; inline SVG would be stripped from an untrusted notebook."""

    svg: str
    height: int
    alt: str

    def html(self) -> str:
        source = "data:image/svg+xml;base64," + base64.b64encode(self.svg.encode()).decode()
        style = f"display:block;width:100%;height:{self.height}px;margin:6px 0 2px"
        return f'<img alt="{html.escape(self.alt)}" style="{style}" src="{source}">'

    def text(self) -> str:
        return ""


@dataclass
class Table:
    """A table, in which a heading that starts with `>` marks a column of numbers.

    Short strings do not wrap. A row that is a `Label` heads the rows below it.
    """

    headings: Sequence[str]
    rows: Sequence[Sequence[Part | str] | Label]
    has_headings: bool = True  # or the first column has them

    def html(self) -> str:
        def row(cells: Iterable[Part | str] | Label, style: str) -> str:
            out = ""
            if isinstance(cells, Label):
                left = 'style="padding:5px 0 1px;text-align:left"'
                out = f'<td colspan="{len(self.headings)}" {left}>{cells.html()}</td>'
                return f'<tr style="background:transparent">{out}</tr>'
            for heading, cell in zip(self.headings, cells, strict=True):
                side = "right" if heading.startswith(">") else "left"
                if side == "right" or (isinstance(cell, str) and len(cell) < 32):
                    side += ";white-space:nowrap"
                content = escape(clip(cell, 120)) if isinstance(cell, str) else cell.html()
                out += f'<td style="padding:1px 7px;text-align:{side}">{content}</td>'
            return f'<tr style="background:transparent;{style}">{out}</tr>'

        head = row(
            (h.lstrip(">") for h in self.headings), f"{_DIM};border-bottom:1px solid {palette.RULE}"
        )
        style = "width:100%;table-layout:auto;border-collapse:collapse;margin:4px 0;font-size:12px"
        body = "".join(row(cells, "") for cells in self.rows)
        if not self.has_headings:
            head, style = "", style.replace("width:100%;", "")
        return f'<table style="{style};color:inherit">{head}{body}</table>'

    def text(self) -> str:
        rows = [[heading.lstrip(">") for heading in self.headings]]
        plain = (row for row in self.rows if not isinstance(row, Label))
        rows += [[clip(c, 60) if isinstance(c, str) else c.text() for c in row] for row in plain]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = [str.rjust if heading.startswith(">") else str.ljust for heading in self.headings]
        cells = (zip(aligns, row, widths, strict=True) for row in rows)
        lines = ["  ".join(a(c, w) for a, c, w in row).rstrip() for row in cells]
        for index, label in enumerate(self.rows, 1):
            if isinstance(label, Label):
                lines.insert(index, label.text())
        return "\n".join(lines)


def with_code(sentence: str) -> str:
    """Returns a sentence as HTML, with what is between backticks set as code."""
    pieces = clip(sentence, 700).split("`")
    tinted = f'<code style="{_CODE};background:{palette.FAINT};padding:0 2px">{{}}</code>'.format
    return "".join(
        tinted(escape(clip(p, 110))) if i % 2 else escape(p) for i, p in enumerate(pieces)
    )


def bridge_key() -> str | None:
    """Returns the key that marks a button as this kernel's, or None if no click can reach it."""
    session = sessions.current()
    return session.shell.offer_buttons() if session else None


@dataclass
class Note:
    """A sentence, with code between backticks. With a colour it stands out; without, it recedes."""

    sentence: str
    colour: str = ""
    extras: Sequence[Part] = ()

    def html(self) -> str:
        body = with_code(self.sentence)
        loud = (
            f"border-left:3px solid {self.colour};background-color:{palette.FAINT};padding:4px 9px"
        )
        style = loud if self.colour else f"{_DIM};font-size:12px"
        extras = "".join(" " + extra.html() for extra in self.extras)
        return f'<div class="mx-note" style="margin:5px 0;{style}">{body}{extras}</div>'

    def text(self) -> str:
        extras = (textwrap.indent(extra.text(), "    ") for extra in self.extras)
        return "\n".join([clip(self.sentence, 700), *filter(None, extras)])


@dataclass
class Button:
    """Runs a `%gpumem` command. Where no click can reach the kernel, it shows as that command."""

    label: str
    command: str
    magic: str = ""  # the command to type, if that differs; "-" if there is none
    aside: str = ""  # a condition for typing it, for those who read the saved notebook later

    def html(self) -> str:
        key = bridge_key()
        magic = ""
        if typed := self.text():
            code = Code(typed, after=self.aside).html()
            magic = f'<span data-mx="{key}" style="white-space:nowrap">→ {code}</span>'
        if key is None:
            return magic
        style = (
            f"display:none;cursor:pointer;border:1px solid {palette.LIVE};border-radius:4px;"
            "background:rgba(43,131,201,0.15);color:inherit;font-size:12px;padding:1px 9px"
        )
        attributes = f'data-mx="{key}" data-command="{html.escape(self.command)}"'
        return f'<button {attributes} style="{style}">{escape(self.label)}</button>{magic}'

    def text(self) -> str:
        return "" if self.magic == "-" else f"%gpumem {self.magic or self.command}"


@dataclass
class Live:
    """Parts that the answer to a click replaces. On coming into view, it sends `command`."""

    command: str
    parts: Sequence[Part]

    def html(self) -> str:
        key = bridge_key()
        attributes = f'class="mx-live" data-mx="{key}" data-command="{html.escape(self.command)}"'
        inside = "".join(part.html() for part in self.parts)
        return f'<div {attributes} style="margin-top:3px">{inside}</div>'

    def text(self) -> str:
        return "\n".join(filter(None, (part.text() for part in self.parts)))


@dataclass
class Snippet:
    """Lines of code, or of a diff."""

    code: str
    is_diff: bool = False
    most: int = 40  # lines, in HTML

    def html(self) -> str:
        tints = {"+": "rgba(0,158,115,0.18)", "-": "rgba(224,98,13,0.18)"} if self.is_diff else {}
        lines = self.code.split("\n")
        body = ""
        if len(lines) > self.most:
            lines[self.most - 1 :] = [f"… {len(lines) - self.most + 1} more lines"]
        for line in lines:
            tint = f' style="background-color:{tints[line[:1]]}"' if line[:1] in tints else ""
            body += f"<div{tint}>{escape(clip(line, 200)) or ' '}</div>"
        style = (
            "font-family:monospace;font-size:12px;line-height:1.35;white-space:pre-wrap;"
            "margin:4px 0"
        )
        return f'<div style="{style}">{body}</div>'

    def text(self) -> str:
        return self.code


@dataclass
class Fold:
    """A section that is closed until it is clicked. Plain text has it only if `in_text`."""

    summary: str
    parts: Sequence[Part]
    in_text: bool = False

    def html(self) -> str:
        style = f"cursor:pointer;font-size:12px;{_DIM}"
        summary = f'<summary style="{style}">{escape(self.summary)}</summary>'
        return f"<details>{summary}{''.join(part.html() for part in self.parts)}</details>"

    def text(self) -> str:
        if not self.in_text:
            return ""
        return "\n".join([self.summary, *(part.text() for part in self.parts)])


@dataclass(repr=False)
class Page:
    """What a cell displays."""

    parts: list[Part] = field(default_factory=list)
    framed: bool = True
    max_bytes: int = MAX_BYTES

    def html(self) -> str:
        pieces = [part.html() for part in self.parts]
        while sum(len(piece.encode()) for piece in pieces) > self.max_bytes - 500:
            pieces.pop()
        if len(pieces) < len(self.parts):
            pieces.append(Note("The rest is left out to keep the notebook small.").html())
        frame = f"border:1px solid {palette.RULE};border-radius:8px;padding:9px 14px;"
        style = f"{frame if self.framed else ''}max-width:860px;font-size:13px;line-height:1.5"
        classes = "memexplorer tex2jax_ignore mathjax_ignore"
        return f'<div class="{classes}" style="{style}">{"".join(pieces)}</div>'

    def text(self) -> str:
        return "\n".join(filter(None, (part.text() for part in self.parts)))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/html": self.html(), "text/plain": self.text()}

    def __repr__(self) -> str:
        return self.text()
