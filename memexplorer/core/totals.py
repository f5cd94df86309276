"""The bytes of each space at a moment, and over a stretch of time."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from . import events as ev
from . import spaces as sp


class Level(NamedTuple):
    """One space at one moment. On a GPU the parts add up to `total`; None is unavailable."""

    live: int
    cached: int = 0
    outside: int | None = None
    driver: int | None = None
    others: int | None = None
    free: int | None = None
    total: int | None = None
    limit: int | None = None
    beside: tuple[tuple[int, int], ...] = ()  # other libraries' spaces on the card, and their bytes
    spilled: int = 0  # those of the live bytes that are in the host's memory

    @property
    def on_card(self) -> int:
        """The live and cached bytes that the card itself holds."""
        return self.live + self.cached - self.spilled

    @property
    def room(self) -> int | None:
        """What the limit still allows on the card, if there is one."""
        return self.limit and self.limit - self.live + self.spilled - self.guests

    @property
    def guests(self) -> int:
        """The bytes that the libraries other than CuPy have reserved on the card."""
        return sum(size for _, size in self.beside)


def with_guests(card: int, levels: dict[int, Level]) -> Level:
    """The level of a device's own space, with what the other libraries have reserved there."""
    guests = ((s, x) for s, x in sorted(levels.items()) if s != card == sp.card_of(s))
    beside = tuple((space, size) for space, x in guests if (size := x.live + x.cached))
    return levels[card]._replace(beside=beside)


def sum_by(keys: ev.Ints, *columns: ev.Ints) -> list[dict[int, int]]:
    """For each column, its sum per key."""
    if len(keys) < 32:  # most cells: NumPy's set-up would cost more than the sums
        found: list[dict[int, int]] = [{} for _ in columns]
        for totals, column in zip(found, columns, strict=True):
            for key, value in zip(keys.tolist(), column.tolist(), strict=True):
                if value:
                    totals[key] = totals.get(key, 0) + value
        return found
    low, high = int(keys.min()), int(keys.max())
    if high - low < len(keys):
        names, index = np.arange(low, high + 1), keys - low
    else:
        names, index = np.unique(keys, return_inverse=True)
    sums = (np.bincount(index, column, len(names)).astype(np.int64) for column in columns)
    return [dict(zip(names[s != 0].tolist(), s[s != 0].tolist(), strict=True)) for s in sums]


class Batch:
    """One space's share of a batch of events, as the columns that tallies need."""

    def __init__(self, events: ev.Rows, origin: ev.Ints, where: ev.Ints | slice) -> None:
        kind, size = events["kind"][where], events["size"][where]
        self.time, self.serial = events["time"][where], events["serial"][where]
        self.origin = origin[where]  # the stack that made the block
        self.is_free = kind == ev.FREE
        self.change = np.where(kind == ev.ADOPT, 0, size)
        self.running = np.cumsum(self.change)
        self.adopted = int(size.sum() - self.running[-1])
        self.top = int(self.running.argmax())
        count = (kind == ev.ALLOC).astype(np.int64)
        allocated = np.where(count, size, 0)
        if len(small := np.flatnonzero(kind == ev.SMALL)):
            allocated[small], count[small] = events["address"][where][small], self.serial[small]
        self.stack = events["stack"][where].astype(np.int64)
        self.net, self.allocated, self.count = sum_by(self.stack, self.change, allocated, count)


@dataclass
class Tally:
    """The totals of one space during one span. The counters are keyed by stack."""

    start: int = 0
    peak: int = 0
    peak_time: int = 0
    peak_stack: int = ev.NO_STACK
    net: Counter[int] = field(default_factory=Counter)  # a free counts where it happens
    held: Counter[int] = field(default_factory=Counter)  # a free counts where the block was made
    kept: Counter[int] = field(default_factory=Counter)  # `held`, and older blocks as in `net`
    at_peak: Counter[int] = field(default_factory=Counter)
    allocated: Counter[int] = field(default_factory=Counter)
    count: Counter[int] = field(default_factory=Counter)
    is_peak_known: bool = True  # if not, `peak` is only a lower bound
    most: float = math.inf  # an upper bound on the peak

    @property
    def known_peak(self) -> int | None:
        return self.peak if self.is_peak_known else None

    def add_passing(self, made: int, freed: int, size: int, count: int) -> None:
        """Count blocks that one stack made and another freed, without touching the peak."""
        self.net[made] += size
        self.net[freed] -= size
        self.allocated[made] += size
        self.count[made] += count

    def add(self, batch: Batch, first_serial: int) -> None:
        self.start += batch.adopted
        older = (batch.serial < first_serial) | (batch.origin == ev.OLDER_STACK)
        drops_older = batch.is_free & older
        own = np.where(drops_older, 0, batch.change)
        self.kept.update(sum_by(np.where(drops_older, batch.stack, batch.origin), batch.change)[0])
        high = self.net.total() + int(batch.running[batch.top])
        cut = batch.top + 1 if high > self.peak else 0
        if cut:
            self.held.update(sum_by(batch.origin[:cut], own[:cut])[0])
            self.peak, self.at_peak = high, +self.held
            self.peak_time = int(batch.time[batch.top])
            self.peak_stack = int(batch.origin[batch.top])
        self.held.update(sum_by(batch.origin[cut:], own[cut:])[0])
        self.net.update(batch.net)
        self.allocated.update(batch.allocated)
        self.count.update(batch.count)


class Spilling(NamedTuple):
    """How much one device spilled during one span."""

    most: int = 0  # the bytes that were on the host at once
    seconds: float = 0  # about what that cost


@dataclass(eq=False, kw_only=True)
class Totals:
    """The totals of every space over a stretch of time. The tables are keyed by space."""

    tallies: dict[int, Tally] = field(default_factory=dict)
    before: dict[int, Level] = field(default_factory=dict)
    after: dict[int, Level] = field(default_factory=dict)
    gpu_peak: int = 0  # of the sum over devices
    device_peaks: dict[int, int] = field(default_factory=dict)  # of all libraries together
    spills: dict[int, Spilling] = field(default_factory=dict)

    def tally(self, space: int) -> Tally:
        """Returns a space's tally, which is empty if nothing happened there."""
        return self.tallies.get(space) or Tally(self.before.get(space, Level(0)).live)

    def device_peak(self, space: int) -> int:
        """Returns a space's peak. For a device's own space, that is of all libraries together."""
        if not sp.is_gpu(space):
            return self.tally(space).peak
        alone = (tally.peak for s, tally in self.tallies.items() if sp.card_of(s) == space)
        return self.device_peaks.get(space, max(alone, default=0))

    def knows_peak(self, space: int) -> bool:
        """Whether `device_peak` is the true figure, and not only the least that it can be."""
        spaces = self.spaces_on(space) if sp.is_gpu(space) else [space]
        return all(self.tally(each).is_peak_known for each in spaces)

    def spaces_on(self, card: int) -> list[int]:
        """The spaces of the libraries that were at work on a device, or held memory there."""
        held = (s for s, level in (*self.before.items(), *self.after.items()) if any(level[:2]))
        return sorted({s for s in (*self.tallies, *held) if sp.card_of(s) == card})

    def start_on(self, space: int) -> int:
        """Returns the live bytes at the start, which `device_peak` is measured from."""
        return sum(
            self.tally(s).start for s in (self.spaces_on(space) if sp.is_gpu(space) else [space])
        )

    def gpu_tallies(self) -> list[Tally]:
        return [tally for space, tally in self.tallies.items() if sp.is_gpu(space)]
