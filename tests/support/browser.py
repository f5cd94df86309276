"""Drives a real JupyterLab in Chromium."""

import itertools
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
from playwright.sync_api import expect, sync_playwright

from .kernel import ENVIRONMENT

expect.set_options(timeout=25_000)
_SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}
_APP = "window.jupyterapp"


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


@contextmanager
def jupyter(folder, app="lab"):
    """Yields a function that opens a new notebook with the given cells."""
    for plugin, settings in _SETTINGS.items():
        path = folder / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex(8)
    name = "LabApp" if app == "lab" else "JupyterNotebookApp"
    options = [f"--port={port}", "--ip=127.0.0.1", f"--IdentityProvider.token={token}"]
    options += [f"--{name}.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"]
    options += ["--no-browser", *["--allow-root"] * (os.geteuid() == 0)]
    places = {
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
    }
    command = [sys.executable, "-m", "jupyterlab" if app == "lab" else "notebook", *options]
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=ENVIRONMENT | places, stderr=log)
    numbers = itertools.count()

    def open_notebook(cells, *, scale=1, height=1100):
        number = next(numbers)
        if isinstance(cells, list):
            cells = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
        cells.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(cells, folder / f"n{number}.ipynb")
        page = browser.new_page(
            viewport={"width": 1150, "height": height}, device_scale_factor=scale
        )
        route = f"lab/workspaces/w{number}/tree" if app == "lab" else "notebooks"
        page.goto(f"http://127.0.0.1:{port}/{route}/n{number}.ipynb?token={token}")
        return Notebook(page)

    try:
        while server.poll() is None:
            with socket.socket() as attempt:
                if not attempt.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.1)
        with chromium() as browser:
            yield open_notebook
    finally:
        server.terminate()
        server.wait(30)


class Notebook:
    def __init__(self, page):
        self.page = page
        self._find_panel()

    def _find_panel(self):
        page = self.page
        ready = f"{_APP}?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        page.wait_for_function(ready, timeout=90_000)
        page.evaluate(f"() => {{ window.panel = {_APP}.shell.currentWidget; }}")
        page.evaluate(f"() => {_APP}.shell.collapseLeft?.()")

    def command(self, name, *, wait=True, **arguments):
        call = f"([name, args]) => {{ const done = {_APP}.commands.execute(name, args);"
        self.page.evaluate(
            call + " return done.then(() => {}); }" if wait else call + " }", [name, arguments]
        )

    def select(self, index):
        self.page.evaluate("i => { panel.content.activeCellIndex = i; }", index)

    def run(self, *indexes, wait=True):
        for index in indexes:
            self.select(index)
            self.command("notebook:run-cell", wait=wait)

    def restart(self):
        self.page.evaluate("() => panel.sessionContext.restartKernel()")

    def reload(self):
        self.page.evaluate("() => panel.context.save()")
        self.page.reload()
        self._find_panel()

    def open_another(self):
        """Goes on with a new notebook in the same page, and gives the id of the old one's panel."""
        old = self.page.evaluate("() => panel.id")
        self.command("notebook:create-new", kernelName="python3")
        self.page.wait_for_function(f"old => {_APP}.shell.currentWidget.id !== old", arg=old)
        self._find_panel()
        return old

    def go_to(self, panel):
        self.page.evaluate(f"id => {_APP}.shell.activateById(id)", panel)
        self.page.wait_for_function(f"id => {_APP}.shell.currentWidget.id === id", arg=panel)
        self._find_panel()

    def cell(self, index):
        return self.page.locator(".jp-Notebook:visible .jp-Cell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-OutputArea").first

    def source(self, index):
        return self.page.evaluate("i => panel.model.sharedModel.cells[i].getSource()", index)

    def write(self, index, text):
        self.page.evaluate(
            "([i, s]) => panel.model.sharedModel.cells[i].setSource(s)", [index, text]
        )

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(
            f"body[data-jp-theme-name='JupyterLab {name}']", state="attached"
        )
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def close(self):
        self.page.evaluate("() => panel.sessionContext.shutdown()")
        self.page.close()
