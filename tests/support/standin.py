"""A stand-in for the CUDA runtime, so that the real CuPy runs without a GPU.

CuPy's modules reach CUDA through Cython's export tables, which we rewrite before CuPy is imported.
There are two devices, whose memory is host memory. Pools, limits, streams and copies are real;
kernels do nothing, so computed values are arbitrary.
"""

import ctypes
import functools
import itertools
import os
import subprocess
import sys
import sysconfig
import tempfile
import threading
from pathlib import Path

CARD_BYTES = 4 << 30
CONTEXT_BYTES = 0  # what starting a device takes from it
_libc = ctypes.CDLL(None)
_libc.memalign.restype = ctypes.c_void_p
_libc.memalign.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]
_handles = itertools.count(0x10000, 16)
_thread = threading.local()
started = set()  # the devices with a context
on_device = {}  # address: (device, size)
pinned = {}  # address: size
copies = []  # (cudaMemcpyKind, size)
in_use = set()  # the address and size of each fill since the whole device was last waited for
capturing = set()  # streams


def _new_handle(*_):
    return next(_handles)


def _nothing(*_):
    return None


def used(device):
    return sum(size for where, size in list(on_device.values()) if where == device)


def free_bytes(device):
    return CARD_BYTES - used(device) - CONTEXT_BYTES * (device in started)


def contexts():
    """The calling thread's stack of contexts, each given as its device."""
    return vars(_thread).setdefault("contexts", [])


def device():
    return contexts()[-1] if contexts() else 0


def set_device(number):
    contexts()[-1:] = [number]
    started.add(number)


def free_and_total():
    set_device(device())
    return free_bytes(device()), CARD_BYTES


def allocate(size):
    """An address on the current device, or 0 if there is no room."""
    if size > free_and_total()[0]:
        return 0
    address = _libc.memalign(512, size)
    on_device[address] = (device(), size)
    return address


def host_alloc(size, *_):
    address = _libc.memalign(512, size)
    pinned[address] = size
    return address


def free(address, *_):
    on_device.pop(address, None)
    pinned.pop(address, None)
    _libc.free(address)


def copy(target, source, size, kind, *_):
    copies.append((kind, size))
    ctypes.memmove(target, source, size)


def fill(address, value, size, *_):
    in_use.add((address, size))
    ctypes.memset(address, value, size)


def _device_of(address):
    blocks = [block for block in list(on_device.items()) if type(block[0]) is int]
    return next((where for start, (where, size) in blocks if start <= address < start + size), 0)


def _runtime_functions(runtime):
    def malloc(size, *_):
        if not (address := allocate(size)):
            raise runtime.CUDARuntimeError(2)
        return address

    def memory_type(address):
        return int(any(start <= address < start + size for start, size in list(pinned.items())))

    def describe(address):
        return runtime.PointerAttributes(
            _device_of(address), address, address, memory_type(address)
        )

    attributes = {1: 1024, 10: 32, 16: 108, 75: 8, 76: 0}  # threads, warp, SMs, capability 8.0
    functions = {
        "getDevice": device,
        "setDevice": set_device,
        "getDeviceCount": lambda: 2,
        "deviceGetAttribute": lambda attribute, _: attributes.get(attribute, 1),
        "memGetInfo": free_and_total,
        "hostAlloc": host_alloc,
        "pointerGetMemoryType": memory_type,
        "pointerGetAttributes": describe,
        "deviceSynchronize": in_use.clear,
        "streamBeginCapture": lambda stream, *_: capturing.add(stream),
        "streamEndCapture": lambda stream: capturing.remove(stream) or _new_handle(),
        "streamIsCapturing": lambda stream: int(stream in capturing),
    }
    for names, function in {
        "malloc mallocManaged mallocAsync": malloc,
        "free freeHost freeAsync": free,
        "memcpy memcpyAsync": copy,
        "memset memsetAsync": fill,
        "streamCreate streamCreateWithFlags streamCreateWithPriority": _new_handle,
        "eventCreate eventCreateWithFlags": _new_handle,
        "eventQuery": lambda _: 0,
        "graphInstantiate": _new_handle,
        "graphLaunch graphDestroy graphExecDestroy": _nothing,
        "_ensure_context streamSynchronize streamDestroy": _nothing,
        "eventDestroy eventRecord eventSynchronize streamWaitEvent": _nothing,
    }.items():
        functions.update(dict.fromkeys(names.split(), function))
    return functions


_DRIVER_FUNCTIONS = {
    "moduleLoadData": _new_handle,
    "moduleGetFunction": _new_handle,
    "moduleUnload": _nothing,
    "launchKernel": _nothing,
    "funcGetAttribute": lambda *_: 1024,
    "occupancyMaxActiveBlocksPerMultiprocessor": lambda *_: 2,
}


def build(module_file, *options):
    """Compiles and loads the C file beside a module."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(module_file).with_suffix(".c"), Path(folder, "standin.so")
        options += ("-shared", "-fPIC", "-I", sysconfig.get_paths()["include"])
        subprocess.run(["cc", *options, source, "-o", built], check=True)
        return ctypes.PyDLL(str(built))


def _immortal(thing):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def capsule(function, signature):
    """A C function as an entry of a Cython module's export table."""
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return kind(("PyCapsule_New", ctypes.pythonapi))(function, _immortal(signature.encode()), None)


@functools.cache
def install():
    assert "cupy" not in sys.modules, "the stand-in must come before CuPy"
    os.environ["CUPY_ACCELERATORS"] = ""
    from cupy_backends.cuda.api import driver, runtime

    library, slots = build(__file__), []
    failure = (ctypes.c_ssize_t * 64).in_dll(library, "failure")

    def dispatch(slot, *registers):
        function, types, gives_object = slots[slot]
        pairs = zip(types, registers, strict=False)
        result = function(*(r if "ptr" in t or "size" in t else r & 0xFFFFFFFF for t, r in pairs))
        return id(_immortal(result)) if gives_object else result or 0

    ctypes.c_void_p.in_dll(library, "dispatch").value = id(_immortal(dispatch))
    for module, functions in ((runtime, _runtime_functions(runtime)), (driver, _DRIVER_FUNCTIONS)):
        for name in functions.keys() & module.__pyx_capi__.keys():
            signature = repr(module.__pyx_capi__[name]).split('"')[1]
            returns, parameters = signature.removesuffix(")").split("(", 1)
            types = [t for t in parameters.split(",") if t != "void" and "skip_dispatch" not in t]
            slot = len(slots)
            slots.append((functions[name], types, "*" in returns))
            failure[slot] = 0 if "*" in returns or "intptr" in returns else -1
            module.__pyx_capi__[name] = capsule(library[f"slot_{slot:02o}"], signature)
            setattr(module, name, functions[name])


def skip_compiling(cupy):
    cupy.cuda.compiler._compile_module_with_cache = lambda *_, **__: cupy.cuda.function.Module()
