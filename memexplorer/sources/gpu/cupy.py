"""CuPy: its pools, its pinned memory and its copies."""

import re
import sys
from contextlib import suppress
from typing import Any

from ...core import events as ev
from ...core import spaces as sp
from ...core.observations import Failure
from ...core.recorder import hot
from ...core.sizes import format_size
from ...core.totals import Level
from .. import streams
from ..cupy_pools import CupyPools
from ..driver import Driver
from ..patches import Patches
from ..pinned import Pinned
from ..source import Cap, Desk, FailedRequest, MemorySource
from ..spill import switch
from ..transfers import Transfers

_LIBRARIES = ("cublas", "cusolver", "cusparse", "curand", "cudnn", "cutensor", "nccl")
_NO_MEMORY = re.compile(r"cudaErrorMemoryAllocation|CU\w+_(?:OUT_OF_MEMORY|ALLOC(?:ATION)?_FAILED)")
# A library that cannot make its handle gives these, but so do other faults.
_PERHAPS = re.compile(r"CU\w+_(?:NOT_INITIALIZED|INTERNAL_ERROR|INITIALIZATION_FAILED)")
_LITTLE = 256 << 20  # with fewer free bytes than this, such an error is put down to memory
_SHORT_HOST = (
    "Spilling is on, but the host has room for only {} more: it takes at most half of the "
    "available memory."
)


class CupySource(MemorySource):
    """Records every allocation, free and copy of CuPy's."""

    sharing = "import cupy, rmm.allocators.cupy as a; cupy.cuda.set_allocator(a.rmm_cupy_allocator)"

    def __init__(self, library: sp.GpuLibrary, module: Any, desk: Desk) -> None:
        super().__init__(library, module, desk)
        self.pools, self.pinned = CupyPools(module, desk.is_lent), Pinned(module)
        self.transfers: Transfers | None = None
        self._lasting = Patches()  # those that must stay while recording is paused

    def attach(self, *, is_fresh: bool) -> None:
        is_first, record = self.transfers is None, self.desk.record
        if is_first:
            streams.watch(self.module, self._lasting, is_fresh=is_fresh)
        self.pools.attach()
        switch.settle()  # blocks from before a reload count against the limit
        self.pinned.attach()
        self.transfers = self.transfers or Transfers(self.module, is_fresh=is_fresh)
        self.transfers.attach()
        if not is_fresh and (is_first or self.unseen()):
            self.pools.adopt(self.desk.first_serial)
            self.pinned.adopt(self.desk.first_serial)
        if not record.tracks_gpu:
            with suppress(Exception):  # we saw no card, but CuPy has the last word
                record.tracks_gpu = self.module.cuda.runtime.getDeviceCount() > 0

    def detach(self) -> None:
        self.pools.detach()
        self.pinned.detach()
        if self.transfers:
            self.transfers.detach()

    def close(self) -> None:
        self._lasting.undo()
        switch.leave()

    def refresh(self, devices: list[int]) -> None:
        self.pools.refresh()

    def unseen(self) -> dict[int, int]:
        """Per space, what the pools count but we did not see. Empty while threads allocate."""
        record = self.desk.record
        for search in (False, True):
            orphans = record.blocks.live_among(self.pools.orphans(search=search))
            spaces = filter(sp.is_gpu, {*self.pools.pools(), *record.pooled})
            differences = {space: self.pools.used(space) - record.pooled[space] for space in spaces}
            for space, size in orphans[["space", "size"]].tolist():
                differences[space] += size
            if min(differences.values(), default=0) >= 0:
                break
        return {} if hot.pending() else {space: n for space, n in differences.items() if n}

    def square(self) -> bool:
        """Correct the recorded bytes to the pools' counters. Returns whether they differed."""
        for space, difference in (unseen := self.unseen()).items():
            hot.note(ev.UNSEEN, space, 0, difference, ev.POOLED)
        return bool(unseen)

    def counters(self, devices: list[int]) -> dict[int, Level]:
        totals, live, levels = self.pools.totals(), self.desk.record.live, {}
        for space in map(self.space, devices):
            spilled = self.pools.spilled(space)
            cached = max(totals.get(space, 0) - self.pools.used(space), 0)
            limit = self.pools.limit(space)
            levels[space] = Level(live[space], cached, limit=limit, spilled=spilled)
        return levels

    def pinned_bytes(self) -> int:
        return self.pinned.reserved()

    def first_uses(self) -> int:
        """Counts the CUDA libraries that are imported, and the cached FFT plans."""
        count = sum(f"cupy_backends.cuda.libs.{name}" in sys.modules for name in _LIBRARIES)
        with suppress(Exception):  # a card in an error state answers nothing
            if self.desk.record.devices and "cupy.cuda.cufft" in sys.modules:
                count += 1 + self.module.fft.config.get_plan_cache().get_curr_size()
        return count

    def draws_from_rmm(self) -> bool:
        return self.pools.allocator_package() == "rmm"

    def release(self) -> None:
        self.pools.free_all_blocks()
        if self.pools.uses_async:
            for device in map(sp.device_of, self.desk.record.devices):
                self.module.cuda.Device(device).synchronize()  # its frees are queued
                Driver().trim_async_pool(device)

    def cap(self, device: int) -> Cap | None:
        if (pool := self.pools.pool_in_use()) is None:
            return None

        def get() -> int | None:
            with self.module.cuda.Device(device):
                return int(limit) if 0 < (limit := pool.get_limit()) < 1 << 63 else None

        def put(size: int | None) -> None:
            with self.module.cuda.Device(device):
                pool.set_limit(size or 0)

        return Cap(id(pool), get, put)

    def charged(self, device: int) -> int:
        return self.pools.on_card(self.space(device))

    def failed_request(self, error: BaseException) -> FailedRequest | None:
        """Recognises the error of a CUDA library for which the driver had no memory."""
        text = error.args[0] if error.args and type(error.args[0]) is str else ""
        if isinstance(error, MemoryError):
            return None
        match = _NO_MEMORY.search(text)
        with suppress(Exception):  # a card in an error state answers nothing
            if not match and (perhaps := _PERHAPS.search(text)):
                match = perhaps if self.module.cuda.runtime.memGetInfo()[0] < _LITTLE else None
        return FailedRequest(sp.CUDA, 0, match[0]) if match else None

    def explain(self, failure: Failure) -> Failure:
        if not sp.is_gpu(failure.space):
            return failure
        level, pool_bytes = failure.level, failure.pool_bytes
        with suppress(Exception):  # a card in an error state answers nothing
            free, total = self.module.cuda.runtime.memGetInfo()
            level = level._replace(free=free, total=level.total or total)
            if (pool := self.pools.pool_in_use()) and not failure.is_shared:
                pool_bytes, limit = pool.total_bytes(), pool.get_limit()
                level = level._replace(limit=limit if 0 < limit < 1 << 63 else None)
        if switch.is_on() and failure.size:
            if not failure.is_shared:
                pool_bytes = self.charged(sp.device_of(failure.space))
            failure = failure._replace(hint=_SHORT_HOST.format(format_size(switch.host_room())))
        size, chunks = -(-failure.size // 512) * 512, self.pools.chunks().get(failure.space, [])
        return failure._replace(size=size, level=level, pool_bytes=pool_bytes, chunks=chunks)
