"""PyTorch's allocations during a span, replayed from its own history."""

import sys
from bisect import bisect_right, insort
from typing import Any

import numpy as np

from ..core import events as ev
from ..core.history import joined
from ..core.record import Record
from ..core.spans import Batch, Span, Tally
from . import pytorch
from .patches import WhenImported

MAX_EVENTS = 200_000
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


class Trace:
    """If the user is recording that history, we only read it. Otherwise it is on for the span.

    Without `with_lines` there are only PyTorch's counters.
    """

    def __init__(self, record: Record, span: Span, *, with_lines: bool) -> None:
        self._record, self._span, self._is_ours = record, span, False
        self._start: dict[str, Any] | None = None
        self._events: list[ev.Rows] = []
        self._peaks = {space: self._highest(space) for space in filter(ev.is_torch, span.before)}
        self._importing = None
        if with_lines:  # it begins now, or when the user starts CUDA
            self._importing = WhenImported("torch", lambda t: t.cuda._lazy_call(self._begin))

    @staticmethod
    def _highest(space: int) -> int:
        return pytorch.counters(pytorch.running(), ev.device_of(space))[1]

    def _begin(self) -> None:
        torch = sys.modules["torch"]
        if self._span.end is None and pytorch.has_counters(torch):
            pytorch.observe_failures(torch)
            self._is_ours = not torch._C._cuda_isHistoryEnabled()
            if self._is_ours:
                torch.cuda.memory._record_memory_history(stacks="python", max_entries=MAX_EVENTS)
            self._start = torch.cuda.memory._snapshot()

    def stop(self) -> None:
        if self._importing:
            self._importing.cancel()
        if self._is_ours:
            pytorch.running().cuda.memory._record_memory_history(None)
        self._start, self._events = None, []  # PyTorch keeps a call that it has not made yet

    def read(self) -> None:
        """Add PyTorch's tallies to the span, whose `after` must be set."""
        span = self._span
        self._record.stacks.forget_lines()
        end = pytorch.running().cuda.memory._snapshot() if self._start else None
        for space in filter(ev.is_torch, span.after):
            start = span.before[space].live if space in span.before else 0
            net = span.after[space].live - start
            tally = self._replay(space, start, self._start, end) if self._start and end else None
            if tally is None or tally.net.total() != net:
                self._from_counters(space, start, net)
            elif tally.net or tally.count:
                span.tallies[space] = tally
        self._join_peaks()

    def _from_counters(self, space: int, start: int, net: int) -> None:
        high, now = self._highest(space), self._record.latest
        rose = high > self._peaks.get(space, 0)
        tally = Tally(start, max(high - start if rose else net, 0), now)
        if not (tally.peak or net):
            return
        tally.net[ev.NO_STACK] = tally.kept[ev.NO_STACK] = net
        tally.at_peak[ev.NO_STACK] = tally.peak
        self._span.tallies[space] = tally
        how = "has no lines" if rose else "has no lines, and its peak may have been higher"
        self._span.notes.append(
            f"PyTorch {how}: its history was off, or overflowed. `%%gpumem` turns it on."
        )
        rows = np.zeros(1, ev.EVENT)
        rows[["time", "level", "space", "kind"]] = (now, start + net, space, ev.UNSEEN)
        self._record.history.add(rows)

    def _join_peaks(self) -> None:
        """Both libraries together. Without the events of both, their peaks are added."""
        record, span = self._record, self._span
        if not (spaces := list(filter(ev.is_torch, span.tallies))):
            return
        cupy = record.history.between(span.start, record.latest)
        on_gpu = (cupy["space"] >= ev.CUDA) & (cupy["space"] < ev.TORCH)
        moves = (cupy["kind"] <= ev.UNSEEN) & (cupy["kind"] != ev.ADOPT)
        events = joined([cupy[on_gpu & moves], *self._events])
        events = events[np.argsort(events["time"], kind="stable")]
        exact = len(self._events) == len(spaces) and not record.is_thinned(span)

        def peak(group: list[int], cupy_peak: int) -> int:
            if exact:
                sizes = events["size"][np.isin(events["space"], group)]
                return int(np.cumsum(sizes).max(initial=0))
            return cupy_peak + sum(span.tally(space).peak for space in filter(ev.is_torch, group))

        for space in spaces:
            own = ev.cuda_space(space)
            span.device_peaks[own] = peak([own, space], span.tally(own).peak)
        span.gpu_peak = peak([space for space in span.tallies if space >= ev.CUDA], span.gpu_peak)

    def _stack(self, entry: dict[str, Any]) -> int:
        if calls := tuple((f["filename"], f["line"], f["name"]) for f in entry.get("frames", ())):
            return self._record.stacks.from_lines(calls)
        return self._record.stacks.cause("(PyTorch's backward pass)")  # it has no Python frames

    def _replay(
        self, space: int, level: int, start: dict[str, Any], end: dict[str, Any]
    ) -> Tally | None:
        """None if the history overflowed, or was started again."""
        record, device, tally = self._record, ev.device_of(space), Tally(level)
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
                time = record.latest - (trace[-1]["time_us"] - entry["time_us"]) * 1000
                rows.append((time, change, address, 1, 0, 0, stack, 0, space, kind, 0))
        if rows:
            events = np.array(rows, ev.EVENT)
            times = events["time"].clip(self._span.start + 1, record.latest)
            events["time"] = np.maximum.accumulate(times)
            events["level"] = level + np.cumsum(events["size"])
            tally.add(Batch(events, np.array(origins), slice(None)), 0)
            self._draw(space, events)
        return tally

    def _draw(self, space: int, events: ev.Rows) -> None:
        """Put the events on the timeline, but for those that an inner span has put there."""
        history = self._record.history
        events["kind"] = ev.UNSEEN  # they have no serials
        drawn = [last for _, last, rows in history.chunks if rows["space"][0] == space]
        if len(new := events[events["time"] > max(drawn, default=0)]):
            history.add(new)
        self._events.append(events)
