"""What the CUDA driver says about devices, by calls that start nothing and create no context."""

import ctypes
import glob
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_RELAXED = 2  # a stream capture mode
_POOL_ATTRIBUTES = (7, 5, 4)  # CUmemPool_attribute: used bytes, reserved bytes, release threshold


class Identity(NamedTuple):
    name: str
    uuid: str
    bus: str


class Driver:
    """The CUDA driver's library, if it is `present`."""

    def __init__(self) -> None:
        try:
            self._cuda = ctypes.PyDLL(LIBRARY)
            self.present = True
        except OSError:
            self.present = False

    def has_card(self) -> bool:
        """Whether there is a GPU, judging by device files: asking CUDA or NVML would start them."""
        files = glob.glob("/dev/nvidia[0-9]*") or glob.glob("/dev/dxg")
        return self.present and (sys.platform == "win32" or bool(files))

    def devices_in_use(self) -> list[int]:
        """Returns the devices that have a context. There are none until the user starts CUDA."""
        count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        if not self.present or self._cuda.cuDeviceGetCount(ctypes.byref(count)):
            return []
        state = self._cuda.cuDevicePrimaryCtxGetState
        answers = (ctypes.byref(flags), ctypes.byref(active))
        return [i for i in range(count.value) if not state(i, *answers) and active.value]

    def device_count(self) -> int:
        count = ctypes.c_int()
        self._cuda.cuDeviceGetCount(ctypes.byref(count))
        return count.value

    def current_device(self) -> int:
        """Returns the device of the calling thread's context; without one, the first in use."""
        current = ctypes.c_int()
        has_none = self._cuda.cuCtxGetDevice(ctypes.byref(current))
        return min(self.devices_in_use(), default=0) if has_none else current.value

    def synchronize(self, device: int) -> None:
        if self.current_device() == device:
            self._cuda.cuCtxSynchronize()

    def identify(self, device: int) -> Identity | None:
        name, raw, bus = (ctypes.create_string_buffer(size) for size in (256, 16, 32))
        if not self.present or self._cuda.cuDeviceGetName(name, len(name), device):
            return None
        self._cuda.cuDeviceGetUuid_v2(raw, device)
        self._cuda.cuDeviceGetPCIBusId(bus, len(bus), device)
        return Identity(name.value.decode(), str(uuid.UUID(bytes=raw.raw)), bus.value.decode())

    @contextmanager
    def beside_a_capture(self) -> Iterator[None]:
        """Relaxes this thread's capture mode, so that our calls cannot spoil a graph's capture."""
        if not self.present:
            yield
            return
        mode = ctypes.c_int(_RELAXED)
        self._cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        try:
            yield
        finally:
            self._cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def free_and_total(self, device: int) -> tuple[int, int] | None:
        """Returns a device's free and total bytes, if it has the calling thread's context."""
        current, free, total = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_size_t()
        if not self.present or self._cuda.cuCtxGetDevice(ctypes.byref(current)):
            return None
        answers = (ctypes.byref(free), ctypes.byref(total))
        with self.beside_a_capture():
            if current.value != device or self._cuda.cuMemGetInfo_v2(*answers):
                return None
        return free.value, total.value

    def _async_pool(self, device: int) -> ctypes.c_void_p | None:
        pool = ctypes.c_void_p()
        return None if self._cuda.cuDeviceGetMemPool(ctypes.byref(pool), device) else pool

    def async_pool(self, device: int) -> tuple[int, int, int]:
        """The used and reserved bytes of the driver's own pool, and its release threshold."""
        if not self.present:
            return 0, 0, 0
        values = [ctypes.c_uint64() for _ in range(3)]
        with self.beside_a_capture():
            if pool := self._async_pool(device):
                for attribute, value in zip(_POOL_ATTRIBUTES, values, strict=True):
                    self._cuda.cuMemPoolGetAttribute(pool, attribute, ctypes.byref(value))
        return values[0].value, values[1].value, values[2].value

    def trim_async_pool(self, device: int) -> None:
        if self.present and (pool := self._async_pool(device)):
            self._cuda.cuMemPoolTrimTo(pool, ctypes.c_size_t(0))
