"""Reads the pools' counters and the card, without starting CUDA."""

import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..core import events as ev
from ..core.record import Record
from ..core.recorder import hot
from ..core.spans import Level
from . import pytorch
from .cupy_pools import CupyPools

if TYPE_CHECKING:
    from .session import Session

_LIBRARIES = ("cublas", "cusolver", "cusparse", "curand", "cudnn", "cutensor", "nccl")
_NEIGHBOURS = ("torch", "jax", "tensorflow", "numba.cuda", "rmm")


def _totals(pools: dict[int, list[Any]]) -> dict[int, int]:
    return {space: sum(pool.total_bytes() for pool in pools[space]) for space in pools}


def _used(pools: dict[int, list[Any]], space: int) -> int:
    return sum(pool.used_bytes() for pool in pools.get(space, ()))


def unseen(record: Record, cupy: CupyPools) -> dict[int, int]:
    """Per space, what the pools count but we did not see. Empty while threads allocate."""
    for search in (False, True):
        orphans = record.blocks.live_among(cupy.orphans(search=search))
        pools = cupy.pools()
        differences = {
            space: _used(pools, space) - record.pooled[space]
            for space in filter(ev.is_gpu, {*pools, *record.pooled})
        }
        for space, size in orphans[["space", "size"]].tolist():
            differences[space] += size
        if min(differences.values(), default=0) >= 0:
            break
    return {} if hot.pending() else {space: n for space, n in differences.items() if n}


def sample(session: "Session", *, drained: bool = True) -> dict[int, Level]:
    """Every space's state. Unless the events are `drained`, the pools say what is live."""
    record, cupy, cards, levels = session.record, session.cupy, session.cards, {}
    now = record.latest if drained else time.perf_counter_ns()
    if record.tracks_host:
        levels[ev.HOST] = Level(record.live[ev.HOST], limit=session.host_limit)
    if session.pinned and record.tracks_gpu:
        live = record.live[ev.PINNED]
        levels[ev.PINNED] = Level(live, max(session.pinned.reserved() - live, 0))
    pools = cupy.pools() if cupy else {}
    was_steady, totals = hot.pending() >= 0, _totals(pools)
    spaces = {ev.CUDA + device for device in cards.driver.devices_in_use()}
    spaces |= {space for space, total in totals.items() if total}
    levels |= pytorch.levels(list(map(ev.device_of, spaces)))
    for space in sorted({*spaces, *record.devices, *filter(ev.is_gpu, record.live)}):
        device, used = ev.device_of(space), _used(pools, space)
        if space not in record.devices:
            record.devices[space] = cards.name(device)
        live = record.live[space] + (0 if drained else used - record.pooled[space])
        cached = totals.get(space, 0) - used
        if cupy and cupy.uses_async:
            in_use, reserved, _ = cards.driver.async_pool(device)
            cached += reserved - in_use
        torch = levels.get(ev.torch_space(space), Level(0))
        limit = cupy.limit(space) if cupy else None
        level = Level(live, max(cached, 0), limit=limit, torch=torch.live + torch.cached)
        levels[space] = cards.complete(device, level)
    # While a pool grows, its counter and the card disagree: such a sample would be a phantom.
    if was_steady and hot.pending() >= 0 and totals == _totals(pools):
        for space in levels.keys() - {ev.HOST}:
            level = levels[space]
            record.history.add_sample(now, space, level.live + level.cached, level.outside)
    return levels


def first_uses(session: "Session") -> int:
    """Rises with a CUDA library's first import, or a new FFT plan."""
    count = sum(f"cupy_backends.cuda.libs.{name}" in sys.modules for name in _LIBRARIES)
    count += len(session.record.devices) + sum(name in sys.modules for name in _NEIGHBOURS)
    # JAX takes most of the card when it makes its first backend, which may be long after import.
    count += len(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", ()))
    if not session.record.devices:
        return count
    with suppress(Exception):  # a card in an error state answers nothing
        if session.cupy and "cupy.cuda.cufft" in sys.modules:
            count += 1 + len(list(session.cupy.cupy.fft.config.get_plan_cache()))
    return count + bool(pytorch.running())
