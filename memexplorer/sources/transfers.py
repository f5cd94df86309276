"""Copies between host and device, implicit ones included."""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from types import BuiltinMethodType, FrameType, MethodType
from typing import Any

import numpy as np

from ..core import events as ev
from ..core import spaces as sp
from ..core.recorder import hot
from . import arrays
from .patches import Patches


def _is_pinned(array: Any) -> bool:
    return "Pinned" in type(arrays.owner(array)).__name__


def _is_for_display(frame: FrameType) -> bool:
    """Whether IPython is printing an array: a download that no pinned buffer would help."""
    return frame.f_globals.get("__name__") in ("IPython.lib.pretty", "IPython.core.formatters")


class Transfers:
    """Records CuPy's uploads and downloads.

    `float(x)`, `if x:` and `asnumpy` all go through `get`. An upload stages its data in a pinned
    buffer of exactly its size, unless it is pinned already or goes through `set`.
    """

    def __init__(self, cupy: Any, *, is_fresh: bool) -> None:
        self._cupy, self._patches = cupy, Patches()
        self._set_allocator = cupy.cuda.pinned_memory.set_pinned_memory_allocator
        self._is_fresh, self.is_staging = is_fresh, False
        self._allocator: Any = None  # CuPy has no way to ask for its pinned allocator

    def _note(self, kind: int, array: Any, host: Any) -> None:
        pinned = ev.FROM_PINNED if _is_pinned(host) else 0
        hot.note(kind, sp.CUDA + array.data.device_id, 0, array.nbytes, pinned)

    def _allocator_in_use(self) -> Any:
        """Finds CuPy's pinned allocator: a pool's bound `malloc` exists only while it is held."""
        if self._is_fresh:
            self._is_fresh = False
            return self._cupy.get_default_pinned_memory_pool().malloc
        if self._allocator is not None and sys.getrefcount(self._allocator) > 2:
            return self._allocator
        kind = self._cupy.cuda.PinnedMemoryPool
        methods = arrays.instances(MethodType, BuiltinMethodType)
        found = [m for m in methods if type(m.__self__) is kind and m is not self._allocator]
        return found[0] if len(found) == 1 else None

    def _staging(self, allocator: Callable[[int], Any] | None = None) -> None:
        inner = self._allocator = allocator or self._cupy.cuda.pinned_memory._malloc

        def allocate(size: int) -> Any:
            pointer = inner(size)
            with suppress(Exception):
                if "alloc_pinned_memory" not in sys._getframe(1).f_code.co_names:
                    hot.note(ev.UPLOAD, sp.CUDA + self._cupy.cuda.runtime.getDevice(), 0, size, 0)
            return pointer

        self._set_allocator(allocate)
        self.is_staging = True

    def attach(self) -> None:
        cupy, self.is_staging = self._cupy, False
        get, put, array = cupy.ndarray.get, cupy.ndarray.set, cupy._core.array

        @functools.wraps(get)
        def download(source: Any, *args: Any, **kwargs: Any) -> Any:
            result = get(source, *args, **kwargs)
            with suppress(Exception):
                if not _is_for_display(sys._getframe(1)):
                    self._note(ev.DOWNLOAD, source, result)
            return result

        @functools.wraps(put)
        def upload(target: Any, arr: Any, *args: Any, **kwargs: Any) -> None:
            put(target, arr, *args, **kwargs)
            with suppress(Exception):
                self._note(ev.UPLOAD, target, arr)

        @functools.wraps(array)
        def convert(obj: Any, *args: Any, **kwargs: Any) -> Any:
            result = array(obj, *args, **kwargs)
            if type(obj) is np.ndarray and obj.flags.forc:
                with suppress(Exception):
                    if obj.dtype == result.dtype and _is_pinned(obj):  # so it was not staged
                        self._note(ev.UPLOAD, result, obj)
            return result

        self._patches.set(cupy.ndarray, "get", download)
        self._patches.set(cupy.ndarray, "set", upload)
        self._patches.set(cupy._core, "array", convert)
        for module in (cupy.cuda, cupy.cuda.pinned_memory):
            self._patches.set(module, "set_pinned_memory_allocator", self._staging)
        if allocator := self._allocator_in_use():
            self._staging(allocator)

    def detach(self) -> None:
        self._patches.undo()
        if self.is_staging:
            self._set_allocator(self._allocator)
