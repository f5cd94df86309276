"""Plays the notebook's editor for IPython in this process, as views/buttons.js does in a page."""

import html
import re
import secrets
import types

from memexplorer.notebook import cells, magics, reruns

_BUTTON = re.compile(r'<button data-mx="\w+" data-command="([^"]*)"([^>]*)>([^<]*)</button>')


def words(page):
    """The text of some HTML, with its code between backticks."""
    text = re.sub(r"<button.*?</button>|<[^>]*>", "", re.sub(r"</?code[^>]*>", "`", page))
    return html.unescape(text)


def button(page, label):
    (command,) = {html.unescape(c) for c, _, own in _BUTTON.findall(page) if own.startswith(label)}
    return command


def boxes(page):
    """The command of each box, and whether it is ticked."""
    return [(c, '"true"' in rest) for c, rest, _ in _BUTTON.findall(page) if "checkbox" in rest]


class Editor:
    """`cells` are as the page sends them. `outputs` has the HTML that each last displayed."""

    def __init__(self, shell, monkeypatch):
        self.shell, self._monkeypatch = shell, monkeypatch
        self.cells, self.outputs, self.progress, self._shown = [], {}, [], []
        self.on_progress = self.progress.append
        self.refuses = False  # as if a cell were edited just before the kernel's edits arrive
        for module in (cells, reruns):
            monkeypatch.setattr(module, "display", self._display)

    def _display(self, bundle, **_):
        self._shown.append(own := dict(bundle))
        return types.SimpleNamespace(update=lambda new, **_: own.update(new))

    def open(self, *texts):
        """A new notebook, in which every cell has run."""
        self.cells = [{"id": secrets.token_hex(4), "source": text} for text in texts]
        self.restart()
        return self.run_all()

    @property
    def texts(self):
        return [cell["source"] for cell in self.cells]

    def restart(self):
        self._monkeypatch.setattr(reruns, "_KERNEL", secrets.token_hex(8))
        self.shell.restart([])
        bridge = types.SimpleNamespace(key=secrets.token_hex(6), close=lambda: None)
        magics._loaded.cells.roots.bridge = bridge

    def type(self, text, key=None):
        """Runs code, and gives the list of what it displays."""
        self._shown = []
        result = self.shell.ipython.run_cell(text, store_history=True, cell_id=key)
        self.error, self.count = result.error_in_exec, result.execution_count
        return self._shown

    def run(self, *indexes):
        """Gives the text that these cells then show."""
        for cell in (self.cells[index] for index in indexes):
            self.outputs[cell["id"]] = self.type(cell["source"], cell["id"])
            cell["count"] = self.count
        return "\n".join(words(self.output(index)) for index in indexes).strip()

    def run_all(self):
        return self.run(*range(len(self.cells)))

    def output(self, index):
        return "".join(each["text/html"] for each in self.outputs[self.cells[index]["id"]])

    def send(self, command, host=None, **more):
        """Gives the HTML of the answer."""
        replies = []

        def reply(message):
            if "progress" in message:
                self.on_progress(message["progress"])
            else:
                replies.append(message)

        message = {"click": "1", "command": command, "cells": self.cells, **more}
        message |= {} if host is None else {"host": self.cells[host]["id"]}
        magics._loaded.clicked(types.SimpleNamespace(send=reply), message)
        (answer,) = replies
        if "edits" not in answer:
            self.has_run_its_cell = answer["run"]
            return answer["html"] or ""
        if self.refuses:
            return self.send(command, host, **more | {"edited": False})
        for edit in answer["edits"]:
            (cell,) = (cell for cell in self.cells if cell["id"] == edit["id"])
            assert cell["source"] == edit["before"]
            cell.update(source=edit["after"], metadata={"undo": edit["marks"]})
        return self.send(command, host, **more | {"edited": True})

    def click(self, page, label, host=None):
        return self.send(button(page, label), host)

    def plan(self, size=""):
        """As the dashboard asks for one."""
        state = re.search(r'"(plan state \d+)"', page := self.send(f"plan new {size}"))[1]
        return self.send(state) or page

    def copy(self, index):
        """Duplicates a cell, with its output and metadata, to the end of the notebook."""
        self.cells.append(self.cells[index] | {"id": secrets.token_hex(4)})
        self.outputs[self.cells[-1]["id"]] = self.outputs[self.cells[index]["id"]]
