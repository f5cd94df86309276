"""PyTorch's allocations during a span, replayed from its own history."""

import math
import time
from bisect import bisect_right, insort
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core import events as ev
from ...core import spaces as sp
from ...core.record import Record
from ...core.spans import Span
from ...core.totals import Batch, Level, Tally
from ..watching import Lifetime, Watch

MAX_EVENTS = 200_000
_SKEW = 5_000_000  # nanoseconds by which PyTorch's clock may differ from ours
_ROUNDING, _SMALLEST_LARGE_SPLIT = 512, 1 << 20
_OFF = "its history was off. `%%gpumem` turns it on."
_INCOMPLETE = "its history overflowed, or does not add up to its counters. Try fewer steps."
_OPPOSITES = {"segment_alloc": "segment_free", "segment_free": "segment_alloc"}


class _Blocks:
    """Models how PyTorch splits segments, to turn the history's requests into block sizes."""

    def __init__(self, snapshot: dict[str, Any], device: int, max_split: int) -> None:
        segments = [segment for segment in snapshot["segments"] if segment["device"] == device]
        blocks = [block for segment in segments for block in segment["blocks"]]
        self._sizes = {b["address"]: b["size"] for b in blocks if b["state"] != "inactive"}
        ends = {s["address"] + s["total_size"] for s in segments}
        self._edges = sorted([*self._sizes, *ends])
        self._expandable = any(s.get("is_expandable") for s in segments)
        settings = snapshot.get("allocator_settings", {})
        max_split = settings.get("max_split_size", max_split)  # the counters' is from the start
        self._max_split = max_split if max_split > 0 else math.inf
        self._divisions: dict[str, int] = settings.get("roundup_power2_divisions", {})

    def _rounded(self, request: int) -> int:
        """Rounds a request as PyTorch does, heeding `roundup_power2_divisions` (keyed by MiB)."""
        power = 1 << max(request.bit_length() - 1, 0)
        steps = self._divisions.get(str(min(max(power >> 20, 1), 1 << 15)), 0)
        unit = power // steps if steps > 1 and request > _ROUNDING * steps else _ROUNDING
        return -(-request // unit) * unit

    def _size(self, address: int, request: int) -> int:
        """Returns a block's size, with any remainder that PyTorch would not split off."""
        size, at = self._rounded(request), bisect_right(self._edges, address)
        if self._expandable or size <= _SMALLEST_LARGE_SPLIT or at == len(self._edges):
            return size
        room = self._edges[at] - address
        is_split = size < self._max_split and room - size > _SMALLEST_LARGE_SPLIT
        return size if is_split else max(room, size)

    def _drop(self, edge: int) -> None:
        if (at := bisect_right(self._edges, edge)) and self._edges[at - 1] == edge:
            del self._edges[at - 1]

    def follow(self, action: str, address: int, request: int) -> int:
        """Applies one entry of the history, and returns the change in allocated bytes."""
        if action == "alloc":
            self._sizes[address] = self._size(address, request)
            insort(self._edges, address)
            return int(self._sizes[address])
        if action == "free_requested":
            return -int(self._sizes.pop(address, 0))
        if action == "segment_alloc":
            insort(self._edges, address + request)
        elif action == "segment_free":
            self._drop(address + request)
        elif action == "free_completed":
            self._drop(address)
        self._expandable |= action == "segment_map"
        return 0

    def undo(self, action: str, address: int, request: int) -> int:
        """Reverts one entry of the history, and returns the change in allocated bytes."""
        self._expandable |= action == "segment_unmap"
        if action == "free_completed":
            insort(self._edges, address)
        elif action == "free_requested":
            self._sizes[address] = self._size(address, request)
            return int(self._sizes[address])
        elif action == "alloc":
            self._drop(address)
            return self.follow("free_requested", address, request)
        elif action in _OPPOSITES:
            self.follow(_OPPOSITES[action], address, request)
        return 0


def _opening(trace: list[dict[str, Any]]) -> list[object]:
    return [(entry["action"], entry.get("addr")) for entry in trace[:50]]


class Trace(Watch):
    """Works out a span's totals and lines from PyTorch's history of allocations.

    If the user is recording that history, we only read it. Otherwise it is on for the span. Until
    `begin` there are only PyTorch's counters.
    """

    def __init__(
        self,
        record: Record,
        span: Span,
        library: sp.GpuLibrary,
        lifetime: Callable[[int], Lifetime],
        torch: Any,
    ) -> None:
        super().__init__(record, span, library, lifetime)
        self._torch, self._is_ours = torch, False
        self._start: dict[str, Any] | None = None

    def begin(self) -> None:
        if self.span.end is None:
            memory = self._torch.cuda.memory
            self._is_ours = not self._torch._C._cuda_isHistoryEnabled()
            if self._is_ours:
                memory._record_memory_history(stacks="python", max_entries=MAX_EVENTS)
            self._start = memory._snapshot()

    def stop(self) -> None:
        if self._is_ours:
            self._torch.cuda.memory._record_memory_history(None)

    def read(self) -> None:
        self.record.stacks.forget_lines()
        end = self._torch.cuda.memory._snapshot() if self._start else None
        for space, start, net in self.changes():
            if self._start and end:
                if self._replay(space, start, net, self._start, end):
                    continue
                self._rewind(space, start + net, self._start, end)
            self.span.notes += self.from_counters(space, start, net)
            if space in self.span.tallies:
                self.span.notes.append(f"PyTorch has no lines: {_INCOMPLETE if end else _OFF}")

    def _blocks(self, snapshot: dict[str, Any], device: int) -> _Blocks:
        stats = self._torch._C._cuda_memoryStats(device)
        return _Blocks(snapshot, device, stats.get("max_split_size", -1))

    def _rewind(self, space: int, level: int, start: dict[str, Any], end: dict[str, Any]) -> None:
        """Go back through what is left of the history, whose highest level may be the peak."""
        device = sp.device_of(space)
        began = max((entry["time_us"] for entry in start["device_traces"][device][-1:]), default=0)
        blocks, highest = self._blocks(end, device), level
        for entry in reversed(end["device_traces"][device]):
            if entry["time_us"] <= began:
                break
            level += blocks.undo(entry["action"], entry.get("addr", 0), entry.get("size", 0))
            highest = max(highest, level)
        is_up_to_date = self._torch._C._cuda_isHistoryEnabled()
        if is_up_to_date and highest <= (self._lifetime(space).highest or 0):
            self.see({space: Level(highest)})

    def _stack(self, entry: dict[str, Any]) -> int:
        if calls := tuple((f["filename"], f["line"], f["name"]) for f in entry.get("frames", ())):
            return self.record.stacks.from_lines(calls)
        return self.record.stacks.cause("(PyTorch's backward pass)")  # it has no Python frames

    def _replay(
        self, space: int, level: int, net: int, start: dict[str, Any], end: dict[str, Any]
    ) -> bool:
        """Add a tally with lines, if the history is complete and agrees with the counters."""
        record, device, tally = self.record, sp.device_of(space), Tally(level)
        before, trace = start["device_traces"][device], end["device_traces"][device]
        if _opening(before) != _opening(trace[: len(before)]) or len(trace) >= MAX_EVENTS:
            return False
        blocks = self._blocks(start, device)
        made: dict[int, int] = {}
        rows, origins = [], []
        for entry in trace[len(before) :]:
            address = entry.get("addr", 0)
            if change := blocks.follow(entry["action"], address, entry.get("size", 0)):
                stack, kind = self._stack(entry), ev.ALLOC if change > 0 else ev.FREE
                if kind == ev.ALLOC:
                    origins.append(made.setdefault(address, stack))
                else:
                    origins.append(made.pop(address, ev.OLDER_STACK))
                rows.append(
                    (entry["time_us"] * 1000, change, address, 1, 0, 0, stack, 0, space, kind, 0)
                )
        changes, allocated = [row[1] for row in rows], self.turnover(space, net)[1]
        if sum(changes) != net or allocated not in (None, sum(x for x in changes if x > 0)):
            return False
        if rows:
            events = np.array(rows, ev.EVENT)
            times = self._on_our_clock(events["time"]).clip(self.span.start + 1, record.latest)
            events["time"] = np.maximum.accumulate(times)
            events["level"] = level + np.cumsum(events["size"])
            tally.add(Batch(events, np.array(origins), slice(None)), 0)
            self.span.tallies[space] = tally
            self._draw(space, events)
        return True

    def _on_our_clock(self, times: ev.Ints) -> ev.Ints:
        """Converts times of day to our clock. If theirs has jumped, the last is taken to be now."""
        ours = times + (time.perf_counter_ns() - time.time_ns())
        is_inside = self.span.start - _SKEW <= ours[0] and ours[-1] <= self.record.latest + _SKEW
        return ours if is_inside else times + (self.record.latest - int(times[-1]))

    def _draw(self, space: int, events: ev.Rows) -> None:
        """Put the events on the timeline, but for those that an inner span has put there."""
        history = self.record.history
        events["kind"] = ev.UNSEEN  # they have no serials
        drawn = [last for _, last, rows in history.chunks if rows["space"][0] == space]
        if len(new := events[events["time"] > max(drawn, default=0)]):
            history.add(new)
        self.events[space] = events
