"""Lets the real CPU build of PyTorch pose as CUDA, on device 0 of the stand-in's cards.

Values, autograd and optimizers are real. Each storage that is "on the card" has a block in a model
of the caching allocator, and `data_ptr()` gives that block's address, though its bytes are not
there. There is one stream, no workspace, and only the thread that imported PyTorch makes tensors.
"""

import ctypes
import functools
import math
import mmap
import sys
import time
import weakref
from collections import Counter, deque
from importlib.machinery import PathFinder
from types import CodeType, FunctionType, SimpleNamespace

from . import M, standin

_FILE = "<stand-in for PyTorch>"  # code that has no source is never taken for the user's
_TOTAL = 85_017_493_504  # an H100's: PyTorch keeps a share of it as whole bytes, rounded down
torch = None
segments = {}  # address: (memory, {a live block's address: (size, requested size, frames)})
state = SimpleNamespace(allowed=_TOTAL, max_split=-1, trace=None, observers=[], to_host=False)
state.divisions = 0  # roundup_power2_divisions
_now, _peak, _added, _removed = Counter(), Counter(), Counter(), Counter()
_storages = {}  # id: (address, bytes, the finalizer that frees its block)


def _round(size, unit):
    return -(-size // unit) * unit


def _in_backward():
    return torch._C._current_graph_task_id() != -1


def _note(action, size, **more):
    """CUDA's backward pass runs in a thread of its own, and so has no Python frames."""
    if (trace := state.trace) is None:
        return []
    frames, frame = [], None if action == "snapshot" or _in_backward() else sys._getframe(1)
    while frame:
        if (code := frame.f_code).co_filename not in (_FILE, weakref.__file__):
            frames += [{"filename": code.co_filename, "line": frame.f_lineno, "name": code.co_name}]
        frame = frame.f_back
    more |= {"stream": 0, "time_us": time.time_ns() // 1000, "frames": frames}
    trace.append({"action": action, "size": size, **more})
    return frames


def _count(name, change):
    _now[name] += change
    _peak[name] = max(_peak[name], _now[name])
    (_added if change > 0 else _removed)[name] += abs(change)


def _blocks(start, memory, live):
    """The address, size, requested size and frames of each. A cached one has no request."""
    for address, block in [*sorted(live.copy().items()), (start + len(memory), (0, 0, []))]:
        if address > start:
            yield start, address - start, 0, []
        if block[0]:
            yield address, *block
        start = address + block[0]


def _set_fraction(fraction, device=None):
    state.allowed = int(fraction * _TOTAL)


def _mem_get_info(device=None):
    return standin.CARD_BYTES - standin.used(0), standin.CARD_BYTES


def _grow(size):
    allowed = min(state.allowed, standin.CARD_BYTES)
    size = 2 * M if size <= M else 20 * M if size < 10 * M else _round(size, 2 * M)
    if size > min(_mem_get_info()[0], allowed - _now["reserved"]):
        _empty_cache()
    if size > min(free := _mem_get_info()[0], allowed - _now["reserved"]):
        _note("oom", size, device_free=free)
        for observer in state.observers:
            observer(0, size, allowed, free)
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / M:.2f} MiB.")
    memory = mmap.mmap(-1, size)  # it is never touched, and only keeps the addresses ours
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    segments[start], standin.on_device[start] = (memory, {}), (0, size)
    _count("reserved", size)
    _note("segment_alloc", size, addr=start)
    return size, start, start


def _allocate(request, device=None, stream=None):
    """The smallest cached block that fits. A large one is split only if over 1 MiB is left."""
    _start()
    if not (size := _round(request, 512)):
        return 0
    if state.divisions > 1 and request > 512 * state.divisions:
        size = _round(request, 2 ** int(math.log2(request)) // state.divisions)
    is_oversize = 0 < state.max_split <= size  # it is never split, and wastes under 20 MiB
    fitting = [
        (room, address, start)
        for start, (memory, live) in list(segments.items())
        if (len(memory) == 2 * M) == (size <= M)
        for address, room, taken, _ in _blocks(start, memory, live)
        if room >= size and not taken and not size < state.max_split <= room
        if not (is_oversize and room >= size + 20 * M)
    ]
    room, address, start = min(fitting) if fitting else _grow(size)
    size = room if is_oversize or size > M >= room - size else size
    segments[start][1][address] = (size, request, _note("alloc", request, addr=address))
    _count("allocated", size)
    _count("blocks", 1)
    _count("requested", request)
    return address


def _free(address):
    for _, live in list(segments.values()):
        if block := live.pop(address, None):
            _count("allocated", -block[0])
            _count("blocks", -1)
            _count("requested", -block[1])
            _note("free_requested", block[1], addr=address)
            _note("free_completed", block[1], addr=address)


def _empty_cache():
    for start, (memory, live) in list(segments.items()):
        if not live:
            del segments[start], standin.on_device[start]
            _count("reserved", -len(memory))
            _note("segment_free", len(memory), addr=start)


def _stats(device):
    stats = {"max_split_size": state.max_split}
    names = {f"{name}_bytes": name for name in ("allocated", "requested", "reserved")}
    for name, key in (names | {"active_bytes": "allocated", "allocation": "blocks"}).items():
        tables = {"current": _now, "peak": _peak, "allocated": _added, "freed": _removed}
        stats[name] = {"all": {word: 0 if device else t[key] for word, t in tables.items()}}
    return stats


def _segment(start, memory, live):
    blocks = [
        {"address": address, "size": size, "requested_size": request, "frames": frames}
        | {"state": "active_allocated" if request else "inactive"}
        for address, size, request, frames in _blocks(start, memory, live)
    ]
    used = sum(block["size"] for block in blocks if block["requested_size"])
    return (
        {"device": 0, "address": start, "total_size": len(memory), "stream": 0, "blocks": blocks}
        | {"allocated_size": used, "active_size": used, "is_expandable": False, "frames": []}
        | {"requested_size": sum(block["requested_size"] for block in blocks)}
        | {"segment_type": "small" if len(memory) == 2 * M else "large", "segment_pool_id": (0, 0)}
    )


def _snapshot(*_, **__):
    _note("snapshot", _now["allocated"], addr=0)
    found = [_segment(start, *segment) for start, segment in sorted(segments.items())]
    settings = {"roundup_power2_divisions": {str(2**i): state.divisions for i in range(16)}}
    traces = [list(map(dict, list(state.trace or ()))), []]
    return {"segments": found, "device_traces": traces, "allocator_settings": settings}


def _record_history(enabled="all", *, max_entries=sys.maxsize, clear_history=False, **_):
    kept = () if clear_history else state.trace or ()
    state.trace = deque(kept, max_entries) if enabled else None


def _start():
    if not torch.cuda._initialized:
        torch.cuda._initialized = True
        for call, _ in torch.cuda._queued_calls:
            if not (getattr(call, "__module__", None) or "").startswith("torch."):
                call()


def _storage(thing):
    has_one = isinstance(thing, torch.Tensor) and torch._C._has_storage(thing)
    return torch._C.TensorBase.untyped_storage(thing) if has_one else None


def _is_cuda(tensor):
    with torch._C.DisableTorchFunction():
        return id(_storage(tensor)) in _storages


def _forget(key, address):
    del _storages[key]
    _free(address)


def _place(storage):
    """Gives a storage its block, or another if it has been resized."""
    key, size, reference = id(storage), storage.nbytes(), weakref.ref(storage)
    del storage  # or an error's traceback would keep it
    if (old := _storages.get(key)) is None or old[1] != size:
        address = _allocate(size)
        if old:
            old[2]()
        _storages[key] = (address, size, weakref.finalize(reference(), _forget, key, address))
        _storages[key][2].atexit = False


def _dispatch(self, operator, types, args=(), kwargs=None):
    kwargs, leaves = dict(kwargs or {}), torch.utils._pytree.tree_leaves
    inputs = {id(s) for s in map(_storage, leaves((args, kwargs))) if s is not None}
    if asked := getattr(kwargs.get("device"), "type", "") == "cuda":
        assert not kwargs["device"].index, "the stand-in has PyTorch on device 0 only"
        kwargs["device"] = torch.device("cpu")
    if asked and not inputs and isinstance(args[0], list):  # the host must not try a huge one
        size = math.prod(args[0]) * (kwargs.get("dtype") or torch.get_default_dtype()).itemsize
        if size > standin.CARD_BYTES:
            _grow(size)
    try:
        result = operator(*args, **kwargs)
        if asked or (inputs & _storages.keys() and not state.to_host):
            for storage in map(_storage, leaves(result)):
                # The backward pass fills buffers that it has made without naming the card.
                stays = id(storage) in inputs - _storages.keys() and not _in_backward()
                if storage is not None and storage.device.type == "cpu" and not stays:
                    _place(storage)
        return result
    finally:
        args = kwargs = result = storage = None


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        device = args[0].device
    goal = device or tensor.device
    goal = torch.device("cuda", goal.index or 0) if goal.type == "cuda" else goal
    moves, state.to_host = goal != tensor.device, goal.type != "cuda"
    try:
        how = (goal if moves else None, dtype, False, copy or moves)
        return torch._C.TensorBase.to(tensor, *how, memory_format=layout)
    finally:
        state.to_host, tensor = False, None


def _moving(make):
    """For the functions that copy data to a device without passing through the dispatcher."""

    def made(*args, device=None, requires_grad=False, **kwargs):
        tensor = make(*args, **kwargs) if device is None else _to(make(*args, **kwargs), device)
        return tensor.requires_grad_() if requires_grad else tensor

    return made


def _pose(module):
    global torch
    torch, cuda, base = module, module.cuda, module._C.TensorBase
    from torch.utils._python_dispatch import TorchDispatchMode

    def address(storage):
        known = _storages.get(id(storage))
        return known[0] if known else torch._C.StorageBase.data_ptr(storage)

    card = SimpleNamespace(name="Stand-in", total_memory=_TOTAL, major=8, minor=0)
    for name, function in {
        "_lazy_init": _start,
        "is_available": lambda: True,
        "_exchange_device": lambda _: 0,
        "_maybe_exchange_device": lambda _: 0,
        "device_count": lambda: 1,
        "current_device": lambda: _start() or 0,
        "is_current_stream_capturing": lambda: False,
        "manual_seed_all": lambda _: None,
        "synchronize": lambda device=None: _start(),
        "get_allocator_backend": lambda: "native",
        "get_device_properties": lambda device=None: card,
        "mem_get_info": _mem_get_info,
        "get_per_process_memory_fraction": lambda device=None: state.allowed / _TOTAL,
        "set_per_process_memory_fraction": _set_fraction,
        "empty_cache": _empty_cache,
        "caching_allocator_alloc": _allocate,
        "caching_allocator_delete": _free,
        "memory_snapshot": lambda *_, **__: _snapshot()["segments"],
        "_snapshot": _snapshot,
        "_record_memory_history": _record_history,
    }.items():
        for owner in (cuda, cuda.memory):
            if hasattr(owner, name):
                setattr(owner, name, function)
    torch._C._cuda_memoryStats = _stats
    torch._C._cuda_resetPeakMemoryStats = lambda _: dict.update(_peak, _now)
    torch._C._cuda_resetAccumulatedMemoryStats = lambda _: _added.clear() or _removed.clear()
    torch._C._cuda_isHistoryEnabled = lambda: state.trace is not None
    torch._C._cuda_attach_out_of_memory_observer = state.observers.append
    tensor, gpu = torch.Tensor, torch.device("cuda", 0)
    tensor.is_cuda, tensor.is_cpu = property(_is_cuda), property(lambda t: t.device.type == "cpu")
    tensor.device = property(lambda t: gpu if _is_cuda(t) else base.device.__get__(t))
    tensor.to, tensor.cpu = _to, lambda t: _to(t, "cpu")
    tensor.cuda = lambda t, device=None, non_blocking=False: _to(t, device or gpu)
    tensor.data_ptr = lambda t: address(_storage(t)) + t.storage_offset() * t.element_size()
    torch.UntypedStorage.data_ptr = address
    torch.tensor, torch.as_tensor = _moving(torch.tensor), _moving(torch.as_tensor)
    torch._C._ensureCUDADeviceGuardSet()
    methods = {"__torch_dispatch__": _dispatch, "_should_skip_dynamo": lambda: False}
    torch._C._push_on_torch_dispatch_stack(type("OnTheCard", (TorchDispatchMode,), methods)())


def _find_spec(name, path, target=None):
    if name == "torch" and (spec := PathFinder.find_spec(name, path, target)):
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: execute(module) or _pose(module)
        return spec
    return None


def _disowned(code):
    inner = tuple(_disowned(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=_FILE, co_consts=inner)


@functools.cache
def install():
    """Takes effect when PyTorch is imported, or now if it has been."""
    from memexplorer.sources.driver import Driver

    for function in [f for f in globals().values() if isinstance(f, FunctionType)]:
        function.__code__ = _disowned(function.__code__)
    standin.install()
    others, Driver.has_card = Driver.devices_in_use, lambda _: True
    Driver.devices_in_use = lambda self: sorted(
        {*others(self), *[0] * bool(torch and torch.cuda._initialized)}
    )
    if "torch" in sys.modules:
        _pose(sys.modules["torch"])
    else:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), SimpleNamespace(find_spec=_find_spec))
