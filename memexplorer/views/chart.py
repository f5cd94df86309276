"""A widget that draws a plotly figure.

plotly's own FigureWidget sends its 5 MB of JavaScript with every instance, and saves it in the
notebook. This one sends the same library once per browser tab, when a chart is first shown.
"""

import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from .figures import Figure


def plotly_js() -> bytes:
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("charts need plotly, which is not installed")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()


class Chart(anywidget.AnyWidget):
    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    figure = traitlets.Unicode("").tag(sync=True)
    replaces = traitlets.Unicode("").tag(sync=True)  # the class of a static view to hide

    def __init__(self, on_event: Callable[[dict[str, Any]], None] = lambda _: None) -> None:
        super().__init__()
        self._on_event = on_event
        self.on_msg(self._receive)

    def _receive(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        if message["event"] == "library":
            self.send({"event": "library"}, [plotly_js()])
        else:
            self._on_event(message)

    def draw(self, figure: Figure) -> None:
        self.figure = json.dumps(figure, separators=(",", ":"))
