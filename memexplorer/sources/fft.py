"""CuPy's cached FFT plans, whose work areas are live blocks without an array."""

import gc
import sys
from typing import Any

from ..core import spaces as sp
from .session import Session


def cache_type() -> Any:
    return getattr(sys.modules.get("cupy.fft._cache"), "PlanCache", None)


def own_caches(session: Session) -> list[Any]:
    """This thread's caches, one per device in use. Each other thread has its own."""
    if session.account.cupy is None or "cupy.cuda.cufft" not in sys.modules:
        return []
    cupy, caches = session.account.cupy.cupy, []
    for space in list(session.record.devices):
        with cupy.cuda.Device(sp.device_of(space)):
            caches.append(cupy.fft.config.get_plan_cache())
    return caches


def entries(cache: Any) -> dict[Any, Any]:
    """Copies a cache's dictionary. Iterating over a cache that is half cleared would crash."""
    return next((part.copy() for part in gc.get_referents(cache) if type(part) is dict), {})


def work_areas(caches: list[Any]) -> list[Any]:
    return [node.plan.work_area for cache in caches for node in entries(cache).values()]
