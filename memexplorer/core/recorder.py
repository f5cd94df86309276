"""Picks the C recorder or its Python twin, and keeps our own work out of the recording."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from . import twin
from .twin import METER, MUTE, RECORD

if TYPE_CHECKING or os.environ.get("MEMEXPLORER_RECORDER") == "python":
    from . import twin as hot
else:
    try:
        hot = import_module("._recorder", __package__)
    except ImportError:
        hot = twin

__all__ = [
    "COMPILED",
    "HAS_GIL",
    "METER",
    "MUTE",
    "RECORD",
    "TAG",
    "hot",
    "is_interrupted",
    "own_work",
    "uninterrupted",
]

# `signal` wraps this module in enum conversions, which cost ten times the calls themselves.
signal = import_module("_signal")

# Both recorders rely on the GIL. Importing the C one turns it on, unless PYTHON_GIL=0 forbids that.
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
if not HAS_GIL:
    hot = twin
COMPILED = hot is not twin
TAG = "_memexplorer_tag"


@contextmanager
def own_work(mode: int = MUTE) -> Iterator[None]:
    """What this thread allocates inside is neither recorded nor limited."""
    previous = hot.set_mode(mode)
    try:
        yield
    finally:
        hot.set_mode(previous)


class _Held(list[int]):
    """A handler that only notes the signals."""

    def __call__(self, number: int, _: object) -> None:
        self.append(number)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends, so that it cannot leave the record half written."""
    main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if main else None
    if not callable(handler) or isinstance(handler, _Held):
        yield
        return
    signal.signal(signal.SIGINT, held := _Held())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, None)


def is_interrupted() -> bool:
    """Whether Ctrl-C is being held back for this thread, so that long work should give up."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and isinstance(held := signal.getsignal(signal.SIGINT), _Held) and bool(held)
