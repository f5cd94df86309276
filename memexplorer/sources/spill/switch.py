"""Puts the process's one spilling allocator in the pool's place, and takes it out again."""

import gc
import sys
from typing import Any

from ..driver import Driver
from ..patches import Patches
from .allocator import Spill
from .default_pool import DefaultPool
from .share import Listener
from .stock import Allowance
from .vmm import HAS_VMM

_spill: Spill | None = None  # it outlives a recording, as its blocks may
_patches = Patches()


def current() -> Spill | None:
    return _spill


def host_room() -> int:
    """How many more bytes can be spilled."""
    if not _spill:
        return Allowance().room()
    return _spill.allowance.room() + sum(s.stock.spare.bytes for s in _spill.shares.values())


def spilled_bytes() -> int:
    return sum(share.spilled_bytes() for share in _spill.shares.values()) if _spill else 0


def on_host(device: int, address: int, size: int) -> int:
    """How many of these bytes are spilled."""
    share = _spill.shares.get(device) if _spill else None
    return share.on_host(address, size) if share else 0


def lacks_host_pages() -> bool:
    """Whether a device's driver cannot map host pages. False until spilling has been used."""
    return bool(_spill and not all(share.vmm.has_host_pages for share in _spill.shares.values()))


def capacity(device: int) -> int:
    """The bytes that a device's card was last known to have for CuPy's arrays."""
    share = _spill.shares.get(device) if _spill else None
    return share.ceiling + int(share.older.total_bytes()) if share else 0


def default_pool(cupy: Any) -> Any:
    """Returns CuPy's real default pool, even while ours stands in for it."""
    pool = cupy.get_default_memory_pool()
    return pool.pool if isinstance(pool, DefaultPool) else pool


def _allocator(cupy: Any) -> Any:
    allocator = cupy.cuda.get_allocator()
    return getattr(allocator, "inner", allocator)  # the recorder stands in front


def is_on() -> bool:
    return bool(_spill and _spill.is_on and _allocator(_spill.cupy) is _spill)


def _pool_behind(cupy: Any, allocator: Any) -> Any:
    memory, pool = cupy.cuda.memory, getattr(allocator, "__self__", None)
    is_pool = type(pool) is memory.MemoryPool
    return pool if is_pool and any(x is memory._malloc for x in gc.get_referents(pool)) else None


def plain_pool(cupy: Any) -> Any:
    """The pool in use, if it takes its memory from the driver as the default one does."""
    is_local = cupy.cuda.memory._get_thread_local_allocator() is not None
    return None if is_local else _pool_behind(cupy, _allocator(cupy))


def has_virtual_memory(cupy: Any) -> bool:
    runtime = cupy.cuda.runtime
    return Driver().present and bool(runtime.deviceGetAttribute(HAS_VMM, runtime.getDevice()))


def _start(spill: Spill, pool: Any) -> None:
    spill.start(pool)
    _patches.undo()
    if pool is spill.cupy.get_default_memory_pool():
        standing_in = DefaultPool(pool, spill)
        _patches.set(spill.cupy, "get_default_memory_pool", lambda: standing_in)


def _stop(spill: Spill) -> None:
    _patches.undo()
    spill.stop()


def turn_on(cupy: Any, listener: Listener) -> None:
    global _spill
    _spill = _spill or Spill(cupy)
    _spill.listener, _spill.is_wanted = listener, True
    _start(_spill, plain_pool(cupy))
    cupy.cuda.set_allocator(_spill)


def turn_off() -> None:
    if _spill:
        _spill.is_wanted = False
    if _spill and _spill.is_on:
        _spill.settle()
        _stop(_spill)
        settle()


def stock_up() -> None:
    """Has host pages fetched while the user is still typing, or the imports are running."""
    if _spill and is_on():
        _spill.stock_up()


def follow(allocator: Any) -> Any:
    """What to set in place of the allocator that the program asks for."""
    if not (_spill and _spill.is_wanted) or (allocator is _spill and _spill.is_on):
        return allocator
    if pool := _pool_behind(_spill.cupy, allocator):
        _start(_spill, pool)
        return _spill
    if _spill.is_on:
        _stop(_spill)
        print("memexplorer: spilling is off until a plain pool is in use again.", file=sys.stderr)
    return allocator


def settle() -> None:
    """Brings the allocator and its blocks in line with the limit, as between two cells."""
    if not _spill or _spill.__self__ is None:
        return
    cuda, is_its_pool = _spill.cupy.cuda, plain_pool(_spill.cupy) is _spill.__self__
    if _spill.is_on:
        if not (is_on() or cuda.memory._get_thread_local_allocator()):  # it was set behind our back
            cuda.set_allocator(follow(_allocator(_spill.cupy)))
        _spill.settle()
        return
    _spill.tidy()
    # Its blocks on the card count against a limit, which the pool alone would not know.
    counts = any(s.ranges.on_card and s.older.get_limit() for s in _spill.shares.values())
    if is_its_pool and counts != (_allocator(_spill.cupy) is _spill):
        cuda.set_allocator(_spill if counts else _spill.__self__.malloc)


def leave() -> None:
    """Stops spilling as the recording ends. Blocks on the host stay valid until they die."""
    if _spill:
        _spill.listener, _spill.is_wanted = None, False
        _stop(_spill)
        if _allocator(_spill.cupy) is _spill and plain_pool(_spill.cupy):
            _spill.cupy.cuda.set_allocator(_spill.__self__.malloc)
