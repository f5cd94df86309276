"""Runs the real RMM, with its own pools and adaptors, on the stand-in's devices.

Each of RMM's libraries has a private copy of the CUDA runtime, without symbols. A function of the
runtime is found as the one that mentions its own name, and is made to jump to ours. That changes
only this process's memory, and is written for x86-64.
"""

import ctypes
import functools
import importlib.util
import mmap
import re
import sys
from pathlib import Path

from . import standin

_REPLACEMENTS = {
    "allocate": "Malloc MallocManaged MallocFromPoolAsync",
    "host_alloc": "HostAlloc",
    "release": "Free FreeHost FreeAsync",
    "copy": "MemcpyAsync",
    "free_and_total": "MemGetInfo",
    "get_device": "GetDevice",
    "set_device": "SetDevice",
    "device_count": "GetDeviceCount",
    "attribute": "DeviceGetAttribute",
    "version": "DriverGetVersion RuntimeGetVersion",
    "error_name": "GetErrorName",
    "error_text": "GetErrorString",
    "stream_id": "StreamGetId",
    "new_handle": "EventCreateWithFlags StreamCreate StreamCreateWithFlags MemPoolCreate",
    "succeed": "GetLastError DeviceSynchronize StreamSynchronize StreamWaitEvent StreamDestroy "
    "EventRecord EventSynchronize EventDestroy MemPoolSetAttribute MemPoolDestroy MemPrefetchAsync",
}
_DRIVER, _OURS = b"libcuda.so.1\0", "standin.so"
_LOADS_AN_ADDRESS = re.compile(rb"[\x48\x4c]\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d](?=(.{4}))", re.S)


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _overwrite(address, data):
    page = address - address % mmap.PAGESIZE
    span = ctypes.c_void_p(page), ctypes.c_size_t(address + len(data) - page)
    failed = ctypes.CDLL(None).mprotect(*span, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    assert not failed, "RMM's code cannot be made writable"
    ctypes.memmove(address, data, len(data))


def _redirect(path, targets):
    if _DRIVER not in (image := path.read_bytes()):
        return
    base = ctypes.c_size_t.from_address(ctypes.CDLL(str(path))._handle).value  # from its link map
    enclosing = ctypes.CDLL("libgcc_s.so.1")._Unwind_FindEnclosingFunction
    enclosing.restype, enclosing.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    missing = set(targets)
    for load in _LOADS_AN_ADDRESS.finditer(image):
        text = load.end() + 4 + int.from_bytes(load[1], "little", signed=True)
        if (name := image[text : text + 40].partition(b"\0")[0]) in targets:
            jump = b"\x48\xb8" + targets[name].to_bytes(8, "little") + b"\xff\xe0"  # through rax
            _overwrite(enclosing(base + load.end()), jump)
            missing.discard(name)
        elif name + b"\0" == _DRIVER:
            _overwrite(base + text, _OURS.encode() + b"\0")
    assert not missing, f"{path.name} has no {missing}"


@functools.cache
def install():
    assert "rmm" not in sys.modules, "the stand-in must come before RMM"
    import librmm
    from cuda.bindings import cyruntime, runtime

    ours = standin.build(__file__, f"-Wl,-soname,{_OURS}", f"-DCARD_BYTES={standin.CARD_BYTES}")
    ctypes.c_void_p.in_dll(ours, "standin").value = id(standin)
    targets = {
        f"cuda{name}".encode(): _address(ours[function])
        for function, names in _REPLACEMENTS.items()
        for name in names.split()
    }
    package = Path(importlib.util.find_spec("rmm").origin).parent
    for path in [Path(librmm.load_library()._name), *package.glob("pylibrmm/**/*.so")]:
        _redirect(path, targets)

    # What RMM does from Cython and from Python goes through cuda.bindings.
    signature = repr(cyruntime.__pyx_capi__["cudaMemcpyAsync"]).split('"')[1]
    cyruntime.__pyx_capi__["cudaMemcpyAsync"] = standin.capsule(ours.copy, signature)
    success = runtime.cudaError_t.cudaSuccess
    runtime.cudaGetDevice = lambda: (success, standin.device())
    runtime.cudaSetDevice = lambda device: standin.set_device(device) or (success,)
    runtime.cudaGetDeviceCount = lambda: (success, 2)
