"""Runs the real Numba-CUDA, without kernels, on the stand-in's devices.

Only what lies below it is replaced: the functions of `cuda.bindings.driver` and `cuda.core.Device`.
"""

import functools
import itertools
import sys
from importlib.machinery import PathFinder
from types import SimpleNamespace

from cuda.bindings import driver

from . import standin

_MODULE = "numba.cuda.cudadrv.driver"
_streams = itertools.count(0x20000000, 16)


def _device(number):
    return SimpleNamespace(
        device_id=number,
        compute_capability=(8, 0),
        name="NVIDIA Stand-in",
        uuid=f"standin-{number}",
        set_current=lambda: standin.set_device(number),
        context=SimpleNamespace(handle=driver.CUcontext(number + 1)),
    )


def _allocate(size, *_):
    address = standin.allocate(size)
    result = driver.CUresult.CUDA_SUCCESS if address else driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    return result, driver.CUdeviceptr(address)


def _reset(device):
    """As on a card, this takes every library's memory. It is left readable, to spare a crash."""
    standin.started.discard(device)
    for address, (where, _) in list(standin.on_device.items()):
        if where == device:
            del standin.on_device[address]


def _copy(kind):
    return lambda target, source, size, *_: standin.copy(int(target), int(source), size, kind)


def _succeeding(function):
    def call(*arguments):
        answer = function(*arguments)
        if not isinstance(answer, tuple):
            answer = () if answer is None else (answer,)
        return driver.CUresult.CUDA_SUCCESS, *answer

    return call


_FUNCTIONS = {
    "DeviceGetCount": lambda: 2,
    "DeviceGetAttribute": lambda *_: 1,
    "DriverGetVersion": lambda: 12090,
    "DevicePrimaryCtxReset": _reset,
    "CtxGetDevice": standin.device,
    "CtxGetCurrent": lambda: driver.CUcontext(standin.device() + 1 if standin.contexts() else 0),
    "CtxPushCurrent": lambda context: standin.contexts().append(int(context) - 1),
    "CtxPopCurrent": lambda: driver.CUcontext(standin.contexts().pop() + 1),
    "MemGetInfo": standin.free_and_total,
    "MemHostAlloc": standin.host_alloc,
    "MemFree MemFreeHost": lambda address: standin.free(int(address)),
    "MemHostGetDevicePointer": lambda address, _: driver.CUdeviceptr(address),
    "PointerGetAttribute": lambda _, address: address,
    "MemcpyHtoD MemcpyHtoDAsync": _copy(1),
    "MemcpyDtoH MemcpyDtoHAsync": _copy(2),
    "MemcpyDtoD MemcpyDtoDAsync": _copy(3),
    "MemsetD8 MemsetD8Async": lambda address, *rest: standin.fill(int(address), *rest),
    "StreamCreate": lambda _: driver.CUstream(next(_streams)),
    "Init DevicePrimaryCtxRelease CtxSynchronize StreamSynchronize StreamDestroy "
    "MemHostRegister MemHostUnregister": lambda *_: None,
}


def _adopt(module):
    """Makes Numba forget that it found no driver."""
    module.ExperimentalDevice = _device
    module.driver.is_initialized, module.driver.initialization_error = False, None


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != _MODULE:
            return None
        spec = PathFinder.find_spec(name, path, target)
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: run(module) or _adopt(module)
        return spec


@functools.cache
def install():
    for names, function in _FUNCTIONS.items():
        for name in names.split():
            setattr(driver, f"cu{name}", _succeeding(function))
    driver.cuMemAlloc = driver.cuMemAllocManaged = _allocate
    if _MODULE in sys.modules:
        _adopt(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
