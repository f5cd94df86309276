"""The recorder in plain Python, for installs without a compiler. It cannot see NumPy."""

import gc
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter_ns, sleep
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from . import events as ev
from . import spaces as sp

Callback: TypeAlias = Callable[[int, int], object]
RawStack: TypeAlias = list[tuple[CodeType, int]]

RECORD, MUTE, METER = range(3)  # a thread's blocks are logged, ignored, or only added up
_MAX_DEPTH = 256


class _Local(threading.local):
    mode = RECORD
    inside = False


class _State:
    def __init__(self, serial: int, on_full: Callback | None, on_failure: Callback | None) -> None:
        self.next_serial, self.on_full, self.on_failure = serial, on_full, on_failure
        self.on_site: Callback | None = None
        self.on_request: Callback | None = None
        self.recording = False
        self.live = [0] * 256
        self.in_flight: set[int] = set()
        self.visited: set[tuple[int, ...]] = set()
        # Serials and stack numbers are given out by drain(), so that logging is one atomic append.
        self.events: list[tuple[int, int, int, int, _Block, RawStack]] = []
        self.stacks: dict[tuple[int, ...], int] = {}


class _Block:
    __slots__ = ("address", "flags", "serial", "size", "space", "stream")

    def __init__(self, space: int, address: int, size: int, flags: int, stream: int = 0) -> None:
        self.space, self.address, self.size = space, address, size
        self.flags, self.stream, self.serial = flags, stream, 0


_local = _Local()
_state = _State(1, None, None)
_meter = [0, 0]  # the metered blocks' live bytes, and their peak
_stream: Callable[[int], Any]


def walk(frame: FrameType | None) -> RawStack:
    """The calls from `frame` outwards."""
    stack: RawStack = []
    while frame is not None and len(stack) < _MAX_DEPTH:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack


def _key(stack: RawStack) -> tuple[int, ...]:
    return tuple([id(code) + (offset << 64) for code, offset in stack])


def _log(kind: int, block: _Block, size: int) -> None:
    stack = walk(sys._getframe(1).f_back)
    events = _state.events
    events.append((perf_counter_ns(), kind, size, threading.get_native_id(), block, stack))
    if len(events) % (ev.BATCH // 8) == 0:
        _call_back(_state.on_full, 0, 0)


def _call_back(function: Callback | None, space: int, size: int) -> bool:
    """Calls `function` without recording what it allocates. Returns whether it gave True."""
    if function is not None:
        mode = set_mode(MUTE)
        try:
            with suppress(Exception):
                return function(space, size) is True
        finally:
            set_mode(mode)
    return False


def _wanted() -> bool:
    return _local.mode == METER or (_state.recording and _local.mode == RECORD)


class Tag:
    """An attribute of a block's owner, which logs the block's free when the owner dies."""

    __slots__ = ("_block", "_state")

    def __init__(self, block: _Block, kind: int) -> None:
        self._block, self._state = block, None if _local.mode == METER else _state
        if self._state is None:
            _meter[0] += block.size
            _meter[1] = max(_meter)
        else:
            _log(kind, block, block.size)

    @property
    def serial(self) -> int:
        return self._block.serial

    def __del__(self) -> None:
        with suppress(Exception):  # module globals are gone at interpreter exit
            if self._state is None:
                _meter[0] -= self._block.size
            elif self._state is _state:
                _log(ev.FREE, self._block, -self._block.size)


class Allocator:
    """Stands in front of the CuPy allocator `inner`.

    `total()` gives its pool's size.
    `prepare(pointer, size)` gives the pointer to hand out, whose memory is just the block and takes
    attributes; or None for a block that is not to be recorded. A pool's blocks need none.
    """

    def __init__(
        self,
        inner: Callable[..., Any],
        total: Callable[[], int] | None,
        prepare: Callable[[Any, int], Any] | None,
    ) -> None:
        self.inner, self._total, self._prepare = inner, total, prepare

    def __call__(self, size: int) -> Any:
        if _local.inside or not _wanted():
            return self.inner(size)
        state, thread = _state, threading.get_ident()
        if len(state.events) > ev.BATCH // 4:
            sleep(0.005)  # the draining thread is starved of the GIL
        total = self._total() if self._total and size >= ev.WATCHED else None
        watched = state.on_site and size >= ev.LARGE and _local.mode == RECORD
        if watched and (key := _key(walk(sys._getframe().f_back))) not in state.visited:
            state.visited.add(key)
            _call_back(state.on_site, sp.CUDA, size)
        _call_back(state.on_request, sp.CUDA, size)
        try:
            _local.inside = True
            state.in_flight.add(thread)
            pointer = self.inner(size)
            with suppress(Exception):
                prepared = self._prepare(pointer, size) if self._prepare else pointer
                if prepared is not None:
                    self._track(pointer := prepared, total)
            return pointer
        except Exception as error:
            exhausted = isinstance(error, MemoryError) or getattr(error, "status", 0) == 2
            if exhausted and _local.mode == RECORD:
                state.in_flight.discard(thread)
                _call_back(state.on_failure, sp.CUDA, size)
            raise
        finally:
            _local.inside = False
            state.in_flight.discard(thread)
            _call_back(state.on_request, sp.CUDA, 0)

    def _track(self, pointer: Any, total: int | None) -> None:
        mem = pointer.mem
        if not mem.size:
            return
        flags = ev.POOLED if hasattr(mem, "pool") else 0
        if self._total and total is not None and self._total() != total:
            flags |= ev.FRESH
        block = _Block(
            sp.CUDA + mem.device_id, mem.ptr, mem.size, flags, _stream(mem.device_id).ptr
        )
        mem._memexplorer_tag = Tag(block, ev.ALLOC)


class Relay:
    """Stands in front of `inner`, which has `allocate(size, …)` and `deallocate(address, size, …)`.

    Its blocks' tags go into `tags`, by address. One that another recorded allocator asks for has
    none, and counts in `lent` as well as in `bytes`. `on_error(relay, error, size)` is told of
    each MemoryError.
    """

    def __init__(
        self, inner: Any, spare: Any, space: int, tags: dict[int, Any], on_error: Callable[..., Any]
    ) -> None:
        self.inner, self.space, self.is_retired = inner, space, False
        self.bytes = self.lent = 0
        self._spare, self._tags, self._on_error = spare, tags, on_error
        self._counting = threading.RLock()

    def allocate(self, size: int, *rest: Any) -> int:
        is_lent, is_users = _local.inside, _local.mode == RECORD
        try:
            if is_users and _call_back(_state.on_request, self.space, size):
                raise MemoryError("the limit that was set with memexplorer is reached")
            _local.inside = True
            address: int = self.inner.allocate(size, *rest)
        except MemoryError as error:
            with suppress(Exception):
                self._on_error(self, error, size)
            _call_back(_state.on_failure if is_users and not is_lent else None, self.space, size)
            raise
        finally:
            _local.inside = is_lent
        if size and (made := tag(ev.ALLOC, self.space, address, size, 0)):
            self._tags[address] = made
        self._count(size, is_lent=address not in self._tags)
        return address

    def deallocate(self, address: int, size: int, *rest: Any) -> None:
        is_lent = self._tags.pop(address, None) is None
        self.inner.deallocate(address, size, *rest)
        self._count(-size, is_lent=is_lent)

    def retire(self, *_: Any) -> None:
        """Let go of `inner` once its last block is freed, and use `spare` from then on."""
        self.is_retired = True
        self._count(0, is_lent=False)

    def _count(self, change: int, *, is_lent: bool) -> None:
        with self._counting:
            self.bytes += change
            if is_lent:
                self.lent += change
        if self.is_retired and not self.bytes:
            self.inner = self._spare
        _call_back(_state.on_request, self.space, 0)


def reset(on_full: Callback | None, on_failure: Callback | None) -> int:
    """Forget all blocks and events, and return the next serial. With None, let go of NumPy too."""
    global _state
    _state = _State(_state.next_serial, on_full, on_failure)
    return _state.next_serial


def learn_cupy(
    pointer: Any, mem: Any, address: int, size: int, device: int, capsule: Any, stream: Any
) -> None:
    """Learn from a sample where CuPy keeps a block's fields, and how to ask for the stream."""
    global _stream
    _stream = stream


def assume_stream(stream: int) -> None:
    """Take this for every block's stream, to save asking; with -1, ask each time."""


def record(on: bool) -> None:
    """Start or stop recording new blocks. Frees of recorded blocks are always logged."""
    _state.recording = on


def set_mode(mode: int) -> int:
    """Say whether this thread's blocks are recorded, ignored or metered; return the old mode."""
    previous, _local.mode = _local.mode, mode
    return previous


def watch_sites(on_site: Callback | None) -> None:
    """From now on, call `on_site(space, size)` before each stack's first large allocation.

    The C recorder also calls it for a stack's first small host block of each magnitude.
    """
    _state.on_site, _state.visited = on_site, set()


def watch_requests(on_request: Callback | None) -> None:
    """Call `on_request(space, size)` before each GPU allocation, and with size 0 after it.

    A relay refuses the request if the answer is True, and calls it after each free too. For CuPy,
    True means that room is short; otherwise C passes over small requests.
    """
    _state.on_request = on_request


def tag(kind: int, space: int, address: int, size: int, flags: int) -> Tag | None:
    """Log a block that lives as long as the returned tag, unless another allocator will log it."""
    if kind != ev.ADOPT and (not _wanted() or (_local.inside and space >= sp.CUDA)):
        return None
    return Tag(_Block(space, address, size, flags), kind)


def note(kind: int, space: int, address: int, size: int, flags: int) -> None:
    """Log an event that has no block."""
    if _state.recording and (kind <= ev.FAILED or _local.mode == RECORD):
        _log(kind, _Block(space, address, size, flags), size)


def pending() -> int:
    """Returns the number of undrained events, as `~n` while a thread is in a GPU allocator."""
    return ~len(_state.events) if _state.in_flight else len(_state.events)


def drain(forget: bool, room: Any) -> tuple[Any, int, list[RawStack]]:
    """Take the events, their number, and the stacks not handed over yet.

    `forget` restarts stack numbers. C puts the events into the buffer `room`, if they fit.
    """
    state = _state
    taken = state.events[:]
    del state.events[: len(taken)]
    rows, new_stacks, latest = [], [], 0
    for time, kind, size, thread, block, stack in taken:
        number = {ev.ADOPT: ev.OLDER_STACK, ev.UNSEEN: ev.UNSEEN_STACK}.get(kind, ev.NO_STACK)
        if stack and not number:
            key = _key(stack)
            if key not in state.stacks:
                state.stacks[key] = ev.FIRST_STACK + len(state.stacks)
                new_stacks.append(stack)
            number = state.stacks[key]
        if kind in (ev.ALLOC, ev.ADOPT):
            block.serial = state.next_serial
            state.next_serial += 1
        latest = max(latest, time)
        if kind <= ev.UNSEEN:
            state.live[block.space] += size
        level = state.live[block.space]
        where = (block.address, block.serial, block.stream, level, number, thread, block.space)
        rows.append((latest, size, *where, kind, block.flags))
    if forget:
        state.stacks = {}
    return bytearray(np.array(rows, ev.EVENT).tobytes()), len(rows), new_stacks


def condense(events: ev.Rows) -> tuple[ev.Rows | bytearray, list[tuple[int, int, int, int, int]]]:
    """The events that matter one by one, and sums that stand for the rest.

    A sum is (space, stack that made, stack that freed, bytes, count). Only C takes this shortcut.
    """
    return events, []


def read_meter() -> tuple[int, int]:
    """The metered blocks' live bytes, and their peak since the last reading."""
    live, peak = _meter
    _meter[1] = live
    return live, peak


def limit_meter(room: int) -> None:
    """Let NumPy's metered blocks grow by `room` bytes only; 0 lifts it. Needs the C recorder."""


def limit_host(limit: int) -> None:
    """Make NumPy's allocations fail above `limit` live bytes; 0 lifts it. Needs the C recorder."""


def host_serial(array: Any) -> int:
    """The serial of the host block that `array` owns: 0 if it is small, negative if unrecorded."""
    return -1


def heap() -> list[Any]:
    """The objects that the collector tracks, with None in place of tuples and modules.

    Another thread may be building a tuple, and fails if anybody else refers to it. Early releases
    of Python 3.12 report `_asyncio`'s freed objects as that module's referents, and then hang.
    """
    return [
        None if type(thing) is tuple or issubclass(type(thing), ModuleType) else thing
        for thing in gc.get_objects()
    ]


def references(bases: tuple[type, ...]) -> tuple[list[Any], bytes, list[Any]]:
    """The heap, its references, and the instances of `bases` that it refers to.

    A reference is two 8-byte integers: the index of an object, and the id of what it refers to.
    The heap gains its tuples, and the dicts that the collector does not track, such as one of
    NumPy arrays; other untracked objects are not safe to look into.
    """
    objects, pairs, targets, added = heap(), [], [], set()
    for index, thing in enumerate(objects):
        for child in gc.get_referents(thing):
            kind = type(child)
            if issubclass(kind, bases):
                targets.append(child)
            elif kind is tuple or (kind is dict and not gc.is_tracked(child)):
                if id(child) not in added:
                    added.add(id(child))
                    objects.append(child)
            elif not gc.is_tracked(child):
                continue
            pairs += [index, id(child)]
    return objects, np.array(pairs, np.int64).tobytes(), targets


def changed_arrays(
    variables: dict[str, Any], prints: dict[str, int], cupy_type: type
) -> tuple[dict[str, Any], int]:
    """The arrays that may have changed since the last call, and how many there are in all.

    `prints` has an entry for each array's name. Only C keeps a fingerprint there, and skips those
    that match it.
    """
    named = without_text(variables).items()
    arrays = {k: v for k, v in named if issubclass(type(v), (np.ndarray, cupy_type))}
    prints.update(dict.fromkeys(arrays, 0))
    return arrays, len(arrays)


def without_text(variables: dict[str, Any]) -> dict[str, Any]:
    """A namespace less its strings, of which IPython adds one with every cell."""
    return {k: v for k, v in list(variables.items()) if type(v) is not str and type(k) is str}
