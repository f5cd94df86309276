"""Every allocation and copy that any library asks of the driver, through CUPTI's callbacks.

CUPTI takes one subscriber, and a profiler that starts while we hold it stays blind, so this is
on only for a cell that asks.
"""

import _thread
import ctypes
import ctypes.util
import functools
import importlib
import math
import sys
from contextlib import suppress
from typing import Any

from ..core.libraries import is_ours
from ..core.observations import Native
from ..core.record import Record
from ..core.recorder import hot
from ..core.spans import Span
from ..core.twin import walk

_DRIVER_API, _ON_EXIT = 1, 1  # CUPTI_CB_DOMAIN_DRIVER_API and CUPTI_API_EXIT
_MAX_CALLS = 1000  # CUPTI's numbers for the driver's calls are searched up to here
_HOST, _UNIFIED = 1, 4  # memory types
_HOST_LOCATIONS = (2, 3, 4)  # the values of CUmemLocationType that mean the host
# What each call does, and which of its parameters is the size. Names are matched whole, since the
# forms from before `_v2` have 32-bit fields, and those for batches have other parameters.
_CALLS = {
    name: (what, size_at)
    for what, size_at, names in (
        ("device", 1, "Alloc_v2 AllocManaged AllocAsync AllocFromPoolAsync"),
        ("pitch", 3, "AllocPitch_v2"),
        ("pinned", 1, "AllocHost_v2 HostAlloc HostAlloc_v2"),
        ("register", 1, "HostRegister HostRegister_v2"),
        ("create", 1, "Create"),
        ("free", 0, "Free_v2 FreeAsync FreeHost HostUnregister"),
        ("release", 0, "Release"),
        ("upload", 2, "cpyHtoD_v2 cpyHtoDAsync_v2"),
        ("upload", 3, "cpyHtoA_v2 cpyHtoAAsync_v2"),
        ("download", 2, "cpyDtoH_v2 cpyDtoHAsync_v2"),
        ("download", 3, "cpyAtoH_v2 cpyAtoHAsync_v2"),
        ("copy", 2, "cpy cpyAsync"),
        ("2D", 0, "cpy2D_v2 cpy2DUnaligned_v2 cpy2DAsync_v2"),
        ("3D", 0, "cpy3D_v2 cpy3DAsync_v2 cpy3DPeer cpy3DPeerAsync"),
    )
    for stem in names.split()
    for name in (f"cuMem{stem}{stream}".encode() for stream in ("", "_ptds", "_ptsz"))
}
# In words of CUDA_MEMCPY2D and CUDA_MEMCPY3D: the source's and the target's type, and the extents.
_LAYOUTS = {"2D": ((2, 9), (14, 15)), "3D": ((4, 15), (22, 23, 24))}
_DIRECTIONS = {(True, False): "upload", (False, True): "download"}
_WORDS = ctypes.POINTER(ctypes.c_size_t)


class _Call(ctypes.Structure):
    _fields_ = (
        ("site", ctypes.c_int),
        ("name", ctypes.c_char_p),
        ("parameters", _WORDS),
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


@functools.lru_cache(4096)
def _is_on_host(address: int) -> bool:
    """Whether the CPU can read an address. We ask Linux, since CUDA may hang in a callback.

    Managed memory counts as the card's. So does everything where there is no such list.
    """
    with suppress(OSError), open("/proc/self/maps", "rb") as regions:
        for region in regions:
            extent, access, rest = region.split(b" ", 2)
            start, end = extent.split(b"-")
            if address < int(end, 16):
                is_readable = address >= int(start, 16) and access.startswith(b"r")
                return is_readable and b"/dev/nvidia-uvm" not in rest
    return False


def _copied(what: str, size_at: int, parameters: Any) -> tuple[str | None, int]:
    """Returns a copy's direction and bytes. One within the host or the cards has no direction."""
    if what.endswith("load"):
        return what, parameters[size_at]
    if what == "copy":
        ends, size = [(_UNIFIED, parameters[1]), (_UNIFIED, parameters[0])], parameters[size_at]
    else:
        words, (types, extents) = ctypes.cast(parameters[0], _WORDS), _LAYOUTS[what]
        ends = [(words[at] & 0xFFFFFFFF, words[at + 2]) for at in types]  # the rest is padding
        size = math.prod(words[at] for at in extents)
    source, target = (
        _is_on_host(address & -4096) if kind == _UNIFIED else kind == _HOST
        for kind, address in ends
    )
    return _DIRECTIONS.get((source, target)), size


def _allocated(what: str, size_at: int, parameters: Any) -> tuple[str, int, int]:
    """Returns the kind of memory, the bytes and the address. A handle is given as `~handle`."""
    if what == "register":
        return "pinned", parameters[size_at], parameters[0]
    size, made = parameters[size_at], ctypes.cast(parameters[0], _WORDS)[0]
    if what == "create":
        location = ctypes.cast(parameters[2], ctypes.POINTER(ctypes.c_int))[2]
        return "pinned" if location in _HOST_LOCATIONS else "device", size, ~made
    if what == "pitch":
        return "device", size * ctypes.cast(parameters[1], _WORDS)[0], made
    return what, size, made


class DriverWatch:
    """Counts the driver's allocations and copies by stack. If it cannot, `problem` says why."""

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
        _is_on_host.cache_clear()
        name = ctypes.c_char_p()
        for number in range(1, _MAX_CALLS):
            if library.cuptiGetCallbackName(_DRIVER_API, number, ctypes.byref(name)):
                continue
            meaning = _CALLS.get(name.value or b"")
            if meaning and not library.cuptiEnableCallback(1, self._handle, _DRIVER_API, number):
                self._meanings[number] = meaning

    def _called(self, _data: int, _domain: int, number: int, call: Any) -> None:
        try:
            if call[0].site == _ON_EXIT and not call[0].status[0]:
                self._note(*self._meanings[number], call[0].parameters)
        except KeyboardInterrupt:  # ctypes would swallow it
            _thread.interrupt_main()

    def _note(self, what: str, size_at: int, parameters: Any) -> None:
        frame = sys._getframe(1).f_back
        if what in ("upload", "download", "copy", *_LAYOUTS):
            direction, size = _copied(what, size_at, parameters)
            if direction:
                self._add((direction, tuple(walk(frame))), size)
            return
        _is_on_host.cache_clear()  # an address may have changed sides
        if what in ("free", "release"):
            self._unfreed.pop(parameters[0] if what == "free" else ~parameters[0], None)
            return
        if frame and (hot.pending() < 0 or is_ours(frame.f_code.co_filename)):
            return  # a pool of CuPy's is growing, and that is recorded already
        kind, size, address = _allocated(what, size_at, parameters)
        self._add(key := (kind, tuple(walk(frame))), size)
        self._unfreed[address] = (key, size)

    def _add(self, key: tuple[str, tuple[Any, ...]], size: int) -> None:
        total = self._totals.setdefault(key, [0, 0])
        total[0], total[1] = total[0] + 1, total[1] + size

    def finish(self, record: Record, span: Span) -> None:
        _library().cuptiUnsubscribe(self._handle)
        unfreed: dict[object, list[int]] = {}
        for key, size in self._unfreed.values():
            unfreed.setdefault(key, []).append(size)
        with record.lock:
            span.observations.native = [
                Native(what, record.stacks.intern(list(calls)), count, size, tuple(left))
                for (what, calls), (count, size) in self._totals.items()
                for left in [unfreed.get((what, calls), ())]
            ]
