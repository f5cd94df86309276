"""The event record that both recorders write."""

import mmap
import sys
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Rows: TypeAlias = NDArray[np.void]
Ints: TypeAlias = NDArray[np.int64]

# `size` is negative for a free. `serial` numbers blocks in order of birth. `level` is the space's
# live bytes after the event. A SMALL event sums a run of small host blocks: it carries their
# allocated bytes in `address` and their number in `serial`.
EVENT = np.dtype(
    [(name, "i8") for name in ("time", "size", "address", "serial", "stream", "level")]
    + [("stack", "u4"), ("thread", "u4"), ("space", "u1"), ("kind", "u1"), ("flags", "u1")],
    align=True,
)

# Kinds. ADOPT is a block older than the recording, found late. UNSEEN is a correction that makes
# the recorded bytes equal a pool's counter. Kinds above it are marks that move no bytes.
ALLOC, FREE, ADOPT, SMALL, UNSEEN, FAILED, UPLOAD, DOWNLOAD = range(8)

# Flags: the block is counted by a pool; the pool had to ask the driver for it.
POOLED, FRESH = 1, 2
FROM_PINNED = 4  # on a copy: its host side is pinned

# CUDA has two handles for the default stream. CuPy uses both, and keeps one cache for them.
DEFAULT_STREAMS = (0, 1)

# Stacks that stand for a cause, where no Python stack was taken.
NO_STACK, SMALL_STACK, OLDER_STACK, UNSEEN_STACK, FIRST_STACK = range(5)

LARGE = 1 << 14  # host blocks below this size are summed, without stacks
WATCHED = 1 << 20  # blocks from this size on can carry the FRESH flag
BATCH = 1 << 15  # events after which the recorder asks to be drained
_MAPPED = 1 << 16


def lasting(array: NDArray[Any], spare: int = 0) -> NDArray[Any]:
    """Returns a copy with `spare` more rows, in memory that NumPy did not allocate.

    Otherwise a later recording would count its free as the user's.
    """
    size = (len(array) + spare) * array.itemsize
    copy = np.frombuffer(_mapped(size) if size >= _MAPPED else bytearray(size), array.dtype)
    if array.flags.c_contiguous:  # copying bytes is several times faster than copying fields
        copy[: len(array)].view("u1")[:] = array.view("u1")
    else:
        copy[: len(array)] = array
    return copy


def room_for(count: int) -> mmap.mmap | bytearray:
    """Returns a buffer for `count` events, with room for those that threads add meanwhile."""
    size = count * EVENT.itemsize
    return _mapped(size, spare=8 * BATCH * EVENT.itemsize) if size >= _MAPPED else bytearray()


def _mapped(size: int, spare: int = 0) -> mmap.mmap:
    """Maps fresh pages, since large tables that come and go would fragment malloc's heap."""
    pages = mmap.mmap(-1, size + spare, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with suppress(OSError):
            pages.madvise(23, 0, size)  # MADV_POPULATE_WRITE: one call in place of a fault per page
    return pages
