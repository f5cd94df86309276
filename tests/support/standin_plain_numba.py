"""Runs the CUDA target that is built into Numba, whose driver is ctypes, on the stand-in."""

import ctypes
import sys

from . import standin

_CALL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t)
_OUT_OF_MEMORY = 2


def _put(address, value, kind=ctypes.c_size_t):
    kind.from_address(address).value = value


def _allocate(out, size):
    _put(out, address := standin.allocate(size))
    return 0 if address else _OUT_OF_MEMORY


def _free_and_total(*outs):
    for out, size in zip(outs, standin.free_and_total(), strict=True):
        _put(out, size)


_FUNCTIONS = {
    "cuDeviceGetCount": lambda out, _: _put(out, 1, ctypes.c_int),
    "cuDeviceGetAttribute": lambda out, _: _put(out, 8, ctypes.c_int),
    "cuDevicePrimaryCtxRetain": lambda out, _: _put(out, 1),
    "cuCtxPushCurrent": lambda *_: standin.contexts().append(0),
    "cuCtxPopCurrent": lambda out, _: _put(out, standin.contexts().pop() + 1),
    "cuCtxGetCurrent": lambda out, _: _put(out, bool(standin.contexts())),
    "cuMemGetInfo": _free_and_total,
    "cuMemAlloc": _allocate,
    "cuMemAllocManaged": _allocate,
    "cuMemHostAlloc": lambda out, size: _put(out, standin.host_alloc(size)),
    "cuMemHostGetDevicePointer": _put,
    "cuMemFree": lambda address, _: standin.free(address),
    "cuMemFreeHost": lambda address, _: standin.free(address),
}


class _Library:
    """Its other functions succeed, and leave their results at zero."""

    def __getattr__(self, name):
        function = _FUNCTIONS.get(name.removesuffix("_v2"), lambda *_: None)
        call = _CALL(lambda *arguments: function(*arguments) or 0)
        call.__name__ = name
        return call


def import_cuda():
    sys.meta_path[:] = [f for f in sys.meta_path if type(f).__name__ != "NumbaCudaFinder"]
    from numba import cuda

    assert cuda.implementation == "Built-in"
    driver = cuda.cudadrv.driver.driver
    driver.lib, driver.is_initialized, driver.initialization_error = _Library(), False, None
    return cuda
