"""The record of a process: plain data that batches of events are folded into."""

import threading
import time
import weakref
from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from . import events as ev
from . import spaces as sp
from .blocks import Blocks
from .history import History
from .names import Deep
from .operands import Source
from .recorder import hot
from .spans import Span
from .stacks import Stacks
from .totals import Batch, Tally, sum_by

MAX_SPANS = 1000
_RECENT = 200  # so many of the latest spans keep their variables, however small they are


class Applied(NamedTuple):
    """A fix that is in the notebook."""

    id: str
    span: Span  # the run that it was made for
    before: int
    promised: int
    edits: dict[Source, str]
    message: str
    key: str = ""  # which of the span's plans it is
    needs_more: bool = False  # its message says which cells to run, or to restart


class Record:
    """Everything that was recorded: stacks, blocks, events and spans."""

    def __init__(self, first_serial: int = 1) -> None:
        self.lock = threading.RLock()  # readers hold it too: a background thread folds
        self.started = self.latest = time.perf_counter_ns()
        self.stacks = Stacks()
        self.blocks = Blocks()
        self.history = History()
        self.spans: deque[Span] = deque(maxlen=MAX_SPANS)  # finished ones
        self.open: list[Span] = []
        self.deep: dict[int, Deep] = {}  # by serial, oldest first
        self._known: set[weakref.ref[Span]] = set()  # with those that only a report holds
        self.live: Counter[int] = Counter()  # by space
        self.pooled: Counter[int] = Counter()  # the part of `live` that pools count
        self.devices: dict[int, str] = {}  # the card's name, by space
        self.failure_times: deque[tuple[int, int]] = deque(maxlen=200)  # with their spaces
        # A sample of the latest copies, for timelines: time, space, kind and size.
        self.copy_times: deque[tuple[int, int, int, int]] = deque(maxlen=2000)
        self.fixed: dict[str, Applied] = {}  # by the text of the cell to measure again
        self.helpers: set[str] = set()  # the functions that fixes have added, run yet or not
        self.tracks_host = self.tracks_gpu = False
        self.next_serial = first_serial

    def begin(self, span: Span) -> None:
        self.open.append(span)
        # A WeakSet's callback is written in Python, and would swallow Ctrl-C.
        self._known.add(weakref.ref(span, self._known.discard))

    def keep(self, span: Span) -> None:
        """Add a finished span. Old spans that needed little memory forget their variables."""
        self.spans.append(span)
        if len(self.spans) > _RECENT and not (old := self.spans[-_RECENT - 1]).is_worth_reading:
            old.study.entry = old.study.calls = None
            old.study.small = []

    def drain(self) -> None:
        """Fold in what the recorder has logged."""
        forget, now = self.stacks.crowded, time.perf_counter_ns()
        waiting = max(count := hot.pending(), ~count)
        data, count, stacks = hot.drain(forget, ev.room_for(waiting))
        if count or stacks or forget:
            events = np.frombuffer(data, ev.EVENT, count)
            self.stacks.translate(events, stacks, forget=forget)
            self._fold(events)
            now = max(now, int(events["time"][-1]) if count else 0)
        self.latest = now
        if forget:
            if len(self.spans) == MAX_SPANS:
                self.blocks.forget_freed(min(span.start for span in (*self.spans, *self.open)))
                known = self.blocks.find(sorted(self.deep))["serial"].tolist()
                self.deep = {serial: self.deep[serial] for serial in known}
            self.stacks.keep_only(self._stacks_in_use())

    def _stacks_in_use(self) -> set[int]:
        used = np.zeros(len(self.stacks.all), bool)
        # Thinned events only draw the timeline.
        for rows in (self.blocks.rows, *(events for *_, events in self.history.chunks)):
            used[rows["stack"]] = True
        spans = filter(None, (reference() for reference in list(self._known)))
        return set(np.flatnonzero(used).tolist()).union(*map(Span.stacks, spans))

    def _fold(self, batch: ev.Rows) -> None:
        """Add events whose stacks have been translated."""
        if not len(batch):
            return
        self.history.add(batch)
        rest, sums = hot.condense(batch)
        for space, made, freed, size, count in sums:
            self.next_serial += count
            for tally in self._tallies(space):
                tally.add_passing(made, freed, size, count)
        events = np.frombuffer(rest, ev.EVENT)
        if (events["kind"] > ev.UNSEEN).any():
            self._fold_marks(events[events["kind"] > ev.UNSEEN])
            events = events[events["kind"] <= ev.UNSEEN]
        if len(events):
            self._fold_each(events)

    def _fold_marks(self, marks: ev.Rows) -> None:
        self.failure_times += marks[marks["kind"] == ev.FAILED][["time", "space"]].tolist()
        copies = marks[marks["kind"] != ev.FAILED]
        sample = copies[:: len(copies) // 100 + 1]
        self.copy_times += sample[["time", "space", "kind", "size"]].tolist()
        keys = (
            copies["stack"].astype(np.int64) << 16
            | copies["kind"].astype(np.int64) << 8
            | copies["flags"]
        )
        counts, sizes = sum_by(keys, np.ones_like(keys), copies["size"])
        for span in self.open:
            for key, count in counts.items():
                parts = (key >> 16, key >> 8 & 255, key & 255)
                copied, size = span.observations.transfers.get(parts, (0, 0))
                span.observations.transfers[parts] = (copied + count, size + sizes.get(key, 0))

    def _tallies(self, space: int) -> list[Tally]:
        for span in self.open:
            if space not in span.tallies:
                span.tallies[space] = Tally(self.live[space])
        return [span.tallies[space] for span in self.open]

    def _fold_each(self, events: ev.Rows) -> None:
        origin, spaces = self._pair(events), events["space"]
        present = np.flatnonzero(np.bincount(spaces)).tolist()
        if present[-1] >= sp.CUDA and self.open:
            self._raise_joint_peaks(events, present)
        for space in present:
            where = np.flatnonzero(spaces == space) if len(present) > 1 else slice(None)
            if self.open:
                batch = Batch(events, origin, where)
                for span, tally in zip(self.open, self._tallies(space), strict=True):
                    tally.add(batch, span.first_serial)
            # Not the last event's level, which includes blocks that condensing took out.
            self.live[space] += int(events["size"][where].sum())
            self.pooled[space] += int(events["size"][where] @ (events["flags"][where] & ev.POOLED))

    def _raise_joint_peaks(self, events: ev.Rows, present: list[int]) -> None:
        """Update the peak of all GPUs together, and that of each GPU which libraries share."""
        moves = np.where(events["kind"] == ev.ADOPT, 0, events["size"])
        top = int(np.cumsum(np.where(events["space"] >= sp.CUDA, moves, 0)).max())
        for span in self.open:
            nets = {s: tally.net.total() for s, tally in span.tallies.items() if s >= sp.CUDA}
            span.gpu_peak = max(span.gpu_peak, sum(nets.values()) + top)
            for card in {sp.card_of(s) for s in (*present, *nets) if sp.is_guest(s)}:
                own = [space for space in {*present, *nets} if sp.card_of(space) == card]
                high = int(np.cumsum(np.where(np.isin(events["space"], own), moves, 0)).max())
                high += sum(nets.get(space, 0) for space in own)
                span.device_peaks[card] = max(span.device_peak(card), high)

    def _pair(self, events: ev.Rows) -> ev.Ints:
        """Match frees with births. Returns, per event, the stack that made its block."""
        origin, kinds, serials = events["stack"].astype(np.int64), events["kind"], events["serial"]
        births = np.flatnonzero((kinds == ev.ALLOC) | (kinds == ev.ADOPT))
        frees = np.flatnonzero(kinds == ev.FREE)
        self.next_serial += len(births)
        if len(births) and len(frees) and (recent := serials[frees] >= serials[births[0]]).any():
            birth_of = np.searchsorted(serials[births], serials[frees[recent]])
            origin[frees[recent]] = origin[births[birth_of]]
            births, frees = np.delete(births, birth_of), frees[~recent]
        if len(frees):
            origin[frees] = self.blocks.free(serials[frees], events["time"][frees])
        if len(births):
            self.blocks.add(events[births])
        return origin

    def find(self, key: int | str) -> Span:
        """The latest finished span with this execution count or name."""
        label = str(key).strip()
        for span in reversed(self.spans):
            counts = (str(span.cell), f"In[{span.cell}]") if span.is_cell else ()
            if label == span.name or label in counts:
                return span
        cells = [span.cell for span in self.spans if span.is_cell and span.cell]
        known = f"cells {cells[0]} to {cells[-1]} are" if cells else "no cell is"
        raise ValueError(f"no recorded cell has the number or name {label!r} ({known} recorded)")

    def previous(self, span: Span) -> Span | None:
        """The last span that ended before this one began."""
        return next((s for s in reversed(self.spans) if self.end_of(s) <= span.start), None)

    def end_of(self, span: Span) -> int:
        return self.latest if span.end is None else span.end

    def is_thinned(self, span: Span) -> bool:
        return span.start < self.history.whole_since
