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
from ..core.spans import Finding, Span
from ..core.totals import Level
from .patches import Patches
from .watching import Lifetime, Watch

GRAPH = " (its autograd graph)"  # a step that ends a path


class Block(NamedTuple):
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
    """One that failed. Its size is 0, and it has a status, if it went straight to the driver."""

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
        """Start recording. Unless it `is_fresh` from its import, it may hold memory already."""

    def detach(self) -> None:
        self.patches.undo()

    def close(self) -> None:
        """The recording has ended for good."""

    def refresh(self, devices: list[int]) -> None:
        """A span begins or ends, with these devices in use."""

    def counters(self, devices: list[int]) -> dict[int, Level]:
        """Its live and cached bytes by space, where it has started. Any thread may ask."""
        raise NotImplementedError

    def pinned_bytes(self) -> int:
        """Its pinned host memory, live and cached."""
        return 0

    def first_uses(self) -> int:
        """Rises when it does something for the first time, which takes memory outside its pool."""
        return 1

    def problems(self, span: Span | None) -> list[str]:
        """Why figures of its are missing, in a span or at all; each in a sentence."""
        return []

    def watch(self, span: Span, *, with_lines: bool) -> Watch | None:
        """What works out a span's totals, if the record does not get its blocks."""
        if self.library.has_blocks:
            return None
        return Watch(self.desk.record, span, self.library, self.lifetime)

    def lifetime(self, space: int) -> Lifetime:
        """What it has counted since it started."""
        return Lifetime()

    def blocks(self) -> Iterable[Block]:
        """Its live blocks, if the record does not get them."""
        return ()

    def guess(self, size: int, *, is_block: bool) -> str:
        """What live bytes without a holder probably are: one block, or all that no block has."""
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
        """Why a limit cannot cover it. A passing limit has to be put back afterwards."""
        return ""

    def failed_request(self, error: BaseException) -> FailedRequest | None:
        """What it had asked for, if this is its out-of-memory error."""
        return None

    def explain(self, failure: Failure) -> Failure:
        """A failure on one of its devices, with what it knows of the cause."""
        return failure

    def findings(self, levels: dict[int, Level], span: Span | None) -> Iterator[Finding]:
        yield from ()

    def array_types(self) -> tuple[type, ...]:
        """The classes whose instances stand for a block."""
        return ()

    def look(self, array: Any) -> list[Look]:
        """One for each device that it lies on."""
        return []

    def opens(self, kind: type) -> bool:
        """Whether only `insides` can tell what instances of this class hold."""
        return False

    def insides(self, thing: Any) -> Iterator[tuple[str, Any]]:
        """What it holds, each with the step that a user would type to get there."""
        yield from ()
