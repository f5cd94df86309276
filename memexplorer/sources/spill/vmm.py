"""The driver's virtual memory calls: pages on either side, and the addresses that show them."""

import ctypes
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from ctypes import byref, c_int, c_uint64
from typing import Any, NamedTuple

from ...core.sizes import MIB
from ..driver import LIBRARY, Driver

# The driver maps no part of a page. Mapping costs by the byte on the host, by the page on the card.
PAGE_SIZES, _LARGE_CARD_PAGE = (32 * MIB, 8 * MIB, 2 * MIB), 128 * MIB
GRAIN = PAGE_SIZES[-1]
_PINNED = 1  # CU_MEM_ALLOCATION_TYPE_PINNED
_READ_WRITE = 3  # CU_MEM_ACCESS_FLAGS_PROT_READWRITE
_PORTABLE_AND_MAPPED = 3  # CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP
_NO_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_ON_DEVICE, _ON_HOST = 1, 3  # kinds of location
HAS_VMM, _HOST_NODE, _HAS_HOST_PAGES = 102, 134, 141  # attributes of a device

Call = tuple[Any, ...]  # a function and its arguments; it gives 0 if it succeeds


class DriverError(RuntimeError):
    """A call to the driver failed, or a move had to be given up."""


class NoRoomError(DriverError):
    """The card or the host has no memory for a page."""


class DriverPage(NamedTuple):
    handle: int
    size: int


class _Properties(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("kind", "handle_types", "location", "index")),
        ("unused", c_uint64 * 2),
    )


def page_sizes(size: int) -> Iterator[int]:
    """The fewest pages that add up to `size`, largest first."""
    for page in PAGE_SIZES:
        count, size = divmod(size, page)
        yield from itertools.repeat(page, count)


def card_page_sizes(size: int) -> list[int]:
    """Splits a size into pages of the card. The last eighth, which moves first, gets small ones."""
    large = size * 7 // 8 // _LARGE_CARD_PAGE
    return [*[_LARGE_CARD_PAGE] * large, *page_sizes(size - large * _LARGE_CARD_PAGE)]


def host_sizes(pages: list[DriverPage]) -> list[int]:
    """Returns the sizes of the host pages that can take the place of these pages."""
    return [size for page in pages for size in page_sizes(page.size)]


def libraries() -> tuple[Any, Any]:
    """Loads the driver twice: calls keep the GIL in the first, and release it in the second."""
    return ctypes.PyDLL(LIBRARY), ctypes.CDLL(LIBRARY)


def run(calls: Iterable[Call]) -> None:
    """Makes the calls, up to the first that fails.

    No bytecode runs between them, so no other Python thread and no signal handler can.
    """
    if status := next(filter(None, itertools.starmap(operator.call, list(calls))), 0):
        raise (NoRoomError if status == _NO_MEMORY else DriverError)(f"CUDA error {status}")


class Vmm:
    """The calls for one device, which must have been started."""

    def __init__(self, device: int) -> None:
        self.device, self.driver = device, Driver()
        self._held, self._free = libraries()
        self._contexts: dict[int, c_uint64] = {}
        self._node = max(self._attribute(_HOST_NODE), 0)
        self.has_host_pages = sys.platform == "linux" and self._offers_host_pages()
        # CuPy lets a kernel read another device's arrays, which needs access to these pages too.
        users = [d for d in range(self.driver.device_count()) if d == device or self._is_peer(d)]
        access = [number for user in users for number in (_ON_DEVICE, user, _READ_WRITE)]
        self._access = ((c_int * len(access))(*access), c_uint64(len(users)))

    def _attribute(self, attribute: int) -> int:
        value = c_int()
        self._held.cuDeviceGetAttribute(byref(value), attribute, self.device)
        return value.value

    def _is_peer(self, other: int) -> bool:
        answer = c_int()
        self._held.cuDeviceCanAccessPeer(byref(answer), other, self.device)
        return bool(answer.value)

    def _offers_host_pages(self) -> bool:
        """Whether host pages can be made. Older drivers lack the attribute, so we try one."""
        if self._attribute(_HAS_HOST_PAGES):
            return True
        try:
            self.release(self.create(GRAIN, on_host=True))
        except DriverError:
            return False
        return True

    def create(self, size: int, *, on_host: bool) -> DriverPage:
        place = (_ON_HOST, self._node) if on_host else (_ON_DEVICE, self.device)
        handle, properties = c_uint64(), _Properties(_PINNED, 0, *place)
        create = (self._free if on_host else self._held).cuMemCreate
        run([(create, byref(handle), c_uint64(size), byref(properties), c_uint64(0))])
        return DriverPage(handle.value, size)

    def release(self, *pages: DriverPage) -> None:
        run((self._held.cuMemRelease, c_uint64(page.handle)) for page in pages)

    def reserve(self, size: int) -> int:
        address, zero = c_uint64(), c_uint64(0)
        run([(self._held.cuMemAddressReserve, byref(address), c_uint64(size), zero, zero, zero)])
        return address.value

    def unreserve(self, address: int, size: int) -> None:
        run([(self._held.cuMemAddressFree, c_uint64(address), c_uint64(size))])

    def mapping(self, address: int, pages: list[DriverPage]) -> Iterator[Call]:
        at, zero = address, c_uint64(0)
        for handle, size in pages:
            yield self._held.cuMemMap, c_uint64(at), c_uint64(size), zero, c_uint64(handle), zero
            at += size
        yield self._held.cuMemSetAccess, c_uint64(address), c_uint64(at - address), *self._access

    def unmapping(self, address: int, pages: list[DriverPage]) -> Iterator[Call]:
        """Yields calls that unmap the pages. They do not wait for kernels that still use them."""
        for _, size in pages:
            yield self._held.cuMemUnmap, c_uint64(address), c_uint64(size)
            address += size

    def clear(self, address: int, pages: list[DriverPage]) -> None:
        """Unmaps those of the pages that are mapped, after a call has failed."""
        for function, *arguments in self.unmapping(address, pages):
            function(*arguments)

    def copying(self, target: int, source: int, size: int) -> Call:
        """Returns a call that starts a copy. Its thread must have the device's context."""
        return self._held.cuMemcpyAsync, *map(c_uint64, (target, source, size, 0))

    def finishing(self) -> Call:
        return (self._held.cuCtxSynchronize,)

    def waiting(self, *, keeps_gil: bool) -> Iterator[Call]:
        """Calls that wait for every stream of every device in use."""
        cuda = self._held if keeps_gil else self._free
        for device in self.driver.devices_in_use():
            if device not in self._contexts:
                run([(cuda.cuDevicePrimaryCtxRetain, byref(context := c_uint64()), device)])
                self._contexts[device] = context
            yield cuda.cuCtxPushCurrent_v2, self._contexts[device]
            yield (cuda.cuCtxSynchronize,)
            yield cuda.cuCtxPopCurrent_v2, byref(c_uint64())

    def pin(self, size: int) -> int:
        """Host memory at an address of its own, for a driver that has no host pages."""
        address = c_uint64()
        run([(self._free.cuMemHostAlloc, byref(address), c_uint64(size), _PORTABLE_AND_MAPPED)])
        return address.value

    def unpin(self, address: int) -> None:
        run([(self._free.cuMemFreeHost, c_uint64(address))])
