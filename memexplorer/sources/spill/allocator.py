"""The allocator that stands in for CuPy's pool while spilling is on."""

import contextlib
import gc
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...core.faults import shielded
from ...core.recorder import uninterrupted
from ...core.sizes import MIB
from ..chunks import device_pools, free_chunks
from ..patches import Patches
from . import uses
from .guards import Guards
from .heat import Use
from .ranges import SLAB, Range
from .share import Listener, Share
from .stock import Allowance, Stock, started
from .vmm import GRAIN, DriverError, NoRoomError, Vmm

_ROUNDING = 512  # CuPy rounds each request up to a multiple of this
_PER_THREAD = 2  # CUDA's handle for the default stream of the calling thread
_TIDY_SECONDS = 0.5
# Until the card is full, blocks up to this size get the speed of CuPy's own pool.
_MOST_POOLED = 32 * MIB


class _NoSlabError(Exception):
    """The pool of smaller blocks has nothing to cut a block from."""


class Spill:
    """The spilling allocator. It is called like a pool's `malloc`, and passes for that.

    The pool keeps its limit and its older blocks. Large blocks get a range each. Smaller ones come
    from a second pool, whose segments are ranges.
    """

    def __init__(self, cupy: Any) -> None:
        self.cupy, self._memory = cupy, cupy.cuda.memory
        self.__self__: Any = None  # the pool
        self.is_on = self.is_wanted = False  # another allocator turns it off for a while
        self.shares: dict[int, Share] = {}
        self.listener: Listener | None = None
        self.smaller = self._memory.MemoryPool(self._segment)
        self._pooled = 0  # a block under this size comes from `smaller`; 0 until it is worked out
        # Like the pool's own blocks, one of these can tell which pool counts it.
        members = {"__module__": self._memory.__name__, "identity": "Memory"}
        members["pool"] = lambda block: self.shares[block.device_id]
        self.block = type("PooledMemory", (self._memory.BaseMemory,), members)
        self._lock, self.allowance = threading.RLock(), Allowance()
        self.guards = Guards(cupy, self._lock, self._note_sharing, self._reap)
        self._watching, self._is_busy = Patches(), False
        self._tidier: threading.Thread | None = None
        self._statement = (0, 0, set[Range]())  # its code's id, its first tick, and what it ignores

    @contextlib.contextmanager
    def _working(self, share: Share) -> Iterator[None]:
        """Locks the allocator, and keeps Ctrl-C and the collector's finalizers from cutting in."""
        with uninterrupted(), self._lock, share.vmm.driver.beside_a_capture():
            collects, was_busy, self._is_busy = gc.isenabled(), self._is_busy, True
            gc.disable()
            try:
                self.cupy.cuda.runtime.setDevice(share.vmm.device)  # a new thread has no context
                yield
            finally:
                self._is_busy = was_busy
                if collects:
                    gc.enable()
                share.ranges.release_spares()

    def share(self) -> Share:
        """Returns the current device's share, making it on first use."""
        if (device := self.cupy.cuda.runtime.getDevice()) not in self.shares:
            with self._lock:
                self.smaller.set_limit(0)  # whatever the environment says
                self.__self__.get_limit()  # it makes the pools of the devices
                vmm, pools = Vmm(device), (self.__self__, self.smaller)
                older, smaller = (device_pools(pool)[device] for pool in pools)
                share = Share(vmm, Stock(vmm, self.allowance, self._lock), older, smaller, self)
                self.shares.setdefault(device, share)
        return self.shares[device]

    def __call__(self, size: int) -> Any:
        if size >= self._pooled:
            share = self.share()
            if not self.is_on:
                return self._within_the_limit(share, size)
            if not self._pooled:
                self._pooled = min(max(share.capacity() // 64, GRAIN), _MOST_POOLED)
            if size >= self._pooled:
                return self._large(share, -(-size // _ROUNDING) * _ROUNDING)
        while True:
            try:
                return self.smaller.malloc(size)
            except _NoSlabError:
                pass
            # It is freed at once, so the pool has it to cut from.
            self.smaller.malloc(-(-size * (4 if size < SLAB // 4 else 1) // GRAIN) * GRAIN)

    def _segment(self, size: int) -> Any:
        """Allocates a segment for the pool of smaller blocks. Only whole pages are given."""
        if size % GRAIN:
            raise _NoSlabError
        return self._ranged(share := self.share(), size, None, share.heat.begin(None, size), False)

    def _large(self, share: Share, size: int) -> Any:
        stream: object = self.cupy.cuda.get_current_stream().ptr or 1
        if stream == _PER_THREAD:
            stream = (stream, threading.get_ident())
        site, operands = None, None
        if self._watching.are_made:
            site, operands = uses.request(self.cupy.ndarray)
            for array in operands or ():
                self._touch(array, array.nbytes * uses.HEAVY)
        if share.older.free_bytes() >= size and self._is_stuck(share, size, stream):
            return self.__self__.malloc(size)
        use = share.heat.begin(site and (site, size), size)
        return self._ranged(share, size, stream, use, operands is not None)

    @staticmethod
    def _is_stuck(share: Share, size: int, stream: object) -> bool:
        """Whether a request fits in a chunk that the older pool can reuse but cannot release."""
        chunks = (c for c in free_chunks(share.older) if (c.stream or 1) == stream and not c.whole)
        return any(chunk.size >= size for chunk in chunks)

    def _ranged(self, share: Share, size: int, stream: object, use: Use, is_heavy: bool) -> Any:
        memory = self.block()
        memory.size, memory.device_id = size, share.vmm.device
        with uninterrupted(), self._lock:
            if share.reuse(memory, stream, use, is_heavy=is_heavy):
                return self._memory.MemoryPointer(memory, 0)
        for is_last in (False, True):
            if is_last:
                gc.collect()
                self.tidy()  # other devices may have spare pages
                use.habit = None
            with contextlib.suppress(NoRoomError), self._working(share):
                share.take(memory, stream, use, is_heavy=is_heavy)
                return self._memory.MemoryPointer(memory, 0)
        raise self._out_of_memory(share, size)

    def _out_of_memory(self, share: Share, size: int) -> Any:
        total = sum(pool.total_bytes() for pool in (share, share.older, share.smaller))
        return self._memory.OutOfMemoryError(size, total, share.older.get_limit())

    def _within_the_limit(self, share: Share, size: int) -> Any:
        """Allocates from the pool while spilling is off, counting our ranges against its limit."""
        for attempt in range(3):
            pointer = self.__self__.malloc(size)
            if share.ranges.on_card <= share.under_the_limit():
                return pointer
            del pointer
            if attempt == 1:
                gc.collect()
            self.tidy()
            self.__self__.free_all_blocks()
        raise self._out_of_memory(share, size)

    def _range_of(self, array: Any) -> tuple[Share, Range] | None:
        data = array.data
        share = self.shares.get(data.device_id)
        return (share, found) if share and (found := share.ledger.find(data.ptr)) else None

    def _note_sharing(self, array: Any) -> None:
        if where := self._range_of(array):
            where[1].is_shared = True

    def _reap(self) -> None:
        for share in self.shares.values():
            share.reap()

    def _touch(self, array: Any, worth: float) -> None:
        if self._is_busy or not (where := self._range_of(array)):
            return
        share, found = where
        is_wanted = share.touch(found, min(worth / found.size, uses.HEAVY))
        if is_wanted and self.cupy.cuda.runtime.getDevice() == share.vmm.device:
            with shielded("bringing a block back"), self._working(share):
                share.bring_back(found)

    def tighten(self) -> None:
        """Starts to watch which blocks are used and where, since the card is full."""
        if self.is_on and not self._watching.are_made:
            self._pooled = min(max(self.share().capacity() // 512, GRAIN), SLAB // 4)
            uses.watch(self.cupy, self._watching, self._touch)

    def _relax(self) -> None:
        self._pooled = 0
        self._watching.undo()

    def unmentioned(self, share: Share) -> set[Range]:
        """The ranges that the running cell is done with, as far as its text tells."""
        if not (frame := uses.running_statement()):
            return set()
        if self._statement[0] != (key := hash((id(frame.f_code), frame.f_code.co_filename))):
            places = filter(None, map(self._range_of, uses.unmentioned(frame, self.cupy.ndarray)))
            self._statement = (key, share.heat.now, {found for _, found in places})
        _, first_tick, ranges = self._statement
        return {found for found in ranges if found.use.last <= first_tick}

    def start(self, pool: Any) -> None:
        with self._lock:
            self.guards.install()
            self.__self__, self.is_on = pool, True
            for device, share in self.shares.items():
                pool.get_limit()  # it makes the pools of the devices
                share.older = device_pools(pool)[device]
            self._relax()

    def stop(self) -> None:
        """Stops spilling. Blocks stay valid, and a thread gives their pages back once they die."""
        with self._lock:
            self.is_on = False
            self._relax()
            self.tidy()
            if not (self.is_empty or self._tidier):
                self._tidier = started(self._tidy_up)

    def _tidy_up(self) -> None:
        while True:
            time.sleep(_TIDY_SECONDS)
            with self._lock:
                if not self.is_on:
                    with shielded("giving pages back"):
                        self.tidy()
                if self.is_on or self.is_empty:
                    self._tidier = None
                    return

    def _each_share(self, step: Callable[[Share], None]) -> None:
        errors = (DriverError, self.cupy.cuda.runtime.CUDARuntimeError)
        for device, share in list(self.shares.items()):
            # A card in an error state answers nothing.
            with contextlib.suppress(*errors), self.cupy.cuda.Device(device), self._working(share):
                step(share)

    def settle(self) -> None:
        """Settles every device. Call it between two cells, or after a change of the limit."""
        self._each_share(Share.settle)
        if not any(share.ledger.spilled for share in self.shares.values()):
            self._relax()

    def stock_up(self) -> None:
        if self.__self__.get_limit():
            with self._lock:
                self.share().stock_up()

    def tidy(self, *, is_asked: bool = False, keeps_stock: bool = False) -> None:
        """Gives back what is cached, on the card and on the host."""

        def free(share: Share) -> None:
            share.free_cache(is_asked=is_asked)
            if not keeps_stock:
                share.stock.give_back([])

        self._each_share(free)
        if not self.is_on and self.is_empty:
            self.guards.patches.undo()

    @property
    def is_empty(self) -> bool:
        return all(share.is_empty for share in self.shares.values())
