"""What the program's surroundings hold on to: variables, past results and the last error."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_LAST = ("last_exc", "last_value", "last_traceback", "last_type")


class Shell:
    """The surroundings of a plain script. A subclass stands for IPython."""

    has_magics = False

    def namespace(self) -> dict[str, Any]:
        return vars(sys.modules["__main__"])

    def hidden(self) -> Mapping[str, Any]:
        """The entries of the namespace that the shell made, not the user."""
        return {}

    def history(self) -> list[str]:
        """The text of the cells run so far."""
        return []

    def outputs(self) -> dict[str, Any]:
        """The results that the shell remembers, by the name that a user would type."""
        return {}

    def drop_outputs(self, names: set[str]) -> None:
        """Forget these results, under every name that the shell gave them."""

    def last_error(self) -> list[Any]:
        return [vars(sys)[name] for name in _LAST[:3] if vars(sys).get(name) is not None]

    def drop_last_error(self) -> None:
        for name in _LAST:
            vars(sys).pop(name, None)

    def when_idle(self, work: Callable[[], None]) -> None:
        """Run `work` on the thread that runs the user's code, between cells."""
        work()

    @contextmanager
    def progress(self) -> Iterator[Callable[[str], None]]:
        """Gives a function that shows a line of progress, which is gone afterwards."""

        def say(text: str) -> None:
            if sys.stderr.isatty():
                print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)

        try:
            yield say
        finally:
            say("")

    def on_click(self, widget: Any, message: dict[str, Any]) -> None:
        """Answer a button's command, through the widget that brought it."""

    def offer_buttons(self) -> str | None:
        """Get ready for clicks, and return the key that makes a button ours."""
        return None
