"""Makes a block from any of CuPy's allocators able to carry the recorder's tag."""

import functools
import sys
from typing import Any

from ..core.recorder import TAG

_ROUNDING = 512


def pointer_for(memory: Any, pointer: Any, size: int) -> Any:
    """Returns a pointer to the same block, whose memory object takes attributes.

    Returns None for an empty block, and for a piece of an arena that counts already. `memory` is
    `cupy.cuda.memory`.
    """
    mem, alone = pointer.mem, memory.MemoryPointer(memory.BaseMemory(), 0)
    unshared = alone.mem  # shows how many references a block has that only its pointer holds
    is_shared = sys.getrefcount(mem) > sys.getrefcount(unshared)
    if not mem.size:
        return None
    if is_shared and (hasattr(mem, TAG) or mem.size >= size + _ROUNDING or pointer.ptr != mem.ptr):
        if hasattr(mem, TAG) or isinstance(mem, memory.PooledMemory):
            return None
        return memory.MemoryPointer(_standing_for(memory, pointer, pointer.ptr, size), 0)
    if hasattr(mem, "__dict__") and (not is_shared or isinstance(mem, memory.PooledMemory)):
        return pointer
    if isinstance(mem, memory.ManagedMemory) and not is_shared:  # code may ask for this very type
        twin = _with_attributes(memory.ManagedMemory)(0)
        twin.ptr, twin.size, mem.ptr = mem.ptr, mem.size, 0
    else:
        twin = _standing_for(memory, pointer, mem.ptr, mem.size)
    return memory.MemoryPointer(twin, pointer.ptr - twin.ptr)


def _standing_for(memory: Any, pointer: Any, address: int, size: int) -> Any:
    """Returns a memory object that keeps `pointer` alive, and forwards `prefetch` and the like."""
    mem = pointer.mem
    # Code that works with RMM looks for its buffer in `_owner`.
    owner = mem._owner if type(mem) is memory.UnownedMemory else mem
    twin = _with_attributes(memory.UnownedMemory)(address, size, owner, mem.device_id)
    twin._original = pointer
    return twin


def _from_the_original(twin: Any, name: str) -> Any:
    if "_original" not in vars(twin):
        raise AttributeError(name)
    return getattr(twin._original.mem, name)


@functools.cache
def _with_attributes(base: type) -> Any:
    members = {"__module__": base.__module__, "__getattr__": _from_the_original}
    return type(base.__name__, (base,), members)
