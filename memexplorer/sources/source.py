"""What we ask of each library that allocates on a GPU.

To add a library, write a subclass such as `JaxSource` in gpu/jax.py, and list that file in
core/spaces.py. Only `counters` is needed. No method may start CUDA or run the user's code.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple, Protocol

from ..core import events as ev
from ..core import spaces as sp
from ..core.observations import Failure
from ..core.record import Record
from ..core.spans import FindingData, Span
from ..core.totals import Level
from .patches import Patches
from .watching import Lifetime, Watch

GRAPH = " (its autograd graph)"  # a step that ends a path


class Block(NamedTuple):
    """A live block of a library whose allocations the record does not get."""

    space: int
    address: int
    size: int
    stack: int = ev.NO_STACK


class Look(NamedTuple):
    """What one of a library's arrays shows of the block that `address` lies in."""

    address: int
    shape: tuple[int, ...] | None
    dtype: str | None
    nbytes: int
    space: int = 0  # where the record has no block to tell it
    role: str = ""  # parameter, or graph for a tensor with an autograd graph


class Cap(NamedTuple):
    """A pool's own limit on one device. `key` tells it from that of another pool."""

    key: object
    get: Callable[[], int | None]
    put: Callable[[int | None], None]


class FailedRequest(NamedTuple):
    """A failed allocation. One that went straight to the driver has a status, and size 0."""

    space: int
    size: int
    status: str = ""


class Desk(Protocol):
    """What a source may ask of the recording."""

    record: Record
    first_serial: int

    def books(self) -> AbstractContextManager[Record]: ...
    def note_failure(self, request: FailedRequest, frame: FrameType) -> None: ...
    def refuses(self, space: int, size: int) -> bool: ...
    def share(self) -> None: ...
    def is_lent(self, address: int) -> bool: ...
    def has_own_cap(self) -> bool: ...


class MemorySource:
    """Watches one library. The defaults suit a library that has nothing but counters."""

    seen = ""  # what we see of it, in a few words
    can_release = True  # whether its cache can go back to the driver
    sharing = ""  # the lines that make it take its memory from RMM

    def __init__(self, library: sp.GpuLibrary, module: Any, desk: Desk) -> None:
        self.library, self.module, self.desk = library, module, desk
        self.patches = Patches()

    def space(self, device: int) -> int:
        return self.library.first + device

    def owns(self, space: int) -> bool:
        return space >= sp.CUDA and sp.library_of(space) == self.library

    def attach(self, *, is_fresh: bool) -> None:
        """Start recording. A library that is not fresh from its import may hold memory already."""

    def detach(self) -> None:
        self.patches.undo()

    def close(self) -> None:
        """Undo what outlasts `detach`, since the recording has ended for good."""

    def refresh(self, devices: list[int]) -> None:
        """Catch up with the library as a span begins or ends, with these devices in use."""

    def counters(self, devices: list[int]) -> dict[int, Level]:
        """Returns live and cached bytes for each space that it has used. Any thread may ask."""
        raise NotImplementedError

    def pinned_bytes(self) -> int:
        """Its pinned host memory, live and cached."""
        return 0

    def first_uses(self) -> int:
        """Returns a count that rises with each first use that takes memory outside the pool."""
        return 1

    def problems(self, span: Span | None) -> list[str]:
        """Returns a sentence for each reason why figures are missing, in a span or in general."""
        return []

    def watch(self, span: Span, *, with_lines: bool) -> Watch | None:
        """Returns the object that works out a span's totals, if the record gets no blocks."""
        if self.library.has_blocks:
            return None
        return Watch(self.desk.record, span, self.library, self.lifetime)

    def lifetime(self, space: int) -> Lifetime:
        """Returns what the library has counted since it started."""
        return Lifetime()

    def blocks(self) -> Iterable[Block]:
        """Its live blocks, if the record does not get them."""
        return ()

    def guess(self, size: int, *, is_block: bool) -> str:
        """Says what bytes without a holder probably are: one block, or those outside all blocks."""
        return ""

    def serial_at(self, address: int) -> int:
        """The serial of its recorded block that begins there, or -1."""
        return -1

    def lends(self, address: int) -> bool:
        """Whether memory that CuPy was given lies in a block which this library counts itself."""
        return False

    def draws_from_rmm(self) -> bool:
        return False

    def release(self) -> None:
        """Return its cache to the driver."""

    def cap(self, device: int) -> Cap | None:
        """Its pool's own limit. A source without one asks `desk.refuses` before each request."""
        return None

    def charged(self, device: int) -> int:
        """The bytes that count towards the process's limit. It may be asked in any allocation."""
        return 0

    def left_out(self, *, is_passing: bool) -> str:
        """Says why a limit cannot cover it, or "". A passing limit must be undone afterwards."""
        return ""

    def failed_request(self, error: BaseException) -> FailedRequest | None:
        """Returns the request that failed, if this is the library's out-of-memory error."""
        return None

    def explain(self, failure: Failure) -> Failure:
        """Returns the failure with what this library knows of its cause added."""
        return failure

    def findings(self, levels: dict[int, Level], span: Span | None) -> Iterator[FindingData]:
        yield from ()

    def array_types(self) -> tuple[type, ...]:
        """The classes whose instances stand for a block."""
        return ()

    def look(self, array: Any) -> list[Look]:
        """Describes one of the library's arrays, once for each device that it lies on."""
        return []

    def opens(self, kind: type) -> bool:
        """Whether only `insides` can tell what instances of this class hold."""
        return False

    def insides(self, thing: Any) -> Iterator[tuple[str, Any]]:
        """Yields what an object holds, each with the step that a user would type to get there."""
        yield from ()
