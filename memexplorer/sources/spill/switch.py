"""Puts the process's one spilling allocator in the pool's place, and takes it out again."""

import gc
from typing import Any

from .allocator import Spill
from .share import Listener
from .stock import Allowance

_spill: Spill | None = None  # it outlives a recording, as its blocks may


def current() -> Spill | None:
    return _spill


def host_room() -> int:
    """How many more bytes can be spilled."""
    if not _spill:
        return Allowance().room()
    return _spill.allowance.room() + sum(s.stock.spare_bytes for s in _spill.shares.values())


def spilled_bytes() -> int:
    return sum(share.spilled_bytes() for share in _spill.shares.values()) if _spill else 0


def capacity(device: int) -> int:
    """The bytes that a device's share may have on the card, with the pool's older blocks."""
    share = _spill.shares.get(device) if _spill else None
    return share.capacity() + int(share.older.total_bytes()) if share else 0


def _allocator(cupy: Any) -> Any:
    allocator = cupy.cuda.get_allocator()
    return getattr(allocator, "inner", allocator)  # the recorder stands in front


def is_on() -> bool:
    return bool(_spill and _spill.is_on and _allocator(_spill.cupy) is _spill)


def plain_pool(cupy: Any) -> Any:
    """The pool in use, if it takes its memory from the driver as the default one does."""
    memory, allocator = cupy.cuda.memory, _allocator(cupy)
    pool = getattr(allocator, "__self__", None)
    is_plain = type(pool) is memory.MemoryPool and any(
        part is memory._malloc for part in gc.get_referents(pool)
    )
    return pool if is_plain and memory._get_thread_local_allocator() is None else None


def turn_on(cupy: Any, listener: Listener) -> None:
    global _spill
    _spill = _spill or Spill(cupy)
    _spill.listener = listener
    _spill.start(plain_pool(cupy))
    cupy.cuda.set_allocator(_spill)


def turn_off() -> None:
    if _spill and _spill.is_on:
        _spill.settle()
        _spill.stop()
        settle()


def settle() -> None:
    """Between two cells, and after a change of the limit."""
    if not _spill or _spill.__self__ is None:
        return
    cuda, is_its_pool = _spill.cupy.cuda, plain_pool(_spill.cupy) is _spill.__self__
    if _spill.is_on:
        _spill.settle()
        return
    _spill.tidy()
    # Its blocks on the card count against a limit, which the pool alone would not know.
    counts = any(s.ranges.on_card and s.older.get_limit() for s in _spill.shares.values())
    if is_its_pool and counts != (_allocator(_spill.cupy) is _spill):
        cuda.set_allocator(_spill if counts else _spill.__self__.malloc)


def leave() -> None:
    """The recording ends. Blocks on the host stay valid until they die."""
    if _spill:
        _spill.listener = None
        _spill.stop()
        if _allocator(_spill.cupy) is _spill and plain_pool(_spill.cupy):
            _spill.cupy.cuda.set_allocator(_spill.__self__.malloc)
