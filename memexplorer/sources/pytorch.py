"""PyTorch's allocator, once the user has imported and started it."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ..core import events as ev
from ..core.names import Array
from ..core.recorder import hot
from ..core.spans import Level

on_failure: list[Callable[[int, int], None]] = []
_limits: dict[int, int | None] = {}  # those that we have set, by device


def running() -> Any:
    """The torch module, if it has started CUDA."""
    torch = sys.modules.get("torch")
    return torch if getattr(getattr(torch, "cuda", None), "_initialized", False) else None


def has_counters(torch: Any) -> bool:
    """Under `cudaMallocAsync` or a pluggable allocator, asking for them or the history raises."""
    return bool(torch.cuda.get_allocator_backend() == "native")


def counting() -> Any:
    """The torch module, if it has started CUDA with an allocator that we can read."""
    return torch if (torch := running()) and has_counters(torch) else None


def problems() -> list[str]:
    if not (torch := running()) or has_counters(torch):
        return []
    backend = torch.cuda.get_allocator_backend()
    return [f"PyTorch's memory counts as outside the pool, since its allocator is `{backend}`."]


def tensor_type() -> Any:
    return getattr(sys.modules.get("torch"), "Tensor", ())


@functools.cache
def observe_failures(torch: Any) -> None:
    """An observer cannot be removed, so there is one for good, which forwards."""

    def observer(device: int, size: int, *_: int) -> None:
        for listener in on_failure:
            listener(ev.TORCH + device, size)

    torch._C._cuda_attach_out_of_memory_observer(observer)


def counters(torch: Any, device: int) -> tuple[int, int, int]:
    """The live bytes, their highest so far, and the reserved bytes."""
    stats = torch._C._cuda_memoryStats(device)
    allocated = stats["allocated_bytes"]["all"]
    return allocated["current"], allocated["peak"], stats["reserved_bytes"]["all"]["current"]


def levels(devices: list[int]) -> dict[int, Level]:
    found = {}
    for device in devices if (torch := counting()) else ():
        observe_failures(torch)
        live, peak, reserved = counters(torch, device)
        if peak or reserved:
            found[ev.TORCH + device] = Level(live, reserved - live, limit=limit(device))
    return found


def tells_its_limit() -> bool:
    """PyTorch 2.4 and 2.5 do not, so there the user's own limit could not be put back."""
    return hasattr(running().cuda, "get_per_process_memory_fraction")


def limit(device: int) -> int | None:
    if not tells_its_limit():
        return _limits.get(device)
    cuda = running().cuda
    share = cuda.get_per_process_memory_fraction(device)
    return round(share * cuda.get_device_properties(device).total_memory) if share < 1 else None


def set_limit(device: int, size: int | None) -> None:
    if size != limit(device):
        torch, _limits[device] = running(), size
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min((size or total) / total, 1.0), device)


def live_blocks() -> Iterator[tuple[int, int, int]]:
    """The space, address and size of each."""
    for segment in torch.cuda.memory_snapshot() if (torch := counting()) else ():
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                yield ev.TORCH + segment["device"], block["address"], block["size"]


class Look(NamedTuple):
    """A CUDA tensor. `array.serial` is the address of its storage."""

    array: Array
    is_parameter: bool
    has_graph: bool


def look_at(tensor: Any) -> Look | None:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        if not tensor.is_cuda or tensor.layout != torch.strided:
            return None
        storage, dtype = tensor.untyped_storage(), str(tensor.dtype).removeprefix("torch.")
        array = Array(
            storage.data_ptr(),
            tuple(tensor.shape),
            dtype,
            storage.nbytes(),
            ev.TORCH + tensor.device.index,
        )
        return Look(array, issubclass(type(tensor), torch.nn.Parameter), tensor.grad_fn is not None)


def gradient(tensor: Any) -> Any:
    with sys.modules["torch"]._C.DisableTorchFunction():
        return tensor.grad if tensor.is_leaf else None


def named_tensors(variables: dict[str, Any], hidden: Mapping[str, Any]) -> dict[str, Array]:
    looks = {
        name: look_at(value)
        for name, value in hot.without_text(variables).items()
        if issubclass(type(value), tensor_type()) and hidden.get(name) is not value
    }
    return {name: look.array for name, look in looks.items() if look}
