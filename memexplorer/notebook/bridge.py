"""One widget, never displayed, through which the buttons of static cards reach the kernel."""

import secrets
from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from ..views.parts import source


class Bridge(anywidget.AnyWidget):
    """Passes each message from the page's buttons to `on_message`."""

    _esm = source("editor.js", "buttons.js") + (
        "export default { initialize: ({ model }) => connect(model, document.body).leave };"
    )
    key = traitlets.Unicode().tag(sync=True)  # buttons saved by another kernel have another one

    def __init__(self, on_message: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(key=secrets.token_hex(6))
        self.on_msg(lambda _widget, message, _buffers: on_message(message))
