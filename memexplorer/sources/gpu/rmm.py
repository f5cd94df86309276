"""RMM, which cuDF and cuML allocate from: a relay in front of each device's resource.

Libraries choose what to do by the type of the current resource. So RMM's own functions are made
to take and give the user's resource, and only RMM's insides meet ours.
"""

import functools
import json
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...core import spaces as sp
from ...core.faults import shielded
from ...core.observations import Failure
from ...core.recorder import hot
from ...core.sizes import MIB, format_size, parse_size
from ...core.spans import Span
from ...core.totals import Level
from ..arrays import instances
from ..source import Desk, Look, MemorySource

_PREFIX = "std::bad_alloc: out_of_memory: "
_POOL_MAXIMUM = re.compile(r"current/max/try size = [^,]+, ([\d.]+ [KMGT]iB),")
_DIRECT = ("enable_logging", "disable_logging", "get_log_filenames", "_flush_logs", "_initialize")
# C++ keeps bare pointers to a relay's two methods, for as long as any buffer may use them.
_for_good: list[Any] = []


def _chain(resource: Any) -> Iterator[Any]:
    while resource is not None:
        yield resource
        resource = getattr(resource, "upstream_mr", None)


def _in_place_of(function: Any, way: Callable[..., Any], module: str) -> Callable[..., Any]:
    """Wraps `function` so that `way` calls it. The wrapper can be pickled, as Dask needs."""

    @functools.wraps(function)
    def ours(*args: Any, **kwargs: Any) -> Any:
        return way(function, *args, **kwargs)

    ours.__module__ = module
    return ours


class _Ceiling(NamedTuple):
    """A cap of the user's own. `pool` is the size of the pool, if it is a pool's maximum."""

    space: int
    limit: int
    used: int
    pool: int = 0


class RmmSource(MemorySource):
    """Records the blocks that pass through each device's current resource."""

    seen = "every allocation and free that names no resource of its own"
    can_release = False

    def __init__(self, library: sp.GpuLibrary, module: Any, desk: Desk) -> None:
        super().__init__(library, module, desk)
        self._mr = mr = module.mr
        self._get, self._set = mr.get_per_device_resource, mr.set_per_device_resource
        self._devices_set = mr.get_log_filenames  # its keys are the devices with a resource
        self._front: Any = type("RecordingResource", (mr.CallbackMemoryResource,), {})
        self._relays: list[Any] = []
        self._tags: dict[int, Any] = {}
        self._older: int | None = None
        self._ceiling: _Ceiling | None = None  # the one just hit
        self._is_attached = self._has_missed = False

    def attach(self, *, is_fresh: bool) -> None:
        if self._older is None:
            buffers = [] if is_fresh else instances(self.module.DeviceBuffer)
            self._older = sum(buffer.size for buffer in buffers)
        self._is_attached = True
        getters = ("get_per_device_resource", "get_current_device_resource")
        setters = ("set_per_device_resource", "set_current_device_resource")
        ways = dict.fromkeys(getters, self._giving) | dict.fromkeys(setters, self._following)
        for place in ("rmm", "rmm.rmm", "rmm.mr", "rmm.pylibrmm.memory_resource"):
            members = vars(sys.modules.get(place, object))
            for name, way in (ways | dict.fromkeys(_DIRECT, self._stepping_aside)).items():
                if function := members.get(name):
                    self.patches.set(sys.modules[place], name, _in_place_of(function, way, place))
        self._follow([0])

    def detach(self) -> None:
        self._is_attached = False
        self.patches.undo()
        self._step_aside()

    def close(self) -> None:
        """Python aborts if it ends while another thread is inside a relay, so let them leave."""
        was_used = any(self.owns(s) for s in self.desk.record.live)
        if was_used and any(t.daemon and t.name != "memexplorer" for t in threading.enumerate()):
            time.sleep(0.05)

    def _unwrapped(self, resource: Any) -> Any:
        return vars(resource)["upstream_mr"] if type(resource) is self._front else resource

    def _giving(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._unwrapped(function(*args, **kwargs))

    def _following(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            with shielded("following RMM's resource"):
                self._follow([])

    def _stepping_aside(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with shielded("following RMM's resource"):
            self._step_aside()
        return self._following(function, *args, **kwargs)

    def _step_aside(self) -> None:
        for device in self._devices_set():
            if (own := self._unwrapped(self._get(device))) is not self._get(device):
                self._set(device, own)

    def refresh(self, devices: list[int]) -> None:
        """Puts a relay in front of any resource that was set or first used behind our back."""
        resources = map(self._get, self._devices_set()) if self._is_attached else ()
        self._has_missed = any(type(resource) is not self._front for resource in resources)
        self._follow(devices)

    def _follow(self, devices: list[int]) -> None:
        self._relays = [relay for relay in self._relays if relay.bytes or not relay.is_retired]
        if not self._is_attached:
            return
        for device in {*devices, *self._devices_set()}:
            if device < sp.MOST_DEVICES and type(resource := self._get(device)) is not self._front:
                spare, space = self._mr.CudaMemoryResource(), self.space(device)
                on_error = functools.partial(RmmSource._failed, weakref.proxy(self))
                relay = hot.Relay(resource, spare, space, self._tags, on_error)
                front = self._front(*(methods := (relay.allocate, relay.deallocate)))
                front.upstream_mr = resource
                _for_good.append((methods, weakref.ref(front, relay.retire)))
                self._relays.append(relay)
                self._set(device, front)

    def _failed(self, relay: Any, error: MemoryError, size: int) -> None:
        error.args = (text := str(error).removeprefix(_PREFIX),)  # RMM will add it again
        self._ceiling = None
        if "Exceeded memory limit" in text:
            for resource in _chain(relay.inner):
                if isinstance(resource, self._mr.LimitingResourceAdaptor):
                    limit, used = resource.get_allocation_limit(), resource.get_allocated_bytes()
                    self._ceiling = _Ceiling(relay.space, limit, used)
        if (match := _POOL_MAXIMUM.search(text)) and (pool := self._pool(relay)):
            limit = parse_size(match[1])
            self._ceiling = _Ceiling(relay.space, limit, relay.bytes, pool.pool_size())

    def _pool(self, relay: Any) -> Any:
        kind = self._mr.PoolMemoryResource
        return next((each for each in _chain(relay.inner) if isinstance(each, kind)), None)

    def counters(self, devices: list[int]) -> dict[int, Level]:
        spare: dict[int, dict[int, int]] = {}  # by space and pool
        for relay in self._relays:
            if pool := self._pool(relay):
                sizes = spare.setdefault(relay.space, {})
                sizes[id(pool)] = sizes.get(id(pool), pool.pool_size()) - relay.bytes
        live = self.desk.record.live
        spaces = {*spare, *(s for s in live if self.owns(s))}
        return {s: Level(live[s], max(sum(spare.get(s, {}).values()), 0)) for s in spaces}

    def problems(self, span: Span | None) -> list[str]:
        notes = []
        if self._has_missed:
            notes.append("Blocks are missing, since an RMM resource was new to us.")
        if span and not any(self.owns(s) for s in span.tallies):
            return notes
        if (self._older or 0) >= MIB:
            notes.append(f"RMM held {format_size(self._older)} before recording began, uncounted.")
        if any(type(r) is self._front for relay in self._relays for r in _chain(relay.inner)):
            notes.append(
                "RMM's bytes may count twice: its resource was built with a function that was "
                "imported from it before recording began."
            )
        return notes

    def left_out(self, *, is_passing: bool) -> str:
        kind, current = self._mr.FailureCallbackResourceAdaptor, self._relays
        spills = any(
            isinstance(r, kind) for x in current if not x.is_retired for r in _chain(x.inner)
        )
        return "its failure callback, which spills, would not be called" if spills else ""

    def serial_at(self, address: int) -> int:
        return int(getattr(self._tags.get(address), "serial", -1))

    def charged(self, device: int) -> int:
        """Returns the live bytes. A pool's spare room does not count, since it cannot shrink."""
        relays = [relay for relay in self._relays if relay.space == self.space(device)]
        # What was lent to CuPy counts there, if CuPy has a pool of its own.
        return sum(r.bytes - r.lent if self.desk.has_own_cap() else r.bytes for r in relays)

    def explain(self, failure: Failure) -> Failure:
        """Adds the cap of RMM's that a request has just hit, even if the request was CuPy's."""
        ceiling, self._ceiling = self._ceiling, None
        if not ceiling or sp.card_of(ceiling.space) != sp.card_of(failure.space):
            return failure
        used, hint = ceiling.used, "The limit is that of RMM's resource."
        withheld = 0 if ceiling.space == failure.space else self.desk.record.live[ceiling.space]
        if ceiling.pool and (failure.size > ceiling.pool or used + failure.size <= ceiling.limit):
            used, withheld = ceiling.pool, ceiling.pool if failure.size > ceiling.pool else 0
            hint = (
                f"The limit is the maximum of RMM's pool, which has taken {format_size(used)}, has "
                "no free piece that large, and never gives any back."
            )
        failure = failure._replace(level=failure.level._replace(limit=ceiling.limit), hint=hint)
        return failure._replace(pool_bytes=used, withheld=withheld, is_shared=False, fellows=())

    def array_types(self) -> tuple[type, ...]:
        return (self.module.DeviceBuffer,)

    def look(self, buffer: Any) -> list[Look]:
        return [Look(buffer.ptr, None, None, buffer.size)]

    def opens(self, kind: type) -> bool:
        return kind is getattr(sys.modules.get("cudf"), "DataFrame", None)

    def insides(self, frame: Any) -> Iterator[tuple[str, Any]]:
        columns = getattr(vars(frame).get("_data"), "_data", {})
        for name, column in list(columns.items()):
            yield f"[{json.dumps(name, ensure_ascii=False, default=lambda _: '…')}]", column
        yield ".index", vars(frame).get("_index")
