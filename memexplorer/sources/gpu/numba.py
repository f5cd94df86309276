"""Numba's own memory manager. Under another, such as RMM's, the bytes are that library's."""

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ...core import events as ev
from ...core import spaces as sp
from ...core.faults import shielded
from ...core.recorder import TAG, hot
from ...core.sizes import MIB, format_size
from ...core.spans import FindingData, Span
from ...core.totals import Level
from ..arrays import dtype_name, tagged_serial
from ..source import Desk, FailedRequest, Look, MemorySource

_OUT_OF_MEMORY = 2  # the driver's error code
_NOTABLE = 64 * MIB  # deferred frees get a finding from this size on
_LIMIT = "CUDA_ERROR_OUT_OF_MEMORY: the limit that was set with memexplorer is reached"


def _number(handle: Any) -> int:
    """Converts a handle to an int. Plain Numba uses ctypes, and numba-cuda uses cuda-bindings."""
    return int((handle.value if isinstance(handle, ctypes._SimpleCData) else handle) or 0)


class NumbaSource(MemorySource):
    """Records the blocks of Numba's memory manager. Its deferred frees count as cached."""

    seen = "every allocation and free of its own memory manager"
    sharing = "import rmm.allocators.numba as a; a.cuda.set_memory_manager(a.RMMNumbaManager)"

    def __init__(self, library: sp.GpuLibrary, module: Any, desk: Desk) -> None:
        super().__init__(library, module, desk)
        self._driver: Any = sys.modules["numba.cuda.cudadrv.driver"]
        # Numba's simulator has no memory manager.
        self._manager = getattr(self._driver, "NumbaCUDAMemoryManager", None)
        self._blocks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._made = 0
        self._sums: dict[int, tuple[object, int]] = {}  # by device: a cache key, and live bytes
        self._pinned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def _managers(self) -> dict[int, Any]:
        devices = list(self._driver.driver.devices.items()) if self._manager else []
        contexts = {number: vars(device).get("primary_context") for number, device in devices}
        return {n: c.memory_manager for n, c in contexts.items() if c and n < sp.MOST_DEVICES}

    def attach(self, *, is_fresh: bool) -> None:
        if self._manager is None:
            return
        self._sums.clear()
        base = self._driver.HostOnlyCUDAMemoryManager
        self.patches.set(self._manager, "memalloc", self._recording(self._manager.memalloc))
        self.patches.set(base, "memallocmanaged", self._recording(base.memallocmanaged))
        self.patches.set(base, "memhostalloc", self._pinning(base.memhostalloc))
        for device, manager in self._managers().items():
            for block in self._on_the_device(manager):
                if getattr(vars(block).get(TAG), "serial", 0) < self.desk.first_serial:
                    self._tag(block, ev.ADOPT, self.space(device))

    def _on_the_device(self, manager: Any) -> list[Any]:
        kinds = (self._driver.AutoFreePointer, self._driver.ManagedMemory)
        blocks = list(getattr(manager, "allocations", {}).values())
        return [block for block in blocks if type(block) in kinds]

    def _tag(self, block: Any, kind: int, space: int) -> None:
        address = _number(block.host_pointer if space == sp.PINNED else block.device_pointer_value)
        if block.size and (tag := hot.tag(kind, space, address, block.size, 0)):
            setattr(block, TAG, tag)
            self._blocks[address] = block

    def _recording(self, allocate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(allocate)
        def recorded(manager: Any, size: int, *args: Any, **kwargs: Any) -> Any:
            if (device := _number(manager.context.device.id)) >= sp.MOST_DEVICES:
                return allocate(manager, size, *args, **kwargs)
            try:
                if self._is_refused(manager, device, size):
                    binding = getattr(self._driver, "binding", None)  # plain Numba has none
                    code = binding.CUresult(_OUT_OF_MEMORY) if binding else _OUT_OF_MEMORY
                    raise self._driver.CudaAPIError(code, _LIMIT)
                pointer = allocate(manager, size, *args, **kwargs)
            except self._driver.CudaAPIError as error:
                if error.code == _OUT_OF_MEMORY:
                    self.desk.note_failure(FailedRequest(self.space(device), size), sys._getframe())
                raise
            with shielded("recording Numba's memory"):
                self._made += 1
                self._tag(pointer.owner, ev.ALLOC, self.space(device))
                self.desk.refuses(self.space(device), 0)
            return pointer

        return recorded

    def _is_refused(self, manager: Any, device: int, size: int) -> bool:
        """Whether the limit refuses a request, even after the deferred frees have been done."""
        with shielded("checking the limit"):
            if self.desk.refuses(self.space(device), size):
                manager.deallocations.clear()
                return self.desk.refuses(self.space(device), size)
        return False

    def _pinning(self, allocate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(allocate)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            pointer = allocate(*args, **kwargs)
            with shielded("recording Numba's memory"):
                is_mapped = isinstance(pointer, self._driver.OwnedPointer)
                self._tag(block := pointer.owner if is_mapped else pointer, ev.ALLOC, sp.PINNED)
                self._pinned[id(block)] = block
            return pointer

        return recorded

    def _waiting(self, manager: Any) -> int:
        """Returns the bytes of deferred frees on the device. Pinned ones share the queue."""
        queue = list(getattr(getattr(manager, "deallocations", None), "_cons", ()))
        on_the_device = vars(self._driver.driver).get("cuMemFree")
        return sum(int(size) for free, _, size in queue if free is on_the_device)

    def counters(self, devices: list[int]) -> dict[int, Level]:
        live, managers = self.desk.record.live, self._managers()
        spaces = {self.space(device): managers.get(device) for device in {*devices, *managers}}
        levels = {space: Level(live[space], self._waiting(m)) for space, m in spaces.items()}
        return {space: level for space, level in levels.items() if space in live or level.cached}

    def pinned_bytes(self) -> int:
        return sum(block.size for held in self._pinned.valuerefs() if (block := held()))

    def first_uses(self) -> int:
        """Counts the loaded kernels, each of which takes memory outside the pool."""
        return 1 + sum(1 + len(manager.context.modules) for manager in self._managers().values())

    def serial_at(self, address: int) -> int:
        return tagged_serial(self._blocks.get(address))

    def release(self) -> None:
        for device, manager in self._managers().items():
            if self._waiting(manager):
                with self.module.gpus[device]:
                    manager.deallocations.clear()

    def charged(self, device: int) -> int:
        manager = self._managers().get(device)
        state = (self._made, len(getattr(manager, "allocations", ())))
        if self._sums.get(device, ((), 0))[0] != state:
            self._sums[device] = (state, sum(block.size for block in self._on_the_device(manager)))
        return self._sums[device][1] + self._waiting(manager)

    def failed_request(self, error: BaseException) -> FailedRequest | None:
        is_own = type(error) is self._driver.CudaAPIError and vars(error)["code"] == _OUT_OF_MEMORY
        return FailedRequest(self.space(0), 0) if self._manager and is_own else None

    def findings(self, levels: dict[int, Level], span: Span | None) -> Iterator[FindingData]:
        for device in self._managers():
            level = levels.get(space := self.space(device), Level(0))
            before = span.before.get(space, Level(0)).cached if span else 0
            if level.cached >= level.live and level.cached - before >= _NOTABLE:
                message = (
                    f"Numba has put off freeing {format_size(level.cached)}, which is no leak: it "
                    "waits for more than 10 blocks, or a fifth of the card. Other libraries cannot "
                    "use those bytes meanwhile."
                )
                cell = span.cell if span else None
                yield FindingData("deferred_frees", level.cached, cell, None, message, "free")

    def array_types(self) -> tuple[type, ...]:
        arrays = sys.modules.get("numba.cuda.cudadrv.devicearray")
        return (arrays.DeviceNDArrayBase,) if self._manager and arrays else ()

    def look(self, array: Any) -> list[Look]:
        fields = vars(array)
        if (pointer := fields.get("gpu_data")) is None:
            return []
        try:
            owner = pointer.owner
        except ReferenceError:  # its context was closed
            return []
        block = owner if isinstance(owner, self._driver.MemoryPointer) else pointer
        shape, dtype = tuple(fields["shape"]), fields["dtype"]
        size = fields["size"] * dtype.itemsize
        return [Look(block.device_pointer_value or 0, shape, dtype_name(dtype), size)]
