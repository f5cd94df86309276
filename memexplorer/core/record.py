"""The record of a process: plain data that batches of events are folded into."""

import threading
import time
from collections import Counter, deque

import numpy as np

from . import events as ev
from .blocks import Blocks
from .history import History
from .spans import Batch, Span, Tally
from .stacks import Stacks

MAX_SPANS = 1000


class Record:
    def __init__(self, first_serial: int = 1) -> None:
        self.lock = threading.RLock()  # readers hold it too: a background thread folds
        self.started = self.latest = time.perf_counter_ns()
        self.stacks = Stacks()
        self.blocks = Blocks()
        self.history = History()
        self.spans: deque[Span] = deque(maxlen=MAX_SPANS)  # finished ones
        self.open: list[Span] = []
        self.live: Counter[int] = Counter()  # by space
        self.pooled: Counter[int] = Counter()  # the part of `live` that pools count
        self.devices: dict[int, str] = {}  # the card's name, by space
        self.tracks_host = self.tracks_gpu = False
        self.next_serial = first_serial

    def fold(self, events: ev.Rows) -> None:
        """Add events whose stacks have been translated."""
        if not len(events):
            return
        kinds, spaces = events["kind"].copy(), events["space"].copy()
        origin = self._pair(events, kinds)
        moves = kinds <= ev.UNSEEN
        present = np.flatnonzero(np.bincount(spaces)).tolist()
        sizes = events["size"] * moves
        if gpus := [space for space in present if ev.is_gpu(space)]:
            top = int(np.cumsum(sizes * (np.isin(spaces, gpus) & (kinds != ev.ADOPT))).max())
            for span in self.open:
                net = sum(tally.net.total() for tally in span.gpu_tallies())
                span.gpu_peak = max(span.gpu_peak, net + top)
        for space in present:
            here = spaces == space
            where = np.flatnonzero(here) if len(present) > 1 else slice(None)
            levels = self.live[space] + np.cumsum(sizes[where])
            events["level"][where] = levels
            if self.open and (here := here & moves).any():
                batch = Batch(events, origin, slice(None) if here.all() else np.flatnonzero(here))
                for span in self.open:
                    tally = span.tallies.setdefault(space, Tally(self.live[space]))
                    tally.add(batch, span.first_serial)
            self.live[space] = int(levels[-1])
            self.pooled[space] += int(sizes[where] @ (events["flags"][where] & ev.POOLED))
        self.history.add(events)

    def _pair(self, events: ev.Rows, kinds: ev.Ints) -> ev.Ints:
        """Match frees with births. Returns, per event, the stack that made its block."""
        origin = events["stack"].astype(np.int64)
        births = np.flatnonzero((kinds == ev.ALLOC) | (kinds == ev.ADOPT))
        frees = np.flatnonzero(kinds == ev.FREE)
        birth_of = events["serial"][frees] - self.next_serial  # serials are consecutive
        recent = birth_of >= 0
        origin[frees[recent]] = origin[births[birth_of[recent]]]
        if len(old := frees[~recent]):
            origin[old] = self.blocks.free(events["serial"][old], events["time"][old])
        survives = np.ones(len(births), bool)
        survives[birth_of[recent]] = False
        if survives.any():
            self.blocks.add(events[births[survives]])
        self.next_serial += len(births)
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

    def end_of(self, span: Span) -> int:
        return self.latest if span.end is None else span.end

    def is_thinned(self, span: Span) -> bool:
        return span.start < self.history.whole_since
