"""A span is one cell or one `track` block. Its totals are exact however long it runs."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from . import events as ev
from .names import Array, Names
from .operands import Entry, Probe, Source
from .stacks import Frame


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
    torch: int = 0  # what PyTorch has reserved on the same card


class Chunk(NamedTuple):
    """A cached piece of a segment, which is one allocation from the driver."""

    address: int
    size: int
    segment: int
    segment_size: int
    stream: int

    @property
    def whole(self) -> bool:
        """Only a whole segment can go back to the driver."""
        return self.size == self.segment_size


class Failure(NamedTuple):
    """A request that failed, and how things stood at that moment."""

    time: int
    space: int
    size: int  # 0 where a library asked the driver itself
    stack: int
    level: Level
    pool_bytes: int  # what the limit is compared with
    blocks: ev.Rows  # the largest live ones
    chunks: list[Chunk]
    in_traceback: dict[int, str]  # the locals of an earlier error's frames, by serial
    status: str = ""  # the library's name for a failure outside the pool


class Native(NamedTuple):
    """The driver calls of one stack. `what` is device, pinned, upload or download."""

    what: str
    stack: int
    count: int  # type: ignore[assignment]
    bytes: int
    unfreed: tuple[int, ...]


class Allocator(NamedTuple):
    """CuPy's allocator at one moment, with its pool's size and limit."""

    key: int = 0
    name: str = ""
    bytes: int = 0
    limit: int | None = None
    is_in_use: bool = False  # or its pool has yet to read its settings


@dataclass(frozen=True)
class Finding:
    """One diagnosed cause, with its bytes, its line and what to do."""

    kind: str
    bytes: int
    cell: int | None
    line: int | None
    message: str
    command: str = ""  # what to run after `%gpumem` to cure it
    snippet: str = ""  # code that cures it
    seconds: float = field(default=0, repr=False)  # a rough guess of the time at stake


def finding_at(
    kind: str, size: int, frame: Frame, message: str, command: str = "", **rest: Any
) -> Finding:
    return Finding(kind, size, frame.cell, frame.line or None, message, command, **rest)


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
        self.change = size * (kind != ev.ADOPT)
        self.running = np.cumsum(self.change)
        self.adopted = int(size.sum() - self.running[-1])
        self.top = int(self.running.argmax())
        count = (kind == ev.ALLOC).astype(np.int64)
        allocated = size * count
        if len(small := np.flatnonzero(kind == ev.SMALL)):
            allocated[small], count[small] = events["address"][where][small], self.serial[small]
        self.stack = events["stack"][where].astype(np.int64)
        self.net, self.allocated, self.count = sum_by(self.stack, self.change, allocated, count)


@dataclass
class Tally:
    """One space during one span. The counters are keyed by stack."""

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

    def add_passing(self, made: int, freed: int, size: int, count: int) -> None:
        """Blocks that came and went without touching the peak."""
        self.net[made] += size
        self.net[freed] -= size
        self.allocated[made] += size
        self.count[made] += count

    def add(self, batch: Batch, first_serial: int) -> None:
        self.start += batch.adopted
        older = (batch.serial < first_serial) | (batch.origin == ev.OLDER_STACK)
        drops_older = batch.is_free & older
        own = batch.change * ~drops_older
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


@dataclass
class Worker:
    """One Dask worker during one span, in the space that it used most."""

    name: str
    space: str = ""
    peak: int = 0
    kept: int = 0
    tasks: dict[str, list[int]] = field(default_factory=dict)  # peak and kept, by prefix
    failure: str = ""
    overlapped: bool = False  # tasks ran at once, so each one's figures include the others'
    lost: bool = False


@dataclass(eq=False)
class Span:
    name: str | None
    cell: int | None  # the execution count of the cell that it is, or that it ran in
    start: int
    first_serial: int
    is_cell: bool = False
    end: int | None = None
    tallies: dict[int, Tally] = field(default_factory=dict)  # by space
    gpu_peak: int = 0  # of the sum over devices
    before: dict[int, Level] = field(default_factory=dict)
    after: dict[int, Level] = field(default_factory=dict)
    names: Names = field(default_factory=Names)  # top-level arrays at the end
    tensors: dict[str, Array] = field(default_factory=dict)
    device_peaks: dict[int, int] = field(default_factory=dict)  # of CuPy and PyTorch together
    workers: dict[str, Worker] = field(default_factory=dict)
    error: str | None = None
    notes: list[str] = field(default_factory=list)
    source: Source | None = None  # of a cell
    entry: Entry | None = None
    probes: list[Probe] | None = None  # None for a silent cell
    failures: list[Failure] = field(default_factory=list)
    # Count and bytes, by stack, kind and flags.
    transfers: dict[tuple[int, int, int], tuple[int, int]] = field(default_factory=dict)
    native: list[Native] | None = None  # with --driver
    allocators: tuple[Allocator, Allocator] = (Allocator(), Allocator())  # before and after
    first_uses: int = 0  # of libraries and FFT plans, which take memory outside the pool
    released: bool = False  # whether it tried to release the cache
    analysis: Any = None  # what the rewriter has worked out
    findings: list[Finding] | None = None  # None until somebody asks

    @property
    def title(self) -> str:
        return self.name or (f"In[{self.cell}]" if self.is_cell and self.cell else "block")

    @property
    def first_line(self) -> str:
        return self.source.first_line if self.source else ""

    @property
    def is_empty(self) -> bool:
        return not (self.tallies or self.workers or self.failures or self.findings)

    @property
    def is_worth_reading(self) -> bool:
        """Whether it needed enough memory for a rewrite to matter."""
        return bool(self.failures) or any(t.peak >= 4 * ev.LARGE for t in self.tallies.values())

    def tally(self, space: int) -> Tally:
        """An empty one where nothing happened."""
        return self.tallies.get(space) or Tally(self.before.get(space, Level(0)).live)

    def device_peak(self, space: int) -> int:
        """The peak of CuPy and PyTorch together, on the device of this space."""
        if not ev.is_gpu(space):
            return self.tally(space).peak
        alone = max(self.tally(space).peak, self.tally(ev.torch_space(space)).peak)
        return self.device_peaks.get(space, alone)

    def gpu_tallies(self) -> list[Tally]:
        return [tally for space, tally in self.tallies.items() if ev.is_gpu(space)]

    def stacks(self) -> set[int]:
        """Every stack that it refers to."""
        found = {stack for stack, _, _ in self.transfers}
        found.update(call.stack for call in self.native or ())
        for t in self.tallies.values():
            found.update(t.net, t.held, t.kept, t.at_peak, t.allocated, t.count, [t.peak_stack])
        for failure in self.failures:
            found.update(failure.blocks["stack"].tolist(), [failure.stack])
        return found
