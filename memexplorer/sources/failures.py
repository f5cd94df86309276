"""Notes how things stand at the moment an allocation fails. It allocates no GPU memory."""

import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from ..core import events as ev
from ..core import spaces as sp
from ..core.observations import Failure
from ..core.record import Record
from ..core.recorder import hot
from ..core.totals import Level
from ..core.twin import walk
from . import arrays
from .account import Account
from .host import available_memory, physical_memory
from .source import FailedRequest

_MOST_BLOCKS = 2000  # a failure keeps so many of the largest live blocks
_MOST_ITEMS = 1000  # of a list or tuple among a traceback's locals
_STALE = (
    "That cap was its share of the limit, from before another library released memory in this "
    "cell. Release with `%gpumem free`, which shares the limit out again."
)


def _locals_of(errors: list[Any]) -> Iterator[tuple[int, str]]:
    """Yields the serial and name of each array in a traceback, before a new error replaces it."""
    for trace in {id(x): x for x in errors if type(x) is TracebackType}.values():
        for frame in filter(arrays.is_function, dict(traceback.walk_tb(trace))):
            for name, value in arrays.local_variables(frame).items():
                items = value[:_MOST_ITEMS] if type(value) in (list, tuple) else [value]
                for array in (item for item in items if arrays.array_base(type(item))):
                    yield arrays.serial_of(array), f"local {name} of {frame.f_code.co_name}"


def request_of(account: Account, error: BaseException) -> FailedRequest | None:
    """Returns the request that failed, if this is any library's out-of-memory error.

    CuPy is asked last, since it takes any error with one of CUDA's statuses for its own.
    """
    return next(filter(None, (s.failed_request(error) for s in reversed(account.sources))), None)


def is_out_of_memory(account: Account, error: BaseException) -> bool:
    """Whether an allocator refused a request. A CUDA library's own failure does not count."""
    request = request_of(account, error)
    return isinstance(error, MemoryError) or bool(request and not request.status)


def _seen_from(account: Account, space: int, levels: dict[int, Level]) -> Level:
    """Returns the level as the library that asked sees it: any releasable cache is its own."""
    own = levels.get(space, Level(0))
    if space < sp.CUDA:
        return own._replace(free=available_memory(), total=physical_memory())
    card, cached, beside = levels.get(sp.card_of(space), own), own.cached, []
    for other, level in sorted(levels.items()):
        if other != space and sp.card_of(other) == sp.card_of(space):
            source = account.source_of(other)
            spare = level.cached if source and source.can_release else 0
            cached += spare
            if held := level.live + level.cached - spare:
                beside.append((other, held))
    return card._replace(live=own.live, cached=cached, limit=own.limit, beside=tuple(beside))


def _gives_back(account: Account, space: int, level: Level) -> bool:
    """Whether what is freed there can go back to the card."""
    source = account.source_of(space)
    return bool(source and (source.can_release or (source.library.has_blocks and not level.cached)))


def _under_the_shared_limit(
    account: Account, failure: Failure, levels: dict[int, Level]
) -> Failure:
    """Restates a failure in terms of the shared limit, which counts all the covered libraries."""
    limit, source, level = account.limit, account.source_of(failure.space), failure.level
    device = sp.device_of(failure.space)
    if not (source and (shared := limit.shared(device)) and limit.covers(failure.space)):
        return failure
    failure = failure._replace(pool_bytes=limit.charged(device), level=level._replace(limit=shared))
    if failure.pool_bytes + failure.size <= shared:
        own = cap.get() if (cap := source.cap(device)) else None
        is_stale = source.charged(device) + failure.size > (own or shared)
        return failure._replace(hint=_STALE if is_stale else "")
    live = {other: levels[other].live for other, _ in level.beside if limit.covers(other)}
    cached = max(failure.pool_bytes - level.live - sum(live.values()), 0)
    level = failure.level._replace(cached=cached, beside=tuple(live.items()))
    return failure._replace(level=level, is_shared=True, fellows=tuple(live))


def note(
    account: Account, request: FailedRequest, frame: FrameType, last_error: list[Any]
) -> Failure:
    """Describes a request that `frame` has just made in vain. Call it inside `Session.books`."""
    (space, size, status), record = request, account.record
    if sp.is_gpu(space) and account.cupy:
        space = sp.CUDA + account.cupy.current_device()
    levels = account.sample()
    level, own = _seen_from(account, space, levels), levels.get(space, Level(0))
    pool_bytes = own.live + own.cached if sp.is_guest(space) else own.live
    fellows = tuple(s for s, _ in level.beside if _gives_back(account, s, levels[s]))
    blocks = record.blocks.live()
    blocks = blocks[blocks["space"] == space]
    largest = blocks[(-blocks["size"]).argsort(kind="stable")[:_MOST_BLOCKS]]
    stack, held = record.stacks.intern(walk(frame)), dict(_locals_of(last_error))
    failure = Failure(
        record.latest, space, size, stack, level, pool_bytes, largest, [], held, status
    )
    failure = _under_the_shared_limit(account, failure._replace(fellows=fellows), levels)
    if space >= sp.CUDA:
        for source in account.sources:
            failure = source.explain(failure)
    hot.note(ev.FAILED, space, 0, failure.size, 0)
    return failure


def escaped(record: Record, failure: Failure, frame: FrameType) -> Failure:
    """Marks a failure as having ended the span, with its error raised in `frame`.

    A failure without a stack of its own, as in a backward pass, gets that frame's.
    """
    stack = record.stacks.intern(walk(frame)) if failure.stack == ev.NO_STACK else failure.stack
    return failure._replace(stack=stack, has_escaped=True)
