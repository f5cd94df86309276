"""PyTorch's allocations during a span, replayed from its own history."""

import time
from bisect import bisect_right, insort
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core import events as ev
from ...core import spaces as sp
from ...core.record import Record
from ...core.spans import Span
from ...core.totals import Batch, Tally
from ..watching import Watch

MAX_EVENTS = 200_000
_SKEW = 5_000_000  # nanoseconds
_ROUNDING, _SMALLEST_LARGE_SPLIT = 512, 1 << 20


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


def _opening(trace: list[dict[str, Any]]) -> list[object]:
    return [(entry["action"], entry.get("addr")) for entry in trace[:50]]


class Trace(Watch):
    """If the user is recording that history, we only read it. Otherwise it is on for the span.

    Until `begin` there are only PyTorch's counters.
    """

    def __init__(
        self,
        record: Record,
        span: Span,
        library: sp.Library,
        highest: Callable[[int], int],
        torch: Any,
    ) -> None:
        super().__init__(record, span, library, highest)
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
            tally = self._replay(space, start, self._start, end) if self._start and end else None
            if tally is not None and tally.net.total() == net:
                if tally.net or tally.count:
                    self.span.tallies[space] = tally
                continue
            self.events.pop(space, None)
            if (is_exact := self.from_counters(space, start, net)) is not None:
                how = "has no lines" + ", and its peak may have been higher" * (not is_exact)
                self.span.notes.append(
                    f"PyTorch {how}: its history was off, or overflowed. `%%gpumem` turns it on."
                )

    def _stack(self, entry: dict[str, Any]) -> int:
        if calls := tuple((f["filename"], f["line"], f["name"]) for f in entry.get("frames", ())):
            return self.record.stacks.from_lines(calls)
        return self.record.stacks.cause("(PyTorch's backward pass)")  # it has no Python frames

    def _replay(
        self, space: int, level: int, start: dict[str, Any], end: dict[str, Any]
    ) -> Tally | None:
        """None if the history overflowed, or was started again."""
        record, device, tally = self.record, sp.device_of(space), Tally(level)
        before, trace = start["device_traces"][device], end["device_traces"][device]
        if _opening(before) != _opening(trace[: len(before)]) or len(trace) >= MAX_EVENTS:
            return None
        blocks = _Blocks([segment for segment in start["segments"] if segment["device"] == device])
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
        if rows:
            events = np.array(rows, ev.EVENT)
            times = self._on_our_clock(events["time"]).clip(self.span.start + 1, record.latest)
            events["time"] = np.maximum.accumulate(times)
            events["level"] = level + np.cumsum(events["size"])
            tally.add(Batch(events, np.array(origins), slice(None)), 0)
            self._draw(space, events)
        return tally

    def _on_our_clock(self, times: ev.Ints) -> ev.Ints:
        """They are times of day. If that clock has jumped, the last is taken to be now."""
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
