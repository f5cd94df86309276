"""PyTorch's allocator, once the user has imported and started it."""

import functools
import sys
from bisect import bisect_right, insort
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core import events as ev
from ..core.history import joined
from ..core.record import Record
from ..core.spans import Array, Batch, Level, Span, Tally

MAX_EVENTS = 200_000
_ROUNDING, _SMALLEST_LARGE_SPLIT = 512, 1 << 20
on_failure: list[Callable[[int, int], None]] = []


def running() -> Any:
    """The torch module, if it has started CUDA."""
    torch = sys.modules.get("torch")
    return torch if getattr(getattr(torch, "cuda", None), "_initialized", False) else None


def tensor_type() -> Any:
    return getattr(sys.modules.get("torch"), "Tensor", ())


@functools.cache
def _observe_failures(torch: Any) -> None:
    """An observer cannot be removed, so there is one for good, which forwards."""

    def observer(device: int, size: int, *_: int) -> None:
        for listener in on_failure:
            listener(ev.TORCH + device, size)

    torch._C._cuda_attach_out_of_memory_observer(observer)


def _stats(torch: Any, device: int) -> tuple[int, int, int]:
    stats = torch._C._cuda_memoryStats(device)
    allocated = stats["allocated_bytes"]["all"]
    return allocated["current"], allocated["peak"], stats["reserved_bytes"]["all"]["current"]


def levels(devices: list[int]) -> dict[int, Level]:
    found = {}
    for device in devices if (torch := running()) else ():
        _observe_failures(torch)
        live, peak, reserved = _stats(torch, device)
        if peak or reserved:
            found[ev.TORCH + device] = Level(live, reserved - live, limit=limit(device))
    return found


def limit(device: int) -> int | None:
    torch = running()
    share = (
        torch.cuda.get_per_process_memory_fraction(device)
        if hasattr(torch.cuda, "get_per_process_memory_fraction")
        else 1
    )
    return (
        round(share * torch.cuda.get_device_properties(device).total_memory) if share < 1 else None
    )


def set_limit(device: int, size: int | None) -> None:
    torch = running()
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min((size or total) / total, 1.0), device)


def live_blocks() -> Iterator[tuple[int, int, int]]:
    """The space, address and size of each."""
    for segment in torch.cuda.memory_snapshot() if (torch := running()) else ():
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


def named_tensors(variables: Mapping[str, Any], hidden: Mapping[str, Any]) -> dict[str, Array]:
    kind = tensor_type() if running() else ()
    tensors = (
        {name: v for name, v in list(variables.items()) if issubclass(type(v), kind)}
        if kind
        else {}
    )
    looks = {
        name: look_at(tensor) for name, tensor in tensors.items() if hidden.get(name) is not tensor
    }
    return {name: look.array for name, look in looks.items() if look}


class _Blocks:
    """The history gives requested sizes, and the counters count blocks: so we follow the splits."""

    def __init__(self, segments: list[dict[str, Any]]) -> None:
        self.sizes = {
            b["address"]: b["size"]
            for s in segments
            for b in s["blocks"]
            if b["state"] != "inactive"
        }
        self._ends = {s["address"] + s["total_size"] for s in segments}
        self._edges = sorted([*self.sizes, *self._ends])
        self._expandable = any(s.get("is_expandable") for s in segments)

    def follow(self, action: str, address: int, request: int) -> int:
        """The change in allocated bytes."""
        if action == "alloc":
            size = -(-request // _ROUNDING) * _ROUNDING
            at = bisect_right(self._edges, address)
            spare = self._edges[at] - address - size if at < len(self._edges) else 0
            whole = size > _SMALLEST_LARGE_SPLIT >= spare > 0 and not self._expandable
            self.sizes[address] = size + spare * whole
            insort(self._edges, address)
            return int(self.sizes[address])
        if action == "segment_alloc":
            insort(self._edges, address + request)
        elif action in ("free_completed", "segment_free"):
            edge = address + request * (action == "segment_free")
            if (at := bisect_right(self._edges, edge)) and self._edges[at - 1] == edge:
                del self._edges[at - 1]
        self._expandable |= action == "segment_map"
        return -int(self.sizes.pop(address, 0)) if action == "free_requested" else 0


class Trace:
    """PyTorch's allocations during one span, from its own history.

    If the user is recording that history, we only read it. Otherwise it is on for the span.
    """

    def __init__(self, span: Span) -> None:
        self._span, self._is_ours = span, False
        self._start: dict[str, Any] | None = None
        self._events: list[ev.Rows] = []
        torch = running()
        devices = [space - ev.TORCH for space in span.before if ev.is_torch(space)]
        self._peaks = {ev.TORCH + device: _stats(torch, device)[1] for device in devices}

    def begin(self) -> None:
        torch = sys.modules["torch"]
        if self._span.end is None and self._start is None:
            _observe_failures(torch)
            self._is_ours = not torch._C._cuda_isHistoryEnabled()
            if self._is_ours:
                torch.cuda.memory._record_memory_history(stacks="python", max_entries=MAX_EVENTS)
            self._start = torch.cuda.memory._snapshot()

    def finish(self, record: Record) -> None:
        torch, span = running(), self._span
        record.stacks.forget_lines()
        try:
            end = torch.cuda.memory._snapshot() if self._start else None
        finally:
            if self._is_ours:
                torch.cuda.memory._record_memory_history(None)
        for space in filter(ev.is_torch, span.after):
            tally = Tally(span.before[space].live if space in span.before else 0)
            net = span.after[space].live - tally.start
            if (
                end
                and self._start
                and self._replay(record, space, tally, self._start, end)
                and tally.net.total() == net
            ):
                span.tallies |= {space: tally} if tally.net or tally.count else {}
                continue
            high, tally = _stats(torch, space - ev.TORCH)[1], Tally(tally.start)
            rose = high > self._peaks.get(space, 0)
            tally.peak, tally.peak_time = max(high - tally.start if rose else net, 0), record.latest
            tally.net[ev.NO_STACK], tally.at_peak[ev.NO_STACK] = net, tally.peak
            if tally.peak or net:
                span.tallies[space] = tally
                how = "has no lines" if rose else "has no lines, and its peak may have been higher"
                span.notes.append(
                    f"PyTorch {how}: its history was off, or overflowed. `%%gpumem` turns it on."
                )
                rows = np.zeros(1, ev.EVENT)
                rows[["time", "level", "space", "kind"]] = (
                    record.latest,
                    tally.start + net,
                    space,
                    ev.UNSEEN,
                )
                record.history.add(rows)

        self._join_peaks(record)

    def _join_peaks(self, record: Record) -> None:
        """Both libraries together. Without the events of both, their peaks are added."""
        span = self._span
        spaces = list(filter(ev.is_torch, span.tallies))
        if not spaces:
            return
        cupy = record.history.between(span.start, record.latest)
        events = joined(
            [
                cupy[
                    (cupy["space"] >= ev.CUDA)
                    & (cupy["space"] < ev.TORCH)
                    & (cupy["kind"] <= ev.UNSEEN)
                    & (cupy["kind"] != ev.ADOPT)
                ],
                *self._events,
            ]
        )
        events = events[np.argsort(events["time"], kind="stable")]
        exact = len(self._events) == len(spaces) and not record.is_thinned(span)

        def peak(group: list[int], cupy_peak: int) -> int:
            apart = [cupy_peak, *(span.tally(space).peak for space in group if ev.is_torch(space))]
            together = np.cumsum(events["size"][np.isin(events["space"], group)]).max(initial=0)
            return int(together) if exact else sum(apart)

        for space in spaces:
            own = space - ev.TORCH + ev.CUDA
            span.device_peaks[own] = peak([own, space], span.tally(own).peak)
        span.gpu_peak = peak([space for space in span.tallies if space >= ev.CUDA], span.gpu_peak)

    def _replay(
        self, record: Record, space: int, tally: Tally, start: dict[str, Any], end: dict[str, Any]
    ) -> bool:
        device = space - ev.TORCH
        before, trace = start["device_traces"][device], end["device_traces"][device]
        if [(e["action"], e.get("addr")) for e in before[:50]] != [
            (e["action"], e.get("addr")) for e in trace[: len(before)][:50]
        ] or len(trace) >= MAX_EVENTS:
            return False
        blocks = _Blocks([segment for segment in start["segments"] if segment["device"] == device])
        made: dict[int, int] = {}
        rows, origins, stack = [], [], ev.NO_STACK
        for entry in trace[len(before) :]:
            if change := blocks.follow(entry["action"], entry.get("addr", 0), entry.get("size", 0)):
                # The backward pass runs in a thread with no Python frames.
                calls = tuple(
                    (f["filename"], f["line"], f["name"]) for f in entry.get("frames", ())
                )
                stack = (
                    record.stacks.from_lines(calls)
                    if calls
                    else record.stacks.cause("(PyTorch's backward pass)")
                )
                address = entry["addr"]
                origins.append(
                    made.setdefault(address, stack)
                    if change > 0
                    else made.pop(address, ev.OLDER_STACK)
                )
                time = record.latest - (trace[-1]["time_us"] - entry["time_us"]) * 1000
                rows.append(
                    (
                        time,
                        change,
                        address,
                        1,
                        0,
                        0,
                        stack,
                        0,
                        space,
                        ev.ALLOC if change > 0 else ev.FREE,
                        0,
                    )
                )
        if rows:
            events = np.array(rows, ev.EVENT)
            events["time"] = np.maximum.accumulate(
                events["time"].clip(self._span.start + 1, record.latest)
            )
            events["level"] = tally.start + np.cumsum(events["size"])
            tally.add(Batch(events, np.array(origins), slice(None)), 0)
            events["kind"] = ev.UNSEEN  # they only draw the timeline: they have no serials
            drawn = [
                rows["time"][-1] for *_, rows in record.history.chunks if rows["space"][0] == space
            ]
            if len(
                new := events[events["time"] > max(drawn, default=0)]
            ):  # an inner span drew its own
                record.history.add(new)
            self._events.append(events)
        return True
