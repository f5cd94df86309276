"""What is noted during a span so that its causes can be found afterwards."""

from dataclasses import dataclass, field
from typing import NamedTuple

from . import events as ev
from .totals import Level


class Chunk(NamedTuple):
    """A cached piece of a segment, which is one allocation from the driver."""

    address: int
    size: int
    segment: int
    segment_size: int
    stream: int

    @property
    def whole(self) -> bool:
        """Whether it is an entire segment. Only such a chunk can go back to the driver."""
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
    is_shared: bool = False  # the limit is the whole process's, so `level.beside` counts
    withheld: int = 0  # the bytes of the limit that no free can make available
    fellows: tuple[int, ...] = ()  # other libraries' spaces, where a free makes room as well
    hint: str = ""  # a sentence on a setting of the library's that had a part in it
    has_escaped: bool = False  # its error ended the span

    @property
    def is_due_to_a_setting(self) -> bool:
        """Whether it hit a library's own cap, a stale share of the limit, or spilling's bound."""
        return bool(self.hint)


class Native(NamedTuple):
    """The driver calls of one stack. `what` is device, pinned, upload or download."""

    what: str
    stack: int
    count: int  # type: ignore[assignment]
    bytes: int
    unfreed: tuple[int, ...]


class AllocatorState(NamedTuple):
    """CuPy's allocator at one moment, with its pool's size and limit."""

    key: int = 0
    name: str = ""
    bytes: int = 0
    limit: int | None = None
    is_in_use: bool = False  # False while its pool has yet to read its settings
    is_other_pool: bool = False  # it is a pool, and not the default one


@dataclass
class Observations:
    """What a span notes besides its totals, as evidence for findings."""

    # Count and bytes, by stack, kind and flags.
    transfers: dict[tuple[int, int, int], tuple[int, int]] = field(default_factory=dict)
    native: list[Native] | None = None  # with --driver
    # CuPy's allocator at the start and at the end.
    allocators: tuple[AllocatorState, AllocatorState] = (AllocatorState(), AllocatorState())
    first_uses: int = 0  # libraries and FFT plans first used, which take memory outside the pool
    released: bool = False  # whether it tried to release the cache
