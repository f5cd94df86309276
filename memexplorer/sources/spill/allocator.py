"""The allocator that stands in for CuPy's pool while spilling is on."""

import contextlib
import functools
import gc
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ...core.faults import shielded
from ...core.recorder import uninterrupted
from ...core.sizes import MIB
from ..chunks import device_pools, free_chunks
from ..patches import Patches
from . import uses
from .ranges import Range
from .share import Listener, Share
from .stock import THREAD, Allowance, Stock
from .vmm import GRAIN, DriverError, NoRoomError, Vmm

_ROUNDING, _PER_THREAD = 512, 2
_TIDY_SECONDS = 0.5
# Until the card is full, blocks up to this size get the speed of CuPy's own pool.
_MOST_POOLED = 32 * MIB


class Spill:
    """It is called like the pool's `malloc`, and other libraries take it for that.

    The pool keeps its limit and its older blocks. Large blocks get a range each. Smaller ones come
    from a second pool, whose segments are ranges or slices of one.
    """

    def __init__(self, cupy: Any) -> None:
        self.cupy, self._memory = cupy, cupy.cuda.memory
        self.__self__: Any = None  # the pool
        self.is_on = False
        self.shares: dict[int, Share] = {}
        self.captured: set[object] = set()
        self.listener: Listener | None = None
        self.smaller = self._memory.MemoryPool(self._segment)
        self._pooled = 0  # the size from which a block gets a range
        # Like the pool's own blocks, one of these can tell which pool counts it.
        members = {"__module__": self._memory.__name__, "pool": lambda x: self.shares[x.device_id]}
        self.block = type("PooledMemory", (self._memory.BaseMemory,), members)
        self._slabs: dict[int, weakref.ref[Any]] = {}  # by device: the one that is being sliced
        self._capturing: dict[int, Any] = {}
        self._lock, self.allowance = threading.RLock(), Allowance()
        self._guards, self._watching, self._is_tight = Patches(), Patches(), False
        self._is_busy = False
        self._tidier: threading.Thread | None = None
        self._statement = (0, 0)  # its code's id, and the tick at which it was first seen

    @contextlib.contextmanager
    def _working(self, share: Share) -> Iterator[None]:
        """Neither Ctrl-C nor a finalizer that frees or asks for memory may cut in."""
        with uninterrupted(), self._lock, share.vmm.driver.beside_a_capture():
            collects, was_busy, self._is_busy = gc.isenabled(), self._is_busy, True
            gc.disable()
            try:
                yield
            finally:
                self._is_busy = was_busy
                if collects:
                    gc.enable()

    def share(self) -> Share:
        """That of the current device."""
        if (device := self.cupy.cuda.runtime.getDevice()) not in self.shares:
            with self._lock:
                self.cupy.cuda.runtime.memGetInfo()  # it starts the device
                self.smaller.set_limit(0)  # whatever the environment says
                self.__self__.get_limit()
                vmm, pools = Vmm(device), (self.__self__, self.smaller)
                older, smaller = (device_pools(pool)[device] for pool in pools)
                share = Share(vmm, Stock(vmm, self.allowance, self._lock), older, smaller, self)
                self.shares.setdefault(device, share)
        return self.shares[device]

    def __call__(self, size: int) -> Any:
        if size < self._pooled:
            return self.smaller.malloc(size)
        share = self.share()
        if not self.is_on:
            return self._within_the_limit(share, size)
        if not (self._is_tight or self._pooled > GRAIN):
            self._pooled = min(max(share.capacity() // 64, GRAIN + 1), _MOST_POOLED)
        if size < GRAIN:
            return self.smaller.malloc(size)
        return self._large(share, -(-size // _ROUNDING) * _ROUNDING)

    def _stream(self) -> object:
        stream = self.cupy.cuda.get_current_stream().ptr
        return (stream, threading.get_ident()) if stream == _PER_THREAD else stream or 1

    def _large(self, share: Share, size: int) -> Any:
        stream, site, operands = self._stream(), None, None
        if stream != 1 and self.cupy.cuda.get_current_stream().is_capturing():
            self.captured.add(stream)
        if self._is_tight:
            with shielded("looking at a request"):
                site, operands = uses.request(self.cupy.ndarray)
                for array in {id(array): array for array in operands or ()}.values():
                    self._touch(array, array.nbytes * uses.HEAVY)
        if stuck := self._from_the_older_pool(share, size, stream):
            return stuck
        return self._ranged(share, size, stream, site and (site, size), operands is not None)

    def _from_the_older_pool(self, share: Share, size: int, stream: object) -> Any:
        """Cached bytes beside its live blocks cannot go back to the driver, but can be used."""
        if share.older.total_bytes() - share.older.used_bytes() < size:
            return None
        chunks = (c for c in free_chunks(share.older) if (c.stream or 1) == stream and not c.whole)
        return self.__self__.malloc(size) if any(c.size >= size for c in chunks) else None

    def _ranged(self, share: Share, size: int, stream: object, site: object, heavy: bool) -> Any:
        memory = self.block()
        memory.size, memory.device_id = size, share.vmm.device
        for is_last in (False, True):
            with contextlib.suppress(NoRoomError), self._working(share):
                share.take(memory, stream, None if is_last else site, is_heavy=heavy)
                return self._memory.MemoryPointer(memory, 0)
            gc.collect()
        raise self._out_of_memory(share, size)

    def _out_of_memory(self, share: Share, size: int) -> Any:
        total = sum(pool.total_bytes() for pool in (share, share.older, share.smaller))
        return self._memory.OutOfMemoryError(size, total, share.older.get_limit())

    def _segment(self, size: int) -> Any:
        """The pool asks for exactly what it needs, so small segments are slices of a slab."""
        share, whole = self.share(), -(-4 * size // GRAIN) * GRAIN
        if self.is_capturing():
            self.captured.add(self._stream())
        if size >= GRAIN:
            return self._ranged(share, size, None, None, False)
        with self._lock:
            slab = reference() if (reference := self._slabs.get(share.vmm.device)) else None
            if slab is None or slab.sliced + size > slab.size:
                slab = self._ranged(share, whole, None, None, False).mem
                slab.sliced, self._slabs[share.vmm.device] = 0, weakref.ref(slab)
            slab.sliced += size
            piece = self._memory.UnownedMemory(
                slab.ptr + slab.sliced - size, size, slab, slab.device_id
            )
        return self._memory.MemoryPointer(piece, 0)

    def _within_the_limit(self, share: Share, size: int) -> Any:
        """Spilling is off, but its blocks on the card still count against the pool's limit."""
        pointer, limit = self.__self__.malloc(size), share.older.get_limit()
        for tidy in (self.tidy, self.__self__.free_all_blocks, gc.collect, self.tidy):
            if not limit or share.older.total_bytes() + share.ranges.on_card <= limit:
                return pointer
            del pointer
            tidy()
            pointer = self.__self__.malloc(size)
        del pointer
        self.__self__.free_all_blocks()
        raise self._out_of_memory(share, size)

    def _range_of(self, array: Any) -> tuple[Share, Range] | None:
        data = array.data
        share = self.shares.get(data.device_id)
        return (share, found) if share and (found := share.find(data.ptr)) else None

    def spilled_in(self, device: int, address: int, size: int) -> int:
        """How many of these bytes are on the host."""
        share = self.shares.get(device)
        found = share.find(address) if share else None
        return min(max(address + size - found.address - found.on_card, 0), size) if found else 0

    def _touch(self, array: Any, worth: float) -> None:
        if not self._is_busy and (where := self._range_of(array)):
            share, found = where
            passes = min(worth / found.size, uses.HEAVY)
            if found.on_card == found.size or not self._is_current(share):
                share.heat.touch(found.use, passes)
                return
            with shielded("bringing a block back"), self._working(share):
                share.touch(found, passes)

    def _is_current(self, share: Share) -> bool:
        return bool(self.cupy.cuda.runtime.getDevice() == share.vmm.device)

    def is_capturing(self) -> bool:
        stream = self.cupy.cuda.get_current_stream()
        return bool(self._capturing or (stream.ptr > 1 and stream.is_capturing()))

    def tighten(self) -> None:
        """The card is full: from now on it matters which blocks are used, and where."""
        if self.is_on and not self._is_tight:
            self._is_tight, self._pooled = True, GRAIN
            uses.watch(self.cupy, self._watching, self._touch)

    def _relax(self) -> None:
        self._is_tight, self._pooled = False, GRAIN if self.is_on else 0
        self._watching.undo()

    def unmentioned(self, share: Share) -> set[Range]:
        """The ranges that the running cell is done with, as far as its text tells."""
        if not (frame := uses.running_statement()):
            return set()
        if self._statement[0] != id(frame.f_code):
            self._statement = (id(frame.f_code), share.heat.now)
        places = filter(None, map(self._range_of, uses.unmentioned(frame, self.cupy.ndarray)))
        return {found for _, found in places if found.use.last <= self._statement[1]}

    def _guard(self) -> None:
        """Notes the captures, and the blocks that another library gets."""
        array, stream = self.cupy.ndarray, self.cupy.cuda.stream._BaseStream
        begin, end = stream.begin_capture, stream.end_capture

        def sharing(method: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(method)
            def export(shared: Any, *args: Any, **kwargs: Any) -> Any:
                if where := self._range_of(shared):
                    where[1].is_shared = True
                return method(shared, *args, **kwargs)

            return export

        @functools.wraps(begin)
        def begin_capture(capturing: Any, *args: Any, **kwargs: Any) -> None:
            with self._lock, uninterrupted():
                begin(capturing, *args, **kwargs)
                self._capturing[capturing.ptr] = capturing
                is_per_thread = capturing.ptr == _PER_THREAD
                self.captured.add(
                    (_PER_THREAD, threading.get_ident()) if is_per_thread else capturing.ptr
                )

        @functools.wraps(end)
        def end_capture(capturing: Any) -> Any:
            try:
                return end(capturing)
            finally:
                self._capturing.pop(capturing.ptr, None)

        interface = sharing(array.__cuda_array_interface__.__get__)
        self._guards.set(array, "__cuda_array_interface__", property(interface))
        for name in ("__dlpack__", "toDlpack"):
            self._guards.set(array, name, sharing(getattr(array, name)))
        self._guards.set(stream, "begin_capture", begin_capture)
        self._guards.set(stream, "end_capture", end_capture)

    def start(self, pool: Any) -> None:
        with self._lock:
            if not self._guards.are_made:
                self._guard()
            self.__self__, self.is_on = pool, True
            for device, share in self.shares.items():
                pool.get_limit()  # it makes the pools of the devices
                share.older = device_pools(pool)[device]
            self._relax()

    def stop(self) -> None:
        """Blocks stay valid, and a thread gives their pages back when they have died."""
        with self._lock:
            self.is_on = False
            self._relax()
            self.tidy()
            if not (self.is_empty or self._tidier):
                self._tidier = threading.Thread(target=self._tidy_up, name=THREAD, daemon=True)
                self._tidier.start()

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
        for device, share in list(self.shares.items()):
            errors = (DriverError, self.cupy.cuda.runtime.CUDARuntimeError)
            # A card in an error state answers nothing.
            with contextlib.suppress(*errors), self.cupy.cuda.Device(device), self._working(share):
                step(share)

    def settle(self) -> None:
        """Between two cells, or after a change of the limit."""
        self._each_share(Share.settle)
        if not any(share.spilled for share in self.shares.values()):
            self._relax()

    def tidy(self) -> None:
        """Gives back all that is cached, on both sides."""

        def free(share: Share) -> None:
            if not self.is_capturing():
                share.smaller.free_all_blocks()
            share.free_all_blocks()

        self._each_share(free)
        if not self.is_on and self.is_empty:
            self._guards.undo()

    @property
    def is_empty(self) -> bool:
        return all(share.is_empty for share in self.shares.values())
