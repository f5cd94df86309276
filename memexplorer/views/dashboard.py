"""The dashboard's widget, and the still summary that stands in for it."""

import anywidget
import traitlets
from IPython.display import display

from .parts import Note, Page, Part, source

_STATIC = "This is a still summary. If no live chart takes its place, run the cell again."


class Widget(anywidget.AnyWidget):
    """The state that is shared with the browser.

    The browser writes `wish`, which is what the user has selected, and `plan`. We write the others,
    as HTML or as JSON.
    """

    _esm = source("chart.js", "editor.js", "buttons.js", "dashboard.js")
    _css = source("chart.css", "dashboard.css")
    wish = traitlets.Dict().tag(sync=True)
    plan = traitlets.Unicode().tag(sync=True)  # the open one, for after the page is loaded again
    key = traitlets.Unicode().tag(sync=True)
    head = traitlets.Unicode().tag(sync=True)
    controls = traitlets.Unicode("null").tag(sync=True)
    answer = traitlets.Unicode().tag(sync=True)
    whole = traitlets.Unicode("null").tag(sync=True)
    closer = traitlets.Unicode("null").tag(sync=True)
    marked = traitlets.Unicode().tag(sync=True)
    detail = traitlets.Unicode().tag(sync=True)
    table = traitlets.Unicode().tag(sync=True)
    pool = traitlets.Unicode().tag(sync=True)
    shown = traitlets.Dict().tag(sync=True)  # the `wish` that the other traits now show


def html_of(parts: list[Part]) -> str:
    return Page(parts, framed=False, max_bytes=200_000).html() if parts else ""


def show(summary: Page, widget: Widget) -> None:
    """Shows a still summary first, which paints at once and is kept in a saved notebook."""
    html = f'<div class="mx-static">{summary.html()}{html_of([Note(_STATIC)])}</div>'
    display({"text/html": html, "text/plain": summary.text()}, raw=True)  # type: ignore[no-untyped-call]
    display(widget)  # type: ignore[no-untyped-call]
