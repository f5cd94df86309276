"""Notes how things stand at the moment an allocation fails. It allocates no GPU memory."""

import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any

from ..core import events as ev
from ..core.record import Record
from ..core.recorder import hot
from ..core.spans import Failure, Level
from ..core.twin import walk
from . import arrays
from .cupy_pools import CupyPools
from .host import available_memory, physical_memory

_MOST_BLOCKS, _MOST_ITEMS = 2000, 1000
_NO_MEMORY = re.compile(r"cudaErrorMemoryAllocation|CU\w+_(?:OUT_OF_MEMORY|ALLOC(?:ATION)?_FAILED)")
# A library that cannot make its handle gives these, but so do other faults.
_PERHAPS = re.compile(r"CU\w+_(?:NOT_INITIALIZED|INTERNAL_ERROR|INITIALIZATION_FAILED)")
_LITTLE = 256 << 20


def outside_the_pool(error: BaseException, cupy: CupyPools) -> tuple[str, FrameType] | None:
    """The status and the frame, if an error says that the driver had no memory for a library."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    text = error.args[0] if error.args and type(error.args[0]) is str else ""
    if not frames or isinstance(error, MemoryError):
        return None
    if match := _NO_MEMORY.search(text):
        return match[0], frames[-1]
    with suppress(Exception):  # a card in an error state answers nothing
        if (match := _PERHAPS.search(text)) and cupy.cupy.cuda.runtime.memGetInfo()[0] < _LITTLE:
            return match[0], frames[-1]
    return None


def _locals_of(errors: list[Any]) -> Iterator[tuple[int, str]]:
    """The next error replaces this traceback, so its blocks can be named only now."""
    for trace in {id(x): x for x in errors if type(x) is TracebackType}.values():
        for frame in filter(arrays.is_function, dict(traceback.walk_tb(trace))):
            for name, value in arrays.local_variables(frame).items():
                items = value[:_MOST_ITEMS] if type(value) in (list, tuple) else [value]
                for array in (item for item in items if arrays.array_base(type(item))):
                    yield arrays.serial_of(array), f"local {name} of {frame.f_code.co_name}"


def _seen_from(space: int, levels: dict[int, Level]) -> Level:
    """To CuPy, PyTorch's cache is what another pool holds, and the other way round."""
    level = levels.get(space, Level(0))
    if ev.is_torch(space) and (card := levels.get(ev.cuda_space(space))):
        return card._replace(live=level.live, limit=level.limit, torch=level.live + level.cached)
    if ev.is_gpu(space) and (torch := levels.get(ev.torch_space(space))):
        return level._replace(cached=level.cached + torch.cached, torch=torch.live)
    return level


def note(
    record: Record,
    cupy: CupyPools | None,
    request: tuple[int, int, FrameType],
    levels: dict[int, Level],
    last_error: list[Any],
) -> Failure:
    """`request` has the space, the size and the frame that asked."""
    space, size, frame = request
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
    stack = record.stacks.intern(walk(frame))
    hot.note(ev.FAILED, space, 0, size, 0)
    held = dict(_locals_of(last_error))
    return Failure(record.latest, space, size, stack, level, pool_bytes, largest, chunks, held)
