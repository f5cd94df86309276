"""Where the search for holders starts: the user's variables, and what holds arrays unseen."""

import sys
import threading
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from ..core.libraries import is_library
from ..core.recorder import hot
from ..sources import arrays, fft
from ..sources.session import Session
from .search import Holder

ERROR = Holder("the last traceback", "traceback", is_phrase=True)
Roots = Iterator[tuple[Holder, Any]]


def _running_scopes() -> dict[int, tuple[str, dict[str, Any]]]:
    """Returns the variables of the user's running code, each scope with a suffix for its paths."""
    scopes, tops = {}, sys._current_frames()
    # This function's own frame in a variable of its own would be a cycle that holds every scope.
    tops[threading.get_ident()] = sys._getframe(1)
    frame: FrameType | None
    for thread, frame in tops.items():
        here = nearest = thread == threading.get_ident()
        while frame is not None:
            if not is_library(frame.f_code.co_filename):
                if arrays.is_function(frame):
                    suffix = "" if here else f" (local of {frame.f_code.co_name}, in a thread)"
                    scopes[id(frame)] = (suffix, arrays.local_variables(frame))
                if nearest:
                    scopes[id(frame.f_globals)], nearest = ("", frame.f_globals), False
            frame = frame.f_back
    return scopes


def variables(session: Session) -> Roots:
    """Yields the user's variables: in the notebook, in running functions and in their modules."""
    ipythons, namespace = session.shell.hidden(), session.shell.namespace()
    scopes = _running_scopes() | {id(namespace): ("", namespace)}
    for suffix, scope in scopes.values():
        for name, value in hot.without_text(scope).items():
            if ipythons.get(name, scope) is not value and name != "__builtins__":
                yield Holder(f"{name}{suffix}", "variable", name, is_in_thread=bool(suffix)), value
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        is_users = type(file) is str and not is_library(file)
        if is_users and id(vars(module)) not in scopes:
            yield from globals_of(name)


def globals_of(module: str) -> Roots:
    for name, value in list(vars(sys.modules[module]).items()):
        if not name.startswith("__"):
            yield Holder(f"{module}.{name}", "module"), value


def hidden(session: Session) -> Roots:
    """Yields what holds arrays without a variable: outputs, the last error and FFT plans."""
    for name, value in session.shell.outputs().items():
        yield Holder(name, "output", name), value
    for error in session.shell.last_error():
        yield ERROR, error
    for area in fft.work_areas(fft.own_caches(session)):
        yield Holder("the FFT plan cache", "fft", is_phrase=True), area
