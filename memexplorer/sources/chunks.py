"""The free chunks of a CuPy pool, read from its private parts: it has no public view of them."""

import gc
from collections.abc import Iterator
from typing import Any

from ..core.observations import Chunk


def device_pools(pool: Any) -> dict[int, Any]:
    """A MemoryPool's pools by device; none before its first use.

    These answer for any device from any thread. The public methods would need cudaSetDevice,
    which creates a context, and would start CUDA before the user has.
    """
    for part in gc.get_referents(pool):
        if isinstance(part, tuple | dict):
            return dict(enumerate(part)) if isinstance(part, tuple) else dict(part)
    return {}


def free_chunks(pool: Any) -> list[Chunk]:
    """Returns a pool's free chunks as plain data, since a real chunk would hold its memory."""
    return [
        Chunk(chunk.mem.ptr + chunk.offset, chunk.size, chunk.mem.ptr, chunk.mem.size, stream)
        for stream, chunk in _chunks(pool)
    ]


def _chunks(pool: Any) -> Iterator[tuple[int, Any]]:
    for table in [part for part in gc.get_referents(pool) if type(part) is dict]:
        for stream, arena in list(table.items()):
            if hasattr(pool, "_debug_arena_get_index"):  # from CuPy 14.1; arenas are weak
                if arena() is not None:
                    yield from ((stream, chunk) for _, chunk in pool._debug_arena_get_index(stream))
            elif type(arena).__name__ == "_Arena":
                bins = (part for part in gc.get_referents(arena) if type(part) is list)
                sets = [same for sizes in bins for same in list(sizes) if same]
                # Each is copied in one step, since other threads may be allocating.
                yield from ((stream, chunk) for same in sets for chunk in list(same))
