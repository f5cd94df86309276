"""Whether anybody else may launch work: a kernel that meets an unmapped page kills the context."""

import functools
import itertools
import operator
import sys
import threading
from types import FrameType

from .vmm import Call

# A thread whose innermost Python frame is one of these is not inside a call to CUDA.
_WAITING_FUNCTIONS = {
    "threading": ("wait", "join", "_wait_for_tstate_lock", "_shutdown"),
    "concurrent.futures.thread": ("_worker",),
    "multiprocessing.pool": ("_handle_tasks", "_handle_results"),
    "socket": ("accept", "readinto"),
    "ssl": ("read",),
    "subprocess": ("_try_wait",),
}
_WAITING_MODULES = ("selectors", "zmq.", "ipykernel.", "IPython.core.history", "_pydevd_", "pydevd")


def _is_waiting(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    is_waiting = frame.f_code.co_name in _WAITING_FUNCTIONS.get(module, ())
    return is_waiting or module.startswith(_WAITING_MODULES)


def _others() -> dict[int, FrameType]:
    ours = {t.ident for t in threading.enumerate() if t.name.startswith("memexplorer")}
    ours.add(threading.get_ident())
    return {ident: frame for ident, frame in sys._current_frames().items() if ident not in ours}


def is_alone() -> bool:
    return all(map(_is_waiting, _others().values()))


def still_alone() -> Call | None:
    """Returns a call that fails if another thread has run since now; None if one is running.

    A waiting thread needs the GIL to do anything, so calls that keep the GIL may follow it.
    """
    threads, others = set(sys._current_frames()), _others()
    if not all(map(_is_waiting, others.values())):
        return None
    # These iterators are lazy, and made only of built-in functions.
    now = functools.partial(map, operator.call, [sys._current_frames])
    has_newcomer = map(operator.ne, map(set, now()), [threads])
    unchanged = map(operator.ge, map(dict.items, now()), [others.items()])
    return any, itertools.chain(has_newcomer, map(operator.not_, unchanged))
