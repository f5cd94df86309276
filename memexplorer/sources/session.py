"""The process's one recording: it attaches the sources, samples them and cuts time into spans."""

import atexit
import importlib.util
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ..core import events as ev
from ..core.faults import shielded
from ..core.record import Record
from ..core.recorder import COMPILED, MUTE, hot, own_work, uninterrupted
from ..core.spans import Allocator, Level, Span
from . import failures, probes, pytorch, streams
from .arrays import named_arrays
from .cupy_pools import CupyPools
from .nvml import Cards
from .patches import Patches, WhenImported
from .pinned import Pinned
from .shell import Shell
from .transfers import Transfers

_current: "Session | None" = None
_starting = threading.Lock()
_LIBRARIES = ("cublas", "cusolver", "cusparse", "curand", "cudnn", "cutensor", "nccl")


def current() -> "Session | None":
    return _current


def get() -> "Session":
    """The session, made on first use. It records only while something holds it."""
    global _current
    with _starting, own_work():
        if _current is None:
            _current = Session()
        return _current


def for_python() -> "Session":
    """The session, recording from now on unless somebody else has already seen to that."""
    session = get()
    if "notebook" not in session.holds:
        session.hold("python")
    return session


def writing(record: Record) -> "Session | None":
    """The session that is still writing this record."""
    return _current if _current and _current.record is record else None


@contextmanager
def reading(record: Record) -> Iterator[None]:
    """Bring a record up to date if it is still being written, and keep it still."""
    session = writing(record)
    with own_work(), session.books() if session else record.lock:
        yield


@atexit.register
def stop() -> None:
    """Take every hook out again."""
    global _current
    session, _current = _current, None
    if session is not None:
        session.shut_down()


def _leave_to_parent() -> None:
    """A forked child has no thread to drain its events."""
    global _current, _starting
    _current, _starting = None, threading.Lock()
    hot.reset(None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)


class Session:
    def __init__(self) -> None:
        self._wake: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        # `put` is written in C, so asking for a drain runs no Python code on the hot path.
        self._first_serial = hot.reset(self._wake.put, self._on_failure)  # type: ignore[arg-type]
        self.record = Record(self._first_serial)
        self.cards = Cards()
        self.cupy: CupyPools | None = None
        self.pinned: Pinned | None = None
        self.transfers: Transfers | None = None
        self.holds: list[object] = []
        self.host_limit: int | None = None
        self.shell = Shell()
        self._importing: WhenImported | None = None
        self._closed = False
        self.listeners: list[
            Callable[[list[Span]], None]
        ] = []  # told before a span opens or closes
        self._traces: dict[Span, pytorch.Trace] = {}
        self._torch: WhenImported | None = None
        pytorch.on_failure[:] = [self._on_failure]
        self._lasting = Patches()  # those that must stay while recording is paused
        self._probed: set[object] = set()
        self.has_cupy = "cupy" in sys.modules or importlib.util.find_spec("cupy") is not None
        self.record.tracks_host = COMPILED
        self.record.tracks_gpu = self.cards.driver.has_card() and (
            self.has_cupy or importlib.util.find_spec("torch") is not None
        )
        self._thread = threading.Thread(target=self._work, name="memexplorer", daemon=True)
        self._thread.start()

    @contextmanager
    def books(self) -> Iterator[Record]:
        """The record, up to date and for this thread alone."""
        with uninterrupted(), own_work(), self.record.lock:
            self._drain()
            yield self.record

    def hold(self, reason: object) -> None:
        """Record until every reason has been dropped."""
        with self.books():
            if reason not in self.holds:
                self.holds.append(reason)
                if len(self.holds) == 1:
                    hot.record(True)
                    older = "cupy" in sys.modules
                    self._importing = WhenImported("cupy", lambda cupy: self._attach(cupy, older))

    def drop(self, *reasons: object) -> None:
        with self.books():
            self.holds = [other for other in self.holds if other not in reasons]
            if not self.holds and self._importing:
                hot.record(False)
                self._importing.cancel()
                self._importing = None
                for source in (self.cupy, self.pinned, self.transfers):
                    if source:
                        source.detach()

    @contextmanager
    def holding(self) -> Iterator["Session"]:
        self.hold(reason := object())
        try:
            yield self
        finally:
            self.drop(reason)

    def shut_down(self) -> None:
        self.drop(*self.holds)
        with self.books():
            self._closed = True
            hot.reset(None, None)
            self.cards.close()
            pytorch.on_failure.clear()
            self._lasting.undo()
        self._wake.put(None)
        self._thread.join(2)

    def _attach(self, cupy: Any, has_older_blocks: bool) -> None:
        with self.books() as record:
            first = self.cupy is None
            self.cupy, self.pinned = self.cupy or CupyPools(cupy), self.pinned or Pinned(cupy)
            if first:
                streams.watch(cupy, self._lasting, is_fresh=not has_older_blocks)
            self.cupy.attach()
            self.pinned.attach()
            self.transfers = self.transfers or Transfers(cupy, is_fresh=not has_older_blocks)
            self.transfers.attach()
            if has_older_blocks and (first or any(self._unseen().values())):
                self.cupy.adopt(self._first_serial)
                self.pinned.adopt(self._first_serial)
            if not record.tracks_gpu:
                with suppress(Exception):  # we saw no card, but CuPy has the last word
                    record.tracks_gpu = cupy.cuda.runtime.getDeviceCount() > 0

    def open(self, name: str | None, cell: int | None, *, is_cell: bool, probed: bool) -> Span:
        self._tell_listeners()
        with self.books() as record:
            if self.cupy:
                self.cupy.refresh()
            before = self.levels()
            span = Span(name, cell, record.latest, record.next_serial, is_cell, before=before)
            span.allocators, span.first_uses = (self._allocator(),) * 2, -self._first_uses()
            record.open.append(span)
            if probed:
                span.probes, self._probed = [], set()
                hot.watch_sites(self._on_site)
            self._traces[span] = pytorch.Trace(span)
            if probed and self.record.tracks_gpu:
                if self._torch:
                    self._torch.cancel()
                self._torch = WhenImported("torch", self._trace_torch)
        self._wake.put(None)
        return span

    def _trace_torch(self, torch: Any) -> None:
        for span, trace in self._traces.items():
            if span.probes is not None:
                torch.cuda._lazy_call(trace.begin)  # now, or when the user starts CUDA

    def _tell_listeners(self) -> None:
        for listener in self.listeners:
            with shielded("asking the workers"), own_work():
                listener(list(self.record.open))

    def close(self, span: Span, variables: Mapping[str, Any], *, keep: bool = True) -> None:
        self._tell_listeners()
        with self.books() as record:
            trace = self._traces.pop(span)
            try:
                span.names = named_arrays(variables, self.shell.hidden())
                span.after = self.levels()
                if pytorch.running():
                    with shielded("reading PyTorch's history"):
                        span.tensors = pytorch.named_tensors(variables, self.shell.hidden())
                        trace.finish(record)
                span.notes += self.problems()
                span.allocators = (span.allocators[0], self._allocator())
                span.first_uses += self._first_uses()
                if record.spans:  # most names are unchanged from span to span: store them once
                    known = record.spans[-1].names
                    span.names = {
                        k: known[k] if known.get(k) == a else a for k, a in span.names.items()
                    }
            finally:
                span.end = record.latest
                record.open.remove(span)
                record.spans += [span] * keep
                if all(other.probes is None for other in record.open):
                    hot.watch_sites(None)
                    if self._torch:
                        self._torch.cancel()

    def _allocator(self) -> Allocator:
        return self.cupy.allocator() if self.cupy else Allocator()

    def _first_uses(self) -> int:
        """Rises with a CUDA library's first import, or a new FFT plan."""
        if not self.record.devices:
            return 0
        count = sum(f"cupy_backends.cuda.libs.{name}" in sys.modules for name in _LIBRARIES)
        with suppress(Exception):
            if self.cupy and "cupy.cuda.cufft" in sys.modules:
                count += 1 + len(list(self.cupy.cupy.fft.config.get_plan_cache()))
        return count + bool(pytorch.running())

    def problems(self) -> list[str]:
        """Why figures are missing, each in one line."""
        reasons = dict.fromkeys(reason for reason in self.cards.problems.values() if reason)
        notes = [f"Memory outside the pool is unavailable: {reason}." for reason in reasons]
        if not (self.record.tracks_host or self.record.tracks_gpu):
            notes.append("Nothing is tracked: there is no GPU, and host tracking needs a compiler.")
        return notes

    def levels(self) -> dict[int, Level]:
        """Every space's state now, squared with the pools' own counters. Needs `books`."""
        self._drain()
        if self.holds:
            for space, difference in self._unseen().items():
                if difference:
                    hot.note(ev.UNSEEN, space, 0, difference, ev.POOLED)
            self._drain()
        return self._sample()

    def _unseen(self) -> dict[int, int]:
        """Per space, what the pools count but we did not see. Empty while threads allocate."""
        if self.cupy is None:
            return {}
        for search in (False, True):
            orphans = self.record.blocks.live_among(self.cupy.orphans(search=search))
            pools = self.cupy.pools()
            unseen = {
                space: sum(pool.used_bytes() for pool in pools.get(space, ()))
                + int(orphans["size"][orphans["space"] == space].sum())
                - self.record.pooled[space]
                for space in {*pools, *self.record.pooled}
                if ev.is_gpu(space)
            }
            if min(unseen.values(), default=0) >= 0:
                break
        return {} if hot.pending() else unseen

    def _sample(self, *, drained: bool = True) -> dict[int, Level]:
        record, levels = self.record, {}
        now = record.latest if drained else time.perf_counter_ns()
        if record.tracks_host:
            levels[ev.HOST] = Level(record.live[ev.HOST], limit=self.host_limit)
        if self.pinned and record.tracks_gpu:
            live = record.live[ev.PINNED]
            levels[ev.PINNED] = Level(live, max(self.pinned.reserved() - live, 0))
        pools = self.cupy.pools() if self.cupy else {}
        spaces = {ev.CUDA + device for device in self.cards.driver.devices_in_use()}
        totals = _totals(pools) if hot.pending() >= 0 else {}
        spaces |= {space for space, total in totals.items() if total}
        levels |= pytorch.levels([space - ev.CUDA for space in spaces])
        for space in sorted({*spaces, *record.devices, *filter(ev.is_gpu, record.live)}):
            if space not in record.devices:
                record.devices[space] = self.cards.name(space - ev.CUDA)
            used = sum(pool.used_bytes() for pool in pools.get(space, ()))
            cached = _totals(pools).get(space, 0) - used
            live = record.live[space] + (0 if drained else used - record.pooled[space])
            torch = levels.get(space - ev.CUDA + ev.TORCH, Level(0))
            limit = self.cupy.limit(space) if self.cupy else None
            if self.cupy and self.cupy.uses_async:
                in_use, reserved, _ = self.cards.driver.async_pool(space - ev.CUDA)
                cached += reserved - in_use
            levels[space] = self.cards.complete(
                space - ev.CUDA,
                Level(live, max(cached, 0), limit=limit, torch=torch.live + torch.cached),
            )
        # While a pool grows, its counter and the card disagree: such a sample would be a phantom.
        steady = hot.pending() >= 0 and totals == _totals(pools)
        for space, level in levels.items():
            if space != ev.HOST and steady:
                reserved = level.live + level.cached
                record.history.add_sample(now, space, reserved, level.outside)
        return levels

    def _drain(self) -> None:
        if self._closed:
            return
        record = self.record
        forget, now = record.stacks.crowded, time.perf_counter_ns()
        data, stacks = hot.drain(forget)
        if data or stacks or forget:
            events = np.frombuffer(data, ev.EVENT)
            record.stacks.translate(events, stacks, forget=forget)
            record.fold(events)
            now = max(now, int(events["time"][-1]) if data else 0)
        record.latest = now

    def _on_site(self, space: int, size: int) -> None:
        if len(self._probed) >= probes.MAX_PROBES:
            return
        # The Python recorder gives blocks their serials only when it is drained.
        with shielded("noting operands"), self.record.lock if COMPILED else self.books():
            found = probes.take(self.record, sys._getframe(1), self._probed)
            for span in self.record.open:
                if span.probes is not None:
                    span.probes += found

    def _on_failure(self, space: int, size: int) -> None:
        if ev.is_gpu(space) and self.cupy:
            space = self.cupy.current_space()
        with shielded("noting a failed allocation"), self.books() as record:
            levels = self._sample()
            level = levels.get(space, Level(0))
            if ev.is_torch(space) and (card := levels.get(space - ev.TORCH + ev.CUDA)):
                # From PyTorch's side, it is CuPy's cache that another pool holds.
                level = card._replace(
                    live=level.live,
                    cached=card.cached,
                    limit=level.limit,
                    torch=level.live + level.cached,
                )
            elif torch := levels.get(space - ev.CUDA + ev.TORCH) if ev.is_gpu(space) else None:
                level = level._replace(cached=level.cached + torch.cached, torch=torch.live)
            failure = failures.note(record, self.cupy, space, size, level)
            for span in record.open:
                span.failures[:] = [failure]

    def _work(self) -> None:
        """Drain when the recorder asks. Sample while a span is open, less often as it ages."""
        hot.set_mode(MUTE)
        due = 0.0
        while not self._closed:
            ages = [time.perf_counter_ns() - span.start for span in self.record.open[-1:]]
            pause = min(max(ages[0] / 200e9, 0.05), 0.5) if ages else None
            try:
                full = self._wake.get(timeout=pause) is not None
                if not full:
                    continue
            except queue.Empty:
                full = False
            with shielded("recording in the background"), self.record.lock:
                # Folding passes the GIL to and fro, so a busy loop is left to fill its batch.
                # Meanwhile the pools' counters say what is live.
                counted = self.cupy is not None and self.cupy.only_pools
                drained = full or not counted or 0 <= hot.pending() < 256
                if drained:
                    self._drain()
                if self.record.open and not self._closed and time.monotonic() > due:
                    due = time.monotonic() + 0.04
                    self._sample(drained=drained)


def _totals(pools: dict[int, list[Any]]) -> dict[int, int]:
    return {space: sum(pool.total_bytes() for pool in pools[space]) for space in pools}
