"""Notes how things stand at the moment an allocation fails. It allocates no GPU memory."""

import sys
from contextlib import suppress

from ..core import events as ev
from ..core.record import Record
from ..core.recorder import hot
from ..core.spans import Failure, Level
from .cupy_pools import CupyPools
from .host import available_memory, physical_memory

_MOST_BLOCKS = 2000


def note(record: Record, cupy: CupyPools | None, space: int, size: int, level: Level) -> Failure:
    pool_bytes, chunks = level.live, []
    if cupy and ev.is_gpu(space):
        size, chunks = -(-size // 512) * 512, cupy.chunks().get(space, [])
        with suppress(Exception):  # a card in an error state answers nothing
            free, total = cupy.cupy.cuda.runtime.memGetInfo()
            level = level._replace(free=free, total=level.total or total)
            if pool := cupy.pool_in_use():
                pool_bytes, limit = pool.total_bytes(), pool.get_limit()
                level = level._replace(limit=limit if 0 < limit < 1 << 63 else None)
    elif ev.is_torch(space):
        pool_bytes = level.torch
    else:
        level = level._replace(free=available_memory(), total=physical_memory())
    blocks = record.blocks.live()
    blocks = blocks[blocks["space"] == space]
    largest = blocks[(-blocks["size"]).argsort(kind="stable")[:_MOST_BLOCKS]]
    stack, frame = [], sys._getframe().f_back
    while frame is not None:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    hot.note(ev.FAILED, space, 0, size, 0)
    return Failure(
        record.latest, space, size, record.stacks.intern(stack), level, pool_bytes, largest, chunks
    )
