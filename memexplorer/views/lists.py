"""The parts of a list of steps with boxes to tick."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass

from . import palette
from .parts import Part, bridge_key, clip, escape, with_code


@dataclass
class Tick:
    """A box whose click sends `command`. Like a button, it shows only where clicks work."""

    command: str
    is_on: bool

    def html(self) -> str:
        if (key := bridge_key()) is None:
            return ""
        state = f'role="checkbox" aria-checked="{str(self.is_on).lower()}" aria-label="take it"'
        style = (
            f"display:none;cursor:pointer;border:1px solid {palette.LIVE};border-radius:3px;"
            "width:15px;height:15px;padding:0;margin-right:7px;font-size:11px;line-height:13px;"
            f"color:white;background:{palette.LIVE if self.is_on else 'transparent'}"
        )
        mark = "\N{CHECK MARK}" if self.is_on else "&nbsp;"
        attributes = f'data-mx="{key}" data-command="{html.escape(self.command)}" {state}'
        return f'<button {attributes} style="{style}">{mark}</button>'

    def text(self) -> str:
        return ""


@dataclass
class Unless:
    """A part that is hidden wherever clicks work."""

    part: Part

    def html(self) -> str:
        return f'<span data-mx="{bridge_key()}">{self.part.html()}</span>'

    def text(self) -> str:
        return self.part.text()


@dataclass
class ListRow:
    """A sentence, with parts ahead of it, a figure at its right, and parts below."""

    ahead: Sequence[Part]
    sentence: str
    figure: str
    below: Sequence[Part] = ()

    def html(self) -> str:
        ahead, below = ("".join(part.html() for part in own) for own in (self.ahead, self.below))
        figure = f'<span style="float:right;margin-left:12px">{escape(self.figure)}</span>'
        style = f"border-top:1px solid {palette.FAINT};padding:2px 0"
        below = f'<div style="margin-left:22px">{below}</div>'
        body = f"{figure}{ahead}{with_code(self.sentence)}{below}"
        return f'<div class="mx-note" style="{style}">{body}</div>'

    def text(self) -> str:
        return f"{self.figure:>10}  {clip(self.sentence, 700)}".rstrip()


@dataclass
class Hidden:
    """Data for the dashboard's script, under a `data-` attribute of this name."""

    name: str
    data: object
    part: Part | str = ""  # what the data is about

    def html(self) -> str:
        inside = escape(self.part) if isinstance(self.part, str) else self.part.html()
        return f'<span data-{self.name}="{html.escape(json.dumps(self.data))}">{inside}</span>'

    def text(self) -> str:
        return self.part if isinstance(self.part, str) else self.part.text()
