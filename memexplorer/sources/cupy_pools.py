"""CuPy's device memory: a recorder in front of whichever allocator is in use."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ..core import events as ev
from ..core import spaces as sp
from ..core.faults import shielded
from ..core.observations import AllocatorState, Chunk
from ..core.recorder import TAG, hot
from . import taggable
from .arrays import instances, tagged_serial
from .chunks import device_pools, free_chunks
from .patches import Patches
from .spill import switch
from .spill.share import Share


class RecordingAllocator(hot.Allocator):
    """Records a CuPy allocator's blocks, and looks like that allocator, `__self__` included."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.inner == unwrapped(other))

    def __hash__(self) -> int:
        return hash(self.inner)

    def __repr__(self) -> str:
        return repr(self.inner)

    def __reduce__(self) -> tuple[Any, ...]:
        return unwrapped, (self.inner,)


def unwrapped(allocator: Any) -> Any:
    return allocator.inner if isinstance(allocator, RecordingAllocator) else allocator


class CupyPools:
    """Follows CuPy's allocators and pools. `is_lent` tells memory that another library counts."""

    def __init__(self, cupy: Any, is_lent: Callable[[int], bool]) -> None:
        self._is_lent = is_lent
        self.cupy, self._memory = cupy, cupy.cuda.memory
        self._patches = Patches()
        self._set_allocator = self._memory.set_allocator
        self._set_local = self._memory._set_thread_local_allocator
        # Only weak references to pools that hold memory: dropping a pool must still release it.
        self._pools: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._unused: list[Any] = [switch.default_pool(cupy)]
        self._pools_met = 0
        self._orphans: list[int] = []
        self.attached = False
        self.uses_async = False
        self.only_pools = True  # whether every allocator so far has counters

    def attach(self) -> None:
        address, size, device = 0x1111111, 0x2222222, 0x3333333
        mem = self._memory.BaseMemory()
        mem.ptr, mem.size, mem.device_id = address, size, device
        exports = sys.modules["cupy_backends.cuda.stream"].__pyx_capi__
        streams = (exports["get_current_stream_ptr"], self.cupy.cuda.get_current_stream)
        hot.learn_cupy(self._memory.MemoryPointer(mem, 0), mem, address, size, device, *streams)
        self.attached = True
        for module in (self._memory, self.cupy.cuda):
            self._patches.set(module, "set_allocator", self._wrapping(self._set_allocator))
        self._patches.set(
            self._memory, "_set_thread_local_allocator", self._wrapping(self._set_local)
        )
        self.refresh()

    def detach(self) -> None:
        self.attached = False
        self._patches.undo()
        self.refresh()

    def refresh(self) -> None:
        """Get in front of the allocators in use, even if they were set behind our back."""
        local = self._memory._get_thread_local_allocator()
        self._set_local(None)
        try:
            self._set_allocator(self._wrap(self._memory.get_allocator()))
        finally:
            self._set_local(self._wrap(local))

    def _wrapping(self, setter: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(setter)
        def set_wrapped(allocator: Any = None) -> None:
            with shielded("following a new allocator"):
                if allocator is None and setter is self._set_allocator:
                    allocator = self._memory._malloc
                if setter is self._set_allocator:
                    allocator = switch.follow(unwrapped(allocator))
                allocator = self._wrap(allocator)
                self._learn_pools()
            setter(allocator)

        return set_wrapped

    def _wrap(self, allocator: Any) -> Any:
        if not self.attached or not callable(allocator):
            return unwrapped(allocator)
        if isinstance(allocator, RecordingAllocator) and allocator.source is self:
            return allocator
        return self.recording(unwrapped(allocator))

    def recording(self, allocator: Any, *, counted: bool = True) -> RecordingAllocator:
        """Returns `allocator` with the recorder in front. Our own pools are not `counted`."""
        pool: Any = getattr(allocator, "__self__", None)
        if type(pool) is self._memory.MemoryPool:
            wrapper = RecordingAllocator(allocator, pool.total_bytes, None)
            if counted and not any(pool is known for known in self._unused):
                self._unused.append(pool)
        else:
            wrapper = RecordingAllocator(allocator, None, functools.partial(self._prepare, []))
            self.only_pools = False
            self.uses_async |= (
                isinstance(pool, self._memory.MemoryAsyncPool)
                or allocator is self._memory.malloc_async
            )
        vars(wrapper)["source"] = self
        return wrapper

    def _prepare(self, borrows: list[bool], pointer: Any, size: int) -> Any:
        """Returns a pointer that can carry a tag, or None for a block that is not to be recorded.

        `borrows` remembers whether this allocator takes memory that another library counts.
        """
        mem = pointer.mem
        if isinstance(mem, self._memory.PooledMemory):
            self._meet(mem.pool(), mem.device_id)
        elif not borrows and mem.size:
            borrows.append(self._is_lent(pointer.ptr))
        if any(borrows):
            return None
        del mem  # it would pass for a holder of an arena
        return taggable.pointer_for(self._memory, pointer, size)

    def _meet(self, pool: Any, device: int) -> None:
        if pool is not None and pool not in self._pools and not isinstance(pool, Share):
            self._pools[pool] = sp.CUDA + device
            self._pools_met += 1

    def _learn_pools(self) -> None:
        for pool in self._unused[:]:
            if built := device_pools(pool):
                for device, part in built.items():
                    self._meet(part, device)
                if len(built) > 1 or pool is not switch.default_pool(self.cupy):
                    self._unused = [other for other in self._unused if other is not pool]

    def pools(self) -> dict[int, list[Any]]:
        """Every known pool, by space."""
        self._learn_pools()
        shares = self._shares()
        for space, share in shares.items():
            self._meet(share.smaller, sp.device_of(space))
        found: dict[int, list[Any]] = {}
        for reference in self._pools.keyrefs():
            if (pool := reference()) is not None:
                found.setdefault(self._pools[pool], []).append(pool)
        for space, share in shares.items():
            found.setdefault(space, []).append(share)
        return found

    def _shares(self) -> dict[int, Share]:
        spill = switch.current()
        return {sp.CUDA + d: share for d, share in list(spill.shares.items())} if spill else {}

    def spilled(self, space: int) -> int:
        return share.spilled_bytes() if (share := self._shares().get(space)) else 0

    def totals(self) -> dict[int, int]:
        """Live and cached bytes together, by space."""
        return {s: sum(pool.total_bytes() for pool in pools) for s, pools in self.pools().items()}

    def on_card(self, space: int) -> int:
        """Returns the pools' bytes on the card. Spilled bytes would take far longer to count."""
        pools = self.pools().get(space, ())
        return sum(p.card_bytes() if type(p) is Share else p.total_bytes() for p in pools)

    def used(self, space: int) -> int:
        return sum(pool.used_bytes() for pool in self.pools().get(space, ()))

    def _pooled_blocks(self) -> list[Any]:
        mems = {id(p.mem): p.mem for p in instances(self._memory.MemoryPointer)}.values()
        kinds = (self._memory.PooledMemory, *([spill.block] if (spill := switch.current()) else ()))
        return [mem for mem in mems if type(mem) in kinds and mem.ptr]

    def adopt(self, first_serial: int) -> None:
        """Tag the pooled blocks that were made while we were not recording."""
        for mem in self._pooled_blocks():
            self._meet(mem.pool(), mem.device_id)
            if tagged_serial(mem) < first_serial:
                space = sp.CUDA + mem.device_id
                setattr(mem, TAG, hot.tag(ev.ADOPT, space, mem.ptr, mem.size, ev.POOLED))
                self._pools_met += mem.pool() is None

    def orphans(self, *, search: bool) -> list[int]:
        """Serials of blocks that outlived their pool, so that no counter includes them."""
        if search and self._pools_met != len(self._pools):
            self._pools_met = len(self._pools)
            tags = (getattr(mem, TAG, None) for mem in self._pooled_blocks() if not mem.pool())
            self._orphans = [tag.serial for tag in tags if tag]
        return self._orphans

    def pool_in_use(self) -> Any:
        """The pool behind the current allocator, if it has one that takes a limit."""
        pool = getattr(self._memory.get_allocator(), "__self__", None)
        return pool if hasattr(pool, "set_limit") else None

    def limit(self, space: int) -> int | None:
        pool = self.pool_in_use()
        if type(pool) is not self._memory.MemoryPool:
            return None
        part = device_pools(pool).get(sp.device_of(space))
        return (part.get_limit() or None) if part else None

    def chunks(self) -> dict[int, list[Chunk]]:
        """The cached chunks of every pool, by space."""
        return {
            space: [c for pool in pools if not isinstance(pool, Share) for c in free_chunks(pool)]
            for space, pools in self.pools().items()
        }

    def allocator(self) -> AllocatorState:
        inner = unwrapped(self._memory.get_allocator())
        pool = getattr(inner, "__self__", None)
        parts = device_pools(pool).values() if type(pool) is self._memory.MemoryPool else ()
        size = sum(part.total_bytes() for part in parts)
        limit = max((part.get_limit() for part in parts), default=0)
        key = id(pool if hasattr(pool, "malloc") else inner)
        is_pool = "Pool" in type(inner if pool is None else pool).__name__
        is_other = is_pool and pool is not switch.default_pool(self.cupy)
        name = self.describe_allocator()
        return AllocatorState(key, name, size, limit or None, bool(parts), is_other)

    def releasable(self) -> int:
        """What `free_all_blocks` would return to the driver."""
        chunks = (chunk for chunks in self.chunks().values() for chunk in chunks)
        ranges = sum(share.releasable() for share in self._shares().values())
        return sum(chunk.size for chunk in chunks if chunk.whole) + ranges

    def free_all_blocks(self) -> None:
        if spill := switch.current():
            spill.tidy(is_asked=True)
        for space, pools in self.pools().items():
            for pool in (pool for pool in pools if not isinstance(pool, Share)):
                if pool.total_bytes():  # entering an unused device would make a context on it
                    with self.cupy.cuda.Device(sp.device_of(space)):
                        pool.free_all_blocks()

    def describe_allocator(self) -> str:
        allocator = unwrapped(self._memory.get_allocator())
        pool = getattr(allocator, "__self__", None)
        if pool is switch.default_pool(self.cupy):
            return "the default pool"
        if allocator is self._memory._malloc:
            return "plain cudaMalloc"
        if pool is not None and type(pool).__name__ != "module":
            return f"a {type(pool).__name__}"
        return str(getattr(allocator, "__name__", type(allocator).__name__))

    def allocator_package(self) -> str:
        allocator = unwrapped(self._memory.get_allocator())
        return str(getattr(allocator, "__module__", "")).partition(".")[0]

    def current_device(self) -> int:
        return int(self.cupy.cuda.runtime.getDevice())

    def device_count(self) -> int:
        return int(self.cupy.cuda.runtime.getDeviceCount())

    def free_and_total(self, device: int) -> tuple[int, int]:
        free, total = self.cupy.cuda.Device(device).mem_info
        return int(free), int(total)

    def synchronize(self, device: int) -> None:
        self.cupy.cuda.Device(device).synchronize()
