"""The process's one recording: it runs while something holds it, and is cut into spans."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ..core import events as ev
from ..core import spaces as sp
from ..core.faults import has_room, shielded
from ..core.libraries import is_library
from ..core.observations import AllocatorState
from ..core.record import Record
from ..core.recorder import COMPILED, HAS_GIL, hot, own_work, uninterrupted
from ..core.spans import Span
from ..core.totals import Level, Spilling
from . import failures, probes
from .account import Account
from .arrays import NamedArrays
from .background import Background
from .shell import Shell
from .source import FailedRequest, MemorySource
from .spill import switch
from .watching import Watch, join_peaks

_current: "Session | None" = None
_starting = threading.Lock()
# A forked child cannot use the CUDA that its parent started, and may hang if it asks.
_has_gpu_access = HAS_GIL
COMPANY = "Another thread was at work, so no block could move, and new ones went to the host."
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


def guests() -> list[MemorySource]:
    """The sources of the libraries beside CuPy."""
    return _current.account.guests if _current else []


def writing(record: Record) -> "Session | None":
    """The session that is still writing this record."""
    return _current if _current and _current.record is record else None


def is_paused(record: Record) -> bool:
    """Whether cells are running that this record does not see, as after `%gpumem off`."""
    session = writing(record)
    return bool(session and session.shell.has_magics and "notebook" not in session.holds)


@contextmanager
def reading(record: Record) -> Iterator[None]:
    """Bring a record up to date if it is still being written, and lock it for the block."""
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
            (account := session.account).detach()
            if session.record.devices or (account.cupy and account.cupy.pools()):
                _has_gpu_access = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)


def _is_probed(span: Span) -> bool:
    return span.study.probes is not None or span.study.calls is not None


class Session:
    """Runs the recorder and the sources, and opens and closes the spans of one record."""

    def __init__(self) -> None:
        self._background = Background()
        self.record = Record(hot.reset(self._background.ask_for_drain, self._on_failure))
        self.record.tracks_host = COMPILED
        self.account = Account(
            self.record, self.books, self._note_failure, has_access=_has_gpu_access
        )
        self.account.on_attach = self._watch_from_now
        self.holds: list[object] = []
        self.shell = Shell()
        self.names = NamedArrays()
        self.heap_answers: dict[int, Any] = {}  # what searches of the heap found, by serial
        self.closed = False
        self.spilling_for: list[object] = []  # the blocks of code that have turned spilling on
        self.listeners: list[Callable[[list[Span]], None]] = []  # told before a span's two ends
        self._is_damaged = False
        self._watches: dict[Span, list[Watch]] = {}
        self._probed: set[object] = set()
        self._background.start(self.record, self._in_the_background)

    @contextmanager
    def books(self) -> Iterator[Record]:
        """Gives the record, up to date and locked, with Ctrl-C held back and our own work muted."""
        with uninterrupted(), own_work(), self.record.lock:
            self._drain()
            yield self.record

    def hold(self, reason: object) -> None:
        """Record until every reason has been dropped."""
        with uninterrupted(), self.record.lock:
            if reason not in self.holds:
                self.holds.append(reason)
            if not (self.account.is_attached or self.closed):
                hot.record(True)
                self.account.attach()

    def drop(self, *reasons: object) -> None:
        with uninterrupted(), self.record.lock:
            self.holds = [other for other in self.holds if other not in reasons]
            if not self.holds and self.account.is_attached:
                hot.record(False)
                self.account.limit.stop_sharing()
                self.account.detach()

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
            self.account.close()
        self._background.stop()

    def open(self, name: str | None, cell: int | None, *, is_cell: bool, probed: bool) -> Span:
        self._tell_listeners()
        with self.books() as record:
            self.account.refresh()
            before = self.levels()
            span = Span(name, cell, record.latest, record.next_serial, is_cell, before=before)
            span.observations.allocators = (self._allocator(),) * 2
            span.observations.first_uses = -self.account.first_uses()
            span.spills = {s: Spilling(x.spilled) for s, x in before.items() if x.spilled}
            record.begin(span)
            if probed or is_cell:
                span.study.probes, span.study.calls = ([], None) if probed else (None, [])
                self._probed = set()
                hot.watch_sites(self._on_site)
            self._watches[span] = []
            for source in self.account.guests:
                self._watch(span, source)
        self._background.nudge()
        return span

    def _watch(self, span: Span, source: MemorySource) -> None:
        with shielded(f"watching {source.library.name}"):
            if watch := source.watch(span, with_lines=span.study.probes is not None):
                self._watches[span].append(watch)

    def _watch_from_now(self, source: MemorySource) -> None:
        for span in self._watches:
            self._watch(span, source)

    def note_spilling(self, device: int, spilled: int, seconds: float) -> None:
        """Tell the open spans the bytes now on the host, and the further seconds spent on that."""
        for span in list(self.record.open):
            most, so_far = span.spills.get(sp.CUDA + device, Spilling())
            span.spills[sp.CUDA + device] = Spilling(max(most, spilled), so_far + seconds)

    def note_company(self) -> None:
        """Tell the open spans that another thread kept blocks from moving."""
        for span in list(self.record.open):
            if COMPANY not in span.notes:
                span.notes.append(COMPANY)

    def close(self, span: Span, variables: dict[str, Any], *, keep: bool = True) -> None:
        self._tell_listeners()
        if self.record.open == [span] and not self.closed:
            with shielded("settling what is spilled"), own_work():
                switch.settle()
        with uninterrupted(), own_work(), self.record.lock:
            record, watches = self.record, self._watches.pop(span)
            try:
                self._note_the_end(span, variables, watches)
            finally:
                span.end = record.latest
                record.open.remove(span)
                if keep:
                    record.keep(span)
                if not self.closed and not any(map(_is_probed, record.open)):
                    hot.watch_sites(None)
                for watch in watches:
                    watch.stop()

    def _note_the_end(self, span: Span, variables: dict[str, Any], watches: list[Watch]) -> None:
        if self.closed:
            span.notes.append("Recording had stopped before the end, as it does in a forked child.")
            return
        if not COMPILED:
            self._drain()  # the Python recorder gives blocks their serials only then
        span.names = self.names.read(variables, self.shell.hidden())
        self.account.refresh()
        span.after = self.levels()
        for space, level in span.after.items():
            if level.spilled:  # small blocks are cut from spilled slabs unseen
                self.note_spilling(sp.device_of(space), level.spilled, 0)
        if span.study.entry and span.is_worth_reading:
            with shielded("noting variables"):
                span.study.entry = probes.at_the_end(
                    self.record.stacks, span.study.entry, variables
                )
        for watch in watches:
            with shielded(f"reading {watch.library.name}'s figures"):
                watch.read()
        if not all(map(sp.has_blocks, span.after)):
            with shielded("adding up the libraries"):
                span.tensors = self.account.named(variables, self.shell.hidden())
                join_peaks(self.record, span, watches)
        span.notes += self.problems(span) + self.account.past_the_limit(span)
        span.observations.allocators = (span.observations.allocators[0], self._allocator())
        span.observations.first_uses += self.account.first_uses()

    def _tell_listeners(self) -> None:
        for listener in self.listeners:
            with shielded("asking the workers"), own_work():
                listener(list(self.record.open))

    def _allocator(self) -> AllocatorState:
        return self.account.cupy.allocator() if self.account.cupy else AllocatorState()

    def problems(self, span: Span | None = None) -> list[str]:
        """Why figures are missing, each in one line."""
        notes = self.account.problems(span)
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
        """Returns each space's level, corrected by the pools' counters. Call it inside `books`."""
        self._drain()
        if self.holds and self.account.own and self.account.own.square():
            self._drain()
        return self._sample()

    def _sample(self, *, drained: bool = True) -> dict[int, Level]:
        levels = self.account.sample(drained=drained)
        for watches in self._watches.values():
            for watch in watches:
                watch.see(levels)
        return levels

    def _drain(self) -> None:
        if not self.closed:
            was_damaged, self._is_damaged = self._is_damaged, True
            with shielded("adding up events"):
                self.record.drain()
                self._is_damaged = was_damaged

    def _note_small(self, frame: FrameType, size: int) -> None:
        if has_room() and not is_library(frame.f_code.co_filename):
            with shielded("noting a small array"), self.record.lock:
                frames = probes.user_frames(self.record.stacks, frame)
                for span in (s for s in self.record.open if len(s.study.small) < probes.MAX_PROBES):
                    span.study.small.append((frames, size))

    def _on_site(self, space: int, size: int) -> None:
        if size < ev.LARGE:
            self._note_small(sys._getframe(1), size)
            return
        is_silent = all(span.study.probes is None for span in list(self.record.open))
        if not (probes.is_wanted(size, len(self._probed), is_silent=is_silent) and has_room()):
            return
        # The Python recorder gives blocks their serials only when it is drained.
        with shielded("noting operands"), self.record.lock if COMPILED else self.books():
            found = probes.take(self.record.stacks, sys._getframe(1), self._probed, is_silent)
            for span in self.record.open:
                if span.study.probes is not None:
                    span.study.probes += found
                elif span.study.calls is not None:
                    span.study.calls += found

    def _on_failure(self, space: int, size: int) -> None:
        self._note_failure(FailedRequest(space, size), sys._getframe())

    def note_error(self, error: BaseException) -> None:
        """Note the failed request behind an error that ends a span. There may be no other sign."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not (frames and (request := failures.request_of(self.account, error))):
            return
        if request.size or request.status:
            self._note_failure(request, frames[-1])
        with self.books() as record:
            for span in record.open:
                span.failures[:] = [failures.escaped(record, x, frames[-1]) for x in span.failures]

    def _note_failure(self, request: FailedRequest, frame: FrameType) -> None:
        if not has_room():
            return
        with shielded("noting a failed allocation"), self.books() as record:
            failure = failures.note(self.account, request, frame, self.shell.last_error())
            for span in record.open:
                span.failures[:] = [failure]

    def _in_the_background(self, is_asked: bool, is_due: bool) -> None:
        # Folding passes the GIL to and fro, so a busy loop is left to fill its batch.
        # Meanwhile the pools' counters say what is live.
        drained = is_asked or not self.account.has_only_counted_pools or 0 <= hot.pending() < 256
        if drained:
            self._drain()
        if is_due and not self.closed and (drained or not self.account.is_as_sampled()):
            self._sample(drained=drained)
