"""Every allocation and copy that any library asks of the driver, through CUPTI's callbacks.

CUPTI takes one subscriber, and a profiler that starts while we hold it stays blind, so this is
on only for a cell that asks.
"""

import _thread
import ctypes
import ctypes.util
import functools
import importlib
import sys
from typing import Any

from ..core.libraries import is_ours
from ..core.record import Record
from ..core.recorder import hot
from ..core.spans import Native, Span
from ..core.twin import walk

_DRIVER_API, _ON_EXIT, _MAX_CALLS = 1, 1, 1000
# By prefix: what the call does, and which of its parameters is the size.
_CALLS = {
    b"cuMemAllocHost": ("pinned", 1),
    b"cuMemHostAlloc": ("pinned", 1),
    b"cuMemAllocPitch": ("device", 2),
    b"cuMemAlloc": ("device", 1),
    b"cuMemFree": ("free", 0),
    b"cuMemcpyHtoD": ("upload", 2),
    b"cuMemcpyDtoH": ("download", 2),
}


class _Call(ctypes.Structure):
    _fields_ = (
        ("site", ctypes.c_int),
        ("name", ctypes.c_char_p),
        ("parameters", ctypes.POINTER(ctypes.c_size_t)),
        ("status", ctypes.POINTER(ctypes.c_int)),
    )


_CALLBACK = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(_Call)
)


@functools.cache
def _library() -> Any:
    try:
        path = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cupti").abs_path
    except Exception:
        path = ctypes.util.find_library("cupti")
    return path and ctypes.CDLL(path)


class DriverWatch:
    """`problem` says why it sees nothing."""

    def __init__(self, has_driver: bool) -> None:
        self._handle, self._callback = ctypes.c_void_p(), _CALLBACK(self._called)
        self._meanings: dict[int, tuple[str, int]] = {}
        self._totals: dict[tuple[str, tuple[Any, ...]], list[int]] = {}  # count and bytes
        self._unfreed: dict[int, tuple[tuple[str, tuple[Any, ...]], int]] = {}
        self.problem = ""
        if not has_driver:
            self.problem = "there is no NVIDIA driver"
        elif not (library := _library()):
            self.problem = (
                "CUPTI was not found (it is in the package nvidia-cuda-cupti-cu12 for CUDA 12, "
                "and in nvidia-cuda-cupti for CUDA 13)"
            )
        elif status := library.cuptiSubscribe(ctypes.byref(self._handle), self._callback, None):
            self.problem = (
                f"CUPTI refused us (error {status}): another profiler has probably taken it"
            )
        else:
            self._enable(library)

    def _enable(self, library: Any) -> None:
        name = ctypes.c_char_p()
        for number in range(1, _MAX_CALLS):
            if library.cuptiGetCallbackName(_DRIVER_API, number, ctypes.byref(name)):
                continue
            prefixes = list(filter((name.value or b"").startswith, _CALLS))
            if prefixes and not library.cuptiEnableCallback(1, self._handle, _DRIVER_API, number):
                self._meanings[number] = _CALLS[prefixes[0]]

    def _called(self, _data: int, _domain: int, number: int, call: Any) -> None:
        try:
            if call[0].site == _ON_EXIT and not call[0].status[0]:
                self._note(*self._meanings[number], call[0])
        except KeyboardInterrupt:  # ctypes would swallow it
            _thread.interrupt_main()

    def _note(self, what: str, size_at: int, call: Any) -> None:
        parameters = call.parameters
        if what == "free":
            self._unfreed.pop(parameters[0], None)
            return
        frame = sys._getframe(1).f_back
        is_copy = what.endswith("load")
        if not is_copy and frame and (hot.pending() < 0 or is_ours(frame.f_code.co_filename)):
            return  # a pool of CuPy's is growing, and that is recorded already
        size, key = parameters[size_at], (what, tuple(walk(frame)))
        if b"Pitch" in call.name:
            size = ctypes.c_size_t.from_address(parameters[1]).value * parameters[3]
        total = self._totals.setdefault(key, [0, 0])
        total[0], total[1] = total[0] + 1, total[1] + size
        if not is_copy:
            self._unfreed[ctypes.c_size_t.from_address(parameters[0]).value] = (key, size)

    def finish(self, record: Record, span: Span) -> None:
        _library().cuptiUnsubscribe(self._handle)
        unfreed: dict[object, list[int]] = {}
        for key, size in self._unfreed.values():
            unfreed.setdefault(key, []).append(size)
        with record.lock:
            span.native = [
                Native(what, record.stacks.intern(list(calls)), count, size, tuple(left))
                for (what, calls), (count, size) in self._totals.items()
                for left in [unfreed.get((what, calls), ())]
            ]
