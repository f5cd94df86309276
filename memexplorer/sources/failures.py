"""Notes how things stand at the moment an allocation fails. It allocates no GPU memory."""

import sys
from contextlib import suppress

from ..core import events as ev
from ..core.record import Record
from ..core.recorder import hot
from ..core.spans import Failure, Level
from ..core.twin import walk
from .cupy_pools import CupyPools
from .host import available_memory, physical_memory

_MOST_BLOCKS = 2000


def _seen_from(space: int, levels: dict[int, Level]) -> Level:
    """To CuPy, PyTorch's cache is what another pool holds, and the other way round."""
    level = levels.get(space, Level(0))
    if ev.is_torch(space) and (card := levels.get(ev.cuda_space(space))):
        return card._replace(live=level.live, limit=level.limit, torch=level.live + level.cached)
    if ev.is_gpu(space) and (torch := levels.get(ev.torch_space(space))):
        return level._replace(cached=level.cached + torch.cached, torch=torch.live)
    return level


def note(
    record: Record, cupy: CupyPools | None, space: int, size: int, levels: dict[int, Level]
) -> Failure:
    level = _seen_from(space, levels)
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
    stack = record.stacks.intern(walk(sys._getframe(1)))
    hot.note(ev.FAILED, space, 0, size, 0)
    return Failure(record.latest, space, size, stack, level, pool_bytes, largest, chunks)
