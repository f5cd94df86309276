"""The process's one recording: it attaches the sources, samples them and cuts time into spans."""

import atexit
import importlib.util
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from ..core import events as ev
from ..core.faults import has_room, shielded
from ..core.record import Record
from ..core.recorder import COMPILED, HAS_GIL, MUTE, hot, own_work, uninterrupted
from ..core.spans import Allocator, Level, Span
from . import failures, probes, pytorch, sampling, streams
from .arrays import NamedArrays
from .cupy_pools import CupyPools
from .nvml import Cards
from .patches import Patches, WhenImported
from .pinned import Pinned
from .pytorch_history import Trace
from .shell import Shell
from .transfers import Transfers

_current: "Session | None" = None
_starting = threading.Lock()
# A forked child cannot use the CUDA that its parent started, and may hang if it asks.
_has_gpu_access = HAS_GIL
NO_GIL = "Python is running without the GIL; start it with PYTHON_GIL=1"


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


def is_paused(record: Record) -> bool:
    """Whether cells are running that this record does not see, as after `%gpumem off`."""
    session = writing(record)
    return bool(session and session.shell.has_magics and "notebook" not in session.holds)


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
    """A forked child has no thread to drain its events, nor to release a lock that one held."""
    global _current, _starting, _has_gpu_access
    session, _current, _starting = _current, None, threading.Lock()
    hot.reset(None, None)
    if session:
        session.closed, session.record.lock = True, threading.RLock()
        session.listeners.clear()
        with shielded("leaving a forked child"):
            session.detach()
            if session.record.devices or (session.cupy and session.cupy.pools()):
                _has_gpu_access = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)


class Session:
    def __init__(self) -> None:
        self._wake: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        # `put` is written in C, so asking for a drain runs no Python code on the hot path.
        self._first_serial = hot.reset(self._wake.put, self._on_failure)  # type: ignore[arg-type]
        self.record = Record(self._first_serial)
        self.cards = Cards()
        self.cards.driver.present &= _has_gpu_access
        self.cupy: CupyPools | None = None
        self.pinned: Pinned | None = None
        self.transfers: Transfers | None = None
        self.holds: list[object] = []
        self.host_limit: int | None = None
        self.earlier_limits: dict[object, list[list[int | None]]] = {}  # to restore, by pool
        self.shell = Shell()
        self.names = NamedArrays()
        self.heap_answers: dict[int, Any] = {}  # what searches of the heap found, by serial
        self._importing: WhenImported | None = None
        self.closed = False
        self.listeners: list[Callable[[list[Span]], None]] = []  # told before a span's two ends
        self._is_damaged = False
        self._traces: dict[Span, Trace] = {}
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
        with uninterrupted(), self.record.lock:
            if reason not in self.holds:
                self.holds.append(reason)
            if not (self._importing or self.closed):
                hot.record(True)
                older = "cupy" in sys.modules
                self._importing = WhenImported("cupy", lambda cupy: self._attach(cupy, older))

    def drop(self, *reasons: object) -> None:
        with uninterrupted(), self.record.lock:
            self.holds = [other for other in self.holds if other not in reasons]
            if not self.holds and self._importing:
                hot.record(False)
                self.detach()

    def detach(self) -> None:
        importing, self._importing = self._importing, None
        if importing:
            importing.cancel()
            for source in (self.cupy, self.pinned, self.transfers):
                with shielded("letting go of CuPy"):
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
            self.closed = True
            hot.reset(None, None)
            self.cards.close()
            pytorch.on_failure.clear()
            self._lasting.undo()
        self._wake.put(None)
        self._thread.join(2)

    def _attach(self, cupy: Any, has_older_blocks: bool) -> None:
        if not _has_gpu_access:
            return
        with self.books() as record:
            first = self.cupy is None
            self.cupy, self.pinned = self.cupy or CupyPools(cupy), self.pinned or Pinned(cupy)
            if first:
                streams.watch(cupy, self._lasting, is_fresh=not has_older_blocks)
            self.cupy.attach()
            self.pinned.attach()
            self.transfers = self.transfers or Transfers(cupy, is_fresh=not has_older_blocks)
            self.transfers.attach()
            if has_older_blocks and (first or sampling.unseen(record, self.cupy)):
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
            span.allocators, span.first_uses = (self._allocator(),) * 2, -sampling.first_uses(self)
            self._traces[span] = Trace(record, span, with_lines=probed and record.tracks_gpu)
            record.begin(span)
            if probed:
                span.probes, self._probed = [], set()
                hot.watch_sites(self._on_site)
        self._wake.put(None)
        return span

    def close(self, span: Span, variables: dict[str, Any], *, keep: bool = True) -> None:
        self._tell_listeners()
        with uninterrupted(), own_work(), self.record.lock:
            record, trace = self.record, self._traces.pop(span)
            try:
                self._note_the_end(span, variables, trace)
            finally:
                span.end = record.latest
                record.open.remove(span)
                if keep:
                    record.keep(span)
                if not self.closed and all(other.probes is None for other in record.open):
                    hot.watch_sites(None)
                trace.stop()

    def _note_the_end(self, span: Span, variables: dict[str, Any], trace: Trace) -> None:
        if self.closed:
            span.notes.append("Recording had stopped before the end, as it does in a forked child.")
            return
        if not COMPILED:
            self._drain()  # the Python recorder gives blocks their serials only then
        span.names = self.names.read(variables, self.shell.hidden())
        span.after = self.levels()
        if span.entry and span.is_worth_reading:
            with shielded("noting variables"):
                span.entry = probes.at_the_end(self.record.stacks, span.entry, variables)
        if pytorch.counting() and HAS_GIL:
            with shielded("reading PyTorch's history"):
                span.tensors = pytorch.named_tensors(variables, self.shell.hidden())
                trace.read()
        span.notes += self.problems()
        span.allocators = (span.allocators[0], self._allocator())
        span.first_uses += sampling.first_uses(self)

    def _tell_listeners(self) -> None:
        for listener in self.listeners:
            with shielded("asking the workers"), own_work():
                listener(list(self.record.open))

    def _allocator(self) -> Allocator:
        return self.cupy.allocator() if self.cupy else Allocator()

    def problems(self) -> list[str]:
        """Why figures are missing, each in one line."""
        reasons = dict.fromkeys(reason for reason in self.cards.problems.values() if reason)
        notes = [f"Memory outside the pool is unavailable: {reason}." for reason in reasons]
        notes += pytorch.problems()
        if not HAS_GIL:
            return [f"Nothing is tracked, because {NO_GIL}."]
        if not (self.record.tracks_host or self.record.tracks_gpu):
            notes.append("Nothing is tracked: there is no GPU, and host tracking needs a compiler.")
        if self._is_damaged:
            notes.append(
                "Events were lost to a fault of ours, so these figures may be wrong. "
                "`%reload_ext memexplorer` starts afresh."
            )
        return notes

    def levels(self) -> dict[int, Level]:
        """Every space's state now, squared with the pools' own counters. Needs `books`."""
        self._drain()
        if self.holds and self.cupy and (unseen := sampling.unseen(self.record, self.cupy)):
            for space, difference in unseen.items():
                hot.note(ev.UNSEEN, space, 0, difference, ev.POOLED)
            self._drain()
        return sampling.sample(self)

    def _drain(self) -> None:
        if not self.closed:
            was_damaged, self._is_damaged = self._is_damaged, True
            with shielded("adding up events"):
                self.record.drain()
                self._is_damaged = was_damaged

    def _on_site(self, space: int, size: int) -> None:
        if len(self._probed) >= probes.MAX_PROBES or not has_room():
            return
        # The Python recorder gives blocks their serials only when it is drained.
        with shielded("noting operands"), self.record.lock if COMPILED else self.books():
            found = probes.take(self.record.stacks, sys._getframe(1), self._probed)
            for span in self.record.open:
                if span.probes is not None:
                    span.probes += found

    def _on_failure(self, space: int, size: int) -> None:
        if not has_room():
            return
        self._note_failure(space, size, sys._getframe())

    def note_error(self, error: BaseException) -> None:
        """An error that ends a span may be the only sign that a library got no memory."""
        if self.cupy and (found := failures.outside_the_pool(error, self.cupy)):
            self._note_failure(ev.CUDA, 0, found[1], found[0])

    def _note_failure(self, space: int, size: int, frame: FrameType, status: str = "") -> None:
        with shielded("noting a failed allocation"), self.books() as record:
            if ev.is_gpu(space) and self.cupy:
                space = self.cupy.current_space()
            levels, errors = sampling.sample(self), self.shell.last_error()
            failure = failures.note(record, self.cupy, (space, size, frame), levels, errors)
            for span in record.open:
                span.failures[:] = [failure._replace(status=status)]

    def _work(self) -> None:
        """Drain when the recorder asks. Sample while a span is open, less often as it ages."""
        hot.set_mode(MUTE)
        due = 0.0
        while not self.closed:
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
                if self.record.open and not self.closed and time.monotonic() > due:
                    due = time.monotonic() + 0.04
                    sampling.sample(self, drained=drained)
