"""What IPython holds on to, and how to make it let go."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from IPython.display import display

from ..core.faults import shielded
from ..core.recorder import hot
from ..sources.shell import Shell

_UNDERSCORES = ("_", "__", "___")


class IPythonShell(Shell):
    """Gives the other layers access to IPython's variables, outputs, errors and event loop."""

    has_magics = True

    def __init__(self, shell: Any, is_busy: Callable[[], bool]) -> None:
        self._shell, self._is_busy = shell, is_busy
        self.answer: Callable[[Any, dict[str, Any]], None] = lambda *_: None
        self.bridge: Any = None

    def namespace(self) -> dict[str, Any]:
        return self._shell.user_ns  # type: ignore[no-any-return]

    def hidden(self) -> Mapping[str, Any]:
        return self._shell.user_ns_hidden  # type: ignore[no-any-return]

    def history(self) -> list[str]:
        return list(self._shell.history_manager.input_hist_raw)

    def _out(self) -> dict[int, Any]:
        return self._shell.user_ns.get("_oh", {})  # type: ignore[no-any-return]

    def shown(self, count: int) -> Any:
        """Returns the value that a run displayed, if it is still known."""
        return self._out().get(count)

    def printed(self, count: int) -> str:
        """Returns what a run wrote to standard output. IPython keeps that from version 9.1 on."""
        outputs = getattr(self._shell.history_manager, "outputs", {}).get(count, ())
        streams = (output.bundle for output in outputs if output.output_type == "out_stream")
        return "".join("".join(bundle["stream"]) for bundle in streams)

    def request(self) -> dict[str, Any]:
        """Returns the metadata that the front end sent with the running cell."""
        return getattr(self._shell, "parent_header", {}).get("metadata") or {}

    @property
    def has_editor(self) -> bool:
        """Whether JupyterLab or Notebook 7 sent the running cell."""
        return "deletedCells" in self.request()

    @property
    def reloads_modules(self) -> bool:
        """Whether `%autoreload` is on for all modules."""
        magics = self._shell.magics_manager.registry.get("AutoreloadMagics")
        reloader = getattr(magics, "_reloader", None)
        return all(getattr(reloader, name, False) for name in ("enabled", "check_all"))

    def own_folder(self) -> Path:
        """Returns where, in IPython's profile, we keep data for this folder's notebooks."""
        name = hashlib.sha256(os.fsencode(self._shell.starting_dir)).hexdigest()[:16]
        return Path(self._shell.profile_dir.location, "memexplorer", name)

    def outputs(self) -> dict[str, Any]:
        found = {f"Out[{number}]": value for number, value in list(self._out().items())}
        known = set(map(id, found.values()))
        # These outlive `%reset out`, and the culling of `Out`.
        hidden = hot.without_text(self._shell.user_ns_hidden)
        spare = [(name, value) for name, value in hidden.items() if _is_output(name)]
        spare += [(name, getattr(self._shell.displayhook, name, None)) for name in _UNDERSCORES]
        spare.append(("_", getattr(self._shell.last_execution_result, "result", None)))
        for name, value in spare:
            if id(value) not in known:
                found[name if name not in found else f"{name} (an older one)"] = value
                known.add(id(value))
        return found

    def drop_outputs(self, names: set[str]) -> None:
        shell, hidden = self._shell, self._shell.user_ns_hidden
        doomed = {id(value) for name, value in self.outputs().items() if name in names}
        for number in [n for n, value in self._out().items() if id(value) in doomed]:
            del self._out()[number]
        for name in [n for n, value in hidden.items() if _is_output(n) and id(value) in doomed]:
            if shell.user_ns.get(name) is hidden.pop(name):
                del shell.user_ns[name]
            if name in _UNDERSCORES:  # IPython goes on updating these only if all copies agree
                hidden[name] = ""
                shell.user_ns.setdefault(name, "")
        for name in _UNDERSCORES:
            if id(getattr(shell.displayhook, name, None)) in doomed:
                setattr(shell.displayhook, name, "")
        if id(getattr(shell.last_execution_result, "result", None)) in doomed:
            shell.last_execution_result.result = None

    def last_error(self) -> list[Any]:
        result, formatter = self._shell.last_execution_result, self._shell.InteractiveTB
        kept = (getattr(result, "error_in_exec", None), getattr(formatter, "tb", None))
        return [*super().last_error(), *(thing for thing in kept if thing is not None)]

    def drop_last_error(self) -> None:
        super().drop_last_error()
        self._shell.InteractiveTB.tb = None
        if self._shell.last_execution_result is not None:
            self._shell.last_execution_result.error_in_exec = None

    def when_idle(self, work: Callable[[], None]) -> None:
        """Runs `work` between cells. A click may come on another thread, or during an `await`."""
        loop = getattr(getattr(self._shell, "kernel", None), "io_loop", None)

        def attempt() -> None:
            if loop and self._is_busy():
                loop.call_later(0.1, attempt)
                return
            with shielded("answering a click"):
                work()

        if loop:
            loop.add_callback(attempt)
        else:
            attempt()

    @contextmanager
    def progress(self) -> Iterator[Callable[[str], None]]:
        if not hasattr(self._shell, "kernel"):
            with super().progress() as plainly:
                yield plainly
            return
        handles: list[Any] = []  # none until there is something to say

        def say(text: str) -> None:
            if handles:
                handles[0].update({"text/plain": text}, raw=True)
            elif text:
                handles.append(display({"text/plain": text}, raw=True, display_id=True))  # type: ignore[no-untyped-call]

        try:
            yield say
        finally:
            say("")

    def on_click(self, widget: Any, message: dict[str, Any]) -> None:
        self.answer(widget, message)

    def offer_buttons(self) -> str | None:
        if self.bridge is None and hasattr(self._shell, "kernel"):
            from .bridge import Bridge

            self.bridge = Bridge(
                lambda message: self.when_idle(lambda: self.on_click(self.bridge, message))
            )
        return self.bridge.key if self.bridge else None


def _is_output(name: str) -> bool:
    return name in _UNDERSCORES or (name.startswith("_") and name[1:].isdigit())
