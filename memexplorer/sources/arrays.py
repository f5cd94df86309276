"""Finds an array's block, without running any of the user's code."""

import ctypes
import functools
import inspect
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from itertools import compress
from types import FrameType
from typing import Any

import numpy as np

from ..core.names import Changes, NamedArray, Names
from ..core.recorder import TAG, hot


def instances(*types: type) -> list[Any]:
    """Every object of exactly these classes. It looks at the whole heap."""
    heap, wanted = hot.heap(), set(types)
    return list(compress(heap, map(wanted.__contains__, map(type, heap))))


def cupy_array_type() -> Any:
    return getattr(sys.modules.get("cupy"), "ndarray", ())


def array_base(kind: type) -> Any:
    """NumPy's or CuPy's own array class, if `kind` is one or derives from one."""
    if issubclass(kind, np.ndarray):
        return np.ndarray
    return cupy if issubclass(kind, cupy := cupy_array_type()) else None


def field(array: Any, name: str) -> Any:
    """An attribute as the library's class defines it, whatever a subclass made of it."""
    if type(array) is np.ndarray or type(array) is cupy_array_type():
        return getattr(array, name)
    return getattr(array_base(type(array)), name).__get__(array)


def tagged_serial(mem: Any) -> int:
    tag = getattr(mem, TAG, None)
    return -1 if tag is None else int(tag.serial)


def owner(array: Any) -> Any:
    """What holds the data: CuPy's memory object, or the end of NumPy's chain of bases."""
    if not issubclass(type(array), np.ndarray):
        return getattr(field(array, "data"), "mem", None)  # another thread may be making it
    while True:
        if type(array) is memoryview:
            array = array.obj
        elif issubclass(type(array), np.ndarray) and (base := field(array, "base")) is not None:
            array = base
        elif type(array).__name__ == "PinnedMemoryPointer":
            return array.mem
        else:
            return array


def serial_of(array: Any) -> int:
    """Returns the serial of an array's block: 0 for a small host block, negative if unrecorded."""
    if type(array) is np.ndarray and array.base is None:
        return hot.host_serial(array)
    holder = owner(array)
    if issubclass(type(holder), np.ndarray):
        return hot.host_serial(holder)
    return tagged_serial(holder) if type(holder).__module__.startswith(("cupy", "numba")) else -1


@functools.lru_cache(256)
def dtype_name(dtype: Any) -> str:
    return str(dtype)[:60]


def describe(array: Any) -> NamedArray:
    dtype = dtype_name(field(array, "dtype"))
    return NamedArray(serial_of(array), field(array, "shape"), dtype, field(array, "nbytes"))


class NamedArrays:
    """Follows the variables that are recorded arrays, at a cost only for those that change."""

    def __init__(self) -> None:
        self._names, self._prints = Names(), dict[str, int]()

    def read(self, variables: dict[str, Any], hidden: Mapping[str, Any]) -> Names:
        """Returns the variables that are recorded arrays, except the shell's own in `hidden`."""
        names, prints = self._names, self._prints
        self._names, self._prints = Names(), {}  # after a fault, the next reading starts afresh
        changed, count = hot.changed_arrays(variables, prints, cupy_array_type() or np.ndarray)
        changes: Changes = {}
        if count < len(prints):
            kinds = list(map(type, map(variables.get, prints)))
            others = {kind for kind in set(kinds) if not array_base(kind)}
            for name in list(compress(prints, map(others.__contains__, kinds))):
                changes[name] = None
                del prints[name]
        for name, value in changed.items():
            array = None if hidden.get(name) is value else describe(value)
            changes[name] = array if array and array.serial > 0 else None
        self._names, self._prints = names.updated(changes), prints
        return self._names


def local_variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's variables that leaves no trace in the frame.

    Before Python 3.13, reading `f_locals` stores a snapshot on the frame, which would keep arrays
    alive after the function has dropped them. On 3.11 we can only empty that snapshot, and not
    under a debugger or profiler, which would write the gaps back into the variables.
    """
    code = frame.f_code
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    if not is_function(frame) or sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    if sys.version_info >= (3, 12):
        copy = {}
        for name in names:
            with suppress(NameError):
                copy[name] = _variable_reader()(frame, name)
        return copy
    snapshot = frame.f_locals
    copy = dict(snapshot)
    is_watched = frame.f_trace or sys.getprofile() or threading.getprofile()
    if sys.getrefcount(snapshot) <= 3 and not is_watched:
        for name in names:
            snapshot.pop(name, None)
    return copy


def is_function(frame: FrameType) -> bool:
    """Whether a frame is a function's, and not that of a module, a cell or a class body."""
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


@functools.cache
def _variable_reader() -> Any:
    return ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("PyFrame_GetVar", ctypes.pythonapi))
