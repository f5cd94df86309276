"""PyTorch's caching allocator, once the user has started it."""

import math
import sys
import threading
import weakref
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from ...core import spaces as sp
from ...core.faults import shielded
from ...core.observations import Chunk, Failure
from ...core.sizes import MIB, format_size
from ...core.spans import Span
from ...core.totals import Level
from ..source import GRAPH, Block, Cap, Desk, FailedRequest, Look, MemorySource
from ..watching import Lifetime, Watch
from .pytorch_history import Trace

_CUBLAS_WORKSPACES = (32 * MIB, 8320 << 10)  # for each stream: from Hopper on, and before
_listening: weakref.WeakSet["PytorchSource"] = weakref.WeakSet()


@cache
def _observe_failures(torch: Any) -> None:
    """Installs one observer that tells the current sources, since PyTorch cannot remove any."""

    def observer(device: int, size: int, *_: int) -> None:
        for source in list(_listening):
            source.desk.note_failure(FailedRequest(source.space(device), size), sys._getframe())

    torch._C._cuda_attach_out_of_memory_observer(observer)


class PytorchSource(MemorySource):
    """Reads PyTorch's counters, and its history where a span needs lines."""

    seen = "events under %%gpumem and track, and counters otherwise"
    sharing = (
        "import torch, rmm.allocators.torch as a; "
        "torch.cuda.memory.change_current_allocator(a.rmm_torch_allocator)"
    )

    def __init__(self, library: sp.GpuLibrary, module: Any, desk: Desk) -> None:
        super().__init__(library, module, desk)
        self._limits: dict[int, int | None] = {}  # those that we have set, by device
        self._is_waiting = False
        self._starter: int | None = None  # the thread that is starting it just now

    @property
    def is_running(self) -> bool:
        has_started = getattr(getattr(self.module, "cuda", None), "_initialized", False)
        return bool(has_started) or self._starter == threading.get_ident()

    def has_counters(self) -> bool:
        """Whether the native allocator is running. With any other, asking for counters raises."""
        return self.is_running and bool(self.module.cuda.get_allocator_backend() == "native")

    def attach(self, *, is_fresh: bool) -> None:
        _listening.add(self)

    def detach(self) -> None:
        _listening.discard(self)

    def _stats(self, device: int) -> dict[str, Any]:
        return dict(self.module._C._cuda_memoryStats(device))

    def lifetime(self, space: int) -> Lifetime:
        stats = self._stats(sp.device_of(space))
        live, blocks = stats["allocated_bytes"]["all"], stats.get("allocation", {}).get("all", {})
        return Lifetime(
            live["peak"], blocks.get("allocated"), live.get("allocated"), live.get("freed", 0)
        )

    def counters(self, devices: list[int]) -> dict[int, Level]:
        if not self.has_counters():
            return {}
        found = {}
        for device in devices:
            _observe_failures(self.module)
            stats = self._stats(device)
            live, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            if live["peak"] or live.get("allocated") or reserved["current"]:
                cached, limit = reserved["current"] - live["current"], self._limit(device)
                found[self.space(device)] = Level(live["current"], cached, limit=limit)
        return found

    def first_uses(self) -> int:
        return 2 if self.is_running else 1

    def problems(self, span: Span | None) -> list[str]:
        if not self.is_running or self.has_counters():
            return []
        backend = self.module.cuda.get_allocator_backend()
        where = "RMM's" if "rmm.allocators.torch" in sys.modules else "outside the pool"
        return [f"PyTorch's memory counts as {where}, since its allocator is `{backend}`."]

    def watch(self, span: Span, *, with_lines: bool) -> Watch:
        trace = Trace(self.desk.record, span, self.library, self.lifetime, self.module)
        start = partial(self._started, weakref.ref(trace) if with_lines else None)
        if with_lines or not (self.is_running or self._is_waiting):
            self._is_waiting = True
            self.module.cuda._lazy_call(start)  # now, or when the user starts CUDA
        return trace

    def _started(self, trace: "weakref.ref[Trace] | None") -> None:
        """Begins to watch. PyTorch calls this as it starts CUDA, before it says that it has."""
        self._starter = threading.get_ident()
        with shielded("watching PyTorch"):
            if self in _listening and self.has_counters():
                _observe_failures(self.module)
                self.desk.share()
                if trace and (watching := trace()):
                    watching.begin()
        self._starter = None

    def _segments(self) -> list[dict[str, Any]]:
        return list(self.module.cuda.memory_snapshot()) if self.has_counters() else []

    def blocks(self) -> Iterator[Block]:
        for segment in self._segments():
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    yield Block(self.space(segment["device"]), block["address"], block["size"])

    def guess(self, size: int, *, is_block: bool) -> str:
        return "probably cuBLAS's workspace" if is_block and size in _CUBLAS_WORKSPACES else ""

    def lends(self, address: int) -> bool:
        return any(0 <= address - block.address < block.size for block in self.blocks())

    def release(self) -> None:
        if self.is_running:
            self.module.cuda.empty_cache()

    def _tells_its_limit(self) -> bool:
        """Whether PyTorch's limit can be read, and so put back later. In 2.4 and 2.5 it cannot."""
        return hasattr(self.module.cuda, "get_per_process_memory_fraction")

    def _total(self, device: int) -> int:
        return int(self.module.cuda.get_device_properties(device).total_memory)

    def _limit(self, device: int) -> int | None:
        if not self._tells_its_limit():
            return self._limits.get(device)
        share = self.module.cuda.get_per_process_memory_fraction(device)
        return round(share * self._total(device)) if share < 1 else None

    def _set_limit(self, device: int, size: int | None) -> None:
        self._limits[device], total = size, self._total(device)
        share = min((size or total) / total, 1.0)
        if size and int(share * total) < size < total:  # it rounds down, and would lose a byte
            share = math.nextafter(share, 1)
        with self.module.cuda.device(device):  # or it would make that the current one
            self.module.cuda.set_per_process_memory_fraction(share, device)

    def cap(self, device: int) -> Cap | None:
        get, put = partial(self._limit, device), partial(self._set_limit, device)
        return Cap(self.library, get, put) if self.has_counters() else None

    def charged(self, device: int) -> int:
        if not self.has_counters():
            return 0
        return int(self._stats(device)["reserved_bytes"]["all"]["current"])

    def left_out(self, *, is_passing: bool) -> str:
        if self.is_running and not self.has_counters():
            return "it does not use its own allocator"
        is_known = not is_passing or self._tells_its_limit() or any(self._limits.values())
        return "" if is_known else "its own could not be put back afterwards"

    def failed_request(self, error: BaseException) -> FailedRequest | None:
        """Recognises PyTorch's error. The size is left out, since the observer has reported it."""
        is_own = type(error) is getattr(self.module.cuda, "OutOfMemoryError", None)
        return FailedRequest(self.space(0), 0) if is_own else None

    def explain(self, failure: Failure) -> Failure:
        device = sp.device_of(failure.space)
        if failure.space != self.space(device):
            return failure
        chunks = [
            Chunk(block["address"], block["size"], s["address"], s["total_size"], s["stream"])
            for s in self._segments()
            for block in s["blocks"]
            if s["device"] == device and block["state"] == "inactive"
        ]
        most, hint = self._stats(device).get("max_split_size", -1), failure.hint
        unsplit = [c.size for c in chunks if 0 < most <= c.size and c.size > failure.size]
        if unsplit:
            hint = (
                f"With `max_split_size_mb:{most // MIB}`, PyTorch does not cut it from its cached "
                f"block of {format_size(max(unsplit))}."
            )
        if (level := failure.level).total is None:
            free, total = self.module.cuda.mem_get_info(device)
            level = level._replace(free=free, total=total)
        return failure._replace(level=level, chunks=chunks, hint=hint)

    def array_types(self) -> tuple[type, ...]:
        return (self.module.Tensor,)

    def look(self, tensor: Any) -> list[Look]:
        torch = self.module
        with torch._C.DisableTorchFunction():
            if not tensor.is_cuda or tensor.layout != torch.strided:
                return []
            storage, dtype = tensor.untyped_storage(), str(tensor.dtype).removeprefix("torch.")
            role = "" if tensor.grad_fn is None else "graph"
            role = "parameter" if issubclass(type(tensor), torch.nn.Parameter) else role
            shape, space = tuple(tensor.shape), self.space(tensor.device.index)
            return [Look(storage.data_ptr(), shape, dtype, storage.nbytes(), space, role)]

    def opens(self, kind: type) -> bool:
        """Whether it is a class of tensors or of autograd's nodes, which share no base class."""
        members = (vars(base) for base in type.mro(kind))
        return issubclass(kind, self.module.Tensor) or any("next_functions" in m for m in members)

    def insides(self, thing: Any) -> Iterator[tuple[str, Any]]:
        """Yields gradients, nodes and saved tensors (raw, since unpacking them can run hooks)."""
        if issubclass(type(thing), self.module.Tensor):
            with self.module._C.DisableTorchFunction():
                step = (".grad", thing.grad) if thing.is_leaf else (GRAPH, thing.grad_fn)
            yield step
            return
        yield from (("", node) for node, _ in thing.next_functions)
        for name in (name for name in dir(type(thing)) if name.startswith("_raw_saved_")):
            try:
                saved = getattr(thing, name)
            except RuntimeError:  # the backward pass has freed it
                continue
            for each in saved if type(saved) is tuple else [saved]:
                yield "", getattr(each, "data", None)
