"""Pinned host memory. Its pool has no counters, so we watch the two classes that it hands out."""

import weakref
from typing import Any

from ..core import events as ev
from ..core import spaces as sp
from ..core.faults import shielded
from ..core.recorder import TAG, hot
from .arrays import instances, tagged_serial
from .patches import Patches


class Pinned:
    """Records CuPy's pinned blocks, and knows the buffers and pools behind them."""

    def __init__(self, cupy: Any) -> None:
        module = cupy.cuda.pinned_memory
        self._raw, self._pooled = module.PinnedMemory, module.PooledPinnedMemory
        self._patches = Patches()
        self._buffers: weakref.WeakSet[Any] = weakref.WeakSet()  # what the driver has pinned
        self.pools: weakref.WeakSet[Any] = weakref.WeakSet([cupy.get_default_pinned_memory_pool()])

    def attach(self) -> None:
        init_raw, init_pooled = self._raw.__init__, self._pooled.__init__

        def raw(buffer: Any, *args: Any, **kwargs: Any) -> None:
            init_raw(buffer, *args, **kwargs)
            with shielded("recording pinned memory"):
                self._buffers.add(buffer)
                _tag(buffer, ev.ALLOC)

        def pooled(block: Any, mem: Any, pool: Any) -> None:
            init_pooled(block, mem, pool)
            with shielded("recording pinned memory"):
                self.pools.add(pool())
                if TAG in vars(mem):  # a new buffer: from here on it is live only while lent out
                    setattr(block, TAG, vars(mem).pop(TAG))
                else:
                    _tag(block, ev.ALLOC)

        self._patches.set(self._raw, "__init__", raw)
        self._patches.set(self._pooled, "__init__", pooled)

    def detach(self) -> None:
        self._patches.undo()

    def adopt(self, first_serial: int) -> None:
        for block in instances(self._raw, self._pooled):
            if type(block) is self._raw:
                self._buffers.add(block)
            elif tagged_serial(block) < first_serial:
                _tag(block, ev.ADOPT)

    def reserved(self) -> int:
        """Live and cached bytes together."""
        while True:
            try:
                return sum(buffer.size for buffer in self._buffers)
            except RuntimeError:  # another thread pinned a buffer meanwhile
                continue


def _tag(block: Any, kind: int) -> None:
    if block.size and (tag := hot.tag(kind, sp.PINNED, block.ptr, block.size, 0)):
        setattr(block, TAG, tag)
