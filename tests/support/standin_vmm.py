"""A stand-in for the driver's virtual memory calls, on the operating system's own.

Every page is a piece of one file in memory, so it can be mapped at several addresses, and an
unmapped address faults as it would on a card. What would be a CUDA error is noted in `faults`.
"""

import ctypes
import functools
import itertools
import mmap
import os

from memexplorer.sources.spill import vmm

from . import standin

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]
_FIXED, _PUNCH_HOLE, _NOWHERE = 0x10, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_INVALID, _NO_MEMORY, _UNSUPPORTED, _SLOT = 1, 2, 801, 128 << 20
_file, _offsets = os.memfd_create("pages"), itertools.count(_SLOT, _SLOT)
os.ftruncate(_file, 1 << 50)

HAS_HOST_PAGES = True
pages = {}  # handle: its size, and whether it is the host's
mapped = {}  # address: handle
faults = []
calls = []  # the names of those that were made
before = {}  # name: what runs ahead of that call; if it gives a status, the call fails with that


def host_bytes():
    return sum(size for size, on_host in list(pages.values()) if on_host)


def _fault(text):
    faults.append(text)
    return _INVALID


def _get_attribute(value, attribute, _):
    value._obj.value = {102: 1, 134: -1, 141: HAS_HOST_PAGES}[attribute]


def _create(handle, size, properties, _):
    on_host, device = properties._obj.location != 1, properties._obj.index
    if on_host and not HAS_HOST_PAGES:
        return _UNSUPPORTED
    if not on_host and size > standin.free_bytes(device):
        return _NO_MEMORY
    handle._obj.value = offset = next(_offsets)
    pages[offset] = (size, on_host)
    if not on_host:
        standin.on_device["page", offset] = (device, size)
    return None


def _release(handle):
    if handle in mapped.values():
        return _fault("a mapped page was released")
    _libc.fallocate(_file, _PUNCH_HOLE, handle, pages.pop(handle)[0])
    standin.on_device.pop(("page", handle), None)
    return None


def _reserve(address, size, *_):
    address._obj.value = _libc.mmap(None, size, 0, _NOWHERE, -1, 0)


def _map(address, size, _, handle, __):
    overlaps = any(
        at < address + size and address < at + pages[h][0] for at, h in list(mapped.items())
    )
    if overlaps or size != pages[handle][0]:
        return _fault("a page was mapped over another, or in part")
    mapped[address] = handle
    _libc.mmap(address, size, 0, mmap.MAP_SHARED | _FIXED, _file, handle)
    return None


def _unmap(address, size):
    if address not in mapped or size != pages[mapped[address]][0]:
        return _INVALID
    if any(address - span < at < address + size for at, span in list(standin.in_use)):
        _fault("a page was unmapped under work that had not finished")
    del mapped[address]
    _libc.mmap(address, size, 0, _NOWHERE | _FIXED, -1, 0)
    return None


def _synchronize():
    if standin.capturing:
        return _fault("the device was waited for during a capture")
    standin.in_use.clear()
    return None


def _copy(target, source, size, _):
    standin.in_use.update({(target, size), (source, size)})
    ctypes.memmove(target, source, size)


def _host_alloc(address, size, _):
    address._obj.value = standin.host_alloc(size)


_FUNCTIONS = {
    "cuDeviceGetAttribute": _get_attribute,
    "cuMemCreate": _create,
    "cuMemRelease": _release,
    "cuMemAddressReserve": _reserve,
    "cuMemAddressFree": _libc.munmap,
    "cuMemMap": _map,
    "cuMemUnmap": _unmap,
    "cuMemSetAccess": lambda address, size, *_: _libc.mprotect(address, size, 3),
    "cuMemcpyAsync": _copy,
    "cuCtxSynchronize": _synchronize,
    "cuMemHostAlloc": _host_alloc,
    "cuMemFreeHost": standin.free,
}


class _Driver:
    def __getattr__(self, name):
        def call(*arguments):
            calls.append(name)
            values = (x.value if isinstance(x, ctypes.c_uint64) else x for x in arguments)
            status = before[name]() if name in before else 0
            return status or _FUNCTIONS.get(name, lambda *_: 0)(*values) or 0

        return call


@functools.cache
def install():
    vmm.libraries = lambda: (_Driver(), _Driver())
